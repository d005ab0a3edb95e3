"""A run of tokens, and how much of it is in the cache."""

from dataclasses import dataclass, field

from pd.core.sampling import Constraint, History, Mask, ShapingCache
from wire.messages import AttemptId, Finish, Sampling, Token

NO_STATE = -1
"""The slot of a recurrent state before the first token, which is all zeros, or of none at all."""


@dataclass(eq=False)
class Sequence:
    attempt: AttemptId
    tokens: list[int]
    prompt_length: int
    sampling: Sampling | None
    """None: fill the cache for every token, and then hold the pages until aborted."""

    salt: bytes = b""
    constraint: Constraint | None = None
    following: int | None = None  # the token after its last, if it samples none and that is known
    prompt_scores: list[Token] = field(default_factory=list)  # from its second token on, if asked for

    cached: int | None = None  # how many tokens it found in the cache when it was first placed
    is_paused: bool = False  # It keeps its pages but must not sample, as its grammar mask is late.
    computed: int = 0
    pages: list[int] = field(default_factory=list)
    skipped: int = 0  # how many of its computed tokens lie in whole pages that `pages` leaves out
    is_partial: bool = False  # whether it has ever drawn a token so
    keys: list[bytes] = field(default_factory=list)
    published: int = 0  # how many of its pages have been offered to the prefix cache
    state: int = NO_STATE  # the slot of its recurrent state after the computed tokens
    next_states: list[int] = field(default_factory=list)  # where the steps in flight write it
    shaping_cache: ShapingCache = field(default_factory=ShapingCache)

    @property
    def uncomputed(self) -> int:
        return len(self.tokens) - self.computed

    @property
    def generated(self) -> int:
        return len(self.tokens) - self.prompt_length

    @property
    def unscored(self) -> range:
        """The positions whose logits are still wanted for the prompt's own logprobs."""
        wanted = self.sampling is not None and self.sampling.score_prompt and self.generated == 0
        return range(len(self.prompt_scores), self.prompt_length - 1) if wanted else range(0)

    @property
    def reusable(self) -> int:
        """How many tokens may come from the cache. One whose logits are needed must be computed."""
        return self.unscored.start if self.unscored else len(self.tokens) - (self.sampling is not None)

    def history(self, mask: Mask | None) -> History | None:
        """Returns what shapes the next draw, or None if it takes the logits as they are."""
        sampling = self.sampling
        assert sampling is not None
        if mask or sampling.logit_bias or sampling.is_penalized or self.generated < sampling.min_tokens:
            return History(sampling, self.tokens, self.prompt_length, mask, self.shaping_cache)
        return None

    @property
    def longest(self) -> int:
        return self.prompt_length + (self.sampling.max_tokens if self.sampling else 0)

    @property
    def finish(self) -> Finish | None:
        if self.sampling is None or self.generated == 0:
            return None
        if self.tokens[-1] in self.sampling.stop_tokens:
            return "stop"
        return "length" if self.generated >= self.sampling.max_tokens else None

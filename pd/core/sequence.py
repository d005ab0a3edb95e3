"""A run of tokens, and how much of it is in the cache."""

from dataclasses import dataclass, field

from pd.core.sampling import Constraint, GrammarMask, LogitsCache, LogitsContext
from wire.messages import AttemptId, FinishReason, SamplingParams, Token

NO_STATE = -1
"""The slot of a recurrent state before the first token, which is all zeros, or of none at all."""


@dataclass(eq=False)
class Sequence:
    attempt: AttemptId
    tokens: list[int]
    prompt_length: int
    sampling: SamplingParams | None
    """None: fill the cache for every token, and then hold the pages until aborted."""

    salt: bytes = b""
    constraint: Constraint | None = None
    next_token: int | None = None  # the token after its last, if it samples none and that is known
    prompt_logprobs: list[Token] = field(default_factory=list)  # from its second token on, if asked for

    num_cached_tokens: int | None = None  # how many tokens it found in the cache when it was first placed
    is_paused: bool = False  # It keeps its pages but must not sample, as its grammar mask is late.
    num_computed_tokens: int = 0
    pages: list[int] = field(default_factory=list)
    num_dropped_tokens: int = 0  # how many of its computed tokens lie in whole pages that `pages` leaves out
    used_sparse_kv: bool = False  # whether it has ever drawn a token so
    page_hashes: list[bytes] = field(default_factory=list)
    num_hashed_pages: int = 0  # how many of its pages have been offered to the prefix cache
    state_slot: int = NO_STATE  # the slot of its recurrent state after the computed tokens
    next_state_slots: list[int] = field(default_factory=list)  # where the steps in flight write it
    logits_cache: LogitsCache = field(default_factory=LogitsCache)

    @property
    def num_uncomputed_tokens(self) -> int:
        return len(self.tokens) - self.num_computed_tokens

    @property
    def num_generated_tokens(self) -> int:
        return len(self.tokens) - self.prompt_length

    @property
    def pending_prompt_logprobs(self) -> range:
        """The positions whose logits are still wanted for the prompt's own logprobs."""
        wanted = self.sampling is not None and self.sampling.prompt_logprobs and self.num_generated_tokens == 0
        return range(len(self.prompt_logprobs), self.prompt_length - 1) if wanted else range(0)

    @property
    def num_reusable_tokens(self) -> int:
        """How many tokens may come from the cache. One whose logits are needed must be computed."""
        return (
            self.pending_prompt_logprobs.start
            if self.pending_prompt_logprobs
            else len(self.tokens) - (self.sampling is not None)
        )

    def logits_context(self, mask: GrammarMask | None) -> LogitsContext | None:
        """Returns what shapes the next draw, or None if it takes the logits as they are."""
        sampling = self.sampling
        assert sampling is not None
        if mask or sampling.logit_bias or sampling.is_penalized or self.num_generated_tokens < sampling.min_tokens:
            return LogitsContext(sampling, self.tokens, self.prompt_length, mask, self.logits_cache)
        return None

    @property
    def max_length(self) -> int:
        return self.prompt_length + (self.sampling.max_tokens if self.sampling else 0)

    @property
    def finish(self) -> FinishReason | None:
        if self.sampling is None or self.num_generated_tokens == 0:
            return None
        if self.tokens[-1] in self.sampling.stop_tokens:
            return "stop"
        return "length" if self.num_generated_tokens >= self.sampling.max_tokens else None

"""A run of tokens, and how much of it is in the cache."""

from dataclasses import dataclass, field

from wire.messages import AttemptId, Finish, Sampling


@dataclass(eq=False)
class Sequence:
    attempt: AttemptId
    tokens: list[int]
    prompt_length: int
    sampling: Sampling | None
    """None: fill the cache for every token, and then hold the pages until aborted."""

    computed: int = 0
    pages: list[int] = field(default_factory=list)
    keys: list[bytes] = field(default_factory=list)
    published: int = 0  # how many of its pages have been offered to the prefix cache

    @property
    def uncomputed(self) -> int:
        return len(self.tokens) - self.computed

    @property
    def generated(self) -> int:
        return len(self.tokens) - self.prompt_length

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

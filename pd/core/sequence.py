"""A sequence: its tokens, and which of them have their KV in the cache."""

from dataclasses import dataclass, field

from pd.core.sampling import Constraint, GrammarMask, LogitsContext
from wire.messages import AttemptId, FinishReason, SamplingParams, Token

NO_STATE = -1
"""The state slot of a sequence that has computed nothing, whose state is all zeros, or of a model without any."""


@dataclass(eq=False, slots=True, weakref_slot=True)
class Sequence:
    """The state of one attempt on one engine. Sequences compare and hash by identity."""

    attempt: AttemptId
    tokens: list[int]
    """The prompt, followed by the generated tokens. The list only grows, and is never replaced."""

    prompt_length: int
    sampling: SamplingParams | None
    """None on a prefill node: the sequence computes KV for every token, and holds its pages until it is aborted."""

    salt: bytes = b""
    """Starts the chain of page hashes. Sequences share cached pages only if their salts are equal."""

    constraint: Constraint | None = None
    next_token: int | None = None
    """The token that follows `tokens`, if the sequence samples none and it is known. The MTP layer needs it."""

    prefill_end: int = field(init=False)
    """The position of the prompt's last token. The tokens before it take the prefill formula, if the model has two.

    A prefill node's sequence lacks that token, unless it recomputes a reply after a failover.
    """

    max_length: int = field(init=False)
    """The length at which the sequence ends at the latest."""

    prompt_logprobs: list[Token] = field(default_factory=list)
    """The logprobs of the prompt from its second token on, if they were requested."""

    num_cached_tokens: int | None = None
    """How many tokens the prefix cache had when the sequence was first allocated. None until then."""

    is_paused: bool = False
    """True while its grammar mask is late. The sequence keeps its pages, but must not sample."""

    num_computed_tokens: int = 0
    pages: list[int] = field(default_factory=list)
    """The page table. It is empty until the sequence is allocated, and again after a preemption.

    The list only ever grows. Any other change must make a new list, as `ScheduledSequence.pages` requires.
    """

    num_dropped_tokens: int = 0
    """How many computed tokens lie in full pages that sparse KV has left out of `pages`."""

    used_sparse_kv: bool = False
    """True once a token was sampled while some KV pages were left out. The response is then reported as lossy."""

    page_hashes: list[bytes] = field(default_factory=list)
    num_hashed_pages: int = 0
    """How many of the pages came from the prefix cache or have been offered to it."""

    state_slot: int = NO_STATE
    """The slot that holds the recurrent state after the computed tokens."""

    next_state_slots: list[int] = field(default_factory=list)
    """The slots to which the steps in flight write the recurrent state, oldest step first."""

    _logits_context: LogitsContext | None = field(init=False, repr=False)  # serves every step that has no mask

    def __post_init__(self) -> None:
        sampling = self.sampling
        self.prefill_end = self.prompt_length if sampling is None else self.prompt_length - 1
        self.max_length = self.prompt_length if sampling is None else self.prompt_length + sampling.max_tokens
        self._logits_context = None if sampling is None else LogitsContext(sampling, self.tokens, self.prompt_length)

    @property
    def num_uncomputed_tokens(self) -> int:
        return len(self.tokens) - self.num_computed_tokens

    @property
    def num_generated_tokens(self) -> int:
        return len(self.tokens) - self.prompt_length

    @property
    def pending_prompt_logprobs(self) -> range:
        """The positions whose logits are still needed for the prompt's logprobs."""
        wanted = self.sampling is not None and self.sampling.prompt_logprobs and self.num_generated_tokens == 0
        return range(len(self.prompt_logprobs), self.prompt_length - 1) if wanted else range(0)

    @property
    def num_reusable_tokens(self) -> int:
        """How many tokens may come from the prefix cache. A token whose logits are needed must be computed."""
        if pending := self.pending_prompt_logprobs:
            return pending.start
        return len(self.tokens) if self.sampling is None else len(self.tokens) - 1

    def logits_context(self, mask: GrammarMask | None) -> LogitsContext | None:
        """Returns the input of the logits processors for the next token, or None if none of them applies."""
        context = self._logits_context
        assert context is not None
        if mask is not None:
            return context.with_mask(mask)
        is_needed = context.is_penalized or context.is_biased or len(self.tokens) < context.min_length
        return context if is_needed else None

    @property
    def finish(self) -> FinishReason | None:
        """The finish reason, or None while the sequence goes on."""
        length = len(self.tokens)
        if self.sampling is None or length == self.prompt_length:
            return None
        if self.tokens[-1] in self.sampling.stop_tokens:
            return "stop"
        return "length" if length >= self.max_length else None

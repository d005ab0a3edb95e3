"""What the prefill role needs from its engine, so that either pd's own engine or vLLM can compute the prompts."""

from collections.abc import Callable
from typing import Protocol

from pd.core.sequence import Sequence
from wire.kv.layout import Layout
from wire.kv.plan import PageTable
from wire.messages import NodeStats, Reason


class PrefillEngine(Protocol):
    """Computes the KV of each submitted sequence, and holds its pages until the sequence is aborted."""

    @property
    def submit(self) -> Callable[[Sequence], None]: ...
    @property
    def abort(self) -> Callable[[Sequence], None]: ...

    def stats(self) -> NodeStats: ...


class PrefillEngineInfo(Protocol):
    """An engine, with the facts needed to send its KV. LoadedEngine and VllmEngineInfo implement this."""

    @property
    def engine(self) -> PrefillEngine: ...
    @property
    def layout(self) -> Layout: ...
    @property
    def fingerprint(self) -> str: ...
    @property
    def max_requests(self) -> int: ...

    @property
    def span_tokens(self) -> int:
        """The most tokens in one KV copy."""

    @property
    def on_device(self) -> bool:
        """Whether the links read the KV from a GPU's memory."""

    def page_table(self, sequence: Sequence, start: int, end: int) -> PageTable:
        """Returns where a range of the sequence's tokens lies in the engine's cache."""

    def rejection_reason(self, tokens: tuple[int, ...], length: int) -> tuple[Reason, str] | None:
        """Returns why the engine cannot compute a prompt of this length with these token ids, or None if it can."""

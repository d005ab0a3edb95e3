"""What a prefill node's logic needs of the engine that reads its prompts."""

from collections.abc import Callable
from typing import Protocol

from pd.core.sequence import Sequence
from wire.kv.layout import Layout
from wire.kv.plan import PageTable
from wire.messages import NodeStats, Reason


class PrefillEngine(Protocol):
    @property
    def submit(self) -> Callable[[Sequence], None]: ...
    @property
    def abort(self) -> Callable[[Sequence], None]: ...

    def metrics(self) -> NodeStats: ...


class PrefillEngineInfo(Protocol):
    """The Parts of pd's own engine are one."""

    @property
    def engine(self) -> PrefillEngine: ...
    @property
    def layout(self) -> Layout: ...
    @property
    def fingerprint(self) -> str: ...
    @property
    def max_requests(self) -> int: ...
    @property
    def span_tokens(self) -> int: ...
    @property
    def on_device(self) -> bool: ...

    def page_table(self, sequence: Sequence, start: int, end: int) -> PageTable: ...

    def rejection_reason(self, tokens: tuple[int, ...], length: int) -> tuple[Reason, str] | None: ...

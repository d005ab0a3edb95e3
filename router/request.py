"""A request as the cluster sees it: token ids in, and events out."""

import hashlib
from array import array
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property

from pd.core.prefix import hash_pages
from router.errors import RequestError
from router.monitor.trace import RequestTrace
from wire.messages import FinishReason, SamplingParams, Token


@dataclass(frozen=True)
class Leased:
    """The request has room, so its reply may begin."""


@dataclass(slots=True)
class Generated:
    tokens: tuple[Token, ...]
    finish: FinishReason | None
    node: bytes
    used_sparse_kv: bool = field(default=False, kw_only=True)

    # With the first token:
    cached_tokens: int = 0
    prompt_logprobs: tuple[Token, ...] = ()


Event = Leased | Generated | RequestError
"""A request's last event is an error, or has a finish."""


@dataclass(eq=False)
class Request:
    id: str
    prompt: tuple[int, ...]
    sampling: SamplingParams
    open_ended: bool
    """The client set no limit, so `max_tokens` may shrink to what a pool holds."""

    emit: Callable[[Event], None]
    salt: bytes = b""
    needs: dict[str, str] = field(default_factory=dict)
    """The capabilities that its decode node must have, each with the field that asks for it."""

    follows: bytes | None = None  # the decode node that has just read the same prompt
    validates: bytes | None = None  # the prefill node whose KV it is there to check
    trace: RequestTrace = field(default_factory=RequestTrace)

    fingerprint: str | None = None  # of the weights that made its tokens
    generated: list[int] = field(default_factory=list)
    _keys: dict[int, list[bytes]] = field(default_factory=dict)

    def page_hashes(self, page_tokens: int) -> list[bytes]:
        """Those of the prompt's pages that a cache could supply."""
        if page_tokens not in self._keys:
            self._keys[page_tokens] = hash_pages([], self.prompt, len(self.prompt) - 1, page_tokens, self.salt)
        return self._keys[page_tokens]

    @property
    def length(self) -> int:
        return len(self.prompt) + len(self.generated)

    @cached_property
    def digest(self) -> bytes:
        return hashlib.sha256(array("I", self.prompt)).digest()

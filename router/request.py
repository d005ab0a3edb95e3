"""A request as the cluster sees it: token ids in, and events out."""

import hashlib
from array import array
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property

from pd.core.prefix import extend_keys
from router.errors import RequestError
from router.monitor.trace import Trace
from wire.messages import Finish, Sampling, Token


@dataclass(frozen=True)
class Leased:
    """The request has room, so its reply may begin."""


@dataclass(slots=True)
class Generated:
    tokens: tuple[Token, ...]
    finish: Finish | None
    node: bytes
    is_partial: bool = field(default=False, kw_only=True)

    # With the first token:
    cached_tokens: int = 0
    prompt_scores: tuple[Token, ...] = ()


Event = Leased | Generated | RequestError
"""A request's last event is an error, or has a finish."""


@dataclass(eq=False)
class Request:
    id: str
    prompt: tuple[int, ...]
    sampling: Sampling
    open_ended: bool
    """The client set no limit, so `max_tokens` may shrink to what a pool holds."""

    emit: Callable[[Event], None]
    salt: bytes = b""
    needs: dict[str, str] = field(default_factory=dict)
    """The capabilities that its decode node must have, each with the field that asks for it."""

    follows: bytes | None = None  # the decode node that has just read the same prompt
    checks: bytes | None = None  # the prefill node whose KV it is there to check
    trace: Trace = field(default_factory=Trace)

    fingerprint: str | None = None  # of the weights that made its tokens
    generated: list[int] = field(default_factory=list)
    _keys: dict[int, list[bytes]] = field(default_factory=dict)

    def keys(self, page_tokens: int) -> list[bytes]:
        """Those of the prompt's pages that a cache could supply."""
        if page_tokens not in self._keys:
            self._keys[page_tokens] = extend_keys([], self.prompt, len(self.prompt) - 1, page_tokens, self.salt)
        return self._keys[page_tokens]

    @property
    def length(self) -> int:
        return len(self.prompt) + len(self.generated)

    @cached_property
    def digest(self) -> bytes:
        return hashlib.sha256(array("I", self.prompt)).digest()

"""One request's times, as its router saw them. It holds no text and no tokens.

A request as the cluster sees it: token ids in, and events out.
"""

import hashlib
from array import array
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from pd.core.page_pool import hash_pages
from router.errors import RequestError
from wire.messages import FinishReason, SamplingParams, Token

PHASES = ("queue", "prefill", "transfer", "first_step")
"""They add up to the time to the first token."""


@dataclass
class FirstTokenTimes:
    """How far the attempt that makes the first token has come. Earlier attempts count as waiting."""

    leased_at: float
    decode_node: str
    prefill_node: str | None
    needs_prefill: bool
    prefilled_at: float | None = None
    waited_s: float = 0.0  # in the prefill node's queue
    transfer_s: float = 0.0  # after the last chunk was computed


@dataclass(eq=False)
class RequestTrace:
    id: str = ""
    arrived_at: float = 0.0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    generated_tokens: int = 0
    attempts: int = 0
    first_token_times: FirstTokenTimes | None = None
    first_token_at: float | None = None
    last_token_at: float = 0.0
    ended_at: float | None = None
    outcome: str = "running"
    client: bytes = b""  # the digest of its API key

    def phases(self, now: float) -> dict[str, float]:
        """A decode node that reads a prompt samples as it reads the last chunk, so that is all prefill."""
        end, way = self.first_token_at or self.ended_at or now, self.first_token_times
        if way is None:
            return dict.fromkeys(PHASES, 0.0) | {"queue": end - self.arrived_at}

        prefilled_at = (way.prefilled_at or end) if way.needs_prefill else way.leased_at
        waited_s = min(way.waited_s, prefilled_at - way.leased_at)
        transfer_s = min(way.transfer_s, prefilled_at - way.leased_at - waited_s)
        return {
            "queue": way.leased_at - self.arrived_at + waited_s,
            "prefill": prefilled_at - way.leased_at - waited_s - transfer_s,
            "transfer": transfer_s,
            "first_step": end - prefilled_at,
        }

    def describe(self, now: float) -> dict[str, Any]:
        generation_s = (self.ended_at or now) - self.first_token_at if self.first_token_at else 0.0
        return {
            "id": self.id,
            "age_s": now - self.arrived_at,
            "outcome": self.outcome,
            "prompt_tokens": self.prompt_tokens,
            "cached_tokens": self.cached_tokens,
            "generated_tokens": self.generated_tokens,
            "attempts": self.attempts,
            "prefill_node": self.first_token_times and self.first_token_times.prefill_node,
            "decode_node": self.first_token_times and self.first_token_times.decode_node,
            "phases": self.phases(now) | {"generation": generation_s},
        }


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

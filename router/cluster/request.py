"""A request as the cluster sees it: token ids go in, and events come out. Its trace records where its time went."""

import hashlib
from array import array
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from pd.core.page_pool import hash_pages
from router.errors import RequestError
from wire.messages import FinishReason, SamplingParams, Token, TokenDetails, TopLogprobs

PHASES = ("queue", "prefill", "transfer", "first_step")
"""The phases of a request that add up to its time to first token (TTFT)."""


@dataclass
class FirstTokenTimes:
    """The progress of the attempt that produces the first token. The time of earlier attempts counts as queueing."""

    leased_at: float
    decode_node: str
    prefill_node: str | None
    needs_prefill: bool  # False if the decode node had all but the prompt's last token cached
    prefilled_at: float | None = None
    waited_s: float = 0.0  # in the prefill node's queue
    transfer_s: float = 0.0  # after the last chunk was computed


@dataclass(eq=False)
class RequestTrace:
    """One request's times and counts, as its router saw them. It holds no text and no token ids."""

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
        """Splits the time to the first token, or the time so far, into PHASES.

        A decode node that prefills a prompt samples the first token in the same step, so all of that counts as prefill.
        """
        end = self.first_token_at or self.ended_at or now
        times = self.first_token_times
        if times is None:
            return dict.fromkeys(PHASES, 0.0) | {"queue": end - self.arrived_at}

        prefilled_at = (times.prefilled_at or end) if times.needs_prefill else times.leased_at
        waited_s = min(times.waited_s, prefilled_at - times.leased_at)
        transfer_s = min(times.transfer_s, prefilled_at - times.leased_at - waited_s)
        return {
            "queue": times.leased_at - self.arrived_at + waited_s,
            "prefill": prefilled_at - times.leased_at - waited_s - transfer_s,
            "transfer": transfer_s,
            "first_step": end - prefilled_at,
        }

    def describe(self, now: float) -> dict[str, Any]:
        """Returns the request's entry in /overview."""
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
    """The event that says that the request has a lease, so its reply may begin."""


@dataclass(slots=True)
class Generated:
    """The event that carries new tokens from the decode node `node`. It is one row of that node's message."""

    tokens: tuple[int, ...]
    logprobs: tuple[float, ...]
    node: bytes
    received_at: float

    # These are the row's details, which most rows lack:
    finish: FinishReason | None = None
    top: tuple[TopLogprobs, ...] = ()  # for each token
    used_sparse_kv: bool = False
    cached_tokens: int = 0  # with the first token
    prompt_logprobs: tuple[Token, ...] = ()  # with the first token

    def add_details(self, details: TokenDetails) -> None:
        self.finish = details.finish
        self.top = details.top
        self.used_sparse_kv = details.used_sparse_kv
        self.cached_tokens = details.cached_tokens
        self.prompt_logprobs = details.prompt_logprobs

    def with_logprobs(self, position: int) -> Token:
        """Returns one of the tokens with its logprob and its top alternatives."""
        return Token(self.tokens[position], self.logprobs[position], self.top[position] if self.top else ())


Event = Leased | Generated | RequestError
"""What a request emits. Unless it is cancelled, its last event is an error or a `Generated` with a finish reason."""


@dataclass(eq=False)
class Request:
    """One choice of one prompt. The dispatcher reports its progress through `emit`."""

    id: str
    prompt: tuple[int, ...]
    sampling: SamplingParams
    open_ended: bool
    """True if the client set no limit, so that `max_tokens` may shrink to what a KV pool holds."""

    emit: Callable[[Event], None]
    salt: bytes = b""
    needs: dict[str, str] = field(default_factory=dict)
    """The capabilities that its decode node must have, each with the field that asks for it."""

    follows: bytes | None = None  # the decode node that has just prefilled the same prompt for another choice
    validates: bytes | None = None  # the prefill node whose KV this request validates
    trace: RequestTrace = field(default_factory=RequestTrace)

    fingerprint: str | None = None  # of the weights that generated its tokens
    generated: list[int] = field(default_factory=list)
    _page_hashes: dict[int, list[bytes]] = field(default_factory=dict)

    def page_hashes(self, page_tokens: int) -> list[bytes]:
        """Returns the hashes of the prompt's pages that a prefix cache could supply.

        The last token is always computed.
        """
        if page_tokens not in self._page_hashes:
            self._page_hashes[page_tokens] = hash_pages([], self.prompt, len(self.prompt) - 1, page_tokens, self.salt)
        return self._page_hashes[page_tokens]

    @property
    def length(self) -> int:
        return len(self.prompt) + len(self.generated)

    @cached_property
    def digest(self) -> bytes:
        """A hash that identifies the prompt across requests."""
        return hashlib.sha256(array("I", self.prompt)).digest()

"""Nodes that have no model and move no KV. Towards a router they speak the real protocol."""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass

from pd.config.capabilities import CACHE_CAPABILITIES, SAMPLER_CAPABILITIES
from pd.core.engine import SequenceOutput
from pd.core.page_pool import PagePool
from pd.core.sequence import Sequence
from pd.node.membership import Membership
from pd.node.role import NodeRole
from wire.kv.layout import LAYOUT_VERSION, Layout, Plane
from wire.messages import (
    AttemptId,
    FromNode,
    Hello,
    Prefill,
    Prefilled,
    Reason,
    RequestDeclined,
    Reserve,
    Reserved,
    Role,
    TenancyId,
    Token,
    TokenOutput,
    Tokens,
    TransferTarget,
)

PAGE_TOKENS = 16
ROUTER = "router"
MAX_REQUESTS: dict[Role, int] = {"prefill": 8, "decode": 64}
TOKEN = Token(id=1000, logprob=-1.0)

_LAYOUT = Layout(
    planes=(Plane(name="keys", layers=(0,), dtype="uint8", heads=1, head_bytes=1),), page_tokens=PAGE_TOKENS
)


@dataclass(frozen=True)
class Shared:
    """What the nodes of one cluster have in common."""

    config_digest: str
    awaiting_kv: dict[AttemptId, "SimulatedNode"]


class SimulatedNode(NodeRole):
    """A subclass says how sequences get their pages and their tokens."""

    def __init__(
        self, role: Role, name: str, pool: PagePool, shared: Shared, send: Callable[[FromNode], object]
    ) -> None:
        self.role = role
        self.sequences: dict[AttemptId, Sequence] = {}
        self._shared = shared
        self._send = send
        hello = Hello(
            layout_version=LAYOUT_VERSION,
            role=role,
            node=name,
            incarnation=name,
            config_digest=shared.config_digest,
            fingerprint="none",
            arithmetic_id="none",
            profile="none",
            engine="simulated",
            capabilities=dict.fromkeys(self.capabilities(), True),
            layout=_LAYOUT,
            pages_total=pool.total,
            max_requests=MAX_REQUESTS[role],
            transports=("tcp",),
            target=TransferTarget(control="", key="", endpoints=(), layout=_LAYOUT) if role == "decode" else None,
            host="",
            pid=0,
            url="",
        )
        self.membership = Membership(hello, self, pool, self._to_router)
        self.membership.add_router(ROUTER)

    @abstractmethod
    def place(self, sequence: Sequence) -> bool: ...

    @abstractmethod
    def submit(self, sequence: Sequence) -> None: ...

    @abstractmethod
    def abort(self, sequence: Sequence) -> None: ...

    def capabilities(self) -> set[str]:
        return {*CACHE_CAPABILITIES, *SAMPLER_CAPABILITIES}

    async def serve(self) -> None:
        """It has no sockets of its own."""

    def renew(self, attempt: AttemptId) -> None:
        """Its leases never expire."""

    def tick(self) -> None:
        self.membership.send_heartbeats()

    def attempts(self, router: str) -> tuple[AttemptId, ...]:
        return tuple(self.sequences)

    def on_request(self, router: str, order: Reserve | Prefill) -> None:
        if isinstance(order, Reserve):
            self._reserve(order)
        else:
            self.sequences[order.attempt] = Sequence(order.attempt, list(order.tokens), len(order.tokens), None)
            self.submit(self.sequences[order.attempt])
        self.membership.send_heartbeats()

    def release(self, attempt: AttemptId) -> None:
        if sequence := self.sequences.pop(attempt, None):
            if self.role == "decode":
                self._shared.awaiting_kv.pop(attempt, None)
            self.abort(sequence)
            self.membership.send_heartbeats()

    def on_step(self, progress: list[SequenceOutput]) -> None:
        sampled = [item.sequence for item in progress if item.tokens]
        if sampled:
            self._send(Tokens(outputs=tuple(map(_output, sampled))))
        for sequence in [sequence for sequence in sampled if sequence.finish]:
            self.release(sequence.attempt)
        if self.role == "prefill":
            for sequence in [sequence for sequence in self.sequences.values() if not sequence.num_uncomputed_tokens]:
                self._hand_over(sequence)

    def _to_router(self, router: str, message: FromNode) -> None:
        self._send(message)

    def _reserve(self, order: Reserve) -> None:
        attempt = order.attempt
        sequence = Sequence(attempt, [*order.prompt, *order.generated], len(order.prompt), order.sampling)
        if not self.place(sequence):
            self._send(RequestDeclined(attempt=attempt, reason=Reason.BUSY, detail="the pool is full"))
            return

        self.sequences[attempt] = sequence
        is_remote = sequence.num_uncomputed_tokens - 1 >= max(1, order.local_below)
        ticket = TenancyId("", 0, 0)
        self._send(
            Reserved(
                attempt=attempt, tenancy_id=ticket, cached_tokens=sequence.num_computed_tokens, needs_transfer=is_remote
            )
        )
        if is_remote:
            self._shared.awaiting_kv[attempt] = self
        else:
            self.submit(sequence)

    def _hand_over(self, filled: Sequence) -> None:
        self._send(Prefilled(attempt=filled.attempt))
        if decode := self._shared.awaiting_kv.pop(filled.attempt, None):
            sequence = decode.sequences[filled.attempt]
            sequence.num_computed_tokens, sequence.num_cached_tokens = (
                filled.num_computed_tokens,
                filled.num_cached_tokens,
            )
            decode.submit(sequence)
            decode.membership.send_heartbeats()
        self.release(filled.attempt)


def _output(sequence: Sequence) -> TokenOutput:
    return TokenOutput(
        attempt=sequence.attempt, first_index=sequence.num_generated_tokens - 1, tokens=(TOKEN,), finish=sequence.finish
    )

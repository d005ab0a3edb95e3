"""Simulated nodes, which have no model and move no KV, but speak the real protocol to a router."""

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
    TransferTarget,
)
from wire.token_outputs import TokenOutput, pack_outputs

PAGE_TOKENS = 16
ROUTER = "router"
MAX_REQUESTS: dict[Role, int] = {"prefill": 8, "decode": 64}
TOKEN = Token(id=1000, logprob=-1.0)

_LAYOUT = Layout(
    planes=(Plane(name="keys", layers=(0,), dtype="uint8", heads=1, head_bytes=1),), page_tokens=PAGE_TOKENS
)


@dataclass(frozen=True)
class Shared:
    """The state that the simulated nodes of one cluster share."""

    config_digest: str
    awaiting_kv: dict[AttemptId, "SimulatedNode"]


class SimulatedNode(NodeRole):
    """The protocol side of a simulated node. A subclass decides how sequences get their pages and their tokens."""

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
    def allocate(self, sequence: Sequence) -> bool: ...

    @abstractmethod
    def submit(self, sequence: Sequence) -> None: ...

    @abstractmethod
    def abort(self, sequence: Sequence) -> None: ...

    def capabilities(self) -> set[str]:
        return {*CACHE_CAPABILITIES, *SAMPLER_CAPABILITIES}

    async def serve(self) -> None:
        """Does nothing, since a simulated node has no sockets of its own."""

    def renew(self, attempt: AttemptId) -> None:
        """Does nothing, since a simulated node's leases never expire."""

    def tick(self) -> None:
        self.membership.send_heartbeats()

    def attempts(self, router: str) -> tuple[AttemptId, ...]:
        return tuple(self.sequences)

    def on_request(self, router: str, message: Reserve | Prefill) -> None:
        if isinstance(message, Reserve):
            self._reserve(message)
        else:
            self.sequences[message.attempt] = Sequence(message.attempt, list(message.tokens), len(message.tokens), None)
            self.submit(self.sequences[message.attempt])
        self.membership.send_heartbeats()

    def release(self, attempt: AttemptId) -> None:
        if sequence := self.sequences.pop(attempt, None):
            if self.role == "decode":
                self._shared.awaiting_kv.pop(attempt, None)
            self.abort(sequence)
            self.membership.send_heartbeats()

    def on_step(self, outputs: list[SequenceOutput]) -> None:
        sampled = [item.sequence for item in outputs if item.tokens]
        if sampled:
            self._send(pack_outputs(list(map(_output, sampled))))
        for sequence in [sequence for sequence in sampled if sequence.finish]:
            self.release(sequence.attempt)
        if self.role == "prefill":
            for sequence in [sequence for sequence in self.sequences.values() if not sequence.num_uncomputed_tokens]:
                self._hand_over(sequence)

    def _to_router(self, router: str, message: FromNode) -> None:
        self._send(message)

    def _reserve(self, message: Reserve) -> None:
        attempt = message.attempt
        sequence = Sequence(attempt, [*message.prompt, *message.generated], len(message.prompt), message.sampling)
        if not self.allocate(sequence):
            self._send(RequestDeclined(attempt=attempt, reason=Reason.BUSY, detail="the pool is full"))
            return

        self.sequences[attempt] = sequence
        is_remote = sequence.num_uncomputed_tokens - 1 >= max(1, message.local_below)
        tenancy_id = TenancyId("", 0, 0)
        self._send(
            Reserved(
                attempt=attempt,
                tenancy_id=tenancy_id,
                cached_tokens=sequence.num_computed_tokens,
                needs_transfer=is_remote,
            )
        )
        if is_remote:
            self._shared.awaiting_kv[attempt] = self
        else:
            self.submit(sequence)

    def _hand_over(self, filled: Sequence) -> None:
        """Reports a finished prefill, and starts the sequence on the decode node as if its KV had arrived."""
        self._send(Prefilled(attempt=filled.attempt))
        if decode := self._shared.awaiting_kv.pop(filled.attempt, None):
            sequence = decode.sequences[filled.attempt]
            sequence.num_computed_tokens = filled.num_computed_tokens
            sequence.num_cached_tokens = filled.num_cached_tokens
            decode.submit(sequence)
            decode.membership.send_heartbeats()
        self.release(filled.attempt)


def _output(sequence: Sequence) -> TokenOutput:
    return TokenOutput(
        attempt=sequence.attempt, first_index=sequence.num_generated_tokens - 1, tokens=(TOKEN,), finish=sequence.finish
    )

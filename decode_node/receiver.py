"""The I/O around the tenancies: writers' control messages here, and orders to each rank's listeners."""

import asyncio
import secrets
from collections.abc import Callable
from functools import partial

from pd.http import cannot_listen
from pd.node.role import LoadedEngine, NodeContext
from pd.ranks.line import RankHandler
from pd.ranks.messages import (
    ChecksumComputed,
    ComputeChecksum,
    FenceLink,
    Grant,
    LinkChanged,
    Listen,
    Listening,
    Revoke,
)
from wire.control import ControlServer
from wire.messages import Accepted, Endpoint, FromWriter, TenancyId, TransferTarget, WriterId
from wire.tenancy import AllowWrites, ReplyToWriter, StartFence, Tenancies, VerifySpan
from wire.transports.streams import split_address


class TransferServer:
    """Feeds events to the tenancies on the node's own thread, and calls `settle` after each."""

    def __init__(
        self, parts: LoadedEngine, shell: NodeContext, tenancies: Tenancies, settle: Callable[[], None]
    ) -> None:
        self.bytes_received = 0
        self._layout = parts.layout
        self._on_device = parts.memory.on_device
        self._shell = shell
        self._inlets = shell.ranks
        self._tenancies = tenancies
        self._settle = settle
        self._held: dict[
            WriterId, list[ReplyToWriter]
        ] = {}  # the Accepted of each writer that its rank has yet to allow

        self._key, binding = secrets.token_hex(16), shell.binding
        try:
            self._server = ControlServer(binding.host, binding.first_port, self._key)
        except OSError as error:
            raise cannot_listen(binding.host, binding.first_port, error, "--kv-port") from error

    async def open(self) -> TransferTarget:
        endpoints = [endpoint for inlet in self._inlets for endpoint in await self._listen(inlet)]
        control = self._shell.binding.address(split_address(self._server.address)[1])
        return TransferTarget(
            control=control, key=self._key, endpoints=tuple(endpoints), layout=self._layout, on_device=self._on_device
        )

    async def serve(self) -> None:
        async for peer, message in self._server.receive():
            if isinstance(message, FromWriter):
                self._tenancies.on_message(peer, message, self._shell.now())
                self._settle()

    def perform(self, effect: ReplyToWriter | AllowWrites | VerifySpan | StartFence) -> None:
        match effect:
            case ReplyToWriter(message=Accepted(writer_id=claim)) if claim in self._held:
                self._held[claim] = [effect]
            case ReplyToWriter():
                self._server.send(effect.peer, effect.message)
            case AllowWrites(tenancy, claim):
                self._held[claim] = []
                grant = Grant(link=claim.link, ticket=claim.tenancy_id, table=tenancy.table)
                self._inlets[claim.ranks.target].submit(grant, lambda _: self._granted(claim))
            case VerifySpan():
                order = ComputeChecksum(
                    route=effect.route, table=effect.table, span=effect.span, from_device=effect.from_device
                )
                self._inlets[effect.rank].submit(order, partial(self._hashed, effect, self._shell.transfers.begin()))
            case StartFence():
                for inlet in self._inlets:
                    inlet.submit(FenceLink(link=effect.link))

    def revoke(self, ticket: TenancyId) -> None:
        for inlet in self._inlets:
            inlet.submit(Revoke(ticket=ticket))

    async def _listen(self, inlet: RankHandler) -> tuple[Endpoint, ...]:
        listening: asyncio.Future[Listening] = asyncio.Future()

        def hear(answer: Listening | LinkChanged) -> None:
            if isinstance(answer, Listening):
                listening.set_result(answer)
            elif answer.is_up:
                self._tenancies.on_link_up(answer.link)
            else:
                self._tenancies.on_link_down(answer.link, self._shell.now())
                self._settle()

        inlet.submit(Listen(key=self._key), hear)
        return (await listening).endpoints

    def _granted(self, claim: WriterId) -> None:
        for reply in self._held.pop(claim):
            self.perform(reply)

    def _hashed(self, check: VerifySpan, transfer: int, hashed: ChecksumComputed) -> None:
        self._shell.transfers.end(transfer)
        self.bytes_received += hashed.size
        self._tenancies.on_span_verified(check.tenancy_id, hashed.checksum == check.checksum, self._shell.now())
        self._settle()

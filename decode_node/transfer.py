"""One rank's listeners, and the checks of what came through them.

The I/O around the tenancies: writers' control messages here, and orders to each rank's listeners.
"""

import asyncio
import logging
import os
import secrets
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from decode_node.kv_validation import compare_kv, read_pages
from pd.distributed.channel import OnReply, RankHandler, no_reply
from pd.distributed.envelope import AnyRankMessage
from pd.distributed.messages import Finished
from pd.distributed.transfer_messages import (
    ChecksumComputed,
    Compare,
    Compared,
    ComputeChecksum,
    FenceLink,
    Grant,
    LinkChanged,
    Listen,
    Listening,
    Revoke,
)
from pd.errors import StartupError
from pd.node.role import LoadedEngine, NodeContext, RankPool
from pd.runtime.http import cannot_listen
from wire.control import ControlServer
from wire.handoff.tenancy import AllowWrites, ReplyToWriter, StartFence, Tenancies, VerifySpan
from wire.kv.memory import DeviceError
from wire.kv.plan import Ranges, page_ranges, target_ranges
from wire.messages import Accepted, Endpoint, FromWriter, TenancyId, TransferTarget, WriterId
from wire.transports.base import LinkEvents, LinkListener, TransportUnavailable
from wire.transports.registry import start_listener
from wire.transports.sockets import split_address

log = logging.getLogger(__name__)


class KVReceiver:
    """A Revoke holds before the next order is taken, so it comes before any other use of the pages on this rank."""

    def __init__(self, pool: RankPool) -> None:
        self._pool = pool
        self._listeners: list[LinkListener] = []
        self._loop = asyncio.get_running_loop()
        self._checker = ThreadPoolExecutor(1, thread_name_prefix="checksum")

    def submit(self, order: AnyRankMessage, answer: OnReply = no_reply) -> None:
        match order:
            case Listen():
                self._listen(order.key, answer)
            case Grant():
                ranges = page_ranges(self._pool.layout, order.table)
                for listener in self._listeners:
                    listener.allow(order.link, order.ticket, ranges)
                answer(Finished())
            case Revoke():
                for listener in self._listeners:
                    listener.revoke(order.ticket)
            case FenceLink():
                for listener in self._listeners:
                    listener.fence(order.link)
            case ComputeChecksum():
                self._check(partial(self._hash, order), answer)
            case Compare():
                self._check(partial(self._compare, order), answer)

    def _check(self, work: Callable[[], AnyRankMessage], answer: OnReply) -> None:
        """Runs the work off the event loop. The work must not raise, or the rank that asked would wait for ever."""
        self._loop.run_in_executor(self._checker, work).add_done_callback(lambda done: answer(done.result()))

    def _listen(self, key: str, answer: OnReply) -> None:
        def tell(link: str, is_up: bool) -> None:
            self._loop.call_soon_threadsafe(answer, LinkChanged(link=link, is_up=is_up))

        pool, events = self._pool, LinkEvents(up=lambda link: tell(link, True), down=lambda link: tell(link, False))
        for transport in pool.transports:
            try:
                if listener := start_listener(transport, pool.memory, pool.binding, key, events):
                    self._listeners.append(listener)
            except TransportUnavailable as error:
                raise StartupError(str(error)) from error
            except OSError as error:
                port = pool.binding.port(transport.port_offset)
                raise cannot_listen(pool.binding.host, port, error, "--kv-port") from error
        endpoints = (listener.endpoint.model_copy(update={"rank": pool.rank}) for listener in self._listeners)
        answer(Listening(endpoints=tuple(endpoints)))

    def _hash(self, order: ComputeChecksum) -> ChecksumComputed:
        try:
            ranges = target_ranges(order.route, order.table, order.span)
            return ChecksumComputed(checksum=self._checksum(ranges, order.from_device), size=ranges.size)
        except DeviceError as error:  # No handoff could succeed, so no step would ever notice.
            log.error("exiting, as its device has failed: %s", error)
            os._exit(1)
        except Exception:
            log.exception("a checksum could not be computed")
            return ChecksumComputed(checksum=None, size=0)

    def _compare(self, order: Compare) -> Compared | Finished:
        pool = self._pool
        try:
            theirs, own = (read_pages(pool.memory, pool.layout, pages) for pages in (order.theirs, order.own))
            return Compared(mismatch=compare_kv(pool.layout, pool.rank, order.tokens, theirs, own))
        except Exception as error:
            log.exception("the KV of a check could not be compared")
            return Finished(error=repr(error))

    def _checksum(self, ranges: Ranges, from_device: bool) -> int:
        return self._pool.memory.checksum(ranges, peer_on_device=from_device)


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

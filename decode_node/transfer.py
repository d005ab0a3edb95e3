"""Receives KV on a decode node: the I/O around the tenancies' state machine.

TransferServer runs on rank 0. It owns the control socket for writers, and turns the tenancies' effects into commands
for the ranks. Each rank has a KVReceiver, which owns the listeners of its pool and computes checksums.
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
from pd.node.role import LoadedEngine, NodeContext
from pd.runtime.http import cannot_listen
from wire.control import ControlServer
from wire.fault_points import fault_point
from wire.handoff.tenancy import AllowWrites, ReplyToWriter, StartFence, Tenancies, VerifySpan
from wire.kv.layout import Layout
from wire.kv.memory import DeviceError, Memory
from wire.kv.plan import page_ranges, target_ranges
from wire.messages import Accepted, Endpoint, FromWriter, TenancyId, TransferTarget, WriterId
from wire.transports.base import Binding, LinkEvents, LinkListener, Transport, TransportUnavailable
from wire.transports.registry import start_listener
from wire.transports.sockets import split_address

log = logging.getLogger(__name__)


class KVReceiver:
    """Executes the TransferServer's commands for one rank: it listens for links, and verifies what they have written.

    A Revoke takes effect before the next command is handled, so it precedes any other use of the pages on this rank.
    """

    def __init__(
        self, rank: int, memory: Memory, layout: Layout, transports: tuple[Transport, ...], binding: Binding
    ) -> None:
        self._rank = rank
        self._memory = memory
        self._layout = layout
        self._transports = transports
        self._binding = binding
        self._listeners: list[LinkListener] = []
        self._loop = asyncio.get_running_loop()
        self._checksum_thread = ThreadPoolExecutor(1, thread_name_prefix="checksum")

    def submit(self, command: AnyRankMessage, on_reply: OnReply = no_reply) -> None:
        """Starts a command. `on_reply` gets its reply on the event loop, but Revoke and FenceLink have none."""
        match command:
            case Listen():
                self._listen(command.key, on_reply)
            case Grant():
                ranges = page_ranges(self._layout, command.table)
                for listener in self._listeners:
                    listener.allow(command.link, command.tenancy_id, ranges)
                on_reply(Finished())
            case Revoke():
                for listener in self._listeners:
                    listener.revoke(command.tenancy_id)
            case FenceLink():
                for listener in self._listeners:
                    listener.fence(command.link)
            case ComputeChecksum():
                self._run_off_loop(partial(self._compute_checksum, command), on_reply)
            case Compare():
                self._run_off_loop(partial(self._compare, command), on_reply)

    def _run_off_loop(self, work: Callable[[], AnyRankMessage], on_reply: OnReply) -> None:
        """Runs the work on the checksum thread, and replies with its result.

        The work must not raise, or rank 0 would wait for the reply for ever.
        """
        self._loop.run_in_executor(self._checksum_thread, work).add_done_callback(lambda done: on_reply(done.result()))

    def _listen(self, key: str, on_reply: OnReply) -> None:
        """Starts a listener for each transport, and replies with their endpoints.

        It replies again whenever a link comes up or goes down.
        """

        def notify(link: str, is_up: bool) -> None:
            self._loop.call_soon_threadsafe(on_reply, LinkChanged(link=link, is_up=is_up))

        events = LinkEvents(up=partial(notify, is_up=True), down=partial(notify, is_up=False))
        for transport in self._transports:
            try:
                if listener := start_listener(transport, self._memory, self._binding, key, events):
                    self._listeners.append(listener)
            except TransportUnavailable as error:
                raise StartupError(str(error)) from error
            except OSError as error:
                port = self._binding.port(transport.port_offset)
                raise cannot_listen(self._binding.host, port, error, "--kv-port") from error
        endpoints = (listener.endpoint.model_copy(update={"rank": self._rank}) for listener in self._listeners)
        on_reply(Listening(endpoints=tuple(endpoints)))

    def _compute_checksum(self, command: ComputeChecksum) -> ChecksumComputed:
        """Returns the checksum of a span in this rank's pool. If the GPU has failed, the process exits."""
        try:
            ranges = target_ranges(command.route, command.table, command.span)
            fault_point("kv.checksum", (self._rank, self._memory, ranges))
            checksum = self._memory.checksum(ranges, peer_on_device=command.from_device)
            return ChecksumComputed(checksum=checksum, size=ranges.size)
        except DeviceError as error:  # No handoff could succeed, so no step would run and notice the failure.
            log.error("exiting, as its device has failed: %s", error)
            os._exit(1)
        except Exception:
            log.exception("a checksum could not be computed")
            return ChecksumComputed(checksum=None, size=0)

    def _compare(self, command: Compare) -> Compared | Finished:
        """Compares received pages with the node's own, for a KV validation."""
        try:
            theirs = read_pages(self._memory, self._layout, command.theirs)
            own = read_pages(self._memory, self._layout, command.own)
            return Compared(mismatch=compare_kv(self._layout, self._rank, command.tokens, theirs, own))
        except Exception as error:
            log.exception("the KV of a validation could not be compared")
            return Finished(error=repr(error))


class TransferServer:
    """Feeds writers' messages and ranks' replies to the tenancies, and performs the effects that need I/O.

    It runs on the node's event loop, and calls `apply_effects` after each event that can produce effects.
    """

    def __init__(
        self, loaded: LoadedEngine, context: NodeContext, tenancies: Tenancies, apply_effects: Callable[[], None]
    ) -> None:
        self.bytes_received = 0
        self._layout = loaded.layout
        self._on_device = loaded.memory.on_device
        self._context = context
        self._receivers = context.ranks
        self._tenancies = tenancies
        self._apply_effects = apply_effects
        self._pending_accepts: dict[WriterId, ReplyToWriter | None] = {}
        """The writers that their ranks have yet to allow, each with the Accepted that is held back meanwhile."""

        self._key = secrets.token_hex(16)
        binding = context.binding
        try:
            self._server = ControlServer(binding.host, binding.first_port, self._key)
        except OSError as error:
            raise cannot_listen(binding.host, binding.first_port, error, "--kv-port") from error

    async def open(self) -> TransferTarget:
        """Has every rank start to listen, and returns what prefill nodes need to reach them."""
        endpoints = [endpoint for receiver in self._receivers for endpoint in await self._listen(receiver)]
        _, port = split_address(self._server.address)
        control = self._context.binding.address(port)
        return TransferTarget(
            control=control, key=self._key, endpoints=tuple(endpoints), layout=self._layout, on_device=self._on_device
        )

    async def serve(self) -> None:
        """Feeds writers' control messages to the tenancies, for as long as the node lives."""
        async for peer, message in self._server.receive():
            if isinstance(message, FromWriter):
                self._tenancies.on_message(peer, message, self._context.now())
                self._apply_effects()

    def perform(self, effect: ReplyToWriter | AllowWrites | VerifySpan | StartFence) -> None:
        """Performs one effect. An Accepted is held back until the writer's rank has allowed its writes."""
        match effect:
            case ReplyToWriter(message=Accepted(writer_id=writer_id)) if writer_id in self._pending_accepts:
                self._pending_accepts[writer_id] = effect
            case ReplyToWriter():
                self._server.send(effect.peer, effect.message)
            case AllowWrites(tenancy, writer_id):
                self._pending_accepts[writer_id] = None
                grant = Grant(link=writer_id.link, tenancy_id=writer_id.tenancy_id, table=tenancy.table)
                self._receivers[writer_id.ranks.target].submit(grant, lambda _: self._on_granted(writer_id))
            case VerifySpan():
                command = ComputeChecksum(
                    route=effect.route, table=effect.table, span=effect.span, from_device=effect.from_device
                )
                transfer = self._context.transfers.begin()
                self._receivers[effect.rank].submit(command, partial(self._on_checksum, effect, transfer))
            case StartFence():
                for receiver in self._receivers:
                    receiver.submit(FenceLink(link=effect.link))

    def revoke(self, tenancy_id: TenancyId) -> None:
        """Withdraws the permission to write to a tenancy, on every rank."""
        for receiver in self._receivers:
            receiver.submit(Revoke(tenancy_id=tenancy_id))

    async def _listen(self, receiver: RankHandler) -> tuple[Endpoint, ...]:
        """Has one rank start to listen, and returns its endpoints. Its link events go to the tenancies from then on."""
        listening: asyncio.Future[Listening] = asyncio.Future()

        def on_reply(reply: Listening | LinkChanged) -> None:
            if isinstance(reply, Listening):
                listening.set_result(reply)
            elif reply.is_up:
                self._tenancies.on_link_up(reply.link)
            else:
                self._tenancies.on_link_down(reply.link, self._context.now())
                self._apply_effects()

        receiver.submit(Listen(key=self._key), on_reply)
        return (await listening).endpoints

    def _on_granted(self, writer_id: WriterId) -> None:
        """Sends the Accepted that was held back, now that the writer's rank allows its writes."""
        if accepted := self._pending_accepts.pop(writer_id):
            self.perform(accepted)

    def _on_checksum(self, verify: VerifySpan, transfer: int, computed: ChecksumComputed) -> None:
        self._context.transfers.end(transfer)
        self.bytes_received += computed.size
        self._tenancies.on_span_verified(verify.tenancy_id, computed.checksum == verify.checksum, self._context.now())
        self._apply_effects()

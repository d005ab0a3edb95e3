"""The I/O around the tenancies: writers' control messages, the transports' listeners, and checksums."""

import asyncio
import logging
import secrets
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from pd.http import cannot_listen
from pd.node.role import Parts, Shell
from wire.control import ControlServer
from wire.messages import FromWriter, Target, Ticket
from wire.plan import checksum, extent
from wire.tenancy import Allow, Check, Fence, Reply, Tenancies
from wire.transports.base import LinkEvents
from wire.transports.streams import split_address

log = logging.getLogger(__name__)


class Receiver:
    """Feeds events to the tenancies on the node's own thread, and calls `settle` after each."""

    def __init__(self, parts: Parts, shell: Shell, tenancies: Tenancies, settle: Callable[[], None]) -> None:
        self.bytes_received = 0
        self._parts = parts
        self._now = shell.now
        self._transfers = shell.transfers
        self._tenancies = tenancies
        self._settle = settle
        self._loop = asyncio.get_running_loop()
        self._checker = ThreadPoolExecutor(1, thread_name_prefix="checksum")

        events = LinkEvents(
            up=lambda link: self._post(lambda: tenancies.link_up(link)),
            down=lambda link: self._post(lambda: tenancies.link_down(link, self._now())),
        )
        key = secrets.token_hex(16)
        binding, port = shell.binding, shell.binding.first_port
        self._listeners = []
        try:
            self._server = ControlServer(binding.host, port, key)
            for transport in parts.transports:
                port = binding.port(transport.port_offset)
                self._listeners.append(transport.listen(parts.memory, binding, key, events))
        except OSError as error:
            raise cannot_listen(binding.host, port, error, "--kv-port") from error

        control = binding.address(split_address(self._server.address)[1])
        endpoints = tuple(listener.endpoint for listener in self._listeners)
        self.target = Target(control=control, key=key, endpoints=endpoints, layout=parts.layout)

    async def serve(self) -> None:
        async for peer, message in self._server.receive():
            if isinstance(message, FromWriter):
                self._tenancies.receive(peer, message, self._now())
                self._settle()

    def perform(self, effect: Reply | Allow | Check | Fence) -> None:
        match effect:
            case Reply():
                self._server.send(effect.peer, effect.message)
            case Allow():
                ranges = extent(self._parts.layout, effect.tenancy.table)
                for listener in self._listeners:
                    listener.allow(effect.link, effect.tenancy.ticket, ranges)
            case Check():
                self.bytes_received += int(effect.ranges.lengths.sum())
                checking = self._loop.run_in_executor(self._checker, self._check, effect)
                checking.add_done_callback(partial(self._checked, effect.ticket, self._transfers.begin()))
            case Fence():
                for listener in self._listeners:
                    listener.fence(effect.link)

    def revoke(self, ticket: Ticket) -> None:
        for listener in self._listeners:
            listener.revoke(ticket)

    def _check(self, check: Check) -> bool:
        return checksum(self._parts.memory.bytes, check.ranges) == check.checksum

    def _checked(self, ticket: Ticket, transfer: int, result: asyncio.Future[bool]) -> None:
        self._transfers.end(transfer)
        if error := result.exception():
            log.error("a checksum could not be computed", exc_info=error)
        self._tenancies.checked(ticket, not error and result.result(), self._now())
        self._settle()

    def _post(self, event: Callable[[], None]) -> None:
        def apply() -> None:
            event()
            self._settle()

        self._loop.call_soon_threadsafe(apply)

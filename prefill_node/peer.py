"""The I/O towards one decode node: a control socket, a link, and the thread that copies over it."""

import asyncio
import logging
import secrets
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from wire.control import ControlClient
from wire.memory import PoolMemory
from wire.messages import FromWriter, Refused, Target, Ticket, ToWriter
from wire.plan import Copies, checksum
from wire.transports.base import Link, LinkError, Transport
from wire.transports.choice import open_link

log = logging.getLogger(__name__)


class Sent(NamedTuple):
    checksum: int
    transport: str
    seconds: float


class Peer:
    """Callbacks run on the node's own thread."""

    def __init__(
        self,
        target: Target,
        memory: PoolMemory,
        transports: tuple[Transport, ...],
        on_link: Callable[[], None],
        on_message: Callable[["Peer", ToWriter], None],
    ) -> None:
        self.link_name = secrets.token_hex(16)
        self.error: str | None = None
        """Why the link is of no more use."""

        self._memory = memory
        self._link: Link | None = None
        self._transport = ""
        self._writes = 0
        self._copier = ThreadPoolExecutor(1, thread_name_prefix="copy")
        self._control = ControlClient(target.control, self.link_name, [target.key], queue_while_down=True)
        self._task = asyncio.create_task(self._run(target, transports, on_link, on_message))

    @property
    def is_linked(self) -> bool:
        return self._link is not None and self.error is None

    def send(self, message: FromWriter) -> None:
        self._control.send(message)

    def write(self, ticket: Ticket, copies: Copies, done: Callable[[Sent | None], None]) -> None:
        """`done` gets None if the link failed."""

        def copy() -> Sent:
            assert self._link is not None
            began_at = time.monotonic()
            self._link.write(ticket, copies)
            seconds = time.monotonic() - began_at
            return Sent(checksum(self._memory.bytes, copies.source), self._transport, seconds)

        def finish(result: asyncio.Future[Sent]) -> None:
            self._writes -= 1
            if error := result.exception():
                self.error = self.error or str(error)
            done(None if error else result.result())

        self._writes += 1
        asyncio.get_running_loop().run_in_executor(self._copier, copy).add_done_callback(finish)

    def probe(self) -> None:
        """Notices a dead or fenced link between writes. A mapping would keep a dead node's memory alive."""
        if self._link is not None and self._writes == 0 and not self._link.is_open():
            self.error = self.error or "the decode node ended the link"

    def close(self) -> None:
        assert self._writes == 0
        self._task.cancel()
        self._control.close()
        if self._link is not None:
            self._copier.submit(self._link.close)  # Deregistering a pool takes a while.
        self._copier.shutdown(wait=False)

    async def _run(
        self,
        target: Target,
        transports: tuple[Transport, ...],
        on_link: Callable[[], None],
        on_message: Callable[["Peer", ToWriter], None],
    ) -> None:
        try:
            self._transport, self._link = await asyncio.get_running_loop().run_in_executor(
                self._copier, open_link, self._memory, transports, target.endpoints, target.key, self.link_name
            )
            log.info("writing KV to the decode node at %s over %s", target.control, self._transport)
        except LinkError as error:
            self.error = str(error)
        on_link()

        async for message in self._control.receive():
            if isinstance(message, ToWriter):
                on_message(self, message)
            elif isinstance(message, Refused):
                log.warning("the decode node at %s refused a message: %r", target.control, message.detail)

"""Connects one rank of this prefill node to one rank of a decode node."""

import asyncio
import logging
import secrets
from collections.abc import Callable

from pd.distributed.channel import RankHandler
from pd.distributed.messages import Finished
from pd.distributed.transfer_messages import CloseLink, Connect, Connected, Copied, Copy, ProbeLink
from wire.control import ControlClient
from wire.kv.plan import RankPair
from wire.messages import FromWriter, MessageRefused, ToWriter, TransferTarget

log = logging.getLogger(__name__)


class DecodeConnection:
    """A control socket to a decode node, in this process, and a KV link to it, in the source rank's process.

    It serves any number of tenancies. `on_link` is called once the link is up or has failed to open. All callbacks run
    on the node's event loop.
    """

    def __init__(
        self,
        target: TransferTarget,
        ranks: RankPair,
        kv_sender: RankHandler,
        on_link: Callable[[], None],
        on_message: Callable[["DecodeConnection", ToWriter], None],
    ) -> None:
        self.link_name = secrets.token_hex(16)
        self.transport = ""  # until the link is up
        self.error: str | None = None
        """Why the link has failed, if it has."""

        self._address = target.control
        self._kv_sender = kv_sender
        self._on_link = on_link
        self._writes_in_flight = 0
        self._is_probing = False
        self._control = ControlClient(target.control, self.link_name, [target.key], queue_while_down=True)
        self._task = asyncio.create_task(self._listen(on_message))

        endpoints = tuple(endpoint for endpoint in target.endpoints if endpoint.rank == ranks.target)
        kv_sender.submit(Connect(link=self.link_name, endpoints=endpoints, key=target.key), self._on_connected)

    @property
    def is_linked(self) -> bool:
        return bool(self.transport) and self.error is None

    def send(self, message: FromWriter) -> None:
        self._control.send(message)

    def write(self, command: Copy, on_done: Callable[[Copied | None], None]) -> None:
        """Starts a copy. `on_done` gets its result, or None if the link failed."""

        def finish(reply: Copied | Finished) -> None:
            self._writes_in_flight -= 1
            if isinstance(reply, Finished):
                self.error = self.error or reply.error
            on_done(reply if isinstance(reply, Copied) else None)

        self._writes_in_flight += 1
        self._kv_sender.submit(command, finish)

    def probe(self) -> None:
        """Checks an idle link, and sets `error` if the decode node has died or has fenced it.

        Without this check, an idle link that maps a dead node's pool would keep that pool in memory.
        """
        if self.is_linked and self._writes_in_flight == 0 and not self._is_probing:
            self._is_probing = True
            self._kv_sender.submit(ProbeLink(link=self.link_name), self._on_probed)

    def close(self) -> None:
        assert self._writes_in_flight == 0
        self._task.cancel()
        self._control.close()
        self._kv_sender.submit(CloseLink(link=self.link_name))

    def _on_connected(self, reply: Connected | Finished) -> None:
        if isinstance(reply, Finished):
            self.error = reply.error
        else:
            self.transport = reply.transport
            log.info("writing KV to the decode node at %s over %s", self._address, self.transport)
        self._on_link()

    def _on_probed(self, reply: Finished) -> None:
        self._is_probing = False
        self.error = self.error or reply.error

    async def _listen(self, on_message: Callable[["DecodeConnection", ToWriter], None]) -> None:
        async for message in self._control.receive():
            if isinstance(message, ToWriter):
                on_message(self, message)
            elif isinstance(message, MessageRefused):
                log.warning("the decode node at %s refused a message: %r", self._address, message.detail)

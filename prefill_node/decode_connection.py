"""The way from one of this node's ranks to one rank of a decode node: a control socket here, and that rank's link."""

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
    """Callbacks run on the node's own thread."""

    def __init__(
        self,
        target: TransferTarget,
        ranks: RankPair,
        outlet: RankHandler,
        on_link: Callable[[], None],
        on_message: Callable[["DecodeConnection", ToWriter], None],
    ) -> None:
        self.link_name = secrets.token_hex(16)
        self.transport = ""  # until the link is up
        self.error: str | None = None
        """Why the link is of no more use."""

        self._address = target.control
        self._outlet = outlet
        self._on_link = on_link
        self._writes = 0
        self._is_probing = False
        self._control = ControlClient(target.control, self.link_name, [target.key], queue_while_down=True)
        self._task = asyncio.create_task(self._listen(on_message))

        endpoints = tuple(endpoint for endpoint in target.endpoints if endpoint.rank == ranks.target)
        outlet.submit(Connect(link=self.link_name, endpoints=endpoints, key=target.key), self._connected)

    @property
    def is_linked(self) -> bool:
        return bool(self.transport) and self.error is None

    def send(self, message: FromWriter) -> None:
        self._control.send(message)

    def write(self, order: Copy, done: Callable[[Copied | None], None]) -> None:
        """`done` gets None if the link failed."""

        def finish(answer: Copied | Finished) -> None:
            self._writes -= 1
            if isinstance(answer, Finished):
                self.error = self.error or answer.error
            done(answer if isinstance(answer, Copied) else None)

        self._writes += 1
        self._outlet.submit(order, finish)

    def probe(self) -> None:
        """Notices a dead or fenced link between writes. A mapping would keep a dead node's memory alive."""
        if self.is_linked and self._writes == 0 and not self._is_probing:
            self._is_probing = True
            self._outlet.submit(ProbeLink(link=self.link_name), self._probed)

    def close(self) -> None:
        assert self._writes == 0
        self._task.cancel()
        self._control.close()
        self._outlet.submit(CloseLink(link=self.link_name))

    def _connected(self, answer: Connected | Finished) -> None:
        if isinstance(answer, Finished):
            self.error = answer.error
        else:
            self.transport = answer.transport
            log.info("writing KV to the decode node at %s over %s", self._address, self.transport)
        self._on_link()

    def _probed(self, answer: Finished) -> None:
        self._is_probing = False
        self.error = self.error or answer.error

    async def _listen(self, on_message: Callable[["DecodeConnection", ToWriter], None]) -> None:
        async for message in self._control.receive():
            if isinstance(message, ToWriter):
                on_message(self, message)
            elif isinstance(message, MessageRefused):
                log.warning("the decode node at %s refused a message: %r", self._address, message.detail)

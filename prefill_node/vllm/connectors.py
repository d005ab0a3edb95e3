"""Serves the node's end of its channels to the connectors in vLLM."""

import asyncio
import itertools
from collections.abc import Callable
from typing import NoReturn

from pd.distributed.channel import OnReply, no_reply
from pd.distributed.envelope import AnyRankMessage
from pd.distributed.transfer_messages import CloseLink, Connect, Copy, ProbeLink
from pd.errors import StartupError
from prefill_node.vllm.plugin.messages import (
    ENVELOPES,
    MAX_MESSAGE_BYTES,
    ConnectorChannel,
    ConnectorEnvelope,
    ConnectorMessage,
    VllmIncompatible,
    VllmRankHello,
    VllmSchedulerHello,
)
from prefill_node.vllm.process import VllmLost
from wire.channel import AsyncChannel

EXIT_CAUSE_WAIT_S = 1.0
"""After a connector has gone, the node waits this long for a better cause, such as vLLM's exit status."""


class VllmRankClient:
    """Sends commands to the KV sender in one of vLLM's ranks, as if it were a rank of pd's own."""

    def __init__(self, hello: VllmRankHello, channel: ConnectorChannel) -> None:
        self.hello = hello
        self._channel = channel
        self._numbers = itertools.count(1)
        self._waiting: dict[int, OnReply] = {}

    def submit(self, command: AnyRankMessage, on_reply: OnReply = no_reply) -> None:
        """Sends a command to the rank. `on_reply` is later called with its reply, on the event loop."""
        assert isinstance(command, Connect | Copy | ProbeLink | CloseLink)
        number = next(self._numbers)
        self._channel.send(ConnectorEnvelope(body=command, number=number))
        if on_reply is not no_reply:
            self._waiting[number] = on_reply

    def on_reply_message(self, envelope: ConnectorEnvelope) -> None:
        self._waiting.pop(envelope.number)(envelope.body)


class ConnectorServer:
    """Accepts a connection from vLLM's scheduler and from each of its ranks, and routes their messages."""

    def __init__(self) -> None:
        self.on_scheduler_message: Callable[[ConnectorMessage], None] = no_reply
        self._scheduler: asyncio.Future[tuple[VllmSchedulerHello, ConnectorChannel]] = asyncio.Future()
        self._ranks: dict[int, VllmRankClient] = {}
        self._rank_connected = asyncio.Event()
        self._new_channels: asyncio.Queue[ConnectorChannel] = asyncio.Queue()

    async def listen(self, path: str) -> None:
        def on_connection(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
            self._new_channels.put_nowait(AsyncChannel(ENVELOPES, ENVELOPES, reader, writer))

        try:
            self._server = await asyncio.start_unix_server(on_connection, path, limit=MAX_MESSAGE_BYTES)
        except OSError as error:
            raise StartupError(f"cannot listen at {path}: {error}; set TMPDIR to a short path") from error

    async def serve(self) -> NoReturn:
        """Reads all connectors' messages. Raises StartupError when one refuses vLLM or goes away."""
        async with asyncio.TaskGroup() as group:
            while True:
                group.create_task(self._read_messages(await self._new_channels.get()))

    async def wait_for_connectors(self) -> tuple[VllmSchedulerHello, list[VllmRankClient]]:
        """Waits until all connectors have connected. Returns the scheduler's hello, and the ranks' clients in order."""
        hello, _ = await self._scheduler
        while len(self._ranks) < hello.ranks:
            self._rank_connected.clear()
            await self._rank_connected.wait()
        return hello, [self._ranks[rank] for rank in range(hello.ranks)]

    def send_to_scheduler(self, body: ConnectorMessage) -> None:
        _, channel = self._scheduler.result()
        channel.send(ConnectorEnvelope(body=body))

    async def _read_messages(self, channel: ConnectorChannel) -> NoReturn:
        """Routes one connector's messages. Its first one says whether it is the scheduler's or a rank's."""
        client = None
        async for envelope in channel.messages():
            match envelope.body:
                case VllmIncompatible(cause=cause):
                    raise StartupError(f"this vLLM cannot be a prefill node: {cause}")
                case VllmSchedulerHello() as scheduler:
                    self._scheduler.set_result((scheduler, channel))
                case VllmRankHello() as rank:
                    client = self._ranks[rank.rank] = VllmRankClient(rank, channel)
                    self._rank_connected.set()
                case _ if client is not None:
                    client.on_reply_message(envelope)
                case body:
                    self.on_scheduler_message(body)

        await asyncio.sleep(EXIT_CAUSE_WAIT_S)
        who = f"rank {client.hello.rank}" if client else "scheduler"
        raise VllmLost(f"vLLM's {who} has gone")

"""The node's end of its channels to the connectors in vLLM."""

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

LAST_WORDS_S = 1.0
"""After a connector has gone: the wait for a better account of why."""


class VllmRankClient:
    """Orders to one rank's outlet."""

    def __init__(self, hello: VllmRankHello, channel: ConnectorChannel) -> None:
        self.hello = hello
        self._channel = channel
        self._numbers = itertools.count(1)
        self._waiting: dict[int, OnReply] = {}

    def submit(self, command: AnyRankMessage, on_reply: OnReply = no_reply) -> None:
        assert isinstance(command, Connect | Copy | ProbeLink | CloseLink)
        number = next(self._numbers)
        self._channel.send(ConnectorEnvelope(body=command, number=number))
        if on_reply is not no_reply:
            self._waiting[number] = on_reply

    def on_reply_message(self, note: ConnectorEnvelope) -> None:
        self._waiting.pop(note.number)(note.body)


class ConnectorServer:
    def __init__(self) -> None:
        self.on_scheduler_message: Callable[[ConnectorMessage], None] = no_reply
        self._scheduler: asyncio.Future[tuple[VllmSchedulerHello, ConnectorChannel]] = asyncio.Future()
        self._ranks: dict[int, VllmRankClient] = {}
        self._rank_came = asyncio.Event()
        self._arrivals: asyncio.Queue[ConnectorChannel] = asyncio.Queue()

    async def listen(self, path: str) -> None:
        def arrive(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
            self._arrivals.put_nowait(AsyncChannel(ENVELOPES, ENVELOPES, reader, writer))

        try:
            self._server = await asyncio.start_unix_server(arrive, path, limit=MAX_MESSAGE_BYTES)
        except OSError as error:
            raise StartupError(f"cannot listen at {path}: {error}; set TMPDIR to a short path") from error

    async def serve(self) -> NoReturn:
        async with asyncio.TaskGroup() as group:
            while True:
                group.create_task(self._follow(await self._arrivals.get()))

    async def wait_for_connectors(self) -> tuple[VllmSchedulerHello, list[VllmRankClient]]:
        here, _ = await self._scheduler
        while len(self._ranks) < here.ranks:
            self._rank_came.clear()
            await self._rank_came.wait()
        return here, [self._ranks[rank] for rank in range(here.ranks)]

    def send_to_scheduler(self, body: ConnectorMessage) -> None:
        _, channel = self._scheduler.result()
        channel.send(ConnectorEnvelope(body=body))

    async def _follow(self, channel: ConnectorChannel) -> NoReturn:
        line = None
        async for note in channel.messages():
            match note.body:
                case VllmIncompatible(cause=cause):
                    raise StartupError(f"this vLLM cannot be a prefill node: {cause}")
                case VllmSchedulerHello() as scheduler:
                    self._scheduler.set_result((scheduler, channel))
                case VllmRankHello() as rank:
                    line = self._ranks[rank.rank] = VllmRankClient(rank, channel)
                    self._rank_came.set()
                case _ if line is not None:
                    line.on_reply_message(note)
                case body:
                    self.on_scheduler_message(body)

        await asyncio.sleep(LAST_WORDS_S)
        who = f"rank {line.hello.rank}" if line else "scheduler"
        raise VllmLost(f"vLLM's {who} has gone")

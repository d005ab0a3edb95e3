"""A connector's end of its channel to the node. It has a thread of its own, so no step of vLLM waits for it."""

import asyncio
import logging
import os
import queue
import socket
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial

import torch

from pd.distributed.transfer_messages import CloseLink, Connect, Copy, ProbeLink
from prefill_node.transfer import KVSender
from prefill_node.vllm.plugin.caches import VllmKVCache
from prefill_node.vllm.plugin.messages import (
    ENVELOPES,
    MAX_MESSAGE_BYTES,
    BlockUsage,
    ConnectorChannel,
    ConnectorConfig,
    ConnectorEnvelope,
    ConnectorMessage,
    FreeBlocks,
)
from wire.channel import AsyncChannel
from wire.kv.memory import Memory, PoolMemory
from wire.kv.plan import PageTable
from wire.transports.base import Transport

USAGE_S = 0.1

log = logging.getLogger(__name__)


def connect_to_node(terms: ConnectorConfig, first: ConnectorMessage) -> socket.socket:
    connection = socket.socket(socket.AF_UNIX)
    connection.connect(terms.socket)
    connection.sendall(ENVELOPES.encode(ConnectorEnvelope(body=first)))
    return connection


class ConnectorEndpoint(ABC):
    def __init__(self, connection: socket.socket) -> None:
        self._loop = asyncio.new_event_loop()
        self._channel: ConnectorChannel
        linked = threading.Event()
        threading.Thread(target=self._run, args=(connection, linked), name="pd", daemon=True).start()
        linked.wait()

    def send(self, body: ConnectorMessage) -> None:
        """From any thread."""
        self._loop.call_soon_threadsafe(self._send, body)

    def _send(self, body: ConnectorMessage, number: int = 0) -> None:
        self._channel.send(ConnectorEnvelope(body=body, number=number))

    @abstractmethod
    def _take(self, note: ConnectorEnvelope) -> None: ...

    def _run(self, connection: socket.socket, linked: threading.Event) -> None:
        try:
            self._loop.run_until_complete(self._serve(connection, linked))
        except Exception:  # Blocks and links would be held for ever.
            log.exception("exiting, as pd's connector has crashed")
            os._exit(1)

    async def _serve(self, connection: socket.socket, linked: threading.Event) -> None:
        reader, writer = await asyncio.open_unix_connection(sock=connection, limit=MAX_MESSAGE_BYTES)
        self._channel = AsyncChannel(ENVELOPES, ENVELOPES, reader, writer)
        linked.set()
        async for note in self._channel.messages():
            self._take(note)


class SchedulerEndpoint(ConnectorEndpoint):
    def __init__(self, connection: socket.socket) -> None:
        self._freed: queue.SimpleQueue[str] = queue.SimpleQueue()
        super().__init__(connection)

    def report(self, usage: Callable[[], BlockUsage]) -> None:
        """From now on, whenever it has changed. vLLM calls no connector once it is idle."""

        def look(last: BlockUsage) -> None:
            latest = usage()
            if latest != last:
                self._send(latest)
            self._loop.call_later(USAGE_S, look, latest)

        self._loop.call_soon_threadsafe(look, BlockUsage())

    def take_freed(self) -> set[str]:
        return {self._freed.get() for _ in range(self._freed.qsize())}

    def _take(self, note: ConnectorEnvelope) -> None:
        assert isinstance(note.body, FreeBlocks)
        self._freed.put(note.body.request)


class StagedKVSender(KVSender):
    """Each link has a stage in host memory, where a span is laid out before it is sent."""

    def __init__(self, cache: VllmKVCache, transports: tuple[Transport, ...], stage_bytes: int) -> None:
        super().__init__(transports, lambda: PoolMemory(stage_bytes, shareable=False))
        self._cache = cache

    def _source_table(self, order: Copy, memory: Memory) -> PageTable:
        assert isinstance(memory, PoolMemory)
        return self._cache.copy_to_pages(order.source.pages, order.span, torch.from_numpy(memory.bytes))


class RankEndpoint(ConnectorEndpoint):
    def __init__(self, connection: socket.socket, outlet: KVSender) -> None:
        self._outlet = outlet
        super().__init__(connection)

    def _take(self, note: ConnectorEnvelope) -> None:
        assert isinstance(note.body, Connect | Copy | ProbeLink | CloseLink)
        self._outlet.submit(note.body, partial(self._send, number=note.number))

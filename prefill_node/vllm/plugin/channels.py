"""Serves a connector's end of its channel to the node, on a thread of its own, so that no step of vLLM waits for it."""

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

USAGE_POLL_S = 0.1

log = logging.getLogger(__name__)


def connect_to_node(config: ConnectorConfig, first: ConnectorMessage) -> socket.socket:
    """Connects to the node's socket, and sends the connector's first message."""
    connection = socket.socket(socket.AF_UNIX)
    connection.connect(config.socket)
    connection.sendall(ENVELOPES.encode(ConnectorEnvelope(body=first)))
    return connection


class ConnectorEndpoint(ABC):
    """Runs an event loop for one connector's channel. If that loop crashes, the whole process exits."""

    def __init__(self, connection: socket.socket) -> None:
        self._loop = asyncio.new_event_loop()
        self._channel: ConnectorChannel
        connected = threading.Event()
        threading.Thread(target=self._run, args=(connection, connected), name="pd", daemon=True).start()
        connected.wait()

    def send(self, body: ConnectorMessage) -> None:
        """Sends a message to the node. Any thread may call it."""
        self._loop.call_soon_threadsafe(self._send, body)

    def _send(self, body: ConnectorMessage, number: int = 0) -> None:
        self._channel.send(ConnectorEnvelope(body=body, number=number))

    @abstractmethod
    def _on_message(self, envelope: ConnectorEnvelope) -> None: ...

    def _run(self, connection: socket.socket, connected: threading.Event) -> None:
        try:
            self._loop.run_until_complete(self._serve(connection, connected))
        except Exception:  # Blocks and links would be held for ever.
            log.exception("exiting, as pd's connector has crashed")
            os._exit(1)

    async def _serve(self, connection: socket.socket, connected: threading.Event) -> None:
        reader, writer = await asyncio.open_unix_connection(sock=connection, limit=MAX_MESSAGE_BYTES)
        self._channel = AsyncChannel(ENVELOPES, ENVELOPES, reader, writer)
        connected.set()
        async for envelope in self._channel.messages():
            self._on_message(envelope)


class SchedulerEndpoint(ConnectorEndpoint):
    """The endpoint in vLLM's scheduler. It collects the requests that the node frees."""

    def __init__(self, connection: socket.socket) -> None:
        self._freed: queue.SimpleQueue[str] = queue.SimpleQueue()
        super().__init__(connection)

    def report(self, usage: Callable[[], BlockUsage]) -> None:
        """Polls `usage` from now on, and sends each change. An idle vLLM calls no connector, so polling is needed."""

        def poll(last: BlockUsage) -> None:
            latest = usage()
            if latest != last:
                self._send(latest)
            self._loop.call_later(USAGE_POLL_S, poll, latest)

        self._loop.call_soon_threadsafe(poll, BlockUsage())

    def take_freed(self) -> set[str]:
        """Returns the requests that the node has freed since the last call."""
        return {self._freed.get() for _ in range(self._freed.qsize())}

    def _on_message(self, envelope: ConnectorEnvelope) -> None:
        assert isinstance(envelope.body, FreeBlocks)
        self._freed.put(envelope.body.request)


class StagedKVSender(KVSender):
    """Sends KV from vLLM's cache. Each link has a staging buffer in host memory, where a span is laid out as pages."""

    def __init__(self, cache: VllmKVCache, transports: tuple[Transport, ...], staging_bytes: int) -> None:
        super().__init__(transports, lambda: PoolMemory(staging_bytes, shareable=False))
        self._cache = cache

    def _source_table(self, command: Copy, memory: Memory) -> PageTable:
        assert isinstance(memory, PoolMemory)
        return self._cache.copy_to_pages(command.source.pages, command.span, torch.from_numpy(memory.bytes))


class RankEndpoint(ConnectorEndpoint):
    """The endpoint in one of vLLM's ranks. It passes the node's commands to a KV sender, and returns its replies."""

    def __init__(self, connection: socket.socket, sender: KVSender) -> None:
        self._sender = sender
        super().__init__(connection)

    def _on_message(self, envelope: ConnectorEnvelope) -> None:
        assert isinstance(envelope.body, Connect | Copy | ProbeLink | CloseLink)
        self._sender.submit(envelope.body, partial(self._send, number=envelope.number))

"""Carries typed messages between two processes, as one line of JSON each.

A protocol is a `LineFormat` for each direction. `Channel` speaks it with blocking calls, and `AsyncChannel` on an event
loop, so the two ends need not be of one kind. A channel is as private as the socket or the pipes under it, and
authenticates nobody. Its stream ends when the peer closes it or dies, and a line that was cut short is dropped.

This module uses only the standard library and pydantic, because it also runs in vLLM's environment.
"""

import asyncio
import os
import select
import time
from collections import deque
from collections.abc import AsyncIterator
from typing import Any, Generic, Protocol, TypeVar

from pydantic import TypeAdapter, ValidationError

READ_BYTES = 64 * 2**10

Message = TypeVar("Message")
Incoming = TypeVar("Incoming")
Outgoing = TypeVar("Outgoing")


class HasFileno(Protocol):
    """A socket, a pipe or a file."""

    def fileno(self) -> int: ...


class BadMessage(ValueError):
    """A line is no message of the expected type. The error quotes none of its values, which may be secret."""


class LineFormat(Generic[Message]):
    """Encodes and decodes the messages of one type, which may be any that pydantic can validate."""

    def __init__(self, message_type: Any, prefix: bytes = b"") -> None:
        """A prefix marks the messages on a stream that other programs write to as well."""
        self.prefix = prefix
        self._adapter: TypeAdapter[Message] = TypeAdapter(message_type)

    def encode(self, message: Message) -> bytes:
        return self.prefix + self._adapter.dump_json(message) + b"\n"

    def decode(self, line: bytes) -> Message:
        """Parses a line from its prefix on, since other output may stand before that. Raises BadMessage."""
        try:
            return self._adapter.validate_json(line.partition(self.prefix)[2] if self.prefix else line)
        except ValidationError as error:
            first = error.errors()[0]
            raise BadMessage(f"a line is not a valid message: {first['type']} at {first['loc']}") from None


class Channel(Generic[Incoming, Outgoing]):
    """A blocking channel over a socket, or over two pipes. One thread may send while another receives."""

    def __init__(
        self,
        incoming: LineFormat[Incoming],
        outgoing: LineFormat[Outgoing],
        reader: HasFileno,
        writer: HasFileno | None = None,
    ) -> None:
        """Without a `writer`, the reader is written to as well. The caller closes both."""
        self._incoming = incoming
        self._outgoing = outgoing
        self._reader = reader
        self._writer = writer or reader
        self._lines: deque[bytes] = deque()
        self._partial_line = b""

    def fileno(self) -> int:
        """Returns the descriptor that becomes readable when more arrives, or when the stream ends."""
        return self._reader.fileno()

    def send(self, message: Outgoing) -> None:
        """Writes a whole message. Raises OSError if the peer has gone."""
        unsent = self._outgoing.encode(message)
        while unsent:
            unsent = unsent[os.write(self._writer.fileno(), unsent) :]

    def receive(self, deadline: float | None = None) -> Incoming | None:
        """Waits for the next message, and returns None at the end of the stream.

        Raises TimeoutError at the deadline, which is a time of `time.monotonic`. After a BadMessage it can be called
        again, for the next line.
        """
        while not self._lines:
            if deadline is not None:
                self._wait_until_readable(deadline)
            if not self._read():
                return None
        return self._incoming.decode(self._lines.popleft())

    def receive_ready(self) -> list[Incoming] | None:
        """Reads once, and returns the messages that are whole, or None at the end of the stream.

        It does not block if a selector has found the channel readable.
        """
        if not self._read() and not self._lines:
            return None
        return [self._incoming.decode(self._lines.popleft()) for _ in range(len(self._lines))]

    def _wait_until_readable(self, deadline: float) -> None:
        poller = select.poll()
        poller.register(self._reader, select.POLLIN)
        remaining_s = deadline - time.monotonic()
        if remaining_s <= 0 or not poller.poll(1000 * remaining_s):
            raise TimeoutError("timed out")

    def _read(self) -> bool:
        """Buffers what one read brings. Returns False at the end of the stream."""
        try:
            data = os.read(self._reader.fileno(), READ_BYTES)
        except ConnectionError:  # The peer died before it had read all that it was sent.
            return False
        *lines, self._partial_line = (self._partial_line + data).split(b"\n")
        self._lines.extend(lines)
        return bool(data)


class AsyncChannel(Generic[Incoming, Outgoing]):
    """A channel over asyncio's streams. The reader's `limit` bounds the size of a message."""

    def __init__(
        self,
        incoming: LineFormat[Incoming],
        outgoing: LineFormat[Outgoing],
        reader: asyncio.StreamReader,
        writer: asyncio.StreamWriter,
    ) -> None:
        self._incoming = incoming
        self._outgoing = outgoing
        self._reader = reader
        self._writer = writer

    def send(self, message: Outgoing) -> None:
        """Queues a message, or drops it if the peer has gone. It never blocks, so the caller must bound the queue."""
        if not self._writer.is_closing():
            self._writer.write(self._outgoing.encode(message))

    async def messages(self) -> AsyncIterator[Incoming]:
        """Yields messages until the stream ends.

        A line that is invalid or too long raises ValueError, unless the format has a prefix. Such a line is then taken
        for another program's output, and skipped.
        """
        while True:
            try:
                line = await self._reader.readline()
                if not line.endswith(b"\n"):
                    return
                message = self._incoming.decode(line)
            except ConnectionError:
                return
            except ValueError:
                if self._incoming.prefix:
                    continue
                raise
            yield message

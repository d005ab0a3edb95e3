"""Sends KV from one rank of a prefill node: it opens that rank's links, and copies over each on a thread of its own."""

import asyncio
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from pd.distributed.messages import Finished, RankMessage
from pd.distributed.transfer_messages import CloseLink, Connect, Connected, Copied, Copy, ProbeLink
from wire.kv.memory import Memory
from wire.kv.plan import PageTable, plan_copies
from wire.transports.base import Link, Transport
from wire.transports.registry import open_link

OnReply = Callable[[Any], None]


class KVSender:
    """Executes the role's commands for one rank's links.

    A Connect or a Copy that fails is answered with Finished. A link must be probed only while it has no other command.
    """

    def __init__(self, transports: tuple[Transport, ...], memory: Callable[[], Memory]) -> None:
        """Starts with no links. Each new link reads from the memory that a call to `memory` returns."""
        self._transports = transports
        self._memory = memory
        self._copy_threads: dict[str, ThreadPoolExecutor] = {}
        self._links: dict[str, tuple[Link, Memory]] = {}

    def submit(self, command: RankMessage, on_reply: OnReply = lambda reply: None) -> None:
        """Starts a command. `on_reply` gets its reply on the event loop, but CloseLink has none."""
        match command:
            case Connect():
                self._copy_threads[command.link] = ThreadPoolExecutor(1, thread_name_prefix="copy")
                self._run_on_link_thread(command.link, lambda: self._connect(command), on_reply)
            case Copy():
                self._run_on_link_thread(command.link, lambda: self._copy(command), on_reply)
            case ProbeLink():
                link, _ = self._links[command.link]
                on_reply(Finished(error=None if link.is_open() else "the decode node ended the link"))
            case CloseLink():
                copy_thread = self._copy_threads.pop(command.link)
                copy_thread.submit(self._close, command.link)  # Deregistering a pool takes a while.
                copy_thread.shutdown(wait=False)

    def _run_on_link_thread(self, link: str, job: Callable[[], RankMessage], on_reply: OnReply) -> None:
        """Runs a job on the link's thread, and replies on the event loop with its result or its error."""

        def finish(result: asyncio.Future[RankMessage]) -> None:
            error = result.exception()
            if error is None:
                on_reply(result.result())
            else:
                on_reply(Finished(error=str(error) or repr(error)))

        asyncio.get_running_loop().run_in_executor(self._copy_threads[link], job).add_done_callback(finish)

    def _connect(self, command: Connect) -> Connected:
        memory = self._memory()
        name, link = open_link(memory, self._transports, command.endpoints, command.key, command.link)
        self._links[command.link] = link, memory
        return Connected(transport=name)

    def _copy(self, command: Copy) -> Copied:
        """Writes one span to the decode node's pool, and returns the checksum of the bytes that were read."""
        link, memory = self._links[command.link]
        copies = plan_copies(command.route, self._source_table(command, memory), command.target, command.span)
        began_at = time.monotonic()
        link.write(command.tenancy_id, copies)
        seconds = time.monotonic() - began_at
        checksum = memory.checksum(copies.source, peer_on_device=command.to_device)
        return Copied(checksum=checksum, size=copies.source.size, seconds=seconds)

    def _source_table(self, command: Copy, memory: Memory) -> PageTable:
        """Returns where the span lies in the link's memory. A subclass may first gather it there."""
        return command.source

    def _close(self, name: str) -> None:
        if name in self._links:
            link, _ = self._links.pop(name)
            link.close()

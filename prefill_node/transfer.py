"""One rank's links to decode ranks, each with a thread that copies over it."""

import asyncio
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from pd.distributed.envelope import AnyRankMessage
from pd.distributed.messages import Finished
from pd.distributed.transfer_messages import CloseLink, Connect, Connected, Copied, Copy, ProbeLink
from wire.kv.memory import Memory
from wire.kv.plan import PageTable, plan_copies
from wire.transports.base import Link, Transport
from wire.transports.registry import open_link

Answer = Callable[[Any], None]


class KVSender:
    """A Connect or a Copy that fails is answered with Finished. A link is probed only while it has no other order."""

    def __init__(self, transports: tuple[Transport, ...], memory: Callable[[], Memory]) -> None:
        """`memory` gives what a new link will read from."""
        self._transports = transports
        self._memory = memory
        self._copiers: dict[str, ThreadPoolExecutor] = {}
        self._links: dict[str, tuple[Link, Memory]] = {}

    def submit(self, order: AnyRankMessage, answer: Answer = lambda answer: None) -> None:
        match order:
            case Connect():
                self._copiers[order.link] = ThreadPoolExecutor(1, thread_name_prefix="copy")
                self._start(order.link, lambda: self._connect(order), answer)
            case Copy():
                self._start(order.link, lambda: self._copy(order), answer)
            case ProbeLink():
                link, _ = self._links[order.link]
                answer(Finished(error=None if link.is_open() else "the decode node ended the link"))
            case CloseLink():
                copier = self._copiers.pop(order.link)
                copier.submit(self._close, order.link)  # Deregistering a pool takes a while.
                copier.shutdown(wait=False)

    def _start(self, link: str, job: Callable[[], AnyRankMessage], answer: Answer) -> None:
        def finish(result: asyncio.Future[AnyRankMessage]) -> None:
            error = result.exception()
            answer(result.result() if error is None else Finished(error=str(error) or repr(error)))

        asyncio.get_running_loop().run_in_executor(self._copiers[link], job).add_done_callback(finish)

    def _connect(self, order: Connect) -> Connected:
        memory = self._memory()
        name, link = open_link(memory, self._transports, order.endpoints, order.key, order.link)
        self._links[order.link] = link, memory
        return Connected(transport=name)

    def _copy(self, order: Copy) -> Copied:
        link, memory = self._links[order.link]
        copies = plan_copies(order.route, self._source_table(order, memory), order.target, order.span)
        began_at = time.monotonic()
        link.write(order.ticket, copies)
        seconds = time.monotonic() - began_at
        checksum = memory.checksum(copies.source, peer_on_device=order.to_device)
        return Copied(checksum=checksum, size=copies.source.size, seconds=seconds)

    def _source_table(self, order: Copy, memory: Memory) -> PageTable:
        """Where the span lies in the link's memory."""
        return order.source

    def _close(self, name: str) -> None:
        if name in self._links:
            link, _ = self._links.pop(name)
            link.close()

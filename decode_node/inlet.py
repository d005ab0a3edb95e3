"""One rank's listeners, and the checks of what came through them."""

import asyncio
import logging
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from decode_node.likeness import compare_kv, read_pages
from pd.errors import StartupError
from pd.http import cannot_listen
from pd.node.role import RankPool
from pd.ranks.line import OnReply, no_reply
from pd.ranks.messages import (
    AnyRankMessage,
    ChecksumComputed,
    Compare,
    Compared,
    ComputeChecksum,
    FenceLink,
    Finished,
    Grant,
    LinkChanged,
    Listen,
    Listening,
    Revoke,
)
from wire.memory import DeviceError
from wire.plan import Ranges, page_ranges, target_ranges
from wire.transports.base import LinkEvents, LinkListener, TransportUnavailable
from wire.transports.choice import start_listener

log = logging.getLogger(__name__)


class KVReceiver:
    """A Revoke holds before the next order is taken, so it comes before any other use of the pages on this rank."""

    def __init__(self, pool: RankPool) -> None:
        self._pool = pool
        self._listeners: list[LinkListener] = []
        self._loop = asyncio.get_running_loop()
        self._checker = ThreadPoolExecutor(1, thread_name_prefix="checksum")

    def submit(self, order: AnyRankMessage, answer: OnReply = no_reply) -> None:
        match order:
            case Listen():
                self._listen(order.key, answer)
            case Grant():
                ranges = page_ranges(self._pool.layout, order.table)
                for listener in self._listeners:
                    listener.allow(order.link, order.ticket, ranges)
                answer(Finished())
            case Revoke():
                for listener in self._listeners:
                    listener.revoke(order.ticket)
            case FenceLink():
                for listener in self._listeners:
                    listener.fence(order.link)
            case ComputeChecksum():
                self._check(partial(self._hash, order), answer)
            case Compare():
                self._check(partial(self._compare, order), answer)

    def _check(self, work: Callable[[], AnyRankMessage], answer: OnReply) -> None:
        """Runs the work off the event loop. The work must not raise, or the rank that asked would wait for ever."""
        self._loop.run_in_executor(self._checker, work).add_done_callback(lambda done: answer(done.result()))

    def _listen(self, key: str, answer: OnReply) -> None:
        def tell(link: str, is_up: bool) -> None:
            self._loop.call_soon_threadsafe(answer, LinkChanged(link=link, is_up=is_up))

        pool, events = self._pool, LinkEvents(up=lambda link: tell(link, True), down=lambda link: tell(link, False))
        for transport in pool.transports:
            try:
                if listener := start_listener(transport, pool.memory, pool.binding, key, events):
                    self._listeners.append(listener)
            except TransportUnavailable as error:
                raise StartupError(str(error)) from error
            except OSError as error:
                port = pool.binding.port(transport.port_offset)
                raise cannot_listen(pool.binding.host, port, error, "--kv-port") from error
        endpoints = (listener.endpoint.model_copy(update={"rank": pool.rank}) for listener in self._listeners)
        answer(Listening(endpoints=tuple(endpoints)))

    def _hash(self, order: ComputeChecksum) -> ChecksumComputed:
        try:
            ranges = target_ranges(order.route, order.table, order.span)
            return ChecksumComputed(checksum=self._checksum(ranges, order.from_device), size=ranges.size)
        except DeviceError as error:  # No handoff could succeed, so no step would ever notice.
            log.error("exiting, as its device has failed: %s", error)
            os._exit(1)
        except Exception:
            log.exception("a checksum could not be computed")
            return ChecksumComputed(checksum=None, size=0)

    def _compare(self, order: Compare) -> Compared | Finished:
        pool = self._pool
        try:
            theirs, own = (read_pages(pool.memory, pool.layout, pages) for pages in (order.theirs, order.own))
            return Compared(mismatch=compare_kv(pool.layout, pool.rank, order.tokens, theirs, own))
        except Exception as error:
            log.exception("the KV of a check could not be compared")
            return Finished(error=repr(error))

    def _checksum(self, ranges: Ranges, from_device: bool) -> int:
        return self._pool.memory.checksum(ranges, peer_on_device=from_device)

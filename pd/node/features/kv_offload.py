"""Installs KV offloading (--offload), and runs its prefetcher on the node's event loop.

A Reserve is held back from the role until its offloaded pages have been prefetched, since the role's reply says how
many tokens are cached. A Prefill passes at once. It waits in the scheduler, which asks the prefetcher when the
sequence's turn comes, as it does for a preempted one.
"""

import asyncio
import contextlib
import time
from collections.abc import Iterator
from functools import partial
from typing import NoReturn

from pd.core.recurrent_state import RecurrentStateCache
from pd.core.sequence import Sequence
from pd.errors import StartupError
from pd.kv_offload.copier import PageCopier
from pd.kv_offload.disk import DiskDirectory, DiskTier, offload_directory
from pd.kv_offload.pool import OffloadedCache, OffloadedPool
from pd.kv_offload.prefetch import Prefetcher
from pd.kv_offload.store import BATCH_BYTES, TieredStore
from pd.kv_offload.swap import SwapSpace
from pd.node.builder import EngineBuilder
from pd.node.role import NodeContext, NodeRole, RoleWrapper
from pd.runtime.resources import available_bytes
from pd.worker.memory_plan import format_bytes, state_area_offset
from wire.kv.memory import Memory
from wire.messages import AttemptId, NodeStats, Prefill, Reserve

CLOSE_WAIT_S = 5.0

EVENTS = (
    "offload_saved",
    "offload_written",
    "offload_restored_host",
    "offload_restored_disk",
    "offload_too_slow",
    "offload_dropped",
    "offload_copy_errors",
    "offload_write_errors",
    "offload_read_errors",
)


def install_kv_offload(builder: EngineBuilder) -> None:
    """Opens the host and disk tiers, connects them to the scheduler's pools, and puts a prefetcher before the role."""
    if not builder.settings.offload:
        return
    worker = builder.worker
    layout = worker.plan.layout
    store = _open_store(builder, max(layout.page_bytes, layout.state_bytes))

    scheduler = builder.scheduler
    events = builder.events
    page_copier = PageCopier(worker.memory, layout.page_bytes)
    snapshots = None
    if isinstance(scheduler.states, RecurrentStateCache):
        offset = state_area_offset(layout, worker.plan.pages)
        state_copier = PageCopier(worker.memory, layout.state_bytes, offset=offset)
        snapshots = OffloadedPool(scheduler.states.slots, state_copier, store, events, time.monotonic, suffix=b"state")
    pages = OffloadedPool(scheduler.pool, page_copier, store, events, time.monotonic)
    prefetcher = Prefetcher(scheduler, OffloadedCache(pages, snapshots), events, time.monotonic)

    events.update(dict.fromkeys(EVENTS, 0))
    builder.swap_space = SwapSpace(store, page_copier)
    builder.capabilities.add("offload")
    builder.pages_offloaded = (store.host_bytes + (store.disk.room_bytes if store.disk else 0)) // layout.page_bytes
    builder.role_wrappers.append(partial(PrefetchingRole, prefetcher, worker.limits.requests, worker.config.vocab_size))


def _open_store(builder: EngineBuilder, largest_item_bytes: int) -> TieredStore:
    settings = builder.settings
    host_bytes = int(settings.offload_host_gib * 2**30)
    disk_bytes = int(settings.offload_disk_gib * 2**30)
    _check_host_memory(host_bytes, builder.worker.memory)

    disk = None
    if disk_bytes:
        parent = offload_directory(settings)
        try:
            disk = DiskTier(DiskDirectory(parent), disk_bytes, builder.events)
        except OSError as error:
            cause = error.strerror or error
            raise StartupError(f"cannot keep pages in {parent}: {cause}; choose another --offload-dir") from error
    return TieredStore(host_bytes, builder.events, disk, max(BATCH_BYTES, largest_item_bytes))


def _check_host_memory(host_bytes: int, pool: Memory) -> None:
    """Raises StartupError if the host tier does not fit beside the pool, which takes its memory only as it fills.

    Only this node's pool and tier count. It may be restarting beside other nodes that have their memory already.
    """
    free = available_bytes() - (0 if pool.on_device else pool.size)
    if host_bytes > free:
        sizes = f"{format_bytes(max(0, free))} is free beside the pool, and --offload takes {format_bytes(host_bytes)}"
        raise StartupError(f"too little memory: {sizes}; lower --offload-host-gib")


class PrefetchingRole(RoleWrapper):
    """Holds each Reserve back while its prefix is prefetched, and polls the prefetcher on the event loop."""

    def __init__(
        self, prefetcher: Prefetcher, max_requests: int, vocab_size: int, role: NodeRole, context: NodeContext
    ) -> None:
        super().__init__(role)
        self._prefetcher = prefetcher
        self._max_requests = max_requests
        self._vocab_size = vocab_size
        self._context = context
        self._held: dict[AttemptId, str] = {}  # the router of each attempt that is held back
        self._poll_is_due = asyncio.Event()
        prefetcher.wake = self._poll_is_due.set
        prefetcher.on_release = context.notify_load_changed

    async def serve(self) -> None:
        with self._disk_attached():
            async with asyncio.TaskGroup() as group:
                group.create_task(self._role.serve())
                group.create_task(self._poll_loop())

    def on_request(self, router: str, command: Reserve | Prefill) -> None:
        if command.attempt in self._held:
            return
        if not isinstance(command, Reserve) or not self._may_hold(router, command):
            self._role.on_request(router, command)
            return

        tokens = [*command.prompt, *command.generated]
        sequence = Sequence(command.attempt, tokens, len(command.prompt), command.sampling, command.salt)
        self._held[command.attempt] = router
        if not self._prefetcher.prefetch(sequence, partial(self._pass_on, command)):
            self._pass_on(command)

    def release(self, attempt: AttemptId) -> None:
        self._held.pop(attempt, None)
        if self._prefetcher.drop(attempt):
            self._context.notify_load_changed()
        self._role.release(attempt)

    def tick(self) -> None:
        self._role.tick()
        self._prefetcher.token_s = self._role.stats().step_times.prefill_token_s or self._prefetcher.token_s
        self._poll_is_due.set()

    def attempts(self, router: str) -> tuple[AttemptId, ...]:
        held = (attempt for attempt, its_router in self._held.items() if its_router == router)
        return (*self._role.attempts(router), *held)

    def stats(self) -> NodeStats:
        stats = self._role.stats()
        return stats.model_copy(update={"requests": stats.requests + len(self._held)})

    def _may_hold(self, router: str, command: Reserve) -> bool:
        """Returns False for an attempt that the role has already, or would decline."""
        stats = self.stats()
        has_room = stats.requests < self._max_requests and not stats.waiting
        is_valid = max(command.prompt + command.generated) < self._vocab_size
        return has_room and is_valid and command.attempt not in self._role.attempts(router)

    def _pass_on(self, command: Reserve) -> None:
        """Gives a held Reserve to the role, and lets its prefetched pages go if the role declines it."""
        router = self._held.pop(command.attempt)
        self._role.on_request(router, command)
        if command.attempt not in self._role.attempts(router):
            self._prefetcher.drop(command.attempt)

    async def _poll_loop(self) -> NoReturn:
        while True:
            await self._poll_is_due.wait()
            self._poll_is_due.clear()
            if self._prefetcher.poll():
                self._poll_is_due.set()
                await asyncio.sleep(0)

    @contextlib.contextmanager
    def _disk_attached(self) -> Iterator[None]:
        """Lets the disk tier's thread wake the poll loop, and closes that tier at the end."""
        disk = self._prefetcher.store.disk
        if disk:
            disk.wake = partial(asyncio.get_running_loop().call_soon_threadsafe, self._poll_is_due.set)
        try:
            yield
        finally:
            if disk:
                with contextlib.suppress(TimeoutError):  # The node is leaving, so blocking its loop does no harm.
                    disk.close().result(CLOSE_WAIT_S)

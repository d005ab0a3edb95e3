"""Gives the gate its turns on the event loop, and keeps a Reserve from the role until its pages are gathered.

A Prefill passes at once. It waits in the scheduler, which asks the gate when its turn comes, as for the preempted.

Fits tiers to a node.
"""

import asyncio
import contextlib
import time
from collections.abc import Iterator
from functools import partial
from typing import NoReturn

from pd.config.settings import NodeSettings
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
from pd.worker.memory_plan import format_bytes
from wire.messages import AttemptId, NodeStats, Prefill, Reserve

CLOSE_WAIT_S = 5.0


class PrefetchingRole(RoleWrapper):
    def __init__(
        self, gate: Prefetcher, max_requests: int, vocabulary: int, role: NodeRole, shell: NodeContext
    ) -> None:
        super().__init__(role)
        self._gate = gate
        self._max_requests = max_requests
        self._vocabulary = vocabulary
        self._changed = shell.notify_load_changed
        self._held: dict[AttemptId, str] = {}  # each one's router
        self._is_due = asyncio.Event()
        gate.wake, gate.on_release = self._is_due.set, shell.notify_load_changed

    async def serve(self) -> None:
        with self._following_the_disk():
            async with asyncio.TaskGroup() as group:
                group.create_task(self._role.serve())
                group.create_task(self._take_turns())

    def on_request(self, router: str, order: Reserve | Prefill) -> None:
        if order.attempt in self._held:
            return
        if not isinstance(order, Reserve) or not self._may_hold(router, order):
            self._role.on_request(router, order)
            return

        tokens = [*order.prompt, *order.generated]
        sequence = Sequence(order.attempt, tokens, len(order.prompt), order.sampling, order.salt)
        self._held[order.attempt] = router
        if not self._gate.prefetch(sequence, partial(self._pass_on, order)):
            self._pass_on(order)

    def release(self, attempt: AttemptId) -> None:
        self._held.pop(attempt, None)
        if self._gate.drop(attempt):
            self._changed()
        self._role.release(attempt)

    def tick(self) -> None:
        self._role.tick()
        self._gate.token_s = self._role.load().step_times.prefill_token_s or self._gate.token_s
        self._is_due.set()

    def attempts(self, router: str) -> tuple[AttemptId, ...]:
        return (*self._role.attempts(router), *(attempt for attempt, own in self._held.items() if own == router))

    def load(self) -> NodeStats:
        load = self._role.load()
        return load.model_copy(update={"requests": load.requests + len(self._held)})

    def _may_hold(self, router: str, order: Reserve) -> bool:
        """Not one that the role has already, or would decline."""
        load = self.load()
        has_room = load.requests < self._max_requests and not load.waiting
        is_valid = max(order.prompt + order.generated) < self._vocabulary
        return has_room and is_valid and order.attempt not in self._role.attempts(router)

    def _pass_on(self, order: Reserve) -> None:
        router = self._held.pop(order.attempt)
        self._role.on_request(router, order)
        if order.attempt not in self._role.attempts(router):
            self._gate.drop(order.attempt)

    async def _take_turns(self) -> NoReturn:
        while True:
            await self._is_due.wait()
            self._is_due.clear()
            if self._gate.poll():
                self._is_due.set()
                await asyncio.sleep(0)

    @contextlib.contextmanager
    def _following_the_disk(self) -> Iterator[None]:
        if disk := self._gate.store.disk:
            disk.wake = partial(asyncio.get_running_loop().call_soon_threadsafe, self._is_due.set)
        try:
            yield
        finally:
            if disk:
                with contextlib.suppress(TimeoutError):  # The node is leaving, so its loop may stand still.
                    disk.close().result(CLOSE_WAIT_S)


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


def install_kv_offload(assembly: EngineBuilder) -> None:
    if not assembly.settings.offload:
        return
    size, scheduler, events = assembly.worker.plan, assembly.scheduler, assembly.events
    layout, now = size.layout, time.monotonic
    store = _open_store(assembly, max(layout.page_bytes, layout.state_bytes))

    copier, checkpoints = PageCopier(assembly.memory, layout.page_bytes), None
    if isinstance(scheduler.states, RecurrentStateCache):
        of_states = PageCopier(assembly.memory, layout.state_bytes, offset=(size.pages + 1) * layout.page_bytes)
        checkpoints = OffloadedPool(scheduler.states.slots, of_states, store, events, now, suffix=b"state")
    gate = Prefetcher(
        scheduler, OffloadedCache(OffloadedPool(scheduler.pool, copier, store, events, now), checkpoints), events, now
    )

    events.update(dict.fromkeys(EVENTS, 0))
    assembly.swap_space = SwapSpace(store, copier)
    additions = assembly.additions
    additions.capabilities.add("offload")
    additions.pages_offloaded = (store.host_bytes + (store.disk.room_bytes if store.disk else 0)) // layout.page_bytes
    additions.fronts.append(partial(PrefetchingRole, gate, assembly.worker.limits.requests, assembly.config.vocab_size))


def _open_store(assembly: EngineBuilder, largest_bytes: int) -> TieredStore:
    settings = assembly.settings
    host_bytes, disk_bytes = int(settings.offload_host_gib * 2**30), int(settings.offload_disk_gib * 2**30)
    _check_memory(settings, host_bytes, 0 if assembly.memory.on_device else assembly.memory.size)

    disk = None
    if disk_bytes:
        parent = offload_directory(settings)
        try:
            disk = DiskTier(DiskDirectory(parent), disk_bytes, assembly.events)
        except OSError as error:
            cause = error.strerror or error
            raise StartupError(f"cannot keep pages in {parent}: {cause}; choose another --offload-dir") from error
    return TieredStore(host_bytes, assembly.events, disk, max(BATCH_BYTES, largest_bytes))


def _check_memory(settings: NodeSettings, host_bytes: int, pool_bytes: int) -> None:
    """Pools and tiers take memory only as they fill. A node that starts again counts only its own, as for its pool."""
    free = available_bytes() - pool_bytes
    if host_bytes > free:
        sizes = f"{format_bytes(max(0, free))} is free beside the pool, and --offload takes {format_bytes(host_bytes)}"
        raise StartupError(f"too little memory: {sizes}; lower --offload-host-gib")

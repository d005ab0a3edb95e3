"""Fits tiers to a node."""

import time
from functools import partial

from pd.config import NodeSettings
from pd.core.states import RecurrentStateCache
from pd.errors import StartupError
from pd.node.assembly import EngineBuilder
from pd.node.resources import available_bytes
from pd.node.sizing import format_bytes
from pd.tiers.copier import PageCopier
from pd.tiers.disk import DiskTier
from pd.tiers.folder import DiskDirectory, offload_directory
from pd.tiers.front import PrefetchingRole
from pd.tiers.gate import Prefetcher
from pd.tiers.parking import SwapSpace
from pd.tiers.shelf import OffloadedPool
from pd.tiers.shelves import OffloadedCache
from pd.tiers.store import BATCH_BYTES, TieredStore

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

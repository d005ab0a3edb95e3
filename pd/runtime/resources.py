"""Counts the cores and the memory that this process can really use, after affinity and cgroup limits."""

import math
import os
from collections.abc import Iterator
from pathlib import Path

import psutil


def usable_cores(root: Path = Path("/")) -> int:
    """Returns the number of physical cores that this process may keep busy. `root` is where /proc and /sys are."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1

    # Two hardware threads of a core share its vector units, so the second adds nothing.
    cores = min(cores, psutil.cpu_count(logical=False) or cores)

    for group in _cgroups(root, "cpu"):
        quota = _words(group / "cpu.max") or _words(group / "cpu.cfs_quota_us") + _words(group / "cpu.cfs_period_us")
        if len(quota) == 2 and quota[0].isdecimal():
            cores = min(cores, math.floor(int(quota[0]) / int(quota[1])))
    return max(1, cores)


def available_bytes(root: Path = Path("/")) -> int:
    """Returns the memory that can still be allocated, within the host's and every cgroup's limit."""
    available = psutil.virtual_memory().available
    for group in _cgroups(root, "memory"):
        limit = _words(group / "memory.max") or _words(group / "memory.limit_in_bytes")
        used = _words(group / "memory.current") or _words(group / "memory.usage_in_bytes")
        if limit and limit[0].isdecimal() and used:
            available = min(available, int(limit[0]) - int(used[0]) + _reclaimable_bytes(group))
    return max(0, available)


def _reclaimable_bytes(group: Path) -> int:
    """Returns the size of a cgroup's page cache, which counts as used but can be reclaimed.

    cgroup v1 counts child groups under `total_`.
    """
    words = _words(group / "memory.stat")
    counts = dict(zip(words[::2], words[1::2], strict=False))
    return sum(int(counts.get(f"total_{name}", counts.get(name, 0))) for name in ("active_file", "inactive_file"))


def _cgroups(root: Path, controller: str) -> Iterator[Path]:
    """Yields the directories of this process's cgroup and of each one above it, in v1 and v2. Only Linux has any."""
    for line in _text(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers == "" or controller in controllers.split(","):
            mount = root / "sys/fs/cgroup" / (controller if controllers else "")
            own = Path(path.lstrip("/"))
            yield from (mount / group for group in (own, *own.parents))


def _text(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""


def _words(path: Path) -> list[str]:
    return _text(path).split()

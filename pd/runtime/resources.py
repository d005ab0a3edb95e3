"""The cores and memory that this process can really use, after affinity and cgroup limits."""

import math
import os
from collections.abc import Iterator
from pathlib import Path

import psutil


def usable_cores(root: Path = Path("/")) -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1

    # Two hardware threads of a core share its vector units, so the second adds nothing.
    cores = min(cores, psutil.cpu_count(logical=False) or cores)

    for group in _groups(root, "cpu"):
        quota = _words(group / "cpu.max") or _words(group / "cpu.cfs_quota_us") + _words(group / "cpu.cfs_period_us")
        if len(quota) == 2 and quota[0].isdecimal():
            cores = min(cores, math.floor(int(quota[0]) / int(quota[1])))
    return max(1, cores)


def available_bytes(root: Path = Path("/")) -> int:
    available = psutil.virtual_memory().available
    for group in _groups(root, "memory"):
        limit = _words(group / "memory.max") or _words(group / "memory.limit_in_bytes")
        used = _words(group / "memory.current") or _words(group / "memory.usage_in_bytes")
        if limit and limit[0].isdecimal() and used:
            available = min(available, int(limit[0]) - int(used[0]) + _reclaimable(group))
    return max(0, available)


def _reclaimable(group: Path) -> int:
    """Cached files count as used, but give way. Version 1 counts child groups under `total_`."""
    words = _words(group / "memory.stat")
    counts = dict(zip(words[::2], words[1::2], strict=False))
    return sum(int(counts.get(f"total_{name}", counts.get(name, 0))) for name in ("active_file", "inactive_file"))


def _groups(root: Path, controller: str) -> Iterator[Path]:
    """This process's cgroup and each one above it, in version 1 and 2. Elsewhere than Linux there are none."""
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

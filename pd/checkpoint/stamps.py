"""Tells whether a file has changed, without reading it.

A stamp includes the file's change time, which the kernel sets on every write and which no program can set back.
Two things can still hide a write, and `wait_until_reliable` rules out both before a file is read.
"""

import contextlib
import os
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import psutil

_FINE_TICK_S = 0.05
_COARSE_TICK_S = 2.0  # for a file system that keeps whole seconds
_MAX_CLOCK_SKEW_S = 3600

RELIABLE_FILE_SYSTEMS = frozenset(
    {"ext3", "ext4", "xfs", "btrfs", "zfs", "f2fs", "apfs", "nfs", "nfs4", "lustre", "gpfs", "ceph"}
)
"""These keep a true change time. Images and FUSE mounts invent one, and tmpfs misses writes through mmap."""


class FileStamp(NamedTuple):
    """The parts of a file's status that change when it is written or replaced."""

    device: int
    inode: int
    size: int
    modified_ns: int
    changed_ns: int


def stamp_of(path: Path) -> FileStamp:
    """Returns a file's stamp, following links. The file is opened, since only that makes NFS ask its server."""
    with path.open("rb") as file:
        status = os.fstat(file.fileno())
    return FileStamp(status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)


def wait_until_reliable(files: Sequence[tuple[Path, FileStamp]]) -> None:
    """Returns once any further write to these files must change their stamps."""
    wait_s = 0.0
    for path, stamp in files:
        # A write through a mapping sets the time only if the page was clean.
        with contextlib.suppress(OSError), path.open("rb") as file:
            os.fsync(file.fileno())

        # A write within the same tick of the file system's clock gets the same time.
        if time.time() - stamp.changed_ns / 1e9 < _MAX_CLOCK_SKEW_S:
            wait_s = max(wait_s, _FINE_TICK_S if stamp.changed_ns % 10**9 else _COARSE_TICK_S)
    time.sleep(wait_s)


def has_reliable_stamp(path: Path) -> bool:
    """Returns whether an equal stamp at a later start proves equal content. The path must hold no links."""
    mounts = {Path(mount.mountpoint): mount.fstype for mount in psutil.disk_partitions(all=True)}
    file_system = next((mounts[ancestor] for ancestor in (path, *path.parents) if ancestor in mounts), None)
    return file_system in RELIABLE_FILE_SYSTEMS

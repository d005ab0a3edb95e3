"""Lets the nodes of one host borrow each other's idle cores.

The nodes share an array of busy flags in memory, with one word for each node, which is 1 while it has work. A node may
always use its own cores, and an equal part of those of idle nodes.
"""

import mmap
import os
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

BUSY_FLAGS_VARIABLE = "_PD_BUSY_FLAGS"
MAX_NODES = 1024


@dataclass(frozen=True)
class CoreAllocation:
    """The cores that a node may use, and the busy flags that say how many it can borrow at the moment."""

    own: int
    limit: int = 0  # with all that can be borrowed
    busy_flags: NDArray[np.int64] = field(default_factory=lambda: np.zeros(1, np.int64))
    slot: int = 0  # this node's index in the flags

    def set_busy(self, is_busy: bool) -> None:
        self.busy_flags[self.slot] = is_busy


class BusyFlags:
    """The supervisor's handle on the shared array of busy flags. A node inherits its descriptor."""

    def __init__(self, path: Path | None = None) -> None:
        """Creates the array. With a path, several supervisors share one."""
        self._file = path.open("a+b") if path else tempfile.TemporaryFile()  # noqa: SIM115
        self._file.truncate(8 * MAX_NODES)
        self.descriptor = self._file.fileno()

    def variables(self, slot: int) -> dict[str, str]:
        """Returns the variable that tells a node where the array is, and which flag is its own."""
        return {BUSY_FLAGS_VARIABLE: f"{self.descriptor} {slot}"}

    def clear(self, slot: int) -> None:
        """Marks a node that is not running as idle, since it may have died while busy."""
        with mmap.mmap(self.descriptor, 0) as words:
            words[8 * slot : 8 * slot + 8] = bytes(8)

    def close(self) -> None:
        self._file.close()


def busy_flags_descriptors() -> list[int]:
    """Returns the array's descriptor, if any, for a node to pass on to its ranks, which share its flag."""
    return [int(word) for word in os.environ.get(BUSY_FLAGS_VARIABLE, "").split()[:1]]


def allocate_cores(own: int, limit: int, nodes: int) -> CoreAllocation:
    """Returns how many cores a node owns, and the shared flags by which it borrows idle nodes' cores.

    It may use `limit` cores in all, and `nodes` is how many nodes share the flags. The flags' variable is removed from
    the environment. A node that was started by hand has no flags, and borrows nothing.
    """
    if BUSY_FLAGS_VARIABLE not in os.environ:
        return CoreAllocation(own)
    descriptor, slot = map(int, os.environ.pop(BUSY_FLAGS_VARIABLE).split())
    flags = np.frombuffer(mmap.mmap(descriptor, 0), np.int64)
    return CoreAllocation(own, limit, flags[: max(nodes, slot + 1)], slot)

"""How the nodes of one host lend each other their cores.

They share a board with a word for each node, which is 1 while it has work. A node may always use its own share of
the cores, and an equal share of those of idle nodes.
"""

import mmap
import os
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

BUSY_FLAGS_VARIABLE = "_PD_CORE_BOARD"
MAX_NODES = 1024


@dataclass(frozen=True)
class CoreAllocation:
    own: int
    limit: int = 0  # with all that can be borrowed
    busy_flags: NDArray[np.int64] = field(default_factory=lambda: np.zeros(1, np.int64))
    slot: int = 0

    def set_busy(self, is_busy: bool) -> None:
        self.busy_flags[self.slot] = is_busy


class BusyFlags:
    """The parent's end. A child inherits its descriptor."""

    def __init__(self, path: Path | None = None) -> None:
        """With a path, several parents share it."""
        self._file = path.open("a+b") if path else tempfile.TemporaryFile()  # noqa: SIM115
        self._file.truncate(8 * MAX_NODES)
        self.descriptor = self._file.fileno()

    def variables(self, slot: int) -> dict[str, str]:
        return {BUSY_FLAGS_VARIABLE: f"{self.descriptor} {slot}"}

    def clear(self, slot: int) -> None:
        """For a node that is not running."""
        with mmap.mmap(self.descriptor, 0) as words:
            words[8 * slot : 8 * slot + 8] = bytes(8)

    def close(self) -> None:
        self._file.close()


def busy_flags_descriptors() -> list[int]:
    """For a node to pass on to its ranks, which share its word."""
    return [int(word) for word in os.environ.get(BUSY_FLAGS_VARIABLE, "").split()[:1]]


def allocate_cores(own: int, most: int, nodes: int) -> CoreAllocation:
    """A node that was started by itself has no board, and keeps to its own."""
    if BUSY_FLAGS_VARIABLE not in os.environ:
        return CoreAllocation(own)
    descriptor, slot = map(int, os.environ.pop(BUSY_FLAGS_VARIABLE).split())
    board = np.frombuffer(mmap.mmap(descriptor, 0), np.int64)
    return CoreAllocation(own, most, board[: max(nodes, slot + 1)], slot)

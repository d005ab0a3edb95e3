"""Weights in the order that the tiles read them, in files that all of a host's nodes map."""

import hashlib
import math
import os
from collections.abc import Callable
from pathlib import Path

import torch
from filelock import FileLock
from torch import Tensor

from pd.backends.cpu.tiles import TILE_COLUMNS, TILE_PANELS
from pd.backends.cpu.vectors import LANES
from pd.errors import StartupError

PACKING_VERSION = 1
PACKING_WAIT_S = 600


def padded(columns: int) -> int:
    return math.ceil(columns / TILE_COLUMNS) * TILE_COLUMNS


def packed_shape(outputs: int, inputs: int, dtype: torch.dtype) -> tuple[int, ...]:
    """[a tile's 4 panels, tiles, lines, 16 columns, a column's numbers in a line]

    A thread that goes from tile to tile then reads four unbroken streams, which is faster than one.
    """
    per_line = 4 // dtype.itemsize
    return TILE_PANELS, padded(outputs) // TILE_COLUMNS, inputs // per_line, LANES, per_line


def pack(weights: Tensor, dtype: torch.dtype) -> Tensor:
    outputs, inputs = weights.shape
    panels, tiles, lines, _, per_line = packed_shape(outputs, inputs, dtype)
    whole = torch.zeros(padded(outputs), inputs, dtype=dtype)
    whole[:outputs] = weights
    return whole.view(tiles, panels, LANES, lines, per_line).permute(1, 0, 3, 2, 4).contiguous()


def load_packed(
    folder: Path, name: str, outputs: int, inputs: int, dtype: torch.dtype, read: Callable[[], Tensor]
) -> Tensor:
    """Maps a matrix from the folder. The first node to want it packs it there."""
    shape = packed_shape(outputs, inputs, dtype)
    key = hashlib.sha256(f"{PACKING_VERSION} {name} {shape} {dtype}".encode()).hexdigest()
    path = folder / f"{key[:32]}.bin"

    try:
        folder.mkdir(parents=True, exist_ok=True)
        with FileLock(folder / "lock", timeout=PACKING_WAIT_S):
            if not path.exists() or path.stat().st_size != math.prod(shape) * dtype.itemsize:
                _write_whole(path, pack(read(), dtype))
    except OSError as error:
        raise StartupError(
            f"cannot keep packed weights in {folder}: {error.strerror or error}; make room or set --cache-dir"
        ) from error

    # A private mapping that is never written shares the page cache with every other node.
    return torch.from_file(str(path), shared=False, size=math.prod(shape), dtype=dtype).view(shape)


def _write_whole(path: Path, packed: Tensor) -> None:
    """The file appears only once all of it is on disk, so a crash leaves no matrix half written."""
    partial = path.with_name("partial")
    try:
        with partial.open("wb") as file:
            file.write(packed.flatten().view(torch.uint8).numpy().data)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)

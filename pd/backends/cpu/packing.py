"""Weights in the order that the tiles read them."""

import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import pad

from pd.backends.base import Matrix
from pd.backends.cpu.quantize import quantize, scales_of
from pd.backends.cpu.shelf import Shelf
from pd.backends.cpu.tiles import TILE_COLUMNS, TILE_PANELS
from pd.backends.cpu.vectors import LANES

PACKING_VERSION = 1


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
    shelf: Shelf, name: str, outputs: int, inputs: int, dtype: torch.dtype, read: Callable[[], Tensor]
) -> Matrix:
    shape = packed_shape(outputs, inputs, dtype)
    if dtype is not torch.int8:
        return Matrix(shelf.get(name, shape, dtype, lambda: pack(read(), dtype)), outputs, inputs)

    data = shelf.get(name, shape, dtype, lambda: pack(quantize(read()), dtype))
    padding = (0, padded(outputs) - outputs)
    scales = shelf.get(name, (padded(outputs),), torch.float32, lambda: pad(scales_of(read()), padding))
    return Matrix(data, outputs, inputs, scales)

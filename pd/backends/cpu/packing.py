"""Weights in the order that the tiles read them."""

import functools
import hashlib
import inspect
import math
import os
import shutil
from collections.abc import Callable, Iterable
from pathlib import Path

import torch
from torch import Tensor
from torch.nn.functional import pad

from pd.backends.base import CONTENT_HASH_SEPARATOR, LinearWeight
from pd.backends.cpu.quantize import quantize, scales_of
from pd.backends.cpu.tiles import TILE_COLUMNS, TILE_PANELS
from pd.backends.cpu.vectors import LANES
from pd.backends.cpu.weight_cache import PackedWeightCache
from pd.checkpoint.weights import CheckpointReader
from pd.models.loader import WeightLoader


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
    shelf: PackedWeightCache, name: str, shape: tuple[int, int, int], dtype: torch.dtype, read: Callable[[int], Tensor]
) -> LinearWeight:
    count, outputs, inputs = shape

    def each(make: Callable[[Tensor], Tensor]) -> Callable[[], Iterable[Tensor]]:
        return lambda: (make(read(member)) for member in range(count))

    matrix, _, content = name.partition(CONTENT_HASH_SEPARATOR)
    source = f"{content} {_code_digest()}"
    packed = (count, *packed_shape(outputs, inputs, dtype))
    if dtype is not torch.int8:
        data = shelf.get(matrix, source, packed, dtype, each(lambda weights: pack(weights, dtype)))
        return LinearWeight(data, outputs, inputs)

    data = shelf.get(matrix, source, packed, dtype, each(lambda weights: pack(quantize(weights), dtype)))
    padding = (0, padded(outputs) - outputs)
    scales = each(lambda weights: pad(scales_of(weights), padding))
    return LinearWeight(
        data, outputs, inputs, shelf.get(matrix, source, (count, padded(outputs)), torch.float32, scales)
    )


def packed_directory(cache: Path, model_folder: Path, summary: str) -> Path:
    """Returns the folder for a checkpoint's packed weights, and deletes those that are out of date.

    The folder only groups what is deleted together: each matrix in it is found by content.
    """
    place = cache / "weights" / f"model-{hashlib.sha256(os.fsencode(model_folder)).hexdigest()[:16]}"
    folder = place / summary
    unchecked = (cache / "weights").glob("[0-9a-f]" * 16)  # Earlier versions of pd kept no checksums.
    for outdated in {*place.glob("*"), *unchecked} - {folder}:
        shutil.rmtree(outdated, ignore_errors=True)
    return folder


@functools.cache
def _code_digest() -> str:
    """Hashes the code that turns a checkpoint's bytes into packed ones."""
    sources = [Path(inspect.getfile(step)).read_bytes() for step in (CheckpointReader, WeightLoader, quantize, pack)]
    return hashlib.sha256(b"".join(sources)).hexdigest()[:16]

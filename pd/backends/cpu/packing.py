"""Packs weights into the order in which the matmul tiles read them."""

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


def padded(columns: int) -> int:
    """Rounds a width up to whole tiles."""
    return math.ceil(columns / TILE_COLUMNS) * TILE_COLUMNS


def packed_shape(out_features: int, in_features: int, dtype: torch.dtype) -> tuple[int, ...]:
    """Returns [a tile's 4 panels, tiles, lines, 16 columns, a column's elements in a line].

    With the panels outermost, a thread that goes from tile to tile reads four sequential streams, which is faster
    than one.
    """
    per_line = 4 // dtype.itemsize
    return TILE_PANELS, padded(out_features) // TILE_COLUMNS, in_features // per_line, LANES, per_line


def pack(weights: Tensor, dtype: torch.dtype) -> Tensor:
    """Converts an [outputs, inputs] matrix to the dtype, pads it with zeros, and reorders it to `packed_shape`."""
    out_features, in_features = weights.shape
    panels, tiles, lines, _, per_line = packed_shape(out_features, in_features, dtype)
    whole = torch.zeros(padded(out_features), in_features, dtype=dtype)
    whole[:out_features] = weights
    return whole.view(tiles, panels, LANES, lines, per_line).permute(1, 0, 3, 2, 4).contiguous()


def load_packed(
    cache: PackedWeightCache, name: str, shape: tuple[int, int, int], dtype: torch.dtype, read: Callable[[int], Tensor]
) -> LinearWeight:
    """Returns a packed stack of shape [count, outputs, inputs] from the cache, and packs it first if it is missing."""
    count, out_features, in_features = shape
    weight_name, _, content_hash = name.partition(CONTENT_HASH_SEPARATOR)
    source = f"{content_hash} {_code_digest()}"

    def cached(matrix_shape: tuple[int, ...], stored: torch.dtype, convert: Callable[[Tensor], Tensor]) -> Tensor:
        def matrices() -> Iterable[Tensor]:
            return (convert(read(index)) for index in range(count))

        return cache.get(weight_name, source, (count, *matrix_shape), stored, matrices)

    data_shape = packed_shape(out_features, in_features, dtype)
    if dtype is not torch.int8:
        return LinearWeight(cached(data_shape, dtype, lambda weights: pack(weights, dtype)), out_features, in_features)

    data = cached(data_shape, dtype, lambda weights: pack(quantize(weights), dtype))
    padding = (0, padded(out_features) - out_features)
    scales = cached((padded(out_features),), torch.float32, lambda weights: pad(scales_of(weights), padding))
    return LinearWeight(data, out_features, in_features, scales)


def packed_directory(cache: Path, model_directory: Path, summary: str) -> Path:
    """Returns the directory for a checkpoint's packed weights, and deletes those that are out of date.

    The directory only groups what is deleted together: each matrix in it is found by content.
    """
    parent = cache / "weights" / f"model-{hashlib.sha256(os.fsencode(model_directory)).hexdigest()[:16]}"
    directory = parent / summary
    unchecked = (cache / "weights").glob("[0-9a-f]" * 16)  # Earlier versions of pd kept no checksums.
    for outdated in {*parent.glob("*"), *unchecked} - {directory}:
        shutil.rmtree(outdated, ignore_errors=True)
    return directory


@functools.cache
def _code_digest() -> str:
    """Hashes the code that quantizes and packs a matrix. The hash in a weight's name covers the code that reads it."""
    sources = [Path(inspect.getfile(step)).read_bytes() for step in (quantize, pack)]
    return hashlib.sha256(b"".join(sources)).hexdigest()[:16]

"""The kernels that treat each row by itself: embedding, norm, RoPE, rounding and cache writes."""

import math
from typing import NamedTuple

import numpy as np

from pd.backends.cpu.jit import Floats, Ints, Pointer
from pd.backends.cpu.tiles import TILE_COLUMNS
from pd.backends.cpu.vectors import LANES, fma, larger, largest, load, splat, store, store_whole, total

TASK_ROWS = 16

_LARGEST_WHOLE = 32_766
_LARGEST_SUM = 2**24  # of a row's sizes: times 127, it fits an int32
_FINEST_STEP = 1e-30


class Embed(NamedTuple):
    tokens: Ints
    table: Floats  # packed in panels: a model with tied weights keeps one copy
    panel_stride: int
    per_line: int  # of a column's numbers, how many each line holds
    target: Floats
    width: int
    gathered: Floats  # [rows, width] in the table's dtype
    is_int8: int
    scales: Floats


def embed(arguments: Pointer[Embed], first: int, end: int, part: int, scratch: Floats) -> None:
    call = arguments[0]
    for row in range(first, end):
        tile, within_tile = divmod(call.tokens[row], TILE_COLUMNS)
        panel, column = divmod(within_tile, LANES)
        source = call.table + (panel * call.panel_stride + tile * LANES * call.width + column * call.per_line)
        gathered = call.gathered + row * call.width
        for index in range(0, call.width, call.per_line):
            for within in range(call.per_line):
                gathered[index + within] = source[index * LANES + within]

        scale = splat(call.scales[call.tokens[row]]) if call.is_int8 else splat(1.0)
        for index in range(0, call.width, LANES):
            store(call.target + (row * call.width + index), load(gathered + index) * scale)


class Rows(NamedTuple):
    """The arguments of a kernel that maps one or two rows to a row of the same width."""

    source: Floats
    source_stride: int
    other: Floats
    other_stride: int
    target: Floats
    target_stride: int
    width: int
    epsilon: float = 0.0


def convert(arguments: Pointer[Rows], first: int, end: int, part: int, scratch: Floats) -> None:
    call = arguments[0]
    for row in range(first, end):
        for index in range(0, call.width, LANES):
            value = load(call.source + (row * call.source_stride + index))
            store(call.target + (row * call.target_stride + index), value)


def round_rows(arguments: Pointer[Rows], first: int, end: int, part: int, scratch: Floats) -> None:
    """To int16, in steps that go to `other`. They are as fine as lets no sum with int8 weights overflow."""
    call = arguments[0]
    for row in range(first, end):
        source = call.source + row * call.source_stride
        peaks = sums = splat(0.0)
        for index in range(0, call.width, LANES):
            sizes = larger(load(source + index), splat(0.0) - load(source + index))
            peaks, sums = larger(peaks, sizes), sums + sizes

        step = splat(total(sums) / (_LARGEST_SUM - call.width))
        step = larger(splat(max(largest(peaks) / _LARGEST_WHOLE, _FINEST_STEP)), step)  # It stays NaN if it is.
        store(call.other + row * call.other_stride, step)
        per_step = splat(1.0) / step
        for index in range(0, call.width, LANES):
            store_whole(call.target + (row * call.target_stride + index), load(source + index) * per_step)


def rms_norm(arguments: Pointer[Rows], first: int, end: int, part: int, scratch: Floats) -> None:
    """`other` is the gain."""
    call = arguments[0]
    for row in range(first, end):
        source = call.source + row * call.source_stride
        squares = splat(0.0)
        for index in range(0, call.width, LANES):
            value = load(source + index)
            squares = fma(value, value, squares)

        scale = splat(1 / math.sqrt(total(squares) / call.width + call.epsilon))
        for index in range(0, call.width, LANES):
            value = load(source + index) * scale * load(call.other + index)
            store(call.target + (row * call.target_stride + index), value)


def rotate(arguments: Pointer[Rows], first: int, end: int, part: int, scratch: Floats) -> None:
    """`other` is the rotation, whose stride is the head size."""
    call = arguments[0]
    half = call.other_stride // 2
    for row in range(first, end):
        rotation = call.other + row * call.other_stride
        for head in range(0, call.width, 2 * half):
            source = call.source + (row * call.source_stride + head)
            target = call.target + (row * call.target_stride + head)
            for index in range(half):
                cosine, sine = rotation[index], rotation[half + index]
                low, high = source[index], source[half + index]
                target[index] = low * cosine - high * sine
                target[half + index] = high * cosine + low * sine


class Rotation(NamedTuple):
    positions: Ints
    frequencies: Floats
    half: int
    target: Floats


def rotation(arguments: Pointer[Rotation], first: int, end: int, part: int, scratch: Floats) -> None:
    call = arguments[0]
    for row in range(first, end):
        target = call.target + row * 2 * call.half
        for index in range(call.half):
            # Models are trained with the angle rounded to float32.
            angle = np.float64(np.float32(call.positions[row]) * call.frequencies[index])
            target[index] = math.cos(angle)
            target[call.half + index] = math.sin(angle)


class Store(NamedTuple):
    source: Floats
    source_stride: int
    cache: Floats
    page_stride: int
    heads: int
    page_tokens: int
    head_size: int
    positions: Ints
    owners: Ints
    tables: Ints
    table_stride: int


def store_heads(arguments: Pointer[Store], first: int, end: int, part: int, scratch: Floats) -> None:
    call = arguments[0]
    for row in range(first, end):
        page_index, within = divmod(call.positions[row], call.page_tokens)
        page = call.cache + call.tables[call.owners[row] * call.table_stride + page_index] * call.page_stride
        for head in range(call.heads):
            source = call.source + (row * call.source_stride + head * call.head_size)
            target = page + (head * call.page_tokens + within) * call.head_size
            for index in range(0, call.head_size, LANES):
                store(target + index, load(source + index))

"""The operations that follow an index: reading the embedding, and writing the cache."""

from typing import NamedTuple

from torch import Tensor

from pd.backends.base import Batch, LinearWeight
from pd.backends.cpu.jit import Floats, Ints, Pointer, inline
from pd.backends.cpu.kernel_graph import KernelCall
from pd.backends.cpu.launcher import CpuKernelLauncher, pointer, require_whole_vectors, with_stride
from pd.backends.cpu.rowwise import TASK_ROWS
from pd.backends.cpu.tiles import TILE_COLUMNS
from pd.backends.cpu.vectors import LANES, load, splat, store


class EmbedArgs(NamedTuple):
    tokens: Ints
    first_token: int
    token_count: int
    table: Floats  # packed in panels: a model with tied weights keeps one copy
    panel_stride: int
    per_line: int  # of a column's numbers, how many each line holds
    target: Floats
    width: int
    gathered: Floats  # [rows, width] in the table's dtype
    is_int8: int
    scales: Floats


def embed(ops: CpuKernelLauncher, tokens: Tensor, table: LinearWeight, first_token: int = 0) -> Tensor:
    rows, width = len(tokens), table.in_features
    target, gathered = ops.empty(rows, width), ops.empty(rows, width, table.data.dtype)
    arguments = EmbedArgs(
        tokens=pointer(tokens),
        first_token=first_token,
        token_count=table.out_features,
        table=pointer(table.data),
        panel_stride=table.data.stride(1),
        per_line=table.data.shape[-1],
        target=pointer(target),
        width=width,
        gathered=pointer(gathered),
        is_int8=int(table.scales is not None),
        scales=pointer(table.scales),
    )
    ops.launch(KernelCall(_embed, arguments, TASK_ROWS), rows)
    return target


def _embed(arguments: Pointer[EmbedArgs], first: int, end: int, part: int, scratch: Floats) -> None:
    call = arguments[0]
    for row in range(first, end):
        token, target = call.tokens[row] - call.first_token, call.target + row * call.width
        if not 0 <= token < call.token_count:
            for index in range(call.width):
                target[index] = 0.0
            continue

        tile, within_tile = divmod(token, TILE_COLUMNS)
        panel, column = divmod(within_tile, LANES)
        source = call.table + (panel * call.panel_stride + tile * LANES * call.width + column * call.per_line)
        gathered = call.gathered + row * call.width
        for index in range(0, call.width, call.per_line):
            for within in range(call.per_line):
                gathered[index + within] = source[index * LANES + within]

        scale = splat(call.scales[token]) if call.is_int8 else splat(1.0)
        for index in range(0, call.width, LANES):
            store(target + index, load(gathered + index) * scale)


class StoreKVArgs(NamedTuple):
    source: Floats
    source_stride: int
    cache: Floats
    page_stride: int
    tables: Ints
    table_stride: int
    positions: Ints
    owners: Ints
    heads: int
    page_tokens: int
    head_size: int


def store_kv(ops: CpuKernelLauncher, heads: Tensor, cache: Tensor, batch: Batch) -> None:
    require_whole_vectors("an attention head", cache.shape[3])
    places = *with_stride(batch.page_table), pointer(batch.positions), pointer(batch.seq_ids)
    arguments = StoreKVArgs._make([*with_stride(heads), *with_stride(cache), *places, *cache.shape[1:]])
    ops.launch(KernelCall(_store, arguments, TASK_ROWS), len(heads))


def _store(arguments: Pointer[StoreKVArgs], first: int, end: int, part: int, scratch: Floats) -> None:
    call = arguments[0]
    for row in range(first, end):
        page_index, within = divmod(call.positions[row], call.page_tokens)
        page = call.cache + call.tables[call.owners[row] * call.table_stride + page_index] * call.page_stride
        for head in range(call.heads):
            source = call.source + (row * call.source_stride + head * call.head_size)
            target = page + (head * call.page_tokens + within) * call.head_size
            for index in range(0, call.head_size, LANES):
                store(target + index, load(source + index))


class CopyBranchKVArgs(NamedTuple):
    cache: Floats
    page_stride: int
    tables: Ints
    table_stride: int
    positions: Ints
    owners: Ints
    starts: Ints
    parents: Ints
    heads: int
    page_tokens: int
    head_size: int


def copy_branch_kv(ops: CpuKernelLauncher, cache: Tensor, batch: Batch) -> None:
    if batch.parents is None:
        return
    places = (pointer(each) for each in (batch.positions, batch.seq_ids, batch.query_start_loc, batch.parents))
    arguments = CopyBranchKVArgs._make([*with_stride(cache), *with_stride(batch.page_table), *places, *cache.shape[1:]])
    ops.launch(KernelCall(_inherit, arguments, TASK_ROWS), len(batch.positions))


@inline
def _cells(call: CopyBranchKVArgs, owner: int, position: int) -> Floats:
    """The first head's."""
    page_index, within = divmod(position, call.page_tokens)
    page = call.tables[owner * call.table_stride + page_index]
    return call.cache + (page * call.page_stride + within * call.head_size)


def _inherit(arguments: Pointer[CopyBranchKVArgs], first: int, end: int, part: int, scratch: Floats) -> None:
    call = arguments[0]
    for row in range(first, end):
        owner, own_first = call.owners[row], call.positions[row]
        if call.parents[owner] < 0 or row != call.starts[owner]:
            continue

        ancestor = owner
        for position in range(own_first - 1, own_first - 1 - own_first % call.page_tokens, -1):
            while call.parents[ancestor] >= 0 and call.positions[call.starts[ancestor]] > position:
                ancestor = call.parents[ancestor]
            source, target = _cells(call, ancestor, position), _cells(call, owner, position)
            for head in range(call.heads):
                offset = head * call.page_tokens * call.head_size
                for index in range(offset, offset + call.head_size):
                    target[index] = source[index]

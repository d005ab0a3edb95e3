"""The operations that gather or scatter rows: the embedding lookup, and the writes to the KV cache."""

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
    tokens: Ints  # [tokens]
    first_token: int
    shard_size: int  # how many tokens the table has
    table: Floats  # packed in panels like a linear layer, so that a model with tied weights keeps one copy
    panel_stride: int
    per_line: int  # how many of one token's elements each line of a panel holds
    out: Floats  # [tokens, width]
    width: int
    gathered: Floats  # [tokens, width], in the table's dtype
    is_int8: int
    scales: Floats  # [shard_size]


def embed(ops: CpuKernelLauncher, tokens: Tensor, table: LinearWeight, first_token: int = 0) -> Tensor:
    width = table.in_features
    out = ops.empty(len(tokens), width)
    gathered = ops.empty(len(tokens), width, table.data.dtype)
    args = EmbedArgs(
        tokens=pointer(tokens),
        first_token=first_token,
        shard_size=table.out_features,
        table=pointer(table.data),
        panel_stride=table.data.stride(1),
        per_line=table.data.shape[-1],
        out=pointer(out),
        width=width,
        gathered=pointer(gathered),
        is_int8=int(table.scales is not None),
        scales=pointer(table.scales),
    )
    ops.launch(KernelCall(_embed, args, TASK_ROWS), len(tokens))
    return out


def _embed(args_ptr: Pointer[EmbedArgs], row_start: int, row_end: int, part: int, scratch: Floats) -> None:
    args = args_ptr[0]
    for row in range(row_start, row_end):
        token = args.tokens[row] - args.first_token
        out = args.out + row * args.width
        if not 0 <= token < args.shard_size:
            for index in range(args.width):
                out[index] = 0.0
            continue

        # A token's embedding is one column of one panel.
        tile, within_tile = divmod(token, TILE_COLUMNS)
        panel, column = divmod(within_tile, LANES)
        source = args.table + (panel * args.panel_stride + tile * LANES * args.width + column * args.per_line)
        gathered = args.gathered + row * args.width
        for index in range(0, args.width, args.per_line):
            for within_line in range(args.per_line):
                gathered[index + within_line] = source[index * LANES + within_line]

        scale = splat(args.scales[token]) if args.is_int8 else splat(1.0)
        for index in range(0, args.width, LANES):
            store(out + index, load(gathered + index) * scale)


class StoreKVArgs(NamedTuple):
    x: Floats  # [tokens, num_heads * head_size]
    x_stride: int
    cache: Floats  # [pages, num_heads, page_tokens, head_size]
    page_stride: int
    page_table: Ints
    page_table_stride: int
    positions: Ints
    seq_ids: Ints
    num_heads: int
    page_tokens: int
    head_size: int


def store_kv(ops: CpuKernelLauncher, x: Tensor, cache: Tensor, batch: Batch) -> None:
    _, num_heads, page_tokens, head_size = cache.shape
    require_whole_vectors("an attention head", head_size)
    args = StoreKVArgs(
        *with_stride(x),
        *with_stride(cache),
        *with_stride(batch.page_table),
        positions=pointer(batch.positions),
        seq_ids=pointer(batch.seq_ids),
        num_heads=num_heads,
        page_tokens=page_tokens,
        head_size=head_size,
    )
    ops.launch(KernelCall(_store_kv, args, TASK_ROWS), len(x))


def _store_kv(args_ptr: Pointer[StoreKVArgs], row_start: int, row_end: int, part: int, scratch: Floats) -> None:
    args = args_ptr[0]
    for row in range(row_start, row_end):
        page_index, within_page = divmod(args.positions[row], args.page_tokens)
        page = args.cache + args.page_table[args.seq_ids[row] * args.page_table_stride + page_index] * args.page_stride
        for head in range(args.num_heads):
            source = args.x + (row * args.x_stride + head * args.head_size)
            target = page + (head * args.page_tokens + within_page) * args.head_size
            for index in range(0, args.head_size, LANES):
                store(target + index, load(source + index))


class CopyBranchKVArgs(NamedTuple):
    cache: Floats  # [pages, num_heads, page_tokens, head_size]
    page_stride: int
    page_table: Ints
    page_table_stride: int
    positions: Ints
    seq_ids: Ints
    query_start_loc: Ints
    parents: Ints
    num_heads: int
    page_tokens: int
    head_size: int


def copy_branch_kv(ops: CpuKernelLauncher, cache: Tensor, batch: Batch) -> None:
    if batch.parents is None:
        return
    _, num_heads, page_tokens, head_size = cache.shape
    args = CopyBranchKVArgs(
        *with_stride(cache),
        *with_stride(batch.page_table),
        positions=pointer(batch.positions),
        seq_ids=pointer(batch.seq_ids),
        query_start_loc=pointer(batch.query_start_loc),
        parents=pointer(batch.parents),
        num_heads=num_heads,
        page_tokens=page_tokens,
        head_size=head_size,
    )
    ops.launch(KernelCall(_copy_branch_kv, args, TASK_ROWS), len(batch.positions))


@inline
def _kv_at(args: CopyBranchKVArgs, seq: int, position: int) -> Floats:
    """Returns where the first head of a sequence's position lies in the cache."""
    page_index, within_page = divmod(position, args.page_tokens)
    page = args.page_table[seq * args.page_table_stride + page_index]
    return args.cache + (page * args.page_stride + within_page * args.head_size)


def _copy_branch_kv(
    args_ptr: Pointer[CopyBranchKVArgs], row_start: int, row_end: int, part: int, scratch: Floats
) -> None:
    """Copies, for each row that starts a branch, the positions before it, backwards to the start of its page."""
    args = args_ptr[0]
    for row in range(row_start, row_end):
        seq = args.seq_ids[row]
        branch_start = args.positions[row]
        if args.parents[seq] < 0 or row != args.query_start_loc[seq]:
            continue

        ancestor = seq
        page_start = branch_start - branch_start % args.page_tokens
        for position in range(branch_start - 1, page_start - 1, -1):
            while args.parents[ancestor] >= 0 and args.positions[args.query_start_loc[ancestor]] > position:
                ancestor = args.parents[ancestor]
            source = _kv_at(args, ancestor, position)
            target = _kv_at(args, seq, position)
            for head in range(args.num_heads):
                offset = head * args.page_tokens * args.head_size
                for index in range(offset, offset + args.head_size):
                    target[index] = source[index]

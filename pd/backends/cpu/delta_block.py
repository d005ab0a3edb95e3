"""The prefill formula of the gated delta rule, which advances one head's state by a block of tokens with matmuls.

Let S be the state before the block. Let decays[i, j] be the product of the alphas of tokens j + 1 to i, and
state_decays[i] that of tokens 0 to i. The recurrence then unrolls to

    delta[i] = beta[i] * (value[i] - state_decays[i] * key[i] @ S - sum(decays[i, j] * key[i] @ key[j] * delta[j]))
    out[i]   = state_decays[i] * query[i] @ S + sum(decays[i, j] * query[i] @ key[j] * delta[j])
    new S    = state_decays[last] * S + sum(decays[last, j] * outer(key[j], delta[j]))

where the first sum is over j < i, the second over j <= i, and the third over the block. The deltas are found by forward
substitution. Decays are only ever multiplied, never divided, so however strong they are, nothing overflows.

A block has as many tokens as a vector has lanes, so a row of a [tokens, tokens] matrix is one vector.
"""

from typing import NamedTuple

from pd.backends.base import DELTA_BLOCK_TOKENS
from pd.backends.cpu.jit import Floats, inline
from pd.backends.cpu.packing import padded
from pd.backends.cpu.tiles import TILE_COLUMNS, TILE_ROWS, TRANSPOSED_ROWS, Panels, tile_matmul, transpose
from pd.backends.cpu.vectors import LANES, Vector, fma, lane_indices, load, splat, store, where_less

assert DELTA_BLOCK_TOKENS == LANES

_MIN_DECAY = 1e-20  # A smaller decay counts as zero, which keeps slow subnormals out of the sums.


class DeltaBlock(NamedTuple):
    """The layout of a task's scratch memory. The caller fills in each token's key, query and gates."""

    keys_and_queries: Floats  # [tokens, 2, key_size], normalized
    betas: Floats  # [tokens, 16], the same in every lane
    state_decays: Floats  # [tokens, 16], the same in every lane
    decays: Floats  # [tokens, tokens]; only the entries with j <= i have a meaning
    scores: Floats  # [tokens, 2, tokens]: each key's and each query's product with the keys, times `decays`
    recalled: Floats  # [tokens, 2, 64]: each key's and each query's product with a tile of the state
    deltas: Floats  # [tokens, 64], for one tile of the values
    transposed_keys: Floats  # [key_size, tokens]
    state: Floats  # [tiles of 64 values, key_size, 64], so that each tile fits the L1 cache
    key_size: int
    value_size: int


def block_floats(key_size: int, value_size: int) -> int:
    """Returns the size of a DeltaBlock."""
    return DELTA_BLOCK_TOKENS * (3 * key_size + 5 * LANES + 3 * TILE_COLUMNS) + key_size * padded(value_size)


@inline
def init_block(scratch: Floats, key_size: int, value_size: int) -> DeltaBlock:
    betas = scratch + DELTA_BLOCK_TOKENS * 2 * key_size
    state_decays = betas + DELTA_BLOCK_TOKENS * LANES
    decays = state_decays + DELTA_BLOCK_TOKENS * LANES
    scores = decays + DELTA_BLOCK_TOKENS * LANES
    recalled = scores + DELTA_BLOCK_TOKENS * 2 * LANES
    deltas = recalled + DELTA_BLOCK_TOKENS * 2 * TILE_COLUMNS
    transposed_keys = deltas + DELTA_BLOCK_TOKENS * TILE_COLUMNS
    state = transposed_keys + DELTA_BLOCK_TOKENS * key_size
    for index in range(0, DELTA_BLOCK_TOKENS * TILE_COLUMNS, LANES):  # The tiles also read columns past the last value.
        store(deltas + index, splat(0.0))
    return DeltaBlock(
        scratch, betas, state_decays, decays, scores, recalled, deltas, transposed_keys, state, key_size, value_size
    )


@inline
def _state_at(block: DeltaBlock, dim: int, column: int) -> Floats:
    tile, within_tile = divmod(column, TILE_COLUMNS)
    return block.state + ((tile * block.key_size + dim) * TILE_COLUMNS + within_tile)


@inline
def load_state(block: DeltaBlock, state: Floats) -> None:
    """Copies a state of [key size, value size] into the block, and pads it to whole tiles with zeros."""
    num_tiles = (block.value_size + TILE_COLUMNS - 1) // TILE_COLUMNS
    for dim in range(block.key_size):
        for column in range(0, block.value_size, LANES):
            store(_state_at(block, dim, column), load(state + (dim * block.value_size + column)))
        for column in range(block.value_size, num_tiles * TILE_COLUMNS, LANES):
            store(_state_at(block, dim, column), splat(0.0))


@inline
def store_state(block: DeltaBlock, state: Floats) -> None:
    for dim in range(block.key_size):
        for column in range(0, block.value_size, LANES):
            store(state + (dim * block.value_size + column), load(_state_at(block, dim, column)))


@inline
def _decayed(decays: Vector, alpha: Vector) -> Vector:
    product = decays * alpha
    return where_less(product, splat(_MIN_DECAY), splat(0.0), product)


@inline
def set_gates(block: DeltaBlock, token: int, alpha: Vector, beta: Vector) -> None:
    """Records a token's gates. Those of the block's earlier tokens must have been recorded."""
    state_decay = splat(1.0)
    decays = splat(1.0)
    if token > 0:
        state_decay = load(block.state_decays + (token - 1) * LANES)
        decays = load(block.decays + (token - 1) * LANES)
    store(block.betas + token * LANES, beta)
    store(block.state_decays + token * LANES, _decayed(state_decay, alpha))
    store(block.decays + token * LANES, where_less(lane_indices(), splat(token), _decayed(decays, alpha), splat(1.0)))


@inline
def _score_keys(block: DeltaBlock, num_tokens: int) -> None:
    """Transposes the keys, and computes the scores of two tokens at a time."""
    key_size = block.key_size
    for token in range(0, DELTA_BLOCK_TOKENS, TRANSPOSED_ROWS):
        for dim in range(0, key_size, LANES):
            keys = block.keys_and_queries + (2 * token * key_size + dim)
            transpose(keys, 2 * key_size, block.transposed_keys + (dim * LANES + token))

    for token in range(0, num_tokens, 2):
        rows = block.keys_and_queries + 2 * token * key_size
        key_acc = query_acc = next_key_acc = next_query_acc = splat(0.0)
        for dim in range(key_size):
            line = load(block.transposed_keys + dim * LANES)
            key_acc = fma(splat(rows[dim]), line, key_acc)
            query_acc = fma(splat(rows[key_size + dim]), line, query_acc)
            next_key_acc = fma(splat(rows[2 * key_size + dim]), line, next_key_acc)
            next_query_acc = fma(splat(rows[3 * key_size + dim]), line, next_query_acc)

        scores = block.scores + 2 * token * LANES
        decays = block.decays + token * LANES
        store(scores, key_acc * load(decays))
        store(scores + LANES, query_acc * load(decays))
        store(scores + 2 * LANES, next_key_acc * load(decays + LANES))
        store(scores + 3 * LANES, next_query_acc * load(decays + LANES))


@inline
def _solve_token(block: DeltaBlock, token: int, width: int, value: Floats, out: Floats) -> None:
    """Writes one tile of a token's delta and of its output, from the deltas of the tokens before it."""
    key_scores = block.scores + 2 * token * LANES
    query_scores = key_scores + LANES
    recalled = block.recalled + 2 * token * TILE_COLUMNS
    state_decay = load(block.state_decays + token * LANES)
    for column in range(0, width, LANES):
        key_acc = state_decay * load(recalled + column)
        query_acc = state_decay * load(recalled + (TILE_COLUMNS + column))
        for earlier in range(token):
            earlier_delta = load(block.deltas + (earlier * TILE_COLUMNS + column))
            key_acc = fma(splat(key_scores[earlier]), earlier_delta, key_acc)
            query_acc = fma(splat(query_scores[earlier]), earlier_delta, query_acc)

        delta = (load(value + column) - key_acc) * load(block.betas + token * LANES)
        store(block.deltas + (token * TILE_COLUMNS + column), delta)
        store(out + column, fma(splat(query_scores[token]), delta, query_acc))


@inline
def _update_state(block: DeltaBlock, num_tokens: int, state: Floats) -> None:
    """Decays one tile of the state, and adds the outer products of the decayed keys and the deltas."""
    state_decay = load(block.state_decays + (num_tokens - 1) * LANES)
    for index in range(0, block.key_size * TILE_COLUMNS, LANES):
        store(state + index, load(state + index) * state_decay)

    deltas = Panels(block.deltas, num_tokens, TILE_COLUMNS, LANES)
    for dim in range(0, block.key_size, TILE_ROWS):
        keys = block.transposed_keys + dim * LANES
        rows = min(TILE_ROWS, block.key_size - dim)
        tile_matmul(rows, keys, LANES, deltas, state + dim * TILE_COLUMNS, TILE_COLUMNS, True)


@inline
def advance_block(
    block: DeltaBlock, num_tokens: int, values: Floats, value_stride: int, out: Floats, out_stride: int
) -> None:
    """Writes the outputs of the block's tokens, and advances its state past them.

    A short block computes the scores of the tokens that it lacks from stale memory, and never reads those.
    """
    key_size = block.key_size
    _score_keys(block, num_tokens)
    last_decays = load(block.decays + (num_tokens - 1) * LANES)
    for index in range(0, key_size * LANES, LANES):
        store(block.transposed_keys + index, load(block.transposed_keys + index) * last_decays)

    for column in range(0, block.value_size, TILE_COLUMNS):
        state = _state_at(block, 0, column)
        panels = Panels(state, key_size, TILE_COLUMNS, LANES)
        for row in range(0, 2 * num_tokens, TILE_ROWS):
            source = block.keys_and_queries + row * key_size
            recalled = block.recalled + row * TILE_COLUMNS
            tile_matmul(min(TILE_ROWS, 2 * num_tokens - row), source, key_size, panels, recalled, TILE_COLUMNS, False)

        width = min(TILE_COLUMNS, block.value_size - column)
        for token in range(num_tokens):
            value = values + (token * value_stride + column)
            _solve_token(block, token, width, value, out + (token * out_stride + column))
        _update_state(block, num_tokens, state)

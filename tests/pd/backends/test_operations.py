"""Each operation of the cpu and cuda backends against the reference."""

import math
from dataclasses import replace

import pytest
import torch
from torch.testing import assert_close

from pd.backends.base import QKNorm
from pd.backends.cpu.backend import CpuBackend
from pd.backends.cpu.isa import Isa
from pd.errors import StartupError
from pd.runtime.cpu_sharing import CoreAllocation
from tests.pd.backends.variants import CPU, assert_close_once_rounded, on
from tests.support.batches import PAGE, activations, caches, ragged


def both(ops, reference, name, weights):
    return [each.load_matrix(name, *weights.shape, lambda: weights) for each in (ops, reference)]


@pytest.mark.parametrize(("outputs", "inputs"), [(64, 16), (208, 592)])
def test_linear_layers(ops, reference, variant, outputs, inputs):
    gates = both(ops, reference, "gate", torch.randn(outputs, inputs) / math.sqrt(inputs) * 4)
    ups = both(ops, reference, "up", torch.randn(outputs, inputs) / math.sqrt(inputs))
    close = {"atol": 1e-4, "rtol": 1e-4}

    for rows in variant.afford([1, 2, 3, 4, 5, 6, 7, 140], interpreted=[1, 140 if inputs == 16 else 17]):
        x, residual = activations(rows, inputs), torch.randn(rows, outputs)
        assert_close(ops.linear(x, ups[0]), reference.linear(x, ups[1]), **close)
        assert_close(ops.linear(x, ups[0], residual), reference.linear(x, ups[1], residual), **close)
        gated = reference.swiglu_linear(x, gates[1], ups[1])
        assert_close(ops.swiglu_linear(x, gates[0], ups[0]), gated, **close)


@pytest.fixture
def int8(cache, tmp_path):
    torch.manual_seed(0)
    return CpuBackend(torch.bfloat16, Isa.PORTABLE, CoreAllocation(3), cache, tmp_path, int8=True)


def int8_exact_weights(outputs, inputs):
    """Returns multiples of a scale for each output, which int8 holds exactly."""
    numbers = torch.randint(-127, 128, (outputs, inputs)).index_fill(1, torch.tensor(3), 127)
    return numbers * (torch.rand(outputs, 1) + 0.1) / 127 / math.sqrt(inputs)


@pytest.mark.parametrize("rows", [1, 2, 3, 4, 5, 6, 140])
def test_int8_layers(int8, rows):
    x, residual = torch.randn(rows, 592), torch.randn(rows, 208)
    weights = {name: int8_exact_weights(208, 592) for name in ("gate", "up")}
    gate, up = (int8.load_matrix(name, 208, 592, weights[name].clone) for name in weights)
    close = {"atol": 3e-4, "rtol": 1e-4}

    assert_close(int8.linear(x, up, residual), residual + x @ weights["up"].T, **close)
    gated = torch.nn.functional.silu(x @ weights["gate"].T) * (x @ weights["up"].T)
    assert_close(int8.swiglu_linear(x, gate, up), gated, **close)
    assert_close(int8.embed(torch.arange(208, dtype=torch.int32), up), weights["up"])


def test_int8_sums_do_not_overflow_and_keep_zero_and_nan(int8):
    ones = int8.load_matrix("ones", 16, 28_672, lambda: torch.ones(16, 28_672))
    x = torch.tensor([[3.0], [-1e20], [0.0], [1.0]]).repeat(1, 28_672)
    x[3, 100] = math.nan
    expected = torch.tensor([[3.0], [-1e20], [0.0], [math.nan]]).repeat(1, 16) * 28_672
    assert_close(int8.linear(x, ones), expected, atol=0, rtol=1e-3, equal_nan=True)


def test_a_gate_far_from_zero_does_not_overflow(ops, reference):
    x = torch.tensor([[-1024.0], [-96.0], [0.0], [96.0], [1024.0]]).repeat(1, 16)
    ours, theirs = both(ops, reference, "identity", torch.eye(16))
    assert_close(ops.swiglu_linear(x, ours, ours), reference.swiglu_linear(x, theirs, theirs))


def test_linear_is_batch_invariant(ops, reference):
    x = torch.randn(150, 96)
    matrix, _ = both(ops, reference, "matrix", torch.randn(130, 96))
    together = ops.linear(x, matrix)
    for count in range(1, 8):
        assert torch.equal(ops.linear(x[140 : 140 + count], matrix), together[140 : 140 + count])


def test_a_bias_is_a_residual_that_every_row_shares(ops, reference):
    x, bias = activations(9, 32), torch.randn(80).expand(9, -1)
    ours, theirs = both(ops, reference, "biased", torch.randn(80, 32))
    assert_close(ops.linear(x, ours, bias), reference.linear(x, theirs, bias))


def test_keep_fp32_rounds_neither_weights_nor_inputs(ops):
    x, weights = torch.randn(3, 32), torch.randn(5, 32)
    assert_close(ops.linear(x, ops.load_matrix("fp32", 5, 32, weights.clone, keep_fp32=True)), x @ weights.T)


def test_keep_fp32_is_not_quantized_to_int8(int8):
    test_keep_fp32_rounds_neither_weights_nor_inputs(int8)


@pytest.mark.parametrize("outputs", [16, 80, 128])
def test_each_head_has_its_own_matrix(ops, reference, outputs):
    x, weights = activations(9, 3 * 48), [int8_exact_weights(outputs, 48) for _ in range(3)]
    ours, theirs = (each.load_stack("heads", 3, outputs, 48, weights.__getitem__) for each in (ops, reference))
    assert_close(ops.batched_linear(x, ours), reference.batched_linear(x, theirs))


@pytest.mark.parametrize("outputs", [16, 80, 128])
def test_each_head_has_its_own_int8_matrix(int8, outputs):
    x, weights = activations(9, 3 * 48), [int8_exact_weights(outputs, 48) for _ in range(3)]
    stack = int8.load_stack("heads", 3, outputs, 48, weights.__getitem__)
    assert_close(int8.batched_linear(x, stack), x @ torch.block_diag(*weights).T, atol=3e-4, rtol=1e-4)


def test_embedding(ops, reference):
    ours, theirs = both(ops, reference, "table", torch.randn(150, 48))
    tokens = torch.randperm(150, dtype=torch.int32)
    assert torch.equal(ops.embed(tokens, ours), reference.embed(tokens, theirs))
    assert torch.equal(ops.embed(2 * tokens, ours, first_token=70), reference.embed(2 * tokens, theirs, first_token=70))


@pytest.mark.parametrize("scale", [1e-4, 1, 1e4])
def test_norm(ops, reference, scale):
    x, weight = torch.randn(19, 208)[:, :96] * scale, torch.randn(96)
    assert_close_once_rounded(ops.rms_norm(x, weight, 1e-5), reference.rms_norm(x, weight, 1e-5))


@pytest.mark.parametrize("width", [96, 2080])
def test_add_and_norm_as_one_operation(ops, width):
    x, residual = torch.randn(19, 2 * width).chunk(2, dim=1)
    weight = torch.randn(width)
    sums = residual + x
    normed = ops.add_rms_norm(x, residual, weight, 1e-5)
    assert torch.equal(residual, sums)
    assert_close_once_rounded(normed, torch.nn.functional.rms_norm(sums, [width], weight, 1e-5))


def test_norm_of_each_head_and_layer_norm(ops, reference):
    x, weight, bias = torch.randn(19, 208)[:, :96] + 3, torch.randn(96), torch.randn(96)
    assert_close_once_rounded(ops.rms_norm(x, weight[:32], 1e-5), reference.rms_norm(x, weight[:32], 1e-5))
    assert_close_once_rounded(ops.layer_norm(x, weight, bias, 1e-6), reference.layer_norm(x, weight, bias, 1e-6))


def test_gates(ops, reference):
    x, gate = torch.randn(19, 48), torch.randn(19, 64)[:, :48] * torch.logspace(-1, 3, 48)
    for name, gates in [("sigmoid_gate", gate), ("sigmoid_gate", gate[:, 20:21]), ("silu_gate", gate)]:
        assert_close(getattr(ops, name)(x, gates), getattr(reference, name)(x, gates))


@pytest.mark.parametrize("pairs", [24, 6])
def test_rope(ops, reference, pairs):
    positions = torch.tensor([0, 1, 17, 4095, 131_071], dtype=torch.int32)
    frequencies, heads = 10_000 ** -torch.linspace(0, 1, pairs), torch.randn(5, 200)[:, 8 : 8 + 3 * 48]
    ours, theirs = (
        each.apply_rope(heads, each.rope_cos_sin(positions, frequencies, 1.25), 48) for each in (ops, reference)
    )
    assert_close(ours, theirs)


def test_fp8_is_stored_as_torch_rounds_it_and_read_back_exactly(ops, reference):
    codes = torch.arange(256, dtype=torch.uint8).view(torch.float8_e4m3fn).float()
    between = (codes + codes.roll(1)) / 2
    nearby = [between.nextafter(torch.tensor(side)) for side in (-math.inf, math.inf)]
    heads = torch.stack([codes, between, *nearby, codes * 1e4, codes / 0, codes * 1e-30])
    batch = ragged((0, len(heads)))
    ours, theirs = torch.zeros(2, 1, 1, PAGE, 256).to(torch.float8_e4m3fn)
    ops.store_kv(heads, ours, batch)
    reference.store_kv(heads, theirs, batch)
    assert_close(ours.float(), theirs.float(), atol=0, rtol=0, equal_nan=True)

    # A lone token attends to its own value.
    read = ops.paged_attention(torch.zeros(1, 256), torch.zeros_like(ours), ours, ragged((0, 1)))
    assert_close(read[0], codes, atol=0, rtol=0, equal_nan=True)


def test_store_kv_rounds_as_torch_does_and_touches_only_its_rows(ops, reference, variant):
    batch = ragged((0, 17), (30, 31), (15, 50))
    heads = torch.randn(len(batch.positions), 96)
    heads[0, :4] = torch.tensor([1 + 2**-8, 1 + 3 * 2**-8, math.inf, math.nan])  # two ties, and two that stay
    ours, theirs = torch.ones(2, batch.page_table.numel(), 2, 3, PAGE, 32, dtype=variant.dtype)
    ops.store_kv(heads, ours[:, 1], batch)
    reference.store_kv(heads, theirs[:, 1], batch)
    assert_close(ours, theirs, atol=0, rtol=0, equal_nan=True)


@pytest.mark.parametrize(("normed", "pairs"), [(True, 24), (True, 6), (False, 24)])
def test_norm_rope_and_store_as_one_operation(ops, reference, cache_dtype, normed, pairs):
    batch = ragged((0, 17), (30, 31))
    keys, values, queries, _ = torch.randn(18, 11 * 48).split([2 * 48, 2 * 48, 6 * 48, 48], dim=1)
    norms = QKNorm(torch.randn(48), torch.randn(48), 1e-5) if normed else None
    cos_sin = reference.rope_cos_sin(batch.positions, torch.rand(pairs))
    ours, theirs = torch.ones(2, batch.page_table.numel(), 2, 2, PAGE, 48).to(cache_dtype)

    inputs = [(queries, (keys, values), pool.unbind(1), norms, cos_sin, batch) for pool in (ours, theirs)]
    assert_close(ops.rope_and_store_kv(*inputs[0]), reference.rope_and_store_kv(*inputs[1]))
    assert_close(ours.float(), theirs.float(), atol=1e-5, rtol=torch.finfo(cache_dtype).eps)


@pytest.mark.parametrize(("kv_heads", "group", "head_size"), [(3, 3, 64), (2, 1, 16), (1, 8, 128), (2, 5, 80)])
def test_attention(ops, reference, variant, cache_dtype, kv_heads, group, head_size):
    spans = (0, 1), (63, 64), (64, 65), (0, 65), (17, 230), (200, 201), (127, 129)
    batch = ragged(*variant.afford(spans, interpreted=[(0, 1), (45, 70), (64, 65), (63, 65)]))
    keys, values = caches(batch, kv_heads, head_size, cache_dtype)
    queries = torch.randn(len(batch.positions), kv_heads * group * head_size) * 3
    ours, theirs = (each.paged_attention(queries, keys, values, batch) for each in (ops, reference))
    assert_close(ours, theirs, atol=2e-5 + variant.rounding, rtol=1e-4)


@pytest.mark.parametrize(("group", "head_size"), [(3, 64), (1, 80), (7, 128)])
def test_prefill_and_decode_attend_alike_bit_for_bit(ops, variant, cache_dtype, group, head_size):
    first, last = variant.afford((0, 200), interpreted=(50, 72))
    whole = ragged((first, last))
    keys, values = caches(whole, 2, head_size, cache_dtype)
    queries = torch.randn(last, 2 * group * head_size) * 3
    together = ops.paged_attention(queries[first:], keys, values, whole)

    singles = [(position, position + 1) for position in variant.afford(range(200), interpreted=[63, 64])]
    for start, end in [*singles, (60, 70), (63, 65), (first + 1, last - 1)]:
        part = replace(ragged((start, end)), page_table=whole.page_table)
        assert torch.equal(
            ops.paged_attention(queries[start:end], keys, values, part), together[start - first : end - first]
        )


@on(CPU)
def test_a_replay_equals_a_direct_run_for_any_count_of_rows(ops, reference):
    matrix, _ = both(ops, reference, "square", torch.randn(64, 64) / 8)
    x, weight = torch.zeros(40, 64), torch.randn(64)

    def layers(rows):
        first = hidden = ops.linear(x[:rows], matrix)
        for _ in range(4):
            hidden = ops.linear(ops.rms_norm(hidden, weight, 1e-5), matrix, residual=hidden)
            hidden = ops.host_callback(lambda part, target: target.copy_(part.flip(1)), hidden, 64)
        return ops.linear(hidden, matrix, residual=first)

    replay = ops.capture(layers, 40)
    for rows in (40, 1, 17):
        x.normal_()
        assert torch.equal(replay(rows), layers(rows))


@on(CPU)
def test_a_width_that_the_kernels_cannot_take_is_named(ops):
    with pytest.raises(StartupError, match=r"the input of odd is 24 wide.*--backend reference"):
        ops.load_matrix("odd", 16, 24, lambda: torch.zeros(16, 24))

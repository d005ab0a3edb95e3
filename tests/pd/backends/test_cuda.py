"""What only the cuda back end has: cuts in matmuls and contexts, FP8 experts, and the vendor's matmul."""

from dataclasses import replace

import pytest
import torch
from safetensors.torch import save_file
from torch.testing import assert_close

from pd.backends.base import ExpertWeights, TopKOutput
from pd.checkpoint.slices import Fp8BlockConfig, WeightSlice
from pd.checkpoint.weights import CheckpointReader
from pd.models.loader import WeightCounter, WeightLoader
from pd.models.parallel import TPGroup
from tests.pd.backends.variants import FP8, GPU, INTERPRETER, Ferry, on
from tests.support.batches import activations, caches, ragged

EVERY_DTYPE = on(INTERPRETER + GPU)
HALF_DTYPES = on(INTERPRETER[1:] + GPU)
"""The interpreter is slow on the small tiles of float32."""


@HALF_DTYPES
def test_a_cut_matrix_gives_the_same_bits_with_any_tile_and_with_parts_in_turn(ops, reference, monkeypatch):
    source, residual, weights = activations(600, 1024), torch.randn(600, 48), torch.randn(48, 1024) / 32
    ours, theirs = (each.matrix("long", 48, 1024, lambda: weights) for each in (ops, reference))
    monkeypatch.setattr("pd.backends.cuda.linear._BUSY_PROGRAMS", 3)  # 600 rows then count as many.
    together = ops.linear(source, ours, residual)
    assert_close(together, reference.linear(source, theirs, residual), atol=1e-4, rtol=1e-4)

    for rows in (1, 17, 130):
        assert torch.equal(ops.linear(source[-rows:], ours, residual[-rows:]), together[-rows:])
    assert torch.equal(ops.swiglu_linear(source[:1], ours, ours), ops.swiglu_linear(source[:130], ours, ours)[:1])


@on(GPU)
@pytest.mark.parametrize(("outputs", "inputs"), [(4096, 14_336), (6144, 4096), (256, 7168)])
def test_a_large_models_row_has_the_same_bits_in_any_batch(ops, outputs, inputs):
    source, matrix = (
        torch.randn(2048, inputs),
        ops.load_matrix("large", outputs, inputs, lambda: torch.randn(outputs, inputs)),
    )
    together, gated = ops.linear(source, matrix), ops.swiglu_linear(source, matrix, matrix)
    for rows in (1, 16, 17, 128, 129, 513):
        assert torch.equal(ops.linear(source[-rows:], matrix), together[-rows:])
        assert torch.equal(ops.swiglu_linear(source[-rows:], matrix, matrix), gated[-rows:])


@HALF_DTYPES
@pytest.mark.parametrize(("start", "size"), [(502, 256), (8182, 16)])
def test_long_contexts_agree_spread_and_in_turn(ops, reference, variant, cache_dtype, monkeypatch, start, size):
    """The rows cross a border between stripes; in the longer case, that of the splits' second round."""
    whole = ragged((start, start + 14))
    keys, values = caches(whole, 1, size, cache_dtype)
    queries = activations(14, 4 * size)
    with monkeypatch.context() as patch:
        patch.setattr("pd.backends.cuda.attention._SPREAD_ROWS", 1)  # 14 rows then count as many.
        together = ops.paged_attention(queries, keys, values, whole)
    assert_close(
        together, reference.paged_attention(queries, keys, values, whole), atol=2e-5 + variant.rounding / 8, rtol=1e-4
    )

    few = replace(ragged((start + 8, start + 12)), tables=whole.tables)
    assert torch.equal(ops.paged_attention(queries[8:12], keys, values, few), together[8:12])


@EVERY_DTYPE
def test_sequences_that_an_earlier_step_left_in_the_batch_are_passed_over(ops, cache_dtype):
    batch = ragged((0, 40), (7, 8), (20, 21), (0, 3))
    keys, values = caches(batch, 2, 16, cache_dtype)
    queries = torch.randn(45, 4 * 16)
    together = ops.paged_attention(queries, keys, values, batch)

    batch.page_table[2:] = 2**30  # A read through these would end the process.
    assert torch.equal(ops.paged_attention(queries[:41], keys, values, batch.first_rows(41)), together[:41])


@on(INTERPRETER[1:])
def test_scratch_memory_does_not_grow_with_the_context(ops, cache_dtype, monkeypatch):
    batch, sizes, empty = ragged((0, 1)), [], ops.empty
    monkeypatch.setattr(ops, "empty", lambda *shape: sizes.append(shape) or empty(*shape))
    for pages in (1, 2**16):
        roomy = replace(batch, tables=batch.page_table.repeat(1, pages))
        ops.paged_attention(torch.randn(1, 16), *caches(batch, 1, 16, cache_dtype), roomy)
    assert sizes and sizes == 2 * sizes[: len(sizes) // 2]


def scaled_experts(path, block):
    """Four experts whose gates and ups are one tensor, as its weights and their cuts."""
    tensors = {}
    for name, outputs, inputs in [("both", 2 * 48, 160), ("down", 160, 48)]:
        tensors[name] = (torch.randn(4, outputs, inputs) * 50).to(FP8)
        tensors[f"{name}_scale_inv"] = torch.rand(4, -(-outputs // block[0]), -(-inputs // block[1])) / 400
    save_file(tensors, path)

    parts = ("both", range(48)), ("both", range(48, 96)), ("down", range(160))
    cuts = [
        [WeightSlice(name, tensors[name].shape, rows, stack_index=index) for index in range(4)] for name, rows in parts
    ]
    return Fp8BlockConfig(quant_method="fp8", weight_block_size=block), cuts


@EVERY_DTYPE
@pytest.mark.parametrize(
    ("block", "kept"),
    [((16, 128), [True] * 3), ((24, 32), [True] * 3), ((128, 128), [True, False, True]), ((16, 40), [False] * 3)],
)
def test_fp8_experts_stay_in_8_bits_where_their_blocks_allow(ops, reference, variant, tmp_path, block, kept):
    scaling, cuts = scaled_experts(tmp_path / "experts", block)
    loaders = (
        WeightLoader(CheckpointReader([tmp_path / "experts"], scaling), each, TPGroup()) for each in (ops, reference)
    )
    ours, theirs = (ExpertWeights(0, *map(loader.experts, cuts)) for loader in loaders)
    assert [stack.data.dtype is FP8 for stack in ours[1:]] == kept

    source, choices = activations(40, 160), TopKOutput(torch.rand(40, 4).argsort()[:, :2].int(), torch.rand(40, 2))
    together = ops.fused_moe(source, choices, ours)
    assert_close(together, reference.fused_moe(source, choices, theirs), atol=1e-5 + variant.rounding, rtol=0)
    assert torch.equal(ops.fused_moe(source[-1:], TopKOutput(*(part[-1:] for part in choices)), ours), together[-1:])


@EVERY_DTYPE
@pytest.mark.parametrize("block", [(16, 128), (16, 40)])
def test_a_census_says_how_many_bytes_the_weights_take(ops, variant, tmp_path, block):
    scaling, cuts = scaled_experts(tmp_path / "experts", block)

    def load(loader):
        return [*map(loader.experts, cuts), loader.matrix(cuts[0][0]), loader.matrix(cuts[2][0], keep_fp32=True)]

    matrices, census = (
        load(WeightLoader(CheckpointReader([tmp_path / "experts"], scaling), ops, TPGroup())),
        WeightCounter(TPGroup()),
    )
    load(census.loader)
    tensors = [tensor for matrix in matrices for tensor in (matrix.data, matrix.scales) if tensor is not None]
    assert census.weight_bytes(variant.dtype.itemsize, scaling) == sum(tensor.nbytes for tensor in tensors)


@EVERY_DTYPE
def test_the_vendors_matmul_is_close_and_does_not_claim_to_be_exact(ops, reference, variant):
    from pd.backends.cuda.backend import CudaBackend

    vendor = Ferry(CudaBackend(variant.dtype, ops.device, vendor_matmul=True))
    assert (ops.exact, vendor.exact) == (True, False)
    assert vendor.arithmetic_id != ops.arithmetic_id

    source, residual, weights = activations(9, 64), torch.randn(9, 48), torch.randn(2, 48, 64) / 8
    ours, theirs = ([each.matrix("", 48, 64, part.clone) for part in weights] for each in (vendor, reference))
    close = {"atol": 1e-5 + variant.rounding, "rtol": 0}
    assert_close(vendor.linear(source, ours[0], residual), reference.linear(source, theirs[0], residual), **close)
    assert_close(vendor.swiglu_linear(source, *ours), reference.swiglu_linear(source, *theirs), **close)


@on(INTERPRETER[:1])
def test_the_arithmetic_id_names_the_device_the_compiler_and_the_dtype_and_no_source(ops, monkeypatch):
    monkeypatch.setattr("triton.__version__", "3.9.9")
    monkeypatch.setattr("torch.version.cuda", "13.0")
    monkeypatch.setattr("torch.version.hip", None)
    assert type(ops)(torch.bfloat16, ops.device).arithmetic_id == "cuda-interpreter-triton3.9.9-cuda13.0-bfloat16"


@EVERY_DTYPE
def test_progress_moves_with_the_kernels_and_an_outside_function_fills_its_result(ops):
    source, before = torch.randn(3, 16), ops.progress()
    ops.silu_gate(source, source)
    assert ops.progress() != before
    assert torch.equal(
        ops.host_callback(lambda part, target: target.copy_(part.repeat(1, 2)), source, 32), source.repeat(1, 2)
    )

"""What only the cuda backend has: split-K matmuls, KV splits, FP8 experts, and the vendor's matmul."""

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
def test_split_k_gives_the_same_bits_with_any_tile_in_parallel_and_in_sequence(ops, reference, monkeypatch):
    x = activations(600, 1024)
    residual = torch.randn(600, 48)
    weights = torch.randn(48, 1024) / 32
    ours, theirs = (each.load_matrix("long", 48, 1024, lambda: weights) for each in (ops, reference))
    monkeypatch.setattr("pd.backends.cuda.linear._PROGRAMS_TO_FILL_GPU", 3)  # 600 tokens then fill the GPU.
    together = ops.linear(x, ours, residual)
    assert_close(together, reference.linear(x, theirs, residual), atol=1e-4, rtol=1e-4)

    for rows in (1, 17, 130):
        assert torch.equal(ops.linear(x[-rows:], ours, residual[-rows:]), together[-rows:])
    assert torch.equal(ops.swiglu_linear(x[:1], ours, ours), ops.swiglu_linear(x[:130], ours, ours)[:1])


@on(GPU)
@pytest.mark.parametrize(("outputs", "inputs"), [(4096, 14_336), (6144, 4096), (256, 7168)])
@pytest.mark.parametrize("fp32_output", [False, True])
def test_a_large_matmul_is_batch_invariant(ops, outputs, inputs, fp32_output):
    x = torch.randn(2048, inputs).to(ops.activation_dtype)
    matrix = ops.load_matrix("large", outputs, inputs, lambda: torch.randn(outputs, inputs))
    matrix = replace(matrix, fp32_output=fp32_output)
    together = ops.linear(x, matrix)
    gated = ops.swiglu_linear(x, matrix, matrix)
    for rows in (1, 16, 17, 128, 129, 513):
        assert torch.equal(ops.linear(x[-rows:], matrix), together[-rows:])
        assert torch.equal(ops.swiglu_linear(x[-rows:], matrix, matrix), gated[-rows:])


@HALF_DTYPES
@pytest.mark.parametrize(("start", "size"), [(502, 256), (8182, 16)])
def test_kv_splits_give_the_same_bits_in_parallel_and_in_sequence(
    ops, reference, variant, cache_dtype, monkeypatch, start, size
):
    """The tokens cross a boundary between segments. In the longer case, the splits' second round starts there."""
    whole = ragged((start, start + 14))
    keys, values = caches(whole, 1, size, cache_dtype)
    queries = activations(14, 4 * size)
    with monkeypatch.context() as patch:
        patch.setattr("pd.backends.cuda.attention._SCRATCH_TOKENS", 1)  # 14 tokens then make a long query.
        together = ops.paged_attention(queries, keys, values, whole)
    expected = reference.paged_attention(queries, keys, values, whole)
    assert_close(together, expected, atol=2e-5 + variant.rounding / 8, rtol=1e-4)

    few = replace(ragged((start + 8, start + 12)), page_table=whole.page_table)
    assert torch.equal(ops.paged_attention(queries[8:12], keys, values, few), together[8:12])


@EVERY_DTYPE
def test_sequences_that_an_earlier_step_left_in_the_batch_are_ignored(ops, cache_dtype):
    batch = ragged((0, 40), (7, 8), (20, 21), (0, 3))
    keys, values = caches(batch, 2, 16, cache_dtype)
    queries = torch.randn(45, 4 * 16)
    together = ops.paged_attention(queries, keys, values, batch)

    batch.page_table[2:] = 2**30  # A read through these would end the process.
    assert torch.equal(ops.paged_attention(queries[:41], keys, values, batch.first_rows(41)), together[:41])


@on(INTERPRETER[1:])
def test_scratch_memory_does_not_grow_with_the_context(ops, cache_dtype, monkeypatch):
    batch = ragged((0, 1))
    sizes = []
    empty = ops.empty
    monkeypatch.setattr(ops, "empty", lambda *shape, **named: sizes.append(shape) or empty(*shape, **named))
    for pages in (1, 2**16):
        roomy = replace(batch, page_table=batch.page_table.repeat(1, pages))
        ops.paged_attention(torch.randn(1, 16), *caches(batch, 1, 16, cache_dtype), roomy)
    assert sizes and sizes == 2 * sizes[: len(sizes) // 2]


def fp8_experts(path, block):
    """Saves four experts whose gate and up weights share a tensor, and returns their FP8 config and their slices."""
    tensors = {}
    for name, outputs, inputs in [("both", 2 * 48, 160), ("down", 160, 48)]:
        tensors[name] = (torch.randn(4, outputs, inputs) * 50).to(FP8)
        tensors[f"{name}_scale_inv"] = torch.rand(4, -(-outputs // block[0]), -(-inputs // block[1])) / 400
    save_file(tensors, path)

    parts = ("both", range(48)), ("both", range(48, 96)), ("down", range(160))
    slices = [
        [WeightSlice(name, tensors[name].shape, rows, stack_index=index) for index in range(4)] for name, rows in parts
    ]
    return Fp8BlockConfig(quant_method="fp8", weight_block_size=block), slices


@EVERY_DTYPE
@pytest.mark.parametrize(
    ("block", "kept"),
    [((16, 128), [True] * 3), ((24, 32), [True] * 3), ((128, 128), [True, False, True]), ((16, 40), [False] * 3)],
)
def test_fp8_experts_stay_in_8_bits_where_their_blocks_allow(ops, reference, variant, tmp_path, block, kept):
    fp8_config, slices = fp8_experts(tmp_path / "experts", block)
    loaders = (
        WeightLoader(CheckpointReader([tmp_path / "experts"], fp8_config), each, TPGroup()) for each in (ops, reference)
    )
    ours, theirs = (ExpertWeights(0, *map(loader.experts, slices)) for loader in loaders)
    assert [stack.data.dtype is FP8 for stack in ours[1:]] == kept

    x = activations(40, 160)
    topk = TopKOutput(torch.rand(40, 4).argsort()[:, :2].int(), torch.rand(40, 2))
    together = ops.fused_moe(x, topk, ours)
    assert_close(together, reference.fused_moe(x, topk, theirs), atol=1e-5 + variant.rounding, rtol=0)
    assert torch.equal(ops.fused_moe(x[-1:], TopKOutput(*(part[-1:] for part in topk)), ours), together[-1:])


@EVERY_DTYPE
@pytest.mark.parametrize("block", [(16, 128), (16, 40)])
def test_the_weight_counter_predicts_how_many_bytes_the_weights_take(ops, variant, tmp_path, block):
    fp8_config, slices = fp8_experts(tmp_path / "experts", block)

    def load(loader):
        return [*map(loader.experts, slices), loader.matrix(slices[0][0]), loader.matrix(slices[2][0], keep_fp32=True)]

    matrices = load(WeightLoader(CheckpointReader([tmp_path / "experts"], fp8_config), ops, TPGroup()))
    counter = WeightCounter(TPGroup())
    load(counter.loader)
    tensors = [tensor for matrix in matrices for tensor in (matrix.data, matrix.scales) if tensor is not None]
    assert counter.weight_bytes(variant.dtype.itemsize, fp8_config) == sum(tensor.nbytes for tensor in tensors)


@EVERY_DTYPE
def test_the_vendors_matmul_is_close_and_does_not_claim_to_be_exact(ops, reference, variant):
    from pd.backends.cuda.backend import CudaBackend

    vendor = Ferry(CudaBackend(variant.dtype, ops.device, vendor_matmul=True))
    assert (ops.exact, vendor.exact) == (True, False)
    assert vendor.arithmetic_id != ops.arithmetic_id

    x = activations(9, 64)
    residual = torch.randn(9, 48)
    weights = torch.randn(2, 48, 64) / 8
    ours, theirs = ([each.load_matrix("", 48, 64, part.clone) for part in weights] for each in (vendor, reference))
    close = {"atol": 1e-5 + variant.rounding, "rtol": 0}
    assert_close(vendor.linear(x, ours[0], residual), reference.linear(x, theirs[0], residual), **close)
    assert_close(vendor.swiglu_linear(x, *ours), reference.swiglu_linear(x, *theirs), **close)


@on(INTERPRETER[:1])
def test_the_arithmetic_id_names_the_device_the_compiler_and_the_dtype_and_no_source(ops, monkeypatch):
    monkeypatch.setattr("triton.__version__", "3.9.9")
    monkeypatch.setattr("torch.version.cuda", "13.0")
    monkeypatch.setattr("torch.version.hip", None)
    assert type(ops)(torch.bfloat16, ops.device).arithmetic_id == "cuda-interpreter-triton3.9.9-cuda13.0-bfloat16"


@EVERY_DTYPE
def test_progress_moves_with_the_kernels_and_a_host_callback_fills_its_result(ops):
    x = torch.randn(3, 16)
    before = ops.progress()
    ops.silu_gate(x, x)
    assert ops.progress() != before
    result = ops.host_callback(lambda rows, out: out.copy_(rows.repeat(1, 2)), x, 32)
    assert torch.equal(result, x.repeat(1, 2))

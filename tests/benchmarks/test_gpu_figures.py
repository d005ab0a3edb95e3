"""What the GPU benchmark compares against: torch's own operations, and the costs behind its rooflines."""

from dataclasses import replace

import pytest
import torch

from benchmarks.gpu.baselines import BASELINES
from benchmarks.gpu.costs import operation_cost, step_cost, weight_bytes
from benchmarks.gpu.forward import TracedModel, Workload
from benchmarks.gpu.shapes import REAL, TINY
from benchmarks.gpu.timing import Cost, Limits
from benchmarks.kernels import prefill_flop
from pd.backends.reference import ReferenceBackend

pytestmark = pytest.mark.triton

DECODE = Workload(3, 20)
PREFILL = Workload(1, 20, is_prefill=True)


def traced(shape, workload):
    """Yields each call of a tiny shape, with the reference backend's result."""
    ops = ReferenceBackend(torch.bfloat16)
    for call in TracedModel(shape, ops, torch.device("cpu")).calls(workload):
        yield call, getattr(ops, call.operation)(*call.arguments.values())


def cost_of(operation, shape, workload):
    call, result = next(pair for pair in traced(shape, workload) if pair[0].operation == operation)
    return operation_cost(call, result, workload)


@pytest.mark.parametrize("workload", [DECODE, PREFILL], ids=str)
def test_each_baseline_computes_what_its_operation_does(workload):
    compared = set()
    for shape in TINY.shapes:
        for call, expected in traced(shape, workload):
            if call.operation in BASELINES:
                found = BASELINES[call.operation](workload, **call.arguments)().float().reshape(expected.shape)
                assert (found - expected).norm() < 0.02 * expected.norm(), str(call)
                compared.add(call.operation)
    assert compared == set(BASELINES)


def test_a_linear_layer_costs_its_matrix_and_its_activations():
    # The first is the QKV projection: 3 rows of 32 float32 inputs and 128 outputs.
    assert cost_of("linear", TINY.shapes[0], DECODE) == (128 * 32 * 2 + 3 * (32 + 128) * 4, 2 * 3 * 128 * 32)


def test_attention_costs_the_context_and_not_the_whole_cache():
    # There are 2 query heads and 1 KV head of 32. A causal prefill of 20 tokens scores 210 pairs.
    assert cost_of("paged_attention", TINY.shapes[0], DECODE) == (3 * 20 * 128 + 2 * 3 * 64 * 4, 3 * 20 * 4 * 64)
    assert cost_of("paged_attention", TINY.shapes[0], PREFILL).flop == 210 * 4 * 64


def test_mla_costs_the_expanded_form_for_a_prompt_and_the_absorbed_form_for_decode():
    shape = replace(TINY.shapes[3], fields=TINY.shapes[3].fields | {"kv_lora_rank": 48})
    weights = 2 * (16 + 16) * 48  # There are 2 heads, whose NoPE part, RoPE part and value have 16 numbers each.
    assert cost_of("dense_mla_attention", shape, PREFILL).flop == 2 * (20 * weights + 210 * 2 * 3 * 16)
    decode = cost_of("dense_mla_attention", shape, DECODE)
    assert decode.flop == 2 * (3 * weights + 3 * 20 * 2 * (48 + 16 + 48))
    assert decode.num_bytes == 2 * weights + 3 * 20 * (48 + 16) * 2 + 3 * 2 * 3 * 16 * 4


def test_one_token_costs_only_the_experts_that_it_selects():
    experts = 2 * 3 * 32 * 32
    activations = 2 * 32 * 4 + 2 * 2 * 4  # the input and the output, and then the ids and the weights
    assert cost_of("fused_moe", TINY.shapes[1], Workload(1, 20)) == (2 * experts + activations, 2 * experts)


def test_the_dense_steps_cost_what_llama_3_8b_does():
    config = REAL.shapes[0].config
    weights = 2 * (8_030_261_248 - 128_256 * 4096)  # The embedding is not read.
    assert step_cost(config, Workload(16, 512)).num_bytes == weights + 16 * 512 * 128 * 1024
    assert step_cost(config, Workload(1, 2048, is_prefill=True)).flop == prefill_flop(config, 2048)


def test_a_large_batch_reads_the_experts_that_one_token_does_not():
    config = REAL.shapes[1].config
    expert_bytes = 3 * 768 * 2048 * 2
    assert weight_bytes(config, 4096) - weight_bytes(config, 1) == pytest.approx(6 * (128 - 8) * expert_bytes)


def test_a_roofline_is_the_slower_of_memory_and_arithmetic():
    limits = Limits(bytes_per_s=10, flop_per_s=100, launch_s=0)
    assert (limits.roofline_s(Cost(20, 100)), limits.roofline_s(Cost(20, 500))) == (2, 5)

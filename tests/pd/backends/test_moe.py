"""`moe_topk` and `fused_moe` on the cpu and cuda backends, against the reference."""

import math
import mmap
from ctypes import CDLL, c_size_t, c_void_p
from dataclasses import replace

import pytest
import torch
from torch.testing import assert_close

from pd.backends.base import ExpertWeights, TopKConfig, TopKOutput
from tests.pd.backends.variants import CPU, INTERPRETER, on
from tests.support.batches import activations

GROUPED = TopKConfig(24, 5, "sigmoid", renormalize=True, scale=2.5, num_groups=6, topk_groups=2)


def experts_of(ops, first, count, hidden=64, inner=48):
    def stack(name, outputs, inputs):
        weights = torch.randn(12, outputs, inputs, generator=torch.Generator().manual_seed(len(name))) / inputs**0.5
        return ops.load_stack(f"{name} {first}", count, outputs, inputs, lambda index: weights[first + index])

    return ExpertWeights(first, stack("gates", inner, hidden), stack("up", inner, hidden), stack("down", hidden, inner))


def topk_among(experts, rows):
    expert_ids = torch.tensor(experts, dtype=torch.int32)[torch.rand(rows, len(experts)).argsort()[:, :3]]
    return TopKOutput(expert_ids, torch.rand(rows, 3))


@pytest.mark.parametrize("config", [TopKConfig(10, 3, "softmax", False), TopKConfig(128, 8, "softmax", True), GROUPED])
def test_moe_topk(ops, reference, config):
    logits = torch.randn(40, 160)[:, : config.num_experts] * 2
    bias = torch.randn(config.num_experts) / 4 if config.scoring_func == "sigmoid" else None
    assert_close(ops.moe_topk(logits, config, bias), reference.moe_topk(logits, config, bias))


def test_ties_go_to_the_lower_index_and_nan_picks_experts_that_exist(ops):
    expert_ids, weights = ops.moe_topk(torch.tensor([[0.0], [math.nan]]).repeat(1, 24), GROUPED)
    assert (expert_ids[0].tolist(), weights[0].tolist()) == ([0, 1, 2, 3, 4], 5 * [0.5])
    assert set(expert_ids[1].tolist()) <= set(range(24)) and weights[1].isnan().all()


@pytest.mark.parametrize(("first", "count"), [(0, 12), (4, 3)])
def test_fused_moe_follows_the_reference_and_is_batch_invariant(ops, reference, variant, first, count):
    max_rows = variant.afford(300, interpreted=40)
    x = activations(max_rows, 64)
    residual = torch.randn(max_rows, 64)
    topk = topk_among([0, 3, 4, 6, 11], max_rows)
    experts = experts_of(ops, first, count)
    together = ops.fused_moe(x, topk, experts, residual)
    uses_bfloat16_dot = variant.isa and ops.uses_bfloat16_dot  # That rounds the input of down_proj.
    error = 2e-2 if uses_bfloat16_dot else 1e-5 + variant.rounding
    assert_close(
        together,
        reference.fused_moe(x, topk, experts_of(reference, first, count), residual),
        atol=error,
        rtol=0,
    )

    def first_rows(rows):
        return ops.fused_moe(
            x[:rows], TopKOutput(topk.expert_ids[:rows], topk.weights[:rows]), experts, residual[:rows]
        )

    replay = (
        ops.capture(first_rows, max_rows) if variant.isa else first_rows
    )  # A graph cannot hold copies from the host.
    for rows in (1, 7, max_rows, 2):
        assert torch.equal(replay(rows), together[:rows])


@on(CPU + INTERPRETER)
def test_an_expert_that_no_token_selected_is_not_read(ops):
    """Its memory is made unreadable, so that a read would end the process."""

    def guarded(stack):
        memory = torch.frombuffer(mmap.mmap(-1, stack.data.nbytes), dtype=stack.data.dtype).view(stack.data.shape)
        memory.copy_(stack.data)
        for index in set(range(12)) - {2, 3, 9}:
            assert CDLL(None).mprotect(c_void_p(memory[index].data_ptr()), c_size_t(memory[index].nbytes), 0) == 0
        return replace(stack, data=memory)

    x = activations(5, 128)
    topk = topk_among([2, 3, 9], 5)
    experts = experts_of(ops, 0, 12, 128, 64)
    assert torch.equal(
        ops.fused_moe(x, topk, ExpertWeights(0, *map(guarded, experts[1:]))),
        ops.fused_moe(x, topk, experts),
    )

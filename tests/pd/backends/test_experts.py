"""Routing and mixing on the cpu and cuda back ends, against the reference."""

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


def choices_among(experts, rows):
    chosen = torch.tensor(experts, dtype=torch.int32)[torch.rand(rows, len(experts)).argsort()[:, :3]]
    return TopKOutput(chosen, torch.rand(rows, 3))


@pytest.mark.parametrize("routing", [TopKConfig(10, 3, "softmax", False), TopKConfig(128, 8, "softmax", True), GROUPED])
def test_routing(ops, reference, routing):
    logits = torch.randn(40, 160)[:, : routing.num_experts] * 2
    bias = torch.randn(routing.num_experts) / 4 if routing.scoring_func == "sigmoid" else None
    assert_close(ops.moe_topk(logits, routing, bias), reference.moe_topk(logits, routing, bias))


def test_ties_go_to_the_lower_index_and_nan_picks_experts_that_exist(ops):
    chosen, weights = ops.moe_topk(torch.tensor([[0.0], [math.nan]]).repeat(1, 24), GROUPED)
    assert (chosen[0].tolist(), weights[0].tolist()) == ([0, 1, 2, 3, 4], 5 * [0.5])
    assert set(chosen[1].tolist()) <= set(range(24)) and weights[1].isnan().all()


@pytest.mark.parametrize(("first", "count"), [(0, 12), (4, 3)])
def test_mixing_and_that_a_row_does_not_depend_on_its_neighbours(ops, reference, variant, first, count):
    most = variant.afford(300, interpreted=40)
    source, residual, choices = activations(most, 64), torch.randn(most, 64), choices_among([0, 3, 4, 6, 11], most)
    experts = experts_of(ops, first, count)
    together = ops.fused_moe(source, choices, experts, residual)
    uses_bfloat16_dot = (
        variant.isa and ops.uses_bfloat16_dot
    )  # Those instructions round what goes into the second layer.
    error = 2e-2 if uses_bfloat16_dot else 1e-5 + variant.rounding
    assert_close(
        together,
        reference.fused_moe(source, choices, experts_of(reference, first, count), residual),
        atol=error,
        rtol=0,
    )

    def some(rows):
        return ops.fused_moe(
            source[:rows], TopKOutput(choices.expert_ids[:rows], choices.weights[:rows]), experts, residual[:rows]
        )

    replay = ops.capture(some, most) if variant.isa else some  # A graph cannot hold copies from the host.
    for rows in (1, 7, most, 2):
        assert torch.equal(replay(rows), together[:rows])


@on(CPU + INTERPRETER)
def test_an_expert_that_no_row_chose_is_not_read(ops):
    """Its memory is made unreadable, so that a read would end the process."""

    def guarded(stack):
        memory = torch.frombuffer(mmap.mmap(-1, stack.data.nbytes), dtype=stack.data.dtype).view(stack.data.shape)
        memory.copy_(stack.data)
        for index in set(range(12)) - {2, 3, 9}:
            assert CDLL(None).mprotect(c_void_p(memory[index].data_ptr()), c_size_t(memory[index].nbytes), 0) == 0
        return replace(stack, data=memory)

    source, choices, experts = activations(5, 128), choices_among([2, 3, 9], 5), experts_of(ops, 0, 12, 128, 64)
    assert torch.equal(
        ops.fused_moe(source, choices, ExpertWeights(0, *map(guarded, experts[1:]))),
        ops.fused_moe(source, choices, experts),
    )

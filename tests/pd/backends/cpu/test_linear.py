"""Linear layers whose rows share a float32 copy of the weights."""

import pytest
import torch
from torch.testing import assert_close

from pd.backends.cpu import linear
from tests.pd.backends.variants import CPU, on


@on(CPU[1:2])
@pytest.mark.parametrize("inputs", [16, linear.BLOCK_K, 2 * linear.BLOCK_K + 48])
def test_widened_weights_give_each_row_the_bits_that_it_has_alone(ops, monkeypatch, inputs):
    monkeypatch.setattr(linear, "widening_delays_multiplies", lambda: True)
    weights = torch.randn(2, 80, inputs).bfloat16().float() / 32
    stack = ops.load_stack("stack", 2, 80, inputs, lambda index: weights[index])
    gate, up = (ops.load_matrix(f"matrix{index}", 80, inputs, lambda index=index: weights[index]) for index in (0, 1))
    x = torch.randn(linear.BLOCK_M + linear.MIN_WIDENED_ROWS + 1, 2 * inputs)
    residual = torch.randn(len(x), 80)

    def layers(rows):
        first = x[rows, :inputs]
        outputs = ops.linear(first, up, residual[rows]), ops.swiglu_linear(first, gate, up)
        return torch.cat([*outputs, ops.batched_linear(x[rows], stack)], dim=1)

    together = layers(slice(None))
    assert_close(together[:, :80], x[:, :inputs] @ weights[1].T + residual, atol=1e-4, rtol=0)
    assert torch.equal(together, torch.cat([layers(slice(row, row + 1)) for row in range(len(x))]))

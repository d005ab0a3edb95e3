"""Symmetric int8 quantization of weights, with one scale for each output channel."""

import torch
from torch import Tensor

INT8_MAX = 127


def scales_of(weights: Tensor) -> Tensor:
    """Returns the scale of each row of an [outputs, inputs] matrix."""
    return (weights.abs().amax(1).float() / INT8_MAX).clamp(min=torch.finfo(torch.float32).tiny)


def quantize(weights: Tensor) -> Tensor:
    """Returns the int8 values that approximate the weights when they are multiplied by `scales_of(weights)`."""
    return (weights / scales_of(weights)[:, None]).round_().to(torch.int8)

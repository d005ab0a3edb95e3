"""Weights in 8 bits, with a scale for each output."""

import torch
from torch import Tensor

LARGEST = 127


def scales_of(weights: Tensor) -> Tensor:
    return (weights.abs().amax(1).float() / LARGEST).clamp(min=torch.finfo(torch.float32).tiny)


def quantize(weights: Tensor) -> Tensor:
    """To be multiplied by the scales."""
    return (weights / scales_of(weights)[:, None]).round_().to(torch.int8)

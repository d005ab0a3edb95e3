"""Hands a checkpoint's tensors to a model, in the form that its back end wants."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from pd.backends.base import Backend, Matrix
from pd.checkpoint.weights import Weights


class Loader:
    def __init__(self, weights: Weights, ops: Backend) -> None:
        self.ops = ops
        self._weights = weights

    def matrix(self, outputs: dict[str, int], inputs: int) -> Matrix:
        """One matrix of the named modules' weights, each with this many outputs, side by side."""
        names = [f"{module}.weight" for module in outputs]
        for name, count in zip(names, outputs.values(), strict=True):
            self._weights.check(name, (count, inputs))
        return self.ops.matrix("+".join(names), sum(outputs.values()), inputs, lambda: self._weights.read(*names))

    def vector(self, module: str, size: int) -> Tensor:
        self._weights.check(f"{module}.weight", (size,))
        return self._weights.read(f"{module}.weight").to(torch.float32, copy=True)

    def constant(self, values: NDArray[np.float32]) -> Tensor:
        return torch.from_numpy(values)

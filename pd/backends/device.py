"""Where a back end's operations run: how inputs get there, how a pass is replayed, and how its tokens come back."""

import copy
import math
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, Protocol, Self

import torch
from numpy.typing import NDArray
from torch import Tensor

from pd.backends.base import Backend
from pd.core.sampling import RowSampling
from wire.kv.memory import Memory, PoolMemory
from wire.messages import Token

Replay = Callable[[int], Tensor]


def upload(values: Tensor | NDArray[Any], device: torch.device) -> Tensor:
    """Waits for nothing. torch keeps the pinned copy from other uses until the device has read it."""
    tensor = values if isinstance(values, Tensor) else torch.from_numpy(values)
    if device.type == "cpu":
        return tensor
    return (tensor.pin_memory() if device.type == "cuda" else tensor).to(device, non_blocking=True)


class SamplerOutput(Protocol):
    @property
    def ids(self) -> Tensor:
        """On the device, where a later pass may read them before the host does."""

    def read(self) -> list[Token | None]: ...


@dataclass(frozen=True)
class _HostSamplerOutput:
    tokens: list[Token | None]

    @property
    def ids(self) -> Tensor:
        return torch.tensor([token.id if token else 0 for token in self.tokens], dtype=torch.int32)

    def read(self) -> list[Token | None]:
        return self.tokens


class Device:
    """The host's own cores, on which an operation has ended when it returns."""

    torch_device = torch.device("cpu")
    is_asynchronous = False
    memory_budget = math.inf  # the bytes that this rank may take, if they are not the host's
    graph_batch_sizes: tuple[int, ...] = ()
    """The counts of rows that a pass is filled up to, if one is large enough."""

    def __init__(self, ops: Backend) -> None:
        self.ops = ops

    def startup_errors(self) -> AbstractContextManager[None]:
        """Turns the device's own errors into StartupError."""
        return nullcontext()

    def activate(self) -> None:
        """Makes it this thread's device."""

    def synchronize(self) -> None:
        """Until all that was started has ended. Raises DeviceLost."""

    def upload(self, array: NDArray[Any]) -> Tensor:
        return upload(array, self.torch_device)

    def capture(self, function: Replay, max_rows: int) -> Replay:
        return self.ops.capture(function, max_rows)

    def sample(self, logits: Tensor, draws: list[RowSampling], scores: Tensor) -> SamplerOutput:
        return _HostSamplerOutput(self.ops.sample(logits, draws, scores))

    def available_pool_bytes(self, largest_pass: Callable[[], None]) -> int | None:
        """In bytes. None: the pool was sized before anything was loaded."""
        return None

    def make_pool(self, size: int, *, shareable: bool) -> tuple[Memory, Tensor]:
        memory = PoolMemory(size, shareable=shareable)
        return memory, torch.from_numpy(memory.bytes)

    def without_graphs(self) -> Self:
        other = copy.copy(self)
        other.graph_batch_sizes = ()
        return other

    def padded_batch_size(self, rows: int, max_rows: int) -> int:
        return next((bucket for bucket in self.graph_batch_sizes if rows <= bucket <= max_rows), rows)

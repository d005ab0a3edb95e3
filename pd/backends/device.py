"""The device that a backend runs on: how inputs get there, how a forward pass is replayed, and how tokens return."""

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
"""A forward pass, as a function from a count of tokens to their results."""


def upload(values: Tensor | NDArray[Any], device: torch.device) -> Tensor:
    """Starts a copy to the device, and does not wait for it. On the CPU the values are not copied.

    A GPU reads from a temporary copy in pinned memory, which torch does not reuse until the transfer has finished.
    """
    tensor = values if isinstance(values, Tensor) else torch.from_numpy(values)
    if device.type == "cpu":
        return tensor
    if device.type == "cuda":
        tensor = tensor.pin_memory()
    return tensor.to(device, non_blocking=True)


class SamplerOutput(Protocol):
    """A step's sampled tokens, which the device may still be computing."""

    @property
    def ids(self) -> Tensor:
        """The token ids on the device, where the next forward pass may read them before the host does."""

    def read(self) -> list[Token | None]:
        """Waits for the tokens and returns them, with None for a row whose logits were not numbers."""


@dataclass(frozen=True)
class _HostSamplerOutput:
    """Tokens that were sampled on the host, and so are ready at once."""

    tokens: list[Token | None]

    @property
    def ids(self) -> Tensor:
        return torch.tensor([token.id if token else 0 for token in self.tokens], dtype=torch.int32)

    def read(self) -> list[Token | None]:
        return self.tokens


class Device:
    """The host's CPU, on which an operation has finished when it returns. GPU devices derive from this class."""

    torch_device = torch.device("cpu")
    is_asynchronous = False

    memory_budget = math.inf
    """The bytes of device memory that this rank may take. Host memory is budgeted elsewhere."""

    graph_batch_sizes: tuple[int, ...] = ()
    """The token counts that graphs are captured for. A batch is padded to the next one, if there is one."""

    def __init__(self, ops: Backend) -> None:
        self.ops = ops

    def startup_errors(self) -> AbstractContextManager[None]:
        """Returns a context that turns the device's own errors into StartupError."""
        return nullcontext()

    def activate(self) -> None:
        """Makes this the calling thread's current device."""

    def synchronize(self) -> None:
        """Waits until all work that was launched has finished. Raises DeviceLost if the device has failed."""

    def record_event(self) -> Callable[[], None]:
        """Returns a function that waits for the work that was launched so far, and need not wait for later work."""
        return self.synchronize

    def upload(self, array: NDArray[Any]) -> Tensor:
        return upload(array, self.torch_device)

    def capture(self, function: Replay, max_rows: int) -> Replay:
        """Captures a forward pass for replay, under the rules of `Backend.capture`."""
        return self.ops.capture(function, max_rows)

    def sample(self, logits: Tensor, params: list[RowSampling], processed_logits: Tensor) -> SamplerOutput:
        """Starts to sample a token for each row, as `Backend.sample` does."""
        return _HostSamplerOutput(self.ops.sample(logits, params, processed_logits))

    def available_pool_bytes(self, largest_forward: Callable[[], None]) -> int | None:
        """Measures how much memory the largest forward pass leaves for the KV pool.

        Returns None if the pool was sized before anything was loaded, as it is on the CPU.
        """
        return None

    def make_pool(self, size: int, *, shareable: bool) -> tuple[Memory, Tensor]:
        """Allocates a KV pool of `size` bytes. Returns it as memory for transports, and as a tensor of bytes."""
        memory = PoolMemory(size, shareable=shareable)
        return memory, torch.from_numpy(memory.bytes)

    def without_graphs(self) -> Self:
        """Returns a copy of this device that has no graph batch sizes, and so pads no batch."""
        other = copy.copy(self)
        other.graph_batch_sizes = ()
        return other

    def padded_batch_size(self, rows: int, max_rows: int) -> int:
        """Returns the smallest graph batch size from `rows` to `max_rows`, or `rows` if there is none."""
        return next((size for size in self.graph_batch_sizes if rows <= size <= max_rows), rows)

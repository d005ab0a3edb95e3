"""The operations that models are written in.

Activations are float32 tensors shaped [rows, width], one row a token. Matrices and the KV cache have the
served dtype. In an exact back end a row's result does not depend on the other rows or on the thread count.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from pd.core.sampling import Draw
from wire.messages import Token

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class Batch:
    """One step's tokens, each sequence's side by side. All tensors are int32."""

    tokens: Tensor  # [rows]
    positions: Tensor  # [rows], rising by one within a sequence
    owners: Tensor  # [rows], the sequence that each row belongs to
    starts: Tensor  # [sequences + 1], each sequence's first row
    tables: Tensor  # [sequences, pages], each sequence's pages

    def first(self, rows: int) -> Batch:
        return Batch(self.tokens[:rows], self.positions[:rows], self.owners[:rows], self.starts, self.tables)


@dataclass(frozen=True)
class Matrix:
    """A linear layer's weights, in whatever order their back end reads fastest."""

    data: Tensor
    outputs: int
    inputs: int
    scales: Tensor | None = None  # for each output, if the data are int8


class Backend(ABC):
    arithmetic_id: str
    """Equal on back ends whose results are equal bit for bit."""

    exact: bool
    """Whether results are independent of batch, chunk and thread count."""

    @abstractmethod
    def progress(self) -> Hashable:
        """A value that keeps changing while operations get on. Any thread may ask."""

    @abstractmethod
    def matrix(self, name: str, outputs: int, inputs: int, read: Callable[[], Tensor]) -> Matrix:
        """Prepares the weights that `read` returns, unless they are at hand under this name."""

    @abstractmethod
    def record(self, function: Callable[[int], Tensor], max_rows: int) -> Callable[[int], Tensor]:
        """A faster form of a function from a count of rows to those rows' results.

        The function may do nothing but call these operations and take views, and must read its inputs from
        tensors that stay in place. A result is valid until the next call.
        """

    @abstractmethod
    def embed(self, tokens: Tensor, table: Matrix) -> Tensor:
        """Each token's row of the table."""

    @abstractmethod
    def rms_norm(self, source: Tensor, gain: Tensor, epsilon: float) -> Tensor: ...

    @abstractmethod
    def linear(self, source: Tensor, matrix: Matrix, residual: Tensor | None = None) -> Tensor:
        """residual + source @ matrix.T"""

    @abstractmethod
    def gated_linear(self, source: Tensor, gate: Matrix, up: Matrix) -> Tensor:
        """silu(source @ gate.T) * (source @ up.T)"""

    @abstractmethod
    def rotation(self, positions: Tensor, frequencies: Tensor) -> Tensor:
        """[rows, head size]: the cosines and then the sines of each position's angles."""

    @abstractmethod
    def rotate(self, heads: Tensor, rotation: Tensor) -> Tensor:
        """RoPE, pairing each head's first half with its second."""

    @abstractmethod
    def store(self, heads: Tensor, cache: Tensor, batch: Batch) -> None:
        """Writes each row at its position. The cache is [pages, heads, page tokens, head size]."""

    @abstractmethod
    def attend(self, queries: Tensor, keys: Tensor, values: Tensor, batch: Batch) -> Tensor:
        """Causal grouped-query attention over the cache, which holds this batch's rows already."""

    @abstractmethod
    def sample(self, logits: Tensor, draws: list[Draw], scores: Tensor | None = None) -> list[Token | None]:
        """A token for each row, or None where the logits are not numbers.

        It is drawn from the scores, if there are any. Logprobs always come from the logits.
        """

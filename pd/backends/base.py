"""The operations that models are written in.

Activations are float32 tensors shaped [rows, width], one row a token. Matrices and the KV cache have the
served dtype. In an exact back end a row's result does not depend on the other rows or on the thread count.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pd.core.sampling import RowSampling
from pd.errors import StartupError
from wire.messages import Token

if TYPE_CHECKING:
    from torch import Tensor

TensorPair = tuple["Tensor", "Tensor"]

L2_NORM_EPSILON = 1e-6
"""Added to the square of a length that `recur` divides by."""

CONTENT_HASH_SEPARATOR = " from "
"""In a matrix's name, it parts which matrix it is from a hash of the bytes that it is made from."""

FP8_BLOCK_WIDTH_UNIT = 16
"""Weights can stay FP8 only if the width of a block that shares a scale is a multiple of this."""


@dataclass(frozen=True)
class Batch:
    """One step's tokens, each sequence's side by side. All tensors are int32.

    A tree of guesses is cut into chains, each a sequence: its trunk, and then its branches, parents first. Their tables
    are the tree's mask. A branch has its parent's pages up to that of its own first row, and from that one on its own.
    """

    tokens: Tensor  # [rows]
    positions: Tensor  # [rows], rising by one within a sequence
    seq_ids: Tensor  # [rows], the sequence that each row belongs to
    query_start_loc: Tensor  # [sequences + 1], each sequence's first row
    page_table: Tensor  # [sequences, pages], each sequence's pages
    state_slots: (
        Tensor  # [sequences, 2], the slots that its state is read from (if negative, it is zero) and written to
    )
    rope_positions: Tensor  # [rows], the positions that RoPE takes. They are higher where a table leaves pages out.
    parents: Tensor | None = None  # [sequences + 1], the sequence with the token before a branch's first, or else -1

    def first_rows(self, rows: int) -> Batch:
        by_row = "tokens", "positions", "seq_ids", "rope_positions"
        return replace(self, **{name: getattr(self, name)[:rows] for name in by_row})


@dataclass(frozen=True)
class LinearWeight:
    """A linear layer's weights, or a stack of several layers', in whatever order their back end reads fastest."""

    data: Tensor  # [members of the stack, ...]
    out_features: int
    in_features: int
    scales: Tensor | None = None  # for each output if the data are int8, and for each block if they are FP8
    block_size: tuple[int, int] | None = None  # the outputs and inputs of such a block


class Fp8Weight(NamedTuple):
    """FP8 weights as they are stored."""

    data: Tensor
    scales: Tensor
    block_size: tuple[int, int]


class QKNorm(NamedTuple):
    q_weight: Tensor
    k_weight: Tensor
    epsilon: float


@dataclass(frozen=True)
class TopKConfig:
    """How a row picks its experts: the best `count`, among those of the groups whose two best add up to most."""

    num_experts: int
    top_k: int
    scoring_func: Literal["softmax", "sigmoid"]
    renormalize: bool  # whether the picked experts' scores are made to add up to one, before they are scaled
    scale: float = 1.0
    num_groups: int = 1
    topk_groups: int = 1

    def __post_init__(self) -> None:
        size, rest = divmod(self.num_experts, self.num_groups)
        if rest or (size < 2 and self.num_groups > 1):
            raise StartupError(
                f"config.json: {self.num_experts} experts do not make {self.num_groups} groups (n_group) of two or more"
            )
        if self.topk_groups > self.num_groups or self.top_k > self.topk_groups * size:
            groups = f"{self.topk_groups} of {self.num_groups} groups of {size} (topk_group, n_group)"
            raise StartupError(f"config.json: a token cannot pick {self.top_k} experts from {groups}")


class TopKOutput(NamedTuple):
    """Both are [rows, count], best first."""

    expert_ids: Tensor
    weights: Tensor


class ExpertWeights(NamedTuple):
    """Stacks of one rank's experts."""

    first_expert: int
    gate: LinearWeight
    up: LinearWeight
    down: LinearWeight


class Backend(ABC):
    arithmetic_id: str
    """Names the back end, its compiler, the kind of device and the dtypes. A node adds the numerics version."""

    exact: bool
    """Whether results are independent of batch, chunk and thread count."""

    caches_weights = False
    """Whether prepared matrices are kept between runs. Their names then end with SOURCE_MARK and a content hash."""

    @abstractmethod
    def progress(self) -> Hashable:
        """A value that keeps changing while operations get on. Any thread may ask."""

    @abstractmethod
    def load_floats(self, read: Callable[[], Tensor | NDArray[np.float32]]) -> Tensor:
        """A contiguous copy that the operations can read."""

    @abstractmethod
    def load_stack(
        self,
        name: str,
        count: int,
        outputs: int,
        inputs: int,
        read: Callable[[int], Tensor],
        *,
        keep_fp32: bool = False,
    ) -> LinearWeight:
        """Prepares the members that `read` returns, unless they are at hand under this name. `precise`: in float32."""

    def load_matrix(
        self, name: str, outputs: int, inputs: int, read: Callable[[], Tensor], *, keep_fp32: bool = False
    ) -> LinearWeight:
        return self.load_stack(name, 1, outputs, inputs, lambda _: read(), keep_fp32=keep_fp32)

    def load_fp8_stack(self, count: int, read: Callable[[int], Fp8Weight | None]) -> LinearWeight | None:
        """A stack for `mix` that stays in 8 bits, if the back end can keep these members so."""
        return None

    @abstractmethod
    def capture(self, function: Callable[[int], Tensor], max_rows: int) -> Callable[[int], Tensor]:
        """A faster form of a function from a count of rows to those rows' results.

        The function may do nothing but call these operations and take views, and must read its inputs from
        tensors that stay in place. A result is valid until the next call.
        """

    @abstractmethod
    def host_callback(self, function: Callable[[Tensor, Tensor], None], source: Tensor, width: int) -> Tensor:
        """Has a function of the source and the result fill the result. Even a recording calls it each time."""

    @abstractmethod
    def embed(self, tokens: Tensor, table: LinearWeight, first_token: int = 0) -> Tensor:
        """Each token's row of a table that starts at token `first`, or zeros if it has none."""

    @abstractmethod
    def rms_norm(self, source: Tensor, gain: Tensor, epsilon: float) -> Tensor:
        """Of each head, which is as wide as the gain."""

    @abstractmethod
    def layer_norm(self, source: Tensor, gain: Tensor, bias: Tensor, epsilon: float) -> Tensor: ...

    @abstractmethod
    def sigmoid_gate(self, source: Tensor, gate: Tensor) -> Tensor:
        """source * sigmoid(gate), where the gate may be one column."""

    @abstractmethod
    def silu_gate(self, source: Tensor, gate: Tensor) -> Tensor:
        """source * silu(gate)"""

    @abstractmethod
    def linear(self, source: Tensor, matrix: LinearWeight, residual: Tensor | None = None) -> Tensor:
        """residual + source @ matrix.T"""

    @abstractmethod
    def swiglu_linear(self, source: Tensor, gate: LinearWeight, up: LinearWeight) -> Tensor:
        """silu(source @ gate.T) * (source @ up.T)"""

    @abstractmethod
    def batched_linear(self, source: Tensor, stack: LinearWeight) -> Tensor:
        """Each head of a row times its own member of the stack."""

    @abstractmethod
    def moe_topk(self, logits: Tensor, routing: TopKConfig, bias: Tensor | None = None) -> TopKOutput:
        """The bias counts for the choice and not for the weights. Ties go to the lower index."""

    @abstractmethod
    def fused_moe(
        self, source: Tensor, choices: TopKOutput, experts: ExpertWeights, residual: Tensor | None = None
    ) -> Tensor:
        """The residual, plus the weighted results of those chosen experts that are here. No other is read."""

    @abstractmethod
    def rope_cos_sin(self, positions: Tensor, frequencies: Tensor, amplitude: float = 1.0) -> Tensor:
        """The cosines and then the sines of each position's angles."""

    @abstractmethod
    def apply_rope(self, heads: Tensor, rotation: Tensor, head_size: int) -> Tensor:
        """RoPE on as much of each head as the rotation is wide, pairing that part's first half with its second."""

    @abstractmethod
    def store_kv(self, heads: Tensor, cache: Tensor, batch: Batch) -> None:
        """Writes each row at its position. The cache is [pages, heads, page tokens, head size]. FP8 saturates."""

    @abstractmethod
    def copy_branch_kv(self, cache: Tensor, batch: Batch) -> None:
        """After a store, gives each branch the bits that lie before its first row in that row's page.

        Each position's come from the nearest ancestor that starts at or before it, or else from the trunk. So no copy
        reads what another writes.
        """

    def rope_and_store_kv(
        self,
        queries: Tensor,
        fresh: TensorPair,
        caches: TensorPair,
        norms: QKNorm | None,
        rotation: Tensor,
        batch: Batch,
    ) -> Tensor:
        """Norms and rotates the queries and the fresh keys, stores those keys and values, and returns the queries."""
        (keys, values), head_size = fresh, caches[0].shape[3]
        if norms:
            queries = self.rms_norm(queries, norms.q_weight, norms.epsilon)
            keys = self.rms_norm(keys, norms.k_weight, norms.epsilon)
        self.store_kv(self.apply_rope(keys, rotation, head_size), caches[0], batch)
        self.store_kv(values, caches[1], batch)
        return self.apply_rope(queries, rotation, head_size)

    @abstractmethod
    def paged_attention(self, queries: Tensor, keys: Tensor, values: Tensor, batch: Batch) -> Tensor:
        """Causal grouped-query attention over the cache, which holds this batch's rows already."""

    @abstractmethod
    def mla_attention(
        self, queries: TensorPair, caches: TensorPair, batch: Batch, scale: float, chosen: Tensor | None = None
    ) -> Tensor:
        """Causal attention with one KV head. Queries and keys have two parts, and a key's first is also its value.

        With `chosen`, which comes from `choose`, a row sees those positions alone.
        """

    @abstractmethod
    def indexer_topk(self, queries: Tensor, weights: Tensor, keys: Tensor, batch: Batch, count: int) -> Tensor:
        """[rows, count], int32: of the positions that a row may see, those with most weights @ relu(queries @ key).

        They are in rising order, and ties go to the earlier. If there are fewer, the rest of the row means nothing.
        """

    @abstractmethod
    def causal_conv1d(self, source: Tensor, taps: Tensor, states: Tensor, batch: Batch) -> Tensor:
        """silu of each channel's causal convolution. The taps are [window, channels], oldest first.

        The states are [slots, heads, (window - 1) * a head's channels]: each head's latest inputs. Here and in `recur`,
        a tree's sequences are taken in order, so a branch may read the slot that its parent writes.
        """

    @abstractmethod
    def gated_delta_rule(self, source: Tensor, controls: Tensor, decay: Tensor, states: Tensor, batch: Batch) -> Tensor:
        """The gated delta rule, on states of [slots, heads, key size, value size].

        A row has, for each key head, a query, a key and its heads' values. With the controls as (a, b) and the decay as
        (rate, bias), each one number a head, a token multiplies the state by exp(-exp(rate) * softplus(a + bias)), and
        moves what it holds for the key towards the value by sigmoid(b). Queries and keys are scaled to length one.
        """

    @abstractmethod
    def sample(self, logits: Tensor, draws: list[RowSampling], scores: Tensor | None = None) -> list[Token | None]:
        """A token for each row, or None where the logits are not numbers.

        It is drawn from the scores, if there are any. Logprobs always come from the logits.
        """

"""Declares the operations that models are written in, and the values that they take.

Activations are tensors shaped [tokens, width], so a row is one token. Weight matrices and the KV cache have the served
dtype, unless they are quantized or kept in float32. In a batch-invariant backend, a token's result depends neither on
the other sequences of the batch nor on the thread count.

An operation takes activations in float32 or in `Backend.activation_dtype`, and adds in float32. Its result has the
dtype of its first activation, with these exceptions, so that a model never has to cast:

- A norm returns `activation_dtype`.
- `embed`, `rope_cos_sin` and `host_callback` return float32, and so does a matmul whose weight is kept in float32 or
  has `fp32_output`. The residual and all logits are therefore float32.

`dense_mla_attention` and `gated_delta_rule` have two formulas, which are equal but for rounding: one that is faster for
prompts, and one that is faster for single tokens. `Batch.prefill_ends` says which one a token takes. That depends on
the token's place in its request alone, so a token gets the same bits on every node, and when it is computed again.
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
    import torch
    from torch import Tensor

TensorPair = tuple["Tensor", "Tensor"]

L2_NORM_EPSILON = 1e-6
"""`gated_delta_rule` adds this to the squared length of a query or key before it normalizes them."""

CONTENT_HASH_SEPARATOR = " from "
"""In a weight's name, this separates which weight it is from the hash of the bytes that it is made from."""

PROMPT_COUNT = 1
GENERATED_COUNT = 2
"""The units of the token counts that `apply_penalties` reads."""

DELTA_BLOCK_TOKENS = 16
"""The prefill formula of `gated_delta_rule` takes blocks of this many positions. A block is a page."""

FP8_BLOCK_WIDTH_UNIT = 16
"""Weights can stay in FP8 only if the width of a block that shares a scale is a multiple of this."""


@dataclass(frozen=True)
class Batch:
    """The inputs of one forward pass. Each sequence's tokens are contiguous, and all tensors are int32.

    A tree of draft tokens is split into chains, and each chain is a sequence: first the root chain, and then the
    branches, parents before children. The page table serves as the tree's attention mask. A branch shares its
    parent's pages before the page that holds its own first token, and has private pages from that one on.
    """

    tokens: Tensor  # [tokens], the token ids
    positions: Tensor  # [tokens], each token's index into its sequence's pages; rises by one within a sequence
    seq_ids: Tensor  # [tokens], the sequence that each token belongs to
    query_start_loc: Tensor  # [sequences + 1], the row of each sequence's first token
    page_table: Tensor  # [sequences, pages]
    state_slots: Tensor  # [sequences, 2], where recurrent state is read from (negative: it is zero) and written to
    rope_positions: Tensor  # [tokens]; higher than `positions` where sparse KV leaves pages out of the table
    prefill_ends: Tensor  # [sequences]; a token takes the prefill formula if its position is below this
    parents: Tensor | None = None  # [sequences + 1], the sequence that each branch continues; -1 for a non-branch

    def first_rows(self, rows: int) -> Batch:
        """Returns a view whose per-token tensors are cut to this many rows."""
        return replace(
            self,
            tokens=self.tokens[:rows],
            positions=self.positions[:rows],
            seq_ids=self.seq_ids[:rows],
            rope_positions=self.rope_positions[:rows],
        )


@dataclass(frozen=True)
class LinearWeight:
    """A linear layer's weight matrix, or a stack of such matrices, in the layout that its backend reads fastest."""

    data: Tensor  # [matrices in the stack, ...]
    out_features: int
    in_features: int
    scales: Tensor | None = None  # one for each output if the data are int8, and one for each block if they are FP8
    block_size: tuple[int, int] | None = None  # the outputs and inputs of an FP8 block
    fp32_output: bool = False  # whether a matmul with it returns float32 whatever its input's dtype


class Fp8Weight(NamedTuple):
    """A block-scaled FP8 matrix, as the checkpoint stores it."""

    data: Tensor  # [outputs, inputs]
    scales: Tensor  # [blocks of outputs, blocks of inputs]
    block_size: tuple[int, int]


class QKNorm(NamedTuple):
    """The RMSNorms that are applied to each query head and each key head before RoPE."""

    q_weight: Tensor
    k_weight: Tensor
    epsilon: float


class MLAWeights(NamedTuple):
    """The parts of an MLA layer's kv_b_proj, as stacks that have one matrix for each head."""

    w_uk: LinearWeight  # from a query's NoPE part to the latent space
    w_k: LinearWeight  # its transpose, from a latent to the NoPE part of a key
    w_uv: LinearWeight  # from a latent to a value


@dataclass(frozen=True)
class TopKConfig:
    """How an MoE layer routes a token to its experts.

    The groups are ranked by the sum of their two best scores. The token takes the `top_k` best experts among those of
    the `topk_groups` best groups.
    """

    num_experts: int
    top_k: int
    scoring_func: Literal["softmax", "sigmoid"]
    renormalize: bool  # whether the selected experts' scores are made to add up to one, before they are scaled
    scale: float = 1.0
    num_groups: int = 1
    topk_groups: int = 1

    def __post_init__(self) -> None:
        group_size, remainder = divmod(self.num_experts, self.num_groups)
        if remainder or (group_size < 2 and self.num_groups > 1):
            raise StartupError(
                f"config.json: {self.num_experts} experts do not make {self.num_groups} groups (n_group) of two or more"
            )
        if self.topk_groups > self.num_groups or self.top_k > self.topk_groups * group_size:
            groups = f"{self.topk_groups} of {self.num_groups} groups of {group_size} (topk_group, n_group)"
            raise StartupError(f"config.json: a token cannot pick {self.top_k} experts from {groups}")


class TopKOutput(NamedTuple):
    """The experts that each token is routed to, best first."""

    expert_ids: Tensor  # [tokens, top_k], int32
    weights: Tensor  # [tokens, top_k]


class ExpertWeights(NamedTuple):
    """The stacked weights of one rank's experts, whose ids count up from `first_expert`."""

    first_expert: int
    gate: LinearWeight
    up: LinearWeight
    down: LinearWeight


class Backend(ABC):
    """One implementation of all the operations."""

    arithmetic_id: str
    """Names the backend, its compiler, the kind of device and the dtypes. A node adds the numerics version."""

    exact: bool
    """True if results are batch-invariant: independent of the batch, the chunk size and the thread count."""

    caches_weights = False
    """True if prepared weights are kept between runs. Their names then end with a hash of their content."""

    @property
    def activation_dtype(self) -> torch.dtype:
        """The dtype of hidden states, and of what layers pass between operations. The default is float32."""
        return self.load_floats(lambda: np.empty(0, np.float32)).dtype  # This module may not import torch.

    @abstractmethod
    def progress(self) -> Hashable:
        """Returns a value that keeps changing while operations make progress. Any thread may call this."""

    # Loading weights

    @abstractmethod
    def load_floats(self, read: Callable[[], Tensor | NDArray[np.float32]]) -> Tensor:
        """Returns a contiguous copy of a small float32 tensor, such as a norm's weight, for the operations to read."""

    @abstractmethod
    def load_stack(
        self,
        name: str,
        count: int,
        out_features: int,
        in_features: int,
        read: Callable[[int], Tensor],
        *,
        keep_fp32: bool = False,
    ) -> LinearWeight:
        """Converts `count` matrices to the backend's layout, and to the served dtype unless `keep_fp32` is set.

        `read` returns the matrix at an index. It is not called if the stack is cached under this name.
        """

    def load_matrix(
        self, name: str, out_features: int, in_features: int, read: Callable[[], Tensor], *, keep_fp32: bool = False
    ) -> LinearWeight:
        """Loads a stack of one matrix."""
        return self.load_stack(name, 1, out_features, in_features, lambda _: read(), keep_fp32=keep_fp32)

    def load_fp8_stack(self, count: int, read: Callable[[int], Fp8Weight | None]) -> LinearWeight | None:
        """Loads a stack for `fused_moe` that stays in FP8. Returns None if the backend cannot keep it so."""
        return None

    # Graphs

    @abstractmethod
    def capture(self, function: Callable[[int], Tensor], max_rows: int) -> Callable[[int], Tensor]:
        """Captures a function from a count of rows to those rows' results, and returns a faster one that replays it.

        The function may only call these operations and take views, and must read its inputs from tensors that stay
        in place. A result is valid until the next call.
        """

    @abstractmethod
    def host_callback(self, function: Callable[[Tensor, Tensor], None], x: Tensor, width: int) -> Tensor:
        """Calls `function(x, out)` to fill a new [tokens, width] tensor. A captured graph calls it at every replay."""

    # Dense layers

    @abstractmethod
    def embed(self, tokens: Tensor, table: LinearWeight, first_token: int = 0) -> Tensor:
        """Looks tokens up in a shard of the embedding that starts at `first_token`. A token outside it gets zeros."""

    @abstractmethod
    def rms_norm(self, x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        """Applies RMSNorm to each head of a row. A head is as wide as the weight, and may be the whole row."""

    @abstractmethod
    def add_rms_norm(self, x: Tensor, residual: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        """Adds `x` to the float32 residual in place, and returns the RMSNorm of each row of that sum."""

    @abstractmethod
    def layer_norm(self, x: Tensor, weight: Tensor, bias: Tensor, epsilon: float) -> Tensor:
        """Applies LayerNorm to each row."""

    @abstractmethod
    def sigmoid_gate(self, x: Tensor, gate: Tensor) -> Tensor:
        """Returns `x * sigmoid(gate)`. A gate of one column is broadcast."""

    @abstractmethod
    def silu_gate(self, x: Tensor, gate: Tensor) -> Tensor:
        """Returns `x * silu(gate)`."""

    @abstractmethod
    def linear(self, x: Tensor, weight: LinearWeight, residual: Tensor | None = None) -> Tensor:
        """Returns `residual + x @ weight.T`."""

    @abstractmethod
    def swiglu_linear(self, x: Tensor, gate: LinearWeight, up: LinearWeight) -> Tensor:
        """Returns `silu(x @ gate.T) * (x @ up.T)`."""

    @abstractmethod
    def batched_linear(self, x: Tensor, weight: LinearWeight) -> Tensor:
        """Multiplies each head of a row by its own matrix of the stack."""

    # Mixture of experts

    @abstractmethod
    def moe_topk(self, logits: Tensor, config: TopKConfig, bias: Tensor | None = None) -> TopKOutput:
        """Selects each token's experts, and their weights.

        The bias affects the selection and not the weights. Ties go to the lower index.
        """

    @abstractmethod
    def fused_moe(self, x: Tensor, topk: TopKOutput, experts: ExpertWeights, residual: Tensor | None = None) -> Tensor:
        """Returns the residual plus the weighted outputs of those selected experts that this rank holds.

        The weights of an expert that no token selected are not read.
        """

    # RoPE and the KV cache

    @abstractmethod
    def rope_cos_sin(self, positions: Tensor, frequencies: Tensor, scale: float = 1.0) -> Tensor:
        """Returns [tokens, 2 * frequencies]: each position's cosines and then its sines, all times the scale."""

    @abstractmethod
    def apply_rope(self, x: Tensor, cos_sin: Tensor, head_size: int) -> Tensor:
        """Applies RoPE to as much of each head as `cos_sin` is wide. That part's halves are paired, as in GPT-NeoX."""

    @abstractmethod
    def store_kv(self, x: Tensor, cache: Tensor, batch: Batch) -> None:
        """Writes each token's heads at its position in a cache of [pages, heads, page tokens, head size].

        Conversion to FP8 saturates.
        """

    @abstractmethod
    def copy_branch_kv(self, cache: Tensor, batch: Batch) -> None:
        """Fills each branch's first private page with the KV of the positions before the branch's first token.

        Call it after `store_kv`. A position is copied from the nearest ancestor that starts at or before it, or else
        from the root chain, so no copy reads what another copy writes.
        """

    def rope_and_store_kv(
        self,
        queries: Tensor,
        new_kv: TensorPair,
        caches: TensorPair,
        qk_norm: QKNorm | None,
        cos_sin: Tensor,
        batch: Batch,
    ) -> Tensor:
        """Applies the norms and RoPE to the queries and new keys, stores the new KV, and returns the queries."""
        keys, values = new_kv
        key_cache, value_cache = caches
        head_size = key_cache.shape[3]
        if qk_norm:
            queries = self.rms_norm(queries, qk_norm.q_weight, qk_norm.epsilon)
            keys = self.rms_norm(keys, qk_norm.k_weight, qk_norm.epsilon)
        self.store_kv(self.apply_rope(keys, cos_sin, head_size), key_cache, batch)
        self.store_kv(values, value_cache, batch)
        return self.apply_rope(queries, cos_sin, head_size)

    # Attention

    @abstractmethod
    def paged_attention(self, queries: Tensor, keys: Tensor, values: Tensor, batch: Batch) -> Tensor:
        """Computes causal grouped-query attention over the KV cache, which must already hold this batch's tokens."""

    @abstractmethod
    def mla_attention(
        self, queries: TensorPair, caches: TensorPair, batch: Batch, scale: float, topk_indices: Tensor | None = None
    ) -> Tensor:
        """Computes causal multi-head latent attention in its absorbed form, which has one KV head.

        Queries and keys have a latent part and a RoPE part, and a key's latent part is also its value. With
        `topk_indices`, which come from `indexer_topk`, a token attends to those positions alone.
        """

    @abstractmethod
    def dense_mla_attention(
        self, queries: TensorPair, caches: TensorPair, weights: MLAWeights, batch: Batch, scale: float
    ) -> Tensor:
        """Computes causal multi-head latent attention over all positions, as [tokens, heads * value size].

        The queries are the heads' NoPE parts and their RoPE parts, and the caches hold latents and RoPE keys. The
        prefill formula expands the latents into each head's keys and values. The decode formula is the absorbed form.
        """

    @abstractmethod
    def indexer_topk(self, queries: Tensor, weights: Tensor, keys: Tensor, batch: Batch, top_k: int) -> Tensor:
        """Selects, for each token, the `top_k` visible positions with the highest `weights @ relu(queries @ key)`.

        The result is [tokens, top_k] in int32, in ascending order. Ties go to the earlier position. If a token sees
        fewer positions, the rest of its row is undefined.
        """

    # Gated DeltaNet

    @abstractmethod
    def causal_conv1d(self, x: Tensor, weight: Tensor, states: Tensor, batch: Batch) -> Tensor:
        """Returns the SiLU of each channel's causal convolution. The weight is [window, channels], oldest tap first.

        The states are [slots, heads, (window - 1) * channels of a head], and hold each head's latest inputs. Here and
        in `gated_delta_rule`, a tree's sequences run in order, so a branch may read the slot that its parent writes.
        """

    @abstractmethod
    def gated_delta_rule(self, qkv: Tensor, ab: Tensor, decay: Tensor, states: Tensor, batch: Batch) -> Tensor:
        """Runs the gated delta rule on states of [slots, heads, key size, value size].

        A row of `qkv` has, for each key head, a query, a key and the values of that key head's value heads. Queries
        and keys are normalized to length one. A row of `ab` is (a, b) and `decay` is (A_log, dt_bias), each with one
        number for each head. A token multiplies the state by `exp(-exp(A_log) * softplus(a + dt_bias))`, and then
        moves what the state holds for the key towards the value by the fraction `sigmoid(b)`.

        That is the decode formula. The prefill formula computes the same for a block of tokens at once. Blocks begin
        at multiples of DELTA_BLOCK_TOKENS, and the last one is cut at the sequence's prefill end. A batch holds only
        whole blocks. The sequence's later tokens, if the batch has any, go on from the state after the last block.
        """

    # Sampling

    @abstractmethod
    def apply_penalties(self, logits: Tensor, counts: Tensor, penalties: Tensor) -> None:
        """Applies the repetition penalty, and then the frequency and presence penalties, to rows of logits in place.

        `penalties` is float64, with a row for each penalized row of logits: that row's index, its slot in `counts`, and
        its repetition, frequency and presence penalties. `counts` is [slots, vocabulary] in int32. It holds
        GENERATED_COUNT for each time that a token was generated, plus PROMPT_COUNT if the token is in the prompt.
        """

    @abstractmethod
    def apply_token_bitmask(self, logits: Tensor, rows: Tensor, bitmasks: Tensor) -> None:
        """Sets the logits of the tokens that a row's `Bitmask` does not allow to minus infinity, in place.

        `rows` is int32, and names a row of logits for each row of `bitmasks`.
        """

    @abstractmethod
    def sample(
        self, logits: Tensor, params: list[RowSampling], processed_logits: Tensor | None = None
    ) -> list[Token | None]:
        """Samples a token for each row, or returns None for a row whose logits are not numbers.

        The token is sampled from the processed logits, if they are given. Logprobs always come from the raw logits.
        A row with a `target_token` returns that token instead of a sampled one.
        """

"""The operations in plain torch: the definition that the other backends are tested against."""

import math
from collections.abc import Callable, Iterator

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import layer_norm, silu, softplus

from pd.backends.base import (
    GENERATED_COUNT,
    L2_NORM_EPSILON,
    Backend,
    Batch,
    ExpertWeights,
    LinearWeight,
    MLAWeights,
    TensorPair,
    TopKConfig,
    TopKOutput,
)
from pd.backends.cpu.quantize import quantize, scales_of
from pd.core.sampling import RowSampling
from wire.messages import Token


class ReferenceBackend(Backend):
    """A slow backend that is written to be read. `Backend` documents each operation."""

    exact = False  # torch orders a matmul's sums by the batch's shape.

    def __init__(self, dtype: torch.dtype, *, int8: bool = False) -> None:
        self._dtype = dtype
        self._int8 = int8
        self._num_matmuls = 0
        self.arithmetic_id = f"reference-{torch.__version__}-{str(dtype).removeprefix('torch.')}{'-int8' * int8}"

    def progress(self) -> int:
        return self._num_matmuls

    def load_floats(self, read: Callable[[], Tensor | NDArray[np.float32]]) -> Tensor:
        return torch.as_tensor(read()).clone(memory_format=torch.contiguous_format)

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
        def convert(weight: Tensor) -> Tensor:
            if keep_fp32:
                return weight.float()
            if self._int8:
                return quantize(weight) * scales_of(weight)[:, None]
            return weight.to(self._dtype)

        return LinearWeight(torch.stack([convert(read(index)) for index in range(count)]), out_features, in_features)

    def capture(self, function: Callable[[int], Tensor], max_rows: int) -> Callable[[int], Tensor]:
        return function

    def host_callback(self, function: Callable[[Tensor, Tensor], None], x: Tensor, width: int) -> Tensor:
        out = x.new_empty(len(x), width)
        function(x, out)
        return out

    def embed(self, tokens: Tensor, table: LinearWeight, first_token: int = 0) -> Tensor:
        rows = (tokens - first_token).clamp(0, table.out_features - 1)
        is_outside_shard = rows != tokens - first_token
        return table.data[0, rows].float().masked_fill(is_outside_shard[:, None], 0)

    def rms_norm(self, x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        heads = _split_heads(x, len(weight))
        return (heads * torch.rsqrt(heads.square().mean(-1, keepdim=True) + epsilon) * weight).flatten(1)

    def add_rms_norm(self, x: Tensor, residual: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        return self.rms_norm(residual.add_(x), weight, epsilon)

    def layer_norm(self, x: Tensor, weight: Tensor, bias: Tensor, epsilon: float) -> Tensor:
        return layer_norm(x, weight.shape, weight, bias, epsilon)

    def sigmoid_gate(self, x: Tensor, gate: Tensor) -> Tensor:
        return x * gate.sigmoid()

    def silu_gate(self, x: Tensor, gate: Tensor) -> Tensor:
        return x * silu(gate)

    def linear(self, x: Tensor, weight: LinearWeight, residual: Tensor | None = None) -> Tensor:
        product = self._matmul(x, weight)
        return product if residual is None else residual + product

    def swiglu_linear(self, x: Tensor, gate: LinearWeight, up: LinearWeight) -> Tensor:
        return silu(self.linear(x, gate)) * self.linear(x, up)

    def batched_linear(self, x: Tensor, weight: LinearWeight) -> Tensor:
        return torch.einsum("rhi,hoi->rho", _split_heads(x, weight.in_features), weight.data.float()).flatten(1)

    def moe_topk(self, logits: Tensor, config: TopKConfig, bias: Tensor | None = None) -> TopKOutput:
        scores = logits.softmax(-1) if config.scoring_func == "softmax" else logits.sigmoid()
        biased = scores if bias is None else scores + bias
        grouped = torch.unflatten(biased, 1, (config.num_groups, -1))  # [tokens, groups, experts of a group]
        group_scores = grouped.sort(descending=True).values[..., :2].sum(-1)
        dropped_groups = _argsort_descending(group_scores)[:, config.topk_groups :]
        grouped = grouped.scatter(1, dropped_groups[..., None].expand(-1, -1, grouped.shape[2]), -math.inf)

        expert_ids = _argsort_descending(grouped.flatten(1))[:, : config.top_k]
        weights = scores.gather(1, expert_ids)
        if config.renormalize:
            weights = weights / (weights.sum(-1, keepdim=True) + 1e-20)
        return TopKOutput(expert_ids.int(), weights * config.scale)

    def fused_moe(self, x: Tensor, topk: TopKOutput, experts: ExpertWeights, residual: Tensor | None = None) -> Tensor:
        out = torch.zeros_like(x) if residual is None else residual.clone()
        local_ids = topk.expert_ids - experts.first_expert
        for expert in set(local_ids.flatten().tolist()) & set(range(len(experts.up.data))):
            rows, choices = (local_ids == expert).nonzero(as_tuple=True)
            gate = self._matmul(x[rows], experts.gate, expert)
            up = self._matmul(x[rows], experts.up, expert)
            out[rows] += topk.weights[rows, choices, None] * self._matmul(silu(gate) * up, experts.down, expert)
        return out

    def rope_cos_sin(self, positions: Tensor, frequencies: Tensor, scale: float = 1.0) -> Tensor:
        angles = positions[:, None].float() * frequencies
        return torch.cat([angles.cos(), angles.sin()], dim=-1) * scale

    def apply_rope(self, x: Tensor, cos_sin: Tensor, head_size: int) -> Tensor:
        cos, sin = cos_sin[:, None].chunk(2, dim=-1)
        heads = _split_heads(x, head_size)
        rotary_size = cos_sin.shape[1]
        x1, x2 = heads[..., :rotary_size].chunk(2, dim=-1)
        return torch.cat([x1 * cos - x2 * sin, x2 * cos + x1 * sin, heads[..., rotary_size:]], dim=-1).flatten(1)

    def store_kv(self, x: Tensor, cache: Tensor, batch: Batch) -> None:
        _, num_heads, page_tokens, _ = cache.shape
        pages = batch.page_table[batch.seq_ids, batch.positions // page_tokens]
        heads = x.reshape(len(x), num_heads, -1)
        if cache.dtype is torch.float8_e4m3fn:
            heads = heads.clamp(torch.finfo(cache.dtype).min, torch.finfo(cache.dtype).max)
        cache[pages, :, batch.positions % page_tokens] = heads.to(cache.dtype)

    def copy_branch_kv(self, cache: Tensor, batch: Batch) -> None:
        if batch.parents is None:
            return
        for seq, (rows, pages) in enumerate(_sequences(batch)):
            parent = int(batch.parents[seq])
            if parent >= 0:  # Parents come first, so the parent's page is complete by now.
                page_index, offset = divmod(int(batch.positions[rows.start]), cache.shape[2])
                cache[pages[page_index], :, :offset] = cache[batch.page_table[parent, page_index], :, :offset]

    def paged_attention(self, queries: Tensor, keys: Tensor, values: Tensor, batch: Batch) -> Tensor:
        _, num_kv_heads, _, head_size = keys.shape
        outputs = []
        for rows, pages in _sequences(batch):
            positions = batch.positions[rows]
            seq_len = int(positions[-1]) + 1
            grouped = queries[rows].reshape(len(positions), num_kv_heads, -1, head_size)

            scores = torch.einsum("qhgd,hkd->hgqk", grouped, _gather_kv(keys, pages, seq_len))
            is_future = torch.arange(seq_len) > positions[:, None]
            probs = (scores / math.sqrt(head_size)).masked_fill(is_future, -math.inf).softmax(-1)
            outputs.append(torch.einsum("hgqk,hkd->qhgd", probs, _gather_kv(values, pages, seq_len)).flatten(1))
        return torch.cat(outputs)

    def mla_attention(
        self, queries: TensorPair, caches: TensorPair, batch: Batch, scale: float, topk_indices: Tensor | None = None
    ) -> Tensor:
        parts = [_split_heads(part, cache.shape[3]) for part, cache in zip(queries, caches, strict=True)]
        whole_queries = torch.cat(parts, dim=-1)  # [tokens, heads, latent size + rotary size]
        latent_size = caches[0].shape[3]
        outputs = []
        for row, (position, seq) in enumerate(zip(batch.positions.tolist(), batch.seq_ids, strict=True)):
            keys = torch.cat([_gather_kv(cache, batch.page_table[seq], position + 1)[0] for cache in caches], dim=-1)
            if topk_indices is not None:
                keys = keys[topk_indices[row, : position + 1]]
            outputs.append((whole_queries[row] @ keys.T * scale).softmax(-1) @ keys[:, :latent_size])
        return torch.stack(outputs).flatten(1)

    def dense_mla_attention(
        self, queries: TensorPair, caches: TensorPair, weights: MLAWeights, batch: Batch, scale: float
    ) -> Tensor:
        q_nope, q_rope = (_split_heads(part, part.shape[1] // len(weights.w_k.data)) for part in queries)
        outputs = []
        for rows, pages in _sequences(batch):
            positions = batch.positions[rows]
            seq_len = int(positions[-1]) + 1
            latents, rope_keys = (_gather_kv(cache, pages, seq_len)[0] for cache in caches)
            keys = latents @ weights.w_k.data.float().mT  # [heads, seq_len, NoPE size]
            values = latents @ weights.w_uv.data.float().mT

            scores = torch.einsum("qhd,hkd->hqk", q_nope[rows], keys)
            scores += torch.einsum("qhd,kd->hqk", q_rope[rows], rope_keys)
            is_future = torch.arange(seq_len) > positions[:, None]
            probs = (scores * scale).masked_fill(is_future, -math.inf).softmax(-1)
            outputs.append(torch.einsum("hqk,hkd->qhd", probs, values).flatten(1))
        return torch.cat(outputs)

    def indexer_topk(self, queries: Tensor, weights: Tensor, keys: Tensor, batch: Batch, top_k: int) -> Tensor:
        topk_indices = batch.positions.new_zeros(len(queries), top_k)
        for row, (position, seq) in enumerate(zip(batch.positions.tolist(), batch.seq_ids, strict=True)):
            visible_keys = _gather_kv(keys, batch.page_table[seq], position + 1)[0]
            scores = weights[row] @ (queries[row].view(-1, keys.shape[3]) @ visible_keys.T).relu()
            topk_indices[row, : position + 1] = _argsort_descending(scores)[:top_k].sort().values
        return topk_indices

    def causal_conv1d(self, x: Tensor, weight: Tensor, states: Tensor, batch: Batch) -> Tensor:
        window = len(weight)
        history = torch.unflatten(states, 2, (window - 1, -1)).transpose(1, 2)  # [slots, window - 1, heads, head size]
        outputs = []
        for (rows, _), (read_slot, write_slot) in zip(_sequences(batch), batch.state_slots.tolist(), strict=False):
            inputs = torch.cat([_initial_state(history, read_slot).flatten(1), x[rows]])
            history[write_slot] = inputs[1 - window :].view(history[write_slot].shape)
            outputs.append(silu((inputs.unfold(0, window, 1) * weight.T).sum(-1)))
        return torch.cat(outputs)

    def gated_delta_rule(self, qkv: Tensor, ab: Tensor, decay: Tensor, states: Tensor, batch: Batch) -> Tensor:
        _, num_heads, key_size, value_size = states.shape
        num_key_heads = (qkv.shape[1] - num_heads * value_size) // (2 * key_size)
        by_key_head = torch.unflatten(qkv, 1, (num_key_heads, -1))
        values = by_key_head[..., 2 * key_size :].reshape(len(qkv), num_heads, value_size)
        queries, keys = (
            _l2_normalize(part).repeat_interleave(num_heads // num_key_heads, 1)
            for part in by_key_head[..., : 2 * key_size].chunk(2, dim=-1)
        )
        a, b = ab.chunk(2, dim=1)
        a_log, dt_bias = decay.chunk(2)
        alpha = (-a_log.exp() * softplus(a + dt_bias)).exp()
        beta = b.sigmoid()

        outputs = []
        for (rows, _), (read_slot, write_slot) in zip(_sequences(batch), batch.state_slots.tolist(), strict=False):
            state = _initial_state(states, read_slot)
            for row in range(rows.start, rows.stop):
                state = state * alpha[row, :, None, None]
                delta = (values[row] - torch.einsum("hk,hkv->hv", keys[row], state)) * beta[row, :, None]
                state = state + keys[row, :, :, None] * delta[:, None]
                outputs.append(torch.einsum("hk,hkv->hv", queries[row], state) / math.sqrt(key_size))
            states[write_slot] = state
        return torch.stack(outputs).flatten(1)

    def apply_penalties(self, logits: Tensor, counts: Tensor, penalties: Tensor) -> None:
        rows, slots = penalties[:, :2].long().unbind(1)
        repetition, frequency, presence = penalties[:, 2:, None].unbind(1)
        values = logits[rows]
        repeated = torch.where(values > 0, values / repetition.float(), values * repetition.float())
        values = torch.where(counts[slots] > 0, repeated, values)
        generated = counts[slots] // GENERATED_COUNT
        logits[rows] = torch.where(generated > 0, values - (generated * frequency + presence).float(), values)

    def apply_token_bitmask(self, logits: Tensor, rows: Tensor, bitmasks: Tensor) -> None:
        ids = torch.arange(logits.shape[1], device=logits.device)
        is_banned = (bitmasks[:, ids // 8] >> ids % 8) & 1 == 0
        logits[rows] = logits[rows].masked_fill(is_banned, -math.inf)

    def sample(
        self, logits: Tensor, params: list[RowSampling], processed_logits: Tensor | None = None
    ) -> list[Token | None]:
        if processed_logits is None:
            processed_logits = logits
        return [_sample_row(*row) for row in zip(logits.double(), processed_logits.double(), params, strict=True)]

    def _matmul(self, x: Tensor, weight: LinearWeight, stack_index: int = 0) -> Tensor:
        self._num_matmuls += 1
        return x @ weight.data[stack_index].float().T


def _split_heads(x: Tensor, head_size: int) -> Tensor:
    return torch.unflatten(x, 1, (-1, head_size))


def _l2_normalize(x: Tensor) -> Tensor:
    return x * torch.rsqrt(x.square().sum(-1, keepdim=True) + L2_NORM_EPSILON)


def _argsort_descending(values: Tensor) -> Tensor:
    """Returns the indices from the highest value down. Ties go to the lower index."""
    return values.argsort(dim=-1, descending=True, stable=True)


def _initial_state(states: Tensor, slot: int) -> Tensor:
    return states[slot] if slot >= 0 else torch.zeros_like(states[0])


def _sequences(batch: Batch) -> Iterator[tuple[slice, Tensor]]:
    """Yields each sequence's rows in the batch, and its pages."""
    for seq in range(int(batch.seq_ids[-1]) + 1):
        yield slice(int(batch.query_start_loc[seq]), int(batch.query_start_loc[seq + 1])), batch.page_table[seq]


def _gather_kv(cache: Tensor, pages: Tensor, seq_len: int) -> Tensor:
    """Returns a sequence's keys or values as float32, shaped [heads, seq_len, head size]."""
    used_pages = pages[: math.ceil(seq_len / cache.shape[2])]
    return cache[used_pages].transpose(0, 1).flatten(1, 2)[:, :seq_len].float()


def _sample_row(logits: Tensor, processed_logits: Tensor, params: RowSampling) -> Token | None:
    logprobs = logits.log_softmax(-1)
    if logprobs.isnan().any() or not processed_logits.max().isfinite():
        return None

    token = _sample_id(processed_logits, params) if params.target_token is None else params.target_token
    top_ids = _argsort_descending(logits)[: params.top_logprobs]
    top = tuple((int(other), float(logprobs[other])) for other in top_ids)
    return Token(id=token, logprob=float(logprobs[token]), top=top)


def _sample_id(logits: Tensor, params: RowSampling) -> int:
    """Applies min-p, top-k and top-p in that order, and then inverts the CDF of what is left, in the order of ids."""
    kept = _argsort_descending(logits)
    if params.temperature == 0:
        return int(kept[0])

    weights = ((logits - logits.max()) / params.temperature).exp()
    kept = kept[weights[kept] >= params.min_p][: params.top_k or None]
    probs = weights[kept] / weights[kept].sum()
    kept = kept[probs.cumsum(-1) - probs < params.top_p].sort().values
    cdf = weights[kept].cumsum(-1)
    return int(kept[(cdf <= params.uniform * cdf[-1]).sum()])

"""The operations in plain torch: the definition that the other back ends are tested against."""

import math
from collections.abc import Callable, Iterator

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import layer_norm, silu, softplus

from pd.backends.base import (
    L2_NORM_EPSILON,
    Backend,
    Batch,
    ExpertWeights,
    LinearWeight,
    TensorPair,
    TopKConfig,
    TopKOutput,
)
from pd.backends.cpu.quantize import quantize, scales_of
from pd.core.sampling import RowSampling
from wire.messages import Token


class ReferenceBackend(Backend):
    exact = False  # torch orders a matmul's sums by the batch's shape.

    def __init__(self, dtype: torch.dtype, *, int8: bool = False) -> None:
        self._dtype = dtype
        self._int8 = int8
        self._products = 0
        self.arithmetic_id = f"reference-{torch.__version__}-{str(dtype).removeprefix('torch.')}{'-int8' * int8}"

    def progress(self) -> int:
        return self._products

    def load_floats(self, read: Callable[[], Tensor | NDArray[np.float32]]) -> Tensor:
        return torch.as_tensor(read()).clone(memory_format=torch.contiguous_format)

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
        def prepare(weights: Tensor) -> Tensor:
            if keep_fp32:
                return weights.float()
            return quantize(weights) * scales_of(weights)[:, None] if self._int8 else weights.to(self._dtype)

        return LinearWeight(torch.stack([prepare(read(index)) for index in range(count)]), outputs, inputs)

    def capture(self, function: Callable[[int], Tensor], max_rows: int) -> Callable[[int], Tensor]:
        return function

    def host_callback(self, function: Callable[[Tensor, Tensor], None], source: Tensor, width: int) -> Tensor:
        function(source, target := source.new_empty(len(source), width))
        return target

    def embed(self, tokens: Tensor, table: LinearWeight, first_token: int = 0) -> Tensor:
        rows = (tokens - first_token).clamp(0, table.out_features - 1)
        return table.data[0, rows].float().masked_fill((rows != tokens - first_token)[:, None], 0)

    def rms_norm(self, source: Tensor, gain: Tensor, epsilon: float) -> Tensor:
        heads = torch.unflatten(source, 1, (-1, len(gain)))
        return (heads * torch.rsqrt(heads.square().mean(-1, keepdim=True) + epsilon) * gain).flatten(1)

    def layer_norm(self, source: Tensor, gain: Tensor, bias: Tensor, epsilon: float) -> Tensor:
        return layer_norm(source, gain.shape, gain, bias, epsilon)

    def sigmoid_gate(self, source: Tensor, gate: Tensor) -> Tensor:
        return source * gate.sigmoid()

    def silu_gate(self, source: Tensor, gate: Tensor) -> Tensor:
        return source * silu(gate)

    def linear(self, source: Tensor, matrix: LinearWeight, residual: Tensor | None = None) -> Tensor:
        product = self._product(source, matrix)
        return product if residual is None else residual + product

    def swiglu_linear(self, source: Tensor, gate: LinearWeight, up: LinearWeight) -> Tensor:
        return silu(self.linear(source, gate)) * self.linear(source, up)

    def batched_linear(self, source: Tensor, stack: LinearWeight) -> Tensor:
        return torch.einsum(
            "rhi,hoi->rho", torch.unflatten(source, 1, (-1, stack.in_features)), stack.data.float()
        ).flatten(1)

    def moe_topk(self, logits: Tensor, routing: TopKConfig, bias: Tensor | None = None) -> TopKOutput:
        scores = logits.softmax(-1) if routing.scoring_func == "softmax" else logits.sigmoid()
        merits = torch.unflatten(scores if bias is None else scores + bias, 1, (routing.num_groups, -1))
        dropped = _ranked(merits.sort(descending=True).values[..., :2].sum(-1))[:, routing.topk_groups :]
        merits = merits.scatter(1, dropped[..., None].expand(-1, -1, merits.shape[2]), -math.inf)

        experts = _ranked(merits.flatten(1))[:, : routing.top_k]
        weights = scores.gather(1, experts)
        if routing.renormalize:
            weights = weights / (weights.sum(-1, keepdim=True) + 1e-20)
        return TopKOutput(experts.int(), weights * routing.scale)

    def fused_moe(
        self, source: Tensor, choices: TopKOutput, experts: ExpertWeights, residual: Tensor | None = None
    ) -> Tensor:
        total = torch.zeros_like(source) if residual is None else residual.clone()
        for member in set((choices.expert_ids - experts.first_expert).flatten().tolist()) & set(
            range(len(experts.up.data))
        ):
            rows, places = (choices.expert_ids == experts.first_expert + member).nonzero(as_tuple=True)
            gate, up = (self._product(source[rows], stack, member) for stack in (experts.gate, experts.up))
            total[rows] += choices.weights[rows, places, None] * self._product(silu(gate) * up, experts.down, member)
        return total

    def rope_cos_sin(self, positions: Tensor, frequencies: Tensor, amplitude: float = 1.0) -> Tensor:
        angles = positions[:, None].float() * frequencies
        return torch.cat([angles.cos(), angles.sin()], dim=-1) * amplitude

    def apply_rope(self, heads: Tensor, rotation: Tensor, head_size: int) -> Tensor:
        cosine, sine = rotation[:, None].chunk(2, dim=-1)
        heads, turned = torch.unflatten(heads, 1, (-1, head_size)), rotation.shape[1]
        first, second = heads[..., :turned].chunk(2, dim=-1)
        parts = [first * cosine - second * sine, second * cosine + first * sine, heads[..., turned:]]
        return torch.cat(parts, dim=-1).flatten(1)

    def store_kv(self, heads: Tensor, cache: Tensor, batch: Batch) -> None:
        _, head_count, page_tokens, _ = cache.shape
        pages = batch.page_table[batch.seq_ids, batch.positions // page_tokens]
        rows = heads.reshape(len(heads), head_count, -1)
        if cache.dtype is torch.float8_e4m3fn:
            rows = rows.clamp(torch.finfo(cache.dtype).min, torch.finfo(cache.dtype).max)
        cache[pages, :, batch.positions % page_tokens] = rows.to(cache.dtype)

    def copy_branch_kv(self, cache: Tensor, batch: Batch) -> None:
        if batch.parents is None:
            return
        for owner, (rows, table) in enumerate(_sequences(batch)):
            if (parent := int(batch.parents[owner])) >= 0:  # Parents come first, so its page is whole by now.
                page, within = divmod(int(batch.positions[rows.start]), cache.shape[2])
                cache[table[page], :, :within] = cache[batch.page_table[parent, page], :, :within]

    def paged_attention(self, queries: Tensor, keys: Tensor, values: Tensor, batch: Batch) -> Tensor:
        _, kv_heads, _, head_size = keys.shape
        results = []
        for rows, table in _sequences(batch):
            positions = batch.positions[rows]
            length = int(positions[-1]) + 1
            grouped = queries[rows].reshape(len(positions), kv_heads, -1, head_size)

            scores = torch.einsum("qhgd,hkd->hgqk", grouped, _gather(keys, table, length))
            future = torch.arange(length) > positions[:, None]
            weights = (scores / math.sqrt(head_size)).masked_fill(future, -math.inf).softmax(-1)
            results.append(torch.einsum("hgqk,hkd->qhgd", weights, _gather(values, table, length)).flatten(1))
        return torch.cat(results)

    def mla_attention(
        self, queries: TensorPair, caches: TensorPair, batch: Batch, scale: float, chosen: Tensor | None = None
    ) -> Tensor:
        parts = (torch.unflatten(part, 1, (-1, cache.shape[3])) for part, cache in zip(queries, caches, strict=True))
        whole, results = torch.cat(list(parts), dim=-1), []
        for row, (position, owner) in enumerate(zip(batch.positions.tolist(), batch.seq_ids, strict=True)):
            keys = torch.cat([_gather(cache, batch.page_table[owner], position + 1)[0] for cache in caches], dim=-1)
            if chosen is not None:
                keys = keys[chosen[row, : position + 1]]
            results.append((whole[row] @ keys.T * scale).softmax(-1) @ keys[:, : caches[0].shape[3]])
        return torch.stack(results).flatten(1)

    def indexer_topk(self, queries: Tensor, weights: Tensor, keys: Tensor, batch: Batch, count: int) -> Tensor:
        chosen = batch.positions.new_zeros(len(queries), count)
        for row, (position, owner) in enumerate(zip(batch.positions.tolist(), batch.seq_ids, strict=True)):
            products = queries[row].view(-1, keys.shape[3]) @ _gather(keys, batch.page_table[owner], position + 1)[0].T
            chosen[row, : position + 1] = _ranked(weights[row] @ products.relu())[:count].sort().values
        return chosen

    def causal_conv1d(self, source: Tensor, taps: Tensor, states: Tensor, batch: Batch) -> Tensor:
        windows, results = torch.unflatten(states, 2, (len(taps) - 1, -1)).transpose(1, 2), []
        for (rows, _), (old, new) in zip(_sequences(batch), batch.state_slots.tolist(), strict=False):
            inputs = torch.cat([_state(windows, old).flatten(1), source[rows]])
            windows[new] = inputs[1 - len(taps) :].view(windows[new].shape)
            results.append(silu((inputs.unfold(0, len(taps), 1) * taps.T).sum(-1)))
        return torch.cat(results)

    def gated_delta_rule(self, source: Tensor, controls: Tensor, decay: Tensor, states: Tensor, batch: Batch) -> Tensor:
        _, heads, key_size, value_size = states.shape
        key_heads = (source.shape[1] - heads * value_size) // (2 * key_size)
        by_head = torch.unflatten(source, 1, (key_heads, -1))
        values = by_head[..., 2 * key_size :].reshape(len(source), heads, value_size)
        queries, keys = (
            (part * torch.rsqrt(part.square().sum(-1, keepdim=True) + L2_NORM_EPSILON)).repeat_interleave(
                heads // key_heads, 1
            )
            for part in by_head[..., : 2 * key_size].chunk(2, dim=-1)
        )
        (pace, strength), (rate, bias) = controls.chunk(2, dim=1), decay.chunk(2)
        kept, moved = (-rate.exp() * softplus(pace + bias)).exp(), strength.sigmoid()

        results = []
        for (rows, _), (old, new) in zip(_sequences(batch), batch.state_slots.tolist(), strict=False):
            state = _state(states, old)
            for row in range(rows.start, rows.stop):
                state = state * kept[row, :, None, None]
                change = (values[row] - torch.einsum("hk,hkv->hv", keys[row], state)) * moved[row, :, None]
                state = state + keys[row, :, :, None] * change[:, None]
                results.append(torch.einsum("hk,hkv->hv", queries[row], state) / math.sqrt(key_size))
            states[new] = state
        return torch.stack(results).flatten(1)

    def sample(self, logits: Tensor, draws: list[RowSampling], scores: Tensor | None = None) -> list[Token | None]:
        rows = zip(logits.double(), (logits if scores is None else scores).double(), draws, strict=True)
        return [_sample(*row) for row in rows]

    def _product(self, source: Tensor, stack: LinearWeight, member: int = 0) -> Tensor:
        self._products += 1
        return source @ stack.data[member].float().T


def _ranked(values: Tensor) -> Tensor:
    return values.argsort(dim=-1, descending=True, stable=True)


def _state(states: Tensor, slot: int) -> Tensor:
    return states[slot] if slot >= 0 else torch.zeros_like(states[0])


def _sequences(batch: Batch) -> Iterator[tuple[slice, Tensor]]:
    for owner in range(int(batch.seq_ids[-1]) + 1):
        yield slice(int(batch.query_start_loc[owner]), int(batch.query_start_loc[owner + 1])), batch.page_table[owner]


def _gather(cache: Tensor, table: Tensor, length: int) -> Tensor:
    """[heads, length, head size]"""
    pages = table[: math.ceil(length / cache.shape[2])]
    return cache[pages].transpose(0, 1).flatten(1, 2)[:, :length].float()


def _sample(logits: Tensor, scores: Tensor, draw: RowSampling) -> Token | None:
    logprobs = logits.log_softmax(-1)
    if logprobs.isnan().any() or not scores.max().isfinite():
        return None

    token = _pick(scores, draw) if draw.target_token is None else draw.target_token
    likeliest = _ranked(logits)[: draw.top_logprobs]
    top = tuple((int(other), float(logprobs[other])) for other in likeliest)
    return Token(id=token, logprob=float(logprobs[token]), top=top)


def _pick(scores: Tensor, draw: RowSampling) -> int:
    kept = _ranked(scores)
    if draw.temperature == 0:
        return int(kept[0])

    weights = ((scores - scores.max()) / draw.temperature).exp()
    kept = kept[weights[kept] >= draw.min_p][: draw.top_k or None]
    shares = weights[kept] / weights[kept].sum()
    kept = kept[shares.cumsum(-1) - shares < draw.top_p].sort().values
    mass = weights[kept].cumsum(-1)
    return int(kept[(mass <= draw.uniform * mass[-1]).sum()])

"""Builds torch's own version of an operation, where it has one: cuBLAS for matmuls, and SDPA for attention.

A builder takes the arguments of a traced call, under the names that `Backend` gives them. It converts them beforehand
to what suits torch best, which is bfloat16 activations and contiguous KV, so no conversion is timed. The function that
it returns gives the operation's result, though perhaps with its rows and heads as dimensions of their own.
"""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from benchmarks.gpu.forward import Workload
from benchmarks.gpu.timing import DTYPE
from pd.backends.base import Batch, LinearWeight, MLAWeights, TensorPair
from pd.core.page_pool import pages_for

Baseline = Callable[[], Tensor]


def _packed(x: Tensor, dtype: torch.dtype = DTYPE) -> Tensor:
    return x.to(dtype).contiguous()


def _by_head(x: Tensor, workload: Workload, head_size: int) -> Tensor:
    """Returns activations as [sequences, heads, new tokens, head size]."""
    return _packed(x.reshape(workload.sequences, workload.new_tokens, -1, head_size).transpose(1, 2))


def _gathered(cache: Tensor, batch: Batch, workload: Workload) -> Tensor:
    """Returns each sequence's KV as [sequences, heads, context, head size]."""
    pages = batch.page_table[:, : pages_for(workload.context, cache.shape[2])]
    return _packed(cache[pages.long()].transpose(1, 2).flatten(2, 3)[:, :, : workload.context])


def _embed(workload: Workload, tokens: Tensor, table: LinearWeight, **_: object) -> Baseline:
    return lambda: functional.embedding(tokens, table.data[0])


def _rms_norm(workload: Workload, x: Tensor, weight: Tensor, epsilon: float) -> Baseline:
    heads = _packed(x).view(len(x), -1, len(weight))
    weight = _packed(weight)
    return lambda: functional.rms_norm(heads, [len(weight)], weight, epsilon)


def _sigmoid_gate(workload: Workload, x: Tensor, gate: Tensor) -> Baseline:
    x = _packed(x)
    gate = _packed(gate)
    return lambda: x * gate.sigmoid()


def _silu_gate(workload: Workload, x: Tensor, gate: Tensor) -> Baseline:
    x = _packed(x)
    gate = _packed(gate)
    return lambda: x * functional.silu(gate)


def _linear(workload: Workload, x: Tensor, weight: LinearWeight, residual: Tensor | None) -> Baseline:
    matrix = weight.data[0]
    x = _packed(x, matrix.dtype)
    if residual is None:
        return lambda: functional.linear(x, matrix)
    total = residual.to(matrix.dtype, copy=True)
    return lambda: total.addmm_(x, matrix.T)  # Out of place, torch would first copy the residual.


def _swiglu_linear(workload: Workload, x: Tensor, gate: LinearWeight, up: LinearWeight) -> Baseline:
    x = _packed(x)
    gate_up = torch.cat([gate.data[0], up.data[0]])

    def run() -> Tensor:
        gates, values = functional.linear(x, gate_up).chunk(2, dim=1)
        return functional.silu(gates) * values

    return run


def _paged_attention(workload: Workload, queries: Tensor, keys: Tensor, values: Tensor, batch: Batch) -> Baseline:
    queries = _by_head(queries, workload, keys.shape[3])
    keys = _gathered(keys, batch, workload)
    values = _gathered(values, batch, workload)
    return lambda: functional.scaled_dot_product_attention(
        queries, keys, values, is_causal=workload.is_prefill, enable_gqa=True
    ).transpose(1, 2)


def _dense_mla_attention(
    workload: Workload, queries: TensorPair, caches: TensorPair, weights: MLAWeights, batch: Batch, scale: float
) -> Baseline:
    """Computes the expanded form for prompts, and else the absorbed form. The products with the weights are timed."""
    num_heads = len(weights.w_k.data)
    q_nope, q_rope = (_by_head(part, workload, part.shape[1] // num_heads) for part in queries)
    latents, rope_keys = (_gathered(cache, batch, workload) for cache in caches)
    if workload.is_prefill:
        whole_queries = torch.cat([q_nope, q_rope], dim=3)
        kv_b_proj = torch.cat([weights.w_k.data, weights.w_uv.data], dim=1).flatten(0, 1)

        def expanded() -> Tensor:
            heads = torch.unflatten(functional.linear(latents[:, 0], kv_b_proj), 2, (num_heads, -1)).transpose(1, 2)
            keys = torch.cat([heads[..., : q_nope.shape[3]], rope_keys.expand(-1, num_heads, -1, -1)], dim=3)
            values = heads[..., q_nope.shape[3] :]
            result = functional.scaled_dot_product_attention(whole_queries, keys, values, is_causal=True, scale=scale)
            return result.transpose(1, 2)

        return expanded

    shared_keys = torch.cat([latents, rope_keys], dim=3)

    def absorbed() -> Tensor:
        """One token's heads are the queries of a single head, so that they read the KV once."""
        q_latent = torch.bmm(q_nope[:, :, 0].transpose(0, 1), weights.w_k.data).transpose(0, 1)
        heads = torch.cat([q_latent, q_rope[:, :, 0]], dim=2)[:, None]
        result = functional.scaled_dot_product_attention(heads, shared_keys, latents, scale=scale)
        return torch.bmm(result[:, 0].transpose(0, 1), weights.w_uv.data.mT).transpose(0, 1)

    return absorbed


def _causal_conv1d(workload: Workload, x: Tensor, weight: Tensor, **_: object) -> Baseline:
    """Convolves inputs that already lie behind their state, which is zeros. It writes no new state."""
    window, channels = weight.shape
    inputs = x.reshape(workload.sequences, workload.new_tokens, channels).mT
    inputs = _packed(functional.pad(inputs, (window - 1, 0)))
    taps = _packed(weight.T[:, None])
    return lambda: functional.silu(functional.conv1d(inputs, taps, groups=channels)).mT


BASELINES: dict[str, Callable[..., Baseline]] = {
    "embed": _embed,
    "rms_norm": _rms_norm,
    "sigmoid_gate": _sigmoid_gate,
    "silu_gate": _silu_gate,
    "linear": _linear,
    "swiglu_linear": _swiglu_linear,
    "paged_attention": _paged_attention,
    "dense_mla_attention": _dense_mla_attention,
    "causal_conv1d": _causal_conv1d,
}
"""The builder for each operation that torch has, by the name of its method in `Backend`."""

"""The operations in plain torch: the definition that the other back ends are tested against."""

import math
from collections.abc import Callable, Iterator

import torch
from torch import Tensor
from torch.nn.functional import silu

from pd.backends.base import Backend, Batch, Matrix
from pd.backends.cpu.quantize import quantize, scales_of
from pd.core.sampling import Draw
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

    def matrix(self, name: str, outputs: int, inputs: int, read: Callable[[], Tensor]) -> Matrix:
        weights = read()
        data = quantize(weights) * scales_of(weights)[:, None] if self._int8 else weights.to(self._dtype)
        return Matrix(data, outputs, inputs)

    def record(self, function: Callable[[int], Tensor], max_rows: int) -> Callable[[int], Tensor]:
        return function

    def embed(self, tokens: Tensor, table: Matrix) -> Tensor:
        return table.data[tokens].float()

    def rms_norm(self, source: Tensor, gain: Tensor, epsilon: float) -> Tensor:
        return source * torch.rsqrt(source.square().mean(-1, keepdim=True) + epsilon) * gain

    def linear(self, source: Tensor, matrix: Matrix, residual: Tensor | None = None) -> Tensor:
        self._products += 1
        product = source @ matrix.data.float().T
        return product if residual is None else residual + product

    def gated_linear(self, source: Tensor, gate: Matrix, up: Matrix) -> Tensor:
        return silu(self.linear(source, gate)) * self.linear(source, up)

    def rotation(self, positions: Tensor, frequencies: Tensor) -> Tensor:
        angles = positions[:, None].float() * frequencies
        return torch.cat([angles.cos(), angles.sin()], dim=-1)

    def rotate(self, heads: Tensor, rotation: Tensor) -> Tensor:
        cosine, sine = rotation[:, None].chunk(2, dim=-1)
        first, second = heads.reshape(len(heads), -1, rotation.shape[1]).chunk(2, dim=-1)
        return torch.cat([first * cosine - second * sine, second * cosine + first * sine], dim=-1).flatten(1)

    def store(self, heads: Tensor, cache: Tensor, batch: Batch) -> None:
        _, head_count, page_tokens, _ = cache.shape
        pages = batch.tables[batch.owners, batch.positions // page_tokens]
        rows = heads.reshape(len(heads), head_count, -1)
        cache[pages, :, batch.positions % page_tokens] = rows.to(cache.dtype)

    def attend(self, queries: Tensor, keys: Tensor, values: Tensor, batch: Batch) -> Tensor:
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

    def sample(self, logits: Tensor, draws: list[Draw], scores: Tensor | None = None) -> list[Token | None]:
        rows = zip(logits.double(), (logits if scores is None else scores).double(), draws, strict=True)
        return [_sample(*row) for row in rows]


def _sequences(batch: Batch) -> Iterator[tuple[slice, Tensor]]:
    for owner in range(int(batch.owners[-1]) + 1):
        yield slice(int(batch.starts[owner]), int(batch.starts[owner + 1])), batch.tables[owner]


def _gather(cache: Tensor, table: Tensor, length: int) -> Tensor:
    """[heads, length, head size]"""
    pages = table[: math.ceil(length / cache.shape[2])]
    return cache[pages].transpose(0, 1).flatten(1, 2)[:, :length].float()


def _sample(logits: Tensor, scores: Tensor, draw: Draw) -> Token | None:
    logprobs = logits.log_softmax(-1)
    if logprobs.isnan().any() or not scores.max().isfinite():
        return None

    token = _pick(scores, draw) if draw.given is None else draw.given
    likeliest = logits.argsort(descending=True, stable=True)[: draw.top_logprobs]
    top = tuple((int(other), float(logprobs[other])) for other in likeliest)
    return Token(id=token, logprob=float(logprobs[token]), top=top)


def _pick(scores: Tensor, draw: Draw) -> int:
    kept = scores.argsort(descending=True, stable=True)
    if draw.temperature == 0:
        return int(kept[0])

    weights = ((scores - scores.max()) / draw.temperature).exp()
    kept = kept[weights[kept] >= draw.min_p][: draw.top_k or None]
    shares = weights[kept] / weights[kept].sum()
    kept = kept[shares.cumsum(-1) - shares < draw.top_p].sort().values
    mass = weights[kept].cumsum(-1)
    return int(kept[(mass <= draw.uniform * mass[-1]).sum()])

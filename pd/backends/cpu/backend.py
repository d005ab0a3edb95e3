"""Turns operations into kernel calls: run at once, or recorded into a program."""

import functools
import platform
import weakref
from collections import defaultdict
from collections.abc import Callable, Hashable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pd.backends.base import Backend, Batch, Matrix
from pd.backends.cpu import attention, linear, rowwise
from pd.backends.cpu.isa import Isa, has_bfloat16_dot
from pd.backends.cpu.jit import Kernel, Pointer, source_digest
from pd.backends.cpu.packing import PACKING_VERSION, load_packed, padded
from pd.backends.cpu.program import Call, Program, aligned_zeros
from pd.backends.cpu.sampler import Sampler
from pd.backends.cpu.shelf import Shelf
from pd.backends.cpu.team import Team
from pd.backends.cpu.tiles import TILE_COLUMNS
from pd.backends.cpu.vectors import LANES
from pd.core.sampling import Draw
from pd.cores import Cores
from pd.errors import StartupError
from wire.messages import Token

_ELEMENTS: dict[torch.dtype, np.dtype[Any]] = {
    torch.float32: np.dtype(np.float32),
    torch.bfloat16: np.dtype(np.uint16),
    torch.int8: np.dtype(np.int8),
    torch.int16: np.dtype(np.int16),
    torch.int32: np.dtype(np.int32),
}


def pointer(tensor: Tensor | None) -> Pointer[Any]:
    if tensor is None:
        return Pointer(0, _ELEMENTS[torch.float32])
    assert tensor.stride(-1) == 1
    return Pointer(tensor.data_ptr(), _ELEMENTS[tensor.dtype])


class _Recording:
    """Calls, and their activations' memory. A dead activation's memory serves a later one, as in any run."""

    def __init__(self) -> None:
        self.calls: list[Call] = []
        self.memory: list[object] = []
        self._free: defaultdict[int, list[Any]] = defaultdict(list)

    def allocate(self, floats: int) -> Tensor:
        free = self._free[floats]
        if not free:
            free.append(aligned_zeros(1, floats))
            self.memory.append(free[-1])

        buffer = free.pop()
        lent = buffer[0, :floats]
        weakref.finalize(lent, free.append, buffer)
        return torch.from_numpy(lent)


class CpuBackend(Backend):
    exact = True

    def __init__(
        self, dtype: torch.dtype, isa: Isa, cores: Cores, cache: Path, weights_folder: Path, *, int8: bool = False
    ) -> None:
        self._weights_dtype = torch.int8 if int8 else dtype
        self._narrow_inputs = isa is Isa.AVX512_BF16 and self._weights_dtype is torch.bfloat16
        self._team = Team(cores, cache)
        self._shelf = Shelf(weights_folder, f"{str(self._weights_dtype).removeprefix('torch.')}-{PACKING_VERSION}")
        self._recording: _Recording | None = None
        self._sampler: Sampler | None = None
        self._sampler_place: object = None

        unit = f"{platform.machine()}-{Isa.PORTABLE}"
        if self._narrow_inputs:
            unit = isa if has_bfloat16_dot() else f"{isa}-emulated"
        self.arithmetic_id = f"cpu-{source_digest()}-{unit}-{str(dtype).removeprefix('torch.')}{'-int8' * int8}"

    def progress(self) -> Hashable:
        return self._team.progress()

    def matrix(self, name: str, outputs: int, inputs: int, read: Callable[[], Tensor]) -> Matrix:
        _require_whole_vectors(f"the input of {name}", inputs)
        return load_packed(self._shelf, name, outputs, inputs, self._weights_dtype, read)

    def record(self, function: Callable[[int], Tensor], max_rows: int) -> Callable[[int], Tensor]:
        recording = self._recording = _Recording()
        try:
            result = function(max_rows)
        finally:
            self._recording = None
        program = Program(recording.calls, self._team.cache, keep=(function, recording.memory))

        first_rows = functools.lru_cache(maxsize=64)(lambda rows: result[:rows])

        def replay(rows: int) -> Tensor:
            assert rows <= max_rows
            self._team.run(program, rows)
            return first_rows(rows)

        return replay

    def embed(self, tokens: Tensor, table: Matrix) -> Tensor:
        rows, width = len(tokens), table.inputs
        target = self._empty(rows, width)
        gathered = self._empty(rows, width, self._weights_dtype)
        arguments = rowwise.Embed(
            tokens=pointer(tokens),
            table=pointer(table.data),
            panel_stride=table.data.stride(0),
            per_line=table.data.shape[-1],
            target=pointer(target),
            width=width,
            gathered=pointer(gathered),
            is_int8=int(table.scales is not None),
            scales=pointer(table.scales),
        )
        self._launch(Call(rowwise.embed, arguments, rowwise.TASK_ROWS), rows)
        return target

    def rms_norm(self, source: Tensor, gain: Tensor, epsilon: float) -> Tensor:
        return self._map_rows(rowwise.rms_norm, source, gain, self._empty(*source.shape), epsilon)

    def linear(self, source: Tensor, matrix: Matrix, residual: Tensor | None = None) -> Tensor:
        if residual is not None:
            _require_whole_vectors("a layer", matrix.outputs)
        return self._multiply(linear.linear, source, matrix, matrix, residual)

    def gated_linear(self, source: Tensor, gate: Matrix, up: Matrix) -> Tensor:
        return self._multiply(linear.gated_linear, source, gate, up, None)

    def rotation(self, positions: Tensor, frequencies: Tensor) -> Tensor:
        target = self._empty(len(positions), 2 * len(frequencies))
        arguments = rowwise.Rotation(pointer(positions), pointer(frequencies), len(frequencies), pointer(target))
        self._launch(Call(rowwise.rotation, arguments, rowwise.TASK_ROWS), len(positions))
        return target

    def rotate(self, heads: Tensor, rotation: Tensor) -> Tensor:
        return self._map_rows(rowwise.rotate, heads, rotation, self._empty(*heads.shape))

    def store(self, heads: Tensor, cache: Tensor, batch: Batch) -> None:
        _, head_count, page_tokens, head_size = cache.shape
        _require_whole_vectors("an attention head", head_size)
        arguments = rowwise.Store(
            source=pointer(heads),
            source_stride=heads.stride(0),
            cache=pointer(cache),
            page_stride=cache.stride(0),
            heads=head_count,
            page_tokens=page_tokens,
            head_size=head_size,
            positions=pointer(batch.positions),
            owners=pointer(batch.owners),
            tables=pointer(batch.tables),
            table_stride=batch.tables.stride(0),
        )
        self._launch(Call(rowwise.store_heads, arguments, rowwise.TASK_ROWS), len(heads))

    def attend(self, queries: Tensor, keys: Tensor, values: Tensor, batch: Batch) -> Tensor:
        _, kv_heads, page_tokens, head_size = keys.shape
        assert page_tokens % LANES == 0 and keys.stride() == values.stride()
        group = queries.shape[1] // (kv_heads * head_size)
        target = self._empty(*queries.shape)
        arguments = attention.Attend(
            queries=pointer(queries),
            query_stride=queries.stride(0),
            keys=pointer(keys),
            values=pointer(values),
            page_stride=keys.stride(0),
            page_tokens=page_tokens,
            head_size=head_size,
            padded_size=padded(head_size),
            line_size=64 // keys.itemsize,
            group=group,
            task_tokens=attention.task_tokens(group),
            positions=pointer(batch.positions),
            owners=pointer(batch.owners),
            starts=pointer(batch.starts),
            tables=pointer(batch.tables),
            table_stride=batch.tables.stride(0),
            target=pointer(target),
            target_stride=target.stride(0),
        )
        scratch = attention.scratch_floats(group, padded(head_size))
        self._launch(Call(attention.attend, arguments, 1, kv_heads, scratch), len(queries))
        return target

    def sample(self, logits: Tensor, draws: list[Draw], scores: Tensor | None = None) -> list[Token | None]:
        scores = logits if scores is None else scores
        rows, vocabulary = logits.shape
        place = logits.data_ptr(), logits.stride(), scores.data_ptr(), scores.stride(), vocabulary
        if place != self._sampler_place or self._sampler is None or self._sampler.rows < rows:
            matrices = ((pointer(each), each.stride(0)) for each in (logits, scores))
            self._sampler, self._sampler_place = Sampler(self._team, rows, vocabulary, *matrices), place
        return self._sampler(draws)

    def _multiply(self, kernel: Kernel, source: Tensor, matrix: Matrix, up: Matrix, residual: Tensor | None) -> Tensor:
        steps = None
        if matrix.scales is not None:
            steps = self._empty(len(source), LANES)
            source = self._map_rows(
                rowwise.round_rows, source, steps, self._empty(len(source), matrix.inputs, torch.int16)
            )
        elif self._narrow_inputs:
            source = self._map_rows(
                rowwise.convert, source, source, self._empty(len(source), matrix.inputs, torch.bfloat16)
            )

        target = self._empty(len(source), padded(matrix.outputs))
        arguments = linear.Linear(
            source=pointer(source),
            source_stride=source.stride(0),
            weights=pointer(matrix.data),
            panel_stride=matrix.data.stride(0),
            lines=matrix.data.shape[2],
            line_size=matrix.data.stride(2),
            up_weights=pointer(up.data),
            target=pointer(target),
            target_stride=target.stride(0),
            residual=pointer(residual),
            residual_stride=0 if residual is None else residual.stride(0),
            residual_width=0 if residual is None else matrix.outputs,
            is_int8=int(steps is not None),
            steps=pointer(steps),
            scales=pointer(matrix.scales),
            up_scales=pointer(up.scales),
        )
        parts = target.shape[1] // TILE_COLUMNS
        self._launch(Call(kernel, arguments, linear.TASK_ROWS, parts, linear.SCRATCH_FLOATS), len(source))
        return target[:, : matrix.outputs]

    def _map_rows(self, kernel: Kernel, source: Tensor, other: Tensor, target: Tensor, epsilon: float = 0.0) -> Tensor:
        rows, width = source.shape
        _require_whole_vectors("a layer", width)
        operands = [value for tensor in (source, other, target) for value in (pointer(tensor), tensor.stride(0))]
        self._launch(Call(kernel, rowwise.Rows._make([*operands, width, epsilon]), rowwise.TASK_ROWS), rows)
        return target

    def _empty(self, rows: int, width: int, dtype: torch.dtype = torch.float32) -> Tensor:
        if self._recording is None:
            return torch.empty(rows, width, dtype=dtype)
        return self._recording.allocate(rows * width * dtype.itemsize // 4).view(dtype).view(rows, width)

    def _launch(self, call: Call, rows: int) -> None:
        if self._recording is None:
            self._team.run(Program([call], self._team.cache), rows)
        else:
            self._recording.calls.append(call)


def _require_whole_vectors(what: str, width: int) -> None:
    if width % LANES != 0:
        raise StartupError(
            f"{what} is {width} wide, and the cpu back end needs a multiple of {LANES}; try --backend reference"
        )

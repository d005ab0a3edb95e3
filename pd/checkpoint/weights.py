"""Reads tensors from safetensors files."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from pd.backends.base import Fp8Weight
from pd.checkpoint.slices import SCALE_SUFFIX, ZERO_ROW, Fp8BlockConfig, WeightSlice
from pd.errors import StartupError

_FLOAT_TYPES = ("F32", "F16", "BF16")
_FP8 = "F8_E4M3"
_IN_A_LAYER = re.compile(r"model\.(?:language_model\.)?layers\.(\d{1,9})\.(?!.*rotary_emb\.inv_freq)")


class CheckpointReader:
    """The files are mapped, so only the parts that are asked for are read."""

    def __init__(self, paths: list[Path], fp8_config: Fp8BlockConfig | None = None) -> None:
        self.fp8_config = fp8_config
        self._files: dict[str, Any] = {}
        self._checked: set[str] = set()
        for path in paths:
            try:
                file: Any = safe_open(path, framework="pt")
            except (SafetensorError, OSError) as error:
                raise StartupError(f"{path} is cut off or damaged ({error}); delete it and fetch it again") from error
            self._files.update(dict.fromkeys(file.keys(), file))

    def has(self, name: str) -> bool:
        return name in self._files

    def check(self, *cuts: WeightSlice) -> None:
        for cut in cuts:
            if self._check(cut.name, cut.shape, (*_FLOAT_TYPES, _FP8) if len(cut.shape) > 1 else _FLOAT_TYPES) != _FP8:
                continue
            if self.fp8_config is None:
                raise StartupError(f"tensor {cut.name} is {_FP8}, and config.json has no quantization_config")
            sizes = zip(cut.shape[-2:], self.fp8_config.weight_block_size, strict=True)
            blocks = (-(-size // block) for size, block in sizes)
            self._check(cut.name + SCALE_SUFFIX, (*cut.shape[:-2], *blocks), (*_FLOAT_TYPES, "F8_E8M0"))

    def reject_unused_tensors(self, layers: int, spare_layers: int) -> None:
        """Once a model is built. Tensors for images, and layers that predict further tokens, are of no concern."""
        for name in sorted(self._files.keys() - self._checked):
            if (match := _IN_A_LAYER.match(name)) and not layers <= int(match[1]) < layers + spare_layers:
                raise StartupError(f"the checkpoint has the tensor {name}, for which config.json names no use")

    def read(self, *cuts: WeightSlice) -> Tensor:
        """One below the other. FP8 comes as float32, with its scales applied."""
        tensors = list(map(self._read, cuts))
        return torch.cat(tensors) if len(tensors) > 1 else tensors[0]

    def read_fp8(self, cut: WeightSlice) -> Fp8Weight | None:
        """If the tensor is FP8, and the cut is a run of whole rows that begins where a block does."""
        numbers, rows = self._whole(cut.name, cut.stack_index), cut.rows
        if self.fp8_config is None or numbers.dtype is not torch.float8_e4m3fn:
            return None
        height, _ = block = self.fp8_config.weight_block_size
        if not isinstance(rows, range) or rows.start % height or cut.columns is not None:
            return None
        scales = self._whole(cut.name + SCALE_SUFFIX, cut.stack_index)[rows.start // height : -(-rows.stop // height)]
        return Fp8Weight(numbers[rows.start : rows.stop], scales.float(), block)

    def _check(self, name: str, shape: tuple[int, ...], dtypes: Sequence[str]) -> str:
        if name not in self._files:
            raise StartupError(f"the checkpoint has no tensor {name}")
        header = self._files[name].get_slice(name)
        if header.get_dtype() not in dtypes:
            raise StartupError(f"tensor {name} is {header.get_dtype()}; pd reads {', '.join(dtypes)}")
        if tuple(header.get_shape()) != shape:
            raise StartupError(f"tensor {name} is {header.get_shape()}, and config.json implies {list(shape)}")
        self._checked.add(name)
        return str(header.get_dtype())

    def _whole(self, name: str, member: int | None) -> Tensor:
        tensor: Tensor = self._files[name].get_tensor(name)
        return tensor if member is None else tensor[member]

    def _read(self, cut: WeightSlice) -> Tensor:
        part, rows = self._whole(cut.name, cut.stack_index), torch.tensor(cut.rows)
        if cut.columns is not None:
            part = part[:, cut.columns.start : cut.columns.stop]
        part = part[cut.rows.start : cut.rows.stop] if isinstance(cut.rows, range) else part[rows.clamp(min=0)]

        if part.dtype is torch.float8_e4m3fn:
            assert self.fp8_config is not None
            height, width = self.fp8_config.weight_block_size
            columns = torch.tensor(cut.columns or range(cut.shape[-1]))
            scales = self._whole(cut.name + SCALE_SUFFIX, cut.stack_index).float()
            part = part.float() * scales[rows // height][:, columns // width]
        if not isinstance(cut.rows, range):
            part[rows == ZERO_ROW] = 0
        return part

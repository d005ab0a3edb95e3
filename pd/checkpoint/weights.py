"""Reads slices of tensors from safetensors files."""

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
    """Checks and reads a checkpoint's tensors. The files are mapped, so only the parts that are asked for are read."""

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

    def check(self, *slices: WeightSlice) -> None:
        """Raises StartupError unless each slice's tensor, and its scales, exist with the right shape and dtype."""
        for part in slices:
            dtypes = (*_FLOAT_TYPES, _FP8) if len(part.shape) > 1 else _FLOAT_TYPES
            if self._check_tensor(part.name, part.shape, dtypes) != _FP8:
                continue
            if self.fp8_config is None:
                raise StartupError(f"tensor {part.name} is {_FP8}, and config.json has no quantization_config")
            sizes = zip(part.shape[-2:], self.fp8_config.weight_block_size, strict=True)
            blocks = (-(-size // block) for size, block in sizes)
            self._check_tensor(part.name + SCALE_SUFFIX, (*part.shape[:-2], *blocks), (*_FLOAT_TYPES, "F8_E8M0"))

    def reject_unused_tensors(self, num_layers: int, num_mtp_layers: int) -> None:
        """Raises StartupError if a decoder layer has a tensor that the model did not ask for while it was built.

        Tensors outside the decoder layers, such as a vision encoder's, are ignored. So are the MTP layers after the
        last one.
        """
        for name in sorted(self._files.keys() - self._checked):
            match = _IN_A_LAYER.match(name)
            if match and not num_layers <= int(match[1]) < num_layers + num_mtp_layers:
                raise StartupError(f"the checkpoint has the tensor {name}, for which config.json names no use")

    def read(self, *slices: WeightSlice) -> Tensor:
        """Returns the slices, concatenated along their rows. FP8 is dequantized to float32."""
        tensors = list(map(self._read_slice, slices))
        return torch.cat(tensors) if len(tensors) > 1 else tensors[0]

    def read_fp8(self, part: WeightSlice) -> Fp8Weight | None:
        """Returns a slice in FP8 with its scales.

        Returns None unless the tensor is FP8, and the slice is a range of whole rows that starts at a block's boundary.
        """
        data = self._whole_tensor(part.name, part.stack_index)
        rows = part.rows
        if self.fp8_config is None or data.dtype is not torch.float8_e4m3fn:
            return None
        block_rows, _ = self.fp8_config.weight_block_size
        if not isinstance(rows, range) or rows.start % block_rows or part.columns is not None:
            return None
        all_scales = self._whole_tensor(part.name + SCALE_SUFFIX, part.stack_index)
        scales = all_scales[rows.start // block_rows : -(-rows.stop // block_rows)]
        return Fp8Weight(data[rows.start : rows.stop], scales.float(), self.fp8_config.weight_block_size)

    def _check_tensor(self, name: str, shape: tuple[int, ...], dtypes: Sequence[str]) -> str:
        """Checks one tensor's header, marks the tensor as used, and returns its dtype."""
        if name not in self._files:
            raise StartupError(f"the checkpoint has no tensor {name}")
        header = self._files[name].get_slice(name)
        if header.get_dtype() not in dtypes:
            raise StartupError(f"tensor {name} is {header.get_dtype()}; pd reads {', '.join(dtypes)}")
        if tuple(header.get_shape()) != shape:
            raise StartupError(f"tensor {name} is {header.get_shape()}, and config.json implies {list(shape)}")
        self._checked.add(name)
        return str(header.get_dtype())

    def _whole_tensor(self, name: str, stack_index: int | None) -> Tensor:
        tensor: Tensor = self._files[name].get_tensor(name)
        return tensor if stack_index is None else tensor[stack_index]

    def _read_slice(self, part: WeightSlice) -> Tensor:
        values = self._whole_tensor(part.name, part.stack_index)
        rows = torch.tensor(part.rows)
        if part.columns is not None:
            values = values[:, part.columns.start : part.columns.stop]
        values = values[part.rows.start : part.rows.stop] if isinstance(part.rows, range) else values[rows.clamp(min=0)]

        if values.dtype is torch.float8_e4m3fn:
            assert self.fp8_config is not None
            block_rows, block_columns = self.fp8_config.weight_block_size
            columns = torch.tensor(part.columns or range(part.shape[-1]))
            scales = self._whole_tensor(part.name + SCALE_SUFFIX, part.stack_index).float()
            values = values.float() * scales[rows // block_rows][:, columns // block_columns]
        if not isinstance(part.rows, range):
            values[rows == ZERO_ROW] = 0
        return values

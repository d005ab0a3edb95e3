"""Reads tensors from safetensors files, and says whether two checkpoints are the same."""

import hashlib
import shutil
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from pd.errors import StartupError

_FLOAT_TYPES = ("F32", "F16", "BF16")
_SAMPLED_ROWS = 4


class Weights:
    def __init__(self, paths: list[Path]) -> None:
        self._paths = paths
        self._files: dict[str, Any] = {}
        for path in paths:
            try:
                file: Any = safe_open(path, framework="pt")
            except (SafetensorError, OSError) as error:
                raise StartupError(f"{path} is cut off or damaged ({error}); delete it and fetch it again") from error
            self._files.update(dict.fromkeys(file.keys(), file))

    def check(self, name: str, shape: tuple[int, ...]) -> None:
        if name not in self._files:
            raise StartupError(f"the checkpoint has no tensor {name}")
        header = self._files[name].get_slice(name)
        if tuple(header.get_shape()) != shape:
            raise StartupError(f"tensor {name} is {header.get_shape()}, and config.json implies {list(shape)}")
        if header.get_dtype() not in _FLOAT_TYPES:
            raise StartupError(f"tensor {name} is {header.get_dtype()}; pd reads {', '.join(_FLOAT_TYPES)}")

    def read(self, *names: str) -> Tensor:
        """The named tensors, one below the other."""
        tensors: list[Tensor] = [self._files[name].get_tensor(name) for name in names]
        return torch.cat(tensors) if len(tensors) > 1 else tensors[0]

    def fingerprint(self, config_digest: str, dtypes: str) -> str:
        """Covers each tensor's header and some of its rows, however the tensors are dealt out to files."""
        digest = hashlib.sha256(f"{config_digest} {dtypes}".encode())
        for name, file in sorted(self._files.items()):
            tensor = file.get_slice(name)
            shape = tensor.get_shape()
            digest.update(f"{name} {tensor.get_dtype()} {shape}".encode())
            if not shape or 0 in shape:
                continue
            for row in sorted({index * (shape[0] - 1) // (_SAMPLED_ROWS - 1) for index in range(_SAMPLED_ROWS)}):
                digest.update(tensor[row : row + 1].contiguous().view(torch.uint8).numpy().tobytes())
        return digest.hexdigest()[:16]

    def derived_folder(self, cache: Path) -> Path:
        """A folder for what is made from exactly these files. Those of their earlier contents are deleted."""
        place = cache / "weights" / _short_hash([str(path) for path in self._paths])
        stats = [path.stat() for path in self._paths]
        folder = place / _short_hash([(stat.st_size, stat.st_mtime_ns, stat.st_ino) for stat in stats])
        for outdated in set(place.glob("*")) - {folder}:
            shutil.rmtree(outdated, ignore_errors=True)
        return folder


def _short_hash(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:16]

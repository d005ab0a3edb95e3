"""Saves checkpoints of a given shape, with random weights."""

import json
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

from pd.models.registry import parse_config

_SHARD_BYTES = 2**30


def save_random(fields: dict[str, Any], directory: Path) -> Path:
    """Saves a bfloat16 checkpoint with these config fields and no tokenizer, and returns its directory."""
    shards: dict[str, str] = {}
    tensors: dict[str, torch.Tensor] = {}
    shapes = parse_config(fields).count_weights().shapes
    for count, (name, shape) in enumerate(shapes.items(), 1):
        values = torch.ones(shape) if len(shape) == 1 else (torch.rand(shape) - 0.5) * 2 / shape[-1] ** 0.5
        tensors[name] = values.bfloat16()
        if count == len(shapes) or sum(tensor.nbytes for tensor in tensors.values()) >= _SHARD_BYTES:
            save_file(tensors, path := directory / f"model-{count}.safetensors")
            shards |= dict.fromkeys(tensors, path.name)
            tensors.clear()

    (directory / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    (directory / "config.json").write_text(json.dumps(fields))
    return directory

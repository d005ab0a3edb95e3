"""Saves checkpoints of a given shape, with random weights and a made-up tokenizer."""

import functools
import json
import math
from pathlib import Path
from typing import Any, BinaryIO

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from pd.models.registry import parse_config

_POOL_VALUES = 2**22 - 3
"""A prime, so that no two rows of a matrix start at the same place in the pool."""

_BFLOAT16_BYTES = 2
_END_TOKEN = "<end>"


def save_random(fields: dict[str, Any], directory: Path) -> Path:
    """Saves a bfloat16 checkpoint with these config fields and no tokenizer, and returns its directory.

    Vectors are all ones. Matrices are consecutive runs of one circular pool of random numbers, so a checkpoint costs
    little more than writing its bytes. config.json is written last.
    """
    shapes = parse_config(fields).count_weights().shapes
    uniform = torch.rand(_POOL_VALUES, generator=torch.Generator().manual_seed(0)) * 2 - 1
    pool_for = functools.cache(lambda in_features: _bfloat16_bytes(uniform / in_features**0.5))

    with (directory / "model.safetensors").open("wb") as file:
        file.write(_safetensors_header(shapes))
        for shape in shapes.values():
            if len(shape) == 1:
                file.write(_bfloat16_bytes(torch.ones(shape)))
            else:
                _write_from_pool(file, pool_for(shape[-1]), _BFLOAT16_BYTES * math.prod(shape))

    (directory / "config.json").write_text(json.dumps(fields))
    return directory


def save_tokenizer(vocab_size: int, directory: Path) -> None:
    """Saves a byte-level tokenizer of this size. Each token after the 256 bytes and the end token is a short word."""
    tokens = [_END_TOKEN, *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokens += [f"w{index}" for index in range(len(tokens), vocab_size)]
    tokenizer = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens([_END_TOKEN])
    tokenizer.save(str(directory / "tokenizer.json"))
    (directory / "tokenizer_config.json").write_text(json.dumps({"eos_token": _END_TOKEN}))


def _safetensors_header(shapes: dict[str, tuple[int, ...]]) -> bytes:
    """Returns what precedes the data of these tensors. The library's writer would need them all in memory."""
    entries = {}
    start = 0
    for name, shape in shapes.items():
        end = start + _BFLOAT16_BYTES * math.prod(shape)
        entries[name] = {"dtype": "BF16", "shape": shape, "data_offsets": (start, end)}
        start = end

    text = json.dumps(entries).encode()
    text += b" " * (-len(text) % 8)  # The data must be aligned.
    return len(text).to_bytes(8, "little") + text


def _write_from_pool(file: BinaryIO, pool: memoryview, size: int) -> None:
    """Writes `size` bytes of the pool. The position in the file decides the position in the pool."""
    end = file.tell() + size
    while remaining := end - file.tell():
        start = file.tell() % len(pool)
        file.write(pool[start : start + remaining])


def _bfloat16_bytes(values: torch.Tensor) -> memoryview:
    return values.bfloat16().view(torch.uint8).numpy().data

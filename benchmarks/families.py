"""Times decode steps of several model shapes on one core, against the time to read the weights that a token uses."""

import os
import random
import tempfile
from pathlib import Path
from typing import Any

from benchmarks.checkpoints import save_random
from benchmarks.engines import load_engine
from benchmarks.kernels import measure_decode
from benchmarks.report import print_machine
from pd.models.registry import parse_config

_SMALL = {"vocab_size": 151_936, "hidden_size": 1024, "tie_word_embeddings": True}
_QWEN3 = _SMALL | {"num_attention_heads": 16, "num_key_value_heads": 8, "head_dim": 128, "intermediate_size": 3072}
_EXPERTS = {"num_experts": 64, "num_experts_per_tok": 8, "moe_intermediate_size": 768}
_HYBRID = {"num_attention_heads": 8, "num_key_value_heads": 2, "intermediate_size": 3584, "linear_num_value_heads": 16}
SHAPES: dict[str, dict[str, Any]] = {
    "Qwen3-0.6B": _QWEN3 | {"model_type": "qwen3", "num_hidden_layers": 28},
    "Qwen3.5-0.8B": _SMALL | _HYBRID | {"model_type": "qwen3_5_text", "num_hidden_layers": 24, "vocab_size": 248_320},
    "8 of 64 experts": _QWEN3 | _EXPERTS | {"model_type": "qwen3_moe", "num_hidden_layers": 8},
}


def main() -> None:
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    print_machine("random weights")
    for name, fields in SHAPES.items():
        used = parse_config(fields | {"num_experts": fields.get("num_experts_per_tok")}).count_weights().parameters
        print(f"{name}: a token uses {used:,} of {parse_config(fields).count_weights().parameters:,} weights")
        with tempfile.TemporaryDirectory() as directory:
            engine = load_engine(model=str(save_random(fields, Path(directory))), cache_dir=Path(directory))
            measure_decode(engine, used, (32, 512), random.Random(0))


if __name__ == "__main__":
    main()

"""Times a model of Llama-3-8B's shape on one GPU, against that GPU's own limits.

It needs 24 GiB of GPU memory and 16 GiB of disk.
"""

import random
import tempfile
from collections.abc import Callable
from pathlib import Path
from statistics import median

import torch

from benchmarks import handoff
from benchmarks.checkpoints import save_random
from benchmarks.engines import load_engine
from benchmarks.kernels import prefill_flop, start
from benchmarks.limits import seconds
from benchmarks.report import print_result
from pd.core.engine import Engine
from pd.models.llama import LlamaConfig

FIELDS = {
    "model_type": "llama",
    "vocab_size": 128_256,
    "hidden_size": 4096,
    "intermediate_size": 14_336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 8192,
}
DECODE_CONTEXT = 512
PREFILL_TOKENS = 2048
ROUNDS = 7
STEPS_IN_A_ROUND = 32
_READ_BYTES = 2**31
_SQUARE = 8192


def best_seconds(work: Callable[[], object]) -> float:
    """Returns the shortest of five timings of GPU work, after one run to warm up."""

    def waited() -> None:
        work()
        torch.cuda.synchronize()

    waited()
    return min(seconds(waited) for _ in range(5))


def measure_decode(engine: Engine, config: LlamaConfig, rng: random.Random) -> None:
    """Times a decode step against the memory bandwidth, which is the faster of a sum and a copy (whose writes count
    too).
    """
    memory = torch.zeros(2, _READ_BYTES // 8, device="cuda")
    sequence = start(engine, DECODE_CONTEXT, rng)
    limits = []
    steps = []
    for _ in range(ROUNDS):
        limits.append(_READ_BYTES / min(best_seconds(memory.sum), best_seconds(lambda: memory[0].copy_(memory[1]))))
        engine.step()  # Overlap scheduling launched this step early, and it ended while the limit was measured.
        steps.append(seconds(lambda: [engine.step() for _ in range(STEPS_IN_A_ROUND)]) / STEPS_IN_A_ROUND)
    engine.abort(sequence)
    engine.step()

    rate = 2 * (config.count_weights().parameters - config.vocab_size * config.hidden_size) / median(steps)
    share = rate / max(limits)
    figures = f"{median(steps) * 1e3:.2f} ms; {rate / 1e9:,.0f} of {max(limits) / 1e9:,.0f} GB/s; {share:.0%}"
    print_result(f"decode step after a prompt of {DECODE_CONTEXT}", figures, "80%", share >= 0.8)


def measure_prefill(engine: Engine, config: LlamaConfig, rng: random.Random) -> None:
    """Times a prefill against the vendor's matmul on a large square matrix."""
    square = torch.randn(_SQUARE, _SQUARE, dtype=torch.bfloat16, device="cuda")
    limits = []
    prefills = []
    for _ in range(ROUNDS):
        limits.append(2 * _SQUARE**3 / best_seconds(lambda: square @ square.T))
        prefills.append(seconds(lambda: engine.abort(start(engine, PREFILL_TOKENS, rng))))

    rate = prefill_flop(config, PREFILL_TOKENS) / median(prefills)
    share = rate / max(limits)
    figures = f"{median(prefills) * 1e3:.1f} ms; {rate / 1e12:,.0f} of {max(limits) / 1e12:,.0f} TFLOP/s; {share:.0%}"
    print_result(f"prefill of {PREFILL_TOKENS} tokens", figures, "60%", share >= 0.6)


def main() -> None:
    if not torch.cuda.is_available():
        raise SystemExit(f"this benchmark needs a GPU, and torch {torch.__version__} sees none")
    print(f"{torch.cuda.get_device_name()}; random weights in bfloat16")
    handoff.measure()

    config = LlamaConfig.model_validate(FIELDS)
    rng = random.Random(0)
    with tempfile.TemporaryDirectory() as directory:
        model = str(save_random(FIELDS, Path(directory)))
        engine = load_engine(model, device="cuda", chunk_tokens=PREFILL_TOKENS)
    measure_decode(engine, config, rng)
    measure_prefill(engine, config, rng)


if __name__ == "__main__":
    main()

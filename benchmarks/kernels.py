"""Times engine steps on one core, in turns with the core's own limits on memory bandwidth and arithmetic."""

import os
import random
from statistics import median

from benchmarks.engines import load_engine, model_files
from benchmarks.limits import fastest_read, peak_multiply, seconds
from benchmarks.report import print_machine, print_result
from pd.backends.cpu.isa import best_isa
from pd.core.engine import Engine
from pd.core.sequence import Sequence
from pd.models.llama import LlamaConfig
from wire.messages import AttemptId, SamplingParams

DECODE_PROMPTS = 32, 512, 2048
PREFILL_PROMPTS = 512, 2048
PREFILL_ROUNDS = 7
DECODE_ROUNDS = 8
STEPS_IN_A_ROUND = 8


def start(engine: Engine, prompt_tokens: int, rng: random.Random) -> Sequence:
    """Submits a new random prompt, and steps the engine until its first token."""
    prompt = [rng.randrange(100, 40_000) for _ in range(prompt_tokens)]
    sequence = Sequence(AttemptId("benchmark", 0), prompt, prompt_tokens, SamplingParams(seed=0, max_tokens=1000))
    engine.submit(sequence)
    while sequence.num_generated_tokens == 0:
        engine.step()
    return sequence


def prefill_flop(config: LlamaConfig, tokens: int) -> int:
    """Counts a prefill's operations: the layers' matrices for each token, causal attention, and the LM head once."""
    table = config.vocab_size * config.hidden_size
    layers = config.count_weights().parameters - table * (1 if config.tie_word_embeddings else 2)
    attention = 2 * config.num_hidden_layers * config.num_attention_heads * config.head_dim
    return 2 * (layers * tokens + attention * tokens * (tokens + 1) // 2 + table)


def measure_decode(
    engine: Engine, weights: int, prompts: tuple[int, ...], rng: random.Random, kv_per_token: int = 0
) -> None:
    """Times decode steps after prompts of each length, against one read of as many bytes as a step must read.

    `weights` and `kv_per_token` count bfloat16 numbers.
    """
    for prompt_tokens in prompts:
        read = fastest_read(2 * (weights + kv_per_token * prompt_tokens))
        sequence = start(engine, prompt_tokens, rng)
        reads, steps = [], []
        for _ in range(DECODE_ROUNDS):
            reads += [seconds(read) for _ in range(STEPS_IN_A_ROUND)]
            steps += [seconds(engine.step) for _ in range(STEPS_IN_A_ROUND)]
        engine.abort(sequence)

        ratio = median(steps) / median(reads)
        limit = f"reading the weights{' and KV' if kv_per_token else ''} {median(reads) * 1e3:.1f} ms"
        figures = f"{median(steps) * 1e3:.1f} ms; {limit}; {ratio:.2f}x"
        print_result(f"decode step after a prompt of {prompt_tokens}", figures, "1.3x", ratio <= 1.3)


def measure_prefill(engine: Engine, config: LlamaConfig, prompt_tokens: int, rng: random.Random) -> None:
    """Times a prefill against the core's peak rate of multiply-adds."""
    multiply, multiply_flop = peak_multiply(best_isa())
    peaks, prefills = [], []
    for _ in range(PREFILL_ROUNDS):
        peaks.append(multiply_flop / seconds(multiply))
        prefills.append(seconds(lambda: engine.abort(start(engine, prompt_tokens, rng))))

    rate = prefill_flop(config, prompt_tokens) / median(prefills)
    share = rate / max(peaks)
    figures = f"{median(prefills) * 1e3:.0f} ms; {rate / 1e9:.0f} of {max(peaks) / 1e9:.0f} GFLOP/s; {share:.0%}"
    print_result(f"prefill of {prompt_tokens} tokens", figures, "60%", share >= 0.6)


def main() -> None:
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    config = LlamaConfig.model_validate(model_files().config())
    engine = load_engine()

    print_machine()
    rng = random.Random(0)
    kv_per_token = 2 * config.num_hidden_layers * config.num_key_value_heads * config.head_dim
    measure_decode(engine, config.count_weights().parameters, DECODE_PROMPTS, rng, kv_per_token)
    for prompt_tokens in PREFILL_PROMPTS:
        measure_prefill(engine, config, prompt_tokens, rng)


if __name__ == "__main__":
    main()

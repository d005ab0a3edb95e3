"""Measures perplexity with int8 weights and with an FP8 KV cache, on the prose of Python's language reference."""

import math
from pydoc_data.topics import topics
from statistics import fmean

from tokenizers import Tokenizer

from benchmarks.engines import load_engine, model_files
from benchmarks.report import print_machine, print_result
from pd.core.engine import Engine
from pd.core.sequence import Sequence
from wire.messages import AttemptId, SamplingParams

WINDOW_TOKENS = 512
WINDOWS = 16


def perplexity(engine: Engine, windows: list[list[int]]) -> float:
    logprobs = []
    for window in windows:
        sampling = SamplingParams(seed=0, max_tokens=1, prompt_logprobs=True)
        sequence = Sequence(AttemptId("benchmark", 0), list(window), len(window), sampling)
        engine.submit(sequence)
        while sequence.finish is None:
            engine.step()
        logprobs += [token.logprob for token in sequence.prompt_logprobs]
    return math.exp(-fmean(logprobs))


def main() -> None:
    text = " ".join(" ".join(topics.values()).split())
    tokens = Tokenizer.from_file(str(model_files().tokenizer())).encode(text).ids
    starts = range(0, len(tokens) - WINDOW_TOKENS, len(tokens) // WINDOWS)
    windows = [tokens[start : start + WINDOW_TOKENS] for start in starts][:WINDOWS]

    print_machine()
    unquantized = perplexity(load_engine(), windows)
    for name, engine in ("int8", load_engine(quantize="int8")), ("an FP8 cache", load_engine(kv_cache_dtype="fp8")):
        quantized = perplexity(engine, windows)
        added = quantized / unquantized - 1
        figures = f"{quantized:.3f}; in bfloat16 {unquantized:.3f}; {added:+.2%}"
        print_result(f"perplexity with {name}", figures, "+1%" if name == "int8" else "", added <= 0.01)


if __name__ == "__main__":
    main()

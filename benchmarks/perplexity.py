"""Perplexity with int8 weights against bfloat16, on the prose of Python's own language reference."""

import math
from pydoc_data.topics import topics
from statistics import fmean

from tokenizers import Tokenizer

from benchmarks.engines import load_engine, model_files
from benchmarks.report import print_machine, print_result
from pd.core.sequence import Sequence
from pd.engine import Engine
from wire.messages import AttemptId, Sampling

WINDOW_TOKENS = 512
WINDOWS = 16


def perplexity(engine: Engine, windows: list[list[int]]) -> float:
    logprobs = []
    for window in windows:
        sampling = Sampling(seed=0, max_tokens=1, score_prompt=True)
        sequence = Sequence(AttemptId("benchmark", 0), list(window), len(window), sampling)
        engine.submit(sequence)
        while sequence.finish is None:
            engine.step()
        logprobs += [token.logprob for token in sequence.prompt_scores]
    return math.exp(-fmean(logprobs))


def main() -> None:
    text = " ".join(" ".join(topics.values()).split())
    tokens = Tokenizer.from_file(str(model_files().tokenizer())).encode(text).ids
    starts = range(0, len(tokens) - WINDOW_TOKENS, len(tokens) // WINDOWS)
    windows = [tokens[start : start + WINDOW_TOKENS] for start in starts][:WINDOWS]

    print_machine()
    whole, rounded = (perplexity(load_engine(quantize=each), windows) for each in ("none", "int8"))
    added = rounded / whole - 1
    print_result("perplexity with int8", f"{rounded:.3f}; in bfloat16 {whole:.3f}; {added:+.2%}", "+1%", added <= 0.01)


if __name__ == "__main__":
    main()

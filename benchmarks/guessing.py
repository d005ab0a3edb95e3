"""What speculation costs open chat on one core, with one stream and with 16.

The engines take turns step by step, so a drift in the host's speed, which hides a few percent between whole clusters,
falls on all alike.
"""

import os
from collections import Counter

from tokenizers import Tokenizer

from benchmarks.engines import load_engine, model_files
from benchmarks.limits import seconds
from benchmarks.report import LARGER_MODEL, MODEL, print_machine, print_result
from benchmarks.tasks import CHATS
from pd.core.engine import Engine
from pd.core.sequence import Sequence
from wire.messages import AttemptId, SamplingParams

REPLY_TOKENS = 96
TARGET = 0.97


def start(engine: Engine, prompts: list[list[int]], salt: bytes) -> list[Sequence]:
    """Runs the prompts until each has a token."""
    sampling = SamplingParams(seed=0, temperature=0, max_tokens=REPLY_TOKENS)
    streams = [Sequence(AttemptId("benchmark", 0), list(prompt), len(prompt), sampling, salt) for prompt in prompts]
    for stream in streams:
        engine.submit(stream)
    while not all(stream.num_generated_tokens for stream in streams):
        engine.step()
    return streams


def compare(engines: dict[str, Engine], turns: list[list[list[int]]]) -> None:
    """The next step goes to the engine that has drawn the fewest tokens."""
    spent_s = dict.fromkeys(engines, 0.0)
    before = {name: Counter(engine.metrics().events) for name, engine in engines.items()}
    for number, prompts in enumerate(turns):
        streams = {name: start(engine, prompts, bytes([number, len(prompts)])) for name, engine in engines.items()}
        while drawn := {
            name: sum(stream.num_generated_tokens for stream in own)
            for name, own in streams.items()
            if any(stream.finish is None for stream in own)
        }:
            name = min(drawn, key=drawn.__getitem__)
            spent_s[name] += seconds(engines[name].step)

    for name in ("ngram", "draft"):
        events, ratio = Counter(engines[name].metrics().events) - before[name], spent_s["plain"] / spent_s[name]
        figures = f"{ratio:.3f}x; {events['speculation_accepted']} of {events['speculation_guesses']} guesses accepted"
        print_result(f"{len(turns[0])} at once: {name}", figures, f"{TARGET}x", ratio >= TARGET)


def main() -> None:
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    print_machine(LARGER_MODEL)
    tokenizer = Tokenizer.from_file(str(model_files().tokenizer()))
    prompts = [tokenizer.encode(f"<|im_start|>user\n{text}<|im_end|>\n<|im_start|>assistant\n").ids for text in CHATS]
    engines = {
        "plain": load_engine(LARGER_MODEL),
        "ngram": load_engine(LARGER_MODEL, speculate="ngram"),
        "draft": load_engine(LARGER_MODEL, speculate="draft", draft_model=MODEL),
    }
    compare(engines, [[prompt] for prompt in prompts[:8]])
    compare(engines, 3 * [prompts])


if __name__ == "__main__":
    main()

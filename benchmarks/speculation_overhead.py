"""Measures what speculative decoding costs on open-ended chat, on one core, with one sequence and with 16.

The engines take turns step by step, so a drift in the host's speed affects all of them alike. Between whole clusters
that drift hides differences of a few percent.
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
    """Submits the prompts, and steps the engine until each has its first token."""
    sampling = SamplingParams(seed=0, temperature=0, max_tokens=REPLY_TOKENS)
    sequences = [Sequence(AttemptId("benchmark", 0), list(prompt), len(prompt), sampling, salt) for prompt in prompts]
    for sequence in sequences:
        engine.submit(sequence)
    while not all(sequence.num_generated_tokens for sequence in sequences):
        engine.step()
    return sequences


def compare(engines: dict[str, Engine], turns: list[list[list[int]]]) -> None:
    """Times each engine on the same turns. The next step always goes to the engine that has generated the fewest
    tokens.
    """
    spent_s = dict.fromkeys(engines, 0.0)
    before = {name: Counter(engine.stats().events) for name, engine in engines.items()}
    for number, prompts in enumerate(turns):
        sequences = {name: start(engine, prompts, bytes([number, len(prompts)])) for name, engine in engines.items()}
        while num_generated := {
            name: sum(sequence.num_generated_tokens for sequence in own)
            for name, own in sequences.items()
            if any(sequence.finish is None for sequence in own)
        }:
            name = min(num_generated, key=num_generated.__getitem__)
            spent_s[name] += seconds(engines[name].step)

    for name in ("ngram", "draft"):
        events = Counter(engines[name].stats().events) - before[name]
        ratio = spent_s["plain"] / spent_s[name]
        figures = f"{ratio:.3f}x; {events['speculation_accepted']} of {events['speculation_guesses']} drafts accepted"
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

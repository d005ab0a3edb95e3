"""Prompt compression: speed, memory, and finding a planted fact, against the exact mode and plain truncation.

A text's first question is timed, with nothing cached. Its others find what they can in the caches.
"""

import argparse
import time
from collections import defaultdict
from dataclasses import dataclass, field
from statistics import fmean

from tokenizers import Tokenizer

from benchmarks.engines import decode_spec, model_files
from benchmarks.haystacks import Question, plant
from benchmarks.report import LARGER_MODEL, MODEL, print_machine, print_result
from pd.compression.selection import ChunkSelector
from pd.core.sequence import Sequence
from pd.node.features.compression import POOL_TOKENS, load_scorer
from pd.node.loading import load_builder
from pd.worker.memory_plan import PAGE_TOKENS, format_bytes
from wire.kv.layout import Layout
from wire.messages import AttemptId, SamplingParams

SHARES = (0.05, 0.1, 0.25)
REPLY_TOKENS = 8
SPEEDUP, ACCURACY = 1.5, 0.9


@dataclass
class Tally:
    first_token_s: list[float] = field(default_factory=list)
    tokens: list[int] = field(default_factory=list)
    found: list[bool] = field(default_factory=list)


class Trial:
    def __init__(self) -> None:
        builder = load_builder("decode", decode_spec(LARGER_MODEL), lambda text: None)
        self._engine = builder.build((), None).engine
        self._scorer = load_scorer(builder.worker, MODEL, lambda text: None)
        self._token_bytes = builder.worker.plan.layout.page_bytes / PAGE_TOKENS
        self._tallies: defaultdict[str, Tally] = defaultdict(Tally)
        self.tokenizer = Tokenizer.from_file(str(model_files().tokenizer()))

    def ask_about(self, questions: list[Question], text: str) -> None:
        for number, question in enumerate(questions):
            self._ask("exact", text, question, question.prompt, 0.0 if number == 0 else None)

        for number, question in enumerate(questions):
            began_at = time.monotonic()
            selection = self._score(question.prompt, text)
            scoring_s = time.monotonic() - began_at
            for share in SHARES:
                kept = [token for start, end in selection.runs(share) for token in question.prompt[start:end]]
                self._ask(f"compressed to {share:.0%}", text, question, kept, scoring_s if number == 0 else None)

        for share in SHARES:
            # Every question is cut at the same two places, so that they share a prefix.
            half = self._tallies[f"compressed to {share:.0%}"].tokens[-len(questions)] // 2
            for number, question in enumerate(questions):
                kept = question.prompt[:half] + question.prompt[len(questions[0].prompt) - half :]
                self._ask(f"truncated to {share:.0%}", text, question, kept, 0.0 if number == 0 else None)

    def report(self) -> None:
        exact = self._tallies["exact"]
        print(f"{'':<20}{'first token':>14}{'sooner':>9}{'tokens read':>14}{'KV':>12}{'facts found':>14}")
        for name, tally in self._tallies.items():
            first_s, tokens = fmean(tally.first_token_s), fmean(tally.tokens)
            speed = f"{first_s:>12.1f} s{fmean(exact.first_token_s) / first_s:>8.2f}x"
            memory = f"{tokens:>14,.0f}{format_bytes(int(tokens * self._token_bytes)):>12}"
            print(f"{name:<20}{speed}{memory}{f'{sum(tally.found)} of {len(tally.found)}':>14}")

        config = self._scorer.config
        pool = Layout(planes=config.planes("bfloat16"), page_tokens=POOL_TOKENS).page_bytes
        print_result(
            "the scorer's memory",
            f"weights {format_bytes(2 * config.count_weights().parameters)}, KV {format_bytes(pool)}",
        )
        for name, tally in self._tallies.items():
            if name.startswith("compressed"):
                speedup = fmean(exact.first_token_s) / fmean(tally.first_token_s)
                figures = f"{speedup:.2f}x; {sum(tally.found)} facts to the exact mode's {sum(exact.found)}"
                is_met = speedup >= SPEEDUP and sum(tally.found) >= ACCURACY * sum(exact.found)
                print_result(name, figures, f"{SPEEDUP}x at {ACCURACY:.0%} of its accuracy", is_met)

    def _score(self, prompt: list[int], text: str) -> ChunkSelector:
        selection = ChunkSelector(prompt)
        while selection.windows_left:
            *_, scores = self._scorer.score(selection.window(), text.encode())
            assert scores is not None
            selection.add_scores(scores)
        return selection

    def _ask(self, mode: str, text: str, question: Question, prompt: list[int], head_start_s: float | None) -> None:
        """It is timed if the time that has gone before it is given."""
        sampling, salt = SamplingParams(seed=0, temperature=0, max_tokens=REPLY_TOKENS), f"{mode} {text}".encode()
        sequence = Sequence(AttemptId("benchmark", 0), list(prompt), len(prompt), sampling, salt)
        tally, began_at = self._tallies[mode], time.monotonic()
        self._engine.submit(sequence)
        while not sequence.num_generated_tokens:
            self._engine.step()
        if head_start_s is not None:
            tally.first_token_s.append(head_start_s + time.monotonic() - began_at)

        while sequence.finish is None:
            self._engine.step()
        tally.tokens.append(len(prompt))
        tally.found.append(question.answer in self.tokenizer.decode(sequence.tokens[len(prompt) :]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--texts", type=int, default=2)
    parser.add_argument("--facts", type=int, default=6, help="in each text")
    parser.add_argument("--tokens", type=int, default=7000)
    options = parser.parse_args()

    print_machine(LARGER_MODEL)
    trial = Trial()
    for seed in range(options.texts):
        questions = plant(seed, options.tokens, options.facts, lambda text: trial.tokenizer.encode(text).ids)
        trial.ask_about(questions, f"text {seed}")
    trial.report()


if __name__ == "__main__":
    main()

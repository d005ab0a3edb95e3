"""Compares sparse KV with exact attention and with truncation, by facts found, speed and memory.

Each text is prefilled once, and its KV is copied into each mode's pool, as a prefill node would send it.
"""

import argparse
import time
from dataclasses import dataclass, field, replace
from statistics import fmean

from tokenizers import Tokenizer

from benchmarks.engines import load_node, model_files
from benchmarks.haystacks import Question, plant
from benchmarks.report import LARGER_MODEL, print_machine, print_result
from pd.core.sequence import Sequence
from pd.node.role import LoadedEngine
from pd.sparse_kv.scoring import SPARE_PAGES
from pd.worker.memory_plan import PAGE_TOKENS
from wire.kv.memory import HostBytes
from wire.messages import AttemptId, SamplingParams

SHARES = (4, 8, 16)  # Each budget is one part in so many of the text.
REPLY_TOKENS = 18  # enough for the words that begin a reply, and five digits
WARM_UP_TOKENS = 16  # By then all pages that are left out have been swapped out.
TIMED_TOKENS = 32
ATTEMPT = AttemptId("benchmark", 0)


@dataclass
class Reply:
    """One generated reply. Each token has its step's time, the pages that it attended to, and the pages held in the
    pool.
    """

    tokens: list[int] = field(default_factory=list)
    seconds: list[float] = field(default_factory=list)
    seen: list[int] = field(default_factory=list)
    held: list[int] = field(default_factory=list)


@dataclass
class Mode:
    """One way to run the model, with its results so far."""

    name: str
    node: LoadedEngine
    resident_tokens: int = 0
    truncated_to: int = 0
    found: int = 0
    timed: list[Reply] = field(default_factory=list)


def load_modes(tokens: int) -> list[Mode]:
    modes = [Mode("exact", exact := load_node(LARGER_MODEL))]
    for share in SHARES:
        budget = max(128, tokens // share // PAGE_TOKENS * PAGE_TOKENS)
        bounded = load_node(
            LARGER_MODEL, resident_tokens=budget, offload=True, offload_host_gib=0.5, offload_disk_gib=0
        )
        modes.append(Mode(f"resident {budget:,}", bounded, resident_tokens=budget))
        modes.append(Mode(f"truncated {budget:,}", exact, truncated_to=budget))
    return modes


def prefill(node: LoadedEngine, prompt: list[int]) -> Sequence:
    """Prefills all of the prompt but its last token. The caller must release the pages."""
    sequence = Sequence(ATTEMPT, prompt[:-1], len(prompt) - 1, None)
    node.engine.submit(sequence)
    while sequence.num_uncomputed_tokens:
        node.engine.step()
    return sequence


def hand_over(source: LoadedEngine, prompt: list[int], target: LoadedEngine, max_tokens: int) -> Sequence:
    """Prefills on `source`, copies the KV into `target`'s pool, and submits the sequence there."""
    sent = prefill(source, prompt)
    sequence = Sequence(
        ATTEMPT, list(prompt), len(prompt), SamplingParams(seed=0, temperature=0, max_tokens=max_tokens)
    )
    assert target.engine.allocate(sequence)
    assert isinstance(source.memory, HostBytes) and isinstance(target.memory, HostBytes)

    size = source.layout.page_bytes
    for here, there in list(zip(sent.pages, sequence.pages, strict=False))[sequence.num_hashed_pages :]:
        target.memory.bytes[there * size : (there + 1) * size] = source.memory.bytes[here * size : (here + 1) * size]
    sequence.num_computed_tokens = sent.num_computed_tokens
    source.engine.abort(sent)
    target.engine.submit(sequence)
    return sequence


def generate(source: LoadedEngine, prompt: list[int], mode: Mode, max_tokens: int) -> Reply:
    engine = mode.node.engine
    reply = Reply()
    sequence = hand_over(source, prompt, mode.node, max_tokens)
    while sequence.finish is None:
        began_at = time.perf_counter()
        step = engine.schedule()
        assert step is not None
        reply.seen.append(len(step.batch[0].pages))
        reply.held.append(engine.pool.held)
        step.execute()
        reply.tokens += [token.id for token in engine.commit(step)[0].tokens]
        reply.seconds.append(time.perf_counter() - began_at)

    assert not mode.resident_tokens or max(reply.seen[1:]) * PAGE_TOKENS <= mode.resident_tokens
    return reply


def truncate(questions: list[Question], tokens: int) -> list[Question]:
    """Keeps a head and a tail of equal length. All prompts are cut at the same places, so they still share a prefix."""
    tail = max(len(question.prompt) for question in questions) - tokens // 2
    return [replace(each, prompt=each.prompt[: tokens // 2] + each.prompt[tail:]) for each in questions]


def without_opening(question: Question, line_break: int) -> Question:
    """Removes the start of the reply from the prompt, so that those words are generated with sparse KV too."""
    return replace(question, prompt=question.prompt[: len(question.prompt) - question.prompt[::-1].index(line_break)])


def examine(source: LoadedEngine, mode: Mode, questions: list[Question], tokenizer: Tokenizer) -> None:
    """Asks each question in one mode. A reply's first token is sampled with all pages present, so no mode counts it."""
    questions = truncate(questions, mode.truncated_to) if mode.truncated_to else questions
    for question in questions:
        reply = generate(source, question.prompt, mode, REPLY_TOKENS).tokens
        mode.found += question.answer in tokenizer.decode(reply[1:])
    mode.timed.append(generate(source, questions[0].prompt, mode, WARM_UP_TOKENS + TIMED_TOKENS))


def print_table(modes: list[Mode], questions: int) -> None:
    page_mib = modes[0].node.layout.page_bytes / 2**20
    print(f"A page is {page_mib:.3f} MiB. The peak is at admission, and summaries lie outside the pool.\n")
    print(f"| Mode | Found of {questions} | ms a token | ms, first {WARM_UP_TOKENS} | Pages | Peak | Summaries, MiB |")
    print("|---" * 7 + "|")
    for mode in modes:
        token_s = fmean(seconds for reply in mode.timed for seconds in reply.seconds[WARM_UP_TOKENS:])
        first_s = fmean(sum(reply.seconds[:WARM_UP_TOKENS]) for reply in mode.timed)
        streaming = max(max(reply.held[WARM_UP_TOKENS:]) for reply in mode.timed)
        peak = max(reply.held[0] for reply in mode.timed)
        summaries = (peak + SPARE_PAGES) * page_mib / PAGE_TOKENS if mode.resident_tokens else 0  # as one token's KV
        figures = f"{1e3 * token_s:.1f} | {1e3 * first_s:,.0f} | {streaming} | {peak} | {summaries:.1f}"
        print(f"| {mode.name} | {mode.found} | {figures} |")

    exact, quarter = modes[0].found, modes[1].found
    print()
    print_result("facts found with a quarter of the pages", f"{quarter}; exact {exact}", "90%", quarter >= 0.9 * exact)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--texts", type=int, default=3)
    parser.add_argument("--facts", type=int, default=8)
    parser.add_argument("--tokens", type=int, default=7000)
    options = parser.parse_args()

    print_machine(LARGER_MODEL)
    tokenizer = Tokenizer.from_file(str(model_files().tokenizer()))
    modes = load_modes(options.tokens)
    for seed in range(options.texts):
        questions = plant(seed, options.tokens, options.facts, lambda text: tokenizer.encode(text).ids)
        questions = [without_opening(question, *tokenizer.encode("\n").ids) for question in questions]

        # Truncated texts go last, or they would push the whole one out of the cache.
        for mode in sorted(modes, key=lambda mode: mode.truncated_to):
            examine(modes[0].node, mode, questions, tokenizer)
    print_table(modes, options.texts * options.facts)


if __name__ == "__main__":
    main()

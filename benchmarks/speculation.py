"""Compares speculative with plain decoding, through real clusters that take turns. Other servers can take turns too.

python -m benchmarks.speculation llama=URL llama-ngram=URL
"""

import argparse
import asyncio
from contextlib import ExitStack

import aiohttp
import numpy as np

from benchmarks.cluster import count_events, serve
from benchmarks.report import LARGER_MODEL, MODEL, print_machine, print_result
from benchmarks.tasks import CHATS, EDITS
from pd.bench.client import PromptMessage, ServerProfile, TimedReply, connect, send

DRAFTERS = {
    "pd": [],
    "pd-ngram": ["--speculate", "ngram"],
    "pd-draft": ["--speculate", "draft", "--draft-model", MODEL],
}

# Each kind of work: its turns, each a list of prompts that run at once; a reply's most tokens; the least speed-up.
WORK = {
    "edits": ([[prompt] for prompt in EDITS], 256, 2.0),
    "chat": ([[prompt] for prompt in CHATS], 96, 0.97),
    "crowd": (10 * [CHATS], 32, 0.97),
    "crowd-edits": (6 * [(3 * EDITS)[:16]], 48, 0.97),
}


async def take_turn(
    http: aiohttp.ClientSession, server: ServerProfile, prompts: list[str], max_tokens: int
) -> list[TimedReply]:
    """Sends the prompts at once. They are first sent for one token, so that they are cached and start decoding
    together.
    """
    for limit in (1, max_tokens):
        replies = await asyncio.gather(*(send(http, server, (PromptMessage("user", text),), limit) for text in prompts))
        if error := next((reply.error for reply in replies if reply.error), None):
            raise SystemExit(f"{server.url}: {error}")
    return replies


async def compare(http: aiohttp.ClientSession, servers: dict[str, ServerProfile], name: str) -> None:
    """Prints each server's rate of tokens after the first, on one kind of work.

    A server labelled `NAME-X` is compared with the server `NAME`, with the standard error of the turns' ratios.
    """
    turns, max_tokens, target = WORK[name]
    tokens: dict[str, list[int]] = {label: [] for label in servers}
    seconds: dict[str, list[float]] = {label: [] for label in servers}
    texts: dict[str, list[str]] = {label: [] for label in servers}
    before = {label: await count_events(servers[label].url) for label in DRAFTERS if label in servers}

    for number, prompts in enumerate(turns):
        for label in list(servers)[:: -1 if number % 2 else 1]:
            replies = await take_turn(http, servers[label], prompts, max_tokens)
            tokens[label].append(sum((reply.output_tokens or 0) - 1 for reply in replies))
            began_at = min(reply.due_at + reply.token_times_s[0] for reply in replies)
            seconds[label].append(max(reply.ended_at or 0 for reply in replies) - began_at)
            texts[label] += [reply.text for reply in replies]

    rates = {label: sum(tokens[label]) / sum(seconds[label]) for label in servers}
    turn_rates = {label: np.divide(tokens[label], seconds[label]) for label in servers}
    for label, rate in rates.items():
        plain = label.partition("-")[0]
        ratio = rate / rates[plain]
        error = np.std(turn_rates[label] / turn_rates[plain], ddof=1) / np.sqrt(len(turns))
        same = sum(own == other for own, other in zip(texts[label], texts[plain], strict=True))
        figures = f"{rate:.1f} tokens/s; {ratio:.2f}x ± {error:.2f}; {same} of {len(texts[label])} replies the same"
        if label in before and label != plain:
            events = await count_events(servers[label].url) - before[label]
            figures += f"; {events['speculation_accepted']} of {events['speculation_guesses']} drafts accepted"
            print_result(f"{name}: {label}", figures, f"{target}x", ratio >= target)
        else:
            print_result(f"{name}: {label}", figures)


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peers", nargs="*", metavar="LABEL=URL", help="Each URL ends in /v1.")
    parser.add_argument("--only", nargs="+", choices=WORK, default=list(WORK))
    parser.add_argument("--drafters", nargs="*", choices=["ngram", "draft"], default=["ngram", "draft"])
    arguments = parser.parse_args()

    print_machine(LARGER_MODEL)
    with ExitStack() as clusters:
        labels = ["pd", *(f"pd-{drafter}" for drafter in arguments.drafters)]
        starts = {
            label: serve(*DRAFTERS[label], "--kv-tokens", "16384", model=LARGER_MODEL, threads=None) for label in labels
        }
        urls = {label: clusters.enter_context(start).url for label, start in starts.items()}
        urls |= dict(peer.split("=", 1) for peer in arguments.peers)
        servers = {label: ServerProfile(url, LARGER_MODEL, takes_ignore_eos=False) for label, url in urls.items()}
        async with connect() as http:
            for name in arguments.only:
                await compare(http, servers, name)


if __name__ == "__main__":
    asyncio.run(main())

"""Measures each optional feature alone and all together through real clusters, with the counters that show what acted.

Sixteen chats each have a document, and together they need over twice the KV pool. Each chat returns to have its
document quoted: first one after another, then four at once, and then all at once.
"""

import argparse
import asyncio
import random
import time
from collections import Counter
from statistics import median

import aiohttp

from benchmarks.cluster import count_events, serve
from benchmarks.haystacks import ramble
from benchmarks.report import LARGER_MODEL, MODEL, print_machine, print_result
from pd.bench.client import PromptMessage, ServerProfile, TimedReply, connect, send

FEATURE_FLAGS = {
    "speculation": ["--speculate", "ngram"],
    "offload": ["--offload"],
    "sparse-kv": ["--offload", "--resident-tokens", "256"],
    "compression": ["--compress-above", "512", "--compress-keep", "0.5", "--compress-model", MODEL],
}
SETUPS = {"none": [], **FEATURE_FLAGS, "all": [flag for flags in FEATURE_FLAGS.values() for flag in flags]}
COMMON = ["--kv-tokens", "4096", "--queue-timeout", "600"]
COUNTERS = ("speculation_accepted", "offload_restored_host", "residency_recalled", "compression_prompts")

REPLY_TOKENS = 48
CHATS_BY_CONCURRENCY = {1: [[0], [1], [2]], 4: [[3, 4, 5, 6]], 16: [list(range(16))]}  # the chats of each turn


async def visit(
    http: aiohttp.ClientSession, server: ServerProfile, chats: list[int], max_tokens: int
) -> list[TimedReply]:
    """Asks each of these chats, all at once, to quote its document."""
    texts = (" ".join(ramble(random.Random(chat), 48)) for chat in chats)
    prompts = (
        (PromptMessage("user", f"Here is a text.\n\n{text}\n\nRepeat that text word for word."),) for text in texts
    )
    replies = await asyncio.gather(*(send(http, server, prompt, max_tokens) for prompt in prompts))
    if error := next((reply.error for reply in replies if reply.error), None):
        raise SystemExit(error)
    return replies


async def measure(name: str, baseline: dict[int, float]) -> None:
    with serve(*COMMON, *SETUPS[name], model=LARGER_MODEL, threads=None) as cluster:
        async with connect() as http:
            server = ServerProfile(cluster.url, LARGER_MODEL)
            for chat in range(16):
                await visit(http, server, [chat], 1)

            for concurrency, turns in CHATS_BY_CONCURRENCY.items():
                before = await count_events(cluster.url)
                began_at = time.monotonic()
                replies = [reply for chats in turns for reply in await visit(http, server, chats, REPLY_TOKENS)]
                rate = len(replies) * REPLY_TOKENS / (time.monotonic() - began_at)
                ratio = rate / baseline.setdefault(concurrency, rate)
                events = await count_events(cluster.url) - before
                print_result(
                    f"{name}, {concurrency} at once", f"{rate:.1f} tokens/s; {ratio:.2f}x; {describe(replies, events)}"
                )


def describe(replies: list[TimedReply], events: Counter[str]) -> str:
    first_s = median(reply.token_times_s[0] for reply in replies)
    return f"TTFT {first_s:.2f} s; " + ", ".join(f"{name} {events[name]}" for name in COUNTERS)


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=SETUPS, default=list(SETUPS), help="Ratios are to the first.")
    print_machine(LARGER_MODEL)
    baseline: dict[int, float] = {}
    for name in parser.parse_args().only:
        await measure(name, baseline)


if __name__ == "__main__":
    asyncio.run(main())

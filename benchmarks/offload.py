"""Measures the TTFT of a returning chat whose KV comes from host memory or from disk, against recomputing it."""

import argparse
import asyncio
import json
import random
import tempfile
import time
import urllib.request
from statistics import median
from typing import Any

from benchmarks.cluster import Cluster, count_events, serve
from benchmarks.report import print_machine, print_result

CHATS = 5
POOLS_OF_WORK = 4
TURN_TOKENS = 16
TARGET = 5


def first_token(cluster: Cluster, prompt: list[int], salt: str = "chats") -> tuple[float, Any]:
    """Asks for one token, and returns the time that it took and its logprobs."""
    body = {"prompt": prompt, "max_tokens": 1, "ignore_eos": True, "seed": 0, "logprobs": 5, "cache_salt": salt}
    started = time.perf_counter()
    with urllib.request.urlopen(f"{cluster.url}/completions", json.dumps(body).encode(), timeout=300) as response:
        reply = json.load(response)
    return time.perf_counter() - started, reply["choices"][0]["logprobs"]


def measure(name: str, chat_tokens: int, *flags: str) -> None:
    """Runs two turns of each chat. The first times a prefill, and by the second the KV has been offloaded."""
    chats = [random.choices(range(100, 40_000), k=chat_tokens + TURN_TOKENS) for _ in range(CHATS)]
    with serve("--offload", "--kv-tokens", str(CHATS * chat_tokens // POOLS_OF_WORK), *flags) as cluster:
        computed = [first_token(cluster, chat[:chat_tokens]) for chat in chats]
        restored = [first_token(cluster, chat) for chat in chats]
        counts = asyncio.run(count_events(cluster.url))
        is_same = first_token(cluster, chats[0], salt="new")[1] == restored[0][1]

    fast_s, slow_s = (median(seconds for seconds, _ in each) for each in (restored, computed))
    figures = f"{fast_s * 1e3:.0f} ms; computed {slow_s * 1e3:.0f} ms; {slow_s / fast_s:.1f}x"
    print_result(f"TTFT of {chat_tokens:,} tokens, from {name}", figures, f"{TARGET}x", slow_s >= TARGET * fast_s)
    print_result("  the same logprobs as when computed", str(is_same), "True", is_same)
    print("  " + ", ".join(f"{event} {count:,}" for event, count in counts.items()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--chat-tokens", type=int, default=4000)
    chat_tokens = parser.parse_args().chat_tokens

    print_machine()
    random.seed(0)
    measure("host memory", chat_tokens, "--offload-host-gib", "1", "--offload-disk-gib", "0")
    with tempfile.TemporaryDirectory() as directory:
        measure("disk (warm page cache)", chat_tokens, "--offload-host-gib", "0", "--offload-dir", directory)


if __name__ == "__main__":
    main()

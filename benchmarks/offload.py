"""How much sooner a returning chat starts from host memory, and from the folder, than by being computed again."""

import argparse
import json
import random
import tempfile
import time
import urllib.request
from collections import Counter
from statistics import median
from typing import Any

from prometheus_client.parser import text_string_to_metric_families

from benchmarks.cluster import Cluster, serve
from benchmarks.report import print_machine, print_result

CHATS = 5
POOLS_OF_WORK = 4
TURN_TOKENS = 16
TARGET = 5


def get(url: str, body: dict[str, Any] | None = None) -> str:
    with urllib.request.urlopen(url, json.dumps(body).encode() if body else None, timeout=300) as response:
        return str(response.read().decode())


def first_token(cluster: Cluster, prompt: list[int], salt: str = "chats") -> tuple[float, Any]:
    """How long it took, and the token with its logprobs."""
    body = {"prompt": prompt, "max_tokens": 1, "ignore_eos": True, "seed": 0, "logprobs": 5, "cache_salt": salt}
    started = time.perf_counter()
    reply = json.loads(get(f"{cluster.url}/completions", body))
    return time.perf_counter() - started, reply["choices"][0]["logprobs"]


def events(cluster: Cluster) -> Counter[str]:
    """Summed over the nodes."""
    counts = Counter[str]()
    for node in json.loads(get(f"{cluster.url.removesuffix('/v1')}/pool_status"))["nodes"]:
        for family in text_string_to_metric_families(get(f"{node['url']}/metrics")):
            counts.update({each.labels["event"]: int(each.value) for each in family.samples if "event" in each.labels})
    return counts


def measure(name: str, chat_tokens: int, *flags: str) -> None:
    """The chats take turns, so each has left the pools when it returns. Its first turn gives the cost of computing."""
    chats = [random.choices(range(100, 40_000), k=chat_tokens + TURN_TOKENS) for _ in range(CHATS)]
    with serve("--offload", "--kv-tokens", str(CHATS * chat_tokens // POOLS_OF_WORK), *flags) as cluster:
        computed = [first_token(cluster, chat[:chat_tokens]) for chat in chats]
        restored = [first_token(cluster, chat) for chat in chats]
        counts = events(cluster)
        is_same = first_token(cluster, chats[0], salt="new")[1] == restored[0][1]

    fast_s, slow_s = (median(seconds for seconds, _ in each) for each in (restored, computed))
    figures = f"{fast_s * 1e3:.0f} ms; computed {slow_s * 1e3:.0f} ms; {slow_s / fast_s:.1f}x"
    print_result(f"first token of {chat_tokens:,}, from {name}", figures, f"{TARGET}x", slow_s >= TARGET * fast_s)
    print_result("  the same logprobs as when computed", str(is_same), "True", is_same)
    print("  " + ", ".join(f"{event} {count:,}" for event, count in counts.items()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--chat-tokens", type=int, default=4000)
    chat_tokens = parser.parse_args().chat_tokens

    print_machine()
    random.seed(0)
    measure("host memory", chat_tokens, "--offload-host-gib", "1", "--offload-disk-gib", "0")
    with tempfile.TemporaryDirectory() as folder:
        measure("the folder (warm)", chat_tokens, "--offload-host-gib", "0", "--offload-dir", folder)


if __name__ == "__main__":
    main()

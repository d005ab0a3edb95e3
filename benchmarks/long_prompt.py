"""Times a long prompt on a prefill node with one core, for MLA and DeltaNet, against another install of pd.

Each model has published layers with random weights, but few of them. A prefill node computes only the KV of a model's
last layer, so each has one more layer than it runs in full.
"""

import argparse
import asyncio
import os
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import psutil

from benchmarks.checkpoints import save_random, save_tokenizer
from benchmarks.cluster import Cluster, token_times
from benchmarks.families import SHAPES
from benchmarks.report import print_machine, print_result

CONTEXT = 8192
TOKENIZER_SIZE = 40_000
VOCAB_SIZE = 40_960
"""Smaller than the published ones. A prefill node computes no logits."""


class Case(NamedTuple):
    """A model's config fields, and how many times faster than the other install this one should be."""

    fields: dict[str, Any]
    least_speedup: float


# One whole MoE layer of DeepSeek-V2-Lite's sizes, which Moonlight-16B has too. At 4,096 tokens, absorbed attention is
# 32% of its multiply-adds, and 35% of those of a layer of DeepSeek-V3.
_DEEPSEEK = {
    "model_type": "deepseek_v3",
    "num_hidden_layers": 2,
    "mlp_layer_types": ["sparse", "dense"],
    "hidden_size": 2048,
    "intermediate_size": 10_944,
    "num_attention_heads": 16,
    "q_lora_rank": None,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "moe_intermediate_size": 1408,
    "n_routed_experts": 64,
    "n_shared_experts": 2,
    "num_experts_per_tok": 6,
    "n_group": 1,
    "topk_group": 1,
}
# Three layers of DeltaNet and one of attention, as in each four of the published model.
_QWEN = SHAPES["Qwen3.5-0.8B"] | {
    "num_hidden_layers": 5,
    "layer_types": 3 * ["linear_attention"] + 2 * ["full_attention"],
}
CASES = {"deepseek": Case(_DEEPSEEK, 1.5), "qwen3.5": Case(_QWEN, 1.0)}


class Timing(NamedTuple):
    ttft_s: float
    prefill_cpu_s: float


def save_model(fields: dict[str, Any], directory: Path) -> Path:
    directory.mkdir(parents=True, exist_ok=True)
    save_tokenizer(TOKENIZER_SIZE, directory)
    return save_random(fields | {"vocab_size": VOCAB_SIZE, "max_position_embeddings": CONTEXT}, directory)


@contextmanager
def serve(executable: Path, model: Path, flags: list[str]) -> Iterator[Cluster]:
    """Runs `pd serve` until the context ends. Its prefill node takes every prompt, and has a core to itself."""
    command = [str(executable), "serve", str(model), "--port", "0", "--device", "cpu", "--dtype", "bfloat16", *flags]
    command += ["--threads", "1", "--kv-tokens", str(CONTEXT), "--local-prefill-below", "0", "--log-level", "warning"]
    started = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        assert process.stdout is not None
        try:
            ready = next((line for line in process.stdout if "ready at" in line), None)
            if ready is None:
                sys.exit(f"{executable} ended before it was ready")
            url = ready.split()[-2].removesuffix(".")
            cluster = Cluster(url, psutil.Process(process.pid), time.perf_counter() - started)
            cluster.pin(max(os.sched_getaffinity(0)), min(os.sched_getaffinity(0)))
            yield cluster
        finally:
            process.terminate()


async def time_prompt(cluster: Cluster, prompt_tokens: int) -> Timing:
    [prefill_node] = (process for process in cluster.processes if "prefill_node" in process.cmdline())
    cpu_before_s = sum(prefill_node.cpu_times()[:2])
    started = time.perf_counter()
    arrivals = [arrival async for arrival in token_times(cluster, prompt_tokens, 1)]
    return Timing(arrivals[0] - started, sum(prefill_node.cpu_times()[:2]) - cpu_before_s)


def measure(name: str, clusters: dict[str, Cluster], prompt_tokens: int, rounds: int) -> None:
    """Sends the clusters one prompt each in turns, and compares each of them with the other install's."""
    timings = defaultdict(list)
    for cluster in clusters.values():  # The first long prompt also pays for the first touch of its memory.
        asyncio.run(time_prompt(cluster, prompt_tokens))
    for _ in range(rounds):
        for label, cluster in clusters.items():
            timings[label].append(asyncio.run(time_prompt(cluster, prompt_tokens)))

    medians = {}
    for label, results in timings.items():
        ttfts, cpu_times = zip(*results, strict=True)
        medians[label] = median(ttfts)
        spread = f"{min(ttfts):.2f} to {max(ttfts):.2f}"
        print_result(f"{name}, {label}", f"{medians[label]:.2f} s ({spread}), {median(cpu_times):.2f} processor s")
    if other_s := medians.pop("other", None):
        target = CASES[name].least_speedup
        for label, ttft_s in medians.items():
            speedup = other_s / ttft_s
            print_result(f"{name}, speedup of {label}", f"{speedup:.2f}", f"at least {target}", speedup >= target)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--against", type=Path, metavar="PD", help="the `pd` executable of another install")
    parser.add_argument("--shapes", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--tokens", type=int, default=4096)
    parser.add_argument("--chunk-tokens", type=int, nargs="+", default=[], help="also times this install with these")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--caches", type=Path, help="keeps the installs' cache directories here between runs")
    arguments = parser.parse_args()

    print_machine(f"a prompt of {arguments.tokens:,} tokens, and random weights")
    with tempfile.TemporaryDirectory() as scratch:
        caches = arguments.caches or Path(scratch)
        this = Path(sys.executable).with_name("pd")
        this_flags = ["--cache-dir", str(caches / "this")]
        installs = {"this": (this, this_flags)}
        for chunk_tokens in arguments.chunk_tokens:
            installs[f"this in chunks of {chunk_tokens}"] = this, [*this_flags, "--chunk-tokens", str(chunk_tokens)]
        if arguments.against:
            installs["other"] = arguments.against, ["--cache-dir", str(caches / "other")]

        for name in arguments.shapes:
            model = save_model(CASES[name].fields, caches / name)
            with ExitStack() as stack:
                clusters = {
                    label: stack.enter_context(serve(executable, model, flags))
                    for label, (executable, flags) in installs.items()
                }
                measure(name, clusters, arguments.tokens, arguments.rounds)


if __name__ == "__main__":
    main()

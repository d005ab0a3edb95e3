"""What a token costs the host, and whether that leaves a GPU waiting.

First, a real decode node serves a model too small to matter, against another install of pd. Then it runs on a simulated
GPU: one that takes no time, to compare short and long contexts, and one with an H100's step times.

The router and the clients have one core, and the decode node has the other.
"""

import argparse
import asyncio
import itertools
import os
import random
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, ExitStack
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any, NoReturn

import aiohttp
import numpy as np

from benchmarks.host_rig import VOCAB_SIZE, Install, Servers, save_model, start_servers, streaming, wait_for_tokens
from benchmarks.report import print_machine, print_result

STREAMS = 256
MEASURED_TOKENS = 200
"""How many tokens of each stream are measured."""

SHORT_CONTEXT = 100
LONG_CONTEXT = 10_000
SAMPLING = {"temperature": 0.8, "top_p": 0.9, "frequency_penalty": 0.2, "ignore_eos": True}
GRAMMAR: dict[str, Any] = {
    "structured_outputs": {"regex": "[a-z0-9 ]+!"},
    "logit_bias": {"1": -100},
    "ignore_eos": False,
}
"""The bias bans the exclamation mark, so that the reply goes on."""

BUSY_S = 8.0
ARRIVAL_TOKENS = 256
ARRIVAL_PAUSE_S = 0.05

TARGETS = {"decode node": 1 / 4, "router": 1 / 3}
FLAT = 1.15
LEAST_BUSY = 0.95

Start = Callable[[Install], AbstractContextManager[Servers]]


def random_prompt(tokens: int, seed: int) -> list[int]:
    return random.Random(seed).choices(range(1, VOCAB_SIZE), k=tokens)


def bodies(count: int, context: int = SHORT_CONTEXT, **fields: Any) -> list[dict[str, Any]]:
    """Returns requests with one prompt, so that they all start soon, and with seeds of their own."""
    prompt = random_prompt(context, 0)
    return [{"prompt": prompt, "seed": seed} | SAMPLING | fields for seed in range(count)]


async def token_seconds(servers: Servers, context: int) -> dict[str, float]:
    """Returns the seconds that a token takes: of each process's CPU, and on the clock."""
    async with streaming(servers, bodies(STREAMS, context)) as session:
        first = await wait_for_tokens(session)
        before = servers.cpu_s() | {"clock": time.monotonic()}
        last = await wait_for_tokens(session, first + STREAMS * MEASURED_TOKENS)
        after = servers.cpu_s() | {"clock": time.monotonic()}
    return {name: (after[name] - before[name]) / (last - first) for name in after}


async def send_prompts(session: aiohttp.ClientSession) -> NoReturn:
    """Sends one new prompt after another. The decode node prefills them itself, beside its streams."""
    seeds = itertools.count(time.monotonic_ns())
    while True:
        body = {"prompt": random_prompt(ARRIVAL_TOKENS, next(seeds)), "max_tokens": 4}
        async with session.post("/v1/completions", json=body, raise_for_status=True) as response:
            await response.read()
        await asyncio.sleep(ARRIVAL_PAUSE_S)


async def busy_share(servers: Servers, requests: list[dict[str, Any]], busy_file: Path, *, arrivals: bool) -> float:
    """Returns the share of time in which the simulated GPU computes."""
    async with streaming(servers, requests) as session, asyncio.TaskGroup() as group:
        sending = [group.create_task(send_prompts(session))] if arrivals else []
        started = time.monotonic()
        [before] = np.fromfile(busy_file)
        await asyncio.sleep(BUSY_S)
        [after] = np.fromfile(busy_file)
        elapsed_s = time.monotonic() - started
        for task in sending:
            task.cancel()
    return float(after - before) / elapsed_s


def print_micros(name: str, seconds: Iterable[float]) -> float:
    """Prints the median and the range of these times, and returns the median."""
    micros = [each * 1e6 for each in seconds]
    print_result(name, f"{median(micros):.1f} us ({min(micros):.1f} to {max(micros):.1f})")
    return median(micros)


def measure_installs(start: Start, installs: dict[str, Install], rounds: int) -> None:
    """Keeps all installs running, so that their turns follow each other closely on a host whose speed drifts."""
    results = defaultdict(list)
    with ExitStack() as stack:
        servers = {name: stack.enter_context(start(install)) for name, install in installs.items()}
        for _, name in itertools.product(range(rounds), installs):
            results[name].append(asyncio.run(token_seconds(servers[name], SHORT_CONTEXT)))

    for name, times in results.items():
        print_result(f"tokens a second, {name}", f"{1 / median(each['clock'] for each in times):,.0f}")
    for process, target in TARGETS.items():
        this, *other = [
            print_micros(f"the {process}'s CPU for a token, {name}", (each[process] for each in times))
            for name, times in results.items()
        ]
        if other:
            ratio = this / other[0]
            print_result(f"the {process}, this to other", f"{ratio:.2f}", f"at most {target:.2f}", ratio <= target)


def measure_contexts(start: Start, install: Install, rounds: int) -> None:
    results = defaultdict(list)
    with start(install) as servers:
        for _, context in itertools.product(range(rounds), (SHORT_CONTEXT, LONG_CONTEXT)):
            results[context].append(asyncio.run(token_seconds(servers, context))["decode node"])
    short, long = (print_micros(f"no kernels, after {context:,} tokens", times) for context, times in results.items())
    print_result("long to short", f"{long / short:.2f}", f"flat, within {FLAT}", long <= FLAT * short)


def measure_busy(start: Start, install: Install, busy_file: Path) -> None:
    half = STREAMS // 2
    loads = {
        "1 sequence": bodies(1),
        f"{STREAMS} sequences": bodies(STREAMS),
        "1 with a grammar": bodies(1, **GRAMMAR),
        f"{STREAMS}, half with grammars": bodies(half) + bodies(half, **GRAMMAR),
    }
    with start(install) as servers:
        for (name, requests), arrivals in itertools.product(loads.items(), (False, True)):
            share = asyncio.run(busy_share(servers, requests, busy_file, arrivals=arrivals))
            label = f"busy: {name}{', prompts' * arrivals}"
            print_result(label, f"{share:.1%}", f"at least {LEAST_BUSY:.0%}", share >= LEAST_BUSY)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--against", type=Path, metavar="PD", help="the `pd` executable of another install")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--caches", type=Path, help="keeps the installs' cache directories here between runs")
    arguments = parser.parse_args()

    print_machine("a model of one small layer")
    router_core, *_, node_core = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, {router_core})
    with tempfile.TemporaryDirectory() as scratch:
        model = save_model(Path(scratch, "model"))
        start = partial(start_servers, model=model, router_core=router_core, node_core=node_core)
        caches = arguments.caches or Path(scratch)
        this = Install(Path(sys.executable).with_name("pd"), caches / "this")
        others = {"other": Install(arguments.against, caches / "other")} if arguments.against else {}
        measure_installs(start, {"this": this} | others, arguments.rounds)

        busy_file = Path(scratch, "busy")
        simulated = (sys.executable, "-m", "benchmarks.simulated_gpu")
        measure_contexts(start, this._replace(node_command=(*simulated, "0", str(busy_file))), arguments.rounds)
        measure_busy(start, this._replace(node_command=(*simulated, "1", str(busy_file))), busy_file)


if __name__ == "__main__":
    main()

"""Measures real clusters on two cores from a client. Each node has a core, and the router shares the decode node's."""

import asyncio
import json
import os
import random
import subprocess
import sys
import time
from collections import Counter
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from statistics import median, quantiles

import aiohttp
import psutil

from benchmarks.report import MODEL, print_machine, print_result

LONG_PROMPT_TOKENS = 2048
HANDOFF_ROUNDS = 5
STREAMS = 4
STREAM_TOKENS = 600
IDLE_S = 20.0


@dataclass(frozen=True)
class Cluster:
    """A running `pd serve`, with the time that it took to become ready."""

    url: str
    process: psutil.Process
    start_s: float

    @property
    def processes(self) -> list[psutil.Process]:
        return [self.process, *self.process.children()]

    def pin(self, prefill_core: int, other_core: int) -> None:
        """Pins the prefill node's threads to one core, and those of all other processes to another."""
        for process in self.processes:
            core = prefill_core if "prefill_node" in process.cmdline() else other_core
            for thread in process.threads():
                os.sched_setaffinity(thread.id, {core})


@contextmanager
def serve(*flags: str, model: str = MODEL, threads: int | None = 1) -> Iterator[Cluster]:
    """Runs `pd serve` on the CPU with these flags until the context ends."""
    command = [str(Path(sys.executable).with_name("pd")), "serve", model, "--port", "0", "--device", "cpu"]
    command += [*flags, *(["--threads", str(threads)] if threads else [])]
    started = time.perf_counter()
    with subprocess.Popen([*command, "--log-level", "warning"], stdout=subprocess.PIPE, text=True) as process:
        assert process.stdout is not None
        try:
            ready = next(line for line in process.stdout if "ready at" in line)
            url = ready.split()[-2].removesuffix(".")
            yield Cluster(url, psutil.Process(process.pid), time.perf_counter() - started)
        finally:
            process.terminate()


async def count_events(url: str) -> Counter[str]:
    """Sums the features' counters over all nodes, once their next heartbeats have arrived."""
    await asyncio.sleep(1)
    async with aiohttp.request("GET", f"{url.removesuffix('/v1')}/pool_status", raise_for_status=True) as response:
        return sum((Counter(node["events"]) for node in (await response.json())["nodes"]), Counter())


async def token_times(cluster: Cluster, prompt_tokens: int, max_tokens: int) -> AsyncIterator[float]:
    """Sends a new random prompt, and yields the time at which each token of the reply arrives."""
    prompt = random.choices(range(100, 40_000), k=prompt_tokens)
    body = {"prompt": prompt, "max_tokens": max_tokens, "ignore_eos": True, "stream": True}
    async with aiohttp.request("POST", f"{cluster.url}/completions", json=body, raise_for_status=True) as response:
        async for line in response.content:
            if line.startswith(b"data: {"):
                assert "error" not in json.loads(line.removeprefix(b"data: ")), line
                yield time.perf_counter()


async def ttft_s(cluster: Cluster) -> float:
    started = time.perf_counter()
    [arrived] = [moment async for moment in token_times(cluster, LONG_PROMPT_TOKENS, 1)]
    return arrived - started


async def p99_itl_s(cluster: Cluster, disturbed: bool) -> float:
    """Returns the p99 ITL of requests that are already decoding, with or without long prompts arriving beside them."""
    running = asyncio.Barrier(STREAMS + 1)

    async def stream() -> list[float]:
        times = token_times(cluster, 32, STREAM_TOKENS)
        await anext(times)
        await running.wait()
        return [later - earlier for earlier, later in pairwise([moment async for moment in times])]

    async def disturb() -> None:
        await running.wait()
        while disturbed:
            await ttft_s(cluster)

    disturbing = asyncio.create_task(disturb())
    gaps = await asyncio.gather(*(stream() for _ in range(STREAMS)))
    disturbing.cancel()
    return quantiles([gap for each in gaps for gap in each], n=100)[-1]


def measure_idle(cluster: Cluster) -> None:
    """Measures the CPU time that a cluster takes while it has no requests."""

    def busy_s() -> float:
        threads = [thread for process in cluster.processes for thread in Path(f"/proc/{process.pid}/task").iterdir()]
        return sum(int((thread / "schedstat").read_text().split()[0]) for thread in threads) / 1e9

    before = busy_s()
    time.sleep(IDLE_S)
    share = (busy_s() - before) / IDLE_S
    print_result("idle, all four processes", f"{share:.2%} of a core", "1%", share < 0.01)


def measure_handoff(disaggregated: Cluster, aggregated: Cluster, transport: str) -> None:
    """Measures the TTFT that the KV transfer adds, against a decode node that prefills the prompt itself."""
    rounds = [[asyncio.run(ttft_s(cluster)) for cluster in (disaggregated, aggregated)] for _ in range(HANDOFF_ROUNDS)]
    remote, local = map(median, zip(*rounds, strict=True))
    added = median(first / second for first, second in rounds) - 1
    figures = f"{remote * 1e3:.0f} ms; with --prefill 0 {local * 1e3:.0f} ms; {added:+.1%}"
    print_result(f"TTFT of {LONG_PROMPT_TOKENS} tokens, over {transport}", figures, "+5%", added < 0.05)


def measure_itl(cluster: Cluster, name: str, target: str) -> None:
    calm, disturbed = (asyncio.run(p99_itl_s(cluster, disturbed)) for disturbed in (False, True))
    figures = f"{disturbed * 1e3:.1f} ms; undisturbed {calm * 1e3:.1f} ms; {disturbed / calm:.2f}x"
    print_result(f"p99 ITL of {STREAMS} streams, {name}", figures, target, disturbed <= 2 * calm)


def main() -> None:
    print_machine()
    random.seed(0)
    first_core, *_, last_core = sorted(os.sched_getaffinity(0))

    with serve("--prefill", "0") as aggregated, serve() as disaggregated, serve("--transport", "tcp") as over_tcp:
        print_result("ready, with caches warm", f"{disaggregated.start_s:.1f} s", "15 s", disaggregated.start_s < 15)
        measure_idle(disaggregated)

        os.sched_setaffinity(0, {last_core})
        aggregated.pin(first_core, first_core)
        for cluster, transport in ((disaggregated, "shm"), (over_tcp, "tcp")):
            cluster.pin(first_core, last_core)
            measure_handoff(cluster, aggregated, transport)
        measure_itl(disaggregated, "a core for each node", "2x")
        measure_itl(aggregated, "--prefill 0 on one core", "")


if __name__ == "__main__":
    main()

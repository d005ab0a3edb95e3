"""What one client's overload does to the others, at default settings and under a cap on memory.

Each load gets a new `pd serve` with a model too small to matter, and runs at its full size and at a tenth of it.
"""

import argparse
import asyncio
import json
import resource
import tempfile
import time
from collections import Counter
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from pathlib import Path

import aiohttp

from benchmarks.overload_rig import CONTEXT, MEMORY_CAP_BYTES, Connection, Server, post, save_model, serve, watching
from benchmarks.report import print_machine, print_result

MAX_QUEUE = 1024
MAX_GAP_S = 0.5
MAX_REFUSAL_S = 1.0
MAX_GROWTH_MB = 500
SETTLE_S = 5.0
STALL_WAIT_S = 180.0
FILE_LIMITS = (128, 400)
"""The soft and the hard limit on descriptors, for the row that has more connections than either."""


def counted(statuses: list[int]) -> str:
    return ", ".join(f"{count} x {status}" for status, count in sorted(Counter(statuses).items()))


async def prompt_lists(server: Server, scale: float) -> None:
    length = round(1024 * scale)

    async def send(number: int) -> tuple[int, float, int]:
        prompts = [f"List {number}, prompt {index}" for index in range(length)]
        started = time.perf_counter()
        async with aiohttp.request("POST", server.completions, json={"prompt": prompts, "max_tokens": 4}) as response:
            reply = await response.json()
        return response.status, time.perf_counter() - started, len(reply.get("choices", ()))

    with watching(server) as seen:
        replies = await asyncio.gather(*map(send, range(16)))
    refusal_s = max((seconds for status, seconds, _ in replies if status != 200), default=0)
    is_whole = all(choices == length for status, _, choices in replies if status == 200)
    print_result(f"16 lists of {length:,} prompts", counted([status for status, _, _ in replies]), "whole", is_whole)
    print_result("  a stream's longest gap", f"{seen.gap_s:.2f} s", f"< {MAX_GAP_S}", seen.gap_s < MAX_GAP_S)
    print_result("  slowest refusal", f"{refusal_s:.2f} s", f"< {MAX_REFUSAL_S}", refusal_s < MAX_REFUSAL_S)
    print_result("  longest queue", f"{seen.queued:,}", f"<= {MAX_QUEUE}", seen.queued <= MAX_QUEUE)


async def burst(server: Server, scale: float) -> None:
    """The replies are long, so the queue stays full. The requests that it admits hang up at the end."""
    count = round(2000 * scale)
    bodies = [post({"prompt": f"Request {index}", "max_tokens": 4000, "ignore_eos": True}) for index in range(count)]
    refusals: list[tuple[float, float]] = []

    async def send(body: bytes) -> None:
        async with Connection(server) as connection:
            connection.send(body)
            if await connection.status() == 429:
                refusals.append((time.perf_counter() - started, server.router_cpu_s() - cpu_before))

    cpu_before = server.router_cpu_s()
    started = time.perf_counter()
    _, waiting = await asyncio.wait([asyncio.create_task(send(body)) for body in bodies], timeout=15)
    for task in waiting:
        task.cancel()

    last_s, cpu_s = max(refusals, default=(float("inf"), float("inf")))
    print_result(f"{count:,} requests at once", f"{len(refusals):,} x 429")
    print_result("  last 429, from the first connect", f"{last_s:.2f} s", f"< {MAX_REFUSAL_S}", last_s < MAX_REFUSAL_S)
    print_result("  the router's CPU for each request", f"{cpu_s / count * 1e3:.2f} ms")


async def large_prompts(server: Server, count: int, size: int) -> None:
    """A prompt that fits the context is given up once it has its lease."""
    text = ("The quick brown fox jumps over the lazy dog, 12 times. " * (size // 50))[:size]
    bodies = [post({"prompt": f"{index} {text}", "max_tokens": 1, "stream": True}) for index in range(count)]

    async def send(body: bytes) -> int:
        async with Connection(server) as connection:
            connection.send(body)
            return await connection.status()

    with watching(server) as seen:
        statuses = await asyncio.gather(*map(send, bodies))
    await asyncio.sleep(SETTLE_S)
    print_result(f"{count} x {size / 1e6:g} MB of prompt", counted(statuses))
    figures = f"{seen.growth_mb:.0f} MB more, and {server.router_mb() - seen.before_mb:.0f} afterwards"
    print_result("  the router's memory", figures, f"< {MAX_GROWTH_MB}", seen.growth_mb < MAX_GROWTH_MB)
    print_result("  slowest small request", seen.small_requests(), "all pass", not seen.failures)


async def one_large_prompt(server: Server, scale: float) -> None:
    await large_prompts(server, 1, round(8e6 * scale))


async def twelve_large_prompts(server: Server, scale: float) -> None:
    await large_prompts(server, 12, round(3e6 * scale))


async def stalled_clients(server: Server, scale: float) -> None:
    """Each upload stops one byte short. As many connections send half a header, and as many send nothing."""
    count = round(200 * scale)
    upload = post({"prompt": "a" * 8_000_000})[:-1]

    async def stall(sent: bytes) -> None:
        async with Connection(server) as connection:
            connection.send(sent)
            await connection.closed()

    with watching(server) as seen:
        started = time.perf_counter()
        clients = [asyncio.create_task(stall(sent)) for sent in (upload, upload[:20], b"") for _ in range(count)]
        _, held = await asyncio.wait(clients, timeout=STALL_WAIT_S)
        waited_s = time.perf_counter() - started
    for task in held:
        task.cancel()

    title = f"{count} stalled uploads, {2 * count} other stalled clients"
    print_result(title, f"{len(held)} still open after {waited_s:.0f} s", "none", not held)
    is_bounded = seen.growth_mb < MAX_GROWTH_MB
    print_result("  the router's memory", f"{seen.growth_mb:.0f} MB more", f"< {MAX_GROWTH_MB}", is_bounded)
    print_result("  slowest small request", seen.small_requests(), "all pass", not seen.failures)


async def too_many_connections(server: Server, scale: float) -> None:
    count = round(5000 * scale)

    async def idle() -> None:
        async with Connection(server) as connection:
            await connection.closed()

    log_before = server.log.stat().st_size
    clients = [asyncio.create_task(idle()) for _ in range(count)]
    await asyncio.sleep(SETTLE_S)
    cpu_before = server.router_cpu_s()
    await asyncio.sleep(SETTLE_S)
    busy = (server.router_cpu_s() - cpu_before) / SETTLE_S

    started = time.perf_counter()
    try:
        async with asyncio.timeout(SETTLE_S), Connection(server) as connection:
            connection.send(b"GET /health HTTP/1.1\r\nHost: localhost\r\n\r\n")
            status = await connection.status()
    except TimeoutError:
        status = 0
    health_s = time.perf_counter() - started
    for task in clients:
        task.cancel()

    lines = server.log.read_bytes()[log_before:].count(b"\n")
    soft, _ = server.router.rlimit(resource.RLIMIT_NOFILE)
    title = f"{count:,} connections, {FILE_LIMITS[1]} descriptors"
    print_result(title, f"the soft limit is {soft}", "raised", soft == FILE_LIMITS[1])
    print_result("  /health", f"{status or 'no answer'} after {health_s:.2f} s", "200", status == 200)
    print_result("  log lines", f"{lines:,}", "1", lines == 1)
    print_result("  the router's share of a core", f"{busy:.0%}", "< 50%", busy < 0.5)


async def ambiguous_grammar(server: Server, scale: float) -> None:
    tokens = round(200 * scale)
    grammar = "root ::= e\ne ::= e e | [a-z ]"
    body = {"prompt": "Say", "max_tokens": tokens, "min_tokens": tokens, "seed": 0, "guided_grammar": grammar}

    with watching(server) as alone:
        await asyncio.sleep(SETTLE_S)
    with watching(server) as seen:
        started = time.perf_counter()
        async with Connection(server) as connection:
            connection.send(post(body))
            status = await connection.status()
        took_s = time.perf_counter() - started

    print_result(f"An ambiguous grammar, for {tokens} tokens", f"{status} after {took_s:.1f} s")
    print_result("  a stream's longest gap", f"{seen.gap_s:.2f} s", f"< {MAX_GAP_S}", seen.gap_s < MAX_GAP_S)
    print_result("  its speed, against running alone", f"{seen.tokens_per_s / alone.tokens_per_s:.2f}")


@dataclass(frozen=True)
class Row:
    run: Callable[[Server, float], Awaitable[None]]
    file_limits: tuple[int, int] | None = None
    flags_at_a_tenth: list[str] = field(default_factory=list)


ROWS = {
    "lists": Row(prompt_lists),
    "burst": Row(burst, flags_at_a_tenth=["--max-queue", str(MAX_QUEUE // 10)]),  # Else it would refuse nothing.
    "large": Row(one_large_prompt),
    "twelve": Row(twelve_large_prompts),
    "stalled": Row(stalled_clients),
    "connections": Row(too_many_connections, FILE_LIMITS),
    "grammar": Row(ambiguous_grammar),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=list(ROWS))
    parser.add_argument("--scales", nargs="+", type=float, choices=(1.0, 0.1), default=[1.0, 0.1])
    parser.add_argument("--pd", type=Path, help="another installation's pd command, to measure that one")
    options = parser.parse_args()

    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    print_machine(f"a tiny Llama with a context of {CONTEXT:,}")
    print(f"Each process may take {MEMORY_CAP_BYTES / 2**30:g} GiB more than it has at its start.")
    with tempfile.TemporaryDirectory() as directory:
        model = save_model(Path(directory))
        for name in options.rows:
            for scale in options.scales:
                row = ROWS[name]
                flags = [] if scale == 1 else row.flags_at_a_tenth
                with serve(options.pd, model, flags, row.file_limits) as server:
                    asyncio.run(_measure(row, server, scale))


async def _measure(row: Row, server: Server, scale: float) -> None:
    try:
        await row.run(server, scale)
    except (aiohttp.ClientError, json.JSONDecodeError) as error:
        print_result(row.run.__name__, f"the server failed: {error}", "it serves on", met=False)
    if server.has_lost_a_process():
        print_result("  a process of the cluster ended", "", "none does", met=False)


if __name__ == "__main__":
    main()

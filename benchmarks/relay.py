"""Measures a real router on one core. Its clients and its simulated nodes share the other core."""

import asyncio
import json
import os
import random
import re
import resource
import secrets
import subprocess
import sys
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from urllib.parse import urlsplit

import aiohttp
import psutil

from benchmarks.report import MODEL, print_machine, print_result
from benchmarks.simulated import MAX_REQUESTS, PAGE_TOKENS, ROUTER, TOKEN, Shared, SimulatedNode
from pd.checkpoint.files import ModelFiles
from pd.core.engine import SequenceOutput
from pd.core.page_pool import PagePool, pages_for
from pd.core.scheduler import Scheduler, TokenBudget
from pd.core.sequence import Sequence
from pd.files import cache_directory
from pd.models.registry import parse_config
from wire.control import ControlClient
from wire.messages import NodeStats, Role

STREAMS = 1000
OFFERED_TOKENS_PER_S = 25_000
WARM_UP_S = 2.0
RELAY_S = 10.0

CLIENTS = 32
REQUESTS = 1500
ROUNDS = 3
PREFIXES = 200
PREFIX_TOKENS = 384
SUFFIX_TOKENS = 128

POOL_PAGES = 4096
HEARTBEAT_S = 0.5
JOIN_WAIT_S = 30.0


@dataclass(frozen=True)
class Router:
    """A running `pd router`, with what a node needs to join it."""

    url: str
    control: str
    secret: str
    process: psutil.Process

    @property
    def cpu_s(self) -> float:
        """The CPU time of all the router's threads, in user space and in the kernel."""
        times = self.process.cpu_times()
        return times.user + times.system


class QuickNode(SimulatedNode):
    """A simulated node whose prefills take no time, and which generates a token every `step_s` without taking pages."""

    def __init__(self, role: Role, name: str, router: Router, shared: Shared, step_s: float) -> None:
        self.client = ControlClient(router.control, name, [router.secret], queue_while_down=True)
        self._scheduler = Scheduler(PagePool(POOL_PAGES, PAGE_TOKENS), TokenBudget(1, 1))
        self.is_paused = False
        self._step_s = step_s
        self._running: list[Sequence] = []
        self._has_work = asyncio.Event()
        super().__init__(role, name, self._scheduler.pool, shared, self.client.send)

    def stats(self) -> NodeStats:
        return NodeStats(requests=len(self.sequences), pages_held=self._scheduler.pool.held)

    def allocate(self, sequence: Sequence) -> bool:
        return self._scheduler.allocate(sequence)

    def abort(self, sequence: Sequence) -> None:
        self._running = [other for other in self._running if other is not sequence]
        self._scheduler.abort(sequence)

    def submit(self, sequence: Sequence) -> None:
        assert sequence.pages or self.allocate(sequence)
        sequence.num_computed_tokens = len(sequence.tokens)
        self._scheduler.submit(sequence)
        self._running.append(sequence)
        self._has_work.set()

    async def serve(self) -> None:
        await asyncio.gather(self._listen(), self._beat(), self._step())

    async def _listen(self) -> None:
        async for message in self.client.receive():
            self.membership.receive(ROUTER, message)

    async def _beat(self) -> None:
        while True:
            self.tick()
            await asyncio.sleep(HEARTBEAT_S)

    async def _step(self) -> None:
        while await self._has_work.wait():
            due_at = time.monotonic()
            while self._running:
                decoding = [sequence for sequence in self._running if sequence.sampling and not self.is_paused]
                for sequence in decoding:
                    sequence.tokens.append(TOKEN.id)
                self.on_step([SequenceOutput(sequence, (TOKEN,)) for sequence in decoding])
                due_at += self._step_s
                await asyncio.sleep(due_at - time.monotonic())
            self._has_work.clear()


@contextmanager
def start_router(core: int) -> Iterator[Router]:
    secret = secrets.token_hex()
    command = [str(Path(sys.executable).with_name("pd")), "router", MODEL, "--port", "0", "--control-port", "0"]
    with subprocess.Popen(
        [*command, "--log-level", "error"],
        env=os.environ | {"PD_SECRET": secret},
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: os.sched_setaffinity(0, {core}),
    ) as process:
        assert process.stderr is not None
        try:
            line = process.stderr.readline()
            ready = re.search(r"listening on (\S+); nodes join at (\S+)", line)
            assert ready, line
            yield Router(ready[1], ready[2], secret, psutil.Process(process.pid))
        finally:
            process.kill()


@asynccontextmanager
async def cluster(router: Router, sizes: dict[Role, int], step_s: float) -> AsyncIterator[list[QuickNode]]:
    """Joins simulated nodes of each role to the router until the context ends."""
    shared = Shared(parse_config(ModelFiles(MODEL, cache_directory(None), None).config()).digest(), {})
    names = {f"{role}-{index}": role for role, count in sizes.items() for index in range(count)}
    nodes = [QuickNode(role, name, router, shared, step_s) for name, role in names.items()]

    async with asyncio.TaskGroup() as group:
        tasks = [group.create_task(node.serve()) for node in nodes]
        async with asyncio.timeout(JOIN_WAIT_S):
            while not all(node.membership.has_joined for node in nodes):  # noqa: ASYNC110
                await asyncio.sleep(0.05)
        yield nodes
        for task in tasks:
            task.cancel()
    for node in nodes:
        node.client.close()


class Stream(asyncio.Protocol):
    """A bare HTTP client that counts a chat's events. aiohttp's client would need more than its one core."""

    def __init__(self) -> None:
        self.events = 0
        self.has_begun = asyncio.Event()
        self._body = json.dumps({"messages": [{"role": "user", "content": "Count to a million."}], "stream": True})

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        assert isinstance(transport, asyncio.Transport)
        head = f"POST /v1/chat/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(self._body)}"
        transport.write(f"{head}\r\n\r\n{self._body}".encode())

    def data_received(self, data: bytes) -> None:
        self.events += data.count(b'"delta":{"content":')
        self.has_begun.set()


async def measure_tokens(router: Router) -> None:
    """Measures how many tokens a second the router relays to many streaming clients."""
    loop = asyncio.get_running_loop()
    address = urlsplit(router.url)
    streams: list[Stream] = []
    sizes: dict[Role, int] = {"decode": pages_for(STREAMS, MAX_REQUESTS["decode"])}

    async with cluster(router, sizes, STREAMS / OFFERED_TOKENS_PER_S) as nodes, AsyncExitStack() as connections:
        for node in nodes:
            node.is_paused = True
        for _ in range(STREAMS):
            connection, stream = await loop.create_connection(Stream, "127.0.0.1", address.port or 0)
            connections.callback(connection.abort)
            streams.append(stream)
            await stream.has_begun.wait()
        for node in nodes:
            node.is_paused = False
        await asyncio.sleep(WARM_UP_S)

        before = [stream.events for stream in streams]
        started = time.monotonic()
        cpu_before = router.cpu_s
        await asyncio.sleep(RELAY_S)
        gained = [stream.events - earlier for stream, earlier in zip(streams, before, strict=True)]
        tokens = sum(gained)
        wall_s = time.monotonic() - started
        cpu_s = router.cpu_s - cpu_before
    assert min(gained) > 0, "a stream stood still"

    figures = f"{tokens / wall_s:,.0f} a second, of {OFFERED_TOKENS_PER_S:,} offered"
    print_result(f"tokens relayed over {STREAMS:,} streams", figures, "20,000", tokens / wall_s >= 20_000)
    figures = f"{tokens / cpu_s:,.0f}; the router was {cpu_s / wall_s:.0%} busy"
    print_result("  for a second of the router's CPU", figures, "20,000", tokens / cpu_s >= 20_000)


async def request_cpu_s(router: Router, nodes: int) -> float:
    """Returns the router's CPU time for each request, including the heartbeats that pass meanwhile."""
    rng = random.Random(0)
    prefixes = [rng.choices(range(1000, 5000), k=PREFIX_TOKENS) for _ in range(PREFIXES)]
    prompts = (rng.choice(prefixes) + rng.choices(range(1000, 5000), k=SUFFIX_TOKENS) for _ in range(REQUESTS))
    bodies = iter([json.dumps({"prompt": prompt, "max_tokens": 1, "stream": True}) for prompt in prompts])

    async def client(session: aiohttp.ClientSession) -> None:
        for body in bodies:
            async with session.post("/v1/completions", data=body) as response:
                assert b'"finish_reason":"length"' in await response.read()

    sizes: dict[Role, int] = {"prefill": nodes // 2, "decode": nodes // 2}
    async with cluster(router, sizes, step_s=0), aiohttp.ClientSession(router.url, raise_for_status=True) as session:
        before = router.cpu_s
        await asyncio.gather(*(client(session) for _ in range(CLIENTS)))
        return (router.cpu_s - before) / REQUESTS


def measure_requests(core: int) -> None:
    def once(nodes: int) -> float:
        with start_router(core) as router:
            return asyncio.run(request_cpu_s(router, nodes))

    few, many = map(median, zip(*((once(10), once(100)) for _ in range(ROUNDS)), strict=True))
    figures = f"{few * 1e3:.2f} ms with 10 nodes; {many * 1e3:.2f} ms with 100; {many / few:.2f}x"
    print_result("the router's CPU for a request", figures, "flat, within 1.25x", many <= 1.25 * few)


def main() -> None:
    print_machine()
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    router_core, *_, other_core = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, {other_core})

    with start_router(router_core) as router:
        asyncio.run(measure_tokens(router))
    measure_requests(router_core)


if __name__ == "__main__":
    main()

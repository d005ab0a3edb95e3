"""The parts of the overload benchmark: a capped server, cheap clients, and a bystander that the overload may hurt."""

import asyncio
import contextlib
import http.client
import json
import multiprocessing
import re
import resource
import shutil
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import pairwise
from multiprocessing.connection import Connection as Pipe
from pathlib import Path
from typing import Any, Self

import psutil

from benchmarks.report import MODEL
from pd.checkpoint.files import ModelFiles
from pd.files import cache_directory

CONTEXT = 131_072
MEMORY_CAP_BYTES = 2**30
START_WAIT_S = 600.0
POLL_S = 0.1

_TINY = {
    "model_type": "llama",
    "vocab_size": 49152,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "max_position_embeddings": CONTEXT,
    "tie_word_embeddings": True,
}


def save_model(directory: Path) -> Path:
    """Saves random weights with a real tokenizer. Another process makes them, so that this one holds no torch."""
    maker = multiprocessing.get_context("spawn").Process(target=_save_weights, args=(directory,))
    maker.start()
    maker.join()
    files = ModelFiles(MODEL, cache_directory(None))
    files.tokenizer()
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(files.directory / name, directory / name)
    return directory


def _save_weights(directory: Path) -> None:
    from benchmarks.checkpoints import save_random

    save_random(_TINY, directory)


@dataclass(frozen=True)
class Server:
    port: int
    processes: list[psutil.Process]
    router: psutil.Process
    log: Path

    @property
    def completions(self) -> str:
        return f"http://127.0.0.1:{self.port}/v1/completions"

    def router_mb(self) -> float:
        """Returns the resident memory of the router and of any helpers that it has started."""
        total = 0
        with contextlib.suppress(psutil.Error):
            for process in (self.router, *self.router.children(recursive=True)):
                total += process.memory_info().rss
        return total / 1e6

    def router_cpu_s(self) -> float:
        times = self.router.cpu_times()
        return times.user + times.system

    def has_lost_a_process(self) -> bool:
        return not all(process.is_running() for process in self.processes)


@contextlib.contextmanager
def serve(pd: Path | None, model: Path, flags: list[str], file_limits: tuple[int, int] | None) -> Iterator[Server]:
    def limit_files() -> None:
        if file_limits is not None:
            resource.setrlimit(resource.RLIMIT_NOFILE, file_limits)

    command = [str(pd or Path(sys.executable).with_name("pd")), "serve", str(model), "--port", "0", *flags]
    log = model / "serve.log"
    with log.open("w") as out, subprocess.Popen(command, stdout=out, stderr=out, preexec_fn=limit_files) as process:
        try:
            port = _wait_for_port(process, log)
            children = psutil.Process(process.pid).children()
            for child in children:
                cap = child.memory_info().data + MEMORY_CAP_BYTES
                child.rlimit(resource.RLIMIT_DATA, (cap, cap))
            yield Server(port, children, next(child for child in children if "router" in child.cmdline()), log)
        finally:
            process.kill()


def _wait_for_port(process: subprocess.Popen[bytes], log: Path) -> int:
    deadline = time.monotonic() + START_WAIT_S
    while not (match := re.search(r"ready at \S+:(\d+)/v1", log.read_text())):
        if process.poll() is not None or time.monotonic() > deadline:
            raise RuntimeError(f"pd serve did not start:\n{log.read_text()}")
        time.sleep(POLL_S)
    return int(match[1])


def post(fields: dict[str, Any]) -> bytes:
    body = json.dumps(fields).encode()
    headers = f"Host: localhost\r\nContent-Type: application/json\r\nContent-Length: {len(body)}"
    return f"POST /v1/completions HTTP/1.1\r\n{headers}\r\n\r\n".encode() + body


class Connection:
    """A bare socket. Thousands of these cost the cores that they share with the server very little."""

    def __init__(self, server: Server) -> None:
        self._port = server.port
        self._loop = asyncio.get_running_loop()
        self._socket = socket.socket()
        self._socket.setblocking(False)
        self._sending: asyncio.Task[None] | None = None

    async def __aenter__(self) -> Self:
        with contextlib.suppress(ConnectionError):  # The first read then reports it.
            await self._loop.sock_connect(self._socket, ("127.0.0.1", self._port))
        return self

    async def __aexit__(self, *_: object) -> None:
        if self._sending is not None:
            self._sending.cancel()
            await asyncio.gather(self._sending, return_exceptions=True)
        self._socket.close()

    def send(self, data: bytes) -> None:
        """Sends in the background, since a server may answer or hang up before it has read everything."""
        self._sending = asyncio.create_task(self._loop.sock_sendall(self._socket, data))

    async def status(self) -> int:
        """Returns the reply's status, or 0 if the server hangs up without one."""
        start = await self._receive()
        return int(start.split()[1]) if start else 0

    async def closed(self) -> None:
        while await self._receive():
            pass

    async def _receive(self) -> bytes:
        try:
            return await self._loop.sock_recv(self._socket, 4096)
        except OSError:
            return b""


@dataclass
class Seen:
    """What a bystander saw: one running stream, and one small request after another."""

    before_mb: float
    growth_mb: float = 0
    queued: int = 0
    gap_s: float = 0
    tokens_per_s: float = 0
    slowest_s: float = 0
    requests: int = 0
    failures: int = 0

    def small_requests(self) -> str:
        return f"{self.slowest_s:.2f} s; {self.failures} of {self.requests} failed"


@contextlib.contextmanager
def watching(server: Server) -> Iterator[Seen]:
    """Runs the bystander in its own process, which the load's clients cannot delay. The result is filled at the end."""
    seen = Seen(server.router_mb())
    ours, theirs = multiprocessing.Pipe()
    process = multiprocessing.get_context("fork").Process(target=_Bystander(server, seen).run, args=(theirs,))
    process.start()
    theirs.close()
    try:
        ours.recv()
        yield seen
        ours.send("stop")
        vars(seen).update(vars(ours.recv()))
    finally:
        process.kill()
        process.join()


class _Bystander:
    def __init__(self, server: Server, seen: Seen) -> None:
        self._server = server
        self._seen = seen
        self._token_times: list[float] = []
        self._asked_at = time.perf_counter()

    def run(self, pipe: Pipe) -> None:
        threading.Thread(target=self._stream, daemon=True).start()
        while not self._token_times:
            time.sleep(POLL_S)
        for job in (self._ask, self._read_queue, self._read_memory):
            threading.Thread(target=self._repeat, args=(job,), daemon=True).start()
        pipe.send("running")

        pipe.recv()
        now = time.perf_counter()
        times = [*self._token_times, now]
        self._seen.gap_s = max(later - earlier for earlier, later in pairwise(times))
        self._seen.tokens_per_s = len(times) / (now - times[0])
        self._seen.slowest_s = max(self._seen.slowest_s, now - self._asked_at - POLL_S)
        pipe.send(self._seen)

    @staticmethod
    def _repeat(job: Callable[[], None]) -> None:
        while True:
            job()
            time.sleep(POLL_S)

    def _request(self, path: str, fields: dict[str, Any] | None = None) -> http.client.HTTPResponse:
        connection = http.client.HTTPConnection("127.0.0.1", self._server.port)
        if fields is None:
            connection.request("GET", path)
        else:
            connection.request("POST", path, json.dumps(fields))
        return connection.getresponse()

    def _stream(self) -> None:
        fields = {"prompt": "Bystander", "max_tokens": CONTEXT // 2, "ignore_eos": True, "stream": True}
        for line in self._request("/v1/completions", fields):
            if line.startswith(b"data: {"):
                self._token_times.append(time.perf_counter())

    def _ask(self) -> None:
        self._asked_at = time.perf_counter()
        try:
            status = self._request("/v1/completions", {"prompt": "Hello", "max_tokens": 1}).status
        except (OSError, http.client.HTTPException):
            status = 0
        self._seen.slowest_s = max(self._seen.slowest_s, time.perf_counter() - self._asked_at)
        self._seen.requests += 1
        self._seen.failures += status != 200

    def _read_queue(self) -> None:
        with contextlib.suppress(OSError, http.client.HTTPException):
            self._seen.queued = max(self._seen.queued, json.load(self._request("/pool_status"))["queued"])

    def _read_memory(self) -> None:
        self._seen.growth_mb = max(self._seen.growth_mb, self._server.router_mb() - self._seen.before_mb)

"""The parts of the host benchmark: a model too small to matter, a router with a decode node, and cheap clients."""

import asyncio
import json
import os
import re
import secrets
import subprocess
from collections.abc import AsyncIterator, Iterator
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import aiohttp
import psutil
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from benchmarks.checkpoints import save_random

VOCAB_SIZE = 512
CONTEXT = 32_768
MAX_SEQUENCES = 272
WAIT_S = 600.0
POLL_S = 0.2

_TINY = {
    "model_type": "llama",
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
    "num_key_value_heads": 1,
    "max_position_embeddings": CONTEXT,
    "eos_token_id": 0,
}


class Install(NamedTuple):
    """How to start one version of pd."""

    executable: Path
    cache: Path
    node_command: tuple[str, ...] = ()  # runs in place of `pd decode`


class Servers(NamedTuple):
    """A running router and its decode node."""

    port: int
    processes: dict[str, psutil.Process]

    def cpu_s(self) -> dict[str, float]:
        """Returns the CPU time of all the threads of each process, in user space and in the kernel."""
        return {name: sum(process.cpu_times()[:2]) for name, process in self.processes.items()}


def save_model(directory: Path) -> Path:
    """Saves random weights, and a tokenizer that has every byte and some short words."""
    directory.mkdir()
    pieces = ["</s>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    pieces += [f"\u0120w{token}" for token in range(len(pieces), VOCAB_SIZE)]
    tokenizer = Tokenizer(models.BPE({piece: token for token, piece in enumerate(pieces)}, []))
    tokenizer.add_special_tokens(["</s>"])
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.save(str(directory / "tokenizer.json"))
    return save_random(_TINY, directory)


@contextmanager
def start_servers(install: Install, model: Path, router_core: int, node_core: int) -> Iterator[Servers]:
    common = {"MODEL": model, "CACHE_DIR": install.cache, "SECRET": secrets.token_hex(), "LOG_LEVEL": "error"}
    command = [str(install.executable), "router", "--port", "0", "--control-port", "0"]
    with _run_on_core(command, common, router_core, subprocess.PIPE) as router:
        assert router.stderr is not None
        line = router.stderr.readline()
        ready = re.search(r"listening on \S+:(\d+); nodes join at (\S+)", line)
        assert ready, line

        own = {"ROUTER": ready[2], "DEVICE": "cpu", "THREADS": 1, "MAX_SEQUENCES": MAX_SEQUENCES, "KV_TOKENS": 2**21}
        own |= {"CHUNK_TOKENS": 2048, "SHARED_CHUNK_TOKENS": 512}
        command = list(install.node_command or (str(install.executable), "decode"))
        with _run_on_core(command, common | own, node_core, None) as node:
            processes = {"decode node": psutil.Process(node.pid), "router": psutil.Process(router.pid)}
            yield Servers(int(ready[1]), processes)


@asynccontextmanager
async def streaming(servers: Servers, bodies: list[dict[str, Any]]) -> AsyncIterator[aiohttp.ClientSession]:
    """Keeps a completion streaming for each body, and enters the context once all of them have tokens."""
    loop = asyncio.get_running_loop()
    async with AsyncExitStack() as stack, asyncio.timeout(WAIT_S):
        session = await stack.enter_async_context(aiohttp.ClientSession(f"http://127.0.0.1:{servers.port}"))
        await _wait_until_idle(session, servers.processes["decode node"])
        streams = []
        for body in bodies:
            connection, stream = await loop.create_connection(partial(_Stream, body), "127.0.0.1", servers.port)
            stack.callback(connection.abort)
            streams.append(stream)
        for stream in streams:
            await stream.has_tokens.wait()
        yield session
        assert not any(stream.has_ended for stream in streams), "a stream ended while it was measured"


async def wait_for_tokens(session: aiohttp.ClientSession, count: float = 0) -> float:
    """Waits until the router has relayed at least this many tokens, and returns how many it has."""
    while True:
        async with session.get("/metrics") as response:
            found = re.search(r'pd_tokens_total\{kind="generated"\} (\S+)', await response.text())
        assert found
        if float(found[1]) >= count:
            return float(found[1])
        await asyncio.sleep(POLL_S)


class _Stream(asyncio.Protocol):
    """A bare HTTP client that asks for a long completion, and discards it."""

    def __init__(self, body: dict[str, Any]) -> None:
        self.has_tokens = asyncio.Event()
        self.has_ended = False
        self._body = json.dumps(body | {"max_tokens": CONTEXT // 2, "stream": True})

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        assert isinstance(transport, asyncio.Transport)
        head = f"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(self._body)}"
        transport.write(f"{head}\r\n\r\n{self._body}".encode())

    def data_received(self, data: bytes) -> None:
        if not self.has_tokens.is_set() and (b"data: " in data or b'"error"' in data):
            self.has_tokens.set()
        self.has_ended |= b"[DONE]" in data or b'"error"' in data


@contextmanager
def _run_on_core(
    command: list[str], settings: dict[str, Any], core: int, stderr: int | None
) -> Iterator[subprocess.Popen[str]]:
    with subprocess.Popen(
        command,
        env=os.environ | {f"PD_{name}": str(value) for name, value in settings.items()},
        stderr=stderr,
        text=True,
        preexec_fn=partial(os.sched_setaffinity, 0, {core}),
    ) as process:
        try:
            yield process
        finally:
            process.kill()


async def _wait_until_idle(session: aiohttp.ClientSession, node: psutil.Process) -> None:
    """Waits until the node has joined, and has no request left from an earlier measurement."""
    while True:
        if node.status() == psutil.STATUS_ZOMBIE:
            raise RuntimeError("the decode node has ended")
        async with session.get("/pool_status") as response:
            nodes = (await response.json())["nodes"]
        if nodes and not nodes[0]["requests"]:
            return
        await asyncio.sleep(POLL_S)

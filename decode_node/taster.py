"""A child process that compiles each new grammar before the node does.

A short grammar can overflow llguidance's stack or take all memory, and a thread cannot be stopped. Here that costs
only the child. It reads one JSON string a line, and answers each with another: empty, or what is wrong.
"""

import asyncio
import contextlib
import json
import resource
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil

from decode_node.grammars import Grammars
from pd.errors import GrammarError
from pd.textfiles import read_text

COMPILE_WAIT_S = 5
COMPILE_BYTES = 2**30
STACK_BYTES = 2**20
"""Well under that of the node's own threads."""


class Taster:
    """The child is started for the first grammar, and again after one has ended it."""

    def __init__(self, tokenizer: Path, vocabulary: int) -> None:
        self._command = [sys.executable, "-P", "-m", __name__, str(tokenizer), str(vocabulary)]
        self._child: asyncio.subprocess.Process | None = None
        self._turn = asyncio.Lock()

    async def taste(self, source: str) -> None:
        """Raises GrammarError for a grammar that the node must not compile, and OSError if there is no telling."""
        await self._turn.acquire()
        exchange = asyncio.create_task(self._exchange(source))  # Once begun it goes on, or answers would get mixed up.
        exchange.add_done_callback(lambda _: self._turn.release())
        if complaint := await asyncio.shield(exchange):
            raise GrammarError(complaint)

    async def _exchange(self, source: str) -> str:
        if self._child is None or self._child.returncode is not None:
            pipe, nowhere = asyncio.subprocess.PIPE, asyncio.subprocess.DEVNULL
            self._child = await asyncio.create_subprocess_exec(*self._command, stdin=pipe, stdout=pipe, stderr=nowhere)
            assert self._child.stdout is not None
            if not await self._child.stdout.readline():
                raise ChildProcessError(f"the grammar taster ended with status {await self._child.wait()}")

        assert self._child.stdin is not None and self._child.stdout is not None
        self._child.stdin.write(json.dumps(source).encode() + b"\n")
        if answer := await self._child.stdout.readline():
            return str(json.loads(answer))
        if await self._child.wait() == -signal.SIGALRM:
            return f"it did not compile within {COMPILE_WAIT_S} s"
        return "it is nested too deeply, or takes too much memory to compile"


def _serve(grammars: Grammars) -> None:
    print(flush=True)
    for line in sys.stdin:
        signal.alarm(COMPILE_WAIT_S)
        try:
            grammars.compile(json.loads(line))
            complaint = ""
        except (GrammarError, ValueError) as error:
            complaint = str(error)[:300]
        signal.alarm(0)
        print(json.dumps(complaint), flush=True)


def _main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    grammars = Grammars(read_text(Path(sys.argv[1])), int(sys.argv[2]))
    with contextlib.suppress(ValueError, OSError):  # macOS has no such limit.
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + COMPILE_BYTES,) * 2)
    threading.stack_size(STACK_BYTES)
    ThreadPoolExecutor(1).submit(_serve, grammars).result()


if __name__ == "__main__":
    _main()

"""Runs llguidance for many cheap grammars in one process: a shared worker.

The worker first receives the descriptor of its SharedMemory. Each later message is a Command and its arguments, and the
reply is the worker's CPU time, followed by the command's result. The node numbers the grammars, from 1.

The worker evicts a grammar that fails, or whose masks are costly on average. If one call of llguidance takes longer
than MAX_CALL_S, the kernel ends the whole process, since nothing else can stop that call. All grammars together get
half of a private worker's memory and stack, so whatever succeeds here would succeed there too.
"""

import contextlib
import enum
import mmap
import os
import resource
import signal
import struct
import time
from array import array
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle

from llguidance import LLTokenizer

from decode_node.grammar.worker import MAX_MEMORY_BYTES, STACK_BYTES, CompiledGrammar, mask_bytes

MAX_GRAMMARS = 512
MAX_CALL_S = 0.05
MAX_MEAN_MASK_S = 0.001
MAX_CREDIT_S = 0.03
"""A grammar may spend this much more than its mean allows. The three limits count CPU time."""

GRAMMAR_ID = struct.Struct("Q")
CPU_SECONDS = struct.Struct("d")
NO_GRAMMAR = 0


class Command(enum.IntEnum):
    """The first byte of a message to a shared worker."""

    ADD = 0
    """Compiles a grammar. It takes an id and a packed grammar."""

    ADVANCE = 1
    """Takes pairs of an id and a token, and writes a mask for each. It returns a byte for each: 0 if it is evicted."""

    DROP = 2
    """Forgets grammars. It takes their ids."""

    FORK = 3
    """Starts a copy of the worker, on the socket whose descriptor follows the message. It has no reply."""


class SharedMemory:
    """What a shared worker and the node both map: the id of the grammar that is running, and a batch's masks."""

    def __init__(self, descriptor: int, vocabulary: int) -> None:
        size = mask_bytes(vocabulary)
        starts = range(GRAMMAR_ID.size, GRAMMAR_ID.size + MAX_GRAMMARS * size, size)
        os.ftruncate(descriptor, starts.stop)
        self.data = mmap.mmap(descriptor, starts.stop)
        self.rows = [slice(start, start + size) for start in starts]
        self.running = memoryview(self.data)[: GRAMMAR_ID.size].cast("Q")


class _Grammars:
    """The grammars in a shared worker, and the CPU time that each has to its credit."""

    def __init__(self, tokenizer: LLTokenizer, memory: SharedMemory) -> None:
        self._tokenizer = tokenizer
        self._memory = memory
        self._grammars: dict[int, CompiledGrammar] = {}
        self._credits_s: dict[int, float] = {}

    def run(self, command: Command, arguments: bytes) -> bytes:
        """Runs any command but FORK, and returns its result."""
        result = b""
        if command is Command.ADD:
            self._add(GRAMMAR_ID.unpack_from(arguments)[0], arguments[GRAMMAR_ID.size :])
        elif command is Command.ADVANCE:
            numbers = array("Q", arguments)
            result = bytes(map(self._advance, numbers[::2], numbers[1::2], self._memory.rows))
        else:
            for grammar_id in array("Q", arguments):
                self._drop(grammar_id)
        signal.setitimer(signal.ITIMER_PROF, 0)
        self._memory.running[0] = NO_GRAMMAR
        return result

    def _add(self, grammar_id: int, message: bytes) -> None:
        self._begin_call(grammar_id)
        self._grammars[grammar_id] = CompiledGrammar(self._tokenizer, message)
        self._grammars[grammar_id].next_mask()  # The node has this mask, but later limits depend on its work.
        self._credits_s[grammar_id] = MAX_CREDIT_S

    def _advance(self, grammar_id: int, token: int, row: slice) -> bool:
        grammar = self._grammars.get(grammar_id)
        if grammar is None:
            return False
        self._begin_call(grammar_id)
        began_at = time.thread_time()
        mask = grammar.advance(token)
        credit_s = self._credits_s[grammar_id] + MAX_MEAN_MASK_S - (time.thread_time() - began_at)
        if mask is None or credit_s < 0:
            self._drop(grammar_id)
            return False
        self._credits_s[grammar_id] = min(credit_s, MAX_CREDIT_S)
        self._memory.data[row] = mask
        return True

    def _drop(self, grammar_id: int) -> None:
        self._grammars.pop(grammar_id, None)
        self._credits_s.pop(grammar_id, None)

    def _begin_call(self, grammar_id: int) -> None:
        """Tells the node which grammar to blame if the process ends, and restarts the timer whose signal ends it."""
        self._memory.running[0] = grammar_id
        signal.setitimer(signal.ITIMER_PROF, MAX_CALL_S)


def serve_many(tokenizer: LLTokenizer, node: Connection) -> None:
    """Runs the node's commands until it closes the socket."""
    grammars = _Grammars(tokenizer, SharedMemory(recv_handle(node), tokenizer.vocab_size))
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    with contextlib.suppress(ValueError, OSError):  # macOS has no such limits.
        resource.setrlimit(resource.RLIMIT_STACK, (STACK_BYTES // 2,) * 2)
        resource.setrlimit(resource.RLIMIT_AS, (resource.getrlimit(resource.RLIMIT_AS)[0] - MAX_MEMORY_BYTES // 2,) * 2)

    while True:
        message = node.recv_bytes()
        command = Command(message[0])
        if command is Command.FORK:
            node = _fork(node)
        else:
            result = grammars.run(command, message[1:])
            node.send_bytes(CPU_SECONDS.pack(time.thread_time()) + result)


def _fork(node: Connection) -> Connection:
    """Forks, and returns in each of the two processes the connection that it goes on to serve."""
    copy = Connection(recv_handle(node))
    with contextlib.suppress(OSError):  # The node sees the copy's socket close.
        if os.fork() == 0:
            node.close()
            return copy
    copy.close()
    return node

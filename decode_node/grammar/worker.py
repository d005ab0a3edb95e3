"""Runs llguidance in processes of its own: a fork server, and one worker for each request that has a grammar.

A short grammar can overflow llguidance's stack, take all memory or compute for seconds, at compile time or at any later
token. A thread could not be stopped, and llguidance keeps the GIL while it consumes a token. A process can be paused or
killed, and its crash costs only its own request.

The fork server is the node's child. It loads the tokenizer once, and forks a worker for each socket that the node sends
it. A worker first sends its process id. It then receives a grammar, and after that one token at a time. It replies to
each with a HEADER and the next mask, in which bit i stands for token i, or with a HEADER and an error's text.

Those messages are binary and do not use `wire.channel`, since a mask is tens of kilobytes and a step waits for one at
every token.
"""

import contextlib
import enum
import os
import re
import resource
import signal
import socket
import struct
import sys
import time
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NoReturn

import psutil
from llguidance import LLMatcher, LLTokenizer

from pd.files import read_text
from wire.process import take_parent_socket

MAX_MEMORY_BYTES = 2**30
STACK_BYTES = 2**20
"""Both are fixed, so that a grammar which exceeds one does so on every node."""

NUMBER = struct.Struct("<I")
HEADER = struct.Struct("<Bd")
"""The worker's MaskStatus, and the CPU seconds that it has used so far."""

_DIAGNOSTICS = re.compile(r"\n +\d+ \||<state>|<backtrace>|<grammar>")


class MaskStatus(enum.IntEnum):
    """The grammar's state after the tokens so far."""

    OPEN = 0
    ACCEPTING = 1  # The grammar is satisfied, so the reply may end here.
    FAILED = 2


def load_tokenizer(path: Path, vocabulary: int) -> LLTokenizer:
    """Loads a tokenizer.json for llguidance. Raises ValueError for one that it cannot read."""
    return LLTokenizer(read_text(path), n_vocab=vocabulary)


def _serve_masks(tokenizer: LLTokenizer, node: Connection) -> None:
    """Compiles the grammar that the node sends, and then replies to each token with the next mask."""
    node.send_bytes(NUMBER.pack(os.getpid()))
    matcher = LLMatcher(tokenizer, node.recv_bytes().decode(), log_level=0)
    while True:
        status, body = _next_mask(tokenizer, matcher)
        node.send_bytes(HEADER.pack(status, time.process_time()) + body)
        matcher.consume_token(*NUMBER.unpack(node.recv_bytes()))


def _next_mask(tokenizer: LLTokenizer, matcher: LLMatcher) -> tuple[MaskStatus, bytes]:
    """Returns the status and the mask for the next token, or FAILED and the error's text without its diagnostics."""
    mask = bytearray(matcher.compute_bitmask())
    if matcher.is_error():
        return MaskStatus.FAILED, " ".join(_DIAGNOSTICS.split(matcher.get_error())[0].split())[:300].encode()
    if not matcher.is_accepting():
        return MaskStatus.OPEN, bytes(mask)
    for token in tokenizer.eos_tokens:  # llguidance may have the wrong ones. GrammarMatcher adds the request's.
        mask[token // 8] &= ~(1 << token % 8)
    return MaskStatus.ACCEPTING, bytes(mask)


def _run_worker(tokenizer: LLTokenizer, descriptor: int, server_socket: socket.socket) -> NoReturn:
    """Serves one request. It stays on the main thread, whose priority is the one that the node lowers."""
    try:
        server_socket.close()
        with contextlib.suppress(OSError):  # If the host runs out of memory, Linux kills workers before the node.
            Path("/proc/self/oom_score_adj").write_text("1000")
        _serve_masks(tokenizer, Connection(descriptor))
    finally:
        os._exit(0)


def _fork_workers(tokenizer: LLTokenizer, node: socket.socket) -> None:
    """Forks workers until the node closes the socket."""
    while descriptors := socket.recv_fds(node, 1, 1)[1]:
        with contextlib.suppress(OSError):  # The node sees the worker's socket close.
            if os.fork() == 0:
                _run_worker(tokenizer, descriptors[0], node)
        os.close(descriptors[0])


def _main() -> None:
    """Runs the fork server. Its limits on stack and memory are inherited by each worker."""
    tokenizer = load_tokenizer(Path(sys.argv[1]), int(sys.argv[2]))
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # Workers that end leave no zombies.
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with contextlib.suppress(ValueError, OSError):  # macOS has no such limits.
        resource.setrlimit(resource.RLIMIT_STACK, (STACK_BYTES,) * 2)
        resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + MAX_MEMORY_BYTES,) * 2)
    try:
        _fork_workers(tokenizer, take_parent_socket())
    finally:
        os.killpg(os.getpid(), signal.SIGKILL)  # Workers that are paused or busy would not notice the node's end.


if __name__ == "__main__":
    _main()

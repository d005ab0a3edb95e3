"""Forks the grammar workers. It is the node's child, and loads the tokenizer once for all of them.

The node sends it a socket and a WorkerKind for each worker. The worker first sends its process id on that socket.
"""

import contextlib
import ctypes
import enum
import os
import resource
import signal
import socket
import sys
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NoReturn

import psutil
from llguidance import LLTokenizer

from decode_node.grammar.shared_worker import serve_many
from decode_node.grammar.worker import MAX_MEMORY_BYTES, NUMBER, STACK_BYTES, load_tokenizer, serve_one
from wire.process import take_parent_socket

_PR_SET_CHILD_SUBREAPER = 36


class WorkerKind(enum.Enum):
    PRIVATE = b"p"
    SHARED = b"s"


def _run_worker(tokenizer: LLTokenizer, kind: WorkerKind, descriptor: int, server_socket: socket.socket) -> NoReturn:
    """Serves until the node closes the socket. It stays on the main thread, whose priority the node may lower."""
    try:
        server_socket.close()
        with contextlib.suppress(OSError):  # If the host runs out of memory, Linux kills workers before the node.
            Path("/proc/self/oom_score_adj").write_text("1000")
        node = Connection(descriptor)
        node.send_bytes(NUMBER.pack(os.getpid()))
        serve = serve_many if kind is WorkerKind.SHARED else serve_one
        serve(tokenizer, node)
    finally:
        os._exit(0)


def _fork_workers(tokenizer: LLTokenizer, node: socket.socket) -> None:
    """Forks workers until the node closes the socket."""
    while True:
        kind, descriptors, _, _ = socket.recv_fds(node, 1, 1)
        if not descriptors:
            return
        with contextlib.suppress(OSError):  # The node sees the worker's socket close.
            if os.fork() == 0:
                _run_worker(tokenizer, WorkerKind(kind), descriptors[0], node)
        os.close(descriptors[0])


def _main() -> None:
    """Runs the fork server. Its limits on stack and memory are inherited by each worker."""
    tokenizer = load_tokenizer(Path(sys.argv[1]), int(sys.argv[2]))
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # Workers that end leave no zombies.
    if sys.platform == "linux":  # Nor does a checkpoint that outlives its worker, even in a container with no init.
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1)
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

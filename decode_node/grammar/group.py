"""Sends a shared worker the tokens of its grammars in batches, and restores the worker when one of them kills it.

To rebuild every grammar from its tokens could take seconds. So the worker forks now and then, and the copy stays idle
as a checkpoint. The node keeps a journal of the commands since then. When the worker dies, the checkpoint forks a new
one, which runs the journal again without the grammar that was running. The others therefore wait for MAX_CALL_S, and
for about CHECKPOINT_S more, however long their replies are.

Nothing here fails a request. A grammar that the worker no longer has is reported as evicted, whatever the reason.
"""

import contextlib
import itertools
import os
import tempfile
import threading
from array import array
from collections import deque
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection, Pipe
from multiprocessing.reduction import send_handle
from typing import IO

from decode_node.grammar.shared_worker import CPU_SECONDS, GRAMMAR_ID, MAX_GRAMMARS, NO_GRAMMAR, Command, SharedMemory

CHECKPOINT_S = 0.1
"""The CPU time that the worker uses between checkpoints, which also bounds the journal."""

REPLAY_TOKENS = 16
"""How many tokens of a resumed reply are replayed before the other grammars get a turn."""

MAX_UNEXPLAINED_LOSSES = 2
"""If one command loses this many workers while no grammar runs, the checkpoint is given up and all are evicted."""


class GrammarGroup:
    """The grammars that share one worker, which runs only while there are any. Any thread may call it."""

    def __init__(self, start_worker: Callable[[], Connection], vocabulary: int) -> None:
        """`start_worker` forks a shared worker that has no grammars, or raises OSError."""
        self.members: set[int] = set()
        self._start_worker = start_worker
        self._ids = itertools.count(NO_GRAMMAR + 1)
        self._left: deque[int] = deque()  # the grammars that the worker has yet to drop
        self._add_lock = threading.Lock()  # keeps all newcomers but one from queueing ahead of a step's masks
        self._lock = threading.Lock()  # guards all that follows

        self._file = _memory_file()
        self._memory = SharedMemory(self._file.fileno(), vocabulary)
        self._worker: Connection | None = None
        self._checkpoint: Connection | None = None  # None stands for a worker with no grammars.
        self._journal: list[bytes] = []
        self._checkpoint_at_s = CHECKPOINT_S  # the worker's CPU time at which the next checkpoint is due

    def join(self) -> int:
        """Returns the id for a new member, which must later leave. It does not block."""
        grammar_id = next(self._ids)
        self.members.add(grammar_id)
        return grammar_id

    def leave(self, grammar_id: int) -> None:
        """Removes a member. It does not block."""
        self.members.discard(grammar_id)
        self._left.append(grammar_id)
        self._stop_if_empty()

    def add(self, grammar_id: int, grammar: bytes, tokens: list[int]) -> None:
        """Compiles a member's packed grammar in the worker, and replays these tokens through it."""
        with self._add_lock, self._turn():
            if grammar_id in self.members:
                self._run(_add_prefix(grammar_id) + grammar)
        for start in range(0, len(tokens), REPLAY_TOKENS):
            with self._add_lock:
                masks = self.advance([(grammar_id, token) for token in tokens[start : start + REPLAY_TOKENS]])
            if masks[-1] is None:
                # Eviction goes by CPU time, so a restored worker might keep the grammar, without its later tokens.
                self._left.append(grammar_id)
                return

    def advance(self, pairs: list[tuple[int, int]]) -> list[bytes | None]:
        """Consumes each pair's token in its grammar. Returns the masks that follow, with None for an evicted one."""
        masks: list[bytes | None] = []
        data = self._memory.data
        for start in range(0, len(pairs), MAX_GRAMMARS):
            batch = pairs[start : start + MAX_GRAMMARS]
            message = bytes([Command.ADVANCE]) + array("Q", itertools.chain.from_iterable(batch))
            with self._turn():
                has_masks = self._run(message) or bytes(len(batch))
                masks += [data[row] if has else None for has, row in zip(has_masks, self._memory.rows, strict=False)]
        return masks

    def close(self) -> None:
        """Ends the worker and its checkpoint, and lets go of the shared memory."""
        with self._lock:
            self.members.clear()
            self._reset()
            self._file.close()

    @contextlib.contextmanager
    def _turn(self) -> Iterator[None]:
        """Holds the worker, after it has dropped the grammars that left."""
        try:
            with self._lock:
                if left := [self._left.popleft() for _ in range(len(self._left))]:
                    self._run(bytes([Command.DROP]) + array("Q", left))
                yield
        finally:
            self._stop_if_empty()

    def _stop_if_empty(self) -> None:
        """Ends the worker if it has no members. If another thread holds it, that one does so after its turn."""
        if not self.members and self._lock.acquire(blocking=False):
            if not self.members:
                self._left.clear()
                self._reset()
            self._lock.release()

    def _run(self, message: bytes) -> bytes:
        """Runs a command, and returns its result. That is empty if all the grammars were lost."""
        if not self.members:
            self._reset()
            return b""
        self._journal.append(message)
        losses = 0
        while losses < MAX_UNEXPLAINED_LOSSES:
            try:
                return self._run_journal()
            except (EOFError, OSError):
                self._close_worker()
                if self._memory.running[0] == NO_GRAMMAR:
                    losses += 1
                else:
                    self._evict_running()
        self._reset()
        return b""

    def _run_journal(self) -> bytes:
        """Runs the journal's last command, or all of them on a new worker. Returns the last one's result."""
        messages = self._journal[-1:]
        if self._worker is None:
            messages = self._journal
            self._checkpoint_at_s = CHECKPOINT_S
            if self._checkpoint is None:
                self._worker = self._start_worker()
                send_handle(self._worker, self._file.fileno(), None)
            else:
                self._worker = _fork(self._checkpoint)

        for message in messages:
            self._worker.send_bytes(message)
            reply = self._worker.recv_bytes()

        [cpu_s] = CPU_SECONDS.unpack_from(reply)
        if cpu_s >= self._checkpoint_at_s:
            self._replace_checkpoint(_fork(self._worker))
            self._checkpoint_at_s = cpu_s + CHECKPOINT_S
        return reply[CPU_SECONDS.size :]

    def _evict_running(self) -> None:
        """Rewrites the journal so that the grammar which ended the worker never runs in it again."""
        culprit = self._memory.running[0]
        self._memory.running[0] = NO_GRAMMAR
        drop = bytes([Command.DROP]) + GRAMMAR_ID.pack(culprit)
        self._journal = [drop, *(each for each in self._journal if not each.startswith(_add_prefix(culprit)))]

    def _reset(self) -> None:
        self._close_worker()
        self._replace_checkpoint(None)

    def _close_worker(self) -> None:
        if self._worker is not None:
            self._worker.close()
            self._worker = None

    def _replace_checkpoint(self, checkpoint: Connection | None) -> None:
        if self._checkpoint is not None:
            self._checkpoint.close()
        self._checkpoint = checkpoint
        self._journal = []


def _add_prefix(grammar_id: int) -> bytes:
    return bytes([Command.ADD]) + GRAMMAR_ID.pack(grammar_id)


def _fork(worker: Connection) -> Connection:
    """Asks a worker or a checkpoint to fork, and returns the connection to the copy without waiting for it."""
    ours, theirs = Pipe()
    with theirs:
        worker.send_bytes(bytes([Command.FORK]))
        send_handle(worker, theirs.fileno(), None)
    return ours


def _memory_file() -> IO[bytes]:
    """Returns a file that has no name, and that on Linux is never written to a disk."""
    if hasattr(os, "memfd_create"):
        return os.fdopen(os.memfd_create("pd-masks"), "r+b")
    return tempfile.TemporaryFile()

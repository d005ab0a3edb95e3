"""Starts grammar workers, and shares the CPU among private ones so that slow grammars cannot starve cheap ones.

A lane is a queue with a fixed number of slots, and a worker computes only while it holds a slot. Compiling and masking
each have a fast lane and a slow lane. A call that exceeds the fast lane's limit on CPU time is stopped with SIGSTOP,
and goes on at low priority when its turn comes in the slow lane. A worker whose masks are costly on average starts each
in a middle lane, which has the fast lane's time limit, and the slow lane's number of slots and priority. Lanes delay a
call, but never fail it. Only a compile has a total limit, MAX_COMPILE_S.
"""

import contextlib
import select
import socket
import subprocess
import threading
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from multiprocessing.connection import Connection
from pathlib import Path

import psutil

from decode_node.grammar import fork_server
from decode_node.grammar.fork_server import WorkerKind
from decode_node.grammar.group import GrammarGroup
from decode_node.grammar.shared_worker import MAX_GRAMMARS
from decode_node.grammar.worker import HEADER, NUMBER, load_tokenizer
from pd.errors import GrammarError
from wire.process import ChildProcess, module_command

MAX_COMPILE_S = 5
FAST_COMPILE_S = 0.1
FAST_MASK_S = 0.03
FAST_MEAN_MASK_S = 0.002
SHARED_COMPILE_S = 0.025
"""A grammar that takes longer to compile stays in its private worker, since a shared one would compile it again.

The five limits above count CPU time, so a busy host does not bring a grammar closer to any of them.
"""

SLOW_COMPILE_NICENESS = 5
SLOW_MASK_NICENESS = 10

POLL_S = 0.01
"""How often the CPU time of a call in progress is read."""


class GrammarWorkerUnavailable(OSError):
    """No worker could be started, which is no fault of the grammar's."""


class GrammarWorkerLost(Exception):
    """A worker ended without a reply: it crashed, or was killed."""


class CpuLane:
    """A first-come, first-served queue whose first few members may run. A member's event is set at its turn."""

    def __init__(self, slots: int) -> None:
        self._slots = slots
        self._members: deque[threading.Event] = deque()
        self._lock = threading.Lock()

    @contextlib.contextmanager
    def joined(self, turn: threading.Event) -> Iterator[None]:
        """Queues a member for the length of the context. Its event is set once it may run."""
        with self._lock:
            self._members.append(turn)
            self._admit()
        try:
            yield
        finally:
            with self._lock:
                self._members.remove(turn)
                self._admit()

    def _admit(self) -> None:
        for turn in islice(self._members, self._slots):
            turn.set()


@dataclass(frozen=True)
class CpuLanes:
    """The lane that a call starts in, and the one that it moves to if it takes too long."""

    fast: CpuLane
    slow: CpuLane


class GrammarPool:
    """Holds a node's fork server, the lanes of its private workers, and the groups of its shared ones.

    The fork server is started for the first worker, and again if it has ended.
    """

    def __init__(self, tokenizer: Path, vocabulary: int, cores: int) -> None:
        """Sizes the lanes for this many cores. Raises ValueError for a tokenizer that llguidance cannot read."""
        load_tokenizer(tokenizer, vocabulary)
        slow_slots = min(max(1, cores // 4), 4)
        self.compile_lanes = CpuLanes(CpuLane(max(2, cores)), CpuLane(slow_slots))
        # A cheap mask spends most of its time between processes, so more can be in progress than there are cores.
        self.mask_lanes = CpuLanes(CpuLane(max(8, cores)), CpuLane(slow_slots))
        self.middle_mask_lane = CpuLane(slow_slots)
        self.groups = [GrammarGroup(lambda: self.fork(WorkerKind.SHARED)[0], vocabulary) for _ in range(slow_slots)]

        self._command = [*module_command(fork_server.__name__), str(tokenizer), str(vocabulary)]
        self._server: ChildProcess | None = None
        self._lock = threading.Lock()

    def group_with_room(self) -> GrammarGroup | None:
        """Returns the group with the fewest members, or None if all are full."""
        group = min(self.groups, key=lambda each: len(each.members))
        return group if len(group.members) < MAX_GRAMMARS else None

    def fork(self, kind: WorkerKind) -> tuple[Connection, psutil.Process]:
        """Starts a worker. Raises GrammarWorkerUnavailable if that fails."""
        ours, theirs = socket.socketpair()
        connection = Connection(ours.detach())
        try:
            with theirs, self._lock:
                socket.send_fds(self._server_socket(), [kind.value], [theirs.fileno()])
            return connection, psutil.Process(*NUMBER.unpack(connection.recv_bytes()))
        except (EOFError, OSError, psutil.NoSuchProcess) as error:
            connection.close()
            raise GrammarWorkerUnavailable(f"a grammar worker could not be started: {error!r}") from error

    def close(self) -> None:
        """Ends the fork server and all workers, as the end of this process does."""
        for group in self.groups:
            group.close()
        with self._lock:
            self._stop_server()

    def _server_socket(self) -> socket.socket:
        if self._server is None or self._server.poll() is not None:
            self._stop_server()
            # It leads a process group, so that it can kill all its workers with one signal.
            self._server = ChildProcess(
                self._command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL, process_group=0
            )
        return self._server.socket

    def _stop_server(self) -> None:
        if self._server is not None:
            server = self._server
            self._server = None
            server.disconnect()
            server.wait()


class GrammarWorker:
    """The node's handle on one private worker. One thread at a time calls it, and any thread may close it."""

    _connection: Connection

    def __init__(self, pool: GrammarPool) -> None:
        self.may_share = False  # True if the grammar has compiled, and has been cheap all along.
        self._pool = pool
        self._process: psutil.Process | None = None
        self._turn = threading.Event()
        self._in_use = threading.Lock()  # held while a call uses the connection
        self._is_closed = False
        self._cpu_s = 0.0  # the CPU time that the process had used at its latest reply
        self._credit_s = FAST_MASK_S  # It grows with each cheap mask, and shrinks with each costly one.

    def compile(self, grammar: bytes) -> bytes:
        """Starts the process, and returns a packed grammar's first mask. Raises GrammarError for a bad or slow one."""
        lanes = self._pool.compile_lanes
        with self._slot(lanes.fast):
            self._connection, self._process = self._pool.fork(WorkerKind.PRIVATE)
            self._check_open()
            self._connection.send_bytes(grammar)
            if self._wait_or_stop(FAST_COMPILE_S):
                mask = self._receive()
                self.may_share = self._cpu_s <= SHARED_COMPILE_S
                return mask

        with self._slot(lanes.slow):
            self._resume_slowly(SLOW_COMPILE_NICENESS)
            if self._wait_or_stop(MAX_COMPILE_S):
                return self._receive()
        raise GrammarError(f"it did not compile within {MAX_COMPILE_S} s of CPU time")

    def advance(self, token: int) -> bytes:
        """Consumes a token, and returns the mask that follows it."""
        cpu_before_s = self._cpu_s
        reply = self._advance(NUMBER.pack(token), is_cheap=self._credit_s > 0)
        credit_s = self._credit_s + FAST_MEAN_MASK_S - (self._cpu_s - cpu_before_s)
        self._credit_s = min(max(credit_s, -FAST_MASK_S), FAST_MASK_S)
        self.may_share &= self._credit_s > 0
        return reply

    def close(self) -> None:
        """Kills the process. A call that is running or waiting for a slot raises GrammarWorkerLost."""
        self._is_closed = True
        self._turn.set()
        if self._process is None:
            return
        with contextlib.suppress(psutil.NoSuchProcess):
            self._process.kill()
        if self._in_use.acquire(blocking=False):  # Otherwise the caller closes it again, once its call has failed.
            self._connection.close()
            self._in_use.release()

    def _advance(self, message: bytes, *, is_cheap: bool) -> bytes:
        """Computes the next mask in the fast or the middle lane, and moves to the slow lane if it takes long."""
        lanes = self._pool.mask_lanes
        with self._slot(lanes.fast if is_cheap else self._pool.middle_mask_lane):
            if not is_cheap:
                self._resume_slowly(SLOW_MASK_NICENESS)
            self._connection.send_bytes(message)
            if self._wait_or_stop(FAST_MASK_S):
                return self._receive()

        with self._slot(lanes.slow):
            self._resume_slowly(SLOW_MASK_NICENESS)
            return self._receive()

    @contextlib.contextmanager
    def _slot(self, lane: CpuLane) -> Iterator[None]:
        """Holds a slot in the lane, and turns each sign of the process's end into GrammarWorkerLost."""
        self._turn = threading.Event()
        with lane.joined(self._turn):
            self._check_open()
            self._turn.wait()
            try:
                with self._in_use:
                    self._check_open()
                    yield
            except (EOFError, OSError, psutil.NoSuchProcess) as error:
                raise GrammarWorkerLost("the grammar worker ended") from error

    def _check_open(self) -> None:
        if self._is_closed:
            raise GrammarWorkerLost("the grammar worker was closed")

    def _wait_or_stop(self, limit_s: float) -> bool:
        """Waits for a reply. Returns False, with the process stopped, once the call has used this much CPU time."""
        assert self._process is not None
        poller = select.poll()  # Connection.poll builds a selector, which costs more than a cheap mask.
        poller.register(self._connection, select.POLLIN)
        while not poller.poll(1000 * POLL_S):
            times = self._process.cpu_times()
            if times.user + times.system - self._cpu_s > limit_s:
                self._process.suspend()
                return False
        return True

    def _resume_slowly(self, niceness: int) -> None:
        """Lets the process run at low priority, which it keeps: only root could raise it again."""
        assert self._process is not None
        self._process.nice(max(niceness, self._process.nice()))
        self._process.resume()

    def _receive(self) -> bytes:
        """Waits for the worker's reply, and returns its mask. Raises GrammarError if the reply is an error."""
        reply = self._connection.recv_bytes()
        has_mask, self._cpu_s = HEADER.unpack_from(reply)
        body = reply[HEADER.size :]
        if not has_mask:
            raise GrammarError(body.decode())
        return body

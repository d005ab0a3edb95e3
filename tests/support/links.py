"""Both ends of a link, here or in another process. Nothing heavy is imported, so that this runs under emulation."""

import contextlib
import ctypes
import functools
import multiprocessing
import os
import queue
import resource
import signal
import time
from dataclasses import dataclass, field, replace

import numpy as np
import psutil
import pytest

from tests.support.devices import bytes_of, fill, make_pool
from wire.kv.plan import Copies, Ranges
from wire.messages import TenancyId
from wire.transports import socket_links
from wire.transports.base import Binding, LinkEvents, TransportOptions, TransportUnavailable
from wire.transports.registry import TRANSPORTS, usable_transports
from wire.transports.ucx import bindings, setup
from wire.transports.ucx import transport as ucx_transport
from wire.transports.ucx.devices import rdma_ports

SIZE = 16 * 2**20
TENANCY_ID = TenancyId("life", 3, 5)
NAME = "n" * 32
KEY = "k" * 32
SLOWDOWN = int(os.environ.get("TEST_SLOWDOWN", "1"))
"""Stretches every deadline of a link and of its tests, for a processor that is emulated on a busy machine."""
WAIT_S = 60 * SLOWDOWN
LIBUCP = os.environ.get("TEST_LIBUCP") or None
REQUIRE_VERBS = bool(os.environ.get("TEST_VERBS"))

# Each of the tests' processes imports this module.
socket_links.HANDSHAKE_TIMEOUT_S *= SLOWDOWN
socket_links.SET_UP_WAIT_S *= SLOWDOWN
socket_links.STALL_S *= SLOWDOWN
ucx_transport.STALL_S *= SLOWDOWN
setup.TRIAL_WAIT_S *= SLOWDOWN

STAGED = "tcp from stand-in to stand-in"
TLS = "tcp+tls"
STAGED_TLS = "tcp+tls from stand-in to stand-in"
OFF_LOOPBACK = Binding("127.0.0.1", advertised="localhost")
"""A listener that is dialled at another address than it binds takes its writers for remote ones."""


def over(*names):
    """Runs a test once for each of these link setups, in the notation of `options_for`."""
    return pytest.mark.parametrize("options", names, indirect=True)


every_transport = over(*TRANSPORTS)
every_link_setup = over(*TRANSPORTS, STAGED, TLS)

PROCESSES = multiprocessing.get_context("forkserver")
PROCESSES.set_forkserver_preload([__name__])


def wait_until(condition):
    deadline = time.monotonic() + WAIT_S
    while not condition():
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.005)


@functools.cache
def has_verbs():
    """Some virtual machines list an RDMA device that UCX cannot use."""
    return bool(rdma_ports()) and "ucx" in [
        transport.name for transport in usable_transports(TransportOptions(libucp=LIBUCP))
    ]


@dataclass(frozen=True)
class LinkSetup(TransportOptions):
    """A transport's options, where each end's pool lies (as `make_pool` takes it), and where the receiver listens."""

    source: str = "host"
    target: str = "host"
    binding: Binding = field(default_factory=Binding)


def options_for(spec):
    """Returns the LinkSetup for a text such as `tcp`, `tcp to stand-in` or `ipc from cuda:0 to cuda:1`.

    `ucx` runs over whatever the host has, and `ucx-tcp` over UCX's tcp lane on any host. `tcp+tls` behaves as between
    two hosts.
    """
    name, *words = spec.split()
    places = dict(zip(words[::2], words[1::2], strict=True))
    usual = "stand-in" if name == "ipc" else "host"
    ends = LinkSetup(name, source=places.get("from", usual), target=places.get("to", usual))
    if name == TLS:
        return replace(ends, setting="tcp", binding=OFF_LOOPBACK)
    if not name.startswith("ucx"):
        return ends
    try:
        bindings.load(LIBUCP)
    except TransportUnavailable as error:
        (pytest.fail if REQUIRE_VERBS else pytest.skip)(str(error))
    assert has_verbs() or not REQUIRE_VERBS, "ucx has no RDMA device that it can use"
    needs_steering = rdma_ports() and (name == "ucx-tcp" or not has_verbs())
    return replace(ends, setting="ucx", pool_bytes=SIZE, libucp=LIBUCP, nic="lo" if needs_steering else None)


def ranges(*pieces):
    return Ranges(*np.array(pieces, np.int64).T)


def in_place(count, length):
    """Returns copies of a pool's first ranges, each to the same offset."""
    pieces = ranges(*((index * length, length) for index in range(count)))
    return Copies(pieces, pieces)


def source_bytes(size=SIZE):
    """Returns random bytes that are never 0, which a fresh pool holds, nor 255, which tests use as a mark."""
    return np.resize(np.random.default_rng(0).integers(1, 255, 100_003, np.uint8), size)


@contextlib.contextmanager
def midway(action):
    """Acts once, when this process is half way through the pieces of a copy, or of its staged parts."""
    pending = [action]

    def interrupted(original):
        def walk(*arguments):
            pieces = list(original(*arguments))
            is_first = bool(pending) and pending.pop()
            for index, piece in enumerate(pieces):
                if is_first and index == len(pieces) // 2:
                    action()
                yield piece

        return walk

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Ranges, "slices", interrupted(Ranges.slices))
        patch.setattr(Ranges, "split", interrupted(Ranges.split))
        yield


def stop_this_process():
    signal.raise_signal(signal.SIGSTOP)


class Receiver:
    """A pool with a listener, whose link events go to a queue."""

    def __init__(self, options):
        self.pool = make_pool(options.target, SIZE, shareable=True)
        self.events = queue.Queue()
        events = LinkEvents(lambda link: self.events.put(("up", link)), lambda link: self.events.put(("down", link)))
        (transport,) = usable_transports(replace(options, on_device=self.pool.on_device))
        self.listener = transport.listen(self.pool, options.binding, KEY, events)

    @property
    def bytes(self):
        return bytes_of(self.pool)

    def endpoint(self):
        return self.listener.endpoint

    def expect(self, event, name=NAME):
        assert self.events.get(timeout=WAIT_S) == (event, name)

    def admit(self, name=NAME, allowed=(0, SIZE)):
        self.expect("up", name)
        self.listener.allow(name, TENANCY_ID, ranges(allowed))

    def descriptor(self):
        return self.pool.descriptor

    def contents(self):
        return self.bytes

    def clear(self):
        self.bytes[:] = 0

    def wait_for_byte(self, offset):
        wait_until(lambda: self.bytes[offset])

    def fence(self, name):
        self.listener.fence(name)


class LimitedNode:
    """Gives its process a memlock limit, and takes away the capabilities that would void it."""

    def __init__(self, limit_bytes):
        resource.setrlimit(resource.RLIMIT_MEMLOCK, (limit_bytes, limit_bytes))
        header, no_capabilities = (ctypes.c_uint32 * 2)(0x20080522, 0), (ctypes.c_uint32 * 6)()  # version 3, of self
        assert ctypes.CDLL(None).capset(header, no_capabilities) == 0

    def listen(self, options):
        self._receiver = Receiver(options)
        return self._receiver.endpoint()


class Writer:
    """A pool that holds `source_bytes`, and a link from it."""

    def __init__(self, options):
        self.pool = make_pool(options.source, SIZE, shareable=False)
        (self.transport,) = usable_transports(replace(options, on_device=self.pool.on_device))
        fill(self.pool, source_bytes())

    def connect(self, endpoint, name=NAME, key=KEY):
        self.link = self.transport.connect(self.pool, endpoint, key, name)

    def link_to(self, receiver, name=NAME, allowed=(0, SIZE)):
        self.connect(receiver.endpoint(), name)
        receiver.admit(name, allowed)
        return self.link

    def write(self, copies):
        self.link.write(TENANCY_ID, copies)

    def close(self):
        self.link.close()

    def lose_socket(self):
        """Closes only the socket, as a killed process does some time before its GPU has stopped."""
        self.link._socket.close()

    def write_and_stop_midway(self, copies):
        with midway(stop_this_process):
            self.link.write(TENANCY_ID, copies)

    def write_for_ever(self, copies):
        while True:
            self.link.write(TENANCY_ID, copies)


class RemoteObject:
    """An object in a process of its own. Its methods are called as if it were here, or through `start`."""

    def __init__(self, kind, *arguments):
        self._pipe, theirs = PROCESSES.Pipe()
        self.process = PROCESSES.Process(target=_serve_calls, args=(theirs, kind, arguments), daemon=True)
        self.process.start()
        theirs.close()

    def __getattr__(self, method):
        def call(*arguments):
            self.start(method, *arguments)
            return self.result()

        return call

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()
        self.process.close()
        self._pipe.close()

    def start(self, method, *arguments):
        self._pipe.send((method, arguments))

    def result(self):
        assert self._pipe.poll(WAIT_S), "the other process did not answer"
        result = self._pipe.recv()
        if isinstance(result, Exception):
            raise result
        return result

    def stop(self):
        self._signal(signal.SIGSTOP)
        self.wait_until_stopped()

    def wait_until_stopped(self):
        wait_until(
            lambda: all(_is_stopped(thread.id) for process in self._process_tree() for thread in process.threads())
        )

    def resume(self):
        self._signal(signal.SIGCONT)

    def _process_tree(self):
        """Returns the process and any UCX receiver processes that it has started."""
        process = psutil.Process(self.process.pid)
        return [process, *process.children()]

    def _signal(self, number):
        for process in self._process_tree():
            with contextlib.suppress(psutil.NoSuchProcess):  # A receiver that wakes may end its child at once.
                process.send_signal(number)

    def kill(self):
        self.process.kill()
        self.process.join()


def _is_stopped(thread):
    with contextlib.suppress(psutil.NoSuchProcess):
        return psutil.Process(thread).status() == psutil.STATUS_STOPPED
    return True


def _serve_calls(pipe, kind, arguments):
    subject = kind(*arguments)
    with contextlib.suppress(EOFError):
        while True:
            method, arguments = pipe.recv()
            try:
                pipe.send(getattr(subject, method)(*arguments))
            except Exception as error:
                pipe.send(error)

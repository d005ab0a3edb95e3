"""Times the transfer of one prompt's KV between the pools of two processes, against memcpy and a bare socket."""

import argparse
import contextlib
import multiprocessing
import queue
import socket
import statistics
import threading
import time
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection

import numpy as np

from benchmarks.report import print_machine, print_result
from wire.kv.checksum import xxh3_checksum
from wire.kv.layout import Layout, Plane
from wire.kv.memory import PoolMemory
from wire.kv.plan import Copies, PageTable, RankPair, RankRoute, Span, page_ranges, plan_copies, target_ranges
from wire.messages import TenancyId
from wire.transports.base import Binding, LinkEvents, TransportOptions, TransportUnavailable
from wire.transports.registry import usable_transports
from wire.transports.sockets import set_tcp_options

TOKENS = 2048
SPAN_TOKENS = 256
POOL_PAGES = 512
ROUNDS = 25
TARGET = 1.2
KEY = "k" * 32
LINK = "n" * 32
TENANCY_ID = TenancyId("benchmark", 0, 1)
LOOPBACK = Binding()
WITH_TLS = Binding(advertised="localhost")
"""A listener that is dialled at another address than it binds uses TLS, as between hosts."""

PLANES = tuple(
    Plane(name=name, layers=tuple(range(30)), dtype="bfloat16", heads=3, head_bytes=64 * 2)
    for name in ("keys", "values")
)
LAYOUT = Layout(planes=PLANES, page_tokens=16)
ROUTE = RankRoute(LAYOUT, LAYOUT, RankPair(0, 0))
SPANS = [Span(start, start + SPAN_TOKENS, start + SPAN_TOKENS == TOKENS) for start in range(0, TOKENS, SPAN_TOKENS)]
PAGES = TOKENS // LAYOUT.page_tokens
KV_BYTES = PAGES * LAYOUT.page_bytes
POOL_BYTES = POOL_PAGES * LAYOUT.page_bytes
SOURCE, TARGET_TABLE = (
    PageTable(tuple(np.random.default_rng(seed).permutation(POOL_PAGES)[:PAGES].tolist())) for seed in (1, 2)
)

Work = Callable[[], object]
Write = Callable[[list[Copies]], None]


def plan() -> list[Copies]:
    return [plan_copies(ROUTE, SOURCE, TARGET_TABLE, span) for span in SPANS]


def receive(options: TransportOptions, binding: Binding, pipe: Connection) -> None:
    """Plays the decode node, and replies with the checksums of the bytes that arrived."""
    pool = PoolMemory(POOL_BYTES, shareable=True)
    links: queue.Queue[str] = queue.Queue()
    listener = usable_transports(options)[0].listen(pool, binding, KEY, LinkEvents(links.put, links.put))
    pipe.send(listener.endpoint)
    listener.allow(links.get(), TENANCY_ID, page_ranges(LAYOUT, TARGET_TABLE))
    pipe.send("admitted")
    links.get()
    pipe.send([xxh3_checksum(pool.bytes, target_ranges(ROUTE, TARGET_TABLE, span)) for span in SPANS])


def receive_bare(pipe: Connection) -> None:
    memory = PoolMemory(KV_BYTES, shareable=True).bytes.data
    with socket.create_server(("127.0.0.1", 0)) as server:
        pipe.send(server.getsockname())
        connection, _ = server.accept()
    set_tcp_options(connection)
    while connection.recv_into(memory, KV_BYTES, socket.MSG_WAITALL):
        connection.sendall(b"!")


@contextlib.contextmanager
def process(work: Callable[..., None], *arguments: object) -> Iterator[Connection]:
    """Runs `work` in a child process, and yields this end of a pipe to it."""
    ours, theirs = multiprocessing.Pipe()
    child = multiprocessing.get_context("spawn").Process(target=work, args=(*arguments, theirs), daemon=True)
    child.start()
    theirs.close()
    yield ours
    child.join()


@contextlib.contextmanager
def handoff(options: TransportOptions, source: PoolMemory, binding: Binding = LOOPBACK) -> Iterator[Write]:
    """Yields a function that writes span by span, as a prefill node's copying thread does, and checks the bytes at the
    end.
    """
    (transport,) = usable_transports(options)
    with process(receive, options, binding) as pipe:
        link = transport.connect(source, pipe.recv(), KEY, LINK)
        pipe.recv()

        def write(plans: list[Copies]) -> None:
            for copies in plans:
                link.write(TENANCY_ID, copies)

        yield write
        link.close()
        if pipe.recv() != [xxh3_checksum(source.bytes, target_ranges(ROUTE, SOURCE, span)) for span in SPANS]:
            raise RuntimeError(f"the bytes that came over {options.setting} failed their checksums")


@contextlib.contextmanager
def bare_socket(source: PoolMemory) -> Iterator[Work]:
    with process(receive_bare) as pipe, socket.create_connection(pipe.recv()) as connection:
        set_tcp_options(connection)

        def send() -> None:
            connection.sendall(source.bytes[:KV_BYTES].data)
            connection.recv(1)

        yield send


def in_turns(*works: Work) -> list[float]:
    """Returns each work's median time in milliseconds. They take turns to spread the noise, and the first round only
    warms up.
    """
    times: list[list[float]] = [[] for _ in works]
    for _ in range(1 + ROUNDS):
        for work, its_times in zip(works, times, strict=True):
            start = time.perf_counter()
            work()
            its_times.append(1000 * (time.perf_counter() - start))
    return [statistics.median(its_times[1:]) for its_times in times]


def compare(name: str, write: Write, limit_name: str, limit: Work, target: float | None) -> None:
    plans = plan()
    for label, work in ((name, lambda: write(plans)), (f"{name}, with planning", lambda: write(plan()))):
        ours, best = in_turns(work, limit)
        figures = f"{ours:.2f} ms; {limit_name} {best:.2f} ms; {ours / best:.2f}x"
        print_result(label, figures, f"{target}x" if target else "", target is None or ours <= target * best)


@contextlib.contextmanager
def busy_interpreter() -> Iterator[None]:
    """Runs Python on another thread for one millisecond in two, as a busy node's own thread does."""
    done = threading.Event()

    def work() -> None:
        while not done.wait(0.001):
            until = time.perf_counter() + 0.001
            while time.perf_counter() < until:
                pass

    thread = threading.Thread(target=work)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


def measure_tls(source: PoolMemory, memcpy: Work) -> None:
    """Compares TLS with plain tcp, also beside a busy interpreter, since the ssl module retakes the GIL after each 16
    KiB record.
    """
    plans = plan()
    with (
        handoff(TransportOptions("tcp"), source) as plain,
        handoff(TransportOptions("tcp"), source, WITH_TLS) as encrypted,
    ):
        for label, beside in (("tcp with TLS", contextlib.nullcontext), ("the same, busy writer", busy_interpreter)):
            with beside():
                tls_ms, plain_ms, memcpy_ms = in_turns(lambda: encrypted(plans), lambda: plain(plans), memcpy)
            ratios = f"plain tcp {plain_ms:.2f} ms, {tls_ms / plain_ms:.2f}x; memcpy {tls_ms / memcpy_ms:.1f}x"
            print_result(label, f"{tls_ms:.2f} ms, {KV_BYTES / tls_ms / 1e6:.2f} GB/s; {ratios}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--libucp")
    parser.add_argument("--nic")
    arguments = parser.parse_args()

    print_machine()
    print(f"{TOKENS:,} tokens: {KV_BYTES / 2**20:.0f} MiB in {PAGES} scattered pages and {len(SPANS)} spans")
    source = PoolMemory(POOL_BYTES, shareable=False)
    copy = PoolMemory(KV_BYTES, shareable=True)
    source.bytes[:] = np.frombuffer(np.random.default_rng(0).bytes(POOL_BYTES), np.uint8)

    def memcpy() -> None:
        np.copyto(copy.bytes, source.bytes[:KV_BYTES])

    with handoff(TransportOptions("shm"), source) as write:
        compare("shm", write, "memcpy", memcpy, TARGET)
    measure_tls(source, memcpy)
    with bare_socket(source) as send:
        with handoff(TransportOptions("tcp"), source) as write:
            compare("tcp", write, "a bare socket", send, TARGET)
        try:
            with handoff(TransportOptions("ucx", POOL_BYTES, arguments.libucp, arguments.nic), source) as write:
                compare("ucx", write, "a bare socket", send, None)
        except TransportUnavailable as error:
            print_result("ucx", f"not measured: {error}")

    spans = [target_ranges(ROUTE, SOURCE, span) for span in SPANS]
    (hashing,) = in_turns(lambda: [xxh3_checksum(source.bytes, ranges) for ranges in spans])
    print_result("checksums, on each node", f"{hashing:.2f} ms")


if __name__ == "__main__":
    main()

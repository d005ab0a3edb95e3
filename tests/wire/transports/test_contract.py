"""What every transport promises. `make test-rdma` runs this directory over verbs, without the conftest.py above it."""

import queue
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import psutil
import pytest

from tests.support.devices import fill
from tests.support.links import (
    KEY,
    NAME,
    SIZE,
    SLOWDOWN,
    STAGED,
    STAGED_TLS,
    TENANCY_ID,
    TLS,
    Receiver,
    RemoteObject,
    Writer,
    every_link_setup,
    in_place,
    midway,
    over,
    ranges,
    source_bytes,
    wait_until,
)
from wire.kv.plan import Copies, Ranges
from wire.transports import socket_links
from wire.transports.base import LinkError

PIECE = 4096
SMALL = in_place(16, PIECE)
WHOLE = in_place(256, SIZE // 256)

through_sockets = over("tcp", "ucx-tcp", STAGED, TLS, STAGED_TLS)


def stop_in_mid_copy(writer, receiver):
    writer.connect(receiver.endpoint())
    receiver.admit()
    writer.start("write_and_stop_midway", SMALL)
    writer.wait_until_stopped()
    wait_until(lambda: receiver.bytes[0])
    assert not receiver.bytes[15 * PIECE]


def pools_mapped(far):
    return sum("pd-kv" in mapping.path for mapping in psutil.Process(far.process.pid).memory_maps(grouped=False))


def resume_and_fail(writer):
    writer.resume()
    with pytest.raises(LinkError):
        writer.result()


@every_link_setup
@pytest.mark.parametrize(
    "pieces",
    [
        [(5, 100, 1), (1000, 4096, 9_000_000), (77, 15_000_000, 300), (SIZE - 9, SIZE - 9, 9)],
        [(2 * n, 3 * n + 1, 2) for n in range(70_000)],
    ],
    ids=["few and large", "more than a frame holds"],
)
def test_bytes_land_where_they_should_and_nowhere_else(writer, receiver, pieces):
    sent, expected = source_bytes(), np.zeros(SIZE, np.uint8)
    for source, target, length in pieces:
        expected[target : target + length] = sent[source : source + length]

    link = writer.link_to(receiver)
    sources, targets, lengths = np.array(pieces, np.int64).T
    link.write(TENANCY_ID, Copies(Ranges(sources, lengths), Ranges(targets, lengths)))
    assert np.array_equal(receiver.bytes, expected)
    assert link.is_open()
    link.close()
    receiver.expect("down")


@every_link_setup
def test_a_write_past_the_end_of_the_pool_fails(writer, receiver):
    link = writer.link_to(receiver)
    with pytest.raises(LinkError):
        link.write(TENANCY_ID, Copies(ranges((0, 8)), ranges((SIZE - 4, 8))))
    receiver.expect("down")
    assert not receiver.bytes.any()


@every_link_setup
def test_a_fenced_link_writes_nothing_and_its_writer_can_link_again(writer, receiver):
    link = writer.link_to(receiver)
    receiver.listener.fence(NAME)
    wait_until(lambda: not link.is_open())
    with pytest.raises(LinkError):
        link.write(TENANCY_ID, SMALL)
    receiver.expect("down")
    assert not receiver.bytes.any()

    writer.link_to(receiver, "m" * 32).write(TENANCY_ID, WHOLE)
    assert np.array_equal(receiver.bytes, source_bytes())


@every_link_setup
def test_links_work_side_by_side_and_a_fence_ends_only_one(writer, receiver):
    names, share = [letter * 32 for letter in "abcd"], SIZE // 4
    with ThreadPoolExecutor(4) as threads:
        links = list(threads.map(partial(writer.transport.connect, writer.pool, receiver.endpoint(), KEY), names))
        assert {receiver.events.get_nowait() for _ in names} == {("up", name) for name in names}
        for name in names:
            receiver.listener.allow(name, TENANCY_ID, ranges((0, SIZE)))
        receiver.listener.fence(names[0])
        links[0].close()
        receiver.expect("down", names[0])

        shares = [Copies(*[ranges((index * share, share))] * 2) for index in (1, 2, 3)]
        list(threads.map(lambda link, copies: link.write(TENANCY_ID, copies), links[1:], shares))
    for link in links:
        link.close()
    assert not receiver.bytes[:share].any()
    assert np.array_equal(receiver.bytes[share:], source_bytes()[share:])


@every_link_setup
def test_closing_a_listener_ends_its_links(writer, receiver):
    link = writer.link_to(receiver)
    receiver.listener.close()
    wait_until(lambda: not link.is_open())
    link.close()
    receiver.expect("down")
    with pytest.raises(LinkError):
        writer.connect(receiver.endpoint())


@over("tcp", "ucx", STAGED, TLS, STAGED_TLS)
def test_a_stopped_writer_is_fenced_and_lands_no_byte_when_it_resumes(options, receiver):
    with RemoteObject(Writer, options) as writer:
        stop_in_mid_copy(writer, receiver)
        receiver.listener.fence(NAME)
        receiver.expect("down")
        receiver.bytes[:] = 0
        resume_and_fail(writer)
    assert not receiver.bytes.any()


@over("shm", "ipc")
def test_a_stopped_writer_with_a_mapping_holds_its_link_until_it_has_finished_its_copy(options, receiver):
    with RemoteObject(Writer, options) as writer:
        own = 0 if options.source == "host" else 1
        stop_in_mid_copy(writer, receiver)
        receiver.listener.fence(NAME)
        with pytest.raises(queue.Empty):
            receiver.events.get(timeout=0.5)

        writer.resume()
        receiver.expect("down")
        assert np.array_equal(receiver.bytes[: 16 * PIECE], source_bytes(16 * PIECE))
        assert pools_mapped(writer) == own


@over("tcp", "ucx", STAGED, TLS, STAGED_TLS)
def test_a_fence_holds_against_a_writer_at_full_speed(options, receiver):
    with RemoteObject(Writer, options) as writer:
        writer.connect(receiver.endpoint())
        receiver.admit()
        writer.start("write_for_ever", WHOLE)
        wait_until(lambda: receiver.bytes[SIZE // 2])

        receiver.listener.fence(NAME)
        receiver.expect("down")
        receiver.bytes[:] = 0
        start = time.monotonic()
        with pytest.raises(LinkError):
            writer.result()
    assert time.monotonic() - start < socket_links.STALL_S / 3
    assert not receiver.bytes.any()


@through_sockets
def test_no_byte_lands_once_a_tenancy_is_revoked_in_mid_copy(options, receiver):
    with RemoteObject(Writer, options) as writer:
        stop_in_mid_copy(writer, receiver)
        receiver.listener.revoke(TENANCY_ID)
        receiver.bytes[:] = 0
        resume_and_fail(writer)
        receiver.expect("down")
    assert not receiver.bytes.any()


@every_link_setup
def test_revoking_a_finished_tenancy_leaves_the_link_to_the_next(writer, receiver):
    link = writer.link_to(receiver)
    link.write(TENANCY_ID, SMALL)
    receiver.listener.revoke(TENANCY_ID)

    following = TENANCY_ID._replace(generation=6)
    receiver.listener.allow(NAME, following, ranges((0, SIZE)))
    link.write(following, WHOLE)
    assert np.array_equal(receiver.bytes, source_bytes())


@every_link_setup
def test_a_killed_writer_ends_its_link_and_the_receiver_serves_on(options, writer):
    with RemoteObject(Receiver, options) as receiver:
        for _ in range(3):
            with RemoteObject(Writer, options) as victim:
                victim.connect(receiver.endpoint())
                receiver.admit()
                receiver.clear()
                victim.start("write_for_ever", WHOLE)
                receiver.wait_for_byte(SIZE // 2)
            receiver.expect("down")

        receiver.clear()
        writer.link_to(receiver).write(TENANCY_ID, WHOLE)
        assert np.array_equal(receiver.contents(), source_bytes())


@every_link_setup
def test_a_write_fails_promptly_when_its_receiver_dies(options, writer):
    with RemoteObject(Receiver, options) as receiver:
        link = writer.link_to(receiver)
        start = time.monotonic()
        with midway(receiver.kill), pytest.raises(LinkError):
            link.write(TENANCY_ID, WHOLE)
    assert time.monotonic() - start < socket_links.STALL_S / 3
    assert not link.is_open()


@through_sockets
def test_a_stalled_write_fails_and_then_reads_its_source_no_more(options, writer, monkeypatch):
    monkeypatch.setattr(socket_links, "STALL_S", 1.0)
    monkeypatch.setattr("wire.transports.ucx.transport.STALL_S", 1.0)
    with RemoteObject(Receiver, options) as receiver:
        link = writer.link_to(receiver)
        with midway(receiver.stop), pytest.raises(LinkError, match="timed out"):
            link.write(TENANCY_ID, WHOLE)

        fill(writer.pool, 255)
        receiver.resume()
        with pytest.raises(LinkError):
            link.write(TENANCY_ID, SMALL)
        receiver.expect("down")
        assert 255 not in receiver.contents()


@every_link_setup
def test_an_idle_link_keeps_no_core_busy(writer, receiver):
    writer.link_to(receiver).write(TENANCY_ID, SMALL)
    start = time.process_time()
    time.sleep(0.5 * SLOWDOWN)  # the span that is measured
    assert time.process_time() - start < 0.1 * SLOWDOWN


@every_link_setup
def test_many_links_leave_no_descriptor_thread_or_mapping_behind(options):
    with RemoteObject(Receiver, options) as receiver, RemoteObject(Writer, options) as writer:

        def use_a_link(number):
            name = f"{number:032}"
            writer.connect(receiver.endpoint(), name)
            receiver.admit(name)
            writer.write(SMALL)
            if number % 2:
                receiver.fence(name)
            writer.close()
            receiver.expect("down", name)

        def held():
            ends = [psutil.Process(end.process.pid) for end in (receiver, writer)]
            pools = [pools_mapped(end) for end in (receiver, writer)]
            return np.array(
                [*pools, *(n for end in ends for n in (end.num_fds(), end.num_threads(), len(end.children())))]
            )

        use_a_link(0)
        before = held()
        for number in range(1, 13):
            use_a_link(number)
        wait_until(lambda: np.all(held() <= before))

"""A GPU's copies run beside a link's I/O, and never outlive the link's call or the tenancy's grant."""

import contextlib
import queue
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tests.support.devices import STAGE_BYTES, StandIn, StandInStage, fail
from tests.support.links import NAME, SIZE, TENANCY_ID, WAIT_S, in_place, over, ranges, source_bytes, wait_until
from wire.kv.memory import DeviceError
from wire.kv.staging import DoubleBuffer
from wire.transports.base import LinkError

LENGTH = 3 * STAGE_BYTES + 8
FOUR_PARTS = ranges((0, LENGTH))


def before_each_copy(monkeypatch, method, hook):
    """Calls `hook` with the number of the part that is about to be copied."""
    copy = getattr(StandInStage, method)

    def hooked(stage, part):
        hook(int(part.offsets[0]) // STAGE_BYTES)
        copy(stage, part)

    monkeypatch.setattr(StandInStage, method, hooked)


def test_each_part_is_sent_while_the_next_is_copied(monkeypatch):
    pool = StandIn(LENGTH)
    pool.hidden[:] = source_bytes(LENGTH)
    both = threading.Barrier(2, timeout=WAIT_S)
    before_each_copy(monkeypatch, "copy_from_pool", lambda number: number > 0 and both.wait())
    sent = []

    def send_part(buffer, part):
        if len(sent) < 3:
            both.wait()
        sent.append(buffer.bytes[: part.size].copy())

    DoubleBuffer(pool).send(FOUR_PARTS, send_part)
    assert np.array_equal(np.concatenate(sent), source_bytes(LENGTH))


def test_each_part_is_received_while_the_last_is_copied(monkeypatch):
    pool = StandIn(LENGTH)
    both = threading.Barrier(2, timeout=WAIT_S)
    before_each_copy(monkeypatch, "copy_to_pool", lambda number: number < 3 and both.wait())
    starts = iter(range(0, LENGTH, STAGE_BYTES))

    def fill(view):
        start = next(starts)
        view[:] = source_bytes(LENGTH)[start : start + len(view)].data
        if start > 0:
            both.wait()

    DoubleBuffer(pool).receive(FOUR_PARTS, fill, contextlib.nullcontext)
    assert np.array_equal(pool.hidden, source_bytes(LENGTH))


@pytest.mark.parametrize("method", ["copy_from_pool", "copy_to_pool"])
def test_a_failure_on_the_copying_thread_reaches_the_caller(monkeypatch, method):
    before_each_copy(monkeypatch, method, lambda number: number == 2 and fail())
    staging = DoubleBuffer(StandIn(LENGTH))
    calls = {
        "copy_from_pool": lambda: staging.send(FOUR_PARTS, lambda buffer, part: None),
        "copy_to_pool": lambda: staging.receive(FOUR_PARTS, lambda view: None, contextlib.nullcontext),
    }
    with pytest.raises(DeviceError, match="the device said no"):
        calls[method]()


@pytest.fixture
def held_copy(monkeypatch):
    """Holds the copy of the first part into the pool. It yields an event for its start, and one that releases it."""
    begun, may_end = threading.Event(), threading.Event()

    def hold(number):
        if number == 0:
            begun.set()
            may_end.wait(WAIT_S)

    before_each_copy(monkeypatch, "copy_to_pool", hold)
    yield begun, may_end
    may_end.set()


@over("tcp to stand-in")
def test_a_revoke_waits_for_the_copying_thread_and_no_later_part_lands(writer, receiver, held_copy):
    begun, may_end = held_copy
    link = writer.link_to(receiver)
    [grant] = receiver.listener._grants.values()
    with ThreadPoolExecutor(2) as threads:
        writing = threads.submit(link.write, TENANCY_ID, in_place(1, LENGTH))
        assert begun.wait(WAIT_S)
        revoking = threads.submit(receiver.listener.revoke, TENANCY_ID)
        wait_until(lambda: grant.revoked)
        with pytest.raises(TimeoutError):
            revoking.result(timeout=0.2)
        may_end.set()
        with pytest.raises(LinkError):
            writing.result()
    receiver.expect("down")
    assert np.array_equal(receiver.bytes, np.where(np.arange(SIZE) < STAGE_BYTES, source_bytes(), 0))


@over("tcp to stand-in")
def test_a_fenced_link_is_not_down_before_the_copying_thread_has_ended(writer, receiver, held_copy):
    begun, may_end = held_copy
    link = writer.link_to(receiver)
    with ThreadPoolExecutor(1) as threads:
        threads.submit(link.write, TENANCY_ID, in_place(1, SIZE))
        assert begun.wait(WAIT_S)
        receiver.listener.fence(NAME)
        with pytest.raises(queue.Empty):
            receiver.events.get(timeout=0.2)
        may_end.set()
    receiver.expect("down")

"""What holds only over RDMA. `make test-rdma` runs these on any host."""

import contextlib
import json
import subprocess
from dataclasses import replace

import numpy as np
import psutil
import pytest

from tests.support.devices import StandIn
from tests.support.links import (
    KEY,
    NAME,
    REQUIRE_VERBS,
    SIZE,
    TENANCY_ID,
    LimitedNode,
    Receiver,
    RemoteObject,
    Writer,
    has_verbs,
    in_place,
    options_for,
    source_bytes,
)
from wire.kv.memory import PoolMemory
from wire.messages import Endpoint
from wire.transports.base import LinkError, TransportUnavailable
from wire.transports.registry import open_link, usable_transports
from wire.transports.ucx import bindings, worker
from wire.transports.ucx.devices import UCX_LOCKED_BYTES, UcxLane
from wire.transports.ucx.worker import UcpEndpoint

WHOLE = in_place(256, SIZE // 256)
ELSEWHERE = Endpoint(transport="shm", address="on-another-host")


@pytest.fixture
def options():
    if not has_verbs():
        (pytest.fail if REQUIRE_VERBS else pytest.skip)("ucx has no RDMA device here; see `make test-rdma`")
    return options_for("ucx")


@pytest.fixture
def tcp_receiver():
    receiver = Receiver(options_for("tcp"))
    yield receiver
    receiver.listener.close()


def registrations():
    """The kernel's own list of this process's memory regions."""
    listing = subprocess.run(["rdma", "-j", "resource", "show", "mr"], capture_output=True, check=True).stdout
    threads = {thread.id for thread in psutil.Process().threads()}
    return [region for region in json.loads(listing) if region.get("pid") in threads]


def test_writes_land_while_the_receiver_is_stopped(options, writer):
    assert writer.transport.lane is UcxLane.VERBS
    with RemoteObject(Receiver, options) as receiver:
        writer.link_to(receiver)
        descriptor = receiver.descriptor()
        receiver.stop()
        writer.write(WHOLE)
        pool = np.fromfile(f"/proc/{receiver.process.pid}/fd/{descriptor}", np.uint8)
    assert np.array_equal(pool, source_bytes())


def test_each_pool_is_registered_once_for_a_link_and_nothing_for_a_write(writer, receiver):
    def next_number():
        """The kernel numbers regions in turn, so a new one tells how many came and went before it."""
        marker.register(PoolMemory(4096, shareable=True))
        return max(region["mrn"] for region in registrations())

    writer.link_to(receiver)
    writer.write(in_place(4, 65_536))
    with contextlib.closing(writer.transport.start_worker("127.0.0.1", 0)) as marker:
        before = next_number()
        writer.write(WHOLE)
        assert next_number() == before + 1
    assert [region["mrlen"] for region in registrations()].count(SIZE) == 2

    writer.close()
    receiver.expect("down")
    assert SIZE not in [region["mrlen"] for region in registrations()]


def test_auto_takes_ucx_where_shm_does_not_connect(options, writer, receiver, tcp_receiver, caplog):
    ours = usable_transports(replace(options, setting="auto"))
    theirs = (ELSEWHERE, tcp_receiver.endpoint(), receiver.endpoint())
    transport, writer.link = open_link(writer.pool, ours, theirs, KEY, NAME)
    assert (transport, caplog.text) == ("ucx", "")


def test_auto_falls_back_with_a_warning_when_the_trial_write_is_lost(
    options, writer, receiver, tcp_receiver, caplog, monkeypatch
):
    monkeypatch.setattr(UcpEndpoint, "put", lambda *_: None)
    ours = usable_transports(replace(options, setting="auto"))
    transport, writer.link = open_link(writer.pool, ours, (receiver.endpoint(), tcp_receiver.endpoint()), KEY, NAME)
    assert transport == "tcp"
    assert "over tcp: connecting over ucx: the peer refused: the trial write did not arrive" in caplog.text
    assert receiver.events.empty()


def test_a_device_pool_that_the_nic_can_register_needs_no_staging_buffer(options, monkeypatch):
    """UCX is told that the stand-in is host memory, which it is."""
    monkeypatch.setitem(bindings.MEMORY_TYPES, "cuda", bindings.MEMORY_TYPES["host"])
    monkeypatch.setitem(worker._GPU_MODULES, "cuda", "")
    monkeypatch.setattr("wire.transports.ucx.worker._PUTS_TAKE_DEVICE_MEMORY", bindings.API_VERSION)
    monkeypatch.setattr(StandIn, "has_address", True)
    monkeypatch.setattr(StandIn, "new_staging_buffer", lambda _: pytest.fail("a staging buffer was used"))

    ends = replace(options, source="stand-in", target="stand-in")
    receiver = Receiver(ends)
    with contextlib.closing(receiver.listener), contextlib.closing(Writer(ends).link_to(receiver)) as link:
        link.write(TENANCY_ID, WHOLE)
    assert np.array_equal(receiver.bytes, source_bytes())


def test_ends_on_different_lanes_are_told_so(receiver):
    with pytest.raises(LinkError, match="this node has UCX's tcp lane, and its peer verbs"):
        Writer(options_for("ucx-tcp")).connect(receiver.endpoint())


def test_a_low_memlock_limit_is_named_at_start_up(options):
    with (
        RemoteObject(LimitedNode, 8 * 2**20) as node,
        pytest.raises(TransportUnavailable, match=r"memlock limit is 8 MiB.*ulimit -l"),
    ):
        node.listen(options)


def test_a_memlock_limit_with_room_for_one_link_refuses_the_second_with_its_fix(options, writer):
    with RemoteObject(LimitedNode, SIZE + UCX_LOCKED_BYTES + 2**20) as node:
        endpoint = node.listen(options)
        writer.connect(endpoint)
        with pytest.raises(LinkError, match=r"the peer refused: the memlock limit is .*ulimit -l"):
            writer.connect(endpoint, "m" * 32)
        writer.write(WHOLE)

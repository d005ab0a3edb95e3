"""What a device pool adds to the contract: which transports serve it, and what holds if its device lags or fails."""

import contextlib
import queue
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest

from tests.support.devices import StandIn, StandInStage, fail
from tests.support.links import (
    KEY,
    NAME,
    SIZE,
    TENANCY_ID,
    WAIT_S,
    Receiver,
    RemoteObject,
    Writer,
    in_place,
    options_for,
    over,
    source_bytes,
    wait_until,
)
from wire.kv.memory import PoolMemory
from wire.messages import Endpoint
from wire.transports.base import Binding, LinkError, LinkEvents, TransportOptions, TransportUnavailable
from wire.transports.registry import open_link, start_listener, usable_transports
from wire.transports.ucx import bindings
from wire.transports.ucx.devices import UcxLane
from wire.transports.ucx.worker import UcpWorker

AUTO = TransportOptions(on_device=True)
UNHEARD = LinkEvents(print, print)


@pytest.fixture
def no_rdma(tmp_path, monkeypatch):
    monkeypatch.setattr("wire.transports.ucx.devices.DEVICES", tmp_path)


@pytest.fixture
def tcp_receiver():
    receiver = Receiver(options_for("tcp to stand-in"))
    yield receiver
    receiver.listener.close()


def test_a_device_pool_is_offered_ipc_in_place_of_shm(no_rdma):
    assert [transport.name for transport in usable_transports(AUTO)] == ["ipc", "tcp"]


@pytest.mark.parametrize(
    ("options", "advice"), [(TransportOptions("shm", on_device=True), "ipc"), (TransportOptions("ipc"), "shm")]
)
def test_a_transport_for_the_other_kind_of_memory_names_the_right_one(options, advice):
    with pytest.raises(TransportUnavailable, match=f"use --transport {advice}"):
        usable_transports(options)


@over("ipc")
def test_two_device_pools_of_one_host_take_ipc(no_rdma, writer, receiver, tcp_receiver, caplog):
    theirs = (tcp_receiver.endpoint(), receiver.endpoint())
    transport, writer.link = open_link(writer.pool, usable_transports(AUTO), theirs, KEY, NAME)
    assert (transport, caplog.text) == ("ipc", "")


@over("ipc")
def test_a_device_pool_on_another_host_is_reached_without_a_warning(no_rdma, writer, tcp_receiver, caplog):
    theirs = (Endpoint(transport="ipc", address="on-another-host"), tcp_receiver.endpoint())
    transport, writer.link = open_link(writer.pool, usable_transports(AUTO), theirs, KEY, NAME)
    assert (transport, caplog.text) == ("tcp", "")


@over("ipc")
def test_a_handle_that_cannot_be_opened_falls_through(no_rdma, writer, receiver, tcp_receiver, caplog, monkeypatch):
    monkeypatch.setattr(StandIn, "open", fail)
    theirs = (receiver.endpoint(), tcp_receiver.endpoint())
    _, writer.link = open_link(writer.pool, usable_transports(AUTO), theirs, KEY, NAME)
    tcp_receiver.admit()
    writer.write(in_place(256, SIZE // 256))

    assert np.array_equal(tcp_receiver.bytes, source_bytes())
    assert "over tcp: connecting over ipc: the device said no" in caplog.text
    wait_until(lambda: "the writer refused: the device said no" in caplog.text)
    assert receiver.events.empty()


def test_a_pool_that_cannot_be_exported_is_served_by_the_other_transports(no_rdma, caplog, monkeypatch):
    monkeypatch.setattr(StandIn, "export", fail)
    ipc, tcp = (
        start_listener(transport, StandIn(4096), Binding(), KEY, UNHEARD) for transport in usable_transports(AUTO)
    )
    tcp.close()
    assert ipc is None
    assert "cannot export the pool: the device said no" in caplog.text


@over("ucx")
def test_a_receiver_that_ucx_cannot_register_fails_if_ucx_was_named_and_else_warns(options, caplog):
    (ucx,) = usable_transports(replace(options, on_device=True))
    with pytest.raises(TransportUnavailable, match="ucx transport cannot write to this pool"):
        start_listener(ucx, StandIn(4096), Binding(), KEY, UNHEARD)

    ucx.options = replace(ucx.options, setting="auto")
    assert start_listener(ucx, StandIn(4096), Binding(), KEY, UNHEARD) is None
    assert "as over tcp: the ucx transport cannot write to this pool" in caplog.text


@over("ucx from stand-in")
def test_a_source_that_ucx_cannot_register_says_that_it_is_staged(writer, receiver, caplog):
    writer.link_to(receiver)
    assert "KV will leave the GPU through the host's memory" in caplog.text


@over("ucx", "ucx-tcp")
def test_a_remote_key_tells_whether_a_nic_has_registered_the_memory(writer):
    with contextlib.closing(writer.transport.start_worker("127.0.0.1", 0)) as worker:
        key = worker.remote_key(worker.register(PoolMemory(4096, shareable=False)))
    assert bindings.names_a_nic(key) == (worker.lane is UcxLane.VERBS)


@pytest.mark.parametrize(("keys", "expected"), [([0], False), ([16], False), ([0, 8], True), ([16, 8, 8], True)])
def test_the_keys_of_ucxs_own_copying_modules_name_no_nic(keys, expected):
    domains = sum(1 << 5 * index for index in range(len(keys))).to_bytes(8, "little")
    packed = domains + b"\x01" + b"".join(bytes([size]) + b"\x08" * size for size in keys) + b"\x08"
    assert bindings.names_a_nic(packed) == expected


@over("ucx")
def test_ucx_is_asked_which_kinds_of_memory_it_knows(writer):
    with contextlib.closing(writer.transport.start_worker("127.0.0.1", 0)) as worker:
        UcpWorker._require_support(worker, "host")
        with pytest.raises(LinkError, match="has no cuda module"):
            UcpWorker._require_support(worker, "cuda")


@over("ipc")
def test_a_writer_whose_socket_ends_without_a_word_holds_its_link_until_it_has_exited(options, receiver):
    with RemoteObject(Writer, options) as writer:
        writer.connect(receiver.endpoint())
        receiver.admit()
        writer.lose_socket()
        with pytest.raises(queue.Empty):
            receiver.events.get(timeout=0.2)
    receiver.expect("down")


@over("tcp to stand-in")
def test_a_revoke_waits_for_the_copy_that_the_device_has_begun(writer, receiver, monkeypatch):
    begun, may_end, land = threading.Event(), threading.Event(), StandInStage.copy_to_pool

    def land_late(stage, ranges):
        begun.set()
        may_end.wait(WAIT_S)
        land(stage, ranges)

    monkeypatch.setattr(StandInStage, "copy_to_pool", land_late)
    writer.link_to(receiver)
    with ThreadPoolExecutor(2) as threads:
        writing = threads.submit(writer.write, in_place(1, 8))
        assert begun.wait(WAIT_S)
        revoking = threads.submit(receiver.listener.revoke, TENANCY_ID)
        with pytest.raises(TimeoutError):
            revoking.result(timeout=0.2)
        assert not writing.done()
        may_end.set()


@pytest.mark.parametrize(
    ("options", "failing"),
    [
        ("tcp from stand-in", "copy_from_pool"),
        ("ucx from stand-in", "copy_from_pool"),
        ("tcp to stand-in", "copy_to_pool"),
    ],
    indirect=["options"],
)
def test_a_copy_that_a_device_fails_ends_the_link_with_its_cause(writer, receiver, failing, monkeypatch, caplog):
    monkeypatch.setattr(StandInStage, failing, fail)
    with pytest.raises(LinkError) as raised:
        writer.link_to(receiver).write(TENANCY_ID, in_place(1, 8))
    receiver.expect("down")
    assert "the device said no" in str(raised.value) + caplog.text

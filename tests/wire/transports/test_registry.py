"""Which transport a host and a pair of nodes get, and what they are told when it is not the best."""

import os
import resource
import socket
import subprocess
import sys
from dataclasses import replace
from types import SimpleNamespace

import psutil
import pytest

from tests.support.links import KEY, NAME, Receiver, RemoteObject, in_place, over
from wire.messages import Endpoint
from wire.transports.base import LinkError, TransportOptions, TransportUnavailable
from wire.transports.registry import open_link, usable_transports
from wire.transports.ucx import bindings
from wire.transports.ucx.devices import UcxDevices, UcxLane, choose_devices, memlock_shortage

MIB = 2**20
ELSEWHERE = Endpoint(transport="shm", address="on-another-host")

tcp_only = over("tcp")
ucx_only = over("ucx")


@pytest.fixture
def no_devices(tmp_path, monkeypatch):
    monkeypatch.setattr("wire.transports.ucx.devices.DEVICES", tmp_path / "infiniband")


@pytest.fixture
def devices(no_devices, tmp_path):
    """Listed as Linux lists them, with nothing behind them."""
    for port in ("fake_0/ports/1", "fake_0/ports/2", "fake_1/ports/1"):
        (tmp_path / "infiniband" / port).mkdir(parents=True)


@pytest.fixture
def limit(tmp_path, monkeypatch):
    def set_limit(mib, pinned_mib=0, capabilities=0, users="0 0 4294967295"):
        (tmp_path / "status").write_text(f"VmPin:\t{pinned_mib * 1024} kB\nCapEff:\t{capabilities:016x}\n")
        (tmp_path / "uid_map").write_text(users)
        monkeypatch.setattr("wire.transports.ucx.devices.PROCESS", tmp_path)
        monkeypatch.setattr(resource, "getrlimit", lambda _: (mib * MIB if mib else resource.RLIM_INFINITY, 0))

    return set_limit


def names(options):
    return [transport.name for transport in usable_transports(options)]


def test_auto_does_not_load_libucp_on_a_host_without_rdma(no_devices, monkeypatch, caplog):
    monkeypatch.setattr(bindings, "load", lambda _: pytest.fail("libucp was loaded"))
    assert names(TransportOptions()) == ["shm", "tcp"]
    assert not caplog.text


def test_auto_warns_with_the_cause_when_there_are_devices_but_no_libucp(devices, caplog):
    assert names(TransportOptions(libucp="/nowhere/libucp.so.0")) == ["shm", "tcp"]
    assert "will not travel over RDMA" in caplog.text
    assert "/nowhere/libucp.so.0" in caplog.text


@ucx_only
def test_auto_warns_when_ucx_cannot_open_the_devices(options, devices, limit, caplog):
    limit(None)
    assert names(TransportOptions(libucp=options.libucp)) == ["shm", "tcp"]
    assert "could not open fake_0:1,fake_0:2,fake_1:1" in caplog.text


def test_auto_never_takes_the_tcp_lane(devices, caplog):
    assert names(TransportOptions(nic="lo")) == ["shm", "tcp"]
    assert "--nic lo is not one of the RDMA devices" in caplog.text


@tcp_only
def test_auto_falls_back_to_tcp_when_shm_does_not_connect(no_devices, writer, receiver, caplog):
    transport, link = open_link(
        writer.pool, usable_transports(TransportOptions()), (ELSEWHERE, receiver.endpoint()), KEY, NAME
    )
    assert (transport, caplog.text) == ("tcp", "")
    link.close()


@tcp_only
def test_a_host_with_rdma_warns_when_a_pair_falls_back_to_tcp(devices, writer, receiver, caplog):
    ours = usable_transports(TransportOptions(libucp="/nowhere/libucp.so.0"))
    _, link = open_link(writer.pool, ours, (ELSEWHERE, receiver.endpoint()), KEY, NAME)
    assert f"KV goes to {receiver.endpoint().address} over tcp: the peer offers no ucx" in caplog.text
    link.close()


@pytest.mark.parametrize("path", ["/nowhere/libucp.so.0", "libm.so.6"])
def test_without_libucp_the_error_says_what_to_install(path):
    with pytest.raises(TransportUnavailable, match=r"libucx0.*conda-forge.*--libucp"):
        usable_transports(TransportOptions("ucx", libucp=path))


@pytest.mark.parametrize(
    ("nic", "expected"),
    [
        (None, UcxDevices(UcxLane.VERBS, ("fake_0:1", "fake_0:2", "fake_1:1"))),
        ("fake_0", UcxDevices(UcxLane.VERBS, ("fake_0:1", "fake_0:2"))),
        ("fake_0:2", UcxDevices(UcxLane.VERBS, ("fake_0:2",))),
        ("lo", UcxDevices(UcxLane.TCP, ("lo",))),
    ],
)
def test_the_nic_is_a_device_a_port_or_an_interface(devices, nic, expected):
    assert choose_devices(TransportOptions("ucx", nic=nic)) == expected


def test_an_unknown_nic_is_named_with_those_that_exist(devices):
    with pytest.raises(TransportUnavailable, match=r"--nic fake_7 .*fake_0:1, fake_0:2, fake_1:1.*\blo\b"):
        usable_transports(TransportOptions("ucx", nic="fake_7"))


@pytest.mark.parametrize(
    ("host", "enough"),
    [
        ({"mib": None}, True),
        ({"mib": 2000}, True),
        ({"mib": 1000}, False),
        ({"mib": 2000, "pinned_mib": 1000}, False),
        ({"mib": 8, "capabilities": 0x4000}, True),
        ({"mib": 8, "capabilities": 0xBFFF}, False),
        ({"mib": 8, "capabilities": 0x4000, "users": "0 1000 1"}, False),
    ],
    ids=["no limit", "room", "the pool alone", "a second link", "CAP_IPC_LOCK", "other capabilities", "rootless"],
)
def test_the_memlock_limit_must_hold_one_more_registration(limit, host, enough):
    limit(**host)
    assert (memlock_shortage(1000 * MIB) is None) == enough


@ucx_only
def test_a_low_memlock_limit_is_named_with_its_fix(options, devices, limit):
    limit(8)
    with pytest.raises(TransportUnavailable, match=r"memlock limit is 8 MiB.*ulimit -l unlimited"):
        usable_transports(replace(options, nic=None))


@over("ucx-tcp")
def test_the_tcp_lane_of_a_cluster_on_loopback_listens_nowhere_else(options, writer):
    with RemoteObject(Receiver, options) as receiver:
        writer.link_to(receiver)
        writer.write(in_place(1, 8))
        processes = [psutil.Process(receiver.process.pid), *psutil.Process(receiver.process.pid).children()]
        sockets = [socket for process in processes for socket in process.net_connections()]
    listening = [socket.laddr.ip for socket in sockets if socket.status == psutil.CONN_LISTEN]
    assert len(listening) > 1
    assert set(listening) == {"127.0.0.1"}


@ucx_only
def test_ucx_leaves_signals_and_the_environment_alone_and_lets_a_process_exit(options):
    script = f"""
import os, pathlib
from tests.support.links import *

def state():
    caught = [line for line in pathlib.Path("/proc/self/status").read_text().splitlines() if "SigCgt" in line]
    return int(caught[0].split()[1], 16) & 0x7FFFFFFF, dict(os.environ)  # Higher signals are the C library's.

before = state()
writer, receiver = Writer({options!r}), Receiver({options!r})
writer.link_to(receiver).write(TENANCY_ID, in_place(1, 8))
assert state() == before
"""
    environment = os.environ | {"UCX_HANDLE_ERRORS": "bt"}
    result = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def test_ucx_without_rdma_refuses_to_carry_kv_between_hosts(no_devices):
    with pytest.raises(
        TransportUnavailable, match=r"no RDMA device.*neither encrypted nor authenticated.*--transport tcp"
    ):
        usable_transports(TransportOptions("ucx", cluster_host="0.0.0.0"))


def test_the_tcp_lane_refuses_an_interface_other_than_loopback(devices, monkeypatch):
    address = SimpleNamespace(family=socket.AF_INET, address="10.0.0.1")
    interfaces = psutil.net_if_addrs() | {"fake_eth": [address]}
    monkeypatch.setattr(psutil, "net_if_addrs", lambda: interfaces)
    with pytest.raises(TransportUnavailable, match=r"--nic fake_eth is no RDMA device.*--transport tcp"):
        choose_devices(TransportOptions("ucx", nic="fake_eth"))


@over("ucx-tcp")
def test_the_tcp_lane_starts_no_worker_for_a_link_to_another_host(writer):
    with pytest.raises(LinkError, match="neither encrypted nor authenticated"):
        writer.transport.start_worker("10.0.0.1", 0)

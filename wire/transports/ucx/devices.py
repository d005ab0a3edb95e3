"""Finds the host's RDMA devices, and checks how much memory it may lock. None of this needs libucp."""

import resource
import socket
from dataclasses import dataclass
from enum import IntEnum
from pathlib import Path

import psutil

from wire.transports.base import LinkError, TransportOptions, TransportUnavailable
from wire.transports.sockets import is_loopback

DEVICES = Path("/sys/class/infiniband")
PROCESS = Path("/proc/self")
UCX_LOCKED_BYTES = 128 * 2**20
"""An allowance for the queues and buffers that UCX locks for each link, beside the pool."""

TCP_LANE_IS_LOCAL = (
    "UCX's tcp lane runs only on loopback, since it is neither encrypted nor authenticated; use --transport tcp"
)

_CAP_IPC_LOCK = 14
_ALL_USERS = ["0", "0", str(2**32 - 1)]  # the uid_map of the initial user namespace


class UcxLane(IntEnum):
    """What carries UCX's bytes: RDMA verbs, or TCP on loopback."""

    VERBS = 1
    TCP = 2


@dataclass(frozen=True)
class UcxDevices:
    """The lane that a node uses, and the RDMA ports or network interfaces on it."""

    lane: UcxLane
    names: tuple[str, ...]


def rdma_ports() -> list[str]:
    """Returns the host's RDMA ports as UCX names them, such as mlx5_0:1."""
    return sorted(f"{port.parent.parent.name}:{port.name}" for port in DEVICES.glob("*/ports/*"))


def choose_devices(options: TransportOptions) -> UcxDevices:
    """Returns the RDMA ports that --nic selects, or else the tcp lane if ucx was asked for by name and is on loopback.

    In any other case it raises TransportUnavailable.
    """
    ports = rdma_ports()
    chosen = tuple(port for port in ports if options.nic in (None, port, port.partition(":")[0]))
    if chosen:
        return UcxDevices(UcxLane.VERBS, chosen)

    interfaces = sorted(psutil.net_if_addrs())
    if options.nic is not None and options.nic not in interfaces:
        raise TransportUnavailable(
            f"--nic {options.nic} is no device of this host; its RDMA devices are: {', '.join(ports) or 'none'}; "
            f"its network interfaces are: {', '.join(interfaces)}"
        )
    if options.setting == "auto":  # UCX's tcp lane is slower than the tcp transport.
        raise TransportUnavailable(
            f"--nic {options.nic} is not one of the RDMA devices: {', '.join(ports)}"
            if ports
            else "this host has no RDMA device"
        )
    loopback = interface_of("127.0.0.1")
    if options.nic not in (None, loopback) or not is_loopback(options.cluster_host):
        cause = f"--nic {options.nic} is no RDMA device" if options.nic else "this host has no RDMA device"
        raise TransportUnavailable(f"{cause}, and {TCP_LANE_IS_LOCAL}")
    return UcxDevices(UcxLane.TCP, (loopback,))


def interface_of(host: str) -> str:
    """Returns the network interface that has this IPv4 address."""
    wanted = "127.0.0.1" if is_loopback(host) else host
    for name, addresses in psutil.net_if_addrs().items():
        if any(address.family == socket.AF_INET and address.address == wanted for address in addresses):
            return name
    raise LinkError(f"no network interface has the address {host}")


def memlock_shortage(pool_bytes: int) -> str | None:
    """Returns why the memlock limit would keep one more link from registering the pool, or None if it would not.

    Linux counts a page once for each registration.
    """
    limit, _ = resource.getrlimit(resource.RLIMIT_MEMLOCK)
    if limit == resource.RLIM_INFINITY:
        return None

    lines = (PROCESS / "status").read_text().splitlines()
    status = {name: value.split() for name, _, value in (line.partition(":") for line in lines)}
    pinned = int(status["VmPin"][0]) * 1024
    needed = pool_bytes + UCX_LOCKED_BYTES
    if pinned + needed <= limit or _is_exempt(int(status["CapEff"][0], 16)):
        return None
    return (
        f"the memlock limit is {limit // 2**20:,} MiB, of which {pinned // 2**20:,} are in use, and each RDMA link "
        f"locks {needed // 2**20:,} more; lift it with `ulimit -l unlimited`, systemd's LimitMEMLOCK=infinity or "
        "Docker's --ulimit memlock=-1, or grant CAP_IPC_LOCK"
    )


def _is_exempt(capabilities: int) -> bool:
    """Returns whether CAP_IPC_LOCK lifts the limit. It does not inside a user namespace, as in a rootless container."""
    users = PROCESS / "uid_map"
    return bool(capabilities >> _CAP_IPC_LOCK & 1) and (not users.exists() or users.read_text().split() == _ALL_USERS)

"""Sets a ucx link up: the receiver offers its pool, and the writer tests the path with a trial write."""

import socket
import struct
import time
from ctypes import c_void_p
from dataclasses import dataclass

import numpy as np

from wire.kv.memory import HostBytes, Memory
from wire.transports.base import LinkError
from wire.transports.socket_links import OK, as_link_error, read_ok
from wire.transports.sockets import read_exactly, seconds_until
from wire.transports.ucx.devices import UcxLane
from wire.transports.ucx.worker import UcpEndpoint, UcpWorker

TRIAL_BYTES = 4096
TRIAL_WAIT_S = 5.0

# the lane; the pool's address and size; the trial area's address; the lengths of the three blobs that follow
_OFFER = struct.Struct("<BQQQHHH")


@dataclass(frozen=True)
class RemotePool:
    """What a writer needs to put bytes into the receiver's pool."""

    endpoint: UcpEndpoint
    address: int
    size: int
    key: c_void_p


def offer_pool(worker: UcpWorker, memory: Memory, connection: socket.socket, link: str, deadline: float) -> None:
    """Runs the receiver's side: it registers the pool, sends its remote key, and waits for the writer's trial write.

    The trial goes to a separate buffer, so it cannot damage any KV.
    """
    trial_area = HostBytes(np.zeros(TRIAL_BYTES, np.uint8))
    pool = worker.register(memory)
    trial = worker.register(trial_area)
    blobs = worker.address(), worker.remote_key(pool), worker.remote_key(trial)
    offer = _OFFER.pack(worker.lane, memory.address, memory.size, trial_area.address, *map(len, blobs))
    connection.sendall(OK + offer + b"".join(blobs))

    while not worker.wait(connection, seconds_until(deadline)):
        pass
    with as_link_error("the writer gave up on its trial write"):
        read_ok(connection, deadline)
    if trial_area.bytes.tobytes() != _trial_pattern(link):
        raise LinkError("the trial write did not arrive")


def accept_pool(worker: UcpWorker, connection: socket.socket, link: str, deadline: float) -> RemotePool:
    """Runs the writer's side: it connects to the receiver's worker, makes the trial write, and returns the pool."""
    read_ok(connection, deadline)
    lane, pool_address, size, trial_address, *lengths = _OFFER.unpack(read_exactly(connection, _OFFER.size, deadline))
    address, pool_key, trial_key = (read_exactly(connection, length, deadline) for length in lengths)
    if lane != worker.lane:
        raise LinkError(
            f"this node has UCX's {worker.lane.name.lower()} lane, and its peer {UcxLane(lane).name.lower()}"
        )

    endpoint = worker.connect(address)
    trial = worker.register(HostBytes(np.frombuffer(bytearray(_trial_pattern(link)), np.uint8)))
    with as_link_error("the trial write failed"):
        endpoint.put(trial, slice(0, TRIAL_BYTES), trial_address, endpoint.unpack(trial_key))
        endpoint.flush(connection, time.monotonic() + TRIAL_WAIT_S)
    connection.sendall(OK)
    return RemotePool(endpoint, pool_address, size, endpoint.unpack(pool_key))


def _trial_pattern(link: str) -> bytes:
    return link.encode() * (TRIAL_BYTES // len(link))

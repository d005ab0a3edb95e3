"""Receives one link's KV in a child process, which stands in for the NIC on UCX's tcp lane.

On that lane libucp acknowledges each write, and aborts its process if the writer has died just then. That must cost a
link, and not a decode node. So a child maps the node's pool and runs libucp. Killing it is the link's fence.
"""

import contextlib
import json
import mmap
import os
import socket
import sys
from dataclasses import dataclass

import numpy as np

from wire.channel import Channel, LineFormat
from wire.kv.memory import HostBytes
from wire.process import ChildProcess, module_command, take_parent_socket
from wire.transports.base import LinkError, TransportUnavailable
from wire.transports.sockets import seconds_until
from wire.transports.ucx import bindings
from wire.transports.ucx.devices import UcxDevices, UcxLane
from wire.transports.ucx.setup import offer_pool
from wire.transports.ucx.worker import UcpWorker


@dataclass(frozen=True)
class _SetupResult:
    """The child's only message: the link is up, or why it is not."""

    error: str | None = None


_RESULTS: LineFormat[_SetupResult] = LineFormat(_SetupResult)


class UcxReceiverProcess:
    """The node's handle on one link's receiver process, which runs until it is stopped or the node dies."""

    def __init__(
        self, library: str | None, interface: str, pool: int, connection: socket.socket, link: str, deadline: float
    ) -> None:
        """Starts the process. It maps the descriptor `pool`, and offers that to the writer over `connection`."""
        descriptors = [pool, connection.fileno()]
        self._process = ChildProcess(
            [*module_command(__name__), json.dumps([library, interface, link, deadline, *descriptors])],
            env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
            pass_fds=descriptors,
            start_new_session=True,  # Ctrl-C is for the node to act on.
        )
        self.channel = Channel(_RESULTS, _RESULTS, self._process.socket)
        """Once the link is up, this becomes readable only when the process has died."""

    def wait_until_ready(self, deadline: float) -> None:
        """Waits until the writer's trial write has arrived. Raises LinkError or OSError if the link cannot come up."""
        result = self.channel.receive(deadline)
        if result is None:
            raise ConnectionError("the UCX receiver process has died")
        if result.error is not None:
            raise LinkError(f"the UCX receiver process refused: {result.error}")

    def stop(self) -> None:
        """Kills the process. No byte reaches the pool once this has returned. Any thread may call it."""
        self._process.kill()
        self._process.wait()

    def close(self) -> None:
        self.stop()
        self._process.disconnect()


def _main() -> None:
    """Runs the receiver process: sets the link up, reports to the node, and then keeps libucp progressing."""
    library, interface, link, deadline, pool, connection_descriptor = json.loads(sys.argv[1])
    node = take_parent_socket()
    channel = Channel(_RESULTS, _RESULTS, node)
    try:
        with socket.socket(fileno=connection_descriptor) as connection:
            connection.settimeout(seconds_until(deadline))
            worker = UcpWorker(bindings.load(library), UcxDevices(UcxLane.TCP, (interface,)))
            offer_pool(worker, HostBytes(np.frombuffer(mmap.mmap(pool, 0), np.uint8)), connection, link, deadline)
        channel.send(_SetupResult())
    except (OSError, LinkError, TransportUnavailable) as error:
        with contextlib.suppress(OSError):
            channel.send(_SetupResult(str(error)))
        return

    with contextlib.closing(worker):
        while not worker.wait(node, None):  # libucp writes to the pool in here, until the node's socket closes.
            pass


if __name__ == "__main__":
    _main()

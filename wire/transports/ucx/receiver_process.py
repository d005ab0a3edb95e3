"""A child process that stands in for the NIC on UCX's tcp lane: it maps the pool, and lands one link's bytes.

On that lane libucp acknowledges each write, and aborts its process if the writer has died just then. That must
cost a link, and not a decode node.
"""

import contextlib
import json
import mmap
import os
import socket
import subprocess
import sys

import numpy as np

from wire.kv.memory import HostBytes
from wire.transports.base import LinkError, TransportUnavailable
from wire.transports.socket_links import OK, refuse
from wire.transports.sockets import seconds_until
from wire.transports.ucx import bindings as libucp
from wire.transports.ucx.devices import UcxDevices, UcxLane
from wire.transports.ucx.setup import offer_pool
from wire.transports.ucx.worker import UcpWorker


class UcxReceiverProcess:
    """It makes the offer over the connection, reports on `channel`, and works until that ends with its parent."""

    def __init__(
        self, library: str | None, interface: str, pool: int, connection: socket.socket, link: str, deadline: float
    ) -> None:
        self.channel, theirs = socket.socketpair()
        descriptors = [pool, connection.fileno(), theirs.fileno()]
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, json.dumps([library, interface, link, deadline, *descriptors])],
                env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
                stdin=subprocess.DEVNULL,
                pass_fds=descriptors,
                start_new_session=True,  # Ctrl-C is for the node to act on.
            )

    def stop(self) -> None:
        """No byte lands once this has returned. Any thread may call it."""
        self._process.kill()
        self._process.wait()

    def close(self) -> None:
        self.stop()
        self.channel.close()


def _main() -> None:
    library, interface, link, deadline, pool, connection_descriptor, channel_descriptor = json.loads(sys.argv[1])
    channel = socket.socket(fileno=channel_descriptor)
    try:
        with socket.socket(fileno=connection_descriptor) as connection:
            connection.settimeout(seconds_until(deadline))
            worker = UcpWorker(libucp.load(library), UcxDevices(UcxLane.TCP, (interface,)))
            offer_pool(worker, HostBytes(np.frombuffer(mmap.mmap(pool, 0), np.uint8)), connection, link, deadline)
        channel.sendall(OK)
    except (OSError, LinkError, TransportUnavailable) as error:
        refuse(channel, str(error))
        return

    with contextlib.closing(worker):
        while not worker.wait(channel, None):
            pass


if __name__ == "__main__":
    _main()

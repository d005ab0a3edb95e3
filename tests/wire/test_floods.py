"""More connections than a port should take, from peers that prove nothing. Each server has a process of its own."""

import asyncio
import contextlib
import logging
import os
import resource
import socket
import threading
import time

import psutil
import pytest

from tests.support.links import TENANCY_ID, Receiver, RemoteObject, Writer, in_place, options_for, wait_until
from wire.control import ControlClient, ControlServer
from wire.messages import Welcome
from wire.transports.sockets import split_address

FLOOD = 600
SECRET = "right"


class Observed:
    """Counts what its process logs, and can take its descriptors away."""

    def __init__(self):
        self._records = []
        handler = logging.Handler()
        handler.emit = self._records.append
        logging.getLogger().addHandler(handler)
        self._limits = resource.getrlimit(resource.RLIMIT_NOFILE)
        self._taken = []

    def log_lines(self):
        return [record.getMessage() for record in self._records]

    def use_up_descriptors(self):
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, self._limits[1]))
        with contextlib.suppress(OSError):
            while True:
                self._taken.append(os.open(os.devnull, os.O_RDONLY))

    def give_descriptors_back(self):
        for descriptor in self._taken:
            os.close(descriptor)
        resource.setrlimit(resource.RLIMIT_NOFILE, self._limits)


class KvPort(Observed, Receiver):
    def __init__(self, spec):
        Observed.__init__(self)
        Receiver.__init__(self, options_for(spec))

    def address(self):
        return self.endpoint().address.partition("#")[0]


class ControlPort(Observed):
    """Sends each message back."""

    def __init__(self):
        super().__init__()
        self._address = None
        threading.Thread(target=asyncio.run, args=[self._serve()], daemon=True).start()

    async def _serve(self):
        server = ControlServer("127.0.0.1", 0, SECRET)
        self._address = server.address
        async for peer, message in server.receive():
            server.send(peer, message)

    def address(self):
        wait_until(lambda: self._address)
        return self._address


@contextlib.contextmanager
def idle_connections(address, count):
    with contextlib.ExitStack() as stack:
        for _ in range(count):
            peer = stack.enter_context(socket.socket())
            peer.setblocking(False)
            peer.connect_ex(split_address(address))
            time.sleep(0.001)  # Faster ones would overflow the kernel's queue, and never reach the server.
        yield


@contextlib.asynccontextmanager
async def control_peer(address):
    """Yields a function that waits for an echo."""

    async def echo():
        client.send(Welcome())
        async with asyncio.timeout(60):
            assert await anext(client.receive()) == Welcome()

    with contextlib.closing(ControlClient(address, os.urandom(8).hex(), [SECRET], queue_while_down=True)) as client:
        yield echo


def cpu_seconds_in_half_a_second(server):
    process = psutil.Process(server.process.pid)
    before = sum(process.cpu_times()[:2])
    time.sleep(0.5)  # the span that is measured
    return sum(process.cpu_times()[:2]) - before


@pytest.mark.parametrize("spec", ["tcp", "tcp+tls"])
def test_a_flood_on_a_kv_port_is_bounded_and_a_writer_links_in_the_middle_of_it(spec):
    writer = Writer(options_for(spec))
    with RemoteObject(KvPort, spec) as server:
        address = server.address()
        process = psutil.Process(server.process.pid)
        with idle_connections(address, FLOOD):
            assert process.num_fds() < 160
            assert process.num_threads() < 160
            writer.link_to(server).write(TENANCY_ID, in_place(1, 8))
        writer.close()
        server.expect("down")
        assert 1 <= len(server.log_lines()) <= 6


def test_a_kv_port_without_descriptors_stays_idle_says_so_once_and_recovers():
    writer = Writer(options_for("tcp"))
    with RemoteObject(KvPort, "tcp") as server:
        address = server.address()
        server.use_up_descriptors()
        with idle_connections(address, 5):
            assert cpu_seconds_in_half_a_second(server) < 0.1
            wait_until(lambda: any("Too many open files" in line for line in server.log_lines()))
            assert len(server.log_lines()) == 1
        server.give_descriptors_back()
        writer.link_to(server).write(TENANCY_ID, in_place(1, 8))
        writer.close()


async def test_a_flood_on_a_control_port_is_bounded_and_its_peers_are_served_on():
    with RemoteObject(ControlPort) as server:
        address = server.address()
        process = psutil.Process(server.process.pid)
        async with control_peer(address) as echo:
            await echo()
            before = process.num_fds()
            with idle_connections(address, FLOOD):
                assert process.num_fds() - before < FLOOD / 2
                await echo()
        async with control_peer(address) as echo:
            await echo()
        assert 1 <= len(server.log_lines()) <= 6


async def test_a_control_port_without_descriptors_stays_idle_says_so_once_and_recovers():
    with RemoteObject(ControlPort) as server:
        address = server.address()
        async with control_peer(address) as echo:
            await echo()
            server.use_up_descriptors()
            with idle_connections(address, 100):
                assert cpu_seconds_in_half_a_second(server) < 0.1
                await echo()
                assert sum("Too many open files" in line for line in server.log_lines()) == 1
        server.give_descriptors_back()
        async with control_peer(address) as echo:
            await echo()


async def test_peers_that_prove_the_secret_do_not_count_against_the_bound():
    with RemoteObject(ControlPort) as server:
        address = server.address()
        async with contextlib.AsyncExitStack() as stack:
            for _ in range(140):
                echo = await stack.enter_async_context(control_peer(address))
                await echo()
        assert server.log_lines() == []

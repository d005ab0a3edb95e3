"""A node's connections, with real sockets and a DNS that the test plays."""

import asyncio
import contextlib
import socket
from types import SimpleNamespace

import pytest

from pd.core.page_pool import PagePool
from pd.node import routers as module
from pd.node.membership import Membership
from tests.support.processes import free_port
from tests.support.routers import hello
from wire.control import ControlServer
from wire.messages import NodeStats, Welcome
from wire.router_workers import RouterWorkers

SECRET = "a secret for these tests"


async def until(condition):
    async with asyncio.timeout(30):
        while not condition():  # noqa: ASYNC110
            await asyncio.sleep(0.01)


class Network:
    def __init__(self, stack):
        self.port = free_port()
        self.records = []
        self.lookups = 0
        self.routers = module.RouterConnections([f"routers.test:{self.port}"], "node", [SECRET])
        role = SimpleNamespace(stats=NodeStats, attempts=lambda router: ())
        self.membership = Membership(hello("decode"), role, PagePool(1, 1), self.routers.send)
        self._stack = stack

    def lookup(self, host, port, *_, **__):
        self.lookups += 1
        if not self.records:
            raise socket.gaierror(socket.EAI_NONAME, "no such name")
        return [(socket.AF_INET, socket.SOCK_STREAM, 0, "", (record, port)) for record in self.records]

    def spawn(self, job):
        task = asyncio.create_task(job)
        self._stack.callback(task.cancel)
        return task

    def start_router(self, host, incarnation=None):
        """It welcomes whatever it hears, until its task is cancelled."""
        server = ControlServer(host, self.port, SECRET)
        self._stack.callback(server.close)

        async def welcome():
            async for peer, _ in server.receive():
                server.send(peer, Welcome(incarnation=incarnation or host))

        return self.spawn(welcome())

    async def joined(self, *hosts):
        await until(lambda: self.membership.joined == {f"{host}:{self.port}" for host in hosts})

    async def after_lookups(self, count):
        wanted = self.lookups + count
        await until(lambda: self.lookups >= wanted)

    async def send_heartbeats(self):
        while True:
            self.membership.send_heartbeats()
            await asyncio.sleep(0.02)


@pytest.fixture
async def network(monkeypatch):
    monkeypatch.setattr(module, "LOOK_UP_S", 0.05)
    monkeypatch.setattr(module, "SILENT_S", 1.0)
    with contextlib.ExitStack() as stack:
        made = Network(stack)
        monkeypatch.setattr(socket, "getaddrinfo", made.lookup)
        stack.callback(made.routers.close, 0)
        made.spawn(made.routers.serve(made.membership, lambda: None))
        made.spawn(made.send_heartbeats())
        yield made


async def test_a_node_follows_a_name_as_routers_come_and_go(network):
    first = network.start_router("127.0.0.2")
    network.start_router("127.0.0.3")
    await network.after_lookups(2)
    assert not network.membership.joined

    network.records = ["127.0.0.2"]
    await network.joined("127.0.0.2")

    network.records = ["127.0.0.3"]  # The first is terminating, and still has streams.
    await network.after_lookups(30)
    await network.joined("127.0.0.2", "127.0.0.3")

    first.cancel()
    await network.joined("127.0.0.3")
    assert list(network.routers._connections) == [f"127.0.0.3:{network.port}"]


async def test_a_router_that_starts_while_dns_is_down_is_found_at_its_old_address(network):
    network.records = ["127.0.0.2"]
    await network.after_lookups(2)
    network.records = []
    await network.after_lookups(30)
    network.start_router("127.0.0.2")
    await network.joined("127.0.0.2")


async def test_a_router_with_two_addresses_is_joined_once(network):
    for host in ("127.0.0.2", "127.0.0.3"):
        network.start_router(host, "the same")
    network.records = ["127.0.0.2", "127.0.0.3"]
    await until(lambda: network.membership.joined)
    await network.after_lookups(20)
    assert len(network.membership.joined) == len(network.routers._connections) == 1


@pytest.mark.parametrize(("port", "index", "ports"), [(8002, 1, [8001, 8002, 8003]), (65535, 0, [65535])])
def test_the_workers_ports_are_counted_from_the_one_that_was_dialled(port, index, ports):
    assert RouterWorkers(index=index, count=3).addresses(f"10.0.0.1:{port}") == [f"10.0.0.1:{each}" for each in ports]


async def test_a_worker_that_its_router_no_longer_has_is_dropped(network):
    server = ControlServer("127.0.0.2", network.port, SECRET)
    counts = [2]

    async def answer():
        async for peer, _ in server.receive():
            server.send(peer, RouterWorkers(index=0, count=counts[-1]))

    with contextlib.closing(server):
        answering = network.spawn(answer())
        network.records = ["127.0.0.2"]
        await until(lambda: f"127.0.0.2:{network.port + 1}" in network.routers._connections)
        counts.append(1)
        await until(lambda: list(network.routers._connections) == [f"127.0.0.2:{network.port}"])
        answering.cancel()

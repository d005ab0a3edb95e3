import queue
import socket
import struct

import numpy as np
import pytest

from tests.support.processes import wait_until
from wire.memory import PoolMemory
from wire.messages import Endpoint, Ticket
from wire.plan import Copies, Ranges
from wire.transports.base import LinkError, LinkEvents, Options
from wire.transports.choice import TRANSPORTS, open_link, usable

SIZE = 16 * 2**20
TICKET = Ticket("life", 3, 5)
NAME = "n" * 32
KEY = "k" * 32

every_transport = pytest.mark.parametrize("ends", list(TRANSPORTS), indirect=True)
tcp_only = pytest.mark.parametrize("ends", ["tcp"], indirect=True)


def ranges(*pieces):
    return Ranges(*np.array(pieces, np.int64).T)


class Ends:
    def __init__(self, name):
        self.transport = TRANSPORTS[name](Options(name))
        self.source = PoolMemory(SIZE, shareable=False)
        self.source.bytes[:] = np.random.default_rng(0).integers(1, 256, SIZE, np.uint8)
        self.target = PoolMemory(SIZE, shareable=True)
        self.events = queue.Queue()
        events = LinkEvents(lambda link: self.events.put(("up", link)), lambda link: self.events.put(("down", link)))
        self.listener = self.transport.listen(self.target, "127.0.0.1", KEY, events)

    def connect(self, allowed=(0, SIZE)):
        link = self.transport.connect(self.source, self.listener.endpoint, KEY, NAME)
        self.expect("up")
        self.listener.allow(NAME, TICKET, ranges(allowed))
        return link

    def expect(self, event):
        assert self.events.get(timeout=30) == (event, NAME)


@pytest.fixture
def ends(request):
    ends = Ends(request.param)
    yield ends
    ends.listener.close()


@every_transport
@pytest.mark.parametrize(
    "pieces",
    [[(5, 100, 1), (1000, 4096, 9_000_000), (77, 15_000_000, 300)], [(2 * n, 3 * n + 1, 2) for n in range(70_000)]],
    ids=["few and large", "more than a frame holds"],
)
def test_bytes_land_where_they_should_and_nowhere_else(ends, pieces):
    expected = np.zeros(SIZE, np.uint8)
    for source, target, length in pieces:
        expected[target : target + length] = ends.source.bytes[source : source + length]

    link = ends.connect()
    sources, targets, lengths = np.array(pieces, np.int64).T
    link.write(TICKET, Copies(Ranges(sources, lengths), Ranges(targets, lengths)))
    assert np.array_equal(ends.target.bytes, expected)
    assert link.is_open()
    link.close()
    ends.expect("down")


@every_transport
def test_a_fenced_link_writes_nothing(ends):
    link = ends.connect()
    ends.listener.fence(NAME)
    wait_until(lambda: not link.is_open())
    with pytest.raises(LinkError):
        link.write(TICKET, Copies(ranges((0, 8)), ranges((0, 8))))
    link.close()
    ends.expect("down")
    assert not ends.target.bytes.any()


@every_transport
def test_a_wrong_key_gets_no_link_and_the_listener_serves_on(ends):
    with pytest.raises(LinkError):
        ends.transport.connect(ends.source, ends.listener.endpoint, "x" * 32, NAME)
    assert ends.events.empty()
    ends.connect().close()


@tcp_only
@pytest.mark.parametrize(
    ("ticket", "target"),
    [(TICKET, (99, 8)), (TICKET, (193, 8)), (TICKET, (-8, 8)), (TICKET._replace(generation=4), (100, 8))],
)
def test_tcp_refuses_a_write_outside_the_tenancy(ends, ticket, target):
    link = ends.connect(allowed=(100, 100))
    with pytest.raises(LinkError):
        link.write(ticket, Copies(ranges((0, 8)), ranges(target)))
    ends.expect("down")
    assert not ends.target.bytes.any()
    link.close()


@tcp_only
def test_no_byte_lands_after_a_revoke_in_the_middle_of_a_frame(ends):
    host, port = ends.listener.endpoint.address.split(":")
    with socket.create_connection((host, int(port))) as writer:
        writer.sendall((KEY + NAME).encode())
        ends.expect("up")
        ends.listener.allow(NAME, TICKET, ranges((0, 8)))
        writer.sendall(struct.pack("<QQQqq", TICKET.slot, TICKET.generation, 1, 0, 8) + b"1234")
        wait_until(lambda: ends.target.bytes[3])

        ends.listener.revoke(TICKET)
        writer.sendall(b"5678")
        ends.expect("down")
    assert bytes(ends.target.bytes[:8]) == b"1234\0\0\0\0"


@tcp_only
def test_auto_falls_back_to_tcp_when_shm_does_not_connect(ends):
    elsewhere = Endpoint(transport="shm", address="on-another-host")
    transport, link = open_link(ends.source, usable(Options()), (elsewhere, ends.listener.endpoint), KEY, NAME)
    assert transport == "tcp"
    link.close()

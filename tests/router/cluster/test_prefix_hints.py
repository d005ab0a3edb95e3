"""A router's copy of a node's prefix hints, when heartbeats are lost, late or repeated."""

from types import SimpleNamespace

import pytest

from pd.core.page_pool import PagePool
from pd.node.membership import Membership
from tests.support.routers import PAGE, RouterHarness, hello
from wire.messages import Heartbeat, NodeStats


class Network:
    """A node's real membership and page pool, with real routers. The test delivers the node's messages."""

    def __init__(self, *routers):
        self.pool = PagePool(100, PAGE)
        self.routers = {}
        self.in_flight = []
        role = SimpleNamespace(stats=NodeStats, attempts=lambda router: ())
        self.node = Membership(hello("decode"), role, self.pool, lambda *sent: self.in_flight.append(sent))
        for name in routers:
            self.add_router(name)

    def add_router(self, name):
        self.routers[name] = RouterHarness()
        self.node.add_router(name)
        self.run()

    def cache(self, *keys):
        for key in keys:
            self.pool.record_event(key, added=True)

    def evict(self, *keys):
        for key in keys:
            self.pool.record_event(key, added=False)

    def send_heartbeats(self):
        """Returns what the node has sent, and delivers none of it."""
        self.node.send_heartbeats()
        sent, self.in_flight = self.in_flight, []
        return sent

    def deliver(self, sent):
        for name, message in sent:
            self.routers[name].say("decode", message)

    def run(self, rounds=3):
        """Loses nothing. Returns the heartbeats."""
        heartbeats = []
        for _ in range(rounds):
            sent = self.send_heartbeats()
            self.deliver(sent)
            heartbeats += [(name, message) for name, message in sent if isinstance(message, Heartbeat)]
            for name, story in self.routers.items():
                story.wait(0.5)
                for message in story._mail.pop("decode", []):
                    self.node.receive(name, message)
        return heartbeats

    def hints(self, router="a"):
        return self.routers[router].cluster.registry.nodes[b"decode"].prefixes


def test_a_lost_heartbeat_is_made_up_for():
    network = Network("a")
    network.cache(b"old", b"kept")
    network.run()
    network.cache(b"new")
    network.evict(b"old")
    network.send_heartbeats()
    network.run()
    assert network.hints() == {b"kept", b"new"}


def test_a_repeated_heartbeat_undoes_nothing():
    network = Network("a")
    network.cache(b"gone")
    first = network.send_heartbeats()
    network.deliver(first)
    network.evict(b"gone")
    network.run()
    network.deliver(first)
    assert network.hints() == set()


def test_a_lost_full_list_is_asked_for_again():
    network = Network("a")
    network.cache(b"key")
    network.send_heartbeats()
    network.run(rounds=1)
    network.send_heartbeats()
    network.run()
    assert network.hints() == {b"key"}


def test_only_the_router_that_missed_a_heartbeat_gets_all_hashes_again_and_only_once():
    network = Network("a", "b")
    network.cache(b"key")
    network.deliver([(name, message) for name, message in network.send_heartbeats() if name == "b"])
    network.deliver(network.send_heartbeats())
    network.routers["a"].wait(2)  # Four heartbeats ask before the node answers.
    for heartbeat in network.routers["a"].mail("decode", heartbeats=True):
        network.node.receive("a", heartbeat)
        network.node.send_heartbeats()

    assert [name for name, heartbeat in network.run() if heartbeat.prefixes_added] == ["a"]
    assert network.hints("a") == network.hints("b") == {b"key"}


@pytest.mark.parametrize("name", ["a", "b"], ids=["restarted", "joined later"])
def test_a_new_router_learns_all_hashes_although_the_first_list_is_lost(name):
    network = Network("a")
    network.cache(b"key")
    network.run()
    network.routers[name] = RouterHarness()
    if name == "b":
        network.node.add_router(name)

    while not network.in_flight or not isinstance(network.in_flight[-1][1], Heartbeat):
        network.run(rounds=1)
    network.in_flight.clear()
    network.run()
    assert network.hints(name) == {b"key"}


def test_a_router_that_drops_too_many_hints_gets_the_true_ones_back():
    network = Network("a")
    network.cache(b"hot")
    network.run()
    too_many = [b"%d" % number for number in range(201)]
    network.cache(*too_many)
    network.deliver(network.send_heartbeats())
    assert network.hints() == set()

    network.evict(*too_many)
    network.run()
    assert network.hints() == {b"hot"}


def test_many_hashes_arrive_whole_in_heartbeats_of_a_bounded_size(monkeypatch):
    monkeypatch.setattr("pd.node.hints.MAX_HINTS", 8)
    network = Network()
    keys = [b"%d" % number for number in range(60)]
    network.cache(*keys)
    network.add_router("a")
    network.evict(keys[0], keys[-1])  # One has been sent by now, and the other has not.

    sizes = [len(each.prefixes_added + each.prefixes_evicted) for _, each in network.run(rounds=8)]
    assert max(sizes) == 8
    assert network.hints() == set(keys[1:-1])

"""The simulator's cluster on a good network, stepped to a chosen moment."""

import itertools

import pytest

from tests.simulation.cluster import Client, Cluster
from tests.simulation.nodes import POOL_TOKENS

PROMPT = list(range(100, 122))  # The prefill node computes 21 tokens, in chunks of 8.
REPLY = 10


class Pair(Cluster):
    def __init__(self):
        super().__init__(seed=0)
        self.router = self.routers["router-0"]
        self.prefill, self.decode = self.start("prefill"), self.start("decode")
        self.world.run_for(1)

    def run_until(self, condition):
        self.world.run_until(condition, self.world.now + 60)


def computes(node, position):
    return node.step and any(
        scheduled.start <= position < scheduled.start + len(scheduled.tokens) for scheduled in node.step.batch
    )


STAGES = {
    "first chunk": lambda pair: computes(pair.prefill, 0),
    "last chunk": lambda pair: computes(pair.prefill, 20),
    "in a copy": lambda pair: any(connection.writes_in_flight for connection in pair.prefill.connections),
    "checksum pending": lambda pair: any(
        each.unverified_spans for each in pair.decode.transfer_server.tenancies.by_attempt.values()
    ),
    "first decode step": lambda pair: computes(pair.decode, 21),
    "middle decode step": lambda pair: computes(pair.decode, 25),
    "last decode step": lambda pair: computes(pair.decode, 21 + REPLY - 1),
}


@pytest.mark.parametrize(("stage", "exhausted"), list(itertools.product(STAGES, [False, True])))
def test_a_hang_up_at_any_stage_gives_every_page_back_on_both_nodes(stage, exhausted):
    pair = Pair()
    client = Client(pair.router, PROMPT, REPLY)
    pair.run_until(lambda: STAGES[stage](pair))

    pools = [node.loaded.engine.pool for node in (pair.prefill, pair.decode)] if exhausted else []
    taken = [[pool.allocate() for _ in range(pool.available)] for pool in pools]
    pair.prefill.lent_pages, pair.decode.lent_pages = map(len, taken or [[], []])
    client.hang_up()
    pair.run_until(lambda: all(node.role.stats().pages_held == node.lent_pages for node in pair.living))
    assert len(client.tokens) < REPLY

    for pool, pages in zip(pools, taken, strict=True):
        pool.release(pages)
    pair.prefill.lent_pages = pair.decode.lent_pages = 0
    again = Client(pair.router, PROMPT, REPLY)
    pair.settle()
    assert again.outcome == "answered"


def test_a_long_prompt_does_not_take_the_pages_that_a_decoding_sequence_needs():
    pair = Pair()
    decoding = Client(pair.router, [1], 12)
    pair.run_until(lambda: decoding.tokens)
    long = Client(pair.router, list(range(POOL_TOKENS - 5)), 1)
    pair.run_until(lambda: long.outcome)
    assert (decoding.outcome, long.outcome, pair.decode.role.stats().preemptions) == ("answered", "answered", 0)


def test_a_dead_routers_leases_expire():
    pair = Pair()
    Client(pair.router, PROMPT, REPLY)
    pair.prefill.pause(100)
    pair.run_until(lambda: pair.decode.role.stats().pages_held)
    pair.router.die()
    pair.world.run_for(14)
    assert not pair.decode.is_free
    pair.world.run_for(2)
    assert pair.decode.is_free

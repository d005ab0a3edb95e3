"""A node's queue of prompts to score, with a scorer that the test holds up."""

import asyncio
import threading
from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest

from pd.node.features.compression import CompressingRole, CompressionConfig
from pd.node.role import NodeContext
from pd.runtime.cpu_sharing import CoreAllocation
from wire.messages import CompressPrompt, NodeStats

BREAKS = 13


class ScoringNode:
    """Each of a prompt's tokens is the same number, which also names the request."""

    def __init__(self):
        self.now = 0.0
        self.passes = []  # the token of each forward pass that the scorer began
        self.events = Counter()
        self.cores = CoreAllocation(1)
        self.replies = asyncio.Queue()
        self.may_go_on = threading.Event()
        role = SimpleNamespace(
            serve=asyncio.Event().wait, stats=NodeStats, tick=lambda: None, on_step=lambda outputs: None
        )
        context = NodeContext("", None, lambda: self.now, self._send, lambda: self.cores.set_busy(False), [])
        self.role = CompressingRole(
            CompressionConfig(self._score, 50, 256, 0.5, 2, self.cores, self.events), role, context
        )

    def _send(self, router, message):
        self.replies.put_nowait(message)

    def _score(self, window, salt):
        for scores in None, np.zeros(len(window), np.float32):
            self.passes.append(window[0])
            assert self.may_go_on.wait(30)
            if window[0] == BREAKS:
                raise ArithmeticError("planted")
            yield scores

    def request(self, token, length=400, router="router"):
        self.role.on_compress_prompt(router, CompressPrompt(request=str(token), tokens=(token,) * length))

    async def begun(self):
        while not self.passes:  # noqa: ASYNC110
            await asyncio.sleep(0.001)

    async def wait_for_replies(self, count):
        self.may_go_on.set()
        return [await self.replies.get() for _ in range(count)]


@pytest.fixture
async def node():
    node = ScoringNode()
    serving = asyncio.ensure_future(node.role.serve())
    yield node
    node.may_go_on.set()
    assert not serving.done()
    serving.cancel()


async def test_a_short_prompt_overtakes_a_long_one_and_a_repeat_is_scored_once(node):
    node.request(1, 3200)
    await node.begun()
    node.request(2)
    node.request(1, 3200)

    short, long = await node.wait_for_replies(2)
    assert (short.kept, long.kept) == (((0, 64), (288, 400)), ((0, 1504), (3104, 3200)))
    assert node.passes == [1, 1, 2, 2, *[1] * 6]
    assert node.events == {
        "compression_prompts": 2,
        "compression_tokens_kept": 1776,
        "compression_tokens_dropped": 1824,
    }


@pytest.mark.parametrize("way", ["withdrawn", "not repeated"])
async def test_a_job_that_nobody_wants_stops_at_the_next_pass(node, way):
    node.request(1, 3200)
    node.request(2, 3200)
    await node.begun()
    if way == "withdrawn":
        node.request(1, 0)
    else:
        node.now = 60
        node.request(2, 3200)
        node.role.tick()

    [reply] = await node.wait_for_replies(1)
    assert (reply.request, node.passes.count(1), node.events["compression_withdrawals"]) == ("2", 1, 1)


async def test_each_prompt_that_cannot_be_scored_is_told_why_and_harms_no_other(node):
    node.request(1, 256)
    for token in 50, BREAKS, 2, 3:
        node.request(token)
    node.request(4, router="another")

    replies = await node.wait_for_replies(6)
    assert [reply.request for reply in replies if reply.kept] == ["2", "4"]
    for reply, words in zip(replies, ["above 256", "outside", "full", "planted"], strict=False):
        assert words in reply.detail


async def test_a_node_that_scores_is_busy_and_keeps_its_cores(node):
    node.request(1)
    await node.begun()
    node.role.on_step([])
    node.cores.set_busy(False)
    await asyncio.sleep(0)
    assert node.cores.busy_flags[0]

    node.now = 2
    await node.wait_for_replies(1)
    assert (node.cores.busy_flags[0], node.role.stats().busy_s) == (0, 2)


async def test_a_node_can_stop_in_the_middle_of_a_pass():
    node = ScoringNode()
    serving = asyncio.ensure_future(node.role.serve())
    node.request(1)
    await node.begun()
    serving.cancel()
    await asyncio.wait([serving], timeout=10)
    node.may_go_on.set()
    assert serving.done() and node.replies.empty()

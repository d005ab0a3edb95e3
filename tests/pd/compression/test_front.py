"""A node's queue of questions, with a scorer that the test holds up."""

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


class Node:
    """Each of a prompt's tokens is the same number, which also names the question."""

    def __init__(self):
        self.now, self.executor, self.events, self.cores = 0.0, [], Counter(), CoreAllocation(1)
        self.answers, self.may_go_on = asyncio.Queue(), threading.Event()
        role = SimpleNamespace(
            serve=asyncio.Event().wait, load=NodeStats, tick=lambda: None, stepped=lambda progress: None
        )
        shell = NodeContext("", None, lambda: self.now, self._send, lambda: self.cores.set_busy(False), [])
        self.front = CompressingRole(
            CompressionConfig(self._read, 50, 256, 0.5, 2, self.cores, self.events), role, shell
        )

    def _send(self, router, message):
        self.answers.put_nowait(message)

    def _read(self, window, salt):
        for scores in None, np.zeros(len(window), np.float32):
            self.executor.append(window[0])
            assert self.may_go_on.wait(30)
            if window[0] == BREAKS:
                raise ArithmeticError("planted")
            yield scores

    def ask(self, token, length=400, router="router"):
        self.front.on_select(router, CompressPrompt(request=str(token), tokens=(token,) * length))

    async def begun(self):
        while not self.executor:  # noqa: ASYNC110
            await asyncio.sleep(0.001)

    async def answered(self, count):
        self.may_go_on.set()
        return [await self.answers.get() for _ in range(count)]


@pytest.fixture
async def node():
    node = Node()
    serving = asyncio.ensure_future(node.front.serve())
    yield node
    node.may_go_on.set()
    assert not serving.done()
    serving.cancel()


async def test_a_short_prompt_passes_a_long_one_and_a_repeat_is_scored_once(node):
    node.ask(1, 3200)
    await node.begun()
    node.ask(2)
    node.ask(1, 3200)

    short, long = await node.answered(2)
    assert (short.kept, long.kept) == (((0, 64), (288, 400)), ((0, 1504), (3104, 3200)))
    assert node.executor == [1, 1, 2, 2, *[1] * 6]
    assert node.events == {
        "compression_prompts": 2,
        "compression_tokens_kept": 1776,
        "compression_tokens_dropped": 1824,
    }


@pytest.mark.parametrize("way", ["withdrawn", "not repeated"])
async def test_a_question_that_nobody_wants_stops_at_the_next_pass(node, way):
    node.ask(1, 3200)
    node.ask(2, 3200)
    await node.begun()
    if way == "withdrawn":
        node.ask(1, 0)
    else:
        node.now = 60
        node.ask(2, 3200)
        node.front.tick()

    [answer] = await node.answered(1)
    assert (answer.request, node.executor.count(1), node.events["compression_withdrawals"]) == ("2", 1, 1)


async def test_each_question_that_cannot_be_answered_is_told_why_and_harms_no_other(node):
    node.ask(1, 256)
    for token in 50, BREAKS, 2, 3:
        node.ask(token)
    node.ask(4, router="another")

    answers = await node.answered(6)
    assert [answer.request for answer in answers if answer.kept] == ["2", "4"]
    for answer, words in zip(answers, ["above 256", "outside", "full", "planted"], strict=False):
        assert words in answer.detail


async def test_a_node_that_scores_is_busy_and_keeps_its_cores(node):
    node.ask(1)
    await node.begun()
    node.front.stepped([])
    node.cores.set_busy(False)
    await asyncio.sleep(0)
    assert node.cores.busy_flags[0]

    node.now = 2
    await node.answered(1)
    assert (node.cores.busy_flags[0], node.front.load().busy_s) == (0, 2)


async def test_a_node_can_stop_in_the_middle_of_a_pass():
    node = Node()
    serving = asyncio.ensure_future(node.front.serve())
    node.ask(1)
    await node.begun()
    serving.cancel()
    await asyncio.wait([serving], timeout=10)
    node.may_go_on.set()
    assert serving.done() and node.answers.empty()

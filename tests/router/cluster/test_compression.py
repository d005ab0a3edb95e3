"""Compression jobs, on nodes that the test plays."""

import pytest

from router.cluster import compression
from router.cluster.compression import CompressionJob
from tests.support.routers import RouterHarness
from wire.messages import CompressPrompt, Goodbye, Heartbeat, NodeStats, PromptCompressed

PROMPT = tuple(range(100, 130))
RANGES, KEPT = ((0, 2), (10, 11), (29, 30)), (100, 101, 110, 129)


class CompressionHarness(RouterHarness):
    def __init__(self, *names, **changes):
        super().__init__()
        self.names = names
        for name in names:
            self.join(name, compress_above=20, **changes)

    def submit_job(self, name, prompt=PROMPT):
        job = CompressionJob(CompressPrompt(request=name, tokens=prompt), 30, self.events[name].append)
        self.cluster.compression.submit(job, self.now)
        return job

    def sent_jobs(self):
        """Each job since the last look, with its node."""
        return [(name, command.request) for name in self.names for command in self.mail(name) if command.tokens]


def test_only_a_longer_prompt_that_can_be_served_is_compressed():
    story = CompressionHarness("prefill-0")
    story.join("decode")
    should_compress = story.cluster.compression.should_compress
    assert should_compress(21, {"seed"})
    assert not should_compress(20, set())
    assert not should_compress(21, {"grammar"})


def test_a_job_is_resent_until_its_one_result():
    story = CompressionHarness("prefill-0")
    story.join("prefill-plain")
    story.submit_job("a")
    story.wait(5)
    assert story.sent_jobs() == [("prefill-0", "a")] * 3

    story.say("prefill-plain", PromptCompressed(request="a", kept=((0, 30),)))
    for _ in range(2):
        story.say("prefill-0", PromptCompressed(request="a", kept=RANGES))
    story.wait(5)
    assert (story.events["a"], story.mail("prefill-0")) == ([KEPT], [CompressPrompt(request="a")])


def reply_with(*ranges):
    return lambda story, node: story.say(node, PromptCompressed(request="a", kept=ranges))


FAILURES = {
    "fails": reply_with(),
    "no head": reply_with((1, 30)),
    "no tail": reply_with((0, 29)),
    "past the end": reply_with((0, 2), (20, 31)),
    "overlap": reply_with((0, 12), (10, 30)),
    "backwards": reply_with((0, 2), (40, 5), (29, 30)),
    "dies": lambda story, node: story.disconnected.add(node),
    "stuck": lambda story, node: story.say(node, Goodbye(detail="stuck", drained=False)),
    "drains": lambda story, node: story.say(node, Heartbeat(stats=NodeStats(), attempts=(), draining=True)),
    "never answers": lambda story, node: story.wait(compression.REPLY_TIMEOUT_S),
}


@pytest.mark.parametrize("failure", FAILURES)
def test_another_node_is_asked_once_and_then_the_prompt_is_prefilled_whole(failure):
    story, tried = CompressionHarness("prefill-0", "prefill-1", "prefill-2"), []
    story.submit_job("a")
    for _ in range(2):
        assert not story.events["a"]
        [node] = {node for node, _ in story.sent_jobs()} - set(tried)
        tried.append(node)
        FAILURES[failure](story, node)
        story.wait(1)
    assert story.events["a"] == [PROMPT]


def test_jobs_spread_over_nodes_and_then_wait_in_order():
    story = CompressionHarness("prefill-0", "prefill-1", max_requests=1)
    jobs = {name: story.submit_job(name) for name in "abcde"}
    nodes = {request: node for node, request in story.sent_jobs()}
    assert sorted(nodes) == ["a", "b"] and nodes["a"] != nodes["b"]

    story.say(nodes["b"], PromptCompressed(request="b", kept=RANGES))
    assert story.sent_jobs() == [(nodes["b"], "c")]
    story.cluster.compression.cancel(jobs["a"])
    story.wait(0.5)
    assert story.sent_jobs() == [(nodes["a"], "d")]

    story.wait(30)
    assert [story.events[name] for name in "abcde"] == [[], [KEPT], [], [], [PROMPT]]


def test_only_so_many_jobs_wait(monkeypatch):
    monkeypatch.setattr(compression, "MAX_JOBS", 2)
    story = CompressionHarness("prefill-0", max_requests=1)
    for name in "abc":
        story.submit_job(name)
    assert [story.events[name] for name in "abc"] == [[], [], [PROMPT]]


def test_jobs_with_one_prefix_go_to_one_idle_node():
    story, nodes = CompressionHarness(*(f"prefill-{number}" for number in range(8))), set()
    for ending in range(8):
        story.cluster.compression.cancel(story.submit_job("a", (*range(300), ending)))
        nodes.update(story.sent_jobs())
    assert len(nodes) == 1

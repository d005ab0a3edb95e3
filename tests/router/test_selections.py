"""Questions to scorers that the test plays."""

import pytest

from router.cluster import compression as selections
from router.cluster.compression import CompressionJob
from tests.support.routers import RouterHarness
from wire.messages import CompressPrompt, Goodbye, Heartbeat, NodeStats, PromptCompressed

PROMPT = tuple(range(100, 130))
RUNS, KEPT = ((0, 2), (10, 11), (29, 30)), (100, 101, 110, 129)


class Scoring(RouterHarness):
    def __init__(self, *names, **changes):
        super().__init__()
        self.names = names
        for name in names:
            self.join(name, compress_above=20, **changes)

    def ask(self, name, prompt=PROMPT):
        question = CompressionJob(CompressPrompt(request=name, tokens=prompt), 30, self.events[name].append)
        self.cluster.compression.submit(question, self.now)
        return question

    def asked(self):
        """Each question since the last look, with its node."""
        return [(name, order.request) for name in self.names for order in self.mail(name) if order.tokens]


def test_only_a_longer_prompt_that_can_be_served_is_worth_asking_about():
    story = Scoring("prefill-0")
    story.join("decode")
    is_worth_asking = story.cluster.compression.should_compress
    assert is_worth_asking(21, {"seed"})
    assert not is_worth_asking(20, set())
    assert not is_worth_asking(21, {"grammar"})


def test_a_question_is_repeated_until_its_one_answer():
    story = Scoring("prefill-0")
    story.join("prefill-plain")
    story.ask("a")
    story.wait(5)
    assert story.asked() == [("prefill-0", "a")] * 3

    story.say("prefill-plain", PromptCompressed(request="a", kept=((0, 30),)))
    for _ in range(2):
        story.say("prefill-0", PromptCompressed(request="a", kept=RUNS))
    story.wait(5)
    assert (story.events["a"], story.mail("prefill-0")) == ([KEPT], [CompressPrompt(request="a")])


def say_runs(*runs):
    return lambda story, node: story.say(node, PromptCompressed(request="a", kept=runs))


MISHAPS = {
    "fails": say_runs(),
    "no head": say_runs((1, 30)),
    "no tail": say_runs((0, 29)),
    "past the end": say_runs((0, 2), (20, 31)),
    "overlap": say_runs((0, 12), (10, 30)),
    "backwards": say_runs((0, 2), (40, 5), (29, 30)),
    "dies": lambda story, node: story.disconnected.add(node),
    "stuck": lambda story, node: story.say(node, Goodbye(detail="stuck", drained=False)),
    "drains": lambda story, node: story.say(node, Heartbeat(stats=NodeStats(), attempts=(), draining=True)),
    "never answers": lambda story, node: story.wait(selections.ANSWER_WAIT_S),
}


@pytest.mark.parametrize("mishap", MISHAPS)
def test_another_node_is_asked_once_and_then_the_prompt_is_read_whole(mishap):
    story, tried = Scoring("prefill-0", "prefill-1", "prefill-2"), []
    story.ask("a")
    for _ in range(2):
        assert not story.events["a"]
        [node] = {node for node, _ in story.asked()} - set(tried)
        tried.append(node)
        MISHAPS[mishap](story, node)
        story.wait(1)
    assert story.events["a"] == [PROMPT]


def test_questions_spread_over_nodes_and_then_wait_in_order():
    story = Scoring("prefill-0", "prefill-1", max_requests=1)
    questions = {name: story.ask(name) for name in "abcde"}
    nodes = {request: node for node, request in story.asked()}
    assert sorted(nodes) == ["a", "b"] and nodes["a"] != nodes["b"]

    story.say(nodes["b"], PromptCompressed(request="b", kept=RUNS))
    assert story.asked() == [(nodes["b"], "c")]
    story.cluster.compression.cancel(questions["a"])
    story.wait(0.5)
    assert story.asked() == [(nodes["a"], "d")]

    story.wait(30)
    assert [story.events[name] for name in "abcde"] == [[], [KEPT], [], [], [PROMPT]]


def test_only_so_many_questions_wait(monkeypatch):
    monkeypatch.setattr(selections, "MAX_QUESTIONS", 2)
    story = Scoring("prefill-0", max_requests=1)
    for name in "abc":
        story.ask(name)
    assert [story.events[name] for name in "abc"] == [[], [], [PROMPT]]


def test_questions_about_one_text_go_to_one_idle_node():
    story, nodes = Scoring(*(f"prefill-{number}" for number in range(8))), set()
    for ending in range(8):
        story.cluster.compression.cancel(story.ask("a", (*range(300), ending)))
        nodes.update(story.asked())
    assert len(nodes) == 1

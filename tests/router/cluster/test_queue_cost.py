"""No event costs more in a long queue than in a short one. The cost is counted in lines of Python that run."""

import sys

import pytest

from router.cluster.queue import RequestEntry
from router.errors import stopping
from tests.support.routers import RouterHarness
from wire.messages import Prefilled

SHORT, LONG = 100, 1000


@pytest.fixture(autouse=True)
def visible_scans(monkeypatch):
    """Makes a scan such as `entry in entries` run Python, so that it is counted too."""
    monkeypatch.setattr(RequestEntry, "__eq__", lambda self, other: self is other)


def count_lines(action, *arguments):
    lines = 0

    def trace(frame, event, argument):
        nonlocal lines
        lines += event == "line"
        return trace

    previous = sys.gettrace()
    sys.settrace(trace)
    try:
        action(*arguments)
    finally:
        sys.settrace(previous)
    return lines


def congested(waiting, lacking, **settings):
    """One request runs, and the others wait for a decode slot, for pages or for the prefill node."""
    story = RouterHarness(**{"max_queue": waiting + 1} | settings)
    story.join("decode", max_requests=1 if lacking == "slots" else 16)
    story.join("prefill", max_requests=1)
    story.submit("running")
    [reserve] = story.reserves()
    story.grant("decode", reserve, needs_transfer=True)
    story.running = reserve.attempt
    story.heartbeat("decode", reserve.attempt, pages_held=100 if lacking == "pages" else 3)
    for index in range(waiting):
        story.submit(f"waiting-{index}", prompt_tokens=20 + index % 7)
    assert story.cluster.dispatcher.queued == waiting
    return story


def submit_past_the_limit(story):
    story.submit("last")
    story.submit("one too many")


def finish_and_start_the_next(story):
    story.say("prefill", Prefilled(attempt=story.running))
    story.generate("decode", story.running, 0, 70, "stop")
    story.heartbeat("decode")
    story.grant("decode", story.reserves()[0])


EVENTS = {
    "submit": lambda story: story.submit("new"),
    "overflow": submit_past_the_limit,
    "tick": lambda story: story.wait(0.5),
    "heartbeat": lambda story: story.heartbeat("prefill", story.running),
    "finish": finish_and_start_the_next,
    "cancel": lambda story: story.cluster.dispatcher.cancel(next(reversed(story.requests.values()))),
    "status": lambda story: story.cluster.dispatcher.queued_for(),
}


@pytest.mark.parametrize("lacking", ["slots", "pages", "prefill"])
@pytest.mark.parametrize("event", EVENTS.values(), ids=EVENTS)
def test_an_event_costs_the_same_however_long_the_queue_is(event, lacking):
    short, long = (count_lines(event, congested(waiting, lacking)) for waiting in (SHORT, LONG))
    assert long <= 1.1 * short


def test_a_lease_from_the_back_of_the_queue_costs_the_same_however_long_it_is():
    def cost(waiting):
        story = congested(waiting, "prefill")
        story.submit("needs no prefill node", prompt_tokens=1)
        return count_lines(story.grant, "decode", *story.reserves())

    assert cost(LONG) <= 1.1 * cost(SHORT)


def test_a_heartbeat_costs_the_same_however_many_suspects_wait_in_isolation():
    def cost(waiting):
        story = RouterHarness()
        story.join("decode-0")
        story.submit("suspect")
        story.grant("decode-0", *story.reserves("decode-0"))
        story.join("decode-1")
        story.disconnected.add("decode-0")
        story.wait(0.5)
        for index in range(waiting):
            story.submit(f"same-prompt-{index}")
        assert story.cluster.dispatcher.queued == waiting
        return count_lines(story.heartbeat, "decode-1")

    assert cost(400) <= 1.1 * cost(100)


def hang_up(story):
    for request in reversed(story.requests.values()):
        story.cluster.dispatcher.cancel(request)


def time_out(story):
    story.now += 30
    story.cluster.tick(story.now)


@pytest.mark.parametrize("end", [hang_up, time_out, lambda story: story.cluster.dispatcher.fail_all(stopping())])
def test_ending_all_requests_costs_the_same_for_each(end):
    def cost_of_each(waiting):
        story = congested(waiting, "slots")
        lines = count_lines(end, story)
        assert story.cluster.dispatcher.queued == 0
        return lines / waiting

    assert cost_of_each(LONG) <= 1.1 * cost_of_each(SHORT)

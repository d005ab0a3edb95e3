"""Who may join a router, and when a node counts as lost."""

import pytest

from tests.support.routers import RouterHarness, layout
from wire.messages import MessageRefused, UnknownNode, Welcome


@pytest.fixture
def story():
    story = RouterHarness()
    assert isinstance(story.join("decode"), Welcome)
    return story


@pytest.mark.parametrize(
    ("changes", "values"),
    [
        ({"layout_version": 77}, ["77", "1"]),
        ({"config_digest": "theirs"}, ["theirs", "config"]),
        ({"fingerprint": "theirs"}, ["theirs", "weights"]),
        ({"layout": layout("float32")}, ["float32", "bfloat16"]),
    ],
)
def test_a_node_that_does_not_fit_is_refused_with_both_values(story, changes, values):
    answer = story.join("prefill", **changes)
    assert isinstance(answer, MessageRefused)
    assert all(value in answer.detail for value in values)
    assert story.states() == {"decode": "ready"}


def test_a_repeated_hello_gets_the_same_reply_and_an_unknown_node_is_told_so(story):
    assert isinstance(story.join("decode"), Welcome)
    story.heartbeat("prefill")
    assert story.mail("prefill") == [UnknownNode()]
    assert story.states() == {"decode": "ready"}


def test_capabilities_are_what_some_decode_node_has_and_exact_needs_one_arithmetic(story):
    assert story.cluster.registry.capabilities() == {"seed", "exact"}
    story.join("prefill", arithmetic_id="other")
    assert story.cluster.registry.capabilities() == {"seed"}
    story.join("decode-1", capabilities={"seed": False, "top_k": True})
    assert story.cluster.registry.capabilities() == {"seed", "top_k"}


def test_a_silent_node_is_lost_within_ten_seconds_and_may_join_again(story):
    story.silent.add("decode")
    story.wait(7.5)
    assert story.states() == {"decode": "ready"}
    story.wait(1)
    assert story.states() == {"decode": "lost"}
    assert isinstance(story.join("decode"), Welcome)
    assert story.states() == {"decode": "ready"}


def test_a_closed_connection_moves_its_requests_with_their_tokens(story):
    story.submit("a")
    [reserve] = story.mail("decode")
    story.grant("decode", reserve)
    story.generate("decode", reserve.attempt, 0, 70)
    story.join("decode-1")

    story.disconnected.add("decode")
    story.wait(0.5)
    assert story.states() == {"decode": "lost", "decode-1": "ready"}
    assert [(reserve.attempt, reserve.generated) for reserve in story.mail("decode-1")] == [(("a", 2), (70,))]


def test_heartbeats_renew_attempts_and_one_that_the_node_never_got_is_tried_again(story):
    story.submit("heard")
    story.submit("dropped")
    heard, dropped = (reserve.attempt for reserve in story.mail("decode"))
    story.wait(5)
    assert story.mail("decode", heartbeats=True)[0].attempts == (heard, dropped)

    story.heartbeat("decode", heard)
    assert [(message.type, message.attempt) for message in story.mail("decode")] == [
        ("release", ("dropped", 1)),
        ("reserve", ("dropped", 2)),
    ]

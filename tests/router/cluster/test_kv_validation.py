"""A prefill node of another engine gets no user's request until a decode node has found its KV right."""

import pytest

from router.cluster.request import Leased
from tests.support.routers import RouterHarness
from wire.messages import Checked, Failed, MessageRefused, Prefill, Prefilled, Reason, Release, RequestDeclined

CHECKER = {"capabilities": {"seed": True, "exact": True, "checks_kv": True}}
FOREIGN = {"check_tokens": 21, "engine": "vllm", "arithmetic_id": "theirs", "capabilities": {"cache_salt": True}}


@pytest.fixture
def story():
    story = RouterHarness()
    story.join("prefill-vllm", **FOREIGN)
    return story


def begin_check(story, decode="decode"):
    story.join(decode, **CHECKER)
    story.wait(0.5)
    [reserve] = story.reserves(decode)
    assert reserve.check and reserve.local_below == 0
    story.grant(decode, reserve, needs_transfer=True)
    [command] = [message for message in story.mail("prefill-vllm") if isinstance(message, Prefill)]
    assert len(command.tokens) == 21 and command.salt
    return reserve.attempt


def approve(story):
    story.say("decode", Checked(attempt=begin_check(story), mismatch=None))
    story.mail("decode")
    story.mail("prefill-vllm")


def lease(story, name):
    story.submit(name)
    [reserve] = story.reserves()
    story.grant("decode", reserve, needs_transfer=True)
    return reserve.attempt


def is_exact(story):
    return "exact" in story.cluster.registry.capabilities()


def test_it_waits_for_a_decode_node_that_can_validate_it_and_takes_no_request_meanwhile(story):
    story.wait(60)
    story.join("decode-old")
    story.join("decode-small", pages_total=10, **CHECKER)
    story.submit("user")
    story.wait(1)
    [reserve] = story.reserves("decode-old") + story.reserves("decode-small")
    assert not reserve.check and reserve.local_below > 10
    assert story.mail("prefill-vllm", heartbeats=True)[-1].checking
    assert story.states()["prefill-vllm"] == "checking"


def test_once_approved_it_shares_the_work_with_a_native_node(story):
    approve(story)
    story.join("prefill-native")
    story.wait(0.5)
    assert not story.mail("prefill-vllm", heartbeats=True)[-1].checking
    for number in range(4):
        lease(story, f"user-{number}")
    assert [len(node.assignments) for node in story.cluster.registry.ready("prefill")] == [2, 2]


def test_a_mismatch_refuses_it_for_good_and_frees_the_lease(story):
    attempt = begin_check(story)
    story.say("decode", Checked(attempt=attempt, mismatch="the keys differ"))
    refusal = MessageRefused(detail="its KV is not that of decode: the keys differ")
    assert refusal in story.mail("prefill-vllm")
    assert story.mail("decode") == [Release(attempt=attempt)]
    assert story.join("prefill-vllm", **FOREIGN) == refusal
    assert story.states()["prefill-vllm"] == "lost"
    assert is_exact(story)


def test_a_validation_moves_to_another_decode_node_and_an_old_result_counts_for_nothing(story):
    first = begin_check(story)
    story.say("decode", Failed(attempt=first, detail="the tenancy ended", retry=True))
    story.say("decode", Checked(attempt=first, mismatch=None))
    assert story.states()["prefill-vllm"] == "checking"

    story.disconnected.add("decode")
    story.wait(0.5)
    second = begin_check(story, "decode-2")
    story.say("decode-2", Checked(attempt=second, mismatch=None))
    assert story.states()["prefill-vllm"] == "ready"


def test_a_validation_that_ends_without_a_result_is_made_again(story):
    story.say("decode", Failed(attempt=begin_check(story), detail="the model failed", retry=False))
    story.wait(4)
    assert not story.reserves()
    story.wait(2)
    assert story.reserves()[0].check


def test_a_validation_ends_with_its_node(story):
    begin_check(story)
    story.disconnected.add("prefill-vllm")
    story.wait(0.5)
    assert story.cluster.dispatcher.is_idle


def test_the_cluster_is_not_exact_while_a_decode_node_may_cache_its_kv(story):
    approve(story)
    story.disconnected.add("prefill-vllm")
    story.wait(0.5)
    assert story.states()["prefill-vllm"] == "lost" and is_exact(story)
    story.heartbeat("decode", foreign_handoffs=1)
    assert not is_exact(story)


def test_a_request_that_loses_it_waits_for_room_as_one_that_loses_a_native_node():
    story = RouterHarness(queue_timeout=1)
    story.join("prefill-vllm", **FOREIGN)
    approve(story)
    lease(story, "user")
    story.disconnected.add("prefill-vllm")
    for _ in range(8):
        story.wait(0.5)
        for reserve in story.reserves():
            story.say("decode", RequestDeclined(attempt=reserve.attempt, reason=Reason.BUSY, detail="full"))
    assert not story.errors("user")


def test_a_reply_begins_while_it_prefills_a_long_prompt(story):
    approve(story)
    lease(story, "user")
    story.wait(4)
    assert not story.events["user"]
    story.wait(2)
    assert story.events["user"] == [Leased()]


def test_nodes_that_died_in_their_validations_keep_no_later_one_out():
    story = RouterHarness()
    story.join("decode", **CHECKER)
    for number in range(5):
        story.join(name := f"prefill-{number}", **FOREIGN)
        story.wait(0.5)
        story.grant("decode", story.reserves()[-1], needs_transfer=True)
        assert any(isinstance(message, Prefill) for message in story.mail(name))
        story.disconnected.add(name)
        story.wait(0.5)


def test_its_bad_request_is_a_400_before_a_reply_begins_and_ends_no_running_reply(story):
    def object_to(attempt):
        story.say("prefill-vllm", Failed(attempt=attempt, detail="too long", retry=False, reason=Reason.INCOMPATIBLE))

    approve(story)
    object_to(lease(story, "new"))
    assert [event.status for event in story.events["new"]] == [400]

    attempt = lease(story, "overtaken")
    story.say("decode", Failed(attempt=attempt, detail="its writer stopped", retry=True))
    object_to(attempt)
    assert [event.status for event in story.events["overtaken"]] == [400]
    story.mail("decode")

    attempt = lease(story, "running")
    story.say("prefill-vllm", Prefilled(attempt=attempt))
    assert story.events["running"] == [Leased()]
    story.generate("decode", attempt, 0, 7)
    story.say("decode", Failed(attempt=attempt, detail="the tenancy ended", retry=True))
    for _ in range(2):
        [reserve] = story.reserves()
        if reserve.local_below == 0:
            story.grant("decode", reserve, needs_transfer=True)
            object_to(reserve.attempt)
    assert reserve.local_below > 10 and not story.errors("running")

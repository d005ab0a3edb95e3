"""What the router does about lost and draining nodes, poisonous prompts and slow readers."""

import pytest

from router.cluster.dispatcher import MAX_UNREAD_TOKENS
from router.cluster.request import Leased
from tests.support.routers import RouterHarness
from wire.messages import Drain, Draining, Failed, Goodbye, Heartbeat, MessageRefused, NodeStats, Release, Reserve


def cluster(*names, **settings):
    story = RouterHarness(**settings)
    for name in names:
        story.join(name)
    return story


def start(story, node, request, needs_transfer=False, **sizes):
    """Submits a request, which must go to this node, and grants its lease."""
    story.submit(request, **sizes)
    [reserve] = story.reserves(node)
    story.grant(node, reserve, needs_transfer)
    return reserve.attempt


def kill(story, *names):
    story.now += 0.01
    story.disconnected.update(names)
    story.cluster.send_heartbeats_now(story.now)


def say_draining(story, name, *attempts):
    story.say(name, Heartbeat(stats=NodeStats(requests=len(attempts)), attempts=attempts, draining=True))


def test_a_prefill_after_a_failover_says_how_many_tokens_were_generated():
    story = cluster("decode-0")
    attempt = start(story, "decode-0", "a", prompt_tokens=3)
    for index, token in enumerate((70, 71)):
        story.generate("decode-0", attempt, index, token)
    story.join("decode-1")
    story.join("prefill")
    kill(story, "decode-0")

    story.grant("decode-1", *story.reserves("decode-1"), needs_transfer=True)
    [command] = story.mail("prefill")
    assert (command.tokens, command.next_token, command.num_generated) == ((0, 1, 2, 70), 71, 2)


def test_a_reply_that_has_begun_outwaits_a_full_pool_but_not_an_empty_one():
    story = cluster("decode-0", queue_timeout=2)
    story.generate("decode-0", start(story, "decode-0", "a"), 0, 70)
    story.join("decode-1")
    story.heartbeat("decode-1", pages_held=100)
    kill(story, "decode-0")
    story.wait(100)
    assert story.errors("a") == []

    kill(story, "decode-1")
    story.wait(1.5)
    assert story.errors("a") == []
    story.wait(0.5)
    assert story.errors("a") == [(503, "no_decode_node")]
    assert story.events["a"].count(Leased()) == 1


def test_that_wait_too_has_an_end():
    story = cluster("decode-0", queue_timeout=2)
    start(story, "decode-0", "a")
    story.join("decode-1")
    story.heartbeat("decode-1", pages_held=100)
    kill(story, "decode-0")
    story.wait(602)
    assert story.errors("a") == [(429, "pool_full")]


def test_a_quiet_node_gets_nothing_new():
    story = cluster("decode-0", "decode-1")
    story.silent.add("decode-0")
    story.wait(2)
    for name in "abc":
        story.submit(name)
    assert [len(story.reserves(node)) for node in ("decode-0", "decode-1")] == [0, 3]


def test_the_routers_own_pause_loses_no_node_and_no_attempt():
    story = cluster("decode")
    start(story, "decode", "a")
    story.now += 60
    story.cluster.tick(story.now)
    story.heartbeat("decode")
    assert (story.states(), story.mail("decode")) == ({"decode": "ready"}, [])


def test_a_new_attempt_avoids_the_nodes_that_failed():
    story = cluster("decode-0", "prefill-0")
    attempt = start(story, "decode-0", "a", needs_transfer=True)
    story.join("decode-1")
    story.join("prefill-1")
    story.say("prefill-0", Failed(attempt=attempt, detail="planted", retry=True))
    story.grant("decode-1", *story.reserves("decode-1"), needs_transfer=True)
    assert [message.type for message in story.mail("prefill-1")] == ["prefill"]


def test_nodes_of_one_arithmetic_are_paired_and_a_reply_stays_with_its_own():
    story = cluster("prefill-old")
    story.join("decode-new", arithmetic_id="new")
    story.join("decode-old")
    story.heartbeat("decode-old", requests=5)
    story.generate("decode-old", start(story, "decode-old", "a"), 0, 70)

    story.join("prefill-new", arithmetic_id="new")
    story.heartbeat("prefill-new", requests=5)
    start(story, "decode-new", "b", needs_transfer=True)
    assert (len(story.mail("prefill-new")), story.mail("prefill-old")) == (1, [])

    story.join("decode-old-too")
    story.heartbeat("decode-old-too", requests=9)
    kill(story, "decode-old")
    assert [reserve.generated for reserve in story.reserves("decode-old-too")] == [(70,)]


def test_a_loss_is_shown_with_its_cause_also_after_a_restart():
    story = cluster("decode")
    story.say("decode", Goodbye(detail="its engine was stuck", drained=False))
    [lost] = [node.describe() for node in story.cluster.registry.listed()]
    story.join("decode")
    [back] = [node.describe() for node in story.cluster.registry.listed()]
    assert (lost["state"], lost["lost_because"]) == ("lost", "its engine was stuck")
    assert (back["state"], back["lost_because"], back["earlier_loss"]) == ("ready", None, "its engine was stuck")


def test_an_operators_drain_reaches_the_node_in_every_heartbeat():
    story = cluster("decode")
    story.say("operator", Drain(incarnation="decode"))
    story.say("operator", Drain(incarnation="an earlier one"))
    story.wait(0.5)
    assert [type(message) for message in story.mail("operator")] == [Draining, MessageRefused]
    assert [heartbeat.drain for heartbeat in story.mail("decode", heartbeats=True)] == [True, True]
    assert story.states() == {"decode": "draining"}


def test_a_request_leaves_a_draining_node_once_another_has_room():
    story = cluster("decode-0")
    attempt = start(story, "decode-0", "a")
    say_draining(story, "decode-0", attempt)
    story.generate("decode-0", attempt, 0, 70)
    assert story.mail("decode-0") == []

    story.join("decode-1")
    story.wait(0.05)
    assert story.mail("decode-0") == [Release(attempt=attempt)]
    assert [reserve.generated for reserve in story.reserves("decode-1")] == [(70,)]


@pytest.mark.parametrize("overruns", [False, True], ids=["moved", "the node left first"])
def test_drains_count_neither_as_failures_nor_as_crashes(overruns):
    story = cluster("decode-0")
    attempt = start(story, "decode-0", "a")
    for index in range(8):
        old, new = f"decode-{index}", f"decode-{index + 1}"
        say_draining(story, old, attempt)
        if overruns:
            story.say(old, Goodbye(detail="it was drained", drained=True))
        story.join(new)
        story.wait(0.05)
        [reserve] = story.reserves(new)
        story.grant(new, reserve)
        attempt = reserve.attempt
    assert story.errors("a") == []


def test_a_prompt_that_kills_two_decode_nodes_is_refused_for_a_while_and_bystanders_are_not():
    story = cluster("decode-0")
    for name, length in (("poison", 10), ("bystander", 11)):
        start(story, "decode-0", name, prompt_tokens=length)
    story.join("decode-1")
    kill(story, "decode-0")

    [alone] = story.reserves("decode-1")
    assert alone.attempt.request == "poison"
    story.grant("decode-1", alone)
    kill(story, "decode-1")
    story.join("decode-2")
    story.submit("again", prompt_tokens=10)
    story.wait(599)
    assert story.errors("poison") == story.errors("again") == [(422, "prompt_crashes_nodes")]
    assert {reserve.attempt.request for reserve in story.reserves("decode-2")} == {"bystander"}
    story.cluster.dispatcher.cancel(story.requests["bystander"])

    story.wait(2)
    story.submit("later", prompt_tokens=10)
    assert [reserve.attempt.request for reserve in story.reserves("decode-2")] == ["later"]


def test_one_outage_blocks_no_prompt_although_it_takes_two_nodes_that_had_the_same_prompt():
    story = cluster("decode-0", "decode-1")
    start(story, "decode-0", "a")
    start(story, "decode-1", "b")
    kill(story, "decode-0", "decode-1")
    assert story.errors("a") == story.errors("b") == []


def test_silence_is_blamed_on_no_prompt():
    story = cluster("decode-0")
    start(story, "decode-0", "a")
    for index in range(3):
        story.silent.add(f"decode-{index}")
        story.wait(8)
        story.join(f"decode-{index + 1}")
        story.wait(0.05)
        story.grant(f"decode-{index + 1}", *story.reserves(f"decode-{index + 1}"))
    assert story.errors("a") == []


def test_decoding_requests_resume_together_and_are_isolated_only_after_a_second_crash():
    story = cluster("decode-0")
    for index in range(10):
        story.generate("decode-0", start(story, "decode-0", f"stream-{index}", prompt_tokens=5 + index), 0, 70)
    story.join("decode-1")
    kill(story, "decode-0")
    resumed = story.reserves("decode-1")
    assert len(resumed) == 10

    for reserve in resumed:
        story.grant("decode-1", reserve)
    story.join("decode-2")
    kill(story, "decode-1")
    story.submit("newcomer", prompt_tokens=30)
    assert [reserve.attempt.request for reserve in story.reserves("decode-2")] == ["stream-0", "newcomer"]
    assert not any(story.errors(name) for name in story.requests)


def test_a_short_prompt_that_killed_a_decode_node_is_tried_on_prefill_nodes():
    story = cluster("decode-0", "prefill", local_prefill_below=16)
    start(story, "decode-0", "a")
    story.join("decode-1")
    kill(story, "decode-0")
    assert [reserve.local_below for reserve in story.reserves("decode-1")] == [0]


def test_a_reply_never_goes_on_with_other_weights():
    story = cluster("decode-0", queue_timeout=1)
    story.generate("decode-0", start(story, "decode-0", "a"), 0, 70)
    kill(story, "decode-0")
    story.join("decode-1", fingerprint="other")
    story.wait(1.5)
    assert (story.reserves("decode-1"), story.errors("a")) == ([], [(503, "no_decode_node")])


def test_a_reply_with_no_limit_of_its_own_resumes_in_a_smaller_pool():
    story = cluster("decode-0")
    story.generate("decode-0", start(story, "decode-0", "a", max_tokens=5000, open_ended=True), 0, 70)
    story.join("decode-1", pages_total=99)
    kill(story, "decode-0")
    assert [reserve.sampling.max_tokens for reserve in story.reserves("decode-1")] == [99 * 4 - 10]


def test_a_token_clears_a_suspect():
    story = cluster("decode-0")
    start(story, "decode-0", "a", max_tokens=20)
    for index in range(6):
        story.join(f"decode-{index + 1}")
        kill(story, f"decode-{index}")
        [reserve] = story.reserves(f"decode-{index + 1}")
        story.grant(f"decode-{index + 1}", reserve)
        story.generate(f"decode-{index + 1}", reserve.attempt, index, 70)
    assert (story.tokens("a"), story.errors("a")) == ([70] * 6, [])


def test_a_prefill_nodes_death_is_blamed_even_when_the_decode_node_reports_it_first():
    story = cluster("decode")
    for index in range(3):
        story.join(f"prefill-{index}")
        attempt = start(story, "decode", f"try-{index}", needs_transfer=True)
        story.say("decode", Failed(attempt=attempt, detail="the link was lost", retry=True))
        kill(story, f"prefill-{index}")
        story.cluster.dispatcher.cancel(story.requests[f"try-{index}"])
        story.mail("decode")
    story.submit("last")
    assert story.errors("last") == [(422, "prompt_crashes_nodes")]


def test_a_slow_reader_gives_up_its_lease_and_resumes_when_it_has_caught_up():
    story = RouterHarness()
    story.join("decode", pages_total=1000)
    attempt = start(story, "decode", "a", max_tokens=3000)
    for index in range(MAX_UNREAD_TOKENS + 5):
        story.generate("decode", attempt, index, 70)
    story.wait(100)
    assert (story.mail("decode"), len(story.tokens("a"))) == ([Release(attempt=attempt)], MAX_UNREAD_TOKENS)

    story.cluster.dispatcher.was_read(story.requests["a"], MAX_UNREAD_TOKENS, story.now)
    story.wait(0.05)
    [reserve] = story.mail("decode")
    assert isinstance(reserve, Reserve)
    assert (len(reserve.generated), story.errors("a")) == (MAX_UNREAD_TOKENS, [])


def test_a_lease_whose_grant_was_lost_is_asked_for_again():
    story = cluster("decode")
    story.submit("a")
    [reserve] = story.mail("decode")
    for _ in range(2):
        story.heartbeat("decode", reserve.attempt)
        story.wait(3)
    assert story.mail("decode") == [reserve]

"""A request's way through the router, as stories. Pages hold 4 tokens."""

import pytest

from pd.core.page_pool import hash_pages
from router.cluster.request import Leased
from tests.support.routers import PAGE, TENANCY_ID, RouterHarness
from wire.messages import AttemptId, Failed, Prefill, Prefilled, Reason, Release, RequestDeclined


def pair(decode=None, prefill=None, **settings):
    story = RouterHarness(**settings)
    story.join("decode", **decode or {})
    story.join("prefill", **prefill or {})
    return story


def busy(attempt):
    return RequestDeclined(attempt=attempt, reason=Reason.BUSY, detail="full")


def test_the_lease_comes_first_then_the_prefill_then_tokens_and_one_release():
    story = pair()
    story.submit("a", prompt_tokens=10, max_tokens=2)
    [reserve] = story.mail("decode")
    assert story.mail("prefill") == story.events["a"] == []

    story.grant("decode", reserve, needs_transfer=True)
    [command] = story.mail("prefill")
    assert (command.tokens, command.tenancy_id, command.target.control) == (tuple(range(9)), TENANCY_ID, "decode:1")
    assert story.events["a"] == [Leased()]

    story.say("prefill", Prefilled(attempt=reserve.attempt))
    story.generate("decode", reserve.attempt, 0, 70)
    story.generate("decode", reserve.attempt, 1, 71, "length")
    assert story.tokens("a") == [70, 71]
    assert (story.mail("decode"), story.mail("prefill")) == ([Release(attempt=reserve.attempt)], [])
    assert story.cluster.dispatcher.is_idle


@pytest.mark.parametrize("stage", ["queued", "reserving", "prefilling", "generating"])
def test_a_cancel_releases_whatever_the_request_holds(stage):
    story = pair()
    story.heartbeat("decode", pages_held=100 if stage == "queued" else 0)
    request, attempt = story.submit("a"), AttemptId("a", 1)
    if stage in ("prefilling", "generating"):
        story.grant("decode", *story.mail("decode"), needs_transfer=True)
    if stage == "generating":
        story.generate("decode", attempt, 0, 70)

    story.cluster.dispatcher.cancel(request)
    released = {node for node in ("decode", "prefill") if Release(attempt=attempt) in story.mail(node)}
    assert released == {"queued": set(), "generating": {"decode"}}.get(stage, {"decode", "prefill"})

    story.wait(1)
    assert [story.mail(node, heartbeats=True)[-1].attempts for node in ("decode", "prefill")] == [(), ()]
    assert story.cluster.dispatcher.is_idle


def test_a_request_waits_for_room_and_gets_a_429_only_after_the_timeout():
    story = pair(queue_timeout=3)
    story.heartbeat("decode", pages_held=98)
    story.submit("a")
    story.wait(2)
    story.submit("b")
    assert (story.mail("decode"), story.errors("a"), story.cluster.dispatcher.queued) == ([], [], 2)

    story.wait(1)
    assert (story.errors("a"), story.errors("b")) == ([(429, "pool_full")], [])
    story.heartbeat("decode", pages_held=97)
    assert [reserve.attempt.request for reserve in story.mail("decode")] == ["b"]


def test_with_no_queue_a_request_is_still_served_while_there_is_room():
    story = pair(decode={"max_requests": 2}, queue_timeout=0, max_queue=0)
    for name in "abc":
        story.submit(name)
    story.wait(0.05)
    assert [story.errors(name) for name in "abc"] == [[], [], [(429, "pool_full")]]


def test_with_no_decode_node_a_request_waits_and_then_gets_a_503():
    story = RouterHarness(queue_timeout=3)
    story.submit("a")
    story.wait(2)
    assert story.errors("a") == []
    story.wait(1)
    assert story.errors("a") == [(503, "no_decode_node")]


def test_what_no_pool_can_hold_is_refused_and_an_open_end_shrinks_to_the_pool():
    story = pair()
    story.submit("a", prompt_tokens=390, max_tokens=11)
    story.submit("b", prompt_tokens=400, max_tokens=5000, open_ended=True)
    story.submit("c", prompt_tokens=390, max_tokens=5000, open_ended=True)
    assert story.errors("a") == story.errors("b") == [(400, "context_length_exceeded")]
    assert [reserve.sampling.max_tokens for reserve in story.mail("decode")] == [10]


def test_a_long_prompt_is_overtaken_eight_times_and_no_more():
    story = pair()
    story.heartbeat("decode", pages_held=50)
    story.submit("long", prompt_tokens=300)

    served = 0
    for index in range(12):
        story.submit(f"short-{index}")
        for reserve in story.reserves():
            story.grant("decode", reserve)
            story.generate("decode", reserve.attempt, 0, 70, "stop")
            served += 1
    assert served == 8

    story.heartbeat("decode", pages_held=0)
    assert story.reserves()[0].attempt.request == "long"


def test_a_busy_prefill_node_costs_the_lease_but_not_the_place():
    story = pair(prefill={"max_requests": 1})
    story.submit("first")
    story.submit("second")
    [reserve] = story.mail("decode")
    story.grant("decode", reserve, needs_transfer=True)

    story.say("prefill", busy(reserve.attempt))
    assert story.mail("decode") == [Release(attempt=reserve.attempt)]
    story.heartbeat("prefill")
    assert [reserve.attempt for reserve in story.mail("decode")] == [("first", 2)]


def test_a_declined_request_is_asked_again_only_when_there_is_news():
    story = pair()
    story.submit("a")
    story.say("decode", busy(AttemptId("a", 1)))
    story.wait(0.1)
    assert len(story.reserves()) == 1
    story.heartbeat("decode")
    assert [reserve.attempt for reserve in story.reserves()] == [("a", 2)]


def test_no_lease_is_taken_while_every_prefill_queue_is_full():
    story = pair(prefill={"max_requests": 1})
    story.submit("a")
    story.submit("b")
    [reserve] = story.mail("decode")
    story.grant("decode", reserve, needs_transfer=True)
    assert story.mail("decode") == []
    story.say("prefill", Prefilled(attempt=reserve.attempt))
    assert [reserve.attempt.request for reserve in story.mail("decode")] == ["b"]


@pytest.mark.parametrize(("prompt_tokens", "wait_s"), [(20, 0), (300, 3)])
def test_full_prefill_queues_are_no_cause_for_a_429(prompt_tokens, wait_s):
    story = pair(queue_timeout=3, local_prefill_below=16)
    story.heartbeat("prefill", requests=16)
    story.submit("a", prompt_tokens)
    if wait_s:
        story.wait(wait_s - 0.5)
        assert story.mail("decode") == []
        story.wait(0.5)
    [reserve] = story.mail("decode")
    assert (reserve.local_below > prompt_tokens, story.errors("a")) == (True, [])


def test_requests_spread_over_nodes_unless_one_has_the_prefix():
    story = RouterHarness()
    for name in ("decode-0", "decode-1"):
        story.join(name)
    for name in "abcd":
        story.submit(name)
    assert [len(story.reserves(node)) for node in ("decode-0", "decode-1")] == [2, 2]

    attempts = story.cluster.registry.nodes[b"decode-1"].assignments
    story.heartbeat("decode-1", *attempts, prefixes=hash_pages([], range(300), 300, PAGE))
    story.submit("e", prompt_tokens=310)
    assert [len(story.reserves(node)) for node in ("decode-0", "decode-1")] == [0, 1]


@pytest.mark.parametrize("prefill", [None, {"pages_total": 2}, {"transports": ("shm",)}])
def test_the_decode_node_prefills_a_prompt_that_no_prefill_node_can(prefill):
    story = RouterHarness()
    story.join("decode")
    if prefill:
        story.join("prefill", **prefill)
    story.submit("a", prompt_tokens=100)
    assert story.mail("decode")[0].local_below > 100


def test_a_prefix_hint_that_was_wrong_still_gets_a_prefill_node():
    story = pair(local_prefill_below=8)
    story.heartbeat("decode", prefixes=hash_pages([], range(40), 40, PAGE))
    story.submit("a", prompt_tokens=42)
    story.grant("decode", *story.mail("decode"), needs_transfer=True)
    assert [type(message) for message in story.mail("prefill")] == [Prefill]


def test_a_gap_starts_a_new_attempt_and_old_or_repeated_tokens_are_dropped():
    story = pair()
    story.submit("a")
    [first] = story.mail("decode")
    story.grant("decode", first)
    for index, token in [(0, 70), (0, 70), (2, 72), (1, 71)]:
        story.generate("decode", first.attempt, index, token)

    story.wait(0.05)
    release, second = story.mail("decode")
    assert (release, second.attempt, second.generated) == (Release(attempt=first.attempt), ("a", 2), (70,))
    story.grant("decode", second)
    story.generate("decode", second.attempt, 1, 71)
    assert story.tokens("a") == [70, 71]


def test_failing_handoffs_give_way_to_local_prefill_and_then_to_an_error():
    story = pair()
    story.submit("a")
    is_local = []
    while found := story.reserves():
        is_local.append(found[0].local_below > 10)
        story.say("decode", Failed(attempt=found[0].attempt, detail="planted", retry=True))
    assert is_local == [False, False, True, True]
    assert story.errors("a") == [(503, "attempts_failed")]


def test_a_failure_that_would_repeat_ends_the_request_at_once():
    story = pair()
    story.submit("a")
    story.say("decode", Failed(attempt=AttemptId("a", 1), detail="planted", retry=False))
    assert story.errors("a") == [(500, "engine_error")]
    assert story.cluster.dispatcher.is_idle


def test_a_request_goes_only_to_a_node_that_can_honour_it_or_is_refused_before_any_prefill():
    story = pair()
    story.submit("refused", needs={"seed": "seed", "grammar": "response_format"})
    [error] = story.events["refused"]
    assert (error.status, error.code, error.param) == (501, "capability_unavailable", "response_format")
    assert story.mail("decode") == story.mail("prefill") == []

    story.join("decode-1", capabilities={"seed": True, "grammar": True})
    story.heartbeat("decode-1", requests=9)
    story.submit("served", needs={"grammar": "response_format"})
    assert [len(story.reserves(node)) for node in ("decode", "decode-1")] == [0, 1]


def test_another_choice_waits_for_the_node_that_has_its_prompt():
    story = pair(queue_timeout=1, max_queue=0)
    story.join("decode-1")
    group = story.submit_list("leader", 1, num_later_choices=1)
    [leader] = story.reserves()
    story.grant("decode", leader)
    story.generate("decode", leader.attempt, 0, 70, "stop")
    story.heartbeat("decode", requests=16)
    story.cluster.dispatcher.submit_later_choices(group, [story.request("a", follows=b"decode")], story.now)
    story.wait(5)
    story.heartbeat("decode")
    assert [reserve.local_below > 10 for reserve in story.reserves()] == [True]
    assert story.mail("decode-1") == story.errors("a") == []

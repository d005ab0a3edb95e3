"""The queue's limit and timeout, for replies that have many prompts or choices. Pages hold 4 tokens."""

import pytest

from router.cluster.timeouts import RESUME_WAIT_S
from router.errors import RequestError
from tests.support.routers import RouterHarness
from wire.messages import Reason, RequestDeclined

FULL = (429, "pool_full")


def cluster(slots, **settings):
    story = RouterHarness(**settings)
    story.join("decode", max_requests=slots)
    return story


def outcomes(story, name):
    """The distinct errors of a list's members, as tuples. An empty tuple stands for no error."""
    return {tuple(story.errors(member)) for member in story.requests if member.startswith(f"{name}-")}


def occupy(story, name="other", **sizes):
    story.submit(name, **sizes)
    [reserve] = story.reserves()
    story.grant("decode", reserve)
    return reserve.attempt


def decline(story, reserve):
    story.say("decode", RequestDeclined(attempt=reserve.attempt, reason=Reason.BUSY, detail="full"))


def test_a_list_is_admitted_if_each_member_can_start_or_wait_and_else_refused_whole():
    story = cluster(slots=4, max_queue=10)
    occupy(story)
    story.submit_list("too-long", 14)
    assert (outcomes(story, "too-long"), story.mail("decode")) == ({(FULL,)}, [])

    story.submit_list("fits", 13)
    assert (outcomes(story, "fits"), len(story.reserves()), story.cluster.dispatcher.queued) == ({()}, 3, 10)


def test_a_list_that_lacks_pages_is_refused_before_any_node_hears_of_it():
    story = cluster(slots=16, max_queue=2)
    story.heartbeat("decode", occupy(story), pages_held=50)
    story.submit_list("list", 5, prompt_tokens=100)
    assert (outcomes(story, "list"), story.mail("decode")) == ({(FULL,)}, [])

    story.submit_list("shorter", 4, prompt_tokens=100)
    assert (outcomes(story, "shorter"), len(story.reserves())) == ({()}, 2)


@pytest.mark.parametrize(("prompts", "prompt_tokens", "at_once"), [(19, 10, 16), (7, 100, 4)], ids=["slots", "pages"])
def test_a_list_that_an_idle_cluster_cannot_take_is_told_so(prompts, prompt_tokens, at_once):
    story = cluster(slots=16, max_queue=2)
    story.submit_list("list", prompts, prompt_tokens=prompt_tokens)
    assert outcomes(story, "list") == {((400, "too_many_choices"),)}
    assert f"only {at_once} can run and 2 can wait" in story.events["list-0"][0].message


def test_one_prompt_that_fits_no_pool_refuses_its_list_before_any_other_starts():
    story = cluster(slots=4)
    requests = [story.request("list-0"), story.request("list-1", prompt_tokens=500)]
    story.cluster.dispatcher.submit_group(requests, story.now)
    assert (outcomes(story, "list"), story.mail("decode")) == ({((400, "context_length_exceeded"),)}, [])


def test_with_no_queue_a_list_is_prefilled_on_the_decode_node_where_the_prefill_node_is_full():
    story = cluster(slots=4, max_queue=0)
    story.join("prefill", max_requests=1)
    story.submit_list("list", 3)
    assert [reserve.local_below > 10 for reserve in story.reserves()] == [False, True, True]


def test_places_are_reserved_for_later_choices_until_they_come_or_their_reply_ends():
    story = cluster(slots=1, max_queue=4)
    dispatcher = story.cluster.dispatcher
    group = story.submit_list("leader", 1, num_later_choices=3)
    for name in "ab":
        story.submit(name)
    assert (story.errors("a"), story.errors("b")) == ([], [FULL])

    dispatcher.submit_later_choices(group, [story.request("follower")], story.now)
    story.submit("c")
    assert story.errors("c") == [FULL]

    dispatcher.cancel_group(group)
    story.submit_list("next", 3)
    assert outcomes(story, "next") == {()}


def test_later_choices_come_before_later_requests():
    story = cluster(slots=1)
    group = story.submit_list("leader", 1, num_later_choices=1)
    [leader] = story.reserves()
    story.grant("decode", leader)
    story.submit("later")
    story.generate("decode", leader.attempt, 0, 70, "stop")
    story.cluster.dispatcher.submit_later_choices(group, [story.request("follower", follows=b"decode")], story.now)
    assert [reserve.attempt.request for reserve in story.reserves()] == ["follower"]


def test_with_no_queue_free_slots_are_reserved_for_later_choices():
    story = cluster(slots=4, max_queue=0)
    story.submit_list("leader", 1, num_later_choices=2)
    for name in "ab":
        story.submit(name)
    assert [story.errors(name) for name in ("leader-0", "a", "b")] == [[], [], [FULL]]


def test_free_slots_are_no_room_for_later_choices_while_requests_wait_for_pages():
    story = cluster(slots=16, max_queue=2)
    story.heartbeat("decode", pages_held=90)
    story.submit("waits", prompt_tokens=100)
    story.submit_list("leader", 1, num_later_choices=2)
    assert story.errors("leader-0") == [FULL]


def test_a_request_keeps_its_place_while_it_asks_for_a_lease():
    story = cluster(slots=1, max_queue=1)
    story.heartbeat("decode", requests=1)
    story.submit("first")
    story.heartbeat("decode")
    story.submit("second")
    decline(story, *story.reserves())
    assert (story.errors("first"), story.errors("second"), story.cluster.dispatcher.queued) == ([], [FULL], 1)


def test_an_arrival_that_its_node_declines_does_not_join_a_full_queue():
    story = cluster(slots=4, max_queue=0)
    story.submit("a")
    decline(story, *story.reserves())
    assert (story.errors("a"), story.cluster.dispatcher.queued) == ([FULL], 0)


def test_arrivals_at_a_full_queue_overtake_a_long_prompt_eight_times_and_no_more():
    story = cluster(slots=16, max_queue=1)
    story.heartbeat("decode", pages_held=50)
    story.submit("long", prompt_tokens=300)
    for index in range(12):
        story.submit(f"short-{index}")
        for reserve in story.reserves():
            story.grant("decode", reserve)
            story.generate("decode", reserve.attempt, 0, 70, "stop")
    assert [story.errors(f"short-{index}") for index in range(12)] == [[]] * 8 + [[FULL]] * 4


def test_requests_count_while_they_are_tokenized():
    admission = cluster(slots=2, max_queue=3).cluster.dispatcher.admission
    with admission.tokenizing(4), pytest.raises(RequestError) as refusal, admission.tokenizing(2):
        pass
    assert refusal.value.status == 429
    with admission.tokenizing(5):
        assert admission.free_capacity == 3


def test_a_list_that_never_got_a_lease_times_out_whole():
    story = cluster(slots=1, queue_timeout=3)
    occupy(story)
    story.submit_list("list", 5)
    story.wait(2.5)
    assert outcomes(story, "list") == {()}
    story.wait(0.5)
    assert (outcomes(story, "list"), story.cluster.dispatcher.queued) == ({(FULL,)}, 0)


def test_a_list_does_not_time_out_while_one_member_asks_for_its_lease():
    story = cluster(slots=1, queue_timeout=0)
    story.submit_list("list", 3)
    story.wait(2)
    assert outcomes(story, "list") == {()}


def test_members_wait_behind_their_own_list_for_any_time_and_behind_others_for_a_while():
    story = cluster(slots=1, queue_timeout=3)
    story.submit_list("list", 2)
    [first] = story.reserves()
    story.grant("decode", first)
    story.wait(2 * RESUME_WAIT_S)
    assert outcomes(story, "list") == {()}

    story.generate("decode", first.attempt, 0, 70, "stop")
    story.heartbeat("decode", requests=1)  # Another router has taken the slot.
    story.wait(RESUME_WAIT_S)
    assert story.errors("list-1") == []
    story.wait(3)
    assert story.errors("list-1") == [FULL]


def test_a_lists_first_prompt_is_kept_when_a_shorter_one_of_its_own_has_overtaken_it():
    story = cluster(slots=4, queue_timeout=3)
    story.heartbeat("decode", pages_held=50)
    story.cluster.dispatcher.submit_group([story.request("list-0", 300), story.request("list-1")], story.now)
    story.grant("decode", *story.reserves())
    story.wait(10)
    assert outcomes(story, "list") == {()}

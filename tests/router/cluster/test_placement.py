"""Which nodes get a request, and which of them prefills its prompt. Pages hold 4 tokens."""

from collections import Counter

import pytest

from pd.core.page_pool import hash_pages
from tests.support.routers import PAGE, RouterHarness
from wire.messages import Prefilled, StepTimes

LARGE = {"pages_total": 100_000}


def page_hashes(tokens):
    return hash_pages([], range(tokens), tokens, PAGE)


def is_prefilled_locally(prompt, on_decode=0, on_prefill=0, decoding=0, backlog=0, decode_token_s=0.0, token_s=0.003):
    story = RouterHarness(local_prefill_below=None)
    story.join("decode", **LARGE)
    story.join("prefill", **LARGE)
    step_times = StepTimes(
        num_decoding=decoding, prefill_token_s=decode_token_s, decode_step_s=0.013 + 0.004 * decoding
    )
    story.heartbeat("decode", prefixes=page_hashes(on_decode), step_times=step_times)
    step_times = StepTimes(backlog_tokens=backlog, prefill_token_s=token_s, prefill_step_s=256 * token_s)
    story.heartbeat("prefill", prefixes=page_hashes(on_prefill), step_times=step_times)
    story.submit("a", prompt)
    return story.reserves()[0].local_below > prompt - 1 - on_decode


CHOICES = {
    "a few tokens": (True, {"prompt": 3, "decoding": 4}),
    "a long prompt in an idle cluster": (False, {"prompt": 2000}),
    "a long prompt behind another": (False, {"prompt": 2000, "backlog": 4000}),
    "a short prompt behind a long one": (True, {"prompt": 90, "backlog": 4000}),
    "the same, with a slow decode node": (False, {"prompt": 90, "backlog": 4000, "decode_token_s": 0.03}),
    "the same, with one decoding": (True, {"prompt": 90, "backlog": 4000, "decoding": 1}),
    "the same, behind one last chunk": (False, {"prompt": 90, "backlog": 200, "decoding": 1}),
    "a middling prompt behind a long one": (True, {"prompt": 900, "backlog": 4000, "decoding": 3}),
    "the same, behind a shorter one": (False, {"prompt": 900, "backlog": 800, "decoding": 3}),
    "the same, cached by prefill": (False, {"prompt": 900, "on_prefill": 880, "backlog": 4000, "decoding": 3}),
    "a second turn": (True, {"prompt": 640, "on_decode": 600, "on_prefill": 400, "decoding": 3}),
    "the same, with many decoding": (False, {"prompt": 640, "on_decode": 600, "on_prefill": 400, "decoding": 15}),
    "a long second turn": (False, {"prompt": 4400, "on_decode": 4000, "decoding": 1}),
    "unmeasured and short": (True, {"prompt": 16, "token_s": 0}),
    "unmeasured and longer": (False, {"prompt": 17, "token_s": 0}),
}


@pytest.mark.parametrize(("expected", "case"), CHOICES.values(), ids=CHOICES)
def test_measured_costs_choose_who_prefills_a_prompt(expected, case):
    assert is_prefilled_locally(**case) == expected


def test_a_long_prompt_gets_the_next_general_slot_although_short_ones_fill_the_reserved():
    story = RouterHarness()
    story.join("decode", max_requests=64, **LARGE)
    story.join("prefill", max_requests=8, **LARGE)
    for name in (*(f"long-{index}" for index in range(7)), "short-0", "short-1", "short-2"):
        story.submit(name, 1000 if name.startswith("long") else 20)
    first, *others = story.reserves()
    assert len(others) == 7
    for reserve in (first, *others):
        story.grant("decode", reserve, needs_transfer=True)

    story.say("prefill", Prefilled(attempt=first.attempt))
    assert [reserve.attempt.request for reserve in story.reserves()] == ["long-6"]


def test_short_prompts_pass_any_number_of_long_ones_that_wait_for_a_prefill_node():
    story = RouterHarness()
    story.join("decode", max_requests=64, **LARGE)
    story.join("prefill", max_requests=8, **LARGE)
    for index in range(40):
        story.submit(f"long-{index}", 1000)
    long = story.reserves()
    assert len(long) == 6
    for reserve in long:
        story.grant("decode", reserve, needs_transfer=True)

    for index in range(20):
        story.submit(f"short-{index}", 50)
        [reserve] = story.reserves()
        story.grant("decode", reserve, needs_transfer=True)
        story.say("prefill", Prefilled(attempt=reserve.attempt))

    story.say("prefill", Prefilled(attempt=long[0].attempt))
    assert [reserve.attempt.request for reserve in story.reserves()] == ["long-6"]


def test_a_prefill_node_is_chosen_by_the_tokens_that_wait_there_and_not_by_their_number():
    story = RouterHarness()
    for name in ("decode", "prefill-0", "prefill-1"):
        story.join(name, **LARGE)
    story.heartbeat("prefill-0", requests=1, step_times=StepTimes(backlog_tokens=4000))
    story.heartbeat("prefill-1", requests=3, step_times=StepTimes(backlog_tokens=300))
    story.submit("a", 100)
    story.grant("decode", *story.reserves(), needs_transfer=True)
    assert [len(story.mail(name)) for name in ("prefill-0", "prefill-1")] == [0, 1]


def large_pool(nodes):
    story, names = RouterHarness(), [f"decode-{index}" for index in range(nodes)]
    for name in names:
        story.join(name, **LARGE)
    return story, names


@pytest.mark.parametrize(("backlog", "goes_there"), [(500, True), (50_000, False)])
def test_in_a_large_pool_the_longest_prefix_wins_unless_its_node_is_swamped(backlog, goes_there):
    story, names = large_pool(30)
    for index, name in enumerate(names):
        story.heartbeat(name, prefixes=page_hashes(4 * index))
    story.heartbeat("decode-17", prefixes=page_hashes(900), step_times=StepTimes(backlog_tokens=backlog))
    story.submit("a", 1000)
    assert bool(story.reserves("decode-17")) == goes_there


def test_in_a_large_pool_the_one_node_that_can_honour_a_request_is_found():
    story, _ = large_pool(30)
    story.join("decode-able", capabilities={"grammar": True})
    story.heartbeat("decode-able", requests=9)
    story.submit("a", needs={"grammar": "response_format"})
    assert len(story.reserves("decode-able")) == 1


def test_a_prefix_that_all_share_draws_no_node_far_over_its_share_even_in_an_idle_cluster():
    story, names = large_pool(4)
    story.heartbeat("decode-0", prefixes=page_hashes(500))
    taken = Counter()
    for index in range(400):
        story.cluster.dispatcher.cancel(story.submit(f"request-{index}", 520))
        taken.update(name for name in names if story.reserves(name))
    assert 100 < taken["decode-0"] <= 150

"""How the reports of several router workers combine."""

from router.monitor.history import HistorySample, RunningStats
from router.monitor.monitor import Monitor
from router.monitor.reports import RecentReport, merge_recent, merge_status
from tests.support.routers import RouterHarness
from wire.messages import Goodbye


def status_of(*stories, num_workers=None):
    reports = {index: Monitor(story.cluster, 0).status(f"host:{index}") for index, story in enumerate(stories)}
    return merge_status(reports, num_workers or len(stories))


def test_queues_add_up_and_a_worker_that_lacks_the_nodes_hides_none():
    new, old = RouterHarness(), RouterHarness()
    old.join("decode", max_requests=1)
    new.submit("a")
    for name in "bcd":
        old.submit(name)

    status = status_of(new, old, num_workers=3)
    assert (status["queued"], status["control"]) == (3, "host:1")
    assert [(node["id"], node["state"]) for node in status["nodes"]] == [("decode", "ready")]
    assert [worker["state"] for worker in status["workers"]] == ["no decode node", "ready", "not answering"]


def test_a_node_is_lost_only_once_every_worker_has_lost_it():
    stories = RouterHarness(), RouterHarness()
    for story in stories:
        story.join("decode")
    states = []
    for story in stories:
        story.say("decode", Goodbye(detail="it was drained", drained=True))
        states += [node["state"] for node in status_of(*stories)["nodes"]]
    assert states == ["ready", "lost"]


def test_histories_add_up_second_by_second_until_the_last_that_all_have():
    first = [
        HistorySample(10.0, 1, prompt_tokens=50, generated_tokens=100, itl_s=RunningStats(3, 0.75, 0.25)),
        HistorySample(11.0, 1, generated_tokens=7),
    ]
    second = [HistorySample(10.5, 0.5, prompt_tokens=25, generated_tokens=10, itl_s=RunningStats(1, 1.25, 1.25))]
    [sample] = merge_recent({0: RecentReport(first, []), 1: RecentReport(second, [])}, 12)["samples"]
    assert sample == {
        "age_s": 1,
        "prompt_tokens_per_s": 50,
        "generated_tokens_per_s": 120,
        "first_token_s": None,
        "gap_s": 0.5,
        "longest_gap_s": 1.25,
    }

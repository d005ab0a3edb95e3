"""The bottleneck that the monitor names, and the phases of a request's first token."""

import pytest

from router.cluster.request import Generated
from router.monitor.monitor import Monitor
from router.monitor.reports import merge_metrics, merge_status
from tests.support.routers import RouterHarness
from wire.messages import Prefilled


class Watched(RouterHarness):
    def __init__(self, *names, **changes):
        super().__init__()
        self.monitor = Monitor(self.cluster, self.now)
        for name in names:
            self.join(name, **changes)

    def sentence_after(self, rates, seconds=12):
        """Each node's counters grow at the given rates."""
        for _ in range(seconds):
            self.now += 1
            for name, node in rates.items():
                attempts = self.cluster.registry.nodes[name.encode()].assignments
                self.heartbeat(name, *attempts, **{counter: rate * self.now for counter, rate in node.items()})
            self.monitor.history.tick(self.now)
        return self.bottleneck()["sentence"]

    def bottleneck(self):
        return merge_status({0: self.monitor.status("")}, 1)["bottleneck"]


@pytest.mark.parametrize(
    ("prefill", "decode", "sentence"),
    [
        ({}, {}, "nothing waits; the cluster is idle"),
        ({"busy_s": 0.4, "waited_s": 0.2}, {"busy_s": 0.1}, "nothing waits; prefill is 40% busy"),
        ({"busy_s": 0.1}, {"busy_s": 0.9}, "nothing waits; decode is 90% busy, and will fill first"),
        (
            {"busy_s": 1, "waited_s": 3},
            {"busy_s": 0.3, "waited_s": 1},
            "requests wait for prefill; decode is 30% busy: add a prefill node",
        ),
        (
            {"busy_s": 0.05},
            {"busy_s": 1, "waited_s": 5},
            "requests wait for decode; prefill is 5% busy: add a decode node",
        ),
    ],
)
def test_the_bottleneck_advice_follows_the_nodes_waits(prefill, decode, sentence):
    assert Watched("prefill", "decode").sentence_after({"prefill": prefill, "decode": decode}) == sentence


def test_a_wait_is_forgotten_once_it_has_ended():
    story = Watched("decode")
    assert "wait for decode" in story.sentence_after({"decode": {"waited_s": 9}})
    total = 9 * story.now
    for _ in range(10):
        story.now += 1
        story.heartbeat("decode", waited_s=total)
        story.monitor.history.tick(story.now)
    assert story.bottleneck()["pool"] is None


def test_decode_nodes_that_mostly_prefill_want_a_prefill_node():
    rates = {"decode": {"waited_s": 2, "prompt_tokens_computed": 300, "tokens_generated": 20}}
    assert Watched("decode").sentence_after(rates).endswith("add a prefill node")


@pytest.mark.parametrize(("full", "words"), [("prefill", "wait for prefill"), ("decode", "room in the decode pool")])
def test_the_routers_queue_counts_against_the_pool_that_is_full(full, words):
    story = Watched()
    for name in ("prefill", "decode"):
        story.join(name, max_requests=1 if name == full else 16)
    for name in "abc":
        story.submit(name)
    assert words in story.sentence_after({"prefill": {}, "decode": {}})


def test_a_first_token_is_split_into_its_phases():
    story = Watched("prefill", "decode")
    request = story.submit("a")
    [reserve] = story.reserves()
    story.now = 1
    story.grant("decode", reserve, needs_transfer=True)
    story.now = 2.75
    story.say("prefill", Prefilled(attempt=reserve.attempt, waited_s=0.5, transfer_s=0.25))
    story.now = 2.875
    story.generate("decode", reserve.attempt, 0, 7)
    story.monitor.on_tokens(request, story.events["a"][-1])
    assert request.trace.phases(9) == {"queue": 1.5, "prefill": 1, "transfer": 0.25, "first_step": 0.125}


def test_every_token_but_a_requests_first_has_its_gap_in_the_histogram():
    story = Watched("decode")
    requests = [story.submit(name, 10, 20) for name in "ab"]
    for now, tokens in (1, (7,)), (1.125, (7,)), (4.125, (7, 7, 7)):
        for request in requests:
            story.monitor.on_tokens(request, Generated(tokens, (0,) * len(tokens), b"decode", now))

    samples = [sample for metric in merge_metrics({0: story.monitor.metrics()}, 1) for sample in metric.samples]
    values = {(sample.name, *sample.labels.values()): sample.value for sample in samples}
    buckets = [values["pd_token_gap_seconds_bucket", bound] for bound in ("0.0025", "0.1", "0.15", "2.5", "+Inf")]
    assert buckets == [4, 4, 6, 6, 8]
    assert (values["pd_token_gap_seconds_sum",], values["pd_tokens_total", "generated"]) == (6.25, 10)


def test_slow_transfers_are_named():
    story = Watched("prefill", "decode")
    story.monitor.history.current.transfer_s = 2
    assert "faster network" in story.sentence_after({"prefill": {}, "decode": {}}, seconds=2)

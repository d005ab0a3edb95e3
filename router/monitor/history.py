"""The cluster's load over the last two minutes, in one sample a second."""

from collections import Counter, defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any, NamedTuple

from router.cluster.dispatcher import Dispatcher
from router.cluster.nodes import NodeRegistry, NodeState
from router.monitor.bottleneck import ClusterLoad, PoolLoad
from wire.messages import NodeStats, Role

SAMPLE_S = 1.0
SAMPLES = 120
RECENT_SAMPLES = 10
"""How many of the latest samples the current load is averaged over."""


@dataclass
class RunningStats:
    """The count, the mean and the maximum of a series of values."""

    count: int = 0
    total: float = 0.0
    highest: float = 0.0

    def add(self, value: float, count: int = 1) -> None:
        self.count += count
        self.total += value * count
        self.highest = max(self.highest, value)

    def merge(self, other: "RunningStats") -> None:
        self.count += other.count
        self.total += other.total
        self.highest = max(self.highest, other.highest)

    @property
    def mean(self) -> float | None:
        return self.total / self.count if self.count else None


@dataclass
class HistorySample:
    """What happened in one interval of about a second."""

    began_at: float
    seconds: float = 0.0
    prompt_tokens: int = 0  # that any node computed, for any router
    generated_tokens: int = 0
    ttft_s: RunningStats = field(default_factory=RunningStats)
    itl_s: RunningStats = field(default_factory=RunningStats)
    transfer_s: float = 0.0
    queued: Counter[Role] = field(default_factory=Counter)  # at its end, by the pool that lacked room

    @property
    def interval(self) -> int:
        """The number of the interval of the host's clock in which it began, which is the same in every worker."""
        return int(self.began_at // SAMPLE_S)

    def describe(self, now: float) -> dict[str, Any]:
        """Returns the sample's entry in /overview."""
        return {
            "age_s": now - self.began_at - self.seconds,
            "prompt_tokens_per_s": self.prompt_tokens / self.seconds,
            "generated_tokens_per_s": self.generated_tokens / self.seconds,
            "first_token_s": self.ttft_s.mean,
            "gap_s": self.itl_s.mean,
            "longest_gap_s": self.itl_s.highest if self.itl_s.count else None,
        }


def merge_samples(histories: list[list[HistorySample]]) -> list[HistorySample]:
    """Combines several workers' histories, up to the last interval that all of them have closed."""
    last_interval = min((history[-1].interval for history in histories if history), default=0)
    by_interval: defaultdict[int, list[HistorySample]] = defaultdict(list)
    for history in histories:
        for sample in history:
            if sample.interval <= last_interval:
                by_interval[sample.interval].append(sample)
    return [_merge_interval(by_interval[interval]) for interval in sorted(by_interval)]


def _merge_interval(samples: list[HistorySample]) -> HistorySample:
    """Combines what the status page shows. The samples differ a little in length, so their counts are scaled."""
    merged = HistorySample(samples[0].began_at, samples[0].seconds)
    for sample in samples:
        scale = merged.seconds / sample.seconds
        merged.prompt_tokens = max(merged.prompt_tokens, round(scale * sample.prompt_tokens))  # Each has counted all.
        merged.generated_tokens += round(scale * sample.generated_tokens)
        merged.ttft_s.merge(sample.ttft_s)
        merged.itl_s.merge(sample.itl_s)
    return merged


class _StatsSnapshot(NamedTuple):
    at: float
    stats: NodeStats


class LoadHistory:
    """Keeps recent samples of the cluster's load, and each node's recent counters.

    The monitor adds to the `current` sample, and `tick` closes it at each multiple of SAMPLE_S.
    """

    def __init__(self, registry: NodeRegistry, dispatcher: Dispatcher, now: float) -> None:
        self.current = HistorySample(now)
        self.samples: deque[HistorySample] = deque(maxlen=SAMPLES)
        self._registry = registry
        self._dispatcher = dispatcher
        self._snapshots: dict[NodeState, deque[_StatsSnapshot]] = {}

    def tick(self, now: float) -> None:
        sample = self.current
        if now // SAMPLE_S <= sample.interval:
            return

        reporting = (node for node in self._registry.nodes.values() if node.heartbeats)
        self._snapshots = {node: self._snapshots.get(node) or deque(maxlen=RECENT_SAMPLES + 1) for node in reporting}
        for node, snapshots in self._snapshots.items():
            if snapshots:
                sample.prompt_tokens += node.stats.prompt_tokens_computed - snapshots[-1].stats.prompt_tokens_computed
            snapshots.append(_StatsSnapshot(now, node.stats))

        sample.seconds = now - sample.began_at
        sample.queued = self._dispatcher.queued_for()
        self.samples.append(sample)
        self.current = HistorySample(now)

    def busy(self, node: NodeState) -> float:
        """Returns the share of time that the node spent in steps.

        The share is capped at 1, since a node reports all of a long step's time when that step ends.
        """
        return min(1.0, self._rate(node, lambda stats: stats.busy_s))

    def cluster_load(self) -> ClusterLoad:
        """Returns the load of both pools over the latest samples."""
        recent = list(self.samples)[-RECENT_SAMPLES:] or [HistorySample(0.0, SAMPLE_S)]

        def pool(role: Role) -> PoolLoad:
            nodes = self._registry.ready(role)
            busy = fmean(map(self.busy, nodes)) if nodes else 0.0
            slowed = sum(self._rate(node, lambda stats: stats.waited_s) for node in nodes)
            return PoolLoad(len(nodes), busy, fmean(sample.queued[role] for sample in recent), slowed)

        transfer = sum(sample.transfer_s for sample in recent) / sum(sample.seconds for sample in recent)
        excess_prefill = sum(
            self._rate(node, lambda stats: stats.prompt_tokens_computed - stats.tokens_generated)
            for node in self._registry.ready("decode")
        )
        return ClusterLoad(pool("prefill"), pool("decode"), transfer, decode_mostly_prefills=excess_prefill > 0)

    def _rate(self, node: NodeState, counter: Callable[[NodeStats], float]) -> float:
        """Returns how fast one of the node's counters has grown lately, per second."""
        snapshots = self._snapshots.get(node, deque())
        if len(snapshots) < 2:
            return 0.0
        return (counter(snapshots[-1].stats) - counter(snapshots[0].stats)) / (snapshots[-1].at - snapshots[0].at)

"""The last two minutes, second by second. No I/O or clock."""

from collections import Counter, deque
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
RECENT = 10
"""How many samples the waits are taken from."""


@dataclass
class RunningStats:
    count: int = 0
    total: float = 0.0
    highest: float = 0.0

    def add(self, value: float) -> None:
        self.count += 1
        self.total += value
        self.highest = max(self.highest, value)

    @property
    def mean(self) -> float | None:
        return self.total / self.count if self.count else None


@dataclass
class HistorySample:
    began_at: float
    seconds: float = 0.0
    prompt_tokens: int = 0  # that any node computed, for any router
    generated_tokens: int = 0
    ttft_s: RunningStats = field(default_factory=RunningStats)
    itl_s: RunningStats = field(default_factory=RunningStats)
    transfer_s: float = 0.0
    queued: Counter[Role] = field(default_factory=Counter)  # at its end, by the pool that lacked room

    def describe(self, now: float) -> dict[str, Any]:
        return {
            "age_s": now - self.began_at - self.seconds,
            "prompt_tokens_per_s": self.prompt_tokens / self.seconds,
            "generated_tokens_per_s": self.generated_tokens / self.seconds,
            "first_token_s": self.ttft_s.mean,
            "gap_s": self.itl_s.mean,
            "longest_gap_s": self.itl_s.highest if self.itl_s.count else None,
        }


class _Reading(NamedTuple):
    at: float
    load: NodeStats


class LoadHistory:
    def __init__(self, pools: NodeRegistry, dispatcher: Dispatcher, now: float) -> None:
        self.current = HistorySample(now)
        self.samples: deque[HistorySample] = deque(maxlen=SAMPLES)
        self._pools = pools
        self._dispatcher = dispatcher
        self._readings: dict[NodeState, deque[_Reading]] = {}

    def tick(self, now: float) -> None:
        sample = self.current
        if now - sample.began_at < SAMPLE_S:
            return

        heard = (node for node in self._pools.nodes.values() if node.heartbeats)
        self._readings = {node: self._readings.get(node) or deque(maxlen=RECENT + 1) for node in heard}
        for node, readings in self._readings.items():
            if readings:
                sample.prompt_tokens += node.load.prompt_tokens_computed - readings[-1].load.prompt_tokens_computed
            readings.append(_Reading(now, node.load))

        sample.seconds, sample.queued = now - sample.began_at, self._dispatcher.queued_for()
        self.samples.append(sample)
        self.current = HistorySample(now)

    def busy(self, node: NodeState) -> float:
        """A long step is reported whole when it ends, so the rate can pass 1."""
        return min(1.0, self._rate(node, lambda load: load.busy_s))

    def cluster_load(self) -> ClusterLoad:
        recent = list(self.samples)[-RECENT:] or [HistorySample(0.0, SAMPLE_S)]

        def pool(role: Role) -> PoolLoad:
            nodes = self._pools.ready(role)
            busy = fmean(map(self.busy, nodes)) if nodes else 0.0
            slowed = sum(self._rate(node, lambda load: load.waited_s) for node in nodes)
            return PoolLoad(len(nodes), busy, fmean(sample.queued[role] for sample in recent), slowed)

        transfer = sum(sample.transfer_s for sample in recent) / sum(sample.seconds for sample in recent)
        more_read = sum(
            self._rate(node, lambda load: load.prompt_tokens_computed - load.tokens_generated)
            for node in self._pools.ready("decode")
        )
        return ClusterLoad(pool("prefill"), pool("decode"), transfer, decode_mostly_prefills=more_read > 0)

    def _rate(self, node: NodeState, counter: Callable[[NodeStats], float]) -> float:
        readings = self._readings.get(node, deque())
        if len(readings) < 2:
            return 0.0
        return (counter(readings[-1].load) - counter(readings[0].load)) / (readings[-1].at - readings[0].at)

"""The last two minutes, second by second. No I/O or clock."""

from collections import Counter, deque
from collections.abc import Callable
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any, NamedTuple

from router.dispatcher import Dispatcher
from router.monitor.bottleneck import Pool, Waits
from router.pools import Node, Pools
from wire.messages import Load, Role

SAMPLE_S = 1.0
SAMPLES = 120
RECENT = 10
"""How many samples the waits are taken from."""


@dataclass
class Tally:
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
class Sample:
    began_at: float
    seconds: float = 0.0
    prompt_tokens: int = 0  # that any node computed, for any router
    generated_tokens: int = 0
    first_token_s: Tally = field(default_factory=Tally)
    gap_s: Tally = field(default_factory=Tally)
    transfer_s: float = 0.0
    queued: Counter[Role] = field(default_factory=Counter)  # at its end, by the pool that lacked room

    def describe(self, now: float) -> dict[str, Any]:
        return {
            "age_s": now - self.began_at - self.seconds,
            "prompt_tokens_per_s": self.prompt_tokens / self.seconds,
            "generated_tokens_per_s": self.generated_tokens / self.seconds,
            "first_token_s": self.first_token_s.mean,
            "gap_s": self.gap_s.mean,
            "longest_gap_s": self.gap_s.highest if self.gap_s.count else None,
        }


class _Reading(NamedTuple):
    at: float
    load: Load


class History:
    def __init__(self, pools: Pools, dispatcher: Dispatcher, now: float) -> None:
        self.current = Sample(now)
        self.samples: deque[Sample] = deque(maxlen=SAMPLES)
        self._pools = pools
        self._dispatcher = dispatcher
        self._readings: dict[Node, deque[_Reading]] = {}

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
        self.current = Sample(now)

    def busy(self, node: Node) -> float:
        """A long step is reported whole when it ends, so the rate can pass 1."""
        return min(1.0, self._rate(node, lambda load: load.busy_s))

    def waits(self) -> Waits:
        recent = list(self.samples)[-RECENT:] or [Sample(0.0, SAMPLE_S)]

        def pool(role: Role) -> Pool:
            nodes = self._pools.ready(role)
            busy = fmean(map(self.busy, nodes)) if nodes else 0.0
            slowed = sum(self._rate(node, lambda load: load.waited_s) for node in nodes)
            return Pool(len(nodes), busy, fmean(sample.queued[role] for sample in recent), slowed)

        transfer = sum(sample.transfer_s for sample in recent) / sum(sample.seconds for sample in recent)
        more_read = sum(
            self._rate(node, lambda load: load.prompt_tokens_computed - load.tokens_generated)
            for node in self._pools.ready("decode")
        )
        return Waits(pool("prefill"), pool("decode"), transfer, decode_reads_prompts=more_read > 0)

    def _rate(self, node: Node, counter: Callable[[Load], float]) -> float:
        readings = self._readings.get(node, deque())
        if len(readings) < 2:
            return 0.0
        return (counter(readings[-1].load) - counter(readings[0].load)) / (readings[-1].at - readings[0].at)

"""Hears of each request's tokens and end, and keeps the traces, the history and the metrics. No I/O or clock."""

from collections import deque
from dataclasses import asdict
from typing import Any

from router.cluster.control_plane import ControlPlane
from router.cluster.request import Generated, Request, RequestTrace
from router.errors import RequestError
from router.monitor.bottleneck import diagnose
from router.monitor.history import LoadHistory
from router.monitor.metrics import RouterMetrics

TRACES_SHOWN = 32
_OUTCOMES = {"stop": "finished", "length": "finished", "cancelled": "cancelled"}


class Monitor:
    def __init__(self, cluster: ControlPlane, now: float) -> None:
        self.history = LoadHistory(cluster.registry, cluster.dispatcher, now)
        self.metrics = RouterMetrics(cluster, self.history)
        self._cluster = cluster
        self._traces: deque[RequestTrace] = deque(maxlen=TRACES_SHOWN)

    def on_arrival(self, trace: RequestTrace) -> None:
        self._traces.appendleft(trace)

    def on_tokens(self, request: Request, event: Generated, now: float) -> None:
        trace, sample = request.trace, self.history.current
        if trace.first_token_at is None:
            self._first_token(request, event, now)
        else:
            self._gap(now - trace.last_token_at)
        for _ in event.tokens[1:]:  # Accepted guesses come together.
            self._gap(0.0)

        trace.last_token_at = now
        trace.generated_tokens += len(event.tokens)
        sample.generated_tokens += len(event.tokens)
        self.metrics.tokens["generated"] += len(event.tokens)

    def on_end(self, trace: RequestTrace, outcome: str, now: float) -> None:
        """Only the first end counts."""
        if trace.ended_at is None:
            trace.ended_at, trace.outcome = now, outcome
            self.metrics.requests[_OUTCOMES.get(outcome, "failed")] += 1

    def on_rejection(self, error: RequestError) -> None:
        self.metrics.rejections[error.reason] += 1

    def status(self) -> dict[str, Any]:
        nodes = [node.describe() | {"busy": self.history.busy(node)} for node in self._cluster.registry.listed()]
        bottleneck = asdict(diagnose(self.history.cluster_load()))
        return {"queued": self._cluster.dispatcher.queued, "bottleneck": bottleneck, "nodes": nodes}

    def recent(self, now: float, client: bytes) -> dict[str, Any]:
        """A client sees only its own key's requests, since their lengths and cache hits tell of their text."""
        return {
            "samples": [sample.describe(now) for sample in self.history.samples],
            "requests": [trace.describe(now) for trace in self._traces if trace.client == client],
        }

    def _gap(self, seconds: float) -> None:
        self.metrics.itl.observe(seconds)
        self.history.current.itl_s.add(seconds)

    def _first_token(self, request: Request, event: Generated, now: float) -> None:
        trace = request.trace
        trace.first_token_at, trace.cached_tokens = now, event.cached_tokens
        if request.sampling.choice == 0:  # As in usage, a prompt's choices count it once.
            self.metrics.tokens["prompt"] += trace.prompt_tokens
            self.metrics.tokens["cached"] += trace.cached_tokens

        phases = trace.phases(now)
        for phase, seconds in phases.items():
            self.metrics.phases[phase].observe(seconds)
        self.metrics.ttft.observe(now - trace.arrived_at)
        self.history.current.ttft_s.add(now - trace.arrived_at)
        self.history.current.transfer_s += phases["transfer"]

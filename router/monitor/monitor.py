"""Records each request's arrival, tokens and end in its trace, the history and the metrics. It does no I/O."""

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
    """Observes requests, and answers the status routes."""

    def __init__(self, control_plane: ControlPlane, now: float) -> None:
        self.history = LoadHistory(control_plane.registry, control_plane.dispatcher, now)
        self.metrics = RouterMetrics(control_plane, self.history)
        self._control_plane = control_plane
        self._traces: deque[RequestTrace] = deque(maxlen=TRACES_SHOWN)

    def on_arrival(self, trace: RequestTrace) -> None:
        self._traces.appendleft(trace)

    def on_tokens(self, request: Request, event: Generated, now: float) -> None:
        trace = request.trace
        sample = self.history.current
        if trace.first_token_at is None:
            self._record_first_token(request, event, now)
        else:
            self._record_itl(now - trace.last_token_at)
        for _ in event.tokens[1:]:  # Accepted draft tokens arrive together.
            self._record_itl(0.0)

        trace.last_token_at = now
        trace.generated_tokens += len(event.tokens)
        sample.generated_tokens += len(event.tokens)
        self.metrics.tokens["generated"] += len(event.tokens)

    def on_end(self, trace: RequestTrace, outcome: str, now: float) -> None:
        """Records how a request ended. Only the first call for a request counts."""
        if trace.ended_at is None:
            trace.ended_at = now
            trace.outcome = outcome
            self.metrics.requests[_OUTCOMES.get(outcome, "failed")] += 1

    def on_rejection(self, error: RequestError) -> None:
        self.metrics.rejections[error.reason] += 1

    def status(self) -> dict[str, Any]:
        """Returns the queue's length, the bottleneck and the nodes, for /pool_status."""
        nodes = [node.describe() | {"busy": self.history.busy(node)} for node in self._control_plane.registry.listed()]
        bottleneck = asdict(diagnose(self.history.cluster_load()))
        return {"queued": self._control_plane.dispatcher.queued, "bottleneck": bottleneck, "nodes": nodes}

    def recent(self, now: float, client: bytes) -> dict[str, Any]:
        """Returns the history and the latest requests, for the status page.

        A client sees only the requests of its own API key, since lengths and cache hits reveal something of their text.
        """
        return {
            "samples": [sample.describe(now) for sample in self.history.samples],
            "requests": [trace.describe(now) for trace in self._traces if trace.client == client],
        }

    def _record_itl(self, seconds: float) -> None:
        self.metrics.itl.observe(seconds)
        self.history.current.itl_s.add(seconds)

    def _record_first_token(self, request: Request, event: Generated, now: float) -> None:
        trace = request.trace
        trace.first_token_at = now
        trace.cached_tokens = event.cached_tokens
        if request.sampling.choice == 0:  # As in `usage`, a prompt counts once for all its choices.
            self.metrics.tokens["prompt"] += trace.prompt_tokens
            self.metrics.tokens["cached"] += trace.cached_tokens

        phases = trace.phases(now)
        for phase, seconds in phases.items():
            self.metrics.phases[phase].observe(seconds)
        self.metrics.ttft.observe(now - trace.arrived_at)
        self.history.current.ttft_s.add(now - trace.arrived_at)
        self.history.current.transfer_s += phases["transfer"]

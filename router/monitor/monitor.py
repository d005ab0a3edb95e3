"""Records each request's arrival, tokens and end in its trace, the history and the metrics. It does no I/O."""

import os
from collections import defaultdict, deque

from router.cluster.control_plane import ControlPlane
from router.cluster.request import Generated, Request, RequestTrace
from router.errors import RequestError
from router.monitor.history import LoadHistory
from router.monitor.metrics import RouterMetrics
from router.monitor.reports import TRACES_SHOWN, MetricReport, RecentReport, StatusReport

_OUTCOMES = {"stop": "finished", "length": "finished", "cancelled": "cancelled"}


class Monitor:
    """Observes requests, and makes the reports behind the status routes."""

    def __init__(self, control_plane: ControlPlane, now: float) -> None:
        self.history = LoadHistory(control_plane.registry, control_plane.dispatcher, now)
        self._metrics = RouterMetrics(control_plane, self.history)
        self._control_plane = control_plane
        self._traces: deque[RequestTrace] = deque(maxlen=TRACES_SHOWN)
        self._unrecorded_gaps: defaultdict[float, int] = defaultdict(int)
        """How many tokens have come after each gap since the last tick. The tokens of one step share their gap, so a
        step costs one observation, and not one for each sequence."""

    def on_arrival(self, trace: RequestTrace) -> None:
        self._traces.appendleft(trace)

    def on_tokens(self, request: Request, event: Generated) -> None:
        trace = request.trace
        if trace.first_token_at is None:
            self._record_first_token(request, event)
        else:
            self._unrecorded_gaps[event.received_at - trace.last_token_at] += 1
        num_tokens = len(event.tokens)
        if num_tokens > 1:  # Accepted draft tokens arrive together.
            self._unrecorded_gaps[0.0] += num_tokens - 1
        trace.last_token_at = event.received_at
        trace.generated_tokens += num_tokens

    def tick(self, now: float) -> None:
        self._record_gaps()
        self.history.tick(now)

    def on_end(self, trace: RequestTrace, outcome: str, now: float) -> None:
        """Records how a request ended. Only the first call for a request counts."""
        if trace.ended_at is None:
            trace.ended_at = now
            trace.outcome = outcome
            self._metrics.requests[_OUTCOMES.get(outcome, "failed")] += 1

    def on_rejection(self, error: RequestError) -> None:
        self._metrics.rejections[error.reason] += 1

    @property
    def has_decode_node(self) -> bool:
        return bool(self._control_plane.registry.ready("decode"))

    def status(self, control: str) -> StatusReport:
        registry = self._control_plane.registry
        return StatusReport(
            pid=os.getpid(),
            control=control,
            queued=self._control_plane.dispatcher.queued,
            load=self.history.cluster_load(),
            nodes=[node.describe() | {"busy": self.history.busy(node)} for node in registry.listed()],
            capabilities=registry.capabilities(),
        )

    def recent(self, now: float, client: bytes) -> RecentReport:
        """Returns the history and the latest requests, for the status page.

        A client sees only the requests of its own API key, since lengths and cache hits reveal something of their text.
        """
        requests = [trace.describe(now) for trace in self._traces if trace.client == client]
        return RecentReport(list(self.history.samples), requests)

    def metrics(self) -> list[MetricReport]:
        self._record_gaps()
        return [
            MetricReport(metric.name, metric.documentation, metric.type, [sample[:3] for sample in metric.samples])
            for metric in self._metrics.registry.collect()
        ]

    def _record_gaps(self) -> None:
        """Adds the tokens that were counted by their gaps to the metrics and the history."""
        for seconds, num_tokens in self._unrecorded_gaps.items():
            self._metrics.itl.observe(seconds, num_tokens)
            self.history.current.itl_s.add(seconds, num_tokens)
            self._count_generated(num_tokens)
        self._unrecorded_gaps.clear()

    def _count_generated(self, num_tokens: int) -> None:
        self._metrics.tokens["generated"] += num_tokens
        self.history.current.generated_tokens += num_tokens

    def _record_first_token(self, request: Request, event: Generated) -> None:
        self._count_generated(1)
        now = event.received_at
        trace = request.trace
        trace.first_token_at = now
        trace.cached_tokens = event.cached_tokens
        if request.sampling.choice == 0:  # As in `usage`, a prompt counts once for all its choices.
            self._metrics.tokens["prompt"] += trace.prompt_tokens
            self._metrics.tokens["cached"] += trace.cached_tokens

        phases = trace.phases(now)
        for phase, seconds in phases.items():
            self._metrics.phases[phase].observe(seconds)
        self._metrics.ttft.observe(now - trace.arrived_at)
        self.history.current.ttft_s.add(now - trace.arrived_at)
        self.history.current.transfer_s += phases["transfer"]

"""A router's Prometheus metrics. docs/operating/monitoring.md lists them."""

from collections import Counter
from collections.abc import Iterator, Mapping

from prometheus_client import Histogram, Metric

from pd.runtime.metrics import WeightedHistogram, make_registry, metric_family
from router.cluster.control_plane import ControlPlane
from router.cluster.request import PHASES
from router.errors import REASONS
from router.monitor.bottleneck import diagnose
from router.monitor.history import LoadHistory

_TTFT_BUCKETS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2, 4, 8, 16, 32, 64, 128)
_ITL_BUCKETS = (0.0025, 0.005, 0.01, 0.015, 0.02, 0.03, 0.05, 0.075, 0.1, 0.15, 0.25, 0.5, 1, 2.5, 10)


class RouterMetrics:
    """Holds the router's counters and histograms.

    The counters' keys are fixed, which bounds the number of label values.
    """

    def __init__(self, control_plane: ControlPlane, history: LoadHistory) -> None:
        self._control_plane = control_plane
        self._history = history
        self.tokens = dict.fromkeys(("prompt", "cached", "generated"), 0)
        self.requests = dict.fromkeys(("finished", "cancelled", "failed"), 0)
        self.rejections = dict.fromkeys(REASONS, 0)

        self.registry = make_registry(self._collect)
        self.ttft = self._histogram(
            "pd_first_token_seconds", "Time to first token (TTFT), from a request's arrival.", _TTFT_BUCKETS
        )
        self.itl = WeightedHistogram("pd_token_gap_seconds", "Inter-token latency (ITL).", _ITL_BUCKETS)
        self.registry.register(self.itl)
        phases = self._histogram("pd_first_token_phase_seconds", "TTFT, split into its phases.", _TTFT_BUCKETS, "phase")
        self.phases = {phase: phases.labels(phase) for phase in PHASES}

    def _histogram(self, name: str, help_text: str, buckets: tuple[float, ...], *labels: str) -> Histogram:
        return Histogram(name, help_text, labels, buckets=buckets, registry=self.registry)

    def _collect(self) -> Iterator[Metric]:
        registry = self._control_plane.registry
        dispatcher = self._control_plane.dispatcher
        load = self._history.cluster_load()
        yield _labelled_family(
            "kind", "pd_tokens_total", "Tokens of prompts, those of them cached, and of replies.", self.tokens
        )
        yield _labelled_family("outcome", "pd_requests_total", "Requests that have ended.", self.requests)
        yield _labelled_family("reason", "pd_rejections_total", "Errors given to clients.", self.rejections)
        yield metric_family("pd_retries_total", "Attempts that failed.", ({}, dispatcher.retries))
        yield metric_family(
            "pd_failovers_total", "Attempts that failed as their node was lost.", ({}, dispatcher.failovers)
        )
        yield metric_family("pd_nodes_lost_total", "Nodes that left without a drain.", ({}, registry.num_lost))
        yield metric_family("pd_queued_requests", "Requests that wait in this router.", ({}, dispatcher.queued))
        yield metric_family(
            "pd_exact", "1 while the cluster is batch-invariant.", ({}, "exact" in registry.capabilities())
        )

        is_bottleneck = {pool: pool == diagnose(load).pool for pool in load.by_pool()}
        yield _labelled_family(
            "pool", "pd_waiting_requests", "Requests that waited, on average over 10 s.", load.by_pool()
        )
        yield _labelled_family("pool", "pd_bottleneck", "1 for what requests wait for most.", is_bottleneck)

        nodes: Counter[tuple[str, str]] = Counter((node.hello.role, node.state) for node in registry.listed())
        kinds = [(role, state) for role in ("prefill", "decode") for state in ("checking", "ready", "draining", "lost")]
        counts = (({"role": role, "state": state}, nodes[role, state]) for role, state in kinds)
        yield metric_family("pd_nodes", "Nodes that this router knows.", *counts)


def _labelled_family(label: str, name: str, help_text: str, values: Mapping[str, float]) -> Metric:
    return metric_family(name, help_text, *(({label: key}, value) for key, value in values.items()))

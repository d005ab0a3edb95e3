"""What one router worker reports, and how the reports of all workers combine into the answer of a status route.

A router without --router-workers is the case of a single report. Nothing here does I/O.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any

from prometheus_client import Metric

from pd.runtime.metrics import metric_family
from router.monitor.bottleneck import ClusterLoad, diagnose
from router.monitor.history import HistorySample, merge_samples

TRACES_SHOWN = 32

Json = dict[str, Any]


@dataclass(frozen=True)
class StatusReport:
    """One worker's queue, and its view of the nodes."""

    pid: int
    control: str
    queued: int
    load: ClusterLoad
    nodes: list[Json]
    capabilities: set[str]


@dataclass(frozen=True)
class RecentReport:
    """One worker's history, and its latest requests of one client."""

    samples: list[HistorySample]
    requests: list[Json]


@dataclass(frozen=True)
class MetricReport:
    """One of a worker's metrics. A sample is a name, its labels and a value."""

    name: str
    description: str
    kind: str
    samples: list[tuple[str, dict[str, str], float]]


def best_informed(reports: Iterable[StatusReport]) -> StatusReport:
    """Returns the first report with the most ready nodes. The nodes may not yet have joined a worker that is new."""
    return max(reports, key=lambda report: (report.load.decode.nodes, report.load.prefill.nodes))


def merge_status(reports: Mapping[int, StatusReport], num_workers: int) -> Json:
    """Returns /pool_status but for the model's name. `reports` has the workers that answered, by index."""
    return {
        "control": best_informed(reports.values()).control,
        "queued": sum(report.queued for report in reports.values()),
        "bottleneck": asdict(diagnose(_merge_loads(list(reports.values())))),
        "nodes": _merge_nodes(reports.values()),
        "workers": [_describe_worker(index, reports.get(index)) for index in range(num_workers)],
    }


def merge_recent(reports: Mapping[int, RecentReport], now: float) -> Json:
    """Returns the history and the latest requests, for the status page."""
    samples = merge_samples([report.samples for report in reports.values()])
    requests = [request for report in reports.values() for request in report.requests]
    return {
        "samples": [sample.describe(now) for sample in samples],
        "requests": sorted(requests, key=lambda request: request["age_s"])[:TRACES_SHOWN],
    }


def merge_metrics(reports: Mapping[int, list[MetricReport]], num_workers: int) -> list[Metric]:
    """Returns the metrics of all workers. If there are several, the label `worker` tells them apart.

    A sum would fall whenever a worker is replaced or does not answer, and Prometheus would take that for a restart of
    them all.
    """
    metrics: dict[str, Metric] = {}
    for index, own_metrics in reports.items():
        worker_label = {"worker": str(index)} if num_workers > 1 else {}
        for each in own_metrics:
            metric = metrics.setdefault(each.name, Metric(each.name, each.description, each.kind))
            for name, labels, value in each.samples:
                metric.add_sample(name, labels | worker_label, value)
    answered = (({"worker": str(index)}, index in reports) for index in range(num_workers))
    return [*metrics.values(), metric_family("pd_router_worker_up", "1 if the worker answered this scrape.", *answered)]


def _merge_loads(reports: list[StatusReport]) -> ClusterLoad:
    """Adds up what the workers measure themselves. What the nodes report already covers all routers."""
    load = best_informed(reports).load
    return replace(
        load,
        prefill=replace(load.prefill, queued=sum(report.load.prefill.queued for report in reports)),
        decode=replace(load.decode, queued=sum(report.load.decode.queued for report in reports)),
        transfer=sum(report.load.transfer for report in reports),
    )


def _merge_nodes(reports: Iterable[StatusReport]) -> list[Json]:
    """Lists each node once. It is lost only if no worker has it, and any worker may remember an earlier loss."""
    views: defaultdict[str, list[Json]] = defaultdict(list)
    for report in reports:
        for node in report.nodes:
            views[node["incarnation"]].append(node)
    nodes = [max(own, key=lambda node: (node["state"] != "lost", bool(node["earlier_loss"]))) for own in views.values()]
    return sorted(nodes, key=lambda node: (node["role"] != "prefill", node["id"]))


def _describe_worker(index: int, report: StatusReport | None) -> Json:
    if report is None:
        return {"index": index, "state": "not answering", "pid": None, "control": None, "queued": None}
    state = "ready" if report.load.decode.nodes else "no decode node"
    return {"index": index, "state": state, "pid": report.pid, "control": report.control, "queued": report.queued}

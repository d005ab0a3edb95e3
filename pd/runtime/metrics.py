"""Builds and serves Prometheus metrics whose values are read at each scrape."""

from collections.abc import Callable, Iterable

import prometheus_client
from aiohttp import web
from prometheus_client import CollectorRegistry, Metric, ProcessCollector
from prometheus_client.registry import Collector


class _CallbackCollector(Collector):
    """A collector that gets its metrics from a function."""

    def __init__(self, read: Callable[[], Iterable[Metric]]) -> None:
        self._read = read

    def collect(self) -> Iterable[Metric]:
        return self._read()


def make_registry(read: Callable[[], Iterable[Metric]]) -> CollectorRegistry:
    """Returns a registry of the process's metrics and those of `read`, which each scrape calls on the event loop."""
    prometheus_client.disable_created_metrics()  # type: ignore[no-untyped-call]
    registry = CollectorRegistry()
    registry.register(_CallbackCollector(read))
    ProcessCollector(registry=registry)
    return registry


def metrics_response(registry: CollectorRegistry) -> web.Response:
    """Answers a scrape of /metrics."""
    headers = {"Content-Type": "text/plain; version=0.0.4; charset=utf-8"}
    return web.Response(body=prometheus_client.generate_latest(registry), headers=headers)


def metric_family(name: str, description: str, *samples: tuple[dict[str, str], float]) -> Metric:
    """Builds a metric from (labels, value) samples: a counter if its name ends in _total, and otherwise a gauge."""
    metric = Metric(name.removesuffix("_total"), description, "counter" if name.endswith("_total") else "gauge")
    for labels, value in samples:
        metric.add_sample(name, labels, value)
    return metric

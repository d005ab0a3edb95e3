"""Builds and serves Prometheus metrics whose values are read at each scrape."""

import math
from bisect import bisect_left
from collections.abc import Callable, Iterable
from itertools import accumulate

import prometheus_client
from aiohttp import web
from prometheus_client import CollectorRegistry, Metric, ProcessCollector
from prometheus_client.core import HistogramMetricFamily
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString


class CallbackCollector(Collector):
    """A collector that gets its metrics from a function."""

    def __init__(self, read: Callable[[], Iterable[Metric]]) -> None:
        self._read = read

    def collect(self) -> Iterable[Metric]:
        return self._read()


class WeightedHistogram(Collector):
    """A histogram that takes many equal observations in one call, which prometheus_client's own cannot."""

    def __init__(self, name: str, description: str, buckets: tuple[float, ...]) -> None:
        self._name = name
        self._description = description
        self._bounds = (*buckets, math.inf)
        self._counts = [0] * len(self._bounds)
        self._sum = 0.0

    def observe(self, value: float, count: int) -> None:
        self._counts[bisect_left(self._bounds, value)] += count
        self._sum += value * count

    def collect(self) -> Iterable[Metric]:
        buckets = list(zip(map(floatToGoString, self._bounds), accumulate(self._counts), strict=True))
        return [HistogramMetricFamily(self._name, self._description, buckets, self._sum)]


def make_registry(read: Callable[[], Iterable[Metric]]) -> CollectorRegistry:
    """Returns a registry of the process's metrics and those of `read`, which each scrape calls on the event loop."""
    prometheus_client.disable_created_metrics()  # type: ignore[no-untyped-call]
    registry = CollectorRegistry()
    registry.register(CallbackCollector(read))
    ProcessCollector(registry=registry)
    return registry


def metrics_response(registry: Collector) -> web.Response:
    """Answers a scrape of /metrics."""
    headers = {"Content-Type": "text/plain; version=0.0.4; charset=utf-8"}
    return web.Response(body=prometheus_client.generate_latest(registry), headers=headers)


def metric_family(name: str, description: str, *samples: tuple[dict[str, str], float]) -> Metric:
    """Builds a metric from (labels, value) samples: a counter if its name ends in _total, and otherwise a gauge."""
    metric = Metric(name.removesuffix("_total"), description, "counter" if name.endswith("_total") else "gauge")
    for labels, value in samples:
        metric.add_sample(name, labels, value)
    return metric

"""A node's Prometheus metrics. docs/operating/monitoring.md lists them."""

from collections.abc import Iterator, Mapping

from prometheus_client import Metric

from pd.runtime.metrics import metric_family
from wire.messages import Hello, NodeStats, Reason
from wire.transports.registry import TRANSPORTS


def read_metrics(hello: Hello, stats: NodeStats, routers: int) -> Iterator[Metric]:
    """Yields the metrics of a node that has joined this many routers."""

    def one(name: str, meaning: str, value: float) -> Metric:
        return metric_family(name, meaning, ({"role": hello.role}, value))

    def by(label: str, name: str, meaning: str, values: Mapping[str, float]) -> Metric:
        return metric_family(
            name, meaning, *(({"role": hello.role, label: key}, value) for key, value in values.items())
        )

    free = hello.pages_total - stats.pages_held - stats.pages_cached
    pages = {"held": stats.pages_held, "cached": stats.pages_cached, "free": free}
    tokens = {
        "prefilled": stats.prompt_tokens_computed,
        "cached": stats.tokens_cached,
        "generated": stats.tokens_generated,
    }
    yield one("pd_node_routers", "Routers that the node has joined.", routers)
    yield one("pd_node_requests", "Requests on the node.", stats.requests)
    yield by("state", "pd_node_pages", "Pages of the pool.", pages)
    yield by("kind", "pd_node_tokens_total", "Tokens computed, found in the prefix cache, or sampled.", tokens)
    yield one("pd_node_steps_total", "Steps of the engine.", stats.steps)
    yield one("pd_node_busy_seconds_total", "Time spent in steps.", stats.busy_s)
    yield one("pd_node_waited_seconds_total", "Time that requests lost to each other.", stats.waited_s)
    yield one("pd_node_preemptions_total", "Sequences that were preempted.", stats.preemptions)
    yield by(
        "event",
        "pd_node_events_total",
        "Events of KV offloading, sparse KV, speculation and compression.",
        stats.events,
    )

    if hello.role == "prefill":
        sent = {name: stats.sent_bytes.get(name, 0) for name in TRANSPORTS}
        seconds = {name: stats.sending_s.get(name, 0) for name in TRANSPORTS}
        yield by("transport", "pd_transfer_bytes_total", "KV written to decode nodes.", sent)
        yield by("transport", "pd_transfer_seconds_total", "Time spent writing KV.", seconds)
    else:
        rejections = {reason.value: stats.rejections.get(reason, 0) for reason in Reason}
        yield one("pd_received_bytes_total", "KV received.", stats.kv_bytes_received)
        yield by("reason", "pd_writer_rejections_total", "Writers that were not admitted.", rejections)
        yield one("pd_fences_total", "Links that were fenced.", stats.fences)
        yield one("pd_bad_checksums_total", "Spans of KV that arrived damaged.", stats.bad_checksums)

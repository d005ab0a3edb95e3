"""What the operator sees: Prometheus metrics, /pool_status and the status page.

`monitor.Monitor` is the entry point. It is told of each request's arrival, tokens and end, and records them in three
places: the request's own trace, the history and the metrics.

- `history` keeps one sample a second for two minutes, and derives each node's recent load from its heartbeats.
- `bottleneck` turns that load into the name of the pool that requests wait for, and a sentence of advice.
- `metrics` defines the Prometheus metrics. Gauges are read from the cluster at each scrape.
- `reports` combines what the monitors of several router workers have seen.
- `page` serves the status page, which polls /overview.

The monitor only observes. No routing decision depends on it, and it holds no text and no token ids.
"""

"""What the operator sees: traces of requests, recent history, the bottleneck, and metrics."""

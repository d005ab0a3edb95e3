"""The benchmarks behind docs/reference/performance.md. Run one with `python -m benchmarks.NAME`.

Each prints its figures as ratios to a peer, or to a limit of the machine that is measured in the same run.

- `kernels`, `families` and `perplexity` step one engine in this process. `limits` measures a core's limits.
- `gpu` times operations, steps and a cluster on one GPU.
- `transports` and `handoff` move one prompt's KV between two processes.
- `cluster`, `startup`, `overload`, `offload`, `speculation` and `features` start real clusters with `pd serve`.
- `speculation_overhead`, `compression` and `sparse_kv` compare engines with and without one feature.
- `host` measures what a token costs a real router and decode node, also on the device of `simulated_gpu`.
- `relay` and `routing` load the router with the model-free nodes of `simulated`.
- `peers` compares running servers, such as pd, vLLM and llama.cpp.

The other modules hold what these share: prompts, random checkpoints, engines and the printing of results.
"""

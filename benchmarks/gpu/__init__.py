"""The benchmark behind `make bench-gpu`. It needs one GPU and no network, and keeps to a time budget.

A case is one measurement, and a group is a list of cases that share a process and a set-up. `groups` lists them all.
`runner` gives each group its process and its share of the budget, and goes on after a case that fails. `results` prints
each result as it comes, and saves it as JSON.

- `operations` times each call that a model makes of its backend, which `forward` finds by tracing a forward pass.
  `costs` gives the call's roofline, and `baselines` gives torch's own operation.
- `steps` times whole steps of an engine, and profiles their kernels.
- `serving` measures a real cluster from a client, and `transfer` times the copy of KV between nodes.

`shapes` has the models and the sizes, both the real ones and tiny ones for Triton's interpreter. `timing` has the
clocks, and measures the device's own limits.
"""

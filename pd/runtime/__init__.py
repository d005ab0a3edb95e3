"""What any of pd's processes needs from its host, whatever its role. Nothing here imports torch.

A *service* is a router, a prefill node or a decode node. `process.run_service` is the main function of each: it loads
the settings, sets up `logs`, and reports how start-up goes, to the terminal or to the parent process. That parent is
usually a `supervisor`, which `pd serve` and `pd launch` use to start services and to restart them. A node's `watchdog`
exits when the node stops making progress, so that it is restarted too. `router_workers` makes a router the supervisor
of several workers.

Every service has an `http` server. Its `connections` are capped and have deadlines, `origins` rejects what another
site's page makes a browser send, and `metrics` serves Prometheus. `secret` finds the secret with which the services
authenticate each other.

The rest divides a host among its nodes. `resources` counts the cores and memory that cgroups allow, `gpus` chooses the
device and gives each rank a GPU, and `cpu_sharing` lets a busy node borrow the cores of idle ones.

`arguments` holds the argument parser that all commands share.
"""

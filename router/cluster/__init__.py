"""The router's view of the cluster: its nodes, its queue, and which nodes each request runs on.

This package handles token ids, never text. It does no I/O and reads no clock: the caller passes in each message and the
time, and gives a function that sends. The simulator therefore runs the same code as production.

- `control_plane.ControlPlane` is the entry point. It handles joins, heartbeats and lost nodes, and passes the other
  messages on. `nodes` holds what it knows of each node.
- `dispatcher.Dispatcher` takes each `request.Request` from arrival to its end. Read its module's docstring first.
  It asks `admission` whether there is room, keeps waiting requests in `queue`, tries them in the order of
  `queue_policy`, and gives up on them when `timeouts` says so.
- `placement` chooses the decode and the prefill node, and `costs` decides whether the decode node should prefill the
  prompt itself. `attempts` sends the chosen nodes their commands.
- `poison` isolates, and then blocks, prompts that crash nodes.
- `kv_validation` tests the KV of a prefill node that runs an external engine, before it serves users.
- `compression` asks prefill nodes to compress long prompts, before those become requests.
"""

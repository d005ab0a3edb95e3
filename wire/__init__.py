"""What routers and nodes send each other: control messages, KV cache layouts, the KV handoff and its transports.

The package imports neither torch nor any other part of pd, so routers and vLLM's plugin can use it too.
docs/internals/protocol.md specifies the protocol.

- `messages` defines the control messages, and `codec` encodes them as msgpack. `token_outputs` packs a step's tokens
  into the arrays of one message.
- `control` carries them over ZeroMQ. `auth` makes peers prove a secret, and `throttle` bounds those that have not.
- `kv` describes how a KV cache lies in memory, and turns two page tables into a list of byte copies.
- `handoff` has the two state machines of a KV transfer, the writer's and the receiver's. They do no I/O.
- `transports` move the bytes, over shared memory, GPU IPC, RDMA or TCP.
- `process` and `channel` start a child process and exchange typed messages with it.
- `fault_points` names the places at which tests pause or break a process.

Control and data travel apart. A prefill node asks for admission in a control message, writes the KV straight into the
decode node's pool over a transport, and then announces each span, with its checksum, in another control message.
"""

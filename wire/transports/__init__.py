"""The ways to move bytes from one node's KV pool into another's.

`base` defines the interface. A decode rank has a LinkListener for each Transport, and a prefill rank opens a Link to
one of them, which it then uses for any number of tenancies. `registry` lists the transports, best first, and picks
the first that connects:

- `ipc`: between GPUs of one host. The writer maps the receiver's pool.
- `shm`: between host pools of one host. The writer maps the receiver's pool.
- `ucx`: one-sided RDMA writes.
- `tcp`: between any two hosts, inside `tls` unless both are on loopback.

Each link is set up over a stream socket, and ends with it. `socket_links` has that life cycle, `handshake` the proof
of the decode node's key, and `sockets` the helpers beneath both.

Every transport keeps one promise, on which the safe reuse of pages rests: once it reports a link as down, that link
writes no more bytes. To fence a link is to bring that about. docs/internals/transports.md says how each does it.
"""

"""The `ucx` transport: one-sided RDMA writes through libucp.

- `transport` implements the Transport, Link and LinkListener.
- `setup` is the exchange that opens a link: the receiver offers its pool, and the writer makes a trial write.
- `worker` wraps libucp's contexts, workers, endpoints and registrations, and owns their lifetimes.
- `bindings` declares the C interface with ctypes. UCX's own Python packages have no one-sided put.
- `devices` finds the host's RDMA devices and checks its memlock limit.
- `receiver_process` receives in a child process, on the tcp lane only.

A *lane* is what carries UCX's bytes. On the verbs lane, the NIC writes to the receiver's pool without its CPU. The
tcp lane runs the same code on a host without RDMA, and only on loopback.
"""

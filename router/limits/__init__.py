"""Bounds on what requests may use in the router, so that one client's large requests do not hold up the others.

One event loop relays the tokens of every reply. Two things could stall it: CPU work that grows with a request, such as
parsing and tokenizing, and running out of memory.

- `thread_pools` runs such work off the loop. It has one pool for each size class, so small work never waits behind
  large work.
- `memory` charges each request for its body, its parsed JSON and its tokens, and answers 429 when a budget is spent.
  It also returns freed memory to the operating system.

The other bounds stand with what they bound: uploads and unread replies in `router.api.body_io`, the queue in
`router.cluster.admission`, and connections in `pd.runtime.connections`.
"""

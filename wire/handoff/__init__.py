"""The protocol by which a prefill node writes a prompt's KV into a decode node's pages.

- `tenancy` is the decode node's side. It preallocates pages, admits writers, has each span verified, and decides
  when the pages can be reused. Read it first: it opens with the algorithm.
- `writer` is one writer's side. It asks for admission, writes each span as prefill computes it, and stops cleanly.
- `tombstones` remembers ended attempts on both sides, so that a late message cannot revive one.

A transfer that succeeds is Admit, Accepted, any number of Written, Done and Received. The decode node ends one early
with Cancel, and a writer with Stopped. Any message may be lost, late or repeated.

Both sides are state machines without I/O or a clock. `decode_node` and `prefill_node` feed them events and perform
their effects, and tests/simulation runs the same code over a network that misbehaves.
"""

"""Enforces structured output: computes the mask of tokens that a request's grammar allows next.

The router turns a JSON schema, a regular expression or a tool choice into a grammar, and llguidance matches it here. A
client's grammar can crash llguidance or keep it busy for seconds, so it never runs in the node's own process.

Each grammar is compiled in a private worker, which is a process of its own. A cheap one then moves to a shared worker,
which computes the masks of many grammars in one exchange a step. It moves back for good if it turns out slow or fails.
A shared worker has the stricter limits and never fails a request, so no outcome depends on where a grammar ran.

- `fork_server`, `worker` and `shared_worker` are the code of the processes that run llguidance.
- `pool` starts those workers, and schedules the private ones' CPU time so that slow grammars cannot starve cheap ones.
- `group` is the node's side of a shared worker. It restores the worker from a checkpoint when a grammar kills it.
- `backend` has `GrammarMatcher`, which the engine asks for masks. It feeds a request's tokens to its worker, leaves
  reasoning unconstrained, and moves the grammar between workers.
- `compiler` holds a request back, off the event loop, until its grammar has compiled and its first mask exists. The
  decode role reserves KV pages only after that.
"""

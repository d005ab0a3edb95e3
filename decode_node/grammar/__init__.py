"""Enforces structured output: computes the mask of tokens that a request's grammar allows next.

The router turns a JSON schema, a regular expression or a tool choice into a grammar, and llguidance matches it here. A
client's grammar can crash llguidance or keep it busy for seconds, so it never runs in the node's own process.

- `worker` is the code of the processes that run llguidance: a fork server, and one worker for each request.
- `pool` starts those workers, and schedules their CPU time so that slow grammars cannot starve cheap ones.
- `backend` has `GrammarMatcher`, which the engine asks for masks. It feeds a request's tokens to its worker, leaves
  reasoning unconstrained, and replaces a worker that has died.
- `compiler` holds a request back, off the event loop, until its grammar has compiled and its first mask exists. The
  decode role reserves KV pages only after that.
"""

"""A prefill node computes prompts' KV, and writes it into decode nodes' pools while it computes.

- `role` is the node's logic, without I/O. For each Prefill from a router, it submits a sequence that samples nothing
  to the engine, and starts one writer for each pair of a prefill rank and a decode rank that has KV to transfer.
- `transfer` runs on every rank. It opens that rank's links and copies KV over them, each on a thread of its own.
- `decode_connection` pairs one such link with the control socket to its decode node.
- `engine` is what the role needs of an engine. pd's own engine provides it, and so does `vllm`, which runs vLLM.
- `__main__` starts the process, through `pd.node`.

After each step of chunked prefill, the role tells every writer how many tokens are computed. The writer's state
machine (`wire.handoff.writer`) then sends those tokens while the next chunk computes. When all of a prompt's writers
have ended, the role frees its pages and reports Prefilled or Failed to the router.

The decode node computes the prompt's last token itself and samples from it, so a prefill node never samples.
"""

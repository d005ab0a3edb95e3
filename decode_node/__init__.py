"""A decode node receives prompts' KV from prefill nodes, and generates their tokens.

- `role` is the node's logic, without I/O. For each Reserve from a router, it allocates the sequence's pages and opens
  a tenancy. Once the tenancy is complete, it submits the sequence to the engine, and sends each step's tokens to the
  router. A prompt with few uncached tokens needs no transfer: the node prefills it itself.
- `transfer` is the I/O around the tenancies: the control socket for writers, and each rank's listeners and checksums.
- `kv_validation` compares the KV from an external engine, such as vLLM, with the node's own.
- `grammar` compiles the grammars of structured outputs, and computes their token masks.
- `__main__` starts the process, through `pd.node`.

The rules on who may write to which pages, and when they can be reused, are in `wire.handoff.tenancy`. Every sequence
has a tenancy, even without a transfer. Until the tenancy is complete, only freeing it releases the pages. After that
the engine may release them too, when the sequence ends or is preempted.
"""

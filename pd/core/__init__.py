"""Scheduling and KV cache accounting. It handles token ids and page numbers, and never imports torch.

A `Sequence` (sequence.py) is a list of tokens, of which a prefix has its KV in pages. A page is what vLLM calls a
block. The `PagePool` (page_pool.py) hands out page numbers, counts their references and is the prefix cache. For hybrid
models, a `StateCache` (recurrent_state.py) does the same for the slots that hold recurrent state.

The `Scheduler` (scheduler.py) implements continuous batching, chunked prefill and preemption. For each step it returns
chunks: which tokens of which sequences to compute. The `Engine` (engine.py) turns the chunks into a batch of
`ScheduledSequence`s (batch.py), passes that to a runner, and commits the sampled tokens. The runner is just a function,
so tests and the simulator run the same engine without a model. `pd.worker` has the real one.

sampling.py describes what the runner must sample, with the random numbers already fixed. grammar_masks.py computes
the masks for structured output beside the forward pass. stats.py measures steps, for the router's load balancing.

Optional features attach at two points. A `StepHook` is called around each step (speculative decoding, sparse KV), and
a `KVLoader` may delay a sequence while its pages are loaded from outside the pool (KV offloading).
"""

"""One rank's model, KV cache and step. Nothing here knows whether the node prefills or decodes.

At start-up:

1. `memory_plan` divides the host's cores and memory among its nodes, which gives each rank a MemoryPlan.
2. `spec` joins that plan, the settings and the model's files into a WorkerSpec. Neither module imports torch.
3. `worker.Worker` loads the rank's shard of the weights from the spec, and then allocates the KV cache.

In each step the engine hands a list of ScheduledSequence to the parts below:

1. `model_runner.ModelRunner` runs the step: one forward pass, then logits and a sampled token wherever one is wanted.
2. `executor.LocalExecutor` packs the batch into fixed input buffers, and replays the captured forward pass. With tensor
   parallelism, pd.distributed wraps it so that every rank runs the same pass.
3. `logits_processors` applies bias, penalties and grammar masks before sampling.

Two kinds of state stay on the device between steps, so that a step costs the host the same at any context length: each
sequence's `page_tables`, and the `token_counts` that penalties need. `slots` assigns their rows.

`auxiliary_model` is a second, small Worker on rank 0: a draft model, or the scorer of prompt compression.
"""

"""The cpu backend: numba kernels that are captured into a graph once, and replayed by a pool of threads.

`backend.CpuBackend` binds each operation to a function in `rowwise`, `linear`, `embedding_kv`, `attention`, `mla`,
`dense_mla`, `indexer`, `moe` or `deltanet`. Such a function allocates the output, fills a named tuple of arguments, and
launches the kernel that stands below it. `sampling` has the sampling kernel, and `sampler` runs it. `formulas` tells
which rows take an operation's prefill formula, and `delta_block` has DeltaNet's.

- Running: `launcher` runs a kernel call at once, or captures it. `kernel_graph` splits calls into tasks, and the
  threads of `thread_pool` claim those tasks without returning to Python.
- Compiling: `jit` defines what a kernel is, `kernel_cache` keeps machine code on disk, and `isa` detects the processor.
- Building blocks: `vectors` (16 float32 lanes), `tiles` (register-tiled matmul), `packed_tiles` (the same on a copy in
  scratch memory), `attention_tiles`, `softmax` (online softmax), `scalars` (portable transcendental functions) and
  `atomics`.
- Weights: `packing` reorders them for the tiles, `quantize` rounds them to int8, and `weight_cache` keeps the result in
  one file that all nodes of a host map.

The backend is batch-invariant. Each output element is computed by one task, in an order that depends only on the
model's shapes and on absolute positions, and the compiler may neither reorder nor fuse arithmetic. Any change to that
order needs a higher `NUMERICS_VERSION`. Any edit to a file here makes every kernel compile again.
"""

"""The cuda backend: batch-invariant Triton kernels for NVIDIA and AMD GPUs.

`gpu` opens a GPU as a node's `Device` and measures the room for the KV cache, and `graphs` captures CUDA graphs.
`backend` binds each operation of `Backend` to a host function, which lies in the module that holds its kernels:

- `rowwise` has the embedding, the norms and the gates, and `rope_kv` has RoPE and the writes to the KV cache.
- `linear` and `moe` have the matmuls. Both compute their tiles with `tiles`.
- `attention` has paged attention, and `indexer` selects the keys of sparse MLA.
- `mla` has absorbed MLA, `mla_expanded` its prefill formula, and `dense_mla` joins them. They share `mla_tiles`.
- `deltanet` has Gated DeltaNet, and `deltanet_chunked` its prefill formula. `formulas` says which one a row takes.
- `sampling` has the sampler, and `logits` the penalties and masks. `top_k` and `row_sums` are parts of other kernels.

The host functions take a `TritonLauncher` (`launcher`), and the kernels convert numbers with `dtypes`. `memory` holds
the KV pool and serves KV transfers, through `kv_copy` and `cudart`. `kernel_cache` guards compiled kernels on disk.

At start-up, `tuner` looks for faster ways to run each matmul with the same bits. It tries the candidates of
`workloads`, puts the winners in the launcher's `choices`, and keeps them on disk through `tuning_cache`.

Batch invariance means that a token's result has the same bits in any batch. So the order of every sum follows from the
model's shapes and the token's position alone, and the compiler may not fuse a product with a sum on its own. A change
to that order changes the answers, and needs a new numerics version.

In the kernels, a name that ends in `_ptr` or `_ptrs` is a pointer or a tile of pointers, and an argument in capitals
is a compile-time constant. Strides count elements.
"""

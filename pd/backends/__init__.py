"""The operations that models are written in, implemented once for each kind of device.

- `base` declares them as `Backend`, with the values that they take: `Batch`, `LinearWeight` and the MoE types.
- `reference` implements them in plain torch. It is the definition that the other backends are tested against.
- `cpu` implements them as numba kernels, and `cuda` as Triton kernels.
- `device` holds what surrounds the operations: uploading inputs, capturing graphs and allocating the KV pool.
- `numerics` holds the version of the arithmetic, which must rise with any change that can move a bit.

A model calls only `Backend`'s methods, so one model file serves every backend.

The cpu and cuda backends are batch-invariant (`Backend.exact`): the order of every sum depends on the model's shapes
and on absolute token positions, and never on the batch, the chunk or the thread count. A token therefore gets the same
bits wherever it is computed, and nodes with the same `Backend.arithmetic_id` can stand in for each other. The exception
is the cuda backend with `vendor_matmul`, which is not batch-invariant.

To add an operation, declare it in `base` and implement it in all three backends. An operation that is composed of
others can have a default in `Backend` instead, as `rope_and_store_kv` has.
"""

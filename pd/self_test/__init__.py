"""The self-test that a GPU node runs before it joins a cluster. It checks correctness and batch invariance.

The first part checks each operation by itself, on every rank:

- `tracing` runs one forward pass, and records which operations the model calls and with which shapes.
- `cases` builds a synthetic call for each of them, from the seeded random tensors of `inputs`.
- `operations` runs every case on the device and on the reference backend, and compares the results. It then repeats the
  case in batches of other sizes, and compares the bits.

The second part, `probe`, runs one prompt through the whole model alone, in chunks and in large batches, and compares
the bits. It covers what lies between the operations: CUDA graphs, padding and the all-reduce.

A wrong result stops the start-up. If the bits depend on the batch, the node starts but reports `exact: false`.
Nothing here depends on the cuda backend, so the tests also run it on the CPU.
"""

"""The self-test that a GPU node runs before it joins a cluster.

`tracing` finds the operations that the model calls, and their shapes. `cases` builds a synthetic call for each, from
the random tensors of `inputs`. `operations` runs every case on the device and on the reference back end, and compares
the results. `probe` then runs one prompt through the whole model in several batches, and compares the bits.

Nothing here depends on the cuda back end, so the tests also run it on the cpu.
"""

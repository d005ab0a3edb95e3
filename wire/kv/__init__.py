"""Describes a KV cache as bytes, without reference to any model, and plans copies between two caches.

- `layout`: a Layout lists a cache's planes (one for each KV tensor, such as keys), its page size and its number of
  ranks. It gives the offset of any head of any layer within a page.
- `plan`: from two layouts, two page tables and a span of tokens, it computes the byte ranges to copy. The two sides
  may differ in page size and in tensor-parallel size.
- `memory`: the pool that those offsets point into, in the host's memory or on a GPU.
- `staging`: two host buffers through which a link reaches a GPU's pool, one part while the GPU copies another.
- `checksum`: the hashes that the writer takes of its source ranges, and the receiver of its target ranges.

Both sides list the ranges in the same order, so the two checksums agree if the same bytes arrived. A
transport sees only ranges and memory, which is why a new model needs no change to any transport.
"""

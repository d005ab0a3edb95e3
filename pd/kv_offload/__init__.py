"""KV offloading: pages that the pool evicts are kept in host memory, and from there move to disk.

The way out: an `OffloadedPool` (pool.py) hooks into a page pool's eviction. It copies the page with a `PageCopier`
(copier.py) and puts the bytes into the `TieredStore` (store.py) under the page's hash. The store keeps the newest pages
in host memory, and spills older ones to the `DiskTier` (disk.py), whose own threads do all file I/O. A hybrid model has
a second `OffloadedPool`, for snapshots of its recurrent state.

The way back: the `Prefetcher` (prefetch.py) is the scheduler's `KVLoader`. Before a sequence is allocated, it restores
the stored part of the sequence's prefix into the prefix cache, where the scheduler finds it as usual. It restores only
what is faster to load than to compute, as measured by bandwidth.py. A page that is lost, damaged or late is computed
again, so offloading never changes an output.

swap.py lends the same host memory to sparse KV, for pages of running sequences, which must never be dropped.

Apart from the disk's threads, everything here runs on the engine's thread. `pd.node.features.kv_offload` builds the
parts and polls the prefetcher.
"""

"""Sparse KV: a long sequence attends to only some of its pages at a time, chosen as in Quest (Tang and others, 2024).

Users know it as bounded residency (`--resident-tokens`). It is lossy, and it applies only to decoding: a prompt is
always prefilled with all of its pages.

`SparseKVPolicy` (policy.py) is a hook of the engine. Every few tokens it has a step run through the `PageScorer`
(scoring.py), which estimates from the last token's queries how much attention each page could get. The policy blends
these scores into an importance for each page, and selects the pages that fit the budget. The first page, which is the
attention sink, and the most recent pages always stay.

Between steps, the sequence's `SparsePageTable` (page_table.py) rewrites its page table to hold just the selected pages.
It swaps the others out to host memory (`pd.kv_offload.swap`), and swaps them in when they are selected again. The
attention kernels need no change: they see a shorter table, and `Sequence.num_dropped_tokens` keeps the positions right.
"""

"""The sources of draft tokens, one for each value of `--speculate`.

base.py defines the `Drafter` interface and the nodes of a draft tree. In each speculative step, a drafter is asked what
may follow the roots, and then, round by round, what may follow the most promising of its own answers.

- ngram.py (`ngram`) looks for the latest tokens earlier in the same sequence. It needs no model.
- draft_model.py (`draft`) runs a small model, which has a KV cache of its own.
- mtp.py (`mtp`) runs the checkpoint's own multi-token-prediction layer.

A drafter only proposes. The package above decides which proposals are verified, so nothing here imports from it. To add
a drafter, subclass `Drafter`, add it to the table in `pd.node.features.spec_decode`, and add its name to `--speculate`.
"""

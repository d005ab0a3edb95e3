"""Speculative decoding with draft trees: a drafter proposes tokens, and one forward pass verifies them all.

`SpecDecoder` (decoder.py) is a hook of the engine, and may take over a step in which every sequence decodes:

1. `SpecBudget` (budget.py) says whether drafting has been paying off, and what each further draft token would cost.
2. `TreeBuilder` (tree.py) asks a `Drafter` (drafters/) for candidates, and grows a tree for each sequence. It keeps
   the draft tokens that give the most expected tokens a second, by the `AcceptanceRates` seen so far (budget.py).
3. `TreeBatch` (tree.py) lays the trees out as one batch, in pages borrowed for the step, and the model runs once.
4. `verify_trees` (decoder.py) follows each root down, for as long as the sampled token is a child in the tree.
5. After the engine has committed each root's token, the decoder commits the rest of the accepted path.

There is no rejection sampling. The random number for a token depends only on the seed, the choice and the position, so
verification samples from given logits exactly the token that a non-speculative step would. With batch-invariant kernels
the logits are the same too, so drafts affect the speed and never the output.
"""

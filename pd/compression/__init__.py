"""Prompt compression: a small model picks the parts of a long prompt that the large model prefills. It is lossy.

A `ChunkSelector` (selection.py) splits the prompt into a head, a body and a tail, and cuts the body into parts. Each
window is the head, one part and the tail. So the cost is linear in the prompt's length.

The `TokenImportanceScorer` (scorer.py) runs the small model over a window, and scores each token by the attention that
the window's last tokens pay to it. It yields after every forward pass, so the node's own steps can run in between.

When all windows are scored, the selector returns the ranges to keep: the head, the tail and the best chunks of the
body. `pd.node.features.compression` drives both on a prefill node and sends the ranges to the router, which then
dispatches the shortened prompt like any other.
"""

"""The layers that model families are built from.

`decoder` has the skeleton that all families share: an embedding, a stack of decoder layers, a final norm and the LM
head. Each decoder layer has a mixer and a feed-forward layer, which the family's config chooses:

- The mixers are `attention` (grouped-query attention), `mla` (multi-head latent attention, with an optional sparse
  indexer) and `deltanet` (Gated DeltaNet). Each of these files also has its mixer's config fields and planes.
- The feed-forward layers are `mlp` and `moe`.

A layer's constructor loads this rank's shard of its weights, and its call returns this rank's partial sum. The decoder
layer all-reduces that, and owns the residual. The residual is float32 on every backend, and is added in the kernel of
the next norm.
"""

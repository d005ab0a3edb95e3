"""The model families, written against the operations of `pd.backends.base.Backend`.

A family is one subclass of `base.ModelConfig`. It declares the fields of config.json that the family honours, and
chooses each layer's modules from `layers`. `registry` maps a checkpoint's `model_type` to that class, and `rope`
parses the config's RoPE parameters.

A node uses a config in three steps:

1. `ModelConfig.planes` describes the KV cache and the recurrent state. The pool's layout follows from it.
2. `ModelConfig.count_weights` builds the model without any weights, to plan memory and to check that it can be sharded.
3. `ModelConfig.build` builds one rank's shard. Each layer asks a `loader.WeightLoader` for its slices of the
   checkpoint, and `parallel.TPGroup` says which heads, columns and experts belong to the rank.

The result is a `base.CausalLM`. It holds no cache: each forward pass is given a `Batch` and a way to look planes up.
This package does not import torch, so a router can parse a config too.

To add a family that is made of existing layers, write one file like `llama` or `glm`, and add a line to `registry`.
"""

"""Finds, reads and fingerprints a model's files.

- `files.ModelFiles` resolves a model's name to a local directory or to a snapshot in the Hugging Face Hub's cache. It
  downloads a file only when that file is asked for, so a router never holds weights.
- `slices.WeightSlice` names the rows and columns of a stored tensor that one rank needs, and `weights.CheckpointReader`
  reads such slices from safetensors files. `pd.models.loader` passes them on to a backend.
- `hashing.WeightHasher` hashes the same bytes while they load. The result is the model's fingerprint, which keeps nodes
  with different weights from serving together, and which keys the cpu backend's packed weights.
- `stamps` tells whether a file has changed without reading it, so that a later start can reuse those hashes.
- `tokenizer` builds the tokenizer that transformers would build, with the added tokens that `special_tokens` reads.

Only `weights` imports torch.
"""

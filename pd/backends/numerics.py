"""The version of pd's arithmetic, which is part of every node's arithmetic id."""

NUMERICS_VERSION = 2
"""Raise this with any change that can move a bit of a reply on any backend.

That includes the kernels, the layers, RoPE, quantization, penalties, the seed's hash and the all-reduce.
`tests/numerics` holds the bits of the portable cpu kernels, and `python -m tests.numerics` records them again.
"""

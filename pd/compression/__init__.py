"""Prompt compression: a small model picks the parts of a long prompt that the large one reads."""

"""Sequences, pages, prefixes and scheduling, in integers only."""

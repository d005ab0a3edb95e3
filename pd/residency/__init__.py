"""Bounded residency: a long sequence attends to only some of its pages at a time."""

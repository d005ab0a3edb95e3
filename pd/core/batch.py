"""TODO."""

from typing import NamedTuple

# A step.


class ScheduledSequence(NamedTuple):
    tokens: list[int]
    start: int
    pages: list[int]
    states: tuple[int, int]
    num_dropped_tokens: int = 0
    parent: int = -1


NO_PARENT = -1

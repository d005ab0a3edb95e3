"""Where an engine's time goes."""

import math


class Meter:
    def __init__(self) -> None:
        self.steps = 0
        self.busy_s = 0.0
        self.waited_s = 0.0
        """Summed over sequences: the time that each would have saved alone."""

        self._shortest_s = math.inf

    def add_step(self, seconds: float, served: int, left_out: int) -> None:
        """Sequences that share a step wait for as much as it outlasts the shortest step so far."""
        self._shortest_s = min(self._shortest_s, seconds)
        self.steps += 1
        self.busy_s += seconds
        self.waited_s += left_out * seconds + min(served * (seconds - self._shortest_s), (served - 1) * seconds)

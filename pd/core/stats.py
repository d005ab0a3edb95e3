"""Where an engine's time goes."""

import math

MEMORY = 0.995
"""How much of its weight a measurement keeps with each step. A pace that is not measured again lapses."""

ENOUGH_TOKENS = 32
SMOOTHING = 0.1


class StepStats:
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


class StepTimeEstimator:
    """What steps have cost of late."""

    def __init__(self) -> None:
        self.decode_step_s = 0.0
        self.prefill_step_s = 0.0
        self._reading_s = 0.0
        self._tokens_read = 0.0

    @property
    def token_s(self) -> float:
        """What a prompt token adds to a step, or 0 if too few were read to tell."""
        return self._reading_s / self._tokens_read if self._tokens_read >= ENOUGH_TOKENS else 0.0

    def add_step(self, seconds: float, streams: int, prompt_tokens: int) -> None:
        self._reading_s *= MEMORY
        self._tokens_read *= MEMORY
        if prompt_tokens:
            self.prefill_step_s = moving_average(self.prefill_step_s, seconds)
            self._reading_s += max(0.0, seconds - self.decode_step_s) if streams else seconds
            self._tokens_read += prompt_tokens
        else:
            self.decode_step_s = moving_average(self.decode_step_s, seconds)


def moving_average(mean: float, value: float) -> float:
    """A moving mean, which is 0 before its first value."""
    return mean + SMOOTHING * (value - mean) if mean else value

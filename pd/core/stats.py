"""Measures the engine's steps, for a node's metrics and for the router's load balancing."""

import math

DECAY = 0.995
"""The weight that earlier prefills keep with each step. So the time for a token expires unless it is measured again."""

MIN_MEASURED_TOKENS = 32
SMOOTHING = 0.1


class StepStats:
    """Counts steps, the time spent in them, and the time that sequences lost to each other."""

    def __init__(self) -> None:
        self.steps = 0
        self.busy_s = 0.0
        self.waited_s = 0.0
        """The time that each sequence would have saved if it had been alone, summed over all sequences."""

        self._shortest_s = math.inf

    def add_step(self, seconds: float, num_scheduled: int, num_waiting: int) -> None:
        """Records a step that computed `num_scheduled` sequences and left `num_waiting` out.

        A sequence that was left out waited for the whole step. Those that shared the step waited for as long as it
        outlasted the shortest step so far.
        """
        self._shortest_s = min(self._shortest_s, seconds)
        self.steps += 1
        self.busy_s += seconds
        shared_s = min(num_scheduled * (seconds - self._shortest_s), (num_scheduled - 1) * seconds)
        self.waited_s += num_waiting * seconds + shared_s


class StepTimeEstimator:
    """Estimates from recent steps how long a decode step, a prefill step and one prompt token take."""

    def __init__(self) -> None:
        self.decode_step_s = 0.0
        self.prefill_step_s = 0.0
        self._prefill_s = 0.0
        self._prefill_tokens = 0.0

    @property
    def token_s(self) -> float:
        """The time that one prompt token adds to a step, or 0 if too few were prefilled recently to tell."""
        return self._prefill_s / self._prefill_tokens if self._prefill_tokens >= MIN_MEASURED_TOKENS else 0.0

    def add_step(self, seconds: float, num_decodes: int, prompt_tokens: int) -> None:
        """Records a step. In one that also decoded, the prompt tokens cost what it took beyond a decode step."""
        self._prefill_s *= DECAY
        self._prefill_tokens *= DECAY
        if prompt_tokens:
            self.prefill_step_s = moving_average(self.prefill_step_s, seconds)
            self._prefill_s += max(0.0, seconds - self.decode_step_s) if num_decodes else seconds
            self._prefill_tokens += prompt_tokens
        else:
            self.decode_step_s = moving_average(self.decode_step_s, seconds)


def moving_average(mean: float, value: float) -> float:
    """Returns an exponential moving average after one more value. A mean of 0 stands for no value yet."""
    return mean + SMOOTHING * (value - mean) if mean else value

"""The search for goodput: the highest rate at which a trial passes."""

import math
from collections.abc import Iterable
from dataclasses import dataclass


@dataclass(frozen=True)
class RateSearch:
    passed: float | None  # the highest rate that passed
    failed: float | None  # the lowest that failed

    @classmethod
    def of(cls, outcomes: Iterable[tuple[float, bool]]) -> "RateSearch":
        tried = list(outcomes)
        return cls(
            max((rate for rate, passed in tried if passed), default=None),
            min((rate for rate, passed in tried if not passed), default=None),
        )

    def next_rate(self, start: float, precision_percent: float) -> float | None:
        """Doubles or halves until the goodput lies between two rates, then closes in. None once it is close enough."""
        if self.failed is None:
            return start if self.passed is None else self.passed * 2
        if self.passed is None:
            return self.failed / 2
        if self.failed <= self.passed * (1 + precision_percent / 100):
            return None
        return math.sqrt(self.passed * self.failed)

"""The service-level objective (SLO) that a request must meet, and the search for goodput.

Goodput is the highest request rate at which enough of a trial's requests meet the SLO.
"""

import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Literal

Miss = Literal["error", "short", "first token", "gap"]
"""Why a request missed the SLO: it failed, its reply ended early, its TTFT was too long, or its p99 ITL was."""

ITL_PERCENTILE = 99


@dataclass(frozen=True)
class SLO:
    """The latency targets of each request, and the percentage of requests that must meet them.

    A target of 0 is unset. With none set, only failed and short replies miss. The fields' names are keys of saved
    results.
    """

    ttft_ms: float = 0
    ttft_ms_per_token: float = 0
    gap_ms: float = 0  # the bound on a request's own p99 ITL
    percent: float = 90
    allow_short: bool = False

    @property
    def has_latency_target(self) -> bool:
        return bool(self.ttft_ms or self.ttft_ms_per_token or self.gap_ms)

    def allowed_misses(self, requests: int) -> int:
        return requests - nearest_rank(self.percent, requests)

    def misses_ttft(self, ttft_s: float, prompt_tokens: int) -> bool:
        deadline_ms = self.ttft_ms + self.ttft_ms_per_token * prompt_tokens
        return 0 < deadline_ms < ttft_s * 1000

    def misses_itl(self, times_s: Sequence[float], output_tokens: int) -> bool:
        """Returns whether a request's p99 ITL misses the target.

        If the reply is still streaming, it returns True only if the remaining tokens cannot prevent the miss.
        """
        gaps = max(0, output_tokens - 1)
        slow = sum(0 < self.gap_ms <= (later - earlier) * 1000 for earlier, later in itertools.pairwise(times_s))
        return slow > gaps - nearest_rank(ITL_PERCENTILE, gaps)


def nearest_rank(percent: float, count: int) -> int:
    """Returns the smallest number of `count` items that make up at least this percentage of them."""
    return math.ceil(Fraction(str(percent)) * count / 100)


@dataclass(frozen=True)
class RateSearch:
    """The state of one search for goodput, as the two rates between which the goodput lies."""

    passed: float | None  # the highest rate that passed
    failed: float | None  # the lowest that failed

    @classmethod
    def of(cls, outcomes: Iterable[tuple[float, bool]]) -> "RateSearch":
        """Builds the state from the trials so far, each given as its rate and whether it passed."""
        tried = list(outcomes)
        return cls(
            max((rate for rate, passed in tried if passed), default=None),
            min((rate for rate, passed in tried if not passed), default=None),
        )

    def next_rate(self, start: float, precision_percent: float) -> float | None:
        """Returns the rate to try next, or None once the two bounds are close enough.

        The rate doubles or halves until one trial has passed and one has failed. The search then bisects on a log
        scale.
        """
        if self.failed is None:
            return start if self.passed is None else self.passed * 2
        if self.passed is None:
            return self.failed / 2
        if self.failed <= self.passed * (1 + precision_percent / 100):
            return None
        return math.sqrt(self.passed * self.failed)

"""What counts as a miss."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Literal

Miss = Literal["error", "short", "first token", "gap"]

GAP_PERCENTILE = 99


@dataclass(frozen=True)
class SLO:
    """With no target for time, only failed and short replies miss."""

    ttft_ms: float = 0
    ttft_ms_per_token: float = 0
    gap_ms: float = 0
    percent: float = 90
    allow_short: bool = False

    @property
    def has_latency_target(self) -> bool:
        return bool(self.ttft_ms or self.ttft_ms_per_token or self.gap_ms)

    def allowed_misses(self, requests: int) -> int:
        return requests - nearest_rank(self.percent, requests)

    def misses_ttft(self, first_s: float, prompt_tokens: int) -> bool:
        deadline_ms = self.ttft_ms + self.ttft_ms_per_token * prompt_tokens
        return 0 < deadline_ms < first_s * 1000

    def misses_itl(self, times_s: Sequence[float], output_tokens: int) -> bool:
        """Given only some of a reply's times, this is true only if the others cannot mend it."""
        gaps = max(0, output_tokens - 1)
        slow = sum(0 < self.gap_ms <= (later - earlier) * 1000 for earlier, later in itertools.pairwise(times_s))
        return slow > gaps - nearest_rank(GAP_PERCENTILE, gaps)


def nearest_rank(percent: float, count: int) -> int:
    """The fewest of `count` that make up this share."""
    return math.ceil(Fraction(str(percent)) * count / 100)

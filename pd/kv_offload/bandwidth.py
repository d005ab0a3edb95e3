"""How fast bytes have moved of late."""

import math
from collections.abc import Callable

HALF_LIFE_S = 10.0
LAPSE_S = 60.0
"""A tier that was too slow to be used is not measured again, so its rate is forgotten and it gets another try."""


class BandwidthEstimator:
    def __init__(self, now: Callable[[], float]) -> None:
        self._now = now
        self._bytes = self._seconds = 0.0
        self._measured_at = -math.inf

    @property
    def byte_s(self) -> float:
        """0 if it is not known."""
        return self._seconds / self._bytes if self._now() - self._measured_at < LAPSE_S else 0.0

    def add(self, size: int, seconds: float) -> None:
        now = self._now()
        weight = 0.5 ** ((now - self._measured_at) / HALF_LIFE_S)
        self._bytes, self._seconds = weight * self._bytes + size, weight * self._seconds + seconds
        self._measured_at = now

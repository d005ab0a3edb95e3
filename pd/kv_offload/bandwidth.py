"""Estimates how fast a tier has recently delivered bytes."""

import math
from collections.abc import Callable

HALF_LIFE_S = 10.0
EXPIRY_S = 60.0
"""An estimate is forgotten after this long. Otherwise a tier that was too slow to use would never be measured again."""


class BandwidthEstimator:
    """Keeps a time-decayed average of the seconds that one byte takes."""

    def __init__(self, now: Callable[[], float]) -> None:
        self._now = now
        self._bytes = 0.0
        self._seconds = 0.0
        self._measured_at = -math.inf

    @property
    def byte_s(self) -> float:
        """The seconds for one byte, or 0 if there is no recent measurement."""
        return self._seconds / self._bytes if self._now() - self._measured_at < EXPIRY_S else 0.0

    def add(self, size: int, seconds: float) -> None:
        """Records that `size` bytes took this long."""
        now = self._now()
        weight = 0.5 ** ((now - self._measured_at) / HALF_LIFE_S)
        self._bytes = weight * self._bytes + size
        self._seconds = weight * self._seconds + seconds
        self._measured_at = now

"""How much of a prefix the node has, and how much of that is worth bringing back."""

from dataclasses import dataclass
from itertools import takewhile

from pd.tiers.shelf import OffloadedPool


@dataclass(frozen=True)
class OffloadedCache:
    pages: OffloadedPool
    snapshots: OffloadedPool | None = None  # With recurrent state, computing can resume only where there is one.

    def resumable_prefix(self, keys: list[bytes]) -> list[bytes]:
        """The longest start of these pages that computing could go on from."""
        counts = range(len(list(takewhile(self.pages.has, keys))), 0, -1)
        return keys[: next((count for count in counts if self._resumes_after(keys[count - 1])), 0)]

    def worthwhile_prefix(self, keys: list[bytes], page_s: float) -> list[bytes]:
        """The start that saves the most time, if a page takes so long to compute."""
        best_s, best, saved_s = 0.0, 0, 0.0
        for count, key in enumerate(takewhile(self.pages.has, keys), 1):
            saved_s += page_s - self.pages.restore_s(key)
            if self._resumes_after(key):
                net_s = saved_s - (self.snapshots.restore_s(key) if self.snapshots else 0.0)
                if net_s > best_s:
                    best_s, best = net_s, count
        return keys[:best]

    def _resumes_after(self, key: bytes) -> bool:
        return self.snapshots is None or self.snapshots.has(key)

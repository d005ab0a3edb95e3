"""Pages of live sequences, kept outside the pool under their owners' keys. Routers never hear of them.

Nothing could compute these again, so they stay in host memory until they are forgotten, and cold prefixes make way.
Only the engine's thread calls this. No step may be writing a page that is parked, or using one that is filled.
"""

from collections.abc import Hashable

from pd.kv_offload.copier import Bytes, PageCopier
from pd.kv_offload.store import TieredStore


class SwapSpace:
    def __init__(self, store: TieredStore, copier: PageCopier) -> None:
        self.capacity = store.reservable_bytes // copier.size
        """So many pages can always be parked, and no more."""

        self._store = store
        self._copier = copier
        self._pages: dict[Hashable, Bytes] = {}

    def __len__(self) -> int:
        return len(self._pages)

    def swap_out(self, key: Hashable, page: int) -> bool:
        """False if there is no room or the copy failed. Only after True may the page be freed."""
        try:
            data = self._copier.read(page)
        except (OSError, MemoryError):
            return False
        if key not in self._pages and not self._store.reserve(data.size):
            return False
        self._pages[key] = data
        return True

    def is_at_hand(self, key: Hashable) -> bool:
        return key in self._pages

    def swap_in(self, key: Hashable, page: int) -> bool:
        """It stays parked too. False if it is not at hand or the copy failed: then the page holds nothing of use."""
        if key not in self._pages:
            return False
        try:
            self._copier.write(page, self._pages[key])
        except OSError:
            return False
        return True

    def free(self, key: Hashable) -> None:
        if (data := self._pages.pop(key, None)) is not None:
            self._store.unreserve(data.size)

"""Keys for prefixes. A page's key chains to its parent's, so it stands for every token up to its end.

Reference-counted pages. One that nobody holds stays in the prefix cache until its memory is needed.
"""

import hashlib
import struct
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable, Sequence
from itertools import takewhile

HASH_BYTES = 16


def hash_pages(
    keys: list[bytes], tokens: Sequence[int], length: int, page_tokens: int, salt: bytes = b""
) -> list[bytes]:
    """Grows `keys` to cover each whole page in the first `length` tokens. Other salts' keys never match."""
    start, end = len(keys) * page_tokens, length - length % page_tokens
    if end > start:
        packed, page_bytes = struct.pack(f"<{end - start}I", *tokens[start:end]), 4 * page_tokens
        key = keys[-1] if keys else salt
        for offset in range(0, len(packed), page_bytes):
            key = hashlib.sha256(key + packed[offset : offset + page_bytes]).digest()[:HASH_BYTES]
            keys.append(key)
    return keys


def pages_for(tokens: int, page_tokens: int) -> int:
    return -(-tokens // page_tokens)


class PagePool:
    def __init__(self, pages: int, page_tokens: int) -> None:
        self.total = pages
        self.page_tokens = page_tokens
        self.cached: dict[bytes, int] = {}
        self.before_eviction: Callable[[bytes, int], None] = lambda key, page: None

        self._ref_counts = [0] * pages
        self._blank = list(reversed(range(pages)))
        self._idle: OrderedDict[int, None] = OrderedDict()  # cached and unheld, least recently used first
        self._keys: dict[int, bytes] = {}
        self._places = Counter[bytes]()  # how often the node has each key: here, and outside the pool
        self._changes: dict[bytes, bool] = {}

    @property
    def available(self) -> int:
        return len(self._blank) + len(self._idle)

    @property
    def held(self) -> int:
        return self.total - self.available

    @property
    def evictable(self) -> int:
        return len(self._idle)

    def lookup(self, keys: Iterable[bytes]) -> list[int]:
        """The pages of the longest cached run of `keys`."""
        return [self.cached[key] for key in takewhile(self.cached.__contains__, keys)]

    def fits(self, found: list[int], count: int) -> bool:
        """Whether `count` pages could be had, starting with these cached ones."""
        return count - len(found) <= self.available - sum(page in self._idle for page in found)

    def acquire(self, keys: Iterable[bytes], count: int, spare: int = 0) -> tuple[list[int], int] | None:
        """`count` pages that start with those cached for `keys`, and how many were. None unless `spare` are left."""
        found = self.lookup(keys)
        if not self.fits(found, count + spare):
            return None
        for page in found:
            self._idle.pop(page, None)
            self._ref_counts[page] += 1
        return found + [self.allocate() for _ in range(count - len(found))], len(found)

    def allocate(self) -> int:
        if not self._blank:
            coldest = next(iter(self._idle))
            self.before_eviction(self._keys[coldest], coldest)
            self.uncache(self._keys[coldest])
        page = self._blank.pop()
        self._ref_counts[page] = 1
        return page

    def release(self, pages: list[int]) -> None:
        """Last page first, so that a prefix outlives what follows it."""
        for page in reversed(pages):
            assert self._ref_counts[page] > 0
            self._ref_counts[page] -= 1
            if self._ref_counts[page] > 0:
                continue
            if page in self._keys:
                self._idle[page] = None
            else:
                self._blank.append(page)

    def cache_page(self, page: int, key: bytes) -> None:
        """Offers a full page to the cache. It must never be written again.

        It replaces an equal page that nobody holds, which would be evicted sooner.
        """
        if self.cached.get(key) in self._idle:
            self.uncache(key)
        if key not in self.cached:
            self.cached[key] = page
            self._keys[page] = key
            self.record_event(key, added=True)

    def uncache(self, key: bytes) -> None:
        """Takes a page out of the cache, if it is still there."""
        if (page := self.cached.pop(key, None)) is None:
            return
        del self._keys[page]
        self.record_event(key, added=False)
        if page in self._idle:
            del self._idle[page]
            self._blank.append(page)

    def known_hashes(self) -> tuple[bytes, ...]:
        """The keys that routers should know of."""
        return tuple(self._places)

    def take_kv_events(self) -> tuple[tuple[bytes, ...], tuple[bytes, ...]]:
        """The keys added and the keys evicted since the last call."""
        changes, self._changes = self._changes, {}
        added = tuple(key for key, is_new in changes.items() if is_new)
        return added, tuple(key for key, is_new in changes.items() if not is_new)

    def record_event(self, key: bytes, added: bool) -> None:
        """The node has gained or lost a copy of a page, in the pool or outside it."""
        was_known = key in self._places
        self._places[key] += 1 if added else -1
        if not self._places[key]:
            del self._places[key]

        # A change that undoes an unreported one cancels it, which bounds the log by what the node can hold.
        if was_known != (key in self._places) and self._changes.pop(key, None) is None:
            self._changes[key] = added

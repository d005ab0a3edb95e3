"""The page allocator and the prefix cache.

Pages are reference-counted. A page is in one of three states: held by at least one sequence, evictable (cached, with no
reference), or free. An evictable page keeps its KV until its memory is needed, and the least recently used goes first.

A full page is cached under a hash that chains to the previous page's hash, so it stands for all tokens up to its end.
"""

import hashlib
import struct
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable, Sequence
from itertools import takewhile

HASH_BYTES = 16


def hash_pages(
    hashes: list[bytes],
    tokens: Sequence[int],
    length: int,
    page_tokens: int,
    salt: bytes = b"",
    prefill_end: int | None = None,
) -> list[bytes]:
    """Extends `hashes` in place to cover each full page in the first `length` tokens, and returns it.

    The salt starts the chain, so hashes made with different salts never match. `prefill_end` is given if the model has
    two formulas. A page that reaches beyond it then matches only in a sequence whose prompt has the same length.
    """
    start = len(hashes) * page_tokens
    end = length - length % page_tokens
    if end > start:
        packed = struct.pack(f"<{end - start}I", *tokens[start:end])
        page_bytes = 4 * page_tokens
        page_hash = hashes[-1] if hashes else salt
        for offset in range(0, len(packed), page_bytes):
            content = page_hash + packed[offset : offset + page_bytes]
            if prefill_end is not None and len(hashes) == prefill_end // page_tokens:
                content += struct.pack("<I", prefill_end)
            page_hash = hashlib.sha256(content).digest()[:HASH_BYTES]
            hashes.append(page_hash)
    return hashes


def pages_for(tokens: int, page_tokens: int) -> int:
    """Returns how many pages this many tokens take."""
    return -(-tokens // page_tokens)


class PagePool:
    """Hands out page numbers, and finds cached pages by their hash. It never touches the pages' memory."""

    def __init__(self, pages: int, page_tokens: int) -> None:
        self.total = pages
        self.page_tokens = page_tokens
        self.cached: dict[bytes, int] = {}  # the prefix cache: a page for each hash
        self.before_eviction: Callable[[bytes, int], None] = lambda page_hash, page: None
        """Called with a page that is about to be reused, while its KV is still intact."""

        self._ref_counts = [0] * pages
        self._free = list(reversed(range(pages)))
        self._evictable: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self._hash_of: dict[int, bytes] = {}
        self._num_copies = Counter[bytes]()  # of each page on this node, in the pool or offloaded
        self._events: dict[bytes, bool] = {}  # not yet reported: True for an added hash, False for an evicted one

    @property
    def available(self) -> int:
        """How many pages can be allocated: the free and the evictable ones."""
        return len(self._free) + len(self._evictable)

    @property
    def held(self) -> int:
        return self.total - self.available

    @property
    def evictable(self) -> int:
        return len(self._evictable)

    def lookup(self, hashes: Iterable[bytes]) -> list[int]:
        """Returns the pages of the longest cached prefix of `hashes`."""
        return [self.cached[page_hash] for page_hash in takewhile(self.cached.__contains__, hashes)]

    def fits(self, found: list[int], count: int) -> bool:
        """Returns whether `count` pages could be acquired, of which `found` are cache hits."""
        return count - len(found) <= self.available - sum(page in self._evictable for page in found)

    def acquire(self, hashes: Iterable[bytes], count: int, spare: int = 0) -> tuple[list[int], int] | None:
        """Returns `count` pages that start with the cache hits for `hashes`, and the number of hits.

        If fewer than `spare` pages would stay available, it takes nothing and returns None.
        """
        found = self.lookup(hashes)
        if not self.fits(found, count + spare):
            return None
        for page in found:
            self._evictable.pop(page, None)
            self._ref_counts[page] += 1
        return found + [self.allocate() for _ in range(count - len(found))], len(found)

    def allocate(self) -> int:
        """Takes a free page, or else evicts the least recently used. The caller must know that one is available."""
        if not self._free:
            oldest = next(iter(self._evictable))
            self.before_eviction(self._hash_of[oldest], oldest)
            self.uncache(self._hash_of[oldest])
        page = self._free.pop()
        self._ref_counts[page] = 1
        return page

    def release(self, pages: list[int]) -> None:
        """Drops a reference to each page. The last page goes first, so a prefix is evicted after what follows it."""
        for page in reversed(pages):
            assert self._ref_counts[page] > 0
            self._ref_counts[page] -= 1
            if self._ref_counts[page] > 0:
                continue
            if page in self._hash_of:
                self._evictable[page] = None
            else:
                self._free.append(page)

    def cache_page(self, page: int, page_hash: bytes) -> None:
        """Offers a full page to the prefix cache. The page must never be written again.

        It replaces an evictable page with the same hash, which would be evicted sooner.
        """
        if self.cached.get(page_hash) in self._evictable:
            self.uncache(page_hash)
        if page_hash not in self.cached:
            self.cached[page_hash] = page
            self._hash_of[page] = page_hash
            self.record_event(page_hash, added=True)

    def uncache(self, page_hash: bytes) -> None:
        """Removes a page from the prefix cache, if it is still there."""
        page = self.cached.pop(page_hash, None)
        if page is None:
            return
        del self._hash_of[page]
        self.record_event(page_hash, added=False)
        if page in self._evictable:
            del self._evictable[page]
            self._free.append(page)

    def known_hashes(self) -> tuple[bytes, ...]:
        """Returns the hashes of all pages that the node has, in the pool or offloaded. Routers route by them."""
        return tuple(self._num_copies)

    def take_kv_events(self) -> tuple[tuple[bytes, ...], tuple[bytes, ...]]:
        """Returns the hashes that were added and those that were evicted since the last call."""
        changes, self._events = self._events, {}
        added = tuple(page_hash for page_hash, is_new in changes.items() if is_new)
        return added, tuple(page_hash for page_hash, is_new in changes.items() if not is_new)

    def record_event(self, page_hash: bytes, added: bool) -> None:
        """Records that the node has gained or lost one copy of a page, in the pool or offloaded."""
        was_known = page_hash in self._num_copies
        self._num_copies[page_hash] += 1 if added else -1
        if not self._num_copies[page_hash]:
            del self._num_copies[page_hash]

        # A change that undoes an unreported one cancels it, which bounds the log by what the node can hold.
        if was_known != (page_hash in self._num_copies) and self._events.pop(page_hash, None) is None:
            self._events[page_hash] = added

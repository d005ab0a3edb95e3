import hashlib

from pd.core.page_pool import PagePool, hash_pages


def cached(pool, *hashes):
    pages, _ = pool.acquire([], len(hashes))
    for page, page_hash in zip(pages, hashes, strict=True):
        pool.cache_page(page, page_hash)
    pool.release(pages)
    return pages


def test_a_page_hash_is_the_documented_hash_of_its_parent_and_its_tokens():
    first = hashlib.sha256(b"\1\0\0\0\2\0\0\0").digest()[:16]
    second = hashlib.sha256(first + b"\3\0\0\0\0\1\0\0").digest()[:16]
    assert hash_pages([], [1, 2, 3, 256, 5], 5, page_tokens=2) == [first, second]


def test_a_shared_page_is_held_until_its_last_reference_is_released():
    pool = PagePool(4, 4)
    pages = cached(pool, b"a")
    first, second = pool.acquire([b"a"], 2), pool.acquire([b"a"], 2)
    assert (first[0][0], second[0][0], first[1], pool.held) == (pages[0], pages[0], 1, 3)
    pool.release(first[0])
    assert pool.held == 2
    pool.release(second[0])
    assert pool.held == 0


def test_eviction_takes_the_oldest_prefix_from_its_end():
    pool = PagePool(4, 4)
    cached(pool, b"a", b"ab")
    cached(pool, b"x", b"xy")
    pool.allocate()
    assert set(pool.cached) == {b"a", b"x", b"xy"}


def test_what_does_not_fit_takes_nothing():
    pool = PagePool(3, 4)
    cached(pool, b"a", b"ab")
    assert pool.acquire([b"a", b"ab"], 4) is None
    assert (pool.held, len(pool.cached)) == (0, 2)


def test_kv_events_are_reported_once_and_net():
    pool = PagePool(1, 4)
    cached(pool, b"a")
    assert pool.take_kv_events() == ((b"a",), ())
    cached(pool, b"b")
    cached(pool, b"c")
    assert pool.take_kv_events() == ((b"c",), (b"a",))
    assert pool.take_kv_events() == ((), ())

import errno
import os

import pytest
import torch
from filelock import FileLock, Timeout

from pd.backends.cpu.weight_cache import PackedWeightCache
from pd.errors import StartupError


def get(cache, value, size=1000):
    return cache.get(str(value), "source", (size,), torch.float32, lambda: torch.full((size,), float(value)).chunk(2))


def test_two_nodes_share_a_cache_even_if_one_resets_it(tmp_path):
    first, second = PackedWeightCache(tmp_path, "weights"), PackedWeightCache(tmp_path, "weights")
    one = get(first, 1)
    assert second.get("1", "source", (1000,), torch.float32, lambda: pytest.fail("it was made twice")).eq(1).all()

    (tmp_path / "weights.bin").unlink()
    get(second, 2)
    assert get(first, 2).eq(2).all() and one.eq(1).all()


def test_a_full_disk_is_named_and_gets_its_room_back(tmp_path, monkeypatch):
    def fail(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    cache = PackedWeightCache(tmp_path, "weights")
    one = get(cache, 1)
    with monkeypatch.context() as patch, pytest.raises(StartupError, match=r"No space left.*--cache-dir"):
        patch.setattr("os.fsync", fail)
        get(cache, 2, 10**6)
    assert (tmp_path / "weights.bin").stat().st_size == 4000
    assert get(cache, 2).eq(2).all() and one.eq(1).all()


def test_a_node_waits_for_the_lock_as_long_as_its_holder_keeps_packing(tmp_path, monkeypatch):
    def acquire(lock, timeout):
        if stamps := waits.pop(0):
            os.utime(tmp_path / "weights.bin", stamps)
        raise Timeout(lock.lock_file)

    cache = PackedWeightCache(tmp_path, "weights")
    get(cache, 1)
    waits = [(1, 1), (2, 2), (3, 3), None]
    monkeypatch.setattr(FileLock, "acquire", acquire)
    with pytest.raises(StartupError, match=r"another process holds .*lock, and has packed no weights"):
        get(cache, 2)
    assert waits == []


def test_a_tensor_of_several_blocks_is_kept_while_intact_and_made_again_once_its_last_byte_is_damaged(tmp_path):
    size = 2**21 + 500
    get(PackedWeightCache(tmp_path, "weights"), 1, size)
    kept = PackedWeightCache(tmp_path, "weights").get(
        "1", "source", (size,), torch.float32, lambda: pytest.fail("it was made twice")
    )
    assert kept.eq(1).all()

    with (tmp_path / "weights.bin").open("r+b") as file:
        file.seek(4 * size - 1)
        file.write(b"\0")
    assert get(PackedWeightCache(tmp_path, "weights"), 1, size).eq(1).all()

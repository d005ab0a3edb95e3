import mmap
import os
import shutil
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import xxhash
from hypothesis import example, given, settings
from hypothesis import strategies as st
from safetensors.torch import save_file

from pd.checkpoint import hashing, stamps
from pd.checkpoint.files import ModelFiles
from pd.checkpoint.hashing import BLOCK_BYTES, FIRST_BLOCK_BYTES, WeightHasher
from pd.checkpoint.slices import ZERO_ROW, WeightSlice
from pd.config.settings import NodeSettings
from pd.errors import StartupError
from pd.models.registry import parse_config
from pd.worker.memory_plan import RankCounts, plan_node
from pd.worker.spec import WorkerSpec
from pd.worker.worker import Worker
from tests.support.engines import load_model
from tests.support.families import read_tensors, write_tensors
from tests.support.ranks import ThreadRanks

ROWS, COLUMNS = 4096, 1024  # 8 MiB


@pytest.fixture(autouse=True)
def reliable_stamps(monkeypatch):
    """Digests are remembered here even if the tests run on a container's file system."""
    monkeypatch.setattr(hashing, "has_reliable_stamp", lambda path: True)


@pytest.fixture
def hashed_bytes(monkeypatch):
    """The size of each block that is hashed."""
    sizes = []

    class Counting:
        @staticmethod
        def xxh3_128_digest(data):
            sizes.append(len(data))
            return xxhash.xxh3_128_digest(data)

    monkeypatch.setattr(hashing, "xxhash", Counting)
    return sizes


def random_tensors():
    def numbers(dtype, *shape):
        data = np.random.default_rng(shape).bytes(dtype.itemsize * int(np.prod(shape)))
        return torch.from_numpy(np.frombuffer(data, np.uint8).copy()).view(dtype).view(shape)

    return {
        "matrix": numbers(torch.bfloat16, 1100, 1000),
        "stack": numbers(torch.float8_e4m3fn, 3, 50, 40),
        "stack_scale_inv": numbers(torch.float32, 3, 2, 2),
        "vector": numbers(torch.float16, 7),
        "scalar": numbers(torch.float32),
        "empty": torch.zeros(0, 4),
    }


def changed(tensors, name, index, bit=0):
    copy = tensors[name].clone()
    copy.view(-1).view(torch.uint8)[index * copy.itemsize + bit // 8] ^= 1 << bit % 8
    return tensors | {name: copy}


def saved(path, tensors):
    save_file(tensors, path)
    return path


def fingerprint(cache, *paths):
    with WeightHasher(paths, cache) as hasher:
        hasher.start_all()
        hasher.finish()
    return hasher.fingerprint("config", "dtypes")


def flip_last_byte(path):
    status = path.stat()
    with path.open("r+b") as file:
        file.seek(-1, os.SEEK_END)
        [byte] = file.read()
        file.seek(-1, os.SEEK_END)
        file.write(bytes([byte ^ 1]))
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


@pytest.fixture
def path(tmp_path):
    return saved(tmp_path / "weights", random_tensors())


def test_a_change_to_any_one_number_changes_the_fingerprint(path, tmp_path):
    tensors, usual = random_tensors(), fingerprint(tmp_path, path)

    @settings(max_examples=30)
    @given(st.sampled_from(sorted(tensors.keys() - {"empty"})), st.integers(0, 1100 * 1000), st.integers(0, 31))
    @example("matrix", FIRST_BLOCK_BYTES // 2 - 1, 15)
    @example("matrix", FIRST_BLOCK_BYTES // 2, 0)
    @example("matrix", (FIRST_BLOCK_BYTES + BLOCK_BYTES) // 2 - 1, 15)
    @example("matrix", (FIRST_BLOCK_BYTES + BLOCK_BYTES) // 2, 0)
    @example("matrix", -1, 15)
    def check(name, index, bit):
        other = changed(tensors, name, index % tensors[name].numel(), bit % (8 * tensors[name].itemsize))
        assert fingerprint(tmp_path, saved(path, other)) != usual

    check()


def test_a_change_to_any_one_number_of_a_model_changes_its_nodes_fingerprint(tiny, tmp_path):
    model = shutil.copytree(tiny, tmp_path / "model")
    tensors, usual = read_tensors(tiny), load_model(tiny, backend="reference").fingerprint

    @settings(max_examples=12)
    @given(st.sampled_from(sorted(tensors)), st.integers(0, 10**6))
    def check(name, index):
        write_tensors(model, changed(tensors, name, index % tensors[name].numel()))
        assert load_model(model, backend="reference").fingerprint != usual

    check()


def test_the_fingerprint_follows_names_shapes_and_dtypes_but_not_files(path, tmp_path):
    tensors, usual = random_tensors(), fingerprint(tmp_path, path)
    assert fingerprint(tmp_path, *(saved(tmp_path / name, {name: each}) for name, each in tensors.items())) == usual

    vector = tensors.pop("vector")
    for other in ({"vector2": vector}, {"vector": vector[None]}, {"vector": vector.view(torch.bfloat16)}):
        assert fingerprint(tmp_path, saved(path, tensors | other)) != usual


def test_every_byte_is_hashed_at_the_first_start_and_none_at_the_next(path, tmp_path, hashed_bytes):
    first = fingerprint(tmp_path, path)
    assert sum(hashed_bytes) == sum(tensor.nbytes for tensor in random_tensors().values())
    hashed_bytes.clear()
    assert fingerprint(tmp_path, path) == first
    assert hashed_bytes == []


def test_a_rewrite_that_restores_size_and_time_is_seen(path, tmp_path):
    before = fingerprint(tmp_path, path)
    flip_last_byte(path)
    assert fingerprint(tmp_path, path) != before


def test_a_rewrite_within_one_tick_of_a_coarse_clock_is_seen(path, tmp_path, monkeypatch):
    """The file system keeps whole seconds, and its clock moves only while somebody sleeps."""
    now = changed_at = float(int(time.time()))

    def sleep(seconds):
        nonlocal now
        now += seconds

    def coarse_stamp(path):
        return stamps.stamp_of(path)._replace(modified_ns=0, changed_ns=int(changed_at) * 10**9)

    monkeypatch.setattr(stamps.time, "sleep", sleep)
    monkeypatch.setattr(hashing, "stamp_of", coarse_stamp)
    before = fingerprint(tmp_path, path)
    flip_last_byte(path)
    changed_at = now
    assert fingerprint(tmp_path, path) != before


def test_a_second_write_through_one_mapping_is_seen(path, tmp_path, monkeypatch):
    monkeypatch.setattr(hashing, "has_reliable_stamp", stamps.has_reliable_stamp)
    with path.open("r+b") as file, mmap.mmap(file.fileno(), 0) as mapping:
        mapping[-1] = 1
        before = fingerprint(tmp_path, path)
        mapping[-1] = 2
        assert fingerprint(tmp_path, path) != before


def test_nothing_is_remembered_on_a_file_system_that_makes_its_times_up(path, tmp_path, monkeypatch):
    stamp = stamps.stamp_of(path)
    monkeypatch.setattr(hashing, "stamp_of", lambda path: stamp)
    monkeypatch.setattr(hashing, "has_reliable_stamp", stamps.has_reliable_stamp)
    mounts = [("/", "ext4"), (str(tmp_path), "squashfs")]
    partitions = [type("Mount", (), {"mountpoint": place, "fstype": kind}) for place, kind in mounts]
    monkeypatch.setattr("psutil.disk_partitions", lambda all: partitions)
    assert stamps.has_reliable_stamp(tmp_path.parent)

    before = fingerprint(tmp_path, path)
    flip_last_byte(path)
    assert fingerprint(tmp_path, path) != before


def test_a_link_is_followed_to_whatever_it_names_now(path, tmp_path):
    other = saved(tmp_path / "other", changed(random_tensors(), "vector", 3))
    link = tmp_path / "link"
    link.symlink_to(path)
    assert fingerprint(tmp_path, link) == fingerprint(tmp_path, path)

    with WeightHasher([link], tmp_path) as hasher:
        link.unlink()
        link.symlink_to(other)
        with pytest.raises(StartupError, match="link changed while it was being loaded"):
            hasher.finish()
    assert fingerprint(tmp_path, link) == fingerprint(tmp_path, other) != fingerprint(tmp_path, path)


@pytest.mark.parametrize("change", [flip_last_byte, lambda path: os.truncate(path, 5000)])
def test_a_change_while_hashing_stops_the_start_and_is_not_remembered(path, tmp_path, change):
    with WeightHasher([path], tmp_path) as hasher:
        hasher.summary()
        change(path)
        hasher.start_all()
        with pytest.raises(StartupError, match="changed while it was being loaded"):
            hasher.finish()
    assert not (tmp_path / "hashes").exists()


def test_damaged_digests_are_computed_again(path, tmp_path):
    before = fingerprint(tmp_path, path)
    [memo] = [file for file in (tmp_path / "hashes").iterdir() if file.name != "lock"]
    flip_last_byte(memo)
    assert fingerprint(tmp_path, path) == before


@pytest.mark.parametrize(
    ("part", "name", "index"),
    [
        (WeightSlice("matrix", (1100, 1000), range(1000, 1100)), "matrix", 1000 * 1000),
        (WeightSlice("matrix", (1100, 1000), range(1000, 1100)), "matrix", 1100 * 1000 - 1),
        (WeightSlice("matrix", (1100, 1000), [1099, ZERO_ROW, 0]), "matrix", 1099 * 1000),
        (WeightSlice("matrix", (1100, 1000), [2]), "matrix", 2999),
        (WeightSlice("stack", (3, 50, 40), range(5, 10), stack_index=2), "stack", 2 * 2000 + 200),
        (WeightSlice("stack", (3, 50, 40), range(5), stack_index=0), "stack_scale_inv", 0),
    ],
)
def test_a_slices_digest_covers_its_rows_and_its_scales(path, tmp_path, part, name, index):
    other = saved(tmp_path / "other", changed(random_tensors(), name, index))
    with WeightHasher([path], tmp_path) as first, WeightHasher([other], tmp_path) as second:
        assert first.digest([part]) != second.digest([part])


def large_tensors():
    return {name: torch.ones(ROWS, COLUMNS, dtype=torch.bfloat16) for name in ("by rows", "unused")}


def fingerprints_of_ranks(tmp_path, paths, rows_of=lambda rank: range(rank * ROWS // 2, (rank + 1) * ROWS // 2)):
    """Each rank is on a host of its own."""

    def load(ranks, path):
        with WeightHasher([path], tmp_path / f"no cache {ranks.rank}") as hasher:
            hasher.start([WeightSlice("by rows", (ROWS, COLUMNS), rows_of(ranks.rank))])
            hasher.finish()
            hasher.exchange(ranks.rank, lambda table: ranks.all_gather(torch.from_numpy(table)).numpy())
        return hasher.fingerprint("config", "dtypes")

    with ThreadPoolExecutor(len(paths)) as threads:
        return list(threads.map(load, ThreadRanks.make(len(paths)), paths))


def test_ranks_hash_their_shards_and_get_the_whole_checkpoints_fingerprint(tmp_path, hashed_bytes):
    path = saved(tmp_path / "weights", large_tensors())
    found = fingerprints_of_ranks(tmp_path, [path, path])
    assert sum(hashed_bytes) == 2 * 2 * ROWS * COLUMNS + BLOCK_BYTES  # Both hash the block at their boundary.
    assert found == 2 * [fingerprint(tmp_path, path)]


def test_the_fingerprint_of_ranks_is_of_the_bytes_that_they_loaded(tmp_path):
    path = saved(tmp_path / "weights", large_tensors())
    other = saved(tmp_path / "other", changed(large_tensors(), "by rows", ROWS * COLUMNS - 1))
    assert fingerprints_of_ranks(tmp_path, [path, other]) == 2 * [fingerprint(tmp_path, other)]
    assert fingerprints_of_ranks(tmp_path, [other, path]) == 2 * [fingerprint(tmp_path, path)]
    with pytest.raises(StartupError, match="ranks 0 and 1 have other numbers in by rows"):
        fingerprints_of_ranks(tmp_path, [path, other], rows_of=lambda rank: range(ROWS))


def test_a_node_of_two_ranks_has_the_fingerprint_of_a_node_of_one(tiny, cache):
    settings = NodeSettings(model=str(tiny), backend="reference", threads=1, kv_tokens=1024)
    files = ModelFiles(settings.model, cache)
    config = parse_config(files.config())
    plan = plan_node(settings, config, 1, 2, 2**40, RankCounts.on_one_host(2))
    workers = [Worker(WorkerSpec(settings, files, config, cache, plan), tp, print) for tp in ThreadRanks.make(2)]
    with ThreadPoolExecutor(2) as threads:
        list(threads.map(Worker.allocate_cache, workers))
    assert [worker.fingerprint for worker in workers] == 2 * [load_model(tiny, backend="reference").fingerprint]


def test_a_tensor_in_two_files_counts_from_the_file_that_it_is_loaded_from(path, tmp_path):
    tensors = changed(random_tensors(), "vector", 0)
    later = saved(tmp_path / "later", {"vector": tensors["vector"]})
    alone = fingerprint(tmp_path, path)
    assert fingerprint(tmp_path, path, later) == fingerprint(tmp_path, saved(tmp_path / "whole", tensors))
    assert fingerprint(tmp_path, path) == alone

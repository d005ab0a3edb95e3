"""Hashes every byte of a checkpoint's tensors, on threads. This module needs no torch.

Each tensor is split into blocks at fixed offsets from its own start, so how tensors are spread over files has no
bearing on a hash. Each block has an xxh3-128 digest, and the table of all digests is what the fingerprint is made from.
A block is hashed when it is first wanted, so a rank reads little beyond the blocks that it loads (`exchange` divides
the blocks that no rank loads). Each tensor's first block is small, and every rank hashes it: checkpoints that differ
throughout a tensor then differ in `summary` on any rank.

Digests are kept in the cache directory, under the stamp of their file.
"""

import contextlib
import hashlib
import json
import math
import os
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
import xxhash
from filelock import FileLock
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from pd.checkpoint.slices import SCALE_SUFFIX, ZERO_ROW, WeightSlice
from pd.checkpoint.stamps import has_reliable_stamp, stamp_of, wait_until_reliable
from pd.errors import StartupError
from pd.files import read_checked, write_checked

FIRST_BLOCK_BYTES = 4096
BLOCK_BYTES = 2**21
THREADS = 8
"""This many reads in flight fill a fast disk's queue."""

_CACHE_LOCK_WAIT_S = 10

Digests = NDArray[np.int64]
"""A table of digests, shaped [blocks, 2]. A row of zeros is a block that has not been hashed."""


class _TensorHeader(NamedTuple):
    """A tensor's entry in a safetensors header."""

    dtype: str
    shape: tuple[int, ...]
    byte_range: range  # in the file


class _TensorBlocks(NamedTuple):
    """A tensor, and the blocks that it is split into."""

    dtype: str
    shape: tuple[int, ...]
    size: int
    blocks: range  # its rows in the table of digests


class _HashBlock(NamedTuple):
    """A range of bytes in a file that has one digest."""

    file: "_WeightFile"
    offset: int
    size: int


class _WeightFile:
    """One safetensors file, with its stamp and its digests in the cache directory."""

    def __init__(self, path: Path, cache: Path) -> None:
        self.path = path
        self.target = path.resolve()  # The Hub's cache holds links.
        self.names: list[str] = []  # its tensors' names, without those that a later file also has
        self.blocks: list[int] = []  # its rows in the table of digests
        self._digest_cache = cache / "hashes" / hashlib.sha256(os.fsencode(self.target)).hexdigest()[:32]
        with _reading(path):
            self.stamp = stamp_of(self.target)
        self._can_cache = has_reliable_stamp(self.target)

    @property
    def was_hashed(self) -> bool:
        """True if digests were saved under the file's present stamp, which is then known to be reliable."""
        return self._can_cache and read_checked(self._digest_cache, self._stamp_key) is not None

    def headers(self) -> Iterator[tuple[str, _TensorHeader]]:
        """Yields each tensor's name and header."""
        with _reading(self.path), safe_open(self.target, framework="numpy"), self.target.open("rb") as file:
            # The library has checked the header, but does not tell the offsets.
            header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
            data_start = file.tell()
        header.pop("__metadata__", None)
        for name, fields in header.items():
            start, end = fields["data_offsets"]
            byte_range = range(data_start + start, data_start + end)
            yield name, _TensorHeader(fields["dtype"], tuple(fields["shape"]), byte_range)

    def load_digests(self) -> Digests:
        """Returns the digests that earlier starts have saved, with zeros for the blocks that they did not hash."""
        payload = read_checked(self._digest_cache, self._stamp_key) if self._can_cache else None
        if payload is None or not payload.startswith(self._names_digest):
            return np.zeros((len(self.blocks), 2), np.int64)
        return np.frombuffer(payload.removeprefix(self._names_digest), np.int64).reshape(-1, 2)

    def save_digests(self, digests: Digests) -> None:
        """Merges these digests into those that other ranks have saved. A failure only slows the next start."""
        if not self._can_cache:
            return
        with contextlib.suppress(OSError):
            self._digest_cache.parent.mkdir(mode=0o700, exist_ok=True)
            with FileLock(self._digest_cache.parent / "lock", timeout=_CACHE_LOCK_WAIT_S):
                known = self.load_digests()
                merged = np.where(_is_known(digests)[:, None], digests, known)
                if not np.array_equal(merged, known):
                    write_checked(self._digest_cache, self._stamp_key, self._names_digest + merged.tobytes())

    def require_unchanged(self) -> None:
        """Raises StartupError if the file, or what its link points to, has changed since its stamp was taken."""
        with contextlib.suppress(OSError):
            if stamp_of(self.target) == self.stamp and stamp_of(self.path) == self.stamp:
                return
        raise StartupError(f"{self.path} changed while it was being loaded; start again once it is written")

    @property
    def _names_digest(self) -> bytes:
        return hashlib.sha256(json.dumps(self.names).encode()).digest()

    @property
    def _stamp_key(self) -> str:
        return f"{self.stamp} xxh3-128 {FIRST_BLOCK_BYTES} {BLOCK_BYTES}"


class WeightHasher:
    """Hashes a checkpoint while it is loaded, and computes the model's fingerprint.

    Create it before the files are opened for loading, and call `finish` once they are loaded. It has threads, and can
    hash, only inside a `with` block.
    """

    def __init__(self, paths: Sequence[Path], cache: Path) -> None:
        self._files = [_WeightFile(path, cache) for path in paths]
        wait_until_reliable([(file.target, file.stamp) for file in self._files if not file.was_hashed])

        self._tensors: dict[str, _TensorBlocks] = {}
        self._blocks: list[_HashBlock] = []
        found = {name: (file, header) for file in self._files for name, header in file.headers()}
        for name in sorted(found):
            self._add_tensor(name, *found[name])

        headers = [(name, tensor.dtype, tensor.shape) for name, tensor in self._tensors.items()]
        self._layout = hashlib.sha256(json.dumps(headers).encode()).hexdigest()
        self._digests: Digests = np.zeros((len(self._blocks), 2), np.int64)
        for file in self._files:
            self._digests[file.blocks] = file.load_digests()

        self._table_lock = threading.Lock()
        self._started: list[Future[None]] = []

    def __enter__(self) -> Self:
        # Blocks that the loading waits for must not queue behind the others.
        self._urgent = ThreadPoolExecutor(THREADS, thread_name_prefix="hash")
        self._background = ThreadPoolExecutor(THREADS, thread_name_prefix="hash")
        self._is_closed = False
        return self

    def __exit__(self, *_: object) -> None:
        self._is_closed = True
        self._urgent.shutdown(cancel_futures=True)
        self._background.shutdown(cancel_futures=True)

    @property
    def targets(self) -> list[Path]:
        """The files that are hashed, with links resolved."""
        return [file.target for file in self._files]

    def summary(self) -> str:
        """Returns a hash of each tensor's name, dtype, shape and first block."""
        return self._digest_of_blocks([tensor.blocks[0] for tensor in self._tensors.values() if tensor.blocks])

    def start_all(self) -> None:
        """Starts to hash the whole checkpoint in the background."""
        self._started += self._submit(self._background, range(len(self._blocks)))

    def start(self, slices: Iterable[WeightSlice]) -> None:
        """Starts to hash these slices and their scales in the background."""
        self._started += self._submit(self._background, self._blocks_of_slices(slices))

    def digest(self, slices: Iterable[WeightSlice]) -> str:
        """Returns a hash that covers every byte of these slices and their scales."""
        return self._digest_of_blocks(self._blocks_of_slices(slices))

    def require_unchanged(self) -> None:
        """Raises StartupError if a file has changed since this hasher was created, as its digests may then be wrong."""
        for file in self._files:
            file.require_unchanged()

    def finish(self) -> None:
        """Waits for the hashing that was started, and saves the digests for the next start.

        It raises StartupError if a file has changed meanwhile.
        """
        for future in self._started:
            future.result()
        self._started = []
        self.require_unchanged()
        for file in self._files:
            file.save_digests(self._digests[file.blocks])

    def exchange(self, rank: int, gather: Callable[[Digests], Digests]) -> None:
        """Completes the table from the other ranks' tables. All ranks call this at once, after `finish`.

        `gather` stacks one table from each rank. Blocks that no rank has loaded are divided among the ranks.
        """
        tables = gather(self._digests)
        unhashed = np.flatnonzero(~_is_known(tables).any(axis=0))
        if len(unhashed):
            self._started += self._submit(self._background, unhashed[rank :: len(tables)].tolist())
            self.finish()
            tables = gather(self._digests)

        first_rank = _is_known(tables).argmax(axis=0)
        merged = tables[first_rank, np.arange(len(self._blocks))]
        conflicts = np.argwhere(_is_known(tables) & (tables != merged).any(axis=-1))
        if len(conflicts):
            other, block = conflicts[0]
            name = next(name for name, tensor in self._tensors.items() if int(block) in tensor.blocks)
            raise StartupError(
                f"the ranks differ in weights: ranks {first_rank[block]} and {other} have other numbers in {name}; "
                "give every host the same checkpoint"
            )
        self._digests = merged  # It is never saved, since other ranks may have other files.

    def fingerprint(self, config_digest: str, dtypes: str) -> str:
        """Returns a hash of every tensor's name, dtype, shape and bytes, the config and the served dtypes."""
        assert _is_known(self._digests).all()
        digest = hashlib.sha256(f"{config_digest} {dtypes} {self._layout}".encode())
        digest.update(self._digests.tobytes())
        return digest.hexdigest()[:16]

    def _add_tensor(self, name: str, file: _WeightFile, header: _TensorHeader) -> None:
        dtype, shape, byte_range = header
        starts = [*byte_range[:1], *byte_range[FIRST_BLOCK_BYTES::BLOCK_BYTES]]
        blocks = range(len(self._blocks), len(self._blocks) + len(starts))
        ends = [*starts[1:], byte_range.stop]
        self._blocks += [_HashBlock(file, start, end - start) for start, end in zip(starts, ends, strict=False)]
        self._tensors[name] = _TensorBlocks(dtype, shape, len(byte_range), blocks)
        file.names.append(name)
        file.blocks += blocks

    def _blocks_of_slices(self, slices: Iterable[WeightSlice]) -> list[int]:
        """Returns the blocks that hold these slices' rows, and all their scales."""
        blocks: set[int] = set()
        for part in slices:
            tensor = self._tensors[part.name]
            row_bytes = tensor.size // math.prod(tensor.shape[: 1 if part.stack_index is None else 2])
            first_row = 0 if part.stack_index is None else part.stack_index * tensor.shape[1]
            for run in _row_ranges(part.rows):
                first = _block_at((first_row + run.start) * row_bytes)
                last = _block_at((first_row + run.stop) * row_bytes - 1)
                blocks.update(tensor.blocks[first : last + 1])
            if scales := self._tensors.get(part.name + SCALE_SUFFIX):
                blocks.update(scales.blocks)
        return sorted(blocks)

    def _digest_of_blocks(self, blocks: list[int]) -> str:
        """Returns a hash of these blocks' digests. Blocks that have no digest yet are hashed first."""
        for future in self._submit(self._urgent, blocks):
            future.result()
        with self._table_lock:
            digests = self._digests[blocks].tobytes()
        return hashlib.sha256(self._layout.encode() + digests).hexdigest()[:32]

    def _submit(self, threads: ThreadPoolExecutor, blocks: Sequence[int]) -> list[Future[None]]:
        """Starts workers that take blocks from one iterator, so that they read neighbouring bytes."""
        with self._table_lock:
            is_known = _is_known(self._digests[list(blocks)])
        wanted = [block for block, known in zip(blocks, is_known, strict=True) if not known]
        queue = iter(wanted)
        return [threads.submit(self._hash_blocks, queue) for _ in range(min(THREADS, len(wanted)))]

    def _hash_blocks(self, queue: Iterator[int]) -> None:
        """Hashes blocks from the queue until it is empty.

        Reading and hashing both release the GIL. The file is not mapped, since a mapping would crash if it were
        truncated.
        """
        buffer = np.empty(BLOCK_BYTES, np.uint8).data
        for index in queue:
            if self._is_closed:
                return
            if self._digests[index].any():
                continue
            block = self._blocks[index]
            with _reading(block.file.path), block.file.target.open("rb") as file:
                file.seek(block.offset)
                size = file.readinto(buffer[: block.size])
            digest = np.frombuffer(xxhash.xxh3_128_digest(buffer[:size]), np.int64)
            with self._table_lock:
                self._digests[index] = digest


def _is_known(digests: Digests) -> NDArray[np.bool_]:
    return np.asarray(digests.any(axis=-1))


def _block_at(offset: int) -> int:
    """Returns which of a tensor's blocks holds this byte."""
    return 0 if offset < FIRST_BLOCK_BYTES else 1 + (offset - FIRST_BLOCK_BYTES) // BLOCK_BYTES


def _row_ranges(rows: Sequence[int]) -> list[range]:
    """Returns the stored rows among these, as ranges of consecutive rows."""
    if isinstance(rows, range) and rows.step == 1:
        return [rows] if rows else []
    stored = set(rows) - {ZERO_ROW}
    starts = sorted(row for row in stored if row - 1 not in stored)
    ends = sorted(row + 1 for row in stored if row + 1 not in stored)
    return [range(start, end) for start, end in zip(starts, ends, strict=True)]


@contextlib.contextmanager
def _reading(path: Path) -> Iterator[None]:
    """Turns an error in reading a file into a StartupError that names the file."""
    try:
        yield
    except (SafetensorError, OSError) as error:
        raise StartupError(f"{path} is cut off or damaged ({error}); delete it and fetch it again") from error

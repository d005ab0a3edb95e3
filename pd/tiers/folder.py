"""A node's private folder of pages, inside one that nodes may share. Every call here can block.

A node locks its folder for as long as it lives, so the next to start can tell a dead node's files and remove them.
A file is a page's bare bytes. Its checksum stays in the node's memory, so no other process's file can pass for it.
"""

import contextlib
import fcntl
import os
import re
import secrets
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import xxhash

from pd.config import EngineSettings
from pd.folders import cache_directory
from pd.tiers.copier import Bytes

OWN_FOLDER = re.compile(r"pd-offload-[0-9a-f]{16}")
OWN_FILE = re.compile(r"[0-9]+\.kv")
LOCK = "lock"
CLAIMS = 5
"""A node that starts at the same moment may take a new folder, not yet locked, for a dead node's."""


class DamagedPageFile(OSError):
    """A file is not what was written."""


@dataclass(frozen=True)
class PageFile:
    name: str
    size: int
    checksum: bytes


def offload_directory(settings: EngineSettings) -> Path:
    return settings.offload_dir or cache_directory(settings.cache_dir) / "offload"


@contextlib.contextmanager
def cleanup_on_exit(settings: EngineSettings) -> Iterator[None]:
    """For a process that kills its nodes as it ends."""
    with contextlib.ExitStack() as stack:
        if settings.offload:
            stack.callback(remove_stale_directories, offload_directory(settings))
        yield


def remove_stale_directories(parent: Path) -> None:
    """Removes what this user's dead nodes have left."""
    for path in parent.glob("pd-offload-*"):
        if OWN_FOLDER.fullmatch(path.name):
            with contextlib.suppress(OSError):  # Its node is alive, or it is not this user's.
                _DirectoryLock(path).clear()


class DiskDirectory:
    """One thread writes and removes. Another may read."""

    def __init__(self, parent: Path) -> None:
        parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        remove_stale_directories(parent)
        self._claim = _claim_new(parent)
        self.path = self._claim.path
        self._written = 0
        self._unwanted: list[str] = []

    def write(self, key: bytes, data: Bytes) -> PageFile:
        """Only once all that should be gone is, so that the cap holds."""
        self.remove([])
        self._written += 1
        name = f"{self._written}.kv"
        try:
            with open(name, "xb", opener=self._claim.open) as stream:
                stream.write(data.data)
        except OSError:
            with contextlib.suppress(OSError):
                self.remove([name])
            raise
        return PageFile(name, data.size, _checksum(key, data))

    def read(self, key: bytes, file: PageFile) -> Bytes:
        data = np.empty(file.size, np.uint8)
        with open(file.name, "rb", opener=self._claim.open) as stream:
            size = stream.readinto(data.data)
        if size != file.size or _checksum(key, data) != file.checksum:
            raise DamagedPageFile(f"{file.name} is damaged")
        return data

    def remove(self, names: list[str]) -> None:
        """What cannot be removed now is tried again with the next call."""
        self._unwanted += names
        while self._unwanted:
            self._claim.unlink(self._unwanted[-1])
            self._unwanted.pop()

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._claim.clear()


class _DirectoryLock:
    """The lock on a folder of this user's. Files are reached through its descriptor, and never through a link."""

    def __init__(self, path: Path) -> None:
        self.path = path
        with contextlib.ExitStack() as stack:
            self._folder = os.open(path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
            stack.callback(os.close, self._folder)
            if os.fstat(self._folder).st_uid != os.getuid():
                raise PermissionError(f"{path} is another user's")

            lock = self.open(LOCK, os.O_RDWR | os.O_CREAT)
            stack.callback(os.close, lock)
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if os.fstat(lock).st_nlink == 0:
                raise FileNotFoundError(f"{path} has been removed")
            self._descriptors = stack.pop_all()

    def open(self, name: str, flags: int) -> int:
        return os.open(name, flags | os.O_NOFOLLOW, 0o600, dir_fd=self._folder)

    def unlink(self, name: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(name, dir_fd=self._folder)

    def clear(self) -> None:
        """Ends the claim. A folder that holds anything but pd's files stays."""
        with self._descriptors:
            names = [entry.name for entry in os.scandir(self._folder)]
            for name in (*filter(OWN_FILE.fullmatch, names), LOCK):
                self.unlink(name)
            self._folder = -1  # Its number may be given to another.
        self.path.rmdir()


def _claim_new(parent: Path) -> _DirectoryLock:
    for _ in range(CLAIMS):
        path = parent / f"pd-offload-{secrets.token_hex(8)}"
        path.mkdir(mode=0o700)
        with contextlib.suppress(FileNotFoundError, BlockingIOError):
            return _DirectoryLock(path)
    raise OSError("other processes keep removing this node's folder")


def _checksum(key: bytes, data: Bytes) -> bytes:
    checksum = xxhash.xxh3_128(key)
    checksum.update(data.data)
    return checksum.digest()

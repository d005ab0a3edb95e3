"""Checks Triton's compiled kernels when they are read from disk.

Triton keys a kernel by its source, its options and the compiler, but loads whatever bytes it then finds. Here each file
has a digest beside it, and a file that does not match its digest counts as missing, so Triton compiles it again.
"""

import contextlib
import hashlib
import json
from pathlib import Path

import triton
from triton.runtime.cache import FileCacheManager


class CheckedCacheManager(FileCacheManager):  # type: ignore[misc]
    """A Triton cache manager that stores a SHA-256 digest beside each file, and ignores a file that does not match."""

    def put(self, data: object, filename: str, binary: bool = True) -> str:
        content = data if isinstance(data, bytes) else str(data).encode()
        super().put(self._digest(filename, content), f"{filename}.sha256")
        path: str = super().put(content, filename)
        return path

    def get_file(self, filename: str) -> str | None:
        path = Path(self.cache_dir, filename)
        with contextlib.suppress(OSError):
            if Path(f"{path}.sha256").read_bytes() == self._digest(filename, path.read_bytes()):
                return str(path)
        return None

    def put_group(self, filename: str, group: dict[str, str]) -> str:
        return self.put(json.dumps(list(group)), f"{filename}.group")

    def get_group(self, filename: str) -> dict[str, str] | None:
        """Returns the paths of a kernel's files, if all of them are intact."""
        if (listing := self.get_file(f"{filename}.group")) is None:
            return None
        group = {}
        for name in json.loads(Path(listing).read_bytes()):
            if (path := self.get_file(name)) is None:
                return None
            group[name] = path
        return group

    def _digest(self, filename: str, content: bytes) -> bytes:
        """Hashes a file with its cache key and its name, so that another kernel's intact file does not pass for it."""
        return hashlib.sha256(f"{self.key}/{filename}\0".encode() + content).hexdigest().encode()


def check_cached_kernels(cache_dir: Path) -> None:
    """Makes Triton use a checked cache in pd's cache directory. Its default needs a writable home directory."""
    triton.knobs.cache.dir = str(cache_dir / "triton")
    triton.knobs.cache.manager_class = CheckedCacheManager

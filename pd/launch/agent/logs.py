"""Each member's log on its host: written within a bound, and followed through its rotations."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

MAX_LOG_BYTES = 16 * 2**20
"""For the file, and again for the one before it."""

MAX_LINE_BYTES = 16 * 2**10


def copy_to_log(source: BinaryIO, path: Path, max_bytes: int = MAX_LOG_BYTES) -> None:
    while line := source.readline(MAX_LINE_BYTES - 1):
        with contextlib.suppress(OSError):  # A full disk costs lines, and must not block the process that logs.
            if path.exists() and path.stat().st_size + len(line) >= max_bytes:
                path.replace(path.with_suffix(".log.1"))
            with path.open("ab") as log:
                log.write(line.removesuffix(b"\n") + b"\n")


class LogFollower:
    def __init__(self, folder: Path, past_bytes: int) -> None:
        self._folder = folder
        self._files = {path: path.open("rb") for path in sorted(folder.glob("*.log"))}
        for file in self._files.values():
            if (start := file.seek(0, os.SEEK_END) - past_bytes) > 0:
                file.seek(start - 1)
                file.readline()
            else:
                file.seek(0)

    def new_lines(self) -> Iterator[tuple[str, str]]:
        """Each with its member's name."""
        for path in sorted(self._folder.glob("*.log")):
            with contextlib.suppress(FileNotFoundError):  # It is being rotated.
                yield from ((path.stem, line.decode(errors="replace").rstrip()) for line in self._read(path))

    def _read(self, path: Path) -> Iterator[bytes]:
        if file := self._files.get(path):
            is_current = os.path.samestat(os.fstat(file.fileno()), path.stat())
            yield from file
            if is_current:
                return
            self._files.pop(path).close()
        self._files[path] = path.open("rb")
        yield from self._files[path]

"""Writes each member's log on its host within a bound, and follows the logs through their rotations."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

MAX_LOG_BYTES = 16 * 2**20
"""The size at which a log is rotated. One earlier file is kept."""

MAX_LINE_BYTES = 16 * 2**10


def copy_to_log(source: BinaryIO, path: Path, max_bytes: int = MAX_LOG_BYTES) -> None:
    """Appends lines to a log until the source ends. A line that is too long is split."""
    while line := source.readline(MAX_LINE_BYTES - 1):
        with contextlib.suppress(OSError):  # A full disk costs lines, and must not block the process that logs.
            if path.exists() and path.stat().st_size + len(line) >= max_bytes:
                path.replace(path.with_suffix(".log.1"))
            with path.open("ab") as log:
                log.write(line.removesuffix(b"\n") + b"\n")


class LogFollower:
    """Reads the lines that are added to a directory's logs, as `tail -F` does."""

    def __init__(self, directory: Path, past_bytes: int) -> None:
        """Starts at the first whole line within `past_bytes` of each log's end."""
        self._directory = directory
        self._files = {path: path.open("rb") for path in sorted(directory.glob("*.log"))}
        for file in self._files.values():
            start = file.seek(0, os.SEEK_END) - past_bytes
            if start > 0:
                file.seek(start - 1)
                file.readline()
            else:
                file.seek(0)

    def new_lines(self) -> Iterator[tuple[str, str]]:
        """Yields the member's name and the text of each line that was written since the last call."""
        for path in sorted(self._directory.glob("*.log")):
            with contextlib.suppress(FileNotFoundError):  # It is being rotated.
                yield from ((path.stem, line.decode(errors="replace").rstrip()) for line in self._read(path))

    def _read(self, path: Path) -> Iterator[bytes]:
        """Yields the rest of the open file, and then its successor if the log has been rotated."""
        if file := self._files.get(path):
            is_current = os.path.samestat(os.fstat(file.fileno()), path.stat())
            yield from file
            if is_current:
                return
            self._files.pop(path).close()
        self._files[path] = path.open("rb")
        yield from self._files[path]

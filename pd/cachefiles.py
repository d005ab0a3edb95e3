"""Small cache files that are checked when they are read.

A file is a checksum followed by a payload. The checksum also covers a key, which says what the payload was made from.
A file that is damaged, was written under another key or could have been written by another user reads as missing.
"""

import os
import tempfile
from pathlib import Path

import xxhash

from pd.folders import other_writers

_CHECKSUM_BYTES = 16


def read_checked(path: Path, key: str) -> bytes | None:
    """Returns the payload that was written under this key, or None."""
    try:
        with path.open("rb") as file:
            if other_writers(os.fstat(file.fileno())):
                return None
            checksum = file.read(_CHECKSUM_BYTES)
            payload = file.read()
    except OSError:
        return None
    return payload if checksum == _checksum(key, payload) else None


def write_checked(path: Path, key: str, payload: bytes) -> None:
    """Replaces the file in one step, so that a reader needs no lock."""
    descriptor, name = tempfile.mkstemp(dir=path.parent, suffix=".partial")
    partial = Path(name)
    try:
        with os.fdopen(descriptor, "wb") as file:
            file.write(_checksum(key, payload) + payload)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def _checksum(key: str, payload: bytes) -> bytes:
    return xxhash.xxh3_128_digest(xxhash.xxh3_128_digest(os.fsencode(key)) + payload)

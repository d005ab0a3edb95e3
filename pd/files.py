"""File access that several packages share: text files, the cache directory, and checksummed cache files.

Compiled code and the cluster secret are read from the cache directory, so no other user may be able to write to it.
"""

import contextlib
import grp
import json
import os
import pwd
import stat
import tempfile
from pathlib import Path
from typing import Any

import platformdirs
import xxhash

from pd.errors import StartupError

MAX_TEXT_BYTES = 256 * 2**20

_ROOT_UID = 0
_CHECKSUM_BYTES = 16


def read_text(path: Path) -> str:
    """Reads a UTF-8 file that a person may have edited, with or without a byte-order mark and with any line ends."""
    try:
        if path.stat().st_size > MAX_TEXT_BYTES:
            raise StartupError(f"{path} is larger than {MAX_TEXT_BYTES >> 20} MiB")
        text = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise StartupError(f"cannot read {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise _not_utf8(path, error.start) from error

    if "\0" in text[:2]:  # UTF-16 without a byte-order mark decodes as UTF-8, with a NUL beside each letter.
        raise _not_utf8(path, text.index("\0"))
    return text


def _not_utf8(path: Path, offset: int) -> StartupError:
    return StartupError(
        f"{path} is not UTF-8, at byte {offset}; if it is UTF-16 or in another encoding, save it as UTF-8"
    )


def read_json(path: Path) -> dict[str, Any]:
    """Reads a file that holds one JSON object."""
    try:
        value = json.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        raise StartupError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(value, dict):
        raise StartupError(f"{path} should hold a JSON object")
    return value


def is_writable(directory: Path) -> bool:
    """Creates the directory if it is missing, and returns whether this user can write to it."""
    try:
        directory.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError:
        return False
    return os.access(directory, os.W_OK | os.X_OK)


def cache_directory(chosen: Path | None = None) -> Path:
    """Returns the chosen directory, else the user's cache directory, else a temporary one. It must be private."""
    if chosen is not None:
        if not is_writable(chosen):
            raise StartupError(f"cannot write to the cache directory {chosen}; choose another with --cache-dir")
        _require_private(chosen)
        return chosen.absolute()

    directory = _user_directory() or _temporary_directory()
    _require_private(directory)
    with contextlib.suppress(OSError):  # A volume's root may belong to root.
        directory.chmod(0o700)
    return directory


def other_writers(status: os.stat_result) -> str | None:
    """Says who, besides this user and root, can write to a file or directory. Returns None if nobody can."""
    if status.st_uid not in (os.geteuid(), _ROOT_UID):
        return f"it belongs to user {status.st_uid}"
    if status.st_mode & stat.S_IWOTH:
        return "every user can write to it"
    if status.st_mode & stat.S_IWGRP and _is_shared_group(status.st_gid):
        return f"group {status.st_gid} can write to it"
    return None


def _is_shared_group(gid: int) -> bool:
    """Returns whether a group may include other users.

    Two kinds count as private: the user's own group, which a umask of 002 lets write, and a group without a name, such
    as the fsGroup that Kubernetes gives a pod.
    """
    try:
        group = grp.getgrgid(gid)
    except KeyError:
        return False
    own_names = {"root"}
    with contextlib.suppress(KeyError):
        own_names.add(pwd.getpwuid(os.geteuid()).pw_name)
    return not own_names.issuperset([group.gr_name, *group.gr_mem])


def _require_private(directory: Path) -> None:
    if cause := other_writers(directory.stat()):
        raise StartupError(
            f"the cache directory {directory} is not private: {cause}, and pd loads compiled code from it; "
            "name a new directory with --cache-dir, which pd then makes for this user alone"
        )


def _user_directory() -> Path | None:
    try:
        directory = platformdirs.user_cache_path("pd")
    except RuntimeError:  # This user has no home.
        return None
    return directory if directory.is_absolute() and is_writable(directory) else None


def _temporary_directory() -> Path:
    try:
        directory = Path(tempfile.gettempdir()) / f"pd-{os.getuid()}"
        directory.mkdir(mode=0o700, exist_ok=True)
    except OSError as error:
        raise StartupError("found no directory to write to; name one with --cache-dir") from error
    if directory.is_symlink():
        raise StartupError(
            f"the cache directory {directory} is not private: it is a link; name another with --cache-dir"
        )
    return directory


def read_checked(path: Path, key: str) -> bytes | None:
    """Returns the payload that `write_checked` stored under this key, or None.

    A file that is damaged, was written under another key or could have been written by another user reads as missing.
    """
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
    """Writes a small cache file: a checksum, followed by the payload.

    The checksum also covers the key, which says what the payload was made from. The file is replaced atomically, so a
    reader needs no lock.
    """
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

"""Finds the cache folder. Compiled code and the cluster secret are read from it, so no other user may write to it.

Reads the text files that people edit: settings, and a model's JSON and templates.

Small cache files that are checked when they are read.

A file is a checksum followed by a payload. The checksum also covers a key, which says what the payload was made from.
A file that is damaged, was written under another key or could have been written by another user reads as missing.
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

_ROOT = 0


def is_writable(folder: Path) -> bool:
    """Creates the folder if it is missing."""
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError:
        return False
    return os.access(folder, os.W_OK | os.X_OK)


def cache_directory(chosen: Path | None = None) -> Path:
    """Returns the chosen folder, else the user's cache folder, else a temporary one."""
    if chosen is not None:
        if not is_writable(chosen):
            raise StartupError(f"cannot write to the cache folder {chosen}; choose another with --cache-dir")
        _require_private(chosen)
        return chosen.absolute()

    folder = _user_folder() or _temporary_folder()
    _require_private(folder)
    with contextlib.suppress(OSError):  # A volume's root may belong to root.
        folder.chmod(0o700)
    return folder


def other_writers(status: os.stat_result) -> str | None:
    """Says who, besides this user and root, can write to a file or folder. Returns None if nobody can."""
    if status.st_uid not in (os.geteuid(), _ROOT):
        return f"it belongs to user {status.st_uid}"
    if status.st_mode & stat.S_IWOTH:
        return "every user can write to it"
    if status.st_mode & stat.S_IWGRP and _is_shared_group(status.st_gid):
        return f"group {status.st_gid} can write to it"
    return None


def _is_shared_group(gid: int) -> bool:
    """Says whether a group may hold other users.

    A umask of 002 lets the user's own group write. Kubernetes lets a pod's fsGroup write, which has no name.
    """
    try:
        group = grp.getgrgid(gid)
    except KeyError:
        return False
    own_names = {"root"}
    with contextlib.suppress(KeyError):
        own_names.add(pwd.getpwuid(os.geteuid()).pw_name)
    return not own_names.issuperset([group.gr_name, *group.gr_mem])


def _require_private(folder: Path) -> None:
    if cause := other_writers(folder.stat()):
        raise StartupError(
            f"the cache folder {folder} is not private: {cause}, and pd loads compiled code from it; "
            "name a new folder with --cache-dir, which pd then makes for this user alone"
        )


def _user_folder() -> Path | None:
    try:
        folder = platformdirs.user_cache_path("pd")
    except RuntimeError:  # This user has no home.
        return None
    return folder if folder.is_absolute() and is_writable(folder) else None


def _temporary_folder() -> Path:
    try:
        folder = Path(tempfile.gettempdir()) / f"pd-{os.getuid()}"
        folder.mkdir(mode=0o700, exist_ok=True)
    except OSError as error:
        raise StartupError("found no folder to write to; name one with --cache-dir") from error
    if folder.is_symlink():
        raise StartupError(f"the cache folder {folder} is not private: it is a link; name another with --cache-dir")
    return folder


MAX_TEXT_BYTES = 256 * 2**20


def read_text(path: Path) -> str:
    """UTF-8 or UTF-16, with or without a byte-order mark, and with any line ends."""
    try:
        if path.stat().st_size > MAX_TEXT_BYTES:
            raise StartupError(f"{path} is larger than {MAX_TEXT_BYTES >> 20} MiB")
        data = path.read_bytes()
        encoding = "utf-16" if data.startswith((b"\xff\xfe", b"\xfe\xff")) else "utf-8-sig"
        return data.decode(encoding).replace("\r\n", "\n").replace("\r", "\n")
    except OSError as error:
        raise StartupError(f"cannot read {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise StartupError(f"{path} is not UTF-8, at byte {error.start}; save it as UTF-8") from error


def read_json(path: Path) -> dict[str, Any]:
    try:
        value = json.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        raise StartupError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(value, dict):
        raise StartupError(f"{path} should hold a JSON object")
    return value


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

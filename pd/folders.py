"""Finds the cache folder. Compiled code and the cluster secret are read from it, so no other user may write to it."""

import contextlib
import grp
import os
import pwd
import stat
import tempfile
from pathlib import Path

import platformdirs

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

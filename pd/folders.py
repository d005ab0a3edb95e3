"""Where compiled kernels and packed weights are kept between runs."""

import os
import stat
import tempfile
from pathlib import Path

import platformdirs

from pd.errors import StartupError


def is_writable(folder: Path) -> bool:
    """Creates the folder if it is missing."""
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError:
        return False
    return os.access(folder, os.W_OK | os.X_OK)


def cache_folder(chosen: Path | None = None) -> Path:
    """The chosen folder, else the user's cache folder, else a private temporary one."""
    if chosen is not None:
        if not is_writable(chosen):
            raise StartupError(f"cannot write to the cache folder {chosen}; choose another with --cache-dir")
        return chosen.absolute()

    try:
        usual = platformdirs.user_cache_path("pd")
        if usual.is_absolute() and is_writable(usual):
            return usual
    except RuntimeError:  # This user has no home.
        pass
    return _private_temporary_folder()


def _private_temporary_folder() -> Path:
    try:
        folder = Path(tempfile.gettempdir()) / f"pd-{os.getuid()}"
        folder.mkdir(mode=0o700, exist_ok=True)
        status = folder.lstat()
    except OSError as error:
        raise StartupError("found no folder to write to; name one with --cache-dir") from error

    # Machine code is loaded from here, so nobody else may have made the folder or be able to fill it.
    if not stat.S_ISDIR(status.st_mode) or status.st_uid != os.getuid() or status.st_mode & 0o022:
        raise StartupError(f"{folder} is not private to this user; name another folder with --cache-dir")
    return folder

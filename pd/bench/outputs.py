"""Files to write: checked before the run, and never left half written."""

import os
import tempfile
from pathlib import Path

from pd.errors import StartupError


def check_output(path: Path, *, overwrite: bool) -> None:
    try:
        if path.exists() and not path.is_file():
            raise StartupError(f"{path} is not a plain file; give a file's name")
        if path.exists() and not overwrite:
            raise StartupError(f"{path} exists; choose another name, or add --overwrite")
        tempfile.TemporaryFile(dir=path.resolve().parent).close()
    except OSError as error:
        raise StartupError(f"cannot write {path}: {error.strerror}") from error


class OutputFile:
    """If the file cannot be written after all, one in the temporary folder takes its place."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.trouble = ""

    def write(self, data: bytes) -> None:
        try:
            _replace(self.path.resolve(), data)
        except OSError as error:
            self.trouble = f"cannot write {self.path}: {error.strerror}"
            try:
                with tempfile.NamedTemporaryFile(prefix="pd-bench-", suffix=self.path.suffix, delete=False) as spare:
                    spare.write(data)
            except OSError as second:
                raise StartupError(f"{self.trouble}, nor a temporary file: {second.strerror}") from second
            self.path = Path(spare.name)


def _replace(path: Path, data: bytes) -> None:
    draft = path.with_name(f".pd-bench-{os.getpid()}")
    try:
        draft.write_bytes(data)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)

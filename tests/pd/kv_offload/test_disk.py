import errno
import os
import resource
import shutil
import stat

import numpy as np
import pytest

from pd.kv_offload.disk import DamagedPageFile, DiskDirectory

DATA = np.arange(5000).astype(np.uint8)


@pytest.fixture
def directory(tmp_path):
    made = DiskDirectory(tmp_path / "pages")
    yield made
    made.close()


def test_only_the_user_can_reach_the_files_and_closing_leaves_none(tmp_path):
    directory = DiskDirectory(tmp_path / "pages")
    file = directory.write(b"key", DATA)
    assert (directory.read(b"key", file) == DATA).all()
    paths = [tmp_path / "pages", directory.path, directory.path / file.name]
    assert [stat.S_IMODE(path.stat().st_mode) for path in paths] == [0o700, 0o700, 0o600]

    directory.close()
    assert list((tmp_path / "pages").iterdir()) == []


def test_a_file_does_not_serve_another_key(directory):
    with pytest.raises(DamagedPageFile):
        directory.read(b"other", directory.write(b"key", DATA))


def test_a_start_removes_dead_nodes_files_and_nothing_else(directory, tmp_path):
    file, parent = directory.write(b"key", DATA), directory.path.parent
    dead, mixed, link = (parent / f"pd-offload-{16 * digit}" for digit in "012")
    others = [parent / "pd-offload-notes", tmp_path / "linked"]
    for copy in (dead, mixed, *others):
        shutil.copytree(directory.path, copy)
    (mixed / "notes.txt").touch()
    link.symlink_to(others[1])

    DiskDirectory(parent).close()
    assert not dead.exists()
    assert [path.name for path in mixed.iterdir()] == ["notes.txt"]
    assert all((path / file.name).exists() for path in others)
    assert (directory.read(b"key", file) == DATA).all()


def test_a_write_that_is_cut_short_leaves_no_file(directory):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
    try:
        with pytest.raises(OSError, match="too large"):
            directory.write(b"key", DATA)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert list(directory.path.glob("*.kv")) == []


def test_nothing_is_written_while_an_old_file_cannot_be_removed(directory):
    def refuse(*_, **__):
        raise OSError(errno.EIO, "Input/output error")

    old = directory.write(b"old", DATA)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "unlink", refuse)
        with pytest.raises(OSError, match="Input/output"):
            directory.remove([old.name])
        with pytest.raises(OSError, match="Input/output"):
            directory.write(b"new", DATA)

    new = directory.write(b"new", DATA)
    assert [path.name for path in directory.path.glob("*.kv")] == [new.name]


def test_another_nodes_page_never_serves_under_the_same_key(directory):
    """That node may have other weights or other arithmetic."""
    other = DiskDirectory(directory.path.parent)
    own, theirs = directory.write(b"key", DATA), other.write(b"key", DATA + 1)
    shutil.copy(other.path / theirs.name, directory.path / own.name)
    with pytest.raises(DamagedPageFile):
        directory.read(b"key", own)
    other.close()

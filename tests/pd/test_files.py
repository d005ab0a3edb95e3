import grp
import os
import stat

import pytest

from pd.config.settings import RouterSettings
from pd.errors import StartupError
from pd.files import cache_directory, read_checked, write_checked
from pd.runtime.secret import load_secrets


@pytest.fixture
def usual(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    return tmp_path / "pd"


def test_the_usual_directory_is_made_private(usual):
    usual.mkdir(mode=0o755)
    assert stat.S_IMODE(cache_directory().stat().st_mode) == 0o700


@pytest.mark.parametrize("mode", [0o777, 0o1777])
@pytest.mark.parametrize("is_chosen", [False, True])
def test_a_directory_that_every_user_can_write_to_is_refused(usual, is_chosen, mode):
    usual.mkdir()
    usual.chmod(mode)
    with pytest.raises(StartupError, match=f"{usual} is not private: every user can write to it.*--cache-dir"):
        cache_directory(usual if is_chosen else None)


def test_a_directory_of_another_user_is_refused(usual, monkeypatch):
    usual.mkdir()
    if os.geteuid() == 0:
        os.chown(usual, 4242, -1)
    else:
        monkeypatch.setattr("os.geteuid", lambda: os.getuid() + 1)
    with pytest.raises(StartupError, match=f"it belongs to user {usual.stat().st_uid}"):
        cache_directory()


def test_a_directory_that_a_group_of_other_users_can_write_to_is_refused(usual, monkeypatch):
    usual.mkdir()
    usual.chmod(0o770)
    monkeypatch.setattr("grp.getgrgid", lambda gid: grp.struct_group(("users", "x", gid, [])))
    with pytest.raises(StartupError, match=f"group {usual.stat().st_gid} can write to it"):
        cache_directory()


def test_a_kubernetes_volume_is_accepted(usual, monkeypatch):
    """An emptyDir is open to all. On a volume that is mounted again, the pod's fsGroup may write to everything."""
    usual.parent.chmod(0o2777)
    assert cache_directory() == usual
    usual.chmod(0o2770)
    monkeypatch.setattr("grp.getgrgid", {}.__getitem__)
    assert cache_directory() == usual


def test_a_temporary_cache_that_others_can_write_to_is_refused(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", "/dev/null/nowhere")
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    tmp_path.chmod(0o1777)
    directory = cache_directory()
    assert directory.parent == tmp_path
    directory.chmod(0o777)
    with pytest.raises(StartupError, match="is not private"):
        cache_directory()


def test_a_kept_secret_that_others_can_write_to_is_refused(tmp_path):
    settings = RouterSettings(cache_dir=tmp_path)
    load_secrets(settings, [])
    (tmp_path / "secret").chmod(0o666)
    with pytest.raises(StartupError, match=r"secret .* is not private"):
        load_secrets(settings, [])


def test_a_cache_file_is_missing_if_any_byte_or_its_key_differs_or_others_can_write_to_it(tmp_path):
    path = tmp_path / "file"
    write_checked(path, "key", b"payload")
    intact = path.read_bytes()
    assert read_checked(path, "key") == b"payload"
    assert read_checked(path, "other key") is None

    for place in range(len(intact)):
        for damaged in (intact[:place], intact[:place] + bytes([intact[place] ^ 1]) + intact[place + 1 :]):
            path.write_bytes(damaged)
            assert read_checked(path, "key") is None

    path.write_bytes(intact)
    path.chmod(0o666)
    assert read_checked(path, "key") is None

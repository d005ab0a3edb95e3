import stat

import pytest

from pd.config.loading import load_settings
from pd.config.settings import RouterSettings
from pd.errors import StartupError
from pd.runtime.secret import load_secrets

FIRST, SECOND = "a" * 32, "b" * 32


@pytest.fixture
def file(tmp_path):
    return tmp_path / "cluster.secret"


def test_on_loopback_a_user_has_one_private_secret_of_their_own(tmp_path):
    here, elsewhere = (RouterSettings(cache_dir=tmp_path / name) for name in ("here", "elsewhere"))
    [secret] = load_secrets(here, ["127.0.0.1", "127.8.8.8", "localhost"])
    assert load_secrets(here, []) == (secret,) != load_secrets(elsewhere, [])
    assert [stat.S_IMODE(path.stat().st_mode) for path in (tmp_path / "here").iterdir()] == [0o600]


@pytest.mark.parametrize("host", ["0.0.0.0", "*", "192.0.2.1", "router.example"])
def test_any_other_address_needs_a_given_secret(host, monkeypatch):
    with pytest.raises(StartupError, match="needs a secret"):
        load_secrets(RouterSettings(), ["127.0.0.1", host])
    monkeypatch.setenv("PD_SECRET", FIRST)
    assert load_secrets(RouterSettings(), [host]) == (FIRST,)


def test_a_file_in_utf_16_is_refused_with_the_remedy(file):
    file.write_text(FIRST, "utf-16")
    with pytest.raises(StartupError, match=r"is not UTF-8.*save it as UTF-8"):
        load_secrets(RouterSettings(secret_file=file), [])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_a_file_beats_the_variable_and_reads_the_same_however_it_was_saved(file, encoding, monkeypatch):
    monkeypatch.setenv("PD_SECRET", "c" * 32)
    file.write_text(f" {FIRST}\r\n\r\n{SECOND}", encoding)
    assert load_secrets(RouterSettings(secret_file=file), []) == (FIRST, SECOND)


@pytest.mark.parametrize(
    ("text", "cause"), [("", "0 words"), (f"{FIRST} " * 3, "3 words"), ("aaaa", "shorter than 16")]
)
def test_a_bad_file_is_named_and_its_text_is_not(file, text, cause):
    file.write_text(text)
    with pytest.raises(StartupError, match=cause) as caught:
        load_secrets(RouterSettings(secret_file=file), [])
    assert "aaaa" not in str(caught.value)


def test_a_settings_file_cannot_hold_the_secret(file):
    file.write_text(f'secret = "{FIRST}"')
    with pytest.raises(StartupError, match="should not hold the secret"):
        load_settings(RouterSettings, {}, file)


def test_a_path_may_start_at_the_home_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    settings = RouterSettings(secret_file="~/a", cache_dir="~/b")
    assert (settings.secret_file, settings.cache_dir) == (tmp_path / "a", tmp_path / "b")

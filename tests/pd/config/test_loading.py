import os
import re
from pathlib import Path

import pytest

from pd.cli.main import parse_command
from pd.config.loading import as_variables, load_settings
from pd.config.settings import ALL_FIELDS, NodeSettings, RouterSettings, ServeSettings, flag
from pd.errors import StartupError

FILE = 'model = "some/model"\nport = 9000\nkv_tokens = 4096\nqueue-timeout = 2.5\nrouter = "localhost:1"\n'


@pytest.fixture
def file(tmp_path):
    return tmp_path / "pd.toml"


def test_a_flag_beats_a_variable_which_beats_the_file(file, monkeypatch):
    file.write_text("prefill = 1\ndecode = 1\nthreads = 1")
    monkeypatch.setenv("PD_PREFILL", "2")
    monkeypatch.setenv("PD_DECODE", "2")
    settings = load_settings(ServeSettings, {"prefill": "3"}, file)
    assert (settings.prefill, settings.decode, settings.threads, settings.port) == (3, 2, 1, 8000)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_a_file_reads_the_same_however_it_was_saved(file, encoding, newline):
    file.write_text(FILE, encoding, newline=newline)
    settings = load_settings(ServeSettings, {}, file)
    assert (settings.model, settings.port, settings.kv_tokens, settings.queue_timeout) == (
        "some/model",
        9000,
        4096,
        2.5,
    )


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "utf-16-be"])
def test_a_file_in_utf_16_is_refused_with_the_cause_and_the_remedy(file, encoding):
    file.write_text(FILE, encoding)
    with pytest.raises(StartupError, match=r"pd\.toml is not UTF-8.*UTF-16.*save it as UTF-8"):
        load_settings(ServeSettings, {}, file)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("kv_token = 1", "unknown key 'kv_token'; the nearest is 'kv_tokens'"),
        ("port = 70000", r"port in .*pd.toml is 70000, but .* 65535"),
        ("threads = true", "threads in .* is True"),
        ("queue_timeout = nan", "queue_timeout in .* finite"),
        ("kv_tokens = 32\nkv-tokens = 64", "sets kv_tokens twice"),
        ("port = ", "not valid TOML.*"),
    ],
)
def test_a_bad_file_is_named_with_its_key(file, text, message):
    file.write_text(text)
    with pytest.raises(StartupError, match=message):
        load_settings(ServeSettings, {}, file)


def test_a_bad_value_is_named_by_where_it_came_from(monkeypatch):
    with pytest.raises(StartupError, match="--router is 'nowhere', but it should be HOST:PORT"):
        load_settings(NodeSettings, {"router": "nowhere"})
    monkeypatch.setenv("PD_DTYPE", "half")
    with pytest.raises(StartupError, match=r"PD_DTYPE is 'half', but .*'bfloat16'"):
        load_settings(NodeSettings, {})


def test_what_kubernetes_sets_for_a_service_named_like_a_port_is_no_setting(file, monkeypatch):
    file.write_text("port = 9000")
    for name in ("PD_PORT", "PD_CONTROL_PORT"):
        monkeypatch.setenv(name, "tcp://10.96.0.7:8000")
    settings = load_settings(RouterSettings, {}, file)
    assert (settings.port, settings.control_port) == (9000, 8001)


def test_a_child_gets_exactly_its_parents_settings(monkeypatch):
    settings = NodeSettings(model="a folder/with 'quotes'", kv_tokens=64)
    monkeypatch.setenv("PD_THREADS", "9")
    for name, value in as_variables(NodeSettings, settings.model_dump()).items():
        monkeypatch.setenv(name, value)
    assert load_settings(NodeSettings, {}) == settings


def test_a_node_can_tell_its_defaults_from_what_its_command_was_given(monkeypatch):
    """A GPU has other defaults."""
    started = {}
    monkeypatch.setattr(os, "execve", lambda program, arguments, environment: started.update(environment))
    command, settings = parse_command(["decode", "--max-sequences", "64"])
    command.run(settings)
    assert (started["PD_MAX_SEQUENCES"], started["PD_CHUNK_TOKENS"]) == ("64", "")


def test_the_settings_page_lists_every_flag():
    page = Path(__file__).parents[3].joinpath("docs/reference/settings.md").read_text()
    assert set(re.findall(r"^\| `(--[\w-]+)` \|", page, re.MULTILINE)) == set(map(flag, ALL_FIELDS))


def test_an_allowed_host_is_no_url():
    assert RouterSettings(allowed_hosts="a.example:8443,[::2],*").allowed_hosts == ("a.example:8443", "[::2]", "*")
    with pytest.raises(StartupError, match=r"--allowed-hosts is 'https://a\.example', but .* with no scheme"):
        load_settings(RouterSettings, {"allowed_hosts": "https://a.example"})

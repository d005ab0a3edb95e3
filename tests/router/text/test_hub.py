"""A model on the Hub has the prompts that its directory has, and only a 404 says that a file is missing."""

import shutil

import pytest
from huggingface_hub import constants, hf_hub_download, snapshot_download

from pd.checkpoint.files import ModelFiles
from pd.config.settings import RoutingSettings
from pd.errors import StartupError
from router.query import Chat, ConversationMessage, Tool
from router.text.model import ModelTokenizer
from tests.support.hub import hub
from tests.support.layouts import write_layout

MODEL = "test/tiny"
CHAT = Chat((ConversationMessage("user", "Hi"),))
TOOL_CHAT = Chat(CHAT.messages, (Tool("now"),))
FILES = {
    "special_tokens_map.json": {"eos_token": "<x>"},
    "added_tokens.json": {"<y>": 600, "<x>": 601},
    "generation_config.json": {"eos_token_id": 7},
    "chat_template.jinja": "plain{{ eos_token }}",
    "additional_chat_templates/tool_use.jinja": "{{ tools | length }} tool",
}


@pytest.fixture
def server(tmp_path, monkeypatch):
    with hub(write_layout(tmp_path / "model", files=FILES), tmp_path / "hf") as server:
        endpoint = server.variables["HF_ENDPOINT"]
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", endpoint + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hf"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        yield server


@pytest.fixture
def load(server, cache):
    return lambda: ModelTokenizer(ModelFiles(MODEL, cache), RoutingSettings())


def is_whole(model):
    return (model.render(CHAT), model.render(TOOL_CHAT), model.stop_tokens) == ("plain<x>", "1 tool", (7, 601))


def fetch(*names):
    """As another program would, which leaves no record of the other files."""
    for name in ("config.json", "tokenizer.json", *names):
        hf_hub_download(MODEL, name)


def disconnect(server):
    server.shutdown()
    server.server_close()


@pytest.mark.parametrize("is_mirror", [False, True], ids=["hub", "mirror with bare 404s"])
@pytest.mark.parametrize("is_partly_cached", [False, True])
def test_every_file_is_fetched_and_the_next_start_asks_nothing(server, load, is_mirror, is_partly_cached):
    server.is_mirror = is_mirror
    if is_partly_cached:
        fetch("tokenizer_config.json")
    assert is_whole(load())
    server.asked.clear()
    assert is_whole(load())
    assert server.asked == []


@pytest.mark.parametrize(
    ("name", "status", "headers"),
    [
        *((name, 503, {}) for name in FILES),
        ("chat_template.jinja", 429, {}),
        ("chat_template.jinja", 403, {"X-Error-Code": "GatedRepo"}),
        ("chat_template.jinja", 404, {"X-Error-Code": "RepoNotFound"}),
    ],
)
def test_an_error_is_not_taken_for_absence_nor_remembered(server, load, name, status, headers):
    fetch("tokenizer_config.json")
    server.failures[name] = status, headers
    with pytest.raises(StartupError, match=f"{name} of the model test/tiny is not cached.*{status}"):
        load()
    server.failures.clear()
    assert is_whole(load())


def test_a_cache_without_records_starts_without_a_network(server, load):
    fetch("tokenizer_config.json", *FILES)
    disconnect(server)
    assert is_whole(load())


def test_a_cache_without_the_tokenizer_config_does_not_start_offline(load, monkeypatch):
    fetch()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(StartupError, match=r"tokenizer_config\.json of the model test/tiny is not cached"):
        load()


def test_a_whole_download_needs_no_request_to_the_hub(server, load):
    snapshot_download(MODEL, endpoint=constants.ENDPOINT)
    server.asked.clear()
    assert is_whole(load())
    assert server.asked == []


def test_a_file_that_a_download_left_out_is_missed_offline(load, monkeypatch):
    snapshot_download(MODEL, endpoint=constants.ENDPOINT, allow_patterns="*.json")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(StartupError, match=r"chat_template\.jinja of the model test/tiny is not cached"):
        load()


def test_a_read_only_cache_starts_only_if_it_lacks_nothing(server, load, monkeypatch):
    fetch("tokenizer_config.json", *(name for name in FILES if "tool_use" not in name))
    monkeypatch.setattr("pd.checkpoint.files.is_writable", lambda directory: False)
    with pytest.raises(StartupError, match=r"tool_use\.jinja of test/tiny is not in .* cannot be written"):
        load()
    shutil.rmtree(server.directory / "additional_chat_templates")
    assert load().render(CHAT) == "plain<x>"


@pytest.mark.parametrize("name", ["tokenizer.json", "model.safetensors.index.json", "shard.safetensors"])
def test_a_needed_file_that_a_mirror_lacked_is_asked_for_again(server, cache, name):
    (server.directory / "model.safetensors.index.json").write_text('{"weight_map": {"a": "shard.safetensors"}}')
    (server.directory / "shard.safetensors").write_text("weights")

    def fetch_needed():
        files = ModelFiles(MODEL, cache)
        return [path.name for path in (files.tokenizer(), *files.weights())]

    server.is_mirror = True
    server.failures[name] = 404, {}
    with pytest.raises(StartupError, match="the model test/tiny has no"):
        fetch_needed()
    server.failures.clear()
    assert fetch_needed() == ["tokenizer.json", "shard.safetensors"]

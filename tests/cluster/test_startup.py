"""Starting and stopping: from the Hub or its cache, by parts, and with bad input."""

import json
import shlex
import shutil
import signal
import socket
import subprocess
from pathlib import Path

import psutil
import pytest

from tests.support.checkpoints import random_prompt, save_tiny_llama
from tests.support.hub import hub
from tests.support.processes import PD, Process, error_line, fetch, free_port, node, router, serve, wait_until


@pytest.fixture
def mock_hub(tiny, tmp_path):
    with hub(tiny, tmp_path / "hf") as server:
        yield server


@pytest.fixture
def copy(tiny, tmp_path):
    return shutil.copytree(tiny, tmp_path / "model")


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_a_router_fetches_no_weights_and_a_cached_model_needs_no_hub(mock_hub):
    options = {"env": mock_hub.variables}
    with Process([PD, "router", "test/tiny", "--port", 0, "--control-port", 0], **options) as process:
        process.expect("listening on")
    assert any("tokenizer.json" in path for path in mock_hub.asked)
    assert not any("safetensors" in path for path in mock_hub.asked)

    with serve("test/tiny", options=options, prefill=0) as cluster:
        first = cluster.complete([1, 2, 3])
    mock_hub.asked.clear()
    with serve("test/tiny", options=options, prefill=0) as cluster:
        assert cluster.complete([1, 2, 3]) == first
    assert mock_hub.asked == []


def test_a_revision_is_fetched_by_its_name_and_a_directory_has_none(mock_hub, tiny):
    command = [PD, "router", "test/tiny", "--revision", "v2", "--port", 0, "--control-port", 0]
    with Process(command, env=mock_hub.variables) as process:
        process.expect("listening on")
    assert "/test/tiny/resolve/v2/config.json" in mock_hub.asked
    assert not any("/main/" in path for path in mock_hub.asked)
    assert "has no revision v2" in error_line("serve", tiny, "--revision", "v2")


def test_a_cache_that_another_program_filled_in_part_is_completed(mock_hub):
    download = [Path(PD).with_name("hf"), "download", "test/tiny"]
    for name in ("config.json", "tokenizer.json"):
        subprocess.run([*download, name], env=mock_hub.variables, check=True)
    with serve("test/tiny", options={"env": mock_hub.variables}, prefill=0) as cluster:
        body = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1}
        assert fetch(f"{cluster.url}/v1/chat/completions", body)[0] == 200


@pytest.mark.parametrize("is_mirror", [False, True], ids=["hub", "mirror with bare 404s"])
def test_an_optional_file_may_be_missing_and_a_model_may_not(mock_hub, copy, is_mirror):
    (copy / "generation_config.json").unlink()
    mock_hub.directory = copy
    mock_hub.is_mirror = is_mirror
    with Process([PD, "router", "test/tiny", "--port", 0, "--control-port", 0], env=mock_hub.variables) as process:
        process.expect("listening on")
    assert "test/unknown is neither a directory nor on" in error_line("serve", "test/unknown", env=mock_hub.variables)


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGKILL], ids=["Ctrl-C", "kill -9"])
def test_start_up_ends_with_a_curl_line_and_stopping_leaves_nothing(tiny, stop):
    shared_memory = set(Path("/dev/shm").glob("*"))
    with serve(tiny, local_prefill_below=0) as cluster:
        _, url, *_, body = shlex.split(cluster.process.expect(r"curl .*\n")[0])
        assert fetch(url, body.encode())[0] == 200

        children = psutil.Process(cluster.process.popen.pid).children(recursive=True)
        assert len(children) == 3
        cluster.process.popen.send_signal(stop)
        wait_until(lambda: all(map(has_ended, children)))
    assert set(Path("/dev/shm").glob("*")) <= shared_memory


def test_parts_start_in_any_order_and_a_node_with_other_weights_is_refused(tiny, tmp_path):
    control = f"127.0.0.1:{free_port()}"
    with node("prefill", tiny, control) as prefill, router(tiny, control_port=control.split(":")[1]) as cluster:
        prefill.expect("ready")
        assert fetch(f"{cluster.url}/health")[0] == 503

        with node("decode", save_tiny_llama(tmp_path, seed=1), control) as mismatched:
            mismatched.expect("pd: error: .* it has other weights")
            assert mismatched.popen.wait(30) == 1

        with node("decode", tiny, control) as decode:
            decode.expect("ready")
            assert len(cluster.complete(random_prompt(100))) == 8
            wait_until(lambda: cluster.total("kv_bytes_received"))


@pytest.mark.parametrize(
    ("model", "words"),
    [
        ("test/gated", "is gated"),
        ("./nowhere", "not a directory"),
        ("~nobody-at-all/x", "not a directory"),
        ("x" * 300, "neither"),
    ],
)
def test_a_model_that_cannot_be_had_is_one_line(mock_hub, model, words):
    line = error_line("serve", model, env=mock_hub.variables)
    assert model in line
    assert words in line


def test_a_hub_that_does_not_answer_is_one_line(mock_hub):
    variables = mock_hub.variables | {"HF_ENDPOINT": f"http://127.0.0.1:{free_port()}"}
    assert "is not cached" in error_line("serve", "test/tiny", env=variables)


def test_an_unknown_architecture_is_one_line(copy):
    (copy / "config.json").write_text(json.dumps({"model_type": "mamba"}))
    assert "'mamba' is not supported" in error_line("serve", copy)


def test_a_cut_off_weights_file_is_one_line(copy):
    shard = max(copy.glob("*.safetensors"))
    shard.write_bytes(shard.read_bytes()[:-100])
    assert f"{shard} is cut off" in error_line("serve", copy, "--port", 0)


def test_a_taken_port_is_one_line(tiny):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert f"port {port} on 127.0.0.1 is already in use" in error_line("serve", tiny, "--port", port)
        assert "--control-port" in error_line("router", tiny, "--port", 0, "--control-port", port)


def test_too_little_memory_is_one_line(tiny):
    assert "too little memory" in error_line("serve", tiny, "--kv-tokens", 10**12)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("serve --resident-tokens 512", "--resident-tokens needs --offload"),
        (
            "serve --prefill 0 --compress-above 999 --compress-model m",
            "--compress-above has no effect with --prefill 0",
        ),
        ("decode --speculate draft", "--speculate draft needs --draft-model"),
        ("prefill --engine vllm --kv-tokens 512", "--kv-tokens has no effect with --engine vllm"),
        ("prefill --vllm-python python", "--vllm-python needs --engine vllm"),
        ("prefill -- --enforce-eager", "--vllm-flags needs --engine vllm"),
        ("prefill --engine vllm --offload-host-gib 2", "--offload-host-gib needs --offload"),
    ],
)
def test_a_setting_that_would_be_ignored_is_one_line(tiny, arguments, cause):
    command, *rest = arguments.split()
    assert cause in error_line(command, tiny, *rest)


def test_a_bad_flag_and_a_missing_router_are_one_line():
    assert "--dtype is 'int3'" in error_line("serve", "--dtype", "int3")
    assert "--colour; see `pd serve --help`" in error_line("serve", "--colour")
    assert "no router answers" in error_line("status", f"127.0.0.1:{free_port()}")

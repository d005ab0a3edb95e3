import subprocess
import sys

import pytest

from pd.cli.main import parse_command
from pd.config.settings import NodeSettings
from pd.errors import StartupError
from pd.models.registry import parse_config
from prefill_node.vllm.compatibility import check_vllm_model, check_vllm_settings
from prefill_node.vllm.environment import VllmEnvironment
from prefill_node.vllm.plugin.compatibility import rejection_reason
from tests.support import standin
from tests.support.families import _COMMON, FAMILIES


def test_flags_after_two_dashes_are_vllms_word_for_word():
    theirs = ["--dtype", "half", "--hf-overrides", '{"a": "it\'s"}', "--", "$HOME"]
    _, settings = parse_command(["prefill", "--engine", "vllm", "some/model", "--", *theirs])
    assert (settings.model, settings.engine, settings.dtype) == ("some/model", "vllm", "auto")
    echoed = subprocess.run(["sh", "-c", f"printf '%s\\n' {settings.vllm_flags}"], capture_output=True, text=True)
    assert echoed.stdout.splitlines() == theirs


def test_a_decode_node_cannot_be_vllm(capsys):
    with pytest.raises(SystemExit):
        parse_command(["decode", "--engine", "vllm"])
    assert "only a prefill node" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("settings", "flags", "cause"),
    [
        ({"speculate": "mtp"}, [], "--speculate mtp is not built"),
        ({"offload": True}, [], "--offload is not built"),
        ({"compress_above": 512}, [], "--compress-above is not built"),
        ({"kv_cache_dtype": "fp8"}, [], "--kv-cache-dtype is not built"),
        ({"quantize": "int8"}, [], "--quantize is not built"),
        ({"prefill_tp": 2}, [], "give vLLM its --tensor-parallel-size"),
        ({}, ["--kv_transfer_config.kv_role=kv_both"], "cannot be given '--kv-transfer-config"),
        ({}, ["--enforce-eager", "--api-key=hidden"], "cannot be given '--api-key':"),
    ],
)
def test_a_setting_that_cannot_be_honoured_is_refused_by_name(settings, flags, cause):
    check_vllm_settings(NodeSettings(speculate="ngram"), ["--enforce-eager"])
    with pytest.raises(StartupError, match=cause):
        check_vllm_settings(NodeSettings(**settings), flags)


def test_vllms_own_file_of_flags_is_held_to_the_same(tmp_path):
    (file := tmp_path / "team.yaml").write_text("block-size: 32\ncompilation-config:\n  port: 1\n")
    check_vllm_settings(NodeSettings(), ["--config", str(file)])
    file.write_text("block-size: 32\nssl_keyfile: key.pem\n")
    with pytest.raises(StartupError, match="cannot be given '--ssl-keyfile'"):
        check_vllm_settings(NodeSettings(), [f"--config={file}"])


@pytest.mark.parametrize(
    ("family", "change", "cause"),
    [
        ("qwen3_5", {}, "recurrent state"),
        ("deepseek_v32", {}, "an indexer"),
        ("deepseek_v3", {"rope_interleave": False}, "rope_interleave"),
    ],
)
def test_a_cache_that_is_not_converted_is_refused_by_name(family, change, cause):
    with pytest.raises(StartupError, match=cause):
        check_vllm_model(parse_config(_COMMON | FAMILIES[family] | {"model_type": family} | change))


@pytest.mark.parametrize(
    ("part", "name", "value", "cause"),
    [
        ("parallel_config", "pipeline_parallel_size", 2, "--pipeline-parallel-size is 2"),
        ("parallel_config", "decode_context_parallel_size", 2, "--decode-context-parallel-size is 2"),
        ("parallel_config", "distributed_executor_backend", "ray", "is ray"),
        ("cache_config", "cache_dtype", "fp8_e4m3", "--kv-cache-dtype is fp8_e4m3"),
        ("load_config", "load_format", "dummy", "other weights"),
        ("model_config", "model", "/another", "other weights: those of /another"),
        ("model_config", "hf_overrides", {"rope_parameters": {"rope_type": "yarn"}}, "--hf-overrides"),
        ("model_config", "hf_config_path", "/another", "--hf-config-path"),
        ("model_config", "quantization", "fp8", "--quantization fp8"),
        (None, "lora_config", object(), "--enable-lora"),
        (None, "speculative_config", object(), "--speculative-config"),
    ],
)
def test_the_connector_names_a_setting_of_vllm_that_does_not_fit(part, name, value, cause):
    config = standin.vllm_config("/model")
    assert rejection_reason(config, "/model") is None
    setattr(getattr(config, part) if part else config, name, value)
    assert cause in rejection_reason(config, "/model")


@pytest.mark.parametrize(("version", "cause"), [("0.33.1", "has vLLM '0.33.1', and pd knows 0.32"), (None, "no vLLM")])
def test_an_unknown_or_missing_vllm_is_refused(tmp_path, monkeypatch, version, cause):
    if version:
        monkeypatch.setenv("PYTHONPATH", standin.install(tmp_path / "site", version)["PYTHONPATH"])
    with pytest.raises(StartupError, match=cause):
        VllmEnvironment(sys.executable, tmp_path)


def test_a_python_that_is_not_there_is_named(tmp_path):
    with pytest.raises(StartupError, match=r"nowhere/python, cannot be run: No such file"):
        VllmEnvironment(tmp_path / "nowhere/python", tmp_path)

"""Each model here has no weights, so a check that came after their download or loading would give another error."""

import shutil

import pytest

from pd.checkpoint.files import ModelFiles
from pd.config.settings import NodeSettings
from pd.errors import StartupError
from pd.models.registry import parse_config
from pd.node.preflight import check_features
from pd.worker.memory_plan import plan_node
from tests.support.families import edit_config
from tests.support.processes import error_line


@pytest.fixture
def without_weights(tmp_path_factory):
    def copy(model):
        directory = tmp_path_factory.mktemp("bare") / "model"
        return shutil.copytree(model, directory, ignore=shutil.ignore_patterns("*.safetensors*"))

    return copy


@pytest.fixture
def check(cache, without_weights):
    def run(role, model, **changes):
        settings = NodeSettings(kv_tokens=256, **changes)
        files = ModelFiles(str(without_weights(model)), cache)
        config = parse_config(files.config())
        check_features(role, settings, files, config, plan_node(settings, config, 1, 1, 2**40).layout, cache)

    return run


@pytest.mark.parametrize(("role", "setting"), [("decode", "draft_model"), ("prefill", "compress_model")])
def test_an_auxiliary_model_needs_the_same_vocabulary_and_no_recurrent_state(
    check, without_weights, tiny, family_model, role, setting
):
    flag = f"--{setting.replace('_', '-')}"
    second = without_weights(tiny)
    check(role, tiny, **{setting: str(second)})

    (second / "added_tokens.json").write_text('{"[call]": 380}')
    with pytest.raises(StartupError, match=rf"{flag}: .* another vocabulary .* token 380 is '\[call\]' there"):
        check(role, tiny, **{setting: str(second)})

    for path in second.glob("tokenizer*.json"):
        path.write_text(path.read_text().replace("<end>", "<eos>"))
    with pytest.raises(StartupError, match=rf"{flag}: .* another vocabulary .* token 0 is '<eos>' there"):
        check(role, tiny, **{setting: str(second)})
    with pytest.raises(StartupError, match=rf"{flag}: .* has recurrent state"):
        check(role, tiny, **{setting: str(without_weights(family_model("qwen3_5")))})


def test_a_scorer_needs_plain_keys_and_a_context_for_its_window(check, without_weights, tiny, family_model):
    short = without_weights(tiny)
    edit_config(short, max_position_embeddings=512, rope_parameters={"rope_theta": 500.0})
    with pytest.raises(StartupError, match=r"--compress-model.*context of 512 tokens"):
        check("prefill", tiny, compress_model=str(short))
    with pytest.raises(StartupError, match=r"--compress-model.*latent attention"):
        check("prefill", tiny, compress_model=str(without_weights(family_model("deepseek_v3"))))


def test_sparse_kv_needs_plain_keys(check, family_model):
    with pytest.raises(StartupError, match="deepseek_v3 has latent attention"):
        check("decode", family_model("deepseek_v3"), offload=True, resident_tokens=128)


@pytest.mark.parametrize(("disk_gib", "flag"), [(0, "--offload-host-gib"), (1e-6, "--offload-disk-gib")])
def test_the_last_tier_needs_room_for_a_page(check, tiny, disk_gib, flag):
    with pytest.raises(StartupError, match=f"{flag} leaves no room"):
        check("decode", tiny, offload=True, offload_host_gib=0, offload_disk_gib=disk_gib)


@pytest.mark.parametrize("command", ["serve", "decode"])
def test_commands_check_before_they_look_for_weights(without_weights, tiny, command):
    no_room = ["--offload", "--offload-host-gib", 0, "--offload-disk-gib", 0]
    assert "leaves no room" in error_line(command, without_weights(tiny), *no_room)


@pytest.mark.parametrize("command", ["serve", "decode"])
def test_commands_check_settings_against_each_other_before_they_look_for_the_model(tmp_path, command):
    assert "several ranks" in error_line(command, tmp_path / "missing", "--offload", "--decode-tp", 2)

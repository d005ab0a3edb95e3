import json
import shutil

import pytest

from pd.errors import StartupError
from tests.support.checkpoints import save_tiny_llama
from tests.support.engines import load_model
from tests.support.families import edit_config


@pytest.fixture
def copy(tiny, tmp_path):
    return shutil.copytree(tiny, tmp_path / "copy")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "mamba"}, "the architecture 'mamba' is not supported; pd serves llama"),
        ({"attention_bias": True}, "attention_bias = True is not supported"),
        ({"hidden_act": "gelu"}, "hidden_act = 'gelu' is not supported"),
        ({"rope_parameters": {"rope_type": "dynamic"}}, "rope_type = 'dynamic' is not supported"),
        ({"rope_scaling": {"type": "linear", "factor": 2}}, "rope_type = 'linear' is not supported"),
        ({"rope_parameters": {"rope_type": "llama3"}}, "llama3 RoPE scaling lacks factor"),
        ({"quantization_config": {"quant_method": "awq", "bits": 4}}, "quant_method = 'awq' is not supported"),
        ({"hidden_size": None}, "config.json lacks hidden_size"),
        ({"num_hidden_layers": 3}, "no tensor model.layers.2"),
        ({"intermediate_size": 160}, r"gate_proj.weight is \[176, 96\], and config.json implies \[160, 96\]"),
    ],
)
def test_a_config_that_cannot_be_honoured_is_refused_by_name(copy, changes, message):
    edit_config(copy, **changes)
    with pytest.raises(StartupError, match=message):
        load_model(copy)


def test_a_missing_shard_is_named(copy):
    shard = max(copy.glob("*.safetensors"))
    shard.unlink()
    with pytest.raises(StartupError, match=f"has no {shard.name}"):
        load_model(copy)


def test_an_index_cannot_point_outside_its_directory(copy):
    (copy / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"a": "../other.safetensors"}}))
    with pytest.raises(StartupError, match="names of files beside it"):
        load_model(copy)


def test_the_fingerprint_follows_weights_config_and_dtype_but_not_sharding(tiny, copy, tmp_path):
    usual = load_model(tiny).fingerprint
    assert load_model(save_tiny_llama(tmp_path / "whole", shard_size="1GB")).fingerprint == usual

    edit_config(copy, rms_norm_eps=1e-3)
    others = [
        load_model(save_tiny_llama(tmp_path / "other", seed=1)),
        load_model(copy),
        load_model(tiny, dtype="float32"),
        load_model(tiny, quantize="int8"),
    ]
    assert usual not in [parts.fingerprint for parts in others]

"""A config.json key that changes transformers' arithmetic is honoured, or refused by name."""

import pytest

from pd.errors import StartupError
from pd.models.registry import parse_config
from tests.support.published import PUBLISHED

LLAMA = PUBLISHED["Llama-3-8B"].fields | {"max_position_embeddings": 8192}
SLIDING = {"layer_types": 16 * ["full_attention", "sliding_attention"]}


@pytest.mark.parametrize("model", PUBLISHED)
@pytest.mark.parametrize("name", ["sliding_window", "attention_chunk_size"])
def test_a_window_is_refused_unless_it_changes_nothing(model, name):
    fields = PUBLISHED[model].fields
    plain = parse_config(fields)
    assert parse_config(fields | {name: plain.context}).digest() == plain.digest()

    narrow = fields | {name: plain.context - 1}
    if name == "sliding_window" and fields["model_type"] in ("qwen2", "qwen3", "qwen3_moe"):
        assert parse_config(narrow).digest() == plain.digest(), "use_sliding_window is off"
    else:
        with pytest.raises(StartupError, match=f"{name} = {plain.context - 1} is not supported"):
            parse_config(narrow)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (SLIDING, "layer_types has 'sliding_attention'"),
        (SLIDING | {"sliding_window": 4096}, "sliding_window = 4096"),
        ({"layer_types": 32 * ["chunked_attention"], "sliding_window": 8192}, "layer_types has 'chunked_attention'"),
        ({"layer_types": 32 * ["linear_attention"]}, "layer_types.0 = 'linear_attention'"),
        ({"kv_sharing_modes": 32 * ["reuse"]}, "kv_sharing_modes = "),
        ({"configuration_files": ["config.5.0.0.json"]}, "configuration_files = "),
        ({"transformers_weights": "other.safetensors"}, "transformers_weights = "),
    ],
)
def test_a_llama_config_that_would_be_misread_is_refused(changes, message):
    with pytest.raises(StartupError, match=message):
        parse_config(LLAMA | changes)


def test_sliding_layers_whose_window_holds_the_context_are_full_layers():
    assert parse_config(LLAMA | SLIDING | {"sliding_window": 8192}).digest() == parse_config(LLAMA).digest()

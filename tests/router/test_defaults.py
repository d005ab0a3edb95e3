"""The checkpoint's generation settings, as transformers reads them."""

import pytest

from pd.checkpoint.files import ModelFiles
from pd.config.settings import RoutingSettings
from pd.errors import StartupError
from router.generation.input_processor import load_defaults
from tests.support.layouts import write_layout


@pytest.fixture
def tuning(tmp_path, cache):
    def load(stored, config=None, **flags):
        write_layout(tmp_path, config=config, files={"generation_config.json": stored})
        return load_defaults(RoutingSettings(**flags), ModelFiles(str(tmp_path), cache)).sampling

    return load


def test_a_checkpoint_that_turns_sampling_off_is_greedy_by_default(tuning):
    stored = {"do_sample": False, "temperature": 0.7}
    assert tuning(stored) == {"temperature": 0}
    assert tuning(stored, default_temperature=0.5) == {"temperature": 0.5}


def test_config_json_counts_only_without_a_generation_config(tuning):
    config = {"temperature": 0.7, "do_sample": False, "text_config": {"top_p": 0.5}}
    assert tuning(None, config) == {"temperature": 0.7, "top_p": 0.5}
    assert tuning({}, config) == {}


@pytest.mark.parametrize(
    ("name", "value", "neutral"),
    [("num_beams", 4, 1), ("typical_p", 0.9, 1.0), ("suppress_tokens", [5], []), ("forced_bos_token_id", 0, None)],
)
def test_a_setting_that_is_not_built_is_refused_by_name(tuning, name, value, neutral):
    with pytest.raises(StartupError, match=rf"generation_config\.json: {name} = .* is not supported"):
        tuning({name: value})
    assert tuning({name: neutral}) == tuning({name: value}, generation_config="none") == {}

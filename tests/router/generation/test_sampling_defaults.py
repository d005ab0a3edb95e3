"""The checkpoint's generation settings, as transformers reads them."""

import pytest

from pd.checkpoint.files import ModelFiles
from pd.config.settings import RoutingSettings
from pd.errors import StartupError
from router.generation.input_processor import load_defaults
from tests.support.layouts import write_layout


@pytest.fixture
def defaults(tmp_path, cache):
    def load(stored, config=None, **flags):
        write_layout(tmp_path, config=config, files={"generation_config.json": stored})
        return load_defaults(RoutingSettings(**flags), ModelFiles(str(tmp_path), cache)).sampling

    return load


def test_a_checkpoint_that_turns_sampling_off_is_greedy_by_default(defaults):
    stored = {"do_sample": False, "temperature": 0.7}
    assert defaults(stored) == {"temperature": 0}
    assert defaults(stored, default_temperature=0.5) == {"temperature": 0.5}


def test_config_json_counts_only_without_a_generation_config(defaults):
    config = {"temperature": 0.7, "do_sample": False, "text_config": {"top_p": 0.5}}
    assert defaults(None, config) == {"temperature": 0.7, "top_p": 0.5}
    assert defaults({}, config) == {}


@pytest.mark.parametrize(
    ("name", "value", "neutral"),
    [("num_beams", 4, 1), ("typical_p", 0.9, 1.0), ("suppress_tokens", [5], []), ("forced_bos_token_id", 0, None)],
)
def test_a_setting_that_is_unsupported_is_refused_by_name(defaults, name, value, neutral):
    with pytest.raises(StartupError, match=rf"generation_config\.json: {name} = .* is not supported"):
        defaults({name: value})
    assert defaults({name: neutral}) == defaults({name: value}, generation_config="none") == {}

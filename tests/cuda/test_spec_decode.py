"""Trees and the multi-token-prediction layer through the cuda backend: under Triton's interpreter, or on a GPU."""

import pytest

from pd.spec_decode.drafters.mtp import MTPDrafter
from tests.cuda.test_generation import SMALL
from tests.pd.speculation.test_families import guesses_cost_nothing  # noqa: F401
from tests.support.checkpoints import random_prompt
from tests.support.engines import load_model, run, sequence
from tests.support.guesses import telling
from tests.support.predictors import MTPOracle, save_with_mtp

pytestmark = [pytest.mark.triton, pytest.mark.gpu]


@pytest.mark.parametrize("family", ["qwen3_5", "deepseek_v32"])
def test_the_bits_are_the_same_and_the_guesses_are_the_oracles(tmp_path, monkeypatch, family):
    model, answers = save_with_mtp(family, tmp_path), []
    monkeypatch.setattr(MTPDrafter, "guess", telling(answers.append))
    monkeypatch.setattr("pd.spec_decode.tree.LEAST_CHANCE", 0)

    plain, guessing = (load_model(model, speculate=each, draft_tokens=3, **SMALL).engine for each in ("none", "mtp"))
    expected, found = (run(engine, [sequence(random_prompt(12), 8, temperature=200)]) for engine in (plain, guessing))
    assert found == expected
    assert guessing.metrics().events["speculation_accepted"] > 1
    assert "speculation_failures" not in guessing.metrics().events

    oracle = MTPOracle(family, model)
    for answer in answers:
        oracle.check(*answer)
    assert any(path for _, path, _ in answers)

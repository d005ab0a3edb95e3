"""Draft trees and the MTP layer through the cuda backend: under Triton's interpreter, or on a GPU."""

import pytest

from pd.spec_decode.drafters.mtp import MTPDrafter
from tests.cuda.test_generation import SMALL
from tests.pd.spec_decode.test_families import drafting_is_free  # noqa: F401
from tests.support.checkpoints import random_prompt
from tests.support.drafts import recording
from tests.support.engines import load_model, run, sequence
from tests.support.mtp import MTPOracle, save_with_mtp

pytestmark = [pytest.mark.triton, pytest.mark.gpu]


@pytest.mark.parametrize("family", ["qwen3_5", "deepseek_v32"])
def test_the_bits_are_the_same_and_the_draft_tokens_are_the_oracles(tmp_path, monkeypatch, family):
    model = save_with_mtp(family, tmp_path)
    proposals = []
    monkeypatch.setattr(MTPDrafter, "propose", recording(proposals.append))
    monkeypatch.setattr("pd.spec_decode.tree.MIN_PATH_PROB", 0)

    plain, speculating = (load_model(model, speculate=each, draft_tokens=3, **SMALL).engine for each in ("none", "mtp"))
    expected, found = (
        run(engine, [sequence(random_prompt(12), 8, temperature=200)]) for engine in (plain, speculating)
    )
    assert found == expected
    assert speculating.stats().events["speculation_accepted"] > 1
    assert "speculation_failures" not in speculating.stats().events

    oracle = MTPOracle(family, model)
    for proposal in proposals:
        oracle.check(*proposal)
    assert any(path for _, path, _ in proposals)

"""The scorer against transformers' attention weights, and the models that cannot be one."""

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from pd.errors import StartupError
from tests.support.checkpoints import random_prompt, save_tiny_llama
from tests.support.families import read_tensors, write_tensors
from tests.support.scorers import scorer_of

pytestmark = pytest.mark.features


def oracle_scores(directory, window):
    model = AutoModelForCausalLM.from_pretrained(directory, dtype=torch.float32, attn_implementation="eager")
    with torch.no_grad():
        weights = torch.cat(model(torch.tensor([window]), output_attentions=True).attentions)
    return (weights[:, :, -32:].numpy().max(axis=(0, 1)) ** 2).mean(axis=0)


@pytest.mark.parametrize(("family", "chunk"), [("llama", 7), ("qwen3", 256)])
def test_scores_are_those_of_transformers(tiny, family_model, family, chunk):
    directory, window = tiny if family == "llama" else family_model(family), random_prompt(301)
    scorer = scorer_of(tiny, directory, backend="reference", dtype="float32", chunk_tokens=chunk)
    *_, scores = scorer.score(window, b"")
    np.testing.assert_allclose(scores, oracle_scores(directory, window), rtol=2e-3)


@pytest.mark.parametrize("changes", [{}, {"backend": "reference", "kv_cache_dtype": "fp8"}], ids=["cpu", "fp8"])
def test_rounding_changes_scores_little(tiny, changes):
    window = random_prompt(301)
    *_, scores = scorer_of(tiny, tiny, **changes).score(window, b"")
    assert np.corrcoef(scores, oracle_scores(tiny, window))[0, 1] > (0.9 if changes else 0.995)


def test_a_text_is_prefilled_once_for_each_salt_and_scores_the_same(tiny):
    scorer = scorer_of(tiny, tiny, chunk_tokens=64)
    text = random_prompt(256)
    list(scorer.score(text + random_prompt(32, "first"), b"one"))
    again, salted = (list(scorer.score(text + random_prompt(32, "second"), salt)) for salt in (b"one", b"other"))
    assert (len(again), len(salted)) == (1, 5)
    assert np.array_equal(again[-1], salted[-1])


def test_scoring_runs_that_are_given_up_leave_room_for_others(tiny):
    scorer = scorer_of(tiny, tiny, chunk_tokens=1)
    for seed in range(20):
        scoring_run = scorer.score(random_prompt(1000, seed), b"")
        assert next(scoring_run) is None
        scoring_run.close()


def test_a_scorer_with_damaged_weights_ends_start_up(tiny, tmp_path):
    damaged = save_tiny_llama(tmp_path / "damaged")
    write_tensors(damaged, {name: tensor * torch.nan for name, tensor in read_tensors(damaged).items()})
    with pytest.raises(StartupError, match=r"--compress-model.*weights are damaged"):
        scorer_of(tiny, damaged)

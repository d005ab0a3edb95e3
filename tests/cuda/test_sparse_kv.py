"""Sparse KV through the cuda backend: under Triton's interpreter, or on a GPU."""

import pytest

from tests.support.checkpoints import random_prompt
from tests.support.engines import sequence
from tests.support.sparse_kv import Witness

pytestmark = [pytest.mark.triton, pytest.mark.gpu]


def test_a_sequence_with_sparse_kv_follows_transformers_with_the_same_pages_hidden(tiny):
    witness = Witness(tiny, device="cuda", tuning_budget=10, kv_tokens=512, max_sequences=4)
    witness.run(target := sequence(random_prompt(190), 8))
    assert witness.events["residency_parked"] and not witness.events["residency_failures"]
    assert witness.error(tiny, target) < 1e-3


def test_pages_are_scored_from_queries_in_bfloat16(tiny):
    witness = Witness(tiny, device="cuda", dtype="bfloat16", tuning_budget=10, kv_tokens=512, max_sequences=4)
    witness.run(sequence(random_prompt(150), 3))
    assert witness.events["residency_parked"] and not witness.events["residency_failures"]

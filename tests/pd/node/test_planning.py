"""The defaults that depend on the model."""

import pytest

from tests.support.engines import worker_spec


@pytest.mark.parametrize(
    ("family", "given", "expected"),
    [
        ("deepseek_v3", {}, (1024, 128)),
        ("deepseek_v3", {"chunk_tokens": 256}, (256, 128)),
        ("deepseek_v32", {}, (256, 12)),
    ],
)
def test_a_model_that_expands_its_latents_for_each_chunk_gets_longer_chunks(family_model, family, given, expected):
    settings = worker_spec(family_model(family), **given).settings
    assert (settings.chunk_tokens, settings.shared_chunk_tokens) == expected

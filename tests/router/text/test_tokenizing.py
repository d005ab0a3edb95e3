"""Long texts, with windows made small."""

from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer

from router.errors import RequestError
from router.text import tokenizing
from tests.support.checkpoints import STORY

RUNS = st.tuples(st.sampled_from([" ", "\n", "7", "字", "<end>", "the", " the", STORY[:99]]), st.integers(1, 400))


@pytest.fixture(scope="module")
def tokenizer(tiny):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tokenizing, "ALWAYS_TOKENIZED_BYTES", 1000)
        patch.setattr(tokenizing, "WINDOW_CHARACTERS", 997)
        yield Tokenizer.from_file(str(tiny / "tokenizer.json"))


def model_of(tokenizer, context):
    """`lengths` has the length of each text that the tokenizer was given."""
    lengths = []

    def encode_batch_fast(texts, **options):
        lengths.extend(map(len, texts))
        return tokenizer.encode_batch_fast(texts, **options)

    return SimpleNamespace(
        max_model_len=context,
        lengths=lengths,
        tokenizer=SimpleNamespace(encode_batch_fast=encode_batch_fast),
        encode=lambda text, special: encode_batch_fast([text], add_special_tokens=special)[0].ids,
    )


@given(runs=st.lists(RUNS, min_size=1, max_size=6))
def test_a_text_that_just_fits_gets_the_ids_of_the_whole_text(tokenizer, runs):
    text = "".join(piece * count for piece, count in runs)
    expected = tokenizer.encode(text).ids
    assert tokenizing.tokenize(model_of(tokenizer, len(expected) + 1), text, True) == expected


def test_a_text_far_beyond_the_context_is_refused_after_a_few_windows(tokenizer):
    model = model_of(tokenizer, 1000)
    with pytest.raises(RequestError, match="maximum context length is 1000 tokens") as caught:
        tokenizing.tokenize(model, STORY * 1000, True)
    assert caught.value.code == "context_length_exceeded"
    assert set(model.lengths) == {997} and len(model.lengths) < 10


def test_a_short_text_is_counted_though_it_does_not_fit(tokenizer):
    assert tokenizing.tokenize(model_of(tokenizer, 10), STORY[:900], True) == tokenizer.encode(STORY[:900]).ids


def test_a_text_of_very_long_tokens_is_bounded_by_its_bytes(tokenizer):
    runs = Tokenizer.from_str(tokenizer.to_str())
    runs.add_tokens([" " * 64])
    assert len(tokenizing.tokenize(model_of(runs, 1000), " " * 32_000, True)) == 500

    model = model_of(runs, 1000)
    with pytest.raises(RequestError, match="has 32,064 bytes, and this model's limit is 32,000"):
        tokenizing.tokenize(model, " " * 32_064, True)
    assert max(model.lengths) == 997

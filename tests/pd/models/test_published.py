"""Published models at their full size, without their weights."""

import re
from pathlib import Path

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from pd.backends.reference import ReferenceBackend
from pd.errors import StartupError
from pd.models.loader import WeightLoader
from pd.models.parallel import TPGroup
from pd.models.registry import parse_config
from tests.support.published import PUBLISHED, MetaWeights
from wire.kv.layout import Layout

pytestmark = pytest.mark.models


class CountingBackend(ReferenceBackend):
    num_parameters = 0

    def load_stack(self, name, count, outputs, inputs, read, **options):
        first = super().load_stack(name, 1, outputs, inputs, read, **options)
        assert first.data.is_meta and first.data.shape[1:] == read(count - 1).shape == (outputs, inputs)
        self.num_parameters += count * first.data.numel()
        return first

    def load_floats(self, read):
        values = super().load_floats(read)
        self.num_parameters += values.numel() * values.is_meta
        return values


@pytest.mark.parametrize("name", PUBLISHED)
def test_a_model_builds_with_the_published_count_of_parameters(name):
    fields, parameters, *_ = PUBLISHED[name]
    config, ops = parse_config(fields), CountingBackend(torch.bfloat16)
    config.build(WeightLoader(MetaWeights(), ops, TPGroup()))
    with torch.device("meta"):
        theirs = AutoModelForCausalLM.from_config(AutoConfig.for_model(**fields))
    biases = sum(each.numel() for key, each in theirs.named_buffers() if "correction" in key)
    assert config.count_weights().parameters == theirs.num_parameters() + biases == parameters
    # Dense MLA keeps the keys' half of kv_b_proj in both orientations: layers * heads * key size * latent size.
    assert ops.num_parameters == parameters + (61 * 128 * 128 * 512 if name == "DeepSeek-V3" else 0)


@pytest.mark.parametrize("name", PUBLISHED)
def test_the_cache_is_as_large_as_the_docs_say(name):
    fields, _, token_bytes, state_bytes = PUBLISHED[name]
    whole, small = (
        Layout(planes=parse_config(fields).planes(each), page_tokens=1) for each in ("bfloat16", "float8_e4m3fn")
    )
    assert (whole.page_bytes, 2 * small.page_bytes) == (token_bytes, token_bytes)
    assert whole.state_bytes == small.state_bytes == state_bytes

    page = (Path(__file__).parents[3] / "docs/serving/models.md").read_text()
    state = f"{state_bytes / 2**20:.1f} MiB" if state_bytes else ""
    assert re.search(rf"^\| {re.escape(name)} \|.*\| {token_bytes:,} \| *{state} *\|$", page, re.MULTILINE)


def test_eight_ranks_hold_little_more_than_an_eighth_each():
    config = parse_config(PUBLISHED["Qwen3-30B-A3B"].fields)
    assert 1 < 8 * config.count_weights(8).shard_parameters / config.count_weights().parameters < 1.01


@pytest.mark.parametrize(
    ("name", "ranks", "message"),
    [
        ("Qwen2.5-7B", 8, "size of 8 does not divide the model's 28 attention heads"),
        ("Qwen2.5-7B", 7, "size of 7 does not divide the model's 4 KV heads"),
        ("Qwen3.5-35B-A3B", 32, "size of 32 does not divide the model's 16 linear-attention key heads"),
    ],
)
def test_a_size_that_does_not_divide_the_heads_is_named(name, ranks, message):
    with pytest.raises(StartupError, match=message):
        parse_config(PUBLISHED[name].fields).count_weights(ranks)


def test_yarn_that_is_added_to_a_config_lengthens_its_context_and_keeps_its_base():
    scaling = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32_768}
    added = {"rope_parameters": {"rope_theta": 1e6, "rope_type": "default"}, "rope_scaling": scaling}
    config = parse_config(PUBLISHED["Qwen3-0.6B"].fields | added)
    assert (config.context, config.rope.rope_theta) == (131_072, 1e6)

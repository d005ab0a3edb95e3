"""Defaults, and the limits on grammars."""

import functools
import json
import shutil

import pytest

from pd.checkpoint.files import ModelFiles
from pd.config.settings import RoutingSettings
from pd.errors import StartupError
from router.api.openai.requests import CompletionBody
from router.errors import RequestError
from router.generation.input_processor import InputProcessor, load_defaults
from router.text.model import ModelTokenizer


@pytest.fixture
def process(tiny, tmp_path, cache):
    def make(stored=None, flags=None, **fields):
        shutil.copytree(tiny, tmp_path, dirs_exist_ok=True)
        (tmp_path / "generation_config.json").write_text(json.dumps(stored or {}))
        settings, files = RoutingSettings(**flags or {}), ModelFiles(str(tmp_path), cache)
        input_processor = InputProcessor(ModelTokenizer(files, settings), load_defaults(settings, files))
        return input_processor.process(CompletionBody.model_validate({"prompt": [1, 2]} | fields).to_query())[0]

    return make


def test_the_request_beats_the_flags_which_beat_the_checkpoint(process):
    stored = {"temperature": 0.1, "top_p": 0.1, "top_k": 1, "max_new_tokens": 99, "do_sample": True}
    flags = {"default_temperature": 0.2, "default_top_p": 0.2}
    found = process(stored, flags, temperature=0, top_p=None).sampling
    assert (found.temperature, found.top_p, found.top_k, found.min_p, found.max_tokens) == (0, 0.2, 1, 0, 99)

    found = process(stored, {"generation_config": "none"}).sampling
    assert (found.temperature, found.top_p, found.top_k, found.max_tokens) == (1, 1, 0, 16)


def test_a_default_limit_gives_way_to_the_context_and_a_requested_one_does_not(process):
    flags = {"max_model_len": 50, "default_max_tokens": 99}
    assert process(flags=flags).sampling.max_tokens == 48
    with pytest.raises(RequestError, match="maximum context length is 50 tokens"):
        process(flags=flags, max_tokens=49)


def test_a_bad_stored_default_ends_start_up(process):
    with pytest.raises(StartupError, match=r"generation_config\.json: top_p is 7"):
        process({"top_p": 7})


def test_a_request_needs_only_what_it_uses(process):
    assert process(presence_penalty=0, logit_bias={}).needs == {}
    assert process(presence_penalty=1, guided_regex="a").needs == {
        "penalties": "presence_penalty",
        "grammar": "guided_regex",
    }


def test_an_echo_is_bounded_over_all_choices(process):
    fields = {"prompt": [1] * 2048, "echo": True, "logprobs": 1}
    assert process(**fields, n=64).sampling.prompt_logprobs
    with pytest.raises(RequestError, match="`echo` would give 266,240"):
        process(**fields, n=65)


def nested(depth):
    return functools.reduce(lambda inner, _: {"type": "array", "items": inner}, range(depth - 1), {"type": "null"})


@pytest.mark.parametrize(
    ("make", "limit", "words"),
    [
        (nested, 64, "deeper than 64"),
        (lambda count: {"properties": {f"p{n}": {} for n in range(count - 1)}}, 1000, "1,000 subschemas"),
        (lambda count: {"anyOf": [{"enum": [1]}, {"enum": list(range(count - 1))}]}, 10_000, "10,000 enum values"),
    ],
)
def test_a_schema_may_reach_each_limit_and_not_pass_it(process, make, limit, words):
    assert process(guided_json=make(limit)).sampling.grammar
    with pytest.raises(RequestError, match=words) as caught:
        process(guided_json=make(limit + 1))
    assert (caught.value.status, caught.value.param) == (400, "guided_json")


def test_a_list_shares_one_grammar_and_each_prompt_has_its_own_room_and_seed(tiny, cache, monkeypatch):
    written = []
    monkeypatch.setattr(
        "router.generation.input_processor.write_grammar",
        lambda *_: written.append(1) or ('start: "a"', "guided_regex"),
    )
    settings, files = RoutingSettings(max_model_len=10), ModelFiles(str(tiny), cache)
    input_processor = InputProcessor(ModelTokenizer(files, settings), load_defaults(settings, files))

    tokenized = input_processor.process(CompletionBody(prompt=[[1], [2, 3], [4, 5, 6]]).to_query())
    assert [(prompt.tokens, prompt.sampling.max_tokens) for prompt in tokenized] == [
        ((1,), 9),
        ((2, 3), 8),
        ((4, 5, 6), 7),
    ]
    assert len({prompt.sampling.seed for prompt in tokenized}) == 3
    assert (len(written), {prompt.sampling.grammar.source for prompt in tokenized}) == (1, {'start: "a"'})

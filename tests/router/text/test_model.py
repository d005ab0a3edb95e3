"""Templates, tokens and text, against transformers and tokenizers."""

import json
import shutil

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models, normalizers
from transformers import AutoTokenizer

from pd.checkpoint.files import ModelFiles
from pd.config.settings import RoutingSettings
from pd.errors import StartupError
from router.errors import RequestError
from router.query import Chat, ConversationMessage
from router.text.model import ModelTokenizer
from router.text.parsers.reply import TOOL_FORMATS
from router.text.vocabulary import Detokenizer, Vocabulary
from tests.support.checkpoints import SMOL

TEXT = "Naïve 漢字 and 🧑‍🚀,\n\tшлюз ok"
CHAT = [
    {"role": "user", "content": TEXT},
    {"role": "assistant", "content": "{{ 1 + 1 }} <b>"},
    {"role": "user", "content": ""},
]


@pytest.fixture(scope="module")
def smol(cache):
    return ModelTokenizer(ModelFiles(SMOL, cache), RoutingSettings())


@pytest.fixture(scope="module")
def oracle():
    return AutoTokenizer.from_pretrained(SMOL)


def pieces(vocabulary, tokens):
    detokenizer = Detokenizer(vocabulary, vocabulary.special_tokens_except(()))
    return [*map(detokenizer.add, tokens), detokenizer.finish()]


def encode_chat(model, messages):
    return model.encode(
        model.render(Chat(tuple(ConversationMessage(**each) for each in messages))), add_special_tokens=False
    )


def chat_tokens(tokenizer, messages):
    return tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]


@pytest.mark.parametrize("messages", [CHAT, [{"role": "system", "content": "Be brief."}, *CHAT]])
def test_a_chat_has_the_tokens_that_transformers_gives_it(smol, oracle, messages):
    assert encode_chat(smol, messages) == chat_tokens(oracle, messages)


def test_a_template_has_what_transformers_gives_it(with_template, tmp_path):
    model = with_template(
        "{% for message in messages %}\n  {% if loop.index > 2 %}{% break %}{% endif %}\n"
        "{% generation %}{{ message | tojson(indent=1) }}{% endgeneration %}{{ eos_token }}{{ bos_token }}\n"
        "{% endfor %}{{ strftime_now('%%') }}{{ tools is none }}"
    )
    assert encode_chat(model, CHAT) == chat_tokens(AutoTokenizer.from_pretrained(tmp_path), CHAT)


@pytest.mark.parametrize(
    ("source", "cause"),
    [("{{ raise_exception('Roles must alternate') }}", "Roles must alternate"), ("{{ messages.pop() }}", "unsafe")],
)
def test_a_template_that_objects_or_leaves_its_sandbox_gives_a_400(with_template, source, cause):
    with pytest.raises(RequestError, match=cause) as caught:
        encode_chat(with_template(source), CHAT)
    assert caught.value.status == 400


def test_a_template_that_does_not_parse_ends_start_up(with_template):
    with pytest.raises(StartupError, match="chat template does not parse"):
        with_template("{% for %}")


def test_stop_tokens_come_from_every_file_that_names_one(tiny, tmp_path, cache):
    shutil.copytree(tiny, tmp_path, dirs_exist_ok=True)
    (tmp_path / "generation_config.json").write_text(json.dumps({"eos_token_id": [7, 9]}))
    assert ModelTokenizer(ModelFiles(str(tmp_path), cache), RoutingSettings()).stop_tokens == (0, 7, 9)


def test_a_stop_token_is_found_under_text_config(tiny, tmp_path, cache):
    shutil.copytree(tiny, tmp_path, dirs_exist_ok=True)
    config = json.loads((tiny / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"text_config": config | {"eos_token_id": 11}}))
    assert ModelTokenizer(ModelFiles(str(tmp_path), cache), RoutingSettings()).stop_tokens == (0, 11)


def test_text_is_never_cut_inside_a_character(smol):
    found = pieces(smol.vocabulary, smol.encode(TEXT))
    assert "".join(found) == TEXT
    assert "" in found[:-1], "some token should have ended inside a character"


@given(st.lists(st.integers(0, 300) | st.integers(0, 49_151), max_size=12))
def test_any_tokens_join_to_what_transformers_decodes(smol, oracle, tokens):
    assert "".join(pieces(smol.vocabulary, tokens)) == oracle.decode(tokens, skip_special_tokens=True)


def test_a_sentencepiece_vocabulary_keeps_its_spaces_and_joins_its_bytes():
    names = [*(f"<0x{byte:02X}>" for byte in range(256)), "▁", "o", "k"]
    tokenizer = Tokenizer(models.BPE({name: token for token, name in enumerate(names)}, [], byte_fallback=True))
    tokenizer.normalizer = normalizers.Replace(" ", "▁")
    tokenizer.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])
    assert "".join(pieces(Vocabulary(tokenizer), tokenizer.encode(TEXT).ids)) == TEXT


@pytest.mark.parametrize(
    ("markup", "form"),
    [
        ("<tool_call>{}</tool_call>", "hermes"),
        ("<tool_call><function=f><parameter=a>", "qwen3_coder"),
        ("<tool_call>f<arg_key>", "glm47"),
        ("<\uff5cDSML\uff5cfunction_calls>", "deepseek_v32"),
        ('<|start_header_id|>{"name": f, "parameters": {}}', "llama3_json"),
        ("[TOOL_CALLS]", None),
    ],
)
def test_the_template_tells_the_format_of_calls(with_template, markup, form):
    assert with_template("{{ tools }}" + markup).tool_format == TOOL_FORMATS.get(form)

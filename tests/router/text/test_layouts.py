"""A checkpoint's files give the prompts and the text that they give to transformers, however they are laid out."""

import json
import random

import pytest
from transformers import AutoTokenizer

from pd.checkpoint.files import ModelFiles
from pd.config.settings import RoutingSettings
from pd.errors import StartupError
from router.cluster.request import Generated
from router.errors import RequestError
from router.generation.output_processor import OutputProcessor
from router.query import Chat, ConversationMessage, OutputConstraint, Query, Tool
from router.text.model import ModelTokenizer
from router.text.parsers.reply import TOOL_FORMATS, ParserConfig
from tests.support.layouts import FIRST_FREE_ID, SPECIAL, TEMPLATE, byte_level, sentencepiece, write_layout

TEXTS = [
    "the sea",
    " in 2024 a cafe\u0301  x\u0331x\u0331, 漢字\n\n",
    "a<s>the</s> sea <unk>",
    "a <tool> b <BOS><EOS> <x> <y> <img> <|endoftext|> <pad> ▁<pre>",
]
MESSAGES = [{"role": "system", "content": TEXTS[0]}, {"role": "user", "content": " ".join(TEXTS)}]
CHAT = Chat(tuple(ConversationMessage(**message) for message in MESSAGES))
TOOL_CHAT = Chat(CHAT.messages, (Tool("now", "Tells the time."),))
TOOLS = [{"type": "function", "function": {"name": "now", "description": "Tells the time."}}]

MAP, ADDED = "special_tokens_map.json", "added_tokens.json"
JINJA, TOOL_USE = "chat_template.jinja", "additional_chat_templates/tool_use.jinja"
ENDS = {"bos_token": "<s>", "eos_token": "</s>"}
LLAMA = {"tokenizer_class": "LlamaTokenizer"}
PADDING = {"strategy": {"Fixed": 99}, "direction": "Left", "pad_id": 0, "pad_type_id": 0, "pad_token": "<unk>"}
METASPACE = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "always", "split": True}


def token(content, **flags):
    return {"content": content, "lstrip": False, "rstrip": False, "normalized": False, "single_word": False} | flags


def decoder(*added, kept=SPECIAL):
    listed = {str(SPECIAL.index(text)): token(text, special=True) for text in kept}
    return {"added_tokens_decoder": listed | {str(FIRST_FREE_ID + n): each for n, each in enumerate(added)}}


def listed(*names):
    return {"chat_template": [{"name": name, "template": f"listed {name} {TEMPLATE}"} for name in names]}


LAYOUTS = {
    "no tokenizer_config": {"files": {"tokenizer_config.json": None, JINJA: TEMPLATE}},
    "ends in the config": {"options": ENDS},
    "ends as objects": {"options": {"eos_token": token("<EOS>", lstrip=True) | {"__type": "AddedToken"}}},
    "ends only in the map": {"files": {MAP: {"bos_token": "<s>", "eos_token": token("</s>")}}},
    "the map beats the config": {"options": ENDS, "files": {MAP: {"bos_token": None, "eos_token": "<unk>"}}},
    "the decoder beats the map": {"options": decoder() | {"eos_token": "</s>"}, "files": {MAP: {"bos_token": "<s>"}}},
    "ends that the vocabulary lacks": {"options": {"pad_token": "<pad>", "eos_token": "<EOS>", "bos_token": "<BOS>"}},
    "tokens only in the decoder": {"options": decoder(token("<tool>", special=False), token("<x>", special=True))},
    "other flags in the decoder": {"options": {"added_tokens_decoder": {"2": token("</s>", rstrip=True)}}},
    "a gap in the decoder": {"options": {"added_tokens_decoder": {"901": token("<y>"), "900": token("<x>")}}},
    "a named token that is not special": {"options": decoder(token("<EOS>", special=False)) | {"eos_token": "<EOS>"}},
    "added_tokens.json": {"options": {"eos_token": "<y>"}, "files": {ADDED: {"<y>": 601, "<x>": 600}}},
    "the decoder beats added_tokens.json": {"options": decoder(), "files": {ADDED: {"<x>": 600}}},
    "additional tokens": {"options": {"additional_special_tokens": ["<y>", "<x>"], "extra_special_tokens": {}}},
    "additional tokens in the map": {"files": {MAP: {"additional_special_tokens": ["<y>", "<x>"]}}},
    "additional tokens in both": {
        "options": {"additional_special_tokens": ["<y>"]},
        "files": {MAP: {"additional_special_tokens": ["<x>"], "extra_special_tokens": ["<img>"]}},
    },
    "a model's own named token": {"options": {"image_token": "<img>", "pad_token": "<pad>"}},
    "own names in both": {"options": {"image_token": "<img>"}, "files": {MAP: {"image_token": "<x>"}}},
    "named extra tokens": {"options": {"extra_special_tokens": {"image_token": "<img>"}}},
    "split_special_tokens": {"options": ENDS | {"split_special_tokens": True}},
    "add_bos_token": {"options": ENDS | {"add_bos_token": True, "add_eos_token": True, "add_prefix_space": True}},
    "clean-up with BPE": {"options": {"clean_up_tokenization_spaces": True}},
    "stored padding and truncation": {
        "tokenizer": {"padding": PADDING, "truncation": {"max_length": 3, "strategy": "LongestFirst", "stride": 0}}
    },
    "GPT-2's class": {"options": {"tokenizer_class": "GPT2Tokenizer"}},
    "GPT-2's with a space": {"options": {"tokenizer_class": "GPT2TokenizerFast", "add_prefix_space": True} | ENDS},
    "a class in config.json": {"config": {"tokenizer_class": "GPT2Tokenizer"}},
    "a class drops what the decoder lacks": {"options": {"tokenizer_class": "GPT2Tokenizer"} | decoder(kept=["<s>"])},
    "Llama's class on bytes": {"options": {"tokenizer_class": "LlamaTokenizerFast"}},
    "Qwen2 forces its class": {"config": {"model_type": "qwen2"}, "options": {"tokenizer_class": "LlamaTokenizer"}},
    "Qwen2 resets flags": {
        "config": {"model_type": "qwen2"},
        "options": decoder(token("<x>", lstrip=True)) | {"additional_special_tokens": ["<x>"], "unk_token": None},
    },
    "Qwen3 by default": {"config": {"model_type": "qwen3"}, "options": {"add_prefix_space": True}},
    "Qwen3 as declared": {"config": {"model_type": "qwen3"}, "options": {"tokenizer_class": "PreTrainedTokenizerFast"}},
    "Qwen3.5": {"config": {"model_type": "qwen3_5"}, "options": {"tokenizer_class": "Qwen2Tokenizer"}},
    "Qwen3.5's text model": {"config": {"model_type": "qwen3_5_text"}},
    "SentencePiece as it is": {"base": sentencepiece, "options": ENDS},
    "Metaspace": {
        "base": sentencepiece,
        "tokenizer": {"decoder": {"type": "Sequence", "decoders": [METASPACE, {"type": "ByteFallback"}]}},
    },
    "a normalized added token": {"base": sentencepiece, "files": {ADDED: {"<tool>": 600}}},
    "Llama's class": {"base": sentencepiece, "options": LLAMA | {"add_bos_token": False}},
    "legacy": {"base": sentencepiece, "options": LLAMA | {"legacy": True}},
    "no prefix space": {"base": sentencepiece, "options": LLAMA | {"add_prefix_space": False}},
    "an added piece": {"base": sentencepiece, "options": LLAMA | decoder(token("▁<pre>"))},
    "a file beats the config's templates": {"options": listed("default", "tool_use"), "files": {JINJA: TEMPLATE}},
    "listed templates": {"options": listed("rag", "tool_use", "default")},
    "templates by name": {"options": {"chat_template": {"default": TEMPLATE, "tool_use": f"tools {TEMPLATE}"}}},
    "additional templates": {"files": {JINJA: f"file {TEMPLATE}", TOOL_USE: f"tools {TEMPLATE}"}},
    "an additional default": {"files": {JINJA: TEMPLATE, "additional_chat_templates/default.jinja": f"a {TEMPLATE}"}},
    "the config beats chat_template.json": {"files": {"chat_template.json": {"chat_template": f"json {TEMPLATE}"}}},
    "a template with Windows' line ends": {"files": {JINJA: f"a\r\nb\r\n{TEMPLATE}\r\n"}},
}


@pytest.fixture
def load(tmp_path, cache):
    def load(chat_template=None, **layout):
        directory = write_layout(tmp_path / "model", **layout)
        return ModelTokenizer(ModelFiles(str(directory), cache), RoutingSettings(chat_template=chat_template))

    return load


def reply(model, prompt, tokens, **query):
    choice = OutputProcessor(0, Query((prompt,), **query), ParserConfig(), model.vocabulary)
    delta = choice.process(Generated(tuple(tokens), (0,) * len(tokens), b"node", 0, "length"))
    return "".join(part.text for part in delta.parts)


@pytest.mark.parametrize("name", LAYOUTS)
def test_a_layout_means_what_it_means_to_transformers(load, tmp_path, name):
    model = load(**LAYOUTS[name])
    oracle = AutoTokenizer.from_pretrained(tmp_path / "model")

    for chat, tools in (CHAT, None), (TOOL_CHAT, TOOLS):
        expected = oracle.apply_chat_template(MESSAGES, tools, add_generation_prompt=True)["input_ids"]
        assert model.encode(model.render(chat), add_special_tokens=False) == expected
    assert model.stop_tokens == (() if oracle.eos_token is None else (oracle.eos_token_id,))

    for text in TEXTS:
        tokens = oracle.encode(text)
        assert model.encode(text) == tokens
        assert model.decode(tokens) == oracle.decode(tokens)
        for skip in (True, False):
            assert reply(model, CHAT, tokens, skip_special_tokens=skip) == oracle.decode(tokens, skip)


def test_a_reply_loses_its_leading_space_only_where_it_starts_a_text(load, tmp_path):
    model = load(base=sentencepiece)
    oracle = AutoTokenizer.from_pretrained(tmp_path / "model")
    words = [each for piece, each in sorted(oracle.get_vocab().items()) if piece.startswith("▁")]
    tokens = random.Random(0).choices(words, k=3)
    alone = oracle.decode(tokens)
    continued = oracle.decode([words[-1], *tokens]).removeprefix(oracle.decode(words[-1:]))
    assert continued == f" {alone}"

    for prompt in CHAT, "", [oracle.convert_tokens_to_ids("<s>")]:
        assert reply(model, prompt, tokens) == alone
    for prompt in "the", words[-1:], Chat(CHAT.messages, add_generation_prompt=False):
        assert reply(model, prompt, tokens) == continued
    assert reply(model, CHAT, tokens, structured_output=OutputConstraint("regex", " .*", "guided_regex")) == continued

    echo = OutputProcessor(0, Query((tokens,), echo=True), ParserConfig(), model.vocabulary).echo(
        tuple(tokens), None, ()
    )
    assert echo.parts[0].text == alone


def test_the_format_of_calls_is_that_of_the_tool_template(load):
    model = load(files={JINJA: "{{ messages }}", TOOL_USE: "{{ tools }}<tool_call><function=f><parameter=a>"})
    assert model.tool_format == TOOL_FORMATS["qwen3_coder"]


def test_a_chat_without_tools_needs_a_default_template(load):
    model = load(files={TOOL_USE: f"tools {TEMPLATE}"})
    assert model.render(TOOL_CHAT).startswith("tools ")
    with pytest.raises(RequestError, match="no chat template for a chat without tools"):
        model.render(CHAT)


def test_chat_template_json_serves_a_checkpoint_that_has_no_other(load):
    stored = {"chat_template.json": {"chat_template": "json {{ messages | length }}"}}
    assert load(options={"chat_template": None}, files=stored).render(CHAT) == "json 2"


def test_an_end_token_that_is_written_as_text_or_with_a_point_still_ends_a_reply(load):
    assert load(files={"generation_config.json": {"eos_token_id": ["7", 9.0]}}).stop_tokens == (7, 9)


UNIGRAM = {"model": {"type": "Unigram", "unk_id": 0, "vocab": [[text, -1.0] for text in (*SPECIAL, "▁", "a")]}}


@pytest.mark.parametrize(
    ("layout", "message"),
    [
        ({"options": {"tokenizer_class": "CodeLlamaTokenizer"}}, "tokenizer_class = 'CodeLlamaTokenizer' is not"),
        ({"options": {"sanitize_control_tokens": True}}, "sanitize_control_tokens = True is not supported"),
        ({"options": {"fast_tokenizer_files": ["tokenizer.4.0.json"]}}, "fast_tokenizer_files = "),
        (
            {"base": sentencepiece, "tokenizer": UNIGRAM, "options": {"clean_up_tokenization_spaces": True}},
            "clean_up_tokenization_spaces = True is not supported",
        ),
        ({"config": {"eos_token_id": "</s>"}}, r"config\.json: eos_token_id is '</s>'; give a token id"),
        ({"options": {"eos_token": 2}}, r"tokenizer_config\.json: eos_token is 2: a token is a string"),
        ({"options": {"added_tokens_decoder": {"x": token("a")}}}, r"added_tokens_decoder\.x"),
        ({"options": {"chat_template": [TEMPLATE]}}, "chat_template should be a string, or a list of objects"),
        ({"files": {MAP: {"eos_token": {}}}}, r"special_tokens_map\.json: eos_token\.content"),
        ({"files": {ADDED: {"<x>": "many"}}}, r"added_tokens\.json\.<x> is 'many'"),
        ({"files": {JINJA: TEMPLATE, TOOL_USE: "{% for %}"}}, r"tool_use\.jinja: the chat template does not parse"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(load, layout, message):
    with pytest.raises(StartupError, match=message):
        load(**layout)


GIVEN = "given {{ messages | length }}"


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jinja", GIVEN),
        ("{model}.jinja", GIVEN),
        ("chat_template.json", json.dumps({"chat_template": GIVEN})),
        ("template.txt", "\ufeff" + json.dumps({"chat_template": [{"name": "default", "template": GIVEN}]})),
    ],
)
def test_the_flag_takes_jinja_or_json_and_replaces_all_stored_templates(load, tmp_path, name, content):
    (tmp_path / name).write_text(content, encoding="utf-8")
    for setting in str(tmp_path / name), content.removeprefix("\ufeff"):
        model = load(setting, files={TOOL_USE: TEMPLATE})
        assert model.render(CHAT) == model.render(TOOL_CHAT) == "given 2"


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jinja", "", "a.jinja is empty"),
        ("a.jinja", " \n", "a.jinja is empty"),
        ("a.json", '{"chat_template": ""}', "a.json is empty"),
        ("a.json", '{"eos_token": "</s>"}', "a.json is JSON, and has no template"),
        ("a.json", '{"chat_template": "{{ messages }}",}', "a.json is not valid JSON"),
        ("README.md", "Send messages to it.", "README.md is not a chat template"),
        ("missing.jinja", None, "missing.jinja' is neither a file nor a Jinja template"),
        ("${MODEL}.jinja", None, "is neither a file nor a Jinja template"),
    ],
)
def test_the_flag_refuses_what_is_no_template(load, tmp_path, name, content, message):
    if content is not None:
        (tmp_path / name).write_text(content)
    with pytest.raises(StartupError, match=message):
        load(str(tmp_path / name))


@pytest.mark.parametrize(
    "source",
    [
        "{{ messages | tojson(true, 1) }}",
        "{% set a = 1 %}{% generation %}{% set a = 2 %}{{ a }}{% endgeneration %}{{ a }}",
        "{{ messages[0].thinking }} {{ messages[0].reasoning_content }}",
    ],
    ids=["tojson by position", "the scope of generation", "thinking"],
)
def test_a_template_sees_what_it_sees_in_transformers(load, tmp_path, source):
    model = load(base=byte_level, files={JINJA: source})
    reasoning = {"reasoning": "Hm"} if "thinking" in source else {}
    message = {"role": "assistant", "content": "é"} | reasoning
    expected = AutoTokenizer.from_pretrained(tmp_path / "model").apply_chat_template([message], tokenize=False)
    assert model.render(Chat((ConversationMessage(**message),))) == expected

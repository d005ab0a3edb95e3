"""The template that pd supplies. Expected prompts follow the rules of DeepSeek's encoder."""

import json
import shutil

import pytest
from llguidance import LLMatcher, LLTokenizer
from tokenizers import Tokenizer

from pd.checkpoint.files import ModelFiles
from pd.config.settings import RoutingSettings
from pd.models.registry import parse_config
from router.errors import RequestError
from router.generation.input_processor import InputProcessor, SamplingDefaults
from router.query import Chat, ConversationMessage, FunctionCall, Query, Tool
from router.text.model import ModelTokenizer
from router.text.parsers.reply import ReplyParser
from router.text.vocabulary import Detokenizer

D = "\uff5cDSML\uff5c"
START, END, USER, ASSISTANT = (
    f"<\uff5c{name}\uff5c>" for name in ("begin▁of▁sentence", "end▁of▁sentence", "User", "Assistant")
)

RAIN = Tool("rain", "Is it wet?", {"properties": {"city": {"type": "string"}, "days": {"type": "array"}}})
TOOLS = (RAIN, Tool("now"))
ARGUMENTS = '{"city": "東京 <b>", "days": [1, "二"]}'
ASKED = ConversationMessage("user", "Wet?")
CALLED = ConversationMessage(
    "assistant", "", reasoning="Look.", tool_calls=(FunctionCall("b", "rain", ARGUMENTS), FunctionCall("a", "now", ""))
)
RESULTS = (ConversationMessage("tool", "yes", tool_call_id="b"), ConversationMessage("tool", "noon", tool_call_id="a"))
ANSWERED = ConversationMessage("assistant", "It is.", reasoning="So.")

CALLS = f"""

<{D}function_calls>
<{D}invoke name="rain">
<{D}parameter name="city" string="true">東京 <b></{D}parameter>
<{D}parameter name="days" string="false">[1, "二"]</{D}parameter>
</{D}invoke>
<{D}invoke name="now">

</{D}invoke>
</{D}function_calls>"""
EXCHANGE = f"{CALLS}{END}\n\n<function_results>\n<result>yes</result>\n<result>noon</result>\n</function_results>"


@pytest.fixture(scope="module")
def directory(tiny, tmp_path_factory):
    directory = shutil.copytree(tiny, tmp_path_factory.mktemp("deepseek") / "model")
    (directory / "chat_template.jinja").unlink()
    tokenizer = Tokenizer.from_file(str(directory / "tokenizer.json"))
    tokenizer.add_special_tokens([START, END, USER, ASSISTANT, D, "<think>", "</think>"])
    tokenizer.save(str(directory / "tokenizer.json"))
    return directory


@pytest.fixture
def load(cache, monkeypatch):
    changes = {"model_type": "deepseek_v32", "vocab_size": 2**16, "max_position_embeddings": 2**12}
    monkeypatch.setattr(
        "router.text.model.parse_config", lambda fields: parse_config(fields).model_copy(update=changes)
    )
    return lambda directory, **settings: ModelTokenizer(ModelFiles(str(directory), cache), RoutingSettings(**settings))


@pytest.fixture
def model(load, directory):
    return load(directory)


@pytest.mark.parametrize(
    ("messages", "thinking", "prompt"),
    [
        ((), None, "</think>"),
        ((), True, "<think>"),
        ((ANSWERED, ASKED), False, f"</think>It is.{END}{USER}Wet?{ASSISTANT}</think>"),
        ((CALLED, *RESULTS), False, f"</think>{EXCHANGE}\n\n</think>"),
        ((CALLED, *RESULTS), True, f"<think>Look.</think>{EXCHANGE}\n\n<think>"),
        ((CALLED, *RESULTS[::-1]), True, f"<think>Look.</think>{EXCHANGE}\n\n<think>"),
        (
            (CALLED, *RESULTS, ANSWERED, ASKED),
            True,
            f"</think>{EXCHANGE}\n\n</think>It is.{END}{USER}Wet?{ASSISTANT}<think>",
        ),
    ],
)
def test_only_reasoning_since_the_last_question_is_shown(model, messages, thinking, prompt):
    assert model.render(Chat((ASKED, *messages), thinking=thinking)) == f"{START}{USER}Wet?{ASSISTANT}{prompt}"


@pytest.mark.parametrize("name", ["thinking", "enable_thinking"])
def test_either_variable_switches_thinking_on(model, name):
    assert model.render(Chat((ASKED,), template_variables={name: True})).endswith(f"{ASSISTANT}<think>")


@pytest.mark.parametrize(
    ("messages", "ending", "opening"),
    [
        ((ASKED,), f"{USER}Wet?", f"{ASSISTANT}<think>"),
        ((ASKED, CALLED, *RESULTS), "</function_results>", "\n\n<think>"),
        ((ASKED, ANSWERED), f"<think>So.</think>It is.{END}", f"{ASSISTANT}<think>"),
    ],
)
def test_the_generation_prompt_only_opens_the_reply(model, messages, ending, opening):
    without = model.render(Chat(messages, thinking=True, add_generation_prompt=False))
    assert without.endswith(ending)
    assert model.render(Chat(messages, thinking=True)) == without + opening


def test_tools_follow_all_the_system_text(model):
    prompt = model.render(
        Chat((ConversationMessage("system", "Be brief."), ASKED, ConversationMessage("system", "Be kind.")), TOOLS)
    )
    described = json.dumps({"name": "rain", "description": "Is it wet?", "parameters": RAIN.parameters})
    assert prompt.startswith(f"{START}Be brief.\n\nBe kind.\n\n## Tools\n\nYou have access")
    assert prompt.endswith(
        f'format:\n<functions>\n{described}\n{{"name": "now"}}\n</functions>\n{USER}Wet?{ASSISTANT}</think>'
    )


@pytest.mark.parametrize(
    ("messages", "cause"),
    [
        ((ASKED, *RESULTS), "must follow the assistant's calls"),
        ((*RESULTS, ASKED, CALLED), "must follow the assistant's calls"),
        (
            (ASKED, ConversationMessage("assistant", "", tool_calls=(FunctionCall("a", "rain", '{"ci'),))),
            "rain are not a JSON object",
        ),
    ],
)
def test_what_the_format_cannot_hold_is_refused(model, messages, cause):
    with pytest.raises(RequestError, match=cause):
        model.render(Chat(messages))


def test_the_operators_template_and_the_checkpoints_come_first(load, directory, tiny):
    assert load(directory, chat_template="{{ messages[0].content }}!").render(Chat((ASKED,))) == "Wet?!"
    assert START not in load(tiny).render(Chat((ASKED,)))


def process(model, **choice):
    chat = Chat((ASKED,), TOOLS, callable_tools=TOOLS, thinking=True, **choice)
    return InputProcessor(model, SamplingDefaults({}, None)).process(Query((chat,)))[0]


def read(model, expected, reply):
    detokenizer = Detokenizer(model.vocabulary, model.vocabulary.special_tokens_except(expected.markup))
    return ReplyParser(expected).feed("".join(map(detokenizer.add, model.encode(reply, False))), last=True)


def test_the_parsers_are_chosen_by_themselves(model):
    assert read(model, process(model).parser_config, f"Look.</think>Wait.{CALLS}{END}") == [
        ("reasoning", "Look."),
        ("content", "Wait."),
        ("call", "rain"),
        ("arguments", ARGUMENTS),
        ("call", "now"),
        ("arguments", "{}"),
    ]


def test_a_required_call_is_enforced_after_the_reasoning(model, directory):
    required, call = process(model, must_call=True), f'[{{"name": "rain", "arguments": {ARGUMENTS}}}]'
    grammar = required.sampling.grammar
    assert (grammar.starts_in_reasoning, model.token_strings(grammar.reasoning_tokens)) == (
        True,
        ["<think>", "</think>"],
    )

    matcher = LLMatcher(LLTokenizer(str(directory / "tokenizer.json"), eos_token=0), grammar.source)
    assert matcher.consume_tokens(model.encode(call, False))
    assert matcher.is_accepting()
    deltas = read(model, required.parser_config, f"Look.</think>{call}")
    assert deltas == [("reasoning", "Look."), ("call", "rain"), ("arguments", ARGUMENTS)]

import json

import pytest
from openai.types.chat.completion_create_params import CompletionCreateParamsBase as ChatParams
from openai.types.completion_create_params import CompletionCreateParamsBase as CompletionParams

from router.errors import RequestError
from router.openai.bodies import ChatBody, CompletionBody
from router.openai.fields import load_json, validate
from router.query import Chat, Message

REQUIRED = {ChatBody: {"messages": [{"role": "user", "content": "Hi"}]}, CompletionBody: {"prompt": "Hi"}}


def read(kind=ChatBody, **fields):
    """The query and the unknown fields."""
    body = validate(kind, load_json(json.dumps(REQUIRED[kind] | fields)))
    return body.query(), list(body.unknown())


def refusal(kind=ChatBody, **fields):
    with pytest.raises(RequestError) as caught:
        read(kind, **fields)
    return caught.value.status, caught.value.param


@pytest.mark.parametrize(
    "raw",
    [b"", b"{", b"[]", b"\xff", b'{"prompt": NaN}', b'{"prompt": "\\ud800"}', b"[" * 100_000],
    ids=lambda raw: repr(raw[:20]),
)
def test_what_is_no_json_object_is_a_400(raw):
    with pytest.raises(RequestError, match="JSON") as caught:
        load_json(raw)
    assert caught.value.status == 400


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"messages": []}, "messages"),
        ({"messages": None}, "messages"),
        ({"messages": ["Hi"]}, "messages[0]"),
        ({"messages": [{"role": "robot", "content": "Hi"}]}, "messages[0].role"),
        ({"messages": [{"role": "user", "content": 5}]}, "messages[0].content"),
        ({"messages": [{"role": "user"}]}, "messages[0].content"),
        ({"max_tokens": "5"}, "max_tokens"),
        ({"max_tokens": True}, "max_tokens"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"temperature": -1}, "temperature"),
        ({"top_p": 1.5}, "top_p"),
        ({"seed": 2**64}, "seed"),
        ({"stream": "yes"}, "stream"),
        ({"logprobs": True, "top_logprobs": 21}, "top_logprobs"),
        ({"n": "two"}, "n"),
        ({"store": "yes"}, "store"),
        ({"logit_bias": {"5": 101}}, "logit_bias.5"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"tools": [{"function": {"name": "a b"}}]}, "tools[0].function.name"),
        ({"guided_regex": "a", "response_format": {"type": "json_object"}}, "guided_regex"),
        ({"chat_template_kwargs": {"messages": []}}, "chat_template_kwargs"),
        ({"stop": 5}, "stop"),
        ({"messages": [{"role": "user", "content": [{"type": "txt"}]}]}, "messages[0].content[0].type"),
        ({"messages": [{"role": "user", "content": [{"type": "text", "text": ""}] * 1001}]}, "messages[0].content"),
        ({"top_logprobs": 2}, "top_logprobs"),
    ],
)
def test_a_wrong_type_or_value_is_a_400_that_names_its_field(fields, param):
    assert refusal(**fields) == (400, param)


@pytest.mark.parametrize("prompt", [5, [1.5], [True], [1, "a"], {"text": "a"}])
def test_a_prompt_is_text_or_token_ids(prompt):
    assert refusal(CompletionBody, prompt=prompt) == (400, "prompt")


@pytest.mark.parametrize(
    ("name", "neutral", "asking"),
    [
        ("best_of", 1, 2),
        ("bad_words", [], ["a"]),
        ("store", False, True),
        ("modalities", ["text"], ["text", "audio"]),
    ],
)
def test_a_field_that_is_not_built_is_refused_by_name_unless_neutral(name, neutral, asking):
    assert read(**{name: neutral}) == read(**{name: None}) == read()
    assert refusal(**{name: asking}) == (501, name)


def test_images_are_refused():
    content = [{"type": "image_url", "image_url": {"url": "data:,"}}]
    assert refusal(messages=[{"role": "user", "content": content}]) == (501, "messages[0].content[0].image_url")


@pytest.mark.parametrize(("kind", "params"), [(ChatBody, ChatParams), (CompletionBody, CompletionParams)])
def test_no_field_of_the_openai_client_is_dropped_in_silence(kind, params):
    for name in params.__annotations__.keys() - kind.model_fields.keys():
        try:
            assert read(kind, **{name: "something"})[1] == [name]
        except RequestError as error:
            assert error.param == name


def test_unknown_fields_are_accepted_and_named():
    messages = [{"role": "user", "content": "Hi", "mood": "fine"}]
    query, unknown = read(messages=messages, flavour=1, stream_options={"continuous_usage_stats": True})
    assert (query, set(unknown)) == (
        read()[0],
        {"flavour", "messages[0].mood", "stream_options.continuous_usage_stats"},
    )


def test_a_name_that_is_refused_at_the_top_is_merely_unknown_deeper_down():
    content = [{"type": "text", "text": "Hi", "priority": 1}]
    assert read(messages=[{"role": "user", "content": content}])[1] == ["messages[0].content[0].priority"]


def test_a_strict_function_is_named_only_where_it_is_not_enforced():
    tools = [{"function": {"name": "f", "strict": True}}]
    assert [read(tools=tools, tool_choice=choice)[1] for choice in ("required", "auto")] == [
        [],
        ["tools[0].function.strict"],
    ]


def test_parts_roles_and_limits_are_read_as_openai_does():
    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
    query, _ = read(messages=[{"role": "developer", "content": parts}], max_tokens=5, max_completion_tokens=7)
    assert (query.prompts, query.max_tokens) == ((Chat((Message("system", "a\nb"),)),), 7)
    assert (read()[0].usual_max_tokens, read(CompletionBody)[0].usual_max_tokens) == (None, 16)


def test_a_body_with_many_mistakes_is_refused_at_the_first():
    with pytest.raises(RequestError) as caught:
        read(messages=[{"role": "user", "content": [1] * 500}] * 500)
    assert caught.value.__cause__.error_count() == 1

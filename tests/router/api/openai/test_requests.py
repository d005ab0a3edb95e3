"""How request bodies are validated and converted to queries."""

import json

import pytest
from openai.types.chat.completion_create_params import CompletionCreateParamsBase as ChatParams
from openai.types.completion_create_params import CompletionCreateParamsBase as CompletionParams

from pd.config import capabilities
from router.api.openai import unsupported
from router.api.openai.requests import ChatBody, CompletionBody
from router.api.validation import load_json, validate
from router.errors import RequestError
from router.query import Chat, ConversationMessage

REQUIRED = {ChatBody: {"messages": [{"role": "user", "content": "Hi"}]}, CompletionBody: {"prompt": "Hi"}}


def read(kind=ChatBody, **fields):
    """The query and the unknown fields."""
    body = validate(kind, load_json(json.dumps(REQUIRED[kind] | fields)))
    return body.to_query(), list(body.unknown_fields())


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
def test_a_field_that_is_unsupported_is_refused_by_name_unless_neutral(name, neutral, asking):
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
    query, unknown = read(messages=messages, flavour=1, stream_options={"colour": True})
    assert (query, set(unknown)) == (
        read()[0],
        {"flavour", "messages[0].mood", "stream_options.colour"},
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
    assert (query.prompts, query.max_tokens) == ((Chat((ConversationMessage("system", "a\nb"),)),), 7)
    assert (read()[0].api_default_max_tokens, read(CompletionBody)[0].api_default_max_tokens) == (None, 16)


def test_a_body_with_many_mistakes_is_refused_at_the_first():
    with pytest.raises(RequestError) as caught:
        read(messages=[{"role": "user", "content": [1] * 500}] * 500)
    assert caught.value.__cause__.error_count() == 1


SCHEMA = {"type": "object", "properties": {"a": {"type": "integer"}}}
TAGS = {"structures": [{"begin": "<f>", "schema": SCHEMA, "end": "</f>"}], "triggers": ["<f"]}


def structure(**fields):
    query, unknown = read(**fields)
    assert not unknown
    return query.structured_output.kind, query.structured_output.value


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"regex": "a+"}, ("regex", "a+")),
        ({"ebnf": 'root ::= "a"'}, ("ebnf", 'root ::= "a"')),
        ({"json_schema": json.dumps(SCHEMA)}, ("json", SCHEMA)),
        ({"json_schema": SCHEMA}, ("json", SCHEMA)),
        ({"response_format": {"type": "json_schema", "schema": SCHEMA}}, ("json", SCHEMA)),
        ({"structural_tag": json.dumps(TAGS)}, ("structural_tag", TAGS)),
    ],
)
def test_sglangs_fields_ask_for_structured_output(fields, expected):
    assert structure(**fields) == expected


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ({"max_new_tokens": 7}, {"max_tokens": 7}),
        ({"max_new_tokens": 7, "max_tokens": 7}, {"max_tokens": 7}),
        ({"min_new_tokens": 7}, {"min_tokens": 7}),
        ({"sampling_seed": 7}, {"seed": 7}),
        ({"no_stop_trim": True}, {"include_stop_str_in_output": True}),
        ({"thinking": {"type": "enabled"}}, {"enable_thinking": True}),
        ({"thinking": {"type": "disabled"}}, {"enable_thinking": False}),
        ({"thinking": {"effort": "low"}}, {"reasoning_effort": "low"}),
        ({"reasoning": {"enabled": False}}, {"enable_thinking": False}),
        ({"reasoning": {"effort": "none"}}, {"reasoning_effort": "none"}),
    ],
)
def test_sglangs_names_mean_what_vllms_do(theirs, ours):
    assert read(**theirs) == read(**ours) != read()


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"max_tokens": 5, "max_new_tokens": 6}, "max_new_tokens"),
        ({"max_new_tokens": 0}, "max_new_tokens"),
        ({"seed": 0, "sampling_seed": 1}, "sampling_seed"),
        ({"enable_thinking": False, "thinking": {"type": "enabled"}}, "thinking"),
        ({"regex": "a", "ebnf": 'root ::= "a"'}, "ebnf"),
        ({"json_schema": "{"}, "json_schema"),
        ({"response_format": {"type": "json_object", "schema": SCHEMA}}, "response_format.type"),
        ({"response_format": {"type": "text"} | TAGS}, "response_format.type"),
    ],
)
def test_fields_that_contradict_each_other_are_a_400(fields, param):
    assert refusal(**fields) == (400, param)


def test_extra_key_separates_cached_prefixes_as_cache_salt_does():
    bodies = [{}, {"cache_salt": "a"}, {"extra_key": "a"}, {"extra_key": "b"}, {"cache_salt": "a", "extra_key": "b"}]
    assert len({read(**fields)[0].cache_salt for fields in bodies}) == len(bodies)


# Fields of vLLM 0.36 and SGLang 1.0, each with that server's default and a value that changes its reply.
PEER_FIELDS = {
    "beam_width": (None, 4),
    "custom_logit_processor": (None, "code"),
    "custom_params": (None, {"thinking_budget": 5}),
    "include_reasoning": (True, False),
    "input_ids": (None, [1, 2]),
    "kv_transfer_params": (None, {"do_remote_decode": True}),
    "logprob_token_ids": (None, [5]),
    "lora_path": (None, "adapter"),
    "repetition_detection": (None, {"max_pattern_size": 3, "min_count": 2}),
    "return_hidden_states": (False, "last"),
    "return_prompt_text": (None, True),
    "return_prompt_token_ids": (False, True),
    "return_routed_experts": (False, True),
    "return_token_offsets": (False, True),
    "separate_reasoning": (True, False),
    "session_params": (None, {"id": "a"}),
    "stop_regex": (None, ["a+"]),
    "stream_reasoning": (True, False),
    "thinking_token_budget": (None, 100),
    "vllm_xargs": (None, {"a": 1}),
    "watermark": (None, {"key": "a"}),
}


@pytest.mark.parametrize("kind", [ChatBody, CompletionBody])
def test_a_peers_field_that_would_change_the_reply_is_refused_by_name(kind):
    assert read(kind, **{name: default for name, (default, _) in PEER_FIELDS.items()}) == read(kind)
    for name, (_, asking) in PEER_FIELDS.items():
        assert refusal(kind, **{name: asking}) == (501, name)


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"messages": [{"role": "assistant", "content": "Hi", "prefix": True}]}, "messages[0].prefix"),
        ({"messages": [{"role": "system", "content": "Hi", "tools": [{}]}]}, "messages[0].tools"),
        ({"tools": [{"function": {"name": "f", "defer_loading": True}}]}, "tools[0].function.defer_loading"),
        ({"thinking": {"type": "enabled", "budget_tokens": 1024}}, "thinking.budget_tokens"),
        ({"structured_outputs": {"json": SCHEMA, "whitespace_pattern": " *"}}, "structured_outputs.whitespace_pattern"),
        ({"response_format": {"type": "structural_tag", "at_least_one": True} | TAGS}, "response_format.at_least_one"),
        ({"structural_tag": json.dumps(TAGS | {"at_least_one": True})}, "structural_tag.at_least_one"),
    ],
)
def test_a_nested_field_that_would_change_the_reply_is_refused_by_its_path(fields, param):
    assert refusal(**fields) == (501, param)


def test_each_refusal_names_a_capability_that_the_cluster_lists():
    tables = [table for name, table in vars(unsupported).items() if name.startswith("UNSUPPORTED_")]
    assert {field.capability for table in tables for field in table.values()} == set(
        capabilities.UNSUPPORTED_CAPABILITIES
    )

"""Sampling, text, grammars and enforced tool calls, through the openai client."""

import asyncio
import json
import re
import subprocess
from typing import Literal

import jsonschema
import openai
import pydantic
import pytest
from openai.lib.streaming.chat import ChatCompletionStreamState
from openai.types.chat import ChatCompletion
from transformers import AutoTokenizer

from tests.support.checkpoints import logprob_errors, random_prompt
from tests.support.processes import PD, fetch
from tests.support.traps import rig
from wire.messages import Token

HELLO = [{"role": "user", "content": "Hello"}]


class Pet(pydantic.BaseModel):
    kind: Literal["cat", "犬"]
    legs: int = pydantic.Field(ge=0, le=8)
    name: str = pydantic.Field(max_length=12)


class Home(pydantic.BaseModel):
    pets: list[Pet] = pydantic.Field(min_length=2, max_length=3)


TOOLS = [
    {
        "type": "function",
        "function": {"name": "adopt", "parameters": Home.model_json_schema() | {"additionalProperties": False}},
    },
    {"type": "function", "function": {"name": "wait"}},
]
TOOLS[0]["function"]["parameters"]["$defs"]["Pet"]["additionalProperties"] = False


@pytest.fixture(scope="module")
def nodes(tiny, tmp_path_factory):
    with rig(tiny, tmp_path_factory.mktemp("traps"), "prefill", "decode-0", dtype="float32") as made:
        yield made


@pytest.fixture
def cluster(nodes):
    yield nodes.cluster
    nodes.cluster.wait_until_idle()


def arguments(cluster, fields):
    """Splits off the fields that the client does not know."""
    known = {"stream", "n", "stop", "seed", "max_tokens", "tools", "tool_choice", "response_format", "echo", "logprobs"}
    fields = {"seed": 1, "max_tokens": 400} | fields
    own = {name: fields.pop(name) for name in known & fields.keys()}
    return own | {"model": cluster.model, "extra_body": fields}


def chat(cluster, messages=HELLO, **fields):
    return cluster.client.chat.completions.create(messages=messages, **arguments(cluster, fields))


def complete(cluster, prompt="Once", **fields):
    return cluster.client.completions.create(prompt=prompt, **arguments(cluster, {"max_tokens": 30} | fields))


def test_pd_probe_passes_every_claim(cluster):
    table = subprocess.check_output([PD, "probe", cluster.url], text=True).splitlines()[1:]
    claims = fetch(f"{cluster.url}/capabilities")[2]["capabilities"]
    assert [line.split() for line in table] == [
        [name, *(["yes", "passed"] if has else ["no"])] for name, has in claims.items()
    ]
    assert sum(claims.values()) >= 23


def test_n_choices_cost_one_prefill_and_one_transfer(cluster):
    before = {counter: cluster.total(counter, "decode") for counter in ("prompt_tokens_computed", "kv_bytes_received")}
    prefilled = cluster.total("prompt_tokens_computed", "prefill")
    prompt = random_prompt(161, "choices")
    reply = complete(cluster, prompt, n=4, ignore_eos=True)
    cluster.wait_until_idle()

    assert cluster.total("prompt_tokens_computed", "prefill") - prefilled == 160
    assert [cluster.total(counter, "decode") - count for counter, count in before.items()] == [4, 160 * 1024]
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (161, 4 * 30)
    assert len({choice.text for choice in reply.choices}) == 4
    assert reply.choices[0].text == complete(cluster, prompt, ignore_eos=True).choices[0].text


def test_a_list_of_prompts_streams_to_what_each_gets_alone(cluster):
    prompts, texts = ["Once", "Twice upon"], [""] * 4
    for chunk in complete(cluster, prompts, n=2, stream=True):
        texts[chunk.choices[0].index] += chunk.choices[0].text
    assert texts == [choice.text for prompt in prompts for choice in complete(cluster, prompt, n=2).choices]


@pytest.mark.parametrize("shown", [False, True])
def test_a_stop_string_cuts_across_tokens_and_frees_the_rest(cluster, shown):
    wanted = {"guided_regex": "one, two, three, four(, more){150}", "max_tokens": 2000}
    fields = wanted | {"stop": ["two, three, f", "wo, th"], "include_stop_str_in_output": shown}
    [choice] = complete(cluster, **fields).choices
    assert (choice.text, choice.finish_reason, choice.stop_reason) == ("one, t" + "wo, th" * shown, "stop", "wo, th")
    assert "".join(chunk.choices[0].text for chunk in complete(cluster, stream=True, **fields)) == choice.text


def test_echo_scores_the_prompt_as_transformers_does(cluster, tiny):
    prompt = random_prompt(70, "echo")
    for max_tokens in (0, 1):
        reply = complete(
            cluster, [prompt], echo=True, logprobs=1, max_tokens=max_tokens, return_tokens_as_token_ids=True
        )
        scores = reply.choices[0].logprobs.token_logprobs
        assert (scores[0], len(scores), reply.usage.completion_tokens) == (None, 70 + max_tokens, max_tokens)
        tokens = [Token(id=token, logprob=score) for token, score in zip(prompt[1:], scores[1:], strict=False)]
        assert max(logprob_errors(tiny, prompt[:1], tokens)) < 1e-3
    assert (
        complete(cluster, "Once 字", echo=True).choices[0].text
        == "Once 字" + complete(cluster, "Once 字").choices[0].text
    )


def test_logprobs_have_true_bytes(cluster):
    [choice] = chat(cluster, guided_choice=["犬🙂"], logprobs=True, top_logprobs=20).choices
    *entries, _ = choice.logprobs.content
    assert b"".join(bytes(entry.bytes) for entry in entries).decode() == choice.message.content == "犬🙂"
    assert {len(entry.top_logprobs) for entry in entries} == {20}


def test_cached_tokens_are_those_that_nobody_computed_and_a_salt_keeps_prefixes_apart(cluster):
    def cached(**fields):
        before = cluster.total("prompt_tokens_computed")
        count = complete(cluster, random_prompt(100, "salt"), **fields).usage.prompt_tokens_details.cached_tokens
        cluster.wait_until_idle()
        assert cluster.total("prompt_tokens_computed") - before == 100 - count
        return count

    assert [cached(), cached(), cached(cache_salt="a"), cached(cache_salt="b"), cached(cache_salt="a")] == [
        0,
        96,
        0,
        0,
        96,
    ]


def test_tokenize_and_detokenize_agree_with_transformers(cluster, tiny):
    tokenizer = AutoTokenizer.from_pretrained(tiny)
    tokens = fetch(f"{cluster.url}/tokenize", {"messages": HELLO})[2]["tokens"]
    assert tokens == tokenizer.apply_chat_template(HELLO, add_generation_prompt=True)["input_ids"]
    assert fetch(f"{cluster.url}/tokenize", {"prompt": "a 字"})[2]["count"] == len(tokenizer.encode("a 字"))
    assert fetch(f"{cluster.url}/detokenize", {"tokens": tokens})[2] == {"prompt": tokenizer.decode(tokens)}


def test_parse_gives_a_pydantic_model_with_both_clients(cluster):
    request = {"model": cluster.model, "messages": HELLO, "response_format": Home, "seed": 2}

    async def parse_streamed():
        async with (
            openai.AsyncOpenAI(base_url=cluster.client.base_url, api_key="unused") as client,
            client.chat.completions.stream(**request) as stream,
        ):
            return await stream.get_final_completion()

    parsed = cluster.client.chat.completions.parse(**request).choices[0].message.parsed
    assert isinstance(parsed, Home)
    assert asyncio.run(parse_streamed()).choices[0].message.parsed == parsed


@pytest.mark.parametrize(
    "fields",
    [
        {"n": 2, "stop": ["e"], "logprobs": True, "top_logprobs": 2},
        {"min_p": 0.1, "presence_penalty": 1, "logit_bias": {70: 3}, "min_tokens": 9, "max_tokens": 20},
        {"guided_regex": "[ab]{9}"},
        {"tools": TOOLS, "tool_choice": "required", "parallel_tool_calls": False},
    ],
    ids=["text", "sampling", "grammar", "tools"],
)
async def test_the_async_client_streams_what_the_sync_one_gets_whole(cluster, fields):
    def summary(choice):
        calls = [(call.function.name, call.function.arguments) for call in choice.message.tool_calls or ()]
        return choice.message.content or "", calls, choice.finish_reason, choice.logprobs and choice.logprobs.content

    state = ChatCompletionStreamState()
    async with openai.AsyncOpenAI(base_url=cluster.client.base_url, api_key="unused") as client:
        async for chunk in await client.chat.completions.create(
            messages=HELLO, stream=True, **arguments(cluster, fields)
        ):
            state.handle_chunk(chunk)
    assert list(map(summary, state.current_completion_snapshot.choices)) == list(
        map(summary, chat(cluster, **fields).choices)
    )


TAGS = {"structures": [{"begin": "<f=1>", "schema": {"enum": [7]}, "end": "</f>"}], "triggers": ["<"]}


@pytest.mark.parametrize(
    ("fields", "pattern"),
    [
        ({"structured_outputs": {"regex": r"[0-9]{3}-[a-c]{2}"}}, r"[0-9]{3}-[a-c]{2}"),
        ({"structured_outputs": {"choice": ["yes", 'n"o']}}, 'yes|n"o'),
        ({"structured_outputs": {"grammar": 'root ::= "(" root ")" | "x"'}}, r"\(*x\)*"),
        ({"structured_outputs": {"json": '{"const": {"a": [1]}}'}}, r'\{"a": \[1\]\}'),
        ({"guided_choice": ["ab"], "min_tokens": 20}, "ab"),
    ],
)
def test_a_reply_obeys_its_constraint(cluster, fields, pattern):
    for choice in chat(cluster, n=3, **fields).choices:
        assert (bool(re.fullmatch(pattern, choice.message.content)), choice.finish_reason) == (True, "stop")


def test_json_object_and_structural_tags(cluster, tiny):
    tokenizer = AutoTokenizer.from_pretrained(tiny)
    [brace], [quote], [angle] = map(tokenizer.encode, '}"<')
    reply = chat(cluster, response_format={"type": "json_object"}, logit_bias={brace: 6, quote: 7})
    assert isinstance(json.loads(reply.choices[0].message.content), dict)

    reply = chat(cluster, response_format={"type": "structural_tag"} | TAGS, logit_bias={angle: 4}, max_tokens=200)
    _, *tagged, _ = reply.choices[0].message.content.replace("</f>", "|").split("<")
    assert tagged
    assert all(text.startswith("f=1>7|") for text in tagged)


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"guided_regex": "("}, "guided_regex"),
        ({"guided_grammar": "root ::= other"}, "guided_grammar"),
        ({"response_format": {"type": "json_schema", "json_schema": {"schema": {"type": "cat"}}}}, "response_format"),
        ({"tools": [{"function": {"name": "f", "parameters": {"required": 5}}}], "tool_choice": "required"}, "tools"),
    ],
)
def test_a_bad_grammar_is_a_400_before_any_prefill(cluster, fields, param):
    before = cluster.total("prompt_tokens_computed")
    with pytest.raises(openai.BadRequestError) as caught:
        chat(cluster, stream=True, **fields)
    assert (caught.value.param, cluster.total("prompt_tokens_computed")) == (param, before)


@pytest.mark.parametrize(
    "fields",
    [
        {"guided_grammar": "start: r0\n" + "".join(f'r{n}: "a" r{n + 1}\n' for n in range(9000)) + 'r9000: "b"'},
        {"guided_regex": "a?" * 100_000},
    ],
    ids=["overflows the stack", "never ends"],
)
def test_a_grammar_that_would_take_the_node_down_is_a_400(cluster, fields):
    before = cluster.nodes()
    with pytest.raises(openai.BadRequestError, match=r"nested too deeply|within 5 s"):
        chat(cluster, **fields)
    assert chat(cluster, guided_choice=[str(len(str(fields)))]).choices[0].finish_reason == "stop"
    assert [node["pid"] for node in cluster.nodes()] == [node["pid"] for node in before]


def test_a_required_call_goes_round_trip_on_a_model_that_knows_no_tools(cluster):
    reply = chat(cluster, tools=TOOLS, tool_choice={"type": "function", "function": {"name": "adopt"}})
    message = ChatCompletion.model_validate(reply.to_dict()).choices[0].message
    [call] = message.tool_calls
    jsonschema.validate(json.loads(call.function.arguments), TOOLS[0]["function"]["parameters"])
    assert (call.function.name, message.content, reply.choices[0].finish_reason) == ("adopt", None, "tool_calls")

    messages = [*HELLO, message.to_dict(), {"role": "tool", "tool_call_id": call.id, "content": "They are home."}]
    [second] = chat(cluster, messages, tools=TOOLS[1:], tool_choice="required", parallel_tool_calls=False).choices
    assert [(each.function.name, each.function.arguments) for each in second.message.tool_calls] == [("wait", "{}")]

    tokens = fetch(f"{cluster.url}/tokenize", {"messages": messages, "tools": TOOLS})[2]["tokens"]
    prompt = fetch(f"{cluster.url}/detokenize", {"tokens": tokens})[2]["prompt"]
    assert all(text in prompt for text in ('"name": "wait"', '"pets": [{', "They are home."))


def test_a_call_that_is_cut_off_finishes_with_length(cluster):
    [choice] = chat(cluster, tools=TOOLS[:1], tool_choice="required", max_tokens=45).choices
    assert (choice.finish_reason, choice.message.tool_calls[0].function.name) == ("length", "adopt")
    assert chat(cluster, tools=TOOLS[:1], tool_choice="required", stop="legs").choices[0].finish_reason == "stop"


def test_a_decode_node_killed_inside_a_json_reply_changes_no_byte_of_it(nodes, cluster):
    prompt = random_prompt(50, "json")
    fields = {"guided_json": TOOLS[0]["function"]["parameters"], "n": 2, "max_tokens": 400, "logprobs": 2, "echo": True}
    fields |= {"presence_penalty": 0.5, "frequency_penalty": 0.3, "repetition_penalty": 1.2, "min_p": 0.01}
    fields |= {"logit_bias": {70: 2}, "min_tokens": 30, "stop": ["never"], "cache_salt": "s"}
    expected = complete(cluster, prompt, **fields).choices
    assert {choice.finish_reason for choice in expected} == {"stop"}

    trap = nodes.trap("step at 70")
    answer = nodes.in_background(lambda: complete(cluster, prompt, **fields))
    trap.wait()
    nodes.kill("decode-0")
    nodes.start("decode-1")
    assert answer.result().choices == expected
    assert "decode-0 was lost" in cluster.process.log


def test_a_silent_stream_gets_its_headers_and_then_comments(nodes, cluster):
    trap = nodes.trap("step at 0")
    stream = cluster.stream(random_prompt(40, "silent"), 1)
    lines = stream.response.iter_lines()
    assert (stream.response.headers["X-Accel-Buffering"], next(lines)) == ("no", ": keep-alive")
    trap.wait()
    trap.release()
    assert [line[:7] for line in lines if line] == ["data: {", "data: ["]

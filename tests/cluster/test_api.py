"""The routes, as clients see them."""

import subprocess

import openai
import pytest
from openai.types import Completion
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from tests.support.checkpoints import TINY_CONTEXT, TINY_VOCABULARY, random_prompt
from tests.support.processes import PD, fetch, open_request, serve

MESSAGES = [{"role": "user", "content": "Tell me a story."}]


@pytest.fixture(scope="module")
def cluster(tiny):
    with serve(tiny, kv_tokens=2048) as cluster:
        yield cluster
        cluster.wait_until_idle()


def chat(cluster, **options):
    fixed = {"seed": 3, "max_tokens": 60, "logprobs": True, "top_logprobs": 2, "extra_body": {"ignore_eos": True}}
    return cluster.client.chat.completions.create(model=cluster.model, messages=MESSAGES, **fixed | options)


def test_a_chat_stream_joins_to_the_whole_reply(cluster):
    whole = ChatCompletion.model_validate(chat(cluster).to_dict())
    stream = chat(cluster, stream=True, stream_options={"include_usage": True})
    first, *middle, last = (ChatCompletionChunk.model_validate(chunk.to_dict()) for chunk in stream)
    choices = [chunk.choices[0] for chunk in middle]

    assert first.choices[0].delta.role == "assistant"
    assert "".join(choice.delta.content for choice in choices) == whole.choices[0].message.content
    assert [entry for choice in choices for entry in choice.logprobs.content] == whole.choices[0].logprobs.content
    assert [choice.finish_reason for choice in choices] == [None] * 59 + ["length"]
    assert (last.choices, last.usage.total_tokens) == ([], whole.usage.total_tokens)
    assert whole.usage.total_tokens == whole.usage.prompt_tokens + 60


def test_a_completion_stream_joins_to_the_whole_reply(cluster):
    request = {"model": cluster.model, "prompt": "Once", "seed": 5, "extra_body": {"ignore_eos": True}}
    whole = Completion.model_validate(cluster.client.completions.create(**request).to_dict())
    chunks = list(cluster.client.completions.create(**request, stream=True))
    assert "".join(chunk.choices[0].text for chunk in chunks) == whole.choices[0].text
    assert whole.usage.completion_tokens == 16
    assert not any(chunk.usage for chunk in chunks)


def test_a_stream_is_server_sent_events_that_end_with_done(cluster):
    with open_request(cluster, prompt="Once", max_tokens=1, stream=True) as connection:
        response = connection.getresponse()
        chunk, done, rest = response.read().split(b"\n\n")
    assert response.headers["Content-Type"] == "text/event-stream"
    assert (chunk[:7], done, rest) == (b"data: {", b"data: [DONE]", b"")


def test_a_seed_fixes_the_reply_and_without_one_replies_differ(cluster):
    texts = [chat(cluster, seed=seed).choices[0].message.content for seed in (1, 1, 2, None, None)]
    assert texts[0] == texts[1]
    assert len(set(texts)) == 4


@pytest.mark.parametrize("options", [{"top_k": 1}, {"top_p": 0}, {"temperature": 0}])
def test_each_sampling_field_reaches_the_sampler(cluster, options):
    def always_the_likeliest(**options):
        return all(token.id == token.top[0][0] for token in cluster.complete([1, 2, 3], 30, **options))

    assert always_the_likeliest(**options)
    assert not always_the_likeliest()


def test_a_short_suffix_is_prefilled_by_the_decode_node(cluster):
    def computed_remotely(length):
        cluster.wait_until_idle()
        before = cluster.total("prompt_tokens_computed", "prefill")
        received = cluster.total("kv_bytes_received")
        cluster.complete(random_prompt(length))
        cluster.wait_until_idle()
        return cluster.total("prompt_tokens_computed", "prefill") - before, cluster.total(
            "kv_bytes_received"
        ) > received

    assert [computed_remotely(length) for length in (16, 17)] == [(0, False), (16, True)]


@pytest.mark.parametrize(
    ("body", "status", "words"),
    [
        (b"{", 400, "not valid JSON"),
        ({"prompt": "a", "max_tokens": "many"}, 400, "`max_tokens`"),
        ({"prompt": ""}, 400, "empty"),
        ({"prompt": [1, TINY_VOCABULARY]}, 400, f"token id {TINY_VOCABULARY}"),
        ({"prompt": [-1]}, 400, "token id -1"),
        ({"prompt": [1] * TINY_CONTEXT}, 400, f"{TINY_CONTEXT} tokens"),
        ({"prompt": "a" * 1_000_000}, 400, f"{TINY_CONTEXT} tokens"),
        ({"prompt": [1] * 2040, "max_tokens": 9}, 400, "2048 tokens"),
        ({"prompt": "a", "model": "other"}, 404, "'other'"),
        (b" " * (8 * 2**20 + 1), 413, "8 MiB"),
        ({"prompt": "a", "suffix": "b"}, 501, "`suffix`"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_bad_input_gets_openais_envelope_before_any_stream(cluster, body, status, words):
    body = body | {"stream": True} if isinstance(body, dict) else body
    found, headers, reply = fetch(f"{cluster.url}/v1/completions", body)
    assert (found, reply["error"].keys()) == (status, {"message", "type", "param", "code"})
    assert words in reply["error"]["message"]
    assert headers["x-should-retry"] == ("false" if status == 501 else None)


def test_a_request_may_fill_the_pool_exactly(cluster):
    assert len(cluster.complete([1] * 2040, max_tokens=8)) == 8


def test_unknown_fields_are_named_in_a_header_and_stay_text(cluster):
    status, headers, _ = fetch(f"{cluster.url}/v1/completions", {"prompt": "a", "flavour": 1, "a\r\nb: c": 2})
    assert (status, headers["x-pd-unknown-fields"]) == (200, "flavour, a%0D%0Ab%3A%20c")


def test_capabilities_are_on_router_and_nodes_and_a_false_one_is_refused(cluster):
    urls = [cluster.url, *(node["url"] for node in cluster.nodes())]
    router, *nodes = (fetch(f"{url}/capabilities")[2] for url in urls)
    assert [node["capabilities"]["penalties"] for node in nodes] == [False, True]
    assert (router["protocol_version"], router["profile"], router["exact"]) == (2, "llama", True)
    assert (router["capabilities"]["logprobs"], router["capabilities"]["storage"]) == (True, False)
    assert [fetch(f"{url}/{route}")[0] for url in urls for route in ("health", "live")] == [200] * 6

    with pytest.raises(openai.APIStatusError) as caught:
        chat(cluster, store=True)
    assert (caught.value.code, caught.value.param) == ("capability_unavailable", "store")


def test_the_model_is_listed(cluster):
    assert [model.id for model in cluster.client.models.list()] == [cluster.model]
    assert cluster.client.models.retrieve(cluster.model).id == cluster.model


def test_pd_status_shows_each_node(cluster):
    lines = subprocess.check_output([PD, "status", f"{cluster.url}/v1"], text=True).splitlines()
    expected = [[node["id"], node["role"], "ready", node["host"], str(node["pid"])] for node in cluster.nodes()]
    assert [line.split()[:5] for line in lines[2:-1]] == expected
    assert [row[0] for row in expected] == ["prefill-0", "decode-0"]

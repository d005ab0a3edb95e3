"""A real model through the whole cluster, against transformers in float32."""

import statistics

import psutil
import pytest
from transformers import AutoTokenizer

from tests.support.checkpoints import SMOL, STORY, logprob_errors, oracle_logprobs
from tests.support.processes import fetch, open_request, serve, wait_until

CHUNK = 64
KV_BYTES_PER_TOKEN = 30 * 2 * 3 * 64  # layers, K and V, heads, head size; times the dtype's bytes

# The decode node sees a prompt of this length, and the prefill node one token less.
BORDERS = (16, 32, 48, CHUNK, 2 * CHUNK)
LENGTHS = sorted({1, 2, *(border + step for border in BORDERS for step in (-1, 0, 1, 2))})


@pytest.fixture(scope="module")
def tokenizer():
    return AutoTokenizer.from_pretrained(SMOL)


@pytest.fixture(scope="module")
def cluster():
    with serve(SMOL, local_prefill_below=0, kv_tokens=4096) as cluster:
        yield cluster


def errors(cluster, tokenizer, lengths, dtype_bytes):
    story = tokenizer.encode(STORY)
    prompts = [story[index * 3 :][:length] for index, length in enumerate(lengths)]
    assert list(map(len, prompts)) == list(lengths)

    received = cluster.total("kv_bytes_received")
    replies = [cluster.complete(prompt, 6) for prompt in prompts]
    expected = received + sum(length - 1 for length in lengths) * KV_BYTES_PER_TOKEN * dtype_bytes
    wait_until(lambda: cluster.total("kv_bytes_received") == expected)
    return [error for pair in zip(prompts, replies, strict=True) for error in logprob_errors(SMOL, *pair)]


def test_float32_follows_transformers(tokenizer):
    with serve(SMOL, dtype="float32", local_prefill_below=0, chunk_tokens=CHUNK, kv_tokens=4096) as cluster:
        assert max(errors(cluster, tokenizer, LENGTHS, dtype_bytes=4)) < 1e-3


def test_bfloat16_stays_near_transformers(cluster, tokenizer):
    found = errors(cluster, tokenizer, [*LENGTHS, 255, 256, 257, 258], dtype_bytes=2)
    assert max(found) < 0.25
    assert statistics.mean(found) < 0.025


def test_the_openai_client_chats_and_the_reply_ends_by_itself(cluster, tokenizer):
    messages = [{"role": "user", "content": "What is the capital of France?"}]
    reply = cluster.client.chat.completions.create(model=SMOL, messages=messages, temperature=0)
    text = reply.choices[0].message.content
    assert "Paris" in text
    assert reply.choices[0].finish_reason == "stop"

    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    generated = [*tokenizer.encode(text), tokenizer.eos_token_id]
    assert oracle_logprobs(SMOL, prompt, generated).argmax(-1).tolist() == generated
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (len(prompt), len(generated))


def test_a_hang_up_in_the_middle_of_a_transfer_ends_the_prefill(cluster):
    [decode] = cluster.nodes("decode")
    computed = cluster.total("prompt_tokens_computed")
    with open_request(cluster, prompt=list(range(1000, 5000))):
        wait_until(lambda: cluster.total("kv_bytes_received") > decode["kv_bytes_received"])
        [tenancy] = fetch(f"{decode['url']}/tenancies")[2]["tenancies"]
        assert (tenancy["state"], tenancy["live_writers"]) == ("transferring", 1)

    cluster.wait_until_idle()
    assert cluster.total("prompt_tokens_computed") - computed < 3999


@pytest.mark.parametrize("stream", [False, True])
def test_a_hang_up_in_the_middle_of_a_reply_ends_it(cluster, stream):
    generated = cluster.total("tokens_generated")
    with open_request(cluster, prompt="Once upon a time", max_tokens=2000, stream=stream):
        wait_until(lambda: cluster.total("tokens_generated") > generated)
    cluster.wait_until_idle()
    assert cluster.total("tokens_generated") - generated < 1000


def test_nodes_map_one_copy_of_the_weights_and_the_router_loads_no_torch(cluster, cache):
    def packed_weights(pid):
        return [area for area in psutil.Process(pid).memory_maps() if area.path.startswith(str(cache / "weights"))]

    cluster.complete(list(range(20)))
    prefill, decode = (packed_weights(node["pid"]) for node in cluster.nodes())
    assert {area.path for area in prefill} == {area.path for area in decode}
    assert sum(area.size for area in decode) > 2 * 134e6
    assert sum(area.anonymous for area in prefill + decode) == 0

    [router] = [child for child in psutil.Process(cluster.process.popen.pid).children() if "router" in child.cmdline()]
    assert not any("torch" in area.path or "safetensors" in area.path for area in router.memory_maps())

"""Each model family, served by real processes."""

import pytest

from tests.support.checkpoints import logprob_errors, random_prompt
from tests.support.families import FAMILIES, INDEX_TOPK
from tests.support.processes import fetch, node, serve
from tests.support.traps import PROMPT_TOKENS, rig

pytestmark = pytest.mark.models

LENGTHS = (2, 17, 33, INDEX_TOPK + 60, 300)


def sent_bytes(family):
    """Returns the bytes transferred for each token and for each sequence, in float32, from the tiny configs."""
    state = 4 * 2 * (4 * 16 * 32 + 3 * (2 * 2 * 16 + 4 * 32))
    sizes = {"qwen2": 2 * 2 * 2 * 16, "qwen3": 2 * 2 * 2 * 32, "qwen3_moe": 2 * 2 * 32, "deepseek_v3": 2 * (32 + 16)}
    sizes |= {"deepseek_v32": 2 * (32 + 16 + 32), "glm_moe_dsa": 4 * (32 + 16) + 2 * 32}
    return (4 * sizes[family], 0) if family in sizes else (4 * 2 * 2 * 32, state)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_follows_transformers_and_keeps_its_bits_when_cached_or_failing_over(family_model, family, tmp_path):
    model = family_model(family)
    prompts = [random_prompt(length) for length in LENGTHS]
    with rig(model, tmp_path, "prefill-0", "decode-0", dtype="float32") as made:
        cluster = made.cluster
        assert fetch(f"{cluster.url}/capabilities")[2]["profile"] == family

        replies = [cluster.complete(prompt) for prompt in prompts]
        assert max(max(logprob_errors(model, *pair)) for pair in zip(prompts, replies, strict=True)) < 1e-3
        cluster.wait_until_idle()
        token_bytes, state_bytes = sent_bytes(family)
        sent = sum(LENGTHS) - len(LENGTHS)
        assert cluster.total("prompt_tokens_computed", "decode") == len(LENGTHS)
        assert cluster.total("kv_bytes_received") == sent * token_bytes + len(LENGTHS) * state_bytes

        again = [made.in_background(cluster.complete, prompt) for prompt in prompts]
        assert [each.result() for each in again] == replies
        cluster.wait_until_idle()
        assert cluster.total("prompt_tokens_computed", "prefill") - sent < 16 * len(LENGTHS)

        prompt = random_prompt(PROMPT_TOKENS)
        undisturbed = cluster.complete(prompt, 30)
        trap = made.trap(f"step at {PROMPT_TOKENS + 20}")
        answer = made.in_background(cluster.complete, prompt, 30)
        trap.wait()
        made.kill("decode-0")
        made.start("decode-1")
        assert answer.result() == undisturbed


@pytest.mark.parametrize("nodes", [{"prefill": 1}, {"prefill": 0, "decode": 2}], ids=str)
def test_choices_of_a_recurrent_model_share_their_prompts_state_snapshot(family_model, nodes):
    with serve(family_model("qwen3_5"), local_prefill_below=0, kv_tokens=8192, **nodes) as cluster:
        options = {"model": cluster.model, "prompt": random_prompt(200), "max_tokens": 4, "temperature": 0}
        reply = cluster.client.completions.create(n=3, **options)
        assert len({choice.text for choice in reply.choices}) == 1
        cluster.wait_until_idle()
        assert cluster.total("prompt_tokens_computed") == 200 + 2 * (200 % 16)


def test_an_8_bit_cache_halves_the_transfer_and_refuses_a_node_with_another(family_model, tmp_path):
    model = family_model("deepseek_v32")
    prompt = random_prompt(INDEX_TOPK - 10)
    with rig(model, tmp_path, "prefill-0", "decode-0", kv_cache_dtype="fp8") as made:
        errors = logprob_errors(model, prompt, made.cluster.complete(prompt))
        assert sorted(errors)[len(errors) // 2] < 0.1
        made.cluster.wait_until_idle()
        assert made.cluster.total("kv_bytes_received") == (len(prompt) - 1) * sent_bytes("deepseek_v32")[0] // 4

        with node("prefill", model, made.cluster.control) as other:
            other.expect(r"its cache is latents in bfloat16.* is latents in float8_e4m3fn")

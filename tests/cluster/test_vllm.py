"""vLLM as a prefill node: the real one with SmolLM2, and a stand-in with the tiny model. One serves all the tests."""

import contextlib
import http.client
import itertools
import os
import socket
import statistics
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families
from transformers import AutoTokenizer

from tests.support import standin
from tests.support.checkpoints import SMOL, STORY, logprob_errors
from tests.support.processes import (
    PD,
    Process,
    fetch,
    has_ended,
    node,
    open_request,
    paused,
    router,
    scrape,
    wait_until,
)

pytestmark = pytest.mark.timeout(900)

PAGE = 16
CONTEXT = 320
POOL = 512
CPU_VLLM = {"VLLM_CPU_KVCACHE_SPACE": "1", "VLLM_CPU_OMP_THREADS_BIND": "nobind", "OMP_NUM_THREADS": "1"}
PRIVATE = {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}


@dataclass
class VllmSetup:
    model: str
    dtype: str
    token_bytes: int  # layers, K and V, heads, head size, the dtype's bytes
    block: int
    tolerance: tuple[float, float]  # of a logprob: at most, and on average
    python: str
    variables: dict
    flags: tuple


@pytest.fixture(scope="module")
def stand_in(tiny, tmp_path_factory):
    variables = standin.install(tmp_path_factory.mktemp("standin"))
    flags = "--tensor-parallel-size", 2
    return VllmSetup(str(tiny), "float32", 2 * 2 * 2 * 32 * 4, 32, (1e-3, 1e-4), sys.executable, variables, flags)


@pytest.fixture(scope="module")
def real():
    python, variables = f"{os.environ['TESTED_VLLM']}/bin/python", CPU_VLLM | os.environ | PRIVATE
    return VllmSetup(SMOL, "bfloat16", 30 * 2 * 3 * 64 * 2, 128, (0.25, 0.025), python, variables, ("--enforce-eager",))


def vllm_node(setup, control, *flags):
    own = "--engine", "vllm", "--vllm-python", setup.python, "--dtype", setup.dtype, "--router", control
    theirs = "--max-model-len", CONTEXT, "--block-size", setup.block, *setup.flags, *flags
    process = Process([PD, "prefill", setup.model, *own, "--", *theirs], env=setup.variables)
    process.may_show_tracebacks = True  # vLLM shows some as it ends.
    return process


def family_of(process):
    return psutil.Process(process.popen.pid).children(recursive=True)


class Scene:
    def __init__(self, setup, cluster, process):
        self.setup, self.cluster, self.process = setup, cluster, process
        self.story = AutoTokenizer.from_pretrained(setup.model).encode(STORY)
        self._starts = itertools.count()

        wait_until(lambda: cluster.status()["nodes"] or process.popen.poll() is not None, 600)
        [self.alone] = cluster.status()["nodes"]
        self.health_alone = fetch(f"{self.alone['url']}/health")
        self.family = family_of(process)
        self.server = next(each for each in self.family if "--uds" in each.cmdline())
        self.socket = Path(self.server.cmdline()[self.server.cmdline().index("--uds") + 1])

    def prompt(self, length):
        """Returns a prompt that shares no page with any other."""
        start = next(self._starts)
        assert start + length <= len(self.story)
        return self.story[start : start + length]

    @contextlib.contextmanager
    def decode_node(self, name, **settings):
        settings = {"dtype": self.setup.dtype, "kv_tokens": POOL, "node_id": name} | settings
        with node("decode", self.setup.model, self.cluster.control, **settings) as process:
            process.expect("ready, with")
            self.process.expect("ready, with")
            self.cluster.wait_until_idle()
            yield process
        wait_until(lambda: name not in [each["id"] for each in self.cluster.nodes()])

    def call_vllm(self, method, path):
        with contextlib.closing(http.client.HTTPConnection("vllm")) as connection:
            connection.sock = socket.socket(socket.AF_UNIX)
            connection.sock.connect(str(self.socket))
            connection.request(method, path, headers={"Authorization": "Bearer none"})
            response = connection.getresponse()
            return response.status, response.read().decode()

    def fraction_of_blocks_held(self):
        """Returns the usage of the KV cache by vLLM's own count."""
        families = text_string_to_metric_families(self.call_vllm("GET", "/metrics")[1])
        [usage] = (family for family in families if family.name == "vllm:kv_cache_usage_perc")
        return usage.samples[0].value

    def counts(self):
        """Returns the tokens that vLLM had cached, that were transferred, and that the decode node prefilled."""
        prefill, decode = (scrape(each["url"]) for each in self.cluster.nodes())
        return (
            prefill["pd_node_tokens_total", "cached", "prefill"],
            decode["pd_received_bytes_total", "decode"] / self.setup.token_bytes,
            decode["pd_node_tokens_total", "prefilled", "decode"],
        )

    def errors(self, prompt, cached_there, cached_here):
        before = self.counts()
        tokens = self.cluster.complete(prompt, 4)
        hit, received, computed = (now - then for now, then in zip(self.counts(), before, strict=True))
        assert (hit, received, computed) == (cached_there, len(prompt) - 1 - cached_here, 1)
        return logprob_errors(self.setup.model, prompt, tokens)

    def empty_the_decode_cache(self):
        """Fills the decode node's cache with one prompt, which it prefills itself to return prompt logprobs."""
        body = {"prompt": [7] * (POOL - 1), "max_tokens": 1, "echo": True, "logprobs": 0}
        assert fetch(f"{self.cluster.url}/v1/completions", body)[0] == 200


SETUPS = [pytest.param("stand_in", marks=pytest.mark.features), pytest.param("real", marks=pytest.mark.vllm)]


@pytest.fixture(scope="module", params=SETUPS)
def scene(request):
    setup = request.getfixturevalue(request.param)
    with router(setup.model, local_prefill_below=0, queue_timeout=300) as cluster:
        with vllm_node(setup, cluster.control) as process:
            yield (scene := Scene(setup, cluster, process))
        wait_until(lambda: all(has_ended(each.pid) for each in scene.family))


def test_it_waits_to_be_checked_while_there_is_no_decode_node(scene):
    assert (scene.alone["state"], scene.alone["engine"]) == ("checking", "vllm")
    assert scene.alone["arithmetic_id"].startswith("vllm-0.32")
    assert scene.health_alone[0] == 503


def test_its_server_takes_no_request_without_the_key(scene):
    assert scene.call_vllm("POST", "/v1/completions")[0] == 401
    assert scene.socket.parent.stat().st_mode & 0o077 == 0


@pytest.mark.parametrize("transport", ["shm", "tcp"])
def test_answers_follow_transformers_and_only_what_is_lacking_is_sent(scene, transport):
    def whole(tokens, unit):
        return tokens // unit * unit

    block, found = scene.setup.block, []
    with scene.decode_node(f"decode-{transport}", transport=transport):
        # vLLM is given one token less than the prompt has, and computes at least one.
        lengths = [2, *(boundary + step for boundary in (PAGE, block) for step in (0, 1, 2)), 2 * block + 2]
        longer_prompts = [scene.prompt(length + 21) for length in lengths]
        prompts = [longer[:-21] for longer in longer_prompts]
        for prompt, longer in zip(prompts, longer_prompts, strict=True):
            found += scene.errors(prompt, 0, 0)
            found += scene.errors(longer, whole(len(prompt) - 1, block), whole(len(prompt), PAGE))

        scene.empty_the_decode_cache()
        for prompt in prompts[-3:]:
            found += scene.errors(prompt, whole(len(prompt) - 2, block), 0)

        assert fetch(f"{scene.cluster.url}/capabilities")[2]["exact"] is False
        wait_until(lambda: scene.cluster.total("foreign_handoffs") == 2 * len(prompts) + 3)
        assert scrape(scene.alone["url"])["pd_transfer_bytes_total", "prefill", transport] > 0

    print(f"logprobs are off by at most {max(found):.4f}, and {statistics.mean(found):.4f} on average")
    assert max(found) < scene.setup.tolerance[0]
    assert statistics.mean(found) < scene.setup.tolerance[1]


def test_its_400_reaches_the_client_and_blocks_are_held_for_as_long_as_a_transfer_lasts(scene):
    cluster = scene.cluster
    with scene.decode_node("decode-slow", transport="shm") as decode:
        for stream in (False, True):
            status, _, body = fetch(f"{cluster.url}/v1/completions", {"prompt": [9] * (CONTEXT + 9), "stream": stream})
            assert status == 400
            assert f"maximum context length is {CONTEXT}" in body["error"]["message"]
        cluster.wait_until_idle()

        with contextlib.ExitStack() as stack:
            with paused(scene.server.pid):
                stack.enter_context(open_request(cluster, prompt=scene.prompt(40)))
                wait_until(lambda: cluster.total("requests", "prefill"))
                stack.enter_context(paused(decode.popen.pid))
            wait_until(lambda: scene.fraction_of_blocks_held() and cluster.total("pages_held", "prefill"))
            wait_until(lambda: not scene.fraction_of_blocks_held())  # The decode node's silence times it out.
        cluster.wait_until_idle()


def test_no_block_is_held_after_cancels_rejections_and_a_killed_decode_node(scene):
    cluster, prompts = scene.cluster, [scene.prompt(3 + number % 30) for number in range(200)]

    def send(number):
        if number == 120:
            wait_until(lambda: scrape(doomed_url)["pd_node_requests", "decode"])
            doomed.popen.kill()
        if number % 4:
            return len(cluster.complete(prompts[number], 2))
        with open_request(cluster, prompt=prompts[number], max_tokens=200):
            cluster.complete([5], 1 + number % 3)
        return 2

    with scene.decode_node("decode-busy", max_writers=scene.alone["tp"]), scene.decode_node("decode-doomed") as doomed:
        busy_url, doomed_url = (each["url"] for each in cluster.nodes("decode"))
        computed = cluster.total("prompt_tokens_computed", "prefill")
        with ThreadPoolExecutor(6) as clients:
            assert list(clients.map(send, range(200))) == [2] * 200

        cluster.wait_until_idle()
        wait_until(lambda: not scene.fraction_of_blocks_held())
        assert scrape(busy_url)["pd_writer_rejections_total", "busy", "decode"] > 0
        assert cluster.total("prompt_tokens_computed", "prefill") - computed > sum(map(len, prompts)) / 2


@pytest.mark.features
@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (("--order", "heads"), r"refused this node: its KV is not that of decode\S+: the keys of layer 0, head 0"),
        (("--attention-backend", "ROCM_ATTN"), "cannot be a prefill node: its attention backend is ROCM_ATTN"),
        (("--api-k", "abbreviated"), "vLLM refuses this node's key"),
    ],
)
def test_a_vllm_that_does_not_fit_is_refused(stand_in, flags, cause):
    with contextlib.ExitStack() as stack:
        cluster = stack.enter_context(router(stand_in.model))
        if "--order" in flags:
            stack.enter_context(node("decode", stand_in.model, cluster.control, dtype=stand_in.dtype))
        process = stack.enter_context(vllm_node(stand_in, cluster.control, *flags))
        process.expect(f"pd: error: .*{cause}")
        assert process.popen.wait(30) == 1
        assert "ready, with" not in process.log


@pytest.mark.features
@pytest.mark.parametrize(("flags", "outcome"), [((), "ready, with"), (("--order", "heads"), "its KV is not that of")])
def test_a_decode_node_of_several_ranks_makes_the_check(stand_in, flags, outcome):
    with (
        router(stand_in.model) as cluster,
        node("decode", stand_in.model, cluster.control, dtype=stand_in.dtype, decode_tp=2),
        vllm_node(stand_in, cluster.control, *flags) as process,
    ):
        process.expect(outcome)


def test_killing_vllm_loses_no_request_and_leaves_nothing_behind(scene):
    cluster, prompts = scene.cluster, [scene.prompt(length) for length in (20, 40, 60, 80)]
    with scene.decode_node("decode-last"), ThreadPoolExecutor(len(prompts)) as clients:
        with paused(scene.server.pid):
            replies = [clients.submit(cluster.complete, prompt, 4) for prompt in prompts]
            wait_until(lambda: cluster.total("requests", "prefill") == len(prompts))
            scene.server.kill()
        for prompt, reply in zip(prompts, replies, strict=True):
            assert max(logprob_errors(scene.setup.model, prompt, reply.result())) < scene.setup.tolerance[0]

    assert scene.process.popen.wait(30) == 1
    assert "pd: error: vLLM was killed" in scene.process.log
    wait_until(lambda: all(has_ended(each.pid) for each in scene.family))
    assert not scene.socket.parent.exists()

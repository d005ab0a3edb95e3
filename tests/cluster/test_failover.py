"""Real nodes die, hang and misbehave, and every reply is still the undisturbed one."""

import subprocess

import openai
import pytest

from tests.support.processes import PD, fetch, paused, tokens_of, wait_until
from tests.support.traps import CRASHES, PROMPT_TOKENS, RAISES, REPLY, rig

pytestmark = pytest.mark.faults

NODES = ("prefill-0", "prefill-1", "decode-0", "decode-1")
STAGES = {
    "first chunk": "step at 0",
    "mid-copy": "copy",
    "last chunk": "step at 96",
    "checksum": "checksum",
    "first token": f"step at {PROMPT_TOKENS - 1}",
    "mid-reply": f"step at {PROMPT_TOKENS + 8}",
    "last token": f"step at {PROMPT_TOKENS + REPLY - 2}",
}


@pytest.fixture(scope="module")
def four_nodes(tiny, tmp_path_factory):
    with rig(tiny, tmp_path_factory.mktemp("traps"), router_settings={"queue_timeout": 2}) as made:
        yield made


@pytest.fixture
def four(four_nodes):
    four_nodes.start(*NODES)
    yield four_nodes
    four_nodes.cluster.wait_until_idle()


@pytest.mark.parametrize("temperature", [0, 1], ids=["greedy", "seeded"])
@pytest.mark.parametrize("role", ["prefill", "decode"])
@pytest.mark.parametrize("stage", STAGES)
def test_sigkill_at_any_stage_leaves_the_reply_as_it_was(four, stage, role, temperature):
    before = {node["id"]: node["prompt_tokens_computed"] for node in four.cluster.nodes(role)}
    trap = four.trap(STAGES[stage])
    answer = four.ask(temperature=temperature)
    trap.wait()

    def involved(node):
        return node["requests"] or node["prompt_tokens_computed"] > before[node["id"]]

    [victim] = wait_until(lambda: [node["id"] for node in four.cluster.nodes(role) if involved(node)])
    four.kill(victim)
    trap.release()
    answer.result()
    wait_until(lambda: four.status_of(victim)["lost_because"] == "its connection closed")


def test_a_request_whose_decode_node_dies_before_the_lease_goes_elsewhere(four):
    with paused(four.status_of("decode-0")["pid"]), paused(four.status_of("decode-1")["pid"]):
        question = four.question()
        answer = four.in_background(question.ask, four.cluster)
        four.kill("decode-0")
    answer.result()


def test_a_silent_node_is_lost_its_stream_goes_on_and_it_may_come_back(four):
    trap = four.trap(STAGES["mid-reply"])
    answer = four.ask()
    with paused(pid := trap.wait()):
        trap.release()
        answer.result()
        shown = subprocess.check_output([PD, "status", four.cluster.url], text=True)
        assert any(four.name_of(pid) in line and "silent for 8 s" in line for line in shown.splitlines())
    wait_until(lambda: len(four.cluster.nodes()) == 4)


def test_a_bad_checksum_starts_a_new_attempt_and_is_counted(four):
    trap = four.trap("damage")
    answer = four.ask()
    name = four.name_of(trap.wait())
    trap.release()
    answer.result()
    wait_until(lambda: four.status_of(name)["bad_checksums"] == 1)


def test_a_request_that_raises_fails_alone(tiny, tmp_path):
    with rig(tiny, tmp_path, "decode", shared_chunk_tokens=256, chunk_tokens=512) as one:
        one.processes["decode"].may_show_tracebacks = True
        trap = one.trap("step at 0")
        answers = [one.ask()]
        trap.wait()

        # These three meet in the next step.
        answers.append(one.ask())
        failure = one.in_background(fetch, f"{one.cluster.url}/v1/completions", {"prompt": RAISES})
        wait_until(lambda: one.cluster.total("requests") == 3)
        trap.release()

        status, _, reply = failure.result()
        assert (status, reply["error"]["code"], "planted" in reply["error"]["message"]) == (500, "engine_error", True)
        for answer in answers:
            answer.result()
        one.cluster.wait_until_idle()


def test_a_prompt_that_crashes_nodes_is_refused_and_leaves_a_node_standing(four):
    bystander = four.ask(max_tokens=1500)
    for _ in range(2):
        status, _, reply = fetch(f"{four.cluster.url}/v1/completions", {"prompt": [*CRASHES, 1, 2, 3]})
        assert (status, reply["error"]["code"]) == (422, "prompt_crashes_nodes")
    bystander.result()
    assert [node["role"] for node in four.cluster.nodes()] == ["decode"]
    wait_until(lambda: sum(process.popen.poll() is None for process in four.processes.values()) == 1)


def test_without_prefill_nodes_decode_nodes_prefill_and_without_those_requests_fail_in_time(four):
    trap = four.trap("step at 32")
    answer = four.ask()
    trap.wait()
    four.kill("prefill-0")
    four.kill("prefill-1")
    trap.release()
    answer.result()

    trap = four.trap(STAGES["mid-reply"])
    stream = four.cluster.stream(four.question().prompt, REPLY)
    trap.wait()
    four.kill("decode-0")
    four.kill("decode-1")
    trap.release()
    with pytest.raises(openai.APIError, match="no decode node is ready"):
        tokens_of(stream)
    assert fetch(f"{four.cluster.url}/v1/completions", {"prompt": "a"})[0] == 503
    assert fetch(f"{four.cluster.url}/health")[0] == 503


def test_a_stuck_engine_dumps_its_stacks_and_exits_and_the_request_waits_for_the_next_node(tiny, tmp_path):
    with rig(tiny, tmp_path, "decode-0", router_settings={"queue_timeout": 240}, stall_timeout=2) as one:
        trap = one.trap(STAGES["mid-reply"])
        answer = one.ask()
        trap.wait()
        assert one.processes["decode-0"].popen.wait(60) == 1
        assert "in spring" in one.processes["decode-0"].log
        assert one.status_of("decode-0")["lost_because"] == "its engine made no progress for 2 s"

        one.start("decode-1")
        answer.result()

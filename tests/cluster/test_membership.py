"""Drains, restarts, several routers, and a slow reader."""

import json
import os
import signal
import socket
import subprocess

import psutil
import pytest

from tests.support.checkpoints import SMOL
from tests.support.processes import PD, fetch, open_request, router, serve, tokens_of, wait_until
from tests.support.traps import PROMPT_TOKENS, Trap, rig, trap_environment

pytestmark = pytest.mark.faults

MID_REPLY = f"step at {PROMPT_TOKENS + 8}"


def is_listening(url):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", int(url.rpartition(":")[2]))) == 0


def test_a_rolling_restart_by_drain_and_sigterm_drops_nothing(tiny, tmp_path):
    names = ("prefill-0", "prefill-1", "decode-0", "decode-1")
    with rig(tiny, tmp_path, *names) as four:
        for point, by_command in [(MID_REPLY, True), (MID_REPLY, False), ("step at 32", True), ("step at 32", False)]:
            trap = four.trap(point)
            answer = four.ask()
            name = four.name_of(trap.wait())
            process = four.processes[name].popen
            if by_command:
                said = subprocess.check_output([PD, "drain", name, "--url", four.cluster.url], text=True)
                assert said.splitlines() == [f"{name} is draining", f"{name} has left"]
            else:
                process.terminate()

            # The node's step is still held, so the reply came from elsewhere.
            answer.result()
            assert process.wait(60) == 0
            assert four.status_of(name)["lost_because"] == "it was drained"
            trap.release()
            four.start(*names)
        assert "WARNING" not in four.cluster.process.log


def test_the_last_decode_node_finishes_its_requests_before_it_leaves(tiny, tmp_path):
    with rig(tiny, tmp_path, "decode") as one:
        trap = one.trap(MID_REPLY)
        answer = one.ask()
        os.kill(trap.wait(), signal.SIGTERM)
        wait_until(lambda: one.status_of("decode")["state"] == "draining")
        assert fetch(f"{one.cluster.url}/health")[0] == 503

        trap.release()
        answer.result()
        assert one.processes["decode"].popen.wait(60) == 0


def test_two_routers_share_the_pools_and_one_may_stop_or_die(tiny, tmp_path):
    with rig(tiny, tmp_path) as first, router(tiny, local_prefill_below=0) as second:
        first.start("prefill", "decode", router=f"{first.cluster.control},{second.control}")
        wait_until(lambda: len(second.nodes()) == 2)
        asked = [(first.question(), cluster) for cluster in (first.cluster, second) * 6]
        for answer in [first.in_background(question.ask, cluster) for question, cluster in asked]:
            answer.result()

        # On SIGTERM a router takes nothing new, and finishes its streams.
        trap, question = first.trap(MID_REPLY), first.question()
        stream = second.stream(question.prompt, **question.options)
        trap.wait()
        second.process.popen.terminate()
        wait_until(lambda: not is_listening(second.url))
        trap.release()
        question.check(tokens_of(stream))
        assert second.process.popen.wait(60) == 0

        # A dead router's lease expires, although its transfer never ends by itself.
        with router(tiny, control_port=second.control.split(":")[1], local_prefill_below=0) as third:
            wait_until(lambda: len(third.nodes()) == 2)
            trap = first.trap("step at 32")
            with open_request(third, prompt=first.question().prompt):
                trap.wait()
                third.process.popen.kill()
        wait_until(lambda: first.status_of("decode")["pages_held"])
        wait_until(lambda: not first.status_of("decode")["pages_held"])
        trap.release()
        first.ask().result()
        first.cluster.wait_until_idle()


def test_a_router_that_cannot_finish_in_time_ends_its_streams_with_an_error(tiny, tmp_path):
    with rig(tiny, tmp_path, "decode", router_settings={"drain_timeout": 0.5}) as one:
        trap = one.trap(MID_REPLY)
        with open_request(one.cluster, prompt=one.question().prompt, stream=True) as connection:
            trap.wait()
            one.cluster.process.popen.terminate()
            *_, error, done, _ = connection.getresponse().read().split(b"\n\n")
        assert (json.loads(error[6:])["error"]["code"], done) == ("router_stopping", b"data: [DONE]")
        assert one.cluster.process.popen.wait(60) == 0


def test_pd_serve_restarts_its_children_and_finishes_its_streams_on_sigterm(tiny, tmp_path):
    with serve(tiny, options={"env": trap_environment(tmp_path)}, prefill=0) as cluster:
        prompt = list(range(PROMPT_TOKENS))
        expected = cluster.complete(prompt, 20)
        for backoff in ("0.25", "0.5"):
            os.kill(cluster.nodes()[0]["pid"], signal.SIGKILL)
            cluster.process.expect(f"decode-0 was killed.* again in {backoff} s")
            assert cluster.complete(prompt, 20) == expected
        assert "back after a loss: its connection closed" in subprocess.getoutput(f"{PD} status {cluster.url}")

        [old] = [child for child in psutil.Process(cluster.process.popen.pid).children() if "router" in child.cmdline()]
        old.kill()
        cluster.process.expect(r"(?s)router was killed.*router: listening")
        assert cluster.complete(prompt, 20) == expected

        trap = Trap(tmp_path, MID_REPLY)
        stream = cluster.stream(prompt, 20)
        trap.wait()
        cluster.process.popen.terminate()
        wait_until(lambda: not is_listening(cluster.url))
        trap.release()
        assert tokens_of(stream) == expected
        assert cluster.process.popen.wait(60) == 0


def test_a_node_in_a_long_step_is_left_alone():
    with serve(SMOL, prefill=0, threads=1, kv_tokens=4096, chunk_tokens=2048, stall_timeout=1) as cluster:
        [before] = cluster.nodes()
        assert len(cluster.complete(list(range(1000, 3000)), 1)) == 1
        assert [node["pid"] for node in cluster.nodes()] == [before["pid"]]


def test_a_slow_reader_holds_no_page_and_loses_no_token(tiny, tmp_path):
    with rig(tiny, tmp_path, "decode") as one:
        chat = {"messages": [{"role": "user", "content": "Hi"}], "logprobs": True, "top_logprobs": 20, "seed": 1}
        chat |= {"max_tokens": 4000, "ignore_eos": True}
        with open_request(one.cluster, "/v1/chat/completions", stream=True, **chat) as connection:
            wait_until(lambda: one.cluster.total("tokens_generated") and not one.cluster.total("pages_held"), 240)
            assert one.cluster.total("tokens_generated") < 4000
            one.ask().result()
            *events, _, _ = connection.getresponse().read().split(b"\n\n")

        streamed = [
            entry for event in events[1:] for entry in json.loads(event[6:])["choices"][0]["logprobs"]["content"]
        ]
        whole = fetch(f"{one.cluster.url}/v1/chat/completions", chat)[2]
        assert streamed == whole["choices"][0]["logprobs"]["content"]

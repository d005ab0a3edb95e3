"""One rank raises, dies, stands still or misses its KV, and the other requests are none the worse."""

import os
import signal

import openai
import pytest

from tests.support.checkpoints import random_prompt
from tests.support.processes import START_WAIT_S, fetch, has_ended, open_request, wait_until
from tests.support.traps import PROMPT_TOKENS, RAISES_ON_RANK_1, REPLY, rig
from wire.transports.base import TransportOptions, TransportUnavailable
from wire.transports.registry import TRANSPORTS

pytestmark = pytest.mark.models

SIZES = {"prefill_tp": 2, "decode_tp": 2}
STALL_S = 4
PROMPT = random_prompt(PROMPT_TOKENS)
MID_REPLY = f"step at {PROMPT_TOKENS + 5}"


def ask(nodes):
    """The same question each time, with nothing cached."""
    return nodes.in_background(lambda: nodes.cluster.complete(PROMPT, REPLY, salt=os.urandom(8).hex()))


@pytest.fixture(scope="module")
def shared(tiny, tmp_path_factory):
    settings = {"stall_timeout": STALL_S, "router_settings": {"queue_timeout": START_WAIT_S}} | SIZES
    with rig(tiny, tmp_path_factory.mktemp("traps"), "prefill", "decode-0", **settings) as nodes:
        nodes.right = ask(nodes).result()
        yield nodes


@pytest.fixture
def nodes(shared):
    shared.start("prefill", "decode-0")
    yield shared
    shared.cluster.wait_until_idle()


@pytest.mark.parametrize(("name", "step"), [("prefill", "step at 32"), ("decode-0", MID_REPLY)])
def test_raising_on_one_rank_between_two_collectives_fails_that_request_alone(nodes, name, step):
    nodes.processes[name].may_show_tracebacks = True
    pids, trap = nodes.rank_pids(name), nodes.trap(step)
    bystander = ask(nodes)
    trap.wait()

    options = {"echo": True} if name == "decode-0" else {}  # A decode node prefills a prompt whose logprobs are wanted.
    doomed = nodes.in_background(lambda: nodes.cluster.complete(RAISES_ON_RANK_1 + PROMPT[:9], **options))
    wait_until(lambda: nodes.status_of(name)["requests"] == 2)
    trap.release()

    with pytest.raises(openai.APIError, match=r"rank 1 raised ArithmeticError.*between two collectives"):
        doomed.result()
    assert bystander.result() == ask(nodes).result() == nodes.right
    assert nodes.rank_pids(name) == pids


@pytest.mark.parametrize(
    ("name", "step", "harm", "cause"),
    [
        ("decode-0", MID_REPLY, signal.SIGKILL, "rank 1 (was killed|has gone)"),
        ("prefill", "step at 32", signal.SIGKILL, "rank 1 (was killed|has gone)"),
        ("decode-0", MID_REPLY, signal.SIGSTOP, f"(rank 1 was silent|its engine made no progress) for {STALL_S} s"),
        ("decode-0", MID_REPLY, "stuck", f"its engine made no progress for {STALL_S} s"),
    ],
    ids=["killed in decode", "killed in prefill", "stopped", "stuck"],
)
def test_a_lost_rank_takes_its_node_out_and_the_reply_goes_on_elsewhere(nodes, name, step, harm, cause):
    process, (leader, rank_1), trap = nodes.processes[name], nodes.rank_pids(name), nodes.trap(step)
    reply = ask(nodes)
    assert trap.wait() == leader
    if harm == "stuck":
        nodes.trap("sum on rank 1")
    else:
        os.kill(rank_1, harm)
    trap.release()

    assert process.popen.wait(30) == 1
    process.expect(cause)
    wait_until(lambda: has_ended(rank_1))
    nodes.start("decode-0")
    assert reply.result() == nodes.right


def test_an_idle_node_notices_a_stopped_rank(nodes):
    process, (_, rank_1) = nodes.processes["prefill"], nodes.rank_pids("prefill")
    os.kill(rank_1, signal.SIGSTOP)
    assert process.popen.wait(30) == 1
    wait_until(lambda: nodes.status_of("prefill")["lost_because"])
    assert f"rank 1 was silent for {STALL_S} s" in nodes.status_of("prefill")["lost_because"]
    wait_until(lambda: has_ended(rank_1))


@pytest.fixture(scope="class", params=TRANSPORTS)
def pair(request, tiny, tmp_path_factory):
    try:
        TRANSPORTS[request.param](TransportOptions(request.param))
    except TransportUnavailable as error:
        pytest.skip(str(error))
    with rig(tiny, tmp_path_factory.mktemp("traps"), "prefill", "decode", transport=request.param, **SIZES) as nodes:
        nodes.transport, nodes.right = request.param, ask(nodes).result()
        yield nodes


def tenancies(pair):
    return fetch(f"{pair.status_of('decode')['url']}/tenancies")[2]["tenancies"]


class TestEachTransport:
    def test_a_writer_is_accepted_only_once_its_rank_allows_it(self, pair):
        rank_bytes = (PROMPT_TOKENS - 1) * 2 * 2 * 32 * 2
        wait_until(lambda: pair.status_of("prefill")["sent_bytes"] == {pair.transport: 2 * rank_bytes})
        trap, reply = pair.trap("grant on rank 1"), ask(pair)
        trap.wait()
        wait_until(lambda: pair.status_of("decode")["kv_bytes_received"] >= 3 * rank_bytes)
        wait_until(lambda: pair.status_of("prefill")["sent_bytes"] == {pair.transport: 3 * rank_bytes})
        assert [(each["state"], each["live_writers"]) for each in tenancies(pair)] == [("transferring", 1)]

        trap.release()
        assert reply.result() == pair.right
        assert "failed" not in pair.cluster.process.log

    def test_damage_in_the_second_ranks_pool_is_found(self, pair):
        trap, reply = pair.trap("damage on rank 1"), ask(pair)
        trap.wait()
        trap.release()
        assert reply.result() == pair.right
        wait_until(lambda: pair.status_of("decode")["bad_checksums"] == 1)

    def test_a_rank_that_stands_still_in_a_copy_keeps_the_pages_until_it_is_fenced(self, pair):
        pair.cluster.wait_until_idle()
        trap = pair.trap(f"copy in {pair.rank_pids('prefill')[1]}")
        with open_request(pair.cluster, prompt=random_prompt(PROMPT_TOKENS, "abandoned")):
            trap.wait()
        wait_until(lambda: [(each["state"], each["live_writers"]) for each in tenancies(pair)] == [("cancelling", 1)])

        wait_until(lambda: pair.status_of("decode")["fences"] == 1)
        wait_until(lambda: pair.status_of("decode")["pages_held"] == (7 if pair.transport == "shm" else 0))
        assert pair.status_of("prefill")["requests"] == 1
        trap.release()
        pair.cluster.wait_until_idle()
        assert ask(pair).result() == pair.right

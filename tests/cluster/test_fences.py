"""Writers that stand still in the middle of a copy."""

import pytest

from tests.support.processes import fetch, open_request, paused, wait_until
from tests.support.traps import rig
from wire.transports.base import TransportOptions, TransportUnavailable
from wire.transports.registry import TRANSPORTS

pytestmark = pytest.mark.faults


@pytest.fixture(params=TRANSPORTS)
def transport(request):
    try:
        TRANSPORTS[request.param](TransportOptions(request.param))
    except TransportUnavailable as error:
        pytest.skip(str(error))
    return request.param


def test_a_writer_that_is_stopped_in_mid_copy_and_resumed_changes_no_reply(tiny, tmp_path, transport):
    # The pool holds the stale tenancy's 7 pages and 25 more, so whatever is freed is soon used again.
    with rig(tiny, tmp_path, "prefill", "decode", transport=transport, kv_tokens=512) as pair:
        trap = pair.trap("copy")
        moved = pair.ask()
        with paused(trap.wait()):
            trap.release()
            moved.result()
            wait_until(lambda: pair.status_of("decode")["fences"] == 1)
            wait_until(lambda: pair.status_of("decode")["pages_held"] == (7 if transport == "shm" else 0))

            # Every page that may be used now is another request's, and is read after the writer has resumed.
            questions = [pair.question(max_tokens=300 if transport == "shm" else 412)]
            hold = pair.trap(f"step at {98 + questions[0].options['max_tokens']}")
            other = pair.in_background(questions[0].ask, pair.cluster)
            hold.wait()
            wait_until(lambda: pair.status_of("decode")["pages_held"] == 32)

        wait_until(lambda: pair.status_of("prefill")["state"] == "ready" and not pair.status_of("prefill")["requests"])
        hold.release()
        other.result()
        pair.cluster.wait_until_idle()

        received = pair.cluster.total("kv_bytes_received")
        pair.ask().result()
        wait_until(lambda: pair.cluster.total("kv_bytes_received") > received)


def rejections(pair, reason):
    return pair.status_of("decode")["rejections"].get(reason, 0)


def test_backoff_gets_past_a_node_that_has_its_limit_of_writers(tiny, tmp_path):
    with rig(tiny, tmp_path, "prefill", "decode", max_writers=1) as pair:
        trap, second = pair.trap("copy"), pair.question()
        answers = [pair.ask()]
        trap.wait()
        answers.append(pair.in_background(second.ask, pair.cluster))
        wait_until(lambda: rejections(pair, "busy"))
        trap.release()

        for answer in answers:
            answer.result()
        assert "failed" not in pair.cluster.process.log


def test_backoff_gets_past_a_link_that_is_being_fenced(tiny, tmp_path):
    with rig(tiny, tmp_path, "prefill", "decode", transport="shm") as pair:
        trap = pair.trap("copy")
        with open_request(pair.cluster, prompt=pair.question().prompt):
            trap.wait()
        wait_until(lambda: pair.status_of("decode")["fences"])
        [tenancy] = fetch(f"{pair.status_of('decode')['url']}/tenancies")[2]["tenancies"]
        assert (tenancy["state"], tenancy["live_writers"]) == ("cancelling", 1)

        answer = pair.ask()
        wait_until(lambda: rejections(pair, "cancelling"))
        trap.release()
        answer.result()
        pair.cluster.wait_until_idle()
        assert "failed" not in pair.cluster.process.log
        assert pair.status_of("decode")["prompt_tokens_computed"] == 1

import asyncio
import time

import pytest
from aiohttp import web

from pd.bench import servers
from pd.bench.client import ServerProfile, connect
from pd.bench.results import OfferedLoad, Trial
from pd.bench.slo import SLO
from pd.bench.summary import TrialSummary
from pd.bench.trial import TrialRunner
from pd.bench.workloads import Conversation, count_requests, synthetic
from tests.pd.bench.scripted import DONE, Scripted, forever, obey, saying, token, usage, whole
from tests.support.processes import wait_until


async def run(server, workload, load, prompt_format="token ids", **options):
    trial = Trial(load, 0, count_requests(workload))
    async with asyncio.timeout(60), connect() as http:
        await TrialRunner(http, ServerProfile(f"{server.url}/v1", "scripted"), prompt_format, trial, **options).run(
            workload
        )
    return trial


def held_until(count):
    """Returns a script that answers no request until this many requests have come."""
    barrier = asyncio.Barrier(count)

    async def script(body):
        await barrier.wait()
        for chunk in whole(body):
            yield chunk

    return script


async def test_arrivals_wait_neither_for_replies_nor_for_connections():
    with Scripted(held_until(150)) as server:
        trial = await run(server, synthetic(150, 5, 2), OfferedLoad(rate=2000))
    assert (trial.outcome, TrialSummary([trial]).met) == ("passed", 150)


async def test_each_client_has_one_request_open():
    with Scripted(held_until(3)) as server:
        await run(server, synthetic(9, 5, 2), OfferedLoad(concurrency=3))
    assert (server.most_open, len(server.bodies)) == (3, 9)


async def test_time_counts_from_when_a_request_was_due():
    [first, second] = synthetic(2, 5, 2)
    with Scripted() as server:
        trial = Trial(OfferedLoad(), 0, 2)
        async with connect() as http:
            runner = TrialRunner(http, ServerProfile(f"{server.url}/v1", "scripted"), "text", trial)
            asyncio.get_running_loop().call_soon(time.sleep, 0.2)  # The client itself is held up.
            await runner.run([first, Conversation(0.05, second.turns)])
    late = trial.requests[1]
    assert late.due_s == pytest.approx(0.05)
    assert 0.14 < late.sent_s < late.token_times_s[0]


async def test_a_chat_carries_its_history_and_shares_its_system_message():
    with Scripted() as server:
        await run(server, synthetic(2, 10, 3, turns=2, prefix_tokens=20), OfferedLoad(concurrency=1), "chat")
    first, second, other, _ = (body["messages"] for body in server.bodies)
    assert second[:3] == [*first, {"role": "assistant", "content": " a a a"}]
    assert [len(message["content"].split()) for message in second] == [20, 10, 3, 10]
    assert other[0] == first[0] and other[1] != first[1]


async def test_the_turns_after_a_failure_are_misses_too():
    with Scripted(lambda body: saying(web.Response(status=500))(body)) as server:
        trial = await run(server, synthetic(1, 10, 3, turns=3), OfferedLoad(concurrency=1), "chat")
    assert (len(server.bodies), trial.outcome, TrialSummary([trial]).misses) == (1, "failed", {"error": 3})


@pytest.mark.parametrize(
    ("chunks", "allow_short", "expected"),
    [
        ([token("ab"), token("cd", "length"), usage(4)], False, ("ok", None, 4)),
        ([token("ab"), token("cd", "length")], False, ("ok", None, 2)),
        ([token("a", "length"), usage(1)], False, ("short", "short", 1)),
        ([token("a", "stop")], False, ("short", "short", 1)),
        ([token("a", "stop"), usage(1)], True, ("short", None, 1)),
        ([token("", "stop"), usage(0)], True, ("short", "short", 0)),
        ([token("a")], True, ("error", "error", 1)),
    ],
)
async def test_a_reply_counts_as_what_it_was(chunks, allow_short, expected):
    with Scripted(saying(*chunks, DONE)) as server:
        trial = await run(server, synthetic(1, 5, 4), OfferedLoad(), targets=SLO(allow_short=allow_short))
    [record] = trial.requests
    assert (record.status, record.miss, record.output_tokens) == expected


@pytest.mark.parametrize(
    ("chunks", "targets", "miss"),
    [([], SLO(ttft_ms=10, percent=50), "first token"), ([token()], SLO(gap_ms=10, percent=50), "gap")],
)
async def test_a_trial_that_cannot_pass_stops_without_waiting_for_replies(chunks, targets, miss):
    async def script(_):
        for chunk in chunks:
            yield chunk
        await forever()

    arrivals = zip((0, 0, 0, 3600), synthetic(4, 5, 4), strict=True)
    with Scripted(script) as server:
        workload = [Conversation(at_s, each.turns) for at_s, each in arrivals]
        trial = await run(server, workload, OfferedLoad(), targets=targets, stops_early=True)
        wait_until(lambda: not server.open)
    assert trial.outcome == "stopped"
    assert [(record.status, record.miss) for record in trial.requests] == [("cancelled", miss)] * 3


async def test_a_trial_that_can_still_pass_goes_on():
    reports = []

    async def script(body):
        if len(server.bodies) == 1:
            yield web.Response(status=503)
        await asyncio.to_thread(wait_until, lambda: any(report.missed for report in reports))
        for chunk in whole(body):
            yield chunk

    with Scripted(script) as server:
        options = {"targets": SLO(ttft_ms=60_000), "stops_early": True, "on_progress": reports.append}
        trial = await run(server, synthetic(10, 5, 2), OfferedLoad(concurrency=1), **options)
    assert (trial.outcome, TrialSummary([trial]).met) == ("passed", 9)


async def test_a_server_is_idle_only_once_it_answers_quickly_again(monkeypatch):
    monkeypatch.setattr(servers, "IDLE_POLL_S", 0)
    moods = ["slow", "quick", "full", "slow", "quick", "quick"]

    async def probes(body):
        mood = moods.pop(0) if moods else "quick"
        await asyncio.sleep(0.2 if mood == "slow" else 0)
        async for chunk in (saying(web.Response(status=429)) if mood == "full" else obey)(body):
            yield chunk

    with Scripted(probes=probes) as server:
        probed = servers.ProbedServer(
            "a", ServerProfile(f"{server.url}/v1", "scripted"), "text", "", None, idle_probe_s=0.08
        )
        async with connect() as http:
            assert await servers.wait_idle(http, probed) == "quiet"
            assert not moods

            monkeypatch.setattr(servers, "IDLE_TIMEOUT_S", 0.05)
            moods.append("slow")
            assert await servers.wait_idle(http, probed) == "busy"

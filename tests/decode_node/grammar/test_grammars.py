"""Grammars in real worker processes, on the tiny model's tokenizer."""

import asyncio
import contextlib
import random
from concurrent.futures import ThreadPoolExecutor
from operator import attrgetter
from threading import Event
from types import SimpleNamespace

import psutil
import pytest
from llguidance import LLMatcher

from decode_node.grammar.backend import GrammarMatcher
from decode_node.grammar.compiler import AsyncGrammarCompiler
from decode_node.grammar.pool import CpuLane, GrammarPool, GrammarWorkerLost
from decode_node.role import DecodeRole
from pd.errors import GrammarError
from pd.node.role import LoadedEngine, NodeContext
from tests.decode_node.grammar.helpers import (
    AMBIGUOUS,
    END,
    END_THINK,
    NEVER_COMPILES,
    SLOW_AFTER_A,
    THINK,
    ids,
    llguidances_ids,
    spelled,
    workers,
)
from tests.simulation.model import layout
from tests.support.checkpoints import TINY_VOCABULARY
from tests.support.engines import PAGE, cheap_engine
from tests.support.processes import has_ended, wait_until
from wire.messages import AttemptId, Grammar, Reason, Reserve, Reserved, SamplingParams


@pytest.fixture
def threads():
    executor = ThreadPoolExecutor(8)
    yield executor
    executor.shutdown(wait=False)


def test_masks_are_llguidances_own_with_the_requests_end_tokens(tokenizer, matcher):
    source = 'start: %json {"type": "array", "items": {"type": "integer"}, "minItems": 3, "maxItems": 3}'
    ours, theirs, generated, rng = matcher(source), LLMatcher(tokenizer, source), [], random.Random(0)
    while not theirs.is_accepting():
        expected = llguidances_ids(theirs)
        assert ids(ours.allowed(generated)) == expected
        generated.append(rng.choice(sorted(expected)))
        theirs.consume_token(generated[-1])
    assert ids(ours.allowed(generated)) == {END}
    assert ids(matcher(source).allowed(generated)) == {END}


def test_reasoning_is_unconstrained_and_the_grammar_applies_after_it(tokenizer, matcher):
    [a, b], ours = spelled(tokenizer, "70"), matcher('start: "70"', reasoning_tokens=(THINK, END_THINK))
    assert ids(ours.allowed([])) == {a, THINK}
    assert ours.allowed([THINK, b, b]) is None
    assert ids(ours.allowed([THINK, b, b, END_THINK])) == {a}
    assert ids(ours.allowed([THINK, b, b, END_THINK, a])) == {b}
    assert matcher('start: "70"', reasoning_tokens=(THINK, END_THINK), starts_in_reasoning=True).allowed([b]) is None


def test_one_requests_failure_leaves_others_with_the_same_grammar_alone(tokenizer, matcher):
    source = "start: /b+|ax{1000000000}/"
    failing, other = matcher(source), matcher(source)
    other.allowed([])
    with pytest.raises(GrammarError, match="lexer error"):
        failing.allowed(spelled(tokenizer, "axx"))
    assert END in ids(other.allowed(spelled(tokenizer, "bb")))
    assert END in ids(matcher(source).allowed(spelled(tokenizer, "b")))


def test_a_long_reply_is_replayed_within_the_limits_that_it_was_written_in(tokenizer, matcher):
    """llguidance renews a lexer's fuel only at a mask, so a replay that skipped the masks would run out of it."""
    source = "start: /[01]*1[01]{200}2/"
    reply = spelled(tokenizer, random.Random(0).choices("01", k=1500))
    original = LLMatcher(tokenizer, source)
    for token in reply:
        original.compute_bitmask()
        assert original.consume_token(token)
    assert ids(matcher(source).allowed(reply)) == llguidances_ids(original)


def test_a_worker_that_is_killed_is_replaced(pool, tokenizer, matcher):
    [one, two, three], ours = spelled(tokenizer, "123"), matcher('start: "123"')
    ours.allowed([one])
    [worker] = workers(pool)
    worker.kill()
    assert ids(ours.allowed([one, two])) == {three}


def test_a_grammar_that_overflows_the_stack_fails_alone(matcher):
    deep = "start: r0\n" + "".join(f'r{n}: "a" r{n + 1}\n' for n in range(9000)) + 'r9000: "b"'
    with pytest.raises(GrammarError, match="nested too deeply"):
        matcher(deep).allowed([])
    assert matcher('start: "1"').allowed([]).any()


@pytest.mark.features
def test_a_mask_that_takes_all_memory_fails_alone(tokenizer, matcher):
    ours = matcher(SLOW_AFTER_A)
    with pytest.raises(GrammarError, match="too much memory"):
        ours.allowed(spelled(tokenizer, "a"))
    assert ids(matcher(SLOW_AFTER_A).allowed(spelled(tokenizer, "b"))) == {END}


@pytest.mark.parametrize(
    ("lane", "source", "reply"),
    [
        ("mask_lanes.slow", SLOW_AFTER_A, "a"),
        ("middle_mask_lane", AMBIGUOUS, "a" * 2000),
        ("compile_lanes.slow", NEVER_COMPILES, ""),
    ],
    ids=["one long mask", "a replay of ever longer masks", "compiling"],
)
def test_slow_grammars_wait_in_their_own_lane_while_a_cheap_one_passes(
    pool, tokenizer, matcher, threads, lane, source, reply
):
    slow_lane = attrgetter(lane)(pool)
    slow = [matcher(source) for _ in range(4)]
    with slow_lane.joined(Event()):  # It has one slot, so they cannot finish.
        calls = [threads.submit(each.allowed, spelled(tokenizer, reply)) for each in slow]
        wait_until(lambda: len(slow_lane._members) == 5)
        wait_until(lambda: psutil.STATUS_RUNNING not in {worker.status() for worker in workers(pool)})
        assert END in ids(matcher("start: /[0-9]+/").allowed(spelled(tokenizer, "1234567890")))
        assert not any(call.done() for call in calls)

    wait_until(lambda: any(worker.nice() >= 5 for worker in workers(pool)))
    for each in slow:
        each.close()
    assert [type(call.exception(20)) for call in calls] == [GrammarWorkerLost] * 4
    assert not slow_lane._members


def test_masks_that_are_costly_but_short_do_not_wait_for_a_long_one(pool, tokenizer, matcher, threads, monkeypatch):
    """With a real vocabulary, each mask of a grammar that goes letter by letter takes a few milliseconds."""
    monkeypatch.setattr("decode_node.grammar.pool.FAST_MEAN_MASK_S", -1)  # Every mask counts as costly.
    with pool.mask_lanes.slow.joined(Event()):
        call = threads.submit(matcher("start: c+\nc: /[a-z]/").allowed, spelled(tokenizer, "letters"))
        assert END in ids(call.result(20))
    assert [worker.nice() >= 10 for worker in workers(pool)] == [True]


def test_a_mask_is_the_same_after_the_slow_lane(tokenizer, matcher, monkeypatch):
    reply, theirs = spelled(tokenizer, "a" * 150), LLMatcher(tokenizer, AMBIGUOUS)
    theirs.consume_tokens(reply)
    expected = llguidances_ids(theirs) - set(tokenizer.eos_tokens) | {END}
    for name in ("FAST_COMPILE_S", "FAST_MASK_S"):
        monkeypatch.setattr(f"decode_node.grammar.pool.{name}", -1)
    monkeypatch.setattr("decode_node.grammar.pool.POLL_S", 0)
    assert ids(matcher(AMBIGUOUS).allowed(reply)) == expected


def test_a_lane_admits_in_order_and_skips_those_that_left():
    lane, turns = CpuLane(1), [Event() for _ in range(3)]
    members = [lane.joined(turn) for turn in turns]
    for member in members:
        member.__enter__()
    members[1].__exit__(None, None, None)
    assert [turn.is_set() for turn in turns] == [True, False, False]
    members[0].__exit__(None, None, None)
    assert [turn.is_set() for turn in turns] == [True, False, True]


def reserve(number, source):
    sampling = SamplingParams(seed=0, max_tokens=1, grammar=Grammar(source=source, end_tokens=(END,)))
    return Reserve(attempt=AttemptId("test", number), prompt=(1,), local_below=0, sampling=sampling)


def test_a_worker_lives_as_long_as_its_lease(pool, monkeypatch):
    monkeypatch.setattr("decode_node.role.load_compiler", lambda parts: AsyncGrammarCompiler(pool))
    limits = {"vocabulary": TINY_VOCABULARY, "max_length": 8, "max_requests": 1, "max_writers": 1}
    parts = LoadedEngine(cheap_engine(2), None, None, (), layout(PAGE, 1), "weights", "", exact=True, **limits)

    async def story():
        replies = asyncio.Queue()
        shell = NodeContext(
            "node", None, lambda: 0.0, lambda router, message: replies.put_nowait(message), lambda: None, []
        )
        role = DecodeRole(parts, shell, lambda *_: SimpleNamespace(revoke=lambda tenancy_id: None))
        role.on_request("router", leased := reserve(0, 'start: "1"'))
        assert isinstance(await replies.get(), Reserved)
        await asyncio.to_thread(wait_until, lambda: len(workers(pool)) == 1)  # Its private worker has to end.
        kept, members = workers(pool), set(pool.groups[0].members)

        role.on_request("router", reserve(1, 'start: "1"'))
        assert (await replies.get()).reason is Reason.BUSY
        await asyncio.to_thread(wait_until, lambda: len(kept) == 1 and workers(pool) == kept)
        assert len(members) == 1 and pool.groups[0].members == members

        matcher = role.leases[leased.attempt].matcher  # The worker must end though something still refers to it.
        role.release(leased.attempt)
        await asyncio.to_thread(wait_until, lambda: not workers(pool))
        with pytest.raises(GrammarWorkerLost):
            matcher.allowed([1])

    asyncio.run(story())


def test_a_cancelled_command_gets_no_reply_and_its_worker_ends(pool):
    async def story():
        compiler, replies = AsyncGrammarCompiler(pool), asyncio.Queue()
        compiler.start("router", slow := reserve(0, NEVER_COMPILES), replies.put_nowait)
        await asyncio.to_thread(wait_until, lambda: pool.compile_lanes.slow._members)
        compiler.cancel(slow.attempt)
        await asyncio.to_thread(wait_until, lambda: not workers(pool))

        compiler.start("router", reserve(1, "start: missing"), replies.put_nowait)
        assert "missing" in str(await replies.get())
        assert replies.empty() and not compiler.waiting

    asyncio.run(story())


def test_workers_end_with_the_node_even_when_they_are_stopped(tiny):
    pool = GrammarPool(tiny / "tokenizer.json", TINY_VOCABULARY, cores=1)
    with contextlib.closing(GrammarMatcher(pool, Grammar(source='start: "1"', end_tokens=(END,)))) as ours:
        ours.allowed([])
        [worker] = workers(pool)
        worker.suspend()
        pool.close()
        wait_until(lambda: has_ended(worker.pid))

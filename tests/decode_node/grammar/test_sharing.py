"""Cheap grammars share a worker, and one that turns slow or kills it costs the others no mask and no replay."""

import random
import threading

import psutil
import pytest
from llguidance import LLMatcher

from decode_node.grammar.backend import GrammarMatcher
from decode_node.grammar.group import REPLAY_TOKENS
from decode_node.grammar.shared_worker import Command
from pd.core.grammar_masks import Evicted
from pd.errors import GrammarError
from tests.decode_node.grammar.helpers import (
    AMBIGUOUS,
    END,
    END_THINK,
    SLOW_AFTER_A,
    THINK,
    ids,
    llguidances_ids,
    spelled,
    workers,
)
from tests.support.checkpoints import random_prompt
from tests.support.engines import load_model, run, sequence
from tests.support.prices import make_drafting_free
from tests.support.processes import has_ended, wait_until

COUNTING = "start: /(0123456789)+/"
"""Each of ten positions has a mask of its own, so a token that is lost or consumed twice shows."""


@pytest.fixture
def group(pool):
    [group] = pool.groups
    return group


@pytest.fixture
def shared(matcher, group, monkeypatch):
    monkeypatch.setattr("decode_node.grammar.pool.SHARED_COMPILE_S", 1)

    def prepared(source, generated=(), **fields):
        ours = matcher(source, **fields)
        ours.prepare(generated)
        assert ours.group is group
        return ours

    return prepared


def advance(group, *pairs):
    return GrammarMatcher.advance_all(group, [matcher for matcher, _ in pairs], [token for _, token in pairs])


def expected_ids(tokenizer, source, reply):
    theirs = LLMatcher(tokenizer, source)
    assert theirs.consume_tokens(reply)
    allowed = llguidances_ids(theirs)
    return allowed - set(tokenizer.eos_tokens) | {END} if theirs.is_accepting() else allowed


def test_a_batch_has_llguidances_own_masks_from_one_process(pool, group, tokenizer, shared):
    sources = [COUNTING, "start: /[a-z ]{2,}/", 'start: %json {"type": "array", "minItems": 40}']
    replies = [spelled(tokenizer, "0123456789" * 4), [], []]  # The first is resumed.
    matchers, rng = list(map(shared, sources, replies)), random.Random(0)
    for _ in range(20):
        for source, reply in zip(sources, replies, strict=True):
            reply.append(rng.choice(sorted(expected_ids(tokenizer, source, reply) - {END})))
        masks = GrammarMatcher.advance_all(group, matchers, [reply[-1] for reply in replies])
        assert list(map(ids, masks)) == [expected_ids(tokenizer, *each) for each in zip(sources, replies, strict=True)]
    wait_until(lambda: len(psutil.Process(pool._server.pid).children()) == 1)


def test_reasoning_is_unconstrained_in_a_batch_too(group, tokenizer, shared):
    [a, b], fields = spelled(tokenizer, "70"), {"reasoning_tokens": (THINK, END_THINK)}
    matchers = [shared('start: "70"', starts_in_reasoning=flag, **fields) for flag in (False, False, True)]
    steps = [
        ([THINK, a, b], [None, {b}, None]),
        ([b, b, END_THINK], [None, {END}, {a}]),
    ]
    for tokens, expected in steps:
        masks = GrammarMatcher.advance_all(group, matchers, tokens)
        assert [mask if mask is None else ids(mask) for mask in masks] == expected
    assert list(map(ids, advance(group, (matchers[0], END_THINK), (matchers[2], a)))) == [{a}, {b}]


@pytest.mark.parametrize("checkpoint_s", [0, 0.002, 1000], ids=["a checkpoint each time", "some", "none"])
def test_the_others_keep_their_masks_when_grammars_kill_the_worker(group, tokenizer, shared, monkeypatch, checkpoint_s):
    monkeypatch.setattr("decode_node.grammar.group.CHECKPOINT_S", checkpoint_s)
    first, last, [a] = shared(COUNTING), shared(COUNTING), spelled(tokenizer, "a")
    reply = spelled(tokenizer, "0123456789" * 3)
    for count, token in enumerate(reply, 1):
        killers = [(shared(SLOW_AFTER_A), a) for _ in range({13: 2, 14: 1}.get(count, 0))]
        before, *evicted, after = advance(group, (first, token), *killers, (last, token))
        assert ids(before) == ids(after) == expected_ids(tokenizer, COUNTING, reply[:count])
        assert [type(each) for each in evicted] == [Evicted] * len(killers)
    assert len(group.members) == 2


def test_a_restored_worker_repeats_only_what_came_after_the_checkpoint(group, tokenizer, shared, monkeypatch):
    monkeypatch.setattr("decode_node.grammar.group.CHECKPOINT_S", 0)
    long, killer = shared(COUNTING, spelled(tokenizer, "0123456789" * 10)), shared(SLOW_AFTER_A)
    [zero, a], sent = spelled(tokenizer, "0a"), []
    send = type(group._worker).send_bytes
    monkeypatch.setattr(type(group._worker), "send_bytes", lambda self, data: (sent.append(data[0]), send(self, data)))
    mask, _ = advance(group, (long, zero), (killer, a))
    assert ids(mask) == expected_ids(tokenizer, COUNTING, [zero])
    assert (sent.count(Command.ADD), sent.count(Command.ADVANCE)) == (0, 2)


def test_a_restored_worker_does_not_bring_back_a_grammar_whose_replay_was_cut_short(
    group, tokenizer, shared, monkeypatch
):
    """Eviction goes by CPU time, so a worker that runs the journal again may keep a grammar that the first evicted."""
    monkeypatch.setattr("decode_node.grammar.group.CHECKPOINT_S", 1000)
    reply = spelled(tokenizer, "a" * 2 * REPLAY_TOKENS)
    killer = shared(SLOW_AFTER_A)
    advance_group = group.advance
    with monkeypatch.context() as patch:
        patch.setattr(group, "advance", lambda pairs: [None for _ in advance_group(pairs)])
        resumed = shared(f"start: /a{{{len(reply) + 1}}}b/", reply)

    reply += spelled(tokenizer, "a")
    _, mask = advance(group, (killer, reply[-1]), (resumed, reply[-1]))
    assert isinstance(mask, Evicted)
    assert ids(resumed.allowed(reply)) == set(spelled(tokenizer, "b"))


def test_a_grammar_that_kills_the_worker_as_it_compiles_is_evicted_alone(group, tokenizer, shared):
    other, [zero] = shared(COUNTING), spelled(tokenizer, "0")
    deep = "start: r0\n" + "".join(f'r{n}: "0" r{n + 1}\n' for n in range(9000)) + 'r9000: "b"'
    group.add(grammar_id := group.join(), b"[]\n" + deep.encode(), [])
    assert group.advance([(grammar_id, zero)]) == [None]
    group.leave(grammar_id)
    assert ids(*advance(group, (other, zero))) == expected_ids(tokenizer, COUNTING, [zero])


def test_a_grammar_that_grows_costly_goes_on_in_a_private_worker(group, tokenizer, shared):
    slow, other, [a], reply = shared(AMBIGUOUS), shared("start: /a+/"), spelled(tokenizer, "a"), []
    while slow.group is not None:
        reply.append(a)
        mask, others_mask = advance(group, (slow, a), (other, a))
        assert END in ids(others_mask) and len(reply) < 1000
    assert isinstance(mask, Evicted)
    assert ids(slow.allowed(reply)) == expected_ids(tokenizer, AMBIGUOUS, reply)


@pytest.mark.parametrize(
    ("source", "text"), [("start: /b+|ax{1000000000}/", "axx"), (COUNTING, "013")], ids=["a limit", "a wrong token"]
)
def test_a_grammar_fails_at_the_same_token_as_in_a_private_worker(group, tokenizer, matcher, shared, source, text):
    def failure(ours):
        reply = []
        with pytest.raises(GrammarError) as raised:
            for token in spelled(tokenizer, text):
                reply.append(token)
                if ours.group is None or isinstance(advance(group, (ours, token))[0], Evicted):
                    ours.allowed(reply)
        return reply, str(raised.value)

    assert failure(shared(source)) == failure(matcher(source))


@pytest.mark.parametrize("loses_checkpoint", [False, True])
def test_a_worker_that_is_killed_from_outside_fails_nobody(
    pool, group, tokenizer, shared, monkeypatch, loses_checkpoint
):
    monkeypatch.setattr("decode_node.grammar.group.CHECKPOINT_S", 0)
    reply = spelled(tokenizer, "012")
    ours = shared(COUNTING, reply[:2])
    server = psutil.Process(pool._server.pid)
    group._checkpoint.send_bytes(bytes([Command.DROP]))  # Its reply shows that the latest checkpoint has been forked.
    group._checkpoint.recv_bytes()
    wait_until(lambda: len(server.children()) == 1 and len(workers(pool)) == 2)
    for process in workers(pool) if loses_checkpoint else server.children():
        process.kill()
        wait_until(lambda pid=process.pid: has_ended(pid))

    [mask] = advance(group, (ours, reply[2]))
    assert isinstance(mask, Evicted) == loses_checkpoint
    assert ids(ours.allowed(reply) if loses_checkpoint else mask) == expected_ids(tokenizer, COUNTING, reply)


@pytest.mark.parametrize(
    "limit", ["pool.SHARED_COMPILE_S", "pool.FAST_MEAN_MASK_S", "pool.MAX_GRAMMARS"], ids=["compile", "replay", "full"]
)
def test_a_grammar_stays_private_if_it_was_costly_or_there_is_no_room(group, tokenizer, matcher, monkeypatch, limit):
    monkeypatch.setattr(f"decode_node.grammar.{limit}", -1)
    ours = matcher(COUNTING)
    ours.prepare(spelled(tokenizer, "01"))
    assert ours.group is None and not group.members


def requests(make_matcher, sources):
    running = [sequence(random_prompt(5 + seed), 40, seed=seed, stop_tokens=(END,)) for seed in range(len(sources))]
    for request, source in zip(running, sources, strict=True):
        request.constraint = make_matcher(source)
    return running


def test_a_step_has_one_exchange_for_all_masks_and_no_thread_for_each(tiny, group, matcher, shared, monkeypatch):
    monkeypatch.setattr("pd.core.grammar_masks.MAX_WAIT_S", 60)
    sources, engine = ["start: /[a-z0-9]{500}/"] * 6, load_model(tiny).engine
    expected = run(engine, requests(matcher, sources))
    running, sizes, advance_group = requests(shared, sources), [], group.advance

    def counting(pairs):
        sizes.append(len(pairs))
        wait_until(lambda: not [thread for thread in set(threading.enumerate()) - before if "mask_" in thread.name])
        return advance_group(pairs)

    before = set(threading.enumerate())
    monkeypatch.setattr(group, "advance", counting)
    assert run(load_model(tiny).engine, running) == expected
    assert sizes == [6] * 39


@pytest.mark.parametrize("max_wait_s", [0, 60], ids=["late", "in time"])
@pytest.mark.parametrize("way", ["evictions", "a step that is run again"])
def test_replies_are_those_of_private_workers(tiny, group, matcher, shared, monkeypatch, way, max_wait_s):
    sources = ["start: /(xyz[01]){30}/", "start: /[a-z0-9]{500}/", "start: /(ab[01]){30}/"]
    expected = run(load_model(tiny).engine, requests(matcher, sources))

    make_drafting_free(monkeypatch.setattr)
    monkeypatch.setattr("pd.core.grammar_masks.MAX_WAIT_S", max_wait_s)
    engine, running = load_model(tiny, speculate="ngram").engine, requests(shared, sources)
    advance_group = group.advance

    def evicting(pairs):
        for count, request in zip((7, 22), running, strict=False):
            if request.num_generated_tokens >= count:
                group.leave(request.constraint._id_in_group)
        return advance_group(pairs)

    def fail_after_a_long_path(self, root, sampled):
        assert len(sampled) < 3

    if way == "evictions":
        monkeypatch.setattr(group, "advance", evicting)
    else:
        monkeypatch.setattr("pd.spec_decode.budget.AcceptanceRates.update", fail_after_a_long_path)
    assert run(engine, running) == expected
    if way == "evictions":
        assert [request.constraint.group for request in running] == [None, None, group]
    elif max_wait_s:
        assert engine.stats().events["speculation_failures"] == 1

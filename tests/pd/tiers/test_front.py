"""The real decode role behind the front, with the cheap engine."""

from types import SimpleNamespace

import pytest

from decode_node.role import DecodeRole
from pd.node.features.kv_offload import PrefetchingRole
from pd.node.role import LoadedEngine, NodeContext
from tests.support.engines import PAGE
from tests.support.tiers import Rig
from wire.kv.layout import Layout, Plane
from wire.messages import AttemptId, Reason, RequestDeclined, Reserve, Reserved, SamplingParams
from wire.transports.base import Binding

CHATS = [tuple(range(50 * number, 50 * number + 41)) for number in range(3)]
LAYOUT = Layout(planes=(Plane(name="keys", layers=(0,), dtype="int16", heads=1, head_bytes=64),), page_tokens=PAGE)


@pytest.fixture
def node(tmp_path):
    with Rig(tmp_path, files=40) as rig:
        for chat in CHATS:
            rig.computed_for(chat)
        rig.after_commit()

        sent = []
        parts = LoadedEngine(rig.engine, lambda: 0, rig.memory, (), LAYOUT, "model", "cheap", True, 256, 48, 2, 1)
        shell = NodeContext(
            "one", Binding("127.0.0.1"), rig.clock, lambda _, reply: sent.append(reply), lambda: None, []
        )
        receiver = SimpleNamespace(bytes_received=0, revoke=lambda ticket: None)
        role = DecodeRole(parts, shell, lambda *_: receiver)
        yield SimpleNamespace(rig=rig, sent=sent, front=PrefetchingRole(rig.gate, 2, 256, role, shell))


def reserve(prompt, number=1):
    sampling = SamplingParams(seed=0, max_tokens=1)
    return Reserve(attempt=AttemptId("test", number), prompt=prompt, sampling=sampling, local_below=2)


def test_a_held_reserve_counts_as_a_request_and_a_repeat_changes_nothing(node):
    order = reserve(CHATS[0])
    for _ in range(2):
        node.front.take("router", order)
    assert (node.sent, node.front.load().requests) == ([], 1)
    assert (node.front.attempts("router"), node.front.attempts("other")) == ((order.attempt,), ())

    node.rig.after_commit()
    node.front.take("router", order)
    first, repeat = node.sent
    assert (
        first
        == repeat
        == Reserved(attempt=order.attempt, tenancy_id=first.ticket, cached_tokens=40, needs_transfer=False)
    )
    assert (node.front.attempts("router"), node.front.load().pages_held) == ((order.attempt,), 11)


def test_a_released_reserve_gives_back_its_pages_and_cannot_come_back(node):
    order = reserve(CHATS[0])
    node.front.take("router", order)
    node.rig.until(lambda: node.rig.pool.held)
    node.front.release(order.attempt)
    node.rig.after_commit()
    assert (node.sent, node.front.load().requests, node.rig.pool.held) == ([], 0, 0)

    node.front.take("router", order)
    node.rig.until(lambda: node.sent)
    assert (node.sent[0].reason, node.rig.pool.held) == (Reason.STALE, 0)


def test_of_two_that_do_not_fit_together_the_first_gets_its_whole_prefix(node):
    for number, chat in enumerate(CHATS[:2]):
        node.front.take("router", reserve(chat, number))
    node.rig.after_commit()
    node.rig.turn()
    replies = {reply.attempt.number: reply for reply in node.sent}
    assert (replies[0].cached_tokens, replies[1].reason, node.rig.pool.held) == (40, Reason.BUSY, 11)


def test_a_token_too_large_for_a_key_is_declined(node):
    node.front.take("router", reserve((2**40, *CHATS[0])))
    assert [type(reply) for reply in node.sent] == [RequestDeclined]

"""The real decode role behind a PrefetchingRole, with the cheap engine."""

from types import SimpleNamespace

import pytest

from decode_node.role import DecodeRole
from pd.node.features.kv_offload import PrefetchingRole
from pd.node.role import LoadedEngine, NodeContext
from tests.support.engines import PAGE
from tests.support.offload import Rig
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
        rig.finish_disk_jobs()

        sent = []
        loaded = LoadedEngine(rig.engine, lambda: 0, rig.memory, (), LAYOUT, "model", "cheap", True, 256, 48, 2, 1)
        context = NodeContext(
            "one", Binding("127.0.0.1"), rig.clock, lambda _, reply: sent.append(reply), lambda: None, []
        )
        receiver = SimpleNamespace(bytes_received=0, revoke=lambda tenancy_id: None)
        role = DecodeRole(loaded, context, lambda *_: receiver)
        yield SimpleNamespace(rig=rig, sent=sent, role=PrefetchingRole(rig.prefetcher, 2, 256, role, context))


def reserve(prompt, number=1):
    sampling = SamplingParams(seed=0, max_tokens=1)
    return Reserve(attempt=AttemptId("test", number), prompt=prompt, sampling=sampling, local_below=2)


def test_a_held_reserve_counts_as_a_request_and_a_repeat_changes_nothing(node):
    command = reserve(CHATS[0])
    for _ in range(2):
        node.role.on_request("router", command)
    assert (node.sent, node.role.stats().requests) == ([], 1)
    assert (node.role.attempts("router"), node.role.attempts("other")) == ((command.attempt,), ())

    node.rig.finish_disk_jobs()
    node.role.on_request("router", command)
    first, repeat = node.sent
    expected = Reserved(attempt=command.attempt, tenancy_id=first.tenancy_id, cached_tokens=40, needs_transfer=False)
    assert first == repeat == expected
    assert (node.role.attempts("router"), node.role.stats().pages_held) == ((command.attempt,), 11)


def test_a_released_reserve_gives_back_its_pages_and_cannot_come_back(node):
    command = reserve(CHATS[0])
    node.role.on_request("router", command)
    node.rig.until(lambda: node.rig.pool.held)
    node.role.release(command.attempt)
    node.rig.finish_disk_jobs()
    assert (node.sent, node.role.stats().requests, node.rig.pool.held) == ([], 0, 0)

    node.role.on_request("router", command)
    node.rig.until(lambda: node.sent)
    assert (node.sent[0].reason, node.rig.pool.held) == (Reason.STALE, 0)


def test_of_two_that_do_not_fit_together_the_first_gets_its_whole_prefix(node):
    for number, chat in enumerate(CHATS[:2]):
        node.role.on_request("router", reserve(chat, number))
    node.rig.finish_disk_jobs()
    node.rig.tick()
    replies = {reply.attempt.number: reply for reply in node.sent}
    assert (replies[0].cached_tokens, replies[1].reason, node.rig.pool.held) == (40, Reason.BUSY, 11)


def test_a_token_too_large_for_a_page_hash_is_declined(node):
    node.role.on_request("router", reserve((2**40, *CHATS[0])))
    assert [type(reply) for reply in node.sent] == [RequestDeclined]

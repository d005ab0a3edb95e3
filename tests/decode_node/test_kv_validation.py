"""A KV validation beside decoding sequences, on the cheap model, with ranks whose replies the test gives."""

import asyncio
from types import SimpleNamespace

import pytest

from decode_node.kv_validation import KVValidator
from decode_node.transfer import KVReceiver
from pd.distributed.transfer_messages import Compare, Compared
from tests.support.engines import cheap_engine, sequence, step_until
from wire.kv.plan import PageTable
from wire.messages import Checked, Failed


class Rig:
    """A validator with two ranks. It needs 4 pages for the received KV, and 4 for its own copy."""

    def __init__(self, pages):
        self.engine = cheap_engine(pages)
        self.pending_replies = []
        self.results = []
        loaded = SimpleNamespace(engine=self.engine, page_table=lambda each, *_: PageTable(tuple(each.pages)))
        rank = SimpleNamespace(submit=lambda command, reply: self.pending_replies.append(reply))
        self.validator = KVValidator(loaded, [rank, rank], self.on_result)
        self.received = sequence(range(16))
        assert self.engine.allocate(self.received)

    def on_result(self, result):
        self.results.append(result)
        self.validator.end(result.attempt)
        self.engine.abort(self.received)

    def step_until(self, condition):
        step_until(self.engine, lambda: self.validator.on_step() or condition())

    def reply(self, *mismatches):
        for mismatch in mismatches:
            self.pending_replies.pop()(Compared(mismatch=mismatch))


@pytest.mark.parametrize("mismatches", [(None, None), (None, "keys"), ("keys", None)])
def test_every_rank_must_agree(mismatches):
    rig = Rig(8)
    rig.validator.begin(rig.received)
    rig.step_until(lambda: rig.pending_replies)
    rig.reply(*mismatches)
    assert rig.results == [Checked(attempt=rig.received.attempt, mismatch="keys" if any(mismatches) else None)]
    assert rig.engine.pool.held == 0


def test_a_comparison_that_raises_fails_the_validation_and_frees_its_pages(monkeypatch):
    def read_pages(*_):
        raise MemoryError("planted")

    async def compare():
        reply = asyncio.Future()
        receiver = KVReceiver(rank=0, memory=None, layout=None, transports=(), binding=None)
        receiver.submit(Compare(tokens=1, theirs=(0,), own=(1,)), reply.set_result)
        return await asyncio.wait_for(reply, 10)

    monkeypatch.setattr("decode_node.transfer.read_pages", read_pages)
    rig = Rig(8)
    rig.validator.begin(rig.received)
    rig.step_until(lambda: rig.pending_replies)
    rig.pending_replies.pop()(asyncio.run(compare()))
    rig.reply(None)

    [result] = rig.results
    assert isinstance(result, Failed) and result.retry and "planted" in result.detail
    assert rig.engine.pool.held == 0


@pytest.mark.parametrize("pages", [8, 12], ids=["no room at first", "preempted while it compares"])
def test_it_gives_way_to_a_decoding_sequence_that_needs_the_whole_pool(pages):
    rig = Rig(pages)
    decoding = sequence([1], 4 * pages - 1)
    rig.engine.submit(decoding)
    rig.engine.step()
    rig.validator.begin(rig.received)
    rig.step_until(lambda: decoding.finish)
    assert len(rig.pending_replies) == (2 if pages == 12 else 0)
    rig.reply(*["the other sequence's keys"] * len(rig.pending_replies))
    assert [type(result) for result in rig.results] == [Failed]
    assert rig.engine.pool.held == 0

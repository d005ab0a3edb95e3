"""A check beside running streams, on the cheap model, with ranks whose answers the test gives."""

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
    """The check needs 4 pages for what has come, and 4 for its own."""

    def __init__(self, pages):
        self.engine, self.answers, self.verdicts = cheap_engine(pages), [], []
        parts = SimpleNamespace(engine=self.engine, table=lambda each, *_: PageTable(tuple(each.pages)))
        rank = SimpleNamespace(ask=lambda order, answer: self.answers.append(answer))
        self.examiner = KVValidator(parts, [rank, rank], self.conclude)
        self.received = sequence(range(16))
        assert self.engine.allocate(self.received)

    def conclude(self, verdict):
        self.verdicts.append(verdict)
        self.examiner.end(verdict.attempt)
        self.engine.abort(self.received)

    def step_until(self, condition):
        step_until(self.engine, lambda: self.examiner.stepped() or condition())

    def answer(self, *mismatches):
        for mismatch in mismatches:
            self.answers.pop()(Compared(mismatch=mismatch))


@pytest.mark.parametrize("mismatches", [(None, None), (None, "keys"), ("keys", None)])
def test_every_rank_must_agree(mismatches):
    rig = Rig(8)
    rig.examiner.begin(rig.received)
    rig.step_until(lambda: rig.answers)
    rig.answer(*mismatches)
    assert rig.verdicts == [Checked(attempt=rig.received.attempt, mismatch="keys" if any(mismatches) else None)]
    assert rig.engine.pool.held == 0


def test_a_comparison_that_raises_fails_the_check_and_frees_its_pages(monkeypatch):
    def read_pages(*_):
        raise MemoryError("planted")

    async def compare():
        answer = asyncio.Future()
        inlet = KVReceiver(SimpleNamespace(memory=None, layout=None))
        inlet.submit(Compare(tokens=1, theirs=(0,), own=(1,)), answer.set_result)
        return await asyncio.wait_for(answer, 10)

    monkeypatch.setattr("decode_node.transfer.read_pages", read_pages)
    rig = Rig(8)
    rig.examiner.begin(rig.received)
    rig.step_until(lambda: rig.answers)
    rig.answers.pop()(asyncio.run(compare()))
    rig.answer(None)

    [verdict] = rig.verdicts
    assert isinstance(verdict, Failed) and verdict.retry and "planted" in verdict.detail
    assert rig.engine.pool.held == 0


@pytest.mark.parametrize("pages", [8, 12], ids=["no room at first", "preempted while it compares"])
def test_it_gives_way_to_a_stream_that_needs_the_whole_pool(pages):
    rig = Rig(pages)
    rig.engine.submit(stream := sequence([1], 4 * pages - 1))
    rig.engine.step()
    rig.examiner.begin(rig.received)
    rig.step_until(lambda: stream.finish)
    assert len(rig.answers) == (2 if pages == 12 else 0)
    rig.answer(*["the stream's keys"] * len(rig.answers))
    assert [type(verdict) for verdict in rig.verdicts] == [Failed]
    assert rig.engine.pool.held == 0

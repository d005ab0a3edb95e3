import itertools
import random

import pytest

from wire.handoff.writer import SendMessage, WriterEnded, WriterStateMachine, WriteSpan
from wire.kv.layout import Layout, Plane
from wire.kv.plan import PageTable, RankPair, Span
from wire.messages import (
    Accepted,
    Admit,
    Cancel,
    Done,
    Reason,
    Received,
    Stopped,
    TenancyId,
    WriterId,
    WriterRejected,
    Written,
)

LAYOUT = Layout(planes=(Plane(name="keys", layers=(0,), dtype="bfloat16", heads=1, head_bytes=8),), page_tokens=4)
WRITER_ID = WriterId(TenancyId("life", 0, 1), RankPair(0, 0), "link")
ADMIT = Admit(writer_id=WRITER_ID, incarnation="writer", fingerprint="print", layout=LAYOUT, end_token=10)
ACCEPTED = Accepted(writer_id=WRITER_ID, first_token=4, pages=(7, 9))
TABLE = PageTable((7, 9), first_token=4)
STOPPED = SendMessage(Stopped(writer_id=WRITER_ID))


def take_effects(sender):
    effects = list(sender.effects)
    sender.effects.clear()
    return effects


@pytest.fixture
def sender():
    sender = WriterStateMachine(ADMIT, random.Random(0), now=0)
    sender.on_link_ready(now=0)
    return sender


def writing(sender):
    sender.on_message(ACCEPTED, now=0)
    sender.on_computed(8)
    assert take_effects(sender)[-1] == WriteSpan(TABLE, Span(4, 8, False))


def test_nothing_is_written_before_admission_and_then_only_what_is_lacking(sender):
    sender.on_computed(10)
    assert take_effects(sender) == [SendMessage(ADMIT)]
    sender.on_message(ACCEPTED, now=0)
    assert take_effects(sender) == [WriteSpan(TABLE, Span(4, 10, True))]


def test_no_span_is_longer_than_the_limit():
    sender = WriterStateMachine(ADMIT, random.Random(0), now=0, span_tokens=4)
    sender.on_link_ready(now=0)
    sender.on_computed(10)
    sender.on_message(ACCEPTED, now=0)
    sender.on_written(checksum=0, now=0)
    assert [each.span for each in take_effects(sender) if isinstance(each, WriteSpan)] == [
        Span(4, 8, False),
        Span(8, 10, True),
    ]


def test_spans_go_one_at_a_time_and_the_last_is_done(sender):
    writing(sender)
    sender.on_computed(10)
    sender.on_message(ACCEPTED, now=0)
    assert take_effects(sender) == []

    sender.on_written(11, now=0)
    assert take_effects(sender) == [
        SendMessage(Written(writer_id=WRITER_ID, start=4, end=8, checksum=11)),
        WriteSpan(TABLE, Span(8, 10, True)),
    ]
    sender.on_written(22, now=0)
    sender.tick(2)
    assert take_effects(sender) == 2 * [SendMessage(Done(writer_id=WRITER_ID, start=8, end=10, checksum=22))]
    sender.on_message(Received(writer_id=WRITER_ID), now=2)
    assert take_effects(sender) == [WriterEnded(None)]


@pytest.mark.parametrize("reason", [Reason.BUSY, Reason.CANCELLING])
def test_a_passing_rejection_is_tried_five_times_with_doubling_waits(sender, reason):
    asked_at, effects = [], []
    for now in (step / 1000 for step in range(10_000)):
        sender.tick(now)
        for effect in take_effects(sender):
            effects.append(effect)
            if effect == SendMessage(ADMIT):
                asked_at.append(now)
                sender.on_message(WriterRejected(writer_id=WRITER_ID, reason=reason, detail=""), now)

    waits = [later - earlier for earlier, later in itertools.pairwise(asked_at)]
    assert waits == pytest.approx([0.2, 0.4, 0.8, 1.6], rel=0.26)
    assert waits != pytest.approx([0.2, 0.4, 0.8, 1.6], rel=0.02), "there should be jitter"
    assert f"said {reason} 5 times" in effects[-1].error


def test_backing_off_gets_past_a_busy_node(sender):
    sender.on_computed(10)
    sender.on_message(WriterRejected(writer_id=WRITER_ID, reason=Reason.BUSY, detail=""), now=0)
    sender.tick(0.3)
    sender.on_message(ACCEPTED, now=0.3)
    assert take_effects(sender) == [SendMessage(ADMIT), SendMessage(ADMIT), WriteSpan(TABLE, Span(4, 10, True))]


@pytest.mark.parametrize("reason", ["too_long", "duplicate_rank", "stale", "incompatible"])
def test_a_final_rejection_ends_at_once(sender, reason):
    sender.on_message(WriterRejected(writer_id=WRITER_ID, reason=reason, detail="because"), now=0)
    assert take_effects(sender)[-1] == WriterEnded(f"the decode node said {reason}: because")


def test_silence_ends_with_the_admission_window(sender):
    for now in range(11):
        sender.tick(now)
    assert take_effects(sender) == [
        *5 * [SendMessage(ADMIT)],
        STOPPED,
        WriterEnded("the decode node did not admit the writer within 10 s"),
    ]


def test_stopped_waits_for_the_copy_in_flight(sender):
    writing(sender)
    sender.on_message(Cancel(writer_id=WRITER_ID), now=0)
    sender.on_computed(10)
    sender.tick(1000)
    assert take_effects(sender) == []
    sender.on_written(11, now=1000)
    assert take_effects(sender) == [STOPPED, WriterEnded("the decode node cancelled the transfer")]


def test_a_late_acceptance_does_not_revive_a_stopped_sender(sender):
    sender.on_computed(10)
    sender.stop("released")
    take_effects(sender)
    sender.on_message(ACCEPTED, now=0)
    assert take_effects(sender) == []


def test_a_failed_write_ends_with_its_cause(sender):
    writing(sender)
    sender.on_write_failed("broken pipe")
    assert take_effects(sender) == [STOPPED, WriterEnded("broken pipe")]


def test_a_writer_that_was_turned_away_comes_back_on_a_new_link(sender):
    sender.on_message(WriterRejected(writer_id=WRITER_ID, reason=Reason.CANCELLING, detail=""), now=0)
    take_effects(sender)
    sender.relink("new")
    sender.tick(now=1)
    assert take_effects(sender) == []
    sender.on_link_ready(now=1)
    assert [effect.message.writer_id for effect in take_effects(sender)] == [WRITER_ID._replace(link="new")]

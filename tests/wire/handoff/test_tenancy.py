import re
from pathlib import Path

import pytest

from wire.handoff.tenancy import (
    TRANSITIONS,
    AllowWrites,
    ReplyToWriter,
    StartFence,
    Tenancies,
    TenancyCompleted,
    TenancyFailed,
    TenancyFreed,
    TenancyState,
    VerifySpan,
)
from wire.kv.layout import Layout, Plane
from wire.kv.plan import PageTable, RankPair
from wire.messages import Accepted, Admit, AttemptId, Cancel, Done, Reason, Received, Stopped, WriterId, Written

LAYOUT = Layout(planes=(Plane(name="keys", layers=(0,), dtype="bfloat16", heads=2, head_bytes=8),), page_tokens=4)
TWO_RANKS = LAYOUT.model_copy(update={"ranks": 2})
FIRST, SECOND = AttemptId("request", 1), AttemptId("request", 2)


class Story:
    """A receiver whose tenancies have one cached page, and wait for tokens 4 to 10."""

    def __init__(self, slots=2, max_writers=4):
        self.tenancies = Tenancies("life", "print", LAYOUT, slots, max_writers)
        self.tenancies.on_link_up("a")
        self.tenancies.on_link_up("b")

    def effects(self):
        effects = list(self.tenancies.effects)
        self.tenancies.effects.clear()
        return effects

    def kinds(self):
        return [type(effect.message if isinstance(effect, ReplyToWriter) else effect) for effect in self.effects()]

    def reserve(self, attempt=FIRST):
        return self.tenancies.reserve(attempt, PageTable((7, 9), first_token=4), 10, now=0)

    def admit(self, tenancy_id, link="a", rank=0, **changes):
        fields = {"incarnation": link, "fingerprint": "print", "layout": LAYOUT, "end_token": 10} | changes
        self.tenancies.on_message(
            b"peer", Admit(writer_id=WriterId(tenancy_id, RankPair(rank, 0), link), **fields), now=0
        )
        self.last = self.effects()
        return self.last[-1].message

    def send(self, kind, writer_id, *span):
        fields = {"start": span[0], "end": span[1], "checksum": 1} if span else {}
        self.tenancies.on_message(b"peer", kind(writer_id=writer_id, **fields), now=0)

    def transferring(self, attempt=FIRST):
        tenancy = self.reserve(attempt)
        return tenancy, self.admit(tenancy.id).writer_id


@pytest.fixture
def story():
    return Story()


def test_the_protocol_page_lists_the_same_transitions_in_the_same_order():
    page = Path(__file__).parents[3].joinpath("docs/internals/protocol.md").read_text()
    documented = re.findall(r"^\| ([A-Z]+) \| ([A-Z_]+) \| ([A-Z]+) \|", page.replace("`", ""), re.MULTILINE)
    assert documented == [
        (state.name, event.name, next_state.name)
        for state, row in TRANSITIONS.items()
        for event, next_state in row.items()
    ]


def test_a_transfer_completes_only_when_every_span_has_been_verified(story):
    tenancy = story.reserve()
    accepted = story.admit(tenancy.id)
    assert (accepted.first_token, accepted.pages) == (4, (7, 9))
    assert story.last[0] == AllowWrites(tenancy, accepted.writer_id)

    story.send(Written, accepted.writer_id, 4, 8)
    story.send(Done, accepted.writer_id, 8, 10)
    assert story.kinds() == [VerifySpan, Received, VerifySpan]
    story.tenancies.on_span_verified(tenancy.id, True, now=0)
    assert tenancy.state is TenancyState.TRANSFERRING
    story.tenancies.on_span_verified(tenancy.id, True, now=0)
    assert story.effects() == [TenancyCompleted(tenancy)]


def test_a_tenancy_with_nothing_to_transfer_is_complete_and_admits_nobody(story):
    tenancy = story.tenancies.reserve(FIRST, PageTable((), first_token=4), 4, now=0)
    assert story.effects() == [TenancyCompleted(tenancy)]
    assert story.admit(tenancy.id).reason is Reason.STALE


def test_all_expected_ranks_must_finish(story):
    tenancy = story.reserve()
    for rank, link in enumerate("ab"):
        assert tenancy.state is not TenancyState.COMPLETE
        story.send(Done, story.admit(tenancy.id, link, rank, layout=TWO_RANKS).writer_id, 4, 10)
        story.tenancies.on_span_verified(tenancy.id, True, now=0)
    assert tenancy.state is TenancyState.COMPLETE


def test_repeated_messages_get_the_same_reply_and_count_once(story):
    tenancy = story.reserve()
    accepted = story.admit(tenancy.id)
    assert story.admit(tenancy.id) == accepted

    for kind, *span in [(Written, 4, 8), (Written, 4, 8), (Done, 8, 10), (Done, 8, 10)]:
        story.send(kind, accepted.writer_id, *span)
    assert story.kinds() == [VerifySpan, Received, VerifySpan, Received]


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"end_token": 11}, Reason.TOO_LONG),
        ({"end_token": 9}, Reason.INCOMPATIBLE),
        ({"fingerprint": "other"}, Reason.INCOMPATIBLE),
        ({"rank": 1}, Reason.INCOMPATIBLE),
        (
            {"layout": Layout(planes=(LAYOUT.planes[0].model_copy(update={"dtype": "x"}),), page_tokens=4)},
            "incompatible",
        ),
        ({"link": "not up"}, Reason.BUSY),
    ],
)
def test_a_rejected_writer_changes_nothing(story, changes, reason):
    tenancy = story.reserve()
    assert story.admit(tenancy.id, **changes).reason == reason
    assert (tenancy.state, tenancy.writers, len(story.last)) == (TenancyState.RESERVED, {}, 1)


def test_another_process_can_neither_claim_nor_stop_a_rank(story):
    tenancy, writer_id = story.transferring()
    assert story.admit(tenancy.id, link="b").reason is Reason.DUPLICATE_RANK
    story.send(Stopped, writer_id._replace(link="b"))
    assert len(tenancy.live_writers) == 1


def test_the_limit_of_writers_makes_a_node_busy_for_a_while():
    story = Story(max_writers=1)
    _, writer_id = story.transferring()
    waiting = story.reserve(SECOND)
    assert story.admit(waiting.id).reason is Reason.BUSY
    story.send(Done, writer_id, 4, 10)
    assert isinstance(story.admit(waiting.id), Accepted)


def test_an_old_generation_or_incarnation_changes_nothing():
    story = Story(slots=1)
    _, old = story.transferring()
    story.send(Stopped, old)
    tenancy, _ = story.transferring(SECOND)
    assert (tenancy.id.slot, tenancy.id.generation) == (old.tenancy_id.slot, old.tenancy_id.generation + 1)

    assert story.admit(old.tenancy_id).reason is Reason.STALE
    assert story.admit(tenancy.id._replace(incarnation="earlier")).reason is Reason.STALE
    story.send(Done, old, 4, 10)
    story.send(Stopped, old)
    story.tenancies.on_span_verified(old.tenancy_id, False, now=0)
    assert (tenancy.state, len(tenancy.live_writers)) == (TenancyState.TRANSFERRING, 1)


@pytest.mark.parametrize("ending", ["stopped", "done", "dead"])
def test_released_pages_are_held_until_their_writer_has_ended(story, ending):
    tenancy, writer_id = story.transferring()
    story.tenancies.release(FIRST, now=0)
    assert (tenancy.state, story.kinds()) == (TenancyState.CANCELLING, [Cancel])
    assert story.admit(tenancy.id).reason is Reason.STALE

    match ending:
        case "stopped":
            story.send(Stopped, writer_id)
        case "done":
            story.send(Done, writer_id, 4, 10)
        case "dead":
            story.tenancies.on_link_down("a", now=0)
    assert story.effects()[-1] == TenancyFreed(tenancy)


def test_time_alone_never_frees_a_page(story):
    tenancy, _ = story.transferring()
    for now in range(1000):
        story.tenancies.tick(now)
    effects = story.effects()
    assert tenancy.state is TenancyState.CANCELLING
    assert [effect for effect in effects if not isinstance(effect, ReplyToWriter)] == [
        TenancyFailed(tenancy, "its lease expired"),
        StartFence("a"),
    ]
    assert story.admit(story.reserve(SECOND).id).reason is Reason.CANCELLING


def test_a_lease_lasts_while_it_is_renewed(story):
    tenancy = story.reserve()
    story.tenancies.renew(FIRST, now=10)
    story.tenancies.tick(24)
    assert tenancy.state is TenancyState.RESERVED
    story.tenancies.tick(25)
    assert story.kinds() == [TenancyFailed, TenancyFreed]


def test_release_frees_only_the_attempt_that_it_names(story):
    first, second = story.reserve(FIRST), story.reserve(SECOND)
    story.tenancies.release(FIRST, now=0)
    assert (story.effects(), second.state) == ([TenancyFreed(first)], TenancyState.RESERVED)


def test_release_leaves_a_tombstone_for_two_minutes_even_for_an_unknown_attempt(story):
    story.tenancies.release(FIRST, now=0)
    story.tenancies.tick(119)
    assert FIRST in story.tenancies.tombstones
    story.tenancies.tick(120)
    assert FIRST not in story.tenancies.tombstones


def test_a_bad_checksum_fails_the_tenancy(story):
    tenancy, writer_id = story.transferring()
    story.send(Done, writer_id, 4, 10)
    story.tenancies.on_span_verified(tenancy.id, False, now=0)
    assert story.kinds()[-2:] == [TenancyFailed, TenancyFreed]


@pytest.mark.parametrize("message", [(Done, 8, 10), (Done, 4, 8), (Written, 4, 10), (Written, 4, 12), (Written, 5, 8)])
def test_spans_that_do_not_add_up_fail_the_tenancy(story, message):
    _, writer_id = story.transferring()
    story.send(message[0], writer_id, *message[1:])
    kinds = story.kinds()
    assert TenancyFailed in kinds
    assert VerifySpan not in kinds


def test_losing_one_writer_cancels_the_others(story):
    tenancy = story.reserve()
    story.admit(tenancy.id, "a", 0, layout=TWO_RANKS)
    other = story.admit(tenancy.id, "b", 1, layout=TWO_RANKS).writer_id
    story.tenancies.on_link_down("a", now=0)
    assert story.effects()[1:] == [ReplyToWriter(b"peer", Cancel(writer_id=other))]
    assert tenancy.state is TenancyState.CANCELLING

"""A quick set of seeds. `make test-long` runs 100,000."""

import logging
from collections import Counter

import pytest

from pd.node.membership import Membership
from tests.simulation.cluster import gives_up_too_often, simulate
from wire.handoff import tenancy
from wire.handoff.tombstones import Tombstones
from wire.messages import RouterHeartbeat, TenancyId

SEEDS = range(600)


@pytest.fixture(autouse=True)
def quiet(caplog):
    caplog.set_level(logging.CRITICAL)


def run_all():
    happened = Counter()
    for seed in SEEDS:
        try:
            happened += simulate(seed)
        except Exception as error:
            error.add_note(f"seed {seed} failed: python -m tests.simulation {seed} {seed + 1}")
            raise
    return happened


def broken_invariants():
    for seed in SEEDS:
        try:
            simulate(seed)
        except AssertionError as error:
            yield str(error)


def test_every_invariant_holds_and_every_kind_of_trouble_happens():
    happened = run_all()
    troubles = {"busy", "cancelling", "stale", "fences", "bad_checksums", "preemptions", "engine_error", "router died"}
    assert troubles | {"poison refused", "queue full"} <= happened.keys()
    assert not gives_up_too_often(happened)


def test_without_generations_it_fails(monkeypatch):
    monkeypatch.setattr(tenancy, "TenancyId", lambda incarnation, slot, generation: TenancyId(incarnation, slot, 0))
    with pytest.raises(AssertionError, match="a writer was admitted after its Release"):
        run_all()


def test_without_the_quarantine_it_fails(monkeypatch):
    release = tenancy.Tenancies.release

    def release_at_once(self, attempt, now):
        for writer in self.by_attempt[attempt].live_writers if attempt in self.by_attempt else ():
            writer.live = False
        release(self, attempt, now)

    monkeypatch.setattr(tenancy.Tenancies, "release", release_at_once)
    with pytest.raises(AssertionError, match="a write landed outside its tenancy"):
        run_all()


def test_without_resending_hints_it_fails(monkeypatch):
    receive = Membership.receive

    def never_resend(self, router, message):
        if isinstance(message, RouterHeartbeat):
            message = message.model_copy(update={"resend_hints": None})
        receive(self, router, message)

    monkeypatch.setattr(Membership, "receive", never_resend)
    assert any("prefix hints stay wrong" in broken for broken in broken_invariants())


def test_without_tombstones_it_fails(monkeypatch):
    monkeypatch.setattr(Tombstones, "add", lambda self, attempt, now: None)
    assert any("after its Release" in broken for broken in broken_invariants())

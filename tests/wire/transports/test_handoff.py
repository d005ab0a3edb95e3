"""Whole handoffs between processes: tenancies, a sender and a transport, with checksums and no model."""

import numpy as np
import pytest

from tests.support.handoffs import TARGET_PAGES, DecodeEnd, pool_holding
from tests.support.links import STAGED, over
from wire.handoff.tenancy import FENCE_AFTER_S, TenancyState
from wire.messages import AttemptId
from wire.transports.registry import TRANSPORTS

FIRST, SECOND = AttemptId("first", 1), AttemptId("second", 1)


@pytest.fixture
def node(options):
    node = DecodeEnd(options)
    yield node
    node.listener.close()


def hand_off(node, attempt, seed):
    with node.prefill(attempt, seed) as (tenancy, writer):
        node.run_until(lambda: tenancy.state in (TenancyState.COMPLETE, TenancyState.FREE))
        assert writer.result() is None
        assert tenancy.state is TenancyState.COMPLETE


def cancel_and_fence(node, writer):
    node.run_until(node.bytes.any)
    writer.wait_until_stopped()
    node.tenancies.release(FIRST, now=0)
    node.tenancies.tick(now=FENCE_AFTER_S)


@over(*TRANSPORTS, STAGED, "tcp from stand-in", "tcp to stand-in", "ucx from stand-in")
def test_a_prompts_kv_arrives_span_by_span(node):
    hand_off(node, FIRST, seed=1)
    assert node.spans_checked == 4
    assert np.array_equal(node.bytes, pool_holding(1, TARGET_PAGES))


@over("tcp", "ucx", STAGED, "ucx from stand-in")
def test_a_writer_that_wakes_after_its_pages_were_reused_changes_nothing(node):
    with node.prefill(FIRST, seed=1, stop_midway=True) as (tenancy, late):
        cancel_and_fence(node, late)
        node.run_until(lambda: tenancy.state is TenancyState.FREE)
        hand_off(node, SECOND, seed=2)

        late.resume()
        assert "writing over" in late.result()
    assert np.array_equal(node.bytes, pool_holding(2, TARGET_PAGES))


@over("shm", "ipc")
def test_pages_stay_in_quarantine_until_a_stopped_writer_with_a_mapping_wakes(node):
    with node.prefill(FIRST, seed=1, stop_midway=True) as (tenancy, late):
        cancel_and_fence(node, late)
        for _ in range(30):
            node.step()
        assert tenancy.state is TenancyState.CANCELLING

        late.resume()
        node.run_until(lambda: tenancy.state is TenancyState.FREE)
        hand_off(node, SECOND, seed=2)
    assert np.array_equal(node.bytes, pool_holding(2, TARGET_PAGES))

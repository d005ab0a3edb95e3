"""KV offloading under the real scheduler. Pages hold 4 tokens, a chat has 10 whole ones, and the pool has 12."""

import errno
import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pd.core.page_pool import hash_pages
from pd.kv_offload.bandwidth import EXPIRY_S
from pd.kv_offload.disk import RETRY_S, STALL_S
from pd.kv_offload.prefetch import LINGER_S
from tests.support.devices import fail
from tests.support.engines import PAGE, cheap_answer, sequence
from tests.support.offload import BATCH_PAGES, PAGE_BYTES, Rig

CHATS = [[50 * number + index for index in range(41)] for number in range(4)]


def hashes_of(chat):
    return hash_pages([], chat, len(chat), PAGE)


def prefill_all(rig):
    assert [rig.computed_for(chat) for chat in CHATS] == 4 * [41]
    rig.finish_disk_jobs()


def no_space(*_):
    raise OSError(errno.ENOSPC, "No space left on device")


@pytest.mark.parametrize("slots", [0, 2])
@pytest.mark.parametrize(("tier", "sizes"), [("host", {"host": 40}), ("disk", {"files": 40})])
def test_chats_that_have_left_the_pool_come_back_and_only_their_last_token_is_computed(tmp_path, tier, sizes, slots):
    with Rig(tmp_path, slots=slots, **sizes) as rig:
        prefill_all(rig)
        assert [rig.computed_for(chat) for chat in 2 * CHATS] == 8 * [1]
        assert rig.events[f"offload_restored_{tier}"] >= 8 * 9
        assert rig.events["offload_dropped"] == 0


def test_another_salt_finds_nothing(tmp_path):
    with Rig(tmp_path, host=80) as rig:
        prefill_all(rig)
        assert [rig.computed_for(CHATS[0], salt=salt) for salt in (b"other", b"")] == [41, 1]


def test_a_full_store_drops_the_end_of_its_oldest_chat_and_routers_hear_of_that_alone(tmp_path):
    with Rig(tmp_path, host=25) as rig:
        prefill_all(rig)
        kept = {*hashes_of(CHATS[0])[:6], *(key for chat in CHATS[1:] for key in hashes_of(chat))}
        added, evicted = rig.pool.take_kv_events()
        assert (set(rig.pool.known_hashes()), set(added), evicted) == (kept, kept, ())
        assert rig.computed_for(CHATS[0]) == 41 - 6 * PAGE


def test_a_preempted_sequence_computes_only_its_last_partial_page_again(tmp_path):
    with Rig(tmp_path, host=40) as rig:
        requests = [sequence(chat[:20], 26) for chat in CHATS[:2]]
        for request in requests:
            rig.engine.submit(request)
        rig.until(lambda: all(request.finish for request in requests))
        assert [request.tokens[20:] for request in requests] == [cheap_answer(chat[:20], 26) for chat in CHATS[:2]]
        assert (rig.scheduler.preemptions, rig.engine.stats().prompt_tokens_computed) == (1, 40)


def test_prompts_that_wait_for_a_prefetch_still_share_what_they_have_in_common(tmp_path):
    with Rig(tmp_path, pages=31, host=40) as rig:
        prefill_all(rig)
        requests = [sequence([9, *range(39), ending], 1) for ending in range(2)]
        for request in requests:
            rig.engine.submit(request)
        rig.until(lambda: all(request.finish for request in requests))
        assert rig.engine.stats().prompt_tokens_computed == 4 * 41 + 40 + 2


def test_restored_pages_are_held_until_their_sequence_is_allocated_or_never_comes(tmp_path):
    with Rig(tmp_path, files=40) as rig:
        prefill_all(rig)
        calls = []
        assert rig.prefetcher.prefetch(sequence(CHATS[0]), lambda: calls.append(rig.now))
        rig.until(lambda: calls)
        rig.pool.release([rig.pool.allocate() for _ in range(rig.pool.available)])
        assert len(rig.pool.lookup(hashes_of(CHATS[0]))) == 10

        rig.now += LINGER_S
        rig.tick()
        assert (rig.pool.held, len(calls)) == (0, 1)


@pytest.mark.parametrize("harm", ["flip", "cut", "remove", "swap"])
def test_a_bad_file_costs_a_recompute_from_its_page_on(tmp_path, harm):
    with Rig(tmp_path, files=40) as rig:
        prefill_all(rig)
        path, other = (rig.disk.directory.path / rig.disk.files[hashes_of(chat)[7]].name for chat in CHATS[:2])
        data = path.read_bytes()
        path.unlink()
        if harm != "remove":
            path.write_bytes(
                {"flip": bytes([data[0] ^ 1]) + data[1:], "cut": data[:-1], "swap": other.read_bytes()}[harm]
            )

        assert rig.computed_for(CHATS[0]) == 41 - 7 * PAGE
        assert rig.events["offload_read_errors"] == 1


def test_a_full_disk_loses_nothing_that_host_memory_holds_and_is_tried_again_later(tmp_path):
    with Rig(tmp_path, host=31, files=40) as rig, pytest.MonkeyPatch.context() as patch:
        patch.setattr(rig.disk.directory, "write", no_space)
        prefill_all(rig)
        assert rig.computed_for(CHATS[0]) == 1
        assert (rig.events["offload_write_errors"], rig.files()) == (1, [])

        patch.undo()
        rig.now += RETRY_S
        rig.finish_disk_jobs()
        assert rig.files()


@pytest.mark.parametrize("direction", ["read", "write"])
def test_a_failed_copy_costs_a_recompute(tmp_path, monkeypatch, direction):
    with Rig(tmp_path, host=40) as rig:
        monkeypatch.setattr(rig.copier, direction, fail)
        prefill_all(rig)
        assert rig.computed_for(CHATS[0]) == 41
        assert rig.events["offload_copy_errors"] > 0


def test_a_hung_disk_holds_up_no_sequence_and_delays_a_chat_for_a_bounded_time(tmp_path):
    with Rig(tmp_path, pages=20, files=40) as rig:
        prefill_all(rig)
        running, chat, rig.is_hung = sequence([7, 7], 30), sequence(CHATS[0], 1), True
        rig.engine.submit(running)
        rig.engine.step()
        rig.engine.submit(chat)
        for _ in range(29):
            assert [output.sequence for output in rig.engine.step()] == [running]
            rig.tick()

        rig.now += STALL_S
        rig.tick()
        assert chat.pages
        rig.until(lambda: chat.finish)
        began_at = rig.now
        assert rig.computed_for(CHATS[1]) == 41
        assert rig.now - began_at < 0.2
        assert all(len(thread.jobs) <= 1 for thread in rig.threads)


def test_a_disk_that_is_slower_than_computing_is_passed_over_until_its_measurement_has_expired(tmp_path, monkeypatch):
    with Rig(tmp_path, files=80) as rig:
        prefill_all(rig)
        read, rig.prefetcher.token_s = rig.disk.directory.read, 0.001

        def slowly(*arguments):
            rig.now += 0.005
            return read(*arguments)

        monkeypatch.setattr(rig.disk.directory, "read", slowly)
        assert [rig.computed_for(chat) for chat in CHATS[:2]] == [1, 41]
        assert rig.events["offload_too_slow"] == 10
        rig.now += EXPIRY_S
        assert rig.computed_for(CHATS[2]) == 1


def test_swapped_out_pages_push_out_cold_prefixes_and_are_never_lost_or_advertised(tmp_path):
    with Rig(tmp_path, host=BATCH_PAGES + 5, files=10) as rig:
        prefill_all(rig)
        known, pages, rig.is_hung = set(rig.pool.known_hashes()), rig.data[:6].copy(), True
        assert [rig.swap.swap_out(("own", page), page) for page in range(6)] == 5 * [True] + [False]
        assert set(rig.pool.known_hashes()) <= known

        for chat in CHATS:
            rig.computed_for(chat)
        assert all(rig.swap.swap_in(("own", page), 11 - page) for page in range(5))
        assert (rig.data[11:6:-1] == pages[:5]).all()

        rig.swap.free(("own", 0))
        assert len(rig.swap) == 4
        assert not rig.swap.swap_in(("own", 0), 0)
        assert rig.swap.swap_out("another", 0)


def make_trouble(rig, rng):
    """Does at random what a disk, a clock or a speculative step may do at any moment."""
    match rng.randrange(40):
        case 0:
            rig.now += rng.choice([1, 5, 40])
        case 1 | 2:
            rig.is_hung = not rig.is_hung
        case 3 if rig.disk and rig.files():
            rng.choice(rig.files()).write_bytes(bytes(rng.choice([0, PAGE_BYTES])))
        case 4 | 5:
            borrowed = [rig.pool.allocate() for _ in range(min(3, rig.pool.available))]
            rig.data[borrowed] = -1
            rig.pool.release(borrowed)


@settings(max_examples=60)
@given(st.integers(0, 2**32), st.sampled_from([2, 9, 60]), st.sampled_from([0, 2, 50]), st.sampled_from([0, 0, 4, 7]))
def test_under_preemption_aborts_and_trouble_answers_are_the_same_and_nothing_leaks(
    tmp_path_factory, seed, host, files, slots
):
    rng, live, hints = random.Random(seed), [], set()
    with Rig(tmp_path_factory.getbasetemp() / "tiers", 16, host, files, slots) as rig:
        for _ in range(250):
            if rng.random() < 0.12:
                live.append(sequence(rng.choice(CHATS)[: rng.randint(1, 41)], rng.randint(1, 16)))
                rig.engine.submit(live[-1])
            step = rig.engine.schedule()
            if live and rng.random() < 0.03:
                rig.engine.abort(live.pop(rng.randrange(len(live))))
            make_trouble(rig, rng)
            rig.tick()
            if step:
                step.execute()
                assert all(output.error is None for output in rig.engine.commit(step))

            added, evicted = rig.pool.take_kv_events()
            hints = hints - set(evicted) | set(added)
            assert hints == {key for key in (*rig.pool.cached, *rig.store.keys) if not key.endswith(b"state")}
            assert sum(rig.store.peek(key) is not None for key in rig.store.keys) <= max(host, 2 * BATCH_PAGES)
            assert not files or len(list(rig.disk.directory.path.iterdir())) - 1 <= files

        rig.until(lambda: all(each.finish for each in live))
        for each in live:
            prompt = each.tokens[: each.prompt_length]
            assert each.tokens == prompt + cheap_answer(prompt, each.num_generated_tokens)
        rig.is_hung = False
        rig.finish_disk_jobs()
        assert rig.pool.held == 0
        assert not slots or rig.engine.states.slots.held == 0
        assert not files or {path.name for path in rig.files()} == {file.name for file in rig.disk.files.values()}

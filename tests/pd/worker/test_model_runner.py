"""A GPU's way of stepping, with the CPU's kernels: uploaded inputs, padded batches and overlap scheduling."""

from dataclasses import replace

import pytest

from pd.errors import GrammarError
from tests.support.checkpoints import random_prompt
from tests.support.engines import load_bare, load_model, run, sequence, step_until
from tests.support.queued import QueuedDevice


def requests():
    options = [{}, {"frequency_penalty": 1.5, "repetition_penalty": 1.2}, {"stop_tokens": tuple(range(20))}]
    lengths = enumerate((1, 15, 17, 40, 70, 100))
    return [sequence(random_prompt(length), 40, length, top_logprobs=2, **options[at % 3]) for at, length in lengths]


@pytest.fixture(params=["qwen3_moe", "qwen3_5", "glm_moe_dsa"])
def engines(request, family_model, monkeypatch):
    """Returns the replies of an ordinary engine, and a function that makes an engine on a QueuedDevice."""
    model = family_model(request.param)
    expected = run(load_model(model).engine, requests())
    monkeypatch.setattr("pd.worker.worker.Device", QueuedDevice)
    return expected, lambda **settings: load_model(model, **settings).engine


def test_the_answers_are_the_same_bits_also_with_preemption(engines):
    expected, make = engines
    assert run(make(), requests()) == expected
    assert {rows for rows in QueuedDevice.replayed if rows <= 32} == set(QueuedDevice.graph_batch_sizes)

    cramped = make(kv_tokens=160)
    assert run(cramped, requests()) == expected
    assert cramped.stats().preemptions > 0


def test_an_abort_and_an_error_in_an_overlapped_step_leave_the_others_alone(engines):
    class Impossible:
        def allowed(self, generated):
            if len(generated) == 9:
                raise GrammarError("planted")

    expected, make = engines
    aborted, failing, _, kept, *_ = requests()
    failing.constraint = Impossible()
    engine = make()
    for request in (aborted, failing, kept):
        engine.submit(request)
    step_until(engine, lambda: kept.num_generated_tokens == 2)

    step = engine.schedule()
    assert step.runner_override is not None
    engine.abort(aborted)
    step.execute()
    engine.commit(step)
    step_until(engine, lambda: engine.pool.held == 0)
    assert failing.num_generated_tokens == 9
    assert kept.tokens[kept.prompt_length :] == [token.id for token in expected[3]]


def test_a_prefill_node_launches_the_next_chunk_before_it_waits_for_one(tiny, monkeypatch):
    monkeypatch.setattr("pd.worker.worker.Device", QueuedDevice)
    engine = load_model(tiny, chunk_tokens=32).engine
    before = len(QueuedDevice.replayed)
    engine.submit(replace(sequence(random_prompt(128)), sampling=None))
    progress = []
    while engine.step():
        progress.append((QueuedDevice.waited_for - before, len(QueuedDevice.replayed) - before))
    assert progress == [(1, 2), (2, 3), (3, 4), (4, 4)]


def test_sampling_nothing_from_a_verified_batch_waits_for_its_pass(tiny, monkeypatch):
    monkeypatch.setattr("pd.worker.worker.Device", QueuedDevice)
    builder = load_bare(tiny)
    before = len(QueuedDevice.replayed)
    sample = builder.runner.verify([builder.worker.executor.padding_sequence(3)])
    assert QueuedDevice.waited_for <= before
    assert (sample([]), QueuedDevice.waited_for) == ([], before + 1)


def test_a_second_model_is_loaded_before_the_pool_is_sized(tiny, monkeypatch):
    class Measured(QueuedDevice):
        def make_pool(self, size, *, shareable):
            events.append("a pool is made")
            return super().make_pool(size, shareable=shareable)

        def available_pool_bytes(self, largest_forward):
            events.append("free memory is measured")

    events = []
    monkeypatch.setattr("pd.worker.worker.Device", Measured)
    load_model(tiny, speculate="draft", draft_model=str(tiny))
    assert events == ["a pool is made", "free memory is measured", "a pool is made"]

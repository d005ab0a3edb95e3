"""A GPU's way of stepping, with the cpu's kernels: inputs that are uploaded, padding, and steps started ahead."""

import pytest
import torch

from pd.backends.device import Device
from pd.errors import GrammarError
from tests.support.checkpoints import random_prompt
from tests.support.engines import load_model, run, sequence, step_until


class Queued(Device):
    is_asynchronous = True
    graph_batch_sizes = (4, 8, 32)

    def __init__(self, ops):
        super().__init__(ops)
        Queued.replayed = []

    def upload(self, array):
        return torch.tensor(array)

    def capture(self, function, max_rows):
        replay = super().record(function, max_rows)
        return lambda rows: Queued.replayed.append(rows) or replay(rows)


def requests():
    options = [{}, {"frequency_penalty": 1.5, "repetition_penalty": 1.2}, {"stop_tokens": tuple(range(20))}]
    lengths = enumerate((1, 15, 17, 40, 70, 100))
    return [sequence(random_prompt(length), 40, length, top_logprobs=2, **options[at % 3]) for at, length in lengths]


@pytest.fixture(params=["qwen3_moe", "qwen3_5", "glm_moe_dsa"])
def engines(request, family_model, monkeypatch):
    """What an ordinary engine answers, and a maker of the other kind."""
    model = family_model(request.param)
    expected = run(load_model(model).engine, requests())
    monkeypatch.setattr("pd.worker.worker.Device", Queued)
    return expected, lambda **settings: load_model(model, **settings).engine


def test_the_answers_are_the_same_bits_also_with_preemption(engines):
    expected, make = engines
    assert run(make(), requests()) == expected
    assert {rows for rows in Queued.replayed if rows <= 32} == set(Queued.graph_batch_sizes)

    cramped = make(kv_tokens=160)
    assert run(cramped, requests()) == expected
    assert cramped.metrics().preemptions > 0


def test_an_abort_and_an_error_with_a_step_ahead_leave_the_others_alone(engines):
    class Impossible:
        def allowed(self, generated):
            if len(generated) == 9:
                raise GrammarError("planted")

    (expected, make), (aborted, failing, _, kept, *_) = engines, requests()
    engine, failing.constraint = make(), Impossible()
    for request in (aborted, failing, kept):
        engine.submit(request)
    step_until(engine, lambda: kept.generated == 2)

    step = engine.schedule()
    assert step.runner_override is not None
    engine.abort(aborted)
    step.launch()
    engine.commit(step)
    step_until(engine, lambda: engine.pool.held == 0)
    assert failing.generated == 9
    assert kept.tokens[kept.prompt_length :] == [token.id for token in expected[3]]

"""Engines to step by hand: with a real model, or with a cheap one that reads every byte of its cache."""

import hashlib
import itertools

from pd.config.loading import load_settings
from pd.config.settings import NodeSettings
from pd.core.engine import Engine
from pd.core.page_pool import PagePool
from pd.core.scheduler import Scheduler, TokenBudget
from pd.core.sequence import Sequence
from pd.node.loading import build_engine, load_builder
from pd.node.planning import plan_worker
from pd.worker.memory_plan import ONE_RANK
from wire.messages import AttemptId, SamplingParams, Token

PAGE = 4
_numbers = itertools.count()


def _next_token(cells):
    return hashlib.sha256(repr(cells).encode()).digest()[0]


def cheap_answer(prompt, count):
    """Returns what the cheap model should generate, worked out with no cache."""
    tokens = list(prompt)
    for _ in range(count):
        tokens.append(_next_token(list(enumerate(tokens))))
    return tokens[len(prompt) :]


class CheapRunner:
    """A model whose KV is (position, token), and whose next token is a hash of all the KV in its pages."""

    def __init__(self):
        self.cells = {}

    def __call__(self, batch):
        for scheduled in batch:
            for position, token in enumerate(scheduled.tokens, scheduled.start):
                self.cells[scheduled.pages[position // PAGE], position % PAGE] = (position, token)
        return self.sample(batch)

    def sample(self, batch):
        return [Token(id=_next_token(self._read(scheduled)), logprob=0.0) for scheduled in batch if scheduled.samplings]

    def _read(self, scheduled):
        positions = range(scheduled.start + len(scheduled.tokens))
        return [self.cells[scheduled.pages[position // PAGE], position % PAGE] for position in positions]


class RecurrentRunner(CheapRunner):
    """A cheap model whose recurrent state is all the tokens so far. It checks that the state agrees with the pages."""

    def __init__(self):
        super().__init__()
        self.slots = {}

    def __call__(self, batch):
        written = [scheduled.states[1] for scheduled in batch]
        assert len(set(written) - {scheduled.states[0] for scheduled in batch}) == len(batch)
        tokens = super().__call__(batch)
        for scheduled in batch:
            old, new = scheduled.states
            self.slots[new] = (self.slots[old] if old >= 0 else []) + scheduled.tokens
            assert list(enumerate(self.slots[new])) == self._read(scheduled)
        return tokens


def cheap_engine(pages, chunk=8, shared_chunk=8, runner=None):
    return Engine(Scheduler(PagePool(pages, PAGE), TokenBudget(chunk, shared_chunk)), runner or CheapRunner())


def worker_spec(model, role="decode", counts=ONE_RANK, **changes):
    """Returns the spec of a small worker with one thread. `changes` are settings."""
    settings = load_settings(NodeSettings, {"model": str(model), "threads": 1, "kv_tokens": 4096} | changes)
    return plan_worker(role, settings, cores=1, memory=2**40, counts=counts)


def load_model(model, **changes):
    """Returns a decode node's LoadedEngine."""
    return build_engine("decode", worker_spec(model, **changes), (), lambda text: None)


def load_bare(model, role="decode", **changes):
    """Returns an EngineBuilder with a warm worker, and no feature installed."""
    return load_builder(role, worker_spec(model, role, **changes), lambda text: None)


def sequence(prompt, max_tokens=8, seed=0, **sampling):
    sampling = SamplingParams(seed=seed, max_tokens=max_tokens, **sampling)
    return Sequence(AttemptId("test", next(_numbers)), list(prompt), len(prompt), sampling)


def step_until(engine, condition, max_steps=1000):
    for _ in range(max_steps):
        if condition():
            return
        engine.step()
    raise AssertionError("the condition did not come true")


def run(engine, sequences, max_steps=20_000):
    """Submits the sequences, steps until all have finished, and returns each one's tokens."""
    tokens = {each: [] for each in sequences}
    for each in sequences:
        engine.submit(each)
    for _ in range(max_steps):
        if all(each.finish for each in sequences):
            return list(tokens.values())
        for output in engine.step():
            assert output.error is None
            if output.sequence in tokens:
                tokens[output.sequence] += output.tokens
    raise AssertionError("the sequences did not finish")

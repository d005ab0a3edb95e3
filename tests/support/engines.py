"""Engines to step by hand: with a real model, or with a cheap one that reads every byte of its cache."""

import hashlib
import itertools

from pd.checkpoint.files import ModelFiles
from pd.config.loading import load_settings
from pd.config.settings import NodeSettings
from pd.core.engine import Engine
from pd.core.page_pool import PagePool
from pd.core.scheduler import Scheduler, TokenBudget
from pd.core.sequence import Sequence
from pd.files import cache_directory
from pd.models.registry import parse_config
from pd.node.loading import build_engine
from pd.worker.memory_plan import plan_node
from wire.messages import AttemptId, SamplingParams, Token

PAGE = 4
_numbers = itertools.count()


def _next_token(cells):
    return hashlib.sha256(repr(cells).encode()).digest()[0]


def cheap_answer(prompt, count):
    """What the cheap model should say, worked out with no cache."""
    tokens = list(prompt)
    for _ in range(count):
        tokens.append(_next_token(list(enumerate(tokens))))
    return tokens[len(prompt) :]


class CheapRunner:
    def __init__(self):
        self.cells = {}

    def __call__(self, work):
        for piece in work:
            for position, token in enumerate(piece.tokens, piece.start):
                self.cells[piece.pages[position // PAGE], position % PAGE] = (position, token)
        return [Token(id=_next_token(self._read(piece)), logprob=0.0) for piece in work if piece.samplings]

    def _read(self, piece):
        positions = range(piece.start + len(piece.tokens))
        return [self.cells[piece.pages[position // PAGE], position % PAGE] for position in positions]


class RecurrentRunner(CheapRunner):
    """Its state is all the tokens so far, and it checks that the pages tell the same story."""

    def __init__(self):
        super().__init__()
        self.slots = {}

    def __call__(self, work):
        written = [piece.states[1] for piece in work]
        assert len(set(written) - {piece.states[0] for piece in work}) == len(work)
        tokens = super().__call__(work)
        for piece in work:
            old, new = piece.states
            self.slots[new] = (self.slots[old] if old >= 0 else []) + piece.tokens
            assert list(enumerate(self.slots[new])) == self._read(piece)
        return tokens


def cheap_engine(pages, chunk=8, shared_chunk=8, runner=None):
    return Engine(Scheduler(PagePool(pages, PAGE), TokenBudget(chunk, shared_chunk)), runner or CheapRunner())


def load_model(model, **changes):
    settings = load_settings(NodeSettings, {"model": str(model), "threads": 1, "kv_tokens": 4096} | changes)
    cache = cache_directory(settings.cache_dir)
    files = ModelFiles(settings.model, cache)
    config = parse_config(files.config())
    size = plan_node(settings, config, nodes=1, cores=1, memory=2**40)
    return build_engine("decode", settings, config, files, size, cache, (), lambda text: None)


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
        for progress in engine.step():
            assert progress.error is None
            if progress.sequence in tokens:
                tokens[progress.sequence] += progress.tokens
    raise AssertionError("the sequences did not finish")

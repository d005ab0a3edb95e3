"""The cheap engine with its cache in real bytes, and real tiers whose disk and clock move only when told to."""

from collections import Counter, deque
from concurrent.futures import Executor, Future

import numpy as np

from pd.core.engine import Engine
from pd.core.page_pool import PagePool
from pd.core.recurrent_state import RecurrentStateCache
from pd.core.scheduler import Scheduler, TokenBudget
from pd.kv_offload.copier import PageCopier
from pd.kv_offload.disk import BLOCK_BYTES, DiskDirectory, DiskTier
from pd.kv_offload.pool import OffloadedCache, OffloadedPool
from pd.kv_offload.prefetch import Prefetcher
from pd.kv_offload.store import TieredStore
from pd.kv_offload.swap import SwapSpace
from tests.support.engines import PAGE, CheapRunner, RecurrentRunner, cheap_answer, sequence
from wire.kv.memory import PoolMemory

PAGE_BYTES = 256
BATCH_PAGES = 3


class Cells:
    def __init__(self, numbers):
        self._numbers = numbers.reshape(len(numbers), PAGE, -1)

    def __setitem__(self, place, cell):
        self._numbers[place][:2] = cell

    def __getitem__(self, place):
        return tuple(self._numbers[place][:2].tolist())


class Slots:
    def __init__(self, numbers):
        self._numbers = numbers

    def __setitem__(self, slot, tokens):
        self._numbers[slot, : len(tokens) + 1] = [len(tokens), *tokens]

    def __getitem__(self, slot):
        return self._numbers[slot, 1 : self._numbers[slot, 0] + 1].tolist()


class Thread(Executor):
    def __init__(self):
        self.jobs = deque()

    def submit(self, function, *arguments):
        self.jobs.append((Future(), function, arguments))
        return self.jobs[-1][0]

    def batch(self):
        if self.jobs:
            future, function, arguments = self.jobs.popleft()
            try:
                future.set_result(function(*arguments))
            except OSError as error:
                future.set_exception(error)


class Rig:
    """Sizes are in pages. A state is as large as one."""

    def __init__(self, folder, pages=12, host=0, files=0, slots=0):
        self.now, self.events, self.is_hung = 0.0, Counter(), False
        self.threads = Thread(), Thread()
        self.memory = PoolMemory((pages + slots) * PAGE_BYTES, shareable=False)
        self.data = self.memory.bytes.view(np.int16).reshape(pages + slots, -1)
        runner = RecurrentRunner() if slots else CheapRunner()
        runner.cells, runner.slots = Cells(self.data[:pages]), Slots(self.data[pages:])

        self.pool = PagePool(pages, PAGE)
        states = RecurrentStateCache(slots, self.pool) if slots else None
        self.scheduler = Scheduler(self.pool, TokenBudget(8, 8), states)
        self.engine = Engine(self.scheduler, runner, events=self.events)

        self.disk = (
            DiskTier(DiskDirectory(folder), files * BLOCK_BYTES, self.events, self.clock, self.threads)
            if files
            else None
        )
        self.store = TieredStore(host * PAGE_BYTES, self.events, self.disk, BATCH_PAGES * PAGE_BYTES)
        self.copier, of_states = (
            PageCopier(self.memory, PAGE_BYTES),
            PageCopier(self.memory, PAGE_BYTES, pages * PAGE_BYTES),
        )
        checkpoints = states and OffloadedPool(states.slots, of_states, self.store, self.events, self.clock, b"state")
        shelves = OffloadedCache(
            OffloadedPool(self.pool, self.copier, self.store, self.events, self.clock), checkpoints
        )
        self.gate = Prefetcher(self.scheduler, shelves, self.events, self.clock)
        self.parking = SwapSpace(self.store, self.copier)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        if self.disk:
            self.disk.directory.close()

    def clock(self):
        return self.now

    def files(self):
        return sorted(self.disk.directory.path.glob("*.kv"), key=lambda path: int(path.stem))

    def turn(self):
        self.now += 0.01
        for thread in () if self.is_hung else self.threads:
            thread.batch()
        self.gate.poll()

    def after_commit(self):
        self.turn()
        while any(thread.jobs for thread in self.threads):
            self.turn()

    def until(self, condition):
        for _ in range(5000):
            if condition():
                return
            self.turn()
            assert all(progress.error is None for progress in self.engine.step())
        raise AssertionError("the condition did not come true")

    def computed_for(self, prompt, max_tokens=1, salt=b""):
        """Checks the answer, and says how many of the prompt's tokens were computed."""
        before, request = self.engine.metrics().prompt_tokens_computed, sequence(prompt, max_tokens)
        request.salt = salt
        self.engine.submit(request)
        self.until(lambda: request.finish)
        assert request.tokens[len(prompt) :] == cheap_answer(prompt, max_tokens)
        return self.engine.metrics().prompt_tokens_computed - before

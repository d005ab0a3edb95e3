"""The cheap engine with its cache in real bytes, and offloading whose disk and clock move only when told to."""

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
    """The cheap runner's KV cells, kept in the pool's bytes."""

    def __init__(self, numbers):
        self._numbers = numbers.reshape(len(numbers), PAGE, -1)

    def __setitem__(self, place, cell):
        self._numbers[place][:2] = cell

    def __getitem__(self, place):
        return tuple(self._numbers[place][:2].tolist())


class Slots:
    """The cheap runner's recurrent states, kept in the pool's bytes."""

    def __init__(self, numbers):
        self._numbers = numbers

    def __setitem__(self, slot, tokens):
        self._numbers[slot, : len(tokens) + 1] = [len(tokens), *tokens]

    def __getitem__(self, slot):
        return self._numbers[slot, 1 : self._numbers[slot, 0] + 1].tolist()


class Thread(Executor):
    """A disk thread that runs a job only when it is drafts_file to."""

    def __init__(self):
        self.jobs = deque()

    def submit(self, function, *arguments):
        self.jobs.append((Future(), function, arguments))
        return self.jobs[-1][0]

    def run_next(self):
        if self.jobs:
            future, function, arguments = self.jobs.popleft()
            try:
                future.set_result(function(*arguments))
            except OSError as error:
                future.set_exception(error)


class Rig:
    """An engine with KV offloading. Sizes are in pages, and a recurrent state is as large as a page."""

    def __init__(self, directory, pages=12, host=0, files=0, slots=0):
        self.now = 0.0
        self.events = Counter()
        self.is_hung = False
        self.threads = Thread(), Thread()
        self.memory = PoolMemory((pages + slots) * PAGE_BYTES, shareable=False)
        self.data = self.memory.bytes.view(np.int16).reshape(pages + slots, -1)
        runner = RecurrentRunner() if slots else CheapRunner()
        runner.cells = Cells(self.data[:pages])
        runner.slots = Slots(self.data[pages:])

        self.pool = PagePool(pages, PAGE)
        states = RecurrentStateCache(slots, self.pool) if slots else None
        self.scheduler = Scheduler(self.pool, TokenBudget(8, 8), states)
        self.engine = Engine(self.scheduler, runner, events=self.events)

        self.disk = None
        if files:
            self.disk = DiskTier(DiskDirectory(directory), files * BLOCK_BYTES, self.events, self.clock, self.threads)
        self.store = TieredStore(host * PAGE_BYTES, self.events, self.disk, BATCH_PAGES * PAGE_BYTES)
        self.copier = PageCopier(self.memory, PAGE_BYTES)
        state_copier = PageCopier(self.memory, PAGE_BYTES, pages * PAGE_BYTES)
        snapshots = states and OffloadedPool(states.slots, state_copier, self.store, self.events, self.clock, b"state")
        cache = OffloadedCache(OffloadedPool(self.pool, self.copier, self.store, self.events, self.clock), snapshots)
        self.prefetcher = Prefetcher(self.scheduler, cache, self.events, self.clock)
        self.swap = SwapSpace(self.store, self.copier)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        if self.disk:
            self.disk.directory.close()

    def clock(self):
        return self.now

    def files(self):
        return sorted(self.disk.directory.path.glob("*.kv"), key=lambda path: int(path.stem))

    def tick(self):
        self.now += 0.01
        for thread in () if self.is_hung else self.threads:
            thread.run_next()
        self.prefetcher.poll()

    def finish_disk_jobs(self):
        self.tick()
        while any(thread.jobs for thread in self.threads):
            self.tick()

    def until(self, condition):
        for _ in range(5000):
            if condition():
                return
            self.tick()
            assert all(output.error is None for output in self.engine.step())
        raise AssertionError("the condition did not come true")

    def computed_for(self, prompt, max_tokens=1, salt=b""):
        """Checks the answer, and says how many of the prompt's tokens were computed."""
        before, request = self.engine.stats().prompt_tokens_computed, sequence(prompt, max_tokens)
        request.salt = salt
        self.engine.submit(request)
        self.until(lambda: request.finish)
        assert request.tokens[len(prompt) :] == cheap_answer(prompt, max_tokens)
        return self.engine.stats().prompt_tokens_computed - before

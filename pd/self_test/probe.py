"""Runs one prompt through the whole model alone, in chunks and in crowded batches, and compares the bits.

It uses the passes, graphs and pool that will serve requests, so it covers every rank. It must run before any page is
given out. Its pages are free afterwards, and never enter the prefix cache.
"""

import random
from typing import NamedTuple

from torch import Tensor

from pd.backends.device import Device
from pd.core.batch import ScheduledSequence
from pd.core.page_pool import pages_for
from pd.core.sampling import RowSampling
from pd.core.sequence import NO_STATE
from pd.self_test.operations import same_bits
from pd.worker.executor import BatchLimits, Executor
from pd.worker.memory_plan import MemoryPlan
from wire.messages import Token

PROMPT_TOKENS = 21
GRAPH_CROWD_ROWS = 150
"""A crowd of this size is padded and replays a graph. The node's largest step runs eagerly, if any step does."""

_DRAW = RowSampling(temperature=0.8, top_k=0, top_p=0.9, uniform=0.5, top_logprobs=0)
_GREEDY = RowSampling(temperature=0.0, top_k=0, top_p=1.0, uniform=0.0, top_logprobs=0)


class _ProbeOutput(NamedTuple):
    logits: Tensor
    token: Token | None


class BatchInvarianceProbe:
    def __init__(
        self, passes: Executor, device: Device, size: MemoryPlan, limits: BatchLimits, vocabulary: int
    ) -> None:
        self._passes = passes
        self._device = device
        self._size = size
        self._limits = limits
        self._vocabulary = vocabulary
        self._random = random.Random(0)
        self._prompt = self._tokens(min(PROMPT_TOKENS, limits.context, max(1, limits.tokens // 2)))
        self._next_page = 0

    def differences(self) -> list[str]:
        """Returns a sentence for each way of running the prompt that gave other bits than running it alone."""
        length = len(self._prompt)
        alone = self._run([length], length)
        others = {"in chunks": self._run([max(0, length - 4), max(0, length - 1), length], 1)}
        for rows in sorted({min(GRAPH_CROWD_ROWS, self._limits.tokens), self._limits.tokens}):
            others[f"in a batch of {rows} rows ({self._mode(rows)})"] = self._run([length], rows)

        differences = []
        for how, answer in others.items():
            if not same_bits(answer.logits, alone.logits):
                differences.append(f"a prompt's logits have other bits {how} than alone ({self._mode(length)})")
            elif answer.token != alone.token:
                differences.append(f"the sampler gives another token or logprob {how} than alone")
        return differences

    def _run(self, chunk_ends: list[int], rows: int) -> _ProbeOutput:
        """Runs the prompt in chunks. Other sequences fill the last chunk's batch up to this many rows."""
        pages = self._fresh_pages()
        pieces: list[ScheduledSequence] = []
        start = 0
        for index, end in enumerate(sorted(set(chunk_ends) - {0})):
            slots = (index - 1 if index else NO_STATE), index
            pieces.append(ScheduledSequence(self._prompt[start:end], start, pages, slots))
            start = end

        *earlier, last = pieces
        for piece in earlier:
            self._passes.forward([piece], kv_only=True)
        work = [*self._crowd(rows - len(last.tokens)), last]
        self._passes.forward(work, kv_only=False)

        total = sum(len(piece.tokens) for piece in work)
        logits = self._passes.logits(list(range(total - len(work), total)))
        draws = [*(len(work) - 1) * [_GREEDY], _DRAW]
        token = self._device.sample(logits, draws, logits).read()[-1]
        return _ProbeOutput(logits[-1].to("cpu", copy=True), token)

    def _crowd(self, rows: int) -> list[ScheduledSequence]:
        """Single rows and one long prompt. Like padding, they write only to the spare page and the spare slot."""
        sequences = min(rows, self._limits.sequences - 1)
        if sequences <= 0:
            return []
        size = self._size
        pieces = []
        for length in [*(sequences - 1) * [1], rows - sequences + 1]:
            pages = [size.pages] * pages_for(length, size.layout.page_tokens)
            pieces.append(ScheduledSequence(self._tokens(length), 0, pages, (NO_STATE, size.state_slots)))
        return pieces

    def _fresh_pages(self) -> list[int]:
        """Each run takes other pages, so that it cannot pass on the KV that an earlier one wrote."""
        first = self._next_page
        self._next_page += pages_for(len(self._prompt), self._size.layout.page_tokens)
        return [page % self._size.pages for page in range(first, self._next_page)]

    def _tokens(self, count: int) -> list[int]:
        return [self._random.randrange(self._vocabulary) for _ in range(count)]

    def _mode(self, rows: int) -> str:
        return (
            "a graph"
            if self._device.padded_batch_size(rows, self._limits.tokens) in self._device.graph_batch_sizes
            else "eager"
        )

"""Runs one prompt through the whole model alone, in chunks and in large batches, and compares the bits.

The probe uses the executor, the graphs and the KV pool that will serve requests, so it covers every rank. It must run
before any page is allocated. Its pages are free afterwards, and never enter the prefix cache.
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
GRAPH_BATCH_TOKENS = 150
"""A batch of this size is padded and replays a graph."""

_SAMPLED = RowSampling(temperature=0.8, top_k=0, top_p=0.9, uniform=0.5, top_logprobs=0)
_GREEDY = RowSampling(temperature=0.0, top_k=0, top_p=1.0, uniform=0.0, top_logprobs=0)


class _ProbeOutput(NamedTuple):
    """The logits after the prompt's last token, and the token that was sampled from them."""

    logits: Tensor
    token: Token | None


class BatchInvarianceProbe:
    """Checks that a prompt's logits and its sampled token depend neither on chunked prefill nor on the batch."""

    def __init__(
        self, executor: Executor, device: Device, plan: MemoryPlan, limits: BatchLimits, vocab_size: int
    ) -> None:
        self._executor = executor
        self._device = device
        self._plan = plan
        self._limits = limits
        self._vocab_size = vocab_size
        self._random = random.Random(0)
        self._prompt = self._random_tokens(min(PROMPT_TOKENS, limits.context, max(1, limits.tokens // 2)))
        self._prefill_end = len(self._prompt) - 1
        self._next_page = 0

    def differences(self) -> list[str]:
        """Returns a sentence for each way of running the prompt that gave other bits than running it alone."""
        length = len(self._prompt)
        alone = self._run([length], length)
        last_page_start = self._prefill_end - self._prefill_end % self._plan.layout.page_tokens
        others = {"in chunks": self._run([last_page_start, self._prefill_end, length], 1)}
        for num_tokens in sorted({min(GRAPH_BATCH_TOKENS, self._limits.tokens), self._limits.tokens}):
            others[f"in a batch of {num_tokens} tokens ({self._mode(num_tokens)})"] = self._run([length], num_tokens)

        differences = []
        for how, output in others.items():
            if not same_bits(output.logits, alone.logits):
                differences.append(f"a prompt's logits have other bits {how} than alone ({self._mode(length)})")
            elif output.token != alone.token:
                differences.append(f"the sampler gives another token or logprob {how} than alone")
        return differences

    def _run(self, chunk_ends: list[int], num_tokens: int) -> _ProbeOutput:
        """Prefills the prompt in chunks. Other sequences fill the last chunk's batch up to `num_tokens`."""
        pages = self._fresh_pages()
        chunks: list[ScheduledSequence] = []
        start = 0
        for index, end in enumerate(sorted(set(chunk_ends) - {0})):
            old_slot = index - 1 if index else NO_STATE
            tokens = self._prompt[start:end]
            chunks.append(ScheduledSequence(tokens, start, pages, (old_slot, index), prefill_end=self._prefill_end))
            start = end

        *earlier, last = chunks
        for chunk in earlier:
            self._executor.forward([chunk], kv_only=True)
        batch = [*self._other_sequences(num_tokens - len(last.tokens)), last]
        self._executor.forward(batch, kv_only=False)

        total = sum(len(chunk.tokens) for chunk in batch)
        logits = self._executor.logits(list(range(total - len(batch), total)))
        params = [*(len(batch) - 1) * [_GREEDY], _SAMPLED]
        token = self._device.sample(logits, params, logits).read()[-1]
        return _ProbeOutput(logits[-1].to("cpu", copy=True), token)

    def _other_sequences(self, num_tokens: int) -> list[ScheduledSequence]:
        """Returns sequences of one token each and one long prompt, with this many tokens in all.

        Like padding, they write only to the spare page and the spare state slot.
        """
        sequences = min(num_tokens, self._limits.sequences - 1)
        if sequences <= 0:
            return []
        plan = self._plan
        others = []
        for length in [*(sequences - 1) * [1], num_tokens - sequences + 1]:
            pages = [plan.pages] * pages_for(length, plan.layout.page_tokens)
            states = NO_STATE, plan.state_slots
            others.append(ScheduledSequence(self._random_tokens(length), 0, pages, states, prefill_end=length - 1))
        return others

    def _fresh_pages(self) -> list[int]:
        """Returns new pages for each run, so that a run cannot pass by reading the KV that an earlier one wrote.

        The pages repeat only if the pool is too small for all the runs.
        """
        first = self._next_page
        self._next_page += pages_for(len(self._prompt), self._plan.layout.page_tokens)
        return [page % self._plan.pages for page in range(first, self._next_page)]

    def _random_tokens(self, count: int) -> list[int]:
        return [self._random.randrange(self._vocab_size) for _ in range(count)]

    def _mode(self, num_tokens: int) -> str:
        """Says, for a message, whether a batch of this size replays a graph."""
        padded = self._device.padded_batch_size(num_tokens, self._limits.tokens)
        return "a graph" if padded in self._device.graph_batch_sizes else "eager"

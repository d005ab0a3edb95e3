"""Drafts with a small model that has its own KV cache.

The draft model catches up with a sequence only when it is asked about it, so it costs nothing while the budget is zero.
"""

import time
from collections.abc import Callable

from pd.core.batch import ScheduledSequence
from pd.core.page_pool import pages_for
from pd.core.sequence import Sequence
from pd.spec_decode.drafters.base import Drafter, DraftNode, DraftToken, sampling_after, top_candidates
from pd.worker.auxiliary_model import AuxiliaryModel
from wire.messages import SamplingParams

CATCH_UP_TOKENS = 128
"""The most tokens that the draft model prefills in one step, over all sequences."""

TIMED_TOKENS = 32
"""A forward pass of at least this many tokens measures what one token of catching up costs."""

EXPIRY_STEPS = 1024
"""That cost is ignored once it has held sequences back in this many steps, or one slow pass would end all drafting."""

MARGIN = 1.5
"""The factor on the estimated time to catch up. Later tokens cost more, and the first drafts need time too."""

_ANY_SAMPLING = SamplingParams(seed=0, max_tokens=1)


class DraftModelDrafter(Drafter):
    """Keeps a draft sequence in the draft model's pool for each running sequence.

    A draft token's state is the page table that holds all tokens before it.
    """

    def __init__(self, model: AuxiliaryModel, now: Callable[[], float] = time.monotonic) -> None:
        self._now = now
        self._model = model
        self._scheduler = model.scheduler
        self._pool = model.scheduler.pool
        self._draft_sequences: dict[Sequence, Sequence] = {}  # by the target model's sequence
        self._scratch: list[int] = []  # the pages of this step's draft tokens
        self._token_s = 0.0
        self._spare_s = 0.0
        self._steps_held_back = 0  # since a token's cost was measured

    def begin_step(self, pages: list[int], spare_s: float) -> None:
        self._spare_s = spare_s

    def propose(self, nodes: list[DraftNode]) -> list[list[DraftToken]]:
        are_roots = nodes[0].draft is None
        batch = self._catch_up(nodes) if are_roots else self._fork(nodes)
        began_at = self._now()
        num_tokens = sum(len(entry.tokens) for entry in batch.values())
        tokens = iter(self._model.runner(list(batch.values())) if batch else ())
        if are_roots:
            if num_tokens >= TIMED_TOKENS:
                self._token_s = (self._now() - began_at) / num_tokens
                self._steps_held_back = 0
            for root, entry in batch.items():
                self._scheduler.advance(self._draft_sequences[root.sequence], entry.start + len(entry.tokens))

        found = {node: top_candidates(next(tokens), entry.pages) for node, entry in batch.items() if entry.samplings}
        return [found.get(node, []) for node in nodes]

    def _catch_up(self, roots: list[DraftNode]) -> dict[DraftNode, ScheduledSequence]:
        """Returns the batch that computes the tokens which the draft sequences lack.

        It takes only sequences that it expects to catch up with within the time credit. Prefilling just a part of a
        long one would use up the credit and yield no draft token.
        """
        self._pool.release(self._scratch)
        self._scratch = []
        for ended in self._draft_sequences.keys() - {root.sequence for root in roots}:
            self._scheduler.abort(self._draft_sequences.pop(ended))

        draft_sequences = {root: draft_sequence for root in roots if (draft_sequence := self._sync(root.sequence))}
        batch: dict[DraftNode, ScheduledSequence] = {}
        token_budget = min(CATCH_UP_TOKENS, self._model.limits.tokens)
        behind = 0  # the tokens that the sequences so far lack, apart from each one's latest
        for root, draft_sequence in sorted(draft_sequences.items(), key=lambda item: item[1].num_uncomputed_tokens):
            behind += draft_sequence.num_uncomputed_tokens - 1
            if self._steps_held_back < EXPIRY_STEPS and MARGIN * behind * self._token_s > self._spare_s:
                self._steps_held_back += 1
                break
            start = draft_sequence.num_computed_tokens
            tokens = draft_sequence.tokens[start : start + token_budget]
            if tokens and len(batch) < self._model.limits.sequences:
                reaches_the_end = len(tokens) == draft_sequence.num_uncomputed_tokens
                samplings = {len(tokens) - 1: sampling_after(root)} if reaches_the_end else {}
                batch[root] = ScheduledSequence(tokens, start, list(draft_sequence.pages), samplings=samplings)
                token_budget -= len(tokens)
        return batch

    def _sync(self, sequence: Sequence) -> Sequence | None:
        """Returns the sequence's draft sequence, with all its tokens and pages for them.

        Returns None if the sequence is too long for the draft model, or for its pool.
        """
        if len(sequence.tokens) >= self._model.limits.context:
            return None
        if sequence not in self._draft_sequences:
            draft_sequence = Sequence(
                sequence.attempt, list(sequence.tokens), sequence.prompt_length, _ANY_SAMPLING, sequence.salt
            )
            if not self._scheduler.allocate(draft_sequence, spare_pages=self._model.limits.sequences):
                return None
            self._draft_sequences[sequence] = draft_sequence

        draft_sequence = self._draft_sequences[sequence]
        missing = pages_for(len(sequence.tokens), self._pool.page_tokens) - len(draft_sequence.pages)
        if missing > self._pool.available:
            self._scheduler.abort(self._draft_sequences.pop(sequence))
            return None
        draft_sequence.pages += [self._pool.allocate() for _ in range(missing)]
        draft_sequence.tokens += sequence.tokens[len(draft_sequence.tokens) :]
        return draft_sequence

    def _fork(self, nodes: list[DraftNode]) -> dict[DraftNode, ScheduledSequence]:
        """Returns the batch that computes these nodes. Each gets its own copy of the page that its token falls in."""
        batch = {}
        for node in nodes[: self._pool.available]:
            assert node.draft is not None
            if node.position < self._model.limits.context:
                index, within = divmod(node.position, self._pool.page_tokens)
                page = self._pool.allocate()
                self._scratch.append(page)
                if within:
                    self._model.pages[page] = self._model.pages[node.draft.state[index]]
                pages = [*node.draft.state[:index], page]
                samplings = {0: sampling_after(node)}
                batch[node] = ScheduledSequence([node.draft.token], node.position, pages, samplings=samplings)
        return batch

"""Which of a sequence's whole pages it attends to. Pages are known here by their numbers within the sequence.

Bounded residency as an aid of the engine: it has long streams scored, and between steps keeps each to its budget.

A sequence is first scored in a step that sees all of its pages. Preemption makes it whole again, and it starts afresh.
"""

from collections import Counter
from collections.abc import Container
from dataclasses import dataclass, field
from functools import partial
from heapq import nlargest

import numpy as np

from pd.core.engine import Discarded, SequenceOutput, Step, StepHook
from pd.core.page_pool import PagePool
from pd.core.scheduler import Chunk
from pd.core.sequence import Sequence
from pd.kv_offload.swap import SwapSpace
from pd.sparse_kv.page_table import RefCountedSwap, SparsePageTable
from pd.sparse_kv.scoring import MAX_SCORED_SEQUENCES, SINK_PAGES, PageKeyBounds, PageScorer, PageScoringRequest, Scores

RECENT_PAGES = 2

NEIGHBOUR_SHARE = 0.25
"""Of a page's score, what the pages beside it get at least. What is being read may go on there."""

COOLING = 0.5
"""Of a page's heat, what is left at the next scoring."""

HEAD_START = 2.0
"""How many times as hot a page must be to take a resident one's place."""


def update_importance(heat: Scores, scores: Scores) -> Scores:
    """The pages' heat after a scoring, which may cover more of them."""
    beside = NEIGHBOUR_SHARE * np.pad(scores, 1)
    cooled = COOLING * np.pad(heat, (0, len(scores) - len(heat)))
    hottest: Scores = np.max([scores, beside[:-2], beside[2:], cooled], axis=0)
    return hottest


def select_pages(heat: Scores, resident: list[int], lost: Container[int], room: int, most_recalls: int) -> set[int]:
    """As many pages as there is room for. One that has yet to be scored stays, even beyond that."""
    latest = range(min(len(heat), resident[-1] + 1 - RECENT_PAGES), resident[-1] + 1)
    chosen, present = {*range(SINK_PAGES), *latest}, set(resident)

    weights = heat.copy()
    weights[[number for number in resident if number < len(heat)]] *= HEAD_START
    for number in np.argsort(-weights, kind="stable").tolist():
        if len(chosen) >= room:
            break
        if number in present:
            chosen.add(number)
        elif most_recalls and number not in lost:
            chosen.add(number)
            most_recalls -= 1
    return chosen


TOKENS_BETWEEN_SCORINGS = 4


@dataclass(frozen=True)
class SparseKVLimits:
    """For each sequence, in pages."""

    resident: int  # with the one that is being written
    parked_a_step: int

    @property
    def recalled_a_step(self) -> int:
        """Fewer than may be parked, so that what they replace does not pile up."""
        return self.parked_a_step // 2


@dataclass
class _SequenceState:
    lodging: SparsePageTable
    summaries: PageKeyBounds
    heat: Scores = field(default_factory=lambda: np.zeros(0, np.float32))
    due_at: int = 0  # the sequence's length at its next scoring
    has_news: bool = False


class SparseKVPolicy(StepHook):
    def __init__(
        self, pool: PagePool, parking: SwapSpace, scorer: PageScorer, bounds: SparseKVLimits, events: Counter[str]
    ) -> None:
        self._pool = pool
        self._parking = RefCountedSwap(parking)
        self._scorer = scorer
        self._bounds = bounds
        self._events = events
        self._wards: dict[Sequence, _SequenceState] = {}
        self._scorings: list[tuple[_SequenceState, PageScoringRequest]] = []

    def before_schedule(self) -> None:
        self._discharge()
        bounds, room = self._bounds, self._bounds.resident - 1
        for ward in self._wards.values():
            lodging = ward.lodging
            if ward.has_news or (len(ward.heat) and lodging.whole_residents > room):
                wanted = select_pages(ward.heat, lodging.residents(), lodging.lost, room, bounds.recalled_a_step)
                lodging.arrange(wanted, bounds.parked_a_step)
                ward.has_news = False
            else:
                lodging.swap_out(bounds.parked_a_step)

    def after_schedule(self, step: Step) -> None:
        """When one is due the others are scored too, which leaves the steps between to speculation."""
        self._discharge()
        for chunk in step.chunks:
            chunk.sequence.used_sparse_kv |= chunk.sequence.num_dropped_tokens > 0

        wards = {piece: self._ward(chunk.sequence) for piece, chunk in enumerate(step.chunks) if self._is_long(chunk)}
        overdue = {piece: step.chunks[piece].end - ward.due_at for piece, ward in wards.items()}
        if step.runner_override or max(overdue.values(), default=-1) < 0:
            return

        for piece in nlargest(MAX_SCORED_SEQUENCES, overdue, key=overdue.__getitem__):
            ward = wards[piece]
            self._scorings.append((ward, PageScoringRequest(piece, ward.summaries)))
        step.runner_override = partial(self._scorer.run, [scoring for _, scoring in self._scorings])

    def after_commit(self, step: Step, progress: list[SequenceOutput]) -> list[SequenceOutput]:
        assert step.results is not None
        for ward, scoring in self._scorings:
            if isinstance(step.results[scoring.piece], Discarded):
                continue  # Its token is computed and scored again, and must see the same pages then.
            ward.due_at = step.chunks[scoring.piece].end + TOKENS_BETWEEN_SCORINGS
            if scoring.scores is None:
                self._events["residency_failures"] += 1
            else:
                self._events["residency_scorings"] += 1
                ward.heat, ward.has_news = update_importance(ward.heat, scoring.scores), True
        self._scorings = []
        self._discharge()
        return progress

    def _is_long(self, chunk: Chunk) -> bool:
        """Whether it will have another step, which all of its pages would take beyond the budget."""
        budget = self._bounds.resident * self._pool.page_tokens
        return chunk.samples and budget <= chunk.end < chunk.sequence.max_length - 1

    def _ward(self, sequence: Sequence) -> _SequenceState:
        if sequence not in self._wards:
            lodging = SparsePageTable(sequence, self._pool, self._parking, self._events)
            self._wards[sequence] = _SequenceState(lodging, self._scorer.new_summaries())
        return self._wards[sequence]

    def _discharge(self) -> None:
        for sequence in [sequence for sequence, ward in self._wards.items() if ward.lodging.is_stale]:
            self._wards.pop(sequence).lodging.close()

"""Decides which pages each long sequence attends to, and when its pages are scored.

Pages are known here by their numbers within the sequence. A sequence is first scored in a step that sees all of its
pages. After a preemption it is prefilled in full again, and starts afresh.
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
from pd.kv_offload.swap import RefCountedSwap, SwapSpace
from pd.sparse_kv.page_table import SparsePageTable
from pd.sparse_kv.scoring import MAX_SCORED_SEQUENCES, SINK_PAGES, PageKeyBounds, PageScorer, PageScoringRequest, Scores

TOKENS_BETWEEN_SCORINGS = 4

RECENT_PAGES = 2
"""A sequence always attends to this many of its last full pages."""

NEIGHBOUR_FRACTION = 0.25
"""A page's neighbours get at least this fraction of its score, since the passage in use may continue in them."""

IMPORTANCE_DECAY = 0.5
"""The fraction of a page's importance that is left at the next scoring."""

RESIDENT_BONUS = 2.0
"""A page must be this many times as important as a resident page to take its place."""


def update_importance(importance: Scores, scores: Scores) -> Scores:
    """Returns each page's importance after a scoring, which may cover more pages than the last one.

    It is the highest of the page's score, a fraction of its neighbours' scores, and its decayed importance.
    """
    beside = NEIGHBOUR_FRACTION * np.pad(scores, 1)
    decayed = IMPORTANCE_DECAY * np.pad(importance, (0, len(scores) - len(importance)))
    highest: Scores = np.max([scores, beside[:-2], beside[2:], decayed], axis=0)
    return highest


def select_pages(
    importance: Scores, resident: list[int], lost: Container[int], room: int, max_swap_ins: int
) -> set[int]:
    """Returns the `room` pages to attend to: the sink pages, the most recent, and then the most important.

    At most `max_swap_ins` of them are not resident now. A page that has no score yet stays, even beyond `room`.
    """
    latest = range(min(len(importance), resident[-1] + 1 - RECENT_PAGES), resident[-1] + 1)
    chosen = {*range(SINK_PAGES), *latest}
    present = set(resident)

    weights = importance.copy()
    weights[[number for number in resident if number < len(importance)]] *= RESIDENT_BONUS
    for number in np.argsort(-weights, kind="stable").tolist():
        if len(chosen) >= room:
            break
        if number in present:
            chosen.add(number)
        elif max_swap_ins and number not in lost:
            chosen.add(number)
            max_swap_ins -= 1
    return chosen


@dataclass(frozen=True)
class SparseKVLimits:
    """The limits for each sequence, in pages."""

    resident: int  # including the page that is being written
    max_swap_outs: int  # in one step

    @property
    def max_swap_ins(self) -> int:
        """Half as many as may be swapped out, so that the pages which these replace do not pile up in the pool."""
        return self.max_swap_outs // 2


@dataclass
class _SequenceState:
    """What the policy keeps for one long sequence."""

    page_table: SparsePageTable
    key_bounds: PageKeyBounds
    importance: Scores = field(default_factory=lambda: np.zeros(0, np.float32))
    due_at: int = 0  # the sequence's length at its next scoring
    has_new_scores: bool = False


class SparseKVPolicy(StepHook):
    """The engine hook that has long sequences scored, and keeps each within its budget of pages between steps."""

    def __init__(
        self, pool: PagePool, swap: SwapSpace, scorer: PageScorer, limits: SparseKVLimits, events: Counter[str]
    ) -> None:
        self._pool = pool
        self._swap = RefCountedSwap(swap)
        self._scorer = scorer
        self._limits = limits
        self._events = events
        self._states: dict[Sequence, _SequenceState] = {}
        self._requests: list[tuple[_SequenceState, PageScoringRequest]] = []

    def before_schedule(self) -> None:
        """Selects pages anew for each sequence that has new scores or is over its budget, and swaps pages out."""
        self._drop_finished()
        limits = self._limits
        room = limits.resident - 1  # for full pages
        for state in self._states.values():
            page_table = state.page_table
            if state.has_new_scores or (len(state.importance) and page_table.num_resident_pages > room):
                wanted = select_pages(
                    state.importance, page_table.residents(), page_table.lost, room, limits.max_swap_ins
                )
                page_table.arrange(wanted, limits.max_swap_outs)
                state.has_new_scores = False
            else:
                page_table.swap_out(limits.max_swap_outs)

    def after_schedule(self, step: Step) -> None:
        """Runs the step through the scorer if a sequence is due for scoring.

        The other long sequences are then scored too, up to MAX_SCORED_SEQUENCES in all and the most overdue first.
        That leaves the steps in between to speculative decoding.
        """
        step.may_overlap = False  # Pages move between steps.
        self._drop_finished()
        for chunk in step.chunks:
            chunk.sequence.used_sparse_kv |= chunk.sequence.num_dropped_tokens > 0

        states = {
            index: self._state_of(chunk.sequence) for index, chunk in enumerate(step.chunks) if self._is_long(chunk)
        }
        overdue = {index: step.chunks[index].end - state.due_at for index, state in states.items()}
        if step.runner_override or max(overdue.values(), default=-1) < 0:
            return

        for index in nlargest(MAX_SCORED_SEQUENCES, overdue, key=overdue.__getitem__):
            state = states[index]
            self._requests.append((state, PageScoringRequest(index, state.key_bounds)))
        step.runner_override = partial(self._scorer.run, [request for _, request in self._requests])

    def after_commit(self, step: Step, outputs: list[SequenceOutput]) -> list[SequenceOutput]:
        """Turns the step's scores into importances."""
        assert step.results is not None
        for state, request in self._requests:
            if isinstance(step.results[request.index], Discarded):
                continue  # Its token is computed and scored again, and must see the same pages then.
            state.due_at = step.chunks[request.index].end + TOKENS_BETWEEN_SCORINGS
            if request.scores is None:
                self._events["residency_failures"] += 1
            else:
                self._events["residency_scorings"] += 1
                state.importance = update_importance(state.importance, request.scores)
                state.has_new_scores = True
        self._requests = []
        self._drop_finished()
        return outputs

    def _is_long(self, chunk: Chunk) -> bool:
        """Returns whether the sequence will have another step, in which all its pages would exceed the budget."""
        budget = self._limits.resident * self._pool.page_tokens
        return chunk.does_sample and budget <= chunk.end < chunk.sequence.max_length - 1

    def _state_of(self, sequence: Sequence) -> _SequenceState:
        if sequence not in self._states:
            page_table = SparsePageTable(sequence, self._pool, self._swap, self._events)
            self._states[sequence] = _SequenceState(page_table, self._scorer.new_key_bounds())
        return self._states[sequence]

    def _drop_finished(self) -> None:
        """Forgets the sequences that have ended or were preempted."""
        for sequence in [sequence for sequence, state in self._states.items() if state.page_table.is_stale]:
            self._states.pop(sequence).page_table.close()

"""Draws each stream's tokens exactly as plain steps would, for as long as its tree has guessed them.

A draw is made only once the path to it is accepted, so penalties and grammars never see a rejected guess. A path
also ends where its grammar mask is late or has failed. The next step then asks for that mask as a plain step would.

Speculation as an aid of the engine. It acts in steps that read no prompt.

A root's row is exactly the plain step's, so the engine commits its token as usual, and after an error runs that plain
step. Guesses are computed in borrowed pages and slots, and those that were accepted are committed here.
"""

import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial

from pd.core.engine import SampleFn, SequenceError, SequenceOutput, Step, StepHook, Work, is_decode
from pd.core.page_pool import pages_for
from pd.core.sampling import LogitsContext, SampleRequest, sampling_at
from pd.core.scheduler import Scheduler
from pd.core.sequence import Sequence
from pd.spec_decode.budget import AcceptanceRates, SpecBudget
from pd.spec_decode.drafters.base import Drafter, DraftNode
from pd.spec_decode.tree import DraftAllocation, TreeBatch, TreeBuilder
from wire.messages import Token


@dataclass
class AcceptedPath:
    """Each node gave the token of its index. There are none if the root had no mask, or logits of NaN."""

    nodes: list[DraftNode] = field(default_factory=list)
    tokens: list[Token] = field(default_factory=list)


def verify_trees(
    roots: dict[DraftNode, LogitsContext | None], rows: dict[DraftNode, int], draw: SampleFn
) -> list[AcceptedPath]:
    """Returns a verdict for each root, which comes with the history of its plain step."""
    verdicts = {root: AcceptedPath() for root in roots}
    reached = {root: root for root in roots}  # from each node that is drawn next to its root
    while True:
        wanted = {node: _wanted(node, rows[node], roots[root]) for node, root in reached.items()}
        wanted = {node: each for node, each in wanted.items() if _has_mask_in_time(each.context)}
        if not wanted:
            return list(verdicts.values())

        children = {}
        for node, token in zip(wanted, draw(list(wanted.values())), strict=True):
            if token is not None:  # Else the sequence fails, now or at this position's plain step.
                root = reached[node]
                verdicts[root].nodes.append(node)
                verdicts[root].tokens.append(token)
                if (child := (node.children or {}).get(token.id)) in rows:
                    children[child] = root
        reached = children


def _wanted(node: DraftNode, row: int, history: LogitsContext | None) -> SampleRequest:
    """Describes the node's draw, and starts its mask. If the root has no history, no node below it has one."""
    sampling = node.sequence.sampling
    assert sampling is not None
    if history is not None and node.path:
        mask = history.mask.after(node.path) if history.mask else None
        history = replace(history, draft_tokens=node.path, mask=mask)
    return SampleRequest(row, sampling_at(sampling, node.position + 1), history)


def _has_mask_in_time(history: LogitsContext | None) -> bool:
    return history is None or history.mask is None or history.mask.wait()


@dataclass
class _SpecStep:
    roots: list[DraftNode]
    branches: TreeBatch | None = None
    verdicts: dict[Sequence, AcceptedPath] = field(default_factory=dict)  # empty if it raised


class SpecDecoder(StepHook):
    def __init__(
        self,
        scheduler: Scheduler,
        verify: Callable[[list[Work]], SampleFn],
        drafter: Drafter,
        most_guesses: int,
        events: Counter[str],
        now: Callable[[], float] = time.monotonic,
    ) -> None:
        self._scheduler = scheduler
        self._verify = verify
        self._drafter = drafter
        self._most_guesses = most_guesses
        self._events = events
        self._now = now
        self._grower = TreeBuilder(drafter, AcceptanceRates(), now)
        self._costs = SpecBudget()
        self._loan = DraftAllocation()
        self._try: _SpecStep | None = None

    def before_schedule(self) -> None:
        """The loan goes back here and not at the commit, where a fall in the pages held would be news for routers."""
        self._scheduler.pool.release(self._loan.pages)
        self._scheduler.states.release_slots(*self._loan.slots or ())
        self._loan = DraftAllocation()

    def after_schedule(self, step: Step) -> None:
        if step.runner_override or not all(map(is_decode, step.chunks)):
            return
        if self._costs.may_guess(len(step.chunks)):
            pool = self._scheduler.pool
            count = min(self._most_guesses, pool.available // 2)  # Leases are granted while the step runs.
            self._loan = DraftAllocation(
                [pool.allocate() for _ in range(count)], self._scheduler.states.reserve_draft_slots(count)
            )
        self._try = _SpecStep([DraftNode(chunk.sequence) for chunk in step.chunks])
        step.runner_override = partial(self._run, self._try)

    def after_commit(self, step: Step, progress: list[SequenceOutput]) -> list[SequenceOutput]:
        attempt, self._try = self._try, None
        if attempt is None:
            return progress

        if attempt.branches is None:
            self._note_failure(step)
        elif guesses := len(attempt.branches.rows) - len(attempt.roots):
            progress = [self._extend(item, attempt.verdicts[item.sequence], attempt.branches) for item in progress]
            accepted = sum(len(item.tokens[1:]) for item in progress)
            self._events.update(speculation_steps=1, speculation_guesses=guesses, speculation_accepted=accepted)
        if not self._scheduler.num_decoding:
            self.before_schedule()
        return progress

    def _note_failure(self, step: Step) -> None:
        """A request's own fault is none of guessing's, or one client could stop that for all."""
        assert step.results is not None
        is_plain_too = any(isinstance(outcome, SequenceError) for outcome in step.results)
        if not is_plain_too:
            self._costs.fine()
            self._events["speculation_failures"] += 1

    def _run(self, attempt: _SpecStep, work: list[Work]) -> list[Token | None]:
        roots, costs, began_at, guesses = attempt.roots, self._costs, self._now(), []
        if self._loan:
            plain_s = costs.plain_s(len(roots))
            self._drafter.begin_step(self._loan.pages, costs.purse(len(roots)) * plain_s)
            guesses = self._grower.grow(roots, costs.prices(len(roots), len(self._loan)), plain_s)
        drafted_at = self._now()

        branches = TreeBatch(dict(zip(roots, work, strict=True)), guesses, self._loan, self._scheduler.pool.page_tokens)
        histories = {root: piece.logits_context for root, piece in zip(roots, work, strict=True)}
        verdicts = verify_trees(histories, branches.rows, self._verify(branches.pieces))
        drawn = (pair for verdict in verdicts for pair in zip(verdict.nodes, verdict.tokens, strict=True))
        self._drafter.on_verified(branches.pieces, {branches.rows[node]: token.id for node, token in drawn})
        accepted = sum(len(verdict.tokens[1:]) for verdict in verdicts)
        costs.add_step(len(roots), len(guesses), accepted, drafted_at - began_at, self._now() - drafted_at)

        for root, verdict in zip(roots, verdicts, strict=True):
            self._grower.odds.learn(root, [token.id for token in verdict.tokens])
            attempt.verdicts[root.sequence] = verdict
        attempt.branches = branches
        return [next(iter(verdict.tokens), None) for verdict in verdicts]

    def _extend(self, progress: SequenceOutput, verdict: AcceptedPath, branches: TreeBatch) -> SequenceOutput:
        """Commits the accepted guesses one by one, as plain steps would have."""
        sequence = progress.sequence
        if len(verdict.nodes) < 2:
            return progress

        end = sequence.num_computed_tokens + len(verdict.nodes) - 1
        length = pages_for(end - sequence.num_dropped_tokens, self._scheduler.pool.page_tokens)
        self._swap_pages(sequence, branches.piece_of[verdict.nodes[-1]].pages[:length])
        for node, token in zip(verdict.nodes[1:], verdict.tokens[1:], strict=True):
            if self._loan.slots is not None:
                self._loan.slots.remove(slot := branches.piece_of[node].states[1])
                sequence.next_state_slots.append(slot)
            self._scheduler.advance(sequence, sequence.num_computed_tokens + 1)
            sequence.tokens.append(token.id)

        if sequence.finish is not None:
            self._scheduler.abort(sequence)
        return SequenceOutput(sequence, tuple(verdict.tokens))

    def _swap_pages(self, sequence: Sequence, pages: list[int]) -> None:
        """Only the last of its pages can differ. That one is not full, so it was never published."""
        last = len(sequence.pages) - 1
        self._loan.pages.append(sequence.pages[last])
        for page in pages[last:]:
            self._loan.pages.remove(page)
        sequence.pages = pages

"""Runs speculative steps: it drafts, verifies, and commits the accepted tokens.

A root's row of logits is exactly that of the non-speculative step. So the engine commits the root's token as usual, and
after an error it simply runs the non-speculative step. Draft tokens are computed in borrowed pages and state slots, and
the accepted ones are committed here.

Drafters read a sequence's latest token on the host. So a step that drafts is never started ahead, and starts no other.
Runs of steps that draft nothing overlap as usual, and the budget charges drafting for the overlap that it loses.
"""

import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from pd.core.batch import ScheduledSequence
from pd.core.engine import SampleFn, SequenceError, SequenceOutput, Step, StepHook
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
    """The nodes of one tree that were accepted, from its root down, and the token that was sampled after each.

    Both lists are empty if the root's grammar mask was missing or its logits were NaN.
    """

    nodes: list[DraftNode] = field(default_factory=list)
    tokens: list[Token] = field(default_factory=list)


def verify_trees(
    roots: dict[DraftNode, LogitsContext | None], rows: dict[DraftNode, int], sample: SampleFn, *, at_once: bool
) -> list[AcceptedPath]:
    """Samples each sequence's tokens exactly as non-speculative steps would, for as long as its tree has them.

    Each root comes with the logits context of its non-speculative step. With `at_once`, all nodes of the trees that
    have no context are sampled in the first round, so that a device is waited for only once.

    Any other node is sampled only once the path to it is accepted, so penalties and grammars never see a rejected draft
    token. A path also ends where its grammar mask is late or has failed, and the next step then asks for that mask.
    """
    paths = {root.sequence: AcceptedPath() for root in roots}
    contexts = {root.sequence: context for root, context in roots.items()}
    due = [node for node in rows if node in roots or (at_once and contexts[node.sequence] is None)]
    reached = list(roots)  # the first node of each path that has not been accepted yet
    while due:
        requests = {node: _sample_request(node, rows[node], contexts[node.sequence]) for node in due}
        requests = {node: each for node, each in requests.items() if _has_mask_in_time(each.context)}
        # This is called even if every mask is late, since the pass must end before the step's pages can be freed.
        sampled = dict(zip(requests, sample(list(requests.values())), strict=True))
        children = [_follow(node, sampled, paths[node.sequence]) for node in reached if node in sampled]
        # A child that has a row was drafted and verified, so the logits after it are at hand.
        due = reached = [child for child in children if child is not None and child in rows]
    return list(paths.values())


def _follow(node: DraftNode | None, sampled: dict[DraftNode, Token | None], path: AcceptedPath) -> DraftNode | None:
    """Extends the path from this node while tokens are at hand. Returns the node where it stops, if there is one."""
    while node is not None and node in sampled:
        token = sampled[node]
        if token is None:  # After NaN logits the sequence fails, now or when a later step reaches them.
            return None
        path.nodes.append(node)
        path.tokens.append(token)
        node = (node.children or {}).get(token.id)
    return node


def _sample_request(node: DraftNode, row: int, context: LogitsContext | None) -> SampleRequest:
    """Returns the request to sample after a node, and starts its mask. It has a context only if its root has one."""
    sampling = node.sequence.sampling
    assert sampling is not None
    if context is not None and node.path:
        mask = context.mask.after(node.path) if context.mask else None
        context = context.with_mask(mask, node.path)
    return SampleRequest(row, sampling_at(sampling, node.position + 1), context)


def _has_mask_in_time(context: LogitsContext | None) -> bool:
    return context is None or context.mask is None or context.mask.wait()


@dataclass
class _SpecStep:
    """The decode-only step that is in flight."""

    began_at: float
    is_baseline: bool  # whether, without draft tokens, it takes as long as the steps of an engine that never drafts
    roots: list[DraftNode] = field(default_factory=list)  # empty if the step does not draft
    drafting_s: float = 0.0
    tree_batch: TreeBatch | None = None  # stays None if the step raises
    paths: dict[Sequence, AcceptedPath] = field(default_factory=dict)


class SpecDecoder(StepHook):
    """The engine hook for speculative decoding. It acts only in steps that prefill nothing."""

    def __init__(
        self,
        scheduler: Scheduler,
        verify: Callable[[list[ScheduledSequence]], SampleFn],
        drafter: Drafter,
        max_draft_tokens: int,
        events: Counter[str],
        now: Callable[[], float] = time.monotonic,
        *,
        samples_trees_at_once: bool = False,
    ) -> None:
        """`samples_trees_at_once` suits a GPU, where waiting for a token costs more than sampling one in vain."""
        self._samples_trees_at_once = samples_trees_at_once
        self._scheduler = scheduler
        self._verify = verify
        self._drafter = drafter
        self._max_draft_tokens = max_draft_tokens
        self._events = events
        self._now = now
        self._builder = TreeBuilder(drafter, AcceptanceRates(), now)
        self._budget = SpecBudget()
        self._allocation = DraftAllocation()
        self._in_flight: _SpecStep | None = None

    def before_schedule(self) -> None:
        """Releases the last step's draft allocation.

        This waits until after the commit, because a commit that frees pages sends the routers an extra heartbeat.
        """
        self._scheduler.pool.release(self._allocation.pages)
        self._scheduler.states.release_slots(*self._allocation.slots or ())
        self._allocation = DraftAllocation()

    def after_schedule(self, step: Step) -> None:
        """Takes over a decode-only step if the budget allows drafting. Any other such step measures the baseline."""
        batch_size = len(step.chunks)
        if step.runner_override or step.num_decodes < batch_size:
            return
        self._in_flight = _SpecStep(self._now(), is_baseline=step.is_started or not step.may_overlap)
        if step.is_started:
            step.may_overlap &= not (self._budget.has_credit(batch_size) and self._can_allocate())
        elif self._budget.may_draft(batch_size) and self._can_allocate():
            self._allocate()
            self._in_flight.roots = [DraftNode(chunk.sequence) for chunk in step.chunks]
            step.runner_override = partial(self._run, self._in_flight)

    def after_commit(self, step: Step, outputs: list[SequenceOutput]) -> list[SequenceOutput]:
        """Adds the accepted draft tokens to the sequences and to their outputs, and records the step's time."""
        spec_step, self._in_flight = self._in_flight, None
        if spec_step is None:
            return outputs

        tree_batch = spec_step.tree_batch
        num_drafts = len(tree_batch.rows) - len(spec_step.roots) if tree_batch else 0
        if tree_batch and num_drafts:
            outputs = [self._extend(output, spec_step.paths[output.sequence], tree_batch) for output in outputs]
            accepted = sum(len(output.tokens[1:]) for output in outputs)
            self._events.update(speculation_steps=1, speculation_guesses=num_drafts, speculation_accepted=accepted)
        if spec_step.roots and tree_batch is None:
            self._record_failure(step)
        elif not step.errors:
            self._record_time(spec_step, len(step.chunks), num_drafts)
        if not self._scheduler.num_decoding:  # No step follows, and an idle node must hold no pages.
            self.before_schedule()
        return outputs

    def _can_allocate(self) -> bool:
        """Returns whether `_allocate` would get room for one draft token or more."""
        return self._scheduler.pool.available >= 2 and self._scheduler.states.has_spare(1)

    def _allocate(self) -> None:
        """Borrows pages and state slots for the step's draft tokens."""
        pool = self._scheduler.pool
        # Half of the available pages are left for requests that are admitted while the step runs.
        count = min(self._max_draft_tokens, pool.available // 2)
        slots = self._scheduler.states.reserve_draft_slots(count)
        pages = [pool.allocate() for _ in range(count if slots is None else len(slots))]
        self._allocation = DraftAllocation(pages, slots)

    def _record_time(self, spec_step: _SpecStep, batch_size: int, num_drafts: int) -> None:
        seconds = self._now() - spec_step.began_at - spec_step.drafting_s
        if spec_step.is_baseline and not num_drafts:
            self._budget.add_baseline_step(batch_size, spec_step.drafting_s, seconds)
        elif spec_step.roots:  # Otherwise it began a run of overlapped steps, and so took longer than they do.
            accepted = sum(len(path.tokens[1:]) for path in spec_step.paths.values())
            self._budget.add_step(batch_size, num_drafts, accepted, spec_step.drafting_s, seconds)

    def _record_failure(self, step: Step) -> None:
        """Starts a cooldown after a speculative step has raised, unless the non-speculative step failed too.

        Then a request was at fault, and one client must not be able to stop speculation for all.
        """
        assert step.results is not None
        fails_anyway = any(isinstance(result, SequenceError) for result in step.results)
        if not fails_anyway:
            self._budget.start_cooldown()
            self._events["speculation_failures"] += 1

    def _run(self, spec_step: _SpecStep, batch: list[ScheduledSequence]) -> list[Token | None]:
        """Drafts and verifies, in place of the engine's runner. Returns the token that was sampled after each root."""
        roots = spec_step.roots
        budget = self._budget
        began_at = self._now()
        baseline_s = budget.baseline_s(len(roots))
        self._drafter.begin_step(self._allocation.pages, budget.credit(len(roots)) * baseline_s)
        drafts = self._builder.grow(roots, budget.step_costs(len(roots), len(self._allocation.pages)), baseline_s)
        spec_step.drafting_s = self._now() - began_at

        root_entries = dict(zip(roots, batch, strict=True))
        tree_batch = TreeBatch(root_entries, drafts, self._allocation, self._scheduler.pool.page_tokens)
        contexts = {root: entry.logits_context for root, entry in root_entries.items()}
        sample = self._verify(tree_batch.entries)
        paths = verify_trees(contexts, tree_batch.rows, sample, at_once=self._samples_trees_at_once)
        sampled = (pair for path in paths for pair in zip(path.nodes, path.tokens, strict=True))
        self._drafter.on_verified(tree_batch.entries, {tree_batch.rows[node]: token.id for node, token in sampled})

        for root, path in zip(roots, paths, strict=True):
            self._builder.acceptance_rates.update(root, [token.id for token in path.tokens])
            spec_step.paths[root.sequence] = path
        spec_step.tree_batch = tree_batch
        return [next(iter(path.tokens), None) for path in paths]

    def _extend(self, output: SequenceOutput, path: AcceptedPath, tree_batch: TreeBatch) -> SequenceOutput:
        """Commits the accepted draft tokens one by one, as non-speculative steps would have."""
        sequence = output.sequence
        if len(path.nodes) < 2:
            return output

        end = sequence.num_computed_tokens + len(path.nodes) - 1
        length = pages_for(end - sequence.num_dropped_tokens, self._scheduler.pool.page_tokens)
        self._adopt_pages(sequence, tree_batch.entry_of[path.nodes[-1]].pages[:length])
        for node, token in zip(path.nodes[1:], path.tokens[1:], strict=True):
            if self._allocation.slots is not None:
                _, slot = tree_batch.entry_of[node].states
                self._allocation.slots.remove(slot)
                sequence.next_state_slots.append(slot)
            self._scheduler.advance(sequence, sequence.num_computed_tokens + 1)
            sequence.tokens.append(token.id)

        if sequence.finish is not None:
            self._scheduler.abort(sequence)
        return SequenceOutput(sequence, tuple(path.tokens))

    def _adopt_pages(self, sequence: Sequence, pages: list[int]) -> None:
        """Gives the sequence the accepted chain's page table.

        Of the sequence's own pages only the last can differ. That page is not full, so it is not in the prefix cache.
        """
        last = len(sequence.pages) - 1
        self._allocation.pages.append(sequence.pages[last])
        for page in pages[last:]:
            self._allocation.pages.remove(page)
        sequence.pages = pages

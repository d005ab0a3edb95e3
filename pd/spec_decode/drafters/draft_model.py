"""Guesses with a small model. It reads a stream only when it is asked about it, so at a budget of zero it is free."""

import time
from collections.abc import Callable

from pd.core.engine import Work
from pd.core.page_pool import pages_for
from pd.core.sequence import Sequence
from pd.spec_decode.drafters.base import Drafter, DraftNode, DraftToken, sampling_after, top_candidates
from pd.worker.auxiliary_model import AuxiliaryModel
from wire.messages import SamplingParams

CATCH_UP_TOKENS = 128
"""In a step, over all streams."""

TIMED_TOKENS = 32
"""A pass of at least so many tells what a token of catching up costs."""

LAPSE_STEPS = 1024
"""That cost is forgotten after so many steps that it held a stream back, or one slow pass would bar all for ever."""

MARGIN = 1.5
"""Later tokens cost more, and the first guesses need time too."""

_ANY_SAMPLING = SamplingParams(seed=0, max_tokens=1)


class DraftModelDrafter(Drafter):
    """A guess's note is the table of pages that holds all before it."""

    def __init__(self, model: AuxiliaryModel, now: Callable[[], float] = time.monotonic) -> None:
        self._now = now
        self._model = model
        self._scheduler = model.scheduler
        self._pool = model.scheduler.pool
        self._shadows: dict[Sequence, Sequence] = {}  # each stream's twin in the small model's pool
        self._scratch: list[int] = []  # the pages of this step's guesses
        self._token_s = self._spare_s = 0.0
        self._steps_held_back = 0  # since a token's cost was measured

    def begin_step(self, pages: list[int], spare_s: float) -> None:
        self._spare_s = spare_s

    def propose(self, nodes: list[DraftNode]) -> list[list[DraftToken]]:
        are_roots = nodes[0].draft is None
        work = self._catch_up(nodes) if are_roots else self._fork(nodes)
        began_at, count = self._now(), sum(len(piece.tokens) for piece in work.values())
        tokens = iter(self._model.runner(list(work.values())) if work else ())
        if are_roots and count >= TIMED_TOKENS:
            self._token_s, self._steps_held_back = (self._now() - began_at) / count, 0
        for root, piece in work.items() if are_roots else ():
            self._scheduler.advance(self._shadows[root.sequence], piece.start + len(piece.tokens))

        found = {node: top_candidates(next(tokens), piece.pages) for node, piece in work.items() if piece.samplings}
        return [found.get(node, []) for node in nodes]

    def _catch_up(self, roots: list[DraftNode]) -> dict[DraftNode, Work]:
        """Only with streams whose end it can afford to reach: reading a part of one would leave no time for any."""
        self._pool.release(self._scratch)
        self._scratch = []
        for ended in self._shadows.keys() - {root.sequence for root in roots}:
            self._scheduler.abort(self._shadows.pop(ended))

        shadows = {root: shadow for root in roots if (shadow := self._follow(root.sequence))}
        work: dict[DraftNode, Work] = {}
        left, behind = min(CATCH_UP_TOKENS, self._model.limits.tokens), 0
        for root, shadow in sorted(shadows.items(), key=lambda item: item[1].num_uncomputed_tokens):
            behind += shadow.num_uncomputed_tokens - 1
            if self._steps_held_back < LAPSE_STEPS and MARGIN * behind * self._token_s > self._spare_s:
                self._steps_held_back += 1
                break
            tokens = shadow.tokens[shadow.num_computed_tokens : shadow.num_computed_tokens + left]
            if tokens and len(work) < self._model.limits.sequences:
                draws = {len(tokens) - 1: sampling_after(root)} if len(tokens) == shadow.num_uncomputed_tokens else {}
                work[root] = Work(tokens, shadow.num_computed_tokens, list(shadow.pages), draws)
                left -= len(tokens)
        return work

    def _follow(self, stream: Sequence) -> Sequence | None:
        """Its shadow, with pages for all its tokens. None: it is too long for the small model, or for its pool."""
        if len(stream.tokens) >= self._model.limits.context:
            return None
        if stream not in self._shadows:
            shadow = Sequence(stream.attempt, list(stream.tokens), stream.prompt_length, _ANY_SAMPLING, stream.salt)
            if not self._scheduler.allocate(shadow, spare_pages=self._model.limits.sequences):
                return None
            self._shadows[stream] = shadow

        shadow = self._shadows[stream]
        missing = pages_for(len(stream.tokens), self._pool.page_tokens) - len(shadow.pages)
        if missing > self._pool.available:
            self._scheduler.abort(self._shadows.pop(stream))
            return None
        shadow.pages += [self._pool.allocate() for _ in range(missing)]
        shadow.tokens += stream.tokens[len(shadow.tokens) :]
        return shadow

    def _fork(self, nodes: list[DraftNode]) -> dict[DraftNode, Work]:
        """Each node gets a copy of the page that its token falls in."""
        work = {}
        for node in nodes[: self._pool.available]:
            assert node.draft is not None
            if node.position < self._model.limits.context:
                index, within = divmod(node.position, self._pool.page_tokens)
                self._scratch.append(page := self._pool.allocate())
                if within:
                    self._model.pages[page] = self._model.pages[node.draft.state[index]]
                work[node] = Work(
                    [node.draft.token], node.position, [*node.draft.state[:index], page], {0: sampling_after(node)}
                )
        return work

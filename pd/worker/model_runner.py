"""Runs a step's work: a forward pass, and a draw for each row that wants one."""

import contextlib
from collections.abc import Iterator
from itertools import accumulate

import numpy as np
from torch import Tensor

from pd.backends.device import Device, SamplerOutput
from pd.core.engine import SampleFn, Work
from pd.core.sampling import SampleRequest
from pd.worker.executor import Executor
from pd.worker.logits_processors import apply_logits_processors
from wire.messages import Token


class ModelRunner:
    def __init__(self, passes: Executor, device: Device, drawn: Tensor) -> None:
        self._passes = passes
        self._device = device
        self._drawn = drawn
        self._has_begun = False  # whether the coming step's forward pass was started ahead

    def __call__(self, work: list[Work]) -> list[Token | None]:
        return self.overlap([], work)

    def overlap(self, ahead: list[Work], work: list[Work]) -> list[Token | None]:
        with self._quiet_on_error():
            batches = self._start(work)
            if ahead:
                self._start_ahead(ahead, batches[0].ids)
            return [token for batch in batches for token in batch.read()]

    def verify(self, work: list[Work]) -> SampleFn:
        """Computes every row's logits, to be drawn from until the next pass."""
        with self._quiet_on_error():
            self._passes.forward(work, kv_only=False)
            logits = self._passes.logits(list(range(sum(len(piece.tokens) for piece in work))))

        def draw(wanted: list[SampleRequest]) -> list[Token | None]:
            rows = [each.row for each in wanted]
            with self._quiet_on_error():
                chosen = logits if len(rows) == len(logits) else logits[self._device.upload(np.array(rows))]
                return self._draw(chosen, wanted).read()

        return draw

    @contextlib.contextmanager
    def _quiet_on_error(self) -> Iterator[None]:
        """After an error no kernel is left that could touch the work's pages."""
        try:
            yield
        except Exception:
            self._has_begun = False
            self._device.synchronize()
            raise

    def _start(self, work: list[Work]) -> list[SamplerOutput]:
        starts = accumulate((len(piece.tokens) for piece in work), initial=0)
        wanted = [
            SampleRequest(start + index, draw, piece.logits_context if draw.target_token is None else None)
            for piece, start in zip(work, starts, strict=False)
            for index, draw in piece.samplings.items()
        ]
        if not self._has_begun:
            self._passes.forward(work, kv_only=not wanted)
        self._has_begun = False

        at_once = len(self._drawn)
        batches = (wanted[first : first + at_once] for first in range(0, len(wanted), at_once))
        return [self._draw(self._passes.logits([each.row for each in batch]), batch) for batch in batches]

    def _start_ahead(self, work: list[Work], ids: Tensor) -> None:
        with contextlib.suppress(Exception):  # It is that step's error, which then starts afresh and meets it again.
            self._drawn[: len(ids)] = ids
            self._passes.forward(work, kv_only=False)
            self._has_begun = True

    def _draw(self, logits: Tensor, wanted: list[SampleRequest]) -> SamplerOutput:
        scores = logits.clone() if any(each.context for each in wanted) else logits
        for index, each in enumerate(wanted):
            if each.context is not None:
                apply_logits_processors(scores[index], each.context)
        return self._device.sample(logits, [each.sampling for each in wanted], scores)

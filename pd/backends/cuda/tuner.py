"""Chooses the fastest way to run each matmul on this card, among those that give the canonical kernel's bits.

Each shape is tuned at several token counts. A candidate is dropped if it fails to compile or launch, or if one bit of
its results on random inputs differs from the canonical kernel's. The rest are timed.

- A tile serves every count above the one that was tuned before, since its kernel does not specialize on the count.
- The vendor's library picks its kernel by the count, so it serves only the count at which it was checked.
- The cache spares a later start the search, but never the check.
- Whatever is not tuned, because time or memory ran out, keeps the canonical kernel.
"""

import logging
import time
from collections.abc import Callable, Iterable
from typing import NamedTuple, Protocol, TypeVar

import torch
from torch import Tensor

from pd.backends.cuda.choices import VENDOR, Candidate, MatmulShape
from pd.backends.cuda.launcher import TritonLauncher
from pd.backends.cuda.tuning_cache import TuningCache
from pd.backends.cuda.workloads import Trial, Workload, make_workload
from pd.errors import DeviceLost

_MIN_SPEEDUP = 1.03
"""A candidate must be this much faster than the canonical kernel. A smaller gain may be noise."""

_Result = TypeVar("_Result")

log = logging.getLogger(__name__)


class Timing(NamedTuple):
    """How long a call took on the device, and what it returned while it was timed."""

    duration_s: float
    result: Tensor


class Timer(Protocol):
    """Times calls on one card."""

    @property
    def card(self) -> str:
        """Names the kind of card and its driver."""

    def measure(self, call: Callable[[], Tensor]) -> Timing:
        """Times a call whose kernels are already compiled."""

    def synchronize(self) -> None:
        """Waits for the device, and raises DeviceLost if it has failed."""


class _OutOfTime(Exception):
    """The tuner's budget is spent."""


class _Check:
    """Compares candidates with the canonical kernel on one set of trials."""

    def __init__(self, trials: list[Trial]) -> None:
        self._trials = trials
        self._expected = [trial(None) for trial in trials]

    def passes(self, candidate: Candidate) -> bool:
        pairs = zip(self._trials, self._expected, strict=True)
        return all(_same_bits(trial(candidate), expected) for trial, expected in pairs)

    def duration_s(self, candidate: Candidate | None, timer: Timer) -> float | None:
        """Times a candidate. Returns None if it gave other bits meanwhile, as it might in a CUDA graph."""
        timing = timer.measure(lambda: self._trials[0](candidate))
        return timing.duration_s if _same_bits(timing.result, self._expected[0]) else None


class Tuner:
    """Fills a launcher's `choices`, within `budget_s`. It may overrun that by the time of one candidate."""

    def __init__(
        self,
        ops: TritonLauncher,
        timer: Timer,
        cache: TuningCache,
        report: Callable[[str], None],
        *,
        budget_s: float,
        num_ranks: int,
        now: Callable[[], float] = time.monotonic,
    ) -> None:
        self._ops = ops
        self._timer = timer
        self._cache = cache
        self._report = report
        self._budget_s = budget_s
        self._num_ranks = num_ranks
        self._now = now
        self._deadline = 0.0

    def tune(self, max_tokens: dict[MatmulShape, int], graph_batch_sizes: Iterable[int]) -> None:
        """Tunes each shape up to its most tokens. It uses no collective, so ranks need not keep in step."""
        self._deadline = self._now() + self._budget_s
        try:
            for number, (shape, most) in enumerate(max_tokens.items(), 1):
                self._require_time()
                self._report(f"tuning matmul {number} of {len(max_tokens)}: {shape}")
                self._tune_or_skip(shape, _token_counts(most, graph_batch_sizes))
        except _OutOfTime:
            self._report(f"tuning stopped after {self._budget_s:g} s, and goes on at the next start")

    def _tune_or_skip(self, shape: MatmulShape, token_counts: list[int]) -> None:
        """Tunes a shape. An error, such as a lack of memory, leaves the rest of it to the canonical kernel."""
        try:
            try:
                self._tune_shape(shape, token_counts)
            except (_OutOfTime, DeviceLost):
                raise
            except Exception as error:
                self._timer.synchronize()
                log.warning("%s keeps the canonical kernel where it is not yet tuned: %.200r", shape, error)
        except DeviceLost as error:
            self._cache.update(shape, {count: [] for count in token_counts})
            raise DeviceLost(f"{error}, while {shape} was tuned; start again, and it is left untuned") from error

    def _tune_shape(self, shape: MatmulShape, token_counts: list[int]) -> None:
        workload = make_workload(self._ops, shape, self._num_ranks)
        previous = 0
        for count in token_counts:
            self._require_time()
            for candidate in self._choose(shape, workload, count):
                first = count if candidate == VENDOR else previous + 1
                self._ops.choices.add(shape, range(first, count + 1), candidate)
            previous = count

    def _choose(self, shape: MatmulShape, workload: Workload, num_tokens: int) -> list[Candidate]:
        """Returns the cached winners if they pass the check again, and otherwise searches for new ones."""
        cached = self._cache.read(shape)  # It is read each time, since other ranks may be adding to it.
        names = cached.get(num_tokens)
        if names == [] or not (trials := workload.trials(num_tokens)):
            return []

        check = _Check(trials)
        candidates = {repr(candidate): candidate for candidate in workload.candidates(num_tokens)}
        if names and all(name in candidates and self._passes(check, candidates[name]) for name in names):
            return [candidates[name] for name in names]

        winners = self._search(check, candidates.values())
        self._cache.update(shape, {num_tokens: [repr(winner) for winner in winners]})
        return winners

    def _search(self, check: _Check, candidates: Iterable[Candidate]) -> list[Candidate]:
        """Returns the fastest tile, after the vendor's library if that is faster still.

        Only what beats the canonical kernel is returned, so the list may be empty.
        """
        canonical_s = check.duration_s(None, self._timer)
        if canonical_s is None:
            raise RuntimeError("the canonical kernel gave other bits when it was timed")

        durations_s = {}
        for candidate in candidates:
            duration_s = self._time(check, candidate) if self._passes(check, candidate) else None
            if duration_s is not None and duration_s * _MIN_SPEEDUP < canonical_s:
                durations_s[candidate] = duration_s
        ranking = sorted(durations_s, key=durations_s.__getitem__)
        return ranking[: 2 if ranking[:1] == [VENDOR] else 1]

    def _passes(self, check: _Check, candidate: Candidate) -> bool:
        self._require_time()
        return bool(self._attempt(candidate, lambda: check.passes(candidate)))

    def _time(self, check: _Check, candidate: Candidate) -> float | None:
        return self._attempt(candidate, lambda: check.duration_s(candidate, self._timer))

    def _attempt(self, candidate: Candidate, run: Callable[[], _Result]) -> _Result | None:
        """Returns None if a candidate fails to compile or launch. A lack of memory is not held against it."""
        try:
            return run()
        except (torch.OutOfMemoryError, DeviceLost):
            raise
        except Exception as error:  # Triton's compiler raises many kinds.
            self._timer.synchronize()
            log.debug("the tuner dropped %s: %.200r", candidate, error)
            return None

    def _require_time(self) -> None:
        if self._now() >= self._deadline:
            raise _OutOfTime


def _token_counts(max_tokens: int, graph_batch_sizes: Iterable[int]) -> list[int]:
    """Returns the graphs' sizes, the powers of two and the largest batch."""
    powers = (2**exponent for exponent in range(max_tokens.bit_length()))
    return sorted({max_tokens, *powers, *(size for size in graph_batch_sizes if size <= max_tokens)})


def _same_bits(found: Tensor, expected: Tensor) -> bool:
    return found.dtype is expected.dtype and torch.equal(found.view(torch.uint8), expected.view(torch.uint8))

"""Times whole steps of a decode node's engine against the device's limits, and profiles their kernels."""

import contextlib
import itertools
import random
from collections.abc import Iterator
from functools import partial
from statistics import mean, median
from typing import Literal

from benchmarks.gpu.costs import step_cost, weight_bytes
from benchmarks.gpu.forward import Workload
from benchmarks.gpu.results import KernelTime, Outcome, Report, Target
from benchmarks.gpu.runner import Case
from benchmarks.gpu.shapes import REAL, Run, Shape
from benchmarks.gpu.timing import Limits, measure_limits, profile_kernels, release_cached_memory
from benchmarks.limits import seconds
from pd.config.settings import NodeSettings
from pd.core.sequence import Sequence
from pd.node.loading import build_engine
from pd.node.planning import plan_worker
from pd.runtime.gpus import resolve_device
from pd.runtime.resources import available_bytes, usable_cores
from wire.messages import AttemptId, SamplingParams

Matmul = Literal["exact", "vendor"]

TOP_KERNELS = 8

# These targets are for the dense shape with the exact matmul.
BANDWIDTH_TARGET = 0.8
MATMUL_TARGET = 0.6
VENDOR_TARGET = 1.05
H100_DECODE_TARGET = 170
H100_PREFILL_TARGET = 40_000

_STEPS_IN_FLIGHT = 2
"""An engine that overlaps its steps takes this many to fill its pipeline, or to empty it."""

_MAX_CHUNKS = 4
"""A prompt that fits in one step may still be cut, where a snapshot of recurrent state is due."""


def step_cases(run: Run, shape: Shape, matmul: Matmul) -> Iterator[Case]:
    """Yields the timings, and then the profiles. The profiler may slow launches down even after it has stopped."""
    limits = measure_limits(run.sizes)
    release_cached_memory()
    yield Case("limits", limits.outcome)

    bench = _EngineBench(run, shape, matmul, limits)
    yield Case("self-test", bench.self_test)
    prefill = f"prefill of {run.sizes.prefill_tokens}"
    yield Case(prefill, bench.time_prefill)
    for count in run.sizes.batch_sizes:
        yield Case(f"decode of {count}", partial(bench.time_decode, count))
    yield Case(f"{prefill}, top kernels", bench.profile_prefill)
    for count in run.sizes.batch_sizes:
        yield Case(f"decode of {count}, top kernels", partial(bench.profile_decode, count))


def compare_with_vendor(report: Report, exact_group: str, vendor_group: str) -> None:
    """Adds the ratio of the two groups' times, for each step that both have timed."""
    times_ms = {key: each.figures["step_ms"] for key, each in report.outcomes.items() if "step_ms" in each.figures}
    for (group, case), exact_ms in times_ms.items():
        if group == exact_group and (vendor_ms := times_ms.get((vendor_group, case))):
            ratio = exact_ms / vendor_ms
            text = f"{exact_ms:.2f} ms; with --matmul vendor {vendor_ms:.2f} ms; {ratio:.2f}x"
            target = Target(f"{VENDOR_TARGET}x", ratio <= VENDOR_TARGET)
            report.add(f"{exact_group} against vendor", case, Outcome(text, {"ratio": ratio}, (target,)))


class _EngineBench:
    """Loads an engine as a decode node does, and measures its steps. Each measurement leaves the engine idle."""

    def __init__(self, run: Run, shape: Shape, matmul: Matmul, limits: Limits) -> None:
        settings = NodeSettings(
            model=str(run.checkpoint(shape)),
            cache_dir=run.cache_dir,
            device="cuda",
            dtype="bfloat16",
            matmul=matmul,
            tuning_budget=run.tuning_budget_s,
            max_sequences=max(run.sizes.batch_sizes),
            chunk_tokens=run.sizes.prefill_tokens,
            shared_chunk_tokens=run.sizes.prefill_tokens,  # A batch then fills in a few steps.
        )
        spec = plan_worker("decode", resolve_device(settings), usable_cores(), available_bytes())
        self._node = build_engine("decode", spec, (), lambda text: None)
        self._engine = self._node.engine
        self._config = shape.config
        self._sizes = run.sizes
        self._limits = limits
        self._has_targets = shape == REAL.shapes[0] and matmul == "exact"
        self._prefill_seeds = itertools.count(max(run.sizes.batch_sizes))

    def self_test(self) -> Outcome:
        """Reports what the node found when it started."""
        return Outcome(f"{self._node.arithmetic_id}; exact: {self._node.exact}", {"exact": self._node.exact})

    def time_prefill(self) -> Outcome:
        """Times one new prompt, from its submission to its first token."""
        tokens = self._sizes.prefill_tokens
        prompts = [self._new_prompt() for _ in range(1 + self._sizes.rounds)]
        _, *times_s = (seconds(partial(self._prefill, sequence)) for sequence in prompts)
        step_s = median(times_s)

        workload = Workload(1, tokens, is_prefill=True)
        text, figures = self._against_roofline(step_s, workload)
        share = step_cost(self._config, workload).flop / step_s / self._limits.flop_per_s
        targets = (
            Target(f"{MATMUL_TARGET:.0%}", share >= MATMUL_TARGET),
            Target(f"{H100_PREFILL_TARGET:,} on an H100", tokens / step_s >= H100_PREFILL_TARGET),
        )
        text = f"{text}; {share:.0%} of the matmul rate"
        return Outcome(text, figures | {"matmul_share": share}, targets if self._has_targets else ())

    def time_decode(self, count: int) -> Outcome:
        """Times the steps of this many decoding sequences, with the host's part in them."""
        with self._decoding(count) as sequences:
            first_context = mean(len(sequence.tokens) for sequence in sequences)
            step_s = median(self._time_round(sequences) for _ in range(self._sizes.rounds))
            last_context = mean(len(sequence.tokens) for sequence in sequences)

        text, figures = self._against_roofline(step_s, Workload(count, round((first_context + last_context) / 2)))
        share = weight_bytes(self._config, count) / step_s / self._limits.bytes_per_s
        targets = (
            Target(f"{BANDWIDTH_TARGET:.0%}", share >= BANDWIDTH_TARGET),
            Target(f"{H100_DECODE_TARGET} on an H100", 1 / step_s >= H100_DECODE_TARGET),
        )
        text = f"{text}; weights at {share:.0%} of the bandwidth"
        return Outcome(text, figures | {"bandwidth_share": share}, targets if self._has_targets and count == 1 else ())

    def profile_prefill(self) -> Outcome:
        return _top_kernels(profile_kernels(partial(self._prefill, self._new_prompt()), 1))

    def profile_decode(self, count: int) -> Outcome:
        with self._decoding(count):
            return _top_kernels(profile_kernels(self._step, self._sizes.steps_in_a_round))

    def _against_roofline(self, step_s: float, workload: Workload) -> tuple[str, dict[str, float]]:
        roofline_s = self._limits.roofline_s(step_cost(self._config, workload))
        tokens_per_s = workload.rows / step_s
        text = f"{step_s * 1e3:.2f} ms; {tokens_per_s:,.0f} tokens/s; roofline {roofline_s * 1e3:.2f} ms"
        figures = {"step_ms": step_s * 1e3, "roofline_ms": roofline_s * 1e3, "tokens_per_s": tokens_per_s}
        return text, figures | {"context_tokens": workload.context}

    def _sequence(self, seed: int, prompt_tokens: int, max_tokens: int) -> Sequence:
        prompt = random.Random(seed).choices(range(self._config.vocab_size), k=prompt_tokens)
        params = SamplingParams(seed=seed, max_tokens=max_tokens)
        return Sequence(AttemptId(f"benchmark-{seed}", 0), prompt, prompt_tokens, params)

    def _new_prompt(self) -> Sequence:
        return self._sequence(next(self._prefill_seeds), self._sizes.prefill_tokens, max_tokens=1)

    def _prefill(self, sequence: Sequence) -> None:
        self._engine.submit(sequence)
        while sequence.finish is None:
            self._step()

    @contextlib.contextmanager
    def _decoding(self, count: int) -> Iterator[list[Sequence]]:
        """Yields this many sequences once all of them decode.

        They share no page, but each has the same prompt in every case, so the prefix cache saves most of the prefills.
        """
        sizes = self._sizes
        max_tokens = self._config.context - sizes.decode_context
        sequences = [self._sequence(seed, sizes.decode_context, max_tokens) for seed in range(count)]
        try:
            for sequence in sequences:
                self._engine.submit(sequence)
            for _ in range(_STEPS_IN_FLIGHT + _MAX_CHUNKS * count):
                if all(sequence.num_generated_tokens for sequence in sequences):
                    break
                self._step()
            self._require_running(sequences)
            for _ in range(_STEPS_IN_FLIGHT):
                self._step()
            yield sequences
            self._require_running(sequences)
        finally:
            for sequence in sequences:
                self._engine.abort(sequence)
            for _ in range(_STEPS_IN_FLIGHT):
                self._engine.step()

    def _require_running(self, sequences: list[Sequence]) -> None:
        """Raises RuntimeError unless every sequence decodes. A step of fewer would pass for a faster one."""
        num_running = sum(bool(sequence.pages and sequence.num_generated_tokens) for sequence in sequences)
        if num_running < len(sequences):
            raise RuntimeError(f"the KV pool holds only {num_running} of {len(sequences)} sequences on this GPU")

    def _time_round(self, sequences: list[Sequence]) -> float:
        """Runs a round of steps, and returns the time in which every sequence gained one token."""
        tokens_before = sum(len(sequence.tokens) for sequence in sequences)
        round_s = sum(seconds(self._step) for _ in range(self._sizes.steps_in_a_round))
        new_tokens = sum(len(sequence.tokens) for sequence in sequences) - tokens_before
        return round_s * len(sequences) / new_tokens

    def _step(self) -> None:
        for output in self._engine.step():
            if output.error:
                raise RuntimeError(output.error.detail)


def _top_kernels(kernels: list[KernelTime]) -> Outcome:
    if not kernels:
        raise RuntimeError("the profiler saw no kernel; CUPTI may be missing or not allowed here")
    kernels_ms = sum(kernel.time_us for kernel in kernels) / 1e3
    launches = sum(kernel.calls for kernel in kernels)
    text = f"{kernels_ms:.2f} ms in {launches:,.0f} kernels"
    return Outcome(text, {"kernels_ms": kernels_ms, "launches": launches}, kernels=tuple(kernels[:TOP_KERNELS]))

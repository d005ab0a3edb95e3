"""The tuner takes the fastest candidate among those that give the canonical kernel's bits."""

import itertools
from dataclasses import replace

import pytest
import torch

from pd.backends.base import ExpertWeights, Fp8Weight, TopKOutput
from pd.errors import DeviceLost
from tests.pd.backends.variants import FP8, GPU, INTERPRETER, on
from tests.support.engines import load_model, run, sequence

triton = pytest.importorskip("triton")

from pd.backends.cuda import gpu, linear, moe, workloads  # noqa: E402
from pd.backends.cuda.backend import CudaBackend  # noqa: E402
from pd.backends.cuda.choices import VENDOR, Candidate, TileConfig  # noqa: E402
from pd.backends.cuda.tuner import Timing, Tuner  # noqa: E402
from pd.backends.cuda.tuning_cache import TuningCache  # noqa: E402

INTERPRETED = on(INTERPRETER[1:])

GOOD = TileConfig(block_m=16, block_n=128, num_warps=4)
SLOWER = TileConfig(block_m=16, block_n=256, num_warps=4)
PLANTED = TileConfig(block_m=16, block_n=128, num_warps=8)
"""The `bench` fixture gives this tile a shorter step along K, and so another order of summation."""

DURATIONS_S = {PLANTED: 0.1, "vendor": 0.2, GOOD: 0.5, SLOWER: 0.8}
"""All other tiles, the canonical ones among them, take a second."""


class Bench:
    """Stands in for a card's timer, with a duration for each tile, and notes which tiles run."""

    card = "a card"

    def __init__(self, cache_dir):
        self.cache_dir = cache_dir
        self.durations_s = dict(DURATIONS_S)
        self.wrong_tiles = {PLANTED}
        self.launched = []
        self.timed = []
        self.progress = []

    def measure(self, call):
        result = call()
        self.timed.append(self.launched[-1])
        return Timing(self.durations_s.get(self.launched[-1], 1.0), result)

    def synchronize(self):
        """The interpreter has nothing to wait for."""

    def tune(self, forward, graph_batch_sizes=(), **options):
        """Returns a new backend that is tuned for `forward(ops)`."""
        ops = CudaBackend(torch.float16, torch.device("cpu"))
        cache = TuningCache(self.cache_dir, self.card)
        tuner = Tuner(ops, self, cache, self.progress.append, **{"budget_s": float("inf"), "num_ranks": 1} | options)
        self.timed.clear()
        tuner.tune(ops.choices.record(lambda: forward(ops)), graph_batch_sizes)
        return ops

    def tiles_of(self, forward, *arguments):
        self.launched.clear()
        forward(*arguments)
        return set(self.launched)


@pytest.fixture
def bench(variant, tmp_path, monkeypatch):
    bench = Bench(tmp_path)
    launch_options = linear.launch_options

    def planted_options(ops, tile, *operands):
        bench.launched.append(tile)
        options = launch_options(ops, tile, *operands)
        return options | {"BLOCK_K": options["BLOCK_K"] // 2} if tile in bench.wrong_tiles else options

    monkeypatch.setattr(linear, "launch_options", planted_options)
    monkeypatch.setattr(moe, "launch_options", planted_options)
    monkeypatch.setattr(workloads, "TILES", (SLOWER, PLANTED, GOOD))
    monkeypatch.setattr(workloads, "_MIN_RESULTS", 128)
    return bench


def randn(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(shape[-1]))


def matrix(ops, outputs=64, inputs=128, count=1):
    return ops.load_stack("", count, outputs, inputs, (randn(count, outputs, inputs) / 8).__getitem__)


def project(ops, num_tokens=1):
    return ops.linear(randn(num_tokens, 128), matrix(ops), randn(num_tokens, 64))


def swiglu(ops, num_tokens=1):
    return ops.swiglu_linear(randn(num_tokens, 128), matrix(ops), matrix(ops))


def batched(ops, num_tokens=1):
    return ops.batched_linear(randn(num_tokens, 256), matrix(ops, count=2))


def experts(ops, num_tokens=1):
    topk = TopKOutput(torch.tensor([[1, 0]], dtype=torch.int32).repeat(num_tokens, 1), randn(num_tokens, 2))
    stacks = 3 * [matrix(ops, 128, 128, count=2)]
    return ops.fused_moe(randn(num_tokens, 128), topk, ExpertWeights(0, *stacks))


def fp8_experts(ops):
    weight = Fp8Weight(randn(128, 128).to(FP8), randn(2, 1) / 8, (64, 128))
    topk = TopKOutput(torch.tensor([[1, 0]], dtype=torch.int32), randn(1, 2))
    return ops.fused_moe(randn(1, 128), topk, ExpertWeights(0, *3 * [ops.load_fp8_stack(2, lambda index: weight)]))


@INTERPRETED
@pytest.mark.parametrize("forward", [project, swiglu, batched])
def test_the_fastest_candidate_is_rejected_if_it_changes_bits(bench, ops, forward):
    tuned = bench.tune(forward)
    assert PLANTED in bench.launched
    assert bench.tiles_of(forward, tuned) == {GOOD}
    assert torch.equal(forward(tuned), forward(ops))


@INTERPRETED
def test_the_same_candidate_is_chosen_if_it_keeps_the_bits(bench):
    bench.wrong_tiles.clear()
    assert bench.tiles_of(project, bench.tune(project)) == {PLANTED}


@INTERPRETED
def test_an_expert_tile_is_rejected_though_rounding_hides_most_of_its_differences(bench, ops, monkeypatch):
    monkeypatch.setattr(workloads, "TILES", (PLANTED, GOOD))
    monkeypatch.setattr(workloads, "_MIN_FLIPS", 1)  # This is 32 trials, and the interpreter is slow.
    tuned = bench.tune(experts)
    assert bench.tiles_of(experts, tuned) == {GOOD}
    assert torch.equal(experts(tuned), experts(ops))


@INTERPRETED
def test_a_dense_tile_is_rejected_though_rounding_hides_most_of_its_differences(bench, ops, monkeypatch):
    def narrow(ops):
        return ops.linear(randn(1, 128).half(), matrix(ops, 256))

    monkeypatch.setattr(workloads, "TILES", (PLANTED, GOOD))
    monkeypatch.setattr(workloads, "_MIN_FLIPS", 1)  # This is 32 trials, and the interpreter is slow.
    assert narrow(ops).dtype is torch.float16
    assert bench.tiles_of(narrow, bench.tune(narrow)) == {GOOD}


@INTERPRETED
def test_fp8_experts_are_tuned(bench, ops, monkeypatch):
    monkeypatch.setattr(workloads, "TILES", (GOOD,))
    monkeypatch.setattr(workloads, "_MIN_FLIPS", 0)
    tuned = bench.tune(fp8_experts)
    assert bench.tiles_of(fp8_experts, tuned) == {GOOD}
    assert torch.equal(fp8_experts(tuned), fp8_experts(ops))


@INTERPRETED
def test_a_candidate_that_is_barely_faster_is_not_chosen(bench, ops):
    bench.durations_s = {GOOD: 0.99}
    assert bench.tiles_of(project, bench.tune(project)) == bench.tiles_of(project, ops)


@INTERPRETED
def test_a_candidate_that_changes_bits_only_while_it_is_timed_is_rejected(bench, monkeypatch):
    measure = bench.measure

    def measure_otherwise(call):
        duration_s, result = measure(call)
        return Timing(duration_s, result.nextafter(2 * result) if bench.timed[-1] == GOOD else result)

    monkeypatch.setattr(bench, "measure", measure_otherwise)
    assert bench.tiles_of(project, bench.tune(project)) == {SLOWER}


@INTERPRETED
def test_a_candidate_that_does_not_compile_is_dropped(bench, monkeypatch):
    broken = TileConfig(block_m=16, block_n=96, num_warps=4)  # A side must be a power of two.
    monkeypatch.setattr(workloads, "TILES", (broken, GOOD))
    bench.durations_s[broken] = 0.01
    tuned = bench.tune(project)
    assert broken in bench.launched
    assert bench.tiles_of(project, tuned) == {GOOD}


@pytest.fixture
def vendor(bench, monkeypatch):
    """Puts a library in the vendor's place that has the canonical order of summation, except for two tokens."""

    def mm(x, weight, *, out_dtype=None):
        bench.launched.append("vendor")
        step = 32 if x.shape[-2] == 2 else 64
        pairs = zip(x.double().split(step, dim=-1), weight.double().split(step, dim=-2), strict=True)
        return sum((columns @ rows).float() for columns, rows in pairs).to(out_dtype or x.dtype)

    monkeypatch.setattr(torch, "mm", mm)
    monkeypatch.setattr(torch, "bmm", mm)


@INTERPRETED
def test_the_vendors_library_serves_only_the_token_counts_at_which_it_passed(bench, ops, vendor):
    tuned = bench.tune(lambda ops: project(ops, 8), graph_batch_sizes=(6, 12))
    used = {count: bench.tiles_of(project, tuned, count) for count in range(1, 10)}
    assert [count for count in used if used[count] == {"vendor"}] == [1, 4, 6, 8]
    assert [count for count in used if used[count] == {GOOD}] == [2, 3, 5, 7]
    assert all(torch.equal(project(tuned, count), project(ops, count)) for count in used)


@INTERPRETED
def test_the_vendors_library_takes_only_an_input_that_lies_as_the_tuners_did(bench, ops, vendor):
    weight = matrix(ops)
    tuned = bench.tune(lambda ops: ops.linear(randn(4, 128), weight))
    assert bench.tiles_of(tuned.linear, randn(4, 128), weight) == {"vendor"}
    assert bench.tiles_of(tuned.linear, randn(5, 128)[1:], weight) == {GOOD}
    assert bench.tiles_of(tuned.linear, randn(4, 256)[:, :128], weight) == {GOOD}


@INTERPRETED
@pytest.mark.parametrize("fp32_output", [False, True])
def test_the_vendors_library_returns_the_dtype_of_the_canonical_kernel(ops, vendor, fp32_output):
    x = randn(3, 128).half()
    weight = replace(matrix(ops), fp32_output=fp32_output)
    torch.testing.assert_close(linear.linear_with(ops, x, weight, None, VENDOR), ops.linear(x, weight), atol=0, rtol=0)


@INTERPRETED
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_every_kind_of_candidate_adds_the_splits_in_the_canonical_order(ops, vendor, dtype):
    x = randn(40, 1152).to(dtype)
    residual = randn(40, 80)
    weight = matrix(ops, 80, 1152)
    assert linear.runs_splits_in_parallel(40, weight, GOOD)
    tma = TileConfig(block_m=32, block_n=64, num_warps=4, tma=True)
    for candidate in (VENDOR, Candidate(GOOD, parallel_splits=True), Candidate(GOOD), Candidate(tma)):
        assert torch.equal(linear.linear_with(ops, x, weight, residual, candidate), ops.linear(x, weight, residual))


@INTERPRETED
def test_tma_gives_the_canonical_bits_in_partial_tiles(ops):
    x = randn(40, 144)
    gate = matrix(ops, 80, 144)
    up = ops.load_matrix("", 80, 144, lambda: gate.data[0].flip(0))
    tma = Candidate(TileConfig(block_m=32, block_n=64, num_warps=4, tma=True))
    assert torch.equal(linear.unsplit_linear_with(ops, x, [gate, up], tma), ops.swiglu_linear(x, gate, up))


@INTERPRETED
def test_a_call_that_would_launch_an_unchecked_kernel_takes_the_canonical_one(bench, ops):
    tuned = bench.tune(project)
    x = randn(1, 128)
    residual = randn(1, 64)
    weight = matrix(ops)
    assert bench.tiles_of(tuned.linear, x, weight, residual) == {GOOD}

    canonical = bench.tiles_of(project, ops)
    assert bench.tiles_of(tuned.linear, x, weight) == canonical
    assert bench.tiles_of(tuned.linear, x.half(), weight, residual) == canonical
    assert bench.tiles_of(tuned.linear, x, weight, residual.half()) == canonical
    assert bench.tiles_of(tuned.linear, x, replace(weight, fp32_output=True), residual) == canonical
    assert bench.tiles_of(tuned.linear, randn(1, 144)[:, 1:129], weight, residual) == canonical
    assert bench.tiles_of(tuned.linear, x, weight, randn(1, 65)[:, :64]) == canonical


@INTERPRETED
def test_a_second_start_times_nothing(bench):
    bench.tune(project)
    assert bench.tiles_of(project, bench.tune(project)) == {GOOD}
    assert bench.timed == []


@INTERPRETED
def test_a_cached_choice_that_now_changes_bits_is_replaced(bench):
    bench.tune(project)
    bench.wrong_tiles.add(GOOD)
    assert bench.tiles_of(project, bench.tune(project)) == {SLOWER}


@INTERPRETED
@pytest.mark.parametrize("change", ["damage", "card", "triton"])
def test_a_damaged_or_foreign_cache_costs_another_search(bench, monkeypatch, change):
    bench.tune(project)
    if change == "damage":
        (path,) = (bench.cache_dir / "tuning").iterdir()
        path.write_bytes(path.read_bytes().replace(b"block_n=128", b"block_n=256"))
    elif change == "card":
        bench.card = "another card"
    else:
        monkeypatch.setattr(triton, "__version__", "3.9.9")
    assert bench.tiles_of(project, bench.tune(project)) == {GOOD}
    assert GOOD in bench.timed


@INTERPRETED
def test_a_cache_that_cannot_be_written_does_not_stop_tuning(bench):
    (bench.cache_dir / "tuning").touch()
    assert bench.tiles_of(project, bench.tune(project)) == {GOOD}


def two_layers(ops):
    project(ops)
    swiglu(ops)


@INTERPRETED
def test_tuning_stops_at_its_budget_and_the_next_start_goes_on(bench, ops):
    """The clock advances by a second for each call that is timed, and a shape takes three."""
    options = {"budget_s": 3, "now": lambda: len(bench.timed)}
    tuned = bench.tune(two_layers, **options)
    assert bench.progress == [
        "tuning matmul 1 of 2: linear 1x64x128",
        "tuning stopped after 3 s, and goes on at the next start",
    ]
    assert bench.tiles_of(project, tuned) == {GOOD}
    assert bench.tiles_of(swiglu, tuned) == bench.tiles_of(swiglu, ops)
    assert bench.tiles_of(two_layers, bench.tune(two_layers, **options)) == {GOOD}


def fail_once(monkeypatch, bench, error):
    """Makes the first candidate that is timed raise the error."""
    measure = bench.measure
    calls = itertools.count()

    def failing(call):
        if next(calls) == 1:
            raise error
        return measure(call)

    monkeypatch.setattr(bench, "measure", failing)


@INTERPRETED
def test_a_lack_of_memory_skips_one_shape_for_one_start(bench, ops, monkeypatch):
    fail_once(monkeypatch, bench, torch.OutOfMemoryError())
    tuned = bench.tune(two_layers)
    assert bench.tiles_of(project, tuned) == bench.tiles_of(project, ops)
    assert bench.tiles_of(swiglu, tuned) == {GOOD}
    assert bench.tiles_of(project, bench.tune(two_layers)) == {GOOD}


@INTERPRETED
def test_a_candidate_that_breaks_the_device_fails_only_one_start(bench, ops, monkeypatch):
    def synchronize():
        raise DeviceLost("cuda:0 has failed")

    fail_once(monkeypatch, bench, RuntimeError("an illegal instruction"))
    monkeypatch.setattr(bench, "synchronize", synchronize)
    with pytest.raises(DeviceLost, match="while linear 1x64x128 was tuned; start again"):
        bench.tune(project)
    assert bench.tiles_of(project, bench.tune(project)) == bench.tiles_of(project, ops)


@INTERPRETED
def test_a_node_tunes_before_its_self_test_and_never_afterwards(bench, tiny, monkeypatch):
    """The self-test is replaced by a forward pass, since it is slow under the interpreter."""
    settings = {"device": "cuda", "dtype": "float32", "kv_tokens": 64, "max_sequences": 1, "chunk_tokens": 1}
    settings |= {"shared_chunk_tokens": 1, "cache_dir": bench.cache_dir}
    in_self_test = []

    def check_rank(worker, report):
        in_self_test.append((bench.tiles_of(worker.executor.run_eagerly), len(bench.timed)))
        return True

    monkeypatch.setattr("pd.node.loading.check_rank", check_rank)
    monkeypatch.setattr("pd.node.loading.check_model", lambda *arguments: True)
    monkeypatch.setattr("pd.worker.worker.Worker.warm_up", lambda *arguments: None)
    monkeypatch.setattr(workloads, "TILES", (PLANTED, GOOD))
    untuned = run(load_model(tiny, **settings).engine, [sequence([5, 6], 2, top_logprobs=2)])
    monkeypatch.setattr(gpu.TritonDevice, "timer", bench)
    tuned = run(load_model(tiny, **settings).engine, [sequence([5, 6], 2, top_logprobs=2)])

    assert tuned == untuned
    (untuned_tiles, _), (tuned_tiles, num_timed) = in_self_test
    assert GOOD not in untuned_tiles
    assert tuned_tiles == {GOOD}
    assert len(bench.timed) == num_timed

    load_model(tiny, tuning_budget=0, **settings)
    switched_off_tiles, _ = in_self_test[-1]
    assert switched_off_tiles == untuned_tiles


@on(GPU[:1])
def test_on_a_gpu_tuning_changes_no_bit_at_any_token_count(variant, tmp_path, caplog):
    device = torch.device("cuda", 0)
    canonical, tuned = (CudaBackend(variant.dtype, device) for _ in range(2))
    weight = matrix(tuned, 4096, 4096)
    x = randn(600, 4096).to(device, variant.dtype)

    def forward(ops, count):
        return torch.cat([ops.linear(x[:count], weight), ops.swiglu_linear(x[:count], weight, weight)])

    timer = gpu.GraphTimer(device)
    tuner = Tuner(tuned, timer, TuningCache(tmp_path, timer.card), print, budget_s=120, num_ranks=1)
    tuner.tune(tuned.choices.record(lambda: forward(tuned, 600)), gpu.GpuDevice.graph_batch_sizes)
    assert caplog.messages == []
    assert all(torch.equal(forward(tuned, count), forward(canonical, count)) for count in range(1, 601))

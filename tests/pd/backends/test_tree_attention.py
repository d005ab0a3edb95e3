"""Trees of draft tokens on every backend: against a dense mask of ancestors, and against each path as a sequence."""

import math
from functools import cached_property

import pytest
import torch
from torch.testing import assert_close

from pd.core.batch import ScheduledSequence
from tests.pd.backends.test_deltanet import CASES
from tests.pd.backends.variants import CPU, GPU, INTERPRETER, ONE_OF_EACH, REFERENCE, on
from tests.support.batches import PAGE, activations
from tests.support.trees import batch_of, random_forest

NARROW_CPU = [pytest.param(*each.values, id=each.id, marks=pytest.mark.models) for each in CPU[1:]]  # slow to compile
EVERY_VARIANT = [*REFERENCE, CPU[0], *NARROW_CPU, *INTERPRETER, *GPU]
ROOTS = 0, 13, 61, 127  # Their trees cross a page's boundary, and that of a block of 64 keys.
FEW_ROOTS = 13, 61

pytestmark = pytest.mark.usefixtures("one_torch_thread")


@pytest.fixture
def one_torch_thread():
    """On a busy machine, torch's threads wait for each other longer than these small tensors take."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture(autouse=True)
def programs_backwards(variant, monkeypatch):
    """A GPU runs programs in any order. The interpreter's own would hide a branch that does not wait for its parent."""
    if variant.device == "cpu":
        from triton.runtime.interpreter import interpreter_builder as builder

        def backwards(*program):
            builder.grid_idx = tuple(side - 1 - index for side, index in zip(builder.grid_dim, program, strict=True))

        monkeypatch.setattr(builder, "set_grid_idx", backwards)


class TreeCache:
    """A cache with each tree's past in it, and NaN elsewhere. The rows' own cells are still to be stored."""

    def __init__(self, forest, heads, size, dtype):
        self.forest = forest
        self.new = torch.randn(len(forest.paths), heads, size).to(dtype).float()
        self.past = torch.randn(max(ROOTS), heads, size).to(dtype).float()
        self.empty = torch.full((forest.pages + max(ROOTS) // PAGE + 3, heads, PAGE, size), math.nan).to(dtype)

    def filled(self, ops, chains, rows):
        cache = self.empty.clone()
        batch = batch_of(chains)
        for root_chain in (chain for chain in chains if chain.parent < 0):
            positions = torch.arange(root_chain.start)
            cells = torch.tensor(root_chain.pages)[positions // PAGE], slice(None), positions % PAGE
            cache[cells] = self.past[: root_chain.start].to(cache.dtype)
        ops.store_kv(self.new[rows].flatten(1), cache, batch)
        ops.copy_branch_kv(cache, batch)
        return cache

    @cached_property
    def dense(self):
        """[heads, the past and then all rows, size]"""
        return torch.cat([self.past, self.new]).transpose(0, 1)


def dense_mask(forest):
    mask = torch.zeros(len(forest.paths), max(ROOTS) + len(forest.paths), dtype=torch.bool)
    for row, (path, root_chain) in enumerate(zip(forest.paths, forest.root_chains, strict=True)):
        mask[row, : root_chain.start] = True
        mask[row, [max(ROOTS) + ancestor for ancestor in path]] = True
    return mask


def to_leaves(forest):
    """Returns each path that ends in a leaf, with its root chain. Every row is on one."""
    inner = {row for path in forest.paths for row in path[:-1]}
    return [(path, forest.root_chains[path[0]]) for path in forest.paths if path[-1] not in inner]


def assert_same(ops, ours, theirs):
    assert torch.equal(ours, theirs) if ops.exact else torch.allclose(ours, theirs, atol=1e-5)


def run_tree_and_paths(ops, forest, planes, operation):
    """Returns the tree's results, which must be those of its paths."""

    def run(chains, rows):
        return operation(rows, tuple(plane.filled(ops, chains, rows) for plane in planes), batch_of(chains))

    results = run(forest.chains, slice(None))
    for path, root_chain in to_leaves(forest):
        pages = list(range((root_chain.start + len(path) - 1) // PAGE + 1))
        assert_same(
            ops,
            results[path],
            run([ScheduledSequence([0] * len(path), root_chain.start, pages, root_chain.states)], path),
        )
    return results


@pytest.fixture
def forest(variant):
    return random_forest(*variant.afford((ROOTS, 9, 5), interpreted=(FEW_ROOTS, 4, 3)))


@on(EVERY_VARIANT)
def test_a_branch_gets_its_ancestors_kv_and_nothing_else_is_written(ops, cache_dtype):
    forest = random_forest(ROOTS, 12, 7, seed=1)
    plane = TreeCache(forest, 2, 48, cache_dtype)
    expected = plane.empty.float()
    for row, seq in enumerate(batch_of(forest.chains).seq_ids):
        cells = torch.cat([plane.past[: forest.root_chains[row].start], plane.new[forest.paths[row]]])
        positions = torch.arange(len(cells))
        expected[torch.tensor(forest.chains[seq].pages)[positions // PAGE], :, positions % PAGE] = cells

    assert_close(plane.filled(ops, forest.chains, slice(None)).float(), expected, atol=0, rtol=0, equal_nan=True)


@on(EVERY_VARIANT)
def test_attention_sees_a_tokens_ancestors_alone(ops, variant, cache_dtype, forest):
    keys, values = planes = [TreeCache(forest, 2, 64, cache_dtype) for _ in range(2)]
    queries = torch.randn(len(forest.paths), 2, 3, 64)
    results = run_tree_and_paths(
        ops, forest, planes, lambda rows, caches, batch: ops.paged_attention(queries[rows].flatten(1), *caches, batch)
    )

    scores = torch.einsum("rhgd,hkd->hgrk", queries, keys.dense) / math.sqrt(64)
    weights = scores.masked_fill(~dense_mask(forest), -math.inf).softmax(-1)
    expected = torch.einsum("hgrk,hkd->rhgd", weights, values.dense).flatten(1)
    assert_close(results, expected, atol=2e-5 + variant.rounding, rtol=1e-4)


@on(EVERY_VARIANT)
@pytest.mark.parametrize("count", [None, 14])
def test_mla_and_the_indexer_see_a_tokens_ancestors_alone(ops, variant, cache_dtype, forest, count):
    latents, rotary_keys, index = planes = [TreeCache(forest, 1, size, cache_dtype) for size in (32, 32, 16)]
    q_latent, q_rope = torch.randn(2, len(forest.paths), 4, 32)
    index_queries, weights = activations(len(q_latent), 16 * 16), torch.randn(len(q_latent), 16)

    def attend(rows, caches, batch):
        topk_indices = count and ops.indexer_topk(index_queries[rows], weights[rows], caches[2], batch, count)
        return ops.mla_attention(
            (q_latent[rows].flatten(1), q_rope[rows].flatten(1)), caches[:2], batch, 0.2, topk_indices
        )

    results = run_tree_and_paths(ops, forest, planes, attend)
    mask = dense_mask(forest)

    if count:
        index_scores = torch.einsum("rh,rhk->rk", weights, (index_queries.view(-1, 16, 16) @ index.dense[0].T).relu())
        best = index_scores.masked_fill(~mask, -math.inf).topk(count).indices
        mask &= torch.zeros_like(mask).scatter(1, best, True)
    scores = (q_latent @ latents.dense[0].T + q_rope @ rotary_keys.dense[0].T) * 0.2
    expected = scores.masked_fill(~mask[:, None], -math.inf).softmax(-1) @ latents.dense[0]
    assert_close(results, expected.flatten(1), atol=2e-5 + variant.rounding, rtol=1e-4)


@on([REFERENCE[0], *ONE_OF_EACH])
@pytest.mark.parametrize(("make", "sizes"), CASES)
def test_each_branch_goes_on_from_its_parents_state(ops, reference, variant, make, sizes):
    shape, operation = make(*sizes)
    forest = random_forest(*variant.afford((ROOTS, 20, 1), interpreted=((0, 13), 4, 1)))
    before = torch.full((forest.slots, *shape), math.nan)
    for old in {root_chain.states[0] for root_chain in forest.root_chains} - {-1}:
        before[old] = torch.randn(shape)
    after = before.clone()
    results = operation(ops, slice(len(forest.paths)), after, batch_of(forest.chains))

    for path, root_chain in to_leaves(forest):
        new = forest.chains[path[-1]].states[1]
        ours, theirs = before.clone(), before.clone()
        alone = batch_of([ScheduledSequence([0] * len(path), root_chain.start, [0], (root_chain.states[0], new))])
        assert_same(ops, results[path], operation(ops, path, ours, alone))
        assert_same(ops, after[new], ours[new])
        assert_close(results[path], operation(reference, path, theirs, alone))

    unwritten = sorted(set(range(forest.slots)) - {chain.states[1] for chain in forest.chains})
    assert_close(after[unwritten], before[unwritten], atol=0, rtol=0, equal_nan=True)

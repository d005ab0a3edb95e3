"""The GPU nodes' self-test, run on the CPU: it finds a fault in any operation, and raises no false alarm."""

import inspect
from types import SimpleNamespace

import pytest
import torch

from pd.backends.base import Backend, Batch, TopKOutput
from pd.errors import StartupError
from pd.self_test.cases import CASES
from pd.self_test.operations import check_call, check_operations, model_calls
from pd.self_test.probe import BatchInvarianceProbe
from tests.support.engines import load_bare
from tests.support.families import FAMILIES

NOT_ARITHMETIC = {"progress", "load_floats", "load_stack", "load_matrix", "load_fp8_stack", "capture", "host_callback"}


def load(model, **settings):
    """Loads a node, and returns what the self-test takes from it."""
    builder = load_bare(model, **settings)
    worker = builder.worker
    return SimpleNamespace(
        device=worker.device,
        executor=worker.executor,
        dtype=getattr(torch, worker.plan.dtype),
        limits=worker.limits,
        probe=BatchInvarianceProbe(
            builder.executor, worker.device, worker.plan, worker.limits, worker.config.vocab_size
        ),
    )


def test_every_operation_of_a_backend_has_a_case():
    methods = {name for name, _ in inspect.getmembers(Backend, inspect.isfunction) if not name.startswith("_")}
    assert set(CASES) == methods - NOT_ARITHMETIC


def spoil(operation):
    """Returns the operation with one wrong number in its result, or in the logits or the cache that it changes."""

    def spoiled(ops, *arguments):
        result = operation(ops, *arguments)
        if operation.__name__ in ("apply_penalties", "apply_token_bitmask"):
            logits = arguments[0]
            logits[-1, logits[-1].argmax()] += 1
        elif result is None:
            [cache] = [each for each in arguments if isinstance(each, torch.Tensor) and each.dim() == 4]
            cache[:, 0, -1, 0] += 1
        elif isinstance(result, list):
            result[-1] = None
        else:
            values = result.expert_ids if isinstance(result, TopKOutput) else result
            values[-1, 0] += 1
        return result

    return spoiled


@pytest.mark.parametrize("family", ["qwen3_5_moe_text", "deepseek_v32"])
def test_one_wrong_number_in_any_operation_is_found(family_model, family, monkeypatch):
    node = load(family_model(family), backend="reference", dtype="bfloat16", chunk_tokens=8, max_sequences=2)
    calls = model_calls(node.device, node.executor)
    kind = type(node.device.ops)
    faulty = type("Faulty", (kind,), {})
    node.device.ops.__class__ = faulty
    for call in calls:
        assert check_call(call, node.device, node.dtype, node.limits).error < 0.01, str(call)
        with monkeypatch.context() as patch:
            patch.setattr(faulty, call.operation, spoil(getattr(kind, call.operation)))
            assert check_call(call, node.device, node.dtype, node.limits).error > 1, str(call)

    mixers = {
        "qwen3_5_moe_text": {"paged_attention", "causal_conv1d", "gated_delta_rule"},
        "deepseek_v32": {"mla_attention", "indexer_topk"},
    }
    sampling = {"apply_penalties", "apply_token_bitmask", "sample"}
    assert {call.operation for call in calls} >= {"embed", "moe_topk", "fused_moe", *sampling, *mixers[family]}


@pytest.mark.parametrize("is_prefill", [False, True], ids=["decode", "prefill"])
@pytest.mark.parametrize(
    ("family", "name"), [("qwen3_5_moe_text", "gated_delta_rule"), ("deepseek_v3", "dense_mla_attention")]
)
def test_a_fault_in_only_one_of_two_formulas_is_found(family_model, family, name, is_prefill):
    node = load(family_model(family), backend="reference", dtype="bfloat16", chunk_tokens=8, max_sequences=2)
    [call] = [each for each in model_calls(node.device, node.executor) if each.operation == name]
    kind = type(node.device.ops)

    def spoiled(ops, *arguments):
        [batch] = [each for each in arguments if isinstance(each, Batch)]
        result = getattr(kind, name)(ops, *arguments)
        result[(batch.positions < batch.prefill_ends[batch.seq_ids]) == is_prefill, 0] += 1
        return result

    assert check_call(call, node.device, node.dtype, node.limits).error < 0.01
    node.device.ops.__class__ = type("Faulty", (kind,), {name: spoiled})
    assert check_call(call, node.device, node.dtype, node.limits).error > 1


def test_a_result_that_is_nan_is_wrong(tiny):
    node = load(tiny, backend="reference")
    faulty = type(
        "Faulty", (type(node.device.ops),), {"paged_attention": lambda ops, queries, *rest: queries * torch.nan}
    )
    node.device.ops.__class__ = faulty
    with pytest.raises(StartupError, match=r"the self-test failed: paged_attention\(queries 192, keys 2x16x32"):
        check_operations(node.device, node.executor, node.dtype, node.limits)


def test_a_graph_whose_bits_differ_from_an_eager_pass_is_found(tiny, monkeypatch):
    def capture(device, function, max_rows):
        replay = device.ops.capture(function, max_rows)
        return lambda rows: replay(rows) * (1 + 2**-22) if rows in device.graph_batch_sizes else replay(rows)

    monkeypatch.setattr("pd.backends.device.Device.graph_batch_sizes", (1, 4, 32, 160))
    settings = {"dtype": "float32", "chunk_tokens": 200, "max_sequences": 4}
    assert load(tiny, **settings).probe.differences() == []

    monkeypatch.setattr("pd.backends.device.Device.capture", capture)
    assert load(tiny, **settings).probe.differences() == [
        "a prompt's logits have other bits in a batch of 204 tokens (eager) than alone (a graph)"
    ]


@pytest.mark.models
@pytest.mark.parametrize("kv_cache_dtype", ["auto", "fp8"])
@pytest.mark.parametrize("family", FAMILIES)
def test_the_cpu_kernels_pass_in_bfloat16_with_a_wide_margin(family_model, family, kv_cache_dtype):
    node = load(family_model(family), dtype="bfloat16", kv_cache_dtype=kv_cache_dtype, chunk_tokens=600)
    for call in model_calls(node.device, node.executor):
        error, difference = check_call(call, node.device, node.dtype, node.limits)
        assert error < 0.1, str(call)
        assert difference is None
    assert node.probe.differences() == []

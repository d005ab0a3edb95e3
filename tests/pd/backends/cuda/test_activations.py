"""The cuda backend keeps activations in the served dtype, rounds each result once, and never casts in between."""

from dataclasses import replace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from pd.backends.base import Batch, QKNorm
from pd.models.loader import WeightLoader
from pd.models.parallel import TPGroup
from pd.models.registry import parse_config
from pd.self_test.cases import CASES
from pd.self_test.tracing import trace_calls
from tests.pd.backends.test_moe import experts_of, topk_among
from tests.pd.backends.variants import GPU, INTERPRETER, assert_close_once_rounded, on
from tests.support.batches import PAGE, ragged
from tests.support.published import PUBLISHED

pytest.importorskip("triton")

from pd.backends.cuda.backend import CudaBackend
from tests.pd.backends.cuda.compiler import LAYERS, META, Fp8Weights, cache_of

HALF_DTYPES = on([INTERPRETER[1], GPU[0]])
MATMUL_ERROR = {"atol": 1e-4, "rtol": 1e-4}


def narrow(ops, rows, width):
    """Returns activations in the backend's dtype, as columns of a wider tensor."""
    return torch.randn(rows, width + 16).to(ops.activation_dtype)[:, 16:]


def matrices(ops, reference, outputs, inputs, count=1, **options):
    weights = torch.randn(count, outputs, inputs) / inputs**0.5
    return [each.load_stack("", count, outputs, inputs, weights.__getitem__, **options) for each in (ops, reference)]


@HALF_DTYPES
def test_norms_gates_and_rope_round_their_results_once(ops, reference, variant):
    x, gate = (narrow(ops, 19, 96) for _ in range(2))
    weight, bias = torch.randn(2, 96)
    cos_sin = reference.rope_cos_sin(torch.arange(19), torch.rand(12))
    calls = {
        "rms_norm": (x, weight[:32], 1e-5),
        "add_rms_norm": (x, torch.randn(19, 96), weight, 1e-5),
        "layer_norm": (x, weight, bias, 1e-5),
        "sigmoid_gate": (x, gate[:, :1].float()),
        "silu_gate": (x, gate),
        "apply_rope": (x, cos_sin, 48),
    }
    for name, arguments in calls.items():
        widened = [each.to(torch.float32, copy=True) if torch.is_tensor(each) else each for each in arguments]
        found = getattr(ops, name)(*arguments)
        assert found.dtype is variant.dtype, name
        assert_close_once_rounded(found, getattr(reference, name)(*widened))


@HALF_DTYPES
def test_the_residual_keeps_what_the_served_dtype_would_lose(ops):
    residual = torch.full((2, 16), 4096.0)
    ops.add_rms_norm(torch.full((2, 16), 0.25).to(ops.activation_dtype), residual, torch.ones(16), 1e-5)
    assert residual.unique().tolist() == [4096.25]


@HALF_DTYPES
def test_queries_and_keys_are_rounded_only_after_their_norm_and_rope(ops, reference, variant):
    batch = ragged((0, 17), (30, 31))
    keys, values, queries = narrow(ops, 18, 4 * 48).split([48, 48, 96], dim=1)
    others = QKNorm(torch.randn(48), torch.randn(48), 1e-5), reference.rope_cos_sin(batch.positions, torch.rand(24))
    theirs = torch.ones(2, batch.page_table.numel(), 1, PAGE, 48)
    ours = theirs.to(variant.dtype)

    found = ops.rope_and_store_kv(queries, (keys, values), ours.unbind(), *others, batch)
    new_kv = keys.float(), values.float()
    expected = reference.rope_and_store_kv(queries.float(), new_kv, theirs.unbind(), *others, batch)
    assert found.dtype is variant.dtype
    assert_close_once_rounded(found, expected)
    assert_close_once_rounded(ours, theirs)


@HALF_DTYPES
def test_a_split_matmul_rounds_its_sum_once_in_any_batch(ops, reference, variant, monkeypatch):
    monkeypatch.setattr("pd.backends.cuda.linear._PROGRAMS_TO_FILL_GPU", 2)  # 65 tokens then run the splits in turn.
    x = narrow(ops, 65, 1024)
    bias = torch.randn(48).expand(65, -1)
    ours, theirs = matrices(ops, reference, 48, 1024)
    together = ops.linear(x, ours, bias)
    assert together.dtype is variant.dtype
    assert_close_once_rounded(together, reference.linear(x.float(), theirs, bias), **MATMUL_ERROR)
    for rows in (1, 17):
        assert torch.equal(ops.linear(x[-rows:], ours, bias[-rows:]), together[-rows:])


@HALF_DTYPES
def test_swiglu_and_each_heads_matrix_round_their_results_once(ops, reference, variant):
    x = narrow(ops, 17, 96)
    gates, ups = (matrices(ops, reference, 48, 96) for _ in range(2))
    heads = matrices(ops, reference, 48, 32, count=3)
    gated = ops.swiglu_linear(x, gates[0], ups[0])
    by_head = ops.batched_linear(x, heads[0])
    assert gated.dtype is by_head.dtype is variant.dtype
    assert_close_once_rounded(gated, reference.swiglu_linear(x.float(), gates[1], ups[1]), **MATMUL_ERROR)
    assert_close_once_rounded(by_head, reference.batched_linear(x.float(), heads[1]), **MATMUL_ERROR)


@HALF_DTYPES
@pytest.mark.parametrize("keep_fp32", [False, True])
def test_logits_are_not_rounded(ops, reference, keep_fp32):
    x = narrow(ops, 3, 64)
    ours, theirs = matrices(ops, reference, 48, 64, keep_fp32=keep_fp32)
    found = ops.linear(x, replace(ours, fp32_output=not keep_fp32))
    torch.testing.assert_close(found, reference.linear(x.float(), theirs))


@HALF_DTYPES
def test_experts_add_a_shared_experts_narrow_result(ops, reference, variant):
    x, shared = (narrow(ops, 5, 64) for _ in range(2))
    topk = topk_among([0, 1, 2, 3], 5)
    found = ops.fused_moe(x, topk, experts_of(ops, 0, 3), shared)
    expected = reference.fused_moe(x.float(), topk, experts_of(reference, 0, 3), shared.float())
    assert found.dtype is variant.dtype
    assert_close_once_rounded(found, expected, atol=variant.rounding, rtol=0)


class TorchKernels(TorchDispatchMode):
    """Lists the operations of torch that read floats, and so would be a cast, a copy or arithmetic on a GPU."""

    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, operation, types, arguments=(), named=None):
        reads_floats = any(torch.is_tensor(each) and each.is_floating_point() for each in tree_leaves(arguments))
        if reads_floats and not operation.is_view and "empty" not in operation.name():
            self.names.append(operation.name())
        return operation(*arguments, **named or {})


def meta_batch(rows, sequences=4):
    def ints(*shape):
        return torch.empty(shape, dtype=torch.int32, device=META)

    by_token = {name: ints(rows) for name in ("tokens", "positions", "seq_ids", "rope_positions")}
    by_sequence = {"state_slots": ints(sequences, 2), "page_table": ints(sequences, 256)}
    return Batch(query_start_loc=ints(sequences + 1), prefill_ends=ints(sequences), **by_token, **by_sequence)


@pytest.fixture(params=PUBLISHED)
def model_step(request, monkeypatch):
    """Returns a backend that launches nothing, and a step of a published model, with its MTP layer if it has one."""
    ops = CudaBackend(torch.bfloat16, META)
    monkeypatch.setattr("triton.runtime.jit.KernelInterface.__getitem__", lambda *_: lambda *arguments, **named: None)
    fields = PUBLISHED[request.param].fields | {"num_hidden_layers": LAYERS}
    with_mtp = request.param.startswith(("DeepSeek", "GLM", "Qwen3.5"))
    config = parse_config(fields | {"num_nextn_predict_layers": 1, "mtp_num_hidden_layers": 1} if with_mtp else fields)
    model = config.build(WeightLoader(Fp8Weights(config.quantization_config), ops, TPGroup()), with_mtp=with_mtp)
    cache = cache_of(config, "bfloat16")

    def step(rows):
        batch = meta_batch(rows)
        assert model.forward(batch, cache, kv_only=True).dtype is torch.bfloat16
        hidden_states = model.forward(batch, cache)
        if with_mtp:
            hidden_states = model.forward_mtp(batch, lambda name, layer: cache(name[4:], layer), hidden_states)
        assert hidden_states.dtype is torch.bfloat16
        assert model.compute_logits(hidden_states).dtype is torch.float32

    return ops, step


@pytest.mark.triton
def test_a_forward_pass_launches_no_cast_and_no_copy(model_step):
    _, step = model_step
    with TorchKernels() as kernels:
        for rows in (1, 64, 2048):
            step(rows)
    assert kernels.names == []


@pytest.mark.triton
def test_a_cast_would_be_noticed():
    with TorchKernels() as kernels:
        torch.empty(2, 16, device=META)[:, :8].bfloat16()
    assert kernels.names == ["aten::_to_copy"]


@pytest.mark.triton
def test_only_the_residual_and_a_few_narrow_inputs_are_float32(model_step):
    """The first norm's `x` is the embedding, which starts the residual."""
    float32 = {
        "rms_norm": {"x", "weight"},
        "add_rms_norm": {"residual", "weight"},
        "layer_norm": {"weight", "bias"},
        "linear": {"residual"},
        "sigmoid_gate": {"gate"},
        "moe_topk": {"logits", "bias"},
        "rope_cos_sin": {"frequencies"},
        "apply_rope": {"cos_sin"},
        "rope_and_store_kv": {"cos_sin"},
        "indexer_topk": {"weights"},
        "causal_conv1d": {"weight", "states"},
        "gated_delta_rule": {"ab", "decay", "states"},
    }
    ops, step = model_step
    for operation, arguments in trace_calls(ops, CASES, lambda: step(64)):
        dtypes = {name: value.dtype for name, value in arguments.items() if torch.is_tensor(value)}
        wide = {name for name, dtype in dtypes.items() if dtype is torch.float32}
        assert wide <= float32.get(operation, set()), operation
        assert wide >= dtypes.keys() & {"logits", "cos_sin", "ab"}, operation
        assert operation != "add_rms_norm" or "residual" in wide

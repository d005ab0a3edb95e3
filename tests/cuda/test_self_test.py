"""The start-up self-test on the cuda backend: under Triton's interpreter, or on a GPU."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

from pd.errors import StartupError
from tests.cuda.test_generation import SMALLEST
from tests.support.engines import load_model
from tests.support.families import FAMILIES, edit_config, read_tensors, to_fp8, write_tensors
from tests.support.mtp import save_with_mtp
from tests.support.processes import PD, fetch, flags, serve

pytestmark = [pytest.mark.triton, pytest.mark.filterwarnings("ignore::RuntimeWarning")]


@pytest.fixture(autouse=True)
def self_test(monkeypatch):
    """Keeps the self-test on, and skips the warm-up under the interpreter, where it is slow and compiles nothing."""
    if os.environ.get("TRITON_INTERPRET") == "1":
        monkeypatch.setattr("pd.worker.worker.Worker.warm_up", lambda *arguments: None)


@pytest.fixture
def faults():
    from tests.cuda import faulty_kernels  # It needs Triton, which the other suites do without.

    return faulty_kernels


def warnings_of(caplog):
    return [message for message in caplog.messages if message.startswith("self-test")]


def with_fp8_weights(model, directory):
    copy = shutil.copytree(model, directory / "fp8")
    write_tensors(copy, to_fp8(read_tensors(copy), 16, 32)[0])
    edit_config(copy, quantization_config={"quant_method": "fp8", "weight_block_size": [16, 32]})
    return copy


@pytest.mark.gpu
@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_passes_and_leaves_the_pool_free(family_model, family, tmp_path, caplog):
    """The interpreter truncates to bfloat16, so its errors are larger than those of a GPU, which rounds."""
    model = with_fp8_weights(family_model(family), tmp_path) if family == "qwen3_moe" else family_model(family)
    kv_cache_dtype = "fp8" if family in ("qwen3", "deepseek_v32") else "auto"
    loaded = load_model(model, kv_cache_dtype=kv_cache_dtype, **SMALLEST | {"dtype": "bfloat16"})
    assert warnings_of(caplog) == []
    assert "exact" in loaded.capabilities
    assert (loaded.engine.pool.held, loaded.engine.pool.known_hashes()) == (0, ())


@pytest.mark.gpu
def test_a_node_that_speculates_passes(tmp_path):
    model = save_with_mtp("deepseek_v3", tmp_path)
    assert load_model(model, speculate="mtp", draft_tokens=2, **SMALLEST | {"chunk_tokens": 2}).exact


@pytest.mark.gpu
def test_the_vendors_matmul_passes_without_a_warning_and_is_not_exact(tiny, caplog):
    assert not load_model(tiny, matmul="vendor", **SMALLEST | {"dtype": "bfloat16"}).exact
    assert warnings_of(caplog) == []


@pytest.mark.parametrize(("fault", "operation"), [("wrong_norm", "rms_norm"), ("wrong_activation", "swiglu_linear")])
def test_a_wrong_kernel_stops_start_up_and_is_named(tiny, faults, monkeypatch, fault, operation):
    getattr(faults, fault)(monkeypatch.setattr)
    with pytest.raises(StartupError, match=rf"the self-test failed: {operation}\(.* gives wrong results"):
        load_model(tiny, **SMALLEST)


def test_a_kernel_that_is_wrong_only_in_the_models_dtype_is_found(tiny, faults, monkeypatch):
    faults.wrong_load_of_16_bits(monkeypatch.setattr)
    with pytest.raises(StartupError, match=r"the self-test failed: add_rms_norm\(.* gives wrong results"):
        load_model(tiny, **SMALLEST | {"dtype": "bfloat16"})


def test_another_order_of_summation_is_found_though_the_results_are_rounded(tiny, faults, monkeypatch, caplog):
    faults.other_order_for_small_batches(monkeypatch.setattr)
    assert "exact" not in load_model(tiny, **SMALLEST | {"dtype": "bfloat16"}).capabilities
    assert "linear(x 96, weight" in "\n".join(warnings_of(caplog))


def test_another_order_of_summation_is_found_in_the_operation_and_in_the_probe(tiny, faults, monkeypatch, caplog):
    faults.other_order_for_small_batches(monkeypatch.setattr)
    loaded = load_model(tiny, **SMALLEST | {"chunk_tokens": 18})
    assert "exact" not in loaded.capabilities
    warnings = "\n".join(warnings_of(caplog))
    assert "linear(x 96, weight" in warnings
    assert "a prompt's logits have other bits in a batch of 20 tokens (eager) than alone" in warnings
    assert "exact: false" in warnings


def test_a_sampler_whose_bits_depend_on_the_batch_is_not_exact(tiny, faults, monkeypatch, caplog):
    faults.other_logits_for_batched_sampling(monkeypatch.setattr)
    assert "exact" not in load_model(tiny, **SMALLEST).capabilities
    assert any("sample" in warning for warning in warnings_of(caplog))


def plant_on_rank_1(monkeypatch, fault):
    here = Path(__file__).parent
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(here / "hooks"), str(here.parents[1])]))
    monkeypatch.setenv("PLANTED_ON_RANK_1", fault)


def test_a_wrong_kernel_on_another_rank_stops_the_cluster(tiny, monkeypatch):
    plant_on_rank_1(monkeypatch, "wrong_norm")
    command = [PD, "serve", tiny, *flags(SMALLEST | {"port": 0, "decode_tp": 2})]
    result = subprocess.run(command, capture_output=True, text=True, timeout=240)
    assert result.returncode != 0
    assert "the self-test failed: rms_norm(" in result.stderr
    assert "Traceback" not in result.stderr


def test_another_order_on_another_rank_shows_in_the_clusters_capabilities(tiny, monkeypatch):
    """Both nodes have two ranks, so they have one arithmetic id."""
    plant_on_rank_1(monkeypatch, "other_order_for_small_batches")
    with serve(tiny, prefill_tp=2, decode_tp=2, **SMALLEST) as cluster:
        assert fetch(f"{cluster.url}/capabilities")[2]["exact"] is False
        assert "depend on the batch on rank 1" in cluster.process.log

"""Choosing the device, assigning GPUs to ranks, and sizing a pool on one."""

import subprocess
import sys
from types import SimpleNamespace

import pytest

from decode_node.transfer import KVReceiver
from pd.config.compatibility import find_conflicts
from pd.config.settings import NodeSettings
from pd.errors import StartupError
from pd.models.registry import parse_config
from pd.runtime import gpus
from pd.runtime.gpus import HOST_RANKS_VARIABLE, assign_gpu, gpu_assignment_variables, resolve_device
from pd.worker.memory_plan import fit_kv_cache, plan_node
from tests.support.processes import error_line
from tests.support.published import PUBLISHED
from wire.kv.layout import Layout
from wire.kv.memory import DeviceError
from wire.kv.plan import PageTable, RankPair, RankRoute, Span
from wire.transports.base import Binding

GIB = 2**30


@pytest.fixture
def torch_that(monkeypatch, tmp_path):
    """A host with a driver, and a torch of the test's own."""

    def write(source):
        (tmp_path / "torch.py").write_text(f"class cuda:\n    def device_count():\n        {source}\n")
        monkeypatch.setenv("PYTHONPATH", str(tmp_path))
        monkeypatch.setattr(gpus, "_DRIVERS", (tmp_path,))

    return write


def test_auto_takes_gpus_with_their_defaults_and_keeps_what_was_set(torch_that):
    torch_that("return 2")
    chosen = resolve_device(NodeSettings(max_sequences=64))
    assert (chosen.device, chosen.chunk_tokens, chosen.max_sequences) == ("cuda", 2048, 64)
    assert resolve_device(NodeSettings(speculate="ngram")).draft_tokens == 128
    assert not list(find_conflicts(chosen))


@pytest.mark.parametrize("setting", [{"quantize": "int8"}, {"backend": "reference"}, {"kernels": "portable"}])
def test_a_setting_for_the_cpu_leaves_gpus_unused_only_if_that_is_asked_for(torch_that, setting):
    torch_that("return 2")
    with pytest.raises(StartupError, match=rf"--{next(iter(setting))}.* this host has GPUs.* --device cpu"):
        resolve_device(NodeSettings(**setting))
    assert resolve_device(NodeSettings(device="cpu", **setting)).device == "cpu"


def test_a_driver_without_a_gpu_is_mentioned_and_one_that_breaks_torch_stops_start_up(torch_that, caplog):
    torch_that("return 0")
    assert resolve_device(NodeSettings()).device == "cpu"
    assert "torch sees no GPU" in caplog.text
    torch_that("raise RuntimeError")
    with pytest.raises(StartupError, match="could not count this host's GPUs"):
        resolve_device(NodeSettings())


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"device": "cuda", "quantize": "int8"}, "--quantize int8 is not built for --device cuda"),
        ({"device": "cuda", "backend": "reference"}, "--backend reference is not built"),
        ({"device": "cpu", "matmul": "vendor"}, "--matmul vendor is for GPUs"),
        ({"device": "cpu", "gpu_memory": 0.5}, "--gpu-memory is for GPUs"),
        ({"device": "cpu", "transport": "ipc"}, "--transport ipc is for GPUs"),
        ({"device": "cuda", "kernels": "portable"}, "--kernels is not built for --device cuda"),
    ],
)
def test_a_setting_that_the_device_cannot_honour_is_refused(settings, message):
    with pytest.raises(StartupError, match=message):
        resolve_device(NodeSettings(**settings))


@pytest.mark.parametrize(
    ("count", "nodes", "expected"),
    [
        (1, [1, 1], [[(0, 2)], [(0, 2)]]),
        (8, [2, 4], [[(0, 1), (1, 1)], [(2, 1), (3, 1), (4, 1), (5, 1)]]),
        (2, [1, 2], [[(0, 2)], [(1, 1), (0, 2)]]),
    ],
)
def test_ranks_go_round_the_gpus_and_know_how_many_share_each(monkeypatch, count, nodes, expected):
    found = []
    for ranks, variables in zip(nodes, gpu_assignment_variables(nodes), strict=True):
        monkeypatch.setenv(HOST_RANKS_VARIABLE, variables[HOST_RANKS_VARIABLE])
        found.append([assign_gpu(count, rank, ranks, len(nodes)) for rank in range(ranks)])
    assert found == expected


def test_a_hosts_part_of_a_node_begins_at_its_first_gpu_and_needs_one_for_each_rank():
    assert [assign_gpu(4, rank, 4, 1).gpu for rank in range(4, 8)] == [0, 1, 2, 3]
    with pytest.raises(StartupError, match="2 ranks on this host, each needs a GPU of its own, and it sees 1"):
        assign_gpu(1, 0, 2, 1)


def test_a_pool_takes_the_room_that_is_left_or_says_what_is_missing():
    def size(**settings):
        config = parse_config(PUBLISHED["Llama-3-8B"].fields | {"max_position_embeddings": 8192})
        return plan_node(NodeSettings(device="cuda", **settings), config, 2, 2, memory=0)

    assert fit_kv_cache(size(), 10 * GIB, is_given=False).kv_tokens == 10 * GIB // 131_072 - 16
    assert fit_kv_cache(size(), 1000 * GIB, is_given=False).kv_tokens == 64 * 8192
    assert fit_kv_cache(size(kv_tokens=4096), GIB, is_given=True).kv_tokens == 4096
    with pytest.raises(StartupError, match=r"leave 1.00 GiB, and 16,384 tokens of KV need 2.00 GiB; lower --kv-tokens"):
        fit_kv_cache(size(kv_tokens=16_384), GIB, is_given=True)
    with pytest.raises(StartupError, match=r"leave 0.0 MiB.*use more ranks"):
        fit_kv_cache(size(), -GIB, is_given=False)


def test_a_device_that_is_not_there_fails_the_launch(tiny, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert "--device cuda needs" in error_line("serve", tiny, "--device", "cuda", "--prefill", 0, "--port", 0)


def test_the_cpu_needs_no_triton(tiny):
    program = (
        "import sys; sys.modules['triton'] = None; import decode_node.role, prefill_node.role, pd.node.startup\n"
        "from benchmarks.engines import load_engine; load_engine(sys.argv[1])"
    )
    subprocess.run([sys.executable, "-c", program, tiny], check=True)


async def test_a_device_that_fails_in_a_checksum_ends_its_rank(monkeypatch, caplog):
    def fail(ranges, peer_on_device):
        raise DeviceError("planted")

    layout = Layout(planes=parse_config(PUBLISHED["Qwen3-0.6B"].fields).planes("float32"), page_tokens=4)
    exits = []
    monkeypatch.setattr("os._exit", exits.append)
    command = SimpleNamespace(
        route=RankRoute(layout, layout, RankPair(0, 0)), table=PageTable((0,)), span=Span(0, 4, True)
    )
    command.from_device = True
    KVReceiver(0, SimpleNamespace(checksum=fail), layout, (), Binding())._compute_checksum(command)
    assert exits == [1] and "its device has failed: planted" in caplog.text

"""Which steps replay a CUDA graph, and how the graphs' memory is counted. A fake stands in for torch's CUDA calls."""

import contextlib
from types import SimpleNamespace

import pytest
import torch

pytest.importorskip("triton")

from pd.backends.cuda import gpu
from pd.backends.cuda.backend import CudaBackend

pytestmark = pytest.mark.triton

GIB = 2**30
LARGEST_BATCHES = [3, 384, 2304, 16_384 + 4096 + 256]


class FakeGraph:
    """Holds the kernels that were launched while it was captured. They do not run then."""

    capturing = None

    def __init__(self):
        self.kernels = []

    def replay(self):
        for kernel in self.kernels:
            kernel()


@contextlib.contextmanager
def fake_capture(graph, pool, capture_error_mode):
    FakeGraph.capturing = graph
    yield
    FakeGraph.capturing = None


def launch(kernel):
    if FakeGraph.capturing:
        FakeGraph.capturing.kernels.append(kernel)
    else:
        kernel()


@pytest.fixture
def device(monkeypatch):
    """Returns a card of 80 GiB, on which the weights take 16 GiB and a step's activations 1 GiB."""
    copy = torch.Tensor.copy_
    monkeypatch.setattr(torch.Tensor, "copy_", lambda target, source: launch(lambda: copy(target, source)) or target)
    fakes = {
        "CUDAGraph": FakeGraph,
        "graph": fake_capture,
        "graph_pool_handle": object,
        "get_device_properties": lambda device: SimpleNamespace(total_memory=80 * GIB),
        "current_stream": lambda device: SimpleNamespace(synchronize=lambda: None),
        "reset_peak_memory_stats": lambda device: None,
        "memory_reserved": lambda device: 16 * GIB,
        "max_memory_reserved": lambda device: 17 * GIB,
        "mem_get_info": lambda device: (64 * GIB, 80 * GIB),
    }
    for name, fake in fakes.items():
        monkeypatch.setattr(torch.cuda, name, fake)
    return gpu.GpuDevice(CudaBackend(torch.bfloat16, torch.device("cpu")), memory_share=1.0)


class Counter:
    """A forward pass that, like a recurrent layer, advances a state in place. It notes each call from Python."""

    def __init__(self, max_rows):
        self.state = torch.zeros(max_rows, 2, dtype=torch.bfloat16)
        self.calls = 0

    def __call__(self, rows):
        self.calls += 1
        launch(lambda: self.state[:rows].add_(1))
        return self.state[:rows]


@pytest.mark.parametrize("max_rows", LARGEST_BATCHES)
def test_after_the_warm_up_no_step_up_to_the_largest_runs_eagerly(device, max_rows):
    forward = Counter(max_rows)
    replay = device.capture(forward, max_rows)
    sizes = [size for size in device.graph_batch_sizes if size <= max_rows]
    for size in reversed(sizes):
        replay(size)

    calls = forward.calls
    for padded in {device.padded_batch_size(rows, max_rows) for rows in range(1, max_rows + 1)}:
        assert len(replay(padded)) == padded
    assert forward.calls == calls
    assert len(sizes) <= 70
    assert sum(sizes) <= 14 * max_rows


def test_padding_adds_less_than_an_eighth_to_a_large_step(device):
    max_rows = LARGEST_BATCHES[-1]
    device.capture(Counter(max_rows), max_rows)
    assert all(device.padded_batch_size(rows, max_rows) < rows * 9 / 8 for rows in range(256, max_rows + 1))


def test_a_call_runs_the_pass_once_whether_it_captures_or_replays(device):
    replay = device.capture(Counter(16), 16)
    for count in (1, 2, 3):
        result = replay(8)
        assert result.dtype is torch.bfloat16
        assert result.tolist() == 8 * [[count, count]]


def test_a_device_without_graphs_captures_none_and_pads_nothing(device):
    eager = device.without_graphs()
    forward = Counter(300)
    replay = eager.capture(forward, 300)
    for _ in range(3):
        replay(300)
    assert forward.calls == 3
    assert eager.padded_batch_size(5, 300) == 5


def test_the_pool_leaves_room_for_the_graphs(device):
    def forward(rows):
        device.ops.launches += 400
        return torch.zeros(rows, 4096, dtype=torch.bfloat16)

    def largest_forward():
        eager = device.without_graphs()
        eager.capture(forward, 2304)
        eager.capture(forward, 2304)(2304)

    # Up to 2,304 there are 15 sizes below 256, 24 more below 2,048, and then 2,048 and 2,304.
    records = 2 * 41 * 400 * 16 * 1024
    results = 2 * 2304 * 4096 * 2
    weights, activations, driver = 16 * GIB, GIB, GIB
    expected = 80 * GIB - weights - 2 * activations - results - records - driver
    assert device.available_pool_bytes(largest_forward) == expected

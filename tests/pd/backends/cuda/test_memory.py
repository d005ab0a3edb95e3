"""The real device pool: on the CPU under Triton's interpreter, and on a GPU."""

import contextlib
import os

import numpy as np
import pytest
import torch

from tests.support.devices import bytes_of, fill, make_pool
from tests.support.handoffs import TARGET_PAGES, DecodeEnd, pool_holding
from tests.support.links import (
    SIZE,
    TENANCY_ID,
    Receiver,
    RemoteObject,
    Writer,
    in_place,
    options_for,
    ranges,
    source_bytes,
    wait_until,
)
from wire.handoff.tenancy import TenancyState
from wire.kv.memory import DeviceError, HostBytes
from wire.messages import AttemptId

INTERPRETED = [
    pytest.mark.triton,
    pytest.mark.skipif(os.environ.get("TRITON_INTERPRET") != "1", reason="needs TRITON_INTERPRET=1"),
]
ON_A_GPU = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")]
ON_TWO_GPUS = [pytest.mark.gpu, pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")]

on_each_device = pytest.mark.parametrize(
    "device", [pytest.param("cpu", marks=INTERPRETED), pytest.param("cuda:0", marks=ON_A_GPU)]
)
on_a_gpu = pytest.mark.parametrize("device", [pytest.param("cuda:0", marks=ON_A_GPU)])


def routes(marks, *names):
    return [pytest.param(name, marks=marks) for name in names]


@on_each_device
def test_a_staging_buffer_packs_ranges_and_unpacks_them_elsewhere(device):
    pool = make_pool(device, 2**16, shareable=True)
    contents = source_bytes(2**16)
    assert not bytes_of(pool).any()
    fill(pool, contents)
    staging = pool.new_staging_buffer()

    staging.copy_from_pool(ranges((40_000, 20), (8, 9_000)))
    packed = np.concatenate([contents[40_000:40_020], contents[8:9_008]])
    assert np.array_equal(staging.bytes[:9_020], packed)

    staging.copy_to_pool(ranges((50_000, 9_016), (4, 4)))
    contents[50_000:59_016] = packed[:-4]
    contents[4:8] = packed[-4:]
    assert np.array_equal(bytes_of(pool), contents)


@on_each_device
def test_a_checksum_equals_the_one_that_a_host_peer_computes(device):
    pool = make_pool(device, 2**16, shareable=True)
    contents = source_bytes(2**16)
    fill(pool, contents)
    host = HostBytes(np.concatenate([contents[30_000:50_000], contents[:64]]))
    expected = host.checksum(ranges((0, 20_064)), peer_on_device=True)
    assert pool.checksum(ranges((30_000, 20_000), (0, 64)), peer_on_device=False) == expected


@pytest.mark.parametrize(
    "route",
    [
        *routes(INTERPRETED, "tcp from cpu to cpu", "tcp from cpu", "tcp to cpu"),
        *routes(ON_A_GPU, "ipc from cuda:0 to cuda:0", "tcp from cuda:0 to cuda:0", "tcp from cuda:0", "tcp to cuda:0"),
        *routes(ON_TWO_GPUS, "ipc from cuda:1 to cuda:0"),
    ],
)
def test_a_prompts_kv_is_handed_to_another_process(route):
    node = DecodeEnd(options_for(route))
    with contextlib.closing(node.listener), node.prefill(AttemptId("only", 1), seed=1) as (tenancy, writer):
        node.run_until(lambda: tenancy.state in (TenancyState.COMPLETE, TenancyState.FREE))
        assert writer.result() is None
        assert tenancy.state is TenancyState.COMPLETE
    assert np.array_equal(node.bytes, pool_holding(1, TARGET_PAGES))


@on_each_device
def test_a_transfer_larger_than_the_staging_buffer_arrives_whole(device):
    options = options_for(f"tcp from {device} to {device}")
    receiver = Receiver(options)
    copies = in_place(3, 3 * 2**20)
    with contextlib.closing(receiver.listener), contextlib.closing(Writer(options).link_to(receiver)) as link:
        link.write(TENANCY_ID, copies)
    assert receiver.pool.new_staging_buffer().size < copies.source.size
    assert np.array_equal(receiver.bytes, np.where(np.arange(SIZE) < copies.source.size, source_bytes(), 0))


@on_a_gpu
def test_no_byte_of_a_killed_ipc_writer_lands_once_its_link_is_down(device):
    options = options_for(f"ipc from {device} to {device}")
    receiver = Receiver(options)
    with contextlib.closing(receiver.listener), RemoteObject(Writer, options) as writer:
        writer.connect(receiver.endpoint())
        receiver.admit()
        writer.start("write_for_ever", in_place(256, SIZE // 256))
        wait_until(lambda: receiver.bytes[-1])
        writer.process.kill()
        receiver.expect("down")
        fill(receiver.pool, np.zeros(SIZE, np.uint8))
    assert not receiver.bytes.any()


@on_a_gpu
def test_a_refused_call_names_its_cause_and_leaves_the_device_usable(device):
    pool = make_pool(device, SIZE, shareable=True)
    with pytest.raises(DeviceError, match="IpcOpenMemHandle failed"):
        pool.open(pool.export(), SIZE)  # A process cannot open its own.
    with pytest.raises(DeviceError, match="out of memory"):
        make_pool(device, 2**44, shareable=True)
    assert pool.tensor.add(1).sum() == SIZE

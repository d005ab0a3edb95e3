"""A pool's memory goes back to the system once nothing uses it, in its own process and in its writers'."""

import asyncio
import contextlib
import gc
import os
from pathlib import Path

import numpy as np

from pd.distributed.transfer_messages import CloseLink, Connect, ProbeLink
from prefill_node.transfer import KVSender
from tests.support.links import (
    KEY,
    NAME,
    TENANCY_ID,
    Receiver,
    RemoteObject,
    Writer,
    in_place,
    over,
    source_bytes,
    wait_until,
)
from wire.kv.memory import PoolMemory


def held_pools():
    """The inodes of the shared pools that this process has open or mapped, as the kernel lists them."""
    inodes = {int(line.split()[4]) for line in Path("/proc/self/maps").read_text().splitlines() if "pd-kv" in line}
    for descriptor in Path("/proc/self/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            if "pd-kv" in str(descriptor.readlink()):
                inodes.add(descriptor.stat().st_ino)
    return inodes


def test_a_pool_that_is_dropped_keeps_no_descriptor_or_mapping():
    pool = PoolMemory(4096, shareable=True)
    inode = os.fstat(pool.descriptor).st_ino
    assert inode in held_pools()
    del pool
    assert inode not in held_pools()


@over("shm", "ipc", "tcp", "ucx")
def test_both_ends_of_a_closed_link_release_their_pools(options):
    before = held_pools()
    receiver, writer = Receiver(options), Writer(options)
    writer.link_to(receiver).write(TENANCY_ID, in_place(1, 8))
    writer.close()
    receiver.expect("down")
    receiver.listener.close()
    assert held_pools() - before

    del receiver, writer

    def are_released():
        gc.collect()
        return not held_pools() - before

    wait_until(are_released)


@over("shm")
def test_a_listener_keeps_its_pool_when_nothing_else_does(writer, receiver):
    contents = receiver.bytes
    del receiver.pool
    writer.link_to(receiver).write(TENANCY_ID, in_place(1, 8))
    assert np.array_equal(contents[:8], source_bytes(8))


@over("shm")
def test_a_prefill_rank_unmaps_the_pool_of_a_decode_node_that_has_died(options, writer):
    outlet = KVSender((writer.transport,), lambda: writer.pool)

    async def ask(order):
        answer = asyncio.Future()
        outlet.submit(order, answer.set_result)
        return await answer

    before = held_pools()
    with RemoteObject(Receiver, options) as receiver:
        asyncio.run(ask(Connect(link=NAME, endpoints=(receiver.endpoint(),), key=KEY)))
    (pool,) = held_pools() - before

    assert asyncio.run(ask(ProbeLink(link=NAME))).error == "the decode node ended the link"
    outlet.submit(CloseLink(link=NAME))
    wait_until(lambda: pool not in held_pools())

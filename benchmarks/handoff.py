"""Times the transfer of one prompt's KV between the GPU pools of two processes, against a plain copy on the device."""

import queue
from multiprocessing.connection import Connection

import numpy as np
import torch

from benchmarks.report import print_result
from benchmarks.transports import KEY, LINK, TENANCY_ID, in_turns, process
from pd.backends.cuda.memory import DeviceMemory
from wire.kv.layout import Layout, Plane
from wire.kv.plan import PageTable, RankPair, RankRoute, Span, plan_copies, target_ranges
from wire.transports.base import Binding, LinkEvents, TransportOptions
from wire.transports.ipc import IpcTransport

TOKENS = 2048
POOL_PAGES = 512
TARGET = 0.9
OPTIONS = TransportOptions("ipc", on_device=True)

PLANES = tuple(  # of Llama-3-8B
    Plane(name=name, layers=tuple(range(32)), dtype="bfloat16", heads=8, head_bytes=128 * 2)
    for name in ("keys", "values")
)
LAYOUT = Layout(planes=PLANES, page_tokens=16)
ROUTE = RankRoute(LAYOUT, LAYOUT, RankPair(0, 0))
SPAN = Span(0, TOKENS, last=True)
PAGES = TOKENS // LAYOUT.page_tokens
KV_BYTES = PAGES * LAYOUT.page_bytes
POOL_BYTES = POOL_PAGES * LAYOUT.page_bytes
SOURCE, TARGET_TABLE = (
    PageTable(tuple(np.random.default_rng(seed).permutation(POOL_PAGES)[:PAGES].tolist())) for seed in (1, 2)
)


def receive(device: str, pipe: Connection) -> None:
    """Plays the decode node, and replies with the checksum of the bytes that arrived."""
    pool = DeviceMemory(POOL_BYTES, device)
    links: queue.Queue[str] = queue.Queue()
    listener = IpcTransport(OPTIONS).listen(pool, Binding(), KEY, LinkEvents(links.put, links.put))
    pipe.send(listener.endpoint)
    links.get()  # up
    links.get()  # down
    pipe.send(pool.checksum(target_ranges(ROUTE, TARGET_TABLE, SPAN), peer_on_device=True))


def measure(device: str = "cuda:0") -> None:
    """Times both copies on the host, from the call until the device has finished."""
    source = DeviceMemory(POOL_BYTES, device)
    source.tensor.random_()
    whole = source.tensor[:KV_BYTES]
    plain = torch.empty(KV_BYTES, dtype=torch.uint8, device=device)
    copies = plan_copies(ROUTE, SOURCE, TARGET_TABLE, SPAN)

    def copy_plainly() -> None:
        plain.copy_(whole)
        torch.cuda.synchronize(device)

    copy_plainly()  # The pool's own stream would not wait for the random bytes.
    with process(receive, device) as pipe:
        link = IpcTransport(OPTIONS).connect(source, pipe.recv(), KEY, LINK)
        ours, best = in_turns(lambda: link.write(TENANCY_ID, copies), copy_plainly)
        link.close()
        if pipe.recv() != source.checksum(copies.source, peer_on_device=True):
            raise RuntimeError("the bytes that came over ipc failed their checksum")
    (summing,) = in_turns(lambda: source.checksum(copies.source, peer_on_device=True))

    name = f"ipc, {KV_BYTES // 2**20} MiB in {PAGES} scattered pages"
    figures = f"{ours:.3f} ms; a device copy {best:.3f} ms; {best / ours:.0%} of its speed"
    print_result(name, figures, f"{TARGET:.0%}", best >= TARGET * ours)
    print_result("checksum, on each node", f"{summing:.3f} ms")


if __name__ == "__main__":
    measure()

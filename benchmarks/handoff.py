"""Times the transfer of one prompt's KV between the GPU pools of two processes, against a plain copy on the device."""

import queue
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from multiprocessing.connection import Connection

import numpy as np
import torch

from benchmarks.report import print_result
from benchmarks.transports import KEY, LINK, TENANCY_ID, in_turns, process
from pd.backends.cuda.memory import DeviceMemory
from wire.kv.layout import Layout, Plane
from wire.kv.plan import Copies, PageTable, RankPair, RankRoute, Span, plan_copies
from wire.transports.base import Binding, LinkEvents, TransportOptions
from wire.transports.ipc import IpcTransport

TARGET = 0.9
OPTIONS = TransportOptions("ipc", on_device=True)
_PAGE_TOKENS = 16
_POOL_PROMPTS = 4


@dataclass(frozen=True)
class PromptKV:
    """One prompt's KV, scattered over a pool that is four times as large. The default shape is Llama-3-8B's."""

    tokens: int = 2048
    layers: int = 32
    heads: int = 8
    head_bytes: int = 128 * 2

    def __str__(self) -> str:
        return f"{self.size / 2**20:.3g} MiB in {self.pages} scattered pages"

    @cached_property
    def layout(self) -> Layout:
        layers = tuple(range(self.layers))
        planes = tuple(
            Plane(name=name, layers=layers, dtype="bfloat16", heads=self.heads, head_bytes=self.head_bytes)
            for name in ("keys", "values")
        )
        return Layout(planes=planes, page_tokens=_PAGE_TOKENS)

    @property
    def pages(self) -> int:
        return self.tokens // _PAGE_TOKENS

    @property
    def size(self) -> int:
        return self.pages * self.layout.page_bytes

    def new_pool(self, device: torch.device) -> DeviceMemory:
        return DeviceMemory(_POOL_PROMPTS * self.size, device)

    def copies(self) -> Copies:
        """Plans the copies between two sets of random pages, which are the same in every process."""
        orders = [np.random.default_rng(seed).permutation(_POOL_PROMPTS * self.pages) for seed in (1, 2)]
        source, target = (PageTable(tuple(order[: self.pages].tolist())) for order in orders)
        route = RankRoute(self.layout, self.layout, RankPair(0, 0))
        return plan_copies(route, source, target, Span(0, self.tokens, last=True))


@dataclass(frozen=True)
class CopyTimes:
    """The time of a copy of scattered pages, and that of a plain copy of as many contiguous bytes."""

    scattered_ms: float
    plain_ms: float

    def __str__(self) -> str:
        return f"{self.scattered_ms:.3f} ms; a device copy {self.plain_ms:.3f} ms; {self.share:.0%} of its speed"

    @property
    def share(self) -> float:
        return self.plain_ms / self.scattered_ms


class Sender:
    """Plays the prefill node. It times work on the host, from the call until the device has finished."""

    def __init__(self, kv: PromptKV, device: torch.device) -> None:
        self._kv = kv
        self._device = device
        self._copies = kv.copies()
        self._pool = kv.new_pool(device)
        self._pool.tensor.random_()
        self._plain_target = torch.empty(kv.size, dtype=torch.uint8, device=device)
        self._copy_plainly()  # The pool's own stream would not wait for the random bytes.

    def time_ipc(self) -> CopyTimes:
        """Times the transfer to another process's pool."""
        with process(receive, self._kv, self._device) as pipe:
            link = IpcTransport(OPTIONS).connect(self._pool, pipe.recv(), KEY, LINK)
            times = self._against_plain_copy(lambda: link.write(TENANCY_ID, self._copies))
            link.close()
            self._verify(pipe.recv())
        return times

    def time_local_copy(self) -> CopyTimes:
        """Times the same copies to a second pool of this process, which needs no CUDA IPC."""
        target = self._kv.new_pool(self._device)
        times = self._against_plain_copy(lambda: self._pool.copy(self._pool.tensor, target.tensor, self._copies))
        self._verify(target.checksum(self._copies.target, peer_on_device=True))
        return times

    def time_checksum_ms(self) -> float:
        return in_turns(self._checksum)[0]

    def _against_plain_copy(self, copy: Callable[[], object]) -> CopyTimes:
        return CopyTimes(*in_turns(copy, self._copy_plainly))

    def _copy_plainly(self) -> None:
        self._plain_target.copy_(self._pool.tensor[: self._kv.size])
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)

    def _checksum(self) -> int:
        return self._pool.checksum(self._copies.source, peer_on_device=True)

    def _verify(self, received_checksum: int) -> None:
        if received_checksum != self._checksum():
            raise RuntimeError("the bytes that arrived failed their checksum")


def receive(kv: PromptKV, device: torch.device, pipe: Connection) -> None:
    """Plays the decode node, and replies with the checksum of the bytes that arrived."""
    pool = kv.new_pool(device)
    links: queue.Queue[str] = queue.Queue()
    listener = IpcTransport(OPTIONS).listen(pool, Binding(), KEY, LinkEvents(links.put, links.put))
    pipe.send(listener.endpoint)
    links.get()  # up
    links.get()  # down
    pipe.send(pool.checksum(kv.copies().target, peer_on_device=True))


def main() -> None:
    kv = PromptKV()
    sender = Sender(kv, torch.device("cuda", 0))
    times = sender.time_ipc()
    print_result(f"ipc, {kv}", str(times), f"{TARGET:.0%}", times.share >= TARGET)
    print_result("checksum, on each node", f"{sender.time_checksum_ms():.3f} ms")


if __name__ == "__main__":
    main()

"""The ranks' collectives, and how they stay in step when one of them raises."""

import contextlib
import os
from collections.abc import Hashable, Iterator
from datetime import timedelta

import torch
import torch.distributed as distributed
from torch import Tensor

from pd.backends.device import Device
from pd.distributed.channel import ThreadSafeChannel
from pd.distributed.messages import StoreGet, StorePut
from pd.distributed.process import RankProcess
from pd.models.parallel import TPGroup

COLLECTIVES = {"cpu": "gloo", "cuda": "nccl"}
"""By device. NCCL has never been run."""


class _RendezvousStore(distributed.Store):  # type: ignore[name-defined, misc]
    """torch's own TCPStore would listen on every address, and take anyone's word."""

    def __init__(self, bridge: ThreadSafeChannel) -> None:
        super().__init__()
        self._bridge = bridge

    def set(self, key: str, value: str | bytes) -> None:
        self._bridge.submit(StorePut(key=key, value=value)).result()

    def get(self, key: str) -> bytes:
        stored: StorePut = self._bridge.submit(StoreGet(key=key)).result()
        return stored.value

    def wait(self, keys: list[str], timeout: timedelta | None = None) -> None:
        """A rank that never sets its key has died or is silent, which ends the node."""
        for key in keys:
            self.get(key)


class TorchTPGroup(TPGroup):
    def __init__(self, member: RankProcess) -> None:
        super().__init__(member.place.rank, member.place.world_size)
        self._member = member
        self._store = _RendezvousStore(member.store)
        self._can_mend = False
        self._done: list[int] = []  # the width of each collective so far in this pass
        self._rehearsed: dict[Hashable, list[int]] = {}

    def meet(self, device: Device) -> None:
        self._can_mend = not device.is_asynchronous
        backend, timeout = COLLECTIVES[device.torch_device.type], timedelta(seconds=self._member.start_wait_s)
        os.environ["GLOO_SOCKET_IFNAME"] = self._member.interface
        os.environ["NCCL_SOCKET_IFNAME"] = f"={self._member.interface}"  # Without the sign it is a prefix.
        os.environ["NCCL_RAS_ENABLE"] = "0"  # It would listen on a port of its own.
        os.environ["TORCH_NCCL_DUMP_ON_TIMEOUT"] = "0"  # It would poll the store for a key.
        try:
            distributed.init_process_group(
                backend, timeout=timeout, world_size=self.size, rank=self.rank, store=self._store
            )
        except RuntimeError as error:
            self._member.give_up(f"rank {self.rank} cannot reach the other ranks over {backend}: {error}")

    def all_gather(self, part: Tensor) -> Tensor:
        parts = part.new_empty(self.size, *part.shape)
        try:
            distributed.all_gather(list(parts), part.contiguous())
        except RuntimeError as error:
            self._member.give_up(f"a collective failed on rank {self.rank}: {error}")
        self._done.append(part.shape[1])
        return parts

    @contextlib.contextmanager
    def in_step(self, kind: Hashable, rows: int) -> Iterator[None]:
        """Passes of one kind have the same collectives. A rank that raises sends zeros to those that are left.

        The others then finish, and learn of the error. What they have written is written again or never read. On a GPU
        it is not known which collectives are left, so the node leaves.
        """
        self._done = []
        try:
            yield
        except Exception as error:
            if kind not in self._rehearsed or not self._can_mend:
                self._member.give_up(f"a step failed on rank {self.rank}: {error!r}")
            for width in self._rehearsed[kind][len(self._done) :]:
                self.all_gather(torch.zeros(rows, width))
            raise
        self._rehearsed[kind] = self._done

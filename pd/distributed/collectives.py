"""The ranks' all-gather over torch.distributed, and how they stay in step when one of them raises."""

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
"""The backend of torch.distributed for each device type. NCCL has never been run."""


class _RendezvousStore(distributed.Store):  # type: ignore[name-defined, misc]
    """Keeps torch's rendezvous keys on rank 0, and reaches them over the ranks' authenticated channel.

    torch's own TCPStore would listen on every address, and accept any client.
    """

    def __init__(self, channel: ThreadSafeChannel) -> None:
        super().__init__()
        self._channel = channel

    def set(self, key: str, value: str | bytes) -> None:
        self._channel.submit(StorePut(key=key, value=value)).result()

    def get(self, key: str) -> bytes:
        stored: StorePut = self._channel.submit(StoreGet(key=key)).result()
        return stored.value

    def wait(self, keys: list[str], timeout: timedelta | None = None) -> None:
        """Blocks until the keys are set. It needs no timeout, since a dead or silent rank ends the node."""
        for key in keys:
            self.get(key)


class TorchTPGroup(TPGroup):
    """A tensor-parallel group whose ranks are processes. A collective that fails ends the node."""

    def __init__(self, process: RankProcess) -> None:
        super().__init__(process.info.rank, process.info.world_size)
        self._process = process
        self._store = _RendezvousStore(process.store)
        self._can_recover = False
        self._widths: list[int] = []  # of each collective so far in this pass
        self._recorded_widths: dict[Hashable, list[int]] = {}  # of the last whole pass of each kind

    def init_process_group(self, device: Device, shared_config: dict[str, str]) -> None:
        """Waits until all ranks have loaded with the same `shared_config`, and forms the process group with them."""
        self._process.wait_until_all_loaded(shared_config)
        self._can_recover = not device.is_asynchronous
        backend = COLLECTIVES[device.torch_device.type]
        timeout = timedelta(seconds=self._process.startup_timeout_s)
        os.environ["GLOO_SOCKET_IFNAME"] = self._process.interface
        os.environ["NCCL_SOCKET_IFNAME"] = f"={self._process.interface}"  # Without the sign it is a prefix.
        os.environ["NCCL_RAS_ENABLE"] = "0"  # It would listen on a port of its own.
        os.environ["TORCH_NCCL_DUMP_ON_TIMEOUT"] = "0"  # It would poll the store for a key.
        try:
            distributed.init_process_group(
                backend, timeout=timeout, world_size=self.size, rank=self.rank, store=self._store
            )
        except RuntimeError as error:
            self._process.give_up(f"rank {self.rank} cannot reach the other ranks over {backend}: {error}")

    def all_gather(self, part: Tensor) -> Tensor:
        parts = part.new_empty(self.size, *part.shape)
        try:
            distributed.all_gather(list(parts), part.contiguous())
        except RuntimeError as error:
            self._process.give_up(f"a collective failed on rank {self.rank}: {error}")
        self._widths.append(part.shape[1])
        return parts

    @contextlib.contextmanager
    def in_step(self, kind: Hashable, rows: int) -> Iterator[None]:
        """Wraps one pass, so that an error on this rank does not leave the others waiting in a collective.

        All passes of one kind have the same collectives, which are recorded here. A rank that raises takes part in the
        pass's remaining collectives with zeros. The other ranks then finish and rank 0 learns of the error, and what
        they wrote is written again or never read. On a GPU, and in the first pass of a kind, it is not known which
        collectives remain, so an error ends the node.
        """
        self._widths = []
        try:
            yield
        except Exception as error:
            if kind not in self._recorded_widths or not self._can_recover:
                self._process.give_up(f"a step failed on rank {self.rank}: {error!r}")
            for width in self._recorded_widths[kind][len(self._widths) :]:
                self.all_gather(torch.zeros(rows, width))
            raise
        self._recorded_widths[kind] = self._widths

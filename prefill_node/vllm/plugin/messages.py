"""What the node and its connectors in vLLM say to each other: lines of JSON on a private Unix socket."""

import asyncio
from collections.abc import AsyncIterator
from typing import Literal

from pydantic import Field

from pd.distributed.messages import Finished
from pd.distributed.transfer_messages import CloseLink, Connect, Connected, Copied, Copy, ProbeLink
from wire.kv.layout import Frozen, Plane
from wire.transports.base import TransportOptions

MAX_MESSAGE_BYTES = 16 * 2**20
JOB_KEY = "pd_job"
"""In a request's `kv_transfer_params`."""


class ConnectorConfig(Frozen):
    """The connectors' `kv_connector_extra_config`."""

    socket: str
    model: str
    planes: tuple[Plane, ...]
    page_tokens: int
    span_tokens: int  # the most that one copy takes
    options: TransportOptions


# The first note of each connector.


class VllmIncompatible(Frozen):
    type: Literal["unfit"] = "unfit"
    cause: str


class VllmSchedulerHello(Frozen):
    type: Literal["scheduler_here"] = "scheduler_here"
    ranks: int
    blocks: int
    block_tokens: int
    context: int
    caches_prefixes: bool


class VllmRankHello(Frozen):
    type: Literal["rank_here"] = "rank_here"
    rank: int
    backend: str
    transports: tuple[str, ...]


# Between the node and vLLM's scheduler.


class JobStarted(Frozen):
    type: Literal["begun"] = "begun"
    job: str
    cached_tokens: int


class BlocksHeld(Frozen):
    """The job is computed. Its blocks stay as they are until the node says Free."""

    type: Literal["held"] = "held"
    job: str
    request: str  # vLLM's own id
    blocks: tuple[int, ...]


class FreeBlocks(Frozen):
    type: Literal["free"] = "free"
    request: str


class BlockUsage(Frozen):
    type: Literal["usage"] = "usage"
    blocks_held: int = 0
    steps: int = 0


OfLinks = Connect | Connected | Copy | Copied | ProbeLink | CloseLink | Finished
ConnectorMessage = (
    VllmIncompatible | VllmSchedulerHello | VllmRankHello | JobStarted | BlocksHeld | FreeBlocks | BlockUsage | OfLinks
)


class ConnectorEnvelope(Frozen):
    body: ConnectorMessage = Field(discriminator="type")
    number: int = 0  # An answer has that of its order.


class Channel:
    """Sending never blocks. The node's limit of requests bounds what can be queued."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader = reader
        self._writer = writer

    def send(self, body: ConnectorMessage, number: int = 0) -> None:
        if not self._writer.is_closing():
            self._writer.write(ConnectorEnvelope(body=body, number=number).model_dump_json().encode() + b"\n")

    async def notes(self) -> AsyncIterator[ConnectorEnvelope]:
        """Until the other process has gone."""
        try:
            while (line := await self._reader.readline()).endswith(b"\n"):
                yield ConnectorEnvelope.model_validate_json(line)
        except ConnectionError:
            return

"""What the node and its connectors in vLLM say to each other: lines of JSON on a private Unix socket."""

from typing import Literal

from pydantic import Field

from pd.distributed.messages import Finished
from pd.distributed.transfer_messages import CloseLink, Connect, Connected, Copied, Copy, ProbeLink
from wire.channel import AsyncChannel, LineFormat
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
    type: Literal["incompatible"] = "incompatible"
    cause: str


class VllmSchedulerHello(Frozen):
    type: Literal["scheduler_hello"] = "scheduler_hello"
    ranks: int
    blocks: int
    block_tokens: int
    context: int
    caches_prefixes: bool


class VllmRankHello(Frozen):
    type: Literal["rank_hello"] = "rank_hello"
    rank: int
    backend: str
    transports: tuple[str, ...]


# Between the node and vLLM's scheduler.


class JobStarted(Frozen):
    type: Literal["job_started"] = "job_started"
    job: str
    cached_tokens: int


class BlocksHeld(Frozen):
    """The job is computed. Its blocks stay as they are until the node says Free."""

    type: Literal["blocks_held"] = "blocks_held"
    job: str
    request: str  # vLLM's own id
    blocks: tuple[int, ...]


class FreeBlocks(Frozen):
    type: Literal["free_blocks"] = "free_blocks"
    request: str


class BlockUsage(Frozen):
    type: Literal["block_usage"] = "block_usage"
    blocks_held: int = 0
    steps: int = 0


OfLinks = Connect | Connected | Copy | Copied | ProbeLink | CloseLink | Finished
ConnectorMessage = (
    VllmIncompatible | VllmSchedulerHello | VllmRankHello | JobStarted | BlocksHeld | FreeBlocks | BlockUsage | OfLinks
)


class ConnectorEnvelope(Frozen):
    body: ConnectorMessage = Field(discriminator="type")
    number: int = 0


ENVELOPES: LineFormat[ConnectorEnvelope] = LineFormat(ConnectorEnvelope)

ConnectorChannel = AsyncChannel[ConnectorEnvelope, ConnectorEnvelope]
"""Sending on it never blocks. The node's limit of requests bounds what can be queued."""

"""Defines the messages between the node and its connectors in vLLM, which travel over a private Unix socket."""

from typing import Literal

from pydantic import Field

from pd.distributed.messages import Finished
from pd.distributed.transfer_messages import CloseLink, Connect, Connected, Copied, Copy, ProbeLink
from wire.channel import AsyncChannel, LineFormat
from wire.kv.layout import Frozen, Plane
from wire.transports.base import TransportOptions

MAX_MESSAGE_BYTES = 16 * 2**20
JOB_KEY = "pd_job"
"""The key in a request's `kv_transfer_params` that holds the node's id for it."""


class ConnectorConfig(Frozen):
    """What the node tells its connectors at start-up, as vLLM's `kv_connector_extra_config`."""

    socket: str
    model: str
    planes: tuple[Plane, ...]
    page_tokens: int
    span_tokens: int  # the most that one copy takes
    options: TransportOptions


# The first message of each connector.


class VllmIncompatible(Frozen):
    """A connector has found that this vLLM cannot be used."""

    type: Literal["incompatible"] = "incompatible"
    cause: str


class VllmSchedulerHello(Frozen):
    """The scheduler's connector has started, with a cache of this size."""

    type: Literal["scheduler_hello"] = "scheduler_hello"
    ranks: int
    blocks: int
    block_tokens: int
    context: int
    caches_prefixes: bool


class VllmRankHello(Frozen):
    """A rank's connector has started, and can send over these transports."""

    type: Literal["rank_hello"] = "rank_hello"
    rank: int
    backend: str
    transports: tuple[str, ...]


# Between the node and vLLM's scheduler.


class JobStarted(Frozen):
    """vLLM has scheduled the job, with this many tokens from its prefix cache."""

    type: Literal["job_started"] = "job_started"
    job: str
    cached_tokens: int


class BlocksHeld(Frozen):
    """The job is computed. Its blocks stay as they are until the node sends FreeBlocks."""

    type: Literal["blocks_held"] = "blocks_held"
    job: str
    request: str  # vLLM's own id
    blocks: tuple[int, ...]


class FreeBlocks(Frozen):
    """The node has no more use for a request's blocks."""

    type: Literal["free_blocks"] = "free_blocks"
    request: str


class BlockUsage(Frozen):
    """The blocks that vLLM has in use, and the steps that it has run so far."""

    type: Literal["block_usage"] = "block_usage"
    blocks_held: int = 0
    steps: int = 0


LinkMessage = Connect | Connected | Copy | Copied | ProbeLink | CloseLink | Finished
ConnectorMessage = (
    VllmIncompatible
    | VllmSchedulerHello
    | VllmRankHello
    | JobStarted
    | BlocksHeld
    | FreeBlocks
    | BlockUsage
    | LinkMessage
)


class ConnectorEnvelope(Frozen):
    """A message, with a number that pairs a reply with its command."""

    body: ConnectorMessage = Field(discriminator="type")
    number: int = 0


ENVELOPES: LineFormat[ConnectorEnvelope] = LineFormat(ConnectorEnvelope)

ConnectorChannel = AsyncChannel[ConnectorEnvelope, ConnectorEnvelope]
"""Sending on it never blocks. The node's limit of requests bounds what can be queued."""

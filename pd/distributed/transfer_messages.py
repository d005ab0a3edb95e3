"""The commands with which a role moves KV on each of its ranks, and their replies.

A link is the connection over which one prefill rank writes into one decode rank's pool. prefill_node.transfer.KVSender
runs the commands for the writing end, and decode_node.transfer.KVReceiver those for the receiving end. The vLLM plugin
imports this module, so it must stay free of torch and ZeroMQ.
"""

from typing import Literal

from pydantic import Field

from pd.distributed.messages import RankMessage
from wire.kv.plan import PageTable, RankRoute, Span
from wire.messages import Endpoint, TenancyId

# On a prefill rank. A command that fails gets Finished, with the error.


class Connect(RankMessage):
    """Opens a link to a decode rank, over one of its endpoints. The reply is Connected."""

    type: Literal["connect"] = "connect"
    link: str
    endpoints: tuple[Endpoint, ...]
    key: str = Field(repr=False)  # the secret that both ends of a link prove


class Connected(RankMessage):
    type: Literal["connected"] = "connected"
    transport: str


class Copy(RankMessage):
    """Writes a span of a sequence's KV into the pages of a tenancy. The reply is Copied."""

    type: Literal["copy"] = "copy"
    link: str
    tenancy_id: TenancyId
    route: RankRoute
    source: PageTable
    target: PageTable
    span: Span
    to_device: bool  # whether the target pool is on a GPU, which decides the kind of checksum


class Copied(RankMessage):
    """Reports a finished Copy, with the checksum and the size in bytes of what it read."""

    type: Literal["copied"] = "copied"
    checksum: int
    size: int
    seconds: float


class ProbeLink(RankMessage):
    """Checks an idle link. The reply is Finished, with an error if the decode node has ended the link."""

    type: Literal["probe_link"] = "probe_link"
    link: str


class CloseLink(RankMessage):
    """Closes a link, after its other commands. There is no reply."""

    type: Literal["close_link"] = "close_link"
    link: str


# On a decode rank.


class Listen(RankMessage):
    """Starts the rank's listeners. The replies are Listening, and then a LinkChanged as each link comes or goes."""

    type: Literal["listen"] = "listen"
    key: str = Field(repr=False)  # the secret that both ends of a link prove


class Listening(RankMessage):
    is_last_reply = False
    type: Literal["listening"] = "listening"
    endpoints: tuple[Endpoint, ...]


class LinkChanged(RankMessage):
    is_last_reply = False
    type: Literal["link_changed"] = "link_changed"
    link: str
    is_up: bool


class Grant(RankMessage):
    """Allows a link to write into the pages of a tenancy. The reply is Finished."""

    type: Literal["grant"] = "grant"
    link: str
    tenancy_id: TenancyId
    table: PageTable


class Revoke(RankMessage):
    """Withdraws every Grant of a tenancy. There is no reply."""

    type: Literal["revoke"] = "revoke"
    tenancy_id: TenancyId


class FenceLink(RankMessage):
    """Ends a link so that it can write no more. There is no reply, but a LinkChanged follows."""

    type: Literal["fence_link"] = "fence_link"
    link: str


class ComputeChecksum(RankMessage):
    """Computes the checksum of a span as it arrived in the pool. The reply is ChecksumComputed."""

    type: Literal["compute_checksum"] = "compute_checksum"
    route: RankRoute
    table: PageTable
    span: Span
    from_device: bool  # whether the source pool is on a GPU, which decides the kind of checksum


class ChecksumComputed(RankMessage):
    type: Literal["checksum_computed"] = "checksum_computed"
    checksum: int | None  # None if it could not be computed
    size: int


class Compare(RankMessage):
    """Compares an external engine's KV for a prompt with this node's own. The reply is Compared, or Finished."""

    type: Literal["compare"] = "compare"
    tokens: int
    theirs: tuple[int, ...]  # the pages that the external engine wrote
    own: tuple[int, ...]  # the pages that this node computed


class Compared(RankMessage):
    type: Literal["compared"] = "compared"
    mismatch: str | None  # None if they agree


LinkMessage = Connect | Connected | Copy | Copied | ProbeLink | CloseLink
ListenerMessage = (
    Listen
    | Listening
    | LinkChanged
    | Grant
    | Revoke
    | FenceLink
    | ComputeChecksum
    | ChecksumComputed
    | Compare
    | Compared
)

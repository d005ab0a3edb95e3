"""TODO."""

from typing import Literal

from pydantic import Field

from pd.distributed.messages import RankMessage
from wire.kv.plan import PageTable, RankRoute, Span
from wire.messages import Endpoint, TenancyId

# A prefill rank's links.


class Connect(RankMessage):
    type: Literal["connect"] = "connect"
    link: str
    endpoints: tuple[Endpoint, ...]
    key: str = Field(repr=False)


class Connected(RankMessage):
    type: Literal["connected"] = "connected"
    transport: str


class Copy(RankMessage):
    type: Literal["copy"] = "copy"
    link: str
    ticket: TenancyId
    route: RankRoute
    source: PageTable
    target: PageTable
    span: Span
    to_device: bool


class Copied(RankMessage):
    type: Literal["copied"] = "copied"
    checksum: int
    size: int
    seconds: float


class ProbeLink(RankMessage):
    type: Literal["probe_link"] = "probe_link"
    link: str


class CloseLink(RankMessage):
    type: Literal["close_link"] = "close_link"
    link: str


# A decode rank's listeners.


class Listen(RankMessage):
    """It is answered with Listening, and then with a LinkChanged for each link that comes or goes."""

    type: Literal["listen"] = "listen"
    key: str = Field(repr=False)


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
    type: Literal["grant"] = "grant"
    link: str
    ticket: TenancyId
    table: PageTable


class Revoke(RankMessage):
    type: Literal["revoke"] = "revoke"
    ticket: TenancyId


class FenceLink(RankMessage):
    type: Literal["fence_link"] = "fence_link"
    link: str


class ComputeChecksum(RankMessage):
    type: Literal["compute_checksum"] = "compute_checksum"
    route: RankRoute
    table: PageTable
    span: Span
    from_device: bool


class ChecksumComputed(RankMessage):
    type: Literal["checksum_computed"] = "checksum_computed"
    checksum: int | None  # None: it could not be computed
    size: int


class Compare(RankMessage):
    type: Literal["compare"] = "compare"
    tokens: int
    theirs: tuple[int, ...]
    own: tuple[int, ...]


class Compared(RankMessage):
    type: Literal["compared"] = "compared"
    mismatch: str | None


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

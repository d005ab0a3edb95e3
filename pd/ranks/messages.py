"""What rank 0 and the other ranks of a node say to each other. They all run the same version of pd."""

from typing import Annotated, ClassVar, Literal, NamedTuple

from pydantic import Field, TypeAdapter

from wire.layout import Frozen
from wire.messages import Endpoint, MessageRefused, TenancyId
from wire.plan import PageTable, RankRoute, Span


class RankMessage(Frozen):
    is_last_answer: ClassVar[bool] = True


# A node's life.


class Join(RankMessage):
    type: Literal["join"] = "join"
    rank: int
    host: str
    pid: int
    terms: dict[str, str]  # what every rank must have the same
    pages: int  # how many this rank has memory for


class RankHeartbeat(RankMessage):
    type: Literal["pulse"] = "pulse"


class Leave(RankMessage):
    type: Literal["leave"] = "leave"
    cause: str | None  # None: the node was drained


class Terminate(RankMessage):
    """To rank 0: another rank was sent SIGTERM."""

    type: Literal["terminate"] = "terminate"


class LoadModel(RankMessage):
    type: Literal["prepare"] = "prepare"
    pages: int


class ModelLoaded(RankMessage):
    type: Literal["prepared"] = "prepared"
    terms: dict[str, str]


class InitProcessGroup(RankMessage):
    """Form the process group."""

    type: Literal["meet"] = "meet"


class StorePut(RankMessage):
    """To rank 0, which keeps the addresses that a process group is formed from."""

    type: Literal["put"] = "put"
    key: str
    value: bytes


class StoreGet(RankMessage):
    """It is answered with the Put of this key, once there is one."""

    type: Literal["get"] = "get"
    key: str


class Finished(RankMessage):
    type: Literal["finished"] = "finished"
    error: str | None = None


# A step.


class ScheduledSequence(NamedTuple):
    tokens: list[int]
    start: int
    pages: list[int]
    states: tuple[int, int]
    num_dropped_tokens: int = 0
    parent: int = -1


class Forward(RankMessage):
    type: Literal["forward"] = "forward"
    pieces: list[ScheduledSequence]
    kv_only: bool


class Predict(RankMessage):
    type: Literal["predict"] = "predict"
    pieces: list[ScheduledSequence]
    sources: list[int] | None
    kv_only: bool


class Logits(RankMessage):
    type: Literal["logits"] = "logits"
    rows: list[int]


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
    type: Literal["probe"] = "probe"
    link: str


class CloseLink(RankMessage):
    type: Literal["close"] = "close"
    link: str


# A decode rank's listeners.


class Listen(RankMessage):
    """It is answered with Listening, and then with a LinkChanged for each link that comes or goes."""

    type: Literal["listen"] = "listen"
    key: str = Field(repr=False)


class Listening(RankMessage):
    is_last_answer = False
    type: Literal["listening"] = "listening"
    endpoints: tuple[Endpoint, ...]


class LinkChanged(RankMessage):
    is_last_answer = False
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
    type: Literal["cut"] = "cut"
    link: str


class ComputeChecksum(RankMessage):
    type: Literal["hash"] = "hash"
    route: RankRoute
    table: PageTable
    span: Span
    from_device: bool


class ChecksumComputed(RankMessage):
    type: Literal["hashed"] = "hashed"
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


_OfLife = (
    Join
    | RankHeartbeat
    | Leave
    | Terminate
    | LoadModel
    | ModelLoaded
    | InitProcessGroup
    | StorePut
    | StoreGet
    | Finished
)
_OfLinks = Connect | Connected | Copy | Copied | ProbeLink | CloseLink
_OfListeners = (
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
ModelCommand = Forward | Predict | Logits
AnyRankMessage = _OfLife | ModelCommand | _OfLinks | _OfListeners


class Envelope(Frozen):
    type: Literal["letter"] = "letter"
    number: int = 0  # Each side counts its letters from 1. Join and Leave have no number.
    answers: int = 0  # the number of the order
    body: AnyRankMessage = Field(discriminator="type")


ENVELOPES: TypeAdapter[Envelope | MessageRefused] = TypeAdapter(
    Annotated[Envelope | MessageRefused, Field(discriminator="type")]
)

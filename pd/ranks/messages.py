"""What rank 0 and the other ranks of a node say to each other. They all run the same version of pd."""

from typing import Annotated, ClassVar, Literal, NamedTuple

from pydantic import Field, TypeAdapter

from wire.layout import Frozen
from wire.messages import Endpoint, Refused, Ticket
from wire.plan import PageTable, Route, Span


class Body(Frozen):
    is_last_answer: ClassVar[bool] = True


# A node's life.


class Join(Body):
    type: Literal["join"] = "join"
    rank: int
    host: str
    pid: int
    terms: dict[str, str]  # what every rank must have the same
    pages: int  # how many this rank has memory for


class Pulse(Body):
    type: Literal["pulse"] = "pulse"


class Leave(Body):
    type: Literal["leave"] = "leave"
    cause: str | None  # None: the node was drained


class Terminate(Body):
    """To rank 0: another rank was sent SIGTERM."""

    type: Literal["terminate"] = "terminate"


class Prepare(Body):
    type: Literal["prepare"] = "prepare"
    pages: int


class Prepared(Body):
    type: Literal["prepared"] = "prepared"
    terms: dict[str, str]


class Meet(Body):
    """Form the process group."""

    type: Literal["meet"] = "meet"


class Put(Body):
    """To rank 0, which keeps the addresses that a process group is formed from."""

    type: Literal["put"] = "put"
    key: str
    value: bytes


class Get(Body):
    """It is answered with the Put of this key, once there is one."""

    type: Literal["get"] = "get"
    key: str


class Finished(Body):
    type: Literal["finished"] = "finished"
    error: str | None = None


# A step.


class Piece(NamedTuple):
    tokens: list[int]
    start: int
    pages: list[int]
    states: tuple[int, int]
    skipped: int = 0
    parent: int = -1


class Forward(Body):
    type: Literal["forward"] = "forward"
    pieces: list[Piece]
    only_cache: bool


class Predict(Body):
    type: Literal["predict"] = "predict"
    pieces: list[Piece]
    sources: list[int] | None
    only_cache: bool


class Logits(Body):
    type: Literal["logits"] = "logits"
    rows: list[int]


# A prefill rank's links.


class Connect(Body):
    type: Literal["connect"] = "connect"
    link: str
    endpoints: tuple[Endpoint, ...]
    key: str = Field(repr=False)


class Connected(Body):
    type: Literal["connected"] = "connected"
    transport: str


class Copy(Body):
    type: Literal["copy"] = "copy"
    link: str
    ticket: Ticket
    route: Route
    source: PageTable
    target: PageTable
    span: Span
    to_device: bool


class Copied(Body):
    type: Literal["copied"] = "copied"
    checksum: int
    size: int
    seconds: float


class Probe(Body):
    type: Literal["probe"] = "probe"
    link: str


class Close(Body):
    type: Literal["close"] = "close"
    link: str


# A decode rank's listeners.


class Listen(Body):
    """It is answered with Listening, and then with a LinkChanged for each link that comes or goes."""

    type: Literal["listen"] = "listen"
    key: str = Field(repr=False)


class Listening(Body):
    is_last_answer = False
    type: Literal["listening"] = "listening"
    endpoints: tuple[Endpoint, ...]


class LinkChanged(Body):
    is_last_answer = False
    type: Literal["link_changed"] = "link_changed"
    link: str
    is_up: bool


class Grant(Body):
    type: Literal["grant"] = "grant"
    link: str
    ticket: Ticket
    table: PageTable


class Revoke(Body):
    type: Literal["revoke"] = "revoke"
    ticket: Ticket


class Cut(Body):
    type: Literal["cut"] = "cut"
    link: str


class Hash(Body):
    type: Literal["hash"] = "hash"
    route: Route
    table: PageTable
    span: Span
    from_device: bool


class Hashed(Body):
    type: Literal["hashed"] = "hashed"
    checksum: int | None  # None: it could not be computed
    size: int


class Compare(Body):
    type: Literal["compare"] = "compare"
    tokens: int
    theirs: tuple[int, ...]
    own: tuple[int, ...]


class Compared(Body):
    type: Literal["compared"] = "compared"
    mismatch: str | None


_OfLife = Join | Pulse | Leave | Terminate | Prepare | Prepared | Meet | Put | Get | Finished
_OfLinks = Connect | Connected | Copy | Copied | Probe | Close
_OfListeners = Listen | Listening | LinkChanged | Grant | Revoke | Cut | Hash | Hashed | Compare | Compared
AnyPass = Forward | Predict | Logits
AnyBody = _OfLife | AnyPass | _OfLinks | _OfListeners


class Letter(Frozen):
    type: Literal["letter"] = "letter"
    number: int = 0  # Each side counts its letters from 1. Join and Leave have no number.
    answers: int = 0  # the number of the order
    body: AnyBody = Field(discriminator="type")


LETTERS: TypeAdapter[Letter | Refused] = TypeAdapter(Annotated[Letter | Refused, Field(discriminator="type")])

"""TODO."""

from typing import Annotated, Literal

from pydantic import Field, TypeAdapter

from pd.distributed.messages import (
    Finished,
    InitProcessGroup,
    Join,
    Leave,
    LoadModel,
    ModelCommand,
    ModelLoaded,
    RankHeartbeat,
    StoreGet,
    StorePut,
    Terminate,
)
from pd.distributed.transfer_messages import (
    ChecksumComputed,
    CloseLink,
    Compare,
    Compared,
    ComputeChecksum,
    Connect,
    Connected,
    Copied,
    Copy,
    FenceLink,
    Grant,
    LinkChanged,
    Listen,
    Listening,
    ProbeLink,
    Revoke,
)
from wire.kv.layout import Frozen
from wire.messages import MessageRefused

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
AnyRankMessage = _OfLife | ModelCommand | _OfLinks | _OfListeners


class Envelope(Frozen):
    type: Literal["letter"] = "letter"
    number: int = 0  # Each side counts its letters from 1. Join and Leave have no number.
    answers: int = 0  # the number of the order
    body: AnyRankMessage = Field(discriminator="type")


ENVELOPES: TypeAdapter[Envelope | MessageRefused] = TypeAdapter(
    Annotated[Envelope | MessageRefused, Field(discriminator="type")]
)

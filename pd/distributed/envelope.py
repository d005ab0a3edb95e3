"""The frame around every message between two ranks, and the union of all those messages."""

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
from pd.distributed.transfer_messages import LinkMessage, ListenerMessage
from wire.kv.layout import Frozen
from wire.messages import MessageRefused

_Membership = Join | RankHeartbeat | Leave | Terminate
_Startup = LoadModel | ModelLoaded | InitProcessGroup | StorePut | StoreGet
AnyRankMessage = Finished | _Membership | _Startup | ModelCommand | LinkMessage | ListenerMessage


class Envelope(Frozen):
    """Numbers a message, so that its receiver can notice a lost one and match a reply to its command."""

    type: Literal["envelope"] = "envelope"
    number: int = 0  # Each side counts from 1. Join and Leave have no number.
    reply_to: int = 0  # the number of the command, if this is a reply
    body: AnyRankMessage = Field(discriminator="type")


ENVELOPES: TypeAdapter[Envelope | MessageRefused] = TypeAdapter(
    Annotated[Envelope | MessageRefused, Field(discriminator="type")]
)

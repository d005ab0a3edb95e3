"""What rank 0 and the other ranks of a node say to each other. They all run the same version of pd."""

from typing import ClassVar, Literal

from pd.core.batch import ScheduledSequence
from wire.kv.layout import Frozen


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


ModelCommand = Forward | Predict | Logits

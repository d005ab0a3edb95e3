"""The messages between a node's ranks, for membership and for forward passes.

All ranks run the same version of pd, so these need no versioning. The vLLM plugin imports this module, so it must
import nothing else from pd.
"""

from typing import ClassVar, Literal

from wire.kv.layout import Frozen


class RankMessage(Frozen):
    """A command, or a reply to one."""

    is_last_reply: ClassVar[bool] = True  # False if more replies to the same command may follow


class Finished(RankMessage):
    """The reply to a command that has no result, or that has failed."""

    type: Literal["finished"] = "finished"
    error: str | None = None


# Membership and start-up.


class Join(RankMessage):
    """Asks rank 0 for a place in the node. A follower repeats it until it hears from rank 0."""

    type: Literal["join"] = "join"
    rank: int
    host: str
    pid: int
    shared_config: dict[str, str]  # what must be the same on every rank
    pages: int  # how many this rank has memory for


class RankHeartbeat(RankMessage):
    type: Literal["heartbeat"] = "heartbeat"


class Leave(RankMessage):
    """Says that the sender is exiting, which ends the node."""

    type: Literal["leave"] = "leave"
    cause: str | None  # None if the node was drained


class Terminate(RankMessage):
    """Tells rank 0 that another rank was sent SIGTERM, so that it drains the node."""

    type: Literal["terminate"] = "terminate"


class LoadModel(RankMessage):
    """Tells a follower to load its shard, for a pool of this many pages. The reply is ModelLoaded."""

    type: Literal["load_model"] = "load_model"
    pages: int


class ModelLoaded(RankMessage):
    type: Literal["model_loaded"] = "model_loaded"
    shared_config: dict[str, str]


class InitProcessGroup(RankMessage):
    """Tells a follower that all ranks have loaded and agree, so it may enter torch's `init_process_group`."""

    type: Literal["init_process_group"] = "init_process_group"


class StorePut(RankMessage):
    """Sets a key in the rendezvous store, in which rank 0 keeps the addresses that form the process group."""

    type: Literal["store_put"] = "store_put"
    key: str
    value: bytes


class StoreGet(RankMessage):
    """Reads a key of the rendezvous store. The reply is the key's StorePut, once there is one."""

    type: Literal["store_get"] = "store_get"
    key: str


# Forward passes. Each command stands for a method of pd.worker.executor.Executor, and its reply is Finished.


class PackedBatch(Frozen):
    """What a forward pass reads of its ScheduledSequences, with one entry for each in all but `page_updates`."""

    tokens: list[list[int]]
    starts: list[int]
    states: list[tuple[int, int]]
    num_dropped_tokens: list[int]
    prefill_ends: list[int]
    parents: list[int]
    page_slots: list[int]  # where the ranks keep the sequence's page list
    page_updates: list[tuple[int, int, list[int]]]  # what has changed in those lists, as `PageUpdate`s


class Forward(RankMessage):
    type: Literal["forward"] = "forward"
    batch: PackedBatch
    kv_only: bool


class ForwardMTP(RankMessage):
    type: Literal["forward_mtp"] = "forward_mtp"
    batch: PackedBatch
    sources: list[int] | None
    kv_only: bool


class WaitForPass(RankMessage):
    type: Literal["wait_for_pass"] = "wait_for_pass"
    skip_latest: bool


class ComputeLogits(RankMessage):
    type: Literal["compute_logits"] = "compute_logits"
    rows: list[int]


ModelCommand = Forward | ForwardMTP | WaitForPass | ComputeLogits

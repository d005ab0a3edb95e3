"""Works out which rank a process is, and what all of a node's ranks must agree on."""

import os
from dataclasses import dataclass
from importlib.metadata import version

from pd.config.compatibility import names_with
from pd.config.rules import SameOnAllRanks
from pd.config.settings import KV_PORTS, LAST_PORT, NodeSettings, flag
from pd.errors import StartupError
from pd.models.base import ModelConfig
from pd.worker.memory_plan import RankCounts
from wire.messages import Role
from wire.transports.sockets import is_loopback

RANK_VARIABLE = "_PD_RANK"
"""The variable that gives a child rank its number and rank 0's address."""


@dataclass(frozen=True)
class RankInfo:
    """This process's position among the tensor-parallel ranks of its node."""

    role: Role
    rank: int
    world_size: int
    local: range  # the ranks on this host. The first of them starts the others.
    leader: str  # rank 0's address

    @property
    def counts(self) -> RankCounts:
        return RankCounts(self.world_size, len(self.local))

    @property
    def to_start(self) -> range:
        """The ranks that this process starts as its children."""
        return self.local[1:] if self.rank == self.local.start else range(0)


def find_rank_info(role: Role, settings: NodeSettings) -> RankInfo:
    """Works out which rank this process is, and raises StartupError if the flags for ranks do not fit together."""
    count = settings.tp(role)
    size_flag = flag(f"{role}_tp")
    first, _, last = (settings.local_ranks or f"0-{count - 1}").partition("-")
    local = range(int(first), int(last or first) + 1)
    if not local or local.stop > count:
        raise StartupError(f"--local-ranks is {settings.local_ranks}, and {size_flag} {count} has 0 to {count - 1}")
    if settings.leader is None and len(local) < count:
        raise StartupError("--local-ranks needs --leader, the address at which the ranks meet")
    if settings.leader is not None and len(local) == count:
        raise StartupError(f"--leader is for a node on several hosts; give {size_flag} and each host's --local-ranks")

    leader = settings.leader or "127.0.0.1:0"
    if role == "decode" and is_loopback(settings.cluster_host) and not is_loopback(leader.rpartition(":")[0]):
        raise StartupError("a decode node on several hosts needs a --cluster-host that others reach, such as 0.0.0.0")
    if role == "decode" and settings.kv_port + KV_PORTS * count - 1 > LAST_PORT:
        raise StartupError(f"--kv-port is {settings.kv_port}, and {count} ranks need {KV_PORTS * count} ports from it")

    rank, leader = os.environ.pop(RANK_VARIABLE, f"{local.start} {leader}").split()
    return RankInfo(role, int(rank), count, local, leader)


def shared_config_of(info: RankInfo, settings: NodeSettings, config: ModelConfig) -> dict[str, str]:
    """Returns the values that must be the same on every rank, by the name that an error gives them."""
    shared = {flag(name): getattr(settings, name) for name in names_with(SameOnAllRanks)}
    return {
        "pd version": version("pd-serve"),
        "role": info.role,
        flag(f"{info.role}_tp"): str(info.world_size),
        "model config": config.digest(),
        **{name: "unset" if value is None else str(value) for name, value in shared.items()},
    }


def describe_mismatch(own: dict[str, str], rank: int, theirs: dict[str, str]) -> str | None:
    """Describes the first value in which another rank's shared config differs from rank 0's, if any does."""
    for name, value in own.items():
        if theirs.get(name) != value:
            return f"the ranks differ in {name}: rank 0 has {value}, and rank {rank} has {theirs.get(name)}"
    return None

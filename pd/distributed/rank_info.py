"""Which rank a process is, and what all of a node's ranks must agree on."""

import os
from dataclasses import dataclass
from importlib.metadata import version

from pd.config.settings import KV_PORTS, LAST_PORT, NodeSettings, flag
from pd.errors import StartupError
from pd.models.base import ModelConfig
from pd.worker.memory_plan import RankCounts
from wire.messages import Role
from wire.transports.sockets import is_loopback

RANK_VARIABLE = "_PD_RANK"
"""For a rank that another has started: its number, and where rank 0 listens."""

_SHARED = (
    "backend",
    "chunk_tokens",
    "device",
    "draft_tokens",
    "dtype",
    "kv_cache_dtype",
    "kv_tokens",
    "max_sequences",
    "prefill_queue",
    "quantize",
    "speculate",
    "stall_timeout",
    "transport",
)


@dataclass(frozen=True)
class RankInfo:
    role: Role
    rank: int
    world_size: int
    local: range  # the ranks of one command. The first starts the others.
    leader: str

    @property
    def counts(self) -> RankCounts:
        return RankCounts(self.world_size, len(self.local))

    @property
    def to_start(self) -> range:
        return self.local[1:] if self.rank == self.local.start else range(0)


def find_rank_info(role: Role, settings: NodeSettings) -> RankInfo:
    count, size_flag = settings.tp(role), flag(f"{role}_tp")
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


def shared_config_of(place: RankInfo, settings: NodeSettings, config: ModelConfig) -> dict[str, str]:
    return {
        "pd version": version("pd-serve"),
        "role": place.role,
        flag(f"{place.role}_tp"): str(place.world_size),
        "model config": config.digest(),
        **{flag(name): str(getattr(settings, name) or "unset") for name in _SHARED},
    }


def describe_mismatch(own: dict[str, str], rank: int, theirs: dict[str, str]) -> str | None:
    name = next((name for name in own if own[name] != theirs.get(name)), None)
    return name and f"the ranks differ in {name}: rank 0 has {own[name]}, and rank {rank} has {theirs.get(name)}"

"""What a rank finds out before it loads: its model, its size, its transports and its addresses."""

import logging
from dataclasses import dataclass
from pathlib import Path

from pd.checkpoint.files import ModelFiles
from pd.config.settings import ANY_ADDRESS, KV_PORTS, NodeSettings
from pd.distributed.rank_info import RankInfo
from pd.errors import StartupError
from pd.files import cache_directory
from pd.models.base import ModelConfig
from pd.models.registry import parse_config
from pd.node.routers import RouterConnections
from pd.runtime.resources import available_bytes, usable_cores
from pd.worker.memory_plan import MemoryPlan, plan_this_node, transport_options
from wire.transports.base import Binding, Transport, TransportUnavailable
from wire.transports.registry import usable_transports
from wire.transports.sockets import is_loopback

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Survey:
    cache: Path
    files: ModelFiles
    config: ModelConfig
    size: MemoryPlan
    transports: tuple[Transport, ...]


def survey(settings: NodeSettings, place: RankInfo) -> Survey:
    cache = cache_directory(settings.cache_dir)
    files = ModelFiles(settings.model, cache, settings.revision)
    config = parse_config(files.config())
    size = plan_this_node(settings, config, usable_cores(), available_bytes(), place.counts)
    try:
        transports = usable_transports(transport_options(settings, size))
    except TransportUnavailable as error:
        raise StartupError(str(error)) from error
    return Survey(cache, files, config, size, transports)


async def find_binding(settings: NodeSettings, place: RankInfo, routers: RouterConnections) -> Binding:
    host = await advertised(settings.cluster_host, settings, routers) if place.role == "decode" else None
    if settings.cluster_host == ANY_ADDRESS and host and is_loopback(host):
        log.warning("only prefill nodes of this host can reach %s; for others, set --advertise-host", host)
    return Binding(settings.cluster_host, settings.kv_port and settings.kv_port + KV_PORTS * place.rank, host)


async def advertised(bound: str, settings: NodeSettings, routers: RouterConnections) -> str:
    """Where others reach a port that is bound to this address. One on loopback is for this host alone."""
    if bound in (ANY_ADDRESS, "::"):
        return settings.advertise_host or await routers.own_address()
    return bound if is_loopback(bound) else settings.advertise_host or bound

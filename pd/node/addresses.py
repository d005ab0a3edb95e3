"""Works out the addresses that a node dials, listens on and advertises."""

import logging

from pd.config.settings import ANY_ADDRESS, KV_PORTS, NodeSettings
from pd.distributed.rank_info import RankInfo
from pd.node.routers import RouterConnections
from pd.runtime.secret import load_secrets
from wire.transports.base import Binding
from wire.transports.sockets import is_loopback

log = logging.getLogger(__name__)


def router_addresses(settings: NodeSettings) -> list[str]:
    return [address.strip() for address in settings.router.split(",")]


def node_secrets(settings: NodeSettings, *other_addresses: str) -> tuple[str, ...]:
    """Loads the cluster's secrets, for a node that listens on --cluster-host and dials its routers and these others."""
    addresses = (*router_addresses(settings), *other_addresses)
    return load_secrets(settings, [settings.cluster_host, *(address.rpartition(":")[0] for address in addresses)])


async def find_binding(settings: NodeSettings, info: RankInfo, routers: RouterConnections) -> Binding:
    """Returns where this rank listens for KV, and the host that it tells prefill nodes. Only decode nodes listen."""
    host = await advertised_host(settings.cluster_host, settings, routers) if info.role == "decode" else None
    if settings.cluster_host == ANY_ADDRESS and host and is_loopback(host):
        log.warning("only prefill nodes of this host can reach %s; for others, set --advertise-host", host)
    first_port = settings.kv_port + KV_PORTS * info.rank if settings.kv_port else 0  # 0 takes any free ports.
    return Binding(settings.cluster_host, first_port, host)


async def advertised_host(bound: str, settings: NodeSettings, routers: RouterConnections) -> str:
    """Returns the host at which others reach a port that is bound to this address."""
    if bound in (ANY_ADDRESS, "::"):
        return settings.advertise_host or await routers.own_address()
    if is_loopback(bound):  # Only this host can reach it, whatever --advertise-host says.
        return bound
    return settings.advertise_host or bound

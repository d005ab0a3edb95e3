"""Takes a node from its settings to serving. It says Hello only once its engine is loaded and warm."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass, replace

from pd.config import capabilities
from pd.config.compatibility import check_compatibility
from pd.config.settings import NodeSettings
from pd.distributed.channel import RankHandler, RankLost
from pd.distributed.leader import LeaderRank
from pd.distributed.rank_info import RankInfo, find_rank_info, shared_config_of
from pd.errors import StartupError
from pd.models.base import ModelConfig
from pd.node.follower import WorkerProcess
from pd.node.preflight import check_features
from pd.node.role import LoadedEngine, NodeContext, NodeRole, RankPool
from pd.node.routers import RouterConnections
from pd.node.server import NodeServer, Traits, node_secrets, router_addresses
from pd.node.service import EngineLoop
from pd.node.survey import Survey, find_binding, survey
from pd.runtime.gpus import resolve_device
from pd.runtime.process import StartupReporter, first_error
from wire.messages import Role
from wire.process import die_with_parent
from wire.transports.sockets import is_loopback


@dataclass(frozen=True)
class NodeKind:
    role: Role
    make_role: Callable[[LoadedEngine, NodeContext], NodeRole]
    make_io: Callable[[RankPool], RankHandler]


async def run_node(kind: NodeKind, settings: NodeSettings, report: StartupReporter) -> None:
    check_compatibility(settings, [kind.role])
    settings = resolve_device(settings)
    place = find_rank_info(kind.role, settings)
    if (
        kind.role == "decode"
        and is_loopback(settings.cluster_host)
        and not is_loopback(settings.advertise_host or "localhost")
    ):
        raise StartupError("--advertise-host needs a --cluster-host that others can reach, such as 0.0.0.0")
    cluster_secrets = node_secrets(settings, place.leader)
    if place.rank == 0:
        await _LeaderStartup(kind, place, settings, cluster_secrets, report).run()
        return

    if place.rank != place.local.start:
        die_with_parent()
    found = await asyncio.to_thread(survey, settings, place)
    routers = RouterConnections([*router_addresses(settings), place.leader], "", cluster_secrets)
    binding = await find_binding(settings, place, routers)
    await WorkerProcess(place, settings, found, cluster_secrets, report).run(binding, kind.make_io)


class _LeaderStartup:
    """Of rank 0, which may be the only one."""

    def __init__(
        self,
        kind: NodeKind,
        place: RankInfo,
        settings: NodeSettings,
        cluster_secrets: tuple[str, ...],
        report: StartupReporter,
    ) -> None:
        self._kind = kind
        self._place = place
        self._settings = settings
        self._leader = LeaderRank(place, settings.stall_timeout, cluster_secrets[0]) if place.world_size > 1 else None
        self._joining = NodeServer(
            kind.role, settings, cluster_secrets, report, self._leader.joins if self._leader else {}
        )

    async def run(self) -> None:
        await self._joining.listen()
        found = await asyncio.to_thread(survey, self._settings, self._place)
        model = (found.files, found.config, found.size.layout, found.cache)
        await asyncio.to_thread(check_features, self._kind.role, self._settings, *model)
        if self._leader is None:
            await self._serve(found)
            return

        try:
            async with self._leader.together():
                self._joining.progress(f"waiting for its {self._place.world_size} ranks")
                terms = shared_config_of(self._place, self._settings, found.config)
                pages = await self._leader.assemble(terms, found.size.pages)
                await self._serve(replace(found, size=replace(found.size, pages=pages)))
        except* RankLost as lost:
            self._joining.give_up(str(first_error(lost)))
            raise

    async def _serve(self, found: Survey) -> None:
        settings, joining = self._settings, self._joining
        parts = await asyncio.to_thread(self._load, found)

        joining.progress(f"joining the router at {settings.router}")
        binding = await find_binding(settings, self._place, joining.routers)
        own = self._kind.make_io(RankPool(0, parts.memory, parts.layout, parts.transports, binding))
        shell = joining.shell(binding, [own, *(self._leader.channels if self._leader else ())])
        role = parts.additions.around(self._kind.make_role(parts, shell), shell)
        await role.open()
        if self._leader is not None:
            self._leader.patience_s = settings.stall_timeout

        await joining.serve(role, EngineLoop(parts, shell.step_thread), shell, _traits(found.config, parts))

    def _load(self, found: Survey) -> LoadedEngine:
        found.files.weights()

        from pd.node.loading import build_engine  # torch takes seconds, so it waits until the cheap checks pass.

        model, progress = (found.config, found.files, found.size, found.cache), self._joining.progress
        return build_engine(self._kind.role, self._settings, *model, found.transports, progress, self._leader)


def _traits(config: ModelConfig, parts: LoadedEngine) -> Traits:
    return Traits(
        engine=capabilities.ENGINE,
        config=config,
        fingerprint=parts.fingerprint,
        arithmetic_id=parts.arithmetic_id,
        capabilities=parts.capabilities,
        layout=parts.layout,
        max_requests=parts.max_requests,
        transports=tuple(transport.name for transport in parts.transports),
        additions=parts.additions,
    )

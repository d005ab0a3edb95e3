"""Takes a node process from its settings to serving. The node says Hello only once its engine is loaded and warm."""

import asyncio
import gc
from collections.abc import Callable
from dataclasses import dataclass

from pd.config import capabilities
from pd.config.compatibility import check_compatibility
from pd.config.settings import NodeSettings
from pd.distributed.channel import RankLost
from pd.distributed.leader import LeaderRank
from pd.distributed.rank_info import RankInfo, find_rank_info, shared_config_of
from pd.errors import StartupError
from pd.node.addresses import find_binding, node_secrets, router_addresses
from pd.node.follower import WorkerProcess
from pd.node.planning import find_transports, plan_worker, with_pages
from pd.node.preflight import check_features
from pd.node.role import LoadedEngine, MakeTransferHandler, NodeContext, NodeRole
from pd.node.routers import RouterConnections
from pd.node.server import NodeServer
from pd.node.service import EngineLoop
from pd.runtime.gpus import resolve_device
from pd.runtime.process import StartupReporter, first_error, tune_gc
from pd.runtime.resources import available_bytes, usable_cores
from pd.worker.spec import WorkerSpec
from wire.messages import Role
from wire.process import die_with_parent
from wire.transports.base import Transport
from wire.transports.sockets import is_loopback


@dataclass(frozen=True)
class NodeKind:
    """What prefill_node and decode_node each bring to the start-up that they share."""

    role: Role
    make_role: Callable[[LoadedEngine, NodeContext], NodeRole]  # on rank 0
    make_transfer_handler: MakeTransferHandler  # on every rank


async def run_node(kind: NodeKind, settings: NodeSettings, report: StartupReporter) -> None:
    """Runs this process as one rank of a node, and returns once the node is drained."""
    check_compatibility(settings, [kind.role])
    settings = resolve_device(settings)
    info = find_rank_info(kind.role, settings)
    advertises_other_host = not is_loopback(settings.advertise_host or "localhost")
    if kind.role == "decode" and is_loopback(settings.cluster_host) and advertises_other_host:
        raise StartupError("--advertise-host needs a --cluster-host that others can reach, such as 0.0.0.0")
    cluster_secrets = node_secrets(settings, info.leader)
    if info.rank == 0:
        await _LeaderStartup(kind, info, settings, cluster_secrets, report).run()
        return

    if info.rank != info.local.start:
        die_with_parent()
    spec, transports = await asyncio.to_thread(_plan_rank, info, settings)
    routes = RouterConnections([*router_addresses(settings), info.leader], "", cluster_secrets)  # never dialled
    binding = await find_binding(settings, info, routes)
    await WorkerProcess(info, spec, cluster_secrets, report).run(transports, binding, kind.make_transfer_handler)


def _plan_rank(info: RankInfo, settings: NodeSettings) -> tuple[WorkerSpec, tuple[Transport, ...]]:
    spec = plan_worker(info.role, settings, usable_cores(), available_bytes(), info.counts)
    return spec, find_transports(spec)


class _LeaderStartup:
    """Starts rank 0, which may be the only rank."""

    def __init__(
        self,
        kind: NodeKind,
        info: RankInfo,
        settings: NodeSettings,
        cluster_secrets: tuple[str, ...],
        report: StartupReporter,
    ) -> None:
        self._kind = kind
        self._info = info
        self._settings = settings
        self._leader = LeaderRank(info, settings.stall_timeout, cluster_secrets[0]) if info.world_size > 1 else None
        joins = self._leader.joins if self._leader else {}
        self._server = NodeServer(kind.role, settings, cluster_secrets, report, joins)

    async def run(self) -> None:
        settings = self._settings
        await self._server.listen()
        spec, transports = await asyncio.to_thread(_plan_rank, self._info, settings)
        await asyncio.to_thread(
            check_features, self._kind.role, settings, spec.files, spec.config, spec.plan.layout, spec.cache_dir
        )
        if self._leader is None:
            await self._load_and_serve(spec, transports)
            return

        try:
            async with self._leader.connected():
                self._server.report_progress(f"waiting for its {self._info.world_size} ranks")
                shared_config = shared_config_of(self._info, settings, spec.config)
                pages = await self._leader.admit_ranks(shared_config, spec.plan.pages)
                await self._load_and_serve(with_pages(spec, pages), transports)
        except* RankLost as lost:
            self._server.give_up(str(first_error(lost)))
            raise

    async def _load_and_serve(self, spec: WorkerSpec, transports: tuple[Transport, ...]) -> None:
        server = self._server
        loaded = await asyncio.to_thread(self._load, spec, transports)

        server.report_progress(f"joining the router at {self._settings.router}")
        binding = await find_binding(self._settings, self._info, server.routers)
        own_handler = self._kind.make_transfer_handler(0, loaded.memory, loaded.layout, transports, binding)
        context = server.make_context(binding, [own_handler, *(self._leader.channels if self._leader else ())])
        role = self._kind.make_role(loaded, context)
        for wrap in loaded.role_wrappers:
            role = wrap(role, context)
        await role.open()
        if self._leader is not None:
            self._leader.silence_timeout_s = self._settings.stall_timeout

        hello = await server.make_hello(
            role,
            spec.config,
            engine=capabilities.ENGINE,
            fingerprint=loaded.fingerprint,
            arithmetic_id=loaded.arithmetic_id,
            engine_capabilities=loaded.capabilities,
            layout=loaded.layout,
            pages=loaded.engine.pool.total,
            max_requests=loaded.max_requests,
            transports=tuple(transport.name for transport in transports),
            pages_offloaded=loaded.pages_offloaded,
            compress_above=loaded.compress_above,
        )
        await server.serve(role, EngineLoop(loaded, context.step_thread), context, hello)

    def _load(self, spec: WorkerSpec, transports: tuple[Transport, ...]) -> LoadedEngine:
        spec.files.weights()

        # torch takes seconds to import, so that waits until the cheap checks have passed.
        from pd.node.loading import build_engine

        loaded = build_engine(self._kind.role, spec, transports, self._server.report_progress, self._leader)
        gc.collect()  # Loading leaves tensors in reference cycles, which must not become permanent.
        tune_gc()
        return loaded

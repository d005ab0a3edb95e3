"""Builds a warm engine on rank 0's share of the model."""

from collections.abc import Callable
from pathlib import Path

from pd.checkpoint.files import ModelFiles
from pd.checkpoint.tokenizer import export_tokenizer
from pd.compression.fitting import install_compression
from pd.config import NodeSettings
from pd.core.pool import PagePool
from pd.core.scheduler import Scheduler, TokenBudget
from pd.core.states import RecurrentStateCache
from pd.engine import Engine
from pd.models.base import ModelConfig
from pd.models.ranks import TPGroup
from pd.node.assembly import EngineBuilder
from pd.node.role import LoadedEngine
from pd.node.self_test import check_model, check_rank
from pd.node.share import Worker
from pd.node.sizing import MemoryPlan
from pd.node.warming import warm_up
from pd.ranks.leader import LeaderRank
from pd.ranks.lockstep import TorchTPGroup
from pd.ranks.passes import DistributedExecutor, RankExecutor, convene
from pd.residency.fitting import install_sparse_kv
from pd.runner import ModelRunner
from pd.speculation.fitting import install_spec_decode
from pd.speculation.mtp import MTPRunner
from pd.tiers.fitting import install_kv_offload
from wire.messages import Role
from wire.transports.base import Transport

FEATURES = (install_kv_offload, install_sparse_kv, install_spec_decode, install_compression)


def build_engine(
    role: Role,
    settings: NodeSettings,
    config: ModelConfig,
    files: ModelFiles,
    size: MemoryPlan,
    cache: Path,
    transports: tuple[Transport, ...],
    report: Callable[[str], None],
    leader: LeaderRank | None = None,
) -> LoadedEngine:
    """For rank 0. With a leader, the other ranks are loading meanwhile."""
    tokenizer = export_tokenizer(files, cache) if role == "decode" else None
    lockstep = leader and TorchTPGroup(leader)
    ranks = lockstep or TPGroup()
    share = Worker(role, settings, config, files, size, cache, ranks, report)
    if leader and lockstep:
        convene(leader, lockstep, share.shared_config, share.device)
    (memory, own), size, device = share.open_pool(), share.plan, share.device
    passes = DistributedExecutor(RankExecutor(own, lockstep), leader) if leader and lockstep else own
    if share.limits.with_mtp:
        runner: ModelRunner = MTPRunner(passes, device, own.sampled_tokens, size.layout.page_tokens)
    else:
        runner = ModelRunner(passes, device, own.sampled_tokens)

    exact = device.ops.exact
    if settings.device == "cuda":
        exact &= check_rank(share, own, ranks, report)
    with device.startup_errors():
        warm_up(runner, own, share)
    if settings.device == "cuda" and device.ops.exact:
        exact &= check_model(share, passes, config.vocab_size)

    budget = TokenBudget(settings.chunk_tokens, settings.shared_chunk_tokens)
    pool = PagePool(size.pages, size.layout.page_tokens)
    states = RecurrentStateCache(size.state_slots, pool) if size.state_slots else None
    scheduler = Scheduler(pool, budget, states)
    assembly = EngineBuilder(
        role, settings, config, files, cache, report, share, memory, own, passes, runner, scheduler
    )
    with device.startup_errors():
        for fit in FEATURES:
            fit(assembly)

    overlap = runner.overlap if device.is_asynchronous else None
    return LoadedEngine(
        engine=Engine(scheduler, runner, overlap=overlap, hooks=assembly.hooks, events=assembly.events),
        additions=assembly.additions,
        progress=device.ops.progress,
        memory=memory,
        transports=transports,
        layout=size.layout,
        fingerprint=share.fingerprint,
        arithmetic_id=share.arithmetic_id,
        exact=exact,
        vendor_matmul=settings.matmul == "vendor",
        vocabulary=config.vocab_size,
        max_length=share.limits.context,
        max_requests=share.limits.requests,
        max_writers=settings.max_writers,
        tokenizer=tokenizer,
        cores=share.cores,
    )

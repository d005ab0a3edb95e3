"""Builds a warm engine on rank 0's share of the model."""

from collections.abc import Callable
from pathlib import Path

from pd.checkpoint.files import ModelFiles
from pd.checkpoint.tokenizer import export_tokenizer
from pd.config.settings import NodeSettings
from pd.core.engine import Engine
from pd.core.page_pool import PagePool
from pd.core.recurrent_state import RecurrentStateCache
from pd.core.scheduler import Scheduler, TokenBudget
from pd.distributed.collectives import TorchTPGroup
from pd.distributed.executor import DistributedExecutor, RankExecutor, convene
from pd.distributed.leader import LeaderRank
from pd.models.base import ModelConfig
from pd.models.parallel import TPGroup
from pd.node.builder import EngineBuilder
from pd.node.features.compression import install_compression
from pd.node.features.kv_offload import install_kv_offload
from pd.node.features.sparse_kv import install_sparse_kv
from pd.node.features.spec_decode import install_spec_decode
from pd.node.role import LoadedEngine
from pd.node.self_test import check_model, check_rank
from pd.spec_decode.drafters.mtp import MTPRunner
from pd.worker.memory_plan import MemoryPlan
from pd.worker.model_runner import ModelRunner
from pd.worker.worker import Worker, warm_up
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

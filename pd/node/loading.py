"""Builds a warm engine on rank 0's share of the model."""

from collections.abc import Callable
from pathlib import Path

from pd.checkpoint.files import ModelFiles
from pd.checkpoint.tokenizer import export_tokenizer
from pd.compression.fitting import fit_compression
from pd.config import NodeSettings
from pd.core.pool import PagePool
from pd.core.scheduler import Budget, Scheduler
from pd.core.states import RecurrentStates
from pd.engine import Engine
from pd.models.base import ModelConfig
from pd.models.ranks import Ranks
from pd.node.assembly import Assembly
from pd.node.role import Parts
from pd.node.self_test import check_model, check_rank
from pd.node.share import Share
from pd.node.sizing import Size
from pd.node.warming import warm_up
from pd.ranks.leader import Leader
from pd.ranks.lockstep import Lockstep
from pd.ranks.passes import AllPasses, PassesInStep, convene
from pd.residency.fitting import fit_residency
from pd.runner import ModelRunner
from pd.speculation.fitting import fit_speculation
from pd.speculation.mtp import PredictingRunner
from pd.tiers.fitting import fit_tiers
from wire.messages import Role
from wire.transports.base import Transport

ACCELERATIONS = (fit_tiers, fit_residency, fit_speculation, fit_compression)


def load_parts(
    role: Role,
    settings: NodeSettings,
    config: ModelConfig,
    files: ModelFiles,
    size: Size,
    cache: Path,
    transports: tuple[Transport, ...],
    report: Callable[[str], None],
    leader: Leader | None = None,
) -> Parts:
    """For rank 0. With a leader, the other ranks are loading meanwhile."""
    tokenizer = export_tokenizer(files, cache) if role == "decode" else None
    lockstep = leader and Lockstep(leader)
    ranks = lockstep or Ranks()
    share = Share(role, settings, config, files, size, cache, ranks, report)
    if leader and lockstep:
        convene(leader, lockstep, share.terms, share.device)
    (memory, own), size, device = share.open_pool(), share.size, share.device
    passes = AllPasses(PassesInStep(own, lockstep), leader) if leader and lockstep else own
    if share.limits.predicts:
        runner: ModelRunner = PredictingRunner(passes, device, own.drawn, size.layout.page_tokens)
    else:
        runner = ModelRunner(passes, device, own.drawn)

    exact = device.ops.exact
    if settings.device == "cuda":
        exact &= check_rank(share, own, ranks, report)
    with device.starting():
        warm_up(runner, own, share)
    if settings.device == "cuda" and device.ops.exact:
        exact &= check_model(share, passes, config.vocab_size)

    budget = Budget(settings.chunk_tokens, settings.shared_chunk_tokens)
    pool = PagePool(size.pages, size.layout.page_tokens)
    states = RecurrentStates(size.state_slots, pool) if size.state_slots else None
    scheduler = Scheduler(pool, budget, states)
    assembly = Assembly(role, settings, config, files, cache, report, share, memory, own, passes, runner, scheduler)
    with device.starting():
        for fit in ACCELERATIONS:
            fit(assembly)

    overlap = runner.overlap if device.is_asynchronous else None
    return Parts(
        engine=Engine(scheduler, runner, overlap=overlap, aids=assembly.aids, events=assembly.events),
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

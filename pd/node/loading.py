"""Loads a worker on any rank, and builds a warm engine around it on rank 0. Importing this module imports torch."""

from collections.abc import Callable

from pd.checkpoint.tokenizer import export_tokenizer
from pd.core.page_pool import PagePool
from pd.core.recurrent_state import RecurrentStateCache
from pd.core.scheduler import Scheduler, TokenBudget
from pd.distributed.channel import STARTUP_STALL_TIMEOUTS
from pd.distributed.collectives import TorchTPGroup
from pd.distributed.executor import DistributedExecutor, RankExecutor
from pd.distributed.leader import LeaderRank
from pd.models.parallel import TPGroup
from pd.node.builder import EngineBuilder
from pd.node.features.compression import install_compression, load_scorer
from pd.node.features.kv_offload import install_kv_offload
from pd.node.features.sparse_kv import install_sparse_kv
from pd.node.features.spec_decode import install_spec_decode, load_draft_model
from pd.node.role import LoadedEngine
from pd.node.self_test import check_model, check_rank
from pd.spec_decode.drafters.mtp import MTPRunner
from pd.worker.executor import Executor
from pd.worker.model_runner import ModelRunner
from pd.worker.spec import WorkerSpec
from pd.worker.worker import Worker
from wire.messages import Role
from wire.transports.base import Transport

FEATURES = (install_kv_offload, install_sparse_kv, install_spec_decode, install_compression)


def load_rank(spec: WorkerSpec, tp: TorchTPGroup, report: Callable[[str], None]) -> Worker:
    """Loads and prepares a rank other than rank 0, while `load_builder` runs there."""
    worker = Worker(spec, tp, report)
    _prepare_rank(worker, tp, report)
    return worker


def build_engine(
    role: Role,
    spec: WorkerSpec,
    transports: tuple[Transport, ...],
    report: Callable[[str], None],
    leader: LeaderRank | None = None,
) -> LoadedEngine:
    """Returns rank 0's warm engine, with every feature that the settings turn on."""
    tokenizer = export_tokenizer(spec.files, spec.cache_dir) if role == "decode" else None
    builder = load_builder(role, spec, report, leader)
    with builder.worker.device.startup_errors():
        for install in FEATURES:
            install(builder)
    return builder.build(transports, tokenizer)


def load_builder(
    role: Role, spec: WorkerSpec, report: Callable[[str], None], leader: LeaderRank | None = None
) -> EngineBuilder:
    """Loads rank 0 and warms up all ranks, but installs no feature. With a leader, the other ranks load meanwhile."""
    tp = None if leader is None else TorchTPGroup(leader)
    worker = Worker(spec, tp or TPGroup(), report)

    # A second model takes its memory first, because a GPU gives all that is left to the KV pool.
    settings = spec.settings
    draft_model = None
    scorer = None
    with worker.device.startup_errors():
        if role == "decode" and settings.draft_model is not None:
            draft_model = load_draft_model(worker, settings.draft_model, report)
        if role == "prefill" and settings.compress_model is not None:
            scorer = load_scorer(worker, settings.compress_model, report)
    _prepare_rank(worker, tp, report)

    executor: Executor = worker.executor
    if leader is not None and tp is not None:
        executor = DistributedExecutor(RankExecutor(worker.executor, tp), leader, worker.limits.sequences)
    runner = _make_runner(worker, executor)
    with worker.device.startup_errors():
        worker.warm_up(runner)
    if spec.settings.device == "cuda" and worker.device.ops.exact:
        worker.exact &= check_model(worker, executor)
    return EngineBuilder(role, worker, executor, runner, _make_scheduler(worker), draft_model, scorer)


def _prepare_rank(worker: Worker, tp: TorchTPGroup | None, report: Callable[[str], None]) -> None:
    """Forms the process group, allocates the KV cache, and tunes and self-tests a GPU.

    Every rank of a node calls it at the same time. A node of one rank passes no `tp`.
    """
    spec = worker.spec
    if tp is not None:
        tp.init_process_group(worker.device, worker.shared_config)
    if spec.settings.device == "cuda" and spec.settings.tuning_budget > 0:
        _enable_tuning(worker, report)
    worker.allocate_cache()
    if spec.settings.device == "cuda":
        worker.exact &= check_rank(worker, report)


def _enable_tuning(worker: Worker, report: Callable[[str], None]) -> None:
    """Lets a GPU tune its matmuls before it sizes its pool. The self-test comes later, and so runs what was chosen."""
    from pd.backends.cuda.gpu import TritonDevice  # It needs Triton, which a CPU node does without.

    budget_s = worker.spec.settings.tuning_budget
    if worker.tp.size > 1:  # A rank that has finished waits for the others in a collective, which has a timeout.
        budget_s = min(budget_s, STARTUP_STALL_TIMEOUTS * worker.spec.settings.stall_timeout / 2)
    assert isinstance(worker.device, TritonDevice)
    with worker.device.startup_errors():
        worker.device.enable_tuning(worker.spec.cache_dir, report, budget_s=budget_s, num_ranks=worker.tp.size)


def _make_runner(worker: Worker, executor: Executor) -> ModelRunner:
    """Returns the model runner. With MTP, both roles run that layer after each pass, since pages hold its KV too."""
    sampled_tokens = worker.executor.sampled_tokens
    if worker.limits.with_mtp:
        return MTPRunner(executor, worker.device, sampled_tokens, worker.plan.layout.page_tokens)
    return ModelRunner(executor, worker.device, sampled_tokens)


def _make_scheduler(worker: Worker) -> Scheduler:
    settings = worker.spec.settings
    plan = worker.plan
    pool = PagePool(plan.pages, plan.layout.page_tokens)
    states = RecurrentStateCache(plan.state_slots, pool) if plan.state_slots else None
    budget = TokenBudget(settings.chunk_tokens, settings.shared_chunk_tokens, worker.device.is_asynchronous)
    return Scheduler(pool, budget, states, has_two_formulas=worker.config.has_two_formulas)

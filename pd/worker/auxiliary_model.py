"""A small second model that rank 0 runs by itself, on the node's cores and with a pool of its own."""

from pathlib import Path

from pd.backends.device import Device
from pd.checkpoint.files import ModelFiles
from pd.core.page_pool import PagePool
from pd.core.scheduler import Scheduler, TokenBudget
from pd.models.parallel import TPGroup
from pd.models.registry import parse_config
from pd.node.builder import EngineBuilder
from pd.node.preflight import blamed_on
from pd.runtime.resources import available_bytes
from pd.worker.executor import BatchLimits, LocalExecutor
from pd.worker.memory_plan import plan_node
from pd.worker.model_runner import ModelRunner
from pd.worker.worker import Worker


class AuxiliaryModel(Worker):
    """Only the step's thread may use it."""

    def __init__(self, assembly: EngineBuilder, flag: str, model: str, kv_tokens: int, sequences: int) -> None:
        """`sequences`: the most that one pass takes."""
        self._lender, self._sequences = assembly.worker, sequences
        with blamed_on(flag):
            files = ModelFiles(model, assembly.cache)
            self.config = parse_config(files.config())
            own = {"kv_tokens": kv_tokens, "speculate": "none", "offload": False}
            settings = assembly.settings.model_copy(update=own)
            size = plan_node(settings, self.config, 1, assembly.worker.plan.threads, available_bytes())
            super().__init__("prefill", settings, self.config, files, size, assembly.cache, TPGroup(), assembly.report)
            self._memory, pool = self.device.make_pool(size.pool_bytes, shareable=False)
            self.executor = LocalExecutor(self._model, self.device, TPGroup(), pool, size, self.limits)

        self.pages = pool.view(-1, size.layout.page_bytes)
        self.runner = ModelRunner(self.executor, self.device, self.executor.sampled_tokens)
        budget = TokenBudget(settings.chunk_tokens, settings.chunk_tokens)
        self.scheduler = Scheduler(PagePool(size.pages, size.layout.page_tokens), budget)

    @property
    def limits(self) -> BatchLimits:
        rows, context = self._settings.chunk_tokens + self._sequences, min(self.config.context, self.plan.kv_tokens)
        return BatchLimits(rows, self._sequences, context, self.config.hidden_size)

    def _open_cpu(self, cache: Path, files: ModelFiles) -> Device:
        self.cores = self._lender.cores
        return super()._open_cpu(cache, files)

"""A small second model beside the served one: a draft model, or the scorer of prompt compression."""

from collections.abc import Callable

from pd.checkpoint.files import ModelFiles
from pd.core.page_pool import PagePool
from pd.core.scheduler import Scheduler, TokenBudget
from pd.models.parallel import TPGroup
from pd.models.registry import parse_config
from pd.runtime.resources import available_bytes
from pd.worker.executor import LocalExecutor
from pd.worker.memory_plan import plan_node
from pd.worker.model_runner import ModelRunner
from pd.worker.spec import WorkerSpec
from pd.worker.worker import Worker


class AuxiliaryModel(Worker):
    """A worker that rank 0 runs alone, on the main worker's cores, with its own pool, runner and scheduler.

    One thread at a time may use it. Once the node is serving, its forward passes run on the step thread.
    """

    def __init__(
        self, main: Worker, model: str, kv_tokens: int, max_sequences: int, report: Callable[[str], None]
    ) -> None:
        """Loads the model, with a pool of `kv_tokens` (on a GPU too) and room for `max_sequences` in a batch."""
        cache_dir = main.spec.cache_dir
        files = ModelFiles(model, cache_dir)
        config = parse_config(files.config())
        settings = main.spec.settings.model_copy(update={"kv_tokens": kv_tokens, "speculate": "none", "offload": False})
        plan = plan_node(settings, config, 1, main.plan.threads, available_bytes())
        spec = WorkerSpec(settings, files, config, cache_dir, plan, max_requests=max_sequences, shareable_pool=False)
        super().__init__(spec, TPGroup(), report, main.cores)

        self.memory, pool = self.device.make_pool(plan.pool_bytes, shareable=spec.shareable_pool)
        self.executor = LocalExecutor(self._model, self.device, self.tp, pool, plan, self.limits)
        self.pages = pool.view(-1, plan.layout.page_bytes)
        self.runner = ModelRunner(self.executor, self.device, self.executor.sampled_tokens)
        budget = TokenBudget(settings.chunk_tokens, settings.chunk_tokens)
        self.scheduler = Scheduler(PagePool(plan.pages, plan.layout.page_tokens), budget)

"""Loads one rank's shard of the model, and allocates its KV cache. Importing this module imports torch."""

import logging
from collections.abc import Callable
from dataclasses import replace
from importlib.util import find_spec

import torch

from pd.backends.cpu.backend import CpuBackend
from pd.backends.cpu.isa import Isa, best_isa
from pd.backends.cpu.packing import packed_directory
from pd.backends.device import Device
from pd.backends.numerics import NUMERICS_VERSION
from pd.backends.reference import ReferenceBackend
from pd.checkpoint.hashing import Digests, WeightHasher
from pd.checkpoint.weights import CheckpointReader
from pd.core.sampling import sampling_at
from pd.errors import StartupError
from pd.models.base import NO_MTP_LAYER
from pd.models.loader import WeightLoader
from pd.models.parallel import TPGroup
from pd.runtime.cpu_sharing import CoreAllocation, allocate_cores
from pd.runtime.gpus import UNTESTED_CUDA_WARNING, assign_gpu
from pd.runtime.resources import usable_cores
from pd.worker.executor import BatchLimits, LocalExecutor
from pd.worker.logits_processors import warm_up_logits_processors
from pd.worker.memory_plan import MemoryPlan, fit_kv_cache, format_bytes
from pd.worker.model_runner import ModelRunner
from pd.worker.spec import WorkerSpec
from pd.worker.token_counts import TokenCounts
from wire.kv.memory import DeviceError, Memory
from wire.messages import SamplingParams

log = logging.getLogger(__name__)


class Worker:
    """Owns one rank's model, its KV cache, and the executor that runs a step's forward passes over them.

    It starts in two stages, because the ranks form their process group in between. The constructor loads the weights
    and needs no other rank. `allocate_cache` uses collectives, so all ranks call it at once.
    """

    # `allocate_cache` sets these two.
    memory: Memory
    executor: LocalExecutor

    fingerprint: str
    """Identifies the weights and their dtypes. With several ranks, it is known only after `allocate_cache`."""

    def __init__(
        self, spec: WorkerSpec, tp: TPGroup, report: Callable[[str], None], cores: CoreAllocation | None = None
    ) -> None:
        """Loads the weights. `report` shows progress. A second worker in a process takes the `cores` of the first."""
        self.spec = spec
        self.config = spec.config
        self.tp = tp
        self.plan = spec.plan if spec.verifies_drafts else replace(spec.plan, draft_tokens=0)
        self._settings = spec.settings
        self._report = report
        self._with_mtp = spec.settings.speculate == "mtp"

        report("loading weights")
        self._hasher = WeightHasher(spec.files.weights(), spec.cache_dir)
        with self._hasher:
            self._load_model(cores)
        if tp.size == 1:
            self._set_fingerprint()

        variant = "-fp8kv" * (spec.settings.kv_cache_dtype == "fp8") + f"-tp{tp.size}" * (tp.size > 1)
        self.arithmetic_id = f"v{NUMERICS_VERSION}-{self.device.ops.arithmetic_id}{variant}"
        self.exact = self.device.ops.exact
        """Whether results are batch-invariant. The self-test clears it if it finds otherwise."""

    @property
    def shared_config(self) -> dict[str, str]:
        """What the loaded ranks must agree on before they form a process group."""
        return {"weights": self._weights_summary, "arithmetic": self.arithmetic_id}

    @property
    def limits(self) -> BatchLimits:
        """The largest batch. On a GPU it may shrink in `allocate_cache`, along with the plan."""
        plan = self.plan
        requests = plan.sequences if self.spec.max_requests is None else self.spec.max_requests
        sequences = requests + plan.draft_tokens
        min_chunk_tokens = plan.layout.page_tokens if plan.state_slots else 1
        return BatchLimits(
            tokens=max(self._settings.chunk_tokens, min_chunk_tokens) + sequences,
            sequences=sequences,
            context=min(self.config.context, plan.kv_tokens),
            hidden_size=self.config.hidden_size,
            draft_tokens=plan.draft_tokens,
            with_mtp=self._with_mtp,
        )

    def allocate_cache(self) -> None:
        """Allocates the pool and creates the executor. On GPUs, the rank with the least free memory sets the size."""
        self._report("loading kernels (they are compiled on the first start)")
        with self.device.startup_errors():
            if self.tp.size > 1:
                self._set_fingerprint()
            available = self.device.available_pool_bytes(self._run_largest_batch)
            if available is not None:
                is_given = self._settings.kv_tokens is not None
                self.plan = fit_kv_cache(self.plan, self._min_over_ranks(available), is_given=is_given)
            self.memory, self.executor = self._make_executor(self.plan, self.device)

    def warm_up(self, runner: ModelRunner) -> None:
        """Runs a step of each graph batch size, with and without sampling, so that no request pays for a first run.

        First runs would also distort the measured step times. The largest batch goes first, so that the others can
        reuse its memory.
        """
        sampling = sampling_at(SamplingParams(seed=0, max_tokens=1), 1)
        limits = self.limits
        sizes = {1, *(size for size in self.device.graph_batch_sizes if size <= limits.tokens)}
        for num_tokens in sorted(sizes, reverse=True):
            padding = self.executor.padding_sequence(num_tokens)
            for samplings in ({}, dict.fromkeys(range(min(num_tokens, limits.sequences)), sampling)):
                if None in runner([replace(padding, samplings=samplings)]):
                    raise StartupError("the model's logits are not numbers; its weights are damaged")
        warm_up_logits_processors(self.device, self.config.vocab_size)

    def _load_model(self, cores: CoreAllocation | None) -> None:
        settings = self._settings
        config = self.config
        hasher = self._hasher

        reader = CheckpointReader(hasher.targets, config.quantization_config)
        if self._with_mtp:
            name = f"{config.mtp_module_names().eh_proj}.weight"
            if not reader.has(name):
                raise StartupError(f"{NO_MTP_LAYER}, and this one has no tensor {name}; try --speculate ngram")
        self._weights_summary = hasher.summary()
        if self.tp.size == 1:
            hasher.start_all()

        max_threads = settings.threads or usable_cores() // self.plan.local_ranks
        self.cores = cores or allocate_cores(self.plan.threads, max_threads, settings.host_nodes)
        torch.set_num_threads(self.plan.threads)
        self.device = self._open_gpu() if settings.device == "cuda" else self._open_cpu()
        with self.device.startup_errors():
            self._model = config.build(WeightLoader(reader, self.device.ops, self.tp, hasher), with_mtp=self._with_mtp)
        reader.reject_unused_tensors(config.num_hidden_layers, config.num_nextn_predict_layers or 0)
        hasher.finish()

    def _open_gpu(self) -> Device:
        if find_spec("triton") is None:
            raise StartupError("--device cuda needs Triton: pip install 'pd-serve[cuda]', or use --device cpu")

        from pd.backends.cuda.gpu import count_gpus, open_gpu

        settings = self._settings
        dtype = getattr(torch, self.plan.dtype)
        assignment = assign_gpu(count_gpus(), self.tp.rank, self.plan.local_ranks, settings.host_nodes)
        log.warning(UNTESTED_CUDA_WARNING)
        vendor_matmul = settings.matmul == "vendor"
        device = open_gpu(assignment, settings.gpu_memory, dtype, self.spec.cache_dir, vendor_matmul=vendor_matmul)

        counter = self.config.count_weights(self.tp.size, with_mtp=self._with_mtp)
        weight_bytes = counter.weight_bytes(dtype.itemsize, self.config.quantization_config)
        if weight_bytes > device.memory_budget:
            raise StartupError(
                f"too little GPU memory: a rank's weights take {format_bytes(weight_bytes)}, and it may have "
                f"{format_bytes(int(device.memory_budget))}; use more ranks or fewer nodes, or raise --gpu-memory"
            )
        return device

    def _open_cpu(self) -> Device:
        settings = self._settings
        dtype = getattr(torch, self.plan.dtype)
        int8 = settings.quantize == "int8"
        if settings.backend == "reference":
            return Device(ReferenceBackend(dtype, int8=int8))

        isa = best_isa() if settings.kernels == "auto" else Isa(settings.kernels)
        if isa not in (best_isa(), Isa.PORTABLE):
            raise StartupError(f"this processor lacks {isa}; use --kernels portable")
        cache_dir = self.spec.cache_dir
        packed_dir = packed_directory(cache_dir, self.spec.files.directory, self._weights_summary)
        confirm = self._hasher.require_unchanged
        return Device(CpuBackend(dtype, isa, self.cores, cache_dir, packed_dir, int8=int8, confirm_source=confirm))

    def _set_fingerprint(self) -> None:
        """Computes the fingerprint. Each rank has hashed only what it read, so the ranks first exchange digests."""
        if self.tp.size > 1:
            with self._hasher:
                self._hasher.exchange(self.tp.rank, self._all_gather_digests)
        dtypes = f"{self.plan.dtype} {self._settings.quantize} {self._settings.kv_cache_dtype}"
        self.fingerprint = self._hasher.fingerprint(self.config.digest(), dtypes)

    def _all_gather_digests(self, digests: Digests) -> Digests:
        return self.tp.all_gather(torch.from_numpy(digests).to(self.device.torch_device)).cpu().numpy()

    def _min_over_ranks(self, value: int) -> int:
        values = torch.tensor([[value]], device=self.device.torch_device)
        if self.tp.size > 1:
            values = self.tp.all_gather(values)
        return int(values.min())

    def _make_executor(self, plan: MemoryPlan, device: Device) -> tuple[Memory, LocalExecutor]:
        try:
            memory, pool = self.device.make_pool(plan.pool_bytes, shareable=self.spec.shareable_pool)
        except DeviceError as error:
            advice = "if other programs use that GPU, lower --gpu-memory"
            raise StartupError(f"the pool could not be made: {error}; {advice}") from error
        except OSError as error:
            raise StartupError(f"too little memory for the pool: {error.strerror}; lower --kv-tokens") from error
        return memory, LocalExecutor(self._model, device, self.tp, pool, plan, self.limits)

    def _run_largest_batch(self) -> None:
        """Runs the largest batch once, so that the device can measure the peak memory of its activations.

        That peak depends only on the shapes of the inputs, so a pool with no room for sequences will do.
        """
        empty_plan = replace(self.plan, pages=0, max_sequences=0, draft_tokens=0)
        _, executor = self._make_executor(empty_plan, self.device.without_graphs())
        counts = TokenCounts(self.device, self.limits.sequences, self.config.vocab_size)
        executor.forward([executor.padding_sequence(self.limits.tokens)], kv_only=False)
        executor.logits(list(range(self.limits.sequences))).clone()  # The logits processors work on a copy.
        del counts  # A node keeps this table from its first penalty on, so the peak must include it.

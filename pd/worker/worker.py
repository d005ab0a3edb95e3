"""Loads one rank's share of the model, and gives it a pool. This is where a node first imports torch.

Runs a model before any request does, so that no step pays for a first time, or is timed with it.
"""

import logging
from collections.abc import Callable
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

import torch

from pd.backends.cpu.backend import CpuBackend
from pd.backends.cpu.isa import Isa, best_isa
from pd.backends.cpu.packing import packed_directory
from pd.backends.device import Device
from pd.backends.numerics import NUMERICS_VERSION
from pd.backends.reference import ReferenceBackend
from pd.checkpoint.files import ModelFiles
from pd.checkpoint.hashing import Digests, WeightHasher
from pd.checkpoint.weights import CheckpointReader
from pd.config.settings import NodeSettings
from pd.core.engine import Work
from pd.core.sampling import sampling_at
from pd.errors import StartupError
from pd.models.base import NO_MTP_LAYER, ModelConfig
from pd.models.loader import WeightLoader
from pd.models.parallel import TPGroup
from pd.runtime.cpu_sharing import allocate_cores
from pd.runtime.gpus import UNTESTED_CUDA_WARNING, assign_gpu
from pd.runtime.resources import usable_cores
from pd.worker.executor import BatchLimits, LocalExecutor
from pd.worker.memory_plan import MemoryPlan, fit_kv_cache, format_bytes
from pd.worker.model_runner import ModelRunner
from wire.kv.memory import DeviceError, Memory
from wire.messages import Role, SamplingParams

log = logging.getLogger(__name__)


class Worker:
    def __init__(
        self,
        role: Role,
        settings: NodeSettings,
        config: ModelConfig,
        files: ModelFiles,
        plan: MemoryPlan,
        cache: Path,
        ranks: TPGroup,
        report: Callable[[str], None],
    ) -> None:
        self.plan = plan if role == "decode" else replace(plan, draft_tokens=0)
        self._role = role
        self._settings = settings
        self._config = config
        self._ranks = ranks
        self._report = report
        self._predicts = settings.speculate == "mtp"

        report("loading weights")
        self._dtypes = f"{plan.dtype} {settings.quantize} {settings.kv_cache_dtype}"
        self._hasher = WeightHasher(files.weights(), cache)
        with self._hasher:
            self._load(files, cache)
        if ranks.size == 1:
            self._set_fingerprint()

        variant = "-fp8kv" * (settings.kv_cache_dtype == "fp8") + f"-tp{ranks.size}" * (ranks.size > 1)
        self.arithmetic_id = f"v{NUMERICS_VERSION}-{self.device.ops.arithmetic_id}{variant}"

    def _load(self, files: ModelFiles, cache: Path) -> None:
        settings, config, size, hasher = self._settings, self._config, self.plan, self._hasher
        weights = CheckpointReader(hasher.targets, config.quantization_config)
        if self._predicts and not weights.has(name := f"{config.mtp_module_names().eh_proj}.weight"):
            raise StartupError(f"{NO_MTP_LAYER}, and this one has no tensor {name}; try --speculate ngram")
        self._summary = hasher.summary()
        if self._ranks.size == 1:
            hasher.start_all()

        self.cores = allocate_cores(
            size.threads, settings.threads or usable_cores() // size.local_ranks, settings.host_nodes
        )
        torch.set_num_threads(size.threads)
        self.device = self._open_gpu(cache) if settings.device == "cuda" else self._open_cpu(cache, files)
        with self.device.startup_errors():
            self._model = config.build(
                WeightLoader(weights, self.device.ops, self._ranks, hasher), with_mtp=self._predicts
            )
        weights.reject_unused_tensors(config.num_hidden_layers, config.num_nextn_predict_layers or 0)
        hasher.finish()

    def _set_fingerprint(self) -> None:
        """Sets `fingerprint`. With several ranks that needs the others' digests, so `open_pool` does it."""
        if self._ranks.size > 1:
            with self._hasher:
                self._hasher.exchange(self._ranks.rank, self._gather_digests)
        self.fingerprint = self._hasher.fingerprint(self._config.digest(), self._dtypes)

    def _gather_digests(self, digests: Digests) -> Digests:
        return self._ranks.all_gather(torch.from_numpy(digests).to(self.device.torch_device)).cpu().numpy()

    @property
    def shared_config(self) -> dict[str, str]:
        """What the ranks must agree on before they meet."""
        return {"weights": self._summary, "arithmetic": self.arithmetic_id}

    @property
    def limits(self) -> BatchLimits:
        settings, config, size = self._settings, self._config, self.plan
        sequences = size.draft_tokens + (size.sequences if self._role == "decode" else settings.prefill_queue)
        context = min(config.context, size.kv_tokens)
        rows = settings.chunk_tokens + sequences
        return BatchLimits(rows, sequences, context, config.hidden_size, size.draft_tokens, self._predicts)

    def open_pool(self) -> tuple[Memory, LocalExecutor]:
        """All ranks do this at once, after they have met."""
        self._report("loading kernels (they are compiled on the first start)")
        with self.device.startup_errors():
            if self._ranks.size > 1:
                self._set_fingerprint()
            if (room := self.device.available_pool_bytes(self._largest_pass)) is not None:
                rooms = torch.tensor([[room]], device=self.device.torch_device)
                room = int((self._ranks.all_gather(rooms) if self._ranks.size > 1 else rooms).min())
                self.plan = fit_kv_cache(self.plan, room, is_given=self._settings.kv_tokens is not None)
            return self._passes(self.plan, self.device)

    def _passes(self, size: MemoryPlan, device: Device) -> tuple[Memory, LocalExecutor]:
        try:
            memory, pool = self.device.make_pool(size.pool_bytes, shareable=self._role == "decode")
        except DeviceError as error:
            advice = "if other programs use that GPU, lower --gpu-memory"
            raise StartupError(f"the pool could not be made: {error}; {advice}") from error
        except OSError as error:
            raise StartupError(f"too little memory for the pool: {error.strerror}; lower --kv-tokens") from error
        return memory, LocalExecutor(self._model, device, self._ranks, pool, size, self.limits)

    def _largest_pass(self) -> None:
        """Operations take memory by the shapes of their inputs, so a pool with no room for sequences will do."""
        _, passes = self._passes(
            replace(self.plan, pages=0, max_sequences=0, draft_tokens=0), self.device.without_graphs()
        )
        passes.forward([passes.padding_sequence(self.limits.tokens)], kv_only=False)
        passes.logits(list(range(self.limits.sequences))).clone()  # Penalties take a copy.

    def _open_gpu(self, cache: Path) -> Device:
        if find_spec("triton") is None:
            raise StartupError("--device cuda needs Triton: pip install 'pd-serve[cuda]', or use --device cpu")

        from pd.backends.cuda.gpu import count_gpus, open_gpu

        settings, dtype = self._settings, getattr(torch, self.plan.dtype)
        seat = assign_gpu(count_gpus(), self._ranks.rank, self.plan.local_ranks, settings.host_nodes)
        log.warning(UNTESTED_CUDA_WARNING)
        device = open_gpu(seat, settings.gpu_memory, dtype, cache, vendor_matmul=settings.matmul == "vendor")

        census = self._config.count_weights(self._ranks.size, with_mtp=self._predicts)
        weights = census.weight_bytes(dtype.itemsize, self._config.quantization_config)
        if weights > device.memory_budget:
            sizes = f"a rank's weights take {format_bytes(weights)}, and it may have {format_bytes(int(device.memory_budget))}"
            raise StartupError(f"too little GPU memory: {sizes}; use more ranks or fewer nodes, or raise --gpu-memory")
        return device

    def _open_cpu(self, cache: Path, files: ModelFiles) -> Device:
        settings, dtype = self._settings, getattr(torch, self.plan.dtype)
        int8 = settings.quantize == "int8"
        if settings.backend == "reference":
            return Device(ReferenceBackend(dtype, int8=int8))

        isa = best_isa() if settings.kernels == "auto" else Isa(settings.kernels)
        if isa not in (best_isa(), Isa.PORTABLE):
            raise StartupError(f"this processor lacks {isa}; use --kernels portable")
        folder = packed_directory(cache, files.directory, self._summary)
        confirm = self._hasher.require_unchanged
        return Device(CpuBackend(dtype, isa, self.cores, cache, folder, int8=int8, confirm_source=confirm))


def warm_up(runner: ModelRunner, passes: LocalExecutor, share: Worker) -> None:
    """Each kind of pass, at each bucket. The largest goes first, so that the others can use its memory."""
    draw, limits = sampling_at(SamplingParams(seed=0, max_tokens=1), 1), share.limits
    for rows in sorted(
        {1, *(bucket for bucket in share.device.graph_batch_sizes if bucket <= limits.tokens)}, reverse=True
    ):
        tokens, start, pages, states, *_ = passes.padding_sequence(rows)
        for draws in ({}, dict.fromkeys(range(min(rows, limits.sequences)), draw)):
            if None in runner([Work(tokens, start, pages, draws, states=states)]):
                raise StartupError("the model's logits are not numbers; its weights are damaged")

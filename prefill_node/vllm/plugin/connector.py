"""The KV connector that vLLM loads: once in its scheduler, which holds blocks, and once in each rank, which sends."""

import re
from dataclasses import dataclass, replace
from typing import Any, NoReturn

from torch import Tensor
from vllm.distributed import get_tensor_model_parallel_rank
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorBase_V1, KVConnectorMetadata, KVConnectorRole

from prefill_node.vllm.plugin.caches import IncompatibleCache, VllmKVCache
from prefill_node.vllm.plugin.channels import RankEndpoint, SchedulerEndpoint, StagedKVSender, connect_to_node
from prefill_node.vllm.plugin.compatibility import rejection_reason
from prefill_node.vllm.plugin.messages import (
    JOB_KEY,
    BlocksHeld,
    BlockUsage,
    ConnectorConfig,
    JobStarted,
    VllmIncompatible,
    VllmRankHello,
    VllmSchedulerHello,
)
from wire.kv.layout import Layout
from wire.transports.base import TransportUnavailable
from wire.transports.registry import usable_transports


@dataclass
class FreedRequests(KVConnectorMetadata):  # type: ignore[misc]
    """The requests whose blocks the node has freed.

    vLLM takes a request's blocks back once every rank has reported it, so the ids go by way of the ranks.
    """

    requests: set[str]


class PdConnector(KVConnectorBase_V1):  # type: ignore[misc]
    """Implements vLLM's KVConnectorBase_V1 for a producer. The public methods are the hooks that vLLM calls."""

    def __init__(self, vllm_config: Any, role: KVConnectorRole, kv_cache_config: Any) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        self._pd_config = ConnectorConfig.model_validate(vllm_config.kv_transfer_config.kv_connector_extra_config)
        if cause := rejection_reason(vllm_config, self._pd_config.model):
            self._refuse(cause)

        self._ranks = vllm_config.parallel_config.tensor_parallel_size
        self._block_tokens = kv_cache_config.kv_cache_groups[0].kv_cache_spec.block_size
        self._steps = 0
        self._cached_tokens: dict[str, int] = {}  # by request
        self._freed: set[str] = set()

    def _refuse(self, cause: str) -> NoReturn:
        """Tells the node why this vLLM cannot be used, and fails vLLM's start-up."""
        connect_to_node(self._pd_config, VllmIncompatible(cause=cause)).close()
        raise ValueError(f"pd cannot use this vLLM: {cause}")

    # In the scheduler.

    def bind_gpu_block_pool(self, gpu_block_pool: Any) -> None:
        """Connects to the node, now that the size of vLLM's cache is known."""
        blocks = gpu_block_pool.get_num_free_blocks()
        hello = VllmSchedulerHello(
            ranks=self._ranks,
            blocks=blocks,
            block_tokens=self._block_tokens,
            context=self._vllm_config.model_config.max_model_len,
            caches_prefixes=bool(self._vllm_config.cache_config.enable_prefix_caching),
        )
        self._node = SchedulerEndpoint(connect_to_node(self._pd_config, hello))
        self._node.report(
            lambda: BlockUsage(blocks_held=blocks - gpu_block_pool.get_num_free_blocks(), steps=self._steps)
        )

    def get_num_new_matched_tokens(self, request: Any, num_computed_tokens: int) -> tuple[int, bool]:
        """Notes how much of the prompt was in vLLM's prefix cache. It adds no tokens of its own."""
        self._cached_tokens[request.request_id] = num_computed_tokens
        return 0, False

    def update_state_after_alloc(self, request: Any, blocks: Any, num_external_tokens: int) -> None:
        """Tells the node that vLLM has scheduled one of its jobs."""
        if job := _job_of(request):
            self._node.send(JobStarted(job=job, cached_tokens=self._cached_tokens.get(request.request_id, 0)))

    def build_connector_meta(self, scheduler_output: Any) -> FreedRequests:
        """Counts the step, and passes the requests that the node has freed on to the ranks."""
        self._steps += scheduler_output.total_num_scheduled_tokens > 0
        return FreedRequests(self._node.take_freed())

    def request_finished(self, request: Any, block_ids: list[int]) -> tuple[bool, None]:
        """Keeps the blocks of a job that was computed, and names them to the node.

        Only a sampled token shows that the whole prompt is in the cache.
        """
        self._cached_tokens.pop(request.request_id, None)
        job = _job_of(request)
        if not job or not request.num_output_tokens:
            return False, None
        self._node.send(BlocksHeld(job=job, request=request.request_id, blocks=tuple(block_ids)))
        return True, None

    # In a rank.

    def register_kv_caches(self, kv_caches: dict[str, Tensor]) -> None:
        """Checks the layout of this rank's cache, and connects to the node to send from it."""
        config = self._pd_config
        names = sorted(kv_caches, key=lambda name: [*map(int, re.findall(r"\d+", name))])  # in the layers' order
        backend = " and ".join(sorted(set(map(self._attention_backend, names))))
        try:
            layout = Layout(planes=config.planes, page_tokens=config.page_tokens, ranks=self._ranks)
            cache = VllmKVCache([kv_caches[name] for name in names], backend, self._block_tokens, layout)
            staging_bytes = (config.span_tokens // config.page_tokens + 1) * layout.page_bytes
            transports = usable_transports(replace(config.options, pool_bytes=staging_bytes))
        except (IncompatibleCache, TransportUnavailable) as error:
            self._refuse(str(error))

        rank = get_tensor_model_parallel_rank()
        hello = VllmRankHello(rank=rank, backend=backend, transports=tuple(transport.name for transport in transports))
        RankEndpoint(connect_to_node(config, hello), StagedKVSender(cache, transports, staging_bytes))

    def _attention_backend(self, layer_name: str) -> str:
        """Returns the name of a layer's attention backend.

        On a CPU the name includes the instruction set, since the order inside a block depends on it.
        """
        layer = self._vllm_config.compilation_config.static_forward_context[layer_name]
        name = str(layer.get_attn_backend().get_name())
        return f"{name}/{layer.isa}" if name == "CPU_ATTN" else name

    def bind_connector_metadata(self, connector_metadata: FreedRequests) -> None:
        super().bind_connector_metadata(connector_metadata)
        self._freed |= connector_metadata.requests

    def get_finished(self, finished_req_ids: set[str]) -> tuple[set[str], None]:
        """Returns the requests whose blocks vLLM may now reuse."""
        freed, self._freed = self._freed, set()
        return freed, None

    def start_load_kv(self, *arguments: Any, **options: Any) -> None:
        """Does nothing, since no KV is loaded, and KV is sent by other threads and not from a step's hooks."""

    wait_for_layer_load = save_kv_layer = wait_for_save = start_load_kv


def _job_of(request: Any) -> str | None:
    """Returns the id that the node gave this request, or None for a request from anyone else."""
    return (request.kv_transfer_params or {}).get(JOB_KEY)

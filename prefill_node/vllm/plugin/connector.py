"""The KV connector that vLLM loads: once in its scheduler, which holds blocks, and once in each rank, which sends."""

import re
from dataclasses import dataclass, replace
from typing import Any, NoReturn

from torch import Tensor
from vllm.distributed import get_tensor_model_parallel_rank
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorBase_V1, KVConnectorMetadata, KVConnectorRole

from prefill_node.vllm.plugin import compatibility as fit
from prefill_node.vllm.plugin.caches import IncompatibleCache, VllmKVCache
from prefill_node.vllm.plugin.channels import RankEndpoint, SchedulerEndpoint, StagedKVSender, connect_to_node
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
    """vLLM takes a request's blocks back once every rank has named it, so the names go by way of the ranks."""

    requests: set[str]


class PdConnector(KVConnectorBase_V1):  # type: ignore[misc]
    def __init__(self, vllm_config: Any, role: KVConnectorRole, kv_cache_config: Any) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        self._terms = ConnectorConfig.model_validate(vllm_config.kv_transfer_config.kv_connector_extra_config)
        if cause := fit.rejection_reason(vllm_config, self._terms.model):
            self._refuse(cause)

        self._ranks = vllm_config.parallel_config.tensor_parallel_size
        self._block_tokens = kv_cache_config.kv_cache_groups[0].kv_cache_spec.block_size
        self._steps = 0
        self._cached_tokens: dict[str, int] = {}  # by request
        self._freed: set[str] = set()

    def _refuse(self, cause: str) -> NoReturn:
        connect_to_node(self._terms, VllmIncompatible(cause=cause)).close()
        raise ValueError(f"pd cannot use this vLLM: {cause}")

    # In the scheduler.

    def bind_gpu_block_pool(self, gpu_block_pool: Any) -> None:
        blocks = gpu_block_pool.get_num_free_blocks()
        here = VllmSchedulerHello(
            ranks=self._ranks,
            blocks=blocks,
            block_tokens=self._block_tokens,
            context=self._vllm_config.model_config.max_model_len,
            caches_prefixes=bool(self._vllm_config.cache_config.enable_prefix_caching),
        )
        self._node = SchedulerEndpoint(connect_to_node(self._terms, here))
        self._node.report(
            lambda: BlockUsage(blocks_held=blocks - gpu_block_pool.get_num_free_blocks(), steps=self._steps)
        )

    def get_num_new_matched_tokens(self, request: Any, num_computed_tokens: int) -> tuple[int, bool]:
        self._cached_tokens[request.request_id] = num_computed_tokens
        return 0, False

    def update_state_after_alloc(self, request: Any, blocks: Any, num_external_tokens: int) -> None:
        if job := _job(request):
            self._node.send(JobStarted(job=job, cached_tokens=self._cached_tokens.get(request.request_id, 0)))

    def build_connector_meta(self, scheduler_output: Any) -> FreedRequests:
        self._steps += scheduler_output.total_num_scheduled_tokens > 0
        return FreedRequests(self._node.take_freed())

    def request_finished(self, request: Any, block_ids: list[int]) -> tuple[bool, None]:
        """Only a sampled token shows that the whole prompt is in the cache."""
        self._cached_tokens.pop(request.request_id, None)
        if not (job := _job(request)) or not request.num_output_tokens:
            return False, None
        self._node.send(BlocksHeld(job=job, request=request.request_id, blocks=tuple(block_ids)))
        return True, None

    # In a rank.

    def register_kv_caches(self, kv_caches: dict[str, Tensor]) -> None:
        terms, names = self._terms, sorted(kv_caches, key=lambda name: [*map(int, re.findall(r"\d+", name))])
        backend = " and ".join(sorted(set(map(self._backend, names))))
        try:
            layout = Layout(planes=terms.planes, page_tokens=terms.page_tokens, ranks=self._ranks)
            cache = VllmKVCache([kv_caches[name] for name in names], backend, self._block_tokens, layout)
            stage_bytes = (terms.span_tokens // terms.page_tokens + 1) * layout.page_bytes
            transports = usable_transports(replace(terms.options, pool_bytes=stage_bytes))
        except (IncompatibleCache, TransportUnavailable) as error:
            self._refuse(str(error))

        rank = get_tensor_model_parallel_rank()
        here = VllmRankHello(rank=rank, backend=backend, transports=tuple(transport.name for transport in transports))
        RankEndpoint(connect_to_node(terms, here), StagedKVSender(cache, transports, stage_bytes))

    def _backend(self, layer_name: str) -> str:
        """On a CPU, the order inside a block depends on the instructions that are used."""
        layer = self._vllm_config.compilation_config.static_forward_context[layer_name]
        name = str(layer.get_attn_backend().get_name())
        return f"{name}/{layer.isa}" if name == "CPU_ATTN" else name

    def bind_connector_metadata(self, connector_metadata: FreedRequests) -> None:
        super().bind_connector_metadata(connector_metadata)
        self._freed |= connector_metadata.requests

    def get_finished(self, finished_req_ids: set[str]) -> tuple[set[str], None]:
        freed, self._freed = self._freed, set()
        return freed, None

    def start_load_kv(self, *arguments: Any, **options: Any) -> None:
        """Nothing is loaded or sent inside a step."""

    wait_for_layer_load = save_kv_layer = wait_for_save = start_load_kv


def _job(request: Any) -> str | None:
    return (request.kv_transfer_params or {}).get(JOB_KEY)

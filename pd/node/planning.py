"""Decides what a rank will load, before it imports torch or downloads weights."""

from dataclasses import replace

from pd.checkpoint.files import ModelFiles
from pd.config.settings import NodeSettings
from pd.errors import StartupError
from pd.files import cache_directory
from pd.models.layers.mla import MLAConfig
from pd.models.registry import parse_config
from pd.worker.memory_plan import ONE_RANK, RankCounts, plan_this_node, transport_options
from pd.worker.spec import WorkerSpec
from wire.messages import Role
from wire.transports.base import Transport, TransportUnavailable
from wire.transports.registry import usable_transports

_DENSE_MLA_DEFAULTS = {"chunk_tokens": 1024, "shared_chunk_tokens": 128}
"""Every chunk expands the whole context's latents again, so on the cpu such a model takes longer chunks."""


def plan_worker(
    role: Role, settings: NodeSettings, cores: int, memory: int, counts: RankCounts = ONE_RANK
) -> WorkerSpec:
    """Reads the model's config, and returns the spec of a worker for this role, on a host with these resources."""
    cache_dir = cache_directory(settings.cache_dir)
    files = ModelFiles(settings.model, cache_dir, settings.revision)
    config = parse_config(files.config())
    if settings.device != "cuda" and isinstance(config, MLAConfig) and config.has_two_formulas:
        unset = {name: value for name, value in _DENSE_MLA_DEFAULTS.items() if name not in settings.model_fields_set}
        settings = settings.model_copy(update=unset)
    plan = plan_this_node(settings, config, cores, memory, counts)
    is_decode = role == "decode"
    return WorkerSpec(
        settings,
        files,
        config,
        cache_dir,
        plan,
        max_requests=None if is_decode else settings.prefill_queue,
        verifies_drafts=is_decode,
        shareable_pool=is_decode,
    )


def with_pages(spec: WorkerSpec, pages: int) -> WorkerSpec:
    """Returns the spec with the size of pool that the node's ranks have agreed on."""
    return replace(spec, plan=replace(spec.plan, pages=pages))


def find_transports(spec: WorkerSpec) -> tuple[Transport, ...]:
    """Returns the KV transports that the settings allow and that can serve this worker's pool."""
    try:
        return usable_transports(transport_options(spec.settings, spec.plan))
    except TransportUnavailable as error:
        raise StartupError(str(error)) from error

"""Takes a node whose engine is vLLM from its settings to serving."""

import asyncio
import shlex
from dataclasses import dataclass

from pd.checkpoint.files import ModelFiles
from pd.checkpoint.hashing import WeightHasher
from pd.config.settings import NodeSettings
from pd.core.sequence import Sequence
from pd.errors import StartupError
from pd.files import cache_directory
from pd.models.base import ModelConfig
from pd.models.registry import parse_config
from pd.node.role import Additions, validate_tokens
from pd.node.server import NodeServer, Traits, node_secrets
from pd.runtime.process import StartupReporter, first_error
from pd.worker.memory_plan import PAGE_TOKENS
from prefill_node.role import PrefillRole
from prefill_node.vllm import compatibility as refusals
from prefill_node.vllm.connectors import ConnectorServer
from prefill_node.vllm.engine import VllmEngine
from prefill_node.vllm.environment import VllmEnvironment
from prefill_node.vllm.plugin.messages import ConnectorConfig, VllmSchedulerHello
from prefill_node.vllm.process import VllmLost, VllmProcess
from wire.kv.layout import Layout
from wire.kv.plan import PageTable
from wire.messages import Reason
from wire.transports.base import Binding, TransportOptions

# The most KV in one copy, over all ranks. A decode node checks one span while the next is laid out.
SPAN_BYTES = 32 * 2**20
SPAN_PAGES = 16


@dataclass(frozen=True)
class VllmEngineInfo:
    engine: VllmEngine
    layout: Layout
    fingerprint: str
    max_requests: int
    span_tokens: int
    vocabulary: int
    on_device: bool = False  # Links read a stage in host memory.

    def page_table(self, sequence: Sequence, start: int, end: int) -> PageTable:
        """Of vLLM's blocks, which each rank turns into pages."""
        return PageTable(tuple(sequence.pages))

    def rejection_reason(self, tokens: tuple[int, ...], length: int) -> tuple[Reason, str] | None:
        return validate_tokens(tokens, length, self.engine.pool.total * self.layout.page_tokens, self.vocabulary)


async def run_vllm_node(settings: NodeSettings, report: StartupReporter) -> None:
    flags = shlex.split(settings.vllm_flags or "")
    refusals.check_vllm_settings(settings, flags)
    await _VllmStartup(settings, report).run(flags)


class _VllmStartup:
    def __init__(self, settings: NodeSettings, report: StartupReporter) -> None:
        self._settings = settings
        self._joining = NodeServer("prefill", settings, node_secrets(settings), report, {})
        self._child = VllmProcess()
        self._connectors = ConnectorServer()

    async def run(self, flags: list[str]) -> None:
        await self._joining.listen()
        environment = await asyncio.to_thread(VllmEnvironment, self._settings.vllm_python, self._child.folder)
        files, config = await asyncio.to_thread(self._find_model)
        hasher = await asyncio.to_thread(WeightHasher, files.weights(), cache_directory(self._settings.cache_dir))
        terms = self._terms(files, config)
        await self._connectors.listen(terms.socket)

        self._joining.progress(f"starting vLLM {environment.version}")
        self._child.start(environment, terms, flags)
        try:
            async with asyncio.TaskGroup() as group:
                watches = [group.create_task(job) for job in (self._connectors.serve(), self._child.watch())]
                await self._serve(hasher, config, terms, environment.version)
                for watch in watches:
                    watch.cancel()
        except* VllmLost as lost:
            self._joining.give_up(str(first_error(lost)))
            raise
        await self._child.stop()

    def _find_model(self) -> tuple[ModelFiles, ModelConfig]:
        settings = self._settings
        files = ModelFiles(settings.model, cache_directory(settings.cache_dir), settings.revision)
        config = parse_config(files.config())
        refusals.check_vllm_model(config)
        files.tokenizer()
        files.weights()
        return files, config

    def _terms(self, files: ModelFiles, config: ModelConfig) -> ConnectorConfig:
        settings = self._settings
        planes = config.planes(config.served_dtype(settings.dtype))
        pages = min(SPAN_PAGES, max(1, SPAN_BYTES // Layout(planes=planes, page_tokens=PAGE_TOKENS).page_bytes))
        return ConnectorConfig(
            socket=str(self._child.folder / "connectors"),
            model=str(files.directory),
            planes=planes,
            page_tokens=PAGE_TOKENS,
            span_tokens=pages * PAGE_TOKENS,
            options=TransportOptions(settings.transport, libucp=settings.libucp, nic=settings.nic),
        )

    async def _serve(self, hasher: WeightHasher, config: ModelConfig, terms: ConnectorConfig, version: str) -> None:
        settings, connectors = self._settings, self._connectors
        fingerprint = await asyncio.to_thread(_fingerprint, hasher, config, terms.planes[0].dtype)
        here, ranks = await connectors.wait_for_connectors()
        check_tokens = _check_tokens(here, config)
        engine = VllmEngine(here, PAGE_TOKENS, self._child.prefill, connectors.send_to_scheduler)
        connectors.on_scheduler_message = engine.on_message
        await self._child.wait_until_serving()
        await asyncio.to_thread(hasher.require_unchanged)  # vLLM has loaded the files by now.

        layout = Layout(planes=terms.planes, page_tokens=PAGE_TOKENS, ranks=here.ranks)
        source = VllmEngineInfo(
            engine, layout, fingerprint, settings.prefill_queue, terms.span_tokens, config.vocab_size
        )
        shell = self._joining.shell(Binding(), list(ranks))
        traits = Traits(
            engine="vllm",
            config=config,
            fingerprint=fingerprint,
            arithmetic_id=f"vllm-{version}-{ranks[0].hello.backend}-{terms.planes[0].dtype}-tp{here.ranks}".lower(),
            capabilities=set(),
            layout=layout,
            max_requests=settings.prefill_queue,
            transports=ranks[0].hello.transports,
            additions=Additions(),
            check_tokens=check_tokens,
        )
        self._joining.progress(f"joining the router at {settings.router}, which has a decode node check its KV")
        await self._joining.serve(PrefillRole(source, shell, is_external_engine=True), engine, shell, traits)


def _fingerprint(hasher: WeightHasher, config: ModelConfig, dtype: str) -> str:
    with hasher:
        hasher.start_all()
        hasher.finish()
    return hasher.fingerprint(config.digest(), f"{dtype} none auto")


def _check_tokens(here: VllmSchedulerHello, config: ModelConfig) -> int:
    """More than a block of vLLM's and several pages, and it ends inside both."""
    tokens = max(here.block_tokens, 3 * PAGE_TOKENS) + PAGE_TOKENS + 5
    if tokens + 2 > (context := min(here.context, config.context)):
        raise StartupError(f"the check of vLLM's KV needs a context of {tokens + 2} tokens, and it has {context}")
    return tokens

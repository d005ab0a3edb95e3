"""Takes a prefill node whose engine is vLLM from its settings to serving.

The node starts vLLM as a child process, and waits until the plugin has connected from vLLM's scheduler and from each of
its ranks. It then joins the routers like any other node. They give it work once a decode node has validated its KV.
"""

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
from pd.node.addresses import node_secrets
from pd.node.role import validate_tokens
from pd.node.server import NodeServer
from pd.runtime.process import StartupReporter, first_error
from pd.worker.memory_plan import PAGE_TOKENS
from prefill_node.role import PrefillRole
from prefill_node.vllm.compatibility import check_vllm_model, check_vllm_settings
from prefill_node.vllm.connectors import ConnectorServer
from prefill_node.vllm.engine import VllmEngine
from prefill_node.vllm.environment import VllmEnvironment
from prefill_node.vllm.plugin.messages import ConnectorConfig, VllmSchedulerHello
from prefill_node.vllm.process import VllmLost, VllmProcess
from wire.kv.layout import Layout
from wire.kv.plan import PageTable
from wire.messages import Reason
from wire.transports.base import Binding, TransportOptions

# The most KV in one copy, over all ranks. A decode node verifies one span while the next is copied into pages.
SPAN_BYTES = 32 * 2**20
SPAN_PAGES = 16


@dataclass(frozen=True)
class VllmEngineInfo:
    """The PrefillEngineInfo of vLLM."""

    engine: VllmEngine
    layout: Layout
    fingerprint: str
    max_requests: int
    span_tokens: int
    vocab_size: int
    on_device: bool = False  # Links read from a staging buffer in host memory.

    def page_table(self, sequence: Sequence, start: int, end: int) -> PageTable:
        """Returns the ids of all the sequence's blocks in vLLM. Each rank's plugin turns them into pd's pages."""
        return PageTable(tuple(sequence.pages))

    def rejection_reason(self, tokens: tuple[int, ...], length: int) -> tuple[Reason, str] | None:
        return validate_tokens(tokens, length, self.engine.pool.total * self.layout.page_tokens, self.vocab_size)


async def run_vllm_node(settings: NodeSettings, report: StartupReporter) -> None:
    """Runs a prefill node on vLLM, and returns once it is drained."""
    flags = shlex.split(settings.vllm_flags or "")
    check_vllm_settings(settings, flags)
    await _VllmStartup(settings, report).run(flags)


class _VllmStartup:
    """Starts vLLM and the node around it, and stops vLLM after a drain."""

    def __init__(self, settings: NodeSettings, report: StartupReporter) -> None:
        self._settings = settings
        self._server = NodeServer("prefill", settings, node_secrets(settings), report, {})
        self._vllm = VllmProcess()
        self._connectors = ConnectorServer()

    async def run(self, flags: list[str]) -> None:
        await self._server.listen()
        environment = await asyncio.to_thread(VllmEnvironment, self._settings.vllm_python, self._vllm.directory)
        files, config = await asyncio.to_thread(self._find_model)
        hasher = await asyncio.to_thread(WeightHasher, files.weights(), cache_directory(self._settings.cache_dir))
        connector_config = self._connector_config(files, config)
        await self._connectors.listen(connector_config.socket)

        self._server.report_progress(f"starting vLLM {environment.version}")
        self._vllm.start(environment, connector_config, flags)
        try:
            async with asyncio.TaskGroup() as group:
                watches = [group.create_task(job) for job in (self._connectors.serve(), self._vllm.watch())]
                await self._serve(hasher, config, connector_config, environment.version)
                for watch in watches:
                    watch.cancel()
        except* VllmLost as lost:
            self._server.give_up(str(first_error(lost)))
            raise
        await self._vllm.stop()

    def _find_model(self) -> tuple[ModelFiles, ModelConfig]:
        settings = self._settings
        files = ModelFiles(settings.model, cache_directory(settings.cache_dir), settings.revision)
        config = parse_config(files.config())
        check_vllm_model(config)
        files.tokenizer()
        files.weights()
        return files, config

    def _connector_config(self, files: ModelFiles, config: ModelConfig) -> ConnectorConfig:
        settings = self._settings
        planes = config.planes(config.served_dtype(settings.dtype))
        pages = min(SPAN_PAGES, max(1, SPAN_BYTES // Layout(planes=planes, page_tokens=PAGE_TOKENS).page_bytes))
        return ConnectorConfig(
            socket=str(self._vllm.directory / "connectors"),
            model=str(files.directory),
            planes=planes,
            page_tokens=PAGE_TOKENS,
            span_tokens=pages * PAGE_TOKENS,
            options=TransportOptions(settings.transport, libucp=settings.libucp, nic=settings.nic),
        )

    async def _serve(
        self, hasher: WeightHasher, config: ModelConfig, connector_config: ConnectorConfig, version: str
    ) -> None:
        """Waits until vLLM has loaded, joins the routers, and returns once the node is drained."""
        settings = self._settings
        dtype = connector_config.planes[0].dtype
        fingerprint = await asyncio.to_thread(_fingerprint, hasher, config, dtype)
        scheduler, ranks = await self._connectors.wait_for_connectors()
        check_tokens = _validation_prompt_tokens(scheduler, config)
        engine = VllmEngine(scheduler, PAGE_TOKENS, self._vllm.prefill, self._connectors.send_to_scheduler)
        self._connectors.on_scheduler_message = engine.on_message
        await self._vllm.wait_until_serving()
        await asyncio.to_thread(hasher.require_unchanged)  # vLLM has loaded the files by now.

        layout = Layout(planes=connector_config.planes, page_tokens=PAGE_TOKENS, ranks=scheduler.ranks)
        info = VllmEngineInfo(
            engine, layout, fingerprint, settings.prefill_queue, connector_config.span_tokens, config.vocab_size
        )
        context = self._server.make_context(Binding(), list(ranks))
        self._server.report_progress(f"joining the router at {settings.router}, which has a decode node check its KV")
        role = PrefillRole(info, context, is_external_engine=True)
        hello = await self._server.make_hello(
            role,
            config,
            engine="vllm",
            fingerprint=fingerprint,
            arithmetic_id=f"vllm-{version}-{ranks[0].hello.backend}-{dtype}-tp{scheduler.ranks}".lower(),
            layout=layout,
            pages=engine.pool.total,
            max_requests=settings.prefill_queue,
            transports=ranks[0].hello.transports,
            check_tokens=check_tokens,
        )
        await self._server.serve(role, engine, context, hello)


def _fingerprint(hasher: WeightHasher, config: ModelConfig, dtype: str) -> str:
    """Returns the fingerprint that a Worker has for these weights, without --quantize and --kv-cache-dtype."""
    with hasher:
        hasher.start_all()
        hasher.finish()
    return hasher.fingerprint(config.digest(), f"{dtype} none auto")


def _validation_prompt_tokens(scheduler: VllmSchedulerHello, config: ModelConfig) -> int:
    """Returns the length of the prompt with which a decode node validates vLLM's KV.

    It spans more than one of vLLM's blocks and several of pd's pages, and ends in the middle of both.
    """
    tokens = max(scheduler.block_tokens, 3 * PAGE_TOKENS) + PAGE_TOKENS + 5
    context = min(scheduler.context, config.context)
    if tokens + 2 > context:
        raise StartupError(f"the check of vLLM's KV needs a context of {tokens + 2} tokens, and it has {context}")
    return tokens

"""Runs a prefill node with the settings in its environment, on pd's own engine or on vLLM."""

from pd.config.settings import NodeSettings
from pd.node.startup import NodeKind, run_node
from pd.runtime.process import StartupReporter, run_service
from prefill_node.role import PrefillRole
from prefill_node.transfer import KVSender
from prefill_node.vllm.startup import run_vllm_node
from wire.kv.layout import Layout
from wire.kv.memory import Memory
from wire.transports.base import Binding, Transport


def make_sender(
    rank: int, memory: Memory, layout: Layout, transports: tuple[Transport, ...], binding: Binding
) -> KVSender:
    """Makes one rank's KVSender. It listens nowhere and each command has its layouts, so some arguments are unused."""
    return KVSender(transports, lambda: memory)


async def main(settings: NodeSettings, report: StartupReporter) -> None:
    if settings.engine == "vllm":
        await run_vllm_node(settings, report)
    else:
        await run_node(NodeKind("prefill", PrefillRole, make_sender), settings, report)


if __name__ == "__main__":
    run_service("prefill", NodeSettings, main)

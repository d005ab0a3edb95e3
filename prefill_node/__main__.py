"""Runs a prefill node with the settings in its environment."""

from pd.config.settings import NodeSettings
from pd.node.startup import NodeKind, run_node
from pd.runtime.process import StartupReporter, run_service
from prefill_node.role import PrefillRole
from prefill_node.transfer import KVSender
from prefill_node.vllm.startup import run_vllm_node

NATIVE = NodeKind("prefill", PrefillRole, lambda pool: KVSender(pool.transports, lambda: pool.memory))


async def main(settings: NodeSettings, report: StartupReporter) -> None:
    if settings.engine == "vllm":
        await run_vllm_node(settings, report)
    else:
        await run_node(NATIVE, settings, report)


if __name__ == "__main__":
    run_service("prefill", NodeSettings, main)

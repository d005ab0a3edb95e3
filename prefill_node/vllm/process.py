"""Starts and watches vLLM's processes, and calls its HTTP server, which only this node can reach."""

import asyncio
import json
import secrets
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from http import HTTPStatus
from pathlib import Path
from typing import NoReturn

import aiohttp

from pd.errors import StartupError
from prefill_node.vllm.environment import VllmEnvironment
from prefill_node.vllm.plugin.messages import JOB_KEY, ConnectorConfig
from wire.process import ChildProcess, describe_exit

POLL_S = 0.2
REPLY_WAIT_S = 5.0
STOP_WAIT_S = 10.0
MAX_DETAIL_CHARS = 1000

_GUARD_SCRIPT = """
trap '' TERM
read -r _
rm -rf -- "$1"
kill -TERM 0
sleep 3
kill -KILL 0
"""
"""Removes the directory and ends its process group once its input closes, which happens however the node exits."""


class VllmLost(StartupError):
    """vLLM has died or cannot be used, so the node cannot go on."""


@dataclass(frozen=True)
class VllmRejection:
    """Why vLLM did not prefill a prompt. A bad request would fail on any attempt."""

    detail: str
    is_bad_request: bool = False


class VllmProcess:
    """Runs vLLM's server. It, all that it starts, and its private directory end with this process.

    A stock vLLM does not watch its parent, so a small shell script does that for it. That guard leads the process group
    that vLLM runs in.
    """

    def __init__(self) -> None:
        self.directory = Path(tempfile.mkdtemp(prefix="pd-vllm-"))
        self._guard = ChildProcess(
            ["/bin/sh", "-c", _GUARD_SCRIPT, "pd-guard", self.directory],
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            process_group=0,
        )
        self._key = secrets.token_hex(16)
        self._socket = str(self.directory / "http")
        self._session = aiohttp.ClientSession(
            "http://vllm",
            connector=aiohttp.UnixConnector(self._socket, force_close=True, limit=0),
            headers={"Authorization": f"Bearer {self._key}"},
            timeout=aiohttp.ClientTimeout(),  # A prompt may take minutes. The node's watchdog bounds a stall.
        )

    def start(self, environment: VllmEnvironment, config: ConnectorConfig, flags: list[str]) -> None:
        """Starts vLLM with pd's connector. The user's flags can override the dtype, but not the connector or socket."""
        transfer = {
            "kv_connector": "PdConnector",
            "kv_connector_module_path": "prefill_node.vllm.plugin.connector",
            "kv_role": "kv_producer",
            "kv_connector_extra_config": config.model_dump(mode="json"),
        }
        serve = [environment.python, "-P", "-m", "vllm.entrypoints.cli.main", "serve", config.model]
        defaults = ["--dtype", config.planes[0].dtype, "--disable-uvicorn-access-log"]
        fixed = ["--uds", self._socket, "--kv-transfer-config", json.dumps(transfer)]
        self._process = ChildProcess(
            [*map(str, serve), *defaults, *flags, *fixed],
            env=environment.variables | {"VLLM_API_KEY": self._key},
            stdout=sys.stderr,
            process_group=self._guard.pid,
        )
        self._process.disconnect()  # vLLM makes no use of the socket, and so finds its standard input empty.

    async def watch(self) -> NoReturn:
        """Raises VllmLost when vLLM exits."""
        while (status := self._process.poll()) is None:  # noqa: ASYNC110
            await asyncio.sleep(POLL_S)
        hint = "; its own log says why" if status > 0 else ""
        raise VllmLost(f"vLLM {describe_exit(status)}{hint}")

    async def stop(self) -> None:
        """Sends vLLM SIGTERM, so that it can end its processes in its own order, and waits a while for that."""
        await asyncio.to_thread(self._process.terminate, STOP_WAIT_S)

    async def wait_until_serving(self) -> None:
        while not await self._is_serving():  # noqa: ASYNC110
            await asyncio.sleep(POLL_S)

    async def prefill(self, job: str, tokens: list[int], salt: bytes) -> VllmRejection | None:
        """Has vLLM compute a prompt's KV, as a completion of one token. Returns None if that succeeds.

        Cancelling this closes the connection, at which vLLM aborts the request.
        """
        body = {"prompt": tokens, "max_tokens": 1, "temperature": 0, "kv_transfer_params": {JOB_KEY: job}}
        salted = {"cache_salt": salt.hex()} if salt else {}
        try:
            async with self._session.post("/v1/completions", json=body | salted) as response:
                status = response.status
                text = await response.text(errors="replace")
        except aiohttp.ClientError as error:
            return VllmRejection(f"vLLM did not answer: {type(error).__name__}")
        if status == HTTPStatus.OK:
            return None
        return VllmRejection(f"vLLM answered {status}: {_error_message(text)}", status == HTTPStatus.BAD_REQUEST)

    async def _is_serving(self) -> bool:
        try:
            async with asyncio.timeout(REPLY_WAIT_S), self._session.get("/v1/models") as response:
                if response.status == HTTPStatus.UNAUTHORIZED:
                    raise VllmLost("vLLM refuses this node's key; give it no --api-key of its own")
                return response.ok
        except (aiohttp.ClientError, TimeoutError):
            return False


def _error_message(text: str) -> str:
    try:
        return str(json.loads(text)["error"]["message"])[:MAX_DETAIL_CHARS]
    except (ValueError, LookupError, TypeError):
        return text[:MAX_DETAIL_CHARS]

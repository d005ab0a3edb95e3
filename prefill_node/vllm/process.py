"""vLLM's processes, and its HTTP server, which only this node can reach."""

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

LOOK_S = 0.2
ANSWER_WAIT_S = 5.0
STOP_WAIT_S = 10.0
MAX_DETAIL = 1000

_KEEP = """
trap '' TERM
read -r _
rm -rf -- "$1"
kill -TERM 0
sleep 3
kill -KILL 0
"""
"""Waits for the end of its input, however the node dies. It then removes the directory and ends its process group."""


class VllmLost(StartupError):
    """The node cannot go on."""


@dataclass(frozen=True)
class VllmRejection:
    detail: str
    is_bad_request: bool = False


class VllmProcess:
    """It, all that it starts, and its private folder end with this process."""

    def __init__(self) -> None:
        self.folder = Path(tempfile.mkdtemp(prefix="pd-vllm-"))
        self._keeper = ChildProcess(
            ["/bin/sh", "-c", _KEEP, "pd-guard", self.folder],
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            process_group=0,
        )
        self._key = secrets.token_hex(16)
        self._socket = str(self.folder / "http")
        self._session = aiohttp.ClientSession(
            "http://vllm",
            connector=aiohttp.UnixConnector(self._socket, force_close=True, limit=0),
            headers={"Authorization": f"Bearer {self._key}"},
            timeout=aiohttp.ClientTimeout(),  # A prompt may take minutes. The node's watchdog bounds a stall.
        )

    def start(self, environment: VllmEnvironment, terms: ConnectorConfig, flags: list[str]) -> None:
        transfer = {
            "kv_connector": "PdConnector",
            "kv_connector_module_path": "prefill_node.vllm.plugin.connector",
            "kv_role": "kv_producer",
            "kv_connector_extra_config": terms.model_dump(mode="json"),
        }
        serve = [environment.python, "-P", "-m", "vllm.entrypoints.cli.main", "serve", terms.model]
        usual = ["--dtype", terms.planes[0].dtype, "--disable-uvicorn-access-log"]
        fixed = ["--uds", self._socket, "--kv-transfer-config", json.dumps(transfer)]
        self._process = ChildProcess(
            [*map(str, serve), *usual, *flags, *fixed],
            env=environment.variables | {"VLLM_API_KEY": self._key},
            stdout=sys.stderr,
            process_group=self._keeper.pid,
        )
        self._process.disconnect()  # vLLM makes no use of the socket, and so finds its standard input empty.

    async def watch(self) -> NoReturn:
        while (status := self._process.poll()) is None:  # noqa: ASYNC110
            await asyncio.sleep(LOOK_S)
        hint = "; its own log says why" if status > 0 else ""
        raise VllmLost(f"vLLM {describe_exit(status)}{hint}")

    async def stop(self) -> None:
        """Lets vLLM end its processes in its own order."""
        await asyncio.to_thread(self._process.terminate, STOP_WAIT_S)

    async def wait_until_serving(self) -> None:
        while not await self._is_serving():  # noqa: ASYNC110
            await asyncio.sleep(LOOK_S)

    async def prefill(self, job: str, tokens: list[int], salt: bytes) -> VllmRejection | None:
        """Cancelling this closes the connection, at which vLLM aborts the request."""
        body = {"prompt": tokens, "max_tokens": 1, "temperature": 0, "kv_transfer_params": {JOB_KEY: job}}
        salted = {"cache_salt": salt.hex()} if salt else {}
        try:
            async with self._session.post("/v1/completions", json=body | salted) as response:
                status, text = response.status, await response.text(errors="replace")
        except aiohttp.ClientError as error:
            return VllmRejection(f"vLLM did not answer: {type(error).__name__}")
        if status == HTTPStatus.OK:
            return None
        return VllmRejection(f"vLLM answered {status}: {_message(text)}", status == HTTPStatus.BAD_REQUEST)

    async def _is_serving(self) -> bool:
        try:
            async with asyncio.timeout(ANSWER_WAIT_S), self._session.get("/v1/models") as response:
                if response.status == HTTPStatus.UNAUTHORIZED:
                    raise VllmLost("vLLM refuses this node's key; give it no --api-key of its own")
                return response.ok
        except (aiohttp.ClientError, TimeoutError):
            return False


def _message(text: str) -> str:
    try:
        return str(json.loads(text)["error"]["message"])[:MAX_DETAIL]
    except (ValueError, LookupError, TypeError):
        return text[:MAX_DETAIL]

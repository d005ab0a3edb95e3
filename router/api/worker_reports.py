"""Fetches the reports of a router's other workers, so that whichever gets a request can answer for all of them.

Each worker serves its reports as JSON on a private loopback port, behind a key that only the workers have.
"""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

import aiohttp
from aiohttp import web
from pydantic import TypeAdapter

from pd.runtime.http import require_key
from pd.runtime.router_workers import REPORT_HOST, WorkerContext

REPORT_WAIT_S = 2.0
"""A worker that takes longer than this is left out of the answer, which says so."""

Report = TypeVar("Report")


class WorkerReports:
    """Serves this worker's reports through `app`, and fetches the others'. Without a context there are no others."""

    def __init__(self, context: WorkerContext | None) -> None:
        self.index = context.index if context else 0
        self.num_workers = len(context.report_ports) if context else 1
        self._ports = context.report_ports if context else []
        key = context.report_key if context else ""
        self.app = web.Application(middlewares=[require_key((key,))])
        self._session = aiohttp.ClientSession(
            headers={"Authorization": f"Bearer {key}"},
            timeout=aiohttp.ClientTimeout(REPORT_WAIT_S),
            raise_for_status=True,
        )

    def add(
        self, name: str, report_type: Any, make: Callable[[bytes], Report]
    ) -> Callable[[bytes], Awaitable[dict[int, Report]]]:
        """Adds a kind of report, and returns the function that gathers it from each worker that answers, by index.

        Both that function and `make` take the id of the client that asks.
        """
        adapter: TypeAdapter[Report] = TypeAdapter(report_type)
        path = f"/reports/{name}"

        async def serve(request: web.Request) -> web.Response:
            report = make(bytes.fromhex(request.query["client"]))
            return web.Response(body=adapter.dump_json(report), content_type="application/json")

        async def fetch(index: int, client: bytes) -> Report | None:
            if index == self.index:
                return make(client)
            try:
                url = f"http://{REPORT_HOST}:{self._ports[index]}{path}"
                async with self._session.get(url, params={"client": client.hex()}) as response:
                    return adapter.validate_json(await response.read())
            except (aiohttp.ClientError, TimeoutError):
                return None

        async def gather(client: bytes) -> dict[int, Report]:
            reports = await asyncio.gather(*(fetch(index, client) for index in range(self.num_workers)))
            return {index: report for index, report in enumerate(reports) if report is not None}

        self.app.router.add_get(path, serve)
        return gather

    async def close(self) -> None:
        await self._session.close()

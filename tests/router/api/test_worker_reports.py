"""Two workers exchange reports over loopback."""

import contextlib
import socket

import aiohttp
import pytest

from pd.runtime.http import HttpServer
from pd.runtime.router_workers import REPORT_HOST, WorkerContext
from router.api.worker_reports import WorkerReports

REQUESTS = [{b"alice": ["a0"], b"bob": ["b0"]}, {b"alice": ["a1"], b"bob": []}]
"""Each worker's requests, by client."""


@pytest.fixture
async def workers():
    """Yields each worker's URL, and its function that gathers the reports."""
    sockets = [socket.create_server((REPORT_HOST, 0)) for _ in REQUESTS]
    ports = [each.getsockname()[1] for each in sockets]
    async with contextlib.AsyncExitStack() as stack:
        started = []
        for index, own_socket in enumerate(sockets):
            reports = WorkerReports(WorkerContext(index, -1, own_socket.fileno(), ports, "the workers' key"))
            gather = reports.add("requests", list[str], REQUESTS[index].get)
            server = HttpServer(reports.app, max_connections=16)
            await server.serve(own_socket, REPORT_HOST)
            stack.push_async_callback(server.stop, 1)
            stack.push_async_callback(reports.close)
            started.append((server.url, gather))
        yield started


async def test_each_worker_reports_for_the_client_that_asks(workers):
    for _, gather in workers:
        assert await gather(b"alice") == {0: ["a0"], 1: ["a1"]}
        assert await gather(b"bob") == {0: ["b0"], 1: []}


@pytest.mark.parametrize(("key", "status"), [("the workers' key", 200), ("an API key", 401), ("", 401)])
async def test_a_report_needs_the_workers_key(workers, key, status):
    url, _ = workers[0]
    async with (
        aiohttp.ClientSession(headers={"Authorization": f"Bearer {key}"}) as session,
        session.get(f"{url}/reports/requests", params={"client": b"alice".hex()}) as response,
    ):
        assert response.status == status

"""Several router workers behind one port, with a real decode node."""

import contextlib
import http.client
import json
import os
import signal
import socket
import subprocess
from urllib.parse import urlsplit

import pytest

from tests.support.processes import PD, error_line, fetch, has_ended, paused, router, scrape, serve, wait_until

pytestmark = pytest.mark.faults

BODY = {"prompt": [1, 2, 3], "max_tokens": 5, "seed": 1, "ignore_eos": True}


def ready_pids(cluster):
    """Waits until the decode node has joined both workers, and returns their process ids."""

    def both_ready():
        workers = cluster.status()["workers"]
        return [worker["state"] for worker in workers] == ["ready", "ready"] and workers

    return [worker["pid"] for worker in wait_until(both_ready, 60)]


def get(connection, path):
    connection.request("GET", path)
    return json.load(connection.getresponse())


def send_completion(connection):
    connection.request("POST", "/v1/completions", json.dumps(BODY))


def text_of(connection):
    return json.load(connection.getresponse())["choices"][0]["text"]


@contextlib.contextmanager
def connections_to_each(cluster):
    """Yields one connection to each of the two workers. Each is opened while the other worker is paused."""
    with contextlib.ExitStack() as stack:
        connections = []
        for other in reversed(ready_pids(cluster)):
            connection = http.client.HTTPConnection(urlsplit(cluster.url).netloc, timeout=120)
            connections.append(stack.enter_context(contextlib.closing(connection)))
            with paused(other):
                get(connection, "/live")
        yield connections


def is_listening(url):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", urlsplit(url).port)) == 0


def start(model):
    return serve(model, router_workers=2, prefill=0, kv_tokens=8192, threads=1)


@pytest.fixture(scope="module")
def cluster(tiny):
    with start(tiny) as cluster:
        yield cluster


def test_each_worker_serves_and_reports_for_both(cluster):
    with connections_to_each(cluster) as (first, second):
        texts = []
        for connection in first, second, second:
            send_completion(connection)
            texts.append(text_of(connection))
        assert len(set(texts)) == 1

        for connection in first, second:
            overview = get(connection, "/overview")
            assert ([node["id"] for node in overview["nodes"]], len(overview["requests"])) == (["decode-0"], 3)
    metrics = scrape(cluster.url)
    assert [metrics["pd_tokens_total", "generated", worker] for worker in "01"] == [5, 10]
    assert "router worker 1: ready; pid" in subprocess.check_output([PD, "status", cluster.url], text=True)


def test_a_stuck_worker_gets_no_connection_and_is_named(cluster):
    with paused(ready_pids(cluster)[0]):
        assert fetch(f"{cluster.url}/health")[0] == 200
        metrics = scrape(cluster.url)
    assert [metrics["pd_router_worker_up", worker] for worker in "01"] == [0, 1]


def test_a_worker_that_dies_is_replaced_and_the_other_keeps_its_connections(cluster):
    first, second = ready_pids(cluster)
    with connections_to_each(cluster) as (_, survivor):
        os.kill(first, signal.SIGKILL)
        send_completion(survivor)
        text = text_of(survivor)

    cluster.process.expect("router-worker-0 is back")
    with connections_to_each(cluster) as (replacement, _):
        send_completion(replacement)
        assert text_of(replacement) == text
    assert [pid in (first, second) for pid in ready_pids(cluster)] == [False, True]


def test_a_drain_through_one_worker_is_a_drain_to_both(cluster):
    ready_pids(cluster)
    assert "decode-0 has left" in subprocess.check_output([PD, "drain", "decode-0", "--url", cluster.url], text=True)
    metrics = scrape(cluster.url)
    assert [metrics["pd_nodes_lost_total", worker] for worker in "01"] == [0, 0]


def test_sigterm_closes_the_port_and_lets_every_worker_finish_its_requests(tiny):
    with start(tiny) as cluster, connections_to_each(cluster) as connections:
        pids = ready_pids(cluster)
        with paused(cluster.nodes()[0]["pid"]):
            for connection in connections:
                send_completion(connection)
            wait_until(lambda: len(fetch(f"{cluster.url}/overview")[2]["requests"]) == 2)
            cluster.process.popen.terminate()
            wait_until(lambda: not is_listening(cluster.url))

        assert [connection.getresponse().status for connection in connections] == [200, 200]
        assert cluster.process.popen.wait(60) == 0
        assert all(map(has_ended, pids))


def test_a_second_server_gets_none_of_the_ports_and_workers_end_with_their_supervisor(tiny):
    with router(tiny, router_workers=2) as cluster:
        port = urlsplit(cluster.url).port
        workers = cluster.status()["workers"]
        control_port = int(cluster.control.rpartition(":")[2])
        assert [worker["control"] for worker in workers] == [f"127.0.0.1:{control_port + index}" for index in (0, 1)]
        assert fetch(f"{cluster.url}/health")[0] == 503

        second = ("router", tiny, "--router-workers", 2)
        assert f"port {port} on 127.0.0.1 is already in use" in error_line(*second, "--port", port, "--control-port", 0)
        line = error_line(*second, "--port", 0, "--control-port", control_port + 1)
        assert f"port {control_port + 1} on" in line and "2 ports in a row" in line
    wait_until(lambda: all(has_ended(worker["pid"]) for worker in workers))


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (("--router-workers", 0), "--router-workers is '0', but it should be greater than or equal to 1"),
        (("--router-workers", 2, "--control-port", 65535), "port 65535 leaves too few ports after it"),
        (("--router-workers", 2, "--control-port", 0, "--ssl-keyfile", "key"), "--ssl-keyfile needs --ssl-certfile"),
    ],
)
def test_a_bad_setting_is_one_line_of_error(tiny, flags, words):
    assert words in error_line("router", tiny, "--port", 0, *flags)

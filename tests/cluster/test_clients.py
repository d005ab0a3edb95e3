"""What keeps clients apart, in real processes that start with few file descriptors."""

import contextlib
import http.client
import json
import resource
import socket

import psutil
import pytest

from tests.support.checkpoints import random_prompt
from tests.support.processes import serve

SOFT_FILES, HARD_FILES = 128, 256


@pytest.fixture(scope="module")
def cluster(tiny):
    options = {"preexec_fn": lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (SOFT_FILES, HARD_FILES))}
    with serve(tiny, options=options, kv_tokens=2048, api_key="ann,bob") as cluster:
        yield cluster


def call(url, path, body=None, key="ann", **headers):
    with contextlib.closing(http.client.HTTPConnection(url.removeprefix("http://"), timeout=60)) as connection:
        headers["Authorization"] = f"Bearer {key}"
        connection.request("POST" if body else "GET", path, body and json.dumps(body), headers)
        response = connection.getresponse()
        return response.status, response.read()


def test_a_key_finds_its_own_prompt_in_the_cache_and_not_another_keys(cluster):
    def cached(key):
        _, reply = call(cluster.url, "/v1/completions", {"prompt": random_prompt(100), "max_tokens": 1}, key)
        return json.loads(reply)["usage"]["prompt_tokens_details"]["cached_tokens"]

    assert [cached(key) for key in ("ann", "bob", "ann", "bob")] == [0, 0, 96, 96]


def test_the_overview_shows_a_key_only_its_own_requests(cluster):
    def lengths(key):
        return {each["prompt_tokens"] for each in json.loads(call(cluster.url, "/overview", key=key)[1])["requests"]}

    call(cluster.url, "/v1/completions", {"prompt": random_prompt(77), "max_tokens": 1}, "ann")
    assert (77 in lengths("ann"), 77 in lengths("bob")) == (True, False)


def test_routers_and_nodes_refuse_other_sites_pages(cluster):
    nodes = json.loads(call(cluster.url, "/pool_status")[1])["nodes"]
    for url in [cluster.url, *(node["url"] for node in nodes)]:
        assert call(url, "/metrics")[0] == 200
        assert call(url, "/metrics", Origin=url)[0] == 200
        assert call(url, "/metrics", Origin="https://other.example")[0] == 403


def test_every_service_raises_its_limit_on_open_files(cluster):
    services = psutil.Process(cluster.process.popen.pid).children()
    assert [service.rlimit(resource.RLIMIT_NOFILE) for service in services] == [(HARD_FILES, HARD_FILES)] * 3


def test_more_connections_than_file_descriptors_cost_one_log_line(cluster):
    host, port = cluster.url.removeprefix("http://").split(":")
    with contextlib.ExitStack() as stack:
        for _ in range(2 * HARD_FILES):
            stack.enter_context(socket.create_connection((host, int(port))))
        assert call(cluster.url, "/health")[0] == 200
        assert call(cluster.url, "/v1/completions", {"prompt": random_prompt(50)})[0] == 200
    assert cluster.process.log.count("HTTP connection") == 1
    assert "Too many open files" not in cluster.process.log

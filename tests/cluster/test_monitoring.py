"""Metrics, logs, ports and the sentence on the bottleneck, on a real cluster."""

import contextlib
import itertools
import json
import os
import socket
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from tests.support.checkpoints import random_prompt
from tests.support.processes import PD, error_line, fetch, free_port, node, router, scrape, serve, wait_until
from tests.support.traps import PROMPT_TOKENS, REPLY, rig
from wire.transports.registry import TRANSPORTS


@pytest.fixture(scope="module")
def cluster(tiny):
    settings = {"kv_tokens": 2**17, "threads": 1, "transport": "tcp", "local_prefill_below": 16}
    with serve(tiny, log_format="json", log_level="debug", **settings) as cluster:
        yield cluster


@contextlib.contextmanager
def load(cluster, prompt_tokens, max_tokens):
    stop, seeds = threading.Event(), itertools.count()

    def ask():
        while not stop.is_set():
            prompt = random_prompt(prompt_tokens, f"load {next(seeds)}")
            body = {"prompt": prompt, "max_tokens": max_tokens, "ignore_eos": True}
            assert fetch(f"{cluster.url}/v1/completions", body)[0] == 200

    with ThreadPoolExecutor(16) as clients:
        running = [clients.submit(ask) for _ in range(16)]
        try:
            yield
        finally:
            stop.set()
    for client in running:
        client.result()


def test_metrics_count_what_clients_got(cluster, tiny):
    prompt = random_prompt(101, "metrics")
    replies = [
        fetch(f"{cluster.url}/v1/completions", {"prompt": prompt, "max_tokens": 5, "ignore_eos": True})[2] for _ in "ab"
    ]
    assert fetch(f"{cluster.url}/v1/completions", {"prompt": prompt, "max_tokens": 10**6})[0] == 400
    assert fetch(f"{cluster.url}/v1/completions", {"prompt": prompt, "temperature": -1})[0] == 400
    assert replies[1]["usage"]["prompt_tokens_details"]["cached_tokens"] == 96
    cluster.wait_until_idle()

    ours = scrape(cluster.url)
    assert [ours["pd_tokens_total", kind] for kind in ("prompt", "cached", "generated")] == [202, 96, 10]
    assert [ours["pd_requests_total", outcome] for outcome in ("finished", "cancelled", "failed")] == [2, 0, 0]
    assert [ours["pd_rejections_total", reason] for reason in ("too_long", "invalid", "pool_full")] == [1, 1, 0]
    assert (ours["pd_first_token_seconds_count",], ours["pd_token_gap_seconds_count",]) == (2, 8)
    phases = [value for key, value in ours.items() if key[0] == "pd_first_token_phase_seconds_sum"]
    assert len(phases) == 4
    assert sum(phases) == pytest.approx(ours["pd_first_token_seconds_sum",])

    config = json.loads((tiny / "config.json").read_text())
    token_bytes = 2 * config["num_hidden_layers"] * config["num_key_value_heads"] * config["head_dim"] * 2  # bfloat16
    prefill, decode = (scrape(each["url"]) for each in cluster.nodes())
    sent = {name: prefill["pd_transfer_bytes_total", "prefill", name] for name in TRANSPORTS}
    assert sent == {"ipc": 0, "shm": 0, "ucx": 0, "tcp": 100 * token_bytes}
    assert decode["pd_received_bytes_total", "decode"] == 100 * token_bytes
    assert [decode["pd_node_pages", "decode", state] for state in ("held", "cached")] == [0, 6]


@pytest.mark.parametrize(("pool", "prompt_tokens", "max_tokens"), [("prefill", 3000, 1), ("decode", 20, 2000)])
def test_the_bottleneck_advice_names_the_pool_that_the_load_leans_on(cluster, pool, prompt_tokens, max_tokens):
    def sentence_that_names_it():
        sentence = subprocess.check_output([PD, "status", cluster.url], text=True).splitlines()[-1]
        return sentence.startswith(f"requests wait for {pool};") and sentence

    with load(cluster, prompt_tokens, max_tokens):
        wait_until(lambda: cluster.status()["bottleneck"]["pool"] == pool, 60)
        sentence = wait_until(sentence_that_names_it)
    assert sentence.endswith(f"add a {pool} node")


def test_logs_are_json_and_hold_no_prompt(cluster):
    words = "my own private words"
    cluster.client.chat.completions.create(
        model=cluster.model, messages=[{"role": "user", "content": words}], max_tokens=2
    )
    assert fetch(f"{cluster.url}/v1/completions", {"prompt": words, "guided_regex": f"({words}"})[0] == 400
    with socket.create_connection(("127.0.0.1", int(cluster.url.rpartition(":")[2]))) as client:
        client.sendall(
            f"POST /v1/completions HTTP/1.1\r\nHost: x\r\nTransfer-Encoding: chunked\r\n\r\n{words}\r\n".encode()
        )
        assert b" 400 " in client.recv(100)

    lines = [json.loads(line) for line in cluster.process.log.splitlines()]
    cluster.process.may_show_tracebacks = True  # aiohttp's, for the broken request
    assert {"serve", "router", "prefill-0"} <= {line["process"] for line in lines}
    assert words not in cluster.process.log


def test_a_failover_is_counted_and_traced(tiny, tmp_path):
    with rig(tiny, tmp_path, "decode-0", "decode-1") as two:
        trap = two.trap(f"step at {PROMPT_TOKENS + 8}")
        answer = two.ask()
        two.kill(two.name_of(trap.wait()))
        answer.result()

        ours = scrape(two.cluster.url)
        assert [ours[f"pd_{name}_total",] for name in ("retries", "failovers", "nodes_lost")] == [1, 1, 1]
        [trace] = fetch(f"{two.cluster.url}/overview")[2]["requests"]
        assert (trace["attempts"], trace["generated_tokens"], trace["outcome"]) == (2, REPLY, "length")


def test_a_node_listens_on_the_ports_given_and_advertises_another_address(tiny):
    variables, port, status_port = os.environ | {"PD_SECRET": "0123456789abcdef"}, three_free_ports(), free_port()
    where = {"cluster_host": "0.0.0.0", "advertise_host": "127.0.0.9", "kv_port": port, "status_port": status_port}
    with (
        router(tiny, options={"env": variables}, local_prefill_below=0) as cluster,
        node("decode", tiny, cluster.control, variables, transport="tcp", **where) as decode,
        node("prefill", tiny, cluster.control, variables, transport="tcp") as prefill,
    ):
        wait_until(lambda: len(cluster.nodes()) == 2, 240)
        cluster.complete(random_prompt(50, "ports"))
        assert f"decode node at 127.0.0.9:{port} over tcp" in prefill.log

        connections = psutil.Process(decode.popen.pid).net_connections()
        assert {each.laddr.port for each in connections if each.status == "LISTEN"} == {port, port + 1, status_port}
        assert ("127.0.0.9", port + 1) in {tuple(each.laddr) for each in connections}
        assert f"port {port} on 127.0.0.1 is already in use" in last_words("decode", tiny, "--kv-port", port)


def test_a_node_on_loopback_cannot_advertise_another_host(tiny):
    assert "needs a --cluster-host" in error_line("decode", tiny, "--advertise-host", "decode.example")


def last_words(*arguments):
    result = subprocess.run([PD, *map(str, arguments)], capture_output=True, text=True, timeout=240)
    return result.stderr.splitlines()[-1]


def three_free_ports():
    for first in range(21000, 22000, 3):  # below the ports that the kernel hands out
        with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
            for port in range(first, first + 3):
                stack.enter_context(socket.create_server(("", port)))
            return first
    raise AssertionError("no three ports in a row are free")

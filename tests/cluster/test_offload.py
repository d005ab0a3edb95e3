"""KV offloading in real processes, beside speculation. With hardly any host memory, every page goes to disk."""

import contextlib
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.checkpoints import random_prompt
from tests.support.engines import load_model, run, sequence
from tests.support.processes import PD, Cluster, Process, fetch, flags, has_ended, scrape, wait_until
from tests.support.traps import trap_environment

pytestmark = pytest.mark.features

PROMPTS = [[number, *random_prompt(250)] for number in range(12)]
REPLY_TOKENS = 40


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    return tmp_path_factory.mktemp("offload")


@pytest.fixture(scope="module")
def cluster(tiny, directory, tmp_path_factory):
    hooks = tmp_path_factory.mktemp("hooks")
    (hooks / "free restoring").touch()
    settings = {"port": 0, "threads": 1, "kv_tokens": 832, "local_prefill_below": 32, "speculate": "ngram"}
    settings |= {"offload_host_gib": 0, "offload_dir": directory}
    with Process([PD, "serve", tiny, "--offload", *flags(settings)], env=trap_environment(hooks)) as process:
        yield Cluster(process.expect(r"ready at (\S+)/v1")[1], tiny, process)


@pytest.fixture(scope="module")
def expected(tiny):
    requests = [sequence(prompt, REPLY_TOKENS, seed=1) for prompt in PROMPTS]
    return bits(run(load_model(tiny).engine, requests))


def bits(replies):
    return [[(token.id, token.logprob) for token in reply] for reply in replies]


def ask_all(cluster, at_once):
    with ThreadPoolExecutor(at_once) as threads:
        replies = list(threads.map(lambda prompt: cluster.complete(prompt, REPLY_TOKENS), PROMPTS))
    cluster.wait_until_idle()
    return bits(replies)


def count(cluster, role, event):
    [node] = cluster.nodes(role)
    return scrape(node["url"])["pd_node_events_total", event, role]


def test_chats_come_back_from_disk_with_the_same_bits_also_all_at_once(cluster, expected):
    assert fetch(f"{cluster.url}/capabilities")[2]["capabilities"]["offload"]
    assert ask_all(cluster, 1) == expected
    assert ask_all(cluster, 12) == expected
    assert count(cluster, "decode", "offload_restored_disk") > 0


def test_a_kill_and_damaged_files_change_no_token_and_ended_nodes_files_go(cluster, directory, expected):
    assert ask_all(cluster, 4) == expected
    before, [node] = set(directory.iterdir()), cluster.nodes("decode")
    os.kill(node["pid"], signal.SIGKILL)
    wait_until(lambda: [each for each in cluster.nodes("decode") if each["pid"] != node["pid"]], 120)
    assert (len(before), len(list(directory.iterdir())), len(before & set(directory.iterdir()))) == (2, 2, 1)

    assert ask_all(cluster, 4) == expected
    assert count(cluster, "prefill", "offload_restored_disk") > 0

    for path in directory.glob("*/*.kv"):
        with contextlib.suppress(FileNotFoundError), path.open("r+b") as file:
            file.write(b"damaged")
    assert ask_all(cluster, 4) == expected
    assert count(cluster, "decode", "offload_read_errors") > 0

    before, [node] = set(directory.iterdir()), cluster.nodes("prefill")
    cluster.process.popen.send_signal(signal.SIGSTOP)  # so that no new node can be what removes them
    os.kill(node["pid"], signal.SIGTERM)
    wait_until(lambda: has_ended(node["pid"]))
    assert len(before - set(directory.iterdir())) == 1

    cluster.process.popen.send_signal(signal.SIGCONT)
    cluster.process.popen.send_signal(signal.SIGINT)
    cluster.process.popen.wait(30)
    assert not list(directory.iterdir())

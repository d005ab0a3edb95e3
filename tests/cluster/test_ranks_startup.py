"""Starting a node's ranks: together under `pd serve`, or each by a command of its own as on several hosts."""

import contextlib
import os
import signal
import socket

import psutil
import pytest

from tests.support.checkpoints import logprob_errors, random_prompt, save_tiny_llama
from tests.support.processes import error_line, fetch, free_port, has_ended, node, router, serve, wait_until

PROMPT = random_prompt(50)


def ranks_of(entry):
    return [psutil.Process(rank["pid"]) for rank in fetch(f"{entry['url']}/ranks")[2]["ranks"]]


def listening(process):
    return {each.laddr for each in process.net_connections("tcp") if each.status == psutil.CONN_LISTEN}


def free_ports(count):
    """Returns the first of several consecutive free ports."""
    while True:
        first = free_port()
        with contextlib.suppress(OSError, OverflowError), contextlib.ExitStack() as held:
            for port in range(first, first + count):
                held.enter_context(socket.create_server(("127.0.0.1", port)))
            return first


def test_a_size_that_does_not_divide_the_heads_is_refused_before_anything_starts(tiny):
    line = error_line("serve", tiny, "--port", "0", "--decode-tp", "4")
    assert line.startswith("pd: error: a tensor-parallel size of 4 does not divide the model's 6 ")


@pytest.mark.models
def test_pd_serve_starts_a_node_again_that_lost_a_rank_and_no_rank_outlives_it(tiny):
    with serve(tiny, prefill=0, decode_tp=2, kv_tokens=1024) as cluster:
        right = cluster.complete(PROMPT)
        [entry] = cluster.nodes()
        first = ranks_of(entry)
        assert (entry["tp"], entry["pid"], first[1].ppid()) == (2, first[0].pid, first[0].pid)
        assert {address.ip for rank in first for address in listening(rank)} == {"127.0.0.1"}

        first[1].kill()
        cluster.process.expect("decode-0: rank 1 (was killed|has gone)")
        [entry] = wait_until(lambda: [each for each in cluster.nodes() if each["pid"] != first[0].pid], 240)
        assert cluster.complete(PROMPT) == right

        second = ranks_of(entry)
        second[1].suspend()
        cluster.process.popen.kill()
        wait_until(lambda: all(has_ended(rank.pid) for rank in first + second))


@pytest.mark.models
def test_ranks_that_are_started_apart_serve_on_known_ports_and_drain_together(tiny):
    port = free_ports(7)
    shared = {"decode_tp": 2, "leader": f"127.0.0.1:{port + 6}", "kv_port": port, "dtype": "float32"}
    with (
        router(tiny, local_prefill_below=0) as cluster,
        node("decode", tiny, cluster.control, local_ranks=1, cluster_host="127.0.0.3", **shared) as second,
        node("decode", tiny, cluster.control, local_ranks=0, cluster_host="127.0.0.2", **shared) as first,
        node("prefill", tiny, cluster.control, transport="tcp", dtype="float32"),
    ):
        wait_until(lambda: len(cluster.nodes()) == 2, 240)
        assert max(logprob_errors(tiny, PROMPT, cluster.complete(PROMPT))) < 1e-3
        wait_until(lambda: cluster.total("kv_bytes_received") == 49 * 2 * 2 * 2 * 32 * 4)

        ranks = ranks_of(*cluster.nodes("decode"))
        assert [rank.pid for rank in ranks] == [first.popen.pid, second.popen.pid]
        for_kv = {address for rank in ranks for address in listening(rank) if address.ip != "127.0.0.1"}
        assert for_kv == {("127.0.0.2", port), ("127.0.0.2", port + 1), ("127.0.0.3", port + 4)}

        with node("decode", tiny, cluster.control, local_ranks=1, **shared) as extra:
            extra.expect("pd: error: the node at .* has no place left for a rank 1")

        os.kill(second.popen.pid, signal.SIGTERM)
        assert (first.popen.wait(30), second.popen.wait(30)) == (0, 0)


def errors_of(*commands):
    """Starts each (model, settings) as one rank of a node of two, and returns their errors."""
    shared = {"prefill_tp": 2, "leader": f"127.0.0.1:{free_port()}"}
    with contextlib.ExitStack() as stack:
        silent = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        control = f"127.0.0.1:{silent.getsockname()[1]}"
        ranks = [stack.enter_context(node("prefill", model, control, **shared | own)) for model, own in commands]
        assert [rank.popen.wait(240) for rank in ranks] == [1] * len(ranks)
        return [line for rank in ranks for line in rank.log.splitlines() if line.startswith("pd: error: ")]


@pytest.mark.models
def test_ranks_with_other_settings_are_refused(tiny):
    errors = errors_of((tiny, {"local_ranks": 0}), (tiny, {"local_ranks": 1, "chunk_tokens": 9}))
    assert errors == 2 * ["pd: error: the ranks differ in --chunk-tokens: rank 0 has 256, and rank 1 has 9"]


@pytest.mark.models
def test_ranks_with_other_weights_are_refused(tiny, tmp_path):
    first, second = errors_of((tiny, {"local_ranks": 0}), (save_tiny_llama(tmp_path, seed=1), {"local_ranks": 1}))
    assert first == second
    assert first.startswith("pd: error: the ranks differ in weights: rank 0 has ")


@pytest.mark.models
def test_a_rank_with_another_secret_never_joins_and_both_sides_give_up(tiny, tmp_path):
    (tmp_path / "secret").write_text("not-the-clusters-secret")
    other_secret = {"local_ranks": 1, "secret_file": tmp_path / "secret", "stall_timeout": 1}
    first, second = errors_of((tiny, {"local_ranks": 0, "stall_timeout": 1}), (tiny, other_secret))
    assert first.startswith("pd: error: rank 1 did not join at 127.0.0.1:") and first.endswith("within 10 s")
    assert second.startswith("pd: error: rank 0 did not answer at") and second.endswith("another secret?")

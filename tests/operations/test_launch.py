"""`pd launch` on three hosts that are namespaces, through a real sshd on each."""

import contextlib
import json
import os
import re
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import pytest

from tests.support.checkpoints import random_prompt
from tests.support.hosts import network, skip_reason
from tests.support.processes import PD, Cluster, Process, paused, serve, tokens_of, wait_until
from wire.messages import DRAINED

pytestmark = pytest.mark.operations

ROLES = {"one": ["router", "prefill"], "two": ["decode"], "three": ["decode"]}
SMALL = {"one": ["router"], "two": ["decode"]}
ODD_NAME = """it's "a b" $(touch hacked);"""
PROMPT_TOKENS, REPLY, LONG_REPLY = 300, 40, 2000
KV_BYTES_A_TOKEN = 2 * 2 * 2 * 32 * 2  # layers, K and V, heads, their width, bfloat16
SEEDS = range(4)


@dataclass
class Site:
    directory: Path
    hosts: list
    settings: dict

    def write(self, roles=ROLES, last_host=None, **settings):
        def table(values):
            return "".join(f"{key} = {json.dumps(value)}\n" for key, value in values.items())

        hosts = "".join(f"[[hosts]]\n{table({'ssh': name, 'roles': its})}" for name, its in roles.items())
        (self.directory / "cluster.toml").write_text(table(self.settings | settings) + hosts + table(last_host or {}))

    def command(self, *flags):
        return [PD, "launch", str(self.directory / "cluster.toml"), *flags]

    def launch(self, *flags, status=0, **variables):
        result = subprocess.run(
            self.command(*flags), env=os.environ | variables, capture_output=True, text=True, timeout=200
        )
        print(result.stdout, result.stderr)
        assert (result.returncode, "Traceback" in result.stdout + result.stderr) == (status, False)
        return result.stderr if status else result.stdout

    def processes(self):
        return [process for host in self.hosts for process in host.processes()]

    def service(self, host, package):
        [process] = [process for process in self.hosts[host].processes() if process.cmdline()[-1:] == [package]]
        return process


@pytest.fixture(scope="module")
def site(tiny, cache, tmp_path_factory):
    if reason := skip_reason():
        pytest.skip(reason)
    directory = tmp_path_factory.mktemp("site")
    odd = directory / ODD_NAME
    odd.mkdir()
    (odd / "pd").symlink_to(PD)
    (odd / "model").symlink_to(tiny)

    settings = {"model": str(odd / "model"), "served_model_name": "tiny", "kv_tokens": 8192, "threads": 1}
    settings |= {"device": "cpu", "cache_dir": str(cache), "ssh_options": ["-F", "ssh_config"]}
    with (
        pytest.MonkeyPatch.context() as patch,
        network(directory, list(ROLES), {"PD_DTYPE": "float32", "PD_SECRET_FILE": "/missing"}) as hosts,
    ):
        patch.delenv("PD_DEVICE")  # The launcher takes its settings from the file alone.
        (directory / "home/.bashrc").write_text("printf 'a login script that talks'\n")
        yield Site(directory, hosts, settings)


def stream_reply(cluster, seed, max_tokens=REPLY):
    return cluster.stream(random_prompt(PROMPT_TOKENS, seed), max_tokens, temperature=1, seed=seed)


@pytest.fixture(scope="module")
def expected(site, tiny):
    """The replies of `pd serve` on one host."""
    with serve(tiny, kv_tokens=8192, threads=1, prefill=0) as alone:
        return {seed: tokens_of(stream_reply(alone, seed)) for seed in SEEDS} | {
            "long": tokens_of(stream_reply(alone, 9, LONG_REPLY))
        }


@pytest.fixture(scope="class")
def cluster(site, expected):
    """Sends every prompt to the prefill node. Left to its timings, the router would prefill some on a decode node."""
    site.write(last_host={"pd": str(site.directory / ODD_NAME / "pd")}, host="0.0.0.0", local_prefill_below=0)
    shown = site.launch("--detach", PD_PORT="9999")
    assert "ignoring PD_PORT" in shown
    made = Cluster(re.search(r"ready at (\S+)/v1", shown)[1], "tiny")
    made.secret_file = Path(re.search(r"the secret is kept in (.+)", shown)[1])
    yield made
    site.launch("--stop")


def nodes_by_name(cluster):
    return {node["id"]: node for node in cluster.nodes()}


@contextlib.contextmanager
def load(cluster, expected):
    """Two clients that never retry, so that a request is always in flight."""
    enough = threading.Event()

    def keep_requesting():
        rounds = 0
        while not enough.is_set():
            assert all(tokens_of(stream_reply(cluster, seed)) == expected[seed] for seed in SEEDS)
            rounds += 1
        return rounds

    with ThreadPoolExecutor() as pool:
        clients = [pool.submit(keep_requesting) for _ in range(2)]
        try:
            yield
        finally:
            enough.set()
        assert all(client.result() > 0 for client in clients)


class TestADetachedCluster:
    """Each test leaves the cluster whole for the next, and the last stops it."""

    def test_it_gives_the_replies_of_one_host_with_kv_crossing_the_links(self, site, cluster, expected):
        before = site.hosts[0].bytes_sent()
        assert {seed: tokens_of(stream_reply(cluster, seed)) for seed in SEEDS} == {
            seed: expected[seed] for seed in SEEDS
        }

        kv_bytes = len(SEEDS) * (PROMPT_TOKENS - 1) * KV_BYTES_A_TOKEN
        wait_until(lambda: cluster.total("kv_bytes_received", "decode") >= kv_bytes)
        assert site.hosts[0].bytes_sent() - before >= kv_bytes

    def test_every_port_that_is_open_was_in_the_dry_run(self, site, cluster):
        listed = re.findall(r"^# (\w+) +[\d.]+ +(\d+) ", site.launch("--dry-run"), re.MULTILINE)
        opened = {(host.name, str(port)) for host in site.hosts for port in host.listening() - {22}}
        assert {("one", "8000"), ("one", "8001"), ("two", "8200"), ("three", "8201")} <= opened <= set(listed)

    def test_control_and_kv_are_bound_to_the_advertised_address_alone(self, site, cluster):
        one, two, _ = site.hosts
        assert 8001 in one.listening(one.address)
        assert {8200, 8201} <= two.listening(two.address)
        assert [host.listening("0.0.0.0") - {22} for host in (one, two)] == [{8000, 8100}, {8100}]

    def test_the_secret_is_private_and_in_no_command_line_or_file_of_a_host(self, site, cluster):
        secret = cluster.secret_file.read_text()
        assert cluster.secret_file.stat().st_mode & 0o077 == 0
        assert site.service(1, "decode_node").environ()["PD_SECRET"] == secret

        assert not any(secret in " ".join(process.cmdline()) for process in site.processes())
        files = [path for path in (site.directory / "home").rglob("*") if path.is_file()]
        assert "decode-1.log" in [path.name for path in files]
        assert not any(secret.encode() in path.read_bytes() for path in files)

    def test_a_second_launch_is_refused_and_harms_nothing(self, site, cluster):
        before = site.processes()
        assert "pd: error: two: already runs decode-0" in site.launch(status=1)
        assert set(site.processes()) == set(before)

    def test_cutting_a_link_in_mid_stream_changes_no_reply_and_the_node_rejoins(self, site, cluster, expected):
        first, second = (site.service(host, "decode_node").pid for host in (1, 2))
        cluster.wait_until_idle()
        stream = stream_reply(cluster, 9, LONG_REPLY)
        beginning = [next(stream)]

        with contextlib.ExitStack() as cut:
            with paused(first), paused(second):  # so that the reply cannot end before the cut
                [busy] = wait_until(lambda: [node for node in cluster.nodes("decode") if node["requests"]])
                cut.enter_context(site.hosts[{"decode-0": 1, "decode-1": 2}[busy["id"]]].dropping())
            assert tokens_of([*beginning, *stream]) == expected["long"]
            assert busy["id"] not in nodes_by_name(cluster)

        back = wait_until(lambda: nodes_by_name(cluster).get(busy["id"]), 60)
        assert (back["incarnation"], "silent" in back["earlier_loss"]) == (busy["incarnation"], True)

    def test_a_rolling_restart_under_load_drops_nothing(self, site, cluster, expected):
        before, router = nodes_by_name(cluster), site.service(0, "router")
        site.write(kv_tokens=4096, host="0.0.0.0")
        with load(cluster, expected):
            assert "left router-0 running" in site.launch("--restart")

        after = nodes_by_name(cluster)
        assert after.keys() == before.keys() == {"prefill-0", "decode-0", "decode-1"}
        assert {(node["pages_total"], node["earlier_loss"]) for node in after.values()} == {(256, DRAINED)}
        assert router.is_running()

    def test_a_restart_with_another_secret_is_refused_before_it_begins(self, site, cluster):
        before = site.service(1, "decode_node")
        assert "runs with another secret" in site.launch("--restart", "decode-0", status=1, PD_SECRET="x" * 32)
        assert before.is_running()

    def test_a_node_that_is_killed_or_drained_starts_again(self, site, cluster):
        before = nodes_by_name(cluster)
        site.service(1, "decode_node").kill()
        drain = [PD, "drain", "prefill-0", "--url", cluster.url, "--secret-file", cluster.secret_file]
        subprocess.run(drain, check=True, timeout=60)

        def are_back():
            now = nodes_by_name(cluster)
            return len(now) == 3 and now["decode-0"]["incarnation"] != before["decode-0"]["incarnation"]

        wait_until(are_back, 120)
        with Process(site.command("--logs")) as logs:
            logs.expect(r"decode-0 \| .* was killed.*starting it again")

    def test_stopping_finishes_the_request_in_flight_and_leaves_nothing(self, site, cluster, expected):
        stream = stream_reply(cluster, 9, LONG_REPLY)
        beginning = [next(stream)]
        with ThreadPoolExecutor() as pool:
            rest = pool.submit(list, stream)
            assert "three: stopped decode-1" in site.launch("--stop")
        assert tokens_of(beginning + rest.result()) == expected["long"]

        wait_until(lambda: not site.processes())
        assert "nothing was running" in site.launch("--stop")
        assert "nothing to restart" in site.launch("--restart", status=1)


def test_an_attached_cluster_keeps_http_on_loopback_takes_a_key_from_a_variable_and_ends_with_ctrl_c(site):
    site.write(SMALL)
    with Process(site.command(), env=os.environ | {"PD_API_KEY": "the-key-itself"}) as launcher:
        url = launcher.expect(r"ready at (\S+)/v1 on one, for that host alone")[1]
        assert [host.listening("127.0.0.1") for host in site.hosts[:2]] == [{8000}, {8100}]
        status = subprocess.run(site.hosts[0].command(PD, "status", "--url", url), capture_output=True, text=True)
        assert "wants a key" in status.stderr
        assert not any("the-key-itself" in " ".join(process.cmdline()) for process in site.processes())
        assert "runs with an API key" in site.launch("--restart", status=1)

        launcher.popen.send_signal(signal.SIGINT)
        assert (launcher.popen.wait(60), site.processes()) == (130, [])
        assert "the-key-itself" not in launcher.log


def test_killing_the_launcher_in_mid_start_leaves_nothing(site):
    site.write(SMALL)
    with Process(site.command("--detach")) as launcher:
        launcher.expect(r"router-0 \| .*listening")
        launcher.popen.kill()
    wait_until(lambda: not site.processes())


def test_every_host_that_fails_its_check_is_named_with_its_cause(site):
    site.write(ROLES | {"10.77.0.99": ["prefill"]}, kv_tokens=2**40)
    text = (site.directory / "cluster.toml").read_text().replace('ssh = "three"', 'ssh = "three"\npd = "/no such/pd"')
    (site.directory / "cluster.toml").write_text(text)
    squat = "import socket, sys; server = socket.create_server(('0.0.0.0', 8201)); sys.stdin.read()"
    with Process(site.hosts[1].command(sys.executable, "-c", squat), stdin=subprocess.PIPE):
        wait_until(lambda: 8201 in site.hosts[1].listening())
        one, two, three, four = site.launch(status=1).splitlines()

    assert one.startswith("pd: error: one: too little memory")
    assert two == "pd: error: two: port 8201 (kv_port of decode-0) is already in use"
    assert re.match("pd: error: three: .*/no such/pd.*install pd there", three)
    assert four.startswith("pd: error: 10.77.0.99: ssh: connect to host")
    assert not site.processes()


def test_another_version_and_a_missing_rdma_device_fail_the_check(site):
    other = site.directory / "other/pd_serve-0.0.1.dist-info"
    other.mkdir(parents=True)
    (other / "METADATA").write_text("Name: pd-serve\nVersion: 0.0.1\n")
    (other.parent / "pd").write_text(f'#!/bin/sh\nPYTHONPATH={other.parent} exec {PD} "$@"\n')
    (other.parent / "pd").chmod(0o755)

    site.write({"two": ["decode"], "one": ["router"]}, {"pd": str(other.parent / "pd")}, transport="ucx", nic="none_0")
    two, one = site.launch(status=1).splitlines()
    assert one.startswith("pd: error: one: has pd 0.0.1")
    assert two.startswith("pd: error: two: --nic none_0 is no device of this host")


def test_a_newcomers_mistakes_each_get_their_remedy(site):
    site.write(SMALL | {"nobody@three": ["prefill"]}, host=site.hosts[0].address, model="./model")
    one, two, three = site.launch(status=1).splitlines()
    assert re.match("pd: error: one: the model ./model is not a directory; on this host that path starts at /", one)
    assert re.match("pd: error: two: decode-0 cannot listen on host 10.77.0.1, .*; use 0.0.0.0", two)
    assert re.match("pd: error: nobody@three: .*Permission denied.*; ssh must log in there without asking", three)


def test_an_advertised_address_that_is_not_the_hosts_own_is_refused_with_its_remedy(site):
    site.write(SMALL, {"advertise_host": "10.77.0.99"})
    assert re.match("pd: error: two: 10.77.0.99 is not an address of this host.*cluster_host", site.launch(status=1))


def test_a_firewall_in_the_way_of_kv_is_found_before_anything_starts(site):
    site.write()
    with site.hosts[2].dropping("tcp dport 8201"):
        assert "one: cannot reach 10.77.0.3:8201 (kv_port of decode-1)" in site.launch(status=1)


def test_a_node_that_fails_to_start_takes_the_rest_down(site, tiny):
    broken = site.directory / "broken"
    broken.mkdir()
    (broken / "config.json").symlink_to(tiny / "config.json")
    site.write(SMALL, {"model": str(broken)})
    assert re.search("two: decode-0 did not start: .* has no model.safetensors", site.launch("--detach", status=1))
    assert not site.processes()

"""The batch script under real munged, slurmctld and slurmd, on three hosts made of namespaces."""

import contextlib
import os
import secrets
import signal
import tempfile
from dataclasses import dataclass
from pathlib import Path
from urllib.request import Request

import pytest

from tests.deploy.files import BATCH_SCRIPT, needs
from tests.deploy.network import PROGRAMS, Host, Network
from tests.support.processes import START_WAIT_S, Cluster, fetch, tokens_of, wait_until

pytestmark = [pytest.mark.operations, needs("munged", "slurmctld", "slurmd", "sbatch", *PROGRAMS, root=True)]

KEY = secrets.token_hex(16)
PROMPT = list(range(1, 200))

CONFIG = """
ClusterName=test
SlurmctldHost=head
SlurmUser=root
AuthInfo=socket={directory}/munge
StateSaveLocation={directory}/state
SlurmdSpoolDir={directory}/spool-%n
SlurmctldPidFile={directory}/head.pid
SlurmdPidFile={directory}/%n.pid
MailProg=/bin/true
MpiDefault=none
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SelectTypeParameters=CR_Core_Memory
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0
NodeName=host[1-3] CPUs=1 RealMemory=2000
PartitionName=all Nodes=ALL Default=YES
"""


class KeyedCluster(Cluster):
    def __init__(self, url, model):
        super().__init__(url, model)
        self.client = self.client.with_options(api_key=KEY)

    def status(self):
        return fetch(Request(f"{self.url}/pool_status", headers={"Authorization": f"Bearer {KEY}"}))[2]


@dataclass
class Slurm:
    head: Host
    hosts: list[Host]

    def commands(self):
        return {pid: command for host in self.hosts for pid, command in host.commands().items()}


class Job:
    def __init__(self, slurm, model, output, variables):
        self._slurm, self._output, self._before = slurm, output, slurm.commands()
        command = ["sbatch", "--parsable", "--nodes=3", f"--output={output}", BATCH_SCRIPT, model]
        self.id = slurm.head.run(*command, PD_API_KEY=KEY, **variables).strip()
        self.cluster = KeyedCluster(f"http://{slurm.hosts[0].address}:8000", model)

    @property
    def log(self):
        return self._output.read_text() if self._output.exists() else ""

    def wait_for_nodes(self):
        def joined():
            assert "pd: error" not in self.log
            return "listening on" in self.log and len(self.cluster.nodes()) == 3

        wait_until(joined, START_WAIT_S)

    def cancel(self, *options):
        self._slurm.head.run("scancel", *options, self.id, check=False)

    def end(self):
        """Its last state, once nothing of it runs anywhere."""
        wait_until(lambda: self._slurm.commands() == self._before, 90)
        wait_until(lambda: not self._slurm.head.run("squeue", "--noheader"))
        return self._slurm.head.run("squeue", "--noheader", "--states=all", f"--jobs={self.id}", "--format=%T").strip()


@pytest.fixture(scope="module")
def slurm(cache):
    with tempfile.TemporaryDirectory() as name:  # pytest's directories are too deep for a Unix socket's name.
        directory = Path(name)
        (directory / "slurm.conf").write_text(CONFIG.format(directory=directory))
        (directory / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")  # Version 2 would ask systemd for a scope.
        (directory / "key").write_bytes(secrets.token_bytes(64))
        (directory / "key").chmod(0o600)

        variables = {"PD_CACHE_DIR": str(cache), "PD_KV_TOKENS": "8192", "PD_THREADS": "1"}
        with Network(directory, SLURM_CONF=str(directory / "slurm.conf"), **variables) as network:
            head, *hosts = [network.add_host(name) for name in ("head", "host1", "host2", "host3")]
            network.publish({host.name: [host] for host in (head, *hosts)})

            files = [f"--{kind}-file={directory / kind}" for kind in ("key", "pid", "seed")]
            head.start("munged", "--foreground", "--force", f"--socket={directory}/munge", *files)
            wait_until((directory / "munge").exists)
            head.start("slurmctld", "-D")
            for host in hosts:
                host.start("slurmd", "-D")

            wait_until(lambda: head.run("sinfo", "--noheader", "--format=%D %T", check=False) == "3 idle\n", 60)
            yield Slurm(head, hosts)


@pytest.fixture
def submit(slurm, tiny, tmp_path):
    with contextlib.ExitStack() as stack:

        def submit(**variables):
            job = Job(slurm, tiny, tmp_path / "output", variables)
            stack.callback(job.end)
            stack.callback(job.cancel)
            stack.callback(lambda: print(job.log))
            return job

        yield submit


def test_a_job_serves_through_a_prefill_node_and_scancel_leaves_nothing(slurm, submit):
    secret = secrets.token_hex(32)
    job = submit(PD_SECRET=secret)
    job.wait_for_nodes()

    assert "the API will be at http://host1:8000/v1" in job.log
    assert {node["id"]: node["host"] for node in job.cluster.nodes()} == {
        "prefill-host1": "host1",
        "decode-host2": "host2",
        "decode-host3": "host3",
    }
    assert len(job.cluster.complete(PROMPT)) == 8
    wait_until(lambda: job.cluster.total("kv_bytes_received", "decode"))
    assert fetch(f"{job.cluster.url}/v1/models")[0] == 401

    shown = f"{slurm.commands()} {job.log}"
    assert "decode_node" in shown and secret not in shown and KEY not in shown

    job.cancel()
    assert job.end() == "CANCELLED"


def test_a_killed_node_comes_back_and_a_signalled_job_finishes_its_streams(slurm, submit):
    job = submit()
    job.wait_for_nodes()

    [pid] = [pid for pid, command in slurm.hosts[1].commands().items() if "decode_node" in command]
    os.kill(pid, signal.SIGKILL)
    wait_until(lambda: any(node["earlier_loss"] for node in job.cluster.nodes()), START_WAIT_S)

    stream = job.cluster.stream(PROMPT, 3000)
    first = next(stream)
    job.cancel("--batch", "--signal=TERM")
    assert len(tokens_of([first, *stream])) == 3000
    assert job.end() == "COMPLETED"


def test_a_job_whose_nodes_cannot_start_fails_and_frees_its_hosts(submit):
    job = submit(PD_KV_TOKENS="1")

    wait_until(lambda: "the last decode node has ended" in job.log, START_WAIT_S)
    assert "PD_KV_TOKENS is '1'" in job.log
    assert job.end() == "FAILED"

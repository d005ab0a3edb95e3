"""The Compose file as Compose reads it, and its services run as processes."""

import json
import os
import secrets
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.deploy.containers import Container
from tests.deploy.files import DEPLOY, ROOT, needs
from tests.deploy.network import PROGRAMS, Network
from tests.support.processes import START_WAIT_S, Cluster, wait_until

pytestmark = [pytest.mark.operations, needs("docker-compose")]

FILE = DEPLOY / "compose.yaml"
SECRET = secrets.token_hex(32)


def config(file=FILE, **variables):
    """It needs no engine."""
    command = [shutil.which("docker-compose"), "--file", file, "--env-file", os.devnull, "config", "--format", "json"]
    return subprocess.run(command, env=variables, capture_output=True, text=True, timeout=60)


def services(**variables):
    result = config(PD_SECRET=SECRET, **variables)
    assert (result.returncode, result.stderr) == (0, "")
    return json.loads(result.stdout)["services"]


def test_compose_accepts_the_file():
    found = services(PD_API_KEY="key")

    assert set(found) == {"router", "prefill", "decode"}
    for service in found.values():
        assert Path(service["build"]["context"], service["build"]["dockerfile"]) == ROOT / "deploy/Dockerfile"
        assert (service["environment"]["PD_SECRET"], service["environment"]["PD_API_KEY"]) == (SECRET, "key")
        assert SECRET not in " ".join(service["command"])


def test_compose_would_catch_a_mistake(tmp_path):
    (tmp_path / "compose.yaml").write_text(FILE.read_text().replace("stop_grace_period", "stop_grace"))
    result = config(tmp_path / "compose.yaml", PD_SECRET=SECRET)
    assert result.returncode != 0 and "stop_grace" in result.stderr


@pytest.mark.parametrize("variables", [{}, {"PD_SECRET": ""}])
def test_compose_refuses_to_go_without_a_secret(variables):
    result = config(**variables)
    assert result.returncode != 0 and "openssl rand" in result.stderr


@needs(*PROGRAMS, root=True)
def test_the_services_become_healthy_serve_and_stop(tiny, cache, tmp_path):
    found = services(PD_MODEL=str(tiny))
    _, *check = found["router"]["healthcheck"]["test"]

    with Network(tmp_path, PD_KV_TOKENS="8192") as network:

        def start(name):
            variables = {key: value for key, value in found[name]["environment"].items() if value is not None}
            return Container(network, name, found[name]["command"], variables, cache, tmp_path)

        def is_healthy():
            return router.host.run("sh", "-c", '"$@" && echo healthy', "sh", *check, check=False)

        router, *nodes = map(start, ("router", "prefill", "decode"))
        router.process.expect("listening on")
        assert not is_healthy()

        network.publish({each.name: [each] for each in (router, *nodes)})
        cluster = Cluster(f"http://{router.address}:{found['router']['ports'][0]['target']}", tiny)
        wait_until(lambda: len(cluster.nodes()) == 2, START_WAIT_S)
        assert is_healthy()
        assert len(cluster.complete(list(range(1, 200)))) == 8
        wait_until(lambda: cluster.total("kv_bytes_received", "decode"))

        for each in (router, *nodes):
            each.terminate()
            assert each.exit_status() == 0

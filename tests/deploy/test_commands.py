"""Every command and variable in deploy/, against the real command line."""

import json
import os
import re
import subprocess
import sys
import tomllib

import pytest
import yaml

from pd.config.settings import ALL_FIELDS, variable
from pd.errors import StartupError
from pd.runtime.secret import load_secrets
from tests.deploy.files import BATCH_SCRIPT, DEPLOY, ROOT, entrypoint, instruction, settings_of
from tests.support.processes import Process, wait_until

BASE = DEPLOY / "kubernetes/base"

RECORDER = f"""#!{sys.executable}
import json, os, signal, sys
print("called", json.dumps([sys.argv[1:], dict(os.environ)]) + "\\n", end="", flush=True)
signal.pause()
"""
SRUN = '#!/bin/sh\nwhile [ "${1#--}" != "$1" ]; do shift; done\nexec "$@"\n'
SCONTROL = '#!/bin/sh\necho "$3" | tr , "\\n"\n'


@pytest.fixture
def job(tmp_path):
    """The environment of a job on three hosts, in which `pd` only prints how it was called."""
    for name, text in {"pd": RECORDER, "srun": SRUN, "scontrol": SCONTROL}.items():
        (tmp_path / name).write_text(text)
        (tmp_path / name).chmod(0o755)
    return {"PATH": f"{tmp_path}:{os.defpath}", "SLURM_JOB_NODELIST": "a,b,c", "PD_API_KEY": "key"}


def calls_of(job):
    with Process([BATCH_SCRIPT, "some/model"], env=job) as script:
        try:
            wait_until(lambda: script.log.count("called ") == 4)
        finally:
            script.popen.terminate()
            script.popen.wait(30)
        return [json.loads(call) for call in re.findall("called (.*)", script.log)]


def test_a_wrong_flag_or_value_would_be_noticed():
    with pytest.raises(SystemExit):
        settings_of(["router", "--kv-port", "8002"], {})
    with pytest.raises(StartupError, match="PD_ROUTER"):
        settings_of(["decode"], {"PD_ROUTER": "no-port"})


def test_every_variable_is_a_setting():
    """pd ignores a misspelt one."""
    files = [path for path in DEPLOY.rglob("*") if path.is_file() and path.name != "secrets.env"]
    named = {
        name
        for path in [*files, ROOT / "docs/operating/deploy.md"]
        for name in re.findall(r"\bPD_\w+", path.read_text())
    }
    assert named - {variable(name) for name in ALL_FIELDS} - {"PD_CONFIG"} == {"PD_SECRET"}


@pytest.mark.parametrize(
    ("variables", "names"),
    [
        ({}, {"prefill-a", "decode-b", "decode-c"}),
        ({"PREFILL_HOSTS": "0"}, {"decode-a", "decode-b", "decode-c"}),
        ({"PREFILL_HOSTS": "2", "PD_CONTROL_PORT": "9001"}, {"prefill-a", "prefill-b", "decode-c"}),
    ],
)
def test_the_batch_script_starts_a_router_and_a_node_on_each_host(job, variables, names):
    *nodes, router = [settings_of(*call) for call in sorted(calls_of(job | variables), key=lambda call: call[0])]

    assert {node.node_id for node in nodes} == names
    assert {node.router for node in nodes} == {f"{os.uname().nodename}:{router.control_port}"}
    assert {each.model for each in [router, *nodes]} == {"some/model"}
    assert int(re.search(r"--signal=B:TERM@(\d+)", BATCH_SCRIPT.read_text())[1]) > router.drain_timeout


def test_each_job_makes_its_own_secret(job, monkeypatch):
    [first], [second] = ({variables["PD_SECRET"] for _, variables in calls_of(job)} for _ in range(2))

    monkeypatch.setenv("PD_SECRET", first)
    assert load_secrets(settings_of(["router"], {}), []) == (first,)
    assert first != second


@pytest.mark.parametrize(
    ("arguments", "variables", "cause"),
    [
        ([], {"SLURM_JOB_NODELIST": ""}, "sbatch"),
        ([], {"PD_API_KEY": ""}, "PD_API_KEY"),
        (["model", "--port", "9000"], {}, "the only argument"),
        *(([], {"PREFILL_HOSTS": count}, "below 3") for count in ("3", "-1", "two", "08", str(2**64))),
    ],
)
def test_the_batch_script_refuses_bad_input_in_one_line(job, arguments, variables, cause):
    result = subprocess.run([BATCH_SCRIPT, *arguments], env=job | variables, capture_output=True, text=True, timeout=30)

    [line] = result.stderr.splitlines()
    assert (result.returncode, result.stdout) == (1, "")
    assert line.startswith("pd: error: ") and cause in line


@pytest.mark.parametrize("role", ["router", "prefill", "decode"])
def test_the_manifests_commands_are_valid(role):
    [generator] = yaml.safe_load((BASE / "kustomization.yaml").read_text())["configMapGenerator"]
    deployment, *_ = yaml.safe_load_all((BASE / f"{role}.yaml").read_text())
    [container] = deployment["spec"]["template"]["spec"]["containers"]

    settings = settings_of(container["args"], dict(literal.split("=", 1) for literal in generator["literals"]))
    assert container["args"][0] == role
    assert settings.host == settings.cluster_host == "0.0.0.0"


def test_the_compose_commands_are_valid_and_find_each_other():
    services = yaml.safe_load((DEPLOY / "compose.yaml").read_text())["services"]
    settings = {
        name: settings_of(service["command"], {key: str(text or "") for key, text in service["environment"].items()})
        for name, service in services.items()
    }
    for name, service in services.items():
        assert int(service["stop_grace_period"].removesuffix("s")) > settings[name].drain_timeout

    router = settings.pop("router")
    assert services["router"]["ports"] == [f"127.0.0.1:8000:{router.port}"]
    assert set(services["router"]["depends_on"]) == set(settings)
    assert {node.router for node in settings.values()} == {f"router:{router.control_port}"}
    assert {node.host_nodes for node in settings.values()} == {len(settings)}


def test_the_image_serves_on_the_port_that_it_exposes():
    settings = settings_of(json.loads(instruction("CMD")), {})

    assert entrypoint()[-1] == "pd"
    assert (settings.host, settings.port) == ("0.0.0.0", int(instruction("EXPOSE")))


def test_the_image_is_built_from_the_wheels_sources_alone():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    packages = project["tool"]["hatch"]["build"]["targets"]["wheel"]["packages"]
    first, *patterns = [line for line in (ROOT / ".dockerignore").read_text().splitlines() if not line.startswith("#")]

    admitted = {pattern[1:] for pattern in patterns if pattern.startswith("!")}
    assert first == "*"
    assert admitted == {*packages, project["project"]["readme"], "pyproject.toml", "constraints.txt"}

"""pd as users get it: installed away from the checkout."""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from tests.support.checkpoints import SMOL
from tests.support.processes import serve, wait_until

pytestmark = [pytest.mark.install, pytest.mark.timeout(1800)]

PROJECT = Path(__file__).parents[2]

# In a mount namespace of its own, $1 becomes read-only and /dev/shm small. The rest runs as a user with no entry.
CONFINE = """
set -e
mount --bind -o ro "$1" "$1"
mount -t tmpfs -o size=64m tmpfs /dev/shm
shift
exec unshare --user --map-user 54321 --map-group 54321 "$@"
"""
UNSHARE = ["unshare", "--map-root-user", "--mount"]


@pytest.fixture(scope="module")
def place():
    with tempfile.TemporaryDirectory() as directory:
        subprocess.run([sys.executable, "-m", "venv", f"{directory}/venv"], check=True)
        yield Path(directory)


@pytest.fixture(scope="module")
def wheel(place):
    subprocess.run([sys.executable, "-m", "build", "--outdir", place / "dist", PROJECT], check=True)
    return next((place / "dist").glob("*.whl"))


def install(place, source):
    pip = [place / "venv/bin/python", "-m", "pip", "--quiet"]
    subprocess.run([*pip, "uninstall", "--yes", "pd-serve"], check=True, cwd=place)
    subprocess.run([*pip, "install", "--constraint", PROJECT / "constraints.txt", source], check=True, cwd=place)
    return place / "venv/bin/pd"


def chat(cluster):
    messages = [{"role": "user", "content": "What is the capital of France?"}]
    reply = cluster.client.chat.completions.create(model=cluster.model, messages=messages, max_tokens=12, temperature=0)
    wait_until(lambda: cluster.total("kv_bytes_received"))
    return reply.choices[0].message.content


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_pd_answers_the_openai_client(place, wheel, source, tmp_path):
    pd = install(place, wheel if source == "wheel" else f"git+{PROJECT.as_uri()}")
    (tmp_path / "router.py").write_text("raise SystemExit('the working directory was imported')")
    with serve(SMOL, command=[pd], options={"cwd": tmp_path}) as cluster:
        assert "Paris" in chat(cluster)


def test_it_needs_no_home_no_writable_install_and_little_shared_memory(place, wheel, tmp_path):
    confined = [*UNSHARE, "sh", "-c", CONFINE, "sh", place]
    if not shutil.which("unshare") or subprocess.run([*confined, "true"]).returncode:
        pytest.skip("this host does not allow user namespaces")

    variables = {name: value for name, value in os.environ.items() if not name.startswith(("HOME", "XDG_", "PD_"))}
    variables = {name: value for name, value in variables.items() if not name.endswith(("HF_HOME", "HUB_CACHE"))}
    options = {"cwd": place, "env": variables | {"TMPDIR": str(tmp_path)}}
    with serve(SMOL, command=[*confined, install(place, wheel)], options=options) as cluster:
        assert "Paris" in chat(cluster)
        assert "over shm" in cluster.process.log
    assert {directory.name for directory in (tmp_path / "pd-54321").iterdir()} == {
        "hashes",
        "hub",
        "kernels",
        "secret",
        "tokenizers",
        "weights",
    }

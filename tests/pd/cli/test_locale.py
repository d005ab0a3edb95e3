"""Commands in a locale that cannot encode what they print, or what they pass to other programs."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

PD = str(Path(sys.executable).with_name("pd"))
ASCII_LOCALE = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}


def run(*arguments, variables):
    return subprocess.run([PD, *arguments], env=os.environ | variables, capture_output=True, timeout=120)


@pytest.fixture
def cluster_file(tmp_path):
    ssh = tmp_path / "ssh"
    ssh.write_text("#!/bin/sh\necho hostname 10.0.0.1\n")
    ssh.chmod(0o755)
    file = tmp_path / "cluster.toml"
    file.write_text('model = "modèle"\n[[hosts]]\nssh = "josé@a"\nroles = ["router", "decode"]', encoding="utf-8")
    return file


@pytest.mark.parametrize(
    ("variables", "shown"),
    [(ASCII_LOCALE, "modèle".encode()), ({"PYTHONIOENCODING": "ascii"}, rb"mod\xe8le")],
    ids=["an ASCII locale", "an ASCII stream"],
)
def test_a_dry_run_shows_any_text(cluster_file, variables, shown):
    result = run("launch", cluster_file, "--dry-run", variables=variables | {"PATH": str(cluster_file.parent)})
    assert (result.returncode, result.stderr) == (0, b"")
    assert shown in result.stdout


def test_a_setting_from_a_file_reaches_the_service_in_an_ascii_locale(tmp_path):
    (tmp_path / "pd.toml").write_text(f'secret_file = "{tmp_path}/clé"', encoding="utf-8")
    result = run("router", tmp_path, "--config", tmp_path / "pd.toml", variables=ASCII_LOCALE)
    assert b"Traceback" not in result.stderr
    assert "clé".encode() in result.stderr

"""`--dry-run`, whose commands a real shell reads here."""

import json
import shlex
import subprocess

import pytest

from pd.launch.command import main

ODD = """it's "a b" $(touch hacked) `touch hacked`; *"""


@pytest.fixture
def dry_run(tmp_path, capsys):
    def dry_run(**keys):
        lines = [f"{key} = {json.dumps(value)}" for key, value in keys.items() if key != "ssh"]
        lines += ["[[hosts]]", f"ssh = {json.dumps(keys.get('ssh', 'a'))}", 'advertise_host = "10.0.0.1"']
        (tmp_path / "cluster.toml").write_text("\n".join([*lines, 'roles = ["router", "decode"]']))
        main([str(tmp_path / "cluster.toml"), "--dry-run"])
        return capsys.readouterr().out

    return dry_run


@pytest.mark.parametrize("prefix", ["~", "."])
def test_a_host_and_a_path_with_spaces_and_quotes_stay_text(dry_run, tmp_path, prefix):
    (tmp_path / ODD).write_text('#!/bin/sh\necho ran "$@"\n')
    (tmp_path / ODD).chmod(0o755)
    [line] = [line for line in dry_run(ssh=f"-{ODD}", pd=f"{prefix}/{ODD}").splitlines() if line.startswith("ssh ")]

    *_, separator, host, remote = shlex.split(line)
    assert (separator, host) == ("--", f"-{ODD}")
    shown = subprocess.check_output(["/bin/sh", "-c", remote], cwd=tmp_path, env={"HOME": tmp_path}, text=True)
    assert shown == "ran launch --agent\n"
    assert not (tmp_path / "hacked").exists()


def test_it_shows_settings_but_no_key_and_no_control_character(dry_run, monkeypatch):
    monkeypatch.setenv("PD_SECRET", "hunter2" * 4)
    shown = dry_run(api_key="hunter2", model="a\x1b[2J\nb", kv_tokens=4096)
    assert r"--model 'a\x1b[2J\nb'" in shown
    assert "--kv-tokens 4096" in shown
    assert "hunter2" not in shown

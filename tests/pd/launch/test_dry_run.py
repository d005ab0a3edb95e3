"""`--dry-run`, whose commands a real shell reads here."""

import json
import re
import shlex
import subprocess

import pytest

from pd.cli.main import parse_command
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


def test_the_commands_that_it_shows_are_ones_that_pd_takes(dry_run):
    commands = re.findall(r"^#   \S+: pd (.*)$", dry_run(kv_tokens=4096), re.MULTILINE)
    _, decode = (parse_command(shlex.split(command))[1] for command in commands)
    assert decode.kv_tokens == 4096


def test_vllms_flags_are_not_shown_since_they_may_hold_a_token(tmp_path, capsys):
    file = tmp_path / "cluster.toml"
    hosts = """
        [[hosts]]
        ssh = "10.0.0.1"
        roles = ["router", "decode"]

        [[hosts]]
        ssh = "10.0.0.2"
        roles = ["prefill"]
        engine = "vllm"
    """
    file.write_text(hosts + 'vllm_flags = "--hf-token hunter2"')
    main([str(file), "--dry-run"])
    shown = capsys.readouterr().out
    assert "--engine vllm" in shown
    assert "hunter2" not in shown

    file.write_text(hosts + """vllm_flags = "--hf-token 'hunter2" """)
    with pytest.raises(SystemExit):
        main([str(file), "--dry-run"])
    error = capsys.readouterr().err
    assert "vllm_flags" in error
    assert "hunter2" not in error

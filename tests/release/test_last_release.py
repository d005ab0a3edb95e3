"""What users of a release can see keeps its name, and what they stored with it still opens.

Each directory beside this file is named for a released commit. Its expected values were written by that commit's pd.
"""

import json
import re
import shlex
import subprocess
from pathlib import Path

import pytest

from pd.cli.main import parse_command
from tests.release.public_names import public_names
from tests.support.processes import PD

RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("*/public_names.json"))
assert RELEASES

pytestmark = pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.name)


@pytest.fixture(scope="module")
def names(tiny):
    return public_names(PD, tiny)


def pd(*arguments):
    return subprocess.check_output([PD, *map(str, arguments)], text=True)


def test_every_public_name_is_still_there(release, names):
    released = json.loads((release / "public_names.json").read_text())
    missing = [(kind, name) for kind, each in released.items() for name in each if name not in names[kind]]
    assert missing == []


def test_a_settings_file_gives_each_command_the_same_values(release):
    for command, expected in json.loads((release / "settings_read.json").read_text()).items():
        _, settings = parse_command([command, "--config", str(release / "settings.toml")])
        assert settings.model_dump(mode="json", include=set(expected)) == expected


def commands_in(dry_run):
    """Returns each process's arguments.

    It leaves out unset flags, which 6d24b80 printed as '', and the address to bind, whose default has changed.
    """
    lines = re.findall(r"^#   (\S+): (.*)$", dry_run, re.MULTILINE)
    return {name: shlex.split(re.sub(r" --cluster-host \S+| \S+ ''", "", command)) for name, command in lines}


def test_a_cluster_file_starts_the_same_processes(release):
    expected = commands_in((release / "cluster_commands.txt").read_text())
    assert len(expected) == 5
    assert commands_in(pd("launch", release / "cluster.toml", "--dry-run")) == expected


def figures_in(report):
    """Returns the last column of each row of the report's table."""
    return re.findall(r"  ([\d.,]+%?)$", report, re.MULTILINE)


def test_a_saved_benchmark_shows_the_same_figures(release):
    expected = figures_in((release / "bench_report.txt").read_text())
    assert len(expected) == 18
    assert figures_in(pd("bench", "--show", release / "bench.json")) == expected

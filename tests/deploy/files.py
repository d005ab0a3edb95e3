"""Reads the files of deploy/ as the programs that run them would."""

import json
import os
import re
import shutil
from pathlib import Path
from unittest import mock

import pytest

from pd.cli.main import parse_command

ROOT = Path(__file__).parents[2]
DEPLOY = ROOT / "deploy"
BATCH_SCRIPT = DEPLOY / "slurm/pd.sbatch"
SEARCH_PATH = os.pathsep.join([os.environ["PATH"], "/usr/sbin", "/sbin"])


def needs(*programs, root=False):
    missing = [name for name in programs if not shutil.which(name, path=SEARCH_PATH)]
    missing += ["root"] * (root and os.geteuid() != 0)
    return pytest.mark.skipif(bool(missing), reason=f"needs {', '.join(missing)}; see .ci/programs")


def settings_of(arguments, variables):
    with mock.patch.dict(os.environ, variables, clear=True):
        return parse_command(list(arguments))[1]


def instruction(name):
    """The image's last instruction of that name."""
    return re.findall(rf"^{name} (.*)", (DEPLOY / "Dockerfile").read_text(), re.MULTILINE)[-1]


def entrypoint():
    return json.loads(instruction("ENTRYPOINT"))

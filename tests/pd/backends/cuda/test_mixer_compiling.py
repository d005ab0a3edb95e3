"""On Hopper, the main kernels of both formulas of MLA and DeltaNet use its matrix instruction, and do not spill."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = [pytest.mark.triton, pytest.mark.timeout(600)]

MAIN_KERNELS = [
    "_expand_kernel",
    "_expanded_attention_kernel",
    "_project_decode_rows_kernel",
    "_mla_kernel",
    "_chunked_delta_rule_kernel",
]


@pytest.fixture(scope="module")
def kernels(tmp_path_factory):
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path_factory.mktemp("compiled"))}
    command = [sys.executable, "-m", "tests.pd.backends.cuda.mixer_compiler"]
    output = subprocess.check_output(command, cwd=Path(__file__).parents[4], env=environment, text=True)
    return [json.loads(line) for line in output.splitlines()]


@pytest.mark.parametrize("name", MAIN_KERNELS)
def test_a_main_kernel_uses_wgmma_and_does_not_wait_after_each(kernels, name):
    """Only wgmma has 64 rows."""
    variants = {(*each["instructions"], each["serial wgmma"]) for each in kernels if each["kernel"] == name}
    assert variants == {("m64k16", False)}


def test_no_kernel_spills(kernels):
    assert [each for each in kernels if each["stack bytes"]] == []

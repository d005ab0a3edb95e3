import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import pd

KERNEL = """
import sys
from pathlib import Path

import numpy as np
from numba import types
from constants import FACTOR
from pd.backends.cpu.atomics import words_at
from pd.backends.cpu.jit import compile_function, inline

@inline
def scaled(value):
    return value * FACTOR + 0x1234567

def kernel(address):
    words_at(address)[0] = scaled(words_at(address)[0])

words = np.array([10], np.int64)
compiled = compile_function(kernel, types.void(types.int64), Path(sys.argv[1]))
compiled.ctypes(words.ctypes.data)
print(words[0] - 0x1234567, "loaded" if compiled.cache_hits else "compiled")
"""
ADDEND = (0x1234567).to_bytes(4, "little")


@pytest.fixture
def start(tmp_path):
    (tmp_path / "kernel.py").write_text(KERNEL)
    (tmp_path / "constants.py").write_text("FACTOR = 3")

    def start():
        command = [sys.executable, "-B", tmp_path / "kernel.py", tmp_path / "cache"]
        return subprocess.check_output(command, text=True).strip()

    assert start() == "30 compiled"
    return start


def test_damaged_machine_code_is_compiled_again(start, tmp_path):
    [path] = [path for path in tmp_path.glob("cache/**/*") if path.is_file() and ADDEND in path.read_bytes()]
    path.write_bytes(path.read_bytes().replace(ADDEND, b"\xcc" * 4))
    assert [start(), start()] == ["30 compiled", "30 loaded"]


def test_a_kernel_is_compiled_again_when_a_constant_from_another_module_changes(start, tmp_path):
    (tmp_path / "constants.py").write_text("FACTOR = 4")
    assert start() == "40 compiled"


def test_a_comment_in_a_kernel_leaves_the_arithmetic_id(tmp_path):
    program = """if True:
        import pathlib, sys, torch
        from pd.backends.cpu import backend, thread_pool
        from pd.runtime.cpu_sharing import CoreAllocation
        assert thread_pool.KernelThreadPool._bind
        thread_pool.KernelThreadPool._bind = lambda *_: None  # This would compile.
        directory = pathlib.Path(sys.argv[1])
        ops = backend.CpuBackend(torch.float32, backend.Isa.PORTABLE, CoreAllocation(1), directory, directory)
        print(ops.arithmetic_id)
        assert backend.__file__.startswith(sys.argv[1])
    """
    copy = shutil.copytree(Path(pd.__file__).parent, tmp_path / "pd")

    def arithmetic_id():
        environment = os.environ | {"PYTHONPATH": str(Path(pd.__file__).parents[1])}
        return subprocess.check_output([sys.executable, "-c", program, tmp_path], cwd=tmp_path, env=environment)

    before = arithmetic_id()
    with (copy / "backends/cpu/rowwise.py").open("a") as file:
        file.write("# A comment.\n")
    assert arithmetic_id() == before

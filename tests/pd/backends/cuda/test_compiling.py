"""Each kernel of the cuda backend compiles for each target, at the published models' shapes."""

import ast
import contextlib
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

import pd.backends.cuda

pytestmark = [pytest.mark.triton, pytest.mark.timeout(1200)]

SHARED_BYTES = {"sm_80": 163 * 1024, "sm_90": 227 * 1024, "gfx942": 64 * 1024}
"""The most shared memory that one thread block may have."""

TMA_KERNEL = "pd.backends.cuda.linear._tma_linear_kernel"
MATMULS = "._linear_kernel", "._tma_linear_kernel", "._grouped_matmul_kernel"
ATTENTION = "._short_query_kernel", "._long_query_kernel"


def entry_kernels():
    """Returns the names of the jit functions that no other jit function calls."""
    modules = {path.stem: ast.parse(path.read_text()) for path in Path(pd.backends.cuda.__file__).parent.glob("*.py")}
    entries, shared = set(), set()
    for module, tree in modules.items():
        decorated = (node for node in tree.body if isinstance(node, ast.FunctionDef) and node.decorator_list)
        functions = [node for node in decorated if "triton.jit" in ast.unparse(node.decorator_list[0])]
        called = {ast.unparse(node.func) for each in functions for node in ast.walk(each) if isinstance(node, ast.Call)}
        entries |= {(module, each.name) for each in functions if each.name not in called}
        shared |= {name for name in called if not name.startswith("_")}
    return {f"pd.backends.cuda.{module}.{name}" for module, name in entries if name not in shared}


@pytest.fixture(scope="module")
def compilers(tmp_path_factory):
    """Starts a compiler process for every target at once, and yields each with the file that it prints to."""
    directory = tmp_path_factory.mktemp("compiled")
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(directory)}
    with contextlib.ExitStack() as stack:
        started = {}
        for target, shared_bytes in SHARED_BYTES.items():
            command = [sys.executable, "-m", "tests.pd.backends.cuda.compiler", target, str(shared_bytes)]
            output = stack.enter_context((directory / target).open("w"))
            process = subprocess.Popen(command, cwd=Path(__file__).parents[4], env=environment, stdout=output)
            stack.enter_context(process)
            stack.callback(process.kill)
            started[target] = process, directory / target
        yield started


@pytest.mark.parametrize("target", SHARED_BYTES)
def test_every_kernel_compiles_and_fits_in_shared_memory(compilers, target):
    process, output = compilers[target]
    assert process.wait() == 0
    kernels = [json.loads(line) for line in output.read_text().splitlines()]
    assert {each["kernel"] for each in kernels} == entry_kernels() - (set() if target == "sm_90" else {TMA_KERNEL})
    assert [each for each in kernels if each["shared"] > SHARED_BYTES[target]] == []


@pytest.mark.parametrize(
    ("target", "instruction"), [("sm_80", "m16n8k16"), ("sm_90", "m64k16"), ("gfx942", "16x16x16")]
)
def test_every_tile_of_a_matmul_takes_one_matrix_instruction(compilers, target, instruction):
    """Hopper's instruction also names its number of tokens, which is left out. float32 weights use no instruction."""
    process, output = compilers[target]
    assert process.wait() == 0
    kernels = map(json.loads, output.read_text().splitlines())
    matmuls = [each for each in kernels if each["kernel"].endswith(MATMULS)]
    assert {shape for each in matmuls for shape in each["bfloat16 instructions"]} == {instruction}


@pytest.mark.parametrize("target", SHARED_BYTES)
def test_both_tiles_of_attention_take_one_matrix_instruction(compilers, target):
    process, output = compilers[target]
    assert process.wait() == 0
    kernels = map(json.loads, output.read_text().splitlines())
    tiles = [each for each in kernels if each["kernel"].endswith(ATTENTION)]
    assert len({shape for each in tiles for shape in each["bfloat16 instructions"]}) == 1


@pytest.fixture
def on_hopper(compilers):
    """Returns a function from a kernel's name to its variants for sm_90, which include the tuner's candidates."""
    process, output = compilers["sm_90"]
    assert process.wait() == 0
    kernels = [json.loads(line) for line in output.read_text().splitlines()]
    return lambda name: [each for each in kernels if each["kernel"].endswith(name)]


@pytest.mark.parametrize("name", [*MATMULS, "._indexer_score_kernel"])
def test_on_hopper_a_matmul_uses_wgmma_and_does_not_spill(on_hopper, name):
    """Only wgmma has 64 rows."""
    assert {shape for each in on_hopper(name) for shape in each["bfloat16 instructions"]} == {"m64k16"}
    assert {each["stack bytes"] for each in on_hopper(name)} == {0}


@pytest.mark.parametrize("name", ATTENTION)
def test_on_hopper_attention_uses_chains_of_wgmma_and_does_not_spill(on_hopper, name):
    variants = on_hopper(name)
    assert {tuple(each["bfloat16 instructions"]) for each in variants} == {("m64k16",)}
    assert {each["serial wgmma"] for each in variants} == {False}
    assert {each["stack bytes"] for each in variants} == {0}


def test_on_hopper_two_programs_of_decode_attention_fit_in_an_sm(on_hopper):
    """An SM has 228 KiB of shared memory, and reserves 1 KiB for each program."""
    assert max(each["shared"] for each in on_hopper("._short_query_kernel")) <= 113 * 1024


@pytest.mark.parametrize("name", ["._mla_kernel", "._delta_rule_kernel"])
def test_on_hopper_mla_and_deltanet_do_not_spill(on_hopper, name):
    assert {each["stack bytes"] for each in on_hopper(name)} == {0}


def test_on_hopper_the_tma_candidates_use_tma(on_hopper):
    assert {each["tma"] for each in on_hopper(TMA_KERNEL)} == {True}

"""Compiles the tiles for processors that this host may not have, and reads the assembly."""

import os
import platform
import re
import subprocess
import sys

import pytest

PRINT_ASSEMBLY = """
import sys
from numba import types
from pd.backends.cpu.isa import Isa, best_isa
from pd.backends.cpu.tiles import Panels, tile_matmul

weights = types.CPointer(types.uint16)
source = weights if best_isa() is Isa.AVX512_BF16 else types.CPointer(types.float32)
if "vp" in sys.argv[1]:
    weights, source = types.CPointer(types.int8), types.CPointer(types.int16)
panels = types.NamedTuple([weights, *3 * [types.int64]], Panels)
index, target = types.int64, types.CPointer(types.float32)
tile_matmul.compile((index, source, index, panels, target, index, types.boolean))
print(best_isa(), *tile_matmul.inspect_asm().values())
"""
PRINT_ATTENTION = """
import numba
from numba import types
from pd.backends.cpu import attention_tiles, packed_tiles, softmax

def packed(rows, source, matrix, count, target):
    packed_tiles.packed_matmul(
        rows, packed_tiles.Rows(source, count), target, count, packed_tiles.Rows(target, 64), True, matrix
    )

def keys(rows, source, cache, count, target):
    attention_tiles.score_cached_keys(rows, source, cache, count, target, cache)

def values(rows, source, cache, count, target):
    attention_tiles.add_cached_values(rows, source, cache, count, rows, target, cache)

def probs(rows, source, cache, count, target):
    softmax.scores_to_probs(softmax.init_state(target, rows, 64, 64), 0, count, target, source)

halves = types.CPointer(types.uint16)
signature = types.void(types.int64, halves, halves, types.int64, types.CPointer(types.float32))
for function in packed, keys, values, probs:
    compiled = numba.njit(signature, no_cpython_wrapper=True, no_cfunc_wrapper=True)(function)
    print("FUNCTION", *compiled.inspect_asm().values())
"""
AVX2 = "+avx,+avx2,+fma"
AVX512 = f"{AVX2},+avx512f,+avx512vl,+avx512bw,+avx512dq"


pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="numba compiles for its own architecture only")


def run_for(processor, features, script, *arguments):
    environment = os.environ | {"NUMBA_CPU_NAME": processor, "NUMBA_CPU_FEATURES": features}
    return subprocess.check_output([sys.executable, "-c", script, *arguments], env=environment, text=True)


def blocks_with(assembly, instruction, count):
    """Returns the runs of code without a branch that have the instruction at least this often."""
    return [block for block in re.split(r"\n\.LBB|\n\tj", assembly) if len(re.findall(instruction, block)) >= count]


def spills(block):
    return re.search(r"zmm.*%rsp|%rsp.*zmm", block)


@pytest.mark.parametrize(
    ("processor", "features", "isa", "instruction", "in_full_tile"),
    [
        ("znver4", f"{AVX512},+avx512bf16", "avx512bf16", r"vdpbf16ps.*zmm", 6 * 4),
        ("sapphirerapids", f"{AVX512},+avx512bf16", "avx512bf16", r"vdpbf16ps.*zmm", 6 * 4),
        ("skylake-avx512", AVX512, "portable", r"vfmadd\d+ps.*zmm", 2 * 6 * 4),
        ("haswell", AVX2, "portable", r"vfmadd\d+ps.*ymm", 2 * 6 * 2),
        ("cascadelake", f"{AVX512},+avx512vnni", "portable", r"vpdpwssd.*zmm", 6 * 4),
        ("znver4", f"{AVX512},+avx512vnni", "portable", r"vpdpwssd.*zmm", 6 * 4),
        ("haswell", AVX2, "portable", r"vpmaddwd.*ymm", 2 * 6 * 2),
    ],
)
def test_each_processor_gets_its_own_instruction_and_avx512_spills_nothing(
    processor, features, isa, instruction, in_full_tile
):
    assembly = run_for(processor, features, PRINT_ASSEMBLY, instruction)
    assert assembly.split()[0] == isa

    full_tiles = blocks_with(assembly, instruction, in_full_tile)
    assert full_tiles
    assert not any(map(spills, full_tiles)), "accumulators are spilled"


@pytest.mark.parametrize("processor", ["znver4", "sapphirerapids"])
def test_attention_multiplies_with_the_bfloat16_instruction_and_spills_nothing(processor):
    assembly = run_for(processor, f"{AVX512},+avx512bf16", PRINT_ATTENTION)
    packed, keys, values, softmax = assembly.split("FUNCTION")[1:]

    for product in packed, keys, values:
        full_tiles = blocks_with(product, r"vdpbf16ps.*zmm", 6 * 4)
        assert full_tiles
        assert not any(map(spills, full_tiles)), "accumulators are spilled"
        assert "vfmadd" not in product
    assert blocks_with(softmax, r"vcvtne2ps2bf16.*zmm", 1)

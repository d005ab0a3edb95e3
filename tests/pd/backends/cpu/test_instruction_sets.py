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
AVX2 = "+avx,+avx2,+fma"
AVX512 = f"{AVX2},+avx512f,+avx512vl,+avx512bw,+avx512dq"


@pytest.mark.skipif(platform.machine() != "x86_64", reason="numba compiles for its own architecture only")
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
    environment = os.environ | {"NUMBA_CPU_NAME": processor, "NUMBA_CPU_FEATURES": features}
    assembly = subprocess.check_output([sys.executable, "-c", PRINT_ASSEMBLY, instruction], env=environment, text=True)
    assert assembly.split()[0] == isa

    blocks = re.split(r"\n\.LBB|\n\tj", assembly)
    full_tiles = [block for block in blocks if len(re.findall(instruction, block)) >= in_full_tile]
    assert full_tiles
    assert not any(re.search(r"zmm.*%rsp|%rsp.*zmm", block) for block in full_tiles), "accumulators are spilled"

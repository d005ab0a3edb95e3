"""Given a target and its shared memory, compiles each kernel that the published models launch, and prints a line.

It needs no GPU: the models run on the meta device, and a launch ends once its kernel is compiled.
"""

import functools
import json
import re
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget

from pd.backends.base import Batch, Fp8Weight
from pd.backends.cuda import kv_copy, sampling
from pd.backends.cuda.backend import CudaBackend
from pd.backends.cuda.choices import VENDOR
from pd.backends.cuda.workloads import make_workload
from pd.core.sampling import RowSampling
from pd.models.loader import WeightLoader
from pd.models.parallel import TPGroup
from pd.models.registry import parse_config
from tests.support.batches import PAGE
from tests.support.published import PUBLISHED, MetaWeights
from wire.kv.plan import Copies, Ranges

TARGETS = {
    "sm_80": GPUTarget("cuda", 80, 32),
    "sm_90": GPUTarget("cuda", 90, 32),
    "gfx942": GPUTarget("hip", "gfx942", 64),
}
META = torch.device("meta")
SEQUENCES = 256
LAYERS = 4  # Each kind of layer is among every model's first four.
TUNED = {"Llama-3-8B": None, "Qwen3-30B-A3B": "fused_moe", "DeepSeek-V3": "fused_moe"}
"""The models whose candidates are compiled for sm_90: for one operation, or for all."""


class Fp8Weights(MetaWeights):
    def __init__(self, fp8_config):
        self._fp8_config = fp8_config

    def read_fp8(self, weight_slice):
        if self._fp8_config is None:
            return None
        data = self.read(weight_slice).to(torch.float8_e4m3fn)
        block = self._fp8_config.weight_block_size
        scales = torch.empty(len(data) // block[0], data.shape[1] // block[1], device=META)
        return Fp8Weight(data, scales, block)


def holds_none(argument):
    return isinstance(argument, tuple) and any(item is None or holds_none(item) for item in argument)


def pretend(target, shared_bytes, report):
    """Puts a driver in the GPU's place, and has each launch report its kernel and go no further."""
    driver = SimpleNamespace(
        get_current_target=lambda: target,
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
        utils=SimpleNamespace(get_device_properties=lambda device: {"max_shared_mem": shared_bytes}),
    )
    triton.runtime.driver.set_active(driver)
    run = triton.JITFunction.run

    def compile_only(kernel, *arguments, grid, warmup, **named):
        assert all(0 < side < limit for side, limit in zip(grid, (2**31, 2**16, 2**16), strict=False)), (kernel, grid)
        assert not any(holds_none(argument) for argument in arguments), f"Triton 3.6 fails on a tuple of {kernel}"
        report(kernel, run(kernel, *arguments, grid=grid, warmup=True, **named))

    triton.JITFunction.run = compile_only


def cache_of(config, dtype):
    planes = {plane.name: plane for plane in config.planes(dtype)}

    def cache(name, layer):
        plane = planes[name]
        number = getattr(torch, plane.dtype)
        tokens = [PAGE] if plane.per == "token" else []
        return torch.empty(2**18, plane.heads, *tokens, plane.head_bytes // number.itemsize, dtype=number, device=META)

    return cache


def run_model(ops, fields, cache_dtypes, batch_sizes):
    config = parse_config(fields | {"num_hidden_layers": LAYERS})
    model = config.build(WeightLoader(Fp8Weights(config.quantization_config), ops, TPGroup()))

    for rows in batch_sizes:
        shapes = *3 * [(rows,)], (SEQUENCES + 1,), (SEQUENCES, config.context // PAGE), (SEQUENCES, 2), (rows,)
        shapes += ((SEQUENCES,),)
        shapes += ((SEQUENCES + 1,),) * (rows == batch_sizes[1])  # With parents, as on a node that speculates.
        batch = Batch(*(torch.empty(shape, dtype=torch.int32, device=META) for shape in shapes))
        for cache_dtype in cache_dtypes:
            hidden = model.forward(batch, cache_of(config, cache_dtype))
        logits = model.compute_logits(hidden[:SEQUENCES])
        sampling.sample_async(ops, logits, len(logits) * [RowSampling(0.7, 50, 0.9, 0.5, 5)])
        penalties = logits.new_empty(len(logits), 5, dtype=torch.float64)
        ops.apply_penalties(logits, torch.empty_like(logits, dtype=torch.int32), penalties)
        bitmasks = logits.new_empty(len(logits), -(-logits.shape[1] // 8), dtype=torch.uint8)
        ops.apply_token_bitmask(logits, logits.new_empty(len(logits), dtype=torch.int32), bitmasks)


def run_candidates(ops, shape):
    with mock.patch("torch.Generator", return_value=torch.Generator()):  # The meta device has none.
        workload = make_workload(ops, shape, num_ranks=1)
    for num_tokens in (16, 64, 2048):
        trial = workload._trial(num_tokens)
        for candidate in workload.candidates(num_tokens):
            if candidate != VENDOR:
                trial(candidate)


def move_ranges():
    pool = torch.empty(2**36, dtype=torch.uint8, device=META)
    for length in (4, 2**21):
        source, target = (Ranges(np.array([offset]), np.array([length])) for offset in (0, 2**35))
        kv_copy.copy(pool, pool, Copies(source, target))
        kv_copy.weighted_sum(pool, target)


def matrix_instructions(compiled):
    """Returns the shapes of the bfloat16 matrix instructions in a compiled kernel."""
    if "amdgcn" in compiled.asm:
        return set(re.findall(r"v_mfma_f32_(\w+?)_?bf16", compiled.asm["amdgcn"]))
    found = re.findall(r"(wg)?mma\S*\.(m\d+)(n\d+)(k\d+)\S*bf16", compiled.asm["ptx"])
    return {m + ("" if hopper else n) + k for hopper, m, n, k in found}


def dump(compiled, option):
    tools = triton.knobs.nvidia
    command = [tools.cuobjdump.path, option, compiled.metadata_group[f"{compiled.name}.cubin"]]
    environment = {"PATH": str(Path(tools.nvdisasm.path).parent)}
    return subprocess.run(command, env=environment, capture_output=True, text=True, check=True).stdout


def has_serial_wgmma(compiled):
    """Returns whether the kernel waits after every wgmma, which is what ptxas does if it cannot prove a chain safe."""
    sass = dump(compiled, "--dump-sass")
    return sass.count("WARPGROUP.DEPBAR") >= sass.count("HGMMA")


def hopper_usage(compiled):
    """Describes a kernel's use of TMA, and of its stack frame, which is where spilled registers go."""
    stack_bytes = int(re.search(r"STACK:(\d+)", dump(compiled, "--dump-resource-usage"))[1])
    return {
        "tma": "cp.async.bulk.tensor" in compiled.asm["ptx"],
        "stack bytes": stack_bytes,
        "serial wgmma": has_serial_wgmma(compiled) if compiled.name.endswith("_query_kernel") else None,
    }


def main(name, shared_bytes):
    seen = set()

    def report(kernel, compiled):
        if compiled.hash not in seen:
            seen.add(compiled.hash)
            line = {"kernel": f"{kernel.module}.{kernel.__name__}", "shared": compiled.metadata.shared}
            if name == "sm_90":
                line |= hopper_usage(compiled)
            print(json.dumps(line | {"bfloat16 instructions": sorted(matrix_instructions(compiled))}))

    pretend(TARGETS[name], int(shared_bytes), report)
    move_ranges()
    ops = CudaBackend(torch.bfloat16, META)
    for model_name, model in PUBLISHED.items():
        run = functools.partial(run_model, ops, model.fields, ("bfloat16", "float8_e4m3fn"), (1, 64, 512, 2048))
        for shape in ops.choices.record(run):
            if name == "sm_90" and model_name in TUNED and TUNED[model_name] in (None, shape.operation):
                run_candidates(ops, shape)


if __name__ == "__main__":
    main(*sys.argv[1:])

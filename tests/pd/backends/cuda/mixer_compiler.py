"""Compiles MLA's and DeltaNet's kernels for sm_90 at DeepSeek-V3's and Qwen3.5's shapes, and prints a line for each."""

import json

import torch

from pd.backends.base import Batch, LinearWeight, MLAWeights
from pd.backends.cuda.backend import CudaBackend
from tests.pd.backends.cuda import compiler

TOKENS = 2048
SEQUENCES = 256
HEADS = 128


def empty(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device=compiler.META)


def report(kernel, compiled):
    line = {"kernel": kernel.__name__, "instructions": sorted(compiler.matrix_instructions(compiled))}
    line["serial wgmma"] = compiler.has_serial_wgmma(compiled)
    line["stack bytes"] = compiler.hopper_usage(compiled)["stack bytes"]
    print(json.dumps(line))


def main():
    compiler.pretend(compiler.TARGETS["sm_90"], 227 * 1024, report)
    ops = CudaBackend(torch.bfloat16, compiler.META)
    shapes = *3 * [(TOKENS,)], (SEQUENCES + 1,), (SEQUENCES, 1024), (SEQUENCES, 2), (TOKENS,), (SEQUENCES,)
    batch = Batch(*(empty(*shape, dtype=torch.int32) for shape in shapes))

    weights = MLAWeights(*(LinearWeight(empty(HEADS, *size), *size) for size in ((512, 128), (128, 512), (128, 512))))
    queries = empty(TOKENS, HEADS * 128), empty(TOKENS, HEADS * 64)
    ops.dense_mla_attention(queries, (empty(9, 1, 16, 512), empty(9, 1, 16, 64)), weights, batch, 0.1)

    ab, decay, states = (empty(*shape, dtype=torch.float32) for shape in ((TOKENS, 64), (64,), (9, 32, 128, 128)))
    ops.gated_delta_rule(empty(TOKENS, 8192), ab, decay, states, batch)


if __name__ == "__main__":
    main()

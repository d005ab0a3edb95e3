import os

import numpy as np
import pytest
import torch

from pd.kv_offload.copier import PageCopier
from tests.support.devices import STAGE_BYTES, bytes_of, fill, make_pool

SIZE = 2 * STAGE_BYTES + 64  # three parts, through the stand-in's stage
INTERPRETED = pytest.mark.skipif(os.environ.get("TRITON_INTERPRET") != "1", reason="needs TRITON_INTERPRET=1")
ON_A_GPU = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
DEVICES = [
    pytest.param("cpu", marks=[pytest.mark.triton, INTERPRETED]),
    pytest.param("cuda", marks=[pytest.mark.gpu, ON_A_GPU]),
]


@pytest.mark.parametrize("where", ["host", "stand-in", *DEVICES])
def test_a_page_moves_whole_and_touches_no_other_byte(where):
    pool = make_pool(where, 128 + 4 * SIZE, shareable=False)
    expected = np.random.default_rng(0).integers(0, 256, pool.size, np.uint8)
    fill(pool, expected)

    copier = PageCopier(pool, SIZE, offset=128)
    first, second = copier.read(0), copier.read(2)
    copier.write(2, first)
    copier.write(0, second)

    pages = expected[128:].reshape(4, SIZE)
    pages[[0, 2]] = pages[[2, 0]]
    assert (bytes_of(pool) == expected).all()

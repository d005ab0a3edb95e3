import pytest
import torch

from pd.backends.cpu.backend import CpuBackend
from pd.backends.reference import ReferenceBackend
from pd.runtime.cpu_sharing import CoreAllocation
from tests.pd.backends.variants import CPU, GPU, INTERPRETER, Ferry


@pytest.fixture(params=CPU + INTERPRETER + GPU)
def variant(request):
    return request.param


@pytest.fixture
def ops(variant, cache, tmp_path):
    torch.manual_seed(0)
    if variant.isa:
        return CpuBackend(variant.dtype, variant.isa, CoreAllocation(3), cache=cache, weights_directory=tmp_path)
    if not variant.device:
        return ReferenceBackend(variant.dtype)

    from pd.backends.cuda.backend import CudaBackend  # The other variants run without Triton.

    backend = CudaBackend(variant.dtype, torch.device(variant.device))
    return backend if variant.device == "cpu" else Ferry(backend)


@pytest.fixture
def reference(variant):
    return ReferenceBackend(variant.dtype)


@pytest.fixture
def cache_dtype(variant):
    return variant.cache_dtype

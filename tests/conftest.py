"""Fixtures for every suite. A test's id contains "cuda" exactly when it uses the GPU, so `-k cuda` selects those."""

import pytest
import torch

from fusedlm import _C, _warnings

# Tests run on a GPU even if the build has no kernels for it: the fallback's warning then fails them, as it should.
CUDA = pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU"))


@pytest.fixture(params=["cpu", CUDA])
def device(request):
    """Each kind of device."""
    return torch.device(request.param)


@pytest.fixture(params=[CUDA])
def gpu(request):
    """The device, for a test that makes sense only on a GPU."""
    return torch.device(request.param)


@pytest.fixture(params=[*_C.cpu_isas(), CUDA])
def backend(request):
    """The device of each set of kernels: the CPU once for each instruction set that it runs, then the GPU."""
    if request.param == "cuda":
        yield torch.device("cuda")
        return
    previous = _C.cpu_isa()
    _C.set_cpu_isa(request.param)
    yield torch.device("cpu")
    _C.set_cpu_isa(previous)


@pytest.fixture(autouse=True)
def _independent_tests():
    """Gives each test the same random numbers and the same warnings, whatever ran before it."""
    torch.manual_seed(0)
    _warnings._announced.clear()

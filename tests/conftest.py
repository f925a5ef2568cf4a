"""Fixtures for every suite. A test's id contains "cuda" exactly when it uses the GPU, so `-k cuda` selects those."""

import contextlib
import gc
import os

import pytest
import torch

from fusedlm import _C
from fusedlm import _fallback as _fallback

# Tests run on a GPU even if the build has no kernels for it: the fallback's warning then fails them, as it should.
CUDA = pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU"))
# Each family of kernels, and its cap on shared memory. 99 KB is what sm_86, sm_89 and sm_120 have.
GPU_KERNELS = {"cuda_portable": ("portable", 0), "cuda_99KB": ("portable", 99 << 10), "cuda_hopper": ("hopper", 0)}
_IS_HOPPER = torch.cuda.is_available() and torch.cuda.get_device_capability() == (9, 0)
EACH_GPU_FAMILY = [
    pytest.param("cuda_portable", marks=CUDA.marks),
    pytest.param("cuda_99KB", marks=CUDA.marks),
    pytest.param("cuda_hopper", marks=pytest.mark.skipif(not _IS_HOPPER, reason="there is no Hopper GPU")),
]


@pytest.fixture(params=["cpu", CUDA])
def device(request):
    """Each kind of device."""
    return torch.device(request.param)


@pytest.fixture(params=[CUDA])
def gpu(request):
    """The device, for a test that makes sense only on a GPU."""
    return torch.device(request.param)


@pytest.fixture
def needs_fp8(request):
    """Skips a test on a GPU that has no FP8. The CPU emulates it."""
    if "cuda" in request.node.name and torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("this GPU has no FP8")


@contextlib.contextmanager
def _using(kernels):
    with contextlib.ExitStack() as stack:
        if kernels in GPU_KERNELS:
            family, shared_memory = GPU_KERNELS[kernels]
            stack.callback(_C.set_cuda_kernel_family, _C.set_cuda_kernel_family(family))
            stack.callback(_C.set_cuda_shared_memory_cap, 0)
            _C.set_cuda_shared_memory_cap(shared_memory)
        elif kernels not in ("cpu", "cuda"):
            stack.callback(_C.set_cpu_isa, _C.cpu_isa())
            _C.set_cpu_isa(kernels)
        yield torch.device("cuda" if "cuda" in kernels else "cpu")


@pytest.fixture(params=[*_C.cpu_isas(), CUDA])
def backend(request):
    """The device of each set of kernels: the CPU once for each instruction set that it runs, then the GPU."""
    with _using(request.param) as device:
        yield device


@pytest.fixture(params=[*_C.cpu_isas(), *EACH_GPU_FAMILY])
def kernels(request):
    """Like `backend`, with the GPU once for each family of kernels."""
    with _using(request.param) as device:
        yield device


@pytest.fixture(params=["cpu", CUDA, EACH_GPU_FAMILY[0]])
def products(request):
    """Like `device`, with the GPU once more on cuBLASLt, which Hopper would not choose for a small layer."""
    with _using(request.param) as device:
        yield device


@pytest.fixture(params=EACH_GPU_FAMILY)
def gpu_kernels(request):
    with _using(request.param) as device:
        yield device


@pytest.fixture(autouse=True)
def _independent_tests():
    """Gives each test the same random numbers and the same warnings, whatever ran before it."""
    torch.manual_seed(0)
    _fallback._announced.clear()


@pytest.fixture
def remembered_probes(request):
    """See probes.py. A test that has `monkeypatch` may replace what is probed, so it remembers nothing."""
    import probes

    with contextlib.nullcontext() if "monkeypatch" in request.fixturenames else probes.remembered():
        yield


@pytest.fixture(autouse=True, scope="session")
def _kernels_at_every_size():
    """On a GPU, small norms and GELUs would train in torch's operators, and the tests' models are all small."""
    if torch.cuda.is_available():
        from fusedlm._hf import leaves

        leaves.FEWEST_ELEMENTS.clear()


@pytest.fixture(autouse=True, scope="module")
def _frozen_heap():
    """Hides what imports and earlier files left, a million objects, from the collector and from searches for models."""
    gc.collect()
    gc.freeze()


def pytest_configure():
    if not torch.cuda.is_available():  # on a GPU, garbage may hold gigabytes
        gc.set_threshold(20_000)  # at the usual 700, collections are a twentieth of the time


def pytest_sessionfinish():
    gc.unfreeze()  # or extensions would report their objects as leaked


@pytest.hookimpl(wrapper=True)
def pytest_cmdline_main(config):
    """A run of everything is shared among the cores, unless `-n` says otherwise. A GPU's tests need all its memory."""
    option = config.option
    everything = config.args_source is config.ArgsSource.TESTPATHS and not (option.keyword or option.usepdb)
    unset = getattr(option, "numprocesses", 0) is None and not hasattr(config, "workerinput")
    if everything and unset and not torch.cuda.is_available():
        option.numprocesses = min(os.cpu_count() or 1, 4)
    if getattr(option, "numprocesses", 0):
        os.environ.setdefault("OMP_WAIT_POLICY", "passive")  # each worker keeps torch's threads, which must not spin
        if option.dist == "no":
            option.dist = "worksteal"  # which keeps a file's tests together, and so shares its fixtures and probes
    return (yield)


def pytest_addoption(parser):
    parser.addoption("--sanitized", action="store_true", help="compute-sanitizer is watching; see .ci/sanitize-cuda")


@pytest.fixture(autouse=True)
def _own_allocations(request):
    """The sanitizer knows the bounds of allocations, and torch's cache would put many tensors in one."""
    if request.config.getoption("sanitized") and torch.cuda.is_available():
        torch.cuda.init()
        torch.cuda.empty_cache()
        torch.cuda.caching_allocator_enable(request.node.get_closest_marker("caching") is not None)


@pytest.fixture
def profiled_kernels(request):
    """A context that fills a list with the names of the GPU's kernels."""
    if request.config.getoption("sanitized"):
        pytest.skip("the profiler needs the hooks that compute-sanitizer has taken")

    @contextlib.contextmanager
    def profiled():
        names = []
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA], acc_events=True) as trace:
            yield names
            torch.cuda.synchronize()
        names += [event.name for event in trace.events()]

    return profiled

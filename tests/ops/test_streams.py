"""On a GPU: streams, graphs, host synchronisation, and indices that only a kernel can check."""

import contextlib
import ctypes

import pytest
import torch

import fusedlm.functional as F
from fusedlm import _C
from fusedlm._ops.torch_library import Torch

from . import halves
from .examples import check_example, example
from .harness import as_tuple, evaluate, random_gradient


class Step:
    """Both passes of an operation, on tensors that stay in place."""

    def __init__(self, name, device, **settings):
        self.name, self.device = name, device
        self.arguments = example(name, device, torch.bfloat16, length=150) | settings
        self.upstream = [random_gradient(output) for output in as_tuple(getattr(F, name)(**self.arguments))]

    def __call__(self):
        return evaluate(getattr(F, self.name), self.arguments, self.upstream, frozen=("cos", "sin"))

    def new_values(self):
        return example(self.name, self.device, torch.bfloat16, length=150)

    def load(self, values):
        for key, value in values.items():
            if torch.is_tensor(value):
                self.arguments[key].copy_(value)


def assert_replays(step):
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        step()
    with torch.cuda.graph(graph, stream=stream):
        results = step()
    for _ in range(2):
        step.load(step.new_values())
        graph.replay()
        torch.testing.assert_close(results, step())


@contextlib.contextmanager
def no_synchronising():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize("name", ["attention", "linear_cross_entropy"])
def test_a_thread_needs_no_cuda_context(gpu_kernels, monkeypatch, name):
    """A new thread, such as autograd's, has none, and the driver makes no tensor map for TMA without one."""
    driver, launch, launched = ctypes.CDLL("libcuda.so.1"), Torch.launch, []

    def launch_without_context(*arguments, **named):
        context = ctypes.c_void_p()
        assert driver.cuCtxGetCurrent(ctypes.byref(context)) == 0 and driver.cuCtxSetCurrent(None) == 0
        try:
            launched.append(launch(*arguments, **named))
        finally:
            driver.cuCtxSetCurrent(context)

    step = Step(name, gpu_kernels)
    expected = step()
    monkeypatch.setattr(Torch, "launch", launch_without_context)
    torch.testing.assert_close(step(), expected)
    assert launched


def test_side_stream_behind_a_slow_producer(gpu, name):
    step, stream = Step(name, gpu), torch.cuda.Stream()
    values = step.new_values()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        step()  # loading a kernel or growing the allocator would wait for the producer, and hide a wrong stream
        torch.cuda._sleep(100_000_000)
        step.load(values)
        results = step()
    torch.cuda.synchronize()
    torch.testing.assert_close(results, step())


def test_explicit_stream(gpu):
    x, y, stream = torch.zeros(64, device=gpu), torch.zeros(64, device=gpu), torch.cuda.Stream()
    expected = F.gelu(torch.ones_like(x))
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(100_000_000)
        x.fill_(1)
    _C.activation_forward(gate=x, function=2, y=y, stream=stream.cuda_stream)
    torch.cuda.synchronize()
    assert torch.equal(y, expected)


@pytest.mark.caching
def test_graph_replays_on_new_inputs(gpu, name):
    """Capture also fails on any synchronisation or allocation in the C code."""
    assert_replays(Step(name, gpu))


@pytest.mark.caching
def test_graph_of_each_head_plan(gpu, plan):
    assert_replays(Step("linear_cross_entropy", gpu))


def test_no_host_synchronisation(gpu, name):
    step = Step(name, gpu)
    with no_synchronising():
        step()


@pytest.mark.parametrize("on_host", [False, True])
def test_token_count_does_not_synchronise(gpu, on_host):
    step = Step("linear_cross_entropy", gpu, num_items_in_batch=torch.tensor(40, device="cpu" if on_host else gpu))
    with no_synchronising():
        step()


def test_tensors_on_a_gpu_that_is_not_current(gpu, name):
    if torch.cuda.device_count() < 2:
        pytest.skip("there is one GPU")
    check_example(name, example(name, "cuda:1", torch.bfloat16))
    assert torch.cuda.current_device() == 0


@pytest.fixture
def next_call(gpu):
    """Makes a harmless call once all kernels have run. No test leaves a raised flag for the next one to find."""

    def call():
        torch.cuda.synchronize()
        F.gelu(torch.ones(8, device=gpu))

    yield call
    with contextlib.suppress(IndexError):
        call()


@pytest.mark.parametrize("label", [50, -1, 1 << 40])
@pytest.mark.parametrize("name", ["cross_entropy", "linear_cross_entropy"])
def test_bad_label_gives_nan_and_then_one_error(gpu, next_call, name, label):
    arguments = example(name, gpu, torch.bfloat16)
    arguments["target"][1, 2] = label
    losses = getattr(F, name)(**arguments, reduction="none")
    assert losses.isnan().nonzero().tolist() == [[1, 2]]
    with pytest.raises(IndexError, match="vocabulary"):
        next_call()
    next_call()


@pytest.mark.parametrize("boundaries", [[0, 1 << 20], [0, 50, 20], [-(1 << 20), 70]], ids=str)
def test_bad_boundaries_give_nan_and_then_one_error(gpu, next_call, boundaries):
    q = torch.ones(1, 70, 1, 16, dtype=torch.bfloat16, device=gpu)
    assert F.attention(q, q, q, cu_seqlens=torch.tensor(boundaries, device=gpu)).isnan().all()
    with pytest.raises(IndexError, match="cu_seqlens"):
        next_call()
    next_call()


def test_a_gemm_is_right_beside_a_kernel_that_holds_sms(gpu_kernels):
    arguments = halves.mlp(gpu_kernels, torch.bfloat16, shape=(1, 9000, 64), inner=4096)
    alone = halves.fused(**arguments)
    streams = [torch.cuda.Stream() for _ in range(4)]
    torch.cuda.synchronize()
    for stream in streams:
        with torch.cuda.stream(stream):
            torch.cuda._sleep(20_000_000)
    assert torch.equal(halves.fused(**arguments), alone)

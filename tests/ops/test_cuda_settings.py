"""What torch's own kernels follow, and so these must: the current context, and cuBLAS's switches."""

import contextlib

import pytest
import torch

import fusedlm.functional as F
from fusedlm._ops.torch_library import TORCH, Torch

from . import halves
from .harness import evaluate, randn, random_gradient
from .test_head import check_head, head_arguments


@contextlib.contextmanager
def without_split_k(*formats):
    names = [f"allow_{name}_reduced_precision_reduction" for name in formats]
    try:
        for name in names:
            setattr(torch.backends.cuda.matmul, name, (False, False))
        yield
    finally:
        for name in names:
            setattr(torch.backends.cuda.matmul, name, True)


@pytest.mark.parametrize(("formats", "bits"), [((), None), (("bf16",), 2), (("fp16",), 4), (("bf16", "fp16"), 6)])
def test_the_switches_reach_a_kernel(formats, bits):
    given = {}
    with without_split_k(*formats):
        TORCH.launch(lambda **keywords: given.update(keywords))
    assert given.get("no_split_k") == bits


def test_a_head_is_right_without_split_k(device, monkeypatch):
    with without_split_k("bf16"):
        switches = TORCH.gemm_switches()
    # Only fusedlm sees the switch: torch's default BLAS backend would refuse to run the reference under it.
    monkeypatch.setattr(Torch, "gemm_switches", lambda _: switches)
    check_head(**head_arguments(device, torch.bfloat16))


def test_a_deep_gemm_is_split_only_if_torch_allows_it(gpu, profiled_kernels):
    arguments = head_arguments(gpu, torch.bfloat16, (16,), width=65536, vocab=64)

    def kernels():
        with profiled_kernels() as names:
            F.linear_cross_entropy(**arguments)
        return [name for name in names if "splitk" in name.lower()]

    if not kernels():
        pytest.skip("cuBLASLt does not split this GEMM anyway")
    with without_split_k("bf16"):
        assert not kernels()


@pytest.fixture
def green(gpu):
    try:
        return torch.cuda.green_contexts.GreenContext.create(num_sms=16, device_id=torch.cuda.current_device())
    except (AttributeError, RuntimeError) as error:
        pytest.skip(f"there is no green context: {error}")


@pytest.mark.filterwarnings("ignore:.*set_context")
def test_a_half_waits_for_its_input_in_a_green_context(gpu, green):
    arguments = halves.attention(gpu, torch.bfloat16, shape=(2, 100, 128), dim=64)
    x, source = arguments["x"], randn(2, 100, 128, on=gpu, dtype=torch.bfloat16)
    expected = halves.fused(**arguments | {"x": source})
    for _ in range(2):  # the first loads the kernels, which waits for the GPU
        x.zero_()
        torch.cuda.synchronize()
        green.set_context()
        try:
            torch.cuda._sleep(100_000_000)
            x.copy_(source)
            actual = halves.fused(**arguments)
            torch.cuda.current_stream().synchronize()
        finally:
            green.pop_context()
        torch.cuda.synchronize()
        torch.testing.assert_close(actual, expected)


def test_both_passes_on_the_stream_of_a_green_context(gpu, green):
    if not hasattr(green, "Stream"):
        pytest.skip("this torch gives a green context no streams")
    arguments = halves.mlp(gpu, torch.bfloat16, shape=(2, 100, 128), inner=256)
    upstream = [random_gradient(arguments["x"])]
    expected = evaluate(halves.fused, arguments, upstream)
    torch.cuda.synchronize()
    with torch.cuda.stream(stream := green.Stream()):
        actual = evaluate(halves.fused, arguments, upstream)
    stream.synchronize()
    torch.testing.assert_close(actual, expected)

"""What every operation owes to autograd, autocast and threads."""

import contextlib
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import fusedlm.functional as F
from fusedlm import _C
from fusedlm._ops.torch_library import Torch

from . import reference
from .examples import check_example, example
from .harness import as_double, as_tuple, assert_accurate, evaluate, misaligned, random_gradient, transposed

UPSTREAMS = {
    "expanded": lambda output: output.new_ones(()).expand_as(output),
    "transposed": lambda output: transposed(random_gradient(output)),
    "misaligned": lambda output: misaligned(random_gradient(output)),
    "negated": lambda output: torch._neg_view(random_gradient(output)),
}


def with_tensors(arguments, change):
    return {key: change(value) if torch.is_tensor(value) else value for key, value in arguments.items()}


def first_leaf(arguments):
    return next(iter(arguments.values())).requires_grad_()


@pytest.mark.parametrize("layout", UPSTREAMS)
def test_any_layout_of_incoming_gradients(device, name, layout):
    per_row = {"reduction": "none"} if name.endswith("cross_entropy") else {}
    check_example(name, example(name, device, torch.bfloat16) | per_row, upstream=UPSTREAMS[layout])


@pytest.mark.parametrize("change", [transposed, misaligned], ids=["transposed", "misaligned"])
def test_any_layout_of_inputs(device, name, change):
    check_example(name, with_tensors(example(name, device, torch.bfloat16), change))


def test_negation_that_torch_has_put_off(device, name):
    arguments = example(name, device, torch.bfloat16)
    check_example(name, with_tensors(arguments, lambda x: torch._neg_view(x) if x.is_floating_point() else x))


def test_inference_mode(device, name):
    arguments = example(name, device, torch.bfloat16)
    first_leaf(arguments)
    expected = getattr(F, name)(**arguments)
    with torch.inference_mode():
        torch.testing.assert_close(getattr(F, name)(**with_tensors(arguments, torch.clone)), expected)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(device, name, reentrant):
    arguments = example(name, device, torch.bfloat16)
    key, leaf = next(iter(arguments)), first_leaf(arguments)

    def loss_of(x):
        return as_tuple(getattr(F, name)(**arguments | {key: x}))[0].float().square().sum()

    checkpoint(loss_of, leaf, use_reentrant=reentrant).backward()
    torch.testing.assert_close(leaf.grad, torch.autograd.grad(loss_of(leaf), leaf)[0])


@pytest.mark.parametrize("name", ["cross_entropy", "linear_cross_entropy"])
def test_loss_may_be_scaled_in_place(device, name):
    arguments = example(name, device, torch.float32)
    leaf = first_leaf(arguments)
    getattr(F, name)(**arguments).mul_(4).backward()
    torch.testing.assert_close(leaf.grad, 4 * torch.autograd.grad(getattr(F, name)(**arguments), leaf)[0])


def test_input_changed_before_backward_is_an_error():
    x = torch.randn(4, 8, requires_grad=True).clone()
    y = F.gelu(x)
    x.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_second_derivative_is_an_error(name):
    arguments = example(name, "cpu", torch.float32)
    leaf = first_leaf(arguments)
    with pytest.raises(RuntimeError, match="has no second derivative"):
        torch.autograd.grad(as_tuple(getattr(F, name)(**arguments))[0].sum(), leaf, create_graph=True)


@pytest.mark.parametrize("low", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("name", ["attention", "linear_cross_entropy"])
def test_autocast_lowers_products(device, name, low):
    """The backward pass runs outside the context, and the gradients are float32 like the leaves."""
    arguments = example(name, device, torch.float32)
    autocast = torch.autocast(device.type, low)
    upstream = [random_gradient(autocast(getattr(reference, name))(**arguments))]
    exact = evaluate(getattr(reference, name), with_tensors(arguments, as_double), upstream)
    fused, plain = (evaluate(autocast(getattr(module, name)), arguments, upstream) for module in (F, reference))
    for key in exact:
        rounding = torch.finfo(low).eps * exact[key].abs().max().item()
        assert_accurate(key, fused[key], plain[key], exact[key], noise=rounding)


def test_autocast_does_not_reach_the_sums_of_the_head(device):
    arguments = example("linear_cross_entropy", device, torch.bfloat16)
    outside = evaluate(F.linear_cross_entropy, arguments, [torch.ones((), device=device)], frozen=("weight",))
    with torch.autocast(device.type, torch.bfloat16):
        inside = evaluate(F.linear_cross_entropy, arguments, [torch.ones((), device=device)], frozen=("weight",))
    torch.testing.assert_close(inside, outside, rtol=0, atol=0)


def test_autocast_dtypes_are_torchs(device):
    low, weight = torch.randn(4, 8, device=device).bfloat16(), torch.randn(8, device=device)
    with torch.autocast(device.type, torch.bfloat16):
        assert F.layer_norm(low, weight, weight).dtype == torch.layer_norm(low, (8,), weight, weight).dtype
        assert F.rms_norm(low, weight).dtype == (low * weight).dtype
        assert F.gelu(low).dtype == torch.nn.functional.gelu(low).dtype
        assert F.swiglu(low, low).dtype == torch.bfloat16
        assert F.swiglu(low, low.float()).dtype == torch.float32
        assert torch.equal(F.rms_norm(low, weight, residual=low.float())[1], low + low.float())


def test_runs_are_bit_identical(backend, name):
    arguments = example(name, backend, torch.bfloat16, length=300)
    first, second = (check_example(name, arguments, upstream=torch.ones_like) for _ in range(2))
    if name == "attention" and backend.type == "cuda":  # its gradients are summed with atomics
        first, second = first["out0"], second["out0"]
    torch.testing.assert_close(first, second, rtol=0, atol=0)


@pytest.mark.parametrize("recorded", [False, True], ids=["direct", "operator"])
@pytest.mark.parametrize("loss", ["cross_entropy", "linear_cross_entropy"])
def test_no_gradient_of_zeros_is_made_for_what_a_loss_keeps(device, loss, recorded):
    called = []

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            called.append(str(function))
            return function(*args, **kwargs or {})

    arguments = example(loss, device, torch.bfloat16)
    first_leaf(arguments)
    with Recorder() if recorded else contextlib.nullcontext():
        value = getattr(F, loss)(**arguments)
    with Recorder():
        value.backward()
    assert any("_backward" in name for name in called) and not any("zeros" in name for name in called)


def test_threads_follow_torch():
    torch.set_num_threads(2)
    try:
        with mock.patch.object(_C, "activation_forward", wraps=_C.activation_forward) as kernel:
            F.gelu(torch.ones(8))
    finally:
        torch.set_num_threads(1)
    assert kernel.call_args.kwargs["threads"] == 2


def test_calls_from_several_threads(device, name):
    """On a GPU each is also the first CUDA call of its thread."""
    arguments = example(name, device, torch.bfloat16, length=300)
    expected = getattr(F, name)(**arguments)
    with mock.patch.object(Torch, "threads", return_value=2), ThreadPoolExecutor(4) as pool:
        for result in pool.map(lambda _: getattr(F, name)(**arguments), range(8)):
            torch.testing.assert_close(result, expected)

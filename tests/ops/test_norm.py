from functools import partial

import pytest
import torch

import fusedlm.functional as F

from . import reference
from .harness import check, misaligned, randn

both_norms = pytest.mark.parametrize("norm", ["rms_norm", "layer_norm"])


def norm_arguments(norm, shape, device, dtype, weight_dtype=None, residual=False):
    rows, affine = partial(randn, *shape, on=device, dtype=dtype), partial(randn, shape[-1], on=device)
    arguments = {"x": rows(mean=0.5, std=2), "weight": affine(dtype=weight_dtype or dtype, mean=1, std=0.5)}
    if norm == "layer_norm":
        arguments["bias"] = affine(dtype=weight_dtype or dtype)
    return arguments | ({"residual": rows()} if residual else {})


@both_norms
@pytest.mark.parametrize("width", [3, 7, 8, 64, 100, 576, 1001, 2048, 4096, 5120, 8192, 8200, 16384, 16392, 20001])
def test_widths(backend, dtype, norm, width):
    for residual in (False, True):
        check(norm, eps=0.05, **norm_arguments(norm, (3, 3, width), backend, dtype, residual=residual))


@both_norms
@pytest.mark.parametrize("width", [1, 2])
def test_widths_where_the_gradient_cancels(backend, dtype, norm, width):
    """A large eps keeps the terms that cancel near 1."""
    noise = dict.fromkeys(("dx", "dweight"), 1e-5)
    check(norm, eps=1.0, noise=noise, **norm_arguments(norm, (37, width), backend, dtype))


@both_norms
@pytest.mark.parametrize(
    "shape", [(8,), (0, 8), (2, 0, 8), (1, 8), (65535, 8), (65536, 8), (70000, 8), (777, 520)], ids=str
)
def test_row_counts(backend, norm, shape):
    check(norm, **norm_arguments(norm, shape, backend, torch.bfloat16))


@both_norms
@pytest.mark.parametrize("rows", [5, 70000])
def test_no_weight_or_bias(backend, norm, rows):
    arguments = norm_arguments(norm, (rows, 8), backend, torch.float32)
    check(norm, **dict.fromkeys(arguments) | {"x": arguments["x"]})


@pytest.mark.parametrize("cast_before_weight", [False, True])
def test_an_offset_needs_a_weight(backend, cast_before_weight):
    x = randn(5, 8, on=backend, dtype=torch.float32)
    check("rms_norm", x=x, weight=None, offset=1.0, cast_before_weight=cast_before_weight)


@pytest.mark.parametrize("absent", ["weight", "bias"])
def test_layer_norm_with_one_parameter(backend, dtype, absent):
    check("layer_norm", **norm_arguments("layer_norm", (9, 72), backend, dtype) | {absent: None})


@both_norms
@pytest.mark.parametrize("weight_dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("width", [72, 1001])
def test_weights_of_any_dtype(backend, dtype, norm, weight_dtype, width):
    check(norm, **norm_arguments(norm, (33, width), backend, dtype, weight_dtype, residual=True))


@both_norms
@pytest.mark.parametrize("out_dtype", [torch.float32, torch.bfloat16], ids=str)
def test_out_dtype(backend, dtype, norm, out_dtype):
    gemma = {"offset": 1.0} if norm == "rms_norm" else {}
    check(norm, out_dtype=out_dtype, **gemma, **norm_arguments(norm, (33, 72), backend, dtype, torch.float32))


@pytest.mark.parametrize(
    "form", [{"offset": 1.0}, {"cast_before_weight": False}, {"offset": 1.0, "cast_before_weight": True}], ids=str
)
def test_other_forms(backend, dtype, form):
    check("rms_norm", **form, **norm_arguments("rms_norm", (33, 200), backend, dtype, residual=True))


@pytest.mark.parametrize("form", [{}, {"offset": 1.0}, {"cast_before_weight": False}], ids=["llama", "gemma", "olmo"])
def test_rounding_follows_the_form(backend, form):
    """The wrong form agrees on about three elements in four."""
    arguments = norm_arguments("rms_norm", (64, 256), backend, torch.bfloat16) | form
    arguments["x"].requires_grad_()
    for grad in (False, True):
        with torch.set_grad_enabled(grad):
            assert F.rms_norm(**arguments).eq(reference.rms_norm(**arguments)).float().mean() > 0.99


@both_norms
def test_sum_is_exactly_torchs(backend, dtype, norm):
    arguments = norm_arguments(norm, (9, 100), backend, dtype, residual=True)
    assert torch.equal(getattr(F, norm)(**arguments)[1], arguments["x"] + arguments["residual"])


@both_norms
def test_squares_that_overflow_float16(backend, norm):
    arguments = norm_arguments(norm, (9, 256), backend, torch.float16)
    check(norm, **arguments | {"x": arguments["x"] * 300})


def test_large_mean_does_not_swamp_the_variance(backend):
    """Rounding a mean near 1000 moves every output by up to 1e-4; E[x²] - E[x]² would move them by 1e-1."""
    x = randn(33, 512, on=backend, dtype=torch.float32, mean=1000)
    check("layer_norm", x=x, weight=None, bias=None, noise={"out0": 2e-4})


@both_norms
@pytest.mark.parametrize("width", [7, 64, 1001])
def test_misaligned(backend, dtype, norm, width):
    arguments = norm_arguments(norm, (9, width), backend, dtype, residual=True)
    for key, tensor in arguments.items():
        check(norm, **arguments | {key: misaligned(tensor)})


@both_norms
@pytest.mark.parametrize(
    "frozen", [("x",), ("weight",), ("weight", "bias"), ("x", "residual"), ("x", "residual", "weight")], ids="+".join
)
def test_gradients_only_where_asked(backend, norm, frozen):
    check(norm, frozen=frozen, **norm_arguments(norm, (9, 72), backend, torch.bfloat16, residual=True))


@pytest.mark.parametrize("used", [0, 1], ids=["y", "sum"])
def test_one_output_unused(device, used):
    arguments = norm_arguments("rms_norm", (9, 72), device, torch.float32, residual=True)
    x = arguments["x"].requires_grad_()
    fused, plain = (torch.autograd.grad(m.rms_norm(**arguments)[used].sum(), x) for m in (F, reference))
    torch.testing.assert_close(fused, plain)


def test_gradient_shared_with_a_residual_branch(device):
    x = randn(9, 72, on=device, dtype=torch.float32).requires_grad_()
    weight, incoming = randn(72, on=device, dtype=torch.float32), torch.randn_like(x)
    copy = incoming.clone()
    fused, plain = (
        torch.autograd.grad(x + m.rms_norm(x.sin(), weight, offset=1.0), x, incoming) for m in (F, reference)
    )
    assert torch.equal(incoming, copy)
    torch.testing.assert_close(fused, plain)

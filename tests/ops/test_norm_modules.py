"""fusedlm.nn's norms, and the backward pass that works from the output."""

import copy
import inspect
import weakref
from functools import partial
from unittest import mock

import numpy as np
import pytest
import torch
from torch.func import functional_call

from fusedlm import FallbackWarning, nn

from . import reference
from .harness import (
    as_double,
    assert_accurate,
    check,
    evaluate,
    guarded_memory,
    kernel_calls,
    misaligned,
    randn,
    stock_code,
)

PLAIN = [nn.FusedLayerNorm, nn.FusedRMSNorm]
CLASSES = [*PLAIN, nn.MixedFusedLayerNorm, nn.MixedFusedRMSNorm, nn.FastLayerNorm]
every_class = pytest.mark.parametrize("cls", CLASSES, ids=lambda cls: cls.__name__)
plain_classes = pytest.mark.parametrize("cls", PLAIN, ids=lambda cls: cls.__name__)
both_ways = pytest.mark.parametrize("memory_efficient", [False, True], ids=["from_input", "from_output"])


def is_centered(cls):
    return "Layer" in cls.__name__


def parameters(cls, shape, device, dtype):
    """Weights of both signs, none near zero."""
    weight = (torch.rand(shape) + 0.5) * (2 * torch.randint(2, shape) - 1)
    bias = {"bias": randn(*shape, on=device, dtype=dtype, std=0.5).clamp(-1.5, 1.5)} if is_centered(cls) else {}
    return {"weight": weight.to(device, dtype), **bias}


def call(module, x, **values):
    return functional_call(module, values, (x,))


def plain_norm(cls, x, weight, bias=None, out_dtype=None, eps=1e-5):
    if is_centered(cls):
        return reference.layer_norm(x, weight, bias, eps, out_dtype=out_dtype)
    return reference.rms_norm(x, weight, eps, cast_before_weight=False, out_dtype=out_dtype)


def check_module(module, x, values, out_dtype=None):
    """The accuracy rule, on the flattened dimensions."""
    shape, name = module.normalized_shape, "layer_norm" if is_centered(type(module)) else "rms_norm"

    def through(x, weight, bias=None, **_):
        given = {key: value.view(shape) for key, value in (("weight", weight), ("bias", bias)) if value is not None}
        y = call(module, x.unflatten(-1, shape), **given)
        assert y.shape == (*x.shape[:-1], *shape)
        return y.flatten(-len(shape))

    flat = {key: value.flatten() for key, value in values.items()}
    form = {"bias": None} if name == "layer_norm" else {"cast_before_weight": False}
    arguments = {"x": x.flatten(-len(shape)), "weight": None, **form, **flat}
    check(name, through=through, eps=module.eps, out_dtype=out_dtype, **arguments)


@every_class
@both_ways
@pytest.mark.parametrize("shape", [(64,), (1001,), (4, 3, 8)], ids=str)
def test_values_and_gradients(device, cls, memory_efficient, shape):
    x = randn(3, 5, *shape, on=device, dtype=torch.float32, mean=0.5, std=2)
    module = cls(shape, 0.05, memory_efficient=memory_efficient)
    check_module(module, x, parameters(cls, shape, device, torch.float32))


@plain_classes
@both_ways
@pytest.mark.parametrize("rows", [0, 9])
def test_no_parameters(device, cls, memory_efficient, rows):
    module = cls([4, 8], 1e-3, False, memory_efficient)
    assert (module.weight, getattr(module, "bias", None), module.state_dict()) == (None, None, {})
    check_module(module, randn(rows, 4, 8, on=device, dtype=torch.float32), {})


@every_class
@pytest.mark.parametrize("weight_dtype", [torch.float32, torch.bfloat16], ids=str)
def test_dtype_rules(device, dtype, cls, weight_dtype):
    x, values = randn(33, 72, on=device, dtype=dtype), parameters(cls, (72,), device, weight_dtype)
    check_module(cls(72), x, values, out_dtype=dtype if cls in PLAIN else weight_dtype)


@every_class
@both_ways
def test_autocast_lowers_everything(device, cls, memory_efficient):
    module = cls(40, memory_efficient=memory_efficient)
    arguments = {"x": randn(9, 40, on=device, dtype=torch.float32), **parameters(cls, (40,), device, torch.float32)}
    upstream = [randn(9, 40, on=device, dtype=torch.bfloat16)]
    actual = evaluate(torch.autocast(device.type, torch.bfloat16)(partial(call, module)), arguments, upstream)
    lowered = evaluate(partial(call, module), {key: value.bfloat16() for key, value in arguments.items()}, upstream)
    expected = {key: value if key == "out0" else value.float() for key, value in lowered.items()}
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def gradients_from_output(cls, x, weight, bias, y, dy):
    """In float64, with the normalised value rebuilt from the output as it was stored."""
    x, weight, bias, y, dy = map(as_double, (x, weight, bias, y, dy))
    centered = x - x.mean(-1, keepdim=True) if is_centered(cls) else x
    n, g = (y - (0 if bias is None else bias)) / weight, dy * weight
    dx = g - n * (g * n).mean(-1, keepdim=True) - (g.mean(-1, keepdim=True) if is_centered(cls) else 0)
    deviation = (centered.square().mean(-1, keepdim=True) + 1e-5).sqrt()
    return {"dx": dx / deviation, "dweight": (dy * n).sum(0), "dbias": dy.sum(0)}


def check_from_output(cls, x, weight, bias=None):
    arguments = {"x": x, "weight": weight} | ({} if bias is None else {"bias": bias})
    dy = randn(*x.shape, on=x.device, dtype=weight.dtype)
    with guarded_memory(), kernel_calls() as calls:
        results = evaluate(partial(call, cls(x.size(-1), memory_efficient=True)), arguments, [dy])
    assert calls == {"norm_forward": 1, "norm_backward": 1}
    y = results.pop("out0")
    assert torch.equal(y, call(cls(x.size(-1)), **arguments))
    exact = gradients_from_output(cls, x, weight, bias, y, dy)
    for key, value in results.items():
        assert_accurate(key, value, exact[key].to(arguments[key[1:]].dtype), exact[key])


@pytest.mark.parametrize("cls", CLASSES[2:4], ids=["layer_norm", "rms_norm"])
@pytest.mark.parametrize(("rows", "width"), [(37, 7), (777, 72), (9, 1001), (9, 4104), (9, 8192), (5, 20000)])
def test_kernels_work_from_the_output(backend, dtype, cls, rows, width):
    for x_dtype in dict.fromkeys((dtype, torch.float32, torch.bfloat16)):
        x = randn(rows, width, on=backend, dtype=x_dtype, mean=0.5, std=2)
        check_from_output(cls, x, **parameters(cls, (width,), backend, dtype))


def test_misaligned_bias(backend):
    values = parameters(nn.FastLayerNorm, (64,), backend, torch.bfloat16)
    x = randn(9, 64, on=backend, dtype=torch.bfloat16)
    check_from_output(nn.FastLayerNorm, x, values["weight"], misaligned(values["bias"]))


@plain_classes
@pytest.mark.parametrize("small", [0, 1e-40, -1e-15, 1e-6, 1e-2])
def test_a_weight_near_zero_gets_the_right_gradients(device, dtype, cls, small):
    module = cls(64, memory_efficient=True, device=device, dtype=dtype)
    x, dy = (randn(32, 64, on=device, dtype=dtype) for _ in range(2))
    if is_centered(cls):
        module.bias.data.fill_(1)
    module(x)
    module.weight.data[3] = small  # which no version counter shows
    actual = torch.autograd.grad(module(x.requires_grad_()), [x, module.weight], dy)
    exact = [tensor.detach().double().requires_grad_() for tensor in (x, module.weight)]
    expected = torch.autograd.grad(plain_norm(cls, *exact), exact, dy.double())
    for ours, theirs in zip(actual, expected, strict=True):
        assert (ours - theirs).abs().max() < 4 * torch.finfo(dtype).eps * theirs.abs().max()


@plain_classes
def test_a_compiled_norm_allows_for_a_weight_that_becomes_zero(device, cls):
    module, x = cls(8, memory_efficient=True, device=device), torch.randn(5, 8, device=device)
    torch.compiler.reset()
    compiled = torch.compile(module, fullgraph=True, backend="aot_eager")
    compiled(x)
    module.weight.data.zero_()
    compiled(x).sum().backward()
    torch.testing.assert_close(module.weight.grad, plain_norm(cls, x, torch.ones_like(x[0])).sum(0))


def test_a_bias_wider_than_the_output(backend):
    x, dy = (randn(32, 64, on=backend, dtype=torch.bfloat16) for _ in range(2))
    arguments = {"x": x, **parameters(nn.FusedLayerNorm, (64,), backend, torch.float32)}
    modules = [nn.FusedLayerNorm(64, memory_efficient=flag) for flag in (True, False)]
    lean, ordinary = (evaluate(partial(call, module), arguments, [dy]) for module in modules)
    assert torch.equal(lean["out0"], ordinary["out0"])
    for key, expected in ordinary.items():
        torch.testing.assert_close(lean[key], expected, rtol=0, atol=0.02 * expected.abs().max().item())


@plain_classes
@both_ways
def test_what_is_kept_for_the_backward_pass(device, cls, memory_efficient):
    x = torch.randn(9, 4, 8, device=device, requires_grad=True) * 2
    storage = weakref.ref(x.untyped_storage())
    y = cls((4, 8), memory_efficient=memory_efficient, device=device)(x)
    del x
    assert (storage() is None) == memory_efficient
    y.mul_(2)
    if memory_efficient:
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            y.sum().backward()
    else:
        y.sum().backward()


@every_class
def test_checkpoints_swap_with_torchs(cls):
    module, theirs = cls([4, 8]), (torch.nn.LayerNorm if is_centered(cls) else torch.nn.RMSNorm)([4, 8], 1e-5)
    torch.testing.assert_close(module.state_dict(), theirs.state_dict())
    fresh = copy.deepcopy(module.state_dict())
    theirs.load_state_dict(parameters(cls, (4, 8), "cpu", torch.float32))
    module.load_state_dict(theirs.state_dict())
    x = torch.randn(6, 12, 40)[::3, ::3, ::5]
    torch.testing.assert_close(module(x), theirs(x))
    module.reset_parameters()
    torch.testing.assert_close(module.state_dict(), fresh)


def test_attributes():
    module = nn.FusedLayerNorm(8, memory_efficient=True)
    assert type(module.normalized_shape) is torch.Size
    assert repr(module) == "FusedLayerNorm((8,), eps=1e-05, elementwise_affine=True, memory_efficient=True)"
    fast, x = nn.FastLayerNorm(hidden_size=8, eps=0.5), torch.randn(8)
    assert fast.epsilon == 0.5
    fast.epsilon = 2.0
    torch.testing.assert_close(fast(x), torch.layer_norm(x, (8,), eps=2.0))


@pytest.mark.parametrize("cls", [nn.MixedFusedLayerNorm, nn.MixedFusedRMSNorm])
def test_mixed_classes_are_always_affine(cls):
    assert cls(8, no_persist_layer_norm=True).weight.shape == (8,)
    with pytest.warns(UserWarning, match="takes no elementwise_affine"):
        cls(8, elementwise_affine=True)
    with pytest.warns(UserWarning), pytest.raises(RuntimeError, match="elementwise_affine=False"):
        cls(8, elementwise_affine=False)


@pytest.mark.parametrize("name", [name for name in nn.__all__ if "fused_" in name and "_norm" in name])
def test_functions(name):
    function, cls = getattr(nn, name), nn.FusedLayerNorm if "layer" in name else nn.FusedRMSNorm
    values = parameters(cls, (8,), "cpu", torch.bfloat16) if "affine" in name else {}
    x = torch.randn(5, 8) * 1e-3  # small enough for eps to matter
    dtype = torch.bfloat16 if "mixed" in name else torch.float32
    expected = plain_norm(cls, x, **{"weight": None} | values, out_dtype=dtype, eps=1e-6)
    torch.testing.assert_close(function(x, *values.values(), (8,)), expected)
    assert list(inspect.signature(function).parameters) == [
        "input",
        *values,
        "normalized_shape",
        "eps",
        "memory_efficient",
    ]


def test_wrong_shapes():
    with pytest.raises(ValueError, match=r"input has shape \[8, 4\], but must end in normalized_shape \[4, 8\]"):
        nn.FusedRMSNorm((4, 8))(torch.ones(8, 4))
    with pytest.raises(ValueError, match=r"input has shape \[9\]"):
        nn.FusedLayerNorm(8, elementwise_affine=False)(torch.ones(9))
    with pytest.raises(ValueError, match=r"weight has shape \[8, 4\], but normalized_shape is \[4, 8\]"):
        nn.fused_rms_norm_affine(torch.ones(4, 8), torch.ones(8, 4), (4, 8))
    with pytest.raises(ValueError, match="normalized_shape is empty"):
        nn.FusedLayerNorm(())
    with pytest.raises(ValueError, match=r"normalized_shape is \(4, -1\), but"):
        nn.FusedLayerNorm((4, -1))
    with pytest.raises(TypeError, match=r"normalized_shape is 8\.0, but"):
        nn.FusedLayerNorm(8.0)


def test_wrong_types_and_a_negative_epsilon():
    with pytest.raises(TypeError, match="input is of type list"):
        nn.FusedLayerNorm(2)([1.0, 2.0])
    with pytest.raises(TypeError, match="weight is of type float"):
        nn.fused_rms_norm_affine(torch.ones(2), 1.0, 2)
    for dtype in (torch.float32, torch.float64):
        with pytest.raises(ValueError, match="eps is -1, but must be finite and not negative"):
            nn.fused_rms_norm(torch.ones(2, dtype=dtype), 2, eps=-1.0)


def test_shapes_from_numpy():
    assert [nn.FusedRMSNorm(shape).normalized_shape for shape in (np.int64(8), np.array([4, 8]))] == [(8,), (4, 8)]


def test_markers_return_after_accelerate_has_loaded_the_parameters():
    accelerate = pytest.importorskip("accelerate")
    with accelerate.init_empty_weights():
        module = nn.FusedLayerNorm(8, sequence_parallel_enabled=True)
    for name in ("weight", "bias"):
        accelerate.utils.set_module_tensor_to_device(module, name, "cpu", torch.ones(8))
    module(torch.randn(2, 8))
    assert module.weight.sequence_parallel and module.bias.sequence_parallel_enabled


@plain_classes
def test_float64_runs_stock_code(cls):
    arguments = {"x": torch.randn(3, 8).double(), **parameters(cls, (8,), "cpu", torch.float64)}
    with pytest.warns(FallbackWarning, match="float64"):
        torch.testing.assert_close(call(cls(8), **arguments), plain_norm(cls, **arguments), rtol=1e-12, atol=1e-12)


@plain_classes
@pytest.mark.parametrize("route", ["compiled", "stock"])
@both_ways
def test_other_routes(device, cls, route, memory_efficient):
    module = cls((4, 8), memory_efficient=memory_efficient, sequence_parallel_enabled=True, device=device)
    module.load_state_dict(parameters(cls, (4, 8), device, torch.float32))
    x, dy = (torch.randn(9, 4, 8, device=device, requires_grad=True) for _ in range(2))

    def results(function):
        y = function(x)
        return y, *torch.autograd.grad(y, [x, *module.parameters()], dy)

    expected = results(module)
    if route == "stock":
        with stock_code():
            actual = results(module)
    else:
        torch.compiler.reset()
        with kernel_calls() as calls:
            actual = results(torch.compile(module, fullgraph=True, backend="aot_eager"))
        assert calls == {"norm_forward": 1, "norm_backward": 1}
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)


def test_onnx_export_gets_stock_operators():
    module, x = nn.FusedLayerNorm(8), torch.randn(3, 8)
    with (
        mock.patch.object(torch.onnx, "is_in_onnx_export", return_value=True),
        pytest.warns(FallbackWarning, match="ONNX"),
    ):
        program = torch.export.export(module, (x,))
    assert "fusedlm" not in program.graph_module.code
    torch.testing.assert_close(program.module()(x), module(x))

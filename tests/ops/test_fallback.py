"""What the kernels cannot take runs stock code: with one warning, and by the same rule of accuracy."""

import itertools
import warnings
from unittest import mock

import pytest
import torch
from torch.autograd import forward_ad

import fusedlm.functional as F
from fusedlm import _C, FallbackWarning
from fusedlm._ops import torch_library as _torch

from . import reference
from .examples import check_example, example
from .harness import as_tuple, check, evaluate, kernel_calls, stock_code
from .test_attention import assert_junk_is_ignored, both_directions, check_mask, every_mask, heads_of


class Subclass(torch.Tensor):
    pass


@pytest.fixture
def no_kernels():
    with stock_code():
        yield


def test_stock_code(device, dtype, name, no_kernels):
    check_example(name, example(name, device, dtype), fallback=True)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("rms_norm", {"offset": 1.0, "residual": None}),
        ("rms_norm", {"weight": None, "out_dtype": torch.float32}),
        ("rope", {"interleaved": True}),
        ("geglu", {"approximate": "none"}),
        ("attention", {"key_mask": None, "window": None}),
        ("attention", {"softcap": 2.0, "scale": 0.5}),
        ("attention", {"sinks": torch.tensor([-1.0, 0.0, 1.0, 3.0])}),
        ("cross_entropy", {"reduction": "none", "logit_scale": 0.5}),
        ("cross_entropy", {"num_items_in_batch": 7}),
    ],
    ids=str,
)
def test_stock_options(name, settings, no_kernels):
    check_example(name, example(name, "cpu", torch.bfloat16) | settings, fallback=True)


@pytest.mark.parametrize("value", [-2, float("nan"), float("inf")])
@pytest.mark.parametrize(
    ("name", "option"),
    [
        *[(name, "eps") for name in ("rms_norm", "layer_norm")],
        *[("attention", option) for option in ("scale", "softcap")],
        *itertools.product(
            ("cross_entropy", "linear_cross_entropy"), ("label_smoothing", "z_loss", "softcap", "logit_scale")
        ),
    ],
)
def test_stock_code_refuses_the_options_that_the_kernels_do(name, option, value):
    arguments = example(name, "cpu", torch.float32) | {option: value}
    with pytest.raises(ValueError, match=option) as refusal:
        getattr(F, name)(**arguments)
    with mock.patch.object(_torch, "_device_obstacle", return_value="none here"), pytest.raises(ValueError) as again:
        getattr(F, name)(**arguments)
    assert str(again.value) == str(refusal.value)


def test_stock_attention_refuses_a_negative_window():
    q = torch.ones(1, 4, 1, 8).as_subclass(Subclass)
    with pytest.raises(ValueError, match="window is -2, but must be positive"):
        F.attention(q, q, q, window=-2)


@both_directions
@every_mask
def test_stock_masks(causal, mask, no_kernels):
    check_mask("cpu", torch.float32, mask, dim=8, causal=causal, fallback=True)


def test_stock_causal_mask_is_aligned_at_the_end(no_kernels):
    check("attention", causal=True, fallback=True, **heads_of("cpu", torch.float32, 3, 20))


def test_stock_attention_ignores_junk(no_kernels):
    assert_junk_is_ignored("cpu", dim=8, batch=2)


def test_stock_attention_takes_products_beyond_float16(no_kernels):
    x = torch.full((1, 4, 2, 128), 24.0, dtype=torch.float16)
    torch.testing.assert_close(F.attention(x, x, x, sinks=torch.zeros(2)), x)


def test_subclass_warns_once_and_keeps_its_type(name):
    arguments = example(name, "cpu", torch.float32)
    expected, key = getattr(F, name)(**arguments), next(iter(arguments))
    arguments[key] = arguments[key].as_subclass(Subclass)
    with warnings.catch_warnings(record=True) as caught, kernel_calls() as calls:
        warnings.simplefilter("always")
        results = [as_tuple(getattr(F, name)(**arguments)) for _ in range(2)]
    assert [warning.category for warning in caught] == [FallbackWarning]
    assert "Subclass is a tensor subclass" in str(caught[0].message)
    assert not calls
    assert type(results[1][0]) is Subclass
    torch.testing.assert_close(results[1][0].as_subclass(torch.Tensor), as_tuple(expected)[0])


def test_device_without_kernels(name):
    expected = as_tuple(getattr(F, name)(**example(name, "cpu", torch.float32)))
    with torch.no_grad(), pytest.warns(FallbackWarning, match="no kernels for the meta device"):
        results = as_tuple(getattr(F, name)(**example(name, "meta", torch.float32)))
    assert [result.shape for result in results] == [result.shape for result in expected]


def test_obstacle(device):
    plain = torch.ones(2, device=device)
    assert _torch.obstacle(plain, None, torch.nn.Parameter(plain)) is None
    assert "subclass" in _torch.obstacle(plain, plain.as_subclass(Subclass))
    assert "meta" in _torch.obstacle(plain, plain.to("meta"))


def test_torch_func_transforms():
    x, weight = torch.randn(3, 4, 8), torch.randn(8)

    def per_sample_gradients(module):
        return torch.vmap(torch.func.grad(lambda w, x: module.rms_norm(x, w).sin().sum()), (None, 0))(weight, x)

    with pytest.warns(FallbackWarning, match=r"torch\.func"):
        torch.testing.assert_close(per_sample_gradients(F), per_sample_gradients(reference))


@pytest.mark.filterwarnings("ignore:.*torch.jit.script. is")
def test_forward_mode_derivatives():
    with forward_ad.dual_level(), pytest.warns(FallbackWarning, match="forward-mode"):
        x = forward_ad.make_dual(torch.randn(8), torch.randn(8))
        torch.testing.assert_close(*(forward_ad.unpack_dual(module.gelu(x)).tangent for module in (F, reference)))


@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this torch has no torch.jit.trace")
@pytest.mark.filterwarnings("ignore:.*torch.jit.trace. is")
def test_jit_trace():
    with pytest.warns(FallbackWarning, match=r"torch\.jit\.trace"):
        traced = torch.jit.trace(lambda x: F.gelu(x), torch.randn(8), check_trace=False)
    x = torch.randn(8)
    torch.testing.assert_close(traced(x), F.gelu(x))


def test_rope_tables_that_want_a_gradient(device):
    arguments = example("rope", device, torch.float32)
    upstream = [torch.randn_like(arguments[key]) for key in "qk"]
    with pytest.warns(FallbackWarning, match="no gradient to cos or sin"):
        torch.testing.assert_close(evaluate(F.rope, arguments, upstream), evaluate(reference.rope, arguments, upstream))


def test_gpu_without_kernels(gpu):
    with (
        mock.patch.dict(_torch._cuda_obstacles, clear=True),
        mock.patch.object(_C, "cuda_obstacle", return_value="not built for this GPU"),
        pytest.warns(FallbackWarning, match="not built for this GPU"),
    ):
        check_example("rms_norm", example("rms_norm", gpu, torch.bfloat16), fallback=True)


def test_float32_attention(gpu):
    with pytest.warns(FallbackWarning, match="q is float32"):
        check_mask(gpu, torch.float32, "all-padding", dim=16, causal=True, fallback=True)

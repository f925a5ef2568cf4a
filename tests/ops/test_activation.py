import pytest
import torch

import fusedlm.functional as F

from .harness import check, misaligned, randn

every_activation = pytest.mark.parametrize(
    ("activation", "options"),
    [
        pytest.param("swiglu", {}, id="swiglu"),
        pytest.param("geglu", {}, id="geglu-tanh"),
        pytest.param("geglu", {"approximate": "none"}, id="geglu-erf"),
        pytest.param("gelu", {}, id="gelu-erf"),
        pytest.param("gelu", {"approximate": "tanh"}, id="gelu-tanh"),
    ],
)


def operands(activation, gate, up):
    return {"x": gate} if activation == "gelu" else {"gate": gate, "up": up}


@every_activation
def test_shapes(backend, dtype, activation, options):
    for shape in [(), (0, 8), (7,), (3, 5, 64), (9, 1001), (70, 1536)]:
        gate, up = (randn(*shape, on=backend, dtype=dtype, std=2) for _ in range(2))
        check(activation, **operands(activation, gate, up), **options)


@every_activation
@pytest.mark.parametrize("width", [7, 72])
def test_halves_of_one_projection(backend, dtype, activation, options, width):
    gate, up = randn(2, 9, 2 * width, on=backend, dtype=dtype, std=2).chunk(2, -1)
    check(activation, **operands(activation, gate, up), **options)


@pytest.mark.parametrize("key", ["gate", "up"])
def test_misaligned(backend, dtype, key):
    arguments = operands("swiglu", *randn(2, 9, 72, on=backend, dtype=dtype))
    check("swiglu", **arguments | {key: misaligned(arguments[key])})


@every_activation
def test_each_range_of_magnitudes(backend, dtype, activation, options):
    """One range at a time, so that large values do not hide the errors of small ones."""
    for low, high in [(-1e-3, 1e-3), (-1, 1), (-12, -1), (1, 12), (-200, 200), (-10000, 10000)]:
        gate = torch.linspace(low, high, 1000).to(backend, dtype)
        check(activation, **operands(activation, gate, torch.full_like(gate, 0.75)), **options)


@every_activation
def test_nan_is_passed_on(backend, activation, options):
    gate = torch.tensor([1.0, torch.nan, -1.0], device=backend, requires_grad=True)
    y = getattr(F, activation)(**operands(activation, gate, torch.ones_like(gate)), **options)
    y.sum().backward()
    assert y.isnan().tolist() == gate.grad.isnan().tolist() == [False, True, False]


@pytest.mark.parametrize("frozen", ["gate", "up"])
def test_gradients_only_where_asked(device, frozen):
    check("swiglu", frozen=(frozen,), **operands("swiglu", *randn(2, 9, 72, on=device, dtype=torch.bfloat16)))

from functools import partial

import pytest
import torch

from fusedlm import FallbackWarning
from fusedlm._ops.clamped_swiglu import ClampOptions, clamped_swiglu

from .harness import check, misaligned, randn, transposed

GPT_OSS = ClampOptions(limit=1.5, sharpness=1.702, up_offset=1.0, interleaved=True, inclusive=True)
HALVES = ClampOptions(limit=2.0, sharpness=1.0, up_offset=0.0, interleaved=False, inclusive=False)
each_form = pytest.mark.parametrize("options", [GPT_OSS, HALVES], ids=["pairs", "halves"])


def plain(x, options):
    gate, up = x.unflatten(-1, (-1, 2)).unbind(-1) if options.interleaved else x.chunk(2, -1)
    within = torch.le if options.inclusive else torch.lt
    gate = gate.where(within(gate, options.limit), options.limit)
    up = up.where(within(up.abs(), options.limit), up.detach().sign() * options.limit)
    return (up + options.up_offset) * (gate * torch.sigmoid(gate * options.sharpness))


check_clamped = partial(check, "clamped_swiglu", through=clamped_swiglu, against=plain)


@each_form
def test_shapes(backend, dtype, options):
    for shape in [(0, 8), (2,), (3, 5, 128), (9, 2002), (40, 1536), *((2, width) for width in range(4, 34, 6))]:
        check_clamped(x=randn(*shape, on=backend, dtype=dtype, std=2), options=options)


@each_form
def test_layouts(device, dtype, options):
    x = randn(9, 160, on=device, dtype=dtype, std=2)
    for view in (misaligned(x), transposed(x), x[:, :144], x[:, 8:], x[:, :24]):
        check_clamped(x=view, options=options)


@each_form
def test_inputs_on_the_limit_and_far_beyond(backend, dtype, options):
    values = torch.tensor([-5e3, -options.limit, 0.5, options.limit, 5e3])
    pairs = torch.cartesian_prod(values, values)
    check_clamped(x=(pairs if options.interleaved else pairs.T).flatten().to(backend, dtype), options=options)


def test_nan_is_passed_on(backend):
    x = torch.tensor([1, 1, torch.nan, 1, 1, torch.nan], device=backend, requires_grad=True)
    y = clamped_swiglu(x, GPT_OSS)
    y.sum().backward()
    assert y.isnan().tolist() == x.grad[::2].isnan().tolist() == [False, True, True]


@each_form
def test_stock_code(options):
    x = torch.randn(3, 8) * 2
    with pytest.warns(FallbackWarning):
        torch.testing.assert_close(torch.vmap(partial(clamped_swiglu, options=options))(x), plain(x, options))


@pytest.mark.parametrize(
    ("shape", "change", "message"),
    [
        ((), {}, "x has shape"),
        ((2, 7), {}, "x has 7 columns, but needs an even number"),
        ((2, 8), {"limit": 0.0}, "limit is 0, but must be positive"),
        ((2, 8), {"sharpness": torch.nan}, "sharpness is nan"),
        ((2, 8), {"up_offset": torch.inf}, "up_offset is inf"),
    ],
)
def test_bad_arguments(shape, change, message):
    with pytest.raises(ValueError, match=message):
        clamped_swiglu(torch.ones(shape), GPT_OSS._replace(**change))

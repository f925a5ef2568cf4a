"""The raw kernels against NumPy. Nothing here is approximate, so results must be equal bit for bit."""

import numpy as np
import pytest
import torch

from fusedlm import _C
from fusedlm._ops.torch_library import TORCH

NAN, INF = float("nan"), float("inf")
DTYPES = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
SHAPES = [(1,), (3, 7), (2, 5, 64), (5, 1001), (3, 2056), (70000, 1)]


@pytest.fixture(autouse=True)
def _three_threads(monkeypatch):
    """Shares then start and end inside rows."""
    monkeypatch.setattr(type(TORCH), "threads", staticmethod(lambda: 3))


def floats(x):
    return x.float().cpu().numpy()


def same_bits(actual, expected):
    return actual.shape == expected.shape and np.array_equal(
        *(np.where(np.isnan(a), np.float32(NAN), a).view(np.int32) for a in (floats(actual), floats(expected)))
    )


def layouts(shape, dtype, device):
    """Contiguous, with gaps between aligned rows, and misaligned."""
    width = shape[-1]
    yield (3 * torch.randn(shape)).to(device, dtype)
    wider = (3 * torch.randn(*shape[:-1], width + 16 - width % 8)).to(device, dtype)
    yield wider[..., :width]
    yield wider[..., 1 : width + 1]


def masks(x):
    yield None
    yield torch.rand(*x.shape[:-1], 1).to(x.device) < 0.6
    yield torch.rand(x.shape).to(x.device) < 0.6


def fake_quantize(x, amax):
    y = torch.full(x.shape, 7, dtype=x.dtype, device=x.device)
    TORCH.launch(_C.fake_quantize_forward, x=x, amax=amax, y=y)
    return y


def absolute_max(x, mask=None, per_row=False):
    amax = torch.full(x.shape[:-1] if per_row else (), 1e9, device=x.device)
    TORCH.launch(_C.absolute_max, x=x, mask=mask, amax=amax)
    return amax


def through_int8(x, amax):
    """QuantizeLinear then DequantizeLinear, as ONNX defines them."""
    step = (floats(amax) / np.float32(127))[..., None]
    levels = np.clip(np.rint(floats(x) / step), -128, 127).astype(np.int8)
    return torch.from_numpy(levels * step).to(x.dtype)


@DTYPES
@pytest.mark.parametrize("per_row", [False, True])
def test_fake_quantization_and_its_gradient(backend, dtype, per_row):
    for x in (x for shape in SHAPES for x in layouts(shape, dtype, backend)):
        amax = (2 + 3 * torch.rand(x.shape[:-1] if per_row else ())).to(backend)
        assert same_bits(fake_quantize(x, amax), through_int8(x, amax))

        dy, dx = torch.randn_like(x), torch.full(x.shape, NAN, dtype=dtype, device=backend)
        TORCH.launch(_C.fake_quantize_backward, dy=dy, x=x, amax=amax, dx=dx)
        assert same_bits(dx, torch.where(x.float().abs() <= amax[..., None], dy, 0))


@pytest.mark.parametrize("amax", [127.0, 0.3, 5.1e-4, 977.7])
def test_values_beside_every_tie_round_as_in_onnx(backend, amax):
    ties = (torch.arange(-131, 131) + 0.5) * (torch.tensor(amax) / 127)
    x = torch.stack([ties, ties.nextafter(ties * 2), ties.nextafter(ties / 2)]).to(backend)
    amax = torch.tensor(amax, device=backend)
    assert same_bits(fake_quantize(x, amax), through_int8(x, amax))


@DTYPES
def test_special_values(backend, dtype):
    x = torch.tensor([NAN, INF, -INF, -0.0, -0.25, 127, -128], dtype=dtype, device=backend)
    amax, dx = torch.tensor(127.0, device=backend), torch.empty_like(x)
    assert same_bits(fake_quantize(x, amax), torch.tensor([NAN, 127, -128, 0, 0, 127, -128]))
    TORCH.launch(_C.fake_quantize_backward, dy=torch.full_like(x, INF), x=x, amax=amax, dx=dx)
    assert dx.tolist() == [0, 0, 0, INF, INF, INF, 0]
    assert fake_quantize(x[1:], torch.zeros_like(amax)).float().abs().max() < 1e-35


@DTYPES
def test_absolute_max(backend, dtype):
    for x in (x for shape in SHAPES for x in layouts(shape, dtype, backend)):
        for mask in masks(x):
            kept = (x if mask is None else x * mask).abs()
            assert same_bits(absolute_max(x, mask), kept.amax())
            assert same_bits(absolute_max(x, mask, per_row=True), kept.amax(-1))


@DTYPES
@pytest.mark.parametrize("junk", [NAN, -NAN, -INF])
def test_absolute_max_shows_junk_unless_it_is_masked(backend, dtype, junk):
    for col in (0, 17, 1500, 2050):
        x = torch.ones(3, 2051, dtype=dtype, device=backend)
        x[1, col] = junk
        assert same_bits(absolute_max(x), torch.tensor(abs(junk)))
        assert same_bits(absolute_max(x, per_row=True), torch.tensor([1, abs(junk), 1]))
        assert absolute_max(x, x == 1) == absolute_max(x, (x == 1).all(-1, keepdim=True)) == 1


@DTYPES
@pytest.mark.parametrize("bins", [1, 2048, 20000])
def test_histogram_adds_to_its_counts(backend, dtype, bins):
    width = np.float32(7.3 / bins)
    for x in (x for shape in SHAPES for x in layouts(shape, dtype, backend)):
        x[..., 3::11], x[..., 4::13] = NAN, -INF
        for mask in masks(x):
            counts = torch.full((bins,), 2**40, device=backend)
            TORCH.launch(_C.histogram, x=x, mask=mask, bin_width=float(width), counts=counts)
            kept = floats(x[~x.isnan() if mask is None else mask & ~x.isnan()])
            expected = np.bincount(np.minimum(np.abs(kept) / width, bins - 1).astype(int), minlength=bins)
            assert np.array_equal(counts.cpu().numpy() - 2**40, expected)


@pytest.mark.parametrize("shape", [(0, 4), (4, 0)])
def test_empty_tensors(backend, shape):
    x, counts = torch.empty(shape, device=backend), torch.zeros(4, dtype=torch.int64, device=backend)
    assert fake_quantize(x, torch.ones((), device=backend)).shape == shape
    assert absolute_max(x) == 0
    assert absolute_max(x, per_row=True).tolist() == [0] * shape[0]
    TORCH.launch(_C.histogram, x=x, mask=None, bin_width=1.0, counts=counts)
    assert not counts.any()


def test_offsets_and_counts_past_32_bits(gpu):
    if torch.cuda.mem_get_info()[0] < 24 << 30:
        pytest.skip("the GPU has too little free memory")
    x = torch.zeros(2**20 + 1, 4096, dtype=torch.bfloat16, device=gpu)
    x[-1] = torch.randn(4096, device=gpu).clamp(-3, 3)
    x[-1, -1] = -5
    amax, counts = absolute_max(x), torch.zeros(2, dtype=torch.int64, device=gpu)
    assert amax == absolute_max(x, per_row=True)[-1] == 5
    assert same_bits(fake_quantize(x, amax)[-1], through_int8(x[-1], amax))
    TORCH.launch(_C.histogram, x=x, mask=None, bin_width=4.0, counts=counts)
    assert counts.tolist() == [x.numel() - 1, 1]


def named(kernel, *values):
    return {name: value for (name, *_), value in zip(_C.parameters(kernel.__name__), values, strict=True)}


def test_bad_arguments_are_named():
    x, one, counts = torch.ones(2, 3), torch.ones(()), torch.zeros(4, dtype=torch.int64)
    for error, message, kernel, arguments in [
        (TypeError, "amax must be a tensor", _C.fake_quantize_forward, (x, None, x.clone())),
        (TypeError, "amax has dtype float16", _C.fake_quantize_forward, (x, one.half(), x.clone())),
        (ValueError, r"amax has shape \[3\], but must have shape \[2\]", _C.absolute_max, (x, None, torch.ones(3))),
        (ValueError, "dy has shape", _C.fake_quantize_backward, (x[:1], x, one, x.clone())),
        (TypeError, "mask has dtype float32", _C.absolute_max, (x, x, one)),
        (ValueError, "mask has shape", _C.histogram, (x, x[:1] > 0, 1.0, counts)),
        (ValueError, "bin_width is 0", _C.histogram, (x, None, 0.0, counts)),
        (ValueError, "bin_width is nan", _C.histogram, (x, None, NAN, counts)),
        (ValueError, "counts has 0 bins", _C.histogram, (x, None, 1.0, counts[:0])),
        (TypeError, "counts has dtype int32", _C.histogram, (x, None, 1.0, counts.int())),
    ]:
        with pytest.raises(error, match=message):
            kernel(**named(kernel, *arguments))

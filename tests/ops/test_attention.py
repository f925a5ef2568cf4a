from functools import partial
from unittest import mock

import pytest
import torch

import fusedlm.functional as F
from fusedlm import _C
from fusedlm._ops.torch_library import TORCH

from .harness import check, guarded_memory, misaligned, randn

HEAD_DIMS = [8, 40, 64, 72, 128, 136, 256]
every_tile_size = pytest.mark.parametrize("dim", [64, 128, 256])
both_directions = pytest.mark.parametrize("causal", [False, True], ids=["full", "causal"])


@pytest.fixture
def dtype(dtype, kernels):
    if kernels.type == "cuda" and dtype == torch.float32:
        pytest.skip("float32 attention on a GPU is stock code")
    return dtype


def heads_of(device, dtype, q_len, k_len=None, batch=2, heads=4, kv_heads=2, dim=64):
    """`dim` is the size of all heads, or a pair: that of q and k, and that of v."""
    k_len, dims = q_len if k_len is None else k_len, (dim, dim) if isinstance(dim, int) else dim
    k, v = (randn(batch, k_len, kv_heads, size, on=device, dtype=dtype) for size in dims)
    return {"q": randn(batch, q_len, heads, dims[0], on=device, dtype=dtype), "k": k, "v": v}


def gradient_for(heads, **options):
    q = heads["q"]
    return randn(*q.shape[:3], heads["v"].shape[3], on=q.device, dtype=q.dtype, **options)


def padding(device, length, *spans):
    return torch.tensor([[first <= i < end for i in range(length)] for first, end in spans], device=device)


def masks(device):
    """Name: (q_len, k_len, batch, restrictions). Each spans several tiles, some of them wholly masked."""

    def integers(*values, dtype=torch.int32):
        return torch.tensor(values, dtype=dtype, device=device)

    firsts = torch.randint(-20, 150, (2, 150))
    scattered = torch.stack((firsts, firsts + torch.randint(-5, 90, (2, 150))), -1).to(device, torch.int32)
    prefix = integers([[0, max(70, i + 1)] for i in range(150)])
    holes = (torch.rand(2, 200) < 0.7).to(device) & ~padding(device, 200, (60, 135), (0, 0))
    return {
        "left-padding": (200, 200, 2, {"key_mask": padding(device, 200, (0, 200), (135, 200))}),
        "right-padding": (200, 200, 2, {"key_mask": padding(device, 200, (0, 64), (0, 137))}),
        "all-padding": (70, 70, 2, {"key_mask": padding(device, 70, (2, 70), (0, 0))}),
        "holes": (200, 200, 2, {"key_mask": holes}),
        "padded-decode": (1, 200, 2, {"key_mask": padding(device, 200, (0, 200), (135, 200))}),
        "small-window": (150, 150, 1, {"window": 4}),
        "tile-window": (270, 270, 1, {"window": 64}),
        "window-in-a-cache": (5, 270, 2, {"window": 100}),
        "window-and-padding": (150, 150, 2, {"window": 33, "key_mask": padding(device, 150, (70, 150), (0, 90))}),
        "packed": (300, 300, 1, {"cu_seqlens": integers(0, 1, 64, 64, 195, 300)}),
        "packed-with-tail": (200, 200, 1, {"cu_seqlens": integers(0, 3, 3, 60, dtype=torch.int64)}),
        "packed-window": (200, 200, 1, {"cu_seqlens": integers(0, 130, 200), "window": 20}),
        "packed-keys": (
            100,
            250,
            1,
            {"cu_seqlens": integers(0, 1, 30, 40, 40, 100), "cu_seqlens_k": integers(0, 70, 80, 80, 90, 245)},
        ),
        "prefix-ranges": (150, 150, 2, {"key_range": prefix}),
        "scattered-ranges": (150, 200, 2, {"key_range": scattered}),
        "ranges-and-holes": (150, 200, 2, {"key_range": scattered, "key_mask": holes}),
    }


every_mask = pytest.mark.parametrize("mask", list(masks("cpu")))


def check_mask(device, dtype, mask, dim=64, **options):
    q_len, k_len, batch, restrictions = masks(device)[mask]
    heads = heads_of(device, dtype, q_len, k_len, batch, heads=2, kv_heads=1, dim=dim)
    check("attention", **heads, **restrictions, **options)


@both_directions
@pytest.mark.parametrize("dim", HEAD_DIMS)
def test_head_dims(kernels, dtype, causal, dim):
    check("attention", causal=causal, **heads_of(kernels, dtype, 137, batch=1, heads=2, kv_heads=1, dim=dim))


def test_every_other_head_dim(kernels):
    for dim in sorted(set(range(8, 257, 8)) - set(HEAD_DIMS)):
        check("attention", causal=True, **heads_of(kernels, torch.bfloat16, 35, batch=1, dim=dim))


@both_directions
@pytest.mark.parametrize("length", [2, 15, 16, 17, 31, 32, 33, 63, 64, 65, 127, 128, 129, 255, 256, 257, 513])
def test_lengths_at_tile_edges(kernels, causal, length):
    check("attention", causal=causal, **heads_of(kernels, torch.bfloat16, length, batch=1, heads=2, dim=32))


@every_tile_size
@pytest.mark.parametrize("length", [63, 65, 79, 80, 81, 127, 128, 129, 160, 161, 191, 192, 193, 385, 575, 576, 577])
def test_lengths_at_the_edges_of_every_tile_size(gpu_kernels, dim, length):
    for causal in (False, True):
        check("attention", causal=causal, **heads_of(gpu_kernels, torch.bfloat16, length, batch=1, dim=dim))


@both_directions
@pytest.mark.parametrize(
    ("q_len", "k_len"), [(1, 2), (1, 129), (1, 1100), (3, 64), (64, 65), (70, 200), (200, 70), (0, 5), (5, 0)]
)
def test_lengths_that_differ(kernels, causal, q_len, k_len):
    check("attention", causal=causal, **heads_of(kernels, torch.bfloat16, q_len, k_len))


@pytest.mark.parametrize(("length", "window"), [(1, None), (70, 1)])
def test_a_single_key(kernels, dtype, length, window):
    """The gradients of q and k are zero, as the difference of two float32 dot products of about 10."""
    noise = {"dq": 2e-5, "dk": 2e-5}
    check("attention", window=window, noise=noise, **heads_of(kernels, dtype, length))


@pytest.mark.parametrize(("heads", "kv_heads"), [(1, 1), (3, 3), (8, 1), (9, 3), (14, 2)])
@pytest.mark.parametrize("q_len", [1, 70])
def test_grouped_heads(kernels, heads, kv_heads, q_len):
    check("attention", causal=True, **heads_of(kernels, torch.bfloat16, q_len, 70, 2, heads, kv_heads, dim=32))


@both_directions
@every_mask
def test_masks(kernels, causal, mask):
    # float32 shows the smallest slip, where there are kernels for it.
    check_mask(kernels, torch.float16 if kernels.type == "cuda" else torch.float32, mask, causal=causal)


@pytest.mark.parametrize("options", [{"scale": 0.3}, {"softcap": 2.0}, {"softcap": 50.0, "scale": 0.5}], ids=str)
def test_scale_and_softcap(kernels, dtype, options):
    check_mask(kernels, dtype, "window-and-padding", causal=True, **options)


def test_scores_beyond_the_range_of_exp(kernels, dtype):
    check("attention", scale=8.0, **heads_of(kernels, dtype, 137, batch=1, dim=32))


@pytest.mark.parametrize("layout", ["one-projection", "head-major", "cache-prefix", "expanded", "misaligned"])
def test_layouts(kernels, layout):
    heads = heads_of(kernels, torch.bfloat16, 70, dim=32)
    if layout == "one-projection":
        views = torch.cat(list(heads.values()), 2).split([4, 2, 2], 2)
    elif layout == "head-major":
        views = [x.transpose(1, 2).contiguous().transpose(1, 2) for x in heads.values()]
    elif layout == "cache-prefix":
        views = [torch.cat((x, torch.full_like(x, torch.nan)), 1)[:, :70] for x in heads.values()]
    elif layout == "expanded":
        views = [x[:1, :, :1].expand_as(x) for x in heads.values()]
    else:
        views = [misaligned(x) for x in heads.values()]
    check("attention", causal=True, **dict(zip(heads, views, strict=True)))


def results_of(heads, dout, **restrictions):
    leaves = [x.clone().requires_grad_() for x in heads.values()]
    out = F.attention(*leaves, **restrictions)
    return [out, *torch.autograd.grad(out, leaves, dout)]


@pytest.mark.parametrize("junk", [3e4, float("nan")])
def test_junk_in_hidden_keys_changes_nothing(kernels, junk):
    """As in a static cache's unwritten slots."""
    heads, key_mask = heads_of(kernels, torch.float16, 5, 70), padding(kernels, 70, (3, 9), (0, 66))
    key_mask[1, 20:50] = False
    spoiled = heads | {key: heads[key].masked_fill(~key_mask[..., None, None], junk) for key in "kv"}
    dout = torch.randn_like(heads["q"])
    results, clean = (results_of(inputs, dout, key_mask=key_mask) for inputs in (spoiled, heads))
    assert torch.equal(results[0], clean[0])
    torch.testing.assert_close(results, clean)


@pytest.mark.parametrize("cause", ["packing", "padding"])
def test_nan_in_queries_that_see_nothing_reaches_no_gradient(kernels, cause):
    heads = heads_of(kernels, torch.bfloat16, 70, batch=1)
    dout = torch.randn_like(heads["q"])
    if cause == "packing":
        blind, restrictions = slice(40, None), {"cu_seqlens": torch.tensor([0, 3, 3, 40], device=kernels)}
    else:
        blind, restrictions = slice(40), {"causal": True, "key_mask": padding(kernels, 70, (40, 70))}
    clean = results_of(heads, dout, **restrictions)
    heads["q"][:, blind] = dout[:, blind] = float("nan")
    torch.testing.assert_close(results_of(heads, dout, **restrictions), clean)


def assert_junk_is_ignored(device, dim, batch):
    """Left padding, whose queries see nothing, and a gap before a completion, all full of NaN."""
    heads = heads_of(device, torch.bfloat16, 300, batch=batch, dim=dim)
    dout = gradient_for(heads)
    first, gap, end = torch.randint(300, (3, batch, 1)).sort(0).values.to(device)
    positions = torch.arange(300, device=device)
    blind = positions < first
    hidden = blind | (positions >= gap) & (positions < end) & (positions > first)
    clean = results_of(heads, dout, causal=True, key_mask=~hidden)
    heads["k"][hidden] = heads["v"][hidden] = heads["q"][blind] = dout[blind] = float("nan")
    torch.testing.assert_close(results_of(heads, dout, causal=True, key_mask=~hidden), clean)


@every_tile_size
def test_junk_at_every_tile_size(kernels, dim):
    assert_junk_is_ignored(kernels, dim, batch=40 if kernels.type == "cuda" else 2)


def test_the_passes_may_be_of_different_families(gpu_kernels):
    """A gradient that repeats over the batch sends Hopper's backward pass to the portable kernels."""

    def repeated(out):
        return torch.randn_like(out[:1]).expand_as(out)

    check("attention", causal=True, upstream=repeated, **heads_of(gpu_kernels, torch.bfloat16, 200))


def test_window_spans_exactly_its_keys(kernels):
    q = torch.zeros(1, 9, 1, 16, dtype=torch.bfloat16, device=kernels)
    one_hot = torch.eye(9, 16).to(q).view_as(q)
    seen = F.attention(q, q, one_hot, causal=True, window=4)[0, :, 0, :9] > 0
    assert seen.tolist() == [[i - 3 <= j <= i for j in range(9)] for i in range(9)]


def test_packed_sequences_are_independent(kernels):
    heads = heads_of(kernels, torch.bfloat16, 6, batch=1)
    options = {"causal": True, "cu_seqlens": torch.tensor([0, 3, 4, 6], device=kernels)}
    before = F.attention(**heads, **options)
    for x in heads.values():
        x[:, 3] += 1
    assert F.attention(**heads, **options).ne(before).flatten(2).any(-1).tolist() == [[i == 3 for i in range(6)]]


def test_rows_past_the_last_sequence_are_zero(kernels):
    heads = {key: x.requires_grad_() for key, x in heads_of(kernels, torch.bfloat16, 8, batch=1).items()}
    with guarded_memory():
        out = F.attention(**heads, causal=True, cu_seqlens=torch.tensor([0, 3, 3, 6], device=kernels))
        out.sum().backward()
    for tensor in (out, *(x.grad for x in heads.values())):
        assert tensor[:, 6:].eq(0).all()


def test_workspace_is_linear_in_length(kernels):
    heads = heads_of(kernels, torch.bfloat16, 1 << 15, batch=1, heads=1, kv_heads=1, dim=8)
    q, lse = heads["q"], torch.zeros(1, 1, 1 << 15, device=kernels)
    inputs = heads | {"causal": True, "window": 16, "scale": 1.0, "lse": lse}
    gradients = {f"d{name}": torch.empty_like(x) for name, x in heads.items()}
    assert _C.attention_forward(**inputs, out=torch.empty_like(q)) < 1 << 25
    assert _C.attention_backward(**inputs, dout=q, out=q, **gradients) < 1 << 25


@pytest.mark.parametrize("dim", HEAD_DIMS)
def test_long_sequences(gpu_kernels, dim):
    check("attention", causal=True, **heads_of(gpu_kernels, torch.bfloat16, 2100, dim=dim))


@pytest.mark.parametrize("dim", HEAD_DIMS)
@every_mask
def test_masks_at_every_tile_size(gpu_kernels, dim, mask):
    check_mask(gpu_kernels, torch.bfloat16, mask, dim, causal=True)
    check_mask(gpu_kernels, torch.float16, mask, dim, softcap=2.0)


@both_directions
@pytest.mark.parametrize("restriction", ["none", "packed", "packed-keys", "holes"])
def test_narrow_heads_that_see_many_keys(gpu_kernels, causal, restriction):
    """Hopper has larger tiles for these than for any of `masks`."""
    integers = partial(torch.tensor, dtype=torch.int32, device=gpu_kernels)
    q_len, options = {
        "none": (200, {}),
        "packed": (700, {"cu_seqlens": integers([0, 1, 192, 192, 590, 690])}),
        "packed-keys": (400, {"cu_seqlens": integers([0, 30, 400]), "cu_seqlens_k": integers([0, 100, 695])}),
        "holes": (385, {"key_mask": (torch.rand(1, 700) < 0.7).to(gpu_kernels)}),
    }[restriction]
    check("attention", causal=causal, **heads_of(gpu_kernels, torch.bfloat16, q_len, 700, 1, dim=64), **options)


RESTRICTIONS = ["none", "window", "padding", "documents"]


def check_many_jobs(gpu, dim, kv_heads, ordered, restriction):
    """Long, short and empty jobs follow each other through a block's pipeline."""
    batch, length = 24, 600
    firsts, ends = torch.randint(length, (2, batch)).sort(0).values.tolist()
    starts = torch.arange(length).mul(torch.rand(batch, length) < 0.01).cummax(1).values
    options = {
        "none": {},
        "window": {"window": 30},
        "padding": {"key_mask": padding(gpu, length, *zip(firsts, ends, strict=True))},
        "documents": {"key_range": torch.stack((starts, starts + length), -1).to(gpu, torch.int32)},
    }[restriction]
    heads = heads_of(gpu, torch.bfloat16, length, batch=batch, heads=6, kv_heads=kv_heads, dim=dim)
    with mock.patch.object(TORCH, "is_deterministic", return_value=ordered):
        check("attention", causal=True, **heads, **options)


@every_tile_size
@pytest.mark.parametrize(("kv_heads", "ordered"), [(1, False), (6, False), (6, True)])
@pytest.mark.parametrize("restriction", RESTRICTIONS)
def test_many_jobs_for_each_multiprocessor(gpu_kernels, dim, kv_heads, ordered, restriction):
    check_many_jobs(gpu_kernels, dim, kv_heads, ordered, restriction)


@pytest.mark.parametrize("dropout", [0.0, 0.25])
@pytest.mark.parametrize("window", [None, 65, 128, 129, 256, 257])
@pytest.mark.parametrize("restriction", ["none", "holes", "documents"])
def test_narrow_heads_that_see_few_keys_or_many(gpu_kernels, restriction, window, dropout):
    """Hopper chooses its tiles by the window, and dropout draws only near the keys that are seen."""
    batch, length = 3, 900
    starts = torch.arange(length).mul(torch.rand(batch, length) < 0.02).cummax(1).values
    ranges = torch.stack((starts, torch.searchsorted(starts, starts, right=True)), -1).to(gpu_kernels, torch.int32)
    holes = (torch.rand(batch, length) < 0.7).to(gpu_kernels)
    options = {"none": {}, "holes": {"key_mask": holes}, "documents": {"key_range": ranges}}[restriction]
    heads = heads_of(gpu_kernels, torch.bfloat16, length, batch=batch, heads=8, kv_heads=8, dim=64)
    check("attention", causal=False, window=window, dropout=dropout, **heads, **options)


def test_the_chosen_family_runs(gpu_kernels, profiled_kernels, request):
    heads = heads_of(gpu_kernels, torch.bfloat16, 130)
    with profiled_kernels() as names:
        results_of(heads, heads["q"])
    family = "sm90" if "hopper" in request.node.name else "portable"
    for kernel in ("attention_forward_kernel", "attention_backward_kernel"):
        assert [f"fl::{family}::" in name for name in names if kernel in name] == [True]


@pytest.mark.parametrize("slope", [0.02, -0.02, 3.0, -3.0])
@pytest.mark.parametrize("softcap", [None, 50.0])
def test_scores_that_keep_rising(kernels, slope, softcap):
    """A running softmax must move its reference in every tile, by a little or by more than exp's range.

    q is frozen: with keys this large, its gradient measures only the rounding of the saved output.
    """
    heads = heads_of(kernels, torch.float16, 70, 700, batch=1, heads=2, kv_heads=1)
    heads["q"][..., ::2, :, 0], heads["k"][..., 0, 0] = 8, slope * torch.arange(700)
    check("attention", frozen="q", softcap=softcap, **heads)

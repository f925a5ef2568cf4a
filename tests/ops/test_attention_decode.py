"""The GPU's kernels for few queries. The family "decode" sends them longer calls too, so every mask can be tried."""

import pytest
import torch

import fusedlm.functional as F
from fusedlm import _C

from .harness import check, randn
from .test_attention import HEAD_DIMS, check_mask, every_mask, every_tile_size, heads_of, padding


@pytest.fixture
def gpu(gpu):
    previous = _C.set_cuda_kernel_family("decode")
    yield gpu
    _C.set_cuda_kernel_family(previous)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("dim", HEAD_DIMS)
def test_head_dims_with_and_without_splits(gpu, dtype, dim):
    for k_len in (0, 2, 65, 300, 7000):
        check("attention", causal=True, **heads_of(gpu, dtype, 1, k_len, dim=dim))


@every_tile_size
@pytest.mark.parametrize(("q_len", "heads", "kv_heads"), [(1, 3, 3), (1, 14, 2), (1, 40, 2), (5, 7, 1), (16, 4, 2)])
def test_groups_that_fill_rows_unevenly(gpu, dim, q_len, heads, kv_heads):
    for k_len in (100, 1500):
        check("attention", causal=True, **heads_of(gpu, torch.bfloat16, q_len, k_len, 2, heads, kv_heads, dim))


@every_mask
def test_masks(gpu, mask):
    check_mask(gpu, torch.bfloat16, mask, causal=True)
    check_mask(gpu, torch.float16, mask, dim=256)


@every_tile_size
def test_softcap_sinks_and_a_window_across_splits(gpu, dim):
    heads = heads_of(gpu, torch.bfloat16, 3, 3000, dim=dim)
    check("attention", **heads, causal=True, softcap=2.0, window=1111)
    check("attention", **heads, sinks=randn(4, on=gpu, dtype=torch.float32, mean=6.0))


@every_tile_size
def test_splits_that_see_nothing_may_hold_anything(gpu, dim):
    heads = heads_of(gpu, torch.bfloat16, 1, 4000, batch=3, dim=dim)
    key_mask = padding(gpu, 4000, (3900, 4000), (0, 70), (0, 0))
    expected = check("attention", **heads, key_mask=key_mask)["out0"]
    for name in "kv":
        heads[name][~key_mask] = torch.nan
    assert torch.equal(F.attention(**heads, key_mask=key_mask), expected)


@pytest.mark.parametrize("q_len", [1, 16])
def test_a_few_queries_on_a_cache_get_these_kernels_by_default(gpu, q_len):
    """Each family rounds in its own way."""
    heads, outputs = heads_of(gpu, torch.bfloat16, q_len, 3000), {}
    for family in ("decode", "portable", "fastest"):
        _C.set_cuda_kernel_family(family)
        outputs[family] = F.attention(**heads, causal=True)
    assert torch.equal(outputs["fastest"], outputs["decode"]) and not torch.equal(
        outputs["fastest"], outputs["portable"]
    )

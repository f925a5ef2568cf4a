"""Scores so large that rounding one moves it by more than an exponential's range."""

import pytest
import torch

import fusedlm.functional as F


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("queries", [1, 300])
@pytest.mark.parametrize("scale", [3e4, 3e6, 3e8, 3e20])
def test_the_best_key_takes_all(kernels, dtype, queries, scale):
    """Small integers, so that every q k is exact. Two columns set the keys apart, and one shifts them all."""
    q, k = torch.zeros(1, queries, 2, 64), torch.zeros(1, 300, 2, 64)
    q[..., 0], k[..., 0] = 512 * torch.randint(-4, 5, q.shape[:3]), torch.randint(-9, 10, k.shape[:3])
    q[..., 1:3], k[..., 1], k[..., 2] = 1, torch.arange(300)[:, None] % 100, torch.arange(300)[:, None] // 100 * 100
    q[..., 3], k[..., 3] = 512 * torch.randint(-1, 2, q.shape[:3]), 64
    v = torch.randn_like(k).to(dtype)
    scores = torch.einsum("bqhd,bkhd->bqhk", q, k)
    hidden = torch.arange(300) > torch.arange(300 - queries, 300)[:, None, None]
    expected = v[0, scores.masked_fill(hidden, -torch.inf).argmax(-1), torch.arange(2)]

    out = F.attention(*(x.to(kernels, dtype) for x in (q, k, v)), causal=True, scale=scale)
    torch.testing.assert_close(out.cpu(), expected, rtol=2 * torch.finfo(dtype).eps, atol=1e-4)

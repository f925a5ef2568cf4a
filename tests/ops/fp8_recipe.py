"""The recipe of FP8 training in plain PyTorch, on torch's own conversions."""

import math

import torch

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2


def guessed_exponent(x):
    rows, cols = x.shape
    pack = torch.arange(256, device=x.device)
    first_cols = pack * 167 % 256 * (cols // 8) // 256 * 8
    sample = x[(pack * rows // 256)[:, None], first_cols[:, None] + torch.arange(8, device=x.device)]
    typical = sample.abs().nan_to_num(0, 0).view(32, 8, 8).amax((0, 2)).min().item()
    return max(math.floor(math.log2(typical / 4)), -60) if typical else -60


def needed_exponent(x, dtype):
    largest = x.abs().nan_to_num(0, 0).max().item()
    return math.ceil(math.log2(largest / torch.finfo(dtype).max)) if largest else -60


def guided_exponent(guide, dtype):
    return max(guessed_exponent(guide) - {E4M3: 3, E5M2: 4}[dtype], -60)


def exponent_of(x, dtype, guide=None):
    needed = needed_exponent(x, dtype)
    own = max(guessed_exponent(x), needed)
    guided = own if guide is None else guided_exponent(guide, dtype)
    return guided if needed <= guided <= own + 2 else own


def rounded(x, dtype, guide=None):
    """As float32, or as float64 if x is. A fused cast has a guide."""
    x = x.to(torch.promote_types(x.dtype, torch.float32))
    scale = 2.0 ** exponent_of(x, dtype, guide)
    return ((x / scale).to(dtype).to(x.dtype) * scale).where(x.isfinite(), math.nan)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight, transposed, guide):
        ctx.x, ctx.weight, ctx.transposed = rounded(x, E4M3, guide), rounded(weight, E4M3), transposed
        with torch.autocast(x.device.type, enabled=False):
            return (ctx.x @ (ctx.weight if transposed else ctx.weight.T)).to(x.dtype)

    @staticmethod
    def backward(ctx, dy):
        dy = rounded(dy, E5M2)
        gradients = (dy @ ctx.weight.T, ctx.x.T @ dy) if ctx.transposed else (dy @ ctx.weight, dy.T @ ctx.x)
        return *gradients, None, None


def products(x, weights, guide=None):
    """x times each Weight. They share a scale, and so do the results' gradients.

    Only x may have a guide. A gradient's would change nothing above a 100,000th of its usual peak.
    """
    device, transposed = x.device.type, weights[0].transposed
    if torch.is_autocast_enabled(device) and x.dtype != torch.float64:
        x = x.to(torch.get_autocast_dtype(device))
    weight = torch.cat([each.data for each in weights], int(transposed))
    y = _Linear.apply(x.flatten(0, 1), weight, transposed, None if guide is None else guide.detach().flatten(0, 1))
    return y.unflatten(0, x.shape[:2]).split([each.data.size(int(transposed)) for each in weights], 2)

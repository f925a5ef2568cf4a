"""Each operation in plain PyTorch, for what the kernels cannot take. A function has its Operation's name."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fusedlm._ops.activation import GELU_TANH, SILU, ActivationOptions
from fusedlm._ops.attention import AttentionOptions
from fusedlm._ops.clamped_swiglu import ClampOptions
from fusedlm._ops.cross_entropy import MEAN, NONE, LossOptions
from fusedlm._ops.lean_norm import LeanNormOptions
from fusedlm._ops.lm_head import HeadOptions
from fusedlm._ops.norm import NormOptions
from fusedlm._ops.rope import RopeOptions

_POSITIVE = "positive and finite", lambda value: 0 < value < math.inf
_NOT_NEGATIVE = "finite and not negative", lambda value: 0 <= value < math.inf
_RANGES: dict[str, tuple[str, Callable[[float], bool]]] = {
    "eps": _NOT_NEGATIVE,
    "z_loss": _NOT_NEGATIVE,
    "scale": _POSITIVE,
    "logit_scale": _POSITIVE,
    "window": ("positive", lambda value: value > 0),
    "softcap": ("positive and finite", lambda value: 0 <= value < math.inf),  # 0 stands for none
    "label_smoothing": ("between 0 and 1", lambda value: 0 <= value <= 1),
}


def check_ranges(options: Any) -> None:
    """What csrc/ops checks for the kernels. The formulas below would give NaN, zeros or a plausible number."""
    for name, value in zip(options._fields, options, strict=True):
        if name in _RANGES and isinstance(value, (int, float)) and not _RANGES[name][1](value):
            raise ValueError(f"{name} is {value:g}, but must be {_RANGES[name][0]}")


def _widened(x: Tensor) -> Tensor:
    return x if x.dtype == torch.float64 else x.float()


def norm(
    options: NormOptions, x: Tensor, residual: Tensor | None, weight: Tensor | None, bias: Tensor | None
) -> tuple[Tensor, Tensor]:
    total = x if residual is None else x + residual
    y, dtype = _widened(total), total.dtype
    if options.centered:
        y = y - y.mean(-1, keepdim=True)
    y = y * torch.rsqrt(y.square().mean(-1, keepdim=True) + options.eps)
    if options.cast_before_weight:
        y = y.to(dtype)
        dtype = dtype if weight is None else torch.promote_types(dtype, weight.dtype)
    if weight is not None:
        y = y * (_widened(weight) + options.offset)
    if bias is not None:
        y = y + bias
    return y.to(dtype if options.out_dtype is None else options.out_dtype), total


def lean_norm(options: LeanNormOptions, x: Tensor, weight: Tensor | None, bias: Tensor | None) -> tuple[Tensor]:
    return norm(options.ordinary(), x, None, weight, bias)[:1]


def rope(options: RopeOptions, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    rotary = cos.shape[-1]

    def rotate(x: Tensor) -> Tensor:
        head = x[..., :rotary]
        if options.interleaved:
            partners = torch.stack((-head[..., 1::2], head[..., ::2]), -1).flatten(-2)
        else:
            partners = torch.cat((-head[..., rotary // 2 :], head[..., : rotary // 2]), -1)
        rotated = head * cos.unsqueeze(-2) + partners * sin.unsqueeze(-2)
        return torch.cat((rotated.to(x.dtype), x[..., rotary:]), -1)

    return rotate(q), rotate(k)


def activation(options: ActivationOptions, gate: Tensor, up: Tensor | None) -> tuple[Tensor]:
    if options.function == SILU:
        y = F.silu(gate)
    else:
        y = F.gelu(gate, approximate="tanh" if options.function == GELU_TANH else "none")
    return (y if up is None else y * up,)


def clamped_swiglu(options: ClampOptions, x: Tensor) -> tuple[Tensor]:
    gate, up = (x[..., ::2], x[..., 1::2]) if options.interleaved else x.chunk(2, dim=-1)
    gate, up = gate.clamp(max=options.limit), up.clamp(-options.limit, options.limit)
    gate = gate * torch.sigmoid(options.sharpness * gate)
    return (gate * (up + options.up_offset),)


def attention(
    options: AttentionOptions, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, *masks_and_seed: Tensor | None
) -> tuple[Tensor]:
    """Dropout is torch's, so it draws another mask than the kernels would."""
    (q_len, heads, dim), k_len, masks = q.shape[1:], k.shape[1], masks_and_seed[:-1]
    scale = dim**-0.5 if options.scale is None else options.scale
    if (key_mask := masks[0]) is not None:  # a weight of zero would not cancel a NaN
        k, v = (x.masked_fill(~key_mask[..., None, None], 0) for x in (k, v))
    q = q.transpose(1, 2)
    k, v = (x.transpose(1, 2).repeat_interleave(heads // x.shape[2], 1) for x in (k, v))

    suits_sdpa = options.softcap is None and sinks is None
    unmasked = options.window is None and all(mask is None for mask in masks)
    if unmasked and suits_sdpa and (q_len == k_len or not options.causal):
        out = F.scaled_dot_product_attention(q, k, v, None, options.dropout, options.causal, scale=scale)
        return (out.transpose(1, 2).contiguous(),)

    visible = _visible(options, q_len, k_len, q.device, *masks).unsqueeze(1)
    # A query that sees no key is shown all of them, which keeps NaN out of the gradients, and is zeroed afterwards.
    blind = ~visible.any(-1, keepdim=True)
    q, visible = q.masked_fill(blind, 0), visible | blind
    if suits_sdpa:
        out = F.scaled_dot_product_attention(q, k, v, visible, options.dropout, scale=scale)
    else:
        scores = ((q.float() * scale) @ k.float().mT).float()  # unscaled, they could overflow float16
        if options.softcap is not None:
            scores = options.softcap * torch.tanh(scores / options.softcap)
        scores = scores.masked_fill(~visible, -torch.inf)
        if sinks is not None:
            scores = torch.cat((scores, sinks.float().view(heads, 1, 1).expand(*scores.shape[:3], 1)), -1)
        out = F.dropout(scores.softmax(-1)[..., :k_len], options.dropout).to(v.dtype) @ v
    return (out.masked_fill(blind, 0).transpose(1, 2).contiguous(),)


def _visible(
    options: AttentionOptions,
    q_len: int,
    k_len: int,
    device: torch.device,
    key_mask: Tensor | None,
    key_range: Tensor | None,
    cu_seqlens: Tensor | None,
    cu_seqlens_k: Tensor | None,
) -> Tensor:
    """Bool [1 or batch, q_len, k_len]: csrc/ops/mask.h as a matrix."""
    queries, keys = torch.arange(q_len, device=device).unsqueeze(1), torch.arange(k_len, device=device)
    visible = torch.ones(1, q_len, k_len, dtype=torch.bool, device=device)
    own_key = queries + (k_len - q_len)
    if cu_seqlens is not None:
        # Queries past the last boundary form one more sequence, which has no keys.
        q_bounds = F.pad(cu_seqlens, (0, 1), value=q_len)
        k_bounds = F.pad(cu_seqlens if cu_seqlens_k is None else cu_seqlens_k, (0, 1), value=0)
        following = torch.searchsorted(q_bounds, queries, right=True)
        own_key = queries + k_bounds[following] - q_bounds[following]
        visible = visible & (keys >= k_bounds[following - 1]) & (keys < k_bounds[following])
    if key_mask is not None:
        visible = visible & key_mask.unsqueeze(1)
    if key_range is not None:
        visible = visible & (keys >= key_range[..., :1]) & (keys < key_range[..., 1:])
    if options.causal:
        visible = visible & (keys <= own_key)
    if options.window is not None:
        visible = visible & (keys > own_key - options.window) & (keys < own_key + options.window)
    return visible


def cross_entropy(
    options: LossOptions | HeadOptions, logits: Tensor, target: Tensor, class_weight: Tensor | None = None
) -> tuple[Tensor, Tensor | None, Tensor | None, Tensor | None]:
    z = _widened(logits).reshape(-1, logits.shape[-1])
    if options.logit_scale != 1:
        z = z * options.logit_scale
    if options.softcap:
        z = options.softcap * torch.tanh(z / options.softcap)
    labels, log_p = target.long().flatten(), z.log_softmax(-1)
    live = labels != options.ignore_index
    surprise = partial(F.nll_loss, log_p, labels, ignore_index=options.ignore_index, reduction="none")

    losses = surprise(weight=None if class_weight is None else class_weight.to(z.dtype))
    if options.label_smoothing:
        spread = -(log_p if class_weight is None else log_p * class_weight).mean(-1)
        losses = losses.lerp(torch.where(live, spread, 0), options.label_smoothing)
    if options.z_loss:
        losses = losses + torch.where(live, options.z_loss * z.logsumexp(-1).square(), 0)
    if options.token_scaling:
        losses = losses * torch.exp(-surprise().detach())
    if options.reduction == NONE:
        loss = losses.reshape(target.shape)
    else:
        loss = losses.sum() / live.sum() if options.reduction == MEAN else losses.sum()

    entropy = argmax = stats = None
    if options.entropy:
        terms = log_p.exp() * log_p.masked_fill(log_p.isneginf(), 0)
        entropy = torch.where(live, -terms.sum(-1), 0).reshape(target.shape)
    if options.details:
        largest, first = z.detach().max(-1)
        argmax = torch.where(live, first, -1).to(target.dtype).reshape(target.shape)
        columns = largest, z.logsumexp(-1) - largest, -surprise()  # those that Python reads
        stats = torch.where(live[:, None], torch.stack(columns, -1).detach(), 0)
    return loss, entropy, argmax, stats


def head(
    options: HeadOptions,
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    master: Tensor | None,
    target: Tensor,
    class_weight: Tensor | None,
) -> tuple[Tensor | None, ...]:
    weight = weight if master is None else master.to(weight.dtype)
    return cross_entropy(options, F.linear(hidden, weight, bias), target, class_weight)

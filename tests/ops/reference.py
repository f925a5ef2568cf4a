"""fusedlm.functional as a model author would write it in plain PyTorch, with the same signatures.

Given float64 these are the truth. Given another dtype they set the error that a kernel may double.
"""

import itertools
import math

import torch
import torch.nn.functional as F


def widen(x):
    return x if x.dtype == torch.float64 else x.float()


def rms_norm(x, weight, eps=1e-6, *, offset=0.0, residual=None, cast_before_weight=None, out_dtype=None):
    total = x if residual is None else x + residual
    y = widen(total)
    y = y * torch.rsqrt(y.pow(2).mean(-1, keepdim=True) + eps)
    if offset == 0 if cast_before_weight is None else cast_before_weight:
        y = y.to(x.dtype) * (1 if weight is None else weight + offset)
    else:
        y = (y * (1 if weight is None else widen(weight) + offset)).to(out_dtype or x.dtype)
    y = y.to(out_dtype or y.dtype)
    return y if residual is None else (y, total)


def layer_norm(x, weight, bias, eps=1e-5, *, residual=None, out_dtype=None):
    total = x if residual is None else x + residual
    weight, bias = (None if t is None else widen(t) for t in (weight, bias))
    y = F.layer_norm(widen(total), x.shape[-1:], weight, bias, eps).to(out_dtype or x.dtype)
    return y if residual is None else (y, total)


def rope(q, k, cos, sin, *, interleaved=False, axial=False):
    rotary = cos.shape[-1]
    channel = torch.arange(rotary, device=q.device)
    section = rotary // 2 if axial else rotary
    partner = channel ^ 1 if interleaved else channel - channel % section + (channel + section // 2) % section
    sign = torch.where(channel < partner, -1, 1)

    def rotate(x):
        rotated = x[..., :rotary] * cos[..., None, :] + sign * x[..., partner] * sin[..., None, :]
        return torch.cat((rotated.to(x.dtype), x[..., rotary:]), -1)

    return rotate(q), rotate(k)


def swiglu(gate, up):
    return F.silu(gate) * up


def geglu(gate, up, *, approximate="tanh"):
    return F.gelu(gate, approximate=approximate) * up


def gelu(x, *, approximate="none"):
    return F.gelu(x, approximate=approximate)


def visible_keys(q, k, causal=False, window=None, cu_seqlens=None, cu_seqlens_k=None, key_mask=None, key_range=None):
    """Bool [batch, q_len, k_len], drawn one sequence at a time."""
    batch, q_len, k_len = q.shape[0], q.shape[1], k.shape[1]
    q_bounds = [0, q_len] if cu_seqlens is None else cu_seqlens.tolist()
    k_bounds = [0, k_len] if cu_seqlens is None else q_bounds if cu_seqlens_k is None else cu_seqlens_k.tolist()
    visible = torch.zeros(batch, q_len, k_len, dtype=torch.bool, device=q.device)
    for (q0, q1), (k0, k1) in zip(itertools.pairwise(q_bounds), itertools.pairwise(k_bounds), strict=True):
        block = torch.ones(q1 - q0, k1 - k0, dtype=torch.bool, device=q.device)
        diagonal = (k1 - k0) - (q1 - q0)
        if causal:
            block = block.tril(diagonal)
        if window:
            block = block.tril(diagonal + window - 1).triu(diagonal - window + 1)
        visible[:, q0:q1, k0:k1] = block
    if key_mask is not None:
        visible &= key_mask[:, None]
    if key_range is not None:
        keys = torch.arange(k_len, device=q.device)
        visible &= (key_range[..., 0, None] <= keys) & (keys < key_range[..., 1, None])
    return visible


def product(equation, a, b):
    """Rounds as a 16-bit product does, without cuBLAS's 16-bit kernels, which fault under racecheck."""
    result = torch.einsum(equation, widen(a), widen(b))
    return result.to(a.dtype) if a.itemsize == 2 else result  # which autocast may have lowered


def dropout_draws(seed, shape, device):
    """csrc/ops/dropout.h, for weights of [batch, heads, q_len, k_len]: numbers from 0 up to 1."""

    def stir(x, salt):
        x = x % 2**32
        x = ((x ^ x >> 16) * 0x85EBCA6B + salt) % 2**32
        return (x ^ x >> 13) * 0xC2B2AE35 % 2**32

    rows = torch.arange(shape[:3].numel(), device=device).view(*shape[:3], 1)
    words = stir(rows + seed % 2**32, seed >> 32)
    return stir(torch.arange(shape[3], device=device) * 0x9E3779B9 + words, words).double() / 2**32


SEED = 0x1234_5678_9ABC_DEF0


def attention(q, k, v, *, scale=None, softcap=None, sinks=None, dropout=0.0, **restrictions):
    """Dropout's mask is that of SEED."""
    visible = visible_keys(q, k, **restrictions)[:, None]
    k, v = (x.repeat_interleave(q.shape[2] // x.shape[2], 2) for x in (k, v))
    scores = product("bqhd,bkhd->bhqk", q, k) * (scale or q.shape[-1] ** -0.5)
    if softcap:
        scores = softcap * torch.tanh(scores / softcap)
    scores = widen(scores)
    scores = scores.masked_fill(~visible, torch.finfo(scores.dtype).min)
    if sinks is not None:
        scores = torch.cat((scores, sinks.to(scores.dtype).view(-1, 1, 1).expand(*scores.shape[:3], 1)), -1)
    weights = scores.softmax(-1)[..., : k.shape[1]] * visible
    if dropout:
        kept = dropout_draws(SEED, weights.shape, q.device) >= torch.tensor(dropout).item()
        weights = weights * kept / (1 - dropout)
    return product("bhqk,bkhd->bqhd", weights.to(v.dtype), v)


def cross_entropy(
    logits,
    target,
    *,
    ignore_index=-100,
    reduction="mean",
    label_smoothing=0.0,
    z_loss=0.0,
    softcap=None,
    logit_scale=1.0,
    num_items_in_batch=None,
):
    z, labels = widen(logits).reshape(-1, logits.shape[-1]) * logit_scale, target.reshape(-1).long()
    if softcap:
        z = softcap * torch.tanh(z / softcap)
    live = labels != ignore_index
    losses = F.cross_entropy(z, labels, ignore_index=ignore_index, label_smoothing=label_smoothing, reduction="none")
    if z_loss:
        losses = losses + z_loss * z.logsumexp(-1) ** 2 * live
    if reduction == "none":
        return losses.reshape(target.shape)
    if num_items_in_batch is not None:
        return losses.sum() / num_items_in_batch
    return losses.sum() / (live.sum() if reduction == "mean" else 1)


def linear_cross_entropy(hidden, weight, target, bias=None, *, memory_budget=None, **options):
    return cross_entropy(F.linear(hidden, weight, bias), target, **options)


def linear_logprobs(hidden, weight, target, bias=None, *, memory_budget=None, **options):
    return logprobs(F.linear(hidden, weight, bias), target, **options)


def logprobs(logits, target, *, temperature=1.0, ignore_index=-100, softcap=None, logit_scale=1.0):
    z = widen(logits) * logit_scale
    if softcap:
        z = softcap * torch.tanh(z / softcap)
    log_p, live = (z / temperature).log_softmax(-1), target != ignore_index
    log_probs = log_p.gather(-1, (target.long() * live).unsqueeze(-1)).squeeze(-1)
    return log_probs * live, -(log_p.exp() * log_p).sum(-1) * live


def linear_divergence(
    mask=None,
    *,
    beta=0.5,
    temperature=1.0,
    reduction="mean",
    num_items_in_batch=None,
    return_entropy=False,
    float32_logits=False,
    memory_budget=None,
    **heads,
):
    def log_probs(hidden, weight, bias=None, softcap=None, logit_scale=1.0):
        operands = [widen(t) if float32_logits and t is not None else t for t in (hidden, weight, bias)]
        z = widen(F.linear(*operands)) * logit_scale
        return ((softcap * torch.tanh(z / softcap) if softcap else z) / temperature).log_softmax(-1)

    def kl(log_a, log_b):
        return F.kl_div(log_b, log_a, reduction="none", log_target=True).sum(-1)

    log_q = log_probs(**{key: value for key, value in heads.items() if "teacher" not in key})
    log_p = log_probs(**{key.removeprefix("teacher_"): value for key, value in heads.items() if "teacher" in key})
    if beta in (0, 1):
        losses = kl(log_q, log_p) if beta else kl(log_p, log_q)
    else:
        log_m = torch.stack((log_p + math.log(beta), log_q + math.log(1 - beta))).logsumexp(0)
        losses = beta * kl(log_p, log_m) + (1 - beta) * kl(log_q, log_m)
    live = torch.ones_like(losses) if mask is None else mask
    loss = losses * live
    if reduction != "none":
        loss = loss.sum() / (num_items_in_batch or (live.sum() if reduction == "mean" else 1))
    return (loss, -(log_q.exp() * log_q).sum(-1).detach() * live) if return_entropy else loss


def token_by_token(step, zeros, length, initial_state, cu_seqlens, restarts):
    """`step(state, token)` gives an output and the next state. Returns all outputs, and the final states."""
    spans = [(0, length)] if cu_seqlens is None else list(itertools.pairwise(cu_seqlens.tolist()))
    outputs, finals = [], []
    for index, span in enumerate(spans):
        state = zeros if initial_state is None else initial_state.to(zeros.dtype)
        state = state if cu_seqlens is None or initial_state is None else state[index : index + 1]
        for token in range(*span):
            if restarts is not None:
                state = state.masked_fill(restarts[:, token].view(-1, *[1] * (state.ndim - 1)), 0)
            output, state = step(state, token)
            outputs.append(output)
        finals.append(state)
    return torch.stack(outputs, 1), torch.cat(finals)


def causal_conv1d(
    x,
    weight,
    bias=None,
    *,
    activation=None,
    initial_state=None,
    output_final_state=False,
    cu_seqlens=None,
    restarts=None,
):
    inputs, weight, bias = widen(x), widen(weight), 0 if bias is None else widen(bias)
    columns = inputs[..., None].unbind(1)  # the gradient of each slice would be as large as x

    def step(state, token):
        state = torch.cat((state[..., 1:], columns[token]), -1)
        return (state * weight).sum(-1) + bias, state

    zeros = inputs.new_zeros(len(x), *weight.shape)
    y, final = token_by_token(step, zeros, x.size(1), initial_state, cu_seqlens, restarts)
    return (F.silu(y) if activation else y).to(x.dtype), final.to(x.dtype) if output_final_state else None


def chunk_gated_delta_rule(
    q,
    k,
    v,
    g,
    beta,
    scale=None,
    initial_state=None,
    output_final_state=False,
    *,
    use_qk_l2norm_in_kernel=False,
    use_beta_sigmoid_in_kernel=False,
    allow_neg_eigval=False,
    A_log=None,
    dt_bias=None,
    cu_seqlens=None,
    restarts=None,
):
    dtype, (q, k, v, g, beta) = v.dtype, map(widen, (q, k, v, g, beta))
    if use_qk_l2norm_in_kernel:
        q, k = (x / (x.square().sum(-1, keepdim=True) + 1e-6).sqrt() for x in (q, k))
    if use_beta_sigmoid_in_kernel:
        beta = beta.sigmoid() * (2 if allow_neg_eigval else 1)
    if A_log is not None:
        g = -widen(A_log).exp() * F.softplus(g + (0 if dt_bias is None else widen(dt_bias)), threshold=50)
    q, k = (x.repeat_interleave(v.size(2) // x.size(2), 2)[..., None] for x in (q * (scale or q.size(3) ** -0.5), k))
    q, k, v, decay, beta = (x.unbind(1) for x in (q, k, v, g.exp()[..., None, None], beta[..., None]))

    def step(state, token):
        state = state * decay[token]
        state = state + k[token] * (beta[token] * (v[token] - (k[token] * state).sum(2)))[:, :, None]
        return (q[token] * state).sum(2), state

    zeros = v[0].new_zeros(*k[0].shape[:3], v[0].size(2))
    out, final = token_by_token(step, zeros, len(v), initial_state, cu_seqlens, restarts)
    return out.to(dtype), final if output_final_state else None


ACTIVATIONS = {
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "relu": F.relu,
    "relu2": lambda x: F.relu(x) ** 2,
}


def expert_gate(h, activation="silu", gated=True, interleaved=False, limit=None, sharpness=1.0, up_offset=0.0):
    if not gated:
        return ACTIVATIONS[activation](h)
    gate, up = (h[..., ::2], h[..., 1::2]) if interleaved else h.chunk(2, -1)
    if limit:
        gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
    return ACTIVATIONS[activation](sharpness * gate) / sharpness * (up + up_offset)


def experts(x, indices, weights, up, down, up_bias=None, down_bias=None, transposed=False, **gate):
    """Every expert on every token, of which the routes then pick some."""

    def linear(x, stack, bias):
        y = x @ (stack if transposed else stack.mT).to(x.dtype)
        return y if bias is None else y + bias[:, None].to(x.dtype)

    results = linear(expert_gate(linear(x, up, up_bias), **gate), down, down_bias)
    results = torch.cat((results, results.new_zeros(1, *x.shape)))  # for another rank's expert
    picked = results[indices.clamp(max=len(up)), torch.arange(len(x), device=x.device)[:, None]]
    return (picked * weights[..., None]).sum(1).to(x.dtype)

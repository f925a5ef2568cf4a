"""Half layers as flat keyword arguments, which is how the harness finds their tensors, and in plain PyTorch."""

from functools import partial

import torch
import torch.nn.functional as F

from fusedlm._ops import layer as _layer
from fusedlm._ops.activation import GELU_ERF, GELU_TANH, SILU
from fusedlm._ops.layer import Linear, Lora, Norm
from fusedlm._ops.library import library_of

from . import reference
from .harness import randn

LLAMA, GEMMA, GPT2 = (1e-3, 0.0, False, True), (1e-3, 1.0, False, False), (1e-3, 0.0, True, False)  # Norm's options
LINEARS = "in0", "in1", "in2", "out"


def draw(on, dtype, inputs, inner, *, shape=(2, 20, 48), biases=(), ranks=None, norms=("norm",), **options):
    """Arguments for a half whose inputs make these numbers of features, and whose output reads `inner`."""
    random, width = partial(randn, on=on, dtype=dtype), shape[-1]
    arguments = {"x": random(*shape, mean=0.3), **options}
    for name in norms:
        size = width if name.endswith("norm") else inner // options["heads"]
        arguments[f"{name}_weight"] = random(size, mean=1 - options.get("form", LLAMA)[1], std=0.3)
        if options.get("form") == GPT2:
            arguments[f"{name}_bias"] = random(size, std=0.3)
    sizes = dict(zip(LINEARS, [(cols, width) for cols in inputs], strict=False)) | {"out": (width, inner)}
    for name, (cols, depth) in sizes.items():
        stored = (depth, cols) if options.get("transposed") else (cols, depth)
        arguments[f"{name}_weight"] = random(*stored, std=depth**-0.5)
        if name in biases:
            arguments[f"{name}_bias"] = random(cols, std=0.5)
        if rank := (ranks or {}).get(name):
            arguments[f"{name}_a"] = random(rank, depth, std=depth**-0.5)
            arguments[f"{name}_b"] = random(cols, rank, std=0.5 * rank**-0.5)
    return arguments


def mlp(on, dtype, *, inner=72, parts=(1, 1), function=SILU, **options):
    return draw(on, dtype, [inner * part for part in parts], inner, function=function, **options)


def attention(on, dtype, *, heads=4, kv_heads=2, dim=16, rotary=None, fused=False, shape=(2, 20, 48), **options):
    sizes = [heads * dim, kv_heads * dim, kv_heads * dim]
    options = {"shape": shape, "heads": heads, "kv_heads": kv_heads, "causal": True} | options
    if rotary != 0:
        angles = randn(1, shape[1], rotary or dim, on=on, dtype=torch.float32, std=3)
        options |= {"cos": angles.cos().to(dtype), "sin": angles.sin().to(dtype)}
    return draw(on, dtype, [sum(sizes)] if fused else sizes, heads * dim, **options)


def _structured(x, form=LLAMA, lora_dropout=None, **flat):
    def norm(name):
        weight, bias = flat.pop(f"{name}_weight", None), flat.pop(f"{name}_bias", None)
        return None if weight is None and name != "norm" else Norm(weight, bias, *form)

    def linear(name):
        weight, bias, a, b = (flat.pop(f"{name}_{part}", None) for part in ("weight", "bias", "a", "b"))
        scale, dropout = 0.7 + LINEARS.index(name) / 4, (lora_dropout or {}).get(name, 0.0)
        return Linear(weight, bias, None if a is None else Lora(a, b, scale, dropout))

    inputs = [linear(name) for name in LINEARS[:3] if f"{name}_weight" in flat]
    arguments = x, norm("norm"), inputs, linear("out")
    norms = {"post_norm": norm("post_norm")} | ({"q_norm": norm("q"), "k_norm": norm("k")} if "heads" in flat else {})
    return arguments, flat | norms


def taking_flat_arguments(mlp_half, attention_half):
    def call(autocast=None, **flat):
        arguments, options = _structured(**flat)
        with torch.autocast(flat["x"].device.type, autocast, enabled=bool(autocast) and autocast.itemsize == 2):
            if "heads" not in options:
                return mlp_half(*arguments, **options)
            return tuple(output for output in attention_half(*arguments, **options) if output is not None)

    return call


# ---- Plain PyTorch. Dropout's masks are those of reference.SEED. ----


def _dropout(x, share, site):
    if not share:
        return x
    seed = (reference.SEED + site * 0x9E3779B97F4A7C15) % 2**64
    draws = reference.dropout_draws(seed, torch.Size((1, 1, x[..., 0].numel(), x.shape[-1])), x.device)
    return x * (draws.view(x.shape) >= torch.tensor(share).item()) / (1 - share)


def _norm(norm, x):
    if norm is None:
        return x
    if norm.centered:
        return reference.layer_norm(x, norm.weight, norm.bias, norm.eps)
    return reference.rms_norm(x, norm.weight, norm.eps, offset=norm.offset, cast_before_weight=norm.cast_before_weight)


def _linear(linear, x, transposed, site):
    """As PEFT has it."""
    y = F.linear(x, linear.weight.T if transposed else linear.weight, linear.bias)
    if linear.lora is None:
        return y
    a, b, scale, dropout = linear.lora
    return (y + F.linear(F.linear(_dropout(x.to(a.dtype), dropout, site), a), b) * scale).to(y.dtype)


def _half(core, x, norm, inputs, output, post_norm=None, transposed=False, residual_dropout=0.0, **options):
    normed = _norm(norm, x)
    projected = torch.cat([_linear(linear, normed, transposed, 1 + i) for i, linear in enumerate(inputs)], -1)
    result, *extras = core(projected, **options)
    branch = _norm(post_norm, _linear(output, result, transposed, 4))
    return (x + _dropout(branch, residual_dropout, 5)).to(x.dtype), *extras


def _activation(projected, function, gated=True):
    apply = {SILU: F.silu, GELU_TANH: partial(F.gelu, approximate="tanh"), GELU_ERF: F.gelu}[function]
    gate, up = projected.chunk(2, -1) if gated else (projected, 1)
    return (apply(gate) * up,)


def _attention(
    projected, heads, kv_heads, q_norm, k_norm, cos=None, sin=None, interleaved=False, return_kv=False, **options
):
    q, k, v = projected.unflatten(-1, (heads + 2 * kv_heads, -1)).split((heads, kv_heads, kv_heads), 2)
    q, k = _norm(q_norm, q), _norm(k_norm, k)
    if cos is not None:
        q, k = reference.rope(q, k, cos, sin, interleaved=interleaved)
    q, k = q.to(v.dtype), k.to(v.dtype)
    return reference.attention(q, k, v, **options).flatten(2), *((k, v) if return_kv else ())


def _run(make_call, x, *arguments, **keywords):
    operation, options, tensors = make_call(x, *arguments, **keywords)
    results = library_of("x", x).run(operation, options, *tensors)
    if not keywords.get("return_kv"):
        return results[:1]
    return results[0], *_layer.keys_and_values(x, *results[1:3], options.heads, options.kv_heads)


def _fused_mlp(*arguments, **keywords):
    return _run(_layer.mlp_call, *arguments, **keywords)[0]


fused = taking_flat_arguments(_fused_mlp, partial(_run, _layer.attention_call))
plain = taking_flat_arguments(partial(_half, _activation), partial(_half, _attention))

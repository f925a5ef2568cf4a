"""Halves as flat keyword arguments, which is how the harness finds their tensors, and in plain PyTorch."""

import math
import re
from functools import partial

import torch
import torch.nn.functional as F

from fusedlm._blocks.casts import Casts
from fusedlm._blocks.cores.attention import BORROWED, GATE_BY_HEAD, QKV_BY_HEAD, V_FROM_K, Attention
from fusedlm._blocks.cores.delta_net import DeltaNet
from fusedlm._blocks.cores.latent_attention import LatentAttention
from fusedlm._blocks.cores.mlp import Mlp
from fusedlm._blocks.cores.per_layer_input import PerLayerInput
from fusedlm._blocks.halves import Frozen, bind, describe_halves
from fusedlm._blocks.spec import LAYER_NORM, RMS_NORM, Clip, HalfSpec, Linear, Lora, Norm, Weight
from fusedlm._ops.activation import GELU_ERF, GELU_TANH, RELU, RELU_SQUARED, SILU
from fusedlm._ops.torch_library import TORCH

from . import fp8_recipe, reference
from .harness import randn

LLAMA, GEMMA, GPT2 = (RMS_NORM, 0.0, True), (RMS_NORM, 1.0, False), (LAYER_NORM, 0.0, False)  # kind, offset, cast first
LINEARS = "in0", "in1", "in2", "in3", "out"
INPUTS = *LINEARS[:-1], "in4", "in5"  # only a delta net has the last two
TABLES = "cos", "sin", "query_scales", "token_scales", "gain"  # floats that get no gradient
UPS = {"q_up": 12, "kv_up": 13}  # latent attention's other Linears, and their sites
MASKS = "causal", "window", "key_mask", "key_range", "cu_seqlens"
OF_A_CALL = *TABLES[:-1], *MASKS, "returns_state", "attended", "gate", "k_cache", "v_cache", "restarts"
OF_A_CALL += "initial_conv", "final_conv", "initial_state", "final_state", "keys", "values", "per_layer_input"
INPUT_SITES, OUTPUT_SITE, RESIDUAL_SITE, CORE_SITE = (1, 2, 3, 4, 8, 9), 5, 6, 7
LIMIT = 1 + 1 / 64  # for a clamp: see off_the_kinks


def draw(
    on, dtype, inputs, inner, *, shape=(2, 20, 48), biases=(), ranks=None, norms=("norm",), sizes=(), ups=(), **options
):
    """Arguments for a half whose inputs make these numbers of features, and whose output, if any, reads `inner`."""
    random, width = partial(randn, on=on, dtype=dtype), shape[-1]
    arguments = {"x": random(*shape, mean=0.3), **options}
    for name in norms:
        size = dict(sizes).get(name, width)
        arguments[f"{name}_weight"] = random(size, mean=1 - options.get("form", LLAMA)[1], std=0.3)
        if options.get("form") == GPT2:
            arguments[f"{name}_bias"] = random(size, std=0.3)
    linears = dict(zip(INPUTS, [(cols, width) for cols in inputs], strict=False)) | dict(ups)
    for name, (cols, depth) in (linears | ({"out": (width, inner)} if inner else {})).items():
        stored = (depth, cols) if options.get("transposed") else (cols, depth)
        arguments[f"{name}_weight"] = random(*stored, std=depth**-0.5)
        if name in biases:
            arguments[f"{name}_bias"] = random(cols, std=0.5)
        if rank := (ranks or {}).get(name):
            arguments[f"{name}_a"] = random(rank, depth, std=depth**-0.5)
            arguments[f"{name}_b"] = random(cols, rank, std=0.5 * rank**-0.5)
    return arguments


def mlp(on, dtype, *, inner=72, parts=(1, 1), function=SILU, gated=True, **options):
    return draw(on, dtype, [inner * part for part in parts], inner, function=function, gated=gated, **options)


def attention(
    on,
    dtype,
    *,
    heads=4,
    kv_heads=2,
    dim=16,
    rotary=None,
    fused=False,
    whole_norms=False,
    has_sinks=False,
    scales_queries=False,
    part=None,
    shape=(2, 20, 48),
    **options,
):
    """`part` is "before" or "after" attention itself. `whole_norms` span all the heads of q, and of k."""
    random, q_cols, k_cols = partial(randn, on=on, dtype=dtype), heads * dim, kv_heads * dim
    options = {"shape": shape, "heads": heads, "kv_heads": kv_heads, "dim": dim} | options
    if part == "after":
        names = ("attended", "gate")[: 1 + options.get("gated", 0)]
        given = {name: random(*shape[:2], q_cols, dtype=options.get("autocast") or dtype) for name in names}
        return draw(on, dtype, [], q_cols, **{"norms": ()} | options | given)

    inputs = [q_cols, k_cols, k_cols, *[q_cols] * options.get("gated", 0)]
    if options.get("order") == GATE_BY_HEAD:
        inputs = [2 * q_cols, k_cols, k_cols]
    if options.get("order") in (V_FROM_K, BORROWED):
        inputs = inputs[: 1 + (options["order"] == V_FROM_K)]
    if options.get("order") == BORROWED:
        sizes, own = (
            (shape[0], shape[1] + options.pop("earlier_keys", 0), kv_heads, dim),
            options.get("autocast") or dtype,
        )
        options |= {name: random(*sizes, dtype=own) for name in ("keys", "values")}
    if rotary != 0:
        angles = random(1, shape[1], rotary or dim, dtype=torch.float32, std=3)
        options |= {"cos": angles.cos().to(dtype), "sin": angles.sin().to(dtype)}
    if has_sinks:
        options["sinks"] = random(heads)
    if scales_queries:
        options["query_scales"] = random(*shape[:2], dtype=torch.float32, mean=1, std=0.3)
    options = {"causal": True, "sizes": {"q": q_cols, "k": k_cols} if whole_norms else {"q": dim, "k": dim}} | options
    return draw(on, dtype, [sum(inputs)] if fused else inputs, 0 if part else q_cols, **options)


def latent_attention(
    on,
    dtype,
    *,
    heads=3,
    own=16,
    shared=8,
    v_dim=24,
    rank=32,
    q_rank=0,
    rotates=True,
    scales_queries=False,
    shape=(2, 20, 48),
    **options,
):
    random, q_cols = partial(randn, on=on, dtype=torch.float32), heads * (own + shared)
    ups = {"kv_up": (heads * (own + v_dim), rank)} | ({"q_up": (q_cols, q_rank)} if q_rank else {})
    options |= {"heads": heads, "dim": own + shared, "v_dim": v_dim, "rank": rank, "shared_dim": shared, "causal": True}
    options |= {"norms": ("norm", "kv", *["q"] * bool(q_rank)), "sizes": {"kv": rank, "q": q_rank}}
    if rotates:
        angles = random(1, shape[1], shared, std=3)
        options |= {"cos": angles.cos().to(dtype), "sin": angles.sin().to(dtype)}
    if scales_queries:
        options["query_scales"] = random(*shape[:2], mean=1, std=0.3)
    return draw(on, dtype, [q_rank or q_cols, rank + shared], heads * v_dim, shape=shape, ups=ups, **options)


def per_layer_input(on, dtype, *, inner=24, shape=(2, 20, 48), **options):
    """Its input is one of three layers', as in a model."""
    given = randn(*shape[:2], 3, inner, on=on, dtype=dtype)[:, :, 1]
    options |= {"norms": ("post_norm",), "function": GELU_TANH, "gain": torch.tensor([0.75], dtype=dtype, device=on)}
    return draw(on, dtype, [inner], inner, shape=shape, per_layer_input=given, **options)


def delta_net(on, dtype, *, key_heads=2, heads=4, key_dim=8, value_dim=12, taps=4, inputs=4, **options):
    """With 2 `inputs` they are in Qwen3-Next's order, with 4 in Qwen3.5's, and with 6 in OLMo Hybrid's."""
    random, keys, values = partial(randn, on=on, dtype=dtype), key_heads * key_dim, heads * value_dim
    cols = {
        2: [2 * keys + 2 * values, 2 * heads],
        4: [2 * keys + values, values, heads, heads],
        6: [keys, keys, values, values, heads, heads],
    }
    sizes = {"key_heads": key_heads, "heads": heads, "key_dim": key_dim, "value_dim": value_dim}
    weights = {"conv_weight": random(2 * keys + values, 1, taps, std=0.5), "A_log": random(heads, mean=-2)}
    options |= {"norms": (*options.get("norms", ["norm"]), "head"), "sizes": {"head": value_dim}}
    return draw(
        on, dtype, cols[inputs], values, by_key_head=inputs == 2, dt_bias=random(heads), **sizes | weights | options
    )


def off_the_kinks(arguments):
    """The gradient of ReLU or a clamp jumps, so in 16 bits one rounding could outweigh every other error.

    Such a half loses its pre-norm, and its inputs' results become multiples of 1/32, which are exact near the jump.
    """
    x, has_kinks = arguments["x"], arguments.get("clamp") or arguments.get("function") == RELU
    if not has_kinks or (arguments.get("autocast") or x.dtype) == torch.float32:
        return arguments
    kept = {key: value for key, value in arguments.items() if not re.fullmatch(r"norm_.*|in\d_[ab]", key)}
    step = max(1 / 32, 2.0 ** -round(math.log2(x.size(-1)) / 2))
    return kept | {"x": x.round()} | {key: kept[key].sign() * step for key in kept if re.match(r"in\d_", key)}


def both(first, second, parallel=False, shares_norm=False):
    """The arguments of two halves as those of one call, which reads the first one's x."""
    kept = {key: value for key, value in second.items() if not (shares_norm and key.startswith("norm_"))}
    renamed = {key if key in ("x", "autocast", *OF_A_CALL) else f"next_{key}": value for key, value in kept.items()}
    return renamed | first | {"next_parallel": parallel, "shares_norm": shares_norm}


def _spec(form=LLAMA, transposed=False, lora_dropout=None, residual_scale=1.0, residual_dropout=0.0, packed=(), **flat):
    fp8 = flat.pop("fp8", ())

    def norm(name):
        if f"{name}_weight" not in flat:
            return None
        return Norm(form[0], flat.pop(f"{name}_weight"), flat.pop(f"{name}_bias", None), 1e-3, *form[1:])

    def linear(name):
        weight, bias, a, b = (flat.pop(f"{name}_{part}", None) for part in ("weight", "bias", "a", "b"))
        lora = (
            None
            if a is None
            else Lora(a, b, 0.7 + (*LINEARS, *INPUTS, *UPS).index(name) % 7 / 4, (lora_dropout or {}).get(name, 0.0))
        )
        stored = packed[name] if name in packed else Weight(weight, transposed=transposed)
        return None if weight is None else Linear(stored, bias, lora, fp8=name in fp8)

    inputs, output = tuple([linear(name) for name in INPUTS if f"{name}_weight" in flat]), linear("out")
    pre_norm, post_norm, parallel = norm("norm"), norm("post_norm"), flat.pop("parallel", False)
    sum_norm, gain = norm("sum_norm"), Frozen(flat.pop("gain")) if "gain" in flat else None
    share = flat.pop("clip_share", 0.5)
    clips = tuple([Clip(*map(post_norm.weight.new_tensor, bounds), share) for bounds in flat.pop("clips", ())]) or None
    if "key_heads" in flat:
        core = DeltaNet(inputs, output, norm=norm("head"), **flat)
    elif "v_dim" in flat:
        members = {"q_norm": norm("q"), "kv_norm": norm("kv")} | {name: linear(name) for name in UPS}
        core = LatentAttention(inputs, output, scale=flat["dim"] ** -0.5, **flat, **members)
    elif "heads" in flat:
        norms = {"q_norm": norm("q"), "k_norm": norm("k")}
        norms |= {"v_norm": Norm(RMS_NORM, None, None, 1e-2)} if flat.pop("norms_values", False) else {}
        core = Attention(inputs, output, **{"scale": flat["dim"] ** -0.5} | flat, **norms)
    else:
        core = (Mlp if "gated" in flat else PerLayerInput)(inputs, output, **flat)
    return HalfSpec(pre_norm, core, post_norm, residual_scale, residual_dropout, parallel, sum_norm, gain, clips)


def structured(shares_norm=False, **flat):
    """The specs, and the call's own inputs and options."""
    call = {key: flat.pop(key) for key in OF_A_CALL if key in flat}
    second = {key[len("next_") :]: flat.pop(key) for key in list(flat) if key.startswith("next_")}
    specs = [_spec(**flat), *([_spec(**second)] if second else [])]
    if shares_norm:
        specs[1] = specs[1]._replace(pre_norm=specs[0].pre_norm)
    return specs, call


def described(x, autocast=None, saves_casts=False, **flat):
    """The key of the binding, and its tensors."""
    specs, call = structured(**flat)
    dtype = autocast or flat.get("out_weight", flat.get("in0_weight")).dtype
    names = {key: key if isinstance(value, torch.Tensor) else value for key, value in call.items()}
    key, sources = describe_halves(specs, None, names, dtype, are_cast=False, saves_casts=saves_casts)
    sources = [s.tensor if isinstance(s, Frozen) else s for s in sources]
    return key, tuple([TORCH.draw_seed(x) if s is None else call[s] if isinstance(s, str) else s for s in sources])


def _results(y, heads):
    """y, then any k and v. With no output Linear: q, k, v and any gate."""
    return tuple(heads) if y is None else (y, *heads[1:3]) if heads else y


def ample_casts():
    casts = Casts()
    casts.most_bytes = math.inf
    return casts


def fused(x, autocast=None, casts=None, **flat):
    key, tensors = described(x, autocast, **flat)
    with torch.autocast(x.device.type, autocast, enabled=autocast is not None and autocast.itemsize == 2):
        y, state = bind(key)(x, tensors, None, False, casts)
    if state is None:
        return y
    core = next(spec.core for spec in structured(**flat)[0] if type(spec.core) in (Attention, LatentAttention))
    return tuple(core.split(state)) if y is None else (y, *core.cached(state))


# ---- Plain PyTorch. Dropout's masks are those of reference.SEED. ----

FUNCTIONS = {
    SILU: F.silu,
    GELU_TANH: partial(F.gelu, approximate="tanh"),
    GELU_ERF: F.gelu,
    RELU: F.relu,
    RELU_SQUARED: lambda x: F.relu(x) ** 2,
}


def _dropout(x, share, site):
    if not share:
        return x
    seed = (reference.SEED + site * 0x9E3779B97F4A7C15) % 2**64
    draws = reference.dropout_draws(seed, torch.Size((1, 1, x[..., 0].numel(), x.shape[-1])), x.device)
    return x * (draws.view(x.shape) >= torch.tensor(share).item()) / (1 - share)


def _norm(norm, x):
    if norm is None:
        return x
    if norm.kind == LAYER_NORM:
        return reference.layer_norm(x, norm.weight, norm.bias, norm.eps)
    y = reference.rms_norm(x, norm.weight, norm.eps, offset=norm.offset, cast_before_weight=norm.cast_before_weight)
    return y if norm.bias is None else y + norm.bias


def _clamp(x, low, high, share):
    """With the given share of the gradient on a bound, whatever this release of torch passes."""
    shares = (share * (x == low) + share * (x == high)).clamp(max=1) * (low <= high)
    slope = torch.where((x > low) & (x < high), 1, shares).to(x.dtype)
    return x.detach().clamp(low, high) + slope * (x - x.detach())


def _linears(linears, x, sites, clips=None):
    if clips:
        each = zip(linears, sites, clips, strict=False)
        return [_clamp(_linear(linear, _clamp(x, *c[:2], c.share), site), *c[2:]) for linear, site, c in each]
    in_fp8 = [linear.weight for linear in linears if linear.fp8]
    products = [*(fp8_recipe.products(x, in_fp8) if in_fp8 else ()), *[None] * len(linears)]
    return [_linear(linear, x, site, y) for linear, site, y in zip(linears, sites, products, strict=False)]


def _linear(linear, x, site, y=None):
    """As PEFT has it. y is the weight's product, if that is in FP8."""
    if y is None:
        y = F.linear(x, linear.weight.data.T if linear.weight.transposed else linear.weight.data, linear.bias)
    elif linear.bias is not None:
        y = y + linear.bias.to(y.dtype)
    if linear.lora is None:
        return y
    a, b, scale, dropout = linear.lora
    return (y + F.linear(F.linear(_dropout(x.to(a.dtype), dropout, site), a), b) * scale).to(y.dtype)


def _mlp(core, projected, call):
    gate, up = projected.chunk(2, -1) if core.gated else (projected, 1)
    return _dropout(FUNCTIONS[core.function](gate) * up, core.dropout, CORE_SITE), []


def _heads(core, projected, call):
    """q, k, v and any gate, as attention reads them."""
    x, heads, kv_heads = projected.unflatten(-1, (-1, core.dim)), core.heads, core.kv_heads
    if core.order == QKV_BY_HEAD:
        q, k, v, gate = x[:, :, 0::3], x[:, :, 1::3], x[:, :, 2::3], None
    elif core.order == GATE_BY_HEAD:
        paired, k, v = x.split((2 * heads, kv_heads, kv_heads), 2)
        q, gate = paired[:, :, 0::2], paired[:, :, 1::2]
    elif core.order == V_FROM_K:
        q, k, v, gate = x[:, :, :heads], x[:, :, heads:], x[:, :, heads:], None
    elif core.order == BORROWED:
        q, k, v, gate = x, x[:, :, :0], call["values"], None
    else:
        q, k, v, gate = x.split((heads, kv_heads, kv_heads, heads * core.gated), 2)
    if core.clamp:
        q, k, v = (_clamp(each, -core.clamp, core.clamp, core.clamp_share) for each in (q, k, v))
    if core.q_norm and len(core.q_norm.weight) > core.dim:
        q, k = _norm(core.q_norm, q.flatten(2)).view(q.shape), _norm(core.k_norm, k.flatten(2)).view(k.shape)
    else:
        q, k = _norm(core.q_norm, q), _norm(core.k_norm, k)
    if "cos" in call:
        q, k = reference.rope(q, k, call["cos"], call["sin"], interleaved=core.interleaved, axial=core.axial)
    if "query_scales" in call:
        q = q * call["query_scales"][..., None, None]
    k, v = call.get("keys", k), _norm(core.v_norm, v).to(v.dtype)
    return [q.to(v.dtype), k.to(v.dtype), v, *[gate] * core.gated]


def _attention(core, projected, call):
    if projected is None:
        attended, gate, heads = call["attended"], call.get("gate"), []
    else:
        heads = _heads(core, projected, call)
        if core.output is None:
            return None, heads
        options = {name: getattr(core, name) for name in ("scale", "softcap", "sinks", "dropout")}
        attended = reference.attention(*heads[:3], **options, **{key: call[key] for key in MASKS if key in call})
        attended, gate = attended.flatten(2), heads[-1].flatten(2)
    return attended * gate.sigmoid() if core.gated else attended, heads if call.get("returns_state") else []


def _latent_attention(core, projected, call):
    q, latent, shared = projected.split(
        [projected.size(2) - core.rank - core.shared_dim, core.rank, core.shared_dim], 2
    )
    q = _linear(core.q_up, _norm(core.q_norm, q), UPS["q_up"]) if core.q_up else q
    latent, own = _norm(core.kv_norm, latent).to(q.dtype), core.dim - core.shared_dim
    q, expanded = (x.unflatten(2, (core.heads, -1)) for x in (q, _linear(core.kv_up, latent, UPS["kv_up"])))
    rotated = q[..., own:], shared[:, :, None]
    if "cos" in call:
        rotated = [
            x.to(q.dtype) for x in reference.rope(*rotated, call["cos"], call["sin"], interleaved=core.interleaved)
        ]
    q = torch.cat((q[..., :own], rotated[0]), 3)
    k = torch.cat((expanded[..., :own], rotated[1].expand(-1, -1, core.heads, -1)), 3)
    if "query_scales" in call:
        q = (q * call["query_scales"][..., None, None]).to(q.dtype)
    options = {"scale": core.scale, "dropout": core.dropout} | {key: call[key] for key in MASKS if key in call}
    attended = reference.attention(q, k, expanded[..., own:], **options).flatten(2)
    return attended, [q, latent[:, :, None], rotated[1]] if call.get("returns_state") else []


def _per_layer_input(core, projected, call):
    return FUNCTIONS[core.function](projected) * call["per_layer_input"], []


def _delta_net(core, projected, call):
    if "token_scales" in call:
        projected = (projected * call["token_scales"][..., None]).to(projected.dtype)
    (q, k, v, z, b, a), restarts = core.split(projected), call.get("restarts")
    mixed, _ = reference.causal_conv1d(
        torch.cat((q, k, v), 2), core.conv_weight[:, 0], activation="silu", restarts=restarts
    )
    q, k, v = mixed.split([x.size(2) for x in (q, k, v)], 2)
    heads = (x.unflatten(2, (-1, dim)) for x, dim in ((q, core.key_dim), (k, core.key_dim), (v, core.value_dim)))
    gates = {"A_log": core.A_log, "dt_bias": core.dt_bias, "allow_neg_eigval": core.beta_limit == 2}
    in_kernel = {"use_qk_l2norm_in_kernel": True, "use_beta_sigmoid_in_kernel": True}
    out, _ = reference.chunk_gated_delta_rule(*heads, a, b, **gates, **in_kernel, restarts=restarts)
    return (_norm(core.norm, out).flatten(2) * F.silu(z)).to(z.dtype), []


_CORES = {Mlp: _mlp, Attention: _attention, DeltaNet: _delta_net}
_CORES |= {LatentAttention: _latent_attention, PerLayerInput: _per_layer_input}


def plain(x, autocast=None, packed=(), next_packed=(), **flat):
    (specs, call), stream, heads = structured(**flat), x, []
    with torch.autocast(x.device.type, autocast, enabled=autocast is not None and autocast.itemsize == 2):
        for pre_norm, core, post_norm, scale, dropout, parallel, sum_norm, gain, clips in specs:
            x = x if parallel else stream
            normed = _norm(pre_norm, x)
            parts = _linears(core.inputs, normed, INPUT_SITES, clips)
            result, own = _CORES[type(core)](core, torch.cat(parts, -1) if parts else None, call)
            heads += own
            if result is None:
                return _results(None, heads)
            branch = _norm(post_norm, *_linears([core.output], result, [OUTPUT_SITE], clips and clips[-1:]))
            stream = (stream + scale * _dropout(branch, dropout, RESIDUAL_SITE)).to(x.dtype)
            stream = _norm(sum_norm, stream).to(x.dtype) * (gain.tensor if gain else 1)
    return _results(stream, heads)

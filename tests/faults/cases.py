"""For each operation, a function that draws a call at random, makes it, and compares the result with a reference."""

import math
import random
from functools import partial
from unittest import mock

import torch
import torch.nn.functional as F
from ops import (
    halves,
    packing,
    test_clamped_swiglu,
    test_decoder,
    test_embedding,
    test_head_forms,
    test_packed,
    test_rope_tables,
    test_sample,
)
from ops.examples import divergence_noise, head_noise, mixture
from ops.harness import assert_accurate, check, evaluate, guarded_memory, labels, randn
from quantization import test_int8_kernels, test_kernels
from torch.utils._pytree import tree_map

from fusedlm import _C
from fusedlm._blocks.cores.attention import GATE_BY_HEAD, QKV_BY_HEAD, SIDE_BY_SIDE
from fusedlm._ops import lm_head as _head
from fusedlm._ops.activation import GELU_ERF, GELU_TANH, SILU
from fusedlm._ops.clamped_swiglu import ClampOptions, clamped_swiglu
from fusedlm._ops.torch_library import TORCH

from .layouts import placed

FLOATS = torch.float32, torch.bfloat16, torch.float16
INTEGERS = torch.int32, torch.int64
CASES = {}


def layer_dtype(device):
    return torch.float32 if device.type == "cpu" else torch.bfloat16


class Dice(random.Random):
    """Everything about one call. A `rich` one is small and contiguous, and has most of the optional tensors."""

    def __init__(self, seed, device, rich=False):
        super().__init__(seed)
        torch.manual_seed(seed)
        self.device, self.rich, self.dtype = device, rich, FLOATS[seed % len(FLOATS)]

    def __new__(cls, *_, **__):  # before Python 3.11, Random's takes one argument
        return super().__new__(cls)

    def coin(self):
        return self.random() < 0.5

    def option(self):
        return self.random() < (0.85 if self.rich else 0.4)

    def options(self, **values):
        return {name: value for name, value in values.items() if self.option()}

    def size(self, most, least=1):
        """Half of them lie beside a power of two, where vectors and tiles end."""
        if self.rich:
            return max(least, min(most, self.randint(2, 9)))
        edge = 2 ** self.randint(0, most.bit_length()) + self.randint(-1, 1)
        return max(least, min(most, edge if self.coin() else self.randint(least, most)))

    def leading(self, most, least=1):
        return *(self.randint(1, 3) for _ in range(self.randint(0, 2))), self.size(most, least)

    def floats(self, *shape, dtype=None, **moments):
        return randn(*shape, on=self.device, dtype=dtype or self.dtype, **moments)

    def mask(self, *shape):
        return (torch.rand(shape) < self.choice((0.3, 0.8, 1.0))).to(self.device)

    def moved(self, tensor):
        """An equal tensor, with any strides and offset."""
        if self.rich or not torch.is_tensor(tensor):
            return tensor
        dims = range(tensor.ndim)
        order = self.sample(dims, len(dims)) if self.random() < 0.15 else None
        gaps = {dim: self.choice((1, 3, 8, 16)) for dim in dims if self.random() < 0.25}
        return placed(tensor, self.choice((0, 0, 1, 3, 8)), order, gaps)

    def laid_out(self, tensor):
        """`moved`, and now and then with a stride of zero, which changes its values."""
        tensor = self.moved(tensor)
        floats = not self.rich and torch.is_tensor(tensor) and tensor.is_floating_point()
        if floats and tensor.ndim > 1 and tensor.numel() and self.random() < 0.08:
            return tensor.narrow(self.randrange(tensor.ndim - 1), 0, 1).expand(tensor.shape)
        return tensor

    def needs_16_bits_on_cuda(self):
        if self.device.type == "cuda" and self.dtype == torch.float32:
            self.dtype = self.choice(FLOATS[1:])

    def check(self, name, arguments, noise=None, **settings):
        """In a tensor of a few elements, plain PyTorch's error may be zero by luck, and terms of size 1 may cancel."""
        arguments = {key: self.laid_out(value) for key, value in arguments.items()}
        floats = [key for key, value in arguments.items() if torch.is_tensor(value) and value.is_floating_point()]
        luck = max(2e-5, *(4 * torch.finfo(arguments[key].dtype).eps for key in floats))
        luck = max(luck, 4 * torch.finfo(arguments.get("autocast", torch.float32)).eps)
        keys = "out0", "out1", "out2", "out3", *(f"d{key}" for key in floats)
        frozen = [key for key in floats[1:] if not (self.rich or self.random() < 0.75)]

        def upstream(output):
            return self.laid_out(self.floats(*output.shape, dtype=output.dtype))

        noise = {key: luck + (noise or {}).get(key, 0.0) for key in keys}
        check(name, frozen=(*halves.TABLES, *frozen), upstream=upstream, noise=noise, **settings, **arguments)


def case(*kernels):
    """Registers a case, with the functions of the extension that it reaches."""

    def register(function):
        function.kernels = kernels
        CASES[function.__name__] = function
        return function

    return register


def both(name):
    return f"{name}_forward", f"{name}_backward"


@case(*both("norm"))
def norm(dice):
    shape = *dice.leading(40, 0), dice.size(1100, 3)
    affine = partial(dice.floats, shape[-1], dtype=dice.choice(FLOATS), mean=0.5)
    arguments = {"x": dice.floats(*shape), "weight": affine() if dice.option() else None, "eps": 0.05}
    arguments |= dice.options(residual=dice.floats(*shape), out_dtype=torch.float32)
    if dice.rich or dice.coin():
        dice.check("layer_norm", arguments | {"bias": affine() if dice.option() else None})
    else:
        dice.check("rms_norm", arguments | dice.options(offset=1.0, cast_before_weight=dice.coin()))


@case("rope")
def rope(dice):
    batch, seq, dim = dice.size(3), dice.size(40, 0), dice.size(140, 2)
    table = *dice.choice(((), (1,), (batch,))), seq, 2 * dice.choice((dim // 2, dice.size(dim // 2)))
    dtype = dice.choice((dice.dtype, torch.float32))
    heads = {name: dice.floats(batch, seq, dice.size(5), dim) for name in "qk"}
    tables = {name: dice.floats(*table, dtype=dtype, std=0.5) for name in ("cos", "sin")}
    dice.check("rope", heads | tables | {"interleaved": dice.coin()})


@case("rope_tables")
def rope_tables(dice):
    positions = torch.randint(-9, 10**6, (dice.size(3), dice.size(70, 0)), dtype=dice.choice(INTEGERS))
    frequencies = dice.moved(dice.floats(dice.size(140), dtype=dice.choice(FLOATS)))
    test_rope_tables.check(frequencies, dice.moved(positions.to(dice.device)), dice.uniform(0.5, 2), dice.dtype)


@case(*both("activation"))
def activation(dice):
    shape, approximate = (*dice.leading(40, 0), dice.size(600)), {"approximate": dice.choice(("none", "tanh"))}
    gated = {"gate": dice.floats(*shape), "up": dice.floats(*shape)}
    forms = ("swiglu", gated), ("geglu", gated | approximate), ("gelu", {"x": gated["gate"]} | approximate)
    dice.check(*dice.choice(forms))


@case(*both("clamped_swiglu"))
def clamped(dice):
    options = ClampOptions(dice.choice((0.5, 2.0)), dice.uniform(0.5, 2), dice.random(), dice.coin(), dice.coin())
    arguments = {"x": dice.floats(*dice.leading(40, 0), 2 * dice.size(300)), "options": options}
    dice.check("clamped_swiglu", arguments, through=clamped_swiglu, against=test_clamped_swiglu.plain)


@case("embedding_backward")
def embedding(dice):
    rows, vocab, width = dice.leading(70, 0), dice.size(30), dice.size(600)
    ids = dice.laid_out(torch.randint(-1, vocab + 1, rows, dtype=dice.choice(INTEGERS)).to(dice.device))
    dweight, dy = dice.floats(vocab, width, dtype=dice.choice(FLOATS)), dice.laid_out(dice.floats(*rows, width))
    test_embedding.check(dweight, dy, ids, dice.randint(-1, vocab - 1))


@case("expand_weight")
def expansion(dice):
    kind = "nf4" if dice.rich else dice.choice(list(packing.KINDS))
    weight = packing.KINDS[kind](dice.size(140), dice.size(300), dice.device)
    test_packed.check_expansion(
        weight._replace(data=dice.moved(weight.data)) if kind[:3] != "fp8" else weight, dice.dtype
    )


def boundaries(dice, count, length):
    """Some sequences are empty, and the last may end early."""
    inner = sorted(dice.randint(0, length) for _ in range(count - 1))
    last = length if dice.random() < 0.8 else dice.randint(max(inner, default=0), length)
    return torch.tensor([0, *inner, last], dtype=dice.choice(INTEGERS), device=dice.device)


def attention_options(dice, batch, q_len, k_len, heads):
    firsts = torch.randint(-3, k_len // 2 + 1, (dice.choice((1, batch)), q_len))
    key_range = torch.stack((firsts, firsts + torch.randint(-1, k_len + 9, firsts.shape)), -1)
    options = {"causal": dice.coin()} | dice.options(
        key_mask=dice.mask(batch, k_len),
        key_range=key_range.to(dice.device, torch.int32),
        window=dice.size(k_len + 2),
        softcap=4.0,
        sinks=dice.floats(heads),
        dropout=0.2,
    )
    if batch == 1 and dice.option():
        count = dice.randint(1, 5)
        options["cu_seqlens"] = boundaries(dice, count, q_len)
        if q_len != k_len or dice.coin():
            options["cu_seqlens_k"] = boundaries(dice, count, k_len)
    return options


@case(*both("attention"))
def attention(dice):
    dice.needs_16_bits_on_cuda()
    batch, q_len, kv_heads, dim = dice.choice((1, 1, 2, 3)), dice.size(150), dice.size(3), 8 * dice.size(32)
    k_len, heads = q_len if dice.coin() else dice.size(200), kv_heads * dice.size(3)
    tensors = {"q": dice.floats(batch, q_len, heads, dim)}
    tensors |= {name: dice.floats(batch, k_len, kv_heads, dim) for name in "kv"}
    dice.check("attention", tensors | attention_options(dice, batch, q_len, k_len, heads))


def sequence_options(dice, batch, length):
    """And how many sequences they make."""
    restarts = (torch.rand(batch, length) < dice.choice((0.03, 0.5))).to(dice.device)
    options = dice.options(restarts=restarts, output_final_state=True)
    if batch > 1 or not dice.option():
        return options, batch
    count = dice.randint(1, 5)
    options["cu_seqlens"] = boundaries(dice, count, length)
    options["cu_seqlens"][-1] = length
    return options, count


@case(*both("conv"))
def causal_conv1d(dice):
    batch, length, channels, taps = dice.choice((1, 1, 3)), dice.size(70), dice.size(600), dice.randint(1, 4)
    options, count = sequence_options(dice, batch, length)
    other = partial(dice.floats, dtype=dice.choice(FLOATS))
    options |= dice.options(bias=other(channels), initial_state=other(count, channels, taps), activation="silu")
    dice.check("causal_conv1d", {"x": dice.floats(batch, length, channels), "weight": other(channels, taps)} | options)


@case(*both("delta_rule"))
def chunk_gated_delta_rule(dice):
    batch, length, key_heads = dice.choice((1, 1, 3)), dice.size(80), dice.size(3)
    heads, key_dim, value_dim = key_heads * dice.size(3), dice.size(40, 2), dice.size(40)
    options, count = sequence_options(dice, batch, length)
    gate = partial(dice.floats, dtype=dice.choice(FLOATS))
    tensors = {name: dice.floats(batch, length, key_heads, key_dim, std=0.5 * key_dim**-0.5) for name in "qk"}
    tensors |= {"v": dice.floats(batch, length, heads, value_dim, std=0.5)}
    tensors |= {"g": -gate(batch, length, heads).abs(), "beta": gate(batch, length, heads).sigmoid()}
    state = dice.floats(count, heads, key_dim, value_dim, dtype=torch.float32, std=0.5)
    options |= dice.options(initial_state=state, use_qk_l2norm_in_kernel=True, use_beta_sigmoid_in_kernel=True)
    if dice.option():
        options |= {"A_log": gate(heads)} | dice.options(dt_bias=gate(heads))
    dice.check("chunk_gated_delta_rule", tensors | options)


@case(*both("experts"))
def experts(dice):
    dice.needs_16_bits_on_cuda()
    width, inner = (dice.size(140) if dice.device.type == "cpu" else 8 * dice.size(17) for _ in range(2))
    count, options = dice.size(20), dice.options(biased=True, transposed=True, gated=False)
    arguments = mixture(dice.device, dice.dtype, dice.size(70), count, dice.randint(1, count), width, inner, **options)
    indices = torch.randint_like(arguments["indices"], count + dice.coin(), dtype=dice.choice(INTEGERS))
    dice.check("experts", arguments | {"indices": indices, "weights": arguments["weights"].to(dice.choice(FLOATS))})


def half_options(dice, head_norms=False, whole_norms=False):
    form = dice.choice((halves.LLAMA, halves.GEMMA, *[halves.GPT2] * (whole_norms or not head_norms)))
    pre_norm = ["norm"] * (dice.rich or dice.random() < 0.8)
    return dice.options(residual_scale=0.6) | {
        "form": form,
        "norms": (*pre_norm, *["post_norm"] * dice.option(), *["q", "k"] * head_norms),
        "biases": [name for name in halves.LINEARS if dice.option()],
        "ranks": dice.options(**{name: dice.size(20) for name in halves.LINEARS}) if dice.option() else None,
        "transposed": dice.random() < 0.25,
    }


def dropouts(dice):
    return dice.options(residual_dropout=0.2, lora_dropout=dice.options(**dict.fromkeys(halves.LINEARS, 0.2)))


def maybe_autocast(dice):
    if dice.dtype == torch.float32 or not dice.option():
        return {}
    dice.dtype, autocast = torch.float32, dice.dtype
    return {"autocast": autocast}


def check_halves(dice, arguments):
    dice.check("halves", arguments, through=halves.fused, against=halves.plain)


def check_half(dice, make, **options):
    options |= dropouts(dice) | maybe_autocast(dice)
    check_halves(dice, halves.off_the_kinks(make(dice.device, dice.dtype, **options)))


def mlp_options(dice):
    parts, gated = dice.choice((((1, 1), True), ((2,), True), ((1,), False)))
    function = dice.choice(list(halves.FUNCTIONS))
    return {"inner": dice.size(140, 4), "parts": parts, "gated": gated, "function": function} | half_options(dice)


@case(*both("halves"))
def delta_net_half(dice):
    (batch, length, _), key_heads = (shape := (dice.size(3), dice.size(70), dice.size(70, 8))), dice.size(3)
    options = {"key_heads": key_heads, "heads": key_heads * dice.size(2), "key_dim": dice.size(20, 4)}
    options |= {"value_dim": dice.size(20, 4), "taps": dice.randint(2, 4), "inputs": dice.choice((2, 4, 6))}
    options |= dice.options(restarts=~dice.mask(batch, length), token_scales=dice.mask(batch, length).float())
    options |= half_options(dice) | {"form": dice.choice((halves.LLAMA, halves.GEMMA)), "biases": ["out"]}
    check_half(dice, halves.delta_net, shape=shape, **options)


@case(*both("halves"))
def mlp_half(dice):
    shape = dice.size(6), dice.size(70), dice.size(140, 8)
    check_half(dice, halves.mlp, shape=shape, **mlp_options(dice), **dice.options(dropout=0.2))


@case(*both("halves"))
def mlp_half_with_kept_casts(dice):
    """The reference is the same half, cast afresh. A GPU that has no FP8 runs both without."""
    has_fp8 = dice.device.type == "cpu" or torch.cuda.get_device_capability() >= (8, 9)
    shape, inner = (dice.size(3), dice.size(70), 16 * dice.size(2 if dice.rich else 12)), 16 * dice.size(12)
    options = mlp_options(dice) | {"shape": shape, "inner": inner} | maybe_autocast(dice)
    arguments = halves.mlp(dice.device, dice.dtype, **options) | {"fp8": halves.LINEARS if has_fp8 else ()}
    upstream, casts = [dice.floats(*shape, dtype=arguments["x"].dtype)], halves.ample_casts()
    with guarded_memory():
        found = [evaluate(halves.fused, arguments | {"casts": each}, upstream) for each in (casts, casts, None)]
    torch.testing.assert_close(found[:2], found[2:] * 2, rtol=0, atol=0)


def head_options(dice, has_output=True):
    kv_heads, dim = dice.size(2), 8 * dice.size(2 if dice.rich else 16)
    order = SIDE_BY_SIDE if dice.rich else dice.choice((SIDE_BY_SIDE, SIDE_BY_SIDE, QKV_BY_HEAD, GATE_BY_HEAD))
    sizes = {"heads": kv_heads * (1 if order == QKV_BY_HEAD else dice.size(3)), "kv_heads": kv_heads, "dim": dim}
    rotary = dice.choice((dim, 2 * dice.size(dim // 2))) if dice.rich or dice.random() < 0.8 else 0
    options = sizes | {"order": order, "fused": dice.coin(), "rotary": rotary, "interleaved": dice.coin()}
    if order != SIDE_BY_SIDE:
        head_norms = order == GATE_BY_HEAD and has_output and sizes["heads"] > 1 and dice.coin()
        return options | {"gated": order == GATE_BY_HEAD} | half_options(dice, head_norms)
    options |= {"gated": dice.option(), "scales_queries": dice.option(), "whole_norms": dice.coin()}
    if rotary and dice.random() < 0.25:
        options["clamp"] = halves.LIMIT
    return options | half_options(dice, dice.option(), options["whole_norms"])


def attention_half_options(dice, batch, seq):
    options = head_options(dice)
    options |= attention_options(dice, batch, seq, seq, options["heads"]) | dice.options(returns_state=True)
    options.pop("cu_seqlens_k", None)
    return options


@case(*both("halves"))
def attention_half(dice):
    dice.needs_16_bits_on_cuda()
    shape = dice.choice((1, 1, 2, 3)), dice.size(100), dice.size(140, 8)
    check_half(dice, halves.attention, shape=shape, **attention_half_options(dice, *shape[:2]))


@case(*both("halves"))
def attention_part(dice):
    dice.needs_16_bits_on_cuda()
    shape, options = (dice.size(3), dice.size(100), dice.size(140, 8)), head_options(dice, has_output=False)
    part = "after" if dice.coin() else "before"
    options["norms"] = [name for name in options["norms"] if (name == "post_norm") == (part == "after")]
    if part == "after":
        options.pop("clamp", None)
    check_half(dice, halves.attention, shape=shape, part=part, **options)


@case(*both("halves"))
def two_halves(dice):
    """No clamp or ReLU: what one half makes cannot be kept off a kink, and a square magnifies its rounding."""
    dice.needs_16_bits_on_cuda()
    shape = dice.choice((1, 2)), dice.size(50), dice.size(70, 8)
    options = [attention_half_options(dice, *shape[:2]) | {"clamp": 0.0}, mlp_options(dice)]
    options[1]["function"] = dice.choice((SILU, GELU_TANH, GELU_ERF))
    shared = {"shape": shape} | maybe_autocast(dice)
    made = [
        make(dice.device, dice.dtype, **own | shared | dropouts(dice) | ({"ranks": None} if dice.rich else {}))
        for make, own in zip((halves.attention, halves.mlp), options, strict=True)
    ]
    check_halves(dice, halves.both(*dice.sample(made, 2), parallel=dice.coin(), shares_norm=dice.coin()))


def loss_arguments(dice, rows, vocab):
    target = labels(*rows, vocab=vocab, on=dice.device).to(dice.choice(INTEGERS))
    target.view(-1)[0] = vocab - 1  # the mean of no rows is NaN
    return {"target": target} | dice.options(softcap=5.0, logit_scale=0.7)


def reduction_options(dice):
    return {"reduction": dice.choice(("none", "sum", "mean"))} | dice.options(label_smoothing=0.1, z_loss=0.01)


@case(*both("cross_entropy"))
def cross_entropy(dice):
    rows, vocab = dice.leading(30), dice.size(2100)
    arguments = {"logits": dice.floats(*rows, vocab, std=2)} | loss_arguments(dice, rows, vocab)
    dice.check("cross_entropy", arguments | reduction_options(dice))


def forced_plan(dice):
    plan = dice.choice((_head.Plan.KEEP, _head.Plan.ACCUMULATE, _head.Plan.RECOMPUTE))
    chunk_bytes = dice.choice((1, 5000, 1 << 20))

    def forced(needs, hidden, vocab, by_row, *_):
        return plan if needs and not by_row else _head.Plan.RECOMPUTE, chunk_bytes

    return mock.patch.object(_head, "choose_plan", forced)


@case(*both("head"))
def head(dice):
    rows, vocab, width = dice.leading(70), dice.size(300), dice.size(70)
    arguments = {"hidden": dice.floats(*rows, width), "weight": dice.floats(vocab, width, std=width**-0.5)}
    arguments |= dice.options(bias=dice.floats(vocab)) | loss_arguments(dice, rows, vocab)
    with forced_plan(dice):
        if dice.random() < 0.25:
            dice.check("linear_logprobs", arguments | {"temperature": 0.8})
        else:
            arguments |= reduction_options(dice)
            dice.check("linear_cross_entropy", arguments, head_noise(**arguments))


@case(*both("head"))
def packed_head_with_adapter(dice):
    rows, vocab, width = dice.leading(70), dice.size(600), dice.size(70)
    arguments = {"hidden": dice.floats(*rows, width), "weight": dice.floats(vocab, width)}
    arguments["bias"] = dice.floats(vocab) if dice.option() else None
    arguments["target"] = labels(*rows, vocab=vocab, on=dice.device, ignored=0)
    arguments = test_head_forms.with_lora(arguments, dice.size(20))
    kind = "nf4" if dice.rich else dice.choice(list(packing.KINDS))
    arguments, functions = test_head_forms.form(arguments, kind)
    with forced_plan(dice):
        dice.check("linear_cross_entropy", arguments, head_noise(**arguments), **functions)


@case(*both("divergence"))
def divergence(dice):
    rows, vocab, arguments = dice.leading(70), dice.size(300), {}
    for prefix in ("", "teacher_"):
        width = dice.size(70)
        head = {"hidden": dice.floats(*rows, width), "weight": dice.floats(vocab, width, std=width**-0.5)}
        head |= dice.options(bias=dice.floats(vocab), softcap=5.0, logit_scale=0.7)
        arguments |= {prefix + name: value for name, value in head.items()}
    mask = dice.mask(*rows)
    mask.view(-1)[0] = True  # the mean of no rows is NaN
    arguments |= {"beta": dice.choice((0, 0.3, 1)), "reduction": dice.choice(("none", "sum", "mean"))}
    arguments |= dice.options(
        mask=mask, return_entropy=True, float32_logits=True, memory_budget=dice.choice((1, 50_000))
    )
    dice.check("linear_divergence", arguments, divergence_noise(**arguments))


@case("sample")
def sample(dice):
    shape = dice.size(5), dice.size(2100)
    products = dice.laid_out(dice.floats(*shape, std=2))
    noise = dice.laid_out(torch.empty(shape).exponential_().to(dice.device)) if dice.option() else None
    filters = {"top_k": 0, "top_p": 1.0, "min_p": 0.0}
    filters |= dice.options(top_k=dice.size(shape[1] + 1), top_p=dice.random(), min_p=dice.random())
    marks = torch.zeros(shape, dtype=torch.uint8, device=dice.device)
    state, logits, scores = test_sample.sample(products, noise, marks, **filters)

    surely, maybe = (test_sample.kept_by_filters(products, *filters.values(), slack) for slack in (-2e-5, 2e-5))
    kept = scores.isfinite()
    assert torch.equal(logits, products.float()) and torch.equal(scores, logits.masked_fill(~kept, -math.inf))
    assert (kept | ~surely).all() and (maybe | ~kept).all()
    assert torch.equal(state[0], (scores if noise is None else scores - noise.log()).argmax(1))
    assert torch.equal(marks, F.one_hot(state[0], shape[1]).to(torch.uint8))


@case("draw_noise")
def draw_noise(dice):
    keys, offset = torch.randint(2**62, (dice.size(5),)).to(dice.device), dice.size(1000)
    with guarded_memory():
        noise, last = (TORCH.empty(keys, (rows, 1 + offset), torch.float32) for rows in (len(keys), 1))
        TORCH.launch(_C.draw_noise, noise=noise, keys=keys, offset=offset)
        TORCH.launch(_C.draw_noise, noise=last, keys=keys[-1:] + offset)
    assert torch.equal(noise[-1:], last) and ((noise > 0) & (noise < 30)).all()


@case("decoder_begin", "decoder_add", "decoder_step")
def decoder(dice):
    dice.needs_16_bits_on_cuda()
    batch, steps, width, vocab = dice.size(10), 2 if dice.rich else dice.size(6), dice.size(140, 8), dice.size(300)
    heads, shape = head_options(dice), (batch, steps, width)
    masks = dice.options(key_mask=dice.mask(batch, steps), window=dice.size(steps), softcap=4.0, has_sinks=True)
    first = halves.attention(dice.device, dice.dtype, shape=shape, **heads, **masks)
    second = halves.mlp(dice.device, dice.dtype, shape=shape, **mlp_options(dice))
    ends = test_decoder.draw_ends(dice.device, dice.dtype, width, vocab)
    ends |= dice.options(bias=dice.floats(vocab), positions=dice.floats(batch, steps, 1, width))
    first, second, ends = ({key: dice.laid_out(t) for key, t in each.items()} for each in (first, second, ends))
    together = halves.both(first, second, parallel=dice.coin())
    test_decoder.check_steps([together] if dice.coin() else [first, second], ends)


@case(*both("fake_quantize"))
def fake_quantize(dice):
    shape = *dice.leading(40, 0), dice.size(600)
    x, dy = (dice.laid_out(dice.floats(*shape, std=3)) for _ in range(2))
    amax = dice.laid_out((2 + torch.rand(shape[:-1] if dice.coin() else ())).to(dice.device))
    with guarded_memory():
        y, dx = TORCH.empty_like(x), TORCH.empty_like(x)
        TORCH.launch(_C.fake_quantize_forward, x=x, amax=amax, y=y)
        TORCH.launch(_C.fake_quantize_backward, dy=dy, x=x, amax=amax, dx=dx)
    assert test_kernels.same_bits(y, test_kernels.through_int8(x, amax))
    assert torch.equal(dx, torch.where(x.float().abs() <= amax[..., None], dy, 0))


@case("absolute_max", "histogram")
def calibration(dice):
    rows, width, bins, per_row = dice.leading(40), dice.size(600), dice.size(2100), dice.coin()
    x = dice.laid_out(dice.floats(*rows, width, std=3))
    mask = dice.laid_out(dice.mask(*rows, dice.choice((1, width)))) if dice.option() else None
    with guarded_memory():
        amax = TORCH.empty(x, rows if per_row else (), torch.float32)
        counts = TORCH.empty(x, (bins,), torch.int64).fill_(1)
        TORCH.launch(_C.absolute_max, x=x, mask=mask, amax=amax)
        TORCH.launch(_C.histogram, x=x, mask=mask, bin_width=1 / 64, counts=counts)
    kept = torch.ones_like(x, dtype=torch.bool) if mask is None else mask.expand(x.shape)
    sizes = x.float().abs() * kept
    assert torch.equal(amax, sizes.amax(-1) if per_row else sizes.amax())
    assert torch.equal(counts - 1, (sizes[kept] * 64).long().clamp(max=bins - 1).bincount(minlength=bins))


@case("int8_linear")
def int8_linear(dice):
    rows, outputs, inputs = dice.leading(70, 0), dice.size(140), dice.size(300)
    x, weight = torch.randint(-128, 128, (*rows, inputs)), torch.randint(-128, 128, (outputs, inputs))
    steps, bias = 2.0 ** torch.randint(-12, -8, (outputs,)), torch.randint(-9, 9, (outputs,)) * dice.option()
    linear = test_int8_kernels.int8(weight, bias.to(dice.choice(FLOATS)) if bias.any() else None, steps, 0.25)
    arguments = test_int8_kernels.moved({"x": (x / 4).to(dice.dtype), "linear": linear}, dice.device)
    with guarded_memory():
        y = TORCH.empty(arguments["x"], (*rows, outputs), dice.dtype)
        TORCH.launch(_C.int8_linear, **tree_map(dice.moved, arguments), y=y)
    assert torch.equal(y.cpu(), ((x.double() @ weight.double().T) * steps / 4 + bias).float().to(dice.dtype))


@case("encoder_layer")
def encoder(dice):
    dice.needs_16_bits_on_cuda()
    batch, seq, heads = dice.size(4), dice.size(70), dice.size(3)
    width, kinds = 8 * heads * dice.size(2 if dice.rich else 9), dice.choices("fij", k=6) if dice.option() else "f" * 6
    layer = test_int8_kernels.Layer(kinds, width, dice.size(140), heads, dice.choice(("silu", "tanh", "erf")))
    x, real = dice.laid_out(dice.floats(batch, seq, width)), dice.mask(batch, seq)
    real[:, 0] = True
    masks = test_int8_kernels.packed(real) if dice.coin() else {"key_mask": real}
    arguments = test_int8_kernels.moved(layer.arguments(x, masks), dice.device, dice.dtype)
    with guarded_memory():
        y = TORCH.empty_like(x)
        TORCH.launch(_C.encoder_layer, **tree_map(dice.moved, arguments) | {"x": x}, y=y)
    exact, plain = layer.simulate(x.float(), real)[real], layer.simulate(x, real)[real]
    tipped = 0.0 if set(kinds) == {"f"} else 0.05  # a last bit may tip a value to the next level
    assert y.isfinite().all()
    assert_accurate("y", y[real], plain, exact.double(), max(2e-5, 4 * torch.finfo(dice.dtype).eps) + tipped)

"""The Experts core: routers, shared MLPs, LoRA and packed stacks, inside a half's norms and tail."""

import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F

from fusedlm._blocks.cores.mlp import Mlp
from fusedlm._blocks.experts import AUTOCAST, Experts, Mixture, Routing
from fusedlm._blocks.halves import Frozen, bind, describe_halves
from fusedlm._blocks.spec import RMS_NORM, HalfSpec, Linear, Lora, Norm, Weight
from fusedlm._fallback import Unsupported
from fusedlm._ops.activation import SILU
from fusedlm._ops.experts import Gate

from . import halves, packing, reference
from .harness import check, misaligned, randn

DEEPSEEK = Routing(True, None, 4, 2, 2, True, 1e-20, 2.5, is_wide=True)
ROUTINGS = {
    "olmoe": Routing(),
    "mixtral": Routing(normalises=True),
    "deepseek_v2": Routing(groups=4, kept_groups=2, scale=16.0, is_wide=True),
    "deepseek_v3": DEEPSEEK,
    "lfm2": Routing(True, normalises=True, eps=0.3),
    "sigmoid": Routing(True),
}
SCALE = 1.5  # of every adapter


def _spec(flat):
    def linear(name):
        if f"{name}_weight" not in flat:
            return None
        weight = Weight(flat[f"{name}_weight"], transposed=name in ("up", "down") and flat.get("transposed", False))
        lora = Lora(flat[f"{name}_a"], flat[f"{name}_b"], SCALE) if f"{name}_a" in flat else None
        return Linear(flat.get("packed", {}).get(name, weight), flat.get(f"{name}_bias"), lora)

    def norm(name):
        return Norm(RMS_NORM, flat[name], None, 1e-3, 0.0, True) if name in flat else None

    mixture = Mixture(len(flat["up_weight"]), linear("up"), linear("down"), Gate(SILU, True))
    shared = linear("shared_out") and Mlp((linear("shared_in"),), linear("shared_out"), SILU, True)
    routing = flat.get("routing") and flat["routing"]._replace(choice_bias=flat.get("choice_bias"))
    core = Experts(mixture, flat["top_k"], linear("router"), routing, shared, linear("gate"))
    return HalfSpec(norm("norm"), core, norm("post_norm"), flat.get("residual_scale", 1.0))


def fused(x, autocast=None, **flat):
    call = {"indices": "indices", "weights": "weights", AUTOCAST: bool(autocast)}
    key, sources = describe_halves([_spec(flat)], None, call, autocast or x.dtype, are_cast=False)
    tensors = [s.tensor if isinstance(s, Frozen) else flat[s] if isinstance(s, str) else s for s in sources]
    return bind(key)(x, tuple(tensors))[0]


def _logits(spec, x):
    router, is_wide = spec.core.router, spec.core.routing.is_wide and x.dtype != torch.float64
    if is_wide and not torch.is_autocast_enabled(x.device.type):
        x, router = x.float(), Linear(Weight(router.weight.data.float()))
    return halves._linear(router, x, 0)


def _route(logits, routing, top_k):
    logits = logits if logits.dtype == torch.float64 else logits.float()
    scores = logits.sigmoid() if routing.is_sigmoid else logits.softmax(-1)
    ranks = (scores if routing.choice_bias is None else scores + routing.choice_bias).unflatten(
        -1, (routing.groups, -1)
    )
    merits = ranks.sort(descending=True).values[..., : routing.group_best].sum(-1)
    is_out = merits.argsort(descending=True, stable=True).argsort() >= routing.kept_groups
    indices = ranks.masked_fill(is_out[..., None], -math.inf).flatten(-2).argsort(descending=True, stable=True)
    weights = scores.gather(-1, indices := indices[..., :top_k])
    return indices, routing.scale * (weights / (weights.sum(-1, True) + routing.eps) if routing.normalises else weights)


def _merged(flat, name):
    """As PEFT has it, but in the factors' precision."""
    stack = flat[f"{name}_weight"].mT if flat.get("transposed") else flat[f"{name}_weight"]
    if f"{name}_a" not in flat:
        return stack
    a, b = flat[f"{name}_a"].unflatten(0, (len(stack), -1)), flat[f"{name}_b"].unflatten(1, (-1, len(stack)))
    return stack + SCALE * torch.einsum("ore,eri->eoi", b, a)


def plain(x, autocast=None, packed=(), **flat):
    spec, stacks = _spec(flat), [_merged(flat, name) for name in ("up", "down")]
    core, biases = spec.core, (flat.get("up_bias"), flat.get("down_bias"))
    with torch.autocast(x.device.type, autocast, enabled=autocast is not None and autocast.itemsize == 2):
        normed = halves._norm(spec.pre_norm, x)
        if core.router:
            routes = _route(_logits(spec, normed), core.routing, core.top_k)
        else:
            routes = flat["indices"], flat["weights"]
        y = reference.experts(*(each.flatten(0, 1) for each in (normed, *routes)), *stacks, *biases).view(x.shape)
        if core.shared:
            gate, up = halves._linear(core.shared.inputs[0], normed, 0).chunk(2, -1)
            shared = halves._linear(core.shared.output, F.silu(gate) * up, 0)
            y = y + (shared * halves._linear(core.shared_gate, normed, 0).sigmoid() if core.shared_gate else shared)
        y = spec.scale * halves._norm(spec.post_norm, y)
    return (x + y if core.router else y).to(x.dtype)


def draw(on, dtype, routing=ROUTINGS["mixtral"], *, tokens=21, count=8, top_k=3, width=64, inner=32, **options):
    """Of its tokens, none is so near a tie that rounding could change its experts."""
    random, ranks, biased = partial(randn, on=on, dtype=dtype), options.pop("ranks", {}), options.pop("biased", ())
    flat = {name: random(width, mean=1, std=0.3) for name in options.pop("norms", ["norm"])} | {"top_k": top_k}
    sizes = {"up": (count, 2 * inner, width), "down": (count, width, inner)} | {"router": (count, width)}
    shared = {"shared_in": (48, width), "shared_out": (width, 24), "gate": (1, width)}
    for name, (*stack, outputs, inputs) in (sizes | dict([*shared.items()][: options.pop("shared", 0)])).items():
        weight = random(*stack, outputs, inputs, std=inputs**-0.5)
        flat[f"{name}_weight"] = weight.mT.contiguous() if stack and options.get("transposed") else weight
        if name in biased:
            flat[f"{name}_bias"] = random(*stack, outputs, std=0.5)
        if rank := ranks.get(name, 0) * math.prod(stack):
            flat[f"{name}_a"] = random(rank, inputs, std=inputs**-0.5)
            flat[f"{name}_b"] = random(outputs, rank, std=0.5 * ranks[name] ** -0.5)
    flat |= options
    if routing is None:
        routes = {"indices": torch.randint(count + 1, (1, tokens, top_k)).to(on), "weights": random(1, tokens, top_k)}
        return (
            {key: value for key, value in flat.items() if "router" not in key}
            | routes
            | {"x": random(1, tokens, width)}
        )

    flat["routing"] = routing
    if routing.is_sigmoid:
        flat["choice_bias"] = random(count, std=0.2, mean=-1, dtype=torch.float32)
    spec, x = _spec(flat), random(1, 40 * tokens, width, mean=0.3)
    logits = _logits(spec, halves._norm(spec.pre_norm, x)).float()
    noisy = logits + 0.04 * torch.randn(40, *logits.shape[1:]).sign().to(on)
    chosen = _route(noisy, spec.core.routing, top_k)[0].sort().values
    return flat | {"x": x[:, (chosen == chosen[0]).all(2).all(0)][:, :tokens]}


def check_half(arguments, frozen=()):
    assert arguments["x"].size(1)
    return check("halves", through=fused, against=plain, frozen=("choice_bias", *frozen), **arguments)


def layer_dtypes(device):
    return (torch.bfloat16,) if device.type == "cuda" else (torch.float32, torch.bfloat16)


@pytest.mark.parametrize("routing", ROUTINGS)
def test_routers(backend, routing):
    for dtype in layer_dtypes(backend):
        check_half(draw(backend, dtype, ROUTINGS[routing], count=24))


@pytest.mark.parametrize("count", [150, 300, 1000])
def test_many_experts(device, count):
    check_half(draw(device, torch.bfloat16, count=count, top_k=2, width=16, inner=8))


def test_float16(device):
    check_half(draw(device, torch.float16, shared=3))


@pytest.mark.parametrize(("a", "b"), [(1, 1), (1, 1e-9), (1e-9, 1), (1e-8, 1e8)])
def test_lora_in_float16_takes_factors_of_any_size(device, a, b):
    arguments = draw(device, torch.float16, ranks={"up": 5, "down": 8})
    sizes = {f"{stack}_{name}": size for stack in ("up", "down") for name, size in (("a", a), ("b", b))}
    factors = {name: (size * arguments[name].float()).requires_grad_() for name, size in sizes.items()}
    wide = {name: value.float() for name, value in arguments.items() if torch.is_tensor(value)}
    actual, expected = fused(**arguments | factors), plain(**arguments | wide | factors)
    results = ((y, *torch.autograd.grad(y.float().square().sum(), [*factors.values()])) for y in (actual, expected))
    for ours, theirs in zip(*results, strict=True):
        assert torch.dist(ours.float(), theirs) < 0.005 * theirs.norm()


def test_a_tie_goes_to_the_lower_index(device):
    arguments = draw(device, torch.bfloat16)
    arguments["router_weight"].zero_()
    assert check_half(arguments)["dup_weight"].flatten(1).any(1).tolist() == [True] * 3 + [False] * 5


def test_only_wide_logits_tell_a_near_tie(device):
    """Expert 1 is better by less than bfloat16 can show."""
    arguments = draw(device, torch.bfloat16, top_k=1, norms=())
    arguments["x"][..., :2], weight = 1, arguments["router_weight"].zero_()
    weight[:2, 0], weight[1, 1] = 1, 2**-10
    for is_wide in (False, True):
        up = arguments["up_weight"].detach().requires_grad_()
        fused(**arguments | {"routing": Routing(is_wide=is_wide), "up_weight": up}).sum().backward()
        assert up.grad.flatten(1).any(1).nonzero().item() == is_wide


@pytest.mark.parametrize("routing", ["mixtral", "deepseek_v3"])
def test_nan_stays_with_its_token(device, routing):
    arguments = draw(device, torch.bfloat16, ROUTINGS[routing], shared=3)
    arguments["x"][0, 3] = torch.nan
    assert fused(**arguments)[0].isnan().any(1).nonzero().tolist() == [[3]]


FORMS = {
    "shared": {"shared": 2},
    "gated_shared": {"shared": 3, "biased": ("shared_out", "gate")},
    "biases": {"biased": ("router", "up", "down"), "transposed": True},
    "no_norm": {"norms": (), "shared": 2},
    "post_norm": {"norms": ["post_norm"], "shared": 3},
    "scaled": {"residual_scale": 0.22},
    "lora": {"ranks": {"up": 4, "down": 9}, "biased": ("up", "down")},
    "lora_transposed": {"ranks": {"up": 16, "down": 1}, "transposed": True},
    "lora_elsewhere": {"ranks": {"router": 2, "gate": 3, "shared_in": 4, "shared_out": 4}, "shared": 3},
    "routes_given": {"routing": None, "norms": (), "ranks": {"down": 8}},
}


@pytest.mark.parametrize("form", FORMS)
def test_forms(backend, form):
    for dtype in layer_dtypes(backend):
        check_half(draw(backend, dtype, **FORMS[form]))


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("ranks", [{"up": 8, "down": 72}, {"up": 72, "down": 5}], ids=str)
def test_lora_in_every_family_of_kernels(kernels, ranks, transposed):
    """Over several tiles, with a second term of one step or two. Two of the factors' gradients gather nothing."""
    sizes = {"tokens": 300, "count": 3, "top_k": 2, "width": 328, "inner": 136}
    options = {"norms": (), "ranks": ranks, "biased": ("up", "down"), "transposed": transposed}
    check_half(draw(kernels, torch.bfloat16, None, **sizes, **options))


@pytest.mark.parametrize("form", ["gated_shared", "no_norm", "post_norm", "routes_given"])
def test_autocast_over_float32(device, form):
    arguments = draw(device, torch.float32, **FORMS[form], autocast=torch.bfloat16)
    check("halves", through=fused, against=plain, noise={"out0": 2**-6}, **arguments)


def test_float32_adapters_get_float32_gradients(device):
    arguments = draw(device, torch.bfloat16, **FORMS["lora"])
    narrow = {name: arguments[name].requires_grad_() for name in ("up_a", "up_b", "down_a", "down_b")}
    wide = {name: factor.detach().float().requires_grad_() for name, factor in narrow.items()}
    y, expected = fused(**arguments | wide), fused(**arguments)
    (y.sum() + expected.sum()).backward()
    assert torch.equal(y, expected)
    for name, factor in wide.items():
        assert torch.equal(factor.grad.bfloat16(), narrow[name].grad) and not torch.equal(
            factor.grad, narrow[name].grad
        )


def test_each_gradient_alone(device):
    arguments = draw(device, torch.bfloat16, shared=3, ranks={"up": 2, "down": 2}, biased=("up", "down", "router"))
    names = [name for name, value in arguments.items() if torch.is_tensor(value)]
    for name in names:
        check_half(arguments, frozen=set(names) - {name})


def test_a_misaligned_input(device):
    arguments = draw(device, torch.bfloat16, None, norms=())
    check_half(arguments | {"x": misaligned(arguments["x"])})


def test_a_retained_graph_gives_the_same_gradients_again(device):
    arguments = draw(device, torch.bfloat16, shared=3)
    x = arguments["x"].requires_grad_()
    y = fused(**arguments).sum()
    assert torch.equal(torch.autograd.grad(y, x, retain_graph=True)[0], torch.autograd.grad(y, x)[0])


@pytest.mark.parametrize("tokens", [2, 150])
@pytest.mark.parametrize("kind", ["nf4", "fp4-32", "fp8", "fp8-e8m0", "mxfp4"])
def test_packed_stacks_with_lora(products, kind, tokens):
    arguments = draw(products, torch.bfloat16, tokens=tokens, width=128, inner=64, ranks={"up": 8, "down": 8})
    arguments["packed"] = {}
    for name in ("up", "down"):
        count, outputs, inputs = arguments[f"{name}_weight"].shape
        weight = arguments["packed"][name] = packing.ALL_KINDS[kind](count * outputs, inputs, products)
        arguments[f"{name}_weight"] = packing.expanded(weight, torch.bfloat16).view(count, outputs, inputs)
    check_half(arguments, frozen=("up_weight", "down_weight"))


@pytest.mark.usefixtures("needs_fp8")
def test_a_gated_shared_mlp_in_fp8_casts_the_gated_gradient(device):
    """The next half's norm casts the gradient before the gate. A tiny column shows whose scale is used."""
    flat, random = draw(device, torch.bfloat16, shared=3, tokens=64), partial(randn, on=device, dtype=torch.bfloat16)
    up, out = (Linear(Weight(random(64, cols, std=0.15).requires_grad_()), fp8=True) for cols in (64, 32))
    first = _spec(flat)._replace(core=_spec(flat).core._replace(shared=Mlp((up,), out, SILU, True)))
    idle = Mlp((Linear(Weight(random(64, 64, std=1e-9))),), Linear(Weight(random(64, 32))), SILU, True)
    second, dy = HalfSpec(first.pre_norm, idle), torch.randn_like(flat["x"])
    dy[..., 1] *= 2.0**-21

    def run(x, *specs):
        key, sources = describe_halves(specs, None, {AUTOCAST: False}, x.dtype, are_cast=False)
        return bind(key)(x, tuple([s.tensor if isinstance(s, Frozen) else s for s in sources]))[0]

    results = run(flat["x"], first, second), run(run(flat["x"], first), second)
    assert torch.equal(*(torch.autograd.grad(y, out.weight.data, dy)[0] for y in results))


def test_only_the_projections_and_the_routes_are_kept():
    arguments, kept = draw("cpu", torch.bfloat16, tokens=200, ranks={"up": 8, "down": 8}), []
    arguments["x"].requires_grad_()
    given = {value.data_ptr() for value in arguments.values() if torch.is_tensor(value)}
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: kept.append(tensor) or tensor, lambda tensor: tensor):
        fused(**arguments)
    projected, routes, logits, stats = 3 * 64 * 2, 3 * 8, 8 * 4, 8
    size = sum(tensor.nbytes for tensor in kept if tensor.data_ptr() not in given)
    assert size - arguments["x"].size(1) * (projected + routes + logits + stats) in range(2048)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"routing": Routing(groups=3)}, "8 experts are in 3 groups"),
        ({"routing": Routing(groups=4, kept_groups=1)}, "top_k is 3"),
        ({"routing": Routing(groups=8, kept_groups=4, group_best=2)}, "group_best is 2"),
        ({"routing": Routing(groups=2, kept_groups=3)}, "kept_groups is 3"),
        ({"top_k": 0}, "top_k is 0"),
        ({"router_weight": torch.zeros(7, 64)}, "the router must read 64 features and make 8"),
        ({"gate_weight": torch.zeros(1, 64)}, "only its gate"),
        ({"up_a": torch.zeros(12, 64), "up_b": torch.zeros(64, 12)}, "lora.a has 12 rows"),
    ],
)
def test_refusals(changes, message):
    with pytest.raises(Unsupported, match=message):
        fused(**draw("cpu", torch.float32) | changes)


@pytest.mark.parametrize("ranks", [{}, {"router": 2}])
def test_a_wide_router_with_a_float32_weight(device, ranks):
    arguments = draw(device, torch.bfloat16, DEEPSEEK, count=24, ranks=ranks)
    weight = arguments["router_weight"].requires_grad_()
    wide = weight.detach().float().requires_grad_()
    y, expected = fused(**arguments | {"router_weight": wide}), fused(**arguments)
    (y.sum() + expected.sum()).backward()
    torch.testing.assert_close(y, expected, atol=0.03, rtol=0.02)
    assert torch.dist(wide.grad, weight.grad.float()) < 0.02 * wide.grad.norm()

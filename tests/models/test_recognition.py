"""Modules are fused for what they compute, not for their names, and near misses are declined with a reason."""

import copy
import inspect
import itertools

import pytest
import torch
import torch.nn.functional as F
import transformers
from parity import assert_same, launches, of_leaves, step, stock_and_fused
from tiny import tiny
from torch import nn
from transformers.activations import ACT2FN
from transformers.models.gemma.modeling_gemma import GemmaRMSNorm
from transformers.models.llama.modeling_llama import LlamaRMSNorm
from transformers.models.olmo2.modeling_olmo2 import Olmo2RMSNorm
from zoo import build, padded, plain, randomise

import fusedlm
from fusedlm._hf import leaves
from fusedlm._hf.leaves import norms
from fusedlm._hf.recognise import probe


class Norm(nn.Module):
    def __init__(self, formula):
        super().__init__()
        self.weight, self.eps, self.formula = nn.Parameter(torch.ones(16)), 1e-6, formula

    def forward(self, x):
        return self.formula(x, self.weight, self.eps)


class Gated(nn.Module):
    """Nothing here is called what transformers calls it, and `up` runs before `gate`."""

    def __init__(self, activation="silu", factor=1.0):
        super().__init__()
        self.c, self.a, self.b = nn.Linear(24, 16), nn.Linear(16, 24), nn.Linear(16, 24)
        self.f, self.factor = ACT2FN[activation], factor

    def forward(self, x):
        up = self.a(x)
        return self.c(up * self.f(self.b(x))) * self.factor


class Clamped(Gated):
    def forward(self, x):
        return self.c(self.a(x).clamp(max=100.0) * self.f(self.b(x)))


class Optional(Gated):
    """A stand-in that merely lacked `shift` would take the other branch."""

    def __init__(self, register):
        super().__init__()
        register(self, "shift", nn.Parameter(torch.ones(16)))

    def forward(self, x):
        return super().forward(x) + self.shift if hasattr(self, "shift") else super().forward(x)


class RenamedNorm(nn.Module):
    """A LayerNorm with names of its own, and with its epsilon written out."""

    def __init__(self):
        super().__init__()
        self.beta, self.gamma = nn.Parameter(torch.zeros(16)), nn.Parameter(torch.ones(16))

    def forward(self, x):
        return F.layer_norm(x, (16,), self.gamma, self.beta, 1e-3)


class Functional(nn.Module):
    """Its activation is no module, and more than a projection follows it."""

    def __init__(self, function):
        super().__init__()
        self.both, self.norm, self.out = nn.Linear(16, 48), nn.RMSNorm(24, 1e-3), nn.Linear(24, 16)
        self.dropout, self.function = nn.Dropout(0.5), function

    def forward(self, x):
        gate, up = self.both(x).chunk(2, -1)
        return self.dropout(self.out(self.norm(self.function(gate) * up)))


def gated_norm(model_type):
    return next(module for module in tiny(model_type).modules() if type(module).__name__.endswith("Gated"))


def rms(x, eps):
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps)


def fused_operations(module):
    """What gets fused in the module, having checked its results."""
    stock = randomise(nn.Sequential(module, nn.LayerNorm(16)))  # so that there is always something to fuse
    fused, x = fusedlm.patch_model(copy.deepcopy(stock)), torch.randn(3, 5, 16)
    assert_same(fused.eval()(x), stock.eval()(x))
    return set(fusedlm.report(fused[0]).fused)


MODULES = {
    "rms_norm": (lambda: Norm(lambda x, w, eps: rms(x, eps) * w), {"rms_norm"}),
    "torch_rms_norm": (lambda: nn.RMSNorm(16, 1e-3), {"rms_norm"}),
    "layer_norm_without_bias": (lambda: nn.LayerNorm(16, bias=False), {"layer_norm"}),
    "layer_norm_without_weights": (lambda: nn.LayerNorm(16, elementwise_affine=False), {"layer_norm"}),
    "layer_norm_over_two_dims": (lambda: nn.LayerNorm((5, 16)), set()),
    "eps_outside_the_root": (lambda: Norm(lambda x, w, eps: x / (x.square().mean(-1, True).sqrt() + eps) * w), set()),
    "unbiased_variance": (lambda: Norm(lambda x, w, eps: (x - x.mean(-1, True)) / x.std(-1, keepdim=True) * w), set()),
    "squared_weight": (lambda: Norm(lambda x, w, eps: rms(x, eps) * w * w), set()),
    "channels_first_in_images": (
        lambda: Norm(
            lambda x, w, eps: (rms(x.movedim(1, -1), eps) * w).movedim(-1, 1) if x.dim() == 4 else rms(x, eps) * w
        ),
        set(),
    ),
    "optional_parameter": (lambda: Optional(nn.Module.register_parameter), set()),
    "optional_buffer": (lambda: Optional(nn.Module.register_buffer), set()),
    "names_of_its_own": (RenamedNorm, {"layer_norm"}),
    "functional_silu": (lambda: Functional(F.silu), {"swiglu", "rms_norm"}),
    "functional_mish": (lambda: Functional(F.mish), {"rms_norm"}),
    "swiglu": (Gated, {"swiglu"}),
    "geglu": (lambda: Gated("gelu"), {"geglu"}),
    "geglu_tanh": (lambda: Gated("gelu_new"), {"geglu"}),
    "clamped": (Clamped, set()),
    "scaled": (lambda: Gated("gelu", factor=1.001), {"gelu"}),
    "gelu": (nn.GELU, {"gelu"}),
    "gelu_fast": (lambda: ACT2FN["gelu_fast"], {"gelu"}),
    "quick_gelu": (lambda: ACT2FN["quick_gelu"], set()),
    "clipped_gelu": (lambda: ACT2FN["gelu_10"], set()),
}


@pytest.mark.parametrize("name", MODULES)
def test_a_module_is_judged_by_what_it_computes(name):
    make, expected = MODULES[name]
    assert fused_operations(make()) == expected


def test_dropout_in_a_gated_mlp_still_draws_the_stock_mask():
    stock, x = randomise(Functional(F.silu)), torch.randn(3, 16)
    fused, outputs = fusedlm.patch_model(copy.deepcopy(stock)), []
    for module in (fused, stock):
        torch.manual_seed(1)
        outputs.append(module(x))
    assert_same(*outputs)
    assert not outputs[0].all()


@pytest.mark.parametrize("name", [name for name in fusedlm.nn.__all__ if name.endswith("Norm")])
def test_our_own_norms_keep_their_forward_and_their_options(name):
    norm = getattr(fusedlm.nn, name)(16, memory_efficient=True)
    fusedlm.patch_model(nn.Sequential(norm, nn.GELU()))
    assert "forward" not in vars(norm)
    assert fusedlm.report(norm).fused == {"rms_norm" if "RMS" in name else "layer_norm": 1}
    assert "stock" not in str(fusedlm.report(norm))


def test_dropout_that_acts_only_in_training_is_seen():
    class Noisy(Gated):
        def forward(self, x):
            return F.dropout(super().forward(x), 0.1, self.training)

    assert fused_operations(Noisy().eval()) == set()


@pytest.mark.parametrize("weight_dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("norm", [LlamaRMSNorm, GemmaRMSNorm, Olmo2RMSNorm])
def test_a_norm_keeps_its_own_rounding_and_dtype(norm, weight_dtype, device):
    module, x = randomise(norm(512)).to(device, weight_dtype), torch.randn(64, 512).to(device, torch.bfloat16)
    expected = module(x)
    actual = fusedlm.patch_model(module)(x)
    assert actual.dtype == expected.dtype
    assert (actual == expected).float().mean() > 0.99  # the wrong order of rounding gets about 0.75


@pytest.mark.parametrize("dtypes", [*itertools.product([torch.bfloat16, torch.float32], repeat=2)], ids=str)
@pytest.mark.parametrize("model_type", ["mamba2", "qwen3_next"])
def test_a_gated_norm_keeps_its_order_and_dtype(model_type, dtypes, device):
    module = gated_norm(model_type).to(device, dtypes[0])
    x, gate = torch.randn(2, 9, len(module.weight), device=device)
    x, gate = x.to(dtypes[1]), gate.bfloat16()
    expected = module(x, gate)
    with launches() as ran:
        assert_same(fusedlm.patch_model(module)(x, gate), expected, 2e-2)
    assert ran == {"norm_forward": 1, "activation_forward": 1}


def test_a_grouped_norm_is_declined_while_its_weight_is_on_another_rank():
    norm = Norm(lambda x, w, eps: rms(x.unflatten(-1, (-1, 64)), eps).flatten(-2) * w)
    norm.weight = nn.Parameter(torch.empty(0))
    assert not fusedlm.report(fusedlm.patch_model(nn.Sequential(norm, nn.GELU()))[0]).fused


def test_calls_that_were_not_probed_run_the_stock_code():
    module, x = fusedlm.patch_model(randomise(Gated())), torch.randn(2, 16)
    expected = module(x)
    with launches() as ran:
        assert_same(module(x=x), expected)
        module.f.register_forward_hook(lambda module, args, output: 0 * output)
        assert_same(module(x), module.c.bias.expand(2, 16))
    assert not ran
    assert sum(fusedlm.report(module).fallbacks["swiglu"].values()) == 2


def test_what_stock_code_broadcasts_runs_the_stock_code():
    stock = nn.Sequential(Norm(lambda x, w, eps: rms(x, eps) * w), Gated())
    stock[0].weight, stock[1].b = nn.Parameter(torch.tensor([1.5])), nn.Linear(16, 1)
    fused, x = fusedlm.patch_model(copy.deepcopy(stock)), torch.randn(3, 16)
    assert_same(fused(x), stock(x))
    reasons = {operation: " ".join(counts) for operation, counts in fusedlm.report(fused).fallbacks.items()}
    assert "weight has shape [1]" in reasons["rms_norm"] and "up has shape [3, 24]" in reasons["swiglu"]


def test_a_trained_attention_scale_gets_its_gradient():
    model, batch = build("llama"), plain()
    model.model.layers[0].self_attn.scaling = nn.Parameter(torch.tensor(0.4))
    model.set_attn_implementation("eager")
    stock, fused = stock_and_fused(model)
    assert_same(step(fused, batch), step(stock, batch))


def test_tables_that_broadcast_q_and_k_run_the_stock_code():
    stock, fused = (model.model.layers[0].self_attn for model in stock_and_fused(build("llama")))
    stock.o_proj = fused.o_proj = nn.Identity()
    stock.config._attn_implementation = "sdpa"
    arguments = torch.randn(1, 5, 64), (torch.randn(2, 5, 16), torch.randn(2, 5, 16)), None
    assert_same(fused(*arguments)[0], stock(*arguments)[0])
    assert set(fusedlm.report(fused).fallbacks) == {"rope", "attention"}


def test_a_forward_that_takes_another_branch_is_reported(monkeypatch):
    modeling = inspect.getmodule(transformers.DeepseekV3Model)
    monkeypatch.setattr(modeling, "apply_rotary_pos_emb_interleave", lambda q, k, cos, sin: (q.flip(-1), k))
    gpt2 = build("gpt2", reorder_and_upcast_attn=True, attn_implementation="eager")
    latent = {"kv_lora_rank": 16, "q_lora_rank": 16, "qk_rope_head_dim": 16, "qk_nope_head_dim": 16, "v_head_dim": 32}
    deepseek = build("deepseek_v3", num_key_value_heads=4, **latent)
    for model, operation, reason in [
        (gpt2, "attention", "its forward chose attention code of its own"),
        (deepseek, "rope", "it called `apply_rotary_pos_emb_interleave`, which has no kernel"),
    ]:
        (stock, fused), batch = stock_and_fused(model), plain(2, 12)
        assert_same(step(fused, batch), step(stock, batch))
        assert fusedlm.report(fused).fallbacks == {operation: {reason: 2}}


def test_a_forward_that_other_code_replaced_is_left_alone():
    model = build("llama")
    model.model.norm.forward = replacement = lambda x: x
    assert fusedlm.report(fusedlm.patch_model(model)).declined == {"rms_norm": {"other code has replaced its forward"}}
    assert fusedlm.unpatch_model(model).model.norm.forward is replacement


def test_sinks_apply_where_attention_falls_back_from_sdpa():
    model = build("gpt_oss", head_dim=12, num_local_experts=2, num_experts_per_tok=1)
    (stock, fused), batch = stock_and_fused(model), padded()
    fused.config._attn_implementation = "sdpa"
    assert_same(step(fused, batch), step(stock, batch))
    assert set(fusedlm.report(fused).fallbacks) == {"attention"}


def test_another_attention_back_end_is_left_alone():
    model = build("llama")
    model.config._attn_implementation = "flash_attention_2"
    report = fusedlm.report(fusedlm.patch_model(model))
    assert of_leaves(report.declined) == {"attention": {"the model was set to use flash_attention_2"}}


def test_a_changed_modeling_file_costs_only_what_changed(monkeypatch):
    modeling = inspect.getmodule(transformers.Qwen2Model)
    rotate = modeling.apply_rotary_pos_emb
    monkeypatch.setattr(modeling, "apply_rotary_pos_emb", lambda q, k, cos, sin: rotate(q, k, cos, -sin))
    stock, fused = stock_and_fused(build("qwen2"))
    batch = plain()
    assert_same(step(fused, batch), step(stock, batch))
    assert set(of_leaves(fusedlm.report(fused).declined)) == {"rope"}

    monkeypatch.delattr(modeling, "eager_attention_forward")
    assert set(of_leaves(fusedlm.report(fusedlm.patch_model(fused)).declined)) == {"rope", "attention"}


def test_patching_again_sees_a_helper_that_was_replaced(monkeypatch):
    model, batch = fusedlm.patch_model(build("llama")), plain()
    monkeypatch.setattr(inspect.getmodule(transformers.LlamaModel), "rotate_half", torch.zeros_like)
    stock, fused = stock_and_fused(model)
    assert_same(step(fused, batch), step(stock, batch))


class Raising(LlamaRMSNorm):
    def forward(self, x):
        return x.view(1234567)


class Wanting(LlamaRMSNorm):
    def forward(self, x, residual, *, scale):
        return scale * super().forward(x + residual)


@pytest.mark.parametrize("norm", [Raising(16), Wanting(16), nn.LayerNorm((4, 4))], ids=lambda n: type(n).__name__)
def test_a_module_that_a_probe_cannot_call_is_declined(norm):
    report = fusedlm.report(fusedlm.patch_model(nn.ModuleList([LlamaRMSNorm(16), norm])))
    assert [entry.fused for entry in report] == [True, False]


@pytest.mark.parametrize(
    ("name", "mistaken", "error"),
    [
        ("agree", probe.as_input, TypeError),  # our function, with the wrong arguments
        ("rows", torch.randn, TypeError),  # torch's
        ("random", probe.settings, TypeError),  # which raises inside
        ("agree", F.nll_loss, RuntimeError),  # in a frame of torch's
    ],
)
def test_a_bug_in_a_probe_is_not_taken_for_a_mismatch(name, mistaken, error, monkeypatch):
    monkeypatch.setattr(norms, name, mistaken)
    with pytest.raises(error):
        fusedlm.patch_model(LlamaRMSNorm(16))


def test_layers_share_no_verdict_on_attention_that_reads_their_number(monkeypatch):
    modeling = inspect.getmodule(transformers.LlamaModel)
    eager = modeling.eager_attention_forward

    def deeper_is_louder(module, query, key, value, mask, **options):
        return eager(module, query, key, value * (1 + module.layer_idx), mask, **options)

    monkeypatch.setattr(modeling, "eager_attention_forward", deeper_is_louder)
    report = fusedlm.report(fusedlm.patch_model(build("llama", attn_implementation="eager")))
    assert [entry.fused for entry in report if entry.operation == "attention"] == [True, False]


def test_weights_on_the_meta_device_are_no_obstacle():
    with torch.device("meta"):
        model = fusedlm.patch_model(build("llama").bfloat16())
    assert not fusedlm.report(model).declined


def test_the_report_names_each_declined_module():
    report = fusedlm.report(fusedlm.patch_model(build("gpt2"), geglu=False))
    assert [entry.module for entry in report if not entry.fused] == [
        "transformer.h.0",
        "transformer.h.0.mlp.act",
        "transformer.h.1",
        "transformer.h.1.mlp.act",
    ]


def test_a_layer_norm_that_adds_one_to_its_weight(device):
    from transformers.models.nemotron.modeling_nemotron import NemotronLayerNorm1P

    stock = NemotronLayerNorm1P(16).to(device)
    for parameter in stock.parameters():
        nn.init.normal_(parameter)
    fused, results = fusedlm.patch_model(copy.deepcopy(stock)), []
    x, upstream = torch.randn(2, 5, 16, device=device)
    with launches() as ran:
        for norm in (fused, stock):
            y = norm(x.requires_grad_())
            results.append((y, *torch.autograd.grad(y, [x, *norm.parameters()], upstream)))
    torch.testing.assert_close(*results)
    assert ran["norm_backward"] == 1


@pytest.mark.parametrize("make", [lambda: nn.LayerNorm(16), nn.GELU], ids=["layer_norm", "gelu"])
def test_torch_s_own_operator_trains_small_tensors_on_a_gpu(device, make, monkeypatch):
    monkeypatch.setattr(leaves, "FEWEST_ELEMENTS", {"layer_norm": 64, "gelu": 64})
    fused = fusedlm.patch_model(make().to(device))
    for rows, trains, is_stock in [(4, True, False), (3, False, False), (3, True, device.type == "cuda")]:
        with launches() as ran, torch.set_grad_enabled(trains):
            fused(torch.randn(rows, 16, device=device))
        assert sum(ran.values()) == (not is_stock)
        assert bool(fusedlm.report(fused).fallbacks) == is_stock

"""The activation of a mixture of experts, which is fused by itself where their GEMMs stay with transformers."""

import copy

import pytest
import torch
import torch.nn.functional as F
from parity import assert_same, launches, step, stock_and_fused
from tiny import tiny
from torch import nn
from zoo import build, plain

import fusedlm
from fusedlm._hf.recognise import code


def mixtral(**settings):
    return build("mixtral", num_local_experts=4, num_experts_per_tok=2, **settings)


def experts_of(model):
    return model.model.layers[0].mlp.experts


@pytest.mark.parametrize("implementation", ["grouped_mm", "batched_mm", "eager"])
@pytest.mark.parametrize(("activation", "operation"), [("silu", "swiglu"), ("gelu", "geglu")])
def test_each_implementation_is_fused_or_reported(implementation, activation, operation):
    (stock, fused), batch = stock_and_fused(mixtral(hidden_act=activation), experts=False), plain()
    fused.set_experts_implementation(implementation)
    with launches() as ran:
        assert_same(step(fused, batch), step(stock, batch))
    assert ran["activation_backward"] == (0 if implementation == "eager" else 2)
    assert set(fusedlm.report(fused).fallbacks) == ({operation} if implementation == "eager" else set())


@pytest.mark.parametrize("implementation", ["grouped_mm", "eager"])
def test_gpt_oss_clamps_its_gate_in_the_kernel(implementation):
    (stock, fused), batch = stock_and_fused(tiny("gpt_oss"), experts=False), plain()
    fused.set_experts_implementation(implementation)
    with launches() as ran:
        assert_same(step(fused, batch), step(stock, batch))
    assert ran["clamped_swiglu_backward"] == (2 * 4 if implementation == "eager" else 2)  # eager goes expert by expert
    assert not fusedlm.report(fused).fallbacks


def test_a_value_on_the_limit_gets_the_gradient_that_torch_gives_it():
    stock, fused = map(experts_of, stock_and_fused(tiny("gpt_oss")))
    x = torch.tensor([[1, 1, 1, -1]]).mul(float(stock.limit)).requires_grad_()
    assert_same(*(torch.autograd.grad(experts._apply_gate(x).sum(), x)[0] for experts in (fused, stock)))


NEAR_MISSES = {
    "no_clamp": lambda self, gate, up: gate * torch.sigmoid(self.alpha * gate) * (up + 1),
    "gate_clamped_below": lambda self, gate, up: (
        F.silu(gate.clamp(-self.limit, self.limit)) * up.clamp(-self.limit, self.limit)
    ),
    "clamped_afterwards": lambda self, gate, up: F.silu(gate).clamp(max=self.limit) * up.clamp(-self.limit, self.limit),
}


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_another_clamp_is_declined(name, monkeypatch):
    monkeypatch.setattr(code, "_ARITHMETIC", {*code._ARITHMETIC, "clamp"})  # so that the probe itself must tell
    experts, formula = experts_of(tiny("gpt_oss")), NEAR_MISSES[name]

    class OtherExperts(type(experts)):
        def _apply_gate(self, gate_up):
            return formula(self, *gate_up.chunk(2, -1))

    experts.__class__, experts.hidden_size = OtherExperts, 8192  # a setting that would clamp no ordinary input
    with pytest.raises(NotImplementedError, match="does not compute"):
        fusedlm.patch_model(experts)


def hook(experts):
    experts.act_fn.register_forward_hook(lambda module, args, output: 2 * output)


def replace(experts):
    experts.act_fn = nn.Tanh()


@pytest.mark.parametrize("change", [hook, replace])
@pytest.mark.parametrize("model_type", ["mixtral", "deepseek_v4"])
def test_an_activation_that_changes_after_patching_is_called(model_type, change):
    (stock, fused), batch = stock_and_fused(tiny(model_type)), plain()
    for model in (stock, fused):
        change(experts_of(model))
    assert_same(step(fused, batch), step(stock, batch))
    reason = "its activation has hooks" if change is hook else "a module in it has been replaced"
    assert fusedlm.report(fused).fallbacks["swiglu"] == {reason: 1}


def test_a_gate_that_other_code_has_set_is_left_alone():
    model = mixtral()
    experts_of(model)._apply_gate = gate = lambda gate_up: gate_up.chunk(2, -1)[0]
    assert fusedlm.report(fusedlm.patch_model(model)).fused["swiglu"] == 1
    assert experts_of(fusedlm.unpatch_model(model))._apply_gate is gate


def test_patching_twice_and_unpatching_a_copy_leave_no_trace():
    model = mixtral()
    attributes = set(vars(experts_of(model)))
    assert fusedlm.report(fusedlm.patch_model(fusedlm.patch_model(model))).fused["swiglu"] == 2
    assert set(vars(experts_of(fusedlm.unpatch_model(copy.deepcopy(model))))) == attributes


@pytest.mark.slow
def test_they_compile_whole():
    stock, fused = map(experts_of, stock_and_fused(mixtral(experts_implementation="batched_mm"), experts=False))
    arguments = torch.randn(6, 64), torch.randint(4, (6, 2)), torch.rand(6, 2)
    with launches() as ran:
        assert_same(torch.compile(fused, fullgraph=True, backend="eager")(*arguments), stock(*arguments))
    assert ran["activation_forward"] == 1

"""Models from outside transformers are fused for the usual forms, and declined for ones that differ a little."""

import shutil

import pytest
import torch
from parity import DEEP, assert_as_accurate, assert_same, eager_twin, launches, of_leaves, step, stock_and_fused
from zoo import LLAMA_LIKE, LOSSES, padded, randomise

import fusedlm

outsider = pytest.importorskip("outsider", exc_type=ImportError)
rotate = outsider.apply_rope
LEAVES = LLAMA_LIKE - {"rope_tables"} | LOSSES  # only a rotary module of transformers has its tables fused


def build():
    return randomise(outsider.Outsider(outsider.OutsiderConfig()))


def test_the_usual_forms_are_fused(device):
    model, batch = build().to(device, torch.bfloat16), padded()
    exact = step(eager_twin(model).float(), batch)
    stock, fused = stock_and_fused(model)
    with launches() as ran:
        assert_as_accurate(step(fused, batch), step(stock, batch), exact, torch.bfloat16)
    report = fusedlm.report(fused)
    assert set(report.fused) == LEAVES and not of_leaves(report.declined) and not report.fallbacks
    kernels = ["norm_backward", "rope", "attention_backward", "activation_backward", "head_backward"]
    assert [ran[kernel] for kernel in kernels] == [3, 4, 1, 1, 1]


def test_remote_code_through_the_auto_class(tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.syspath_prepend(tmp_path / "modules")
    stock, batch = eager_twin(build()), padded()
    stock.config.auto_map = {"AutoConfig": "outsider.OutsiderConfig", "AutoModelForCausalLM": "outsider.Outsider"}
    stock.save_pretrained(tmp_path / "model")
    shutil.copy(outsider.__file__, tmp_path / "model")
    fused = fusedlm.AutoFusedForCausalLM.from_pretrained(tmp_path / "model", trust_remote_code=True)
    assert type(fused).__module__.startswith("transformers_modules")
    assert_same(step(fused, batch), step(stock, batch))
    assert set(fusedlm.report(fused).fused) >= LEAVES and not fusedlm.report(fused).fallbacks


def test_one_forward_that_makes_the_mask_and_computes_the_loss():
    (stock, fused), batch = stock_and_fused(randomise(outsider.FlatOutsider(outsider.OutsiderConfig()))), padded()
    with launches() as ran:
        assert_same(step(fused, batch), step(stock, batch))
    assert (ran["attention_backward"], ran["head_backward"]) == (1, 1)


NEAR_MISSES = {
    "none": (outsider, "apply_rope", rotate),
    "rope_the_other_way": (outsider, "apply_rope", lambda x, cos, sin: rotate(x, cos, -sin)),
    "rope_scaled": (outsider, "apply_rope", lambda x, cos, sin: 1.001 * rotate(x, cos, sin)),
    "rope_clamped": (outsider, "apply_rope", lambda x, cos, sin: rotate(x.clamp(-200, 200), cos, sin)),
    "rope_with_angles_reversed": (outsider, "apply_rope", lambda x, cos, sin: rotate(x, cos.flip(-1), sin.flip(-1))),
    "norm_with_eps_outside_the_root": (
        outsider.Scale,
        "forward",
        lambda self, x: self.gain * x / (x.square().mean(-1, keepdim=True).sqrt() + self.epsilon),
    ),
    "norm_with_one_degree_of_freedom_less": (
        outsider.Scale,
        "forward",
        lambda self, x: self.gain * x / (x.square().sum(-1, keepdim=True) / (x.size(-1) - 1) + self.epsilon).sqrt(),
    ),
}


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_a_near_miss_is_declined_with_a_reason(name, monkeypatch):
    monkeypatch.setattr(*NEAR_MISSES[name])
    (stock, fused), batch = stock_and_fused(build()), padded()
    assert_same(step(fused, batch), step(stock, batch))
    declined = {entry.module_class for entry in fusedlm.report(fused) if entry.reason and entry.operation not in DEEP}
    assert declined == {"none": set(), "rope": {"Mixer"}, "norm": {"Scale"}}[name.partition("_")[0]]

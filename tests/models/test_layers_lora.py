"""PEFT's adapters at layer depth: plain LoRA runs inside the kernels, and any other kind at leaf depth."""

import contextlib
import json
from unittest import mock

import pytest
import torch
from parity import assert_as_accurate, eager_twin, fused_layers, launches, step, stock_and_fused
from test_layers import check, reasons
from zoo import build, plain, randomise

import fusedlm
from fusedlm._blocks import halves

pytestmark = pytest.mark.usefixtures("remembered_probes")
peft = pytest.importorskip("peft")


def lora(**options):
    return peft.LoraConfig(**{"r": 4, "lora_alpha": 3, "target_modules": "all-linear"} | options)


def adapt(model, config):
    torch.manual_seed(1)
    return randomise(peft.get_peft_model(model, config))


@pytest.mark.parametrize("patch_first", [False, True])
@pytest.mark.parametrize(
    ("model_type", "options"),
    [
        ("qwen3", {}),
        ("llama", {"target_modules": ["q_proj", "v_proj", "down_proj"], "use_rslora": True}),
        ("phi3", {}),
        ("gpt2", {"fan_in_fan_out": True}),
    ],
)
def test_plain_lora(model_type, options, patch_first):
    model = build(model_type)
    model = adapt(fusedlm.patch_model(model) if patch_first else model, lora(**options))
    check(eager_twin(model), model if patch_first else fusedlm.patch_model(model), 2)
    assert not reasons(model)


@pytest.mark.parametrize("autocast", [None, torch.bfloat16])
def test_float32_adapters_on_a_bf16_model(autocast, device):
    model, batch = adapt(build("llama").to(device, torch.bfloat16), lora()), plain()
    exact = step(eager_twin(model).float(), batch)
    stock, fused = stock_and_fused(model)
    with launches() as ran:
        actual = step(fused, batch, autocast=autocast)
    assert_as_accurate(actual, step(stock, batch, autocast=autocast), exact, torch.bfloat16)
    assert fused_layers(ran) == 2


@pytest.mark.parametrize(
    ("state", "layers"), [("disabled", 2), ("merged", 2), ("second", 2), ("both", 0), ("merged and disabled", 0)]
)
def test_the_adapters_in_force_are_read_at_each_call(state, layers):
    model = adapt(build("llama"), lora())
    model.add_adapter("second", lora(r=2))
    stock, fused = stock_and_fused(randomise(model))
    with contextlib.ExitStack() as stack:
        for each in (stock, fused):
            if "merged" in state:
                each.merge_adapter()
            if "disabled" in state:
                stack.enter_context(each.disable_adapter())
            if state in ("second", "both"):
                each.base_model.set_adapter(["default", "second"][state == "second" :])
            each.get_input_embeddings().requires_grad_()
        check(stock, fused, layers)


@pytest.mark.parametrize(
    ("config", "reason"),
    [
        (lambda: lora(use_dora=True), "not plain LoRA"),
        (lambda: lora(lora_bias=True), "not plain LoRA"),
        (lambda: peft.IA3Config(target_modules=["k_proj"], feedforward_modules=[]), "peft.tuners.ia3"),
    ],
    ids=["dora", "bias", "ia3"],
)
def test_another_adapter_runs_at_leaf_depth(config, reason):
    stock, fused = stock_and_fused(adapt(build("llama", attention_bias=True, mlp_bias=True), config()))
    check(stock, fused, 0)
    (given,) = reasons(fused)
    assert reason in given


def test_a_hook_on_an_adapter_runs():
    stock, fused = stock_and_fused(adapt(build("llama"), lora()))
    for model in (stock, fused):
        model.model.model.layers[0].mlp.up_proj.lora_A.default.register_forward_hook(lambda _, x, y: 2 * y)
    check(stock, fused, 1)


def test_dropout_acts_in_training_alone():
    stock, fused = stock_and_fused(adapt(build("llama"), lora(lora_dropout=0.5)))
    batch = plain()
    assert step(fused.train(), batch)["loss"] != step(fused, batch)["loss"]
    check(stock.eval(), fused.eval(), 2)
    assert not reasons(fused)


def test_gradients_with_dropout_are_those_of_the_masks_drawn():
    model, batch = fusedlm.patch_model(adapt(build("llama"), lora(lora_dropout=0.3)).train()), plain()
    weights = [weight for weight in model.parameters() if weight.requires_grad]

    def loss():
        torch.manual_seed(2)
        return model(**batch).loss

    def moved_along_the_gradient(distance):
        torch._foreach_add_([weight.data for weight in weights], gradients, alpha=distance / norm)
        return loss().item()

    with launches() as ran:
        gradients = torch.autograd.grad(loss(), weights)
    norm = torch.nn.utils.get_total_norm(gradients).item()
    assert (moved_along_the_gradient(0.005) - moved_along_the_gradient(-0.01)) / 0.01 == pytest.approx(norm, rel=5e-3)
    assert fused_layers(ran) == 2


def test_a_step_sees_the_adapters_change():
    stock, fused = stock_and_fused(adapt(build("llama"), lora()))
    check(stock, fused, 2)
    for model in (stock, fused):
        model.model.model.layers[1].mlp.up_proj.scaling["default"] = 3.0
        model.get_input_embeddings().requires_grad_()
    check(stock, fused, 2)
    with stock.disable_adapter(), fused.disable_adapter():
        check(stock, fused, 2)
    check(stock, fused, 2)
    for model in (stock, fused):
        model.merge_adapter()
    check(stock, fused, 2)


@pytest.mark.parametrize("fp8", [False, True], ids=["16-bit", "fp8"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize(("model_type", "targets"), [("qwen3", "all-linear"), ("qwen2", ["q_proj", "down_proj"])])
def test_a_reference_rounds_as_its_policy_at_a_real_width(gpu, model_type, targets, dtype, fp8, monkeypatch, request):
    """DPO's first margin is their difference. At this size LoRA's term sways the choice of each GEMM's kernel."""
    if fp8:
        request.getfixturevalue("needs_fp8")
    monkeypatch.delenv("FUSEDLM_ALWAYS_FP8", raising=False)
    sizes = {"hidden_size": 2048, "intermediate_size": 6144, "num_attention_heads": 16, "head_dim": 128}
    with gpu:
        model = build(model_type, **sizes, max_position_embeddings=4096).to(dtype)
    model = fusedlm.patch_model(peft.get_peft_model(model, lora(r=16, target_modules=targets)), fp8=fp8)
    for length in (48, 500, 1100, 2048, 2300):
        tokens = torch.randint(model.config.vocab_size, (4, length), device=gpu)
        with torch.autocast("cuda", torch.bfloat16, enabled=dtype == torch.float32):
            policy = model.base_model.model.model(tokens, use_cache=False)[0]
            with torch.no_grad(), model.disable_adapter():
                assert torch.equal(model.base_model.model.model(tokens, use_cache=False)[0], policy), length
    assert not reasons(model)


def test_a_disabled_adapter_tells_the_kernels_its_rank():
    model = fusedlm.patch_model(adapt(build("llama"), lora(r=5, target_modules=["q_proj"])))
    with mock.patch.object(halves, "binding_of", wraps=halves.binding_of) as bound, model.disable_adapter():
        model(**plain())
    inputs = json.loads(bound.call_args.args[0])[0]["core"]["inputs"]
    assert [(each["lora"], each["idle_rank"]) for each in inputs] == [(None, 5), (None, 0), (None, 0)]

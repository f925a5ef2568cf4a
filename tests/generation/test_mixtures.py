"""Mixtures of experts in the decoder."""

import pytest
import torch
from calls import assert_like_stock, generate, prompts
from parity import assert_same, eager_twin, stock_and_fused
from test_experts import routed

import fusedlm

TYPES = ["qwen3_moe", "qwen2_moe", "gpt_oss", "glm4_moe", "granitemoeshared", "qwen3_next", "qwen3_5_moe_text"]


@pytest.mark.parametrize("model_type", TYPES)
def test_one_row_and_batches(model_type):
    stock, fused = stock_and_fused(routed(model_type).eval())
    for rows in (1, 3, 20):
        assert_like_stock(stock, fused, prompts(rows), eos_token_id=None)


def test_with_lora_on_the_experts():
    from test_expert_lora import adapted

    stock, fused = (model.eval() for model in adapted("glm4_moe", target_modules="all-linear"))
    assert_like_stock(stock, fused, prompts(), eos_token_id=None)


def test_after_training_with_the_balancing_loss():
    stock, fused = stock_and_fused(routed())
    inputs = prompts()
    fused(**inputs, labels=inputs["input_ids"], output_router_logits=True).loss.backward()
    assert_like_stock(stock.eval(), fused.eval(), inputs, eos_token_id=None)


def test_a_hook_on_a_router_is_called():
    stock, fused = stock_and_fused(routed().eval())
    for model in (stock, fused):
        model.model.layers[0].mlp.gate.register_forward_hook(lambda _, args, y: (y[0], 2 * y[1], y[2]))
    assert_like_stock(stock, fused, prompts(), "a module in it has hooks", eos_token_id=None)


@pytest.mark.parametrize("rows", [1, 5, 40])
def test_a_bias_of_the_choice_stays_in_float32(device, rows):
    """Rounded to bfloat16, the experts' biases would all be equal."""
    model = routed("glm4_moe").to(device, torch.bfloat16).eval()
    model.model.layers[1].mlp.gate.e_score_correction_bias = 4096 + 1.5 * torch.arange(8.0, device=device)
    stock, inputs = eager_twin(model), prompts(rows, device=device)
    actual, steps, _ = generate(fusedlm.patch_model(model), inputs, eos_token_id=None, max_new_tokens=4)
    mask = torch.nn.functional.pad(inputs["attention_mask"], (0, 3), value=1)
    logits = stock(actual.sequences[:, :-1], attention_mask=mask, position_ids=(mask.cumsum(1) - 1).clamp(0)).logits
    assert_same(torch.stack(actual.logits, 1), logits[:, -4:].float(), 0.05)
    assert steps == 3


def check_steps(model, stock, inputs):
    actual, steps, _ = generate(model, inputs, eos_token_id=None, max_new_tokens=6)
    mask = torch.nn.functional.pad(inputs["attention_mask"], (0, 5), value=1)
    positions = (mask.cumsum(1) - 1).clamp(0)
    logits = stock(input_ids=actual.sequences[:, :-1], attention_mask=mask, position_ids=positions).logits
    errors = (torch.stack(actual.logits[1:], 1) - logits[:, -5:]).norm(dim=-1) / logits[:, -5:].norm(dim=-1)
    assert errors.max() < (0.02 if model.dtype == torch.float16 else 0.05)
    assert steps == 5


@pytest.mark.parametrize("rows", [1, 5, 70])
@pytest.mark.parametrize("model_type", ["qwen3_moe", "qwen2_moe", "gpt_oss", "qwen3_next"])
def test_a_step_in_16_bits(products, model_type, rows):
    """Every token has all the experts, so that rounding cannot change its choice. Their order still differs."""
    model = routed(model_type, num_experts_per_tok=8).to(products, torch.float16).eval()
    stock = eager_twin(model).float()
    check_steps(fusedlm.patch_model(model), stock, prompts(rows, device=products))


@pytest.mark.parametrize("rows", [1, 5])
def test_a_step_in_16_bits_with_lora(products, rows):
    """On a GPU, one row's GEMMs have a plan that is not sorted."""
    from test_expert_lora import adapted

    stock, fused = (model.to(products).half().eval() for model in adapted(settings={"num_experts_per_tok": 8}))
    check_steps(fused, stock.float(), prompts(rows, device=products))


def test_a_plan_that_is_not_sorted_in_every_family_of_kernels(gpu_kernels):
    test_a_step_in_16_bits_with_lora(gpu_kernels, rows=1)


@pytest.mark.parametrize(("kind", "dtype"), [("mxfp4", torch.bfloat16), ("fp8", torch.float16)], ids=str)
def test_a_step_in_16_bits_from_packed_experts(device, kind, dtype, tmp_path):
    import packed_checkpoints as checkpoints
    from test_packed_experts import kept

    getattr(checkpoints, f"write_{kind}")(tmp_path, num_experts_per_tok=4)
    stock, fused = checkpoints.expanded(tmp_path).to(device), kept(tmp_path, dtype).to(device)
    for rows in (1, 5):
        check_steps(fused, stock, prompts(rows, device=device))

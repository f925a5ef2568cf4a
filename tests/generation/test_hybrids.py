"""Stacks in which some layers are gated delta nets."""

import copy

import peft
import pytest
import tiny
import torch
import transformers
from calls import assert_like_stock, assert_same_entry, assert_same_output, cache_of, generate, prompts
from parity import assert_as_accurate, launches, stock_and_fused

import fusedlm
from fusedlm._engine import decoder


def hybrid(model_type="qwen3_5_text", **settings):
    model = tiny.hybrid(model_type, **settings).eval()
    model.generation_config.eos_token_id = None
    return model


@pytest.mark.parametrize("options", [{}, {"do_sample": True, "num_return_sequences": 2}], ids=["greedy", "sampled"])
@pytest.mark.parametrize(
    ("model_type", "settings"), [("qwen3_5_text", {}), ("olmo_hybrid", {}), ("qwen3_next", {"mlp_only_layers": [0, 1]})]
)
def test_every_step_is_fused(model_type, settings, options):
    assert_like_stock(*stock_and_fused(hybrid(model_type, **settings)), prompts(), **options)


@pytest.mark.parametrize(("batch", "length"), [(1, 1), (1, 2), (20, 5)])
def test_prompts_shorter_than_the_filter_and_many_rows(batch, length):
    assert_like_stock(*stock_and_fused(hybrid()), prompts(batch, length))


def test_the_prompt_runs_the_halves(device):
    fused = stock_and_fused(hybrid().to(device, torch.bfloat16))[1]
    with launches() as ran:
        generate(fused, prompts(device=device))
    assert ran["deltanet_half_forward"] == 1 and not fusedlm.report(fused).fallbacks


@pytest.mark.parametrize("steps", [2, 3])
def test_states_pass_from_one_segment_to_the_next(monkeypatch, steps):
    monkeypatch.setattr(decoder, "SEGMENT_STEPS", steps)
    assert_like_stock(*stock_and_fused(hybrid()), prompts(), max_new_tokens=9)


@pytest.mark.parametrize("axes", [3, 4])
@pytest.mark.parametrize(("token", "declined"), [(2, None), (-1, "its positions have several axes")])
def test_positions_with_several_axes_must_end_alike(axes, token, declined):
    positions = torch.arange(8).repeat(axes, 2, 1)
    positions[-2, 1, token] += 5
    assert_like_stock(*stock_and_fused(hybrid()), prompts(2, 8) | {"position_ids": positions}, declined)


def vision_models(model_type="qwen3_5"):
    model = tiny.tiny(model_type, transformers.AutoModelForImageTextToText).eval()
    model.generation_config.eos_token_id = None
    return stock_and_fused(model)


@pytest.mark.parametrize("options", [{}, {"do_sample": True, "num_return_sequences": 2}], ids=["greedy", "sampled"])
@pytest.mark.parametrize("model_type", ["qwen3_5", "qwen3_vl", "qwen2_5_vl", "qwen2_vl"])
def test_a_vision_model_on_text(model_type, options):
    models, inputs = vision_models(model_type), prompts()
    assert_like_stock(*models, inputs, **options)
    assert_like_stock(*models, inputs | {"mm_token_type_ids": torch.zeros_like(inputs["input_ids"])}, **options)


def test_a_vision_model_continues_a_cache_from_its_offset():
    """An image earlier in the conversation leaves such an offset."""
    inputs, results = prompts(1), []
    for model in vision_models():
        output = generate(model, inputs)[0]
        model.model.rope_deltas -= 5
        ids = torch.cat((output.sequences, inputs["input_ids"][:, :3]), 1)
        results.append(generate(model, {"input_ids": ids}, past_key_values=cache_of(output))[:2])
    assert_same_output(results[1][0], results[0][0])
    assert [steps for _, steps in results] == [0, 6]


def test_a_hook_round_a_vision_models_text_is_declined():
    def double(module, args, output):
        output.last_hidden_state.mul_(2)

    models = vision_models()
    for model in models:
        model.model.register_forward_hook(double)
    assert_like_stock(*models, prompts(), "a module has hooks, or another forward")


def test_a_convolution_of_another_length_than_the_configs_is_declined():
    model = hybrid()
    net = model.model.layers[0].linear_attn
    net.conv1d = torch.nn.Conv1d(net.conv_dim, net.conv_dim, 2, groups=net.conv_dim, bias=False)
    reason = "a delta net's state has another length than its convolution"
    assert_like_stock(*stock_and_fused(model), prompts(), reason)


def test_unmerged_lora():
    adapter = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)
    assert_like_stock(*stock_and_fused(peft.get_peft_model(hybrid(), adapter).eval()), prompts())


def test_each_continues_the_others_cache():
    models, inputs = stock_and_fused(hybrid()), prompts(1)
    results = []
    for first, second in (models, reversed(models)):
        output = generate(first, inputs)[0]
        ids = torch.cat((output.sequences, inputs["input_ids"][:, :3]), 1)
        results.append(generate(second, {"input_ids": ids}, past_key_values=cache_of(output))[:2])
    assert_same_output(results[0][0], results[1][0])
    assert [steps for _, steps in results] == [6, 0]


def test_a_step_that_is_interrupted_leaves_no_trace(monkeypatch):
    (stock, fused), inputs, step = stock_and_fused(hybrid()), prompts(), decoder.Decoder.step

    def interrupted(self):
        step(self)
        if self.taken == 4:
            raise KeyboardInterrupt

    monkeypatch.setattr(decoder.Decoder, "step", interrupted)
    cache = transformers.DynamicCache(config=fused.config)
    with pytest.raises(KeyboardInterrupt):
        generate(fused, inputs, past_key_values=cache)
    for entries in zip(cache.layers, cache_of(generate(stock, inputs, max_new_tokens=4)[0]).layers, strict=True):
        assert_same_entry(*entries)


@pytest.mark.parametrize("autocast", [False, True], ids=["weights", "autocast"])
@pytest.mark.parametrize(("key_dim", "value_dim"), [(16, 16), (128, 128), (136, 260), (12, 18)])
def test_bfloat16(device, autocast, key_dim, value_dim):
    exact = hybrid(linear_key_head_dim=key_dim, linear_value_head_dim=value_dim).bfloat16().to(device, torch.float32)
    inputs = prompts(device=device)
    stock, fused = stock_and_fused(copy.deepcopy(exact).to(torch.float32 if autocast else torch.bfloat16))
    with torch.autocast(device.type, torch.bfloat16, enabled=autocast):
        output, steps, _ = generate(fused, inputs)
    mask = torch.nn.functional.pad(inputs["attention_mask"], (0, steps), value=1)
    whole = {"attention_mask": mask, "position_ids": (mask.cumsum(1) - 1).clamp(0)}

    @torch.no_grad()
    def logits_of(model, autocast):
        with torch.autocast(device.type, torch.bfloat16, enabled=autocast):
            return {"logits": model(output.sequences[:, :-1], **whole).logits[:, -steps - 1 :].float()}

    actual = {"logits": torch.stack(output.logits, 1)}
    assert_as_accurate(actual, logits_of(stock, autocast), logits_of(exact, False), torch.bfloat16)
    assert steps == 6

"""`generate` as a trainer calls it: in mixed precision, in training mode, and with an adapter that is not merged."""

import pytest
import torch
from calls import TOKENS, generate, models, prompts
from parity import assert_as_accurate, launches, to

import fusedlm


def forced_logits(model, inputs, sequences):
    """What the model gives each of these tokens, all at once."""
    mask = torch.nn.functional.pad(inputs["attention_mask"], (0, TOKENS - 1), value=1)
    output = model(input_ids=sequences[:, :-1], attention_mask=mask, position_ids=(mask.cumsum(1) - 1).clamp(0))
    return {"logits": output.logits[:, -TOKENS:].float()}


@pytest.mark.parametrize("model_type", ["llama", "gpt2", "gemma2", "olmo2", "phi", "gpt_neox", "cohere", "glm4"])
@torch.no_grad()
def test_float32_weights_under_autocast(model_type, device):
    (stock, fused), inputs = (model.to(device) for model in models(model_type, {})), to(device, prompts())
    for _ in range(2):  # the second call must see the weights' new values
        with torch.autocast(device.type, torch.bfloat16):
            output, steps, *_ = generate(fused, inputs)
            expected, theirs = generate(stock, inputs)[0], forced_logits(stock, inputs, output.sequences)
        exact = forced_logits(stock, inputs, output.sequences)
        assert_as_accurate({"logits": torch.stack(output.logits, 1)}, theirs, exact, torch.bfloat16)
        assert steps and not fusedlm.report(fused).fallbacks
        ours, stocks = (result.past_key_values.layers[0] for result in (output, expected))
        assert (ours.keys.dtype, ours.values.dtype) == (stocks.keys.dtype, stocks.values.dtype)
        for weight in (*stock.parameters(), *fused.parameters()):
            weight.data.mul_(0.8)


def test_an_adapters_dropout_is_drawn_at_each_step(device):
    """Each step reads the same token, and attention adds nothing. So only the masks tell steps apart."""
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=8, target_modules=["down_proj"], lora_dropout=0.5, init_lora_weights=False)
    model = peft.get_peft_model(models("llama", {})[1].to(device, torch.bfloat16), config)
    for layer in model.base_model.model.model.layers:
        torch.nn.init.zeros_(layer.self_attn.o_proj.weight)
    inputs = {"input_ids": torch.full((1, 3), 5, device=device)}
    others = [token for token in range(model.config.vocab_size) if token != 5]
    options = {"max_new_tokens": 200, "suppress_tokens": others, "output_logits": True, "return_dict_in_generate": True}

    with launches() as ran:
        dropped = torch.cat(model.train().generate(**inputs, **options).logits)
    with torch.no_grad():
        expected = model(input_ids=inputs["input_ids"].expand(200, -1)).logits[:, -1].float()
    assert ran["decoder_step"] == 199 and len(dropped.unique(dim=0)) == 200
    assert dropped.std(0).mean().item() == pytest.approx(expected.std(0).mean().item(), rel=0.1)
    assert (dropped.mean(0) - expected.mean(0)).norm() < 0.2 * expected.std(0).norm()
    assert len(torch.cat(model.eval().generate(**inputs, **options).logits)[1:].unique(dim=0)) == 1


def test_after_a_call_that_asked_for_hidden_states():
    model, inputs = models()[1], prompts()
    model(**inputs, output_hidden_states=True, output_attentions=True)
    assert generate(model, inputs)[1]

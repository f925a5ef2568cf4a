"""Models, prompts, and the comparison of one call of `generate` with stock's."""

import torch
from parity import assert_same, launches, stock_and_fused
from zoo import VOCAB, WINDOWED, build

import fusedlm

TOKENS = 7
EVERYTHING = {"max_new_tokens": TOKENS, "return_dict_in_generate": True, "output_logits": True, "output_scores": True}


def models(model_type="qwen2", settings=WINDOWED, device="cpu"):
    """Stock and fused, in float32 on the CPU and bfloat16 on a GPU."""
    model = build(model_type, **settings).eval()
    return stock_and_fused(model if str(device) == "cpu" else model.to(device, torch.bfloat16))


def prompts(batch=3, length=9, device="cpu"):
    """The first row is padded on the left, and the last has a hole."""
    tokens = torch.randint(1, VOCAB, (batch, length), device=device)
    mask = torch.ones_like(tokens)
    if batch > 1:
        mask[0, : length - 2] = mask[-1, length - 3] = 0
    return {"input_ids": tokens, "attention_mask": mask}


def cache_of(output):
    return list(output.values())[-1]


def generate(model, inputs, **options):
    """The output, the number of fused steps, and the generator's next number."""
    torch.manual_seed(1)
    with launches() as ran:
        output = model.generate(**inputs, **EVERYTHING | options)
    return output, ran["decoder_step"], torch.rand(())


def assert_same_entry(ours, theirs):
    if hasattr(theirs, "get_seq_length"):
        assert ours.get_seq_length() == theirs.get_seq_length()
    if hasattr(theirs, "recurrent_states"):
        assert_same(*({"conv": each.conv_states[0], "rule": each.recurrent_states[0]} for each in (ours, theirs)))
    else:
        assert ours.keys.shape == ours.values.shape == theirs.keys.shape


def assert_same_output(actual, expected):
    assert type(actual) is type(expected) and actual.keys() == expected.keys()
    assert torch.equal(actual.sequences, expected.sequences)
    assert_same(torch.stack(actual.logits), torch.stack(expected.logits))
    assert_same(*(torch.stack(output.scores).nan_to_num(neginf=-1.0) for output in (actual, expected)))
    if "cache" in expected or "past_key_values" in expected:
        for ours, theirs in zip(cache_of(actual).layers, cache_of(expected).layers, strict=True):
            assert_same_entry(ours, theirs)


def assert_like_stock(stock, fused, inputs, declined=None, **options):
    """Every step is fused, unless the report gives the reason `declined`: then none is."""
    before = fusedlm.report(fused).fallbacks.get("generate", {})
    expected, _, stock_number = generate(stock, inputs, **options)
    actual, steps, number = generate(fused, inputs, **options)
    after = fusedlm.report(fused).fallbacks.get("generate", {})
    reasons = [reason for reason in after if after[reason] != before.get(reason)]
    assert reasons == ([declined] if declined else []), reasons
    assert steps == (0 if declined else len(actual.logits) - 1)
    assert_same_output(actual, expected)
    assert number == stock_number
    return actual

"""What the tests of Gemma 4 and of latent attention ask of every form of those models."""

import torch
from parity import assert_as_accurate, assert_same, eager_twin, launches, step, stock_and_fused, to
from zoo import VOCAB, left_padded, packed, padded, plain, randomise

import fusedlm

STEPS = 6  # more than a window
_OPTIONS = {"min_new_tokens": STEPS, "output_logits": True, "return_dict_in_generate": True, "do_sample": False}


def generate(model, prompts, **options):
    return model.eval().generate(**to(model.device, prompts), max_new_tokens=STEPS, **_OPTIONS | options)


def cached(output):
    """By name: what the returned cache holds."""
    entries = [entry for entry in output.past_key_values.layers if entry.keys is not None]  # a borrower's is empty
    return {f"{name} {at}": getattr(entry, name) for at, entry in enumerate(entries) for name in ("keys", "values")}


def with_lora(model, **options):
    import peft

    config = peft.LoraConfig(**{"r": 4, "lora_alpha": 3, "target_modules": "all-linear"} | options)
    return randomise(peft.get_peft_model(model, config))


def assert_whole(model, *operations):
    """Every layer has run in C at every call, and so have these."""
    report = fusedlm.report(model)
    assert "layer" not in report.declined and not report.fallbacks, str(report)
    assert all(report.fused_calls.get(name) for name in ("layer", *operations)), str(report)


def assert_trains_as_stock(stock, fused, **passes):
    """`passes`: how many backward passes of each core a step takes."""
    for batch in (padded(), packed(), plain() | {"use_cache": False}):
        with launches() as ran:
            actual = step(fused.train(), batch)
        assert_same(actual, step(stock.train(), batch), floor=1e-6)
        assert {core: ran[f"{core}_half_backward"] for core in passes} == passes
    assert_whole(fused, "skip_padding")


def assert_skips_padding(model):
    """A call counts as fused even if something then reads its padding, so this asks for the share."""
    fusedlm.patch_model(model.train())(**padded()).loss.backward()
    assert fusedlm.report(model).skipped["skip_padding"] > 0.05


def assert_generates_as_stock(stock, fused, prompts=None):
    prompts = prompts or {name: x[:, 2:] for name, x in left_padded().items()}
    with launches() as ran:
        actual = generate(fused, prompts)
    expected = generate(stock, prompts)
    assert_same(torch.stack(actual.logits), torch.stack(expected.logits))
    is_real = torch.nn.functional.pad(prompts["attention_mask"], (0, STEPS - 1), value=1)[:, None, :, None]
    assert_same(*({name: x * is_real[:, :, -x.size(2) :] for name, x in cached(y).items()} for y in (actual, expected)))
    assert ran["decoder_step"] == STEPS - 1
    assert_whole(fused, "generate")


def assert_near_stock_in_fp8(model):
    """The recipe has tests of its own. A gradient that lacked a term, or a scale, would be off by about its size."""
    (stock, fused), batch = stock_and_fused(model.train(), fp8=True), plain()
    actual, expected = step(fused, batch), step(stock, batch)
    errors = {name: float(torch.dist(actual[name], x) / x.norm()) for name, x in expected.items()}
    assert 0.01 < max(errors.values()) < 0.5, errors
    assert fusedlm.report(fused).fused_calls["fp8"] >= 2 * len(model.model.layers)


def assert_accurate_in(dtype, model, autocast=None):
    """A training step, and the logits of generation along the fused model's own tokens."""
    model = model if autocast else model.to(dtype)
    exact, (stock, fused), batch = eager_twin(model).float(), stock_and_fused(model), padded()
    results = [step(each.train(), batch, autocast=autocast) for each in (fused, stock)]
    assert_as_accurate(*results, step(exact.train(), batch), dtype, floor=1e-3)

    prompts = to(fused.device, left_padded())
    with torch.autocast(fused.device.type, dtype, enabled=autocast is not None), torch.no_grad():
        output = generate(fused, prompts)
        mask = torch.nn.functional.pad(prompts["attention_mask"], (0, STEPS - 1), value=1)
        inputs = {"attention_mask": mask, "position_ids": (mask.cumsum(1) - 1).clamp(0)}
        theirs = stock.eval()(output.sequences[:, :-1], **inputs).logits
    with torch.no_grad():
        right = exact.eval()(output.sequences[:, :-1], **inputs).logits
    logits = torch.stack(output.logits, 1), theirs[:, -STEPS:].float(), right[:, -STEPS:]
    assert_as_accurate(*({"logits": each} for each in logits), dtype)
    assert_whole(fused, "generate", "skip_padding")


def decoded_logits(model, shapes):
    """For prompts of each shape: fusedlm's in bfloat16, and along the same tokens stock's and stock's in float32."""
    exact, (stock, fused) = eager_twin(model.bfloat16().eval()).float(), stock_and_fused(model)
    for shape in shapes:
        output = generate(
            fused, {"input_ids": torch.randint(3, VOCAB, shape), "attention_mask": torch.ones(shape).long()}
        )
        with torch.no_grad():
            others = [each(output.sequences[:, :-1]).logits[:, -STEPS:].float() for each in (stock, exact)]
        yield [{"logits": logits} for logits in (torch.stack(output.logits, 1), *others)]
    assert_whole(fused, "generate")

"""Heads that are quantised, have a LoRA adapter, or are frozen in float32."""

import copy
import functools
import gc
import weakref

import pytest
import torch
import torch.nn.functional as F
import transformers
from parity import assert_as_accurate, assert_same, launches, step, stock_and_fused, to
from zoo import VOCAB, build, left_padded, padded, plain

import fusedlm

BF16, HEAD = torch.bfloat16, "fused_linear_cross_entropy"
NF4 = pytest.param("nf4", marks=pytest.mark.slow)
PACKED, BASES = [NF4, "fp8"], ["float", NF4, "fp8"]
pytestmark = pytest.mark.filterwarnings("ignore:.*(tie_word_embeddings|rounding errors)")


def in_4_bits(head):
    bnb = pytest.importorskip("bitsandbytes")
    packed = bnb.nn.Linear4bit(head.in_features, head.out_features, bias=False, quant_type="nf4", device="meta")
    options = {"compress_statistics": True, "quant_type": "nf4", "module": packed}
    packed.weight = bnb.nn.Params4bit(head.weight.data.cpu(), False, **options).to(head.weight.device)
    packed.bias, packed.support_avx512bf16_for_cpu = head.bias, False  # or stock's inference would repack it
    return packed


def in_8_bits(head):
    kind = pytest.importorskip("transformers.integrations.finegrained_fp8").FP8Linear
    packed = kind(head.in_features, head.out_features, block_size=(32, 32)).to(head.weight.device)
    packed.weight.data = (head.weight.data.float() * 64).to(torch.float8_e4m3fn)
    packed.weight_scale_inv.data.uniform_(1 / 128, 1 / 32)
    packed.requires_grad_(False).bias = head.bias
    return packed


def fp8_forward(head, x):
    """FP8Linear's own needs Triton, and rounds its input to 8 bits."""
    scales = head.weight_scale_inv.repeat_interleave(32, 0).repeat_interleave(32, 1)[: head.out_features]
    bias = None if head.bias is None else head.bias.to(x.dtype)
    return F.linear(x, (head.weight.float() * scales).to(x.dtype), bias).to(x.dtype)


def base_of(model):
    return getattr(model.lm_head, "base_layer", model.lm_head)


def model_with(base, lora=None, model_type="llama", device="cpu", dtype=torch.float32, **settings):
    if base == "nf4" and torch.device(device).type == "cuda":  # bitsandbytes' own kernel faults on an odd size
        settings["vocab_size"] = VOCAB + -VOCAB % 8
    model = build(model_type, **{"tie_word_embeddings": False} | settings).to(device, dtype)
    if base != "float":
        model.lm_head = {"nf4": in_4_bits, "fp8": in_8_bits}[base](model.lm_head)
        model.is_loaded_in_4bit = base == "nf4"
    if lora is not None:
        peft = pytest.importorskip("peft")
        lora = {"r": 4, "lora_alpha": 12, "target_modules": ["q_proj", "lm_head"], "init_lora_weights": False} | lora
        model = peft.get_peft_model(model, peft.LoraConfig("CAUSAL_LM", **lora))
    return model.train()


def pair(*args, switches=(), **settings):
    stock, fused = stock_and_fused(model_with(*args, **settings), **dict(switches))
    if type(head := base_of(stock)).__name__ == "FP8Linear":
        head.forward = functools.partial(fp8_forward, head)
    return stock, fused


def seeded(model, batch, **options):
    torch.manual_seed(2)
    return step(model, batch, **options)


def assert_fused_like_stock(stock, fused, batch, **options):
    with launches() as ran:
        assert_same(seeded(fused, batch, **options), seeded(stock, batch, **options))
    assert (ran["head_forward"], ran["head_backward"]) == (1, 1) and HEAD not in fusedlm.report(fused).fallbacks


def with_logits(output):
    """Its gradient reaches the head through the fused loss and through the logits, the skipped ones too."""
    return output.loss + output.logits[:2].sin().mean()


FORMS = {
    "alone": None,
    "lora": {},
    "dropout": {"target_modules": ["lm_head", "down_proj"], "rank_pattern": {"lm_head": 8}},
}


def dropping(models, rate=0.3):
    """On the head alone, since whole layers draw other masks than stock does."""
    for model in models:
        model.lm_head.lora_dropout["default"] = torch.nn.Dropout(rate)
    return models


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("base", BASES)
@pytest.mark.parametrize("model_type", ["llama", "phi"])  # whose head has a bias
def test_a_step_is_stocks(model_type, base, form):
    models, batch = pair(base, FORMS[form], model_type), padded()
    for model in dropping(models) if form == "dropout" else models:
        if base_of(model).bias is not None:
            base_of(model).bias.requires_grad_()
    assert_fused_like_stock(*models, batch)
    assert fusedlm.report(models[1]).fused_calls["skip_padding"] == 1
    assert_fused_like_stock(*models, batch, loss=with_logits)


@pytest.mark.parametrize("base", BASES)
def test_log_probs(base):
    (stock, fused), batch = dropping(pair(base, {}, "gemma2", final_logit_softcapping=2.0)), plain()
    ramp = torch.linspace(-1, 2, 18)

    def of_logits(output):
        return (output.logits.log_softmax(-1)[:, :-1].gather(-1, batch["labels"][:, 1:, None])[..., 0] * ramp).mean()

    with launches() as ran:
        ours = seeded(fused, batch | {"return_log_probs": True}, loss=lambda out: (out.log_probs[:, :-1] * ramp).mean())
    assert_same(ours, seeded(stock, batch, loss=of_logits))
    assert ran["head_backward"] == 1


@pytest.mark.parametrize("mode", ["bfloat16", "autocast", "float32_under_autocast"])
@pytest.mark.parametrize("form", ["alone", "lora"])
@pytest.mark.parametrize("base", BASES)
def test_in_16_bits_it_is_as_accurate_as_stock(base, form, mode, device):
    dtype, autocast = BF16 if mode != "float32_under_autocast" else torch.float32, None if mode == "bfloat16" else BF16
    (stock, fused), batch = pair(base, FORMS[form], device=device, dtype=dtype), padded()
    for model in stock, fused:
        base_of(model).requires_grad_(False)
    wide = copy.deepcopy(stock).float()
    for loss in lambda output: output.loss, with_logits:
        with launches() as ran:
            ours = step(fused, batch, loss, autocast)
        assert_as_accurate(ours, step(stock, batch, loss, autocast), step(wide, batch, loss), BF16)
        assert ran["head_backward"] == 1


@pytest.mark.parametrize("base", BASES)
def test_the_logits_have_the_mask_that_the_loss_had(base, device):
    fused = dropping(pair(base, {}, device=device, dtype=BF16), 0.5)[1]
    batch = to(device, padded())
    output, other = fused(**batch), fused(**batch)
    loss = F.cross_entropy(output.logits[:, :-1].float().flatten(0, 1), batch["labels"][:, 1:].flatten())
    assert abs(loss - output.loss) < 0.01 < abs(other.loss - output.loss)


@pytest.mark.parametrize("tied", [False, True])
def test_a_trained_base(tied):
    models = pair("float", {}, tie_word_embeddings=tied)
    for model in models:
        base_of(model).weight.requires_grad_()
    assert_fused_like_stock(*models, padded())
    assert_fused_like_stock(*models, padded(), loss=with_logits)
    assert fusedlm.report(models[1]).fused_calls.get("tied_embedding", 0) == 2 * tied


def test_a_forward_that_takes_the_loss_itself():
    lora = {"task_type": None, "target_modules": ["decoder"], "init_lora_weights": False, "lora_dropout": 0.3}
    peft, rates = pytest.importorskip("peft"), {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    model = peft.get_peft_model(build("bert", transformers.AutoModelForMaskedLM, **rates), peft.LoraConfig(**lora))
    assert_fused_like_stock(*stock_and_fused(model.train()), padded())


@pytest.mark.parametrize("base", ["float", NF4])
def test_disabled_and_merged(base):
    (stock, fused), batch = pair(base, {}), padded()
    with launches() as ran:
        with stock.disable_adapter(), fused.disable_adapter():
            assert_same(fused(**batch).loss, stock(**batch).loss)
        stock.merge_adapter(), fused.merge_adapter()
        assert_same(fused(**batch).loss, stock(**batch).loss)
    assert ran["head_forward"] == 2


@pytest.mark.parametrize("base", BASES)
def test_logits_outlive_a_change_of_the_adapter(base):
    (stock, fused), batch = pair(base, {}), plain()
    output = fused(**batch)
    output.loss.backward()
    torch.optim.SGD([weight for weight in fused.parameters() if weight.requires_grad], lr=1.0).step()
    fused.lm_head.lora_B["default"].weight.data.neg_()
    with fused.disable_adapter():
        assert_same(output.logits.detach(), stock(**batch).logits.detach())


@pytest.mark.parametrize("part", ["codes", "scales"])
@pytest.mark.parametrize("base", PACKED)
def test_logits_of_a_changed_weight_raise(base, part):
    fused = pair(base)[1]
    head, output = fused.lm_head, fused(**plain())
    scales = head.weight_scale_inv if base == "fp8" else head.weight.quant_state.absmax
    (head.weight if part == "codes" else scales).data.view(-1).view(torch.uint8)[-9] += 1
    with pytest.raises(RuntimeError, match="changed or freed"):
        output.logits.clone()


@pytest.mark.parametrize("base", BASES)
def test_a_kept_loss_keeps_no_scales_or_mask(base):
    fused = dropping(pair(base, {}))[1]
    output = fused(**plain())
    (loss := output.loss).backward()
    inputs = output.logits.recipe.projection._own
    gone = [weakref.ref(x) for x in (inputs.kept, inputs.packed and inputs.packed.scales) if x is not None]
    del output, inputs
    gc.collect()
    assert loss.grad_fn and not any(reference() is not None for reference in gone)


def second_adapter(model):
    model.add_adapter("other", copy.deepcopy(model.peft_config["default"]))
    model.base_model.set_adapter(["default", "other"])


def hook(model):
    model.lm_head.lora_B["default"].register_forward_hook(lambda module, args, output: -output)


@pytest.mark.parametrize(
    ("lora", "alter", "reason"),
    [
        ({"use_dora": True}, None, "an adapter is not plain LoRA"),
        ({}, second_adapter, "several adapters are active"),
        ({}, hook, "a module in it has hooks"),
    ],
)
def test_what_is_left_to_the_module(lora, alter, reason):
    models, batch = pair("float", lora), plain()
    for model in models if alter else ():
        torch.manual_seed(1)
        alter(model)
    with launches() as ran:
        assert_same(step(models[1], batch), step(models[0], batch))
    assert (ran["head_forward"], ran["cross_entropy_backward"]) == (0, 1)
    assert list(fusedlm.report(models[1]).fallbacks[HEAD]) == [reason]


def test_a_float32_adapter_is_not_narrowed_to_float16():
    fused = pair("float", {}, dtype=torch.float16)[1]
    with launches() as ran:
        step(fused, plain())
    assert not ran["head_forward"] and "float16 lacks the range" in str(fusedlm.report(fused))


def test_a_hook_on_all_modules_sees_the_adapter():
    fused, seen = pair("float", {})[1], []
    with torch.nn.modules.module.register_module_forward_hook(lambda module, *_: seen.append(module)):
        fused(**plain())
    assert fused.lm_head.lora_B["default"] in seen


@pytest.mark.parametrize("form", ["alone", "lora"])
@pytest.mark.parametrize("base", ["float", NF4])
def test_generate(base, form, device):
    dtype = torch.float32 if device.type == "cpu" else BF16
    stock, fused = (model.eval() for model in pair(base, FORMS[form], "phi", device, dtype))
    options = {"max_new_tokens": 5, "return_dict_in_generate": True, "output_logits": True, "do_sample": False}
    with launches() as ran:
        output = fused.generate(**(prompt := left_padded(device)), **options)
    mask = F.pad(prompt["attention_mask"], (0, 5), value=1)
    with torch.no_grad():
        expected = stock(
            input_ids=output.sequences, attention_mask=mask, position_ids=(mask.cumsum(1) - 1).clamp(min=0)
        )
    assert_same(torch.stack(output.logits[1:], 1), expected.logits[:, -5:-1].float(), 1e-4 if dtype != BF16 else 0.05)
    assert ran["decoder_step"] == 4 and output.logits[0].size(1) == stock.config.vocab_size

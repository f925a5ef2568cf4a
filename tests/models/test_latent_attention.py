"""Latent attention as a core, in training and in `generate`."""

import copy

import pytest
import torch
import transformers
from families import (
    assert_accurate_in,
    assert_generates_as_stock,
    assert_near_stock_in_fp8,
    assert_skips_padding,
    assert_trains_as_stock,
    assert_whole,
    cached,
    decoded_logits,
    generate,
    with_lora,
)
from ops.harness import guarded_memory
from parity import assert_as_accurate, assert_same, eager_twin, launches, step, stock_and_fused
from tiny import tiny
from zoo import VOCAB, left_padded, padded, plain, randomise

import fusedlm
from fusedlm._engine import decoder

pytestmark = pytest.mark.usefixtures("remembered_probes")

_YARN = {"rope_type": "yarn", "rope_theta": 100.0, "factor": 8.0, "original_max_position_embeddings": 16}
_YARN |= {"mscale": 1.0, "mscale_all_dim": 2.0}
DENSE = {"first_k_dense_replace": 2}
FORMS = {
    "DeepSeek-V3": ("deepseek_v3", {"rope_parameters": _YARN, "v_head_dim": 24}),
    "Moonlight": ("deepseek_v3", {"q_lora_rank": None, "rope_interleave": False, **DENSE}),
    "DeepSeek-V2": ("deepseek_v2", {"q_lora_rank": None, **DENSE}),
    "GLM-4.7-Flash": ("glm4_moe_lite", {"v_head_dim": 24}),
    "MiniCPM3": ("minicpm3", {}),
    "Mistral 4": ("mistral4", {}),
}
PUBLISHED = {  # own and shared channels, those of v, and the latent
    "deepseek_v3": (128, 64, 128, 512),
    "glm4_moe_lite": (192, 64, 256, 512),
    "minicpm3": (64, 32, 64, 256),
}


def model_of(form, **more):
    model_type, settings = FORMS[form]
    if model_type != "mistral4":
        return tiny(model_type, **settings | more)
    rope = _YARN | {"original_max_position_embeddings": 4, "factor": 32.0, "llama_4_scaling_beta": 0.5}
    config = tiny(model_type, transformers.AutoModel, rope_parameters=rope).config  # no Auto class gives it a head
    return randomise(transformers.Mistral4ForCausalLM(config))


@pytest.mark.parametrize("form", FORMS)
def test_it_trains_and_generates_as_stock(form):
    stock, fused = stock_and_fused(model_of(form))
    assert_trains_as_stock(stock, fused, latentattention=2)
    assert_generates_as_stock(stock, fused)


@pytest.mark.parametrize("form", FORMS)
def test_padding_is_skipped(form):
    assert_skips_padding(model_of(form))


def test_logits_of_scaled_hidden_states_are_stocks_at_the_padding():
    stock, fused = stock_and_fused(model_of("MiniCPM3").train())
    assert stock.config.logits_scaling != 1
    ids = torch.randint(3, 50, (2, 24))
    mask = (torch.arange(24) < torch.tensor([[24], [5]])).long()
    results = []
    for model in (stock, fused):
        output = model(ids, mask, labels=ids.masked_fill(mask == 0, -100))
        assert model is stock or fusedlm.report(fused).skipped["skip_padding"] > 0
        (output.loss + output.logits.square().mean()).backward()
        results.append([output.logits.detach(), *(weight.grad for weight in model.parameters())])
    torch.testing.assert_close(*results, rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize("model_type", PUBLISHED)
def test_published_heads_in_bfloat16(model_type, products):
    sizes = dict(
        zip(("qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim", "kv_lora_rank"), PUBLISHED[model_type], strict=True)
    )
    model = tiny(model_type, head_dim=sizes["qk_rope_head_dim"], **sizes, **DENSE).to(products)
    with guarded_memory():
        assert_accurate_in(torch.bfloat16, model)


def wide_model(device, q_rank):
    sizes = {"hidden_size": 2048, "intermediate_size": 2048, "num_attention_heads": 16, "num_key_value_heads": 16}
    config = transformers.DeepseekV3Config(vocab_size=VOCAB, num_hidden_layers=2, q_lora_rank=q_rank, **sizes, **DENSE)
    with device:
        return randomise(transformers.AutoModelForCausalLM.from_config(config))


@pytest.mark.parametrize("q_rank", [None, 1536])
def test_decoding_at_published_widths(q_rank, gpu):
    for results in decoded_logits(wide_model(gpu, q_rank), [(1, 600), (32, 128)]):
        assert_as_accurate(*results, torch.bfloat16)


@pytest.mark.parametrize("form", ["DeepSeek-V3", "DeepSeek-V2"])
def test_float32_weights_under_autocast(form, device):
    assert_accurate_in(torch.bfloat16, model_of(form, **DENSE).to(device), autocast=torch.bfloat16)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_lora_in_sixteen_bits(dtype, device):
    assert_accurate_in(dtype, with_lora(model_of("MiniCPM3")).to(device))


@pytest.mark.parametrize("targets", ["all-linear", ["kv_b_proj"], ["o_proj"]])
def test_lora(targets):
    stock, fused = stock_and_fused(with_lora(model_of("DeepSeek-V3", **DENSE), target_modules=targets))
    assert_trains_as_stock(stock, fused, latentattention=2)
    assert_generates_as_stock(stock, fused)


def test_dropout_has_one_mask_in_both_passes():
    """The backward pass expands the latent again. A step along the gradient must change the loss as it predicts."""
    model = with_lora(model_of("MiniCPM3", attention_dropout=0.2), lora_dropout=0.3)
    model, batch = fusedlm.patch_model(model).train(), plain()

    def loss_after(size):
        moved = {name: w + size * w.grad for name, w in model.named_parameters() if w.requires_grad}
        twin = copy.deepcopy(model)
        twin.load_state_dict(moved, strict=False)
        torch.manual_seed(1)
        return twin(**batch).loss.item()

    torch.manual_seed(1)
    model(**batch).loss.backward()
    slope = sum(w.grad.square().sum() for w in model.parameters() if w.requires_grad).item()
    assert (loss_after(1e-3) - loss_after(-1e-3)) / 2e-3 == pytest.approx(slope, rel=1e-2)
    assert_whole(model)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(reentrant):
    stock, fused = stock_and_fused(model_of("DeepSeek-V3").train())
    fused.gradient_checkpointing_enable({"use_reentrant": reentrant})
    batch = padded() | {"use_cache": False}
    assert_same(step(fused, batch), step(stock, batch), floor=1e-6)
    assert_whole(fused, "skip_padding")


@pytest.mark.slow
@pytest.mark.parametrize("form", ["DeepSeek-V3", "DeepSeek-V2"])
def test_compiled(form):
    torch.compiler.reset()
    (stock, fused), batch = stock_and_fused(model_of(form, **DENSE).train()), plain() | {"use_cache": False}
    for layer in fused.model.layers:
        layer.compile(backend="aot_eager", fullgraph=True)
    with launches() as ran:
        assert_same(step(fused, batch), step(stock, batch), floor=1e-6)
    assert ran["latentattention_half_backward"] == 2


def test_fp8():
    assert_near_stock_in_fp8(model_of("Moonlight", qk_rope_head_dim=16, head_dim=16))


def test_gradients_flow_through_the_returned_cache():
    def loss(output):
        return output.loss + sum(x.sin().mean() for x in cached(output).values())

    (stock, fused), batch = stock_and_fused(model_of("DeepSeek-V3")), plain() | {"use_cache": True}
    assert_same(step(fused, batch, loss), step(stock, batch, loss), floor=1e-6)
    assert_whole(fused)


def test_generate_goes_on_across_segments_and_from_its_own_cache(monkeypatch):
    monkeypatch.setattr(decoder, "SEGMENT_STEPS", 2)
    models, prompts = stock_and_fused(model_of("DeepSeek-V3")), {"input_ids": plain(2, 5)["input_ids"]}
    logits = []
    for model in models:
        first = generate(model, prompts)
        second = generate(model, {"input_ids": first.sequences}, past_key_values=first.past_key_values)
        logits.append(torch.stack(first.logits + second.logits))
    assert_same(*logits)
    assert fusedlm.report(models[1]).fused_calls["generate"] == 2


def test_decoding_never_expands_the_cache():
    fused = fusedlm.patch_model(model_of("Moonlight"))
    with launches() as ran:
        generate(fused, left_padded())
    assert (ran["latentattention_half_forward"], ran["decoder_step"]) == (2, 5)  # only the prompt is expanded


def test_the_report_says_why_a_batch_is_not_on_pages():
    (stock, fused), prompts = stock_and_fused(model_of("Moonlight").eval()), left_padded()
    assert torch.equal(*(model.generate(**prompts, max_new_tokens=4) for model in (fused, stock)))
    report = fusedlm.report(fused)
    assert report.fused_calls["generate"] == 1 and report.fallbacks == {
        "paged_cache": {"pages cannot hold a latent": 1}
    }


def test_a_bias_on_the_expansion_trains_but_is_not_decoded():
    model = model_of("Moonlight")
    for layer in model.model.layers:
        layer.self_attn.kv_b_proj.bias = torch.nn.Parameter(torch.randn(layer.self_attn.kv_b_proj.out_features))
    stock, fused = stock_and_fused(model)
    assert_trains_as_stock(stock, fused, latentattention=2)
    assert_same(
        *(torch.stack(generate(each, {"input_ids": torch.arange(9, 14)[None]}).logits) for each in (fused, stock))
    )
    assert "has a bias" in str(fusedlm.report(fused).fallbacks["generate"])


def _doubles_shared(expand):
    return lambda self, latent, shared: expand(self, latent, 2 * shared)


def _doubles_latent(expand):
    return lambda self, latent, shared: expand(self, 2 * latent, shared)


def _detaches_shared(expand):
    return lambda self, latent, shared: expand(self, latent, shared.detach())


def _reverses_heads(expand):
    def reverse(self, latent, shared):
        k, v = expand(self, latent, shared)
        return k.flip(1), v

    return reverse


@pytest.mark.parametrize("change", [_doubles_shared, _doubles_latent, _detaches_shared, _reverses_heads])
def test_a_near_miss_is_left_to_the_stock_code(change):
    model = model_of("Moonlight")
    kind = type(model.model.layers[0].self_attn)
    changed = type("ChangedAttention", (kind,), {"expand_kv": change(kind.expand_kv)})
    for layer in model.model.layers:
        layer.self_attn.__class__ = changed
    stock, fused, batch = eager_twin(model), fusedlm.patch_model(model), plain()
    with launches() as ran:
        assert_same(step(fused, batch), step(stock, batch), floor=1e-6)
    assert not ran["latentattention_half_forward"] and ran["mlp_half_backward"] == 2
    assert "its latent attention does more" in str(fusedlm.report(fused).declined["layer"])


def test_a_latent_of_an_odd_size_is_declined():
    fused = fusedlm.patch_model(model_of("Moonlight", kv_lora_rank=20))
    assert "no multiple of 8" in str(fusedlm.report(fused).declined["layer"])

"""Where the quantisers sit, and what a quantised model computes."""

import copy
import math
from collections import Counter

import pytest
import torch
import torch.nn.functional as F
import transformers

from fusedlm import _C, FallbackWarning
from fusedlm.quantization import add_qdq, quantizers
from fusedlm.quantization._kernels import _stock_fake_quantize, fake_quantize

from .encoders import MASKED, batch, build, calibrate, logits, slow_except

# Activations and weights, in one layer.
PER_LAYER = {"deberta": (18, 6), "deberta-v2": (20, 8), "deberta-v3": (18, 6), "deberta-talking": (17, 7)}


def test_each_layer_has_its_sites(name):
    names = [site for site in quantizers(add_qdq(build(name))) if ".layer.1." in site or ".albert_layers.0." in site]
    weights = sum(site.endswith("_weight_quantizer") for site in names)
    assert (len(names) - weights, weights) == PER_LAYER.get(name, (14, 6))


def test_every_linear_has_sites_heads_included(name):
    model = add_qdq(build(name, MASKED))
    linears = [key for key, module in model.named_modules() if isinstance(module, torch.nn.Linear)]
    assert {f"{key}._{kind}_quantizer" for key in linears for kind in ("input", "weight")} < set(quantizers(model))


@pytest.mark.parametrize("implementation", ["eager", None])
@slow_except("bert", "distilbert", "albert")
def test_each_site_acts_alone_and_none_leaves_the_eager_model(name, implementation):
    expected = logits(build(name, MASKED, attn_implementation="eager"))
    model = calibrate(build(name, MASKED, attn_implementation=implementation))
    for site in quantizers(model).values():
        site.disable()
    assert torch.equal(logits(model), expected)
    for key, site in quantizers(model).items() if implementation else ():
        site.enable()
        assert not torch.equal(logits(model), expected), key
        site.disable()


def test_quantised_logits_are_near_the_float_ones_and_come_from_the_kernels(name, device):
    model = build(name, MASKED).to(device)
    expected, real = logits(model), batch()["attention_mask"].bool()
    before = Counter(_C.call_counts())
    actual = logits(calibrate(model))
    calls = Counter(_C.call_counts()) - before
    assert 0 < (actual - expected)[real].norm() < 0.15 * expected[real].norm()
    assert calls["fake_quantize_forward"] >= len(quantizers(model))
    assert calls["absolute_max"] > calls["histogram"] > 0


def test_a_bert_layer_equals_one_written_out(device):
    model = calibrate(build("bert", transformers.AutoModel).to(device))
    layer, x = model.encoder.layer[0], torch.randn(2, 5, 16, device=device, requires_grad=True)

    def q(module, site, value):
        return _stock_fake_quantize(value.contiguous(), getattr(module, site).amax)

    def linear(module, value):
        weight = q(module, "_weight_quantizer", module.weight)
        return F.linear(q(module, "_input_quantizer", value), weight, module.bias)

    def add_and_norm(module, value, residual):
        branch = q(module, "layernorm_quantizer_0", linear(module.dense, value))
        return module.LayerNorm(branch + q(module, "layernorm_quantizer_1", residual))

    core = layer.attention.self
    query, key, value = (linear(m, x).view(2, 5, 2, 8).transpose(1, 2) for m in (core.query, core.key, core.value))
    scores = q(core, "matmul_quantizer_0", query) @ q(core, "matmul_quantizer_1", key.mT) * 8**-0.5
    context = q(core, "matmul_quantizer_2", scores.softmax(-1)) @ q(core, "matmul_quantizer_3", value)
    hidden = add_and_norm(layer.attention.output, context.transpose(1, 2).flatten(2), x)
    expected = add_and_norm(layer.output, F.gelu(linear(layer.intermediate.dense, hidden)), hidden)

    actual, upstream, leaves = layer(x), torch.randn_like(x), [x, *layer.parameters()]
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(*(torch.autograd.grad(y, leaves, upstream) for y in (actual, expected)))


@pytest.mark.parametrize("name", ["bert", "distilbert", "albert"])
def test_chunked_feed_forward_changes_nothing(name):
    inputs = [batch((8, 3))]
    whole, chunked = (calibrate(build(name, chunk_size_feed_forward=size), inputs) for size in (0, 2))
    torch.testing.assert_close(chunked.state_dict(), whole.state_dict())
    torch.testing.assert_close(logits(chunked, inputs[0]), logits(whole, inputs[0]))
    assert {getattr(module, "chunk_size_feed_forward", 2) for module in chunked.modules()} == {2}


def test_attention_weights_and_hidden_states_are_still_returned(name):
    options = {"output_attentions": True, "output_hidden_states": True}
    stock, model = build(name, attn_implementation="eager"), calibrate(build(name, attn_implementation="eager"))
    expected, actual = stock(**batch(), **options), model(**batch(), **options)
    for key in "attentions", "hidden_states":
        assert [x.shape for x in actual[key]] == [x.shape for x in expected[key]]


def test_other_attention_functions_are_refused():
    model = calibrate(build())
    model.config._attn_implementation_internal = "flash_attention_2"
    with pytest.raises(ValueError, match="'eager' or 'sdpa', not 'flash_attention_2'"):
        model.bert.encoder.layer[0](torch.randn(1, 3, 16))


@pytest.mark.filterwarnings("ignore:`gradient_checkpointing_enable`")
@slow_except("bert", "distilbert")
def test_gradient_checkpointing_gives_the_same_gradients(name):
    model = calibrate(build(name)).train()
    if not model.supports_gradient_checkpointing:
        pytest.skip("the stock model has none")
    twin = copy.deepcopy(model)
    twin.gradient_checkpointing_enable()
    calls = []
    for each in model, twin:
        torch.manual_seed(0)
        loss = each(**batch(), labels=torch.tensor([0, 1, 1])).loss
        before = _C.call_counts()["fake_quantize_forward"]
        loss.backward()
        calls.append(_C.call_counts()["fake_quantize_forward"] - before)
    assert 0 == calls[0] < calls[1]
    torch.testing.assert_close(*([p.grad for p in each.parameters()] for each in (twin, model)))


def test_autocast(device):
    model = calibrate(build().to(device))
    with torch.autocast(device.type, torch.bfloat16):
        output = model(**batch(device=device), labels=torch.tensor([0, 1, 1], device=device))
    output.loss.backward()
    torch.testing.assert_close(output.logits.float(), logits(model), atol=0.1, rtol=0)
    assert all(p.grad.dtype == torch.float32 and p.grad.isfinite().all() for p in model.parameters())


def test_a_quantised_step_never_waits_for_the_gpu(gpu):
    layer = calibrate(build().to(gpu)).bert.encoder.layer[0]
    x = torch.randn(2, 5, 16, device=gpu)
    torch.cuda.set_sync_debug_mode("error")
    try:
        layer(x).sum().backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert layer.output.dense.weight.grad.isfinite().all()


@pytest.mark.slow
@pytest.mark.parametrize("name", ["bert", "albert"])
def test_torch_compile(name):
    model = calibrate(build(name, num_hidden_layers=1))
    compiled = torch.compile(model, backend="aot_eager", fullgraph=torch.__version__ >= "2.16")
    torch.testing.assert_close(logits(compiled, batch()), logits(model))


def test_the_operator_is_well_formed(device):
    x, amax = torch.randn(3, 8, device=device, requires_grad=True), torch.ones(3, device=device)
    torch.library.opcheck(torch.ops.fusedlm.fake_quantize.default, (x, amax, [True, False]))


def test_the_fallback_is_declared_and_equals_the_kernel(device):
    x = torch.randn(5, 301, device=device)
    x[0, :2] = torch.tensor([math.inf, -math.inf])
    amax, upstream = 1 + torch.rand(5, device=device), torch.randn_like(x)
    x.requires_grad_()
    for each in amax, amax[0]:
        expected, actual = fake_quantize(x, each), _stock_fake_quantize(x, each)
        assert torch.equal(actual, expected)
        assert torch.equal(*(torch.autograd.grad(y, x, upstream)[0] for y in (actual, expected)))
    with pytest.warns(FallbackWarning, match="no kernels for torch.float64"):
        wide = logits(calibrate(build().to(device, torch.float64)))
    torch.testing.assert_close(wide.float(), logits(calibrate(build().to(device))), atol=0.05, rtol=0)

"""The layer depth: which layers get it, and each kind of call that drops one to leaf depth."""

import copy
import pickle
from unittest import mock

import pytest
import torch
import transformers
from parity import assert_same, fused_layers, launches, step, stock_and_fused, to
from torch import nn
from transformers.models.llama.modeling_llama import LlamaDecoderLayer
from zoo import build, packed, padded, plain

import fusedlm
from fusedlm._hf.layers import decoder

pytestmark = pytest.mark.usefixtures("remembered_probes")


def reasons(model):
    return set(fusedlm.report(model).fallbacks.get("layer", ()))


def check(stock, fused, layers, batch=None):
    batch = batch or plain()
    with launches() as ran:
        actual = step(fused, batch)
    assert_same(actual, step(stock, batch))
    assert fused_layers(ran) == layers


def contents(cache):
    return {f"{name} {i}": getattr(layer, name) for i, layer in enumerate(cache.layers) for name in ("keys", "values")}


@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        ("gemma", {}),
        ("gemma3_text", {"sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"]}),
        ("smollm3", {"no_rope_layers": [1, 0]}),
        ("glm4", {}),
        ("starcoder2", {"norm_epsilon": 1e-2}),
    ],
)
def test_layouts_beyond_the_zoo(model_type, settings):
    stock, fused = stock_and_fused(build(model_type, **settings))
    check(stock, fused, 2, packed())
    assert not fusedlm.report(fused).fallbacks


class Renamed(nn.Module):
    """Llama's layer under other names, with one thing that a test may add."""

    def __init__(self, layer, extra):
        super().__init__()
        self.d, self.c, self.b, self.a = (
            layer.mlp,
            layer.post_attention_layernorm,
            layer.self_attn,
            layer.input_layernorm,
        )
        self.extra, self.layer_idx = extra, layer.self_attn.layer_idx

    def forward(self, x, attention_mask=None, position_embeddings=None, **kwargs):
        x = x + self.b(self.a(x), position_embeddings=position_embeddings, attention_mask=attention_mask)[0]
        return self.extra(self, x + self.d(self.c(x)))


@pytest.mark.parametrize(
    ("extra", "layers"),
    [
        (lambda layer, y: y, 2),
        (lambda layer, y: y.roll(1, 1), 0),
        (lambda layer, y: y.clamp(max=500), 0),
        (lambda layer, y: y if layer.training else 2 * y, 0),
        (lambda layer, y: y.float(), 0),
        (lambda layer, y: y * (1 + layer.layer_idx), 1),
    ],
    ids=["nothing", "shift", "clamp", "evaluation", "cast", "depth"],
)
def test_a_layer_is_judged_by_what_it_computes(extra, layers):
    model = build("llama")
    model.model.layers = nn.ModuleList(Renamed(layer, extra) for layer in model.model.layers)
    check(*stock_and_fused(model), layers, packed())


@pytest.mark.parametrize(
    ("switch", "attention", "mlp"),
    [("fuse_layers", 0, 0), ("rms_norm", 0, 0), ("attention", 0, 2), ("rope", 0, 2), ("swiglu", 2, 0)],
)
def test_a_switch_keeps_its_half_at_leaf_depth(switch, attention, mlp):
    (stock, fused), batch = stock_and_fused(build("llama"), **{switch: False}), plain()
    with launches() as ran:
        assert_same(step(fused, batch), step(stock, batch))
    assert (ran["attention_half_backward"], ran["mlp_half_backward"]) == (attention, mlp)
    assert "layer" in fusedlm.report(fused).declined


class Doubled(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


class Tagged(torch.Tensor):
    pass


def _prune_heads(layer):
    for projection in (layer.self_attn.q_proj, layer.self_attn.k_proj, layer.self_attn.v_proj):
        projection.weight = nn.Parameter(projection.weight[: len(projection.weight) // 2].clone())
    layer.self_attn.o_proj.weight = nn.Parameter(layer.self_attn.o_proj.weight[:, :32].clone())


def _wrap_forward(layer):
    forward = layer.mlp.forward
    layer.mlp.forward = lambda x: 2 * forward(x)


def _tag_weight(layer):
    layer.mlp.up_proj.weight = nn.Parameter(layer.mlp.up_proj.weight.detach().as_subclass(Tagged))


CHANGES = {
    "hook": (lambda layer: layer.mlp.down_proj.register_forward_hook(lambda _, x, y: 2 * y), "hooks"),
    "pre_hook": (lambda layer: layer.input_layernorm.register_forward_pre_hook(lambda _, x: x[0] + 1), "hooks"),
    "activation_hook": (lambda layer: layer.mlp.act_fn.register_forward_hook(lambda _, x, y: y + 1), "hooks"),
    "backward_hook": (lambda layer: layer.mlp.register_full_backward_hook(lambda _, dx, dy: (2 * dx[0],)), "hooks"),
    "forward": (_wrap_forward, "hooks"),
    "activation": (lambda layer: setattr(layer.mlp, "act_fn", nn.Tanh()), "replaced"),
    "projection": (lambda layer: setattr(layer.self_attn.v_proj, "__class__", Doubled), "Doubled"),
    "setting": (lambda layer: setattr(layer.self_attn, "scaling", 0.7), "`scaling` has changed"),
    "pruned": (_prune_heads, "resized"),
    "subclass": (_tag_weight, "Tagged is a tensor subclass"),
}


@pytest.mark.filterwarnings("ignore::fusedlm.FallbackWarning")
@pytest.mark.parametrize("name", CHANGES)
def test_a_change_after_patching_drops_that_layer_alone(name):
    change, reason = CHANGES[name]
    stock, fused = stock_and_fused(build("llama"))
    step(fused, plain())  # which leaves launches to replay
    for model in (stock, fused):
        change(model.model.layers[1])
    check(stock, fused, 1)
    (given,) = reasons(fused)
    assert reason in given


def test_hooks_on_all_modules_count_for_as_long_as_they_last():
    stock, fused = stock_and_fused(build("llama"))
    seen = []
    with nn.modules.module.register_module_forward_hook(lambda module, x, y: seen.append(module)):
        check(stock, fused, 0)
    assert fused.model.layers[0].mlp.down_proj in seen
    check(stock, fused, 2)


def test_a_hook_on_all_modules_may_change_an_activation():
    stock, fused = stock_and_fused(build("llama"))
    activation = type(stock.model.layers[0].mlp.act_fn)
    with nn.modules.module.register_module_forward_hook(lambda m, x, y: y + 1 if type(m) is activation else None):
        check(stock, fused, 0)


def test_a_hook_on_the_layer_itself_is_no_obstacle():
    stock, fused = stock_and_fused(build("llama"))
    for model in (stock, fused):
        model.model.layers[0].register_forward_hook(lambda _, x, y: 2 * y)
    check(stock, fused, 2)


def test_recording_outputs_leaves_the_depth_in_place():
    model = build("llama")
    model.set_attn_implementation("eager")
    stock, fused = stock_and_fused(model)
    batch = plain()
    actual, expected = (each(**batch, output_attentions=True) for each in (fused, stock))
    assert_same(torch.stack(actual.attentions), torch.stack(expected.attentions))
    assert reasons(fused) == {"it was given `output_attentions`"}

    with launches() as ran:
        actual, expected = (each(**batch, output_hidden_states=True) for each in (fused, stock))
    assert_same(torch.stack(actual.hidden_states), torch.stack(expected.hidden_states))
    assert ran["attention_half_forward"] == 2


def test_a_full_mask_runs_at_leaf_depth():
    stock, fused = stock_and_fused(build("llama"))
    batch = plain() | {"attention_mask": torch.randn(2, 1, 19, 19)}
    check(stock, fused, 0, batch)
    assert reasons(fused) == {"it was given a full 4-D mask"}


def test_an_argument_that_the_layer_acts_on_runs_at_leaf_depth():
    model = fusedlm.patch_model(build("gpt2"))
    with pytest.raises(ValueError, match="cross-attention"):
        model(**plain(), encoder_hidden_states=torch.randn(2, 3, 64), use_cache=False)


def test_a_norm_that_widens_the_residual_stream_runs_at_leaf_depth():
    model = build("glm4").bfloat16()
    model.model.layers[1].post_mlp_layernorm.float()
    fusedlm.patch_model(model)
    with torch.autocast("cpu", torch.bfloat16):
        assert model.model(plain()["input_ids"]).last_hidden_state.dtype == torch.float32
    assert fusedlm.report(model).fallbacks == {"layer": {"a norm would widen the residual stream": 1}}


@pytest.mark.parametrize("model_type", ["llama", "qwen3", "gemma2", "gpt2"])
def test_a_step_returns_a_cache_that_can_be_trained_through(model_type):
    stock, fused = stock_and_fused(build(model_type, sliding_window=4 if model_type == "gemma2" else None))
    first, second = plain(), plain(length=5)

    def two_chunks(model):
        cache = model(**first).past_key_values
        before = contents(cache)
        return before | step(model, second | {"past_key_values": cache})

    with launches() as ran:
        actual = two_chunks(fused)
    assert_same(actual, two_chunks(stock))
    assert (ran["attention_half_forward"], ran["attention_half_backward"]) == (2, 2)
    assert reasons(fused) == {"the cache holds earlier tokens"}


@pytest.mark.parametrize("model_type", ["llama", "mistral"])
def test_a_step_copies_nothing_into_a_cache_that_no_one_reads(model_type):
    model = fusedlm.patch_model(build(model_type))
    for grad in (True, False):
        with (
            torch.set_grad_enabled(grad),
            mock.patch.object(decoder, "_keys_and_values", wraps=decoder._keys_and_values) as made,
        ):
            cache = model(**plain()).past_key_values
            assert cache.get_seq_length() == 19 and made.call_count == 2 * (not grad)
            assert cache.layers[0].keys.size(2) == 19 and made.call_count == 2 - grad


def test_a_static_cache_runs_at_leaf_depth():
    stock, fused = stock_and_fused(build("llama").eval())
    tokens = plain()["input_ids"]
    with torch.no_grad():
        logits = [m(tokens, past_key_values=transformers.StaticCache(m.config, 19)).logits for m in (fused, stock)]
    assert_same(*logits)
    assert reasons(fused) == {"its cache is a StaticCache"}


@pytest.mark.parametrize("name", ["attn_pdrop", "resid_pdrop"])
def test_dropout_follows_the_mode_and_the_rate(name):
    stock, fused = stock_and_fused(build("gpt2", **{name: 0.5}))
    batch = plain()
    with launches() as ran:
        assert step(fused, batch)["loss"] != step(fused, batch)["loss"]
    assert fused_layers(ran) == 4
    check(stock.eval(), fused.eval(), 2)
    for module in fused.train().modules():
        if isinstance(module, nn.Dropout):
            module.p = 0.0
    check(stock, fused, 2)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_repeats_each_layer_once_at_either_depth(reentrant):
    stock, fused = stock_and_fused(build("llama"))
    fused.gradient_checkpointing_enable({"use_reentrant": reentrant})
    fused.model.layers[0].__class__ = type("Sharded", (LlamaDecoderLayer,), {})  # as FSDP2 does
    fused.model.layers[1].mlp.register_forward_hook(lambda *_: None)
    batch = padded()
    with launches() as ran:
        assert_same(step(fused, batch), step(stock, batch))
    assert (ran["attention_half_forward"], ran["attention_half_backward"]) == (2, 1)
    assert (ran["attention_forward"], ran["attention_backward"]) == (4, 2)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_runs_its_own_weights(clone):
    stock, fused = stock_and_fused(build("gemma2"))
    twin = clone(fused)
    fused.model.layers[0].mlp.up_proj.weight.data.zero_()
    check(stock, twin, 2)


@pytest.mark.slow
def test_it_compiles_whole(device):
    dtype = torch.bfloat16 if device.type == "cuda" else torch.float32
    model, batch = fusedlm.patch_model(build("qwen3").to(device, dtype)), to(device, plain())
    expected = step(model, batch | {"skip_logits": False})
    model.compile(backend="aot_eager", fullgraph=True)
    with launches() as ran:
        assert_same(step(model, batch | {"skip_logits": False}), expected, 2e-2 if device.type == "cuda" else 1e-4)
    assert fused_layers(ran) == 2

"""The forms that a half may take, on the models that have them, and the cores that are left to the stock code."""

import copy
import pickle

import peft
import pytest
import torch
import transformers
from parity import assert_as_accurate, assert_same, eager_twin, fused_layers, launches, step, stock_and_fused, to
from tiny import tiny
from zoo import left_padded, packed, padded, plain

import fusedlm
from fusedlm._hf.layers.decoder import _checkpoints

_LATE_SCALING = {"rope_type": "default", "rope_theta": 1e4, "llama_4_scaling_beta": 0.5}
WHOLE = {
    "post-norms only, and norms of all of q and k": ("olmo2", {}),
    "post-norms only, and a layer without RoPE": ("exaone4", {}),
    "multipliers": ("granite", {"residual_multiplier": 0.3, "embedding_multiplier": 3.0, "logits_scaling": 2.0}),
    "a multiplier after a post-norm": ("hyperclovax", {"residual_multiplier": 0.7}),
    "in parallel, from one norm": ("cohere", {}),
    "in parallel, with a partial RoPE": ("phi", {}),
    "in parallel, with q, k and v by head": ("gpt_neox", {}),
    "q, k and v by head": ("gpt_neox", {"use_parallel_residual": False}),
    "sinks": ("flint", {}),
    "a clamp": ("olmo", {"clip_qkv": 0.3}),
    "squared ReLU": ("arcee", {}),
    "LayerNorm with 1 + weight": ("nemotron", {}),
    "a factor for each query": (
        "ministral3",
        {"rope_parameters": _LATE_SCALING | {"original_max_position_embeddings": 4}},
    ),
}
PARTLY = {  # how many attention halves and MLP halves run in C
    "experts": ("qwen3_moe", {}, 2, 0),
    "sinks and experts": ("gpt_oss", {}, 2, 0),
    "a gate, and a dense first layer": ("afmoe", {}, 2, 1),
    "shared experts beside the others": ("granitemoeshared", {"residual_multiplier": 0.3}, 2, 2),
    "experts beside attention": ("cohere2_moe", {}, 2, None),
    "a delta net and experts": ("qwen3_next", {}, 1, 0),
    "a state space": ("jamba", {}, 1, None),
    "a convolution": ("lfm2_moe", {}, 1, None),
    "latent attention of an odd size": ("minicpm3", {"kv_lora_rank": 20}, 0, 2),
    "a LayerNorm of each head": ("phi", {"qk_layernorm": True}, 0, 2),
    "heads of 12": ("llama", {"head_dim": 12}, 0, 2),
}


def pair(model_type, settings, *_, **switches):
    if model_type not in transformers.CONFIG_MAPPING:
        pytest.skip(f"this transformers has no {model_type}")
    torch.manual_seed(0)
    stock = tiny(model_type, **settings).eval()
    return stock, fusedlm.patch_model(copy.deepcopy(stock), **switches)


def right_padded():
    batch = plain(3, 24)
    batch["attention_mask"] = (torch.arange(24) < torch.tensor([[24], [5], [11]])).long()
    return batch | {"labels": batch["input_ids"].where(batch["attention_mask"] == 1, -100)}


def skips(model):
    report = fusedlm.report(model)
    return "skip_padding" in report.fused and "skip_padding" not in report.fallbacks


@pytest.mark.parametrize("form", WHOLE)
def test_a_whole_layer_trains_and_generates_as_stock(form):
    stock, fused = pair(*WHOLE[form])
    for batch in (right_padded(), packed() | {"use_cache": False}):
        with launches() as ran:
            actual = step(fused, batch)
        assert_same(actual, step(stock, batch))
        assert fused_layers(ran) >= 2

    prompts = left_padded()
    options = {"max_new_tokens": 5, "min_new_tokens": 5, "output_logits": True, "return_dict_in_generate": True}
    with launches() as ran:
        actual, expected = (model.generate(**prompts, do_sample=False, **options) for model in (fused, stock))
    assert_same(torch.stack(actual.logits), torch.stack(expected.logits))
    assert ran["decoder_step"] == 4 and not fusedlm.report(fused).fallbacks


@pytest.mark.parametrize("form", [*WHOLE, *PARTLY])
def test_sixteen_bits_on_a_gpu(form, gpu):
    model_type, settings, *counts = (WHOLE | PARTLY)[form]
    model = pair(model_type, settings)[0].to(gpu, torch.bfloat16)
    exact, (stock, fused), batch = eager_twin(model).float(), stock_and_fused(model), right_padded()
    with launches() as ran:
        actual = step(fused, batch)
    if counts:  # a router may choose otherwise after any rounding
        assert_same(actual["loss"], step(exact, batch)["loss"], 3e-2)
        assert bool(ran["attention_half_backward"]) == bool(counts[0])
        return
    results = actual, step(stock, batch), step(exact, batch)
    if "clip_qkv" in settings:  # a rounding at the limit turns a gradient on or off; test_half_forms.py has those
        results = [{name: result[name] for name in ("loss", "output")} for result in results]
    assert_as_accurate(*results, torch.bfloat16)
    prompts = to(gpu, left_padded())
    output = fused.generate(
        **prompts, max_new_tokens=5, min_new_tokens=5, output_logits=True, return_dict_in_generate=True
    )
    mask = torch.nn.functional.pad(prompts["attention_mask"], (0, 4), value=1)
    inputs = {
        "input_ids": output.sequences[:, :-1],
        "attention_mask": mask,
        "position_ids": (mask.cumsum(1) - 1).clamp(0),
    }
    with torch.no_grad():
        logits = [{"logits": model(**inputs).logits[:, -5:].float()} for model in (stock, exact)]
    assert_as_accurate({"logits": torch.stack(output.logits, 1)}, *logits, torch.bfloat16)
    assert not fusedlm.report(fused).fallbacks


@pytest.mark.parametrize("form", PARTLY)
def test_an_opaque_core_costs_only_itself(form):
    (stock, fused), (attentions, mlps), batch = pair(*PARTLY[form], experts=False), PARTLY[form][2:], right_padded()
    with launches() as ran:
        actual = fused(**batch)
        actual.loss.backward()
    expected = stock(**batch)
    expected.loss.backward()
    assert_same(
        *({name: w.grad for name, w in model.named_parameters() if w.grad is not None} for model in (fused, stock))
    )
    assert ran["attention_half_backward"] == attentions and mlps in (None, ran["mlp_half_backward"])
    assert skips(fused) and "is a stock module" in str(fusedlm.report(fused).declined["layer"])
    assert_same(actual.logits, expected.logits)  # at the padding too


@pytest.mark.parametrize("model_type", ["qwen3_5_text", "jamba", "lfm2_moe"])
def test_a_stock_mixer_sees_left_padding_and_holes_and_fills_its_cache(model_type):
    (stock, fused), batch = pair(model_type, {}), right_padded()
    batch["attention_mask"][1, 2] = batch["attention_mask"][2, :3] = 0
    batch["labels"][1, 2:4] = batch["labels"][2, :4] = -100
    following = {
        "input_ids": batch["input_ids"][:, :1],
        "attention_mask": torch.nn.functional.pad(batch["attention_mask"], (0, 1), value=1),
    }
    with torch.no_grad():
        actual, expected = (model(**batch, use_cache=True) for model in (fused, stock))
        assert_same(actual.loss, expected.loss)
        assert skips(fused)
        logits = [
            model(**following, cache=out.past_key_values).logits for model, out in ((fused, actual), (stock, expected))
        ]
    assert_same(*logits)


def test_router_logits_and_the_balancing_loss_are_stocks():
    (stock, fused), batch = pair("qwen3_moe", {"output_router_logits": True}), right_padded()
    with launches() as ran:
        actual, expected = fused(**batch), stock(**batch)
    assert_same(torch.stack(actual.router_logits), torch.stack(expected.router_logits))
    assert_same(actual.aux_loss, expected.aux_loss)
    assert ran["attention_half_forward"] == 2


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("model_type", ["cohere", "qwen3_next"])
def test_lora_under_checkpointing(model_type, reentrant):
    config = peft.LoraConfig(
        r=4,
        target_modules=["q_proj", "o_proj", "down_proj", "out_proj"][: 3 + (model_type != "cohere")],
        init_lora_weights=False,
    )
    stock, fused = stock_and_fused(peft.get_peft_model(tiny(model_type), config).train())
    for model in (stock, fused):
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        model.enable_input_require_grads()
    batch = right_padded() | {"use_cache": False}
    with launches() as ran:
        assert_same(step(fused, batch), step(stock, batch))
    assert ran["attention_half_backward"] and skips(fused)


def test_a_hook_on_an_opaque_core_sees_the_whole_batch():
    (stock, fused), batch, seen = pair("qwen3_moe", {}, experts=False), right_padded(), []
    for model in (fused, stock):
        model.model.layers[1].mlp.register_forward_hook(lambda module, args, y: seen.append(y.detach()))
        model(**batch)
    assert_same(*seen)


def test_an_opaque_core_may_be_replaced_and_a_patched_model_copied():
    (stock, fused), batch = pair("qwen3_moe", {}), padded()
    step(fused, batch)
    for model in (stock, fused):
        model.model.layers[0].mlp = torch.nn.Tanh()
    for model in (fused, copy.deepcopy(fused), pickle.loads(pickle.dumps(fused))):
        with launches() as ran:
            assert_same(step(model, batch), step(stock, batch))
        assert ran["attention_half_backward"] >= 2


@pytest.mark.parametrize(
    ("model_type", "settings"),
    [("seed_oss", {"residual_dropout": 0.5}), ("mbart", {"activation_dropout": 0.5, "dropout": 0.0})],
    ids=["after the MLP", "inside it"],
)
def test_functional_dropout_follows_the_mode(model_type, settings):
    (stock, fused), batch = pair(model_type, settings | {"attention_dropout": 0.0}), plain()
    assert_same(step(fused, batch), step(stock, batch))

    def spread(model):
        with torch.no_grad():
            return torch.stack([model.train()(**batch).logits for _ in range(40)]).var(0).mean()

    with launches() as ran:
        assert 0.8 < spread(fused) / spread(stock) < 1.25
    assert ran["mlp_half_forward"] == 80 and not fusedlm.report(fused).fallbacks


def test_generate_says_which_core_it_cannot_serve():
    (stock, fused), prompts = pair("qwen3_moe", {}, experts=False), left_padded()
    outputs = [model.generate(**prompts, max_new_tokens=3, do_sample=False) for model in (fused, stock)]
    assert torch.equal(*outputs)
    assert "`mlp` is a stock module" in str(fusedlm.report(fused).fallbacks["generate"])


@pytest.mark.parametrize("saved", ["norm", "layers.1"])
def test_the_padding_is_computed_with_pefts_trained_copies(saved):
    config = peft.LoraConfig(r=2, target_modules=["q_proj"], modules_to_save=[saved])
    (stock, fused), batch = [peft.get_peft_model(model, config) for model in pair("granite", {})], right_padded()
    for name, weight in (*stock.named_parameters(), *fused.named_parameters()):
        weight.data += 0.1 * ("modules_to_save" in name)
    assert_same(fused(**batch).logits, stock(**batch).logits)
    assert skips(fused)


def test_an_adapter_with_half_of_a_linears_members():
    config = peft.OFTConfig(oft_block_size=8, target_modules=["q_proj"], init_weights=False)
    stock, fused = stock_and_fused(peft.get_peft_model(tiny("granite"), config))
    batch = right_padded()
    assert_same(step(fused, batch), step(stock, batch))


@pytest.mark.parametrize(("model_type", "reused"), [("qwen3_5_text", "attention_mask"), ("ministral3", "position_ids")])
def test_an_input_may_be_overwritten_before_the_padding_is_read(model_type, reused):
    stock, fused = pair(model_type, {})
    batch = right_padded() | {"position_ids": torch.arange(50_000, 50_024).repeat(3, 1)}
    actual, expected = fused(**batch), stock(**batch)
    batch[reused].zero_()
    assert_same(actual.logits, expected.logits)
    assert skips(fused)


def test_a_small_unversioned_write_to_an_opaque_core_is_noticed():
    _, fused = pair("qwen3_moe", {})
    output = fused(**right_padded())
    fused.model.layers[1].mlp.experts.down_proj.data *= 1.01
    with pytest.raises(RuntimeError, match="weights have since changed"):
        output.logits.sum()


def test_the_padding_is_computed_round_a_core_that_adds_in_no_fixed_order(monkeypatch):
    (stock, fused), run, noise = pair("qwen3_moe", {}), torch.sum, torch.Generator().manual_seed(0)

    def noisy(x, *args, **kwargs):
        return run(x * (1 + 1e-6 * torch.randn(x.shape, generator=noise)), *args, **kwargs)

    batch = right_padded()
    expected = stock(**batch)
    monkeypatch.setattr(torch.Tensor, "sum", lambda x, *a, **k: (noisy if x.dim() == 3 else run)(x, *a, **k))
    actual = fused(**batch)
    assert not torch.equal(fused(**batch).logits, actual.logits)
    assert_same(actual.logits, expected.logits)


def test_experts_that_run_a_registered_function_are_given_the_padded_batch(monkeypatch):
    table = pytest.importorskip("transformers.integrations.moe").ALL_EXPERTS_FUNCTIONS
    monkeypatch.setitem(
        table, "centred", lambda experts, x, *routes: table["grouped_mm"](experts, x - x.mean(0), *routes)
    )
    stock, fused = pair("qwen3_moe", {})
    stock.config._experts_implementation = fused.config._experts_implementation = "centred"
    batch = right_padded()
    assert_same(step(fused, batch), step(stock, batch))


def test_a_mixers_hook_may_hook_the_next_half():
    logits, batch = [], plain()
    for model in pair("lfm2", {}):
        layer = model.model.layers[0]

        def double_the_mlp(*_, mlp=layer.feed_forward):
            mlp.register_forward_hook(lambda module, args, y: 2 * y)

        layer.conv.register_forward_hook(double_the_mlp)  # which a second call of the mixer would do twice
        logits.append(model(**batch).logits)
    assert_same(*logits)


@pytest.mark.parametrize("model_type", ["granite", "gpt_oss"])
def test_hooks_may_be_gone_when_a_checkpointed_layer_runs_again(model_type):
    gradients, batch = [], right_padded()
    for model in pair(model_type, {}):
        if not _checkpoints(type(model.model.layers[0]).forward):
            pytest.skip("this transformers checkpoints the whole call")
        model.train().gradient_checkpointing_enable({"use_reentrant": False})
        hooks = [part.register_forward_hook(lambda *_: None) for part in model.model.layers.modules()]
        loss = model(**batch).loss
        for hook in hooks:
            hook.remove()
        gradients.append(torch.autograd.grad(loss, model.get_input_embeddings().weight)[0])
    assert_same(*gradients)


@pytest.mark.parametrize(
    ("model_type", "settings"),
    [("olmo", {"clip_qkv": 0.0}), ("granite", {"attention_multiplier": 0.0}), ("granite", {"embedding_multiplier": 0})],
    ids=str,
)
def test_a_setting_of_zero_is_not_taken_for_none(model_type, settings):
    options = {"max_new_tokens": 2, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    options |= left_padded()
    assert_same(*(torch.stack(m.generate(**options).logits) for m in pair(model_type, settings)))


def test_a_value_on_the_clamps_limit_gets_the_gradient_that_torch_gives_it():
    stock, fused = pair("olmo", {"clip_qkv": 0.25, "attention_bias": True})
    for model in (stock, fused):
        values = model.model.layers[0].self_attn.v_proj
        values.weight.data[::3], values.bias.data[::3] = 0, 0.25
    batch = right_padded()
    with launches() as ran:
        assert_same(step(fused, batch), step(stock, batch))
    assert fused_layers(ran) == 2


@pytest.mark.filterwarnings("ignore:Initializing zero-element")
@pytest.mark.parametrize(("path", "rank"), [("self_attn.k_proj", 8), ("mlp.down_proj", 8), ("mlp.down_proj", 0)])
def test_a_projection_may_be_factored(path, rank):
    model = tiny("granite")
    for layer in model.model.layers:
        outputs, inputs = layer.get_submodule(path).weight.shape
        layer.set_submodule(path, torch.nn.Sequential(torch.nn.Linear(inputs, rank), torch.nn.Linear(rank, outputs)))
    (stock, fused), batch = stock_and_fused(model), right_padded()
    assert_same(fused(**batch).logits, stock(**batch).logits)


def test_bfloat16_weights_under_float16_autocast():
    models, batch = pair("granite", {}), plain()
    with torch.autocast("cpu", torch.float16):
        assert_same(*(model.bfloat16()(**batch).loss for model in models), tolerance=1e-2)


def test_a_child_may_be_called_module():
    model = tiny("granite").eval()
    model.model.layers[0].module = torch.nn.Identity()
    (stock, fused), batch = stock_and_fused(model), plain()
    assert_same(step(fused, batch), step(stock, batch))


def test_a_routers_jitter_is_stocks():
    results = []
    for model in pair("mixtral", {"router_jitter_noise": 0.3}):
        torch.manual_seed(0)
        results.append(step(model.train(), right_padded()))
    assert_same(*results[::-1])
    assert "noise" in str(fusedlm.report(model).fallbacks["skip_padding"])

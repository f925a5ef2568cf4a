"""Gemma 4's layers: borrowed keys and values, values from the keys, per-layer inputs, a scalar, and experts."""

import functools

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
from images import GEMMA4_TOWER
from ops.harness import guarded_memory
from parity import assert_as_accurate, assert_same, eager_twin, launches, step, stock_and_fused
from torch.utils.checkpoint import checkpoint
from zoo import SMALL, VOCAB, padded, plain, randomise

import fusedlm

pytestmark = pytest.mark.usefixtures("remembered_probes")

LOCAL, GLOBAL = "sliding_attention", "full_attention"
_ALL = SMALL | {"global_head_dim": 32, "sliding_window": 4, "final_logit_softcapping": 2.0}
_LARGE = {"layer_types": [LOCAL, GLOBAL], "hidden_size_per_layer_input": 0}
_LARGE |= {"attention_k_eq_v": True, "num_global_key_value_heads": 2}
FORMS = {
    "E2B": {
        "layer_types": [LOCAL, GLOBAL, LOCAL, LOCAL, GLOBAL],
        "num_kv_shared_layers": 3,
        "num_key_value_heads": 1,
        "use_double_wide_mlp": True,
        "hidden_size_per_layer_input": 16,
        "vocab_size_per_layer_input": VOCAB,
    },
    "31B": _LARGE | {"attention_bias": True},
    "26B-A4B": _LARGE | {"enable_moe_block": True, "num_experts": 6, "top_k_experts": 2, "moe_intermediate_size": 32},
}
PASSES = {
    "E2B": {"attention": 5, "mlp": 5, "perlayerinput": 5},
    "31B": {"attention": 2, "mlp": 2},
    "26B-A4B": {"attention": 2, "mlpandexperts": 2},
}
IMAGE, VIDEO, AUDIO = 3, 4, 5


def config_of(form, **more):
    settings = _ALL | FORMS[form] | more
    return transformers.Gemma4TextConfig(**settings | {"num_hidden_layers": len(settings["layer_types"])})


def with_scalars(model):
    for name, buffer in model.named_buffers():
        if name.endswith("layer_scalar"):
            buffer.uniform_(0.5, 1.2)
    for name, weight in randomise(model).named_parameters():
        if name.endswith("q_norm.weight"):  # the scores have no other scale
            weight.data *= len(weight) ** -0.5
        elif name.endswith("router.proj.weight"):
            weight.data *= 8
    return model


def model_of(form, **more):
    return with_scalars(transformers.AutoModelForCausalLM.from_config(config_of(form, **more)))


@pytest.mark.parametrize("form", FORMS)
def test_it_trains_and_generates_as_stock(form):
    stock, fused = stock_and_fused(model_of(form))
    assert_trains_as_stock(stock, fused, **PASSES[form])
    assert_generates_as_stock(stock, fused)


@pytest.mark.parametrize("form", FORMS)
def test_padding_is_skipped(form):
    assert_skips_padding(model_of(form))


@pytest.mark.parametrize("form", FORMS)
def test_published_heads_in_bfloat16(form, products):
    model = model_of(form, head_dim=256, global_head_dim=512, top_k_experts=6)  # every expert, lest a route flip
    with guarded_memory():
        assert_accurate_in(torch.bfloat16, model.to(products))


def wide_model(device):
    sizes = {"hidden_size": 1536, "intermediate_size": 6144, "num_attention_heads": 8, "sliding_window": 512}
    with device:
        return model_of("E2B", **sizes, head_dim=256, global_head_dim=512, hidden_size_per_layer_input=256)


def test_decoding_at_published_widths(gpu):
    for results in decoded_logits(wide_model(gpu), [(1, 600), (32, 128)]):
        assert_as_accurate(*results, torch.bfloat16)


@pytest.mark.parametrize("form", ["E2B", "26B-A4B"])
def test_float32_weights_under_autocast(form, device):
    assert_accurate_in(torch.bfloat16, model_of(form, top_k_experts=6).to(device), autocast=torch.bfloat16)


@pytest.mark.parametrize("form", ["E2B", "26B-A4B"])
def test_lora(form):
    stacks = ["experts.gate_up_proj", "experts.down_proj"] if form == "26B-A4B" else None
    stock, fused = stock_and_fused(with_lora(model_of(form), target_parameters=stacks))
    assert_trains_as_stock(stock, fused, **PASSES[form])
    assert_generates_as_stock(stock, fused)


@pytest.mark.parametrize("hooked", [None, 0, 2])
@pytest.mark.parametrize("reentrant", [False, True])
def test_borrowed_keys_get_their_gradients_under_checkpointing(reentrant, hooked):
    """Against stock with no checkpoints, since a reentrant one drops them. A hook leaves one layer to the leaves."""
    stock, fused = stock_and_fused(model_of("E2B").train())
    fused.gradient_checkpointing_enable({"use_reentrant": reentrant})
    if hooked is not None:
        fused.model.layers[hooked].self_attn.q_proj.register_forward_hook(lambda *_: None)
    for batch in (padded(), plain()):
        batch["use_cache"] = False
        with launches() as ran:
            assert_same(step(fused, batch), step(stock, batch), floor=1e-6)
        assert ran["attention_half_backward"] == 5 - (hooked is not None)
    if hooked is None:
        assert_whole(fused, "skip_padding")


class _Checkpointed(torch.nn.ModuleList):
    """With the layer's hooks inside, as in older releases."""

    def __init__(self, layer, reentrant):
        super().__init__([layer])
        self.reentrant = reentrant

    def forward(self, *args, **kwargs):
        return checkpoint(functools.partial(self[0], **kwargs), *args, use_reentrant=self.reentrant)


def _steer(layer, args, y):
    y.add_(0.1)


def test_a_hook_may_change_a_lenders_result_in_place_under_a_reentrant_checkpoint():
    (stock, fused), batch = stock_and_fused(model_of("E2B").train()), plain() | {"use_cache": False}
    for layer in (*stock.model.layers, *fused.model.layers):
        layer.register_forward_hook(_steer)
    for model in (stock, fused):
        model.model.layers = torch.nn.ModuleList(_Checkpointed(layer, model is fused) for layer in model.model.layers)
    assert_same(step(fused, batch), step(stock, batch), floor=1e-6)


@torch.no_grad()
def test_shared_keys_need_no_gradient_where_none_is_taken():
    fused = fusedlm.patch_model(model_of("E2B").train())
    shared = fused.model(plain()["input_ids"], return_shared_kv_states=True).shared_kv_states
    assert [x.requires_grad for pair in shared.values() for x in pair] == [False] * 4


def test_skipped_padding_has_stocks_values_and_gradients():
    batch = plain(3, 24)
    batch["attention_mask"] = (torch.arange(24) < torch.tensor([[24], [5], [11]])).long()
    batch["labels"][batch["attention_mask"] == 0] = -100
    stock, fused = stock_and_fused(model_of("E2B", sliding_window=22).train())  # so that each query sees a key
    results = [
        step(model, batch, lambda output: output.loss + output.logits.square().mean()) for model in (fused, stock)
    ]
    assert_same(*results, floor=1e-6)
    assert fusedlm.report(fused).fused_calls["skip_padding"] == 1


@pytest.mark.parametrize("data", [plain, padded])
def test_no_layer_makes_a_gradient_as_large_as_all_the_per_layer_inputs(data):
    fused, batch = fusedlm.patch_model(model_of("E2B").train()), data()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        fused(**batch).loss.backward()
    counts = {event.key: event.count for event in profile.key_averages()}
    assert counts["UnbindBackward0"] == 1 and "aten::select_backward" not in counts


def test_the_last_layers_take_only_the_tokens_whose_logits_are_kept():
    stock, fused = stock_and_fused(model_of("E2B").train())
    batch = {
        "input_ids": plain()["input_ids"],
        "attention_mask": torch.ones(2, 19, dtype=torch.long),
        "logits_to_keep": 5,
    }
    batch["attention_mask"][1, :6] = 0
    assert_same(
        *(step(model, batch, lambda output: output.logits.square().mean()) for model in (fused, stock)), floor=1e-6
    )
    assert_whole(fused)


def test_gradients_flow_through_the_returned_cache():
    def loss(output):
        return output.loss + sum(x.sin().mean() for x in cached(output).values())

    for form in ("E2B", "31B"):
        (stock, fused), batch = stock_and_fused(model_of(form)), plain() | {"use_cache": True}
        assert_same(step(fused, batch, loss), step(stock, batch, loss), floor=1e-6)
        assert_whole(fused)


def test_a_caller_who_asks_for_the_shared_keys_gets_stocks():
    (stock, fused), batch = stock_and_fused(model_of("E2B")), padded()
    batch = {name: x[:2] for name, x in batch.items()} | {"return_shared_kv_states": True}
    actual, expected = (model(**batch).shared_kv_states for model in (fused, stock))
    assert_same(*({kind: torch.stack(pair)[..., :11, :] for kind, pair in each.items()} for each in (actual, expected)))


def test_stocks_own_token_loop_borrows_from_its_cache():
    (stock, fused), prompts = stock_and_fused(model_of("E2B")), {"input_ids": plain(2, 7)["input_ids"]}
    with launches() as ran:
        logits = [torch.stack(generate(model, prompts, num_beams=2).logits) for model in (fused, stock)]
    assert_same(*logits)
    assert ran["attention_half_forward"] == 5 + 3 * 5 and not ran["decoder_step"]


@pytest.mark.slow
@pytest.mark.parametrize("form", ["E2B", "26B-A4B"])
def test_compiled(form):
    torch.compiler.reset()
    (stock, fused), batch = stock_and_fused(model_of(form).train()), plain() | {"use_cache": False}
    for layer in fused.model.layers:
        layer.compile(backend="aot_eager", fullgraph=True)
    with launches() as ran:
        assert_same(step(fused, batch), step(stock, batch), floor=1e-6)
    assert {core: ran[f"{core}_half_backward"] for core in PASSES[form]} == PASSES[form]


@pytest.mark.slow
def test_compiled_as_a_whole():
    torch.compiler.reset()
    (stock, fused), batch = stock_and_fused(model_of("E2B").train()), padded() | {"use_cache": False}
    with launches() as ran:
        loss = torch.compile(fused, backend="aot_eager")(**batch).loss
        loss.backward()
    assert_same(loss.detach(), step(stock, batch)["loss"])
    assert_same(
        *({name: weight.grad for name, weight in model.named_parameters()} for model in (fused, stock)), floor=1e-6
    )
    assert ran["attention_half_backward"] == 5


@pytest.mark.parametrize("form", ["E2B", "26B-A4B"])
def test_fp8(form):
    shallow = {"layer_types": [GLOBAL, GLOBAL], "num_kv_shared_layers": int(form == "E2B")}  # errors grow with depth
    assert_near_stock_in_fp8(model_of(form, top_k_experts=6, **shallow))


def test_a_scalar_is_read_at_each_call_and_is_not_trained_by_the_kernels():
    (stock, fused), batch = stock_and_fused(model_of("31B")), plain()
    step(fused, batch)
    for model in (stock, fused):
        model.model.layers[0].layer_scalar.fill_(2)
        model.model.layers[1].layer_scalar = torch.nn.Parameter(torch.tensor([0.5]))
    assert_same(step(fused, batch), step(stock, batch), floor=1e-6)
    assert fusedlm.report(fused).fallbacks["layer"] == {"its scalar is being trained": 1}


def test_router_logits_are_stocks():
    (stock, fused), batch = stock_and_fused(model_of("26B-A4B")), plain()
    logits = [
        model.model(batch["input_ids"], output_router_logits=True).get("router_logits") for model in (fused, stock)
    ]
    if logits[1] is not None:  # which older releases do not return
        assert_same(*map(torch.stack, logits))


def test_router_logits_with_skipped_padding():
    (stock, fused), batch = stock_and_fused(model_of("26B-A4B", sliding_window=19)), padded()
    batch = {name: x[:2] for name, x in batch.items()} | {"output_router_logits": True}
    actual, expected = (model(**batch) for model in (fused, stock))
    assert_same(actual.loss, expected.loss)
    if expected.get("router_logits") is not None:
        assert_same(torch.stack(actual.router_logits), torch.stack(expected.router_logits))


def _weighs_values(model):
    for layer in model.model.layers:
        layer.self_attn.v_norm = type(layer.self_attn.k_norm)(layer.self_attn.head_dim)


def _weighs_the_routers_norm(model):
    for layer in model.model.layers:
        layer.router.norm = type(layer.router.norm)(64)


def _squares_the_routes(model):
    class Router(type(model.model.layers[0].router)):
        def forward(self, hidden_states):
            probabilities, weights, indices = super().forward(hidden_states)
            return probabilities, weights * weights, indices

    for layer in model.model.layers:
        layer.router.__class__ = Router


def _adds_the_per_layer_input(model):
    class Layer(type(model.model.layers[0])):
        def forward(self, hidden_states, per_layer_input=None, **kwargs):
            return super().forward(hidden_states, per_layer_input + 1, **kwargs)

    for layer in model.model.layers:
        layer.__class__ = Layer


@pytest.mark.parametrize(
    ("form", "change"),
    [
        ("31B", _weighs_values),
        ("26B-A4B", _weighs_the_routers_norm),
        ("26B-A4B", _squares_the_routes),
        ("E2B", _adds_the_per_layer_input),
    ],
)
def test_a_near_miss_is_declined(form, change):
    change(model := model_of(form))
    stock, fused, batch = eager_twin(with_scalars(model)), fusedlm.patch_model(model), padded()
    assert_same(step(fused, batch), step(stock, batch), floor=1e-6)
    report = fusedlm.report(fused)
    assert "layer" in report.declined and "layer" not in report.fused


def vision_model(form, **more):
    tower = GEMMA4_TOWER | {"intermediate_size": 32, "num_hidden_layers": 1}
    tokens = {"image_token_id": IMAGE, "video_token_id": VIDEO, "audio_token_id": AUDIO}
    config = transformers.Gemma4Config(text_config=config_of(form, **more), vision_config=tower, **tokens)
    return with_scalars(transformers.Gemma4ForConditionalGeneration(config))


def with_images(left):
    """An image of four tokens in each row, of which the second is padded."""
    ids, mask = torch.randint(8, VOCAB, (2, 32)), torch.ones(2, 32, dtype=torch.long)
    ids[:, 8:12], mask[1, slice(0, 7) if left else slice(14, 32)] = IMAGE, 0
    places = torch.cartesian_prod(torch.arange(4), torch.arange(4)).expand(2, -1, -1)
    images = {"pixel_values": torch.rand(2, 16, 48), "image_position_ids": places}
    return {"input_ids": ids, "attention_mask": mask, "mm_token_type_ids": (ids == IMAGE).long(), **images}


@pytest.mark.parametrize(("form", "sees_ahead"), [("E2B", None), ("31B", "vision")])
def test_inside_the_vision_model(form, sees_ahead):
    stock, fused = stock_and_fused(vision_model(form, use_bidirectional_attention=sees_ahead))
    batch = with_images(left=False)
    batch["labels"] = batch["input_ids"].where((batch["attention_mask"] == 1) & (batch["input_ids"] != IMAGE), -100)
    with launches() as ran:
        assert_same(step(fused.train(), batch), step(stock.train(), batch), floor=1e-6)
    assert all(ran[f"{core}_half_backward"] >= count for core, count in PASSES[form].items())

    # The last makes it generate an image's token, which is embedded as padding.
    only_images = {"suppress_tokens": [token for token in range(VOCAB) if token != IMAGE]}
    text = {"input_ids": torch.randint(8, VOCAB, (1, 6))}
    for prompts, options in ((with_images(left=True), {}), (text, {}), (text, only_images)):
        assert_same(*(torch.stack(generate(model, prompts, **options).logits) for model in (fused, stock)))
    entries = [entry for entry in fusedlm.report(fused) if "vision" not in entry.module]
    calls = {entry.operation: entry.fused_calls for entry in entries}
    assert (calls["generate"], calls["skip_padding"]) == (3, 1) and not any(entry.fallbacks for entry in entries)


@pytest.mark.parametrize(("form", "sees_ahead"), [("E2B", None), ("31B", "vision")])
def test_generate_with_images_in_bfloat16(form, sees_ahead, device):
    model = vision_model(form, use_bidirectional_attention=sees_ahead).to(device, torch.bfloat16)
    exact, (stock, fused) = eager_twin(model).float(), stock_and_fused(model)
    one_token = {"suppress_tokens": [token for token in range(VOCAB) if token != IMAGE]}  # so that no path can part
    logits = [torch.stack(generate(each, with_images(left=True), **one_token).logits) for each in (fused, stock, exact)]
    assert_as_accurate(*({"logits": each} for each in logits), torch.bfloat16)
    assert fusedlm.report(fused).fused_calls["generate"] == 1

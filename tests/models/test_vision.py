"""Vision-language models in training, with images in a padded batch."""

import copy
import pickle
from unittest import mock

import peft
import pytest
import torch
from images import QWENS, labelled, vision_model, with_images
from parity import assert_as_accurate, assert_same, launches, step, stock_and_fused, to

import fusedlm
from fusedlm._compat.transformers import since
from fusedlm._fallback import Unsupported
from fusedlm._hf.layers.program import Programs
from fusedlm._hf.leaves.attention import Dispatcher

pytestmark = [
    pytest.mark.skipif(not since("5.17"), reason="older towers"),
    pytest.mark.usefixtures("remembered_probes"),
]
# With the width of an MLP. Qwen2.5-VL's is no multiple of 8.
PUBLISHED_HEADS = ("qwen3_vl", 64, 256), ("qwen3_vl", 72, 304), ("qwen2_5_vl", 80, 220), ("gemma3", 72, 304)


def in_tower(model, operation):
    return [entry for entry in fusedlm.report(model) if entry.operation == operation and "vis" in entry.module]


def assert_tower_is_fused(model, operation="layer"):
    entries = in_tower(model, operation)
    assert len(entries) == 2 and all(entry.fused_calls and not entry.stock_calls for entry in entries), entries


def assert_skipped(model):
    report = fusedlm.report(model)
    assert report.fused_calls["skip_padding"] == 1 and "skip_padding" not in report.fallbacks, report


@pytest.mark.parametrize("model_type", QWENS)
def test_padding_is_skipped_and_a_towers_blocks_are_halves(model_type):
    stock, fused = stock_and_fused(vision_model(model_type).train())
    batch = labelled(stock, left=model_type == "qwen2_vl")
    with launches() as ran:
        actual = step(fused, batch)
    assert_same(actual, step(stock, batch), floor=1e-6)
    assert any("visual.patch_embed" in name for name in actual)
    assert_skipped(fused)
    assert ran["attention_half_backward"] + ran["deltanet_half_backward"] == 4
    assert ran["attention_backward"] == ran["attention_half_backward"]
    assert_tower_is_fused(fused, "half" if model_type == "qwen2_vl" else "layer")  # QuickGELU has no kernel
    assert fusedlm.report(fused).fused_calls["patch_embedding"] == 1


def test_without_whole_layers_a_tower_still_attends_once_a_block():
    stock, fused = stock_and_fused(vision_model("qwen2_5_vl").train(), fuse_layers=False)
    batch = labelled(stock)
    with launches() as ran:
        assert_same(step(fused, batch), step(stock, batch), floor=1e-6)
    assert (ran["attention_backward"], ran["attention_half_backward"]) == (4, 0)


@pytest.mark.parametrize("autocast", [None, torch.bfloat16], ids=["bfloat16", "autocast"])
@pytest.mark.parametrize("tower", PUBLISHED_HEADS, ids=lambda tower: "-".join(map(str, tower)))
def test_published_head_sizes_in_16_bits(device, tower, autocast):
    model_type, head, mlp = tower
    heads = "num_attention_heads" if model_type == "gemma3" else "num_heads"
    exact = vision_model(model_type, hidden_size=2 * head, intermediate_size=mlp, **{heads: 2}).train().to(device)
    stock, fused = stock_and_fused(copy.deepcopy(exact).to(torch.float32 if autocast else torch.bfloat16))
    batch = labelled(exact, length=80, scale=2)
    results = [step(model, batch, autocast=autocast) for model in (fused, stock)]
    assert_as_accurate(*results, step(exact, batch), torch.bfloat16, floor=1e-3)  # a key's bias gets only rounding
    assert_skipped(fused)
    assert_tower_is_fused(fused)


@pytest.mark.parametrize("model_type", ["qwen2_vl", "qwen3_vl"])
def test_positions_are_stocks(device, model_type):
    stock, fused = stock_and_fused(vision_model(model_type))
    batch = to(device, with_images(stock, left=True))
    torch.testing.assert_close(*(model.model.get_rope_index(**batch) for model in (fused, stock)))


@pytest.mark.parametrize("trains", [False, True], ids=["frozen", "checkpointed"])
def test_a_tower_that_is_frozen_or_checkpointed(trains):
    stock, fused = stock_and_fused(vision_model("qwen2_5_vl").train())
    for model in (stock, fused):
        model.model.visual.requires_grad_(trains)
        model.gradient_checkpointing_enable({"use_reentrant": False})
    batch = labelled(stock)
    assert_same(step(fused, batch), step(stock, batch), floor=1e-6)
    assert_tower_is_fused(fused)


def test_a_hook_may_change_a_blocks_result_in_place_after_a_reentrant_checkpoint():
    stock, fused = stock_and_fused(vision_model("qwen3_vl").train())
    for model in (stock, fused):
        model.model.visual.blocks[0].register_forward_hook(lambda module, args, y: y.add_(0.1))
        model.gradient_checkpointing_enable({"use_reentrant": True})
    batch = labelled(stock)
    assert_same(step(fused, batch), step(stock, batch), floor=1e-6)


def test_a_copy_keeps_its_tower_and_ignores_the_texts_boundaries():
    stock, fused = stock_and_fused(vision_model("qwen3_vl").train())
    fused, batch, bounds = pickle.loads(pickle.dumps(fused)), labelled(stock, rows=1), torch.tensor([0, 40]).int()
    batch |= {"cu_seq_lens_q": bounds, "cu_seq_lens_k": bounds, "max_length_q": 40, "max_length_k": 40}
    assert_same(step(fused, batch), step(stock, batch), floor=1e-6)
    assert_tower_is_fused(fused)
    assert "get_rope_index" not in vars(fusedlm.unpatch_model(fused).model)


def test_a_block_that_changes_runs_its_own_code():
    stock, fused = stock_and_fused(vision_model("qwen3_vl").train())
    for model in (stock, fused):  # which would mix other numbers, were it given a batch
        model.model.visual.blocks[0].mlp.register_forward_hook(lambda module, args, y: y + y.mean(0))
    batch = labelled(stock)
    assert_same(step(fused, batch), step(stock, batch), floor=1e-6)
    assert fusedlm.report(fused).fallbacks["layer"] == {"a module in it has hooks": 1}


@pytest.mark.parametrize(
    "branch",
    [
        lambda block, x, bounds, **given: block.attn(block.norm1(x), bounds, **given).flip(0),
        lambda block, x, bounds, **given: block.attn(block.norm1(x), bounds[[0, -1]], **given),
    ],
    ids=["mixes-patches", "joins-images"],
)
def test_a_block_that_computes_something_else_is_not_taken(branch):
    model = vision_model("qwen3_vl").train()
    block = model.model.visual.blocks[0]

    class Other(type(block)):
        def forward(self, hidden_states, cu_seqlens, position_embeddings=None, **kwargs):
            x = hidden_states + branch(self, hidden_states, cu_seqlens, position_embeddings=position_embeddings)
            return x + self.mlp(self.norm2(x))

    block.__class__ = Other
    stock, fused = stock_and_fused(model)
    batch = labelled(stock)
    assert_same(step(fused, batch), step(stock, batch), floor=1e-6)
    assert [entry.fused for entry in in_tower(fused, "layer")] == [False, True]


@pytest.mark.slow
def test_a_compiled_tower_keeps_its_halves():
    torch.compiler.reset()
    stock, fused = (model.model.visual for model in stock_and_fused(vision_model("qwen3_vl").eval()))
    for block in fused.blocks:
        block.compile(backend="eager", fullgraph=True)
    grid = torch.tensor([[1, 4, 6], [1, 2, 2]])
    pixels = torch.randn(28, fused.patch_embed.proj.weight[0].numel())
    with launches() as ran:
        assert_same(*(tower(pixels, grid).pooler_output for tower in (fused, stock)))
    assert ran["attention_half_forward"] == 2


@pytest.mark.parametrize("reentrant", [None, False, True], ids=["full", "lora-checkpoints", "lora-reentrant"])
def test_logits_at_the_padding_have_gradients_through_deepstack(reentrant):
    model = vision_model("qwen3_vl", deepstack_visual_indexes=[0, 1]).train()
    batch = labelled(model)
    batch["attention_mask"][1, 3] = 0  # an image's token is skipped too
    batch["position_ids"] = torch.arange(40) * torch.arange(1, 4).view(3, 1, 1).expand(3, 3, 1)
    if reentrant is not None:
        adapter = peft.LoraConfig(target_modules=["qkv", "q_proj", "down_proj"], init_lora_weights=False)
        model = peft.get_peft_model(model, adapter)
    results = []
    for each in stock_and_fused(model):
        if reentrant is not None:
            each.gradient_checkpointing_enable({"use_reentrant": reentrant})
        output = each(**batch)
        (output.loss + output.logits.square().mean()).backward()
        gradients = {name: p.grad for name, p in each.named_parameters() if p.grad is not None}
        results.append(gradients | {"logits": output.logits.detach()})
    assert_same(results[1], results[0], floor=1e-6)
    assert reentrant or any("visual" in name for name in gradients)  # a reentrant one is given no trained input
    assert_tower_is_fused(each)
    assert_skipped(each)


def test_another_way_to_add_deepstack_features_is_declined():
    models = stock_and_fused(vision_model("qwen3_vl").train())
    for model in models:
        model.model.language_model._deepstack_process = lambda hidden, places, features: hidden + features.mean()
    batch = labelled(model)
    assert_same(*(step(model, batch) for model in reversed(models)), floor=1e-6)
    assert fusedlm.report(model).fallbacks["skip_padding"] == {"it was given `visual_pos_masks`": 1}


@pytest.mark.parametrize("case", ["right", "left", "holes", "text", "stock attention"])
def test_gemma_3_skips_padding_while_an_images_tokens_see_each_other(case, monkeypatch):
    stock, fused = stock_and_fused(vision_model("gemma3").train())
    batch = labelled(stock, left=case == "left")
    if case == "holes":  # one in an image, and one that has a label to predict
        batch["attention_mask"][0, [3, 20]] = 0
    if case == "text":
        batch = {name: batch[name] for name in ("attention_mask", "labels")} | {
            "input_ids": batch["input_ids"].clamp(min=8)
        }
    if case == "stock attention":
        for owner, name in ((Programs, "find"), (Dispatcher, "_launch")):
            monkeypatch.setattr(owner, name, mock.Mock(side_effect=Unsupported("planted")))
    assert_same(step(fused, batch), step(stock, batch), floor=1e-6)
    assert_skipped(fused)


def gemma4_towers(dtype=torch.float32, adapt=lambda tower: tower, **settings):
    """Stock and fused, with two images of which one is padded, and a loss."""
    model = vision_model("gemma4", **settings).train()
    batch = with_images(model)
    images = {"pixel_values": batch["pixel_values"], "pixel_position_ids": batch["image_position_ids"]}
    towers = stock_and_fused(adapt(model.model.vision_tower.to(dtype)))
    return *towers, images, lambda output: (output.last_hidden_state.float() + 1).square().mean()


@pytest.mark.parametrize("clips", [False, True], ids=["unclipped", "clipped"])
@pytest.mark.parametrize("case", ["plain", "gqa", "lora"])
def test_gemma_4s_tower_runs_in_halves(case, clips):
    adapter = peft.LoraConfig(target_modules=r".*_proj\.linear", init_lora_weights=False)
    options = {"gqa": {"num_key_value_heads": 1}, "lora": {"adapt": lambda tower: peft.get_peft_model(tower, adapter)}}
    stock, fused, *call = gemma4_towers(use_clipped_linears=clips, **options.get(case, {}))
    if case == "lora":
        fused.gradient_checkpointing_enable({"use_reentrant": False})
    with launches() as ran:
        assert_same(step(fused, *call), step(stock, *call), floor=1e-6)
    assert ran["attention_half_backward"] == ran["mlp_half_backward"] == 2
    assert not fusedlm.report(fused).fallbacks and not fusedlm.report(fused).declined


@pytest.mark.parametrize("case", ["bfloat16", "autocast", "lora"])
@pytest.mark.parametrize(("head", "clips"), [(72, False), (64, True)], ids=["72", "64-clipped"])
def test_gemma_4s_tower_in_16_bits(device, head, clips, case):
    """A rounding at a bound turns a gradient on or off, so there are enough patches for that to even out."""
    sizes = {"head_dim": head, "hidden_size": 128, "intermediate_size": 256, "position_embedding_size": 16}
    adapter = peft.LoraConfig(target_modules=r".*_proj\.linear", init_lora_weights=False)
    adapt = (lambda tower: peft.get_peft_model(tower, adapter)) if case == "lora" else lambda tower: tower
    exact, fused, images, loss = gemma4_towers(adapt=adapt, use_clipped_linears=clips, **sizes)
    places = torch.cartesian_prod(torch.arange(16), torch.arange(16)).repeat(2, 1, 1)
    places[1, 192:] = -1
    images = {"pixel_values": torch.rand(2, 256, images["pixel_values"].size(2)), "pixel_position_ids": places}
    dtype, autocast = (torch.float32, torch.bfloat16) if case == "autocast" else (torch.bfloat16, None)
    results = [step(model.to(device, dtype), images, loss, autocast) for model in (fused, copy.deepcopy(exact))]
    assert_as_accurate(*results, step(exact.to(device), images, loss), torch.bfloat16)
    assert fusedlm.report(fused).fused_calls["layer"] == 2 and not fusedlm.report(fused).fallbacks


def test_a_value_on_a_bound_gets_the_gradient_that_torch_gives_it():
    def adapt(tower):
        for layer in tower.encoder.layers:
            layer.input_layernorm.weight.data[::3] = layer.self_attn.v_proj.linear.weight.data[::3] = 0
            layer.self_attn.k_proj.input_min.zero_(), layer.self_attn.v_proj.output_max.zero_()
        return tower

    stock, fused, *call = gemma4_towers(adapt=adapt, use_clipped_linears=True)
    assert_same(step(fused, *call), step(stock, *call), floor=1e-6)
    assert fusedlm.report(fused).fused_calls["layer"] == 2


CHANGES = {
    "in place": (lambda linear: linear.output_max.data.fill_(0.25), None),
    "replaced": (lambda linear: setattr(linear, "input_min", torch.tensor(-0.25)), None),
    "off": (lambda linear: setattr(linear, "use_clipped_linears", False), "`use_clipped_linears` has changed"),
    "trained": (lambda linear: linear.input_max.requires_grad_(), "a clamp's bound is not a frozen tensor"),
    "by channel": (lambda linear: setattr(linear, "input_max", torch.linspace(0, 1, 32)), "input_max"),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_clipped_linears_bounds_are_read_at_each_call(name):
    (stock, fused, *call), (change, reason) = gemma4_towers(use_clipped_linears=True), CHANGES[name]
    before = step(fused, *call)["loss"]
    for tower in (stock, fused):
        change(tower.encoder.layers[0].mlp.up_proj)
    assert_same(after := step(fused, *call), step(stock, *call), floor=1e-6)
    reasons = fusedlm.report(fused).fallbacks.get("layer", {})
    assert any(reason in each for each in reasons) if reason else not reasons and after["loss"] != before


@pytest.mark.parametrize(
    "forward",
    [
        lambda self, x: self.linear(x).clamp(self.output_min, self.output_max),
        lambda self, x: self.linear(2 * x.clamp(self.input_min, self.input_max)).clamp(
            self.output_min, self.output_max
        ),
        lambda self, x: self.linear(x.clamp(self.input_min, self.input_max)).clamp(-self.output_max, self.output_max),
        lambda self, x: self.linear(x),
    ],
    ids=["result-only", "scaled", "computed-bound", "one-unclipped"],
)
def test_linears_that_clip_in_another_way_leave_the_attention_half(forward):
    def adapt(tower):
        linear = tower.encoder.layers[0].mlp.up_proj
        linear.__class__ = type("Other", (type(linear),), {"forward": forward})
        return tower

    stock, fused, *call = gemma4_towers(adapt=adapt, use_clipped_linears=True)
    with launches() as ran:
        assert_same(step(fused, *call), step(stock, *call), floor=1e-6)
    assert (ran["attention_half_backward"], ran["mlp_half_backward"]) == (2, 1)
    assert all("`mlp` is a stock module" in reason for reason in fusedlm.report(fused).declined["layer"])


@pytest.mark.slow
def test_a_compiled_clipped_tower_keeps_its_halves():
    torch.compiler.reset()
    stock, fused, *call = gemma4_towers(use_clipped_linears=True)
    fused.encoder.compile(backend="aot_eager")
    with launches() as ran:
        assert_same(step(fused, *call), step(stock, *call), floor=1e-6)
    assert ran["attention_half_backward"] == ran["mlp_half_backward"] == 2


def test_clipped_linears_stay_out_of_fp8():
    stock, fused, *call = gemma4_towers(use_clipped_linears=True)
    assert_same(step(fusedlm.patch_model(fused, fp8=True), *call), step(stock, *call), floor=1e-6)
    assert fusedlm.report(fused).fallbacks == {"fp8": {"clipped Linears have no FP8 kernels": 4}}


def _tie(tower):
    for layer in tower.encoder.layers:
        layer.self_attn.v_proj.linear.weight = layer.self_attn.k_proj.linear.weight
    return tower


def test_k_and_v_may_share_a_weight():
    stock, fused, *call = gemma4_towers(adapt=_tie)
    assert_same(step(fused, *call), step(stock, *call), floor=1e-6)
    assert fusedlm.report(fused).fused_calls["layer"] == 2


def test_the_leaf_rotates_along_two_axes(device):
    stock, fused, *call = gemma4_towers(head_dim=24)
    fusedlm.patch_model(fused, fuse_layers=False)
    with launches() as ran:
        assert_same(step(fused.to(device), *call), step(stock.to(device), *call), floor=1e-6)
    assert ran["rope"] == 8 and not ran["halves_forward"]


def test_positions_with_one_axis_leave_a_block_to_stock():
    *towers, _, _ = gemma4_towers()
    x, tables, positions = torch.randn(2, 5, 32), tuple(torch.randn(2, 2, 5, 16)), torch.zeros(2, 5, 1).long()
    stock, fused = (tower.encoder.layers[0](x, position_embeddings=tables, position_ids=positions) for tower in towers)
    assert_same(fused, stock)
    assert fusedlm.report(towers[1]).fallbacks["layer"] == {"its positions do not have two axes": 1}


def test_a_towers_head_size_with_no_kernel_is_declined():
    stock, fused = stock_and_fused(vision_model("qwen2_5_vl", hidden_size=48).train())
    batch = labelled(stock)
    assert_same(step(fused, batch), step(stock, batch), floor=1e-6)
    assert fusedlm.report(fused).fallbacks["attention"] == {"the head size is 12, not a multiple of 8 up to 512": 2}


def test_minimax_m3_squeezes_its_one_row_of_patches():
    stock, fused = stock_and_fused(vision_model("minimax_m3_vl").train())
    batch = labelled(stock)
    assert_same(step(fused, batch), step(stock, batch), floor=1e-6)


@pytest.mark.parametrize("axes", [(), (0,), (1,)], ids=str)
def test_a_squeeze_that_only_some_batches_show_is_not_dropped(axes):
    model = vision_model("gemma3").model.vision_tower
    block = next(module for module in model.modules() if hasattr(module, "layer_norm2"))

    class Other(type(block)):
        def forward(self, hidden_states, attention_mask, **kwargs):
            x = hidden_states + self.self_attn(self.layer_norm1(hidden_states), attention_mask, **kwargs)[0]
            return (x + self.mlp(self.layer_norm2(x))).squeeze(*axes)

    block.__class__ = Other
    fusedlm.patch_model(model)
    for shape in ((1, 4, 64), (4, 1, 64)):
        x = torch.randn(shape)
        assert block(x, None).shape == x.squeeze(*axes).shape


def test_a_stock_cores_flat_result_is_given_the_shape_that_its_layer_gives_it():
    model = vision_model("gemma3").model.vision_tower
    block = next(module for module in model.modules() if hasattr(module, "layer_norm2"))

    class Flat(torch.nn.Sequential):
        def forward(self, x):
            return self[0](x).relu().flatten(0, 1)

    class Other(type(block)):
        def forward(self, hidden_states, attention_mask, **kwargs):
            x = hidden_states + self.self_attn(self.layer_norm1(hidden_states), attention_mask, **kwargs)[0]
            return x + self.mlp(self.layer_norm2(x)).view(x.shape)

    block.__class__, block.mlp = Other, Flat(torch.nn.Linear(64, 64))
    inputs = torch.randn(3, 4, 64), torch.randn(3, 1, 64)
    expected = [block(x, None) for x in inputs]
    fusedlm.patch_model(model)
    for x, y in zip(inputs, expected, strict=True):
        assert_same(block(x, None), y)
    assert fusedlm.report(model).fused_calls["half"] == 2

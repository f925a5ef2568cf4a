"""A layer keeps its binding for only as long as nothing that it depends on has changed."""

import contextlib
import functools
import gc
import weakref
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
from parity import assert_as_accurate, assert_same, eager_twin, fused_layers, launches, step, stock_and_fused, to
from test_layers import check, reasons
from torch import nn
from torch.utils.flop_counter import FlopCounterMode
from zoo import build, packed, padded, plain

import fusedlm
from fusedlm import _C
from fusedlm._blocks import halves
from fusedlm._hf.layers import program

pytestmark = pytest.mark.usefixtures("remembered_probes")


def after_a_step(model):
    stock, fused = stock_and_fused(model)
    step(fused, plain())
    return stock, fused


def test_like_layers_share_one_binding_and_read_their_modules_once():
    model = fusedlm.patch_model(build("llama", num_hidden_layers=3, intermediate_size=88))
    with (
        mock.patch.object(_C, "bind_half", wraps=_C.bind_half) as bind,
        mock.patch.object(program, "operands_of", wraps=program.operands_of) as read,
        launches() as ran,
    ):
        for length in (19, 7, 19, 7):
            step(model, plain(length=length))
    assert (bind.call_count, read.call_count, fused_layers(ran)) == (2, 3, 12)


@pytest.mark.parametrize("model_type", ["qwen3", "gpt2"])
def test_each_form_of_batch_gets_its_own_binding(model_type, device):
    model = build(model_type).to(device, torch.bfloat16)
    exact, (stock, fused) = eager_twin(model).float(), stock_and_fused(model)
    for batch in 2 * [plain(), padded(), packed(), plain(1, 38), plain() | {"use_cache": False}]:
        with launches() as ran:
            assert_as_accurate(step(fused, batch), step(stock, batch), step(exact, batch), torch.bfloat16)
        assert fused_layers(ran) == 2


def _widen(layer):
    for name, axis in (("gate_proj", 0), ("up_proj", 0), ("down_proj", 1)):
        weight = getattr(layer.mlp, name).weight
        weight.data = torch.cat((weight.data, weight.data), axis)


def _negate_lazily(layer):
    weight = layer.mlp.up_proj.weight
    weight.data = torch._neg_view(weight.data)


HARMLESS = {
    "weight": lambda layer: setattr(layer.mlp.up_proj, "weight", nn.Parameter(2 * layer.mlp.up_proj.weight.detach())),
    "data": lambda layer: setattr(layer.mlp.up_proj.weight, "data", layer.mlp.up_proj.weight.data.T.contiguous().T * 2),
    "bias": lambda layer: setattr(layer.self_attn.o_proj, "bias", nn.Parameter(torch.linspace(-1, 1, 64))),
    "frozen": lambda layer: layer.self_attn.k_proj.requires_grad_(False),
    "tied": lambda layer: setattr(layer.mlp.up_proj, "weight", layer.mlp.gate_proj.weight),
    "cycle": lambda layer: setattr(layer.mlp, "parents", [layer]),
    "negated": _negate_lazily,
}


@pytest.mark.parametrize("name", HARMLESS)
def test_a_change_that_keeps_the_depth_takes_effect(name):
    stock, fused = after_a_step(build("llama"))
    for model in (stock, fused):
        HARMLESS[name](model.model.layers[1])
    check(stock, fused, 2)


def test_weights_that_grow_in_place_are_seen():
    stock, fused = after_a_step(build("llama"))
    for model in (stock, fused):
        _widen(model.model.layers[1])
    check(stock, fused, 1)


def test_weights_that_were_tied_may_come_apart():
    model = build("llama")
    HARMLESS["tied"](model.model.layers[0])
    stock, fused = after_a_step(model)
    for model in (stock, fused):
        HARMLESS["weight"](model.model.layers[0])
    check(stock, fused, 2)


def test_a_new_dtype_or_autocast_is_seen():
    stock, fused = after_a_step(build("llama"))
    batch = plain()
    exact = step(stock, batch)
    for dtype, autocast in ((torch.float32, torch.bfloat16), (torch.bfloat16, None)):
        actual, expected = (step(model.to(dtype), batch, autocast=autocast) for model in (fused, stock))
        assert_as_accurate(actual, expected, exact, torch.bfloat16)
    assert not reasons(fused)


@pytest.mark.parametrize("trained", ["layers.0.mlp", "layers.0.self_attn.v_proj", "layers.1.post_attention", "embed"])
def test_any_part_may_be_the_only_one_trained(trained):
    stock, fused = after_a_step(build("llama"))
    for model in (stock, fused):
        for name, weight in model.named_parameters():
            weight.requires_grad_(trained in name)
    batch = plain()
    assert_same(step(fused, batch), step(stock, batch))
    assert not reasons(fused)


@pytest.mark.parametrize("model_type", ["llama", "qwen3"])
def test_a_loss_on_the_cache_alone(model_type):
    def loss(output):
        return sum(entry.keys.square().sum() + entry.values.sum() for entry in output.past_key_values.layers)

    (stock, fused), batch = stock_and_fused(build(model_type)), plain()
    expected, actual = step(stock, batch, loss), step(fused, batch, loss)
    assert_same({name: actual[name] for name in expected}, expected)
    assert not any(actual[name].any() for name in actual.keys() - expected.keys())


def test_a_gradient_with_odd_strides_and_a_second_backward_pass():
    stock, fused = stock_and_fused(build("llama"))
    gradients, tokens = [], plain()["input_ids"]
    for model in (fused, stock):
        total = model(tokens, output_hidden_states=True).hidden_states[1].sum()
        total.backward(retain_graph=True)
        total.backward()
        gradients.append({name: weight.grad for name, weight in model.model.layers[0].named_parameters()})
    assert_same(*gradients)


def test_a_weight_that_changes_between_the_passes_is_an_error():
    model = fusedlm.patch_model(build("llama"))
    loss = model(**plain()).loss
    with torch.no_grad():
        model.model.layers[0].mlp.up_proj.weight.zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("checkpointing", [False, True], ids=["kept", "checkpointed"])
@pytest.mark.parametrize("covered", ["forward", "backward"])
def test_a_dispatch_mode_may_cover_one_pass(covered, checkpointing):
    (stock, fused), batch = stock_and_fused(build("qwen3")), plain()
    if checkpointing:
        fused.gradient_checkpointing_enable({"use_reentrant": False})
    mode = torch.utils.flop_counter._FlopCounterMode(FlopCounterMode(display=False))
    with mode if covered == "forward" else contextlib.nullcontext():
        loss = fused(**batch).loss
    with mode if covered == "backward" else contextlib.nullcontext(), launches() as ran:
        loss.backward()
    stock(**batch).loss.backward()
    assert_same(*({name: weight.grad for name, weight in model.named_parameters()} for model in (fused, stock)))
    assert ran["attention_half_backward"] == ran["mlp_half_backward"] == 2


def test_what_is_saved_can_be_offloaded(device):
    model, batch = fusedlm.patch_model(build("qwen3").to(device, torch.bfloat16)), to(device, plain())
    expected, sizes = step(model, batch), []

    def pack(tensor):
        sizes.append(tensor.nbytes)
        return tensor.detach().to("cpu", copy=True)

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor.to(device)):
        assert_same(step(model, batch), expected, 2e-2)
    gate_and_up = batch["input_ids"].numel() * 2 * model.config.intermediate_size * 2
    assert sum(size > gate_and_up for size in sizes) >= 2


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_repeats_the_dropout_masks(reentrant):
    model, batch, results = fusedlm.patch_model(build("gpt2", attn_pdrop=0.3, resid_pdrop=0.3)), plain(), []
    for _ in range(2):
        torch.manual_seed(3)
        results.append(step(model, batch | {"use_cache": False}))
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_same(*results)


def test_a_module_that_is_replaced_is_freed(request):
    _, model = after_a_step(build("llama"))
    gc.disable()
    request.addfinalizer(gc.enable)
    weight = weakref.ref(model.model.layers[0].mlp.up_proj.weight)
    model.model.layers[0].mlp.up_proj = nn.Identity()
    assert weight() is None


def test_threads_share_a_model():
    stock, fused = stock_and_fused(build("qwen3"))
    batches = [plain(length=length) for length in (5, 9, 5, 13, 9, 5)]

    def gradients(model, batch):
        weights = dict(model.named_parameters())
        return dict(zip(weights, torch.autograd.grad(model(**batch).loss, list(weights.values())), strict=True))

    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(functools.partial(gradients, fused), batches))
    for actual, batch in zip(results, batches, strict=True):
        assert_same(actual, gradients(stock, batch))
    assert not reasons(fused)


def test_a_backward_pass_outlives_the_cache_of_bindings():
    (stock, fused), batches = stock_and_fused(build("llama")), [plain(length=7), plain(length=11)]
    fused.gradient_checkpointing_enable({"use_reentrant": False})
    for model in (stock, fused):
        loss = sum(model(**batch).loss for batch in batches)
        halves.binding_of.cache_clear()
        loss.backward()
    assert_same(*({name: weight.grad for name, weight in model.named_parameters()} for model in (fused, stock)))


def test_more_threads_may_need_more_workspace(request):
    request.addfinalizer(functools.partial(torch.set_num_threads, torch.get_num_threads()))
    (stock, fused), batch = stock_and_fused(build("llama")), plain(length=67)
    for threads in (1, 2):
        torch.set_num_threads(threads)
        check(stock, fused, 2, batch)


def test_inference_between_steps():
    (stock, fused), batch = after_a_step(build("qwen3")), plain()
    for mode in (torch.inference_mode, torch.no_grad):
        with mode(), launches() as ran:
            assert_same(fused(**batch).logits, stock(**batch).logits)
        assert ran["mlp_half_forward"] == 2
    check(stock, fused, 2, batch)


def test_gradients_accumulate_and_are_clipped_in_place():
    (stock, fused), batches = stock_and_fused(build("qwen2")), [plain(), plain()]
    for model in (stock, fused):
        for batch in batches:
            model(**batch).loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)
    assert_same(*({name: weight.grad for name, weight in model.named_parameters()} for model in (fused, stock)))

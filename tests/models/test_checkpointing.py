"""What gradient checkpointing costs: the recomputation's last GEMM, and on a GPU the memory of the checkpoints."""

import copy
import gc
from unittest import mock

import pytest
import torch
from parity import assert_same, launches, step, stock_and_fused
from torch.utils.checkpoint import checkpoint, set_checkpoint_early_stop
from zoo import VOCAB, build, padded

import fusedlm
from fusedlm._hf import offload
from fusedlm._ops.torch_library import TORCH

pytestmark = [
    pytest.mark.filterwarnings("ignore:`gradient_checkpointing_enable` is deprecated"),
    pytest.mark.usefixtures("remembered_probes"),
]


def checkpointed(model, reentrant=False):
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    model.config.use_cache = False
    return model.train()


def test_the_recomputation_leaves_out_each_layers_last_gemm():
    model, tokens, gemms = fusedlm.patch_model(checkpointed(build("llama"))), torch.randint(VOCAB, (2, 12)), []
    down, matmul = [layer.mlp.down_proj.weight for layer in model.model.layers], TORCH.matmul

    def counting(a, b, *rest):
        gemms.extend(1 for weight in down if TORCH.view(b).data_ptr() == weight.data_ptr())
        matmul(a, b, *rest)

    with mock.patch.object(TORCH, "matmul", counting):
        model(tokens, labels=tokens).loss.backward()
    assert len(gemms) == 2 * len(down)  # for y, and for the input's gradient


@pytest.mark.parametrize("how", ["one checkpoint for all", "no early stop"])
def test_a_recomputation_that_goes_on_gets_the_layers_result(how, device):
    model = (
        build("llama", use_cache=False).train().to(device, torch.float32 if device.type == "cpu" else torch.bfloat16)
    )
    fused, tokens = fusedlm.patch_model(model), torch.randint(VOCAB, (2, 12), device=device)

    def gradients(run):
        fused.zero_grad()
        run(lambda tokens: fused.model(tokens)[0].square().sum()).backward()
        return {name: weight.grad for name, weight in fused.model.named_parameters()}

    def recomputed(function):
        with set_checkpoint_early_stop(how != "no early stop"):
            return checkpoint(function, tokens, use_reentrant=False)

    expected = gradients(lambda function: function(tokens))
    for passes in (6, 4):  # the layers learn that their result is wanted
        with launches() as ran:
            assert_same(gradients(recomputed), expected, 1e-5 if device.type == "cpu" else 2e-2)
        assert ran["halves_forward"] == passes


def test_a_retained_graph_gives_the_same_gradients_again(device):
    model = build("llama").to(device, torch.float32 if device.type == "cpu" else torch.bfloat16)
    loss = fusedlm.patch_model(model)(**{name: x.to(device) for name, x in padded().items()}).loss
    weight = model.model.layers[-1].mlp.gate_proj.weight
    first, second = (torch.autograd.grad(loss, weight, retain_graph=retains)[0] for retains in (True, False))
    assert first.any() and torch.equal(first, second)


def test_nothing_is_offloaded_from_the_cpu():
    (stock, fused), batch = stock_and_fused(checkpointed(build("llama")), offload_checkpoints=True), padded()
    assert_same(step(fused, batch), step(stock, batch))
    assert offload.OFFLOAD not in fusedlm.report(fused).fused_calls


# ---- Offloading ----

LAYERS, TOKENS, WIDTH = 12, (4, 2100), 1024
CHECKPOINT_BYTES = TOKENS[0] * TOKENS[1] * WIDTH * 2  # a page and a little


@pytest.fixture
def deep(gpu):
    """Its attention's backward pass adds in a fixed order, so that gradients can be compared exactly."""
    model = build("llama", hidden_size=WIDTH, num_attention_heads=8, num_key_value_heads=2, num_hidden_layers=LAYERS)
    with mock.patch.object(torch, "are_deterministic_algorithms_enabled", return_value=True):
        yield model.to(gpu, torch.bfloat16), torch.randint(VOCAB, TOKENS, device=gpu)


def layers_gradients(model):
    return [weight.grad for weight in model.model.layers.parameters()]


@pytest.mark.caching
@pytest.mark.parametrize("reentrant", [False, True])
def test_offloading_frees_the_checkpoints_and_changes_no_bit(deep, reentrant):
    (model, tokens), results = deep, []
    for offloads in (None, True):
        fused = fusedlm.patch_model(checkpointed(copy.deepcopy(model), reentrant), offload_checkpoints=offloads)
        for _ in range(2):  # the second reuses the pages
            fused.zero_grad()
            before = torch.cuda.memory_allocated()
            loss = fused(tokens, labels=tokens, skip_logits=True).loss
            held = torch.cuda.memory_allocated() - before
            loss.backward()
            del loss
        results.append((held, layers_gradients(fused), fusedlm.report(fused).fused_calls.get(offload.OFFLOAD, 0)))
    (kept, expected, none), (held, actual, count) = results
    assert kept - held >= (LAYERS - 3) * CHECKPOINT_BYTES
    assert none == 0 and count >= 2 * LAYERS
    assert all(map(torch.equal, actual, expected))


def test_an_offloaded_graph_can_be_retained_or_dropped(deep):
    model, tokens = deep
    fused, host = fusedlm.patch_model(checkpointed(model), offload_checkpoints=True), offload._host_of(tokens.device)
    loss, weight = fused(tokens, labels=tokens).loss, model.model.layers[0].mlp.up_proj.weight
    first, second = (torch.autograd.grad(loss, weight, retain_graph=True)[0] for _ in range(2))
    assert first.any() and torch.equal(first, second)
    free = len(host.free)
    del loss
    gc.collect()
    assert len(host.free) >= free + 2 * LAYERS


def test_what_the_host_has_no_room_for_stays_on_the_gpu(deep):
    model, tokens = deep
    fused, host = fusedlm.patch_model(checkpointed(model), offload_checkpoints=True), offload._host_of(tokens.device)
    fused(tokens, labels=tokens).loss.backward()
    expected = layers_gradients(fused)
    fused.zero_grad()
    with mock.patch.multiple(host, free=[], unmade=7):
        fused(tokens, labels=tokens).loss.backward()
    assert all(map(torch.equal, layers_gradients(fused), expected))
    assert fusedlm.report(fused).fallbacks[offload.OFFLOAD]["the host has too little memory"] >= LAYERS - 3


def test_a_checkpoint_that_is_written_to_is_an_error(deep):
    model, tokens = deep
    fused, inputs = fusedlm.patch_model(checkpointed(model), offload_checkpoints=True), []
    model.model.layers[3].register_forward_pre_hook(lambda _, args: inputs.append(args[0].detach()))

    def write(*_):
        inputs[0].add_(1)

    model.model.layers[4].register_forward_pre_hook(write)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        fused(tokens, labels=tokens).loss.backward()

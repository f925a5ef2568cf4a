"""Whole layers and decode steps stay inside their memory, and the guards that show it notice one stray byte."""

import functools
import itertools

import pytest
import torch
from ops import halves
from ops.harness import WORKSPACE_ALIGNMENT, guarded_memory
from parity import assert_as_accurate, eager_twin, fused_layers, launches, step, stock_and_fused, to
from zoo import build, left_padded, packed, padded, plain

import fusedlm
from fusedlm import _C
from fusedlm._blocks.halves import binding_of
from fusedlm._engine.decoder import Decoder
from fusedlm._ops.torch_library import TORCH


@pytest.fixture(autouse=True)
def _fresh_bindings():
    """Only a binding's first call of a size asks for its workspace."""
    binding_of.cache_clear()


@pytest.fixture(autouse=True)
def _decoder_asks_the_library(monkeypatch):
    """The decoder allocates its own workspace, so one from the library, which is guarded, is put in its place."""

    def replace(decoder, own):
        vars(decoder)["workspace"] = None if own is None else TORCH.workspace(own, len(own))

    monkeypatch.setattr(Decoder, "workspace", property(lambda self: vars(self)["workspace"], replace), raising=False)


def generate(model):
    prompt = left_padded(model.device)
    return model.eval().generate(**prompt, max_new_tokens=4, output_logits=True, return_dict_in_generate=True)


@pytest.mark.parametrize("model_type", ["qwen3", "gemma2", "gpt2"])
def test_layers_and_decode_steps_stay_inside_their_memory(model_type, device):
    model = build(model_type).to(device, torch.bfloat16)
    exact, (stock, fused) = eager_twin(model).float(), stock_and_fused(model)
    for batch in (plain(), padded(), packed()):
        with guarded_memory(), launches() as ran:
            actual = step(fused, batch)
        assert fused_layers(ran) == 2
        assert_as_accurate(actual, step(stock, batch), step(exact, batch), torch.bfloat16)
    with guarded_memory(), launches() as ran:
        logits = torch.stack(generate(fused).logits)
    assert ran["decoder_step"] == 3 and logits.isfinite().all()


def plant(monkeypatch, name, target, place):
    """Makes a kernel also clear one byte, at `place(size)` from the start of its `target` keyword's memory."""
    kernel = getattr(_C, name)

    def faulty(*arguments, **keywords):
        if target == "allocate":
            keywords[target] = functools.partial(spoil_new, keywords[target])
        elif keywords.get(target) is not None:
            spoil(keywords[target])
        return kernel(*arguments, **keywords)

    def spoil_new(allocate, *arguments):
        return spoil(allocate(*arguments))

    def spoil(memory):
        memory.as_strided((1,), (1,), memory.storage_offset() + place(len(memory))).zero_()
        return memory

    monkeypatch.setattr(_C, name, faulty)


PLACES = {"before": lambda size: -1, "after": lambda size: size, "slack": lambda size: size - WORKSPACE_ALIGNMENT}


@pytest.mark.parametrize("place", PLACES)
def test_a_stray_byte_beside_an_operations_workspace_is_noticed(place, device, monkeypatch):
    plant(monkeypatch, "halves_forward", "allocate", PLACES[place])
    with pytest.raises(AssertionError, match="wrote outside a workspace"), guarded_memory():
        halves.fused(**halves.mlp(device, torch.bfloat16))


@pytest.mark.parametrize(
    ("name", "target"),
    [
        *itertools.product(["halves_forward", "halves_backward"], ["allocate", "workspace", "saved"]),
        ("halves_backward", "spent"),  # what was saved, unless the graph is retained
    ],
)
def test_a_stray_byte_beside_a_layers_memory_is_noticed(name, target, device, monkeypatch):
    plant(monkeypatch, name, target, PLACES["after"])
    model = fusedlm.patch_model(build("llama").to(device, torch.bfloat16))
    with pytest.raises(AssertionError, match="wrote outside"), guarded_memory():
        model(**to(device, plain())).loss.backward(retain_graph=target == "saved")


def test_a_stray_byte_beside_the_decoders_workspace_is_noticed(device, monkeypatch):
    plant(monkeypatch, "decoder_step", "workspace", PLACES["slack"])
    model = fusedlm.patch_model(build("llama").to(device, torch.bfloat16))
    with pytest.raises(AssertionError, match="wrote outside a workspace"), guarded_memory():
        generate(model)

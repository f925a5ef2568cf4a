"""Heads whose weight is expanded a slice at a time, and heads with an adapter's term."""

import itertools

import pytest
import torch
import torch.nn.functional as F

from fusedlm._ops.cross_entropy import loss_options
from fusedlm._ops.lm_head import losses_of_head
from fusedlm._ops.logprobs import as_logprobs, logprob_options
from fusedlm._ops.torch_library import TORCH

from . import packing, reference
from .examples import head_noise
from .harness import check, evaluate, randn
from .test_head import head_arguments

LORA = "lora_hidden", "lora_weight"


def with_lora(arguments, rank=8):
    hidden, vocab = arguments["hidden"], len(arguments["weight"])
    like = {"on": hidden.device, "dtype": hidden.dtype}
    return arguments | {
        "lora_hidden": randn(*hidden.shape[:-1], rank, **like),
        "lora_weight": randn(vocab, rank, std=rank**-0.5, **like),
    }


def stored_as(kind, weight):
    """The keywords that give the kernels a weight like this one, and the floats that they stand for."""
    if kind is None:
        return {}, weight
    if kind == "float32":
        stored = weight.float() * (1 + 2**-12)
        return {"weight": stored}, stored.to(weight.dtype)
    packed = packing.KINDS[kind](*weight.shape, weight.device)
    return {"weight": packed.data, "packed": packed}, packing.expanded(packed, weight.dtype)


def form(arguments, kind=None, by_row=False, memory_budget=None):
    """The arguments, less a weight that is stored as `kind`, and the two functions that `check` compares on them."""
    stored, floats = stored_as(kind, arguments["weight"])
    options = logprob_options(0.8, -100) if by_row else loss_options(-100, "mean", 0.0, 0.0, None, 1.0, None)

    def fused(lora_hidden=None, lora_weight=None, **given):
        lora = None if lora_hidden is None else (lora_hidden, lora_weight)
        with torch.autocast(floats.device.type, floats.dtype, enabled=kind == "float32"):
            losses = losses_of_head(TORCH, options, **given | stored, lora=lora, memory_budget=memory_budget)
        return as_logprobs(losses) if by_row else losses.loss

    def plain(hidden, bias, target, weight=floats, lora_hidden=None, lora_weight=None):
        logits = F.linear(hidden, weight.to(hidden.dtype), bias)
        if lora_hidden is not None:  # as PEFT adds it
            logits = logits + F.linear(lora_hidden, lora_weight)
        return (
            reference.logprobs(logits, target, temperature=0.8) if by_row else reference.cross_entropy(logits, target)
        )

    return {name: x for name, x in arguments.items() if name not in stored}, {"through": fused, "against": plain}


def check_form(arguments, kind=None, by_row=False, frozen=(), memory_budget=None):
    arguments, functions = form(arguments, kind, by_row, memory_budget)
    noise = None if by_row else head_noise(**arguments)
    return check("linear_cross_entropy", frozen=frozen, noise=noise, **functions, **arguments)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize(("width", "vocab"), [(8, 5), (64, 512), (33, 1003)])
@pytest.mark.parametrize("bias", [{}, {"bias": None}], ids=["bias", "none"])
def test_a_frozen_float32_weight(products, dtype, plan, width, vocab, bias):
    check_form(head_arguments(products, dtype, width=width, vocab=vocab) | bias, "float32")


@pytest.mark.parametrize("kind", packing.KINDS)
def test_a_packed_weight(products, plan, kind):
    for dtype, width in (torch.bfloat16, 64), (torch.float32, 33):
        check_form(head_arguments(products, dtype, width=width, vocab=1003), kind)


@pytest.mark.parametrize("kind", [None, "nf4"])
@pytest.mark.parametrize(("vocab", "rank"), [(1024, 8), (1003, 5), (304, 48)])
@pytest.mark.parametrize("bias", [{}, {"bias": None}], ids=["bias", "none"])
def test_an_adapter(products, dtype, plan, kind, vocab, rank, bias):
    check_form(with_lora(head_arguments(products, dtype, vocab=vocab), rank) | bias, kind)


@pytest.mark.parametrize("kind", [None, "float32", "nf4", "fp8"])
@pytest.mark.parametrize("memory_budget", [None, 60_000, 1])
def test_log_probs(products, kind, memory_budget):
    arguments = head_arguments(products, torch.bfloat16, width=64, vocab=1000) | {"bias": None}
    for given in arguments, with_lora(arguments):
        check_form(given, kind, by_row=True, memory_budget=memory_budget)


def test_an_adapter_gets_gradients_only_where_asked(device, plan):
    arguments = with_lora(head_arguments(device, torch.bfloat16)) | {"bias": None}
    for frozen in itertools.combinations(("hidden", "weight", *LORA), 3):
        check_form(arguments, frozen=frozen)


def test_an_adapter_on_no_rows(device, plan):
    arguments = with_lora(head_arguments(device, torch.bfloat16, (0,)))

    def fused(lora_hidden, lora_weight, **given):
        options = loss_options(-100, "sum", 0.0, 0.0, None, 1.0, None)
        return losses_of_head(TORCH, options, **given, lora=(lora_hidden, lora_weight)).loss

    assert all(result.eq(0).all() for result in evaluate(fused, arguments, [torch.ones((), device=device)]).values())


def test_dhidden_does_not_drift_over_many_slices(device, plan):
    """Over 300 slices whose terms point the same way: a bfloat16 sum would stall."""
    arguments = head_arguments(device, torch.bfloat16, (4,), width=32, vocab=80_000)
    check_form(arguments | {"weight": arguments["weight"].abs()}, "float32")


@pytest.mark.parametrize("kind", [None, "float32", "nf4"])
@pytest.mark.parametrize("by_row", [False, True])
def test_a_real_vocabulary(gpu, kind, by_row):
    arguments = head_arguments(gpu, torch.bfloat16, (4200,), width=512, vocab=50304) | {"bias": None}
    for given in arguments, with_lora(arguments, 16):
        check_form(given, kind, by_row, frozen=("weight",))

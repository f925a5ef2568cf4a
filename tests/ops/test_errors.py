"""Bad input to fusedlm.functional gets an error that names the argument, its value and what was needed."""

import re

import numpy
import pytest
import torch

import fusedlm.functional as F

from .examples import example


def cut(*index):
    return lambda tensor: tensor[index]


def ints(*values):
    return lambda _: torch.tensor(values)


ALL = slice(None)

# The operation, its changed arguments (values, or functions of the example's), the error and part of its message.
CASES = [
    ("rms_norm", {"x": [1.0]}, TypeError, "x is of type list, but must be a torch.Tensor or a numpy.ndarray"),
    ("rms_norm", {"x": torch.Tensor.double}, TypeError, "x has dtype float64, but values must be float32"),
    ("rms_norm", {"x": torch.Tensor.long}, TypeError, "x has dtype int64, but must be float32 or bfloat16 or float16"),
    ("rms_norm", {"x": cut(0, 0, 0)}, ValueError, "x has shape [], but must have at least 1 dimension"),
    ("rms_norm", {"x": cut(*[None] * 6)}, ValueError, "x has 9 dimensions, but may have at most 8"),
    ("rms_norm", {"weight": cut(slice(5))}, ValueError, "weight has shape [5], but must have shape [48]"),
    ("rms_norm", {"weight": 1.0, "residual": None}, TypeError, "weight is of type float, but must be a torch.Tensor"),
    ("rms_norm", {"weight": numpy.ones(48)}, TypeError, "weight is of type ndarray, but must be a torch.Tensor"),
    ("rms_norm", {"x": numpy.ones(48), "residual": None}, TypeError, "weight is of type Tensor, but must be a numpy"),
    ("rms_norm", {"residual": torch.Tensor.float}, TypeError, "residual has dtype float32, but must be bfloat16"),
    ("rms_norm", {"eps": -1.0}, ValueError, "eps is -1, but must be finite and not negative"),
    ("rms_norm", {"eps": "small"}, TypeError, "eps is 'small', but must be a number"),
    ("layer_norm", {"bias": cut(None)}, ValueError, "bias has shape [1, 48], but must have shape [48]"),
    ("rope", {"q": cut(0)}, ValueError, "q has shape [12, 4, 16], but must have shape [any, any, any, any]"),
    ("rope", {"k": None}, TypeError, "k is of type NoneType, but must be a torch.Tensor"),
    ("rope", {"k": cut(ALL, slice(3))}, ValueError, "k has shape [2, 3, 2, 16], but must have shape [2, 12, any, 16]"),
    ("rope", {"cos": cut(..., slice(7))}, ValueError, "cos has 7 channels, but must have an even number"),
    ("rope", {"cos": lambda cos: cos.repeat(1, 1, 4)}, ValueError, "at most the head dim 16"),
    ("rope", {"sin": None}, TypeError, "sin must be a tensor, but none was given"),
    ("swiglu", {"up": None}, TypeError, "up is of type NoneType"),
    ("swiglu", {"up": cut(0)}, ValueError, "up has shape [12, 40], but must have shape [2, 12, 40]"),
    ("geglu", {"approximate": "fast"}, ValueError, "approximate is 'fast', but must be 'tanh' or 'none'"),
    ("gelu", {"x": torch.Tensor.int}, TypeError, "x has dtype int32"),
    ("attention", {"q": cut(0)}, ValueError, "q has shape [12, 4, 16], but must have shape [batch, seq, heads, dim]"),
    ("attention", {"q": cut(..., slice(12))}, ValueError, "q has head dim 12, but it must be a multiple of 8"),
    ("attention", {"q": cut(..., slice(0))}, ValueError, "q has head dim 0"),
    ("attention", {"q": cut(ALL, ALL, slice(3))}, ValueError, "q has 3 heads and k has 2"),
    ("attention", {"v": torch.Tensor.half}, TypeError, "v has dtype float16, but must be bfloat16"),
    ("attention", {"key_mask": torch.Tensor.long}, TypeError, "key_mask has dtype int64, but must be bool"),
    ("attention", {"key_mask": cut(0)}, ValueError, "key_mask has shape [12], but must have shape [2, 12]"),
    ("attention", {"key_range": ints(0, 1)}, TypeError, "key_range has dtype int64, but must be int32"),
    ("attention", {"cu_seqlens": ints(0, 12)}, ValueError, "q has a batch of 2, but cu_seqlens needs a batch of 1"),
    ("attention", {"cu_seqlens_k": ints(0, 12)}, ValueError, "cu_seqlens_k was given without cu_seqlens"),
    ("attention", {"window": 0}, ValueError, "window is 0, but must be positive"),
    ("attention", {"window": -2}, ValueError, "window is -2, but must be positive"),
    ("attention", {"window": 2.5}, TypeError, "window is 2.5, but must be a 64-bit integer"),
    ("attention", {"sinks": torch.zeros(2)}, ValueError, "sinks has shape [2], but must have shape [4]"),
    ("attention", {"dropout": 1.0}, ValueError, "dropout is 1, but must be at least 0 and below 1"),
    ("attention", {"dropout": -0.1}, ValueError, "dropout is -0.1, but must be at least 0"),
    ("attention", {"scale": 0.0}, ValueError, "scale is 0, but must be positive"),
    ("attention", {"softcap": 0.0}, ValueError, "softcap is 0.0, but must be positive"),
    ("cross_entropy", {"target": torch.Tensor.float}, TypeError, "target has dtype float32, but must be int32 or"),
    ("cross_entropy", {"target": cut(0)}, ValueError, "target has shape [12], but must have shape [2, 12]"),
    ("cross_entropy", {"logits": cut(..., slice(0))}, ValueError, "the vocabulary has 0 entries"),
    ("cross_entropy", {"reduction": "avg"}, ValueError, "reduction is 'avg', but must be 'none' or 'sum' or 'mean'"),
    ("cross_entropy", {"reduction": "none", "num_items_in_batch": 3}, ValueError, "when num_items_in_batch is given"),
    ("cross_entropy", {"num_items_in_batch": torch.ones(2)}, ValueError, "num_items_in_batch has shape [2], but must"),
    ("cross_entropy", {"label_smoothing": 1.5}, ValueError, "label_smoothing is 1.5, but must be between 0 and 1"),
    ("cross_entropy", {"z_loss": -1.0}, ValueError, "z_loss is -1, but must be finite and not negative"),
    ("cross_entropy", {"softcap": -1.0}, ValueError, "softcap is -1, but must be positive"),
    ("cross_entropy", {"logit_scale": float("nan")}, ValueError, "logit_scale is nan, but must be positive"),
    (
        "linear_cross_entropy",
        {"weight": torch.t},
        ValueError,
        "weight has shape [32, 50], but must have shape [any, 32]",
    ),
    ("linear_cross_entropy", {"weight": torch.flatten}, ValueError, "weight has shape [1600], but must have shape"),
    ("linear_cross_entropy", {"weight": cut(slice(0))}, ValueError, "weight has 32 inputs and 0 outputs"),
    (
        "linear_cross_entropy",
        {"weight": torch.Tensor.float},
        TypeError,
        "weight has dtype float32, but must be bfloat16",
    ),
    ("linear_cross_entropy", {"bias": cut(slice(5))}, ValueError, "bias has shape [5], but must have shape [50]"),
    ("linear_cross_entropy", {"memory_budget": 0}, ValueError, "memory_budget is 0, but must be a positive int"),
    ("linear_divergence", {"beta": 1.5}, ValueError, "beta is 1.5, but must be between 0 and 1"),
    ("linear_divergence", {"temperature": -1}, ValueError, "temperature is -1, but must be positive and finite"),
    ("linear_divergence", {"teacher_softcap": 0.0}, ValueError, "teacher_softcap is 0.0, but must be positive"),
    (
        "linear_divergence",
        {"teacher_weight": cut(slice(5))},
        ValueError,
        "teacher_weight has shape [5, 24], but must have shape [50, 24]",
    ),
    (
        "linear_divergence",
        {"teacher_hidden": cut(slice(1))},
        ValueError,
        "teacher_hidden has shape [1, 12, 24], but must have shape [2, 12,",
    ),
    ("linear_divergence", {"mask": cut(slice(1))}, ValueError, "mask has shape [1, 12], but must have shape [2, 12]"),
    ("linear_divergence", {"mask": torch.Tensor.long}, TypeError, "mask has dtype torch.int64, but must be bool"),
    ("linear_logprobs", {"temperature": 0}, ValueError, "temperature is 0, but must be positive and finite"),
    ("linear_logprobs", {"temperature": float("nan")}, ValueError, "temperature is nan, but must be positive"),
    ("linear_logprobs", {"temperature": torch.ones(2)}, TypeError, "temperature is of type Tensor, but must be a"),
    ("linear_logprobs", {"softcap": 0.0}, ValueError, "softcap is 0.0, but must be positive"),
    ("linear_logprobs", {"target": None, "return_argmax": True}, TypeError, "target is of type NoneType"),
]


@pytest.mark.parametrize(
    ("name", "changes", "error", "message"), CASES, ids=[f"{case[0]}-{'+'.join(case[1])}" for case in CASES]
)
def test_bad_arguments(device, name, changes, error, message):
    arguments = example(name, device, torch.bfloat16)
    next(iter(arguments.values())).requires_grad_()  # which takes the call through autograd, if that is on
    for key, change in changes.items():
        value = change(arguments.get(key)) if callable(change) else change
        arguments[key] = value.to(device) if torch.is_tensor(value) else value
    for grad in (False, True):
        with torch.set_grad_enabled(grad), pytest.raises(error, match=re.escape(message)):
            getattr(F, name)(**arguments)


@pytest.mark.parametrize(
    ("name", "option"),
    [
        ("rms_norm", "eps"),
        ("attention", "scale"),
        ("cross_entropy", "logit_scale"),
        ("linear_cross_entropy", "softcap"),
    ],
)
def test_an_option_cannot_be_trained(name, option):
    arguments = {**example(name, "cpu", torch.float32), option: torch.nn.Parameter(torch.tensor(0.5))}
    with pytest.raises(TypeError, match=f"{option} is a tensor that requires a gradient"):
        getattr(F, name)(**arguments)


@pytest.mark.parametrize("label", [50, -1, 1 << 40])
@pytest.mark.parametrize("name", ["cross_entropy", "linear_cross_entropy", "linear_logprobs"])
def test_label_outside_the_vocabulary(name, label):
    arguments = example(name, "cpu", torch.float32)
    arguments["target"][1, 2] = label
    with pytest.raises(IndexError, match=rf"target {label} \(row 14\) is outside the vocabulary of 50"):
        getattr(F, name)(**arguments)


@pytest.mark.parametrize(("boundaries", "position"), [([1, 8], 0), ([0, 5, 4], 2), ([0, 9], 1), ([0, -1], 1)], ids=str)
def test_bad_boundaries(boundaries, position):
    q = torch.ones(1, 8, 1, 8)
    with pytest.raises(IndexError, match=rf"cu_seqlens\[{position}\] is {boundaries[position]}, but boundaries must"):
        F.attention(q, q, q, cu_seqlens=torch.tensor(boundaries))


@pytest.mark.parametrize("offset", [0, 8, 100_000])
def test_weight_whose_storage_was_freed(device, offset):
    """As FSDP leaves a parameter outside its module's forward pass."""
    flat = torch.ones(offset + 8, device=device)
    weight = flat[offset:]
    flat.untyped_storage().resize_(0)
    try:
        F.rms_norm(torch.ones(8, device=device), weight)
    except ValueError as error:  # pytest.raises would print the tensor if this failed, and crash
        assert "weight has no data" in str(error)
    else:
        pytest.fail("no error")


def test_tensors_on_two_devices(gpu):
    x, weight = torch.ones(4, 8), torch.ones(8)
    with pytest.raises(ValueError, match="weight is on cpu, but x is on cuda:0"):
        F.rms_norm(x.to(gpu), weight)
    with pytest.raises(ValueError, match="weight is on cuda:0, but x is on cpu"):
        F.rms_norm(x, weight.to(gpu))

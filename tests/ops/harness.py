"""The accuracy rule, and everything else that is checked on each call of an operation."""

import contextlib
import math
from collections import Counter
from unittest import mock

import pytest
import torch

import fusedlm.functional as F
from fusedlm import _C, FallbackWarning
from fusedlm._blocks import halves as _halves
from fusedlm._ops import torch_library as _torch
from fusedlm._ops.torch_library import TORCH

from . import reference

KERNELS = {
    "rms_norm": ("norm_forward", "norm_backward"),
    "layer_norm": ("norm_forward", "norm_backward"),
    "rope": ("rope", "rope"),
    "swiglu": ("activation_forward", "activation_backward"),
    "geglu": ("activation_forward", "activation_backward"),
    "gelu": ("activation_forward", "activation_backward"),
    "clamped_swiglu": ("clamped_swiglu_forward", "clamped_swiglu_backward"),
    "attention": ("attention_forward", "attention_backward"),
    "causal_conv1d": ("conv_forward", "conv_backward"),
    "chunk_gated_delta_rule": ("delta_rule_forward", "delta_rule_backward"),
    "experts": ("experts_forward", "experts_backward"),
    "halves": ("halves_forward", "halves_backward"),
    "cross_entropy": ("cross_entropy_forward", "cross_entropy_backward"),
    "linear_cross_entropy": ("head_forward", "head_backward"),
    "linear_divergence": ("divergence_forward", "divergence_backward"),
    "linear_logprobs": ("head_forward", "head_backward"),
}
TEACHER = "teacher_hidden", "teacher_weight", "teacher_bias"  # which never get a gradient
THREADS = 3  # for the CPU kernels, whatever torch has
GUARD_BYTES = 512
WORKSPACE_ALIGNMENT = 256  # FL_WORKSPACE_ALIGNMENT
POISON = 0xFF  # a NaN in every float dtype


def randn(*shape, on, dtype, mean=0.0, std=1.0):
    """Drawn on the CPU, so that every back end meets the same numbers."""
    return (torch.randn(shape) * std + mean).to(on, dtype)


def labels(*shape, vocab, on, ignored=0.25):
    return torch.randint(vocab, shape).masked_fill(torch.rand(shape) < ignored, -100).to(on)


def misaligned(tensor):
    """An equal tensor that starts at element 1 of a flat buffer, as FSDP's parameters may."""
    return tensor.new_empty(tensor.numel() + 1)[1:].view(tensor.shape).copy_(tensor)


def transposed(tensor):
    """An equal tensor whose last dimension has the largest stride."""
    return tensor.movedim(-1, 0).contiguous().movedim(0, -1) if tensor.ndim else tensor


def as_tuple(outputs):
    return tuple(output for output in outputs if output is not None) if isinstance(outputs, tuple) else (outputs,)


@contextlib.contextmanager
def kernel_calls():
    """Yields a Counter that holds, on exit, how often each kernel ran."""
    calls, before = Counter(), Counter(_C.call_counts())
    yield calls
    calls.update(Counter(_C.call_counts()) - before)


def keywords_of(kernel, given):
    """The entries of a dict of arguments that the kernel reads."""
    return {name: given[name] for name, *_ in _C.parameters(kernel.__name__) if name in given}


def known_seed():
    """A context in which dropout draws the masks of `reference.SEED`."""
    return mock.patch.object(TORCH, "draw_seed", lambda x: torch.tensor([reference.SEED], device=x.device))


@contextlib.contextmanager
def stock_code():
    """No device has kernels, and a warning must say so."""
    with (
        mock.patch.object(_torch, "_device_obstacle", return_value="none here"),
        pytest.warns(FallbackWarning, match="none here"),
    ):
        yield


@contextlib.contextmanager
def guarded_memory():
    """Hands out outputs and workspace full of NaN, and on exit checks that the bytes around each are untouched.

    That holds for what an operation allocates, and for what a layer's halves do.
    """
    buffers = []  # each with its name, and the start and end of what may be written

    def poisoned(beside, size):
        return torch.full((size + 2 * GUARD_BYTES,), POISON, dtype=torch.uint8, device=beside.device)

    def empty(beside, shape, dtype):
        size = math.prod(shape) * dtype.itemsize
        buffer = poisoned(beside, size)
        buffers.append(("a buffer", buffer, GUARD_BYTES, GUARD_BYTES + size))
        tensor = torch.empty(0, dtype=dtype, device=beside.device)
        return tensor.set_(buffer.untyped_storage(), GUARD_BYTES // dtype.itemsize, tuple(shape))

    def workspace(beside, size):
        """The size has room to align the start. This one starts aligned, so that room is guarded too."""
        buffer = poisoned(beside, size)
        start = GUARD_BYTES + -buffer.data_ptr() % WORKSPACE_ALIGNMENT
        buffers.append(("a workspace", buffer, start, start + size - WORKSPACE_ALIGNMENT))
        return buffer[start : start + size]

    def allocator(beside):
        """What halves save has the same room to spare as their workspace."""
        return lambda shape, _, dtype: (
            workspace(beside, *shape) if dtype == torch.uint8 else empty(beside, shape, dtype)
        )

    def empty_like(model, dtype=None):
        return empty(model, model.shape, dtype or model.dtype)

    with (
        mock.patch.multiple(TORCH, empty=empty, empty_like=empty_like, workspace=workspace),
        mock.patch.object(_halves, "allocator", allocator),
    ):
        yield
    for name, buffer, start, end in buffers:
        guards = torch.cat((buffer[:start], buffer[end:]))
        assert guards.eq(POISON).all(), f"a kernel wrote outside {name} of {end - start} bytes"


def assert_accurate(name, fused, plain, exact, noise=0.0):
    """The largest error is at most twice plain PyTorch's, plus a floor.

    The floor is one unit in the last place of the largest value, or 16 in float32, where the order of a sum shows.
    `noise` adds to it where the result's own size says nothing of its rounding, as when terms cancel exactly.
    """
    assert (fused.shape, fused.dtype, fused.device) == (plain.shape, plain.dtype, plain.device), name
    if exact.numel() == 0:
        return
    info = torch.finfo(fused.dtype)
    error, plain_error = ((t.double() - exact).abs().max().item() for t in (fused, plain))
    units = 16 if fused.dtype == torch.float32 else 1
    floor = units * info.eps * max(exact.abs().max().item(), info.tiny) + noise
    assert math.isfinite(plain_error), f"{name}: plain PyTorch is not finite, so the case proves nothing"
    assert error <= 2 * plain_error + floor, f"{name}: error {error:.3g}, plain {plain_error:.3g}, floor {floor:.3g}"


def evaluate(function, arguments, upstream=None, frozen=()):
    """The outputs ("out0", ...) and, given those of the outputs, the gradients ("dx", ...) of a call."""
    leaves = {
        name: value.detach().requires_grad_()
        for name, value in arguments.items()
        if upstream and torch.is_tensor(value) and value.is_floating_point() and name not in (*frozen, *TEACHER)
    }
    outputs = as_tuple(function(**arguments | leaves))
    results = {f"out{i}": output.detach() for i, output in enumerate(outputs)}
    if leaves:
        live = [i for i, output in enumerate(outputs) if output.requires_grad]
        incoming = [upstream[i].to(outputs[i].dtype) for i in live]
        gradients = torch.autograd.grad([outputs[i] for i in live], list(leaves.values()), incoming)
        results |= {f"d{name}": gradient for name, gradient in zip(leaves, gradients, strict=True)}
    return results


def random_gradient(output):
    """One that is not small for a scalar."""
    return randn(*output.shape, on=output.device, dtype=output.dtype) if output.ndim else torch.full_like(output, 1.5)


def check(
    name,
    *,
    frozen=("cos", "sin"),
    upstream=random_gradient,
    noise=None,
    through=None,
    against=None,
    fallback=False,
    **arguments,
):
    """Holds an operation's outputs and gradients to the accuracy rule, with and without grad, and returns them.

    Also checks that its kernels ran (none, with `fallback`), wrote all of their outputs and nothing else, and left
    the inputs and the incoming gradients as they were. `through` is called in place of the operation, and
    `against` in place of its reference.
    """
    fused_function, plain_function = through or getattr(F, name), against or getattr(reference, name)
    # Torch works on plain copies: odd layouts are a test of the kernels alone.
    copies = {key: plain_copy(value) for key, value in arguments.items()}
    gradients = [upstream(output) for output in evaluate(plain_function, copies).values()]
    gradient_copies = [plain_copy(gradient) for gradient in gradients]
    exact = evaluate(plain_function, {key: as_double(value) for key, value in copies.items()}, gradient_copies, frozen)
    plain = evaluate(plain_function, copies, gradient_copies, frozen)

    with (
        guarded_memory(),
        known_seed(),
        mock.patch.object(TORCH, "threads", return_value=THREADS),
        kernel_calls() as calls,
    ):
        fused = evaluate(fused_function, arguments, gradients, frozen)
        with torch.no_grad():
            inferred = evaluate(fused_function, arguments)

    forward, backward = KERNELS[name]
    expected_calls = [forward, forward] + [backward] * (len(fused) > len(inferred))
    assert calls == Counter([] if fallback else expected_calls)
    assert all(map(torch.equal, gradients, gradient_copies)), "an incoming gradient was overwritten"
    for key, value in arguments.items():
        assert not torch.is_tensor(value) or torch.equal(value, copies[key]), f"{key} was overwritten"
    assert fused.keys() == exact.keys()
    for prefix, results in (("", fused), ("no_grad ", inferred)):
        for key, value in results.items():
            pair = (to_precision_of(name, arguments, x) for x in (value, plain[key]))
            assert_accurate(prefix + key, *pair, exact[key], (noise or {}).get(key, 0.0))
    return fused


def to_precision_of(name, arguments, result):
    """A GPU's delta rule multiplies in q's dtype, so its float32 states and gates' gradients are judged in that.

    Likewise the gradient of the experts' routing weights, which is a sum of products in x's dtype.
    """
    if name == "experts" and result.shape == arguments["weights"].shape and result.dtype == torch.float32:
        return result.to(arguments["x"].dtype)
    is_narrowed = name == "chunk_gated_delta_rule" and result.is_cuda and result.dtype == torch.float32
    return result.to(arguments["q"].dtype) if is_narrowed else result


def plain_copy(value):
    return value.clone(memory_format=torch.contiguous_format) if torch.is_tensor(value) else value


def as_double(value):
    if isinstance(value, torch.dtype):
        return torch.float64
    return value.double() if torch.is_tensor(value) and value.is_floating_point() else value

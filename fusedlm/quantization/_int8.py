"""A Linear that multiplies in int8, and its stored form. docs/quantization.md defines that."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fusedlm import _C
from fusedlm._blocks.spec import INT8, Linear, Weight
from fusedlm._blocks.weights import reads
from fusedlm._compat.torch import assert_async, is_copy_on_write, lazy_clone, version_of
from fusedlm._ops.operation import Library, Named, Needs, Operation, Pass
from fusedlm._ops.torch_library import TORCH, obstacle
from fusedlm.quantization._kernels import step_of

BUFFERS = ("weight", "weight_step", "input_step")
_CHUNK = 16  # FL_LEVELS_ALIGNMENT
_NO_TRAINING = (
    "a model converted to int8 cannot be trained or differentiated. Call model.eval() for inference; to train, "
    "do so before convert_to_int8."
)
_marking = threading.Lock()  # marking a storage is not atomic


def host_copy(scalar: Tensor) -> float:
    """The value of a scalar on a GPU, which waits for the device only after a write to it.

    A tensor's version misses writes through `.data`, and an inference tensor has none. So the storage is marked
    copy-on-write, with no other owner: torch drops that mark, without copying, when any alias asks to write.
    """
    known = vars(scalar.untyped_storage()).setdefault("_fusedlm_values", {})
    key = scalar.storage_offset(), version_of(scalar)
    # Taking the address drops the mark too, as torch.compile does just before a capture, which cannot wait.
    is_captured = scalar.is_cuda and torch.cuda.is_current_stream_capturing()
    if (is_captured or is_copy_on_write(scalar)) and (value := known.get(key)) is not None:
        if is_captured:
            assert_async(scalar == value, "an int8 Linear's input_step has changed: capture the CUDA graph again")
        return value
    with _marking:
        if not is_copy_on_write(scalar):
            known.clear()
        value = known[key] = scalar.item()
        with contextlib.suppress(RuntimeError):  # memory that torch does not own takes no mark, and is always read
            lazy_clone(scalar)
    return value


def _on_host(step: Tensor) -> float:
    return step.item() if step.is_cpu else host_copy(step)


def _forward(library: Library, needs: Needs, given: Named) -> Named:
    x, weight = given["x"], given["weight"]
    y = library.empty(x, (*x.shape[:-1], len(weight)), x.dtype)
    if library is TORCH:  # a fake tensor has no value
        levels = Weight(weight, INT8, given["weight_step"])
        library.launch(
            _C.int8_linear, x=x, linear=Linear(levels, given["bias"], input_step=_on_host(given["input_step"])), y=y
        )
    return {"y": y}


def _backward(library: Library, needs: Needs, given: Named) -> Named:
    """Lets a forward pass run and be compiled outside no_grad, and keeps a backward pass from skipping the Linear."""
    if library is TORCH:
        raise RuntimeError(_NO_TRAINING)
    return {f"d{name}": library.empty_like(given[name]) for name in needs}


_OPERATION = Operation(
    "int8_linear",
    Pass(None, _forward, ("y",), x="Tensor", bias="Tensor", weight="Tensor", weight_step="Tensor", input_step="Tensor"),
    Pass(None, _backward, ("dx", "dbias"), dy="Tensor", x="Tensor", bias="Tensor"),
    results={"y": "dy"},
)


class FixedDtypeBuffers(nn.Module):
    """A module whose buffers follow the model to another device, but not to another dtype."""

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        before = dict(self.named_buffers(recurse=False))
        super()._apply(fn, recurse)
        for name, buffer in before.items():
            if (moved := getattr(self, name)).dtype != buffer.dtype:
                self._buffers[name] = buffer.to(moved.device)
        return self


class Int8Linear(FixedDtypeBuffers):
    """The weight has three dimensions, so that no loader and no other code can take its levels for floats."""

    in_features: int
    out_features: int
    weight: Tensor
    weight_step: Tensor
    input_step: Tensor
    bias: Tensor | None

    @staticmethod
    def buffers_for(linear: Any) -> tuple[Tensor, Tensor, Tensor]:
        """From a Linear with two calibrated sites."""
        site, weight = linear._weight_quantizer, linear.weight.detach().float()
        steps = step_of(site._amax).to(weight.device)
        levels = F.pad((site(weight) / steps[:, None]).round().to(torch.int8), (0, -linear.in_features % _CHUNK))
        return levels.unflatten(1, (-1, _CHUNK)), steps, step_of(linear._input_quantizer.amax).to(weight.device)

    @classmethod
    def become(cls, linear: Any, buffers: tuple[Tensor, Tensor, Tensor] | None = None) -> None:
        """In place, so that hooks and every reference to the module follow. By default, blank for a loader to fill."""
        if buffers is None:
            steps = linear.weight.new_zeros(linear.out_features, dtype=torch.float32)
            shape = linear.out_features, -(-linear.in_features // _CHUNK), _CHUNK
            buffers = steps.new_zeros(shape, dtype=torch.int8), steps, steps.new_zeros(())
        del linear.weight
        linear.__class__ = cls
        for name, buffer in zip(BUFFERS, buffers, strict=True):
            linear.register_buffer(name, buffer)

    def adopt(self, name: str) -> None:
        """After the buffers have been written."""
        steps = torch.cat((self.weight_step, self.input_step[None]))
        if not ((steps > 0) & steps.isfinite()).all():
            raise ValueError(f"the steps of {name} must be finite and positive")
        if self.weight.flatten(1)[:, self.in_features :].any():
            raise ValueError(f"the levels of {name} must be zero past its {self.in_features} inputs")
        _on_host(self.input_step)  # now, because a forward pass that is being captured in a CUDA graph could not

    def forward(self, input: Tensor) -> Tensor:
        if self.training:
            raise RuntimeError(_NO_TRAINING)
        if reason := obstacle(input, self.weight):
            raise NotImplementedError(f"a model converted to int8 runs only on fusedlm's kernels, but {reason}")
        if input.shape[-1:] != (self.in_features,):
            raise ValueError(f"input has shape {list(input.shape)}, but this Linear has {self.in_features} inputs")
        steps = {"weight_step": self.weight_step, "input_step": self.input_step}
        return TORCH.run(_OPERATION, {"x": input, "bias": self.bias, "weight": self.weight, **steps})[0]

    def extra_repr(self) -> str:
        return f"in_features={self.in_features}, out_features={self.out_features}, bias={self.bias is not None}"

    def __setattr__(self, name: str, value: Any) -> None:
        if name in BUFFERS:
            dtype = torch.int8 if name == "weight" else torch.float32
            if isinstance(value, nn.Parameter) or getattr(value, "dtype", None) != dtype:
                raise TypeError(
                    f"this Linear was converted to int8, so its {name} must be a {dtype} tensor and not a Parameter. "
                    "Assign or tie float weights before calibrating, or load another converted model's state dict."
                )
        super().__setattr__(name, value)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *others: Any) -> None:
        super()._load_from_state_dict(state_dict, prefix, *others)
        if not any(buffer.is_meta for buffer in self.buffers()):
            self.adopt(prefix.removesuffix("."))

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        if not super()._apply(fn, recurse).input_step.is_meta:
            _on_host(self.input_step)  # as in `adopt`
        return self


@reads(__name__, Int8Linear.__name__)
def _read(module: Any, read: object) -> Linear:
    buffers = module._buffers
    weight = Weight(buffers["weight"], INT8, buffers["weight_step"])
    return Linear(weight, module._parameters["bias"], input_step=_on_host(buffers["input_step"]))


def int8_linears(model: nn.Module) -> dict[str, Int8Linear]:
    return {name: module for name, module in model.named_modules() if isinstance(module, Int8Linear)}

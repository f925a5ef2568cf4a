"""Keeps an FP8 checkpoint packed where transformers would expand it for want of FP8 arithmetic.

The program was written for float weights. So whatever would take the codes for those either gets the floats first,
as merging does, or an error that names `dequantize=True`.
"""

import contextlib
import copy
import functools
import math
from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar
from typing import Any

import torch
from torch import nn

from fusedlm._blocks.packed import FP8_HOME, KEPT, KEPT_ADVICE, read_fp8
from fusedlm._compat import fp8 as compat
from fusedlm._compat.loading import after_import
from fusedlm._compat.peft import announce_reads
from fusedlm._hf.leaves.fp8 import block_obstacle, cannot_run, is_fp8_linear
from fusedlm._hf.patch import Detour, Plan, is_fp8_leaf, patch_of
from fusedlm._hf.switches import Switches
from fusedlm._ops.expand import expand
from fusedlm._ops.torch_library import obstacle

SwitchesOf = Callable[[Any], Switches | None]  # those that a model will be patched with

_switches_of = ContextVar[SwitchesOf | None]("fusedlm_fp8_switches", default=None)
_SCALE_DTYPES = ("F32", "BF16", "F16", "F8_E8M0")  # as safetensors names them


@contextlib.contextmanager
def keeping_packed(switches_of: SwitchesOf) -> Iterator[None]:
    """Round a call of `from_pretrained`. Of nested contexts, the outermost that has switches for the model counts."""
    outer = _switches_of.get()
    token = _switches_of.set(lambda model: (outer and outer(model)) or switches_of(model))
    try:
        with compat.using_quantizer(Quantizer):
            yield
    finally:
        _switches_of.reset(token)


class _Unpatched(Detour):
    """The `forward` of a module that was kept packed, whenever no patch has displaced it."""

    def __init__(self) -> None:
        _watch_peft()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), ()  # so that PEFT is watched in another process too

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        raise cannot_run("the model is not patched, or fuse_layers is off")


@functools.cache
def _watch_peft() -> None:
    after_import("peft", lambda peft: announce_reads(peft, _expand_kept, _forbid_kept))


def _expand_kept(model: nn.Module) -> None:
    owner: Any
    for owner in list(model.modules()):
        if isinstance(quantizer := vars(owner).get("hf_quantizer"), Quantizer) and quantizer.keeps:
            owner.dequantize(owner.dtype)


def _forbid_kept(module: nn.Module, subject: str) -> None:
    if any(KEPT in vars(part) for part in module.modules()):
        raise ValueError(f"{subject} needs float weights, but fusedlm has kept these in FP8. {KEPT_ADVICE}")


def _fp8_modules(model: nn.Module) -> dict[str, Any]:
    """By any base class, since experts are given a subclass."""
    modules = model.named_modules()
    return {name: part for name, part in modules if any(kind.__module__ == FP8_HOME for kind in type(part).__mro__)}


def _can_run(model: nn.Module) -> bool:
    modules = _fp8_modules(model).values()
    return bool(modules) and all(is_fp8_linear(module) and not block_obstacle(module) for module in modules)


def _holds_just(stored: Mapping[str, tuple[str, list[int]]], model: Any) -> bool:
    """Whether the model's FP8 modules are just those that the checkpoint has in FP8, with scales that fit.

    `dequantize` goes by the files alone, so it also loads a checkpoint whose config says otherwise.
    """
    packed = _fp8_modules(model)
    for path, module in model.named_modules():
        name = path.removeprefix(f"{model.base_model_prefix}.")
        codes, scales = (stored.get(f"{name}.{part}", ("", [])) for part in ("weight", "weight_scale_inv"))
        if path in packed:
            grid = list(module.weight_scale_inv.shape)
            fits = scales[1] == grid or math.prod(scales[1]) == math.prod(grid) == 1
            if codes != ("F8_E4M3", list(module.weight.shape)) or scales[0] not in _SCALE_DTYPES or not fits:
                return False
        elif codes[0].startswith("F8") or f"{name}.weight_scale_inv" in stored:
            return False
    return True


class Quantizer(compat.Quantizer):
    """Puts off the choice of `dequantize` until the model has been built."""

    environment: dict[str, Any] | None = None  # what stock would have been asked to validate, if that was put off
    keeps = False  # the weights are packed only because of this class
    linears: tuple[nn.Module, ...] = ()  # the FP8 modules, if leaves can run them all

    def validate_environment(self, **environment: Any) -> None:
        is_ours = _switches_of.get() and self.pre_quantized and not self.quantization_config.dequantize
        if is_ours and compat.lacks_fp8_arithmetic():
            self.environment = environment
        else:
            super().validate_environment(**environment)

    def _can_keep(self, model: Any, options: dict[str, Any]) -> bool:
        switches, files = _switches_of.get()(model), options.get("checkpoint_files")  # type: ignore[misc]
        if not (switches and switches.fuse_layers and files and all(str(f).endswith(".safetensors") for f in files)):
            return False
        if obstacle(torch.empty(0, device="cuda" if torch.cuda.is_available() else "cpu")):
            return False
        trial = copy.deepcopy(model)  # which is on the meta device
        compat.Quantizer(copy.deepcopy(self.quantization_config)).preprocess_model(trial, **options)
        return _can_run(trial) and _holds_just(compat.stored_tensors(model, files), trial)

    def preprocess_model(self, model: Any, **options: Any) -> None:
        if self.environment is not None:
            self.keeps = self._can_keep(model, options)
            if not self.keeps:
                super().validate_environment(**self.environment)
        super().preprocess_model(model, **options)
        for module in _fp8_modules(model).values() if self.keeps else ():
            # PEFT makes adapters in `compute_dtype`, or else in the weight's.
            vars(module).update({KEPT: True, "forward": _Unpatched(), "compute_dtype": options["dtype"]})

    def postprocess_model(self, model: Any, **options: Any) -> Any:
        self.linears = tuple(_fp8_modules(model).values()) if _can_run(model) else ()
        if self.keeps:  # or Trainer, `half` and `float` would refuse it, with no word of `dequantize`
            model.is_quantized = False
        return super().postprocess_model(model, **options)

    @property
    def is_trainable(self) -> bool:
        """Some releases have no backward pass of their own."""
        return super().is_trainable or (bool(self.linears) and all(map(is_fp8_leaf, self.linears)))

    def dequantize(self, model: Any, dtype: torch.dtype | None = None) -> Any:
        """In place, to the model that `dequantize=True` loads."""
        if not self.keeps:
            return super().dequantize(model, dtype)
        for module in _fp8_modules(model).values():  # with any copies that PEFT has made
            codes, weight = module.weight, read_fp8(module).weight
            floats = expand(weight._replace(data=codes.detach(), scales=weight.scales.detach()), dtype or model.dtype)
            if patch := patch_of(module):
                patch.apply(Plan())
            module.__class__, module.weight = nn.Linear, nn.Parameter(floats, codes.requires_grad)
            for name in (KEPT, "compute_dtype", "weight_scale_inv", "activation_scale"):
                delattr(module, name)
            if "_old_forward" in vars(module):  # which accelerate's hooks call
                module._old_forward = nn.Linear.forward.__get__(module)
            else:
                del module.forward
        compat.forget_quantization(model)
        return model

"""`keep_fp8`: keeps a checkpoint packed where transformers would expand it for want of FP8 arithmetic.

Library code that would take the codes for floats either gets the floats first, as merging and DoRA do, or an error
that names `dequantize=True`. Nothing can guard a user's own reading of a weight, so this must be asked for.
"""

import contextlib
import copy
import functools
import os
from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fusedlm._blocks.packed import DEQUANTIZE, FP8_HOME, is_kept, read_fp8
from fusedlm._blocks.weights import reads
from fusedlm._compat import fp8 as compat
from fusedlm._compat.loading import after_import
from fusedlm._compat.peft import announce, needs_float_weights
from fusedlm._hf.layers.decoder import FusedLayer
from fusedlm._hf.layers.spec import child
from fusedlm._hf.leaves.fp8 import block_obstacle, is_fp8_linear, moving_only, untrainable
from fusedlm._hf.model import plan_model
from fusedlm._hf.patch import Plan, is_fp8_leaf, patch_of
from fusedlm._hf.switches import Switches
from fusedlm._ops.torch_library import obstacle

SwitchesOf = Callable[[Any], Switches | None]  # those that a model will be patched with

_switches_of = ContextVar[SwitchesOf | None]("fusedlm_fp8_switches", default=None)
_POWERS = "F8_E8M0"  # a dtype, as safetensors names it
_SCALE_DTYPES = ("F32", "BF16", "F16", _POWERS)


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


class KeptFp8Linear(nn.Linear):
    """What an FP8Linear becomes where stock would have a float Linear. It computes what that would, patched or not."""

    stands_for_floats = True
    weight_scale_inv: Tensor
    compute_dtype: torch.dtype  # PEFT makes adapters in this, or else in the weight's

    def floats(self, dtype: torch.dtype) -> Tensor:
        weight: Any = read_fp8(self).weight
        outputs, inputs, block_rows, block_cols = weight.packing[:4]
        rows, cols = (torch.arange(size, device=weight.data.device) for size in (outputs, inputs))
        scales = torch.atleast_2d(weight.scales.detach().float())[rows // block_rows][:, cols // block_cols]
        return (untrainable(self, weight.data).float() * scales).to(dtype)

    def forward(self, input: Tensor) -> Tensor:
        return F.linear(input, self.floats(input.dtype), self.bias)

    def _apply(self, fn: Callable[[Tensor], Tensor], *args: Any, **kwargs: Any) -> Any:
        return super()._apply(moving_only(self, fn), *args, **kwargs)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        if getattr(state_dict.get(f"{prefix}weight"), "dtype", self.weight.dtype) != self.weight.dtype:
            raise _needs_floats(f"loading {prefix}weight")
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)

    def __setstate__(self, state: dict[str, Any]) -> None:
        _watch_peft()  # it may be in another process
        super().__setstate__(state)


reads(__name__, KeptFp8Linear.__name__)(read_fp8)


def _needs_floats(subject: str) -> ValueError:
    advice = f"Call model.dequantize() first, or {DEQUANTIZE}"
    return ValueError(f"{subject} needs float weights, but fusedlm has kept these in FP8. {advice}")


def _kept_in(model: nn.Module) -> dict[str, Any]:
    return {path: module for path, module in model.named_modules() if is_kept(module)}


@functools.cache
def _watch_peft() -> None:
    after_import("peft", lambda peft: announce(peft, _before_adapting, functools.partial(_expand, subject="merging")))


def _before_adapting(model: nn.Module, config: Any) -> None:
    kept = _kept_in(model)
    if kept and needs_float_weights(config, kept):
        return _expand(model, "this adapter")
    for module in kept.values():  # the model may have been cast
        module.compute_dtype = getattr(model, "dtype", module.compute_dtype)


def _expand(model: nn.Module, subject: str) -> None:
    """Only whole models, whose configs say what format they are in."""
    owner: Any
    for owner in list(model.modules()):
        if isinstance(quantizer := vars(owner).get("hf_quantizer"), Quantizer) and quantizer.keeps:
            owner.dequantize()
    if _kept_in(model):
        raise _needs_floats(f"in a part of a model, {subject}")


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
            own = module.weight_scale_inv  # to whose dtype the loader casts
            fits = scales[1] == list(own.shape) and scales[0] in (_SCALE_DTYPES if own.itemsize > 1 else [_POWERS])
            if codes != ("F8_E4M3", list(module.weight.shape)) or not fits:
                return False
        elif codes[0].startswith("F8") or f"{name}.weight_scale_inv" in stored:
            return False
    return True


def _is_distributed() -> bool:
    """gloo cannot send FP8, and FSDP's mixed precision would cast the codes. The group may be made after the model."""
    has_group = torch.distributed.is_available() and torch.distributed.is_initialized()
    return has_group or os.environ.get("WORLD_SIZE", "1") != "1"


def _only_calls_them(model: nn.Module, switches: Switches) -> bool:
    """Whether all its FP8 modules are projections of whole layers. Other code may read a weight, as Mamba's does."""
    specs = {m: p.fusion.spec for m, p in plan_model(model, switches).items() if isinstance(p.fusion, FusedLayer)}
    called = {child(layer, part.path) for layer, spec in specs.items() for part in spec.parts if part.features}
    return called.issuperset(_fp8_modules(model).values())


class Quantizer(compat.Quantizer):
    """Puts off the choice of `dequantize` until the model has been built."""

    environment: dict[str, Any] | None = None  # what stock would have been asked to validate, if that was put off
    keeps = False  # the weights are packed only because of this class
    linears: tuple[nn.Module, ...] = ()  # the FP8 modules, if leaves can run them all

    def validate_environment(self, **environment: Any) -> None:
        is_ours = _switches_of.get() and self.pre_quantized and not self.quantization_config.dequantize
        if is_ours and compat.lacks_fp8_arithmetic() and not _is_distributed():
            self.environment = environment
        else:
            super().validate_environment(**environment)

    def _can_keep(self, model: Any, options: dict[str, Any]) -> bool:
        switches, files = _switches_of.get()(model), options.get("checkpoint_files")  # type: ignore[misc]
        if not (switches and switches.keep_fp8 and switches.fuse_layers):
            return False
        if not (files and all(str(file).endswith(".safetensors") for file in files)):
            return False
        if obstacle(torch.empty(0, device="cuda" if torch.cuda.is_available() else "cpu")):
            return False
        trial = copy.deepcopy(model)  # which is on the meta device
        compat.Quantizer(copy.deepcopy(self.quantization_config)).preprocess_model(trial, **options)
        fits = _can_run(trial) and _holds_just(compat.stored_tensors(model, files), trial)
        return fits and _only_calls_them(trial, switches)

    def preprocess_model(self, model: Any, **options: Any) -> None:
        if self.environment is not None:
            self.keeps = self._can_keep(model, options)
            if not self.keeps:
                super().validate_environment(**self.environment)
        super().preprocess_model(model, **options)
        for module in _fp8_modules(model).values() if self.keeps else ():
            module.__class__, module.compute_dtype = KeptFp8Linear, options["dtype"]
            _watch_peft()

    def postprocess_model(self, model: Any, **options: Any) -> Any:
        self.linears = tuple(_fp8_modules(model).values()) if _can_run(model) else ()
        if self.keeps:  # or Trainer, `half` and `float` would refuse it, with no word of `dequantize`
            model.is_quantized = False
            for module in _kept_in(model).values():  # DDP would wait for the scales' gradients
                for name, scale in module.named_parameters():
                    scale.requires_grad &= "scale" not in name
        return super().postprocess_model(model, **options)

    @property
    def is_trainable(self) -> bool:
        """Some releases have no backward pass of their own."""
        return super().is_trainable or (bool(self.linears) and all(map(is_fp8_leaf, self.linears)))

    def dequantize(self, model: Any, dtype: torch.dtype | None = None) -> Any:
        """In place, to the model that `dequantize=True` loads."""
        if not self.keeps:
            return super().dequantize(model, dtype)
        kept = _kept_in(model).values()  # with any copies that PEFT has made
        if any(module.weight.is_meta for module in kept):
            raise ValueError(f"FP8 weights that have been offloaded cannot be expanded: {DEQUANTIZE}")
        for module in kept:
            with torch.inference_mode(False), torch.no_grad():
                weight = nn.Parameter(module.floats(dtype or model.dtype), module.weight.requires_grad)
            if patch := patch_of(module):
                patch.apply(Plan())
            module.__class__, module.weight = nn.Linear, weight
            for name in ("compute_dtype", "weight_scale_inv", "activation_scale"):
                delattr(module, name)
            if "_old_forward" in vars(module):  # which accelerate's hooks call
                module._old_forward = nn.Linear.forward.__get__(module)
        compat.forget_quantization(model)
        return model

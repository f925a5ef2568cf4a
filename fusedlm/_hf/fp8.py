"""`keep_fp8`: keeps a checkpoint packed where transformers would expand it for want of FP8 arithmetic.

Library code that would take the codes for floats either gets the floats first, as merging and DoRA do, or an error
that names `dequantize=True`. Nothing can guard a user's own reading of a weight, so this must be asked for.
"""

import copy
import functools
import math
import os
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fusedlm._blocks.packed import DEQUANTIZE, FP8_HOME, is_kept, read_fp8
from fusedlm._blocks.packed_stacks import is_fp8_experts, packed_weight, stack_names
from fusedlm._blocks.weights import reads
from fusedlm._compat import quantizers as compat
from fusedlm._compat.loading import after_import
from fusedlm._compat.peft import announce, needs_float_weights
from fusedlm._fallback import Unsupported
from fusedlm._hf.keeping import expand_kept, is_loading, switches_for
from fusedlm._hf.layers.decoder import FusedLayer
from fusedlm._hf.layers.spec import child
from fusedlm._hf.leaves.fp8 import block_obstacle, is_fp8_linear, moving_only, untrainable
from fusedlm._hf.model import plan_model
from fusedlm._hf.packed_experts.adapters import runs_packed
from fusedlm._hf.packed_experts.module import float_experts, freeze, pack, packed_tensors, unpack
from fusedlm._hf.patch import Plan, is_fp8_leaf, patch_of
from fusedlm._hf.switches import Switches
from fusedlm._ops.torch_library import obstacle

_POWERS = "F8_E8M0"  # a dtype, as safetensors names it
_SCALE_DTYPES = ("F32", "BF16", "F16", _POWERS)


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
        return super()._apply(moving_only((self.weight, self.weight_scale_inv), fn), *args, **kwargs)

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
    if _kept_in(model):
        expand_kept(model)
    if _kept_in(model):
        raise _needs_floats(f"in a part of a model, {subject}")


def _fp8_modules(model: nn.Module) -> dict[str, Any]:
    """By any base class."""
    modules = model.named_modules()
    return {name: part for name, part in modules if any(kind.__module__ == FP8_HOME for kind in type(part).__mro__)}


def _can_read(module: nn.Module) -> bool:
    if not is_fp8_experts(module):
        return is_fp8_linear(module) and not block_obstacle(module)
    try:
        return all(packed_weight(module, name) for name in stack_names(module))
    except (Unsupported, ValueError):
        return False


def _can_run(model: nn.Module) -> bool:
    modules = _fp8_modules(model).values()
    return bool(modules) and all(map(_can_read, modules))


def _scale_dtypes(own: Tensor) -> tuple[str, ...]:
    """Those that the loader can cast to its dtype."""
    return _SCALE_DTYPES if own.itemsize > 1 else (_POWERS,)


def _holds_experts(stored: Mapping[str, tuple[str, list[int]]], prefix: str, module: Any) -> bool:
    """The files may have each expert apart, so this compares dtypes and total sizes."""
    codes, scales = ({k: v for k, v in stored.items() if k.startswith(prefix) and ("scale" in k) == s} for s in (0, 1))
    if not is_fp8_experts(module):
        return not scales
    kind, tensors = "F8_E4M3" if module.down_proj.is_floating_point() else "I8", packed_tensors(module)
    return all(
        all(dtype in dtypes for dtype, _ in held.values())
        and sum(math.prod(shape) for _, shape in held.values())
        == sum(tensor.numel() for name, tensor in tensors.items() if ("scale" in name) == (held is scales))
        for held, dtypes in ((codes, (kind,)), (scales, _scale_dtypes(module.down_proj_scale_inv)))
    )


def _holds_just(files: Sequence[str], model: Any, experts: Collection[str]) -> bool:
    """Whether the model's FP8 modules are just those that the checkpoint has in FP8, with scales that fit.

    `dequantize` goes by the files alone, so it also loads a checkpoint whose config says otherwise.
    """
    packed, stored = _fp8_modules(model), compat.stored_tensors(model, files)
    apart = compat.stored_tensors(model, files, converts=False) if experts else {}
    for path, module in model.named_modules():
        name = path.removeprefix(f"{model.base_model_prefix}.")
        codes, scales = (stored.get(f"{name}.{part}", ("", [])) for part in ("weight", "weight_scale_inv"))
        if path in experts or is_fp8_experts(module):
            if not (path in experts and _holds_experts(apart, f"{name}.", module)):
                return False
        elif path in packed:
            own = module.weight_scale_inv
            fits = scales[1] == list(own.shape) and scales[0] in _scale_dtypes(own)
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
    """Whether all its FP8 Linears are projections of whole layers. Other code may read a weight, as Mamba's does."""
    specs = {m: p.fusion.spec for m, p in plan_model(model, switches).items() if isinstance(p.fusion, FusedLayer)}
    called = {child(layer, part.path) for layer, spec in specs.items() for part in spec.parts if part.features}
    return called.issuperset(filter(is_fp8_linear, model.modules()))


class Quantizer(compat.Fp8Quantizer):
    """Puts off the choice of `dequantize` until the model has been built."""

    environment: dict[str, Any] | None = None  # what stock would have been asked to validate, if that was put off
    keeps = False  # the weights are packed only because of this class
    modules: tuple[nn.Module, ...] = ()  # the FP8 modules, if leaves can run them all

    def validate_environment(self, **environment: Any) -> None:
        is_ours = is_loading() and self.pre_quantized and not self.quantization_config.dequantize
        if is_ours and compat.lacks_fp8_arithmetic() and not _is_distributed():
            self.environment = environment
        else:
            super().validate_environment(**environment)

    def _can_keep(self, model: Any, options: dict[str, Any]) -> bool:
        switches, files = switches_for(model), options.get("checkpoint_files")
        if not (switches and switches.keep_fp8 and switches.fuse_layers and compat.are_safetensors(files)):
            return False
        if obstacle(torch.empty(0, device="cuda" if torch.cuda.is_available() else "cpu")):
            return False
        experts = float_experts(model)
        if any(module.has_bias or module.is_transposed for module in experts.values()):  # which FP8Experts cannot be
            return False
        trial = copy.deepcopy(model)  # which is on the meta device
        compat.Fp8Quantizer(copy.deepcopy(self.quantization_config)).preprocess_model(trial, **options)
        fits = _can_run(trial) and _holds_just(files, trial, experts)
        return fits and _only_calls_them(trial, switches)

    def preprocess_model(self, model: Any, **options: Any) -> None:
        if self.environment is not None:
            self.keeps = self._can_keep(model, options)
            if not self.keeps:
                super().validate_environment(**self.environment)
        experts = float_experts(model)
        super().preprocess_model(model, **options)
        for path, module in _fp8_modules(model).items() if self.keeps else ():
            if path in experts:  # the model's own class, as under `dequantize`
                pack(experts[path], packed_tensors(module), block_size=module.block_size)
                model.set_submodule(path, experts[path])
            else:
                module.__class__, module.compute_dtype = KeptFp8Linear, options["dtype"]
                _watch_peft()

    def postprocess_model(self, model: Any, **options: Any) -> Any:
        self.modules = tuple(_fp8_modules(model).values()) if _can_run(model) else ()
        if self.keeps:  # or Trainer, `half` and `float` would refuse it, with no word of `dequantize`
            model.is_quantized = not _kept_in(model)  # frozen experts alone would raise nothing later
            freeze(model)
            for module in _kept_in(model).values():  # DDP would wait for the scales' gradients
                for name, scale in module.named_parameters():
                    scale.requires_grad &= "scale" not in name
        return super().postprocess_model(model, **options)

    @property
    def is_trainable(self) -> bool:
        """Some releases have no backward pass of their own."""
        return super().is_trainable or (
            bool(self.modules) and all(is_fp8_leaf(m) or runs_packed(m) for m in self.modules)
        )

    def dequantize(self, model: Any, dtype: torch.dtype | None = None) -> Any:
        """In place, to the model that `dequantize=True` loads."""
        if not self.keeps:
            return super().dequantize(model, dtype)
        kept = _kept_in(model).values()  # with any copies that PEFT has made
        if any(module.weight.is_meta for module in kept):
            raise ValueError(f"FP8 weights that have been offloaded cannot be expanded: {DEQUANTIZE}")
        unpack(model, dtype or model.dtype)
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

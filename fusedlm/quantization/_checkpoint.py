"""Ranges and int8 weights through save_pretrained and from_pretrained. docs/quantization.md defines the formats.

Both are in the state dict. transformers loads only the tensors that a model already has, so the names of the stored
tensors are read first. config.json only gives the format's version: it may be saved apart from the weights, or be
reused for another model. A live config has no mark, because models may share one.
"""

from __future__ import annotations

import functools
import warnings
import weakref
from collections.abc import Collection, Mapping
from typing import Any

from torch import nn
from transformers import PreTrainedModel

from fusedlm._checkpoint_guard import RANGE_KEY, STEP_KEY, after_import
from fusedlm._hf.layers.operands import QuantizedProjection
from fusedlm._hf.wrapper import Wrapper
from fusedlm.quantization._quantizer import BUFFERS, FORMAT_VERSION, listing, quantizers, require_known_version

MARK = "fusedlm_quantization"
INT8_MARK, INT8_VERSION = "fusedlm_int8", 1
_UNLESS_RANGE = rf"^(?!.*\.(?:{'|'.join(BUFFERS)})$).*(?:"  # opens a pattern that then matches no stored tensor of ours
_BOTH = (
    "the checkpoint has both int8 weights and ranges, which cannot be loaded together. Convert the whole calibrated "
    "model, and save it again."
)


def _configs(model: nn.Module) -> list[Any]:
    return [module.config for module in model.modules() if isinstance(module, PreTrainedModel)]


def is_marked(model: nn.Module) -> bool:
    return any(MARK in vars(config) for config in _configs(model))


def unmark(model: nn.Module) -> None:
    for config in _configs(model):
        vars(config).pop(MARK, None)
        vars(config).pop(INT8_MARK, None)


# ---- Saving ----


def _converted_in(model: PreTrainedModel) -> list[str]:
    """By their names in the base model, where they have one, so that it can be loaded under another head."""
    names = (name for name, module in model.named_modules() if isinstance(module, QuantizedProjection))
    return [name.removeprefix(f"{model.base_model_prefix}.") for name in names]


def _wrap_save_pretrained(stock: Any) -> Any:
    @functools.wraps(stock)
    def save_pretrained(model: PreTrainedModel, *args: Any, **kwargs: Any) -> Any:
        sites = quantizers(model)
        if not sites and not _converted_in(model):
            return stock(model, *args, **kwargs)
        if sites and _converted_in(model):
            raise NotImplementedError(
                f"this {type(model).__name__} is partly in int8, and such a checkpoint cannot also hold the ranges of "
                f"{listing(sites)}. Call remove_qdq(model) to leave those in float."
            )
        if any(site._calibrating for site in sites.values()):
            warnings.warn(
                "the model is still calibrating, so this checkpoint lacks the new ranges. Save it after the "
                "QATCalibrate block, or after finalize_calibration().",
                stacklevel=2,
            )
        unmark(model)
        if any(site.state_dict() for site in sites.values()):
            for config in _configs(model):
                vars(config)[MARK] = {"version": FORMAT_VERSION}
        for part in model.modules():
            if isinstance(part, PreTrainedModel) and (names := _converted_in(part)):
                vars(part.config).setdefault(INT8_MARK, {"version": INT8_VERSION, "linears": names})
        try:
            return stock(model, *args, **kwargs)
        finally:
            unmark(model)

    return save_pretrained


def _keep_ranges_with_adapters(peft_model: Any) -> None:
    """PEFT saves adapters alone, and nothing would then show that they were trained on a quantised model."""
    stock_get, stock_set = peft_model.get_peft_model_state_dict, peft_model.set_peft_model_state_dict

    @functools.wraps(stock_get)
    def get_state(model: nn.Module, *args: Any, **kwargs: Any) -> Any:
        stored = stock_get(model, *args, **kwargs)
        for name, site in quantizers(model).items():
            if {"modules_to_save", "original_module"}.isdisjoint(name.split(".")):  # PEFT saves such a module whole
                stored.update(site.state_dict(prefix=f"{name}."))
        return stored

    @functools.wraps(stock_set)
    def set_state(
        model: nn.Module, peft_model_state_dict: Any, adapter_name: str = "default", *args: Any, **kwargs: Any
    ) -> Any:
        """Into a module that it saved whole, PEFT loads only the tensors that the module already has."""
        infix = f".modules_to_save.{adapter_name}."
        for name, site in quantizers(model).items():
            if infix in name and f"{name.replace(infix, '.')}._settings" in peft_model_state_dict:
                site._expect_buffers()
        return stock_set(model, peft_model_state_dict, adapter_name, *args, **kwargs)

    peft_model.get_peft_model_state_dict, peft_model.set_peft_model_state_dict = get_state, set_state


def _wrap_resize(stock: Any) -> Any:
    """transformers resizes the embeddings first, so a refusal by the head itself would come too late."""

    @functools.wraps(stock)
    def resize_token_embeddings(
        model: Any, new_num_tokens: int | None = None, pad_to_multiple_of: int | None = None, *args: Any, **kwargs: Any
    ) -> Any:
        head = model.get_output_embeddings() if _converted_in(model) else None
        if not isinstance(head, QuantizedProjection):
            return stock(model, new_num_tokens, pad_to_multiple_of, *args, **kwargs)
        embeddings = model.get_input_embeddings()
        rows = len(embeddings.weight)
        wanted = rows if new_num_tokens is None else new_num_tokens
        if wanted + -wanted % (pad_to_multiple_of or 1) != rows:
            raise NotImplementedError(
                f"the head of this {type(model).__name__} was converted to int8, so its vocabulary cannot be resized. "
                "Resize the float model, then calibrate and convert it."
            )
        return embeddings

    return resize_token_embeddings


# On the class: a method on the instance would either keep the model alive in a cycle, or lose it in `load().save(...)`.
_holders: weakref.WeakSet[object] = weakref.WeakSet()
_WRAPPERS = [
    Wrapper("save_pretrained", _wrap_save_pretrained, lambda: _holders),
    Wrapper("resize_token_embeddings", _wrap_resize, lambda: _holders),
]
after_import("peft.peft_model", _keep_ranges_with_adapters)


def update_saving() -> None:
    """Holders that were freed are noticed only here."""
    for wrapper in _WRAPPERS:
        wrapper.update()


def holders() -> list[object]:
    return list(_holders)


def hold_saving(holder: object) -> None:
    """Keeps save_pretrained marking quantised models, and int8 heads from being resized, until `release_saving`."""
    _holders.add(holder)
    update_saving()


def release_saving(holder: object) -> None:
    _holders.discard(holder)
    update_saving()


# ---- Loading ----


def check_marks(model: PreTrainedModel) -> None:
    """Refuses a config.json of a newer format, or one that no release has written."""
    marks = {name: vars(model.config)[name] for name in (MARK, INT8_MARK) if name in vars(model.config)}
    for name, mark in marks.items():
        version = mark.get("version") if isinstance(mark, Mapping) else mark
        require_known_version(version, FORMAT_VERSION if name == MARK else INT8_VERSION)
        if name == INT8_MARK and not (isinstance(mark, Mapping) and isinstance(mark.get("linears"), list)):
            raise ValueError(f"{INT8_MARK} in config.json is {mark!r}, but must list the converted linears")
    if len(marks) > 1:
        raise ValueError(_BOTH)


def has_ranges(keys: Collection[str]) -> bool:
    return any(map(RANGE_KEY.fullmatch, keys))


def converted_names(model: PreTrainedModel, keys: Collection[str]) -> set[str]:
    """The Linears that a checkpoint with these tensors has in int8, without the base model's prefix."""
    owners = (match[1] for match in map(STEP_KEY.fullmatch, keys) if match and match[1])
    names = {owner.removeprefix(f"{model.base_model_prefix}.") for owner in owners}
    if names and has_ranges(keys):
        raise ValueError(_BOTH)
    return names


def _keep_missing_ranges_reported(model: nn.Module, keep: bool) -> None:
    """A class may hide its head's missing keys, and the head's ranges would then be read from unwritten memory."""
    for state in map(vars, model.modules()):
        if patterns := state.get("_keys_to_ignore_on_load_missing"):
            own = {p[len(_UNLESS_RANGE) : -1] if p.startswith(_UNLESS_RANGE) else p for p in patterns}
            state["_keys_to_ignore_on_load_missing"] = {f"{_UNLESS_RANGE}{p})" for p in own} if keep else own


def expect_ranges(model: PreTrainedModel) -> None:
    """Before the weights are loaded."""
    for site in quantizers(model).values():
        site._expect_buffers()
    _keep_missing_ranges_reported(model, True)


def adopt_ranges(model: nn.Module, report: Mapping[str, Any]) -> None:
    """After the weights are loaded. Tensors that `report` lists were not, and hold whatever the memory did."""
    _keep_missing_ranges_reported(model, False)
    resized = {key for key, *_ in report["mismatched_keys"]}
    absent, found = {*report["missing_keys"], *resized}, False
    for name, site in quantizers(model).items():
        amax, settings = (None if f"{name}.{key}" in absent else site.state_dict().get(key) for key in BUFFERS)
        if (amax is None and settings is None) or f"{name}._amax" in resized:
            site._reset()
        else:
            site._read(amax, settings)
            found = True

    if is_marked(model) and not found:
        warnings.warn(
            "the checkpoint is marked as quantised but holds no ranges, so the model is uncalibrated. It was probably "
            "saved again after being loaded as a float model.",
            stacklevel=3,
        )
    unused = [key.removesuffix("._amax") for key in {*report["unexpected_keys"], *resized} if key.endswith("._amax")]
    if unused:
        warnings.warn(f"the checkpoint's ranges for {listing(sorted(unused))} were not loaded", stacklevel=3)
    unmark(model)

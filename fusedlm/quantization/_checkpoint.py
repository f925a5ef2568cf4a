"""Ranges and int8 weights through save_pretrained and from_pretrained. docs/quantization.md defines the formats.

Both are in the state dict. transformers loads only the tensors that a model already has, so the names of the stored
tensors are read first. config.json only gives the format's version: it may be saved apart from the weights, or be
reused for another model. A live config has no mark, because models may share one.
"""

import functools
import warnings
from collections.abc import Collection, Mapping
from contextvars import ContextVar
from typing import Any

from torch import nn
from transformers import PretrainedConfig, PreTrainedModel

from fusedlm._checkpoint_guard import NOTICE, RANGE_KEY, STEP_KEY, WEIGHTS_FILE
from fusedlm._compat.loading import IGNORED_IF_MISSING, after_import
from fusedlm.quantization._int8 import BUFFERS as INT8_BUFFERS
from fusedlm.quantization._int8 import Int8Linear, int8_linears
from fusedlm.quantization._model import finish_conversion, remove_quantizers
from fusedlm.quantization._quantizer import BUFFERS, FORMAT_VERSION, listing, quantizers, require_known_version

MARK = "fusedlm_quantization"
INT8_MARK, INT8_VERSION = "fusedlm_int8", 1
_UNLESS_RANGE = rf"^(?!.*\.(?:{'|'.join(BUFFERS)})$).*(?:"  # opens a pattern that then matches no stored tensor of ours
_stock_save, _stock_resize = PreTrainedModel.save_pretrained, PreTrainedModel.resize_token_embeddings
_stock_entries = PretrainedConfig.to_diff_dict
_saving: ContextVar[bool] = ContextVar("fusedlm_saving", default=False)  # a model that is quantised


def _parts(model: nn.Module) -> list[Any]:
    return [module for module in model.modules() if isinstance(module, PreTrainedModel)]


def _unmark(model: nn.Module) -> None:
    for part in _parts(model):
        vars(part.config).pop(MARK, None)
        vars(part.config).pop(INT8_MARK, None)


def _in_base_model(model: PreTrainedModel, name: str) -> str:
    """The name by which a Linear is found again under another head."""
    return name.removeprefix(f"{model.base_model_prefix}.")


@functools.wraps(_stock_save)
def _save_pretrained(model: PreTrainedModel, *args: Any, **kwargs: Any) -> Any:
    sites, converted = quantizers(model), int8_linears(model)
    if not sites and not converted:
        return _stock_save(model, *args, **kwargs)
    if sites and converted:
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
    _unmark(model)
    for part in _parts(model):
        if any(site.state_dict() for site in sites.values()):
            vars(part.config)[MARK] = {"version": FORMAT_VERSION}
        elif names := [_in_base_model(part, name) for name in int8_linears(part)]:
            vars(part.config).setdefault(INT8_MARK, {"version": INT8_VERSION, "linears": names})
    token = _saving.set(True)
    try:
        return _stock_save(model, *args, **kwargs)
    finally:
        _saving.reset(token)
        _unmark(model)


@functools.wraps(_stock_entries)
def _to_diff_dict(config: PretrainedConfig) -> dict[str, Any]:
    """What config.json gets. transformers would delete the notice from the config itself before it wrote that."""
    entries = _stock_entries(config)
    return entries | {WEIGHTS_FILE: NOTICE} if _saving.get() and {MARK, INT8_MARK} & entries.keys() else entries


@functools.wraps(_stock_resize)
def _resize_token_embeddings(
    model: Any, new_num_tokens: int | None = None, pad_to_multiple_of: int | None = None, *args: Any, **kwargs: Any
) -> Any:
    """transformers resizes the embeddings first, so a refusal by an int8 head itself would come too late."""
    if not (int8_linears(model) and isinstance(model.get_output_embeddings(), Int8Linear)):
        return _stock_resize(model, new_num_tokens, pad_to_multiple_of, *args, **kwargs)
    rows = len(model.get_input_embeddings().weight)
    wanted = rows if new_num_tokens is None else new_num_tokens
    if wanted + -wanted % (pad_to_multiple_of or 1) != rows:
        raise NotImplementedError(
            f"the head of this {type(model).__name__} was converted to int8, so its vocabulary cannot be resized. "
            "Resize the float model, then calibrate and convert it."
        )
    return model.get_input_embeddings()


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
    def set_state(model: Any, peft_model_state_dict: Any, adapter_name: str = "default", *args: Any, **kw: Any) -> Any:
        """Into a module that it saved whole, PEFT loads only the tensors that the module already has."""
        infix = f".modules_to_save.{adapter_name}."
        for name, site in quantizers(model).items():
            if infix in name and f"{name.replace(infix, '.')}._settings" in peft_model_state_dict:
                site._expect_buffers()
        return stock_set(model, peft_model_state_dict, adapter_name, *args, **kw)

    peft_model.get_peft_model_state_dict, peft_model.set_peft_model_state_dict = get_state, set_state


# On the class: a method on the instance would either keep the model alive in a cycle, or lose it in `load().save(...)`.
# They leave a float model to the stock code.
PreTrainedModel.save_pretrained, PreTrainedModel.resize_token_embeddings = _save_pretrained, _resize_token_embeddings
PretrainedConfig.to_diff_dict = _to_diff_dict
after_import("peft.peft_model", _keep_ranges_with_adapters)


def _keep_missing_ranges_reported(model: nn.Module, keep: bool) -> None:
    """A class may hide its head's missing keys, and the head's ranges would then be read from unwritten memory."""
    for state in map(vars, model.modules()):
        if patterns := state.get(IGNORED_IF_MISSING):
            own = {p[len(_UNLESS_RANGE) : -1] if p.startswith(_UNLESS_RANGE) else p for p in patterns}
            state[IGNORED_IF_MISSING] = {f"{_UNLESS_RANGE}{p})" for p in own} if keep else own


def before_loading(model: PreTrainedModel, keys: Collection[str]) -> None:
    """Gives a model with new quantisers a place for each tensor of a checkpoint that has these keys."""
    marks = {name: vars(model.config)[name] for name in (MARK, INT8_MARK) if name in vars(model.config)}
    for name, mark in marks.items():
        version = mark.get("version") if isinstance(mark, Mapping) else mark
        require_known_version(version, FORMAT_VERSION if name == MARK else INT8_VERSION)
        if name == INT8_MARK and not (isinstance(mark, Mapping) and isinstance(mark.get("linears"), list)):
            raise ValueError(f"{INT8_MARK} in config.json is {mark!r}, but must list the converted linears")
    converted = {_in_base_model(model, match[1]) for match in map(STEP_KEY.fullmatch, keys) if match and match[1]}
    has_ranges = any(map(RANGE_KEY.fullmatch, keys))
    if len(marks) > 1 or (converted and has_ranges):
        raise ValueError(
            "the checkpoint has both int8 weights and ranges, which cannot be loaded together. Convert the whole "
            "calibrated model, and save it again."
        )
    if converted:
        remove_quantizers(model)
        for name, module in model.named_modules():
            if _in_base_model(model, name) in converted and isinstance(module, nn.Linear):
                Int8Linear.become(module)
    elif has_ranges:
        for site in quantizers(model).values():
            site._expect_buffers()
        _keep_missing_ranges_reported(model, True)


def after_loading(model: PreTrainedModel, report: Mapping[str, Any]) -> None:
    """Checks and adopts what was loaded. Tensors that `report` lists were not, and hold whatever the memory did."""
    resized = {key for key, *_ in report["mismatched_keys"]}
    absent, found = {*report["missing_keys"], *resized}, False
    if sites := quantizers(model):
        _keep_missing_ranges_reported(model, False)
        for name, site in sites.items():
            stored = {} if f"{name}._amax" in resized else site.state_dict()
            amax, settings = (None if f"{name}.{key}" in absent else stored.get(key) for key in BUFFERS)
            site._read(amax, settings)
            found |= amax is not None
        if not found and any(MARK in vars(part.config) for part in _parts(model)):
            warnings.warn(
                "the checkpoint is marked as quantised but holds no ranges, so the model is uncalibrated. It was "
                "probably saved again after being loaded as a float model.",
                stacklevel=3,
            )
        dropped = {*report["unexpected_keys"], *resized}
        if unused := [key.removesuffix("._amax") for key in dropped if key.endswith("._amax")]:
            warnings.warn(f"the checkpoint's ranges for {listing(sorted(unused))} were not loaded", stacklevel=3)
        _unmark(model)
    elif linears := int8_linears(model):
        if lacking := [key for name in linears for buffer in INT8_BUFFERS if (key := f"{name}.{buffer}") in absent]:
            raise ValueError(f"the int8 checkpoint lacks {listing(lacking)}, or has them in another shape")
        _unmark(model)
        finish_conversion(model)

"""Quantising one model, or every model of some types as it is built or loaded."""

from __future__ import annotations

import functools
import inspect
import logging
import warnings
from collections.abc import Iterable
from contextvars import ContextVar
from typing import Any, overload

from torch import nn
from transformers import PreTrainedModel
from transformers.modeling_utils import load_state_dict

from fusedlm._checkpoint_guard import LOADER, allow_training, left_ranges_behind
from fusedlm._hf.model import Model
from fusedlm._hf.monkey import alive
from fusedlm._hf.wrapper import Wrapper
from fusedlm.quantization import _checkpoint, _convert
from fusedlm.quantization._families import FAMILIES, PatchModule, model_type_of
from fusedlm.quantization._int8 import int8_linears
from fusedlm.quantization._model import check_version, qdq_patches, quantize_model
from fusedlm.quantization._quantizer import Quantizer, quantizers

ModelTypes = Iterable[PatchModule | str] | PatchModule | str | None

_logger = logging.getLogger("fusedlm.quantization")
_watched: set[str] = set()  # the model types of the process-wide add_qdq
_loaders: list[object] = []  # an entry for each call of our from_pretrained that is under way
_loading_one: ContextVar[bool] = ContextVar("fusedlm_loading_one", default=False)  # inside our from_pretrained


def _wrap_post_init(stock: Any) -> Any:
    @functools.wraps(stock)
    def post_init(model: PreTrainedModel, *args: Any, **kwargs: Any) -> None:
        stock(model, *args, **kwargs)
        model_type = model.config.model_type
        if model_type in (FAMILIES if _loading_one.get() else _watched):
            quantize_model(model, None if _loading_one.get() else model_type)

    return post_init


def _stored_keys(arguments: dict[str, Any]) -> set[str]:
    if arguments["state_dict"] is not None:
        return set(arguments["state_dict"])
    weights_only = arguments["load_config"].weights_only
    files = arguments["checkpoint_files"]
    return {key for file in files for key in load_state_dict(file, map_location="meta", weights_only=weights_only)}


def _wrap_load_weights(stock: Any) -> Any:
    signature = inspect.signature(stock.__func__)

    @functools.wraps(stock.__func__)
    def load_weights(*args: Any, **kwargs: Any) -> Any:
        arguments = signature.bind(*args, **kwargs).arguments
        if quantizers(model := arguments["model"]):
            _checkpoint.check_marks(model)
            keys = _stored_keys(arguments)
            if names := _checkpoint.converted_names(model, keys):
                _convert.expect_levels(model, names)
            elif _checkpoint.has_ranges(keys):
                _checkpoint.expect_ranges(model)
        return stock.__func__(*args, **kwargs)

    return type(stock)(load_weights)


def _wrap_from_pretrained(stock: Any) -> Any:
    def from_pretrained(cls: Any, /, *args: Any, output_loading_info: bool = False, **kwargs: Any) -> Any:
        model, report = stock.__func__(cls, *args, output_loading_info=True, **kwargs)
        if quantizers(model):
            _checkpoint.adopt_ranges(model, report)
        elif int8_linears(model):
            _convert.adopt_levels(model, report)
        return (model, report) if output_loading_info else model

    functools.update_wrapper(from_pretrained, stock.__func__)
    return classmethod(from_pretrained)


_WRAPPERS = [
    Wrapper("post_init", _wrap_post_init, lambda: _watched or _loaders),
    Wrapper(LOADER, _wrap_load_weights, lambda: _watched or _loaders),
    Wrapper("from_pretrained", _wrap_from_pretrained, lambda: _watched or _loaders),
]


def _update_wrappers() -> None:
    for wrapper in _WRAPPERS:
        wrapper.update()


def _model_types(chosen: ModelTypes) -> list[str]:
    if chosen is None:
        return list(FAMILIES)
    entries = chosen if isinstance(chosen, Iterable) and not isinstance(chosen, str) else [chosen]
    return [model_type_of(entry) for entry in entries]


def add_missing_quantizers(model: nn.Module) -> None:
    """For a model that the caller has built or loaded."""
    if left_ranges_behind(model) and not quantizers(model):
        warnings.warn(
            f"this {type(model).__name__} comes from a quantised checkpoint, but was built without its ranges. To keep "
            "them, load it with fusedlm.quantization.from_pretrained.",
            stacklevel=3,
        )
    quantize_model(model)
    allow_training(model)


@overload
def add_qdq(modules_to_patch: Model) -> Model: ...
@overload
def add_qdq(modules_to_patch: ModelTypes = None) -> None: ...
def add_qdq(modules_to_patch: nn.Module | ModelTypes = None) -> nn.Module | None:
    """Adds uncalibrated quantisers to every model of these types that is built from now on. None means all seven.

    Given a model, adds them to it alone and returns it. It then keeps them until `remove_qdq(model)`.
    """
    if isinstance(modules_to_patch, nn.Module):
        add_missing_quantizers(modules_to_patch)
        for patch in qdq_patches(modules_to_patch.modules()):
            patch.global_type = None
        return modules_to_patch
    check_version()
    model_types = _model_types(modules_to_patch)
    _watched.update(model_types)
    _update_wrappers()
    for model_type in model_types:
        _logger.info("%s models are built with quantisers from now on", model_type)
    return None


@overload
def remove_qdq(modules_to_patch: Model) -> Model: ...
@overload
def remove_qdq(modules_to_patch: ModelTypes = None) -> None: ...
def remove_qdq(modules_to_patch: nn.Module | ModelTypes = None) -> nn.Module | None:
    """Undoes `add_qdq` for these types, in the models built since too. None means all seven.

    Given a model, returns it to float however it was quantised, and returns it.
    """
    if isinstance(modules_to_patch, nn.Module):
        for patch in qdq_patches(modules_to_patch.modules()):
            patch.remove()
        allow_training(modules_to_patch)
        return modules_to_patch
    model_types = _model_types(modules_to_patch)
    _watched.difference_update(model_types)
    _update_wrappers()
    patches = [patch for patch in qdq_patches(alive(nn.Module)) if patch.global_type in model_types]
    sites = [site for patch in patches for site in patch.__self__.children() if isinstance(site, Quantizer)]
    if any(site._state.calibrated for site in sites):
        warnings.warn(
            "remove_qdq() returns a calibrated model to float and discards its ranges. To keep a model quantised, call "
            "add_qdq(model) first.",
            stacklevel=2,
        )
    for patch in patches:
        patch.remove()
    _checkpoint.update_saving()
    for model_type in model_types:
        _logger.info("%s models are stock again", model_type)
    return None


def from_pretrained(model_class: Any, name_or_path: Any, /, *args: Any, **kwargs: Any) -> Any:
    """`model_class.from_pretrained(...)`, with the checkpoint's ranges or int8 weights. Affects no other model."""
    if not hasattr(model_class, "from_pretrained"):
        raise TypeError(f"model_class must be a transformers model class or Auto class, not {model_class!r:.60}")
    check_version()
    token = _loading_one.set(True)
    _loaders.append(token)
    _update_wrappers()
    try:
        loaded = model_class.from_pretrained(name_or_path, *args, **kwargs)
    finally:
        _loading_one.reset(token)
        _loaders.remove(token)
        _update_wrappers()
    model = loaded[0] if isinstance(loaded, tuple) else loaded
    if not int8_linears(model):
        quantize_model(model)  # which refuses other types
    return loaded

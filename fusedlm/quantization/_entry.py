"""Quantising one model, or every model of some types as it is built or loaded."""

import functools
import logging
import warnings
from collections.abc import Callable, Iterable
from contextvars import ContextVar
from typing import Any, overload

from torch import nn
from transformers import PreTrainedModel

from fusedlm._checkpoint_guard import allow_training, left_ranges_behind
from fusedlm._compat.loading import LOADER, around_loader, stored_keys
from fusedlm._hf.building import Wrapper
from fusedlm._hf.model import Model
from fusedlm._hf.monkey import alive
from fusedlm.quantization._checkpoint import after_loading, before_loading
from fusedlm.quantization._int8 import int8_linears
from fusedlm.quantization._model import check_version, qdq_patches, quantize_model, remove_quantizers
from fusedlm.quantization._quantizer import Quantizer, quantizers
from fusedlm.quantization._sites import FAMILIES, TYPES_BY_FILE, PatchModule, unsupported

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


def _load_weights(arguments: dict[str, Any], load: Callable[[], Any]) -> Any:
    if quantizers(arguments["model"]):
        before_loading(arguments["model"], stored_keys(arguments))
    return load()


def _wrap_from_pretrained(stock: Any) -> Any:
    @functools.wraps(stock.__func__)
    def from_pretrained(cls: Any, /, *args: Any, output_loading_info: bool = False, **kwargs: Any) -> Any:
        model, report = stock.__func__(cls, *args, output_loading_info=True, **kwargs)
        after_loading(model, report)
        return (model, report) if output_loading_info else model

    return classmethod(from_pretrained)


_WRAPPERS = [
    Wrapper("post_init", _wrap_post_init, lambda: _watched or _loaders),
    Wrapper(LOADER, lambda stock: around_loader(stock, _load_weights), lambda: _watched or _loaders),
    Wrapper("from_pretrained", _wrap_from_pretrained, lambda: _watched or _loaders),
]


def _update_wrappers() -> None:
    for wrapper in _WRAPPERS:
        wrapper.update()


def _model_type(entry: object) -> str:
    if isinstance(entry, PatchModule):
        if entry.monkey_patch:
            raise ValueError(f"monkey_patch of {entry.module} must be empty: fusedlm replaces nothing in that file")
        entry = entry.module
    if not isinstance(entry, str):
        raise TypeError(f"modules_to_patch must hold PatchModules or model types, not {type(entry).__name__}")
    if entry not in FAMILIES and entry not in TYPES_BY_FILE:
        raise unsupported(repr(entry))
    return TYPES_BY_FILE.get(entry, entry)


def _model_types(chosen: ModelTypes) -> list[str]:
    if isinstance(chosen, Iterable) and not isinstance(chosen, str):
        return [_model_type(entry) for entry in chosen]
    return list(FAMILIES) if chosen is None else [_model_type(chosen)]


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
        remove_quantizers(modules_to_patch)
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

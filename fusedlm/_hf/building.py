"""Patching models as they are built or loaded.

Importing this imports neither torch nor transformers, so it can be set up while transformers is half imported.
"""

import contextlib
import functools
import sys
import threading
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from typing import Any

from fusedlm._hf.switches import Switches
from fusedlm._hf.versions import is_transformers_version_in_range

EVERY_TYPE = "*"
_OLDEST_LOADER = "5.17"  # of the releases whose quantizers have been tested
_UNFORESEEN = (
    "tp_plan",
    "tp_size",
    "device_mesh",
    "distributed_config",
    "key_mapping",
)  # these shard or rename weights

watched: dict[str, Switches | None] = {}  # by model type. None makes an exception to EVERY_TYPE.
observers: list[Callable[[Any], None]] = []  # each is handed the watched models, once they are patched
_is_loading = ContextVar("fusedlm_is_loading", default=False)


def _base() -> Any:
    return sys.modules["transformers.modeling_utils"].PreTrainedModel


class Wrapper:
    """Replaces a method of PreTrainedModel with `wrap(method)` while `is_needed()`, and must be harmless otherwise."""

    def __init__(self, name: str, wrap: Callable[[Any], Any], is_needed: Callable[[], object]) -> None:
        self.name, self.wrap, self.is_needed = name, wrap, is_needed
        self.stock: Any = None
        self.installed: Any = None
        self.lock = threading.Lock()

    def update(self) -> None:
        with self.lock:
            current = vars(_base())[self.name]
            if self.is_needed():
                if self.installed is None:
                    self.stock, self.installed = current, self.wrap(current)
                    setattr(_base(), self.name, self.installed)
            elif current is self.installed:  # if other code has wrapped it since, it has to stay
                setattr(_base(), self.name, self.stock)
                self.installed = None


def type_of(module: Any) -> str | None:
    """None unless it is a transformers model that has its config."""
    return getattr(vars(module).get("config"), "model_type", None) if isinstance(module, _base()) else None


def keeping_packed(switches_of: Callable[[Any], Switches | None], options: Mapping[str, Any]) -> Any:
    """A context round `from_pretrained` with these keywords, whose model will be patched with `switches_of(model)`."""
    if not is_transformers_version_in_range(_OLDEST_LOADER) or any(
        options.get(name) is not None for name in _UNFORESEEN
    ):
        return contextlib.nullcontext()
    from fusedlm._hf import fp8, keeping
    from fusedlm._hf.packed_experts import four_bits, mxfp4

    quantizers = {"fp8": fp8.Quantizer, "mxfp4": mxfp4.Quantizer, "bitsandbytes_4bit": four_bits.Quantizer}
    return keeping.loading_with(switches_of, quantizers)


def _switches_of(module: Any) -> Switches | None:
    model_type = type_of(module)
    return None if model_type is None else watched.get(model_type, watched.get(EVERY_TYPE))


def _patch_watched(module: Any) -> None:
    """Patches the outermost watched models at or in the module."""
    if (switches := _switches_of(module)) and (model_type := type_of(module)) is not None:
        from fusedlm._hf.model import patch_unnamed

        patch_unnamed(module, switches, model_type)
        for observer in observers:
            observer(module)
    elif _is_loading.get():  # otherwise each was patched as it was built
        for child in module.children():
            _patch_watched(child)


def _wrap_post_init(stock: Any) -> Any:
    """`post_init` ends every model's constructor."""

    @functools.wraps(stock)
    def post_init(model: Any, *args: Any, **kwargs: Any) -> None:
        stock(model, *args, **kwargs)
        if not _is_loading.get():
            _patch_watched(model)

    return post_init


def _wrap_from_pretrained(stock: Any) -> Any:
    """Loading goes on to tie weights, quantise them and add adapters, so the model is planned after it."""

    @functools.wraps(stock.__func__)
    def from_pretrained(cls: Any, /, *args: Any, **kwargs: Any) -> Any:
        token = _is_loading.set(True)
        try:
            with keeping_packed(_switches_of, kwargs):
                loaded = stock.__func__(cls, *args, **kwargs)
            _patch_watched(loaded[0] if isinstance(loaded, tuple) else loaded)  # a tuple with output_loading_info
        finally:
            _is_loading.reset(token)
        return loaded

    return classmethod(from_pretrained)


_WRAPPERS = [
    Wrapper("post_init", _wrap_post_init, lambda: watched),
    Wrapper("from_pretrained", _wrap_from_pretrained, lambda: watched),
]


def update_wrappers() -> None:
    """To be called after a change to `watched`."""
    for wrapper in _WRAPPERS:
        wrapper.update()

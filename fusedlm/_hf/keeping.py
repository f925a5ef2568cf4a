"""What the loaders of packed weights share: the switches of the model that is being loaded, and the way back."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar
from typing import Any

from torch import nn

from fusedlm._hf.switches import Switches

SwitchesOf = Callable[[Any], Switches | None]  # those that a model will be patched with

_switches_of = ContextVar[SwitchesOf | None]("fusedlm_loading_switches", default=None)


@contextlib.contextmanager
def loading_with(switches_of: SwitchesOf, quantizers: Mapping[str, type]) -> Iterator[None]:
    """Round a call of `from_pretrained`. Of nested contexts, the outermost that has switches for the model counts."""
    from fusedlm._compat.quantizers import using_quantizers  # which older releases of transformers cannot import

    outer = _switches_of.get()
    token = _switches_of.set(lambda model: (outer and outer(model)) or switches_of(model))
    try:
        with using_quantizers(quantizers):
            yield
    finally:
        _switches_of.reset(token)


def is_loading() -> bool:
    """Other threads meet the same quantizers."""
    return _switches_of.get() is not None


def switches_for(model: nn.Module) -> Switches | None:
    switches_of = _switches_of.get()
    return switches_of(model) if switches_of else None


def expand_kept(model: nn.Module) -> None:
    """Undoes `keep_fp8` and `keep_mxfp4`. Only in whole models, whose configs say what format they are in."""
    owner: Any
    for owner in list(model.modules()):
        if getattr(vars(owner).get("hf_quantizer"), "keeps", False):
            owner.dequantize()

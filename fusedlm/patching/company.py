"""What code runs beside a stack's layers in one forward pass: hooks, wrappers, and classes from elsewhere.

Where there is none, no one can see the mask, and no one can change a class or a config between two layers.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

from torch import nn

from fusedlm.patching.code import verified
from fusedlm.patching.evidence import is_plain
from fusedlm.patching.hooks import any_looks
from fusedlm.patching.patch import RECORD, has_foreign_forward


def _mask_takers(module: nn.Module) -> Iterator[Any]:
    """A layer, any wrappers round it, and its attention."""
    yield module
    for child in module._modules.values():
        if "is_causal" in getattr(child, "__dict__", ()):
            yield child
        elif child is not None and len(module._modules) == 1:
            yield from _mask_takers(child)


def _is_bare(state: dict[str, Any]) -> bool:
    """Whether a call of the module with this `__dict__` goes straight to its patch."""
    is_patched = state.get("forward", state) is state.get(RECORD)
    return is_patched and not state["_forward_pre_hooks"] and not state["_forward_hooks"]


def _runs_other_code(module: nn.Module) -> bool:
    fusion = RECORD in module.__dict__ and module.__dict__[RECORD].plan.fusion
    code = fusion and fusion.evidence and fusion.evidence.code
    return (code.foreign or not code.holds()) if code else not is_plain(type(module))


class Company:
    """Of one call of a stack."""

    def __init__(self, stack: nn.Module, is_stock: bool) -> None:
        """`is_stock`: the stack's own forward is transformers'."""
        lists = (child for child in stack._modules.values() if isinstance(child, nn.ModuleList))
        self.layers = [layer for layers in lists for layer in layers._modules.values() if layer is not None]
        self.patches: dict[Any, Any] = {}  # the layer of each
        self.is_alone = is_stock and self._is_alone()

    def _is_alone(self) -> bool:
        """Whether each layer has a layout, and it and its causal attention are called without hooks or wrappers."""
        for layer in self.layers:
            state = layer.__dict__
            if not _is_bare(state) or (patch := state[RECORD])._module() is not layer:
                return False
            if (layout := patch.plan.layout) is None or patch.plan.fusion is None:
                return False
            self.patches[patch] = layer
            attention = getattr(state["_modules"].get(layout.core.path[0]), "__dict__", None)
            if attention is None or not _is_bare(attention) or not attention.get("is_causal", True):
                return False
        return bool(self.layers)

    def run(self, forward: Callable[..., Any], *args: Any) -> Any:
        tokens = current_company.set(self), verified.set(self.patches if self.is_alone else None)
        try:
            return forward(*args)
        finally:
            current_company.reset(tokens[0])
            verified.reset(tokens[1])

    def reads_masks(self) -> bool:
        """Whether anyone could tell a mask that hides nothing from the None that transformers gives `sdpa`."""
        takers = self.layers if self.is_alone else [taker for layer in self.layers for taker in _mask_takers(layer)]
        for module in () if self.is_alone else takers:
            if not getattr(module, "is_causal", True) or has_foreign_forward(module):
                return True
            if module._forward_hooks_with_kwargs or any_looks(module._forward_pre_hooks):
                return True
        return any(map(_runs_other_code, dict(zip(map(type, takers), takers, strict=True)).values()))


current_company: ContextVar[Company | None] = ContextVar("fusedlm_company", default=None)

"""What code runs beside a stack's layers in one forward pass: hooks, wrappers, and classes from elsewhere.

Where there is none, no one can see the mask, and no one can change a class or a config between two layers.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

from torch import nn

from fusedlm._hf import context
from fusedlm._hf.hooks import any_looks
from fusedlm._hf.patch import RECORD, has_foreign_forward
from fusedlm._hf.recognise.evidence import is_plain


def _mask_takers(module: nn.Module) -> Iterator[Any]:
    """A layer, any wrappers round it, and its attention."""
    yield module
    for child in module._modules.values():
        if "is_causal" in getattr(child, "__dict__", ()):
            yield child
        elif child is not None and len(module._modules) == 1:
            yield from _mask_takers(child)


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
        """Whether every layer is whole, is called without hooks or wrappers, and has causal attention of one config."""
        config = None
        for layer in self.layers:
            state: Any = layer.__dict__
            patch: Any = state.get(RECORD)
            if patch is None or state.get("forward") is not patch or patch._module() is not layer:
                return False
            plan = patch.plan
            if state["_forward_pre_hooks"] or state["_forward_hooks"] or not (plan.layout and plan.fusion):
                return False
            state = getattr(state["_modules"].get(plan.layout.core.path[0]), "__dict__", None)
            if state is None or state["_forward_pre_hooks"] or state["_forward_hooks"]:
                return False
            config = state.get("config") if config is None else config
            if not state.get("is_causal", True):
                return False
            if state.get("forward") is not state.get(RECORD) or state.get("config") is not config:
                return False
            self.patches[patch] = layer
        return bool(self.layers)

    def run(self, forward: Callable[..., Any], *args: Any) -> Any:
        with context.scope(company=self, verified=self.patches if self.is_alone else None):
            return forward(*args)

    def reads_masks(self) -> bool:
        """Whether anyone could tell a mask that hides nothing from the None that transformers gives `sdpa`."""
        takers = self.layers if self.is_alone else [taker for layer in self.layers for taker in _mask_takers(layer)]
        for module in () if self.is_alone else takers:
            if not getattr(module, "is_causal", True) or has_foreign_forward(module):
                return True
            if module._forward_hooks_with_kwargs or any_looks(module._forward_pre_hooks):
                return True
        return any(map(_runs_other_code, dict(zip(map(type, takers), takers, strict=True)).values()))

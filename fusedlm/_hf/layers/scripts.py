"""Finds the Script for a layer's call without reading the layer's modules again, if nothing in them has changed."""

from __future__ import annotations

import weakref
from collections.abc import Hashable
from typing import Any, NamedTuple

from torch import Tensor, nn

from fusedlm import _C
from fusedlm._hf.layers.layouts import Layout, unprobed_code
from fusedlm._hf.layers.operands import operands_of
from fusedlm._hf.layers.snapshots import Description, describe
from fusedlm._hf.recognise.code import Code
from fusedlm._hf.recognise.evidence import code_of
from fusedlm._ops.autograd import PLAIN_TYPES
from fusedlm._ops.operation import Arrays
from fusedlm._ops.script import Script

_MOST_SCRIPTS = 512  # each serves one length


class Scripts(dict[Hashable, Script]):
    """Those of all the layers that differ only in their weights' values, by the form of a call."""

    def add(self, form: Hashable, script: Script) -> Script:
        if len(self) >= _MOST_SCRIPTS:
            self.clear()
        self[form] = script
        return script


_of_kind: weakref.WeakValueDictionary[Hashable, Scripts] = weakref.WeakValueDictionary()


class _Snapshot(NamedTuple):
    description: Description
    code: Code  # of its projections and dropouts, which adapters may replace
    scripts: Scripts


class Watch:
    """One layer, as it was at its last call. It holds neither modules nor weights."""

    def __init__(self, layout: Layout) -> None:
        self.layout, self.last = layout, _Snapshot(Description(), code_of(), Scripts())

    def look(self, layer: nn.Module) -> tuple[Scripts | None, Arrays]:
        """The layer's scripts, if it can have any, and its tensors in the order that they expect."""
        seen, last = describe(layer), self.last
        if seen is None:
            return None, ()
        if last.description.is_of(seen) and last.code.holds():
            return last.scripts, seen[1]

        layout, operands = self.layout, operands_of(layer, self.layout)
        places = {id(tensor): place for place, tensor in enumerate(seen[1])}
        if isinstance(operands, str) or len(places) < len(seen[1]):  # or two modules share a tensor
            return None, ()
        formula = layout.attention, layout.core, layout.mlp, layout.gated, layout.approximate, layout.transposed
        scripts = _of_kind.setdefault((formula, _form(tuple(operands.items()), places)), Scripts())
        self.last = _Snapshot(Description(layer), unprobed_code(layer, layout.parts), scripts)
        return scripts, seen[1]


def _form(operand: Any, places: dict[int, int]) -> Hashable:
    """An operand without its values: each tensor becomes its place among the layer's, its shape and its flags."""
    if isinstance(operand, tuple):
        return tuple([_form(member, places) for member in operand])
    if isinstance(operand, Tensor):
        return places.get(id(operand)), operand.shape, operand.dtype, operand.requires_grad, operand.is_neg()
    return operand.training if isinstance(operand, nn.Module) else operand


def form_of(*arguments: Any) -> bytes | None:
    """Of tensors, None and tuples of those. No other object may be in the form that a script is stored under."""
    seen = _C.describe(arguments, nn.Module, PLAIN_TYPES, ())
    return seen and seen[0]

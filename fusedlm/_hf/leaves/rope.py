"""The functions with which a modeling file applies rotary position embeddings."""

import contextlib
import functools
import itertools
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from fusedlm._fallback import Unsupported, require
from fusedlm._hf.patch import Fusion, require_kernels
from fusedlm._hf.recognise.probe import agree, probe, random
from fusedlm._ops.rope import rotate, stock_rotation

Rotate = Callable[..., Any]
# How a function is called: the number of tensors before (cos, sin), the tables' number of dimensions, and
# `unsqueeze_dim` if that is given.
Call = tuple[int, int, int | None]

_NAME = re.compile(r"apply(_\w+)?_(rotary|rope)")
_CALLS: list[Call] = [(n, dims, axis) for n in (2, 1) for dims, axis in ((3, None), (3, 1), (3, 2), (2, None))]
COMPLEX: Call = 2, 0, None  # q, k and one complex table in place of cos and sin, as in DeepSeek-V2
_DIM = 16


@dataclass(frozen=True)
class Layout:
    """Where a function keeps its pairs of channels and their angles, as against `functional.rope`."""

    interleaved: bool = False
    axial: bool = False  # each half of a head is rotated like a head of its own
    angle_per_pair: bool = False  # the tables have one entry for both channels of a pair
    repeated: bool = False  # and a second half that is not read
    regroups: bool = False  # pairs are neighbours in the input, and in the two halves of the output
    heads_axis: int = 1
    partial: bool = False  # given narrow tables, it rotates the first channels and keeps the rest
    promotes: bool = False  # its results have the tables' dtype, if that is the wider
    is_complex: bool = False  # the model has one table, whose two parts are cos and sin

    @property
    def channels_per_entry(self) -> int:
        return 2 if self.angle_per_pair and not self.repeated else 1

    def pair(self, tables: Any) -> tuple[Any, Any]:
        """cos and sin from what a layer is given, or two Nones."""
        if self.is_complex:
            return (tables.real, tables.imag) if isinstance(tables, Tensor) and tables.is_complex() else (None, None)
        return (tables[0], tables[1]) if isinstance(tables, (tuple, list)) and len(tables) == 2 else (None, None)

    def operand(self, x: Tensor) -> Tensor:
        """As the kernel takes it: [batch, seq, heads, dim]."""
        x = x.transpose(self.heads_axis, 2)
        return x.unflatten(-1, (-1, 2)).mT.flatten(-2) if self.regroups else x

    def table(self, table: Tensor) -> Tensor:
        """As the kernel takes it: an entry for each channel."""
        if not self.angle_per_pair:
            return table
        if self.repeated:
            table = table[..., : table.size(-1) // 2]
        return torch.stack((table, table), -1 if self.interleaved else -2).flatten(-2)

    def evaluate(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        rotated = stock_rotation(self.operand(x), self.table(cos), self.table(sin), self.interleaved, self.axial)
        return rotated.transpose(self.heads_axis, 2)


LAYOUTS = (
    Layout(),  # Llama
    Layout(interleaved=True),  # Cohere
    Layout(interleaved=True, angle_per_pair=True, repeated=True),  # GLM
    Layout(angle_per_pair=True, repeated=True, regroups=True),  # DeepSeek V3
    Layout(angle_per_pair=True),  # gpt-oss
    Layout(interleaved=True, angle_per_pair=True),
)
Recipes = dict[str, dict[Call, Layout]]  # by the name of the function


class FusedRope:
    """Takes the place of a function such as `apply_rotary_pos_emb`."""

    def __init__(self, owner: Fusion, name: str, stock: Rotate, layouts: Mapping[Call, Layout]) -> None:
        self.owner, self.name, self.stock, self.layouts = owner, name, stock, layouts

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        try:
            return self.owner.counted("rope", self._rotate(args, kwargs))
        except Unsupported as refusal:
            self.owner.count_refusal("rope", refusal)
        return self.stock(*args, **kwargs)

    def _rotate(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor | tuple[Tensor, Tensor]:
        """For (q, k, cos, sin), or (x, cos, sin), which the kernel takes with a k of no heads."""
        if not self.layouts:
            raise Unsupported(f"it called `{self.name}`, which has no kernel")
        table_dims = args[-1].dim() if args and isinstance(args[-1], Tensor) else 0
        layout = self.layouts.get((len(args) - 2, table_dims, kwargs.get("unsqueeze_dim")))
        if (known := self.layouts.get(COMPLEX)) and len(args) == table_dims == 3 and args[2].is_complex():
            layout, args = known, (*args[:2], *known.pair(args[2]))
        if layout is None or len(kwargs) > ("unsqueeze_dim" in kwargs):
            raise Unsupported("it was called with other arguments than (q, k, cos, sin)")
        q, k, cos, sin = args[0], args[-3], args[-2], args[-1]
        seq = 3 - layout.heads_axis
        usual = q.dim() == k.dim() == 4 and cos.shape == sin.shape and q.size(seq) == k.size(seq) == cos.size(-2)
        usual = usual and (layout.partial or cos.size(-1) * layout.channels_per_entry == q.size(3))
        require(usual, "q, k and the tables do not have the usual shapes")
        require(not (cos.requires_grad or sin.requires_grad), "its tables are being trained")
        require_kernels(*args)

        q, lone = layout.operand(q), len(args) == 3
        k = q.new_empty(q.size(0), q.size(1), 0, q.size(3)) if lone else layout.operand(k)
        q, k = rotate(q, k, layout.table(cos), layout.table(sin), interleaved=layout.interleaved, axial=layout.axial)
        if layout.promotes and cos.dtype != q.dtype:  # as under autocast. A cache keeps the keys in this dtype.
            q, k = (x.to(torch.promote_types(x.dtype, cos.dtype)) for x in (q, k))
        q = q.transpose(layout.heads_axis, 2)
        return q if lone else (q, k.transpose(layout.heads_axis, 2))


def _with_one_table(function: Rotate, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> Any:
    return function(q, k, torch.complex(cos, sin))


@probe
def _identify(function: Rotate, call: Call, heads_axis: int) -> Layout | None:
    count, table_dims, unsqueeze_dim = call
    if call == COMPLEX:
        function, table_dims = functools.partial(_with_one_table, function), 3
    options = {} if unsqueeze_dim is None else {"unsqueeze_dim": unsqueeze_dim}
    scales = torch.logspace(-3, 3, 5).view(5, 1, 1)  # a clamp shows at some position
    operands = [(scales * random(2, 5, heads, _DIM)).transpose(heads_axis, 2) for heads in (4, 3)[:count]]

    def matches(layout: Layout, rotary: int) -> bool | None:
        """None if the function refuses tables of this width."""
        cos, sin = random(2, *(2, 5, rotary // layout.channels_per_entry)[-table_dims:])
        with contextlib.suppress(RuntimeError):
            actual = function(*(x.clone() for x in operands), cos.clone(), sin.clone(), **options)
            results = [actual] if count == 1 else actual
            require(isinstance(results, (tuple, list)) and len(results) == count, "it returns something else")
            return all(agree(y, layout.evaluate(x, cos, sin)) for x, y in zip(operands, results, strict=True))
        return None

    def promotes(layout: Layout) -> bool:
        tables = torch.ones(2, *(2, 5, _DIM // layout.channels_per_entry)[-table_dims:])
        actual = function(*(x.bfloat16() for x in operands), *tables, **options)
        return (actual if count == 1 else actual[-1]).dtype == torch.float32

    for layout in (replace(layout, heads_axis=heads_axis, is_complex=call == COMPLEX) for layout in LAYOUTS):
        if matches(layout, _DIM):
            partial = matches(layout, _DIM // 2)
            return None if partial is False else replace(layout, partial=bool(partial), promotes=promotes(layout))
    return None


def functions(used: Mapping[str, Any]) -> dict[str, Rotate]:
    """The rotary functions among the globals that a forward uses."""
    return {name: value for name, value in used.items() if _NAME.search(name) and callable(value)}


def identify(used: Mapping[str, Any]) -> Recipes:
    """For each rotary function, the calls that the kernel can answer."""
    recipes: Recipes = {name: {} for name in functions(used)}
    for name, call in itertools.product(recipes, _CALLS):
        if layout := _identify(used[name], call, 2) or _identify(used[name], call, 1):
            recipes[name][call] = layout
    for name in [name for name, calls in recipes.items() if not calls]:
        if layout := _identify(used[name], COMPLEX, 1):
            recipes[name][COMPLEX] = layout
    return recipes

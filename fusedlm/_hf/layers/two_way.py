"""A whole layer whose attention runs both ways. Where no one can see its padding, it runs on the real tokens alone.

A layer's result passes for the padded batch, with zeros at the padding, so the code round it needs no change. Between
two such layers it is unpacked only if something reads it.
"""

import weakref
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from fusedlm._compat.torch import backward_pass_id, bare_apply
from fusedlm._fallback import Unsupported, refuse
from fusedlm._hf.deferred import Deferred
from fusedlm._hf.layers import classifiers
from fusedlm._hf.layers.decoder import FusedLayer, require_pattern
from fusedlm._hf.layers.operands import operands_of
from fusedlm._hf.layers.recognition import unprobed_code
from fusedlm._hf.layers.snapshots import Description, describe
from fusedlm._hf.layers.spec import MASK, TABLES, LayerSpec
from fusedlm._hf.leaves.attention import require_attention_dtype
from fusedlm._hf.live_tokens import Selection, pack_tokens, unpack_tokens
from fusedlm._hf.masks.patterns import CompactMask, Pattern, TwoWayPattern
from fusedlm._hf.masks.ranges import pack_ranges, pack_rows
from fusedlm._hf.rebind import Argument
from fusedlm._hf.recognise.code import Code
from fusedlm._ops.torch_library import float_obstacle, is_capturing


def real_tokens(pattern: Pattern, counter: FusedLayer) -> NDArray[np.bool_] | None:
    """On the host, which waits for the device. None where the padding must be computed."""
    if pattern.key_mask is None or pattern.shard or is_capturing():
        return None
    pattern.may_pad &= not (real := pattern.key_mask.cpu().numpy()).all()
    if real[:, 0].all():
        return real
    counter.count_fallback(classifiers.PADDING, "a row starts with padding, which a head may read")
    return None


class _Row:
    """A batch's real tokens as one row, and the mask for it."""

    def __init__(self, pattern: Pattern, real: NDArray[np.bool_], selection: Selection) -> None:
        self.index, self.skipped = selection.on(pattern.request["device"]), selection.skipped
        self.shape = torch.Size((pattern.request["batch_size"], pattern.q_len))
        if pattern.key_range is None and pattern.window is None:
            self.mask = pack_rows(pattern, real, selection.length)
        else:
            self.mask = pack_ranges(pattern, self.index, selection.count)
        self.tables: dict[Tensor, Tensor] = {}  # RoPE's, which the layers share

    def pack_table(self, table: Tensor) -> Tensor:
        return self.tables[table] if table in self.tables else self.tables.setdefault(table, self.pack(table))

    def pack(self, x: Tensor) -> Tensor:
        return pack_tokens(self.shape, self.index, x)

    def unpack(self, x: Tensor) -> Tensor:
        return unpack_tokens(self.shape, self.index, x)


class _Handed(Deferred):
    """A layer's result on its way to the next."""

    row: _Row
    packed: Tensor
    value: Tensor | None = None

    def compute(self) -> Tensor:
        if self.value is None:
            self.value = self.row.unpack(self.packed.detach())
        return self.value


class _HandOn(torch.autograd.Function):
    """Gives it a place in the autograd graph, for whatever reads it."""

    @staticmethod
    def forward(ctx: Any, y: Tensor, row: _Row) -> Tensor:
        ctx.row = row
        return _Handed.shell((*row.shape, y.size(2)), y.dtype, y.device, row=row, packed=y)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return ctx.row.pack(gradient), None


_hand_on = bare_apply(_HandOn)

# A checkpoint's second pass has none of the first one's callers, but it has the same mask.
_rows: weakref.WeakKeyDictionary[Pattern, _Row | None] = weakref.WeakKeyDictionary()


class Accepted(NamedTuple):
    """A layer as it was when its modules were last read."""

    description: Description
    code: Code
    operands: dict[str, Any]  # for a caller to keep


class TwoWayLayer(FusedLayer, classifiers.LayerFusion):
    def bind(self, spec: LayerSpec, skips_padding: bool) -> None:  # type: ignore[override]
        super().bind(spec)
        self.skips_padding, self.hidden = skips_padding, Argument(self.kind.forward, spec.arguments.positional[0])
        self.accepted = weakref.WeakKeyDictionary[nn.Module, Accepted]()

    def __call__(self, layer: Any, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return super().__call__(layer, *args, **kwargs)
        names = self.spec.arguments.positional
        given = dict(zip(names, args, strict=False), **kwargs)
        x: Any = given.get(names[0])
        row = self._row_of(layer, x, given)
        is_packed = type(x) is _Handed and x.row is row and x.value is None
        if type(x) is _Handed and not is_packed:
            args, kwargs = self.hidden.replace(args, kwargs, x := x.clone())
        if isinstance(x, Tensor):
            self.count_tokens(self.name, x.shape[:2].numel(), row.skipped if row else 0)
        if row is None:
            return super().__call__(layer, *args, **kwargs)
        pattern = given[MASK].pattern
        packed = given | {names[0]: x.packed if is_packed else row.pack(pattern.checked(x, x, self)), MASK: row.mask}
        if self.spec.attention.rotates(given.get(TABLES)):  # type: ignore[union-attr]
            packed[TABLES] = tuple(map(row.pack_table, given[TABLES]))
        y = super().__call__(layer, *[packed.pop(name) for name in names[: len(args)]], **packed)
        return _hand_on(y, row) if classifiers.hands_on(layer, pattern) else row.unpack(y)

    def _row_of(self, layer: nn.Module, x: Any, given: dict[str, Any]) -> _Row | None:
        mask = given.get(MASK)
        if not (self.skips_padding and type(mask) is CompactMask and type(x) in (Tensor, _Handed) and x.dim() == 3):
            return None
        if backward_pass_id() != -1 and mask.pattern in _rows:
            return _rows[mask.pattern]
        try:
            self.spec.arguments.require_plain(given)
            pattern = require_pattern(mask, x)
            # Only the kernels may be given the packed row. Stock attention would compare each token with all others.
            self.dispatcher.require_implementation(pattern.implementation)
            refuse(float_obstacle(x.packed if type(x) is _Handed else x))
            require_attention_dtype(x)
        except Unsupported:
            return None
        if not (type(pattern) is TwoWayPattern and self.is_padding_hidden(layer, pattern)):
            return None
        if pattern not in _rows:
            real = real_tokens(pattern, self)
            selection = None if real is None else Selection.of(real.ravel())
            _rows[pattern] = _Row(pattern, real, selection) if real is not None and selection else None
        return _rows[pattern]

    def is_padding_hidden(self, layer: nn.Module, pattern: Pattern) -> bool:
        try:
            return pattern.key_mask is not None and classifiers.is_padding_hidden(layer, pattern)
        except Unsupported as refusal:
            self.count_fallback(classifiers.PADDING, refusal.args[0])
            return False

    def require_readable(self, layer: nn.Module) -> None:
        seen, accepted = describe(layer, by_form=False), self.accepted.get(layer)
        if not (seen and accepted and accepted.description.is_of(seen) and accepted.code.holds()):
            self.accepted.pop(layer, None)
            operands_of(layer, self.spec.parts)
            self.accepted[layer] = Accepted(
                Description(layer, by_form=False), unprobed_code(layer, self.spec.parts), {}
            )

"""A whole layer whose attention runs both ways. Where no one can see its padding, it runs on the real tokens alone.

Each layer packs its input and unpacks its result, which has zeros at the padding. So the code round it needs no change.
"""

import weakref
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from fusedlm._compat.torch import backward_pass_id
from fusedlm._fallback import Unsupported, refuse
from fusedlm._hf.layers import classifiers
from fusedlm._hf.layers.decoder import FusedLayer, require_pattern
from fusedlm._hf.layers.operands import operands_of
from fusedlm._hf.layers.recognition import unprobed_code
from fusedlm._hf.layers.snapshots import Description, describe
from fusedlm._hf.layers.spec import MASK, TABLES, LayerSpec
from fusedlm._hf.leaves.attention import require_attention_dtype
from fusedlm._hf.live_tokens import Selection, pack_tokens, unpack_tokens
from fusedlm._hf.masks.patterns import CompactMask, Pattern, TwoWayPattern
from fusedlm._hf.recognise.code import Code
from fusedlm._ops.torch_library import float_obstacle, is_capturing

PADDING = "skip_padding"  # in a report


def real_tokens(pattern: Pattern) -> NDArray[np.bool_] | None:
    """On the host, which waits for the device. None if a row starts with padding, since a head may read that token."""
    if pattern.key_mask is None or pattern.shard or is_capturing():
        return None
    pattern.may_pad &= not (real := pattern.key_mask.cpu().numpy()).all()
    return real if real[:, 0].all() else None


class _Row:
    """A batch's real tokens as one row, and the mask for it."""

    def __init__(self, pattern: Pattern, selection: Selection) -> None:
        device, count = pattern.request["device"], selection.count
        self.index, self.skipped = selection.on(device), selection.skipped
        self.shape, length = torch.Size((pattern.request["batch_size"], pattern.q_len)), len(self.index)
        whole = torch.arange(2, device=device)[None, None] * pattern.q_len
        bounds = self.pack(whole if pattern.key_range is None else pattern.key_range)
        bounds = torch.searchsorted(self.index[:count], bounds + (self.index - self.index % pattern.q_len)[:, None])
        bounds[0, count:, 0].fill_(count)  # the tokens that round the length up see only each other
        bounds[0, count:, 1].fill_(length)
        first, end = bounds[0].unbind(1)

        request = pattern.request | {"batch_size": 1, "q_length": length, "kv_length": length, "attention_mask": None}
        request |= {"mask_function": lambda row, head, q, k: (k >= first[q]) & (k < end[q])}
        request["allow_is_bidirectional_skip"] = False
        packed = TwoWayPattern(pattern.implementation, request, None, None)
        packed.key_range = bounds.int()
        self.mask = CompactMask.of(packed, weights_wanted=False)
        self.tables: dict[Tensor, Tensor] = {}  # RoPE's, which the layers share

    def pack_table(self, table: Tensor) -> Tensor:
        return self.tables[table] if table in self.tables else self.tables.setdefault(table, self.pack(table))

    def pack(self, x: Tensor) -> Tensor:
        return pack_tokens(self.shape, self.index, x)

    def unpack(self, x: Tensor) -> Tensor:
        return unpack_tokens(self.shape, self.index, x)


# A checkpoint's second pass has none of the first one's callers, but it has the same mask.
_rows: weakref.WeakKeyDictionary[Pattern, _Row | None] = weakref.WeakKeyDictionary()


class TwoWayLayer(FusedLayer, classifiers.LayerFusion):
    def bind(self, spec: LayerSpec, skips_padding: bool) -> None:  # type: ignore[override]
        super().bind(spec)
        self.skips_padding = skips_padding
        self.accepted: tuple[Description, Code] | None = None  # the layer when its modules were last read

    def __call__(self, layer: Any, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return super().__call__(layer, *args, **kwargs)
        names = self.spec.arguments.positional
        given = dict(zip(names, args, strict=False), **kwargs)
        x: Any = given.get(names[0])
        row = self._row_of(layer, x, given)
        if isinstance(x, Tensor):
            self.count_tokens(self.name, x.shape[:2].numel(), row.skipped if row else 0)
        if row is None:
            return super().__call__(layer, *args, **kwargs)
        packed = given | {names[0]: row.pack(x), MASK: row.mask}
        if self.spec.attention.rotates(given.get(TABLES)):  # type: ignore[union-attr]
            packed[TABLES] = tuple(map(row.pack_table, given[TABLES]))
        y = super().__call__(layer, *[packed.pop(name) for name in names[: len(args)]], **packed)
        return given[MASK].pattern.checked(row.unpack(y), x, self)

    def _row_of(self, layer: nn.Module, x: Any, given: dict[str, Any]) -> _Row | None:
        mask = given.get(MASK)
        if not (self.skips_padding and type(mask) is CompactMask and type(x) is Tensor and x.dim() == 3):
            return None
        if backward_pass_id() != -1 and mask.pattern in _rows:
            return _rows[mask.pattern]
        try:
            self.spec.arguments.require_plain(given)
            pattern = require_pattern(mask, x)
            # Only the kernels may be given the packed row. Stock attention would compare each token with all others.
            self.dispatcher.require_implementation(pattern.implementation)
            refuse(float_obstacle(x))
            require_attention_dtype(x)
        except Unsupported:
            return None
        if not (type(pattern) is TwoWayPattern and self.is_padding_hidden(layer, pattern)):
            return None
        if pattern not in _rows:
            real = real_tokens(pattern)
            selection = None if real is None else Selection.of(real.ravel())
            _rows[pattern] = _Row(pattern, selection) if selection else None
        return _rows[pattern]

    def is_padding_hidden(self, layer: nn.Module, pattern: Pattern) -> bool:
        try:
            return pattern.key_mask is not None and classifiers.is_padding_hidden(layer, pattern)
        except Unsupported as refusal:
            self.count_fallback(PADDING, refusal.args[0])
            return False

    def require_readable(self, layer: nn.Module) -> None:
        seen, accepted = describe(layer, by_form=False), self.accepted
        if not (seen and accepted and accepted[0].is_of(seen) and accepted[1].holds()):
            self.accepted = None
            operands_of(layer, self.spec.parts)
            self.accepted = Description(layer, by_form=False), unprobed_code(layer, self.spec.parts)

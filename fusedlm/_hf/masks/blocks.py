"""Causal masks in which the tokens of a block also see each other, as an image's do in Gemma 3 and PaliGemma."""

import inspect
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fusedlm._compat import transformers as compat
from fusedlm._hf.masks.patterns import Pattern
from fusedlm._ops.torch_library import is_capturing

OVERLAYS = ("block_sequence_ids", "or_mask_function", "and_mask_function")  # among a mask creator's arguments


class Blocks(NamedTuple):
    ids: Tensor  # [batch, tokens]: each token's block, or a negative number
    window: int | None
    outreach_window: bool  # a query sees the part of its block that lies before its window

    def pattern(self, implementation: str, request: dict[str, Any], starts: Tensor | None) -> Pattern | None:
        """None if ranges cannot describe the blocks, or a row has several documents as well."""
        pattern = Pattern(implementation, request | {"use_vmap": False}, None, None, None)  # vmap fails in compute()
        if starts is not None:
            elsewhere = starts != starts[:, -1:]
            if (elsewhere if pattern.key_mask is None else elsewhere & pattern.key_mask[:, : pattern.q_len]).any():
                return None
        pattern.causal, pattern.key_range = False, self.key_range(request, pattern.key_mask)
        pattern.knows_documents = starts is not None
        return None if pattern.key_range is None else pattern

    def key_range(self, request: dict[str, Any], key_mask: Tensor | None) -> Tensor | None:
        """Each query's [first, end), or None if the keys that some query sees have others between them.

        Telling that waits for the device.
        """
        rows, length, offset, device = (request[name] for name in ("batch_size", "kv_length", "kv_offset", "device"))
        if self.ids.shape[:-1] != (rows,) or not isinstance(offset, int):
            return None
        ids = self.ids[:, offset : offset + length].to(device).long().clamp(min=-1)
        ids = F.pad(ids, (0, length - ids.size(1)), value=-1)
        real = torch.ones_like(ids, dtype=torch.bool) if key_mask is None else key_mask
        own_key = (torch.arange(request["q_length"], device=device) + request["q_offset"] - offset).expand(rows, -1)

        # The real keys of blocks, sorted by block and then by place. A query's own have the tags [base, base + length).
        tags = (ids * length + torch.arange(length, device=device)).where(real & (ids >= 0), -length - 1).sort().values
        base, real_before = ids.gather(1, own_key) * length, F.pad(real.cumsum(1), (1, 0))

        def members(start: Tensor | int, stop: Tensor | int) -> tuple[Tensor, Tensor, Tensor]:
            """How many keys of each query's block lie in [start, stop), and if any, their [first, end)."""
            low, high = (torch.searchsorted(tags, base + bound) for bound in (start, stop))
            first, last = (tags.gather(1, index.clamp(0, length - 1)) - base for index in (low, high - 1))
            return high - low, first, last + 1

        end = own_key + 1
        first = torch.zeros_like(end) if self.window is None else (end - self.window).clamp(min=0)
        later, _, block_end = members(end, length)
        earlier, block_first, _ = members(0, first if self.outreach_window else 0)
        wide_first, wide_end = block_first.where(earlier > 0, first), block_end.where(later > 0, end)

        def count(start: Tensor, stop: Tensor) -> Tensor:
            return real_before.gather(1, stop) - real_before.gather(1, start)

        gapless = count(wide_first, first) + count(end, wide_end) == earlier + later
        return torch.stack((wide_first, wide_end), -1).int() if gapless.all() else None


def _argument_of(overlay: Any, maker: str) -> Any:
    """What transformers' function `maker` was given, if it made this overlay. Otherwise None."""
    make = compat.masking_member(maker)
    if not callable(make) or getattr(overlay, "__code__", None) is not make(None).__code__:
        return None
    return next(iter(inspect.getclosurevars(overlay).nonlocals.values()))


def blocks_of(given: dict[str, Any], sliding: bool) -> Blocks | None:
    """What the overlays among a causal mask creator's arguments describe, if that is blocks and a window at most."""
    ids, union, intersection = (given.get(name) for name in OVERLAYS)
    if (ids is None and union is None) or torch.compiler.is_compiling() or is_capturing():
        return None
    if ids is not None and union is None and intersection is None:
        return Blocks(ids, given["config"].sliding_window if sliding else None, outreach_window=True)
    found, window = _argument_of(union, "blockwise_overlay"), _argument_of(intersection, "sliding_window_overlay")
    if sliding or ids is not None or found is None or (window is None and intersection is not None):
        return None
    return Blocks(found, window, outreach_window=False)

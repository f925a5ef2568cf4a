"""Attention masks as the kernels take them: a few numbers a token, never queries x keys.

A Pattern says which keys each query sees. It travels through the model's code as a CompactMask, which passes for the
stock mask.
"""

import copy
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fusedlm._compat import transformers as compat
from fusedlm._compat.torch import tree_map_only, version_of
from fusedlm._compat.transformers4.masks import FROM_METHOD, Request
from fusedlm._hf.deferred import Deferred, keeps_whole
from fusedlm._hf.documents.boundaries import jumps, starts_of
from fusedlm._hf.documents.caches import has_values
from fusedlm._hf.parallel.shard import Shard
from fusedlm._ops.group import UlyssesError
from fusedlm._ops.torch_library import is_capturing

aten = torch.ops.aten

# `Tensor.to` and `contiguous` reach a subclass as the first two of these only under inference_mode.
_CONVERSIONS = (aten.to, aten.contiguous, aten._to_copy, aten.clone)


def with_paddings_nan(y: Tensor, x: Tensor, real: Tensor) -> Tensor:
    """y, with NaN throughout each row in which x is not finite at a token that is not `real`. Both have rows first.

    Stock attention multiplies a hidden token's value by zero, which spreads its NaN. The kernels do not read it.
    """
    hidden = torch.where(real.view(*real.shape, *[1] * (x.dim() - 2)), 0, x.detach())
    largest = torch.linalg.vector_norm(hidden, torch.inf, tuple(range(1, x.dim())), keepdim=True)
    return y.add(largest.to(y.dtype), alpha=0)


class Pattern:
    """Which keys each query sees, both as arguments for `functional.attention` and as the stock mask."""

    def __init__(
        self, implementation: str, request: Request, window: int | None, starts: Tensor | None, shard: Shard | None
    ) -> None:
        """`request` is what transformers gives a mask builder; `starts` is the start of each token's document."""
        self.implementation, self.request, self.starts = implementation, request, starts
        self.knows_documents = starts is not None  # it was made of positions, and keeps any documents apart
        self.shard = shard  # under sequence parallelism, where the pattern spans every rank's tokens
        self.built: dict[tuple[str, bool], Tensor | None] = {}
        self.filled: Tensor | None = None  # what stock code has been given to read, and perhaps to write
        self.source: Pattern | None = None  # the pattern that this one is a copy of
        self.copies: dict[torch.device, dict[str, Any]] = {}  # its tensors on other devices
        self.dtype = torch.bool if implementation == "sdpa" and FROM_METHOD not in request else request["dtype"]
        self.q_len, self.k_len = request["q_length"], request["kv_length"]
        # The 2-D mask's entries for these keys. Those past its end are hidden.
        self.key_mask, offset = request["attention_mask"], request["kv_offset"]
        if self.key_mask is not None and (offset != 0 or self.key_mask.size(-1) != self.k_len):
            self.key_mask = F.pad(self.key_mask, (-offset, offset + self.k_len - self.key_mask.size(-1)))
        self.may_pad = self.key_mask is not None and self.q_len > 1  # a prompt's padding is looked at with the prompt
        self.padding: Any = None  # the 2-D mask that a causal creator made this of, and its version then
        self.checker: int | None = None  # the id of the first caller of `checked`

        # The first query's own key. In a static cache unwritten slots follow the last query's, and this is a tensor.
        own_key = request["q_offset"] - offset
        self.causal = not isinstance(own_key, Tensor) and own_key + self.q_len == self.k_len
        self.window = window if self.causal else None
        self.key_range: Tensor | None = None
        if starts is not None or not self.causal:
            end = torch.arange(1, self.q_len + 1, device=request["device"])[None] + own_key
            first = torch.zeros_like(end) if starts is None else starts
            if window is not None:
                first = torch.maximum(first, end - window)
            self.key_range = torch.stack((first, end.expand_as(first)), -1).int()

    def checked(self, y: Tensor, x: Tensor, caller: object) -> Tensor:
        """`with_paddings_nan` for the first layer, which hands the NaN on. Compiled code cannot tell which that is."""
        if (is_due := self.may_pad) and not torch.compiler.is_compiling():
            self.checker = self.checker or id(caller)
            is_due = self.checker == id(caller)
        return with_paddings_nan(y, x, self.key_mask) if is_due else y

    def dense(self, implementation: str, may_omit: bool) -> Tensor | None:
        """The mask as stock attention takes it. With `may_omit`, None where sdpa's `is_causal` says it all."""
        if self.source is not None:
            return self._converted(self.source.dense(implementation, may_omit))
        if (implementation, may_omit) not in self.built:
            self.built[implementation, may_omit] = self.build(implementation, may_omit)
        return self.built[implementation, may_omit]

    def build(self, implementation: str, may_omit: bool) -> Tensor | None:
        """The same, in memory that nothing else reads."""
        if self.source is not None:  # whose mask function may hold tensors on its own device
            return self._converted(self.source.build(implementation, may_omit))
        request, starts = dict(self.request), self.starts
        if starts is not None and may_be_packed(starts):
            visible, first = request["mask_function"], starts.expand(request["batch_size"], -1)
            request["mask_function"] = lambda row, head, q, k: visible(row, head, q, k) & (k >= first[row, q])
            request["allow_is_causal_skip"] = False
        if not may_omit:
            request["allow_is_causal_skip"] = request["allow_is_bidirectional_skip"] = False
        return compat.build_mask(implementation, request)

    def _converted(self, mask: Tensor | None) -> Tensor | None:
        if mask is None:
            return None
        keeps_dtype = not (mask.is_floating_point() and self.dtype.is_floating_point)
        return mask.to(self.request["device"], mask.dtype if keeps_dtype else self.dtype)

    def to(self, device: torch.device, dtype: torch.dtype) -> "Pattern":
        """The pattern of a copy of the mask. Its tensors move once for each device, however many layers ask."""
        twin = copy.copy(self)
        twin.source, twin.dtype, twin.filled, twin.copies = self, dtype, None, {}
        if device != self.request["device"]:
            if device not in self.copies:
                members = {name: vars(self)[name] for name in ("key_mask", "key_range", "starts")}
                members["request"] = {**self.request, "device": device}
                self.copies[device] = tree_map_only(Tensor, lambda tensor: tensor.to(device), members)
            vars(twin).update(self.copies[device])
        if dtype.is_floating_point:
            twin.request = {**twin.request, "dtype": dtype}
        return twin


class TwoWayPattern(Pattern):
    """An encoder's. Some releases of transformers start a document wherever positions step by other than +1."""

    def __init__(self, implementation: str, request: Request, positions: Tensor | None, shard: Shard | None) -> None:
        super().__init__(implementation, request, None, None, shard)
        self.causal, self.key_range = False, None
        sees_all = request["mask_function"] is compat.masking_member("bidirectional_mask_function")
        if positions is not None and not sees_all:
            starts = starts_of(jumps(positions.to(request["device"])))
            self.key_range = torch.stack((starts, torch.searchsorted(starts, starts, right=True)), -1).int()


class LastQueries(Pattern):
    """Another pattern's, with all of its keys. Gemma 4 gives its last layers only the tokens whose logits are kept."""

    def __init__(self, whole: Pattern, count: int) -> None:
        vars(self).update(vars(whole), whole=whole, q_len=count, may_pad=False, source=None, built={}, copies={})
        self.key_range = None if whole.key_range is None else whole.key_range[:, -count:]

    def build(self, implementation: str, may_omit: bool) -> Tensor | None:
        if self.source is not None:
            return super().build(implementation, may_omit)
        return vars(self)["whole"].build(implementation, may_omit=False)[:, :, -self.q_len :]


class CompactMask(Deferred):
    """The [batch, 1, queries, keys] mask that stock code expects, filled in only if stock code reads it."""

    pattern: Pattern
    weights_wanted: bool  # the caller asked for output_attentions
    readings: dict[Any, Any]  # what layers have made of it

    @classmethod
    def of(cls, pattern: Pattern, weights_wanted: bool) -> "CompactMask":
        shape, device = (pattern.request["batch_size"], 1, pattern.q_len, pattern.k_len), pattern.request["device"]
        return cls.shell(shape, pattern.dtype, device, pattern=pattern, weights_wanted=weights_wanted, readings={})

    def compute(self) -> Tensor:
        if self.pattern.filled is None:
            dense = self.pattern.build(self.pattern.implementation, may_omit=False)
            assert dense is not None
            self.pattern.filled = dense.contiguous()
        return self.pattern.filled

    def postpone(self, operation: Any, operands: tuple[Any, ...], options: dict[str, Any]) -> Tensor | None:
        pattern = self.pattern
        if pattern.filled is not None:
            return None
        # Reentrant checkpointing detaches a mask. Attention may cut it to the number of keys, or to one rank's.
        is_cut_by_a_rank = pattern.shard and operation is aten.slice.Tensor and operands[:1] == (3,)
        if keeps_whole(self, operation, (*operands[:2], None, *operands[3:]) if is_cut_by_a_rank else operands):
            return CompactMask.of(pattern, self.weights_wanted)
        if operation.overloadpacket not in _CONVERSIONS:
            return None
        # The same conversion of a tensor with no elements tells the device, the dtype and whether it copies.
        empty = torch.empty(0, 0, 0, 0, dtype=self.dtype, device=self.device)
        result = operation(empty, *operands, **options)
        if result is empty:
            return self
        if result.dtype != self.dtype and not (result.is_floating_point() and self.is_floating_point()):
            return None  # attention would add the booleans to its scores
        return CompactMask.of(pattern.to(result.device, result.dtype), self.weights_wanted)


# torch.compile cannot trace the making of a tensor without storage. Its graph gets the stock mask, labelled with the
# pattern, and the compiler drops that mask again if only the label is read.


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def _note_version(mask: Tensor) -> Tensor:
    """Notes the version counter on the compiler's stand-in for the mask, which no later graph will see."""
    mask = mask.view(mask.shape)
    vars(mask)["noted_version"] = version_of(mask)
    return mask


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def _written_since(mask: Tensor) -> Tensor:
    """Empty if this graph noted the version and has not written to the mask: traced code can branch on a size."""
    return mask.new_empty(int(mask.is_inference() or vars(mask).get("noted_version") != version_of(mask)))


def mask_of(pattern: Pattern, weights_wanted: bool) -> Tensor | None:
    """What the model gets in place of the stock mask."""
    if not torch.compiler.is_compiling():
        return CompactMask.of(pattern, weights_wanted)
    mask = pattern.dense(pattern.implementation, may_omit=True)
    if mask is not None:
        mask = _note_version(mask)
        mask.pattern, mask.weights_wanted = pattern, weights_wanted
    return mask


def pattern_of(mask: Any) -> Pattern | None:
    """What the kernels can take in place of this mask, if it is still as it was made."""
    if isinstance(mask, CompactMask):
        # Stock code may have written to one that it has read. An inference tensor has no version counter to tell.
        return mask.pattern if mask.pattern.filled is None or version_of(mask) == 0 else None
    if torch.compiler.is_compiling() and hasattr(mask, "pattern") and not _written_since(mask).numel():
        return mask.pattern
    return None


def shard_of(mask: Tensor | None) -> Shard | None:
    return mask.pattern.shard if isinstance(mask, CompactMask) else None


def require_shard(mask: Tensor | None, module: nn.Module) -> Shard:
    """Any other mask would keep attention within this rank's block."""
    if (shard := shard_of(mask)) is None or pattern_of(mask) is None:
        raise UlyssesError(
            f"{type(module).__name__} would see one rank's tokens only. It needs a causal, sliding-window or "
            "bidirectional mask that the model has made for self-attention, and cannot be called on its own."
        )
    return shard


def may_be_packed(starts: Tensor) -> bool:
    """Waits for the device, where it can."""
    return torch.compiler.is_compiling() or is_capturing() or not has_values(starts) or bool(starts.any())

"""A padded batch's wanted tokens as one row, and the stand-ins that run a stack's layers and last norm on that row.

Each returns hidden states that pass for the padded batch, for the stack to hand on. They have no values at the skipped
positions, so a stack that reads them has to start again without packing.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fusedlm._blocks.cores.per_layer_input import PER_LAYER
from fusedlm._compat.torch import bare_apply, without_dispatch_modes
from fusedlm._fallback import Unsupported, refuse, require
from fusedlm._hf.deferred import Deferred, keeps_whole
from fusedlm._hf.documents.splitting import has_boundaries
from fusedlm._hf.layers import caches
from fusedlm._hf.layers.decoder import Repadding, require_pattern
from fusedlm._hf.layers.spec import LOANS, MASK, POSITIONS, TABLES, LayerSpec, spec_of
from fusedlm._hf.leaves.attention import require_heads
from fusedlm._hf.leaves.delta_net import DOCUMENTS, Spans
from fusedlm._hf.live_tokens import Selection, from_host, is_flattened, pack_tokens, put_rows, unpack_tokens
from fusedlm._hf.masks.patterns import CompactMask, Pattern, with_paddings_nan
from fusedlm._hf.masks.ranges import pack_ranges
from fusedlm._hf.recognise.mixing import without_wrappers
from fusedlm._ops.torch_library import float_obstacle

READS_PADDING = "its stack reads the hidden states between its layers"


class PaddingNeededError(Exception):
    """Why the stack must start again, with the padding. No patch in between may take this for its own refusal."""


class Conditions:
    """The modes and the random state under which a pass starts."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.differentiable = device, torch.is_grad_enabled()
        self.autocast = torch.get_autocast_dtype(device.type), torch.is_autocast_enabled(device.type)
        self.random = torch.get_rng_state(), torch.cuda.get_rng_state(device) if device.type == "cuda" else None

    @contextlib.contextmanager
    def restored(self, differentiable: bool) -> Iterator[None]:
        with (
            torch.inference_mode(False),
            torch.set_grad_enabled(differentiable),
            torch.autocast(self.device.type, *self.autocast, cache_enabled=False),
            torch.random.fork_rng([] if self.random[1] is None else [self.device]),
            torch.autograd.graph.saved_tensors_hooks(Tensor.detach, Tensor.detach),  # in place of a reader's checkpoint
            without_dispatch_modes(),
        ):
            self.rewind()
            yield

    def digest(self) -> int:
        return hash(tuple(state.numpy().tobytes() for state in self.random if state is not None))

    def rewind(self) -> None:
        on_host, on_device = self.random
        torch.set_rng_state(on_host)
        if on_device is not None:
            torch.cuda.set_rng_state(on_device, self.device)


class Step(NamedTuple):
    """A call of the stack's module at `place`, as functions of the module and the hidden states.

    A negative place stands for one of `Packing.addends` instead: -1 for the first.
    """

    place: int
    packed: Callable[..., Tensor]
    padded: Callable[..., Tensor]
    per_layer: int | None = None  # the addend that a layer is also given
    shares: bool = False  # it lends or borrows keys and values

    def keywords(self, addends: list[Tensor], loans: dict[str, Any], pack: Any = lambda x: x) -> dict[str, Any]:
        """For its functions, in a pass that has these addends and this dict."""
        own = {} if self.per_layer is None else {PER_LAYER: pack(addends[self.per_layer])}
        return own | ({LOANS: loans} if self.shares else {})


class Packing:
    """One call's correspondence between [batch, seq, ...] and [1, tokens, ...], and what has run on the second."""

    def __init__(self, selection: Selection, real: Tensor, holds_masked: bool, leaves_zeros: bool) -> None:
        """`real` is the caller's mask, as booleans. `leaves_zeros`: no one will read the skipped positions."""
        self.real, self.leaves_zeros = real, leaves_zeros
        self.selection, self.shape, self.holds_masked = selection, real.shape, holds_masked
        self.skips = selection.count < real.numel()  # otherwise it only shows whether skipping would be noticed
        self.index = functools.cache(selection.on)  # by device
        self.shared: dict[Any, tuple[Any, Any]] = {}  # what the layers share, and what `once` has made of it
        self.first: Tensor | None = None  # the first layer's input
        self.conditions: Conditions | None = None  # as it started
        self.steps: list[Step] = []
        self.addends: list[Tensor] = []  # what the stack has added between its layers, or given them
        self.loans: dict[str, Any] = {}  # packed keys and values, in place of the stack's own dict
        self.stacks_loans: Any = None
        self.stores: list[Callable[[], None]] = []  # these fill the caller's cache, if the stack gets to its end
        self.mask: Tensor | None = None  # the caller's, if the skipping counts on the mixers being given it
        self.rows: tuple[Tensor, ...] | None = None  # `Selection.rows`, if the mixers can take the packed row
        self.reason: str | None = None  # why the layers run on the padded batch after all

    def kept(self, device: torch.device) -> Tensor:
        """The flat indices of the tokens that are not skipped."""
        return self.index(device)[: self.selection.count]

    def pack(self, x: Tensor) -> Tensor:
        return pack_tokens(self.shape, self.index(x.device), x)

    def packer(self, device: torch.device) -> Callable[[Tensor], Tensor]:
        """`pack` for a step, which must not hold the Packing that holds it."""
        return functools.partial(pack_tokens, self.shape, self.index(device))

    def unpack(self, x: Tensor) -> Tensor:
        return unpack_tokens(self.shape, self.index(x.device), x)

    def unpack_rows(self, x: Tensor) -> Tensor:
        """For what a module in a layer gives, with a row for each token. It may have been given the padded batch."""
        index, rows = self.index(x.device), x.flatten(0, -2)
        return put_rows(rows, index, self.shape.numel()) if len(rows) == len(index) else x

    def once(self, make: Callable[[Any], Any], value: Any) -> Any:
        """`make(value)`, computed for the first layer and reused by the rest."""
        if (key := (make.__name__, id(value))) not in self.shared:
            self.shared[key] = value, make(value)
        return self.shared[key][1]

    def pack_mask(self, pattern: Pattern) -> CompactMask:
        """Each query's first key is found in the padded batch, where holes count towards a window."""
        index, count = self.index(pattern.request["device"]), self.selection.count
        key_mask = self.pack(pattern.key_mask) if self.holds_masked and pattern.key_mask is not None else None
        if not pattern.causal:
            return pack_ranges(pattern, index, count, key_mask)
        first = index - index % pattern.q_len
        if pattern.starts is not None:
            first = first + self.pack(pattern.starts)[0]
        if pattern.window is not None:
            first = torch.maximum(first, index + 1 - pattern.window)
        starts = torch.searchsorted(index[:count], first)
        starts[count:].fill_(count)  # the tokens that round the length up see only each other

        sizes = {"batch_size": 1, "q_length": len(index), "kv_length": len(index), "attention_mask": key_mask}
        if "cache_position" in pattern.request:
            sizes["cache_position"] = torch.arange(len(index), device=index.device)
        packed = Pattern(pattern.implementation, pattern.request | sizes, pattern.window, starts[None], None)
        packed.may_pad = False  # its one row is the whole batch, whose padding the first layer has looked at
        return CompactMask.of(packed, weights_wanted=False)

    def give_up(self, reason: str) -> None:
        """The rest runs on the padded batch, which takes a new start if any of it is missing."""
        self.reason = self.reason or reason
        if self.skips and self.steps:
            raise PaddingNeededError(reason)
        for name in self.loans if self.stacks_loans is not None else ():
            self.stacks_loans.setdefault(name, _unpack_pair(self, self.loans[name]))

    def continues(self, x: Any) -> bool:
        """Whether x is what the last step gave, unread."""
        return isinstance(x, Padded) and x.packing is self and x.step == len(self.steps) and not self.reason


class Padded(Deferred):
    """Hidden states between two layers: packed, but passing for the padded batch."""

    packing: Packing
    packed: Tensor
    step: int  # how many have led to it
    value: Tensor | None = None

    @classmethod
    def of(cls, packed: Tensor, packing: Packing, step: int) -> "Padded":
        padded = cls.shell((*packing.shape, packed.size(2)), packed.dtype, packed.device)
        padded.packed, padded.packing, padded.step = packed, packing, step
        return padded

    def compute(self) -> Tensor:
        if self.value is None:
            self.packing.give_up(READS_PADDING)
            self.value = self.packing.unpack(self.packed.detach())
        return self.value

    def postpone(self, operation: Any, operands: tuple[Any, ...], options: dict[str, Any]) -> Tensor | None:
        """GPT-2 views its result in the shape that it has. Autograd must not have been told to take another route."""
        is_view = operation is not torch.ops.aten.detach.default and keeps_whole(self, operation, operands)
        if not is_view or self.value is not None or (self.requires_grad and not torch.is_grad_enabled()):
            return None
        return Padded.of(self.packed, self.packing, self.step)


class _Unpack(torch.autograd.Function):
    """Gives a Padded its place in the autograd graph."""

    @staticmethod
    def forward(ctx: Any, packed: Tensor, packing: Packing) -> Tensor:
        ctx.packing = packing
        return Padded.of(packed, packing, len(packing.steps))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return ctx.packing.pack(gradient), None


as_padded = bare_apply(_Unpack)


def unpacked(x: Any) -> Any:
    return x.clone() if isinstance(x, Padded) else x


class _StandIn:
    def __init__(self, module: nn.Module, place: int, packing: Packing, mixers: frozenset[str] = frozenset()) -> None:
        self._module, self._place, self._packing, self._mixers = module, place, packing, mixers

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)


def _call(module: nn.Module, x: Tensor) -> Tensor:
    return module(x)


class PackedNorm(_StandIn):
    """A norm of the stack's own, which is given the packed row if it comes after the layers."""

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        packing = self._packing
        if kwargs or len(args) != 1 or not packing.continues(args[0]):
            return self._module(*map(unpacked, args), **kwargs)
        y = self._module(args[0].packed)
        packing.steps.append(Step(self._place, _call, _call))
        return as_padded(y, packing)


class _LayerCall(NamedTuple):
    """A layer's arguments, less the hidden states and the cache."""

    spec: LayerSpec
    given: dict[str, Any]
    positional: int  # how many are
    slots: int  # of a cache to give it, or none

    def run(self, layer: nn.Module, x: Tensor, cache: Any, **more: Any) -> Tensor:
        arguments = self.spec.arguments
        given = (
            self.given | more | {arguments.positional[0]: x} | ({} if cache is None else {arguments.cache or "": cache})
        )
        output = layer(*[given.pop(name) for name in arguments.positional[: self.positional]], **given)
        return output[0] if self.spec.in_tuple else output

    def again(self, layer: nn.Module, x: Tensor, **more: Any) -> Tensor:
        return self.run(layer, x, caches.scratch(self.slots) if self.slots else None, **more)


class PackedLayer(_StandIn):
    """Takes and returns a padded batch. The layer, with its checkpointing and sharding, is given a packed one."""

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        spec, packing = spec_of(without_wrappers(self._module)), self._packing
        assert spec is not None
        given = dict(zip(spec.arguments.positional[: len(args)], args, strict=True), **kwargs)
        hidden, cached, core = spec.arguments.positional[0], spec.arguments.cache or "", spec.attention
        x, cache = given[hidden], given.get(cached)
        try:
            refuse(packing.reason)
            _require_packable(spec, given, packing)
            if self._mixers and packing.mask is not None and packing.skips:
                require(
                    _is_same_mask(given.get(MASK), packing.mask), "a delta net is given another mask than the model"
                )
        except Unsupported as refusal:
            packing.give_up(refusal.args[0])
            return self._module(*map(unpacked, args), **{name: unpacked(value) for name, value in kwargs.items()})

        if not packing.steps:
            x = with_paddings_nan(x, x, packing.real.to(x.device, non_blocking=x.is_cuda))
            packing.first, packing.conditions = x, Conditions(x.device)
        shares, per_layer = bool(spec.lends or spec.borrows), len(packing.addends) if spec.per_layer else None
        packing.addends += [given[PER_LAYER]] if spec.per_layer else []
        packing.stacks_loans = given.get(LOANS) if shares else packing.stacks_loans
        given |= dict.fromkeys({hidden, cached, PER_LAYER, LOANS} & given.keys())
        for name in (MASK, POSITIONS) if not core or core.query_scale else ():
            if (
                type(given.get(name)) is Tensor
            ):  # the caller's own, which may hold the next batch when a replay needs it
                given[name] = packing.once(Tensor.clone, given[name])
        slot: Any = core.cache_slot if core and cache is not None else None
        call = _LayerCall(
            spec,
            given | self._packed(core, given, cache is None, x.device),
            len(args),
            0 if slot is None else slot + 1,
        )
        scratch = None if slot is None else caches.scratch(slot + 1)  # for packed keys and values
        step = Step(self._place, call.again, _LayerCall(spec, given, len(args), 0).again, per_layer, shares)
        more = step.keywords(packing.addends, packing.loans, packing.pack)
        y = call.run(self._module, x.packed if packing.steps else packing.pack(x), scratch if core else cache, **more)
        packing.steps.append(step)
        if scratch is not None and scratch.get_seq_length(slot):
            make = functools.partial(_unpack_cache, packing, scratch, slot)
            store = functools.partial(caches.store, cache, slot, make, packing.shape[1], y.requires_grad)
            if packing.skips:
                packing.stores.append(store)
            else:
                store()
        y = as_padded(y, packing)
        return (y,) if spec.in_tuple else y

    def _packed(self, core: Any, given: dict[str, Any], has_no_cache: bool, device: torch.device) -> dict[str, Any]:
        """The arguments that differ on the packed row. With a cache, a delta net needs the padded batch."""
        packing = self._packing
        rows = packing.rows if core is None and self._mixers and has_no_cache else None
        if rows is not None and (DOCUMENTS in given or not has_boundaries(given)):
            restarts, bounds = packing.rows = tuple(from_host(x, device) if x.is_cpu else x.to(device) for x in rows)
            if DOCUMENTS in given:
                restarts = restarts | packing.once(packing.pack, given[DOCUMENTS].restarts)
            mask = None if given.get(MASK) is None else packing.once(packing.pack, given[MASK])
            return {MASK: mask, DOCUMENTS: Spans(restarts, None, bounds)}
        if core is None:
            return {MASK: Repadding(given.get(MASK), self._mixers, packing)} if self._mixers else {}
        packed = {MASK: packing.once(packing.pack_mask, given[MASK].pattern)}
        if core.rotates(given.get(TABLES)):
            tables = tuple(packing.once(packing.pack, table) for table in _tables_of(given))
            packed[TABLES] = tables[0] if core.rope.is_complex else tables
        return packed | ({POSITIONS: packing.once(packing.pack, given[POSITIONS])} if core.query_scale else {})


def _is_same_mask(given: Any, mask: Tensor) -> bool:
    """Without waiting for a GPU. Transformers slices the mask, which copies one that is not contiguous."""
    if type(given) is not Tensor or given.shape != mask.shape:
        return False
    return is_flattened(given, mask) or (given.is_cpu and mask.is_cpu and torch.equal(given, mask))


def _unpack_cache(packing: Packing, scratch: Any, slot: int) -> tuple[Tensor, Tensor]:
    return _unpack_pair(packing, list(scratch)[slot][:2])


def _unpack_pair(packing: Packing, pair: Any) -> tuple[Tensor, Tensor]:
    k, v = (packing.unpack(x.transpose(1, 2)).transpose(1, 2) for x in pair)
    return k, v


def _tables_of(given: dict[str, Any]) -> list[Tensor]:
    return [tables] if isinstance(tables := given[TABLES], Tensor) else [*tables]


def _require_packable(spec: LayerSpec, given: dict[str, Any], packing: Packing) -> None:
    arguments, core, shape = spec.arguments, spec.attention, packing.shape
    x, cache = given[arguments.positional[0]], given.get(arguments.cache or "")
    require(x.shape[:2] == shape, "the layers are given other tokens than the labels are for")
    require(not packing.steps or packing.continues(x), READS_PADDING)
    arguments.require_plain(given)
    own = given.get(PER_LAYER)
    require(not spec.per_layer or (type(own) is Tensor and own.shape[:-1] == shape), "a layer lacks its own input")
    require(not spec.borrows or spec.borrows in packing.loans, "a layer borrows keys from outside the stack")
    if core is None:
        return
    if cache is not None and core.cache_slot is not None:
        caches.require_empty(cache, core.cache_slot)
    pattern = require_pattern(given.get(MASK), x)
    is_ours = pattern and (pattern.causal or pattern.padding) and pattern.key_mask is not None
    require(is_ours, "its mask is not a causal one that fusedlm has made")
    tables = _tables_of(given) if core.rotates(given.get(TABLES)) else []
    tables += [given[POSITIONS][..., None]] if core.query_scale else []
    require(all(t.shape[:-1] in (shape, (1, shape[1])) for t in tables), "RoPE's tables do not have the usual shape")
    require(not any(table.requires_grad for table in tables), "RoPE's tables are being trained")
    if not packing.steps:  # stock attention would compare every token of the batch with every other
        heads = torch.empty(0, 0, 0, core.dim, dtype=x.dtype, device=x.device)
        refuse(float_obstacle(heads))
        require_heads(heads, heads, heads)

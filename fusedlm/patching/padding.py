"""Runs a stack's layers on a padded batch's wanted tokens only, packed into one row.

The stack's own forward runs on the padded batch, so embeddings, positions and masks are what they always were. It is
shown stand-ins for its layers, which pack their arguments. Each but the last returns hidden states that are unpacked
only if the stack reads them, so that as a rule the batch is packed once and unpacked once.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from transformers import DynamicCache

from fusedlm.functional._torch import obstacle
from fusedlm.patching import caches
from fusedlm.patching.attention import _tensor_obstacle
from fusedlm.patching.deferred import Deferred
from fusedlm.patching.head import FusedLoss
from fusedlm.patching.layouts import Layout, child, layout_of
from fusedlm.patching.masks import CompactMask, CompactMasking, Pattern, _Disguised, pattern_of
from fusedlm.patching.operands import ALL_HOOKED, GLOBAL_HOOKS
from fusedlm.patching.patch import RECORD, SWITCHED_OFF, Plan, has_foreign_forward, patch_of
from fusedlm.patching.rebind import Argument, globals_used
from fusedlm.patching.releases import attention as routes
from fusedlm.patching.shard import current_shard
from fusedlm.patching.survey import Selection, current_survey, put_rows, take_rows
from fusedlm.patching.switches import Switches
from fusedlm.patching.transcript import MASK, TABLES, Path

PADDING = "skip_padding"

# The modules whose hooks do not look at tokens. Those that capture outputs are idle unless the call asks for some.
_INDIFFERENT = (
    "torch.distributed.fsdp",
    "deepspeed.runtime.zero",
    "deepspeed.utils.nvtx",
    "transformers.utils.output_capturing",
)
# The modules whose projections treat each token alone. An adapter that needs the batch's rows has hooks.
_TOKENWISE = ("torch.nn.modules.linear", "transformers.pytorch_utils", "peft.tuners.")
_WRAPPED = ("_fsdp_wrapped_module", "_checkpoint_wrapped_module")  # the children of wrappers that pass a call on
_HOOKED = "a layer or a module in it has hooks"
_REPLACED = "a layer or a module in it has been wrapped or replaced"


class _Packing:
    """One call's correspondence between [batch, seq, ...] and [1, tokens, ...]."""

    def __init__(self, selection: Selection, shape: torch.Size, holds_masked: bool) -> None:
        self.selection, self.shape, self.holds_masked = selection, shape, holds_masked
        self.index = functools.cache(selection.on)
        self.shared: dict[int, tuple[Any, Any]] = {}  # by the id of what the layers share: itself, and its packed form
        self.reasons: set[str] = set()  # why layers ran on the padded batch

    def pack(self, x: Tensor) -> Tensor:
        return take_rows(x.expand(*self.shape, *x.shape[2:]).flatten(0, 1), self.index(x.device))[None]

    def unpack(self, x: Tensor) -> Tensor:
        return put_rows(x.squeeze(0), self.index(x.device), self.shape.numel()).unflatten(0, self.shape)

    def once(self, pack: Callable[[Any], Any], value: Any) -> Any:
        if id(value) not in self.shared:
            self.shared[id(value)] = value, pack(value)
        return self.shared[id(value)][1]

    def pack_mask(self, pattern: Pattern) -> CompactMask:
        """Each query's first key is found in the padded batch, where holes count towards a window."""
        index, count = self.index(pattern.request["device"]), self.selection.count
        first = index - index % pattern.q_len
        if pattern.starts is not None:
            first = first + self.pack(pattern.starts)[0]
        if pattern.window is not None:
            first = torch.maximum(first, index + 1 - pattern.window)
        starts = torch.searchsorted(index[:count], first)
        starts[count:].fill_(count)  # the tokens that round the length up see only each other

        key_mask = self.pack(pattern.key_mask) if self.holds_masked and pattern.key_mask is not None else None
        sizes = {"batch_size": 1, "q_length": len(index), "kv_length": len(index), "attention_mask": key_mask}
        if "cache_position" in pattern.request:
            sizes["cache_position"] = torch.arange(len(index), device=index.device)
        packed = Pattern(pattern.implementation, pattern.request | sizes, pattern.window, starts[None], None)
        return CompactMask.of(packed, weights_wanted=False)


class _Padded(Deferred):
    """Hidden states between two layers."""

    packing: _Packing
    packed: Tensor
    value: Tensor | None = None

    def compute(self) -> Tensor:
        if self.value is None:
            self.value = self.packing.unpack(self.packed.detach())
        return self.value


class _Unpack(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, packed: Tensor, packing: _Packing) -> Tensor:
        padded = _Padded.shell((*packing.shape, packed.size(2)), packed.dtype, packed.device)
        padded.packed, padded.packing, ctx.packing = packed, packing, packing
        return padded

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return ctx.packing.pack(gradient), None


class _PackedLayer:
    """Takes and returns a padded batch. The layer, with its checkpointing and sharding, is given a packed one."""

    def __init__(self, layer: nn.Module, packing: _Packing, scratch: DynamicCache, is_last: bool) -> None:
        self._layer, self._packing, self._scratch, self._is_last = layer, packing, scratch, is_last

    def __getattr__(self, name: str) -> Any:
        return getattr(self._layer, name)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        layout, packing = layout_of(_unwrapped(self._layer)), self._packing
        assert layout is not None
        names = layout.arguments.positional[: len(args)]
        given = dict(zip(names, args, strict=True), **kwargs)
        hidden, cache = layout.arguments.positional[0], given.get(layout.arguments.cache or "")
        x = given[hidden]

        reason = _call_obstacle(layout, given, packing.shape)
        if reason:
            packing.reasons.add(reason)
            given[hidden] = x.view(x.shape) if isinstance(x, _Padded) else x  # this unpacks it
        else:
            given[hidden] = x.packed if isinstance(x, _Padded) and x.value is None else packing.pack(x)
            given[MASK] = packing.once(packing.pack_mask, given[MASK].pattern)
            if layout.core.rope:
                given[TABLES] = tuple(packing.once(packing.pack, table) for table in given[TABLES])
            if cache is not None:
                given[layout.arguments.cache or ""] = self._scratch
        output = self._layer(*(given[name] for name in names), **{name: given[name] for name in kwargs})
        if reason:
            return output

        if cache is not None and layout.cache_slot is not None and self._scratch.get_seq_length(layout.cache_slot):
            k_and_v = list(self._scratch)[layout.cache_slot][:2]
            caches.store(cache, layout.cache_slot, *(packing.unpack(x.transpose(1, 2)) for x in k_and_v))
        y = output[0] if layout.in_tuple else output
        y = packing.unpack(y) if self._is_last else _Unpack.apply(y, packing)
        return (y,) if layout.in_tuple else y


def _call_obstacle(layout: Layout, given: dict[str, Any], shape: torch.Size) -> str | None:
    arguments, mask, (batch, length) = layout.arguments, given.get(MASK), shape
    x, cache, pattern = given[arguments.positional[0]], given.get(arguments.cache or ""), pattern_of(mask)
    if cache is not None and type(cache) is not DynamicCache:
        return f"its cache is a {type(cache).__name__}"
    if pattern is None or not pattern.causal or pattern.key_mask is None:
        return "its mask is not a causal one that fusedlm has made"
    if x.shape[:2] != shape or given[MASK].shape != (batch, 1, length, length):
        return "the layers are given other tokens than the labels are for"
    if given[MASK].weights_wanted:
        return "it was given `output_attentions`"
    for name in arguments.foreign & given.keys():
        if given[name] is not None and given[name] is not False:
            return f"it was given `{name}`"
    if layout.core.rope and not all(t.shape[:-1] in (shape, (1, length)) for t in given[TABLES]):
        return "RoPE's tables do not have the usual shape"
    if isinstance(x, _Padded):
        return None
    # Stock attention would compare every token of the batch with every other.
    heads = torch.empty(0, 0, 0, layout.core.head_dim, dtype=x.dtype, device=x.device)
    if x.dtype == torch.float64:
        return f"there are no kernels for {x.dtype}"
    return obstacle(x) or _tensor_obstacle(heads, heads, heads)


def _unwrapped(layer: Any) -> Any:
    inner = next((layer._modules[name] for name in _WRAPPED if name in layer._modules), None)
    return layer if inner is None else _unwrapped(inner)


def _watcher(root: nn.Module) -> str | None:
    """What other code would see the shapes in this module. The GPU may be idle meanwhile, so this has to be quick."""
    if any(GLOBAL_HOOKS):
        return ALL_HOOKED
    modules: list[Any] = [root]
    for module in modules:
        if module is None:
            continue
        state = module.__dict__
        modules += state["_modules"].values()
        if state["_backward_hooks"] or state["_backward_pre_hooks"]:
            return _HOOKED
        if state["_forward_hooks"] or state["_forward_pre_hooks"]:
            hooks = (*state["_forward_hooks"].values(), *state["_forward_pre_hooks"].values())
            if not all(str(getattr(hook, "__module__", "")).startswith(_INDIFFERENT) for hook in hooks):
                return _HOOKED
        if state.get("forward") is not state.get(RECORD) and ("_old_forward" in state or has_foreign_forward(module)):
            return _HOOKED
        if state.get("_compiled_call_impl") is not None:
            return "a layer or a module in it is compiled"
    return None


def _is_tokenwise(projection: Any) -> bool:
    kind, base = type(projection), projection._modules.get("base_layer")
    is_four_bit = kind.__name__ == "Linear4bit" and kind.__module__.startswith("bitsandbytes.")
    return (is_four_bit or kind.forward.__module__.startswith(_TOKENWISE)) and (base is None or _is_tokenwise(base))


def _layer_obstacle(layer: nn.Module) -> str | None:
    layout = layout_of(layer)
    if layout is None:
        return _REPLACED
    found: dict[Path, Any] = {(): layer}
    for part in layout.parts[1:]:
        module = found[part.path] = found[part.path[:-1]]._modules.get(part.path[-1])
        if module is None or not (part.features or isinstance(module, part.kind)):
            return _REPLACED
        if part.features and type(module) is not nn.Linear and not _is_tokenwise(module):
            return f"a projection is a {type(module).__module__}.{type(module).__name__}, which may mix tokens"
    return None


class PackingStack(CompactMasking):
    """The forward of a stack whose layers, in its child `layers`, all have a layout."""

    def bind(self, layers: str, **masking: Any) -> None:  # type: ignore[override]
        CompactMasking.bind(self, **masking)
        forward = masking["module_class"].forward
        self.layers, self.expects_padding = layers, False
        self.mask, self.output_hidden_states = Argument(forward, MASK), Argument(forward, "output_hidden_states")

    def __call__(self, stack: Any, /, *args: Any, **kwargs: Any) -> Any:
        survey, mask = current_survey(), self.mask.find(args, kwargs)
        if survey is None or not survey.is_of_mask(mask):
            return CompactMasking.__call__(self, stack, *args, **kwargs)

        # Whichever of the two was needless last time comes last: the wait for the survey, or the look at every module.
        reason = None
        if self.expects_padding or survey.for_layers:
            reason = self._obstacle(stack, self.output_hidden_states.find(args, kwargs))
        if reason or not survey.for_layers:
            output = CompactMasking.__call__(self, stack, *args, **kwargs)
            reasons = {reason} if reason and survey.for_layers else set()
        else:
            packing = _Packing(survey.for_layers, mask.shape, survey.holds_masked)
            output, reasons = (
                CompactMasking.__call__(self, self._view(stack, packing), *args, **kwargs),
                packing.reasons,
            )
        self.expects_padding = survey.for_layers is not None
        for reason in reasons:
            self.count_fallback(PADDING, reason)
        return output

    def _view(self, stack: Any, packing: _Packing) -> _Disguised:
        layers = stack._modules[self.layers]
        view, scratch = _Disguised(stack, {}), DynamicCache()  # for packed keys and values
        vars(view)[self.layers] = [
            _PackedLayer(layer, packing, scratch, number == len(layers)) for number, layer in enumerate(layers, 1)
        ]
        return view

    def _obstacle(self, stack: Any, wants_hidden_states: Any) -> str | None:
        """Checked on every call: hooks and adapters come and go."""
        if current_shard() is not None:
            return "the sequence is shared among ranks"
        if wants_hidden_states is None:
            wants_hidden_states = getattr(stack.config, "output_hidden_states", None)
        if wants_hidden_states is not None and wants_hidden_states is not False:
            return "it was given `output_hidden_states`"
        layers = stack._modules[self.layers]
        if reason := _watcher(layers) if type(layers) is nn.ModuleList and len(layers) else _REPLACED:
            return reason
        for layer in map(_unwrapped, layers):
            if reason := _layer_obstacle(layer):
                return reason
        if getattr(stack, "gradient_checkpointing", False) and not hasattr(layer, "gradient_checkpointing"):
            return "the stack checkpoints its layers itself"
        return _function_obstacle(child(layer, layout_of(layer).core.path))  # type: ignore[union-attr]


def _function_obstacle(attention: Any) -> str | None:
    """Other libraries' sequence parallelism replaces the attention function, and needs equal lengths on all ranks."""
    dispatcher = getattr(patch_of(attention).plan.fusion, "dispatcher", None)  # type: ignore[union-attr]
    table = globals_used(type(attention).forward).get(routes._TABLE)
    if dispatcher is None or table is None:
        return "its attention is not fused through transformers' table"
    return dispatcher._function_obstacle(table.get(attention.config._attn_implementation, dispatcher.eager))


def _find_layers(model: nn.Module, plans: Mapping[nn.Module, Plan]) -> tuple[nn.Module, str] | str:
    """The stack and its name for the list of layers, or why they cannot skip tokens."""
    attentions = sum("attention" in plans[module].findings for module in model.modules())
    if any(isinstance(module, (nn.Conv1d, nn.RNNBase)) for module in model.modules()):
        return "it has a convolution or a recurrence, which may read the padding"
    for stack in model.modules():
        for name, layers in stack.named_children() if isinstance(plans[stack].fusion, CompactMasking) else ():
            is_list = type(layers) is nn.ModuleList and len(layers) == attentions > 0
            if is_list and all(plans[layer].layout for layer in layers.children()):
                return stack, name
    return "not every layer is recognised"


def plan_padding(plans: Mapping[nn.Module, Plan], switches: Switches) -> None:
    """Adds to the plans of the language models and their stacks."""
    for model, plan in plans.items():
        if isinstance(plan.fusion, FusedLoss):
            found = _find_layers(model, plans) if switches.skip_padding else SWITCHED_OFF
            if isinstance(found, str):
                plan.findings[PADDING] = found
                continue
            stack, name = found
            plans[stack].findings[PADDING] = None
            plans[stack].fusion = PackingStack(**plans[stack].fusion.recipe | {"layers": name})  # type: ignore[union-attr]

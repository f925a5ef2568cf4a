"""Decides, at each call, whether a stack's layers may skip a padded batch's unwanted tokens.

The stack's own forward runs on the padded batch, so embeddings, positions and masks are what they always were. It is
shown stand-ins for its layers, which pack their arguments. Its result computes the skipped positions if it is read.

An opaque core that mixes tokens is given the padded batch again. Most are only known to be causal, not to heed the
mask, and then each row keeps all its tokens up to the last wanted one. A fused delta net does heed it, and can often
take the packed row too.
"""

import functools
import itertools
from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from transformers import PreTrainedModel

from fusedlm._blocks.spec import Given, Opaque, Path, X
from fusedlm._compat import sentence_transformers, trl
from fusedlm._compat.torch import COMPILED_CHILD, is_fsdp_managed, version_of
from fusedlm._compat.transformers import can_record, chosen_functions, takes_only_loss
from fusedlm._fallback import Unsupported, refuse, require
from fusedlm._hf import context, per_layer
from fusedlm._hf.head.loss import FusedLoss
from fusedlm._hf.hooks import (
    ALL_HOOKED,
    GLOBAL_HOOKS,
    OUTPUT_ROUTER_LOGITS,
    ROUTER_LOGITS,
    any_looks,
    is_watched,
    tokens_are_watched,
)
from fusedlm._hf.layers.classifiers import PADDING as PADDING
from fusedlm._hf.layers.snapshots import Blueprint, Description, describe
from fusedlm._hf.layers.spec import HIDDEN, LOANS, MASK, RETURNS_LOANS, LayerSpec, child, spec_of
from fusedlm._hf.leaves.delta_net import delta_net_of
from fusedlm._hf.leaves.norms import FusedNorm
from fusedlm._hf.live_tokens import LiveTokens, Selection, index_tokens, mask_obstacle
from fusedlm._hf.masks.patterns import pattern_of
from fusedlm._hf.masks.stack import CompactMasking
from fusedlm._hf.padding import packing as packed
from fusedlm._hf.padding.deepstack import DEEPSTACK, PLACES, add_features, has_deepstack
from fusedlm._hf.padding.habits import Chooser, Habits, draws
from fusedlm._hf.padding.replay import Replay, partial_hidden, reached_weights
from fusedlm._hf.padding.routers import (
    Recorder,
    RouterReplay,
    are_by_token,
    partial_routers,
    recorders_in,
    side_by_side,
)
from fusedlm._hf.patch import SWITCHED_OFF, Plan, patch_of
from fusedlm._hf.rebind import Argument, positional_names
from fusedlm._hf.recognise.code import is_stock
from fusedlm._hf.recognise.evidence import changed_setting, code_of, inherits, is_plain, roots_of
from fusedlm._hf.recognise.mixing import require_tokenwise, without_wrappers
from fusedlm._hf.recognise.probe import Disguised, linear_features
from fusedlm._hf.switches import PLAIN_LOSS, Switches
from fusedlm._hf.vision import language_model_of

_REPLACED = "a layer or a module in it has been wrapped or replaced"
_OUTPUT_IS_WATCHED = "the stack or a module after its layers has hooks"
_ODD_ROUTERS = "its routers' logits do not have a row for each token"
_HELD_ROUTERS = "its routers' logits have been held while an optimizer stepped"
_SHARDED_ROUTERS = "it is sharded, and its caller may read the routers' logits"
_OF_TEXT = {"input_ids", "inputs_embeds", MASK, "position_ids", "token_type_ids", "cache_position"}
_OUTPUTS = ("output_hidden_states", OUTPUT_ROUTER_LOGITS)  # these have a row for each position
_MOST_STATES = 4  # such as training and evaluation, with an adapter and without


def _output_is_watched(stack: nn.Module, layers: nn.Module) -> bool:
    """Whether a hook may read what the layers leave at skipped positions. Those on embeddings come too early."""
    return any_looks(stack._forward_hooks) or any(
        any_looks(part._forward_hooks, part._forward_pre_hooks)
        and not any(isinstance(module, nn.Embedding) for module in part.modules())
        for part in stack.children()
        if part is not layers
    )


def _is_callers(mask: Any, live: LiveTokens) -> bool:
    """Whether a stack's mask is the indexed one, or has been made of it for each kind of layer, as in Gemma 3."""
    if type(mask) is not dict:
        return live.is_of_mask(mask)
    sources = [pattern and pattern.padding for pattern in map(pattern_of, mask.values())]
    return bool(mask) and all(each and live.is_of_mask(each[0]) and version_of(each[0]) == each[1] for each in sources)


def _index_all_that_is_read(labels: Any, are_shifted: bool, ignore_index: int, mask: Any) -> LiveTokens | None:
    """For a caller that is known to read no other token."""
    refuse(None if mask is None else mask_obstacle(labels, mask))
    if (live := index_tokens(labels, are_shifted, ignore_index, mask, head_size=0)) is not None:
        live.is_all_that_is_read = True
    return live


def _index_for_pooling(stack: nn.Module, mask: Any) -> LiveTokens | None:
    """Under sentence-transformers, the mask marks the tokens that are read, as labels do."""
    if mask is None or not sentence_transformers.only_pools(stack, is_watched, keeps_first=False):
        return None
    return _index_all_that_is_read(mask, True, 0, mask)


def _may_mix(core: Opaque) -> bool:
    """A core that is given nothing but its input is expected to treat each token alone."""
    return any(type(value) is Given and value != X for value in (*core.args, *dict(core.kwargs).values()))


def _require_causal(layer: nn.Module, spec: LayerSpec, core: Opaque) -> None:
    """Transformers' own mixers are. An adapter in one may average over all positions."""
    is_first = core.args[:1] == (X,) or (not core.args and (HIDDEN, X) in core.kwargs)
    can_repad = is_first and MASK in spec.arguments.understood and not spec.attention
    can_repad = can_repad and Given(LOANS) not in (*core.args, *dict(core.kwargs).values())
    require(can_repad and patch_of(layer).plan.fusion, "a stock module in a layer needs the padded batch")  # type: ignore[union-attr]
    for module in child(layer, core.path).modules():
        if linear_features(module):
            require_tokenwise(module)
        is_theirs = all(map(is_plain, roots_of(module)))
        require(is_theirs, f"a layer has a {type(module).__name__}, which may read the padding")


def _mixers_of(layer: nn.Module) -> frozenset[str]:
    """Its opaque cores that mix tokens. Refuses a layer in which anything else but attention may."""
    spec, found = spec_of(layer), dict[Path, Any]()
    if spec is None:
        raise Unsupported(_REPLACED)
    for part in spec.parts:
        module = found[part.path] = found[part.path[:-1]]._modules.get(part.path[-1]) if part.path else layer
        is_leaf = part.features or part.gate
        require(module is not None and (is_leaf or inherits(type(module), part.kind, "forward")), _REPLACED)
        if is_leaf:
            require_tokenwise(module)
        else:
            refuse(changed_setting(module, part.settings))
    for core in spec.opaque:
        require(layer._modules.get(core.path[0]) is not None, _REPLACED)
        if _may_mix(core):
            _require_causal(layer, spec, core)
        else:
            require_tokenwise(child(layer, core.path))
    return frozenset(core.path[0] for core in spec.opaque if _may_mix(core))


def _heeds_mask(layer: nn.Module, name: str) -> bool:
    """Whether this mixer is given the layer's mask and keywords, and reads no token that the mask hides."""
    core = next(core for core in spec_of(layer).opaque if core.path[0] == name)  # type: ignore[union-attr]
    return (MASK, Given(MASK)) in core.kwargs and core.passes_kwargs and bool(delta_net_of(child(layer, (name,))))


class _Verdict:
    """On the layers and the stack's norms in one state. The GPU may be idle meanwhile, so a state is judged once."""

    def __init__(self, modules: list[Any], layers: int, weights: tuple[Tensor, ...]) -> None:
        self.description, parts = Description(modules), [part for module in modules for part in module.modules()]
        self.code, self.refusal = code_of(*dict.fromkeys(map(type, parts))), ""
        try:
            require(not any(GLOBAL_HOOKS), ALL_HOOKED)
            require(not any(map(tokens_are_watched, parts)), "a layer or a module in it has hooks")
            require(not any(draws(part, "jitter") for part in parts), "a router draws noise for every position")
            is_compiled = any(vars(p).get("_compiled_call_impl") or COMPILED_CHILD in p._modules for p in parts)
            require(not is_compiled, "a layer or a module in it is compiled")
            bare = [*map(without_wrappers, modules[:layers])]
            self.mixers = [*map(_mixers_of, bare)]
            found = [(layer, name) for layer, names in zip(bare, self.mixers, strict=True) for name in names]
            self.heed_mask = all(itertools.starmap(_heeds_mask, found))  # so also if there are none
            inner = (part for layer, name in found for part in child(layer, (name,)).modules())
            # Masked tokens before a row's first then leave a state of zeros.
            self.take_packed = self.heed_mask and all(getattr(part, "bias", None) is None for part in inner)
        except Unsupported as refusal:
            self.refusal = refusal.args[0]
        is_sharded = any(map(is_fsdp_managed, parts))
        self.is_sharded = is_sharded or any(hasattr(weight, "ds_id") for weight in weights)
        self.blueprint = None if self.refusal or self.is_sharded else Blueprint(modules, weights)
        self.has_dropout = any(draws(part, "drop") for part in parts)
        self.is_exact = not any(spec.opaque or spec.experts for spec in map(spec_of, parts) if spec)
        self.reached: dict[type, list[int]] = {}  # as in each kind of Replay
        self.recorders: list[Recorder] = []


class PackingStack(CompactMasking):
    """The forward of a stack whose layers, in its child `layers`, have all been recognised."""

    def bind(self, layers: str, **masking: Any) -> None:  # type: ignore[override]
        CompactMasking.bind(self, **masking)
        forward = masking["module_class"].forward
        self.layers, self.expects_padding, self.reads_padding = layers, False, False
        self.mask, self.outputs = Argument(forward, MASK), [Argument(forward, name) for name in _OUTPUTS]
        self.others = [Argument(forward, name) for name in positional_names(forward) if name not in _OF_TEXT]
        self.inputs = Argument(forward, "input_ids"), Argument(forward, "inputs_embeds")
        self.verdicts: list[_Verdict] = []
        self.has_odd_routers = self.holds_routers = False
        self.chooser = Chooser()

    def __call__(self, stack: Any, /, *args: Any, **kwargs: Any) -> Any:
        for given in self.inputs:
            if isinstance(x := given.find(args, kwargs), Tensor) and not torch.compiler.is_compiling():
                self.count_tokens(PADDING, x.shape[:2].numel())
        if not torch.compiler.is_compiling() and (live := self._index(stack, self.mask.find(args, kwargs))):
            if (head_pass := context.current().head_pass) is not None:
                head_pass.on_reading = self.chooser.habits.note_reading
            # Waiting for the index and checking every module both take time, and either may make the other needless.
            # If the last batch had padding, the modules are checked while the index arrives.
            judged = None
            try:
                judged = self._judge(stack, live, args, kwargs) if self.expects_padding or live.for_layers else None
            except Unsupported as refusal:
                if live.for_layers:
                    self.count_fallback(PADDING, refusal.args[0])
            self.expects_padding = live.for_layers is not None
            if judged and (output := self._run_if_it_pays(stack, live, *judged, args, kwargs)):
                return output[0]
        return CompactMasking.__call__(self, stack, *args, **kwargs)

    def _index(self, stack: nn.Module, mask: Any) -> LiveTokens | None:
        """The call's live tokens, if they cover this mask. Where they may miss padding, counts the reason."""
        now = context.current()
        try:
            refuse(now.unindexed)
            live = now.live_tokens or self._index_for_trl(stack) or _index_for_pooling(stack, mask)
            if live is None or _is_callers(mask, live):
                return live
            require(not (live.has_mask and live.for_layers), "its layers are given another mask than its caller's")
        except Unsupported as refusal:
            self.count_fallback(PADDING, refusal.args[0])
        return None

    def _index_for_trl(self, stack: nn.Module) -> LiveTokens | None:
        """TRL's trainers call the layers themselves, and keep the labels."""
        if (found := trl.scoring()) is None:
            return None
        model, labels, are_shifted, mask = found
        require(model.base_model is stack or not tokens_are_watched(model.base_model), _OUTPUT_IS_WATCHED)
        return _index_all_that_is_read(labels, are_shifted, -100, mask)

    def _run_if_it_pays(self, stack: Any, live: LiveTokens, verdict: _Verdict, weights: Any, *call: Any) -> Any:
        """The output of a packed pass in a tuple, or None once the reason for a padded one has been counted."""
        wanted = live.for_layers if verdict.heed_mask else live.for_causal_mixers
        if wanted is None:
            if live.for_layers:
                self.count_fallback(PADDING, "a stock module in a layer reads the padding on the left")
            return None
        selection: Selection | None
        start = packed.Conditions(weights[0].device) if verdict.has_dropout else None
        # Under DDP a weight behind a reentrant checkpoint cannot be given a second gradient.
        is_final = verdict.is_sharded or (dist.is_initialized() and getattr(stack, "gradient_checkpointing", False))
        if live.is_all_that_is_read:
            selection, reason = wanted, None
        elif verdict.is_sharded and not torch.is_grad_enabled():  # an evaluation may be followed by a prediction
            selection, reason = None, "it is sharded, and takes no gradient"
        else:
            selection, reason = self.chooser.choose(wanted, start, is_final)
        if reason:
            self.count_fallback(PADDING, reason)
        if selection is None:
            return None
        holds_masked = selection is not live.for_layers or live.holds_masked
        packing = packed.Packing(selection, live.real, holds_masked, live.is_all_that_is_read)
        if any(verdict.mixers) and verdict.heed_mask:
            is_trailing = live.for_causal_mixers is not None and live.for_causal_mixers.count == selection.count
            packing.mask = None if is_trailing else self.mask.find(*call)
            packing.rows = selection.rows(packing.shape[1]) if verdict.take_packed else None
        try:
            return (self._run_packed(stack, packing, verdict, weights, *call),)
        except packed.PaddingNeededError as need:
            if verdict.is_sharded:  # whose other ranks would not start again
                raise RuntimeError(f"{need}: patch a sharded model with skip_padding=False") from None
            self.reads_padding = True
            self.count_fallback(PADDING, str(need))
            if start:
                start.rewind()
            return None

    def _run_packed(self, stack: Any, packing: Any, verdict: _Verdict, weights: Any, args: Any, kwargs: Any) -> Any:
        layers, habits, view = stack._modules[self.layers], self.chooser.habits, Disguised(stack, {})
        vars(view)[self.layers] = [
            packed.PackedLayer(m, at, packing, verdict.mixers[at]) for at, m in enumerate(layers)
        ]
        for place, (name, norm) in enumerate(_norms_of(stack).items(), len(layers)):
            vars(view)[name] = packed.PackedNorm(norm, place, packing)
        if has_deepstack(stack):
            vars(view)[DEEPSTACK] = functools.partial(add_features, stack, packing)

        def finished(field: Any) -> Any:
            if not packing.continues(field):
                return packed.unpacked(field)
            if packing.leaves_zeros:
                return packing.unpack(field.packed)
            replay = ready(Replay, field.packed)
            replay.on_computed = functools.partial(self.count_tokens, PADDING, skipped=-packing.selection.skipped)
            return partial_hidden(replay, field.packed)

        def ready(kind: type[Replay], y: Tensor) -> Any:
            replay = kind(packing, verdict.blueprint, weights, y, verdict.is_exact)
            replay.on_read = functools.partial(self._note_reading, habits, verdict.has_dropout)
            replay.may_be_read_late = habits.may_read_late
            if verdict.blueprint and y.requires_grad:
                if kind not in verdict.reached:
                    verdict.reached[kind] = reached_weights(y, packing.first, weights)
                replay.reached = verdict.reached[kind]
            return replay

        def padded(routers: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
            if packing.leaves_zeros:
                return tuple(map(packing.unpack_rows, routers))
            if packing.reason or not are_by_token(routers, packing):
                self.has_odd_routers = not packing.reason
                packing.give_up(_ODD_ROUTERS)  # which returns only if no token was left out
                return tuple(packing.unpack(x) if x.shape[:-1] == (1, packing.shape.numel()) else x for x in routers)
            replay = ready(RouterReplay, whole := side_by_side(routers, 1, packing.selection.length))
            replay.recorders = verdict.recorders = verdict.recorders or recorders_in(layers)
            replay.on_reading, replay.may_be_read_late = habits.note_reading, self._note_held_routers
            return partial_routers(replay, whole, routers)

        output = _map_fields(finished, CompactMasking.__call__(self, view, *args, **kwargs))
        if packing.steps and (routers := getattr(output, ROUTER_LOGITS, None)):
            output[ROUTER_LOGITS] = padded(routers)
        stores, packing.stores, packing.first, packing.addends = packing.stores, [], None, []  # which hold the graph
        packing.loans, packing.stacks_loans = {}, None
        for store in stores:
            store()
        if packing.reason:
            self.reads_padding |= packing.reason == packed.READS_PADDING
            self.count_fallback(PADDING, packing.reason)
        elif packing.skips:
            self.count_served(PADDING)
            self.count_tokens(PADDING, skipped=packing.selection.skipped)
        return output

    def _note_reading(self, habits: Habits, has_dropout: bool) -> None:
        habits.note_reading()
        now = context.current()
        is_by_the_forward = now.live_tokens is not None and now.head_pass is not None  # which then always will
        self.reads_padding |= is_by_the_forward and not has_dropout

    def _note_held_routers(self) -> bool:
        """Experts' loads are logged every so many steps, so no number of steps shows that they will go unread."""
        self.holds_routers = True
        return True

    def _can_replay_routers(self, stack: Any, kwargs: Any) -> bool:
        is_named = kwargs.get("return_dict", stack.config.return_dict) is not False
        return is_named and can_record(stack, ROUTER_LOGITS) and not self.has_odd_routers

    def _judge(self, stack: Any, live: LiveTokens, args: Any, kwargs: Any) -> tuple[_Verdict, Any]:
        """The verdict, and the modules' weights."""
        layers, now = stack._modules[self.layers], context.current()
        require(now.shard is None, "the sequence is shared among ranks")
        require(now.head_pass is not None or live.is_all_that_is_read, "its logits are built in the forward pass")
        require(not self.reads_padding, "its forward reads the hidden states")
        replays_routers = False
        for output in self.outputs:
            is_wanted = output.find(args, kwargs)
            is_wanted = getattr(stack.config, output.name, None) if is_wanted is None else is_wanted
            if is_wanted is not None and is_wanted is not False:
                is_recorded = output.name == OUTPUT_ROUTER_LOGITS and (
                    live.is_all_that_is_read or self._can_replay_routers(stack, kwargs)
                )
                require(is_recorded, f"it was given `{output.name}`")
                replays_routers = not live.is_all_that_is_read
        require(not (replays_routers and self.holds_routers and torch.is_grad_enabled()), _HELD_ROUTERS)
        for other in self.others:
            if isinstance(other.find(args, kwargs), Tensor):
                is_known = other.name == per_layer.INPUTS and per_layer.is_known(type(stack), "forward")
                require(is_known or (other.name == PLACES and has_deepstack(stack)), f"it was given `{other.name}`")
        for name in LOANS, RETURNS_LOANS:
            require(kwargs.get(name) is None or kwargs[name] is False, f"it was given `{name}`")

        modules = [*layers, *_norms_of(stack).values()] if type(layers) is nn.ModuleList and len(layers) else []
        seen: Any = modules and describe(modules)
        require(seen, _REPLACED)
        verdict = next((known for known in self.verdicts if known.description.is_of(seen) and known.code.holds()), None)
        if verdict is None:
            verdict = _Verdict(modules, len(layers), seen[1])
            self.verdicts = [verdict, *self.verdicts][:_MOST_STATES]
        refuse(verdict.refusal)
        require(not (replays_routers and verdict.is_sharded) or takes_only_loss(any_looks), _SHARDED_ROUTERS)
        require(not _output_is_watched(stack, layers), _OUTPUT_IS_WATCHED)

        attention = None
        for layer in map(without_wrappers, layers):
            spec: Any = spec_of(layer)
            refuse(spec.evidence.change(layer))
            attention = child(layer, spec.attention.module) if spec.attention else attention
        checkpoints = getattr(stack, "gradient_checkpointing", False)
        require(not checkpoints or hasattr(layer, "gradient_checkpointing"), "the stack checkpoints its layers itself")
        is_theirs = verdict.is_exact or all(map(is_stock, chosen_functions(stack.config)))
        require(is_theirs, "its attention or its experts run a function from outside transformers")
        if any(verdict.mixers):  # which write to a cache at once, so that the stack could not start again
            given = (value for value in (*args, *kwargs.values()) if hasattr(value, "get_seq_length"))
            require(next(given, None) is None, "it was given a cache")
            require(type(self.mask.find(args, kwargs)) is not dict, "a stock module in a layer needs the padded batch")
            require(not self.mask.find(args, kwargs).requires_grad, "its mask requires a gradient")
        if attention is not None:  # other libraries' sequence parallelism needs equal lengths on all ranks
            dispatcher: Any = getattr(patch_of(attention).plan.fusion, "dispatcher", None)  # type: ignore[union-attr]
            require(dispatcher, "its attention is no longer fused")
            dispatcher.require_implementation(attention.config._attn_implementation)
        return verdict, seen[1]


def _is_norm(module: Any) -> bool:
    """Whether it still computes the norm that it was found to, or is PEFT's wrapper round copies that all do."""
    if type(module).__name__ == "ModulesToSaveWrapper" and is_stock(type(module)):
        return all(map(_is_norm, (module.original_module, *module.modules_to_save.values())))
    patch = patch_of(module)
    return bool(patch and isinstance(patch.plan.fusion, FusedNorm) and not patch.plan.fusion.change(module))


def _norms_of(stack: nn.Module) -> dict[str, nn.Module]:
    return {name: module for name, module in stack.named_children() if _is_norm(module)}


def _map_fields(function: Any, output: Any) -> Any:
    """Applies it to the hidden states in a stack's output."""
    if isinstance(output, dict):
        for name in [name for name, field in output.items() if isinstance(field, (packed.Padded, tuple, list, dict))]:
            output[name] = _map_fields(function, output[name])
    elif type(output) in (tuple, list):
        return type(output)(_map_fields(function, field) for field in output)
    return function(output) if isinstance(output, packed.Padded) else output


def _find_layers(model: nn.Module, plans: Mapping[nn.Module, Plan]) -> tuple[nn.Module, str]:
    """The stack, and its name for the list of layers."""
    base = getattr(model, "base_model", model)
    # A vision tower runs before the layers, on pixels alone.
    towers = set(base.modules()) - set(language_model_of(base).modules())
    modules = [module for module in model.modules() if module not in towers]
    mixers = {m for m in modules if "attention" in plans[m].findings or isinstance(m, (nn.Conv1d, nn.RNNBase))}
    for stack in modules:
        for name, layers in stack.named_children() if isinstance(plans[stack].fusion, CompactMasking) else ():
            if type(layers) is nn.ModuleList and len(layers) and all(plans[layer].spec for layer in layers.children()):
                require(mixers <= set(layers.modules()), "a module outside its layers may read the padding")
                return stack, name
    makes_masks = any(isinstance(plans[stack].fusion, CompactMasking) for stack in model.modules())
    raise Unsupported("not every layer is recognised" if makes_masks else "fusedlm does not make its masks")


def _is_causal(model: nn.Module, plans: Mapping[nn.Module, Plan]) -> bool:
    """Whether it has a stack that could skip padding."""
    try:
        stack, name = _find_layers(model, plans)
    except Unsupported:
        return False
    specs: list[Any] = [plans[layer].spec for layer in stack.get_submodule(name).children()]
    return all(spec.attention.causal for spec in specs if spec.attention)


def plan_padding(plans: Mapping[nn.Module, Plan], switches: Switches) -> None:
    """Adds to the plans of the language models and their stacks. A causal stack with no head may be an embedder."""
    outermost = next((model for model in plans if isinstance(model, PreTrainedModel)), None)
    for model, plan in plans.items():
        is_bare = model is outermost and type(plan.fusion) is CompactMasking and language_model_of(model) is model
        if isinstance(plan.fusion, FusedLoss) or (is_bare and _is_causal(model, plans)):
            try:
                require(switches.skip_padding, SWITCHED_OFF)
                stack, name = _find_layers(model, plans)
            except Unsupported as refusal:
                plan.findings[PADDING] = refusal.args[0]
                continue
            plans[stack].findings[PADDING] = None
            plans[stack].fusion = PackingStack(**plans[stack].fusion.recipe | {"layers": name})  # type: ignore[union-attr]
        elif PLAIN_LOSS in plan.findings and _is_causal(model, plans):
            plan.findings[PADDING] = "its loss is not fused" if switches.skip_padding else SWITCHED_OFF

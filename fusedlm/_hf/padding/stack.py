"""Decides, at each call, whether a stack's layers may skip a padded batch's unwanted tokens.

The stack's own forward runs on the padded batch, so embeddings, positions and masks are what they always were. It is
shown stand-ins for its layers, which pack their arguments. Its result computes the skipped positions if it is read.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from fusedlm._fallback import Unsupported
from fusedlm._hf.head.loss import FusedLoss
from fusedlm._hf.head.passes import current_pass
from fusedlm._hf.hooks import ALL_HOOKED, GLOBAL_HOOKS, any_looks, tokens_are_watched
from fusedlm._hf.layers.layouts import child, layout_of
from fusedlm._hf.layers.snapshots import Blueprint, Description, describe
from fusedlm._hf.layers.transcript import MASK
from fusedlm._hf.leaves.norms import FusedNorm
from fusedlm._hf.live_tokens import LiveTokens, Selection, current_live_tokens
from fusedlm._hf.masks.stack import CompactMasking
from fusedlm._hf.padding.habits import Chooser, Habits, has_dropout
from fusedlm._hf.padding.packing import (
    READS_PADDING,
    Conditions,
    PackedLayer,
    PackedNorm,
    Packing,
    Padded,
    PaddingNeededError,
    unpacked,
    without_wrappers,
)
from fusedlm._hf.padding.replay import Replay, partial_hidden, reached_weights
from fusedlm._hf.parallel.shard import current_shard
from fusedlm._hf.patch import SWITCHED_OFF, Plan, patch_of
from fusedlm._hf.rebind import Argument, positional_names
from fusedlm._hf.recognise.code import Code, is_stock
from fusedlm._hf.recognise.evidence import Path, changed_setting, code_of, inherits
from fusedlm._hf.recognise.mixing import require_tokenwise
from fusedlm._hf.recognise.probe import Disguised
from fusedlm._hf.switches import Switches

PADDING = "skip_padding"

_HOOKED = "a layer or a module in it has hooks"
_REPLACED = "a layer or a module in it has been wrapped or replaced"
_OF_TEXT = {"input_ids", "inputs_embeds", MASK, "position_ids", "token_type_ids", "cache_position"}
_MOST_STATES = 4  # such as training and evaluation, with an adapter and without


def _output_is_watched(stack: nn.Module, layers: nn.Module) -> bool:
    """Whether a hook may read what the layers leave at skipped positions. Those on embeddings come too early."""
    return any_looks(stack._forward_hooks) or any(
        (any_looks(part._forward_hooks) or any_looks(part._forward_pre_hooks))
        and not any(isinstance(module, nn.Embedding) for module in part.modules())
        for part in stack.children()
        if part is not layers
    )


def _hook_obstacle(module: nn.Module) -> str | None:
    """Whether other code would see the packed shapes."""
    if tokens_are_watched(module):
        return _HOOKED
    return None if vars(module).get("_compiled_call_impl") is None else "a layer or a module in it is compiled"


def _layer_obstacle(layer: nn.Module) -> str | None:
    layout = layout_of(layer)
    if layout is None:
        return _REPLACED
    found: dict[Path, Any] = {}
    for part in layout.parts:
        module = found[part.path] = found[part.path[:-1]]._modules.get(part.path[-1]) if part.path else layer
        if module is None or not (part.features or inherits(type(module), part.kind, "forward")):
            return _REPLACED
        if part.features:
            try:
                require_tokenwise(module)
            except Unsupported as refusal:
                return str(refusal)
        elif reason := changed_setting(module, part.settings):
            return reason
    return None


class _Verdict:
    """On the layers and the stack's norms in one state. The GPU may be idle meanwhile, so a state is judged once."""

    def __init__(self, modules: list[Any], layers: int, weights: tuple[Tensor, ...]) -> None:
        self.description, parts = Description(modules), [part for module in modules for part in module.modules()]
        self.code: Code = code_of(*dict.fromkeys(map(type, parts)))
        reasons = [*map(_hook_obstacle, parts), *map(_layer_obstacle, map(without_wrappers, modules[:layers]))]
        self.obstacle = ALL_HOOKED if any(GLOBAL_HOOKS) else next(filter(None, reasons), None)
        is_sharded = any(getattr(part, "_is_fsdp_managed_module", False) for part in parts)
        self.is_sharded = is_sharded or any(hasattr(weight, "ds_id") for weight in weights)
        self.blueprint = None if self.obstacle or self.is_sharded else Blueprint(modules, weights)
        self.has_dropout = any(map(has_dropout, parts))
        self.reached: list[int] | None = None  # as in Replay


Judgement = tuple[_Verdict, Any] | str  # the verdict and the modules' weights, or why the padding must be computed


class PackingStack(CompactMasking):
    """The forward of a stack whose layers, in its child `layers`, all have a layout."""

    def bind(self, layers: str, **masking: Any) -> None:  # type: ignore[override]
        CompactMasking.bind(self, **masking)
        forward = masking["module_class"].forward
        self.layers, self.expects_padding, self.reads_padding = layers, False, False
        self.mask, self.output_hidden_states = Argument(forward, MASK), Argument(forward, "output_hidden_states")
        self.others = [Argument(forward, name) for name in positional_names(forward) if name not in _OF_TEXT]
        self.verdicts: list[_Verdict] = []
        self.chooser = Chooser()

    def __call__(self, stack: Any, /, *args: Any, **kwargs: Any) -> Any:
        survey, mask = current_live_tokens(), self.mask.find(args, kwargs)
        if survey is None or not survey.is_of_mask(mask):
            return CompactMasking.__call__(self, stack, *args, **kwargs)

        # Waiting for the survey and checking every module both take time, and either may make the other needless.
        # The last batch decides the order: if it had padding, the modules are checked while the survey arrives.
        found = self._judge(stack, args, kwargs) if self.expects_padding or survey.for_layers else ""
        self.expects_padding = survey.for_layers is not None
        if (lazy_pass := current_pass()) is not None:
            lazy_pass.on_reading = self.chooser.habits.note_reading
        output = self._run_if_it_pays(stack, survey, found, args, kwargs) if survey.for_layers else None
        return CompactMasking.__call__(self, stack, *args, **kwargs) if output is None else output

    def _run_if_it_pays(
        self, stack: Any, survey: LiveTokens, found: Judgement, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        """The output of a packed pass, or None once the reason for a padded one has been counted."""
        if isinstance(found, str):
            self.count_fallback(PADDING, found)
            return None
        assert survey.for_layers is not None
        verdict, weights = found
        start = Conditions(weights[0].device) if verdict.has_dropout else None
        # Under DDP a weight behind a reentrant checkpoint cannot be given a second gradient.
        is_final = verdict.is_sharded or (dist.is_initialized() and getattr(stack, "gradient_checkpointing", False))
        selection, reason = self.chooser.choose(survey.for_layers, start, is_final)
        if verdict.is_sharded and not torch.is_grad_enabled():  # an evaluation may be followed by a prediction
            selection, reason = None, "it is sharded, and takes no gradient"
        if reason:
            self.count_fallback(PADDING, reason)
        if selection is None:
            return None
        try:
            return self._run_packed(stack, survey, selection, verdict, weights, args, kwargs)
        except PaddingNeededError as need:
            if verdict.is_sharded:  # whose other ranks would not start again
                raise RuntimeError(f"{need}: patch a sharded model with skip_padding=False") from None
            self.reads_padding = True
            self.count_fallback(PADDING, str(need))
            if start:
                start.rewind()
            return None

    def _run_packed(
        self,
        stack: Any,
        survey: LiveTokens,
        selection: Selection,
        verdict: _Verdict,
        weights: tuple[Tensor, ...],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> Any:
        shape, layers = self.mask.find(args, kwargs).shape, stack._modules[self.layers]
        habits = self.chooser.habits
        packing = Packing(selection, shape, selection is not survey.for_layers or survey.holds_masked)
        view = Disguised(stack, {})
        vars(view)[self.layers] = [PackedLayer(layer, place, packing) for place, layer in enumerate(layers)]
        for place, (name, norm) in enumerate(_norms_of(stack).items(), len(layers)):
            vars(view)[name] = PackedNorm(norm, place, packing)

        def finished(field: Any) -> Any:
            if not packing.continues(field):
                return unpacked(field)
            replay = Replay(packing, verdict.blueprint, weights, field.packed)
            replay.on_read = functools.partial(self._note_reading, habits, verdict.has_dropout)
            replay.may_be_read_late = habits.may_read_late
            if verdict.blueprint and field.packed.requires_grad:
                if verdict.reached is None:
                    verdict.reached = reached_weights(field.packed, packing.first, weights)
                replay.reached = verdict.reached
            return partial_hidden(replay, field.packed)

        output = _map_fields(finished, CompactMasking.__call__(self, view, *args, **kwargs))
        stores, packing.stores, packing.first = packing.stores, [], None  # which hold the graph
        for store in stores:
            store()
        if packing.reason:
            self.reads_padding |= packing.reason == READS_PADDING
            self.count_fallback(PADDING, packing.reason)
        return output

    def _note_reading(self, habits: Habits, has_dropout: bool) -> None:
        habits.note_reading()
        is_by_the_forward = current_live_tokens() is not None and current_pass() is not None  # which then always will
        self.reads_padding |= is_by_the_forward and not has_dropout

    def _judge(self, stack: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Judgement:
        layers = stack._modules[self.layers]
        if reason := self._call_obstacle(stack, args, kwargs):
            return reason
        modules = [*layers, *_norms_of(stack).values()] if type(layers) is nn.ModuleList and len(layers) else None
        seen = modules and describe(modules)
        if not modules or not seen:
            return _REPLACED
        verdict = next((known for known in self.verdicts if known.description.is_of(seen) and known.code.holds()), None)
        if verdict is None:
            verdict = _Verdict(modules, len(layers), seen[1])
            self.verdicts = [verdict, *self.verdicts][:_MOST_STATES]
        if verdict.obstacle:
            return verdict.obstacle
        if _output_is_watched(stack, layers):
            return "the stack or a module after its layers has hooks"
        for layer in map(without_wrappers, layers):
            layout: Any = layout_of(layer)
            if reason := layout.evidence.change(layer):
                return reason
        if getattr(stack, "gradient_checkpointing", False) and not hasattr(layer, "gradient_checkpointing"):
            return "the stack checkpoints its layers itself"
        return _function_obstacle(child(layer, layout.core.path)) or (verdict, seen[1])

    def _call_obstacle(self, stack: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str | None:
        if current_shard() is not None:
            return "the sequence is shared among ranks"
        if current_pass() is None:
            return "its logits are built in the forward pass"
        if self.reads_padding:
            return "its forward reads the hidden states"
        wants_hidden_states = self.output_hidden_states.find(args, kwargs)
        if wants_hidden_states is None:
            wants_hidden_states = getattr(stack.config, "output_hidden_states", None)
        if wants_hidden_states is not None and wants_hidden_states is not False:
            return "it was given `output_hidden_states`"
        given = (other.name for other in self.others if isinstance(other.find(args, kwargs), Tensor))
        return next((f"it was given `{name}`" for name in given), None)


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
        for name in [name for name, field in output.items() if isinstance(field, (Padded, tuple, list, dict))]:
            output[name] = _map_fields(function, output[name])
    elif type(output) in (tuple, list):
        return type(output)(_map_fields(function, field) for field in output)
    return function(output) if isinstance(output, Padded) else output


def _function_obstacle(attention: Any) -> str | None:
    """Other libraries' sequence parallelism replaces the attention function, and needs equal lengths on all ranks."""
    dispatcher = getattr(patch_of(attention).plan.fusion, "dispatcher", None)  # type: ignore[union-attr]
    if dispatcher is None:
        return "its attention is no longer fused"
    return dispatcher.implementation_obstacle(attention.config._attn_implementation)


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

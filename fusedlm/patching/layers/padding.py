"""Decides, at each call, whether a stack's layers may skip a padded batch's unwanted tokens.

The stack's own forward runs on the padded batch, so embeddings, positions and masks are what they always were. It is
shown stand-ins for its layers, which pack their arguments.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from torch import nn
from transformers import DynamicCache

from fusedlm.patching.head.loss import FusedLoss
from fusedlm.patching.layers.layouts import child, layout_of
from fusedlm.patching.layers.packing import PackedLayer, Packing, without_wrappers
from fusedlm.patching.layers.transcript import MASK, Path
from fusedlm.patching.masks.stack import CompactMasking
from fusedlm.patching.parallel.shard import current_shard
from fusedlm.patching.patch import ALL_HOOKED, GLOBAL_HOOKS, RECORD, SWITCHED_OFF, Plan, has_foreign_forward, patch_of
from fusedlm.patching.rebind import Argument
from fusedlm.patching.survey import current_survey
from fusedlm.patching.switches import Switches
from fusedlm.patching.views import Disguised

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
_HOOKED = "a layer or a module in it has hooks"
_REPLACED = "a layer or a module in it has been wrapped or replaced"


def _any_looks(hooks: Mapping[int, Any]) -> bool:
    return not all(str(getattr(hook, "__module__", "")).startswith(_INDIFFERENT) for hook in hooks.values())


def _output_is_watched(stack: nn.Module, layers: nn.Module) -> bool:
    """Whether a hook may read what the layers leave at skipped positions. Those on embeddings come too early."""
    return _any_looks(stack._forward_hooks) or any(
        (_any_looks(part._forward_hooks) or _any_looks(part._forward_pre_hooks))
        and not any(isinstance(module, nn.Embedding) for module in part.modules())
        for part in stack.children()
        if part is not layers
    )


def _hook_obstacle(root: nn.Module) -> str | None:
    """Whether other code would see the packed shapes. The GPU may be idle meanwhile, so this has to be quick."""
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
        before, after = state["_forward_pre_hooks"], state["_forward_hooks"]
        if (before and _any_looks(before)) or (after and _any_looks(after)):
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

        # Waiting for the survey and checking every module both take time, and either may make the other needless.
        # The last batch decides the order: if it had padding, the modules are checked while the survey arrives.
        reason = None
        if self.expects_padding or survey.for_layers:
            reason = self._obstacle(stack, self.output_hidden_states.find(args, kwargs))
        if reason or not survey.for_layers:
            output = CompactMasking.__call__(self, stack, *args, **kwargs)
            reasons = {reason} if reason and survey.for_layers else set()
        else:
            packing = Packing(survey.for_layers, mask.shape, survey.holds_masked)
            output, reasons = (
                CompactMasking.__call__(self, self._view(stack, packing), *args, **kwargs),
                packing.reasons,
            )
        self.expects_padding = survey.for_layers is not None
        for reason in reasons:
            self.count_fallback(PADDING, reason)
        return output

    def _view(self, stack: Any, packing: Packing) -> Disguised:
        """The stack, with stand-ins for its layers."""
        layers = stack._modules[self.layers]
        view, scratch = Disguised(stack, {}), DynamicCache()  # for packed keys and values
        ends = len(layers), getattr(stack.config, "num_hidden_layers", None)  # some stacks stop at the second
        vars(view)[self.layers] = [
            PackedLayer(layer, packing, scratch, number in ends) for number, layer in enumerate(layers, 1)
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
        if reason := _hook_obstacle(layers) if type(layers) is nn.ModuleList and len(layers) else _REPLACED:
            return reason
        if _output_is_watched(stack, layers):
            return "the stack or a module after its layers has hooks"
        for layer in map(without_wrappers, layers):
            if reason := _layer_obstacle(layer):
                return reason
        if getattr(stack, "gradient_checkpointing", False) and not hasattr(layer, "gradient_checkpointing"):
            return "the stack checkpoints its layers itself"
        return _function_obstacle(child(layer, layout_of(layer).core.path))  # type: ignore[union-attr]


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

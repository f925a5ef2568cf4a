"""Patching one model. Every module is planned before any is touched, so a failure leaves the model as it was."""

import contextlib
import sys
import weakref
from typing import Any, TypeVar

from torch import nn
from transformers import PreTrainedModel

from fusedlm._compat import trl
from fusedlm._fallback import Unsupported, require
from fusedlm._hf.documents.guards import plan_documents
from fusedlm._hf.experts.holder import plan_holders
from fusedlm._hf.experts.leaf import plan_experts
from fusedlm._hf.generate.loop import plan_generation
from fusedlm._hf.head.loss import FusedHead, plan_loss, plan_tying
from fusedlm._hf.head.trl import Comparison, distil_for_trl, serve_trl
from fusedlm._hf.layers.axial import plan_axial_layers
from fusedlm._hf.layers.decoder import FusedLayer, layers_in, plan_layer
from fusedlm._hf.layers.encoder import plan_encoder_layer, plan_encoders
from fusedlm._hf.layers.fp8 import FP8, NOT_WHOLE, require_fp8
from fusedlm._hf.layers.towers import plan_towers
from fusedlm._hf.leaves.activations import FusedGate, plan_gelu, plan_mlp
from fusedlm._hf.leaves.attention import plan_attention
from fusedlm._hf.leaves.axial_rope import plan_axial_attention
from fusedlm._hf.leaves.delta_net import plan_delta_net
from fusedlm._hf.leaves.fp8 import plan_fp8_linear
from fusedlm._hf.leaves.norms import plan_norm
from fusedlm._hf.leaves.rope_tables import plan_rope_tables
from fusedlm._hf.leaves.vision_attention import plan_vision_attention
from fusedlm._hf.masks.stack import generation_attributes, masking_of
from fusedlm._hf.padding.stack import plan_padding
from fusedlm._hf.parallel.guards import plan_guards, require_parallel
from fusedlm._hf.patch import SWITCHED_OFF, Patch, Plan, has_foreign_forward, patch_of
from fusedlm._hf.recognise.probe import probing
from fusedlm._hf.switches import FUSED_LOSS, PLAIN_LOSS, Switches
from fusedlm._hf.versions import check_transformers_version
from fusedlm._hf.vision import plan_positions
from fusedlm._ops.group import UlyssesError, request_size
from fusedlm._ops.torch_library import require_module

Model = TypeVar("Model", bound=nn.Module)
Plans = dict[nn.Module, Plan]

_followers = weakref.WeakKeyDictionary[nn.Module, Switches]()  # reference models that were patched as their policies

# Of single modules. The first answer counts.
_PLANNERS = (
    plan_fp8_linear,
    plan_loss,
    plan_delta_net,
    plan_vision_attention,
    plan_axial_attention,
    plan_attention,
    plan_norm,
    plan_experts,
    plan_mlp,
    plan_gelu,
    plan_rope_tables,
)


@probing()
def plan_model(model: nn.Module, switches: Switches) -> Plans:
    """A plan for every module, empty for most. Changes nothing."""
    plans: Plans = {}
    for module in model.modules():
        if module not in plans:
            plan = plans[module] = _plan_leaf(module, switches)
            if isinstance(plan.fusion, FusedGate) and plan.fusion.child:  # whose activation is never called
                plans[module.get_submodule(plan.fusion.child)] = Plan()

    # The steps below build on those before them: layers on their leaves, and padding and generation on layers.
    if any(plan.fuses("attention") for plan in plans.values()):
        _add_masking(plans, switches)
    layers = layers_in(plans)
    for module, plan in plans.items():
        plan.encloses_patches = isinstance(module, PreTrainedModel)
        if not (plan.fusion or plan.findings or plan.encloses_patches):
            found = plan_encoder_layer(module, plans, switches)
            plans[module] = found or (plan_layer(module, plans, switches) if module in layers else plan)
    plan_holders(plans)
    plan_towers(plans, switches)
    plan_axial_layers(plans)
    plan_positions(plans, switches)
    plan_encoders(plans, switches)
    plan_padding(plans, switches)
    plan_tying(plans)
    plan_generation(plans, switches)
    plan_documents(plans)
    plan_guards(plans, switches.ulysses_sp_size)
    if switches.fp8:
        _plan_fp8(model, plans, layers)
    for module, plan in plans.items():
        if plan.fusion:
            plan.fusion.witness(module)
    return plans


def _plan_fp8(model: nn.Module, plans: Plans, layers: set[nn.Module]) -> None:
    """Each call chooses its own Linears. This tells the report which layers can have any."""
    for device in {parameter.device for parameter in model.parameters()}:
        require_fp8(device)
    whole = {module for module, plan in plans.items() if isinstance(plan.fusion, FusedLayer)}
    for module in whole | layers or [model]:
        has_halves = module in whole and None in plans[module].findings.values()
        plans[module].findings[FP8] = None if has_halves else NOT_WHOLE


def _is_global(module: nn.Module) -> bool:
    """As the `gelu` of `transformers.activations` is, which XLM holds as a child."""
    home = type(module).__module__
    return home.startswith("transformers.") and any(value is module for value in vars(sys.modules[home]).values())


def _plan_leaf(module: nn.Module, switches: Switches) -> Plan:
    plan = next(filter(None, (planner(module, switches) for planner in _PLANNERS)), Plan())
    try:
        if plan.fusion:
            require(not has_foreign_forward(module), "other code has replaced its forward")
            require(not _is_global(module), "it is a global of its package, which other models call too")
            plan.fusion.witness(module)
            replaced = plan.fusion.evidence and plan.fusion.evidence.code.replaced
            require(not replaced, f"other code has replaced {replaced}")
    except Unsupported as refusal:
        return Plan(None, {operation: earlier or refusal.args[0] for operation, earlier in plan.findings.items()})
    return plan


def _add_masking(plans: Plans, switches: Switches) -> None:
    """Has the modules that make masks make compact ones, and `generate` too if no attention would fill them in."""
    makers = {
        module: masking
        for module, plan in plans.items()
        if set(plan.findings) <= {FUSED_LOSS, PLAIN_LOSS}
        and not has_foreign_forward(module)
        and (masking := masking_of(module, switches.offload_checkpoints))
    }
    for module, masking in makers.items():
        if isinstance(loss := plans[module].fusion, FusedHead):
            loss.adapter = loss.adapter or masking
        else:
            plans[module].fusion = masking
    if makers and not any(plan.findings.get("attention") for plan in plans.values()):
        for module, plan in plans.items():
            plan.attributes |= generation_attributes(module)


def _can_fuse(plans: Plans) -> bool:
    return any(reason in (None, SWITCHED_OFF) for plan in plans.values() for reason in plan.findings.values())


def plan_checked(model: nn.Module, switches: Switches, name: str) -> Plans:
    """For a model that the caller named. Also sets the group that `ulysses_sp_size` asks for."""
    plans = plan_model(model, switches)
    if switches.ulysses_sp_size > 1:
        require_parallel(model, plans, switches.ulysses_sp_size)  # first, so that no rank waits for another
        request_size(switches.ulysses_sp_size)
    if not _can_fuse(plans):
        findings = {(type(module).__name__, why) for module, plan in plans.items() for why in plan.findings.values()}
        details = "".join(f"\n  {kind}: {reason}" for kind, reason in sorted(findings))
        raise NotImplementedError(f"fusedlm found nothing to fuse in {name}{details}")
    return plans


def plan_unnamed(model: nn.Module, switches: Switches) -> Plans:
    """For a model that the caller did not name. No plans if `patch_model` has patched it, or it has nothing to fuse."""
    if any(patch and patch.monkey_type is None and patch.plan.findings for patch in map(patch_of, model.modules())):
        return {}
    plans = plan_model(model, switches)
    if switches.ulysses_sp_size == 1:
        return plans if _can_fuse(plans) else {}
    with contextlib.suppress(UlyssesError):  # it says so when it is called as sequence-parallel
        require_parallel(model, plans, switches.ulysses_sp_size)  # now, before anything flattens its weights
    return plans


def apply_plans(plans: Plans, monkey_type: str | None = None) -> None:
    """`monkey_type` marks the patches for `remove_monkey_patch`. An empty plan undoes a patch."""
    for module, plan in plans.items():
        (patch_of(module) or Patch(module)).apply(plan, monkey_type)
    if any(FUSED_LOSS in plan.findings for plan in plans.values()):
        trl.install(serve_trl, distil_for_trl, Comparison.of, _match_reference)


def _head_of(model: nn.Module) -> Any:
    """The fusion of the language model inside any wrappers."""
    inner = next((module for module in model.modules() if isinstance(module, PreTrainedModel)), model)
    return patch.plan.fusion if (patch := patch_of(inner)) and isinstance(patch.plan.fusion, FusedHead) else None


def _match_reference(policy: nn.Module, reference: nn.Module) -> None:
    """A trainer subtracts their log-probs, which must be equal while their weights are."""
    ours, theirs = _head_of(policy), _head_of(reference)
    if ours and (reference in _followers or not theirs) and _followers.get(reference) != ours.switches:
        apply_plans(plan_unnamed(reference, ours.switches))
        _followers[reference] = ours.switches
    elif not ours and reference in _followers:
        del _followers[unpatch_model(reference)]


def plan_again(model: Model) -> Model:
    """After its modules have changed their classes. Only a language model's head remembers the switches."""
    if (patch := patch_of(model)) and isinstance(patch.plan.fusion, FusedHead):
        apply_plans(plan_model(model, patch.plan.fusion.switches), patch.monkey_type)
    return model


def patch_unnamed(model: nn.Module, switches: Switches, monkey_type: str) -> None:
    check_transformers_version()
    apply_plans(plan_unnamed(model, switches), monkey_type)


def patch_model(model: Model, **switches: Any) -> Model:
    """Fuses this model in place, and no other. Patching again replaces the earlier switches.

    Raises NotImplementedError if no part of it can be fused, and ValueError if `ulysses_sp_size` cannot be met.
    """
    check_transformers_version()
    require_module(model)
    apply_plans(plan_checked(model, Switches.parse(switches), type(model).__name__))
    return model


def unpatch_model(model: Model) -> Model:
    """Returns the model to the stock code, however it was patched."""
    require_module(model)
    apply_plans({module: Plan() for module in model.modules()})
    return model

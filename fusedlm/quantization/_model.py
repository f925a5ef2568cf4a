"""Gives one model its quantisers, takes them away, or turns them into int8. Each is planned before it is done."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from torch import Tensor, nn
from transformers import PreTrainedModel

from fusedlm._compat.transformers import since
from fusedlm._hf.model import Model, patch_model
from fusedlm._hf.monkey import alive
from fusedlm._hf.patch import Patch, Plan, has_foreign_forward, patch_of
from fusedlm._hf.rebind import can_rebind
from fusedlm._hf.versions import check_transformers_version
from fusedlm._ops.torch_library import require_module
from fusedlm.quantization._int8 import Int8Linear, int8_linears
from fusedlm.quantization._quantizer import CalibrationError, Layout, Quantizer, calibrated_sites, listing, quantizers
from fusedlm.quantization._sites import FAMILIES, QuantizedBlock, QuantizedLinear, quantized_forward, unsupported

Quantized = QuantizedLinear | QuantizedBlock


class QdqPatch(Patch):
    """A Patch that keeps its module quantised, whatever patch_model and unpatch_model ask for meanwhile."""

    quantized: Quantized | None  # None on a transformers model, which only guards the forwards inside it
    global_type: str | None  # the model type, if the process-wide add_qdq made this patch
    wanted: Plan  # what would be in force without quantisation

    @classmethod
    def install(cls, module: nn.Module, quantized: Quantized | None, global_type: str | None) -> None:
        patch: Any = patch_of(module) or Patch(module)
        if not isinstance(patch, cls):
            # The same object, because other code may have wrapped it.
            patch.__class__, patch.wanted, patch.global_type = cls, patch.plan, global_type
        patch.quantized = quantized
        patch.apply(patch.wanted, patch.monkey_type)

    def apply(self, plan: Plan, monkey_type: str | None = None) -> None:
        self.wanted = plan
        if self.quantized:
            findings: dict[str, str | None] = {name: why or "it is quantised" for name, why in plan.findings.items()}
            plan = replace(plan, fusion=self.quantized, findings=findings)
        super().apply(replace(plan, encloses_patches=not self.quantized), monkey_type)

    def remove(self) -> None:
        module, wanted = self.__self__, self.wanted
        for name in self.quantized.slots if self.quantized else ():
            delattr(module, name)
        del self.quantized, self.global_type, self.wanted
        self.__class__ = Patch  # type: ignore[assignment]
        self.apply(wanted, self.monkey_type)


def qdq_patches(modules: Iterable[nn.Module]) -> list[QdqPatch]:
    return [patch for patch in map(patch_of, modules) if isinstance(patch, QdqPatch)]


def remove_quantizers(model: nn.Module) -> None:
    for patch in qdq_patches(model.modules()):
        patch.remove()


def check_version() -> None:
    check_transformers_version()
    if not since("5.0"):
        raise NotImplementedError("fusedlm.quantization needs transformers 5, whose encoders it knows the insides of")


def encoders_in(model: nn.Module) -> list[PreTrainedModel]:
    """The transformers models of a supported type in or at `model`, outermost first."""
    return [m for m in model.modules() if isinstance(m, PreTrainedModel) and m.config.model_type in FAMILIES]


def _adapters_in(model: nn.Module) -> set[nn.Module]:
    """PEFT's own layers, which stay in float beside the layer that they adapt, and the layers that it has set aside."""
    adapters: set[nn.Module] = set()
    for module in model.modules():
        if "base_layer" in module._modules:
            adapters |= set(module.modules()) - set(module.get_submodule("base_layer").modules())
        elif "modules_to_save" in module._modules:
            adapters.update(module.get_submodule("original_module").modules())
    return adapters


def _plan_encoder(encoder: PreTrainedModel) -> dict[nn.Module, Quantized]:
    subject = type(encoder).__name__
    if getattr(encoder.config, "is_decoder", False):
        raise NotImplementedError(f"fusedlm quantises encoders, but this {subject} has is_decoder set")
    if int8_linears(encoder):
        raise NotImplementedError(f"this {subject} was converted to int8, and has no float weights left to quantise")
    plans, adapters = {}, _adapters_in(encoder)
    for name, module in encoder.named_modules():
        if module not in adapters and (forward := quantized_forward(module)):
            refusal, stock = f"fusedlm cannot quantise {name} of this {subject}", type(module).forward
            if isinstance(module, nn.Linear) and stock is not nn.Linear.forward:
                raise NotImplementedError(f"{refusal}: it is a {type(module).__name__}, not a plain Linear")
            if not can_rebind(stock):
                raise NotImplementedError(f"{refusal}: its forward has an unknown decorator")
            if has_foreign_forward(module):
                raise NotImplementedError(f"{refusal}: other code has replaced its forward")
            plans[module] = forward

    blocks = [forward.sites for forward in plans.values() if isinstance(forward, QuantizedBlock)]
    layers, sums = sum(sites.attends for sites in blocks), sum(len(sites.branches) for sites in blocks)
    if not layers or sums != 2 * layers:
        raise NotImplementedError(
            f"fusedlm cannot quantise this {subject}: it has {layers} stock attention modules and {sums} stock "
            "residual sums, but each layer must have one and two"
        )
    return plans


def quantize_model(model: nn.Module, global_type: str | None = None) -> None:
    """Adds the quantisers that are missing, uncalibrated."""
    check_version()
    if not (encoders := encoders_in(model)):
        raise unsupported(f"this {type(model).__name__}")
    plans = {module: forward for encoder in encoders for module, forward in _plan_encoder(encoder).items()}

    for name, module in list(model.named_modules()):
        if module in plans:
            _add_quantizers(name, module, plans[module])
        if module in plans or isinstance(module, PreTrainedModel):
            QdqPatch.install(module, plans.get(module), global_type)


def _add_quantizers(name: str, module: Any, forward: Quantized) -> None:
    device = next(module.parameters()).device
    for slot, layout in forward.slots.items():
        rows = None
        if layout is Layout.WEIGHT:
            rows = module.out_features if isinstance(module, nn.Linear) else len(module.bias)
        site = module._modules.get(slot)
        if site is None or (rows and rows != len(site._amax)):  # the vocabulary may have been resized
            site = Quantizer(slot, layout, device, rows).train(module.training)
            module.add_module(slot, site)
        site._name = f"{name}.{slot}"


def convert_to_int8(model: Model) -> Model:
    """Makes a calibrated model run in int8, in place and for good, and returns it fused and in eval mode.

    A Linear is converted if both of its sites are active and no other module shares its weight. Every other site is
    dropped. Raises CalibrationError, and changes nothing, if an active site has no range.
    """
    require_module(model)
    if int8_linears(model):
        if quantizers(model):
            raise NotImplementedError(f"part of this {type(model).__name__} is in int8 already. Convert it all at once")
        return model
    active = set(calibrated_sites(model).values())
    _require_whole(model)
    owners = Counter[Tensor](weight for module in model.modules() for weight in module.parameters(recurse=False))
    buffers = {}
    for name, part in model.named_modules():
        if isinstance(part, nn.Linear) and len(active.intersection(part.children())) == 2 and owners[part.weight] == 1:
            if part.weight.isnan().any():
                raise ValueError(f"the weight of {name} has NaN, which int8 cannot hold")
            buffers[part] = Int8Linear.buffers_for(part)
    if not buffers:
        raise CalibrationError(f"no Linear of this {type(model).__name__} has both its input and its weight quantised")

    remove_quantizers(model)
    for linear, own in buffers.items():
        Int8Linear.become(linear, own)
    return finish_conversion(model)


def _require_whole(part: nn.Module) -> None:
    """A checkpoint holds ranges or int8 weights, so no transformers model may be left with both."""
    inside = set(quantizers(part).values())
    for whole in (patch.__self__ for patch in qdq_patches(alive(PreTrainedModel))):
        sites = quantizers(whole)
        if 0 < len(outside := [name for name, site in sites.items() if site not in inside]) < len(sites):
            raise NotImplementedError(
                f"this {type(part).__name__} is part of a {type(whole).__name__} that also has {listing(outside)}. "
                "Convert the whole model, or first call remove_qdq on the parts that are to stay in float."
            )


def finish_conversion(model: Model) -> Model:
    """Checks the int8 buffers, and fuses the model."""
    for name, linear in int8_linears(model).items():
        linear.adopt(name)
    return patch_model(model.eval())

"""Gives one model its quantisers, and takes them away. Everything is planned before anything is touched."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from torch import nn
from transformers import PreTrainedModel

from fusedlm._hf.patch import Patch, Plan, has_foreign_forward, patch_of
from fusedlm._hf.rebind import can_rebind
from fusedlm._hf.releases.names import since
from fusedlm._hf.versions import check_transformers_version
from fusedlm.quantization import _checkpoint
from fusedlm.quantization._families import FAMILIES, attention_products, sites_in, unsupported
from fusedlm.quantization._int8 import int8_linears
from fusedlm.quantization._quantizer import Layout, Quantizer
from fusedlm.quantization._sites import QuantizedBlock, QuantizedLinear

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
        _checkpoint.hold_saving(patch)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        _checkpoint.hold_saving(self)

    def apply(self, plan: Plan, monkey_type: str | None = None) -> None:
        self.wanted = plan
        if self.quantized:
            findings: dict[str, str | None] = {name: why or "it is quantised" for name, why in plan.findings.items()}
            plan = replace(plan, fusion=self.quantized, findings=findings)
        super().apply(replace(plan, encloses_patches=not self.quantized), monkey_type)

    def remove(self) -> None:
        module, wanted = self.__self__, self.wanted
        for name in self.quantized.slots() if self.quantized else ():
            delattr(module, name)
        del self.quantized, self.global_type, self.wanted
        self.__class__ = Patch  # type: ignore[assignment]
        self.apply(wanted, self.monkey_type)
        _checkpoint.release_saving(self)


def qdq_patches(modules: Iterable[nn.Module]) -> list[QdqPatch]:
    return [patch for patch in map(patch_of, modules) if isinstance(patch, QdqPatch)]


def check_version() -> None:
    check_transformers_version()
    if not since("5.0"):
        raise NotImplementedError("fusedlm.quantization needs transformers 5, whose encoders it knows the insides of")


def encoders_in(model: nn.Module) -> list[PreTrainedModel]:
    """The transformers models of a supported type in or at `model`, outermost first."""
    return [
        part for part in model.modules() if isinstance(part, PreTrainedModel) and part.config.model_type in FAMILIES
    ]


def _plan_module(module: nn.Module) -> Quantized | None:
    if isinstance(module, nn.Linear):
        return QuantizedLinear()
    sites = sites_in(module)
    if sites is None:
        return None
    products = attention_products(module) if sites.attends else (0,) * sites.projects_on_embeddings
    return QuantizedBlock(module_class=type(module), sites=sites, products=products)


def _obstacle(module: nn.Module) -> str | None:
    if isinstance(module, nn.Linear) and type(module).forward is not nn.Linear.forward:
        return f"it is a {type(module).__name__}, not a plain Linear"
    if not can_rebind(type(module).forward):
        return "its forward has an unknown decorator"
    return "other code has replaced its forward" if has_foreign_forward(module) else None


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
        if module not in adapters and (forward := _plan_module(module)):
            if reason := _obstacle(module):
                raise NotImplementedError(f"fusedlm cannot quantise {name} of this {subject}: {reason}")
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
    encoders = encoders_in(model)
    if not encoders:
        raise unsupported(f"this {type(model).__name__}")
    plans = {module: forward for encoder in encoders for module, forward in _plan_encoder(encoder).items()}

    for name, module in list(model.named_modules()):
        if module in plans:
            _add_quantizers(name, module, plans[module])
        if module in plans or isinstance(module, PreTrainedModel):
            QdqPatch.install(module, plans.get(module), global_type)


def _add_quantizers(name: str, module: Any, forward: Quantized) -> None:
    device = next(module.parameters()).device
    for slot, layout in forward.slots().items():
        rows = None
        if layout is Layout.WEIGHT:
            rows = module.out_features if isinstance(module, nn.Linear) else len(module.bias)
        site = module._modules.get(slot)
        if site is None or (rows and rows != len(site._amax)):  # the vocabulary may have been resized
            site = Quantizer(slot, layout, device, rows).train(module.training)
            module.add_module(slot, site)
        site._name = f"{name}.{slot}"

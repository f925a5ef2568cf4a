"""From the simulation to real int8, and from a converted checkpoint to the same."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Mapping
from typing import Any

from torch import Tensor, nn
from transformers import PreTrainedModel

from fusedlm._hf.model import Model, patch_model
from fusedlm._ops.torch_library import require_module
from fusedlm.quantization import _checkpoint
from fusedlm.quantization._int8 import BUFFERS, Int8Linear, int8_linears
from fusedlm.quantization._model import QdqPatch, qdq_patches
from fusedlm.quantization._quantizer import CalibrationError, calibrated_sites, listing, quantizers


def convert_to_int8(model: Model) -> Model:
    """Makes a calibrated model run in int8, in place and for good, and returns it fused and in eval mode.

    A Linear is converted if both of its sites are active and no other module shares its weight. Every other site is
    dropped. Raises CalibrationError, and changes nothing, if an active site has no range.
    """
    require_module(model)
    if int8_linears(model):
        if quantizers(model):
            raise NotImplementedError(
                f"part of this {type(model).__name__} is in int8 already. Convert it all at once."
            )
        return model
    active = set(calibrated_sites(model).values())
    _require_whole(model)
    owners: Counter[Tensor] = Counter(
        parameter for module in model.modules() for parameter in module.parameters(recurse=False)
    )
    buffers = {
        linear: Int8Linear.buffers_for(linear, name)
        for name, linear in model.named_modules()
        if isinstance(linear, nn.Linear)
        and len(active.intersection(linear.children())) == 2
        and owners[linear.weight] == 1
    }
    if not buffers:
        raise CalibrationError(f"no Linear of this {type(model).__name__} has both its input and its weight quantised")

    for patch in qdq_patches(model.modules()):
        patch.remove()
    for linear, own in buffers.items():
        Int8Linear.become(linear, own)
    return _finish(model)


def _require_whole(part: nn.Module) -> None:
    """A checkpoint holds ranges or int8 weights, so no transformers model may be left with both."""
    inside = set(quantizers(part).values())
    for patch in _checkpoint.holders():
        if isinstance(patch, QdqPatch) and isinstance(whole := patch._module and patch._module(), PreTrainedModel):
            sites = quantizers(whole)
            outside = [name for name, site in sites.items() if site not in inside]
            if 0 < len(outside) < len(sites):
                raise NotImplementedError(
                    f"this {type(part).__name__} is part of a {type(whole).__name__} that also has {listing(outside)}. "
                    "Convert the whole model, or first call remove_qdq on the parts that are to stay in float."
                )


def _finish(model: Model) -> Model:
    """Checks the int8 buffers, and fuses the model."""
    for name, linear in int8_linears(model).items():
        linear.adopt(name)
    _checkpoint.unmark(model)
    return patch_model(model.eval())


def expect_levels(model: PreTrainedModel, names: Collection[str]) -> None:
    """Before the weights of a converted checkpoint are loaded."""
    for patch in qdq_patches(model.modules()):
        patch.remove()
    for name, module in model.named_modules():
        if name.removeprefix(f"{model.base_model_prefix}.") in names and isinstance(module, nn.Linear):
            Int8Linear.become(module, Int8Linear.blank_buffers_for(module))


def adopt_levels(model: PreTrainedModel, report: Mapping[str, Any]) -> None:
    """After they are loaded. Tensors that `report` lists were not."""
    absent = {*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])}
    if lacking := [key for name in int8_linears(model) for buffer in BUFFERS if (key := f"{name}.{buffer}") in absent]:
        raise ValueError(f"the int8 checkpoint lacks {listing(lacking)}, or has them in another shape")
    _finish(model)

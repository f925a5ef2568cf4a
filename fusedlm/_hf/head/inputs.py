"""The operands of one call of a head, which may be packed and may have an adapter, and what is computed from them."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fusedlm._blocks.spec import FLOAT, FP8, Linear, Lora, Weight
from fusedlm._fallback import require
from fusedlm._hf.layers.operands import read_checked
from fusedlm._ops.cross_entropy import Losses, LossOptions, loss_options
from fusedlm._ops.expand import expand
from fusedlm._ops.lm_head import losses_of_head
from fusedlm._ops.torch_library import TORCH

_RANK_ALIGNMENT = 8  # a GPU's fast GEMMs need rows of a multiple of 16 bytes


class Inputs(NamedTuple):
    hidden: Any
    weight: Tensor
    bias: Tensor | None
    packed: Weight | None = None  # how to read `weight`, if that holds codes
    lora: Lora | None = None
    kept: Tensor | None = None  # the mask of the adapter's dropout, in hidden's shape


def read_head(module: nn.Module) -> Linear:
    """Raises Unsupported unless this is the same as calling it. A packed weight's tensors are plain and frozen."""
    linear = read_checked(module)
    weight = linear.weight
    require(not weight.transposed and (weight.format == FLOAT or weight.packing), "the head is in an unusual format")
    if weight.packing:
        require(
            not (weight.format == FP8 and weight.data.requires_grad and torch.is_grad_enabled()),
            "an FP8 weight is not frozen",
        )
        linear = linear._replace(weight=weight._replace(data=weight.data.detach(), scales=weight.scales.detach()))
    return linear


def scales_of(packed: Weight | None) -> list[Tensor]:
    """All of its tensors but the codes."""
    return [] if packed is None else [x for x in (packed.scales, *(packed.packing or ())) if isinstance(x, Tensor)]


def vocab_of(inputs: Inputs) -> int:
    return inputs.packed.packing.outputs if inputs.packed and inputs.packed.packing else inputs.weight.size(0)


def draw_mask(hidden: Tensor, packed: Weight | None, lora: Lora | None) -> Tensor | None:
    """The one that the adapter's own dropout would draw. On a GPU that depends on the dtype that PEFT gives it."""
    if not (lora and lora.dropout):
        return None
    is_uncast = packed and packed.format != FP8 and torch.is_autocast_enabled()
    unread = lora.a.new_empty(hidden.shape, dtype=hidden.dtype if is_uncast else None)
    return torch.native_dropout(unread, lora.dropout, True)[1]


def select_rows(inputs: Inputs, rows: Tensor, index: Tensor | None) -> Inputs:
    """For `rows` of hidden: those at `index`, or all."""
    kept = None if inputs.kept is None else inputs.kept.view(-1, rows.size(1))
    kept = kept if kept is None or index is None else kept.index_select(0, index)
    return Inputs(rows, inputs.weight, inputs.bias, inputs.packed, inputs.lora, kept)


def _floats(inputs: Inputs, dtype: torch.dtype) -> Tensor:
    return expand(inputs.packed._replace(data=inputs.weight), dtype) if inputs.packed else inputs.weight.to(dtype)


def _dropped(inputs: Inputs, x: Tensor) -> Tensor:
    return x if inputs.kept is None else x * inputs.kept.view(x.shape)


def _gain(lora: Lora) -> float:
    return lora.scale / (1 - lora.dropout) if lora.dropout < 1 else 0.0


def _down(inputs: Inputs, lora: Lora, hidden: Tensor) -> Tensor:
    """What the adapter's b multiplies."""
    return F.linear(_dropped(inputs, hidden), lora.a.to(hidden.dtype)) * _gain(lora)


# ---- With the logits, in torch. GEMMs run in `dtype`. ----


def logits_of(inputs: Inputs, dtype: torch.dtype) -> Tensor:
    """Outside autograd."""
    hidden, bias, lora = inputs.hidden.to(dtype), inputs.bias, inputs.lora
    logits = F.linear(hidden, _floats(inputs, dtype), None if bias is None else bias.to(dtype))
    if lora:
        down = _down(inputs, lora, hidden).reshape(-1, len(lora.a))
        logits.view(-1, logits.size(-1)).addmm_(down, lora.b.to(dtype).T)
    return logits


def gradients_of(inputs: Inputs, dtype: torch.dtype, dlogits: Tensor, needs: tuple[bool, ...]) -> list[Tensor | None]:
    """Of hidden, the weight, the bias, and the adapter's a and b. Only those of the three matrices read hidden."""
    rows, lora = dlogits.reshape(-1, dlogits.size(-1)).to(dtype), inputs.lora
    hidden: Any = None if inputs.hidden is None else inputs.hidden.to(dtype).reshape(-1, inputs.hidden.size(-1))
    dhidden, da, db = rows @ _floats(inputs, dtype) if needs[0] else None, None, None
    if lora:
        ddown = rows @ lora.b.to(dtype) * _gain(lora)
        dhidden = None if dhidden is None else dhidden + _dropped(inputs, ddown @ lora.a.to(dtype))
        da = ddown.T @ _dropped(inputs, hidden) if needs[3] else None
        db = rows.T @ _down(inputs, lora, hidden) if needs[4] else None
    dhidden = None if dhidden is None else dhidden.view(*dlogits.shape[:-1], dhidden.size(1))
    return [dhidden, rows.T @ hidden if needs[1] else None, rows.sum(0) if needs[2] else None, da, db]


# ---- Without them, in the kernels ----


def losses_of(inputs: Inputs, options: LossOptions, target: Tensor) -> Losses:
    hidden, weight, bias, packed, lora, _ = inputs
    term, dtype = None, TORCH.autocast_dtype(hidden) or hidden.dtype
    if packed and bias is not None:
        bias = bias.to(dtype)
    if lora:
        hidden = hidden.to(dtype)  # once, for both terms
        term = _down(inputs, lora, hidden), lora.b.to(dtype)
        if extra := -len(lora.a) % _RANK_ALIGNMENT:
            term = F.pad(term[0], (0, extra)), F.pad(term[1], (0, extra))
    return losses_of_head(TORCH, options, hidden, weight, bias, target, lora=term, packed=packed)


def cross_entropy_of(
    inputs: Inputs,
    target: Tensor,
    ignore_index: int,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    softcap: float | None = None,
    logit_scale: float = 1.0,
    num_items_in_batch: Tensor | int | None = None,
) -> Tensor:
    """As `linear_cross_entropy`."""
    options = loss_options(ignore_index, reduction, label_smoothing, 0.0, softcap, logit_scale, num_items_in_batch)
    loss = losses_of(inputs, options, target).loss
    return loss if num_items_in_batch is None else TORCH.divide(loss, num_items_in_batch)

"""Qwen3-VL adds features from inside its vision tower to the images' tokens, after each of its first layers."""

import functools
from typing import Any

import torch
from torch import Tensor, nn

from fusedlm._hf.live_tokens import put_rows
from fusedlm._hf.padding.packing import Packing, Step, as_padded, unpacked
from fusedlm._hf.recognise.code import is_stock
from fusedlm._hf.recognise.evidence import is_plain

DEEPSTACK = "_deepstack_process"
PLACES = "visual_pos_masks"  # among the stack's arguments

_KNOWN = f"Qwen3VLTextModel.{DEEPSTACK}", f"Qwen3VLMoeTextModel.{DEEPSTACK}"


def has_deepstack(stack: nn.Module) -> bool:
    """Whether it has the method, and that is known to compute `hidden[places] += features`."""
    method = getattr(type(stack), DEEPSTACK, None)
    is_known = getattr(method, "__qualname__", None) in _KNOWN and DEEPSTACK not in vars(stack)
    return is_known and is_stock(method) and is_plain(method)


def _flat_indices(places: Tensor) -> Tensor:
    return places.flatten().nonzero()[:, 0]


def _spread(index: Tensor, shape: torch.Size, features: Tensor, like: Tensor) -> Tensor:
    return put_rows(features.to(like), index.to(like.device), shape.numel()).unflatten(0, shape)


def add_features(stack: Any, packing: Packing, hidden: Tensor, places: Tensor, features: Tensor) -> Tensor:
    """Stands in for the method, as one more step of the packed pass."""
    x: Any = hidden
    fits = packing.continues(x) and places.dtype == torch.bool and places.shape == packing.shape
    if not fits or features.shape != (len(index := packing.once(_flat_indices, places)), x.size(2)):
        return getattr(stack, DEEPSTACK)(unpacked(x), places, features)
    spread, pack = functools.partial(_spread, index, packing.shape), packing.packer(x.device)
    packing.addends.append(features)
    step = Step(-len(packing.addends), lambda f, x: x + pack(spread(f, x)), lambda f, x: x + spread(f, x))
    packing.steps.append(step)
    return as_padded(step.packed(features, x.packed), packing)

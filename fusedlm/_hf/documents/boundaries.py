"""Which rows are packed, and where their documents start. Nothing here reads back from the device.

A row is packed if every step of its positions is +1 or a return to the lowest, and at least one return comes from
above. Only the tokens that the mask shows count, and a step over hidden ones may count them or not.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

_TEXT_FIRST = 4  # of the axes of M-RoPE's positions: the text's, then time, height and width


def restarts(positions: Tensor, real: Tensor | None) -> Tensor:
    """[rows, tokens]: True at the first token of each document but a row's first. `real` is the boolean mask."""
    if real is None:
        lowest = positions.amin(-1, keepdim=True)
        before, after = positions[:, :-1], positions[:, 1:]
        returns = after == lowest
        regular = returns | (after == before + 1)
    else:
        positions = positions.expand_as(real)
        index = torch.arange(real.size(1), device=real.device)
        lowest = positions.where(real, positions.amax(-1, keepdim=True)).amin(-1, keepdim=True)
        previous = index.where(real, -1).cummax(-1).values[:, :-1]  # the last real token before each
        before, after = positions.gather(1, previous.clamp(min=0)), positions[:, 1:]
        counts, step = real[:, 1:] & (previous >= 0), after - before
        returns = counts & (after == lowest)
        regular = ~counts | returns | (step == 1) | (step == index[1:] - previous)
    packed = regular.all(-1, keepdim=True) & (returns & (before > lowest)).any(-1, keepdim=True)
    return F.pad(returns & packed, (1, 0))


def jumps(positions: Tensor) -> Tensor:
    """Transformers' own rule, when it has neither a mask nor a cache: a document starts at any step other than +1."""
    return positions != positions.roll(1, -1) + 1


def starts_of(is_start: Tensor) -> Tensor:
    """For each token, the index of its document's first."""
    return (is_start * torch.arange(is_start.size(-1), device=is_start.device)).cummax(-1).values


def numbers_tokens(positions: Tensor, rows: int, length: int) -> bool:
    """Whether these are [rows, length] positions, or M-RoPE's [axes, rows, length]. One row may stand for all."""
    has_axes = positions.dim() == 2 or (positions.dim() == 3 and positions.size(0) in (3, _TEXT_FIRST))
    return has_axes and positions.size(-1) == length and positions.size(-2) in (1, rows)


def has_text_axis(positions: Tensor) -> bool:
    return positions.dim() == 3 and positions.size(0) == _TEXT_FIRST


def text_positions(positions: Tensor) -> Tensor:
    """[rows, tokens]. Axes that differ anywhere number an image, and such a row gets zeros, which never restart."""
    if positions.dim() == 2:
        return positions
    if has_text_axis(positions):
        return positions[0]
    return positions[0] * (positions == positions[:1]).all(0).all(-1, keepdim=True)


def real_tokens(mask: Any, rows: int, length: int, device: torch.device) -> Tensor | None:
    """A 2-D attention mask as [rows, length] booleans. It hides the tokens past its end."""
    if not isinstance(mask, Tensor) or mask.dim() != 2 or mask.size(0) not in (1, rows):
        return None
    real = mask.to(device, torch.bool)
    return (real if real.size(1) == length else F.pad(real, (0, length - real.size(1)))).expand(rows, -1)


def with_text_axis(positions: Tensor, real: Tensor | None) -> Tensor:
    """M-RoPE's four axes, from one or three. The text's restarts in packed rows, and has no jump in the others."""
    text = text_positions(positions)
    packed = restarts(text, real).any(-1, keepdim=True)
    text = text.where(packed, torch.arange(text.size(1), device=text.device).to(text.dtype))
    return torch.cat((text[None], positions.expand(_TEXT_FIRST - 1, *text.shape)))

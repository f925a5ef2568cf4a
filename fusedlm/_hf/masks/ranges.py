"""A mask of any ranges of keys, for a padded batch's wanted tokens as one row."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fusedlm._hf.live_tokens import from_host, pack_tokens
from fusedlm._hf.masks.patterns import CompactMask, Pattern, TwoWayPattern

_LEAST_REACH = 128  # no kernel has smaller tiles for less


def pack_ranges(pattern: Pattern, index: Tensor, count: int, key_mask: Tensor | None = None) -> CompactMask:
    """`index` has the flat places of `count` wanted tokens, and then of others. `key_mask` has been packed."""
    shape, length = torch.Size((pattern.request["batch_size"], pattern.q_len)), len(index)
    whole, own = torch.arange(2, device=index.device)[None, None] * pattern.q_len, (index % pattern.q_len)[:, None]
    bounds = pack_tokens(shape, index, whole if pattern.key_range is None else pattern.key_range)
    if pattern.window:  # holes count towards it
        bounds = bounds.clamp(own - (pattern.window - 1), own + pattern.window)
    bounds = torch.searchsorted(index[:count], bounds + (index[:, None] - own))
    bounds[0, count:, 0].fill_(count)  # the tokens that round the length up see only each other
    bounds[0, count:, 1].fill_(length)
    return _packed_mask(pattern, bounds.int(), key_mask)


def pack_rows(pattern: Pattern, real: NDArray[np.bool_], length: int) -> CompactMask:
    """The same where each of the `real` tokens sees all of its row. The host is quicker than those launches."""
    ends = np.append(np.count_nonzero(real, 1).cumsum(), length)
    sizes = np.diff(ends, prepend=0)
    bounds = np.stack((ends - sizes, ends), 1, dtype=np.int32).repeat(sizes, 0)
    return _packed_mask(pattern, from_host(torch.from_numpy(bounds[None]), pattern.request["device"]), None)


def _packed_mask(pattern: Pattern, bounds: Tensor, key_mask: Tensor | None) -> CompactMask:
    length = bounds.size(1)
    request = pattern.request | {"batch_size": 1, "q_length": length, "kv_length": length, "attention_mask": key_mask}
    request |= {"mask_function": lambda row, head, q, k: (k >= bounds[0, q, 0]) & (k < bounds[0, q, 1])}
    request |= {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}
    packed = TwoWayPattern(pattern.implementation, request, None, None)
    packed.key_range, packed.may_pad = bounds, False  # the first layer has looked at the padding
    # It hides nothing more from a wanted token, but the kernels choose their tiles by it. Each value costs a binding.
    packed.window = pattern.window or max(1 << (pattern.q_len - 1).bit_length(), _LEAST_REACH)
    return CompactMask.of(packed, weights_wanted=False)

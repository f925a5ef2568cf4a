"""Tells whether a head's weights have changed.

Fused optimizers and writes through `.data` leave version counters alone. Integer sums lose no bit, but miss a
permutation of the columns and may miss a row's change of sign, so some values are kept as they are.
"""

import torch
from torch import Tensor

from fusedlm._hf.head.inputs import Inputs, scales_of

Checksums = tuple[Tensor, ...]

_ROW_WORDS = 512


def _of_floats(weight: Tensor, *bias: Tensor) -> Checksums:
    weight = weight.contiguous()
    word = torch.int16 if (weight.size(1) | weight.storage_offset()) % 4 else torch.int64
    samples = weight.select(0, 0), weight.select(1, 0), *bias
    if weight.is_cpu:  # whose autocast refuses to join tensors of the other 16-bit type
        samples = tuple(sample.double() for sample in samples)
    return weight.view(word).sum(1), torch.cat(samples)


def _of_bytes(tensor: Tensor) -> Tensor:
    flat, row = tensor.contiguous().view(-1).view(torch.uint8), 8 * _ROW_WORDS
    flat, whole = flat.clone() if flat.storage_offset() % 8 else flat, len(flat) // row * row
    sums = flat[:whole].view(torch.int64).view(-1, _ROW_WORDS).sum(1)
    return torch.cat((sums.view(torch.uint8), flat[:row], flat[whole:]))


def checksums_of(inputs: Inputs) -> Checksums:
    tensors = (inputs.weight,) if inputs.bias is None else (inputs.weight, inputs.bias)
    return tuple(map(_of_bytes, (*tensors, *scales_of(inputs.packed)))) if inputs.packed else _of_floats(*tensors)


def are_equal(now: Checksums, then: Checksums) -> bool:
    """Waits for the device."""
    return all(x.allclose(y, rtol=0, atol=0, equal_nan=True) for x, y in zip(now, then, strict=True))

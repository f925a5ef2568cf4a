"""Packed weights with random codes, and what they stand for in plain PyTorch."""

import math

import torch

from fusedlm._blocks.spec import FP4, FP8, MXFP4, NF4, Packing, Weight

_NF4 = [-1.0, -0.696192801, -0.525073051, -0.394917488, -0.284441382, -0.18477343, -0.0910500363, 0.0]
_NF4 += [0.0795802996, 0.160930201, 0.246112302, 0.337915242, 0.440709829, 0.562617004, 0.722956836, 1.0]
_FP4 = torch.tensor([0, 1 / 16, 8, 12, 4, 6, 2, 3]) / 12
VALUES = {NF4: torch.tensor(_NF4), FP4: torch.cat((_FP4, 0 - _FP4))}
_E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
VALUES[MXFP4] = torch.cat((_E2M1, -_E2M1))


def four_bits(outputs, inputs, *, on, format=NF4, block=64, nested=True, storage=torch.uint8):
    """Like all below, its values are about `inputs ** -0.5`, and its scales differ enough to show a mix-up."""
    count, size = outputs * inputs, 2 * inputs**-0.5
    data, blocks = torch.randint(256, ((count + 1) // 2,), dtype=torch.uint8), -(-count // block)
    scales, packing = size * (0.5 + torch.rand(blocks)), Packing(outputs, inputs, 1, block)
    if nested:
        scales, groups = torch.randint(256, (blocks,), dtype=torch.uint8), size * torch.rand(-(-blocks // 256))
        packing = Packing(*packing[:4], (torch.rand(256) - 0.5).to(on), groups.to(on), torch.tensor(size).to(on))
    return Weight(data.view(storage)[:, None].to(on), format, scales.to(on), packing=packing)


def eight_bits(outputs, inputs, *, on, block=(128, 128), scales=torch.float32):
    data = (torch.randn(outputs, inputs) * 64).clamp(-448, 448).to(torch.float8_e4m3fn)
    values = 2 ** (3 * torch.rand(math.ceil(outputs / block[0]), math.ceil(inputs / block[1])) - 8) * inputs**-0.5
    return Weight(data.to(on), FP8, values.to(scales).to(on), packing=Packing(outputs, inputs, *block))


def mxfp4(outputs, inputs, on):
    """Not among KINDS, since its rows must be whole blocks."""
    data = torch.randint(256, (outputs, inputs // 32, 16), dtype=torch.uint8)
    scales = torch.randint(3, data.shape[:2], dtype=torch.uint8) + round(125 - math.log2(inputs) / 2)
    return Weight(data.to(on), MXFP4, scales.to(on), packing=Packing(outputs, inputs, 1, 32))


def kind(make, **options):
    return lambda outputs, inputs, on: make(outputs, inputs, on=on, **options)


KINDS = {
    "nf4": kind(four_bits),
    "nf4-plain": kind(four_bits, nested=False),
    "fp4-32": kind(four_bits, format=FP4, block=32),
    "fp4-plain-4096": kind(four_bits, format=FP4, block=4096, nested=False),
    "fp8": kind(eight_bits),
    "fp8-e8m0": kind(eight_bits, block=(1, 64), scales=torch.float8_e8m0fnu),
    "fp8-bf16": kind(eight_bits, block=(16, 4), scales=torch.bfloat16),
    "fp8-whole": kind(eight_bits, block=(2**30, 2**30), scales=torch.float16),
}
ALL_KINDS = KINDS | {"mxfp4": mxfp4}


def expanded(weight, dtype):
    """Found on the CPU, and rounded once."""
    data, scales, (outputs, inputs, rows, cols, table, groups, offset) = (
        weight.data.cpu(),
        weight.scales.cpu(),
        weight[4],
    )
    if weight.format == FP8:
        values = data.float() * scales.float()[torch.arange(outputs) // rows][:, torch.arange(inputs) // cols]
        return values.to(weight.data.device, dtype)
    if table is not None:
        scales = table.cpu()[scales.long()] * groups.cpu()[torch.arange(len(scales)) // 256] + offset.cpu()
    pairs, count = data.flatten().view(torch.uint8).long(), outputs * inputs
    nibbles = pairs >> 4, pairs & 15
    if weight.format == MXFP4:
        nibbles, scales = nibbles[::-1], scales.flatten().view(torch.float8_e8m0fnu).float()
    values = VALUES[weight.format][torch.stack(nibbles, 1).flatten()[:count]]
    return (values * scales[torch.arange(count) // cols]).view(outputs, inputs).to(weight.data.device, dtype)


def packed(arguments, kinds):
    """A half's arguments with these Linears packed, and the names of the floats that stand in for their weights."""
    weights, floats = {}, {}
    for name, kind in kinds.items():
        if (like := arguments.get(f"{name}_weight")) is not None:
            weights[name] = ALL_KINDS[kind](*like.shape, like.device)
            floats[f"{name}_weight"] = expanded(weights[name], arguments.get("autocast") or like.dtype).to(like.dtype)
    return arguments | floats | {"packed": weights}, tuple(floats)

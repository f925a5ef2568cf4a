"""RoPE's tables, from frequencies and positions."""

from unittest import mock

import pytest
import torch

from fusedlm import _C
from fusedlm._hf.leaves.rope_tables import rope_tables
from fusedlm._ops.torch_library import TORCH

from .harness import THREADS, guarded_memory, kernel_calls, misaligned, transposed


def frequencies_of(pairs, device, dtype=torch.float32):
    return (1e6 ** -(torch.arange(pairs) / pairs)).to(device, dtype)


def check(frequencies, positions, scale, dtype):
    with guarded_memory(), mock.patch.object(TORCH, "threads", return_value=THREADS), kernel_calls() as calls:
        tables = rope_tables(frequencies, positions, scale, dtype)
    assert calls == {"rope_tables": 1}
    angles = (positions[..., None].float() * frequencies.float()).double().repeat(1, 1, 2)
    rounding = torch.finfo(dtype).eps / 2 + 4 * torch.finfo(torch.float32).eps
    for table, exact in zip(tables, (angles.cos(), angles.sin()), strict=True):
        assert table.dtype == dtype
        torch.testing.assert_close(table.double(), scale * exact, rtol=rounding, atol=1e-7)


@pytest.mark.parametrize("pairs", [0, 1, 7, 32, 67])
@pytest.mark.parametrize("shape", [(1, 1), (2, 0), (3, 300)], ids=str)
def test_sizes(backend, dtype, shape, pairs):
    check(frequencies_of(pairs, backend), torch.randint(4096, shape).to(backend), 1.0, dtype)


@pytest.mark.parametrize("integers", [torch.int32, torch.int64])
def test_far_and_negative_positions(backend, dtype, integers):
    positions = torch.randint(torch.iinfo(integers).max // 2, (2, 50), dtype=integers).to(backend)
    check(frequencies_of(32, backend, dtype), positions % 10**7, 1.3, torch.float32)
    check(frequencies_of(32, backend, dtype), -positions, 1.3, torch.float32)


def test_any_strides(backend):
    frequencies, positions = frequencies_of(16, backend), torch.randint(99, (3, 5)).to(backend)
    check(misaligned(frequencies), transposed(positions), 0.5, torch.bfloat16)
    check(frequencies[::2], positions[:1].expand(3, 5), 0.5, torch.bfloat16)


def test_the_raw_operation_checks_its_arguments(backend):
    frequencies, positions = frequencies_of(4, backend), torch.zeros(2, 3, dtype=torch.long, device=backend)
    cos, sin = (torch.empty(2, 3, 8, device=backend) for _ in range(2))
    with pytest.raises(TypeError, match="positions"):
        _C.rope_tables(frequencies=frequencies, positions=positions.float(), scale=1.0, cos=cos, sin=sin)
    with pytest.raises(ValueError, match="cos"):
        _C.rope_tables(frequencies=frequencies[:3], positions=positions, scale=1.0, cos=cos, sin=sin)
    with pytest.raises(TypeError, match="sin"):
        _C.rope_tables(frequencies=frequencies, positions=positions, scale=1.0, cos=cos, sin=sin.half())

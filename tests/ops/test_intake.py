"""Every way that a tensor can enter the extension."""

import contextlib
import os
import shlex
import subprocess
import weakref
from pathlib import Path

import numpy
import pytest
import torch
from torch.utils.dlpack import from_dlpack, to_dlpack

import fusedlm.functional as F
from fusedlm import _C
from fusedlm._fallback import Unsupported

GELU = 2


class Producer:
    """A library that speaks DLPack 1.x, and has no exchange table."""

    def __init__(self, array):
        self.array, self.streams = array, []

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()

    def __dlpack__(self, *, stream=None, max_version=None):
        self.streams.append(stream)
        return self.array.__dlpack__(stream=stream, max_version=max_version)


class OldProducer(Producer):
    def __dlpack__(self, *, stream=None):
        return super().__dlpack__(stream=stream)


ROUTES = {
    "exchange-table": lambda tensor: tensor,
    "capsule": to_dlpack,
    "versioned-capsule": lambda tensor: tensor.__dlpack__(max_version=(1, 0)),
    "producer": Producer,
    "old-producer": OldProducer,
}


@pytest.mark.parametrize("route", ROUTES)
def test_routes(device, dtype, route):
    x = torch.randn(5, 24, device=device).to(dtype)[1:, 8:]
    y = torch.zeros(4, 16, device=device, dtype=dtype)
    assert _C.activation_forward(gate=ROUTES[route](x), function=GELU, y=ROUTES[route](y)) == 0
    assert torch.equal(y, F.gelu(x))


def test_routes_mix_with_numpy():
    x, y = torch.randn(4, 8), numpy.zeros((4, 8), numpy.float32)
    _C.activation_forward(gate=x, up=Producer(numpy.ones_like(y)), function=GELU, y=y)
    assert torch.equal(torch.from_numpy(y), F.gelu(x))


def test_producer_is_not_asked_to_synchronise(device):
    x = Producer(torch.ones(8, device=device))
    _C.activation_forward(gate=x, function=GELU, y=torch.empty(8, device=device))
    assert x.streams == [-1 if device.type == "cuda" else None]


def test_capsule_is_borrowed_not_consumed():
    x = torch.ones(8)
    capsule = to_dlpack(x)
    _C.activation_forward(gate=capsule, function=GELU, y=torch.empty(8))
    assert from_dlpack(capsule).data_ptr() == x.data_ptr()
    with pytest.raises(TypeError, match="must be a DLPack capsule that nothing has consumed"):
        _C.activation_forward(gate=capsule, function=GELU, y=torch.empty(8))


@pytest.mark.parametrize("width", [8, 9], ids=["success", "error"])
def test_exported_array_is_released(width):
    array = numpy.ones(8, numpy.float32)
    alive = weakref.ref(array)
    with contextlib.suppress(ValueError):
        _C.activation_forward(gate=Producer(array), function=GELU, y=torch.empty(width))
    del array
    assert alive() is None


def test_read_only_flag_of_a_capsule():
    y = numpy.frombuffer(bytes(32), numpy.float32)
    with pytest.raises(ValueError, match="y is read-only"):
        _C.activation_forward(gate=torch.ones(8), function=GELU, y=Producer(y))


def test_producer_that_fails():
    with pytest.raises(BufferError):
        _C.activation_forward(gate=Producer(torch.ones(8, requires_grad=True)), function=GELU, y=torch.empty(8))


@pytest.mark.parametrize(
    ("x", "error", "message"),
    [
        (numpy.ones(8, numpy.dtype(numpy.float32).newbyteorder()), TypeError, "byte order"),
        (numpy.ones(8, numpy.complex64), TypeError, "must hold real numbers"),
        (numpy.ones(8, object), TypeError, "must hold real numbers"),
        (numpy.ones(8, "f4,u1")["f0"], ValueError, "has a stride of 5 bytes"),
        (numpy.frombuffer(bytes(33), numpy.float32, offset=1), ValueError, "be aligned to its element size"),
        (torch.ones(8, dtype=torch.complex64), TypeError, "has dtype complex64"),
        (torch.ones(8).to_sparse(), ValueError, "must be dense"),
    ],
    ids=["swapped", "complex-array", "object", "record", "unaligned", "complex-tensor", "sparse"],
)
def test_what_cannot_be_taken(x, error, message):
    with pytest.raises(error, match=message) as caught:
        _C.activation_forward(gate=x, function=GELU, y=torch.empty(8))
    assert isinstance(caught.value, Unsupported)


def test_pinned_memory_is_cpu_memory(gpu):
    x = torch.randn(8)
    assert torch.equal(F.gelu(x.pin_memory()), F.gelu(x))


STRUCTS = {
    ("dl_version", "DLPackVersion"): "major minor",
    (
        "dl_tensor",
        "DLTensor",
    ): "data device.device_type device.device_id ndim dtype.code dtype.bits dtype.lanes shape strides byte_offset",
    ("dl_managed", "DLManagedTensor"): "dl_tensor manager_ctx deleter",
    ("dl_managed_versioned", "struct DLManagedTensorVersioned"): "version manager_ctx deleter flags dl_tensor",
    (
        "dl_exchange_api",
        "DLPackExchangeAPI",
    ): "header.version header.prev_api dltensor_from_py_object_no_sync current_work_stream",
}
CONSTANTS = {
    "DL_MAJOR_VERSION": "DLPACK_MAJOR_VERSION",
    "DL_FLAG_READ_ONLY": "DLPACK_FLAG_BITMASK_READ_ONLY",
    "DL_FLAG_IS_COPIED": "DLPACK_FLAG_BITMASK_IS_COPIED",
    "DL_CPU": "kDLCPU",
    "DL_CUDA": "kDLCUDA",
    "DL_CUDA_HOST": "kDLCUDAHost",
    "DL_CUDA_MANAGED": "kDLCUDAManaged",
    "DL_INT": "kDLInt",
    "DL_UINT": "kDLUInt",
    "DL_FLOAT": "kDLFloat",
    "DL_BFLOAT": "kDLBfloat",
    "DL_COMPLEX": "kDLComplex",
    "DL_BOOL": "kDLBool",
}


def test_declarations_match_the_header_that_torch_ships():
    facts = [f"(int){ours} == (int){theirs}" for ours, theirs in CONSTANTS.items()]
    for (ours, theirs), fields in STRUCTS.items():
        facts.append(f"sizeof({ours}) == sizeof({theirs})")
        for field in fields.split():
            facts.append(f"offsetof({ours}, {field}) == offsetof({theirs}, {field})")
            facts.append(f"sizeof((({ours} *)0)->{field}) == sizeof((({theirs} *)0)->{field})")
    headers = Path(__file__).parents[2] / "csrc/python/dlpack.h", Path(torch.__file__).parent / "include/ATen/dlpack.h"
    source = [f'#include "{header}"' for header in headers] + [f'_Static_assert({fact}, "{fact}");' for fact in facts]
    command = [*shlex.split(os.environ.get("CC", "cc")), "-std=c11", "-fsyntax-only", "-x", "c", "-"]
    result = subprocess.run(command, input="\n".join(source), capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr

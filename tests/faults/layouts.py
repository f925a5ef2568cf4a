"""Tensors laid out in every way amid poison, and DLPack capsules made by hand."""

import ctypes
from ctypes import POINTER, c_char_p, c_int32, c_int64, c_uint8, c_uint16, c_uint32, c_uint64, c_void_p

import torch
from ops.harness import GUARD_BYTES, POISON


def strides_of(shape, order=None, gaps=None):
    """`order` lists the dimensions from the innermost, and `gaps` the spare elements after a run along each."""
    strides, step = [0] * len(shape), 1
    for dim in order or reversed(range(len(shape))):
        strides[dim], step = step, step * max(shape[dim], 1) + (gaps or {}).get(dim, 0)
    return strides, step


def placed(tensor, offset=0, order=None, gaps=None, fill=POISON):
    """An equal tensor, in a storage of its own where every other byte is `fill`."""
    strides, elements = strides_of(tensor.shape, order, gaps)
    size = (offset + elements) * tensor.itemsize + 2 * GUARD_BYTES
    buffer = torch.full((size,), fill, dtype=torch.uint8, device=tensor.device).view(tensor.dtype)
    return buffer.as_strided(tensor.shape, strides, GUARD_BYTES // tensor.itemsize + offset).copy_(tensor)


def bytes_around(tensor):
    """All of its storage."""
    return tensor.new_empty(0, dtype=torch.uint8).set_(tensor.untyped_storage())


def stray_writes(tensor, fill=POISON):
    """Whether anything but its own elements has changed in the storage of a `placed` tensor."""
    others = bytes_around(tensor).clone()
    strides = [stride * tensor.itemsize for stride in tensor.stride()]
    first = tensor.storage_offset() * tensor.itemsize
    others.as_strided((*tensor.shape, tensor.itemsize), (*strides, 1), first).fill_(fill)
    return bool(others.ne(fill).any())


class _Managed(ctypes.Structure):
    """DLManagedTensorVersioned, flattened."""

    _fields_ = (
        *(("major", c_uint32), ("minor", c_uint32), ("manager", c_void_p), ("deleter", c_void_p), ("flags", c_uint64)),
        *(("data", c_void_p), ("device_type", c_int32), ("device_id", c_int32), ("ndim", c_int32)),
        *(("code", c_uint8), ("bits", c_uint8), ("lanes", c_uint16)),
        *(("shape", POINTER(c_int64)), ("strides", POINTER(c_int64)), ("byte_offset", c_uint64)),
    )


_new_capsule = ctypes.PYFUNCTYPE(ctypes.py_object, c_void_p, c_char_p, c_void_p)(("PyCapsule_New", ctypes.pythonapi))
_CODES = {torch.int8: 0, torch.int32: 0, torch.int64: 0, torch.uint8: 1, torch.bfloat16: 4, torch.bool: 6}
READ_ONLY, IS_COPIED = 1, 2


class HandMade:
    """A producer that describes the tensor truly, but for `changes` to the fields of its capsule."""

    def __init__(self, tensor, name=b"dltensor_versioned", **changes):
        fields = {
            "major": 1,
            "data": tensor.data_ptr(),
            "device_type": 2 if tensor.is_cuda else 1,
            "device_id": tensor.device.index or 0,
            "ndim": tensor.ndim,
            "code": _CODES.get(tensor.dtype, 2),
            "bits": 8 * tensor.itemsize,
            "lanes": 1,
            "shape": tensor.shape,
            "strides": tensor.stride(),
        } | changes
        for key in ("shape", "strides"):
            fields[key] = None if fields[key] is None else (c_int64 * (len(fields[key]) + 1))(*fields[key])
        self.tensor, self.name, self.managed = tensor, name, _Managed(**fields)

    def __dlpack_device__(self):
        return self.managed.device_type, self.managed.device_id

    def __dlpack__(self, **_):
        return _new_capsule(ctypes.addressof(self.managed), self.name, None)


def flipped(tensor, dim):
    """`tensor.flip(dim)` on the same memory, which torch cannot express."""
    strides = list(tensor.stride())
    last, strides[dim] = strides[dim] * (tensor.shape[dim] - 1), -strides[dim]
    return HandMade(tensor, strides=strides, byte_offset=last * tensor.itemsize)

"""The host's copy of a scalar on a GPU, which follows every write to it and otherwise never waits.

A tensor's version misses writes through `.data`, and an inference tensor has none. So the storage is marked
copy-on-write, with no other owner: torch drops that mark, without copying, when any alias asks to write.
"""

from __future__ import annotations

import contextlib
import threading

import torch
from torch import Tensor

_marking = threading.Lock()  # marking a storage is not atomic


def host_copy(scalar: Tensor) -> float:
    known = vars(scalar.untyped_storage()).setdefault("_fusedlm_values", {})
    key = scalar.storage_offset(), 0 if scalar.is_inference() else scalar._version
    # Taking the address drops the mark too, as torch.compile does just before a capture, which cannot wait.
    is_current = torch._C._is_cow_tensor(scalar) or (scalar.is_cuda and torch.cuda.is_current_stream_capturing())
    if is_current and (value := known.get(key)) is not None:
        return value
    with _marking:
        if not torch._C._is_cow_tensor(scalar):
            known.clear()
        value = known[key] = scalar.item()
        with contextlib.suppress(RuntimeError):  # memory that torch does not own takes no mark, and is always read
            torch._lazy_clone(scalar)
    return value

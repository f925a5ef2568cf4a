"""The cache that a packed call leaves cannot be continued: the next token would see every document, or no state.

A call that has not waited for the device does not know whether it was packed. It sends its positions to the host
before its first layer, and the call that continues from its cache looks at them.
"""

from typing import Any

import torch
from torch import Tensor

from fusedlm._compat.torch import is_fake
from fusedlm._hf.documents.boundaries import restarts, text_positions
from fusedlm._ops.torch_library import is_capturing

NAMES = ("past_key_values", "cache", "cache_params")  # of the argument, and of the output's field

_NOTE = "_fusedlm_documents"  # True if the cache's rows are packed, or the Prompt that would tell


def is_cache(value: Any) -> bool:
    return hasattr(value, "get_seq_length") or hasattr(value, "conv_states")


def holds_tokens(cache: Any) -> bool:
    """May wait for the device, on which a static cache keeps its length."""
    if not is_cache(cache):
        return cache is not None and len(cache) > 0
    states = getattr(cache, "has_previous_state", False)
    try:
        return bool(cache.get_seq_length() if hasattr(cache, "get_seq_length") else states)
    except ValueError:  # it has no attention layer to count tokens in
        return bool(states() if callable(states) else states)


def length_of(cache: Any) -> Any:
    """How many tokens it holds: an int, or for a static cache a tensor."""
    return cache.get_seq_length() if hasattr(cache, "get_seq_length") and len(getattr(cache, "layers", "1")) else 0


class Prompt:
    """Copies of a call's positions and mask, on their way to the host."""

    def __init__(self, positions: Tensor, real: Tensor | None) -> None:
        self.positions = positions.to("cpu", non_blocking=positions.is_cuda, copy=True)
        self.real = None if real is None else real.to("cpu", non_blocking=real.is_cuda, copy=True)
        self.arrival = torch.cuda.current_stream(positions.device).record_event() if positions.is_cuda else None

    def is_packed(self) -> bool:
        """Waits for nothing that was launched after the copies."""
        if self.arrival is not None:
            self.arrival.synchronize()
        return bool(restarts(text_positions(self.positions), self.real).any())

    def __reduce__(self) -> tuple[Any, ...]:
        return bool, (self.is_packed(),)


def note(packed: bool | Prompt, cache: Any, output: Any) -> None:
    """Marks the cache that a call was given, which was empty, and those in its output."""
    values = output.values() if isinstance(output, dict) else output if isinstance(output, tuple) else ()
    for each in filter(is_cache, (cache, *values)):
        vars(each)[_NOTE] = packed


def require_continuable(cache: Any) -> None:
    """Raises if the cache holds packed rows."""
    packed = getattr(cache, _NOTE, None)
    if not packed or (packed is not True and (torch.compiler.is_compiling() or is_capturing())):
        return
    if packed is True or (packed.is_packed() and holds_tokens(cache)):
        raise ValueError(
            "fusedlm cannot continue from this cache: it was filled by a packed batch, whose position_ids restart, "
            "and a next token could not be kept to its own document. Give each prompt a row of its own."
        )
    del vars(cache)[_NOTE]


def has_values(tensor: Tensor) -> bool:
    return not (tensor.is_meta or is_fake(tensor))

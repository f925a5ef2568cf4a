"""How long a layer's casts of its weights to FP8 last. docs/fp8.md has the rules, and none changes a result."""

import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from fusedlm._blocks.casts import Casts
from fusedlm._compat.torch import Checkpoint, is_fsdp_managed, is_inside_function, saved_tensors_hooks, version_of
from fusedlm._hf.layers.program import Fused, Program
from fusedlm._ops.torch_library import is_capturing

# From this many tokens for each channel, a byte for each weight adds at most a quarter to what a layer saves.
_TOKENS_TO_SAVE = 4
_SPARE_SHARE = 1 / 5  # of a GPU's memory
_GROWTH = 9 / 8  # of a batch, which that share has room for
_OPTIMIZER_BYTES = 8  # for each trained weight: Adam's state in float32, which may not exist yet

_keepers: "weakref.WeakValueDictionary[int, Keeper]" = weakref.WeakValueDictionary()


def saves_casts(x: Tensor, checkpoint: Checkpoint) -> bool:
    """Whether the backward pass gets the forward pass's casts of 16-bit weights, and need not make its own.

    Each byte that is saved spares moving two. By count, Llama-3-8B at 4,096 tokens would peak at 20 GiB in place of 15.
    """
    batch, seq, width = x.shape
    if batch * seq >= _TOKENS_TO_SAVE * width:  # under torch.compile this branch makes a guard
        return True
    return checkpoint is not Checkpoint.NONE


def spare_bytes(device: torch.device) -> float:
    """What no step so far has needed, less the share that is to stay free. It is slow."""
    if device.type != "cuda":
        return float("inf")
    free, total = torch.cuda.mem_get_info(device)
    try:
        allowed = total * torch.cuda.get_per_process_memory_fraction(device)
        peak = torch.cuda.max_memory_reserved(device)
    except RuntimeError:  # a pluggable allocator, such as RMM's, answers neither
        return 0
    return min(free, allowed - peak) - _SPARE_SHARE * allowed


@dataclass
class _Load:
    """A size of call, in training or in evaluation."""

    tokens: int
    device: int
    is_checkpointed: bool
    has_room: bool | None = None  # unknown until one such call has shown what it needs

    def covers(self, tokens: int, device: int, is_checkpointed: bool) -> bool:
        saves_more = self.is_checkpointed and not is_checkpointed
        return tokens <= _GROWTH * self.tokens and device == self.device and not saves_more


class Keeper:
    """Decides whether one layer keeps its casts from call to call. It holds neither modules nor weights."""

    def __init__(self) -> None:
        self.casts, self.keeps = Casts(), False
        self.size = self.claim = 0  # in bytes: the casts; and those with the optimizer's state
        self.is_frozen = self.accumulates = self.is_training = False
        self.loads: dict[bool, _Load] = {}  # by whether it is training
        self.storage: Callable[[], Any] = lambda: None  # the first weight's, while that lasts
        self.version: int | None = None  # of the first that is trained
        self.checkpoints: weakref.WeakSet[Any] = weakref.WeakSet()  # the hooks of those that may still run again

    def before(self, x: Tensor, checkpoint: Checkpoint) -> bool:
        """Whether this call is to count on kept casts, and so save none. A checkpoint's runs get the same answer."""
        if checkpoint is Checkpoint.SECOND_RUN:
            return self.keeps
        was_training, self.is_training = self.is_training, torch.is_grad_enabled() or is_inside_function()
        is_reused = self.is_frozen or self.accumulates or not (self.is_training or was_training)
        is_checkpointed = checkpoint is not Checkpoint.NONE or is_inside_function()
        is_wanted = self._has_room(x, is_checkpointed, may_ask=is_reused) and is_reused
        if is_wanted:
            self.casts.most_bytes = self.size
        else:
            self.casts.free()
        if not self.checkpoints:
            self.keeps = is_wanted
        if checkpoint is Checkpoint.FIRST_RUN:
            self.checkpoints.add(saved_tensors_hooks(False)[1])
        return self.keeps

    def _has_room(self, x: Tensor, is_checkpointed: bool, may_ask: bool) -> bool:
        """It asks once for each load, and for all the layers on the device, since the others may follow."""
        load, tokens = self.loads.get(self.is_training), x.size(0) * x.size(1)
        if load is None or not load.covers(tokens, x.get_device(), is_checkpointed):
            if self.is_training:  # which leaves less for evaluation
                self.loads.clear()
            self.loads[self.is_training] = _Load(tokens, x.get_device(), is_checkpointed)
            self.casts.awaits_backward = True  # a simpler form may ask again before this call has run
            return False
        if self.storage() is None:
            return False
        if load.has_room is None and may_ask and not (self.casts.awaits_backward or is_capturing()):
            keepers = [keeper for ref in _keepers.valuerefs() if (keeper := ref())]
            here = [each for each in keepers if getattr(each.storage(), "device", None) == x.device]
            load.has_room = sum([each.claim - each.casts.held_bytes() for each in here]) <= spare_bytes(x.device)
        return bool(load.has_room)

    def after(self, layer: nn.Module, program: Program, pool: Sequence[Any], y: Tensor) -> None:
        """Learns from a call that had Linears in FP8. `pool` has the tensors that the program's places count."""
        if not program.is_kept or is_fsdp_managed(layer):  # whole casts would undo the sharding
            self.forget()
            return
        steps = [step for step in program.steps if type(step) is Fused]
        weights = [pool[step.places[place]] for step in steps for place in step.run.fp8_places]
        if type(weights[0]) is not nn.Parameter:  # a replica's, or a functional call's
            self.forget()
            return
        size, storage = sum([step.run.cast_bytes for step in steps]), weights[0].untyped_storage()
        trained, known = [weight for weight in weights if weight.requires_grad], self.storage()
        is_other = known is None or size > self.size or (size == self.size and known is not storage)
        if is_other or (self.is_frozen and trained):
            self._start_again(size, storage)

        self.is_frozen = not trained
        self.claim = self.size + (_OPTIMIZER_BYTES * sum(map(Tensor.numel, trained)) if self.is_training else 0)
        self.casts.awaits_backward = y.requires_grad or is_inside_function()
        if trained and self.is_training and not self.accumulates and trained[0].is_leaf:
            # Some loops drop the last step's gradients only after the forward pass. Their weights have a new version.
            earlier, self.version = self.version, version_of(trained[0])
            self.accumulates = trained[0].grad is not None and self.version == earlier

    def forget(self) -> None:
        self.storage = lambda: None
        self.casts.free()

    def _start_again(self, size: int, storage: torch.UntypedStorage) -> None:
        """Moving the model, or deleting it, frees its weights' storage, and with that the casts."""
        buffers = self.casts.buffers
        self.size, self.storage = size, weakref.ref(storage, lambda _: buffers.clear())
        self.loads = {
            mode: replace(load, has_room=None) for mode, load in self.loads.items() if mode == self.is_training
        }
        self.casts.free()
        _keepers[id(self)] = self

"""Both halves of a layer as one autograd node, in few steps, since the host may be what a training step waits for.

What a pass allocates, and the scalars that it launches with, follow from its options and from its tensors' shapes and
dtypes. So the passes are run once, on a library that only takes notes, and every like layer replays those. Whatever
only the kernels read is a piece of one allocation.
"""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._prims_common import make_contiguous_strides_for

from fusedlm._ops.autograd import PLAIN_TYPES, backward_through_operator, bare_apply, can_call_directly
from fusedlm._ops.layer import SEED, Call
from fusedlm._ops.operation import Array, Arrays, DType, Needs, Pass
from fusedlm._ops.torch_library import TORCH, Torch

_ALIGNMENT = 512  # bytes, as torch's allocations on a GPU have
_GUARDS: Any = torch._C._dynamo.guards
_MATMUL, _PLAIN = TORCH.matmul, frozenset(PLAIN_TYPES)


def _allocator(beside: Tensor) -> Callable[[Sequence[int], Sequence[int], DType], Tensor]:
    """Takes sizes, strides and a dtype. Inductor's allocators pass the dispatcher by, but know only the current GPU."""
    if beside.is_cpu:
        return _GUARDS._empty_strided_cpu
    if beside.get_device() == torch._C._cuda_getDevice():
        return _GUARDS._empty_strided_cuda
    return lambda shape, strides, dtype: beside.new_empty(shape, dtype=dtype)


@dataclasses.dataclass(eq=False)
class _Part:
    """Stands for a slice of a room."""

    shape: Sequence[int]
    strides: Sequence[int]
    offset: int


class _Room:
    """Stands for a tensor while the passes are recorded."""

    is_cuda = False  # asked only about TF32, which attention never runs in
    piece: tuple[int, ...] | None = None  # of a script's memory, as the kernels take it: offset, dtype and sizes
    parts: Sequence[_Part] = ()

    def __init__(self, shape: Sequence[int], dtype: DType) -> None:
        self.shape, self.dtype = tuple(shape), dtype

    def numel(self) -> int:
        return math.prod(self.shape)

    def split_with_sizes(self, sizes: Sequence[int], axis: int) -> Sequence[_Part]:
        strides, starts = make_contiguous_strides_for(self.shape), itertools.accumulate(sizes, initial=0)
        self.parts = [
            _Part((*self.shape[:axis], size, *self.shape[axis + 1 :]), strides, start * strides[axis])
            for size, start in zip(sizes, starts, strict=False)
        ]
        return self.parts

    def piece_of(self, memory: Tensor) -> Tensor:
        assert self.piece is not None
        return memory.narrow(0, self.piece[0], self.numel() * self.dtype.itemsize).view(self.dtype).view(self.shape)


class _Recording(Torch):
    """Of a pass that launches one kernel."""

    def __init__(self, function: Pass, call: Call, needs: Needs, tensors: Arrays) -> None:
        self.outputs = function(self, call.options, needs, *tensors)

    def empty(self, beside: Array, shape: Sequence[int], dtype: DType) -> Array:
        return _Room(shape, dtype)

    def empty_like(self, model: Array, dtype: DType | None = None) -> Array:
        return _Room(model.shape, dtype or model.dtype)

    def launch(self, kernel: Callable[..., int], *arguments: Any) -> None:
        self.kernel, self.arguments = kernel, arguments


class _Launches:
    """Recorded passes, to be run in turn on tensors in the places of the rooms `given`. Their outputs that are not
    pieces are allocated."""

    def __init__(self, recordings: Sequence[_Recording], given: Arrays) -> None:
        rooms = [room for recording in recordings for room in recording.outputs if room and not room.piece]
        self.rooms = (*given, *rooms)
        self.allocations = [(room.shape, make_contiguous_strides_for(room.shape), room.dtype) for room in rooms]
        self.workspace_bytes = 0  # known after the first run

        places = {room: place for place, room in enumerate(self.rooms)}
        self.kernels = []
        self.constants: Arrays = ()  # the arguments that are no tensors, each in its own place
        for recording in recordings:
            arguments = enumerate(recording.arguments, len(self.rooms) + len(self.constants))
            pick = itemgetter(*[places.get(a, place) if type(a) is _Room else place for place, a in arguments])
            self.kernels.append((recording.kernel, pick))
            self.constants += tuple([a.piece if type(a) is _Room else a for a in recording.arguments])

    def run(self, given: Arrays, memory: Tensor) -> Arrays:
        """Returns a tensor for each of `rooms`."""
        empty = _allocator(memory)
        given += tuple(itertools.starmap(empty, self.allocations))
        values, threads, switches = given + self.constants, torch.get_num_threads(), TORCH.gemm_switches()
        workspace = empty((self.workspace_bytes,), (1,), torch.uint8) if self.workspace_bytes else None
        for kernel, pick in self.kernels:
            supplies = {"workspace": workspace, "allocate": self._more, "copy": TORCH.copy, "matmul": _MATMUL}
            kernel(*pick(values), **supplies, threads=threads, **switches)
        return given

    def _more(self, memory: Tensor, size: int) -> Tensor:
        self.workspace_bytes = max(self.workspace_bytes, size)
        return TORCH.workspace(memory, size)


class _Backward(_Launches):
    """Given the gradients of a script's results, and what it has saved."""

    def __init__(self, script: Script) -> None:
        attention, mlp = script.halves
        incoming = [room and _Room(room.shape, room.dtype) for room in script.results]
        second = _Recording(mlp.call.operation.backward, mlp.call, mlp.needs, (incoming[0], *mlp.kept))
        upstream = second.outputs[0], *incoming[1:]
        first = _Recording(
            attention.call.operation.backward, attention.call, attention.needs, upstream + attention.kept
        )
        super().__init__((second, first), (*incoming, *script.saved))

        gradients: dict[_Room | None, Any] = {}
        for (call, needs, kept), recording in ((attention, first), (mlp, second)):
            assert callable(call.operation.gradients)
            found = call.operation.gradients(call.options, needs, kept, recording.outputs)
            gradients |= dict(zip(call.tensors, found, strict=False))
        self.parts = [(place, part) for place, room in enumerate(self.rooms) if room for part in room.parts]
        sources = [*self.rooms, *(part for _, part in self.parts), None]
        self.pick = itemgetter(-1, *map(sources.index, map(gradients.get, script.inputs)))

    def gradients(self, given: Arrays, memory: Tensor) -> Arrays:
        # These are no views to autograd, which is safe since nothing else holds the whole.
        tensors, alias = self.run(given, memory), _GUARDS._reinterpret_tensor
        parts = [alias(tensors[place], part.shape, part.strides, part.offset) for place, part in self.parts]
        return self.pick((*tensors, *parts, None))


class _Half(NamedTuple):
    call: Call  # on rooms
    needs: Needs
    kept: Arrays


class Script:
    """Runs these calls, or any others that differ only in the values of `sources`, which hold all their tensors but the
    seeds, each once. Both calls have the layer's x, in place of which the MLP is given attention's y."""

    def __init__(self, attention: Call, mlp: Call, sources: Arrays) -> None:
        seeds = seeds_of(attention, mlp)
        used = {id(tensor) for tensor in attention.tensors + mlp.tensors if tensor is not None}
        self.select = itemgetter(*(place for place, tensor in enumerate(sources) if id(tensor) in used))
        rooms = {id(tensor): _Room(tensor.shape, tensor.dtype) for tensor in self.select(sources) + seeds}
        self.inputs, self.seeds = tuple(rooms.values()), len(seeds)

        halves, recordings, x, self.differentiable = [], [], self.inputs[0], attention.tensors[0].requires_grad
        for call in (attention, mlp):
            needs = [self.differentiable, *(tensor is not None and tensor.requires_grad for tensor in call.tensors[1:])]
            needs = [need and torch.is_grad_enabled() for need in needs]
            call = call._replace(tensors=(x, *(None if t is None else rooms[id(t)] for t in call.tensors[1:])))
            recordings.append(_Recording(call.operation.forward, call, needs, call.tensors))
            halves.append(_Half(call, needs, call.operation.keep(call.tensors, recordings[-1].outputs)))
            x, self.differentiable = recordings[-1].outputs[0], True in needs
        self.halves = halves
        self.results = x, *(recordings[0].outputs[1:3] if attention.options.return_kv else (None, None))

        self.memory_bytes = 0
        self.forward = _Launches(recordings, self.inputs)
        kept = {*halves[0].kept, *halves[1].kept}
        self.saved = [room for room in self.forward.rooms if room in kept]
        self.keep = itemgetter(*map(self.forward.rooms.index, self.saved))
        self.pick = itemgetter(*(self.forward.rooms.index(room) if room else -1 for room in self.results))
        self.backwards: dict[bool, _Backward] = {}  # by whether they are deterministic

    def __call__(self, sources: Arrays, seeds: Arrays = ()) -> Arrays:
        """The MLP's y, and attention's other two results if it has `return_kv`. Seeds are drawn unless given."""
        tensors = self.select(sources)
        if self.seeds:
            tensors += seeds or tuple(TORCH.draw_seed(tensors[0]) for _ in range(self.seeds))
        return _apply(self, *tensors) if self.differentiable else ScriptedLayer.forward(None, self, *tensors)

    def through_operators(self, incoming: Arrays, saved: Arrays, memory: Tensor) -> Arrays:
        """The backward pass, for when something records it, or y was not used."""
        tensors = dict(zip(self.saved, saved, strict=True))
        gradients: dict[_Room | None, Tensor | None] = {}
        dy, *dkv = incoming
        for (call, needs, kept), others in zip(self.halves[::-1], ((), dkv), strict=True):
            if dy is not None or others:
                values = [room and (room.piece_of(memory) if room.piece else tensors[room]) for room in kept]
                found = backward_through_operator(call.operation, call.options, needs, (dy, *others, *values))
                gradients.update(zip(call.tensors, found, strict=False))
                dy = found[0]
        return None, *(gradients.get(room) for room in self.inputs)


class ScriptedLayer(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, script: Script, *tensors: Tensor) -> Arrays:
        memory = _allocator(tensors[0])((script.memory_bytes,), (1,), torch.uint8)
        tensors = script.forward.run(tensors, memory)
        if ctx is not None:
            ctx.script = script
            ctx.set_materialize_grads(False)
            ctx.save_for_backward(*script.keep(tensors), memory)
        return script.pick((*tensors, None))

    @staticmethod
    def backward(ctx: Any, *incoming: Tensor | None) -> Arrays:
        if torch.is_grad_enabled():
            raise RuntimeError("fusedlm's layer has no second derivative, so create_graph must be False")
        script, saved = ctx.script, ctx.saved_tensors
        if incoming[0] is None or not can_call_directly(incoming) or not _PLAIN.issuperset(map(type, saved)):
            return script.through_operators(incoming, saved[:-1], saved[-1])
        deterministic = torch._C._get_deterministic_algorithms()
        if deterministic not in script.backwards:
            script.backwards[deterministic] = _Backward(script)
        return script.backwards[deterministic].gradients(incoming + saved[:-1], saved[-1])


_apply = bare_apply(ScriptedLayer)


def seeds_of(*calls: Call) -> Arrays:
    return tuple(call.tensors[SEED] for call in calls if call.tensors[SEED] is not None)


def can_script(attention: Call, mlp: Call, sources: Arrays) -> bool:
    """Tied tensors could come apart later. If only the MLP is trained, attention needs no node."""
    known = [id(tensor) for tensor in sources if tensor is not None]
    tensors = [t for call in (attention, mlp) for i, t in enumerate(call.tensors) if t is not None and i != SEED]
    if len(set(known)) < len(known) or not set(known).issuperset(map(id, tensors)) or not can_call_directly(sources):
        return False
    first, second = (any(t is not None and t.requires_grad for t in call.tensors) for call in (attention, mlp))
    return first or not second or not torch.is_grad_enabled()


def run_apart(attention: Call, mlp: Call) -> Arrays:
    """What a Script of these calls returns, by the routes that any operation has."""
    x, keys, projected = TORCH.run(attention.operation, attention.options, *attention.tensors)[:3]
    return TORCH.run(mlp.operation, mlp.options, x, *mlp.tensors[1:])[0], keys, projected

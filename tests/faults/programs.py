"""Real calls of the raw extension, recorded so that they can be made again with one argument changed."""

import contextlib
import functools
from typing import NamedTuple
from unittest import mock

import torch
from ops.harness import GUARD_BYTES, POISON, THREADS, keywords_of
from torch.utils._pytree import tree_flatten, tree_unflatten

from fusedlm import _C
from fusedlm._blocks.halves import Binding, binding_of
from fusedlm._ops.torch_library import TORCH

from .cases import CASES, Dice
from .layouts import READ_ONLY, HandMade, bytes_around, placed, stray_writes

REFUSALS = ValueError, TypeError, IndexError, MemoryError
FILLS = POISON, 0
MOST_WORKSPACE = 1 << 28


class Slot(NamedTuple):
    """Stands for one of a program's tensors."""

    index: int


DECODER = object()


class Outline(list):
    """A tensor's place, dtype and sizes in the description of a half: one leaf."""


def described(value):
    """A half's description with no absent members, so that each leaf is an option or an Outline."""
    if isinstance(value, dict):
        return {name: described(member) for name, member in value.items() if member is not None}
    if isinstance(value, list):
        return Outline(value) if value and isinstance(value[0], int) else list(map(described, value))
    return value


class Program:
    """One call, or all those of a decoder, with its tensors as they were beforehand."""

    def __init__(self):
        self.calls, self.tensors, self._originals, self._trees = [], [], [], []

    def __repr__(self):
        return self.calls[-1][0].__name__

    def record(self, kernel, arguments, named):
        """Keeps the arguments as a flat list, with None for each tensor that was left out."""

        def stand_in(argument):
            if not torch.is_tensor(argument):
                return DECODER if type(argument).__name__ == "PyCapsule" else argument
            if not any(argument is known for known in self._originals):
                self._originals.append(argument)
                self.tensors.append(argument.detach().clone(memory_format=torch.contiguous_format))
            return Slot([id(known) for known in self._originals].index(id(argument)))

        table = _C.parameters(kernel.__name__)[len(arguments) :]
        leaves, tree = tree_flatten((arguments, {name: None for name, kind, *_ in table if kind == "Tensor"} | named))
        self.calls.append((kernel, list(map(stand_in, leaves))))
        self._trees.append(tree)

    @functools.cached_property
    def outputs(self):
        """For each tensor that may not be read-only: whether it is only written, and so began as poison."""
        found, tensors = {}, [tensor.clone() for tensor in self.tensors]
        for index, tensor in enumerate(tensors):
            try:
                self.launch([*tensors[:index], HandMade(tensor, flags=READ_ONLY), *tensors[index + 1 :]])
            except ValueError as error:
                assert "is read-only" in str(error)
                found[index] = bool(bytes_around(self.tensors[index]).eq(POISON).all())
        return found

    def launch(self, tensors, change=None, **keywords):
        """`change` is a call's number, a position, and the value to put there."""
        keywords = {"allocate": lambda _, size: TORCH.workspace(self.tensors[0], size)} | keywords
        if self.tensors[0].is_cuda:  # a decoder's step names no tensor from which to learn it
            keywords["stream"] = torch.cuda.current_stream().cuda_stream
        handle = _C.new_decoder()
        for number, (kernel, recorded) in enumerate(self.calls):
            arguments = [tensors[a.index] if type(a) is Slot else handle if a is DECODER else a for a in recorded]
            if change and change[0] == number:
                arguments[change[1]] = change[2]
            arguments, named = tree_unflatten(arguments, self._trees[number])
            if "halves" in named:
                bindings = tuple(_C.bind_half(half)[0] for half in named["halves"][0])
                named |= {key: (bindings, named[key][1]) for key in named.keys() & {"halves", "gradients"}}
            if kernel is _C.decoder_step:  # which has no other tensor to allocate beside
                named["workspace"] = self.tensors[0].new_empty(1, dtype=torch.uint8)
            assert kernel(*arguments, **named, **{"threads": THREADS, "matmul": TORCH.matmul} | keywords) == 0


@functools.cache
def programs_of(name, device, seed):
    """The first call that the case makes of each of its kernels. Halves are bound again at each launch."""
    programs, descriptions, launch, launch_halves, bind_half = {}, {}, TORCH.launch, Binding._launch, _C.bind_half

    def record(kernel, arguments, named):
        if "halves" in named:
            named = named | {"halves": ([descriptions[binding] for binding in named["halves"][0]], named["halves"][1])}
        if "gradients" in named:
            named["gradients"] = (), named["gradients"][1]
        if name == "decoder" or kernel not in programs:
            programs.setdefault(name if name == "decoder" else kernel, Program()).record(kernel, arguments, named)

    def recording(kernel, *arguments, **named):
        function = getattr(kernel, "func", kernel)
        if arguments and type(arguments[0]) is dict:
            arguments, named = (), keywords_of(function, arguments[0])
        record(function, arguments, named)
        launch(kernel, *arguments, **named)

    def recording_halves(binding, kernel, empty, x, named):
        record(kernel, (), {"x": x} | named)
        launch_halves(binding, kernel, empty, x, named)

    def binding(half):
        bound = bind_half(half)
        descriptions[bound[0]] = described(half)
        return bound

    binding_of.cache_clear()
    with (
        mock.patch.object(TORCH, "launch", recording),
        mock.patch.object(Binding, "_launch", recording_halves),
        mock.patch.object(_C, "bind_half", binding),
    ):
        CASES[name](Dice(seed, device, rich=True))
    return list(programs.values())


def raise_bad_indices(device):
    """On CUDA, a bad index makes the next call fail."""
    if device.type == "cuda":
        torch.cuda.current_stream().synchronize()
        x = torch.ones(8, device=device)
        _C.activation_forward(gate=x, function=0, y=x.clone())


def forget_bad_indices(device):
    with contextlib.suppress(IndexError):
        raise_bad_indices(device)


class Bench:
    """Runs a program with all that it writes, and all round that, set to `fill`, and checks what it may touch."""

    def __init__(self, program, fill):
        self.program, self.fill, self.device = program, fill, program.tensors[0].device
        self.tensors = list(program.tensors)
        sizes = {index: tensor.nbytes for index, tensor in enumerate(self.tensors)}
        total = sum(-(-size // GUARD_BYTES) + 1 for size in sizes.values()) + 1
        self.memory = torch.full((total * GUARD_BYTES,), fill, dtype=torch.uint8, device=self.device)
        self.fixed, start = torch.ones_like(self.memory, dtype=torch.bool), GUARD_BYTES
        for index, size in sizes.items():
            piece = self.memory[start : start + size].view(self.tensors[index].dtype)
            self.tensors[index] = piece.view(self.tensors[index].shape)
            if not program.outputs.get(index):
                self.tensors[index].copy_(program.tensors[index])
            self.fixed[start : start + size] = index not in program.outputs
            start += (-(-size // GUARD_BYTES) + 1) * GUARD_BYTES
        self.initial = self.memory.clone()

    def run(self, replaced=None, change=None):
        """The outputs, or the error that refused the call.

        `replaced` is an index, and a function from that tensor to what to pass, the memory that this describes, and
        a function that reads it. The memory has to come from `placed`.
        """
        tensors, readers, own, workspaces = list(self.tensors), {}, None, []
        if replaced:
            index, replace = replaced
            tensors[index], own, readers[index] = replace(tensors[index], self.fill)
            if own is not None and self.program.outputs.get(index):
                bytes_around(own).fill_(self.fill)
            before = None if own is None else bytes_around(own).clone()

        def allocate(_, size):
            if size > MOST_WORKSPACE:
                raise MemoryError
            workspaces.append(placed(self.memory[0].expand(size), offset=3, fill=self.fill))
            return workspaces[-1]

        try:
            self.program.launch(tensors, change, allocate=allocate)
        except REFUSALS as error:
            assert len(self.program.calls) > 1 or torch.equal(self.memory, self.initial), f"it wrote, then said {error}"
            return error
        else:
            forget_bad_indices(self.device)
            assert not (self.memory.ne(self.initial) & self.fixed).any(), "it wrote to an input or a guard"
            for workspace in workspaces:
                guards = bytes_around(workspace).split((GUARD_BYTES + 3, len(workspace), GUARD_BYTES))[::2]
                assert torch.cat(guards).eq(self.fill).all(), "it wrote outside its workspace"
            if own is not None and index in self.program.outputs:
                assert not stray_writes(own, self.fill), "it wrote outside the changed output"
            elif own is not None:
                assert torch.equal(bytes_around(own), before), "it wrote to the changed input"
            given = [i for i in self.program.outputs if tensors[i] is not None]
            return {i: (readers[i]() if i in readers else tensors[i]).clone() for i in given}
        finally:
            self.memory.copy_(self.initial)

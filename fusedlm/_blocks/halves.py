"""Consecutive halves, bound in C, as one autograd node.

A binding holds no tensors, only their places in the tuple that each call brings. Its key is the JSON of what C was
given, so layers that are alike share one, and a compiled or exported graph carries all that it needs.
"""

import functools
import itertools
import json
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import guard_scalar

from fusedlm import _C
from fusedlm._blocks.casts import Casts
from fusedlm._blocks.spec import HalfSpec, Rate, Ref, ScaledNorm, Weight
from fusedlm._compat.torch import (
    Checkpoint,
    alias,
    allocator,
    bare_apply,
    current_checkpoint,
    keeps_graph,
    without_subclass_overrides,
)
from fusedlm._fallback import Unsupported, UnsupportedValueError, refuse, require, run_while_tracing
from fusedlm._ops.autograd import PLAIN_TYPES, can_call_directly
from fusedlm._ops.torch_library import TORCH, obstacle

MOST_HALVES = 2  # in one call
_ALIGNMENT = 128  # elements, at which GEMMs write fastest
_MOST_SIZES = 4096  # of workspaces, that a binding remembers
DTYPES: tuple[torch.dtype, ...] = torch.float32, torch.bfloat16, torch.float16, torch.int32
DTYPES += torch.int64, torch.bool, torch.uint8, torch.int8
DTYPES += torch.float8_e4m3fn, torch.float8_e8m0fnu
_PLAIN = frozenset((*PLAIN_TYPES, type(None)))
Tensors = tuple[Any, ...]  # None stands for an absent one


class Frozen(NamedTuple):
    """A tensor of a packed weight, or a router's bias. It is taken as it is stored, and gets no gradient."""

    tensor: Tensor


def named(value: Any, leaf: Callable[[Any], Any] = lambda value: value) -> Any:
    """Nested NamedTuples as the dicts and lists that C takes. `leaf` may replace a Ref, a Rate or any other value.

    It is given a packed weight's tensors as Frozen. It is not given a member that is None: most are, and each call
    costs torch.compile a millisecond.
    """
    if isinstance(value, (Ref, Rate, ScaledNorm, Frozen)) or not isinstance(value, (tuple, dict)):
        return leaf(value)
    if isinstance(value, dict):
        return {name: None if member is None else named(member, leaf) for name, member in value.items()}
    inner = functools.partial(_frozen, leaf) if isinstance(value, Weight) and value.packing else leaf
    members = [None if member is None else named(member, inner) for member in value]
    return dict(zip(value._fields, members, strict=True)) if hasattr(value, "_fields") else members


def _frozen(leaf: Callable[[Any], Any], value: Any) -> Any:
    return leaf(Frozen(value) if isinstance(value, Tensor) else value)


@run_while_tracing
def _key_of(halves: list[Any]) -> str:
    return json.dumps(halves)


def describe_halves(
    specs: Sequence[HalfSpec],
    read: Callable[[Any], Any],
    call: Mapping[str, Any],
    dtype: torch.dtype,
    are_cast: bool,
    saves_casts: bool = False,
) -> tuple[str, list[Any]]:
    """A binding's key, and the source of each of its tensors: a name in `call`, a weight, a Frozen, or None for a seed.

    `read` gives what a Ref or a Rate stands for. `call` has the cores' inputs, with a string in place of each tensor.
    `are_cast`: the binding will be given copies of the float weights in `dtype`.
    `saves_casts`: Linears in FP8 save their weights' casts for the backward pass.
    """
    sources: list[Any] = []
    halves, leaf = [], functools.partial(_slot, read, sources, dtype if are_cast else None)
    for spec in specs:
        half = named({**spec._asdict(), "core": spec.core.named(call), "dtype": DTYPES.index(dtype)}, leaf)
        half["core"]["kind"] = type(spec.core).__name__
        if saves_casts and "inputs" in (core := _core_with_linears(half)):
            core["saves_casts"] = True
        if _drops(half):
            half["seed"] = [len(sources), DTYPES.index(torch.int64), 1]
            sources.append(None)
        halves.append(half)
    return _key_of(halves), sources


def _core_with_linears(half: dict[str, Any]) -> Any:
    """Beside experts, that is any shared MLP."""
    return half["core"].get("shared") or half["core"]


def _slot(read: Callable[[Any], Any], sources: list[Any], dtype: torch.dtype | None, value: Any) -> Any:
    """A value as `bind_half` takes it. A compiled graph is made for the numbers' present values."""
    if isinstance(value, (Ref, Rate, ScaledNorm)):
        return named(read(value), functools.partial(_slot, read, sources, dtype))
    if not isinstance(value, (Tensor, str, Frozen)):
        return None if value is None else guard_scalar(value)
    sources.append(value)
    if isinstance(value, Frozen):
        value, dtype = value.tensor, None
    require(isinstance(value, str) or value.dtype in DTYPES, "there are no kernels for the dtype of a weight")
    outline = [] if isinstance(value, str) else [DTYPES.index(dtype or value.dtype), *map(guard_scalar, value.shape)]
    return [len(sources) - 1, *outline]


@run_while_tracing
def _drops(value: Any) -> bool:
    if isinstance(value, dict):
        return bool(value.get("dropout")) or any(_drops(member) for member in value.values())
    return isinstance(value, list) and any(_drops(member) for member in value)


class Binding:
    """Making one raises Unsupported unless C has kernels for these halves."""

    def __init__(self, key: str) -> None:
        halves = json.loads(key)
        self.key, self.dtype = key, DTYPES[halves[0]["dtype"]]
        self.has_result = halves[-1]["core"].get("output", True) is not None
        self.handles, *sizes = zip(*map(_C.bind_half, halves), strict=True)
        self.row_bytes, self.fixed_bytes, self.state_cols, self.cast_bytes = map(sum, sizes)
        self.streams = sum(not half["parallel"] for half in halves[1:])  # saved, between two halves in sequence
        self.streams += sum(bool(half["sum_norm"]) for half in halves)
        # Where the state is the only result, just a norm's or a clamp's gradient depends on it.
        self.reads_state = self.has_result or any(map(halves[0]["core"].get, ("q_norm", "k_norm", "clamp")))
        cores = list(map(_core_with_linears, halves))
        self.saves_casts = any("saves_casts" in core for core in cores)
        linears = [group for core in cores for group in (core.get("inputs", ()), [core.get("output")])]
        in_fp8 = [[each["weight"] for each in group if each and each["fp8"]] for group in linears]
        self.fp8_places = [weight["data"][0] for group in in_fp8 for weight in group]
        # Bindings in which this is the same can share kept casts.
        self.cast_layout = repr([[(each["data"][1:], each["transposed"]) for each in group] for group in in_fp8])
        # The inputs' gradients come from one GEMM if they lie end to end, and their biases' from one sum.
        groups = [[each for each in core.get("inputs", ()) if not each["weight"]["transposed"]] for core in cores]
        self.neighbours = [[each["weight"]["data"][0] for each in group] for group in groups]
        self.neighbours += [[each["bias"][0] for each in group if each["bias"]] for group in groups]
        routings = filter(None, (half["core"].get("routing") for half in halves))
        self.forward_only = {routing["choice_bias"][0] for routing in routings if routing["choice_bias"]}
        self.workspace_bytes: dict[tuple[Any, int], int] = {}
        self.gradient_plans: dict[tuple[bool, ...], list[Any]] = {}

    def __call__(
        self,
        x: Tensor,
        tensors: Tensors,
        unchecked: Tensors | None = None,
        is_last: bool = False,
        casts: Casts | None = None,
    ) -> Tensors:
        """y and the state, of which either may be None. Tensors that are not `unchecked` are known to be plain.

        `is_last`: a checkpoint is being recomputed, and will probably stop once this call has saved its tensors. So y
        is put off until then, and costs a second pass if it is wanted after all.
        `casts`: where weights in FP8 may stay cast. A call that is traced, or that saves its casts, leaves it alone.
        """
        if x.ndim != 3:
            raise UnsupportedValueError(f"x has {x.ndim} dimensions, but must be [batch, seq, width]")
        if not can_call_directly((x, *(tensors if unchecked is None else unchecked))):
            return _run_through_operator(self.key, self.has_result, self.state_cols > 0, x, tensors)
        if torch.is_grad_enabled():
            for tensor in (x, *tensors):
                if tensor is not None and tensor.requires_grad:
                    y, state = _apply((self, is_last, casts), x, *tensors)
                    if is_last:
                        self.forward(x, tensors, saves=False, y=y)
                    return y, state
        return self.forward(x, tensors, saves=False, casts=casts)[:2]

    def saved_bytes(self, x: Tensor) -> int:
        batch, seq, width = x.shape
        return batch * seq * (self.row_bytes + self.streams * width * x.element_size()) + self.fixed_bytes

    def outputs(self, x: Tensor, saves: bool, empty: Callable[..., Tensor]) -> Tensors:
        (batch, seq, width), cols = x.shape, self.state_cols
        return (
            empty((batch, seq, width), (seq * width, width, 1), x.dtype) if self.has_result else None,
            empty((batch, seq, cols), (seq * cols, cols, 1), self.dtype) if cols else None,
            empty((self.saved_bytes(x),), (1,), torch.uint8) if saves else None,
        )

    def forward(self, x: Tensor, tensors: Tensors, saves: bool, casts: Casts | None = None, **changes: Any) -> Tensors:
        empty = allocator(x)
        y, state, saved = outputs = self.outputs(x, saves, empty)
        arguments = {"halves": (self.handles, tensors), "y": y, "state": state, "saved": saved, **changes}
        if casts and self._can_keep(casts):
            with casts.lent(self.cast_layout, self.cast_bytes, x, saved, backward=False) as more:
                self._launch(_C.halves_forward, empty, x, arguments | more)
        else:
            self._launch(_C.halves_forward, empty, x, arguments)
        return outputs

    def backward(
        self, incoming: Tensors, kept: Tensors, needs: tuple[bool, ...], joins: bool, casts: Casts | None = None
    ) -> list[Any]:
        """The gradients of x and of each tensor. With `joins`, some may share memory, and `saved` may be spent."""
        (dy, dstate), (x, state, saved), tensors, empty = incoming, kept[:3], kept[3:], allocator(kept[0])
        gradients: list[Any] = [None] * len(tensors)
        plan = self.gradient_plans.get(needs) if joins else None
        for size, dtype, views in plan or self._plan_gradients(tensors, needs, joins):
            whole = empty((size,), (1,), dtype)
            for place, shape, strides, start in views:
                gradients[place] = alias(whole, shape, strides, start)
        batch, seq, width = x.shape
        dx = empty((batch, seq, width), (seq * width, width, 1), x.dtype) if needs[0] else None
        if dy is None and self.has_result:  # only the state was used
            dy = torch.zeros_like(x)
        state = state if self.reads_state else dstate  # which has its shape
        arguments = {"halves": (self.handles, tensors), "state": state, "dy": dy, "dstate": dstate}
        is_spent = joins and not keeps_graph() and saved.is_contiguous() and saved.storage_offset() % 16 == 0
        arguments["spent" if is_spent else "saved"] = saved
        arguments["dx"], arguments["gradients"] = dx, (self.handles, tuple(gradients))
        arguments["deterministic"] = torch.are_deterministic_algorithms_enabled()
        if casts and self._can_keep(casts):
            with casts.lent(self.cast_layout, self.cast_bytes, x, saved, backward=True) as more:
                self._launch(_C.halves_backward, empty, x, arguments | more)
        else:
            self._launch(_C.halves_backward, empty, x, arguments)
        return [dx, *gradients]

    def _can_keep(self, casts: Casts) -> bool:
        return 0 < self.cast_bytes <= casts.most_bytes and not self.saves_casts

    def _plan_gradients(self, tensors: Tensors, needs: tuple[bool, ...], joins: bool) -> list[Any]:
        """For each allocation: its size and dtype, and the place, shape, strides and start of each gradient in it.

        An alias costs the host a third of an allocation. Vectors are kept apart, since a user may hold on to those.
        """
        wanted = {place: tensor for place, tensor in enumerate(tensors) if needs[1 + place]}
        runs = [[place for place in places if place in wanted] for places in self.neighbours]
        pools: dict[Any, list[Any]] = {}
        for run in runs + [[place] for place in wanted if not any(place in run for run in runs)]:
            for place in run:
                shape, dtype = tuple(wanted[place].shape), wanted[place].dtype
                pool = pools.setdefault((dtype, len(shape)) if joins and len(shape) < 3 else place, [0, dtype, []])
                start = pool[0] + (-pool[0] % _ALIGNMENT if place == run[0] else 0)
                pool[0] = start + math.prod(shape)
                pool[2].append((place, shape, tuple(math.prod(shape[i + 1 :]) for i in range(len(shape))), start))
        plan = list(pools.values())
        if joins and all(tensor.dim() < 3 for tensor in wanted.values()):  # an activation's size may change
            self.gradient_plans[needs] = plan
        return plan

    def _launch(self, kernel: Any, empty: Callable[..., Tensor], x: Tensor, arguments: dict[str, Any]) -> None:
        """Knowing the size of the workspace spares C a dry run."""
        form = kernel, x.numel()
        size = self.workspace_bytes.get(form)

        def allocate(_: Tensor, size: int) -> Tensor:
            if len(self.workspace_bytes) >= _MOST_SIZES:
                self.workspace_bytes.clear()
            self.workspace_bytes[form] = size
            return empty((size,), (1,), torch.uint8)

        if not x.is_cuda:
            arguments.update(threads=TORCH.threads(), matmul=TORCH.matmul)
        elif self.dtype is torch.float32:
            arguments["allow_tf32"] = TORCH.allows_tf32(x)
        else:
            arguments |= TORCH.gemm_switches()
        workspace = empty((size,), (1,), torch.uint8) if size else None
        kernel(x=x, workspace=workspace, allocate=allocate, copy=TORCH.copy, **arguments)


binding_of = functools.lru_cache(1024)(Binding)


@run_while_tracing
def _outline_of(key: str) -> tuple[str, bool, bool]:
    """Any refusal, and whether there is a result and a state. torch.compile cannot look into a binding."""
    try:
        binding = binding_of(key)
    except Unsupported as refusal:
        return refusal.args[0], False, False
    return "", binding.has_result, binding.state_cols > 0


def bind(key: str) -> Callable[..., Tensors]:
    if not torch.compiler.is_compiling():
        return binding_of(key)
    reason, has_result, has_state = _outline_of(key)
    refuse(reason)
    return functools.partial(_run_through_operator, key, has_result, has_state)


def detached(weights: Sequence[Tensor], frozen: Sequence[int]) -> Tensors:
    """bitsandbytes keeps its codes in a subclass of Parameter, and FP8 tensors may require a gradient.

    The codes' cannot be given. Such a call is left to the leaf, which says so if a backward pass comes.
    """
    if not frozen:
        return tuple(weights)
    plain = list(weights)
    with without_subclass_overrides():
        for place in frozen:
            if (needs_grad := (weight := plain[place]).requires_grad) or type(weight) is not Tensor:
                trains = needs_grad and weight.dtype == torch.float8_e4m3fn
                require(not (trains and torch.is_grad_enabled()), "an FP8 weight is not frozen")
                plain[place] = weight.detach()
    return tuple(plain)


def run_once(spec: HalfSpec, x: Tensor, inputs: Mapping[str, Tensor], dtype: torch.dtype) -> Tensor:
    """The result of a half that holds its own tensors and has no dropout. Nothing is kept but the binding."""
    key, sources = describe_halves([spec], lambda value: value, {name: name for name in inputs}, dtype, False)
    frozen = [place for place, source in enumerate(sources) if isinstance(source, Frozen)]
    found = [inputs[s] if isinstance(s, str) else s.tensor if isinstance(s, Frozen) else s for s in sources]
    refuse(obstacle(*(tensors := detached(found, frozen))))
    return bind(key)(x, tensors)[0]


def _gradients(
    ctx: Any, dy: Tensor | None, dstate: Tensor | None, needs: tuple[bool, ...], was_direct: bool
) -> list[Any]:
    if torch.is_grad_enabled():
        raise RuntimeError("fusedlm's layer has no second derivative, so create_graph must be False")
    kept = ctx.saved_tensors  # which hooks may have replaced
    if was_direct and can_call_directly((dy, dstate)) and _PLAIN.issuperset(map(type, kept)):
        return ctx.binding.backward((dy, dstate), kept, needs, joins=True, casts=ctx.casts)
    found = iter(_backward_operator(ctx.binding.key, dy, dstate, *kept[:3], list(kept[3:]), list(needs)))
    return [next(found) if need else None for need in needs]


def _keep(ctx: Any, binding: Binding, x: Tensor, state: Any, saved: Tensor, tensors: Sequence[Tensor]) -> None:
    ctx.binding = binding
    ctx.set_materialize_grads(False)
    if binding.forward_only:  # balancing may update a router's bias in place before the backward pass
        tensors = [torch.empty_like(t) if place in binding.forward_only else t for place, t in enumerate(tensors)]
    ctx.save_for_backward(x, state if binding.state_cols and binding.reads_state else None, saved, *tensors)


class Halves(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: tuple[Binding, bool, Casts | None], x: Tensor, *tensors: Tensor) -> Tensors:
        binding, only_saves, ctx.casts = call
        saves = not (binding.saves_casts and current_checkpoint() is Checkpoint.FIRST_RUN)
        y, state, saved = binding.forward(x, tensors, saves, ctx.casts, only_saves=only_saves)
        if not saves:
            saved = allocator(x)((binding.saved_bytes(x),), (0,), torch.uint8)
        _keep(ctx, binding, x, state, saved, tensors)
        return y, state

    @staticmethod
    def backward(ctx: Any, dy: Tensor | None, dstate: Tensor | None) -> Tensors:
        if ctx.casts:
            ctx.casts.awaits_backward = False
        return None, *_gradients(ctx, dy, dstate, ctx.needs_input_grad[1:], was_direct=True)


_apply = bare_apply(Halves)

# ---- The same as operators, for whatever records the call. An empty tensor stands for an absent output. ----


@torch.library.custom_op("fusedlm::halves", mutates_args=())
def _operator(key: str, x: Tensor, tensors: list[Tensor], saves: bool) -> tuple[Tensor, Tensor, Tensor]:
    return _filled(x, binding_of(key).forward(x, tuple(tensors), saves))


@torch.library.custom_op("fusedlm::halves_backward", mutates_args=())
def _backward_operator(
    key: str,
    dy: Tensor | None,
    dstate: Tensor | None,
    x: Tensor,
    state: Tensor | None,
    saved: Tensor,
    tensors: list[Tensor],
    needs: list[bool],
) -> list[Tensor]:
    gradients = binding_of(key).backward((dy, dstate), (x, state, saved, *tensors), tuple(needs), joins=False)
    return list(itertools.compress(gradients, needs))


def _filled(x: Tensor, outputs: Tensors) -> Any:
    return tuple(x.new_empty(0) if output is None else output for output in outputs)


@_operator.register_fake
def _(key: str, x: Tensor, tensors: list[Tensor], saves: bool) -> Any:
    return _filled(x, binding_of(key).outputs(x, saves, lambda shape, _, dtype: x.new_empty(shape, dtype=dtype)))


@_backward_operator.register_fake
def _(key: str, dy: Any, dstate: Any, x: Tensor, state: Any, saved: Any, tensors: list[Tensor], needs: Any) -> Any:
    return [tensor.new_empty(tensor.shape) for tensor in itertools.compress((x, *tensors), needs)]


def _set_up(ctx: Any, inputs: Tensors, output: Tensors) -> None:
    key, x, tensors, _ = inputs
    _keep(ctx, binding_of(key), x, output[1], output[2], tensors)
    ctx.needs = tuple(tensor.requires_grad for tensor in (x, *tensors))


def _differentiate(ctx: Any, dy: Tensor | None, dstate: Tensor | None, _: None) -> Tensors:
    binding = ctx.binding
    dx, *others = _gradients(
        ctx, dy if binding.has_result else None, dstate if binding.state_cols else None, ctx.needs, was_direct=False
    )
    return None, dx, others, None


_operator.register_autograd(_differentiate, setup_context=_set_up)


def _run_through_operator(key: str, has_result: bool, has_state: bool, x: Tensor, tensors: Tensors, *_: Any) -> Tensors:
    refuse(obstacle(x, *tensors))
    saves = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in (x, *tensors))
    y, state, _ = _operator(key, x, list(tensors), saves)
    return y if has_result else None, state if has_state else None

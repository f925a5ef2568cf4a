"""Runs a stand-in for a layer, whose leaves answer with random numbers, and records what passes between them."""

import functools
from collections import Counter
from collections.abc import Callable, Collection, Mapping
from types import FunctionType
from typing import Any, NamedTuple, NoReturn

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fusedlm._blocks.cores.per_layer_input import PER_LAYER
from fusedlm._blocks.spec import Given, Opaque, Path, Rate, Ref, X
from fusedlm._blocks.trace import Call, Trace
from fusedlm._compat import transformers as routes
from fusedlm._compat.reflection import globals_used
from fusedlm._compat.torch import tree_leaves
from fusedlm._fallback import require
from fusedlm._hf.documents.caches import NAMES as CACHE_NAMES
from fusedlm._hf.layers.spec import LOANS, MASK, NUMBER, POSITIONS, TABLES, Arguments, Part, child
from fusedlm._hf.leaves.attention import FusedAttention, require_heads
from fusedlm._hf.leaves.delta_net import SILU, redirected
from fusedlm._hf.leaves.rope import COMPLEX
from fusedlm._hf.rebind import rebind
from fusedlm._hf.recognise.code import SCALARS, is_stock
from fusedlm._hf.recognise.probe import agree, random, rows, stand_in, their_errors_refused

_BATCH = 2, 12  # as `rows` has
_TOLERANCES = {torch.float64: 1e-6, torch.bfloat16: 3e-2}  # the two GELUs differ by about 1e-4
_OTHERS = "fusedlm_other_keywords"  # stands for whatever else a layer's `**kwargs` may hold
_CLAMPS = (torch.clamp, Tensor.clamp, Tensor.clamp_)
_TIMES_IN_PLACE = (Tensor.mul_, Tensor.__imul__)
_SQUEEZES = (torch.squeeze, Tensor.squeeze, Tensor.squeeze_)
_READS_MORE = "it reads the positions, the mask, or weights outside its projections and norms"


class Subject(NamedTuple):
    """A layer to be traced."""

    layer: nn.Module
    parts: Mapping[Path, Part]
    attentions: Mapping[Path, FusedAttention]
    numbered: bool  # its modules may read their place in the stack
    numbers_read: list[Path]  # otherwise, those that have tried
    delta_nets: Collection[Path] = ()


class QueryScale(NamedTuple):
    """`function(positions, *constants)` gives a factor for each token's q, as [batch, 1, seq, 1]."""

    function: Callable[..., Tensor]
    constants: tuple[Any, ...]

    def __call__(self, positions: Tensor, batch: int, dtype: torch.dtype) -> Tensor:
        """As the kernels take it, after the rounding that the model gives it."""
        return self.function(positions, *self.constants)[:, 0, :, 0].to(dtype).float().expand(batch, -1).contiguous()


class _Sealed:
    """A value that the layer may pass along, and do nothing else with."""

    def __init__(self, meaning: Any = None, on_read: Callable[[], None] = lambda: None) -> None:
        self.meaning, self.on_read = meaning, on_read

    def _refuse(self, *others: object) -> NoReturn:
        self.on_read()
        raise TypeError("the layer reads this value")

    __bool__ = __eq__ = __ne__ = __lt__ = __le__ = __gt__ = __ge__ = __hash__ = __index__ = __float__ = _refuse
    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __mod__ = __floordiv__ = __truediv__ = _refuse


class _Tables(tuple[_Sealed, ...]):
    """cos and sin, or else one complex tensor."""

    def to(self, device: torch.device) -> "_Tables":
        require(isinstance(device, torch.device), _READS_MORE)
        return self


class _Loans(_Sealed):
    """The dict in which layers share keys and values."""

    def __init__(self, lend: Callable[..., Any], borrow: Callable[[str], Any]) -> None:
        super().__init__()
        self.lend, self.borrow = lend, borrow

    def __setitem__(self, name: Any, pair: Any) -> None:
        require(type(name) is str and type(pair) is tuple and len(pair) == 2, _READS_MORE)
        self.lend(name, *pair)

    def __getitem__(self, name: Any) -> Any:
        require(type(name) is str, _READS_MORE)
        return self.borrow(name)


class _Mode(int):
    """A stand-in's `training`, which tells `F.dropout` whose it is."""

    owner: Path


class _Stub(nn.Module):
    def __init__(self, forward: Callable[..., Any], **attributes: Any) -> None:
        super().__init__()
        vars(self).update(attributes, forward=forward)


class Recorder(TorchFunctionMode):
    """One call: in training with a mask and a cache, or else with neither.

    `opaque` has the children that are not looked into, each with the length of the tuple that it returns, or 0.
    """

    def __init__(
        self, subject: Subject, opaque: Mapping[Path, int], training: bool, dtype: torch.dtype, has_tables: bool = True
    ) -> None:
        super().__init__()
        self.opaque, self.training, self.dtype = opaque, training, dtype
        self.trace, self.windows = Trace([], self._same), set[Any]()
        self.bounds: dict[int, Ref] = {}  # by the id of what stands for such a buffer
        inner = {path: fusion for path, fusion in subject.attentions.items() if path[:1] not in opaque}
        keywords = [name for fusion in inner.values() for name in fusion.dispatcher.foreign_keywords]  # type: ignore[union-attr]
        keywords += ["is_causal", "output_attentions", "softcap"] * bool(inner)
        nets = [path for path in subject.delta_nets if path[:1] not in opaque]
        forwards = [subject.parts[path].kind.forward for path in (*inner, *nets)]
        arguments = Arguments.of(type(subject.layer), forwards, keywords + ["seq_idx"] * bool(nets))

        self.arguments, self.tables = arguments, _Tables((_Sealed(), _Sealed()))
        self.given: dict[str, Any] = {name: _Sealed() for name in arguments.understood - {arguments.positional[0]}}
        known: dict[Any, Any] = {
            MASK: _Sealed() if training else None,
            TABLES: self.tables if has_tables else None,
            arguments.cache: self if training else None,
            LOANS: _Loans(self._lend, functools.partial(self._borrow, [child(subject.layer, path) for path in inner])),
        }
        if PER_LAYER in self.given and (width := getattr(subject.layer, "hidden_size_per_layer_input", 0)):
            self.trace.inputs[PER_LAYER] = self._random(*_BATCH, width)
            known[PER_LAYER] = self.trace.inputs[PER_LAYER].clone()
        self.given |= {name: known[name] for name in self.given.keys() & known.keys()}
        others = {_OTHERS: _Sealed()} if "use_cache" in self.given and "kwargs" in arguments.foreign else {}
        self.x = self._random(*_BATCH, _width_of(subject))
        twin = self._stand_in(subject, subject.layer, ())
        self.gains = {
            name: torch.ones(1, dtype=dtype)
            for name, buffer in subject.layer.named_buffers(recurse=False)
            if buffer.shape == (1,)
        }
        vars(twin).update(self.gains)
        with their_errors_refused(_READS_MORE, subject.layer), self:
            self.result = twin.forward(self.x.clone(), **self.given, **others)

    def _same(self, actual: Any, expected: Tensor) -> bool:
        """Some layers flatten their tokens."""
        if not isinstance(actual, Tensor) or actual.dtype != self.dtype or actual.numel() != expected.numel():
            return False
        is_alike = actual.size(-1) == expected.size(-1)
        return is_alike and agree(actual.reshape(expected.shape), expected, _TOLERANCES[self.dtype])

    def _random(self, *shape: int) -> Tensor:
        return rows(torch.Size(shape).numel() // torch.Size(_BATCH).numel(), 1e-2).to(self.dtype).view(shape)

    def _answer(self, role: str, subject: Any, *given: Tensor, shape: tuple[int, ...] = ()) -> list[Tensor]:
        """Records a call. Its results have `shape`, or else the shapes of its inputs."""
        results = (self._random(*shape),) if shape else tuple(self._random(*x.shape) for x in given)
        self.trace.calls.append(Call(role, subject, tuple(x.clone() for x in given), results))
        return [x.clone() for x in results]

    def _answer_by_head(self, role: str, subject: Any, *given: Tensor, shape: tuple[int, ...] = ()) -> list[Tensor]:
        """The model has [batch, heads, seq, dim], and a trace [batch, seq, heads, dim]."""
        return [
            x.transpose(1, 2) for x in self._answer(role, subject, *(x.transpose(1, 2) for x in given), shape=shape)
        ]

    def _stand_in(self, subject: Subject, module: nn.Module, path: Path) -> nn.Module:
        """Stand-ins are cycles, which must not keep the layer's weights."""
        if path in self.opaque:
            return _Stub(functools.partial(self._call_opaque, path))
        part = subject.parts[path]
        if part.gate:
            require(len(path) == 1, _READS_MORE)
            return _Stub(lambda *given: self._answer("experts", Ref(path), *given, shape=given[0].shape)[0])
        if features := part.features:
            return _Stub(lambda x: self._answer("projection", Ref(path), x, shape=(*x.shape[:-1], features[0]))[0])
        if part.gates:
            return _Stub(lambda x, gate: self._answer("gated_norm", Ref(path), x, gate, shape=x.shape)[0])
        if part.norm:
            return _Stub(lambda x: self._answer("norm", Ref(path), x)[0])
        if part.kind is nn.Dropout:
            return _Stub(lambda x: self._answer("dropout", Ref(path), x)[0], p=_Sealed(Ref(path)))
        mode = _Mode(self.training)
        mode.owner = path
        children = {name: self._stand_in(subject, inner, (*path, name)) for name, inner in module.named_children()}
        twin = stand_in(module, **children, training=mode, gradient_checkpointing=False)
        twin._modules.update(children)
        for name, buffer in module.named_buffers(recurse=False, remove_duplicate=False):
            if buffer.dim() == 0:  # a clamp may take it as a bound
                vars(twin)[name] = bound = torch.zeros((), dtype=self.dtype)
                self.bounds[id(bound)] = Ref(path, name, is_frozen=True)
        if not subject.numbered and NUMBER in vars(twin):
            vars(twin)[NUMBER] = _Sealed(Ref(path, NUMBER), functools.partial(subject.numbers_read.append, path))
        if fusion := subject.attentions.get(path):
            functions = {name: f for name, f in globals_used(part.kind.forward).items() if type(f) is FunctionType}
            overrides = {name: functools.partial(self._call_function, f) for name, f in functions.items()}
            rotations = fusion.recipe["rotations"]
            overrides |= {name: functools.partial(self._rotate, layouts) for name, layouts in rotations.items()}
            overrides |= routes.redirections(part.kind, functools.partial(self._attend, path, fusion))
            forward = functools.partial(rebind(part.kind.forward, overrides), twin)
            vars(twin).update(forward=forward, _kernel_funcs=vars(module).get("_kernel_funcs"))
        if len(path) == 1 and any(each.gate for each in subject.parts.values()):  # it may be their router
            for name, weight in module.named_parameters(recurse=False):
                if len(shape := getattr(weight, "ds_shape", weight.shape)) == 1:
                    vars(twin)[name] = self.trace.weights[Ref(path, name)] = random(*shape).to(self.dtype)
        if path in subject.delta_nets:
            self._equip_delta_net(module, twin, path)
        return twin

    def _equip_delta_net(self, module: nn.Module, twin: nn.Module, path: Path) -> None:
        """It gets random weights, by which the calls of its convolution and its rule show where theirs come from."""
        weights: dict[Ref, Tensor] = {}
        for inner in ((), *((name,) for name, each in module.named_children() if type(each) is nn.Conv1d)):
            for name, weight in child(module, inner).named_parameters(recurse=False):
                values = random(*getattr(weight, "ds_shape", weight.shape)).to(self.dtype)
                vars(child(twin, inner))[name] = weights[Ref((*path, *inner), name)] = values

        def conv(_: Any, x: Tensor, weight: Tensor, bias: Any = None, activation: Any = None, **options: Any) -> Tensor:
            source = next((ref for ref, each in weights.items() if each.equal(weight[:, None])), None)
            is_usual = source and bias is None and activation in SILU and options.get("dilation", 1) == 1
            require(is_usual, "its convolution has a bias, or another activation than SiLU")
            return self._answer("conv", source, x.mT)[0].mT

        def rule(_: Any, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, **options: Any) -> Any:
            is_usual = options.get("use_qk_l2norm_in_kernel") is True and options.get("initial_state") is None
            require(is_usual, "its rule has no l2 norm, or a state of its own")
            own = {ref: each for ref, each in weights.items() if each.shape == g.shape[2:]}
            return self._answer("rule", (path, own), q, k, v, g, beta, shape=v.shape)[0], None

        forward = functools.partial(redirected(type(module).forward, rule, conv, conv), twin)
        vars(twin).update(
            forward=functools.partial(self._call_delta_net, forward), _kernel_funcs=vars(module).get("_kernel_funcs")
        )

    def _call_delta_net(self, forward: Callable[..., Tensor], /, *args: Any, **kwargs: Any) -> Tensor:
        """The leaf's probe has shown what it does with the mask and the keywords, if it is given them."""
        caches = [kwargs.pop(name) for name in CACHE_NAMES if name in kwargs]
        is_given_all = caches == [self.given.get(self.arguments.cache or "")] and _OTHERS in kwargs
        require(is_given_all and kwargs.pop(MASK, self) is self.given.get(MASK), _READS_MORE)
        return forward(*args, **kwargs)

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """No number that a trace could show tells a rate of dropout, a clamp's limit, or a squeeze that did nothing."""
        kwargs = kwargs or {}
        if function is F.dropout:
            mode, p = kwargs["training"], kwargs["p"]
            require(isinstance(mode, _Mode) or not mode or not p, "its dropout does not follow its mode")
            return (
                self._answer("dropout", Rate(mode.owner, p), args[0])[0] if p and isinstance(mode, _Mode) else args[0]
            )
        for name, gain in self.gains.items():
            if any(gain is each for each in tree_leaves((args, kwargs))):
                require(function in _TIMES_IN_PLACE and args[0] is not gain, _READS_MORE)
                return args[0].copy_(self._answer("gain", Ref((), name, is_frozen=True), args[0])[0])
        if self.bounds and any(id(each) in self.bounds for each in tree_leaves((args, kwargs))):
            operands = [*args, *(kwargs[name] for name in ("min", "max") if name in kwargs)]
            refs = [self.bounds.get(id(each)) for each in operands]
            is_clip = function in (torch.clamp, Tensor.clamp) and "out" not in kwargs
            require(is_clip and [*map(bool, refs)] == [False, True, True], _READS_MORE)
            return self._answer("clip", tuple(refs[1:]), args[0])[0]
        if function in _SQUEEZES:
            _require_fixed_axes(*args, **kwargs)
        if function not in _CLAMPS:
            return function(*args, **kwargs)
        bounds = dict(zip(("min", "max"), args[1:], strict=False), **kwargs)
        limit: Any = bounds.get("max")
        is_usual = type(limit) in (int, float) and limit > 0 and bounds.get("min") == -limit
        require(is_usual, "it has a clamp of another kind")
        (result,) = self._answer("clamp", float(limit), args[0])
        return args[0].copy_(result) if function is Tensor.clamp_ else result

    def _call_opaque(self, path: Path, /, *args: Any, **kwargs: Any) -> Any:
        (x,) = [value for value in (*args, *kwargs.values()) if isinstance(value, Tensor)]
        require(x.shape == self.x.shape, _READS_MORE)

        def meaning(value: Any) -> Any:
            if isinstance(value, _Sealed) and value.meaning:
                value.on_read()
            name = next((name for name, given in self.given.items() if given is value), None)
            require(value is x or name or isinstance(value, SCALARS), _READS_MORE)
            return X if value is x else value if isinstance(value, SCALARS) else Given(name or "")

        named = tuple((name, meaning(value)) for name, value in sorted(kwargs.items()) if name != _OTHERS)
        (y,) = self._answer("opaque", Opaque(path, tuple(map(meaning, args)), named, _OTHERS in kwargs), x)
        return (y, *(_Sealed() for _ in range(1, self.opaque[path]))) if self.opaque[path] else y

    def _call_function(self, function: FunctionType, /, *args: Any, **kwargs: Any) -> Any:
        """A function of the modeling file, which may turn the positions into a factor for each query."""
        if not args or args[0] is not self.given.get(POSITIONS, self):
            return function(*args, **kwargs)
        scale, positions = QueryScale(function, args[1:]), torch.randint(2**20, _BATCH)
        require(
            is_stock(function) and not kwargs and function(positions, *args[1:]).shape == (2, 1, 12, 1), _READS_MORE
        )
        alone = scale(positions.view(-1, 1), positions.numel(), torch.float32).view(_BATCH)
        require(torch.equal(scale(positions, 2, torch.float32), alone), _READS_MORE)
        factors = 0.5 + torch.rand(*_BATCH, 1, 1).to(self.dtype)
        self.trace.calls.append(Call("query_scale", scale, (), (factors,)))
        return factors.transpose(1, 2).clone()

    def _rotate(self, layouts: Mapping[Any, Any], /, *args: Any, unsqueeze_dim: int | None = None) -> Any:
        is_complex = args[-1] is self.tables
        *heads, cos, sin = (*args[:-1], *self.tables) if is_complex else args
        layout: Any = layouts.get(COMPLEX if is_complex else (len(heads), 3, unsqueeze_dim))
        require(layout and cos is self.tables[0] and sin is self.tables[1], "it rotates q and k in a way of its own")
        results = (self._answer_by_head if layout.heads_axis == 1 else self._answer)("rope", layout, *heads)
        return results[0] if len(heads) == 1 else results

    def _lend(self, name: str, k: Tensor, v: Tensor) -> None:
        self.trace.calls.append(Call("lend", name, tuple(x.transpose(1, 2).clone() for x in (k, v)), ()))

    def _borrow(self, attentions: list[nn.Module], name: str) -> Any:
        """Their shape follows from that of q, which must be the latest result."""
        require(len(attentions) == 1 and self.trace.calls and self.trace.calls[-1].role == "rope", _READS_MORE)
        batch, seq, heads, dim = self.trace.calls[-1].results[0].shape
        shape = batch, seq, heads // getattr(attentions[0], "num_key_value_groups", 1), dim
        self.trace.calls.append(Call("borrow", name, (), pair := (self._random(*shape), self._random(*shape))))
        return tuple(x.clone().transpose(1, 2) for x in pair)

    def update(self, k: Tensor, v: Tensor, slot: Any, *args: Any, **kwargs: Any) -> list[Tensor]:
        """As the layer's cache."""
        return self._answer_by_head("cache", slot.meaning if isinstance(slot, _Sealed) else slot, k, v)

    def _attend(self, path: Path, fusion: Any, _: Any, /, module: Any, *tensors: Any, **options: Any) -> Any:
        names, dispatcher = ("query", "key", "value", MASK), fusion.dispatcher
        q, k, v, mask = *tensors, *map(options.pop, names[len(tensors) :])
        foreign = [options[name] for name in dispatcher.foreign_keywords & options.keys()]
        is_plain = mask is self.given.get(MASK) and all(option is None or option is False for option in foreign)
        require(is_plain, "it gives attention a mask or an option of its own")
        require_heads(q, k, v)
        scale, rate, causal = options.get("scaling"), options.get("dropout", 0.0), options.get("is_causal")
        is_positive = scale is None or (isinstance(scale, (int, float)) and scale > 0)
        require(is_positive and isinstance(rate, (int, float, _Sealed)), "its scale is no positive number")
        rate = rate.meaning if isinstance(rate, _Sealed) else float(rate)
        self.windows.add(options.get("sliding_window"))
        fields = {
            "module": path,
            "scale": q.size(3) ** -0.5 if scale is None else float(scale),
            "softcap": (dispatcher.softcaps and options.get("softcap")) or 0.0,
            "sinks": Ref(path, "sinks") if fusion.recipe["has_sinks"] else None,
            "dropout": rate and Rate(path, rate),
            "causal": bool(getattr(module, "is_causal", True) if causal is None else causal),
        }
        (out,) = self._answer_by_head("attention", fields, q, k, v, shape=(*q.transpose(1, 2).shape[:3], v.size(3)))
        return out.transpose(1, 2), None


def _require_fixed_axes(input: Tensor, *axes: Any, **named: Any) -> None:
    """A squeeze must name its axes and drop them all here. Any other acts on some batches only, as on a single row."""
    sizes = {input.size(axis) for axis in tree_leaves((axes, named))}
    require(sizes == {1}, "it squeezes an axis that only some inputs lose")


def _width_of(subject: Subject) -> int:
    """The commonest size in it. Where all its cores are opaque, any would do."""
    sizes = Counter(size for part in subject.parts.values() for size in part.features or ())
    return getattr(subject.layer, "hidden_size", 0) or (sizes.most_common(1) or [(16, 0)])[0][0]

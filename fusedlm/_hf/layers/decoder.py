"""A recognised layer's forward. A call that its halves cannot serve runs the layer's own, on fused leaves."""

import functools
import inspect
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fusedlm._blocks.cores.attention import Attention
from fusedlm._blocks.cores.latent_attention import LatentAttention
from fusedlm._blocks.cores.per_layer_input import PER_LAYER
from fusedlm._blocks.experts import AUTOCAST, Experts
from fusedlm._blocks.spec import Given, HalfSpec, X
from fusedlm._compat import transformers as routes
from fusedlm._compat.torch import Checkpoint, current_checkpoint
from fusedlm._fallback import Unsupported, refuse, require
from fusedlm._hf import context
from fusedlm._hf.documents.splitting import without_boundaries
from fusedlm._hf.experts import recording
from fusedlm._hf.experts.holder import FusedHolder
from fusedlm._hf.experts.leaf import leaf_of
from fusedlm._hf.layers import caches, fp8, loans
from fusedlm._hf.layers.casts import Keeper, saves_casts
from fusedlm._hf.layers.program import EXCHANGED, Exchange, Form, Fused, Programs, RouterCall
from fusedlm._hf.layers.recognition import ACTIVATIONS, recognise, with_experts
from fusedlm._hf.layers.spec import HIDDEN, LOANS, MASK, POSITIONS, TABLES, LayerSpec, child
from fusedlm._hf.leaves.attention import Dispatcher, holds_one_block
from fusedlm._hf.leaves.delta_net import DOCUMENTS, Spans, slow_rule
from fusedlm._hf.masks.patterns import CompactMask, pattern_of
from fusedlm._hf.patch import SWITCHED_OFF, Plan
from fusedlm._hf.rebind import Argument, Rebinding
from fusedlm._hf.recognise.probe import Disguised
from fusedlm._hf.switches import Switches
from fusedlm._ops.torch_library import TORCH, float_obstacle

LAYER, HALF = "layer", "half"  # in a report: every half is in C, or some are


def _checkpoints(forward: Callable[..., Any]) -> bool:
    """The newest transformers wraps a layer's forward in its checkpoint. Older ones wrap the whole call."""
    return hasattr(forward, "__wrapped__") and "_gradient_checkpointing_func" in forward.__code__.co_names


class Repadding(NamedTuple):
    """Takes the place of the mask in a layer that is given a packed row, but whose `mixers` need the padded batch."""

    mask: Any
    mixers: frozenset[str]
    packing: Any

    def view(self, layer: nn.Module) -> Any:
        view = Disguised(layer, {})
        vars(view).update({name: functools.partial(self._call, layer._modules[name]) for name in self.mixers})
        return view

    def _call(self, mixer: Any, /, *args: Any, **kwargs: Any) -> Any:
        """The hidden states come first, by position or as the one keyword that names them."""
        if args:
            args = self.packing.unpack(args[0]), *args[1:]
        else:
            kwargs[HIDDEN] = self.packing.unpack(kwargs[HIDDEN])
        y = mixer(*args, **kwargs)
        return (self.packing.pack(y[0]), *y[1:]) if isinstance(y, (tuple, list)) else self.packing.pack(y)


class FusedLayer(Rebinding):
    reading = ""  # layers that have the same one make the same of a mask and of RoPE's tables

    keeper: Keeper | None = None  # in FP8
    ends_checkpoint = True  # as far as is known, nothing after this layer saves a tensor in the same checkpoint

    def bind(self, spec: LayerSpec, simpler: tuple[LayerSpec, ...] = ()) -> None:
        """Each of `simpler` has one more core opaque: the experts, then the delta net. Leaves serve more calls."""
        self.spec, self.programs, self.name = spec, Programs(spec), HALF if spec.opaque else LAYER
        self.simpler = FusedLayer(spec=simpler[0], simpler=simpler[1:]) if simpler else None
        is_holder = spec.experts and type(spec.experts) is not Experts
        self.holder = FusedHolder(spec.experts.mixture.path[0]) if spec.experts and is_holder else None
        for form in filter(None, (*self.forms(), self.holder)):
            form.served, form.fallbacks = self.served, self.fallbacks
        self.keeper = Keeper() if spec.fp8 else None
        for form in self.forms():
            form.keeper = self.keeper
        kinds = {part.path: part.kind for part in spec.parts}
        self.kind = kinds[()]
        self.stock = inspect.unwrap(self.kind.forward, stop=lambda forward: not _checkpoints(forward))
        self.checkpoints, self.cache = self.stock is not self.kind.forward, ""  # the name of the one that it fills
        self.mask = Argument(self.kind.forward, MASK)
        self.gain = spec.halves[-1].gain
        if core := spec.attention:
            norms = [
                part.norm[0] for part in spec.parts if type(core) is LatentAttention and part.path == core.kv_norm.path
            ]
            self.widens_latent = any(form.promotes for form in norms)
            functions: Any = routes.stock_functions(kinds[core.module].forward)
            self.dispatcher = Dispatcher(self, functions, has_sinks=core.sinks is not None)
            self.cache = "" if core.cache_slot is None else spec.arguments.cache or ""
            if not core.query_scale and not (core.rope and core.rope.angle_per_pair):  # which make tensors of their own
                self.reading = repr(
                    (kinds[core.module], core.rope, core.rotary, core.needs_tables, _can_split(core), spec.borrows)
                )

    def forms(self) -> list["FusedLayer"]:
        return [self, *(self.simpler.forms() if self.simpler else ())]

    def witness(self, module: nn.Module) -> None:
        self.evidence = self.spec.evidence

    def retire(self) -> None:
        if self.keeper:
            self.keeper.forget()

    def count_without_fp8(self, reason: str = fp8.NOT_WHOLE) -> None:
        """For a call that runs no program, and so has no verdicts on its halves."""
        for _ in self.spec.halves if self.spec.fp8 else ():
            self.count_fallback(fp8.FP8, reason)

    def __call__(self, layer: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not (self.checkpoints and layer.gradient_checkpointing and layer.training and torch.is_grad_enabled()):
            return self._run(layer, args, kwargs, {})
        if kwargs.get(self.spec.arguments.cache or "") is not None:  # transformers takes it away, and says so
            self.count_fallback(self.name, "it was given a cache under gradient checkpointing")
            self.count_without_fp8()
            return type(layer).forward(layer, *args, **kwargs)
        if torch.compiler.is_compiling():
            return layer._gradient_checkpointing_func(lambda *args: self._run(layer, args, kwargs, {}), *args)
        refusals: dict[Any, Any] = {}  # a hook may be gone by the backward pass

        def run(*args: Any) -> Any:
            with context.scope(refusals=refusals):
                return self._run(layer, args, kwargs, refusals)

        return layer._gradient_checkpointing_func(run, *args)

    def _run(self, layer: Any, args: tuple[Any, ...], kwargs: dict[str, Any], refusals: dict[Any, Any]) -> Any:
        """Inside the checkpoint, if there is one."""
        spec, given = self.spec, dict(zip(self.spec.arguments.positional, args, strict=False), **kwargs)
        x: Any = given.get(spec.arguments.positional[0])
        cache, has_exchanged, modules, entry = given.get(self.cache), False, layer, None
        answers: list[tuple[str, Any]] = []  # of the opaque cores so far
        if self.simpler and spec.delta_net:
            if reason := _why_only_the_leaf(x, given, spec):
                self.count_fallback(self.name, reason)
                return self.simpler._run(layer, args, kwargs, refusals)
            given = without_boundaries(given) if DOCUMENTS in given else given
        padded = args, kwargs
        if spec.opaque and type(repadding := given.get(MASK)) is Repadding:
            args, kwargs = self.mask.replace(args, kwargs, repadding.mask)
            given[MASK], modules = repadding.mask, repadding.view(layer)
        if len(spec.opaque) == len(spec.halves):
            self.count_without_fp8()
            return self.stock(modules, *args, **kwargs)
        try:
            if refusals:
                refuse(refusals.get(self))
            if spec.experts:
                require_block(layer, spec)
            if cache is not None:
                caches.require_empty(cache, spec.attention.cache_slot)  # type: ignore[union-attr]
            form, inputs = self._judge(layer, x, given)
            if spec.lends or spec.borrows or spec.per_layer or self.gain:
                more = self._other_inputs(layer, x, given, form.autocast or x.dtype)
                form, inputs = form._replace(inputs=(*form.inputs, *more)), (*inputs, *more.values())
            if (
                spec.delta_net
                and given.get(DOCUMENTS) is None
                and (held := given.get(spec.arguments.cache or "")) is not None
            ):
                entry, states = caches.states_of(held, layer, spec.delta_net, x, form.autocast or x.dtype)
                form, inputs = form._replace(inputs=(*form.inputs, *states)), (*inputs, *states.values())
            if spec.experts and refusals.setdefault(RouterCall, recording.is_asked_for(layer, spec.experts, given)):
                require(type(spec.experts) is Experts, "its router is to be recorded")
                form = form._replace(records_router=True)
            checkpoint, keeper = current_checkpoint(), None if torch.compiler.is_compiling() else self.keeper
            if spec.fp8:
                tokens, keeps = fp8.tokens_of(x), keeper is not None and keeper.before(x, checkpoint)
                form = form._replace(fp8_tokens=tokens, saves_casts=saves_casts(x, checkpoint), keeps_casts=keeps)
            program, weights = self.programs.find(layer, form)
            pool = [*inputs, *weights, *TORCH.draw_seeds(x, program.seeds)]

            source, stream, state, unchecked = x, x, None, inputs if program.is_kept else None
            for step in program.steps:
                if type(step) is Fused:
                    is_last = step is program.steps[-1] and checkpoint is Checkpoint.SECOND_RUN and self.ends_checkpoint
                    tensors = tuple(map(pool.__getitem__, step.places))
                    y, made = step.run(stream, tensors, unchecked, is_last, keeper and keeper.casts)
                    if is_last:  # and yet the recomputation goes on
                        self.ends_checkpoint = False
                    source, stream, state = stream, stream if y is None else y, state if made is None else made
                elif type(step) is RouterCall:
                    recording.call_router(layer, step.half, stream)
                elif type(step) is Exchange:
                    has_exchanged, unchecked = True, None
                    exchanged = self._attend_across_ranks(layer, state, given.get(MASK), step.dropout)
                    pool[: len(exchanged)] = exchanged
                else:
                    source = source if step.parallel else stream
                    stream = stream + self._stock_branch(modules, step, source, given, answers)
                    stream = stream.mul_(getattr(layer, step.gain.name)) if step.gain else stream
                    if program.is_kept and step is not program.steps[-1]:  # a hook of the core's may add another
                        require(self.programs.find(layer, form)[0] is program, "it changed during the call")
        except Unsupported as refusal:
            if has_exchanged:  # other ranks would not start again
                raise
            if answers:
                modules = _answering(layer, modules, answers)
            elif not torch.compiler.is_compiling():
                refusals[self] = refusal.args[0]
            self.count_fallback(self.name, refusal.args[0])
            if self.simpler and not answers:
                return self.simpler._run(layer, *padded, refusals)
            self.count_without_fp8()
            return self.stock(self.holder.view(layer) if self.holder else modules, *args, **kwargs)

        self.count_served(self.name)
        for reason in program.fp8_verdicts:
            self.count_fallback(fp8.FP8, reason) if reason else self.count_served(fp8.FP8)
        if keeper and None in program.fp8_verdicts and checkpoint is not Checkpoint.SECOND_RUN:
            keeper.after(layer, program, pool, stream)
        if spec.attention and not (has_exchanged or spec.borrows) and (mask := given.get(MASK)) is not None:
            stream = mask.pattern.checked(stream, x, self)
        if cache is not None or spec.lends:
            self._store(cache, given, state, stream, program.packs_attention)
        if entry is not None:
            caches.store_states(entry, states, x.size(1))
        return (stream,) if spec.in_tuple else stream

    def _judge(self, layer: Any, x: Any, given: dict[str, Any]) -> tuple[Form, tuple[Any, ...]]:
        """What the arguments mean to the halves, but for x and the cache."""
        self.spec.arguments.require_plain(given)
        require(isinstance(x, Tensor) and x.dim() == 3, "its input is not [batch, seq, width]")
        mask: Any = given.get(MASK)
        autocast, tables = TORCH.autocast_dtype(x), given.get(TABLES)
        is_shared = self.reading and type(mask) is CompactMask and not torch.compiler.is_compiling()
        if not is_shared or mask.pattern.filled is not None or type(tables) is list:
            return self._form(layer, x, given, autocast)
        # A small step is bound by the host, so only the first layer to be given this mask works it out.
        key = self.reading, id(tables), x.shape, x.dtype, x.get_device(), autocast, given.get(self.cache) is None
        if key not in mask.readings:
            mask.readings[key] = self._form(layer, x, given, autocast), tables
        return mask.readings[key][0]

    def _other_inputs(self, layer: Any, x: Tensor, given: dict[str, Any], dtype: torch.dtype) -> dict[str, Tensor]:
        """Those that no two layers share."""
        spec, inputs = self.spec, {}
        require(not (self.gain and getattr(layer, self.gain.name).requires_grad), "its scalar is being trained")
        if spec.lends:
            loans.require_loans(given.get(LOANS))
        if spec.borrows:
            inputs = loans.borrowed(given.get(LOANS), spec.borrows, x, given.get(MASK), dtype)
        if spec.per_layer:
            own: Any = given.get(PER_LAYER)
            inputs[PER_LAYER] = own
            require(isinstance(own, Tensor) and own.shape[:-1] == x.shape[:2], "it lacks its per-layer input")
        return inputs

    def _form(self, layer: Any, x: Tensor, given: dict[str, Any], autocast: Any) -> tuple[Form, tuple[Any, ...]]:
        refuse(float_obstacle(x))
        require(x.numel(), "the layer's input is empty")
        inputs: dict[str, Any] = {}
        options: dict[str, Any] = {}
        if core := self.spec.attention:
            is_narrow = (autocast or x.dtype) != torch.float32
            require(is_narrow or not x.is_cuda, "attention on CUDA needs bfloat16 or float16, but the layer is float32")
            mask = given.get(MASK)
            if holds_one_block(mask):
                require(_can_split(core), "its attention exchanges heads among ranks")
                inputs = dict.fromkeys(EXCHANGED[: 1 + core.gated])  # type: ignore[union-attr]
            else:
                inputs, options = self._mask_inputs(layer, x, mask)
            inputs |= position_inputs(core, given.get(TABLES), given.get(POSITIONS), len(x), autocast or x.dtype)
            options["returns_state"] = given.get(self.cache) is not None
        if self.spec.delta_net:
            inputs = _delta_net_inputs(x, given)
        options[AUTOCAST] = autocast is not None
        return Form(x.dtype, autocast, tuple(inputs), tuple(options.items())), tuple(inputs.values())

    def _mask_inputs(self, layer: Any, x: Tensor, mask: Any) -> tuple[dict[str, Any], dict[str, Any]]:
        if mask is None:
            attention = child(layer, self.spec.attention.module)  # type: ignore[union-attr]
            name = getattr(getattr(attention, "config", None), "_attn_implementation", None)
            require(name == "sdpa", "it has no mask, and its attention is not sdpa")
        pattern = require_pattern(mask, x, bool(self.spec.borrows))
        self.dispatcher.require_implementation(pattern.implementation if pattern else "sdpa")
        if pattern is None:
            return {}, {}
        masks = {"key_mask": pattern.key_mask, "key_range": pattern.key_range}
        inputs = {name: tensor for name, tensor in masks.items() if tensor is not None}
        return inputs, {"causal": pattern.causal, "window": pattern.window}

    def _attend_across_ranks(self, layer: Any, state: Any, mask: Any, dropout: float) -> list[Tensor]:
        core: Any = self.spec.attention
        (q, k, v, *gate), module = core.split(state), child(layer, core.module)
        stock = self.dispatcher.table.get(module.config._attn_implementation, self.dispatcher.eager)
        options = {"scaling": core.scale, "dropout": dropout} | ({"softcap": core.softcap} if core.softcap else {})
        out, _ = self.dispatcher.attend(stock, module, *(x.transpose(1, 2) for x in (q, k, v)), mask, **options)
        return [x.flatten(2) for x in (out, *gate)]

    def _stock_branch(self, layer: Any, half: HalfSpec, x: Tensor, given: dict[str, Any], answers: list[Any]) -> Tensor:
        core, arguments = half.core, self.spec.arguments
        values = (
            dict(arguments.defaults) | given | {X.name: child(layer, half.pre_norm.path)(x) if half.pre_norm else x}
        )
        args = [values.get(value.name) if type(value) is Given else value for value in core.args]
        named = {
            name: values[value.name] if type(value) is Given else value
            for name, value in core.kwargs
            if type(value) is not Given or value.name in values
        }
        if core.passes_kwargs:
            is_named = {*arguments.positional, *arguments.understood, *dict(arguments.defaults)}.__contains__
            named |= {name: value for name, value in given.items() if not is_named(name)}
        y = getattr(layer, core.path[0])(*args, **named)
        answers.append((core.path[0], y))
        y = y[0] if isinstance(y, (tuple, list)) else y
        if y.dim() != x.dim() and y.numel() == x.numel():  # the layer's own reshape did nothing in the trace
            y = y.reshape(x.shape)
        y = child(layer, half.post_norm.path)(y) if half.post_norm else y
        y = F.dropout(y, half.dropout) if half.dropout else y
        return y if half.scale == 1 else y * half.scale

    def _store(self, cache: Any, given: dict[str, Any], state: Any, y: Tensor, is_packed: bool) -> None:
        """Gives the keys and values to the cache, and to any borrowers."""
        core: Any = self.spec.attention
        tables: Any = given.get(TABLES)
        is_widened = core.rotates(tables) and core.rope.promotes and tables[0].dtype == y.dtype
        widened = (self.widens_latent, is_widened) if type(core) is LatentAttention else (is_widened, False)
        dtypes = [y.dtype if widens or is_packed else state.dtype for widens in widened]
        make = functools.partial(_keys_and_values, core, state, *dtypes)
        if self.spec.lends:
            given[LOANS][self.spec.lends] = make()
        if cache is not None:
            is_saved = state.requires_grad and not torch.compiler.is_compiling()
            caches.store(cache, core.cache_slot, make, y.size(1), is_saved)


class SharingLayer(FusedLayer):
    """One that is given more of each token than its hidden state, or that lends its keys and values."""

    def _run(self, layer: Any, args: tuple[Any, ...], kwargs: dict[str, Any], refusals: dict[Any, Any]) -> Any:
        if not self.spec.lends or torch.compiler.is_compiling():
            return FusedLayer._run(self, layer, args, kwargs, refusals)
        run = functools.partial(FusedLayer._run, self, layer, args, kwargs, refusals)
        shared = dict(zip(self.spec.arguments.positional, args, strict=False), **kwargs).get(LOANS)
        if not isinstance(shared, MutableMapping):
            return run()
        return loans.lending(run, shared, self.spec.lends)


def _can_split(core: Any) -> bool:
    """Round an exchange among ranks."""
    return type(core) is Attention and not (core.v_norm or core.loan)


def require_block(layer: nn.Module, spec: LayerSpec) -> None:
    """What a core of experts needs that `Programs` does not watch."""
    core: Any = spec.experts
    module: Any = layer
    for name in core.mixture.path:
        module = module._modules.get(name)
        require(module is not None, "a module in it has been replaced")
    module, leaf = leaf_of(module)
    refuse(leaf.obstacle(module))


def _why_only_the_leaf(x: Any, given: dict[str, Any], spec: LayerSpec) -> str | None:
    """What a delta net's half cannot serve. Packed documents leave no state in a cache."""
    told = given.get(DOCUMENTS)
    core: Any = spec.delta_net
    if isinstance(x, Tensor) and (reason := slow_rule(x, core.key_dim, core.value_dim)):
        return reason
    if type(told) is Spans and told.shard is not None:
        return "its delta net exchanges heads among ranks"
    if told is None and torch.is_grad_enabled() and given.get(spec.arguments.cache or "") is not None:
        return "it was given a cache"
    return "its delta net needs the padded batch" if type(given.get(MASK)) is Repadding else None


def _delta_net_inputs(x: Tensor, given: dict[str, Any]) -> dict[str, Tensor]:
    inputs = {}
    if (mask := given.get(MASK)) is not None:
        is_usual = type(mask) is Tensor and mask.shape == x.shape[:2] and not mask.requires_grad
        require(is_usual, "its delta net's mask is not [batch, seq]")
        inputs["token_scales"] = mask.float()
    if (told := given.get(DOCUMENTS)) is not None:
        inputs["restarts"] = told.restarts
        if (cu_seqlens := getattr(told, "cu_seqlens", None)) is not None:
            inputs["cu_seqlens"] = cu_seqlens
    return inputs


def _answering(layer: nn.Module, modules: Any, answers: list[tuple[str, Any]]) -> Any:
    """For the layer's own forward to start again with. A core that has run may have changed its cache."""

    def call(name: str, /, *args: Any, **kwargs: Any) -> Any:
        return answers.pop(0)[1] if answers and answers[0][0] == name else getattr(modules, name)(*args, **kwargs)

    view = Disguised(layer, {})
    vars(view).update(vars(modules) if modules is not layer else {})
    vars(view).update({name: functools.partial(call, name) for name, _ in answers})
    return view


def _keys_and_values(core: Any, state: Tensor, keys: torch.dtype, values: torch.dtype) -> tuple[Tensor, Tensor]:
    """In the dtypes that a cache would get. Under autocast, RoPE's tables widen the keys, and packed Linears both."""
    k, v = core.cached(state)
    return k.transpose(1, 2).to(torch.promote_types(k.dtype, keys)), v.transpose(1, 2).to(values)


def require_pattern(mask: Any, x: Tensor, borrows: bool = False) -> Any:
    """The pattern of a mask over x's own tokens or else over borrowed keys, or None if there is no mask."""
    if mask is None:
        return None
    pattern, (batch, length, _) = pattern_of(mask), x.shape
    keys = pattern.k_len if pattern and borrows else length
    require(pattern is not None and mask.shape == (batch, 1, length, keys), "it was given a full 4-D mask")
    require(not mask.weights_wanted, "it was given `output_attentions`")
    return pattern


def position_inputs(core: Any, tables: Any, positions: Any, batch: int, dtype: torch.dtype) -> dict[str, Tensor]:
    """RoPE's tables and the queries' factors, as the kernels take them."""
    inputs = {}
    if core.rotates(tables):
        rope = core.rope
        cos, sin = rope.pair(tables)
        is_usual = isinstance(cos, Tensor) and isinstance(sin, Tensor) and cos.dim() == 3
        rotary = cos.size(2) * rope.channels_per_entry if is_usual else 0
        require(
            rotary == core.rotary or (rope.partial and 0 < rotary < core.rotary),
            "RoPE's tables do not have the usual shape",
        )
        require(not (cos.requires_grad or sin.requires_grad), "RoPE's tables are being trained")
        inputs = {"cos": rope.table(cos), "sin": rope.table(sin)}
    if core.query_scale:
        require(isinstance(positions, Tensor) and positions.dim() == 2, "its positions are not [batch, seq]")
        inputs["query_scales"] = core.query_scale(positions, batch, dtype)
    return inputs


def layers_in(plans: Mapping[nn.Module, Plan]) -> set[nn.Module]:
    """A layer has attention among other children, or is in a list with one that has."""
    attending = {m for m in plans if any("attention" in plans[inner].findings for inner in m.children())}
    lists = [m for m in plans if isinstance(m, nn.ModuleList) and not attending.isdisjoint(m)]
    return {m for m in attending if len(m._modules) > 2}.union(*lists)


def plan_layer(layer: nn.Module, plans: Mapping[nn.Module, Plan], switches: Switches) -> Plan:
    """`plans` has the verdicts on the leaves."""
    try:
        specs = [recognise(layer, plans, switches)]
        if net := specs[0].delta_net:
            specs.append(recognise(layer, plans, switches, **{net.module[0]: "its leaf serves this call"}))
    except Unsupported as refusal:
        return Plan.decline(LAYER, refusal.args[0])
    plan = Plan.decline(LAYER, SWITCHED_OFF)
    if switches.fuse_layers:
        spec = with_experts(layer, plans, specs[0])
        simpler = specs if spec.experts and not specs[0].experts else specs[1:]
        is_partly = any(0 < len(each.opaque) < len(each.halves) for each in (spec, *simpler))
        kind = SharingLayer if spec.lends or spec.borrows or spec.per_layer else FusedLayer
        plan = Plan(
            kind(spec=spec, simpler=tuple(simpler)),
            {LAYER: spec.refusal} | ({HALF: None} if is_partly else {}),
        )
        for findings in (plans[child(layer, part.path)].findings for part in spec.parts[1:]):
            findings |= {name: None for name in ACTIVATIONS if name in findings}
    plan.spec = specs[-1]  # padding treats a delta net and experts as modules, whichever runs them
    return plan

"""A recognised layer as two kernel calls. A call that they cannot serve runs its own forward, on fused leaves.

The first call of each form reads the layer's modules and records its launches as a Script. Later ones replay that while
the modules stay the same. Under torch.compile, and where no Script can serve, each half is an ordinary operation.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from fusedlm._compat import transformers as routes
from fusedlm._hf.layers import caches
from fusedlm._hf.layers.layouts import Core, Layout, recognise
from fusedlm._hf.layers.operands import Operands, half_operands, operands_of
from fusedlm._hf.layers.scripts import Watch, form_of
from fusedlm._hf.layers.transcript import MASK, NUMBER, TABLES
from fusedlm._hf.leaves.activations import KERNEL_CODES
from fusedlm._hf.leaves.attention import Dispatcher, holds_one_block
from fusedlm._hf.masks.patterns import pattern_of
from fusedlm._hf.patch import REFUSALS, Plan
from fusedlm._hf.rebind import Forward, Rebinding
from fusedlm._hf.switches import Switches
from fusedlm._ops.autograd import can_call_directly
from fusedlm._ops.layer import Call, attention_call, keys_and_values, layer_obstacle, mlp_call
from fusedlm._ops.operation import Arrays
from fusedlm._ops.script import Script, can_script, run_apart, seeds_of
from fusedlm._ops.torch_library import TORCH

LAYER = "layer"

_FULL_MASK, _WEIGHTS_WANTED = "it was given a full 4-D mask", "it was given `output_attentions`"


def _checkpoints(forward: Forward) -> bool:
    """The newest transformers wraps a layer's forward in its checkpoint. Older ones wrap the whole call."""
    return hasattr(forward, "__wrapped__") and "_gradient_checkpointing_func" in forward.__code__.co_names


class FusedLayer(Rebinding):
    """A decoder layer's forward."""

    def bind(self, layout: Layout) -> None:
        self.layout, self.watch, self.replays = layout, Watch(layout), True
        kinds = {part.path: part.kind for part in layout.parts}
        self.stock = inspect.unwrap(kinds[()].forward, stop=lambda forward: not _checkpoints(forward))
        self.checkpoints = self.stock is not kinds[()].forward
        functions = routes.stock_functions(kinds[layout.core.path].forward)
        assert functions is not None
        self.dispatcher = Dispatcher(self, functions, has_sinks=False)
        self.cache = "" if layout.cache_slot is None else layout.arguments.cache or ""  # the name of that argument
        post_norms = filter(None, (layout.attention.post_norm, layout.mlp.post_norm))
        # Norms whose result would be wider than a 16-bit input, if their weights are.
        self.promoting = [norm.path for norm in post_norms if norm.form.promotes]

    def witness(self, module: nn.Module) -> None:
        self.evidence = self.layout.evidence

    def __call__(self, layer: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not (self.checkpoints and layer.gradient_checkpointing and layer.training and torch.is_grad_enabled()):
            return self._run(layer, args, kwargs)
        if kwargs.get(self.cache) is not None:  # transformers takes it away, and says so
            self.count_fallback(LAYER, "it was given a cache under gradient checkpointing")
            return type(layer).forward(layer, *args, **kwargs)
        return layer._gradient_checkpointing_func(lambda *args: self._run(layer, args, kwargs), *args)

    def _run(self, layer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Inside the checkpoint, if there is one."""
        given = dict(zip(self.layout.arguments.positional, args, strict=False), **kwargs)
        x, cache = given.get(self.layout.arguments.positional[0]), given.get(self.cache)
        try:
            results = self._call_obstacle(layer, given, cache) or self._launch(layer, x, given, cache is not None)
        except REFUSALS as error:
            self.count_refusal(LAYER, error)
            return self.stock(layer, *args, **kwargs)
        if isinstance(results, str):
            self.count_fallback(LAYER, results)
            return self.stock(layer, *args, **kwargs)
        return self._finish(results, given, cache)

    def _finish(self, results: Any, given: dict[str, Any], cache: Any) -> Any:
        layout, (y, keys, projected) = self.layout, results
        if cache is not None:
            is_widened = layout.core.rope and given[TABLES][0].dtype == y.dtype
            angles = y.dtype if is_widened else projected.dtype
            make = functools.partial(_keys_and_values, layout.core, y, keys, projected, angles)
            is_saved = y.requires_grad and not torch.compiler.is_compiling()
            caches.store(cache, layout.cache_slot, make, y.size(1), is_saved)
        return (y,) if layout.in_tuple else y

    def _call_obstacle(self, layer: Any, given: dict[str, Any], cache: Any) -> str | None:
        """What does not follow from the layer's modules and the forms of the tensors."""
        layout, mask = self.layout, given.get(MASK)
        if cache is not None and (reason := caches.obstacle(cache, layout.cache_slot)):
            return reason
        foreign = layout.arguments.foreign
        for name, value in given.items():
            if name in foreign and value is not None and not (value is False and name.startswith("output_")):
                return f"it was given `{name}`"
        if holds_one_block(mask):
            return "the sequence is shared among ranks"
        if mask is None:
            config = getattr(layer._modules.get(layout.core.path[0]), "config", None)
            if getattr(config, "_attn_implementation", None) != "sdpa":
                return "it has no mask, and its attention is not sdpa"
        elif pattern_of(mask) is None:
            return _FULL_MASK
        elif mask.weights_wanted:
            return _WEIGHTS_WANTED
        name = "sdpa" if mask is None else mask.pattern.implementation
        return self.dispatcher.implementation_obstacle(name)

    def _may_replay(self) -> bool:
        """A checkpoint's second run repeats the first one's choice, since it must save the same tensors."""
        if torch.compiler.is_compiling():
            return False
        if torch._C._current_graph_task_id() == -1:
            self.replays = can_call_directly(())
        return self.replays

    def _launch(self, layer: Any, x: Any, given: dict[str, Any], return_kv: bool) -> Arrays | str:
        """What a Script returns, or why the kernels cannot run."""
        mask, rope = given.get(MASK), self.layout.core.rope
        tables: Any = given.get(TABLES) if rope else None
        masks, kind = (None, None), None
        if mask is not None:
            pattern = mask.pattern
            masks, kind = (pattern.key_mask, pattern.key_range), (mask.shape, pattern.causal, pattern.window)
        scripts, weights = self.watch.look(layer) if self._may_replay() else (None, ())
        script = form = None
        if scripts is not None and (form := form_of(x, tables, masks)):
            key = form, kind, return_kv, torch.is_grad_enabled(), TORCH.autocast_dtype(x)
            script = scripts.get(key)

        if script is None:
            # Layers that are compiled one by one share a graph, unless it depends on their numbers.
            unread = NUMBER if torch.compiler.is_compiling() and not (return_kv or self.layout.numbered) else ""
            operands = self._tensor_obstacle(x, mask, tables) or operands_of(layer, self.layout, unread)
            if isinstance(operands, str):
                return operands
            if x.dtype != torch.float32 and any(operands[path].weight.dtype != x.dtype for path in self.promoting):
                return "a norm would widen the residual stream"
        cos, sin = map(rope.table, tables) if rope and rope.angle_per_pair else tables or (None, None)
        sources = x, cos, sin, *masks, *weights
        if script is None:
            calls = self._calls(operands, x, cos, sin, mask, return_kv)  # type: ignore[arg-type]
            if scripts is None or not form or not can_script(*calls, sources) or not can_call_directly(tables or ()):
                return run_apart(*calls)
            return scripts.add(key, Script(*calls, sources))(sources, seeds_of(*calls))
        return script(sources)

    def _tensor_obstacle(self, x: Any, mask: Any, tables: Any) -> str | None:
        if not isinstance(x, Tensor) or x.dim() != 3:
            return "its input is not [batch, seq, width]"
        return layer_obstacle(x) or mask_obstacle(mask, x) or _table_obstacle(self.layout.core, tables)

    def _calls(
        self, operands: Operands, x: Tensor, cos: Any, sin: Any, mask: Any, return_kv: bool
    ) -> tuple[Call, Call]:
        """The attention half and the MLP half."""
        layout, core = self.layout, self.layout.core
        pattern = None if mask is None else mask.pattern
        dropout = core.dropout if operands[core.path].training else 0.0

        norm, inputs, output, post_norm, residual_dropout = half_operands(layout.attention, operands)
        attention = attention_call(
            x,
            norm,
            inputs,
            output,
            heads=core.heads,
            kv_heads=core.kv_heads,
            q_norm=operands[core.q_norm.path] if core.q_norm else None,
            k_norm=operands[core.k_norm.path] if core.k_norm else None,
            cos=cos,
            sin=sin,
            interleaved=core.rope.interleaved if core.rope else False,
            causal=pattern.causal if pattern else core.causal,
            scale=core.scale,
            window=pattern.window if pattern else None,
            softcap=core.softcap,
            key_mask=pattern.key_mask if pattern else None,
            key_range=pattern.key_range if pattern else None,
            dropout=operands[dropout] if isinstance(dropout, tuple) else dropout,
            post_norm=post_norm,
            transposed=layout.transposed,
            residual_dropout=residual_dropout,
            return_kv=return_kv,
        )
        norm, inputs, output, post_norm, residual_dropout = half_operands(layout.mlp, operands)
        mlp = mlp_call(
            x,
            norm,
            inputs,
            output,
            function=KERNEL_CODES[layout.approximate],
            gated=layout.gated,
            post_norm=post_norm,
            transposed=layout.transposed,
            residual_dropout=residual_dropout,
        )
        return attention, mlp


def _keys_and_values(
    core: Core, y: Tensor, keys: Tensor | None, projected: Tensor, angles: torch.dtype
) -> tuple[Tensor, Tensor]:
    """As the layer's own code gives them to a cache. Under autocast, RoPE's tables widen the keys."""
    k, v = keys_and_values(y, keys, projected, core.heads, core.kv_heads)
    return k.transpose(1, 2).to(torch.promote_types(k.dtype, angles)), v.transpose(1, 2)


def mask_obstacle(mask: Any, x: Tensor) -> str | None:
    if mask is None:
        return None
    batch, length, _ = x.shape
    if pattern_of(mask) is None or mask.shape != (batch, 1, length, length):
        return _FULL_MASK
    return _WEIGHTS_WANTED if mask.weights_wanted else None


def _table_obstacle(core: Core, tables: Any) -> str | None:
    if core.rope is None:
        return None
    cos, sin = tables if isinstance(tables, (tuple, list)) and len(tables) == 2 else (None, None)
    if not isinstance(cos, Tensor) or not isinstance(sin, Tensor) or cos.dim() != 3:
        return "RoPE's tables do not have the usual shape"
    if not core.rope.partial and cos.size(2) * core.rope.channels_per_entry != core.head_dim:
        return "RoPE's tables do not have the usual shape"
    return "RoPE's tables are being trained" if cos.requires_grad or sin.requires_grad else None


def plan_layer(module: nn.Module, plans: Mapping[nn.Module, Plan], switches: Switches) -> Plan | None:
    """`plans` has the verdicts on the leaves."""
    layout = recognise(module, plans, switches)
    if layout is None:
        return None
    attentions = [inner for inner in module.children() if plans[inner].fuses("attention")]
    if not all(routes.uses_table(type(attention).forward) for attention in attentions):
        return Plan.decline(LAYER, "this release of transformers has an attention class for each back end")
    if not isinstance(layout, Layout):
        return Plan.decline(LAYER, layout)
    plan = Plan.fuse(LAYER, switches.fuse_layers, FusedLayer(layout=layout))
    plan.layout = layout
    return plan

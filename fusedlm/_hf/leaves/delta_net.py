"""Gated delta nets. Their own forward runs, and finds our convolution and our rule where it looks for transformers'.

The probes show that those two are all that mixes tokens in one. So a caller may pass it `Spans`, and have the documents
of a row kept apart, or a sequence shared among ranks.
"""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.fx.experimental.symbolic_shapes import guard_scalar
from transformers.activations import ACT2FN

from fusedlm import _C
from fusedlm._compat.reflection import Forward, globals_used
from fusedlm._fallback import Unsupported, refuse, require, run_while_tracing
from fusedlm._hf.patch import SWITCHED_OFF, Plan, patch_of, require_kernels
from fusedlm._hf.rebind import Rebinding, can_rebind, positional_names, rebind
from fusedlm._hf.recognise import mixing
from fusedlm._hf.recognise.code import is_stock
from fusedlm._hf.recognise.evidence import Evidence, require_probeable
from fusedlm._hf.recognise.probe import agree, fingerprint, probe, random
from fusedlm._hf.switches import Switches
from fusedlm._ops.conv import causal_conv1d, stock_conv
from fusedlm._ops.delta_rule import chunk_gated_delta_rule, stock_delta_rule
from fusedlm._ops.exchange import SeqAllToAll, gather_heads, preceding_tokens, scatter_heads

CONV, RULE = "causal_conv1d", "delta_rule"  # in a report
DOCUMENTS = "fusedlm_documents"  # the keyword that carries them from a stack to its mixers

# The globals of a modeling file. The last, in newer releases, chooses between the two before it.
_RULES = "torch_chunk_gated_delta_rule", "torch_recurrent_gated_delta_rule"
_CONV, _CONV_STEP, _CACHED_CONV = "causal_conv1d_fn", "causal_conv1d_update", "causal_conv1d_forward"
SILU = "silu", "swish"


class Spans(NamedTuple):
    """How a call's tokens belong together."""

    restarts: Tensor | None  # [rows, tokens of the whole sequence]: True where a document starts
    shard: Any = None  # the Shard, if these tokens are one rank's block
    cu_seqlens: Tensor | None = None  # of a batch's rows that lie end to end, which not even a NaN may cross


_PLAIN_ROWS = Spans(None)


def _torch_form(function: Any) -> Any:
    """Less transformers' wrappers, which prefer flash-linear-attention's kernel or the Hub's if one is installed."""
    if isinstance(function, nn.Module):
        cells = getattr(type(function).forward, "__closure__", None) or ()
        function = next((cell.cell_contents for cell in cells if callable(cell.cell_contents)), function)
    return inspect.unwrap(function, stop=lambda each: not is_stock(each))


def _functions_of(forward: Forward) -> dict[str, Any]:
    used = globals_used(forward)
    used |= globals_used(_torch_form(used[_CACHED_CONV])) if _CACHED_CONV in used else {}
    return {name: used[name] for name in (*_RULES, _CONV, _CONV_STEP, _CACHED_CONV) if name in used}


def redirected(forward: Forward, rule: Forward, conv: Forward, conv_step: Forward) -> Forward:
    """A copy that calls these, each with the function that it replaces before that function's arguments."""
    stock, ours = _functions_of(forward), {**dict.fromkeys(_RULES, rule), _CONV: conv, _CONV_STEP: conv_step}
    overrides: dict[str, Any] = {name: functools.partial(ours[name], stock[name]) for name in ours.keys() & stock}
    if _CACHED_CONV in stock:
        overrides[_CACHED_CONV] = rebind(_torch_form(stock[_CACHED_CONV]), overrides)
    return rebind(forward, overrides)


def slow_rule(x: Tensor, key_dim: int, value_dim: int) -> str | None:
    """Why a GPU's kernel would go token by token, and so be slower than transformers' chunks."""
    if x.is_cuda and x.dtype == torch.float32 and not torch.is_autocast_enabled("cuda"):
        return "a GPU's delta rule is fast only in bfloat16 or float16"
    return _slow_heads(guard_scalar(key_dim), guard_scalar(value_dim)) if x.is_cuda else None


@run_while_tracing
def _slow_heads(key_dim: Any, value_dim: Any) -> str | None:
    return _C.delta_rule_slowness(key_dim, value_dim)


def _kept_for_backward(state: Tensor | None) -> Tensor | None:
    """A cache overwrites its states in place."""
    return state.clone() if state is not None and torch.is_grad_enabled() else state


class FusedDeltaNet(Rebinding):
    """Its methods have the signatures of transformers' functions, after the one that each replaces."""

    def bind(self, module_class: type[nn.Module]) -> None:
        self.forward = redirected(module_class.forward, self._rule, self._conv, self._conv_step)
        self.input = positional_names(module_class.forward)[0]

    def witness(self, module: nn.Module) -> None:
        self.evidence = Evidence.of_formula(module, live=("layer_idx",))

    def __call__(self, module: Any, /, *args: Any, **kwargs: Any) -> Any:
        return self.forward(module, *args, **kwargs)

    def _serve(
        self, operation: str, tensors: tuple[Any, ...], fused: Callable[[], Any], stock: Callable[[], Any]
    ) -> Any:
        try:
            require_kernels(*tensors)
            return self.counted(operation, fused())
        except Unsupported as refusal:
            self.count_refusal(operation, refusal)
        return stock()

    def _conv(
        self,
        stock: Forward,
        /,
        hidden_states: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        activation: str | None = None,
        **kwargs: Any,
    ) -> Tensor:
        """[batch, channels, seq], in and out."""
        x, (restarts, shard, cu_seqlens), halo = hidden_states.mT, kwargs.pop(DOCUMENTS, _PLAIN_ROWS), 0
        if shard is not None:
            end = (shard.group.rank() + 1) * x.size(1)
            x = torch.cat((preceding_tokens(x, weight.size(1) - 1, shard.group), x), 1)
            restarts = None if restarts is None else restarts[:, end - x.size(1) : end]
            halo = x.size(1) - hidden_states.size(2)
        spans: dict[str, Any] = {"restarts": restarts, "cu_seqlens": cu_seqlens}

        def fused() -> Tensor:
            require(kwargs.get("seq_idx") is None, "it was given `seq_idx`, but no position_ids that restart")
            require(kwargs.get("dilation", 1) == 1, "it was given `dilation`")
            silu = "silu" if activation in SILU else None
            y = causal_conv1d(x, weight, bias, activation=silu, **spans)[0]
            return y if silu else _activated(y, activation)

        def plain() -> Tensor:
            if restarts is None:
                return stock(x.mT, weight, bias, activation=activation, **kwargs).mT
            return _activated(stock_conv(x=x, weight=weight, bias=bias, **spans)[0], activation)

        y = self._serve(CONV, (x, weight, bias), fused, plain)
        return (y[:, halo:] if halo else y).to(x.dtype).mT

    def _conv_step(
        self,
        stock: Forward,
        /,
        hidden_states: Tensor,
        conv_state: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        activation: str | None = None,
    ) -> Tensor:
        """The same, after the inputs in `conv_state`, which it moves on."""

        def fused() -> Tensor:
            silu = "silu" if activation in SILU else None
            states: dict[str, Any] = {"initial_state": _kept_for_backward(conv_state), "output_final_state": True}
            y, final = causal_conv1d(hidden_states.mT, weight, bias, activation=silu, **states)
            assert final is not None
            conv_state.copy_(final)
            return (y if silu else _activated(y, activation)).to(hidden_states.dtype).mT

        plain = functools.partial(stock, hidden_states, conv_state, weight, bias, activation)
        return self._serve(CONV, (hidden_states, conv_state, weight, bias), fused, plain)

    def _rule(
        self, stock: Forward, /, query: Tensor, key: Tensor, value: Tensor, g: Tensor, beta: Tensor, **kwargs: Any
    ) -> tuple[Tensor, Tensor | None]:
        restarts, shard, cu_seqlens = kwargs.pop(DOCUMENTS, _PLAIN_ROWS)
        q, k, v = query, key, value
        if shard is not None:
            shard.exchanges += 1
            v, q, k = scatter_heads(v, q, k, shard.group)
            g, beta = SeqAllToAll.apply(shard.group, torch.stack((g, beta.to(g.dtype)), 3), 2, 1).unbind(3)
        state, wants_state = kwargs.get("initial_state"), bool(kwargs.get("output_final_state"))
        norms = bool(kwargs.get("use_qk_l2norm_in_kernel"))

        def fused() -> Any:
            require(kwargs.get("cu_seqlens") is None, "it was given `cu_seq_lens_q`, but no position_ids that restart")
            refuse(slow_rule(q, q.size(3), v.size(3)))
            initial = None if state is None else _kept_for_backward(state.float())
            options: dict[str, Any] = {"use_qk_l2norm_in_kernel": norms, "restarts": restarts, "cu_seqlens": cu_seqlens}
            return chunk_gated_delta_rule(q, k, v, g, beta, None, initial, wants_state, **options)

        def plain() -> Any:
            if restarts is None:
                return stock(q, k, v, g=g, beta=beta, **kwargs)
            return stock_delta_rule(
                q=q, k=k, v=v, g=g, beta=beta, l2_norm=norms, restarts=restarts, cu_seqlens=cu_seqlens
            )

        out, final = self._serve(RULE, (q, k, v, g, beta, state), fused, plain)
        out = out.to(query.dtype)
        return (out if shard is None else gather_heads(out, shard.group)), final


def _activated(y: Tensor, activation: str | None) -> Tensor:
    return y if activation is None else ACT2FN[activation](y)


def delta_net_of(module: nn.Module) -> FusedDeltaNet | None:
    """Its fusion, if its calls reach one, through a guard that reads DOCUMENTS."""
    patch = patch_of(module)
    fusion = patch.plan.fusion if patch and patch.plan.guard and patch.in_call_path else None
    return fusion if isinstance(fusion, FusedDeltaNet) and not fusion.change(module) else None


# ---- Probes ----


@probe
def _is_rule(function: Forward) -> bool:
    q, k, v, state = random(2, 9, 2, 8), random(2, 9, 2, 8) / 4, random(2, 9, 2, 6), random(2, 2, 8, 6)
    gates = {"g": -F.softplus(3 * random(2, 9, 2) - 2), "beta": 2 * random(2, 9, 2).sigmoid()}
    for norms, initial in ((True, None), (False, state)):
        states = {"initial_state": initial, "output_final_state": True}
        actual = function(q, k, v, **gates, **states, use_qk_l2norm_in_kernel=norms)
        expected = stock_delta_rule(q=q, k=k, v=v, **gates, **states, l2_norm=norms)
        if not all(agree(a.flatten(1), b.flatten(1), 1e-4) for a, b in zip(actual, expected, strict=True)):
            return False
    return True


@probe
def _is_conv(function: Forward) -> bool:
    x, weight, bias = 4 * random(2, 9, 6), random(6, 4), random(6)
    expected = stock_conv(x=x, weight=weight, bias=bias, activates=True)[0]
    return agree(function(x.mT, weight, bias, activation="silu").mT, expected)


@probe
def _is_conv_step(function: Forward) -> bool:
    x, weight, bias, state = 4 * random(2, 1, 6), random(6, 4), random(6), random(2, 6, 4)
    y, final = stock_conv(x=x, weight=weight, bias=bias, activates=True, initial_state=state, output_final_state=True)
    state = state.clone()
    return agree(function(x.mT, state, weight, bias, "silu").mT, y) and agree(state, final)


_PROBES = {**dict.fromkeys(_RULES, _is_rule), _CONV: _is_conv, _CONV_STEP: _is_conv_step}


class _WithoutKernels(FusedDeltaNet):
    def _serve(
        self, operation: str, tensors: tuple[Any, ...], fused: Callable[[], Any], stock: Callable[[], Any]
    ) -> Any:
        return stock()


@dataclass(frozen=True)
class _Alike:
    """A module, which shares its verdict with the other layers'."""

    key: Any
    module: nn.Module = field(compare=False)


@probe
def _follows_spans(subject: _Alike) -> bool:
    """Whether a document is the same alone, after another and after masked tokens, and the mask multiplies the input.

    The stand-in's Linears have no biases. With one, masked tokens would still count.
    """
    require_probeable(subject.module)
    twin = mixing.light_stand_in(subject.module)
    forward = _WithoutKernels(module_class=type(twin)).forward
    width: Any = getattr(twin, "hidden_size", None)
    require(isinstance(width, int), "its width is unknown")
    x, places = random(1, 9, width), torch.arange(9)[None]

    def run(x: Tensor, start: int, mask: Tensor | None = None) -> Tensor:
        return forward(twin, x, attention_mask=mask, **{DOCUMENTS: Spans(places[:, : x.size(1)] == start)})

    first, second = run(x[:, :4], -1), run(x[:, 4:], -1)
    mask = places % 3 != 1
    pairs = (
        (run(x, 4), torch.cat((first, second), 1)),
        (run(x, -1, places >= 4)[:, 4:], second),
        (run(x, -1, mask), run(x * mask[..., None], -1)),
    )
    return all(agree(actual, expected, mixing.TOLERANCE) for actual, expected in pairs)


def plan_delta_net(module: nn.Module, switches: Switches) -> Plan | None:
    """A gated delta net calls transformers' function for the rule."""
    forward = type(module).forward
    if _RULES[0] not in globals_used(forward):
        return None
    try:
        require(switches.delta_rule, SWITCHED_OFF)
        functions = {name: _torch_form(function) for name, function in _functions_of(forward).items()}
        require(_CONV in functions, "it has a convolution of its own")
        rebound = forward, functions.get(_CACHED_CONV, forward)
        require(all(map(can_rebind, rebound)) and positional_names(forward), "its forward has an unknown decorator")
        for name in sorted(functions.keys() & _PROBES):
            require(_PROBES[name](functions[name]), f"`{name}` computes something else than the kernel")
        follows = _follows_spans(_Alike(fingerprint(module, "layer_idx"), module))
        require(follows, "it mixes tokens outside its convolution and its rule, or does not heed the mask")
    except Unsupported as refusal:
        return Plan(None, dict.fromkeys((CONV, RULE), refusal.args[0]))
    return Plan(FusedDeltaNet(module_class=type(module)), dict.fromkeys((CONV, RULE)))

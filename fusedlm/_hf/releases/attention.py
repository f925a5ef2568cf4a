"""Where the forward of an attention module finds its attention function, and how to put another there.

5.x           `ALL_ATTENTION_FUNCTIONS.get_interface(name, eager_attention_forward)`, in all but the first releases
4.48 to 4.57  `ALL_ATTENTION_FUNCTIONS[name]`, or else the global `eager_attention_forward`
4.45 to 4.47  a class for each back end, of which the one for sdpa calls torch. Some models keep this until 5.0.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from fusedlm._hf.rebind import Forward, globals_used, names_used
from fusedlm._hf.recognise.probe import Amended, agree, isolated, random
from fusedlm._hf.releases.names import since

# (module, query, key, value, attention_mask, **options): [batch, heads, seq, dim] in, [batch, seq, heads, dim] out.
Attend = Callable[..., tuple[Tensor, Tensor | None]]

TABLE = "ALL_ATTENTION_FUNCTIONS"
_EAGER, _SDPA, _REPEAT = "eager_attention_forward", "scaled_dot_product_attention", "repeat_kv"
_HAS_BACKEND_CLASSES = not since("5.0")


class StockFunctions(NamedTuple):
    """Those that a forward may call, and that the kernels may stand in for."""

    eager: Attend | None
    sdpa: Attend
    table: Any = None  # where the forward looks them up, if it does


def uses_table(forward: Forward) -> bool:
    return TABLE in globals_used(forward)


def stock_functions(forward: Forward) -> StockFunctions | None:
    """None if the forward calls no attention function that can be replaced."""
    used = globals_used(forward)
    if TABLE in used:
        from transformers.integrations.sdpa_attention import sdpa_attention_forward

        eager = used.get(_EAGER)
        return StockFunctions(eager, sdpa_attention_forward, used[TABLE]) if inspect.isfunction(eager) else None
    if _HAS_BACKEND_CLASSES and _SDPA in names_used(forward):
        return StockFunctions(None, _torch_sdpa)
    return None


def why_unreachable(module_class: type[nn.Module]) -> str:
    """For a class whose forward has no `stock_functions`."""
    if _HAS_BACKEND_CLASSES and any(stock_functions(other.forward) for other in module_class.__subclasses__()):
        return 'in this release of transformers, it is fused only when loaded with attn_implementation="sdpa"'
    return "it does not go through transformers' attention interface"


def redirections(module_class: type[nn.Module], attend: Attend) -> dict[str, Any]:
    """Globals under which the forward calls `attend(stock, ...)` in place of each `stock(...)`."""
    forward = module_class.forward
    used = globals_used(forward)
    if TABLE not in used:
        return _redirect_torch(module_class, used, attend)
    if "get_interface" in names_used(forward):
        return {TABLE: _Table(used[TABLE], attend)}
    return {TABLE: _Table(used[TABLE], attend), _EAGER: functools.partial(attend, used[_EAGER])}


class _Table:
    """Takes the place of transformers' table of attention functions."""

    def __init__(self, stock: Any, attend: Attend) -> None:
        self._stock, self._attend = stock, attend

    def get_interface(self, implementation: str, default: Attend) -> Attend:
        return functools.partial(self._attend, self._stock.get_interface(implementation, default))

    def __getitem__(self, implementation: str) -> Attend:
        return functools.partial(self._attend, self._stock[implementation])

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stock, name)


class _Repeated:
    """What `repeat_kv` returns, built only if something other than attention wants it."""

    def __init__(self, repeat: Forward, heads: Tensor, groups: int) -> None:
        self._repeat, self.heads, self._groups = repeat, heads, groups

    @classmethod
    def of(cls, repeat: Forward, heads: Tensor, groups: int) -> _Repeated | Tensor:
        return repeat(heads, groups) if groups == 1 or torch.compiler.is_compiling() else cls(repeat, heads, groups)

    @functools.cached_property
    def _built(self) -> Tensor:
        return self._repeat(self.heads, self._groups)

    @property
    def shape(self) -> torch.Size:
        batch, heads, *rest = self.heads.shape
        return torch.Size((batch, heads * self._groups, *rest))

    def contiguous(self) -> _Repeated:
        return self

    @staticmethod
    def for_attention(*both: _Repeated | Tensor) -> list[Tensor]:
        """Keys and values with the same number of heads. One that has been built may have been written to."""
        untouched = all(isinstance(x, _Repeated) and "_built" not in vars(x) for x in both)
        return [(x.heads if untouched else x._built) if isinstance(x, _Repeated) else x for x in both]

    def __getitem__(self, index: Any) -> Tensor:
        return self._built[index]

    def __getattr__(self, name: str) -> Any:
        return getattr(self._built, name)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = tree_map_only(cls, lambda repeated: repeated._built, (args, kwargs or {}))
        return function(*args, **kwargs)


def _repeats_each_head(function: Forward) -> bool:
    with isolated():
        heads = random(2, 2, 5, 8)
        return agree(function(heads, 3), heads.repeat_interleave(3, 1))


def _torch_sdpa(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float,
    scaling: float | None,
    is_causal: bool | None,
) -> tuple[Tensor, None]:
    """Torch's function as an `Attend`. Without `is_causal`, no mask means that a causal one was omitted."""
    if is_causal is None:
        is_causal = attention_mask is None and query.size(-2) > 1
    if query.dim() == 4 and query.size(1) > key.size(1):
        key, value = (x.repeat_interleave(query.size(1) // x.size(1), 1) for x in (key, value))
    out = F.scaled_dot_product_attention(
        query, key, value, attn_mask=attention_mask, dropout_p=dropout, is_causal=is_causal, scale=scaling
    )
    return out.transpose(1, 2), None


def _redirect_torch(module_class: type[nn.Module], used: dict[str, Any], attend: Attend) -> dict[str, Any]:
    module = type(module_class.__name__, (), {})()  # torch is not told the module, and errors need only its name

    def sdpa(
        query: Tensor,
        key: Tensor | _Repeated,
        value: Tensor | _Repeated,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        *,
        scale: float | None = None,
        enable_gqa: bool = False,
    ) -> Tensor:
        key, value = _Repeated.for_attention(key, value)
        causal = is_causal if attn_mask is None or is_causal else None
        out, _ = attend(
            _torch_sdpa, module, query, key, value, attn_mask, dropout=dropout_p, scaling=scale, is_causal=causal
        )
        return out.transpose(1, 2)

    functional = Amended(F, scaled_dot_product_attention=sdpa)
    layers = Amended(nn, functional=functional)
    twins = [(F.scaled_dot_product_attention, sdpa), (F, functional), (nn, layers), (torch, Amended(torch, nn=layers))]
    overrides = {name: twin for name, value in used.items() for stock, twin in twins if value is stock}
    # Code from elsewhere might do arithmetic on the result, which a `_Repeated` does not support.
    if (
        _REPEAT in used
        and module_class.forward.__module__.startswith("transformers.")
        and _repeats_each_head(used[_REPEAT])
    ):
        overrides[_REPEAT] = functools.partial(_Repeated.of, used[_REPEAT])
    return overrides

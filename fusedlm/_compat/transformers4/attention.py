"""Until 4.47 each back end has an attention class, and the one for sdpa calls torch. Some models keep this till 5.0."""

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fusedlm._compat.reflection import Amended, Forward, globals_used
from fusedlm._compat.torch import tree_map_only


class _Repeated:
    """What `repeat_kv` returns, built only if something other than attention wants it."""

    def __init__(self, repeat: Forward, heads: Tensor, groups: int) -> None:
        self._repeat, self.heads, self._groups = repeat, heads, groups
        self.shape = torch.Size((heads.size(0), heads.size(1) * groups, *heads.shape[2:]))

    @classmethod
    def of(cls, repeat: Forward, heads: Tensor, groups: int) -> Any:
        return repeat(heads, groups) if groups == 1 or torch.compiler.is_compiling() else cls(repeat, heads, groups)

    @functools.cached_property
    def built(self) -> Tensor:
        return self._repeat(self.heads, self._groups)

    def contiguous(self) -> "_Repeated":
        return self

    def __getitem__(self, index: Any) -> Tensor:
        return self.built[index]

    def __getattr__(self, name: str) -> Any:
        return getattr(self.built, name)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = tree_map_only(cls, lambda repeated: repeated.built, (args, kwargs or {}))
        return function(*args, **kwargs)


def _repeats_each_head(repeat: Forward) -> bool:
    heads = torch.arange(-80, 80, dtype=torch.float32, device="cpu").view(2, 2, 5, 8)
    return repeat(heads, 3).equal(heads.repeat_interleave(3, 1))


def torch_sdpa(
    module: Any, q: Tensor, k: Tensor, v: Tensor, mask: Any, dropout: float, scaling: Any, is_causal: bool | None
) -> tuple[Tensor, None]:
    """Torch's function in the form of transformers'. Without `is_causal`, no mask means an omitted causal one."""
    if is_causal is None:
        is_causal = mask is None and q.size(-2) > 1
    if q.dim() == 4 and q.size(1) > k.size(1):
        k, v = (x.repeat_interleave(q.size(1) // x.size(1), 1) for x in (k, v))
    out = F.scaled_dot_product_attention(q, k, v, attn_mask=mask, dropout_p=dropout, is_causal=is_causal, scale=scaling)
    return out.transpose(1, 2), None


def redirect_torch(module_class: type[nn.Module], attend: Forward) -> dict[str, Any]:
    """Globals under which the forward calls `attend(torch_sdpa, ...)` in place of torch's function."""
    module = type(module_class.__name__, (), {})()  # torch is not told the module, and errors need only its name

    def sdpa(
        query: Tensor,
        key: Any,
        value: Any,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        scale: float | None = None,
        enable_gqa: bool = False,
    ) -> Tensor:
        # Both must have the same number of heads, and one that has been built may have been written to.
        untouched = all(isinstance(x, _Repeated) and "built" not in vars(x) for x in (key, value))
        k, v = ((x.heads if untouched else x.built) if isinstance(x, _Repeated) else x for x in (key, value))
        causal = is_causal if attn_mask is None or is_causal else None
        out, _ = attend(torch_sdpa, module, query, k, v, attn_mask, dropout=dropout_p, scaling=scale, is_causal=causal)
        return out.transpose(1, 2)

    used, functional = globals_used(module_class.forward), Amended(F, scaled_dot_product_attention=sdpa)
    layers = Amended(nn, functional=functional)
    twins = [(F.scaled_dot_product_attention, sdpa), (F, functional), (nn, layers), (torch, Amended(torch, nn=layers))]
    overrides = {name: twin for name, value in used.items() for stock, twin in twins if value is stock}
    # Code from elsewhere might do arithmetic on the result, which a `_Repeated` does not support.
    repeat = used.get("repeat_kv") if module_class.forward.__module__.startswith("transformers.") else None
    if repeat and _repeats_each_head(repeat):
        overrides["repeat_kv"] = functools.partial(_Repeated.of, repeat)
    return overrides


def use_eager_attention(model: nn.Module) -> None:
    """A module may have copied the setting, or have had its class chosen by it."""
    for module in model.modules():
        state = vars(module)
        if "Sdpa" in type(module).__name__:
            module.__class__ = type(module).__mro__[1]
        if hasattr(state.get("config"), "_attn_implementation"):
            state["config"]._attn_implementation = "eager"
        state.update({name: "eager" for name in ("_attn_implementation", "attn_implementation") if name in state})
        state.update({name: False for name in ("_use_sdpa", "use_sdpa") if name in state})

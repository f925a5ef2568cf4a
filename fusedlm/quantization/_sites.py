"""Forwards that pass a module's operands through its quantisers. Each runs the class's own code."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fusedlm._hf.leaves.attention import additive_mask
from fusedlm._hf.masks.creators import IMPLEMENTATIONS
from fusedlm._hf.patch import Fusion
from fusedlm._hf.rebind import Rebinding, globals_used, rebind
from fusedlm._hf.releases.attention import TABLE
from fusedlm.quantization._families import OPERANDS, Sites
from fusedlm.quantization._quantizer import Layout

Slots = dict[str, Layout]  # the quantisers that a forward needs on its module


class QuantizedLinear(Fusion):
    """A Linear's forward, with its input and its weight rounded."""

    def slots(self) -> Slots:
        return {"_input_quantizer": Layout.FEATURES, "_weight_quantizer": Layout.WEIGHT}

    def __call__(self, module: Any, /, input: Tensor) -> Tensor:
        return F.linear(module._input_quantizer(input), module._weight_quantizer(module.weight), module.bias)


def _pair(module: nn.Module, operation: str, first: int) -> tuple[Any, Any]:
    return getattr(module, f"{operation}_quantizer_{first}"), getattr(module, f"{operation}_quantizer_{first + 1}")


# ---- Matrix products ----


class _Products(TorchFunctionMode):
    """Quantises the operands of each torch.matmul and torch.bmm in turn. Linears and adapters call neither."""

    def __init__(self, module: nn.Module, numbers: tuple[int, ...]) -> None:
        super().__init__()
        self.module, self.numbers, self.seen = module, numbers, 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.matmul or func is torch.bmm:
            if self.seen < len(self.numbers):
                left, right = _pair(self.module, "matmul", self.numbers[self.seen])
                transposed = right._layout is Layout.WEIGHT
                args = left(args[0]), right(args[1].t()).t() if transposed else right(args[1])
            self.seen += 1
        return func(*args, **(kwargs or {}))


class _EagerTable:
    """Takes the place of transformers' table of attention functions: only the eager one shows its products."""

    def __init__(self, eager: Callable[..., Any]) -> None:
        self.eager = eager

    def get_interface(self, implementation: str | None, default: object = None) -> Callable[..., Any]:
        if (implementation or "eager") not in IMPLEMENTATIONS:
            raise ValueError(f"a quantised model needs attn_implementation 'eager' or 'sdpa', not {implementation!r}")
        return self._attend

    __getitem__ = get_interface

    def _attend(self, module: Any, query: Tensor, key: Tensor, value: Tensor, mask: Any, /, **options: Any) -> Any:
        return self.eager(module, query, key, value, additive_mask(mask, module, query, key), **options)


# ---- Residual sums ----


class _Addend:
    """A branch's result, which can only be added to the residual. The sum quantises both."""

    def __init__(self, value: Tensor, quantizers: tuple[Any, Any]) -> None:
        self.value, self.quantizers = value, quantizers

    def __add__(self, residual: Tensor) -> Tensor:
        return self.quantizers[0](self.value) + self.quantizers[1](residual)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Serves `residual + addend`, and torch.compile in either order."""
        if func.__name__.strip("_") != "add" or kwargs:
            return NotImplemented
        addend, residual = args if isinstance(args[0], cls) else args[::-1]
        return addend.__add__(residual)


def _branch(member: Callable[..., Any], quantizers: tuple[Any, Any]) -> Callable[..., Any]:
    def branch(x: Tensor, /, *args: Any, **kwargs: Any) -> Any:
        result = member(x, *args, **kwargs)
        if isinstance(result, tuple):  # attention, with its weights
            return _Addend(result[0], quantizers), *result[1:]
        return _Addend(result, quantizers)

    # transformers counts the parameters of a method that it may run in chunks.
    return branch if isinstance(member, nn.Module) else lambda x: branch(x)


def _with_addends(module: nn.Module, branches: tuple[str, ...]) -> nn.Module:
    """What a forward gets for `self`: a shallow copy of the module, whose branches return _Addends."""
    twin = object.__new__(type(module))
    twin.__dict__.update(module.__dict__)
    twin.__dict__["chunk_size_feed_forward"] = 0  # ALBERT would concatenate the results of its branch
    for index, name in enumerate(branches):
        twin.__dict__[name] = _branch(getattr(module, name), _pair(module, "layernorm", 2 * index))
    return twin


class QuantizedBlock(Rebinding):
    """The forward of a module with matrix products, residual sums or both."""

    def bind(self, module_class: type[nn.Module], sites: Sites, products: tuple[int, ...]) -> None:
        self.sites, self.products, self.forward = sites, products, module_class.forward
        used = globals_used(self.forward)
        if TABLE in used:
            self.forward = rebind(self.forward, {TABLE: _EagerTable(used["eager_attention_forward"])})

    def slots(self) -> Slots:
        operands = {0: (Layout.FEATURES, Layout.WEIGHT)} if self.sites.projects_on_embeddings else OPERANDS
        products = {f"matmul_quantizer_{n + i}": operands[n][i] for n in sorted(self.products) for i in (0, 1)}
        return products | {f"layernorm_quantizer_{n}": Layout.FEATURES for n in range(2 * len(self.sites.branches))}

    def __call__(self, module: Any, /, *args: Any, **kwargs: Any) -> Any:
        view = _with_addends(module, self.sites.branches) if self.sites.branches else module
        if not self.products:
            return self.forward(view, *args, **kwargs)
        products = _Products(module, self.products)
        with products:
            output = self.forward(view, *args, **kwargs)
        if products.seen != len(self.products):
            raise NotImplementedError(
                f"{type(module).__name__} computed {products.seen} matrix products where fusedlm knows of "
                f"{len(self.products)}, so it cannot be quantised in this release of transformers"
            )
        return output

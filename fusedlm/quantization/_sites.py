"""Where each model type has sites, and forwards that reach them while running the class's own code."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fusedlm._compat.reflection import globals_used
from fusedlm._compat.transformers import TABLE
from fusedlm._hf.leaves.attention import additive_mask
from fusedlm._hf.masks.creators import IMPLEMENTATIONS
from fusedlm._hf.patch import Fusion
from fusedlm._hf.rebind import Rebinding, rebind
from fusedlm.quantization._quantizer import Layout

# A GEMM's operands are matmul_quantizer_N and N + 1. Checkpoints depend on these numbers.
_SCORES, _CONTEXT, _RELATIVE = 0, 2, {"c2p": 4, "p2c": 6}


class Sites(NamedTuple):
    """What one class's forward does that is quantised. Every nn.Linear is quantised too."""

    attends: bool = False
    projects_on_embeddings: bool = False  # DeBERTa's masked-word head, which has no Linear for its last GEMM
    # The members whose results are added to a residual, in order. Each sum has layernorm_quantizer_N for that result
    # and N + 1 for the residual.
    branches: tuple[str, ...] = ()


_ATTENDS, _OUTPUT, _HEAD = Sites(attends=True), Sites(branches=("dropout",)), Sites(projects_on_embeddings=True)


def _like_bert(prefix: str, **others: Sites) -> dict[str, Sites]:
    return {f"{prefix}SelfOutput": _OUTPUT, f"{prefix}Output": _OUTPUT, **others}


FAMILIES = {
    "bert": _like_bert("Bert", BertSelfAttention=_ATTENDS),
    "roberta": _like_bert("Roberta", RobertaSelfAttention=_ATTENDS),
    "electra": _like_bert("Electra", ElectraSelfAttention=_ATTENDS),
    "distilbert": {"DistilBertSelfAttention": _ATTENDS, "TransformerBlock": Sites(branches=("attention", "ffn"))},
    "albert": {
        "AlbertAttention": Sites(attends=True, branches=("output_dropout",)),
        "AlbertLayer": Sites(branches=("ff_chunk",)),
    },
    "deberta": _like_bert("Deberta", DisentangledSelfAttention=_ATTENDS, DebertaLMPredictionHead=_HEAD),
    "deberta-v2": _like_bert("DebertaV2", DisentangledSelfAttention=_ATTENDS, DebertaV2LMPredictionHead=_HEAD),
}
TYPES_BY_FILE = {f"transformers.models.{name}.modeling_{name}".replace("-", "_"): name for name in FAMILIES}


@dataclass
class PatchModule:
    """A model type, named by its modeling file as in transformer-deploy. `monkey_patch` must stay empty."""

    module: str
    monkey_patch: dict[str, Any] = field(default_factory=dict)


tested_models = [PatchModule(name) for name in TYPES_BY_FILE]


def unsupported(subject: str) -> NotImplementedError:
    return NotImplementedError(f"fusedlm cannot quantise {subject}; it supports the model types {', '.join(FAMILIES)}")


class QuantizedLinear(Fusion):
    """A Linear's forward, with its input and its weight rounded."""

    def __init__(self) -> None:
        super().__init__()
        self.slots = {"_input_quantizer": Layout.FEATURES, "_weight_quantizer": Layout.WEIGHT}

    def __call__(self, module: Any, /, input: Tensor) -> Tensor:
        return F.linear(module._input_quantizer(input), module._weight_quantizer(module.weight), module.bias)


def _pair(module: nn.Module, operation: str, first: int) -> tuple[Any, Any]:
    return getattr(module, f"{operation}_quantizer_{first}"), getattr(module, f"{operation}_quantizer_{first + 1}")


class _Gemms(TorchFunctionMode):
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
    """Takes the place of transformers' table of attention functions: only the eager one shows its GEMMs."""

    def __init__(self, eager: Callable[..., Any]) -> None:
        self.eager = eager

    def get_interface(self, implementation: str | None, default: object = None) -> Callable[..., Any]:
        if (implementation or "eager") not in IMPLEMENTATIONS:
            raise ValueError(f"a quantised model needs attn_implementation 'eager' or 'sdpa', not {implementation!r}")
        return self._attend

    __getitem__ = get_interface

    def _attend(self, module: Any, query: Tensor, key: Tensor, value: Tensor, mask: Any, /, **options: Any) -> Any:
        return self.eager(module, query, key, value, additive_mask(mask, module, query, key), **options)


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
    """The forward of a module with GEMMs, residual sums or both. `slots` has the quantisers that it needs."""

    def bind(self, module_class: type[nn.Module], sites: Sites, gemms: dict[int, tuple[Layout, Layout]]) -> None:
        self.sites, self.gemms, self.forward = sites, tuple(gemms), module_class.forward
        self.slots = {f"matmul_quantizer_{n + i}": gemms[n][i] for n in sorted(gemms) for i in (0, 1)}
        self.slots |= {f"layernorm_quantizer_{n}": Layout.FEATURES for n in range(2 * len(sites.branches))}
        if TABLE in (used := globals_used(self.forward)):
            self.forward = rebind(self.forward, {TABLE: _EagerTable(used["eager_attention_forward"])})

    def __call__(self, module: Any, /, *args: Any, **kwargs: Any) -> Any:
        view = _with_addends(module, self.sites.branches) if self.sites.branches else module
        if not self.gemms:
            return self.forward(view, *args, **kwargs)
        gemms = _Gemms(module, self.gemms)
        with gemms:
            output = self.forward(view, *args, **kwargs)
        if gemms.seen != len(self.gemms):
            raise NotImplementedError(
                f"{type(module).__name__} computed {gemms.seen} matrix products where fusedlm knows of "
                f"{len(self.gemms)}, so it cannot be quantised in this release of transformers"
            )
        return output


def quantized_forward(module: Any) -> QuantizedLinear | QuantizedBlock | None:
    """Goes by the class that defines the forward, so a subclass counts only if it keeps that."""
    if isinstance(module, nn.Linear):
        return QuantizedLinear()
    definer = next(base for base in type(module).__mro__ if "forward" in vars(base))
    model_type = TYPES_BY_FILE.get(definer.__module__)
    if not model_type or (sites := FAMILIES[model_type].get(definer.__name__)) is None:
        return None
    gemms = {0: (Layout.FEATURES, Layout.WEIGHT)} if sites.projects_on_embeddings else {}
    if sites.attends:  # in the order in which the forward computes them
        kinds = module.pos_att_type if getattr(module, "relative_attention", False) else ()
        relative = {number: (Layout.ROWS, Layout.POSITIONS) for kind, number in _RELATIVE.items() if kind in kinds}
        gemms = {_SCORES: (Layout.ROWS, Layout.COLUMNS), **relative, _CONTEXT: (Layout.PAIRS, Layout.ROWS)}
    return QuantizedBlock(module_class=type(module), sites=sites, gemms=gemms)

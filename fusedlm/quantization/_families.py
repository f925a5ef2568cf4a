"""The supported model types, and which of their classes hold sites. Every nn.Linear does too."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from fusedlm.quantization._quantizer import Layout

# A product's operands are matmul_quantizer_N and N + 1. Checkpoints depend on these numbers.
SCORES, CONTEXT, CONTENT_TO_POSITION, POSITION_TO_CONTENT = 0, 2, 4, 6
OPERANDS = {
    SCORES: (Layout.ROWS, Layout.COLUMNS),
    CONTEXT: (Layout.PAIRS, Layout.ROWS),
    CONTENT_TO_POSITION: (Layout.ROWS, Layout.POSITIONS),
    POSITION_TO_CONTENT: (Layout.ROWS, Layout.POSITIONS),
}


@dataclass(frozen=True)
class Sites:
    """What one class's forward does that is quantised."""

    attends: bool = False
    projects_on_embeddings: bool = False  # DeBERTa's masked-word head, which has no Linear for its last product
    # The members whose results are added to a residual, in order. Each sum has layernorm_quantizer_N for that result
    # and N + 1 for the residual.
    branches: tuple[str, ...] = ()


def _like_bert(prefix: str, attention: str) -> dict[str, Sites]:
    output = Sites(branches=("dropout",))
    return {attention: Sites(attends=True), f"{prefix}SelfOutput": output, f"{prefix}Output": output}


def _like_deberta(prefix: str) -> dict[str, Sites]:
    head = Sites(projects_on_embeddings=True)
    return {**_like_bert(prefix, "DisentangledSelfAttention"), f"{prefix}LMPredictionHead": head}


FAMILIES = {
    "bert": _like_bert("Bert", "BertSelfAttention"),
    "roberta": _like_bert("Roberta", "RobertaSelfAttention"),
    "electra": _like_bert("Electra", "ElectraSelfAttention"),
    "distilbert": {
        "DistilBertSelfAttention": Sites(attends=True),
        "TransformerBlock": Sites(branches=("attention", "ffn")),
    },
    "albert": {
        "AlbertAttention": Sites(attends=True, branches=("output_dropout",)),
        "AlbertLayer": Sites(branches=("ff_chunk",)),
    },
    "deberta": _like_deberta("Deberta"),
    "deberta-v2": _like_deberta("DebertaV2"),
}


def _modeling_file(model_type: str) -> str:
    name = model_type.replace("-", "_")
    return f"transformers.models.{name}.modeling_{name}"


_TYPES_BY_FILE = {_modeling_file(model_type): model_type for model_type in FAMILIES}


@dataclass
class PatchModule:
    """A model type, named by its modeling file as in transformer-deploy. `monkey_patch` must stay empty."""

    module: str
    monkey_patch: dict[str, Any] = field(default_factory=dict)


tested_models = [PatchModule(name) for name in _TYPES_BY_FILE]


def unsupported(subject: str) -> NotImplementedError:
    return NotImplementedError(f"fusedlm cannot quantise {subject}; it supports the model types {', '.join(FAMILIES)}")


def model_type_of(entry: object) -> str:
    """The model type that an entry of `modules_to_patch` names."""
    if isinstance(entry, PatchModule):
        if entry.monkey_patch:
            raise ValueError(f"monkey_patch of {entry.module} must be empty: fusedlm replaces nothing in that file")
        entry = entry.module
    if not isinstance(entry, str):
        raise TypeError(f"modules_to_patch must hold PatchModules or model types, not {type(entry).__name__}")
    if entry not in FAMILIES and entry not in _TYPES_BY_FILE:
        raise unsupported(repr(entry))
    return _TYPES_BY_FILE.get(entry, entry)


def sites_in(module: nn.Module) -> Sites | None:
    """Goes by the class that defines the forward, so a subclass counts only if it keeps that."""
    definer = next(base for base in type(module).__mro__ if "forward" in vars(base))
    model_type = _TYPES_BY_FILE.get(definer.__module__)
    return FAMILIES[model_type].get(definer.__name__) if model_type else None


def attention_products(module: nn.Module) -> tuple[int, ...]:
    """In the order in which the forward computes them."""
    kinds: Mapping[str, int] = {"c2p": CONTENT_TO_POSITION, "p2c": POSITION_TO_CONTENT}
    wanted: Any = module.pos_att_type if getattr(module, "relative_attention", False) else ()
    return SCORES, *(number for kind, number in kinds.items() if kind in wanted), CONTEXT

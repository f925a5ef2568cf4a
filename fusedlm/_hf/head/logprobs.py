"""What `return_log_probs=True` takes from a causal language model's arguments, and the output that it gives."""

from __future__ import annotations

import dataclasses
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from fusedlm._fallback import run_while_tracing
from fusedlm._hf.rebind import Argument, Forward
from fusedlm._hf.releases.names import logits_to_keep

_output_classes: dict[type[Any], type[Any]] = {}


def shifted(labels: Tensor, ignore_index: int) -> Tensor:
    """What each position predicts. The last of a row predicts nothing."""
    if not isinstance(labels, Tensor):
        raise TypeError(f"labels must be a tensor, not {type(labels).__name__}")
    return F.pad(labels[..., 1:], (0, 1), value=ignore_index)


@dataclasses.dataclass(frozen=True)
class Targets:
    """The token to score at each position of one call."""

    tokens: Tensor
    ignore_index: int
    kept: int | Tensor  # the call's logits_to_keep
    are_inputs: bool  # labels may have been cut to the kept positions already, but inputs cannot have been

    def of(self, logits: Tensor) -> Tensor:
        tokens, shape = self.tokens, logits.shape[:-1]
        if self.are_inputs or tokens.numel() != shape.numel():
            tokens = tokens[..., slice(-self.kept, None) if isinstance(self.kept, int) else self.kept]
        if tokens.numel() != shape.numel():
            raise ValueError(
                f"the tokens to score have shape {list(self.tokens.shape)}, but the logits are for {list(shape)}"
            )
        return tokens.reshape(shape).to(logits.device)


class TargetArguments:
    """Where one class's forward takes what decides the targets."""

    def __init__(self, forward: Forward) -> None:
        self.input_ids, self.labels, self.logits_to_keep = (
            Argument(forward, name) for name in ("input_ids", "labels", logits_to_keep(forward))
        )

    def take(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Targets, tuple[Any, ...], dict[str, Any]]:
        """The targets, and the arguments without their labels, so that the model computes no loss."""
        labels, tokens = self.labels.find(args, kwargs), kwargs.get("shift_labels")
        ignore_index, kept = kwargs.get("ignore_index", -100), self.logits_to_keep.find(args, kwargs)
        are_inputs = tokens is None and labels is None
        if tokens is None:
            source = self.input_ids.find(args, kwargs) if are_inputs else labels
            if source is None:
                raise ValueError("return_log_probs=True needs tokens to score: shift_labels, labels or input_ids")
            tokens = shifted(source, ignore_index)

        args = tuple(None if position == self.labels.position else value for position, value in enumerate(args))
        kwargs = {name: value for name, value in kwargs.items() if name not in ("labels", "shift_labels")}
        return Targets(tokens, ignore_index, 0 if kept is None else kept, are_inputs), args, kwargs


@run_while_tracing
def _define_output_class(base: type[Any]) -> None:
    """A subclass with the two fields. DDP, FSDP and accelerate rebuild an output from its fields, and lose all else."""
    if base in _output_classes:
        return

    def reduce(output: Any) -> tuple[Any, ...]:
        return _build_output, (base, dict(output))

    fields = [(name, "Tensor | None", None) for name in ("log_probs", "entropy")]
    namespace = {"__module__": __name__, "__reduce__": reduce}
    made = dataclasses.make_dataclass(f"{base.__name__}AndLogProbs", fields, bases=(base,), namespace=namespace)
    _output_classes.setdefault(base, made)


def _build_output(base: type[Any], fields: dict[str, Any]) -> Any:
    _define_output_class(base)
    return _output_classes[base](**fields)  # looked up here, where torch.compile can guard on it


def with_log_probs(output: Any, log_probs: Tensor, entropy: Tensor) -> Any:
    return _build_output(type(output), {**output, "log_probs": log_probs, "entropy": entropy})

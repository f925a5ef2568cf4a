"""The targets and the output of `return_log_probs=True`."""

import dataclasses
from typing import Any

from torch import Size, Tensor

from fusedlm._fallback import run_while_tracing

_output_classes: dict[type[Any], type[Any]] = {}


def kept_targets(tokens: Tensor, shape: Size, kept: int | Tensor | None, are_inputs: bool) -> Tensor:
    """Those for logits of this shape. Labels may have been cut to `logits_to_keep` already, but inputs cannot have."""
    target = tokens
    if kept is not None and (are_inputs or tokens.numel() != shape.numel()):
        target = tokens[..., slice(-kept, None) if isinstance(kept, int) else kept]
    if target.numel() != shape.numel():
        raise ValueError(f"the tokens to score have shape {list(tokens.shape)}, but the logits are for {list(shape)}")
    return target.reshape(shape)


@run_while_tracing
def _define_output_class(base: type[Any]) -> None:
    """A subclass with the two fields. DDP, FSDP and accelerate rebuild an output from its fields, and lose all else."""
    if base not in _output_classes:
        fields = [(name, "Tensor | None", None) for name in ("log_probs", "entropy")]
        namespace = {"__module__": __name__, "__reduce__": lambda output: (with_log_probs, (base, dict(output)))}
        made = dataclasses.make_dataclass(f"{base.__name__}AndLogProbs", fields, bases=(base,), namespace=namespace)
        _output_classes.setdefault(base, made)


def with_log_probs(base: type[Any], fields: dict[str, Any]) -> Any:
    _define_output_class(base)
    return _output_classes[base](**fields)  # looked up here, where torch.compile can guard on it

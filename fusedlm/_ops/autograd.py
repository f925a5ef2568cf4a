"""Connects an Operation to autograd in two ways: as an autograd.Function, and as a pair of torch.library operators.

The operators are what tracers can record, but they cost several times the Function's host time, so eager code
avoids them. Their arguments are `(*tensors, *options, needs)`.
"""

from __future__ import annotations

import inspect
import typing
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from fusedlm._compat.torch import bare_apply as bare_apply
from fusedlm._compat.torch import dispatch_mode_count, is_transformed, jit_tracing_state, keeps_graph, mark_constant
from fusedlm._ops.library import Library
from fusedlm._ops.operation import Arrays, Needs, Operation, Pass, tensor_names

PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)
_OPERATORS = torch.library.Library("fusedlm", "DEF")
_SCHEMA_TYPES = {"Array": "Tensor", "DType": "ScalarType", "Sequence[float]": "float[]"}


def can_call_directly(tensors: Arrays) -> bool:
    """Whether the tensors are just what their memory holds, and nothing is tracing or transforming the call.

    Every call passes through here, so it is one flat function.
    """
    if torch.compiler.is_compiling() or dispatch_mode_count() or is_transformed() or jit_tracing_state():
        return False
    for tensor in tensors:  # noqa: SIM110 (all() over a generator takes twice as long)
        # DLPack has no place for the negation that torch puts off with a flag.
        if tensor is not None and (type(tensor) not in PLAIN_TYPES or tensor.is_neg()):
            return False
    return True


def dispatch(name: str, options: Any, needs: Needs, tensors: Arrays) -> Arrays:
    """Runs a pass through its operator."""
    return _as_tuple(getattr(torch.ops.fusedlm, name).default(*tensors, *options, needs))


def backward_through_operator(operation: Operation, options: Any, needs: Needs, tensors: Arrays) -> Arrays:
    """A gradient for each of the forward pass's tensors, of an operation whose `gradients` is a function."""
    assert callable(operation.gradients)
    outputs = dispatch(f"{operation.name}_backward", options, needs, tensors)
    leading = operation.gradients(options, needs, tensors[operation.results :], outputs)
    return *leading, *(None,) * (len(needs) - len(leading))


def released(ctx: Any, name: str) -> Any:
    """An attribute that is freed with the saved tensors, unless the graph is retained. A kept loss holds its `ctx`."""
    if not hasattr(ctx, name):
        raise RuntimeError("Trying to backward through the graph a second time. Pass retain_graph=True the first time.")
    value = getattr(ctx, name)
    if not torch.compiler.is_compiling() and not keeps_graph():
        vars(ctx).pop(name, None)  # compiled autograd's `ctx` only forwards to the real one
    return value


def _as_tuple(outputs: Arrays | torch.Tensor) -> Arrays:
    """An operator with one output returns it bare."""
    return (outputs,) if isinstance(outputs, torch.Tensor) else outputs


def register(operation: Operation, library: Library, shapes_only: Library) -> Callable[..., Arrays]:
    """Defines the operators fusedlm::NAME and fusedlm::NAME_backward, and returns the Function's `apply`."""
    name, results, details = operation.name, operation.results, operation.details
    _define(name, operation.forward, operation.options, library, shapes_only)
    _define(f"{name}_backward", operation.backward, operation.options, library, shapes_only)
    tensor_count = len(tensor_names(operation.forward))

    def save(ctx: Any, options: Any, needs: Needs, tensors: Arrays, outputs: Arrays) -> None:
        ctx.options, ctx.needs = options, needs
        if not operation.zero_fills:
            ctx.set_materialize_grads(False)
        ctx.save_for_backward(*operation.keep(tensors, outputs))

    def detach(ctx: Any, outputs: Arrays) -> None:
        mark_constant(ctx, *(tensor for tensor in outputs if tensor is not None))

    def forward(ctx: Any, *arguments: Any) -> Arrays:
        tensors, (options, needs) = arguments[:-2], arguments[-2:]
        outputs = operation.forward(library, options, needs, *tensors)
        save(ctx, options, needs, tensors, outputs)
        if details:
            detach(ctx, outputs[results : results + details])
        return outputs[: results + details]

    def setup_context(ctx: Any, inputs: Arrays, output: Arrays | torch.Tensor) -> None:
        outputs = _as_tuple(output)
        detach(ctx, outputs[results:])
        save(ctx, operation.options(*inputs[tensor_count:-1]), inputs[-1], inputs[:tensor_count], outputs)

    def backward(ctx: Any, *incoming: torch.Tensor | None) -> Arrays:
        if torch.is_grad_enabled():
            raise RuntimeError(f"fusedlm's {name} has no second derivative, so create_graph must be False")
        incoming = incoming[:results]
        tensors = (*incoming, *ctx.saved_tensors)
        if can_call_directly(tensors):
            outputs = operation.backward(library, ctx.options, ctx.needs, *tensors)
        else:
            outputs = dispatch(f"{name}_backward", ctx.options, ctx.needs, tensors)
        if callable(operation.gradients):
            leading = operation.gradients(ctx.options, ctx.needs, tensors[results:], outputs)
            return *leading, *(None,) * (len(ctx.needs_input_grad) - len(leading))
        gradients = [None] * len(ctx.needs_input_grad)
        for position, source in enumerate(operation.gradients):
            if ctx.needs[position]:
                gradients[position] = outputs[source]
        return tuple(gradients)

    torch.library.register_autograd(f"fusedlm::{name}", backward, setup_context=setup_context, lib=_OPERATORS)
    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    function: Any = type(f"Fused{name.title().replace('_', '')}", (torch.autograd.Function,), methods)
    return bare_apply(function)


def _define(name: str, function: Pass, options: type[Any], library: Library, shapes_only: Library) -> None:
    tensor_count = len(tensor_names(function))

    def run(on: Library, *args: Any) -> Arrays | torch.Tensor:
        outputs = function(on, options(*args[tensor_count:-1]), args[-1], *args[:tensor_count])
        return outputs if len(outputs) > 1 else outputs[0]

    _OPERATORS.define(name + _schema(function, options), tags=(torch.Tag.pt2_compliant_tag,))
    _OPERATORS.impl(name, partial(run, library), "CompositeExplicitAutograd")
    torch.library.register_fake(f"fusedlm::{name}", partial(run, shapes_only), lib=_OPERATORS)


def _schema(function: Pass, options: type[Any]) -> str:
    """Such as "(Tensor x, Tensor? weight, float eps, bool[] needs) -> (Tensor, Tensor?)"."""

    def schema_type(annotation: str | typing.ForwardRef) -> str:
        text = annotation if isinstance(annotation, str) else annotation.__forward_arg__
        base = text.removesuffix(" | None")
        return _SCHEMA_TYPES.get(base, base) + ("" if base == text else "?")

    annotations = inspect.get_annotations(function)
    parameters = {name: annotations[name] for name in tensor_names(function)} | inspect.get_annotations(options)
    arguments = ", ".join(f"{schema_type(annotation)} {name}" for name, annotation in parameters.items())
    outputs = annotations["return"].removeprefix("tuple[").removesuffix("]").split(", ")
    return f"({arguments}, bool[] needs) -> ({', '.join(map(schema_type, outputs))})"

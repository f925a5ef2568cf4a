"""Connects an Operation to autograd in two ways: as an autograd.Function, and as a pair of torch.library operators.

The operators are what tracers can record, but they cost several times the Function's host time, so eager code
avoids them. An operator takes its pass's tensors and scalars, then a bool for each tensor of the forward pass that
says whether it wants a gradient. It returns all of its pass's outputs.
"""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fusedlm._compat.torch import bare_apply as bare_apply
from fusedlm._compat.torch import dispatch_mode_count, is_transformed, jit_tracing_state, keeps_graph, mark_constant
from fusedlm._ops.operation import Arrays, Library, Named, Needs, Operation, Pass

PLAIN_TYPES = (Tensor, torch.nn.Parameter)
_OPERATORS = torch.library.Library("fusedlm", "FRAGMENT")


def can_call_directly(tensors: Iterable[Any]) -> bool:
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


def released(ctx: Any, name: str) -> Any:
    """An attribute that is freed with the saved tensors, unless the graph is retained. A kept loss holds its `ctx`."""
    if not hasattr(ctx, name):
        raise RuntimeError("Trying to backward through the graph a second time. Pass retain_graph=True the first time.")
    value = getattr(ctx, name)
    if not torch.compiler.is_compiling() and not keeps_graph():
        vars(ctx).pop(name, None)  # compiled autograd's `ctx` only forwards to the real one
    return value


def dispatch(operation: Operation, step: Pass, needs: Needs, given: Named) -> Named:
    """Runs one of the operation's passes through its operator, and returns the outputs."""
    operator = getattr(torch.ops.fusedlm, step.operator).default
    arguments = [given.get(name) for name in (*step.tensors, *step.scalars)]
    return _by_name(step, operator(*arguments, [name in needs for name in operation.forward.tensors]))


def _by_name(step: Pass, outputs: Any) -> Named:
    """An operator with one output returns it bare."""
    return dict(zip(step.outputs, outputs if len(step.outputs) > 1 else (outputs,), strict=True))


def _parsed(operation: Operation, step: Pass, arguments: Arrays) -> tuple[Needs, Named]:
    """What `dispatch` was given."""
    needs = [name for name, needed in zip(operation.forward.tensors, arguments[-1], strict=True) if needed]
    return needs, dict(zip((*step.tensors, *step.scalars), arguments[:-1], strict=True))


def _define(operation: Operation, step: Pass, library: Library, shapes_only: Library) -> None:
    def run(on: Library, *arguments: Any) -> Any:
        outputs = tuple(map(step.run(on, *_parsed(operation, step, arguments)).get, step.outputs))
        return outputs if len(outputs) > 1 else outputs[0]

    name, inputs = step.operator, dict.fromkeys(step.tensors, "Tensor") | step.scalars
    parameters = ", ".join(f"{kind}? {parameter}" for parameter, kind in inputs.items())
    returns = ", ".join(["Tensor?"] * len(step.outputs)) if len(step.outputs) > 1 else "Tensor"
    _OPERATORS.define(f"{name}({parameters}, bool[] needs) -> ({returns})", tags=(torch.Tag.pt2_compliant_tag,))
    _OPERATORS.impl(name, partial(run, library), "CompositeExplicitAutograd")
    torch.library.register_fake(f"fusedlm::{name}", partial(run, shapes_only), lib=_OPERATORS)


def register(operation: Operation, library: Library, shapes_only: Library) -> Callable[..., Arrays]:
    """Defines fusedlm::NAME and fusedlm::NAME_backward. Returns the Function, as `apply(*tensors, needs, given)`."""
    forward_pass, backward_pass, keep = operation.forward, operation.backward, operation.keep
    upstream, returned = tuple(operation.results.values()), operation.returned
    saved = tuple(name for name in backward_pass.tensors if name not in upstream)
    taken = saved + upstream
    places = {
        name: (place, operation.gradients.get(name, f"d{name}")) for place, name in enumerate(forward_pass.tensors)
    }

    def save(ctx: Any, needs: Needs, known: Named) -> None:
        if keep:
            known |= keep(known)
        ctx.needs, ctx.scalars = needs, {name: known[name] for name in backward_pass.scalars if name in known}
        ctx.save_for_backward(*map(known.get, saved))

    def forward(ctx: Any, *arguments: Any) -> Arrays:
        needs, given = arguments[-2:]
        known = forward_pass.run(library, needs, given)
        outputs = tuple(map(known.get, returned))
        save(ctx, needs, known)
        if operation.details:
            mark_constant(ctx, *(tensor for tensor in outputs[len(upstream) :] if tensor is not None))
        return outputs

    def setup_context(ctx: Any, inputs: Arrays, output: Any) -> None:
        (needs, given), outputs = _parsed(operation, forward_pass, inputs), _by_name(forward_pass, output)
        mark_constant(ctx, *(t for name, t in outputs.items() if t is not None and name not in operation.results))
        save(ctx, needs, given | outputs)

    def backward(ctx: Any, *incoming: Tensor | None) -> Arrays:
        """The results come first among the outputs, of the Function and of the operator alike."""
        if torch.is_grad_enabled():
            raise RuntimeError(f"fusedlm's {operation.name} has no second derivative, so create_graph must be False")
        tensors, needs = (*ctx.saved_tensors, *incoming), ctx.needs
        given = ctx.scalars.copy()
        given.update(zip(taken, tensors))  # noqa: B905 (the keyword would double the cost)
        if can_call_directly(tensors):
            outputs = backward_pass.run(library, needs, given)
        else:
            outputs = dispatch(operation, backward_pass, needs, given)
        gradients = [None] * len(ctx.needs_input_grad)
        for name in needs:
            place, source = places[name]
            gradients[place] = outputs.get(source)
        return tuple(gradients)

    assert forward_pass.outputs[: len(upstream)] == tuple(operation.results)
    _define(operation, forward_pass, library, shapes_only)
    _define(operation, backward_pass, library, shapes_only)
    torch.library.register_autograd(f"fusedlm::{operation.name}", backward, setup_context=setup_context, lib=_OPERATORS)
    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    function: Any = type(f"Fused{operation.name.title().replace('_', '')}", (torch.autograd.Function,), methods)
    return bare_apply(function)

"""A record of what passed between the leaves of a layer in one call, and the halves that explain it.

Each leaf has answered with fresh random numbers. So a value tells which of them it came from, and whatever else the
layer's code has done to it shows. A reading is accepted if it accounts for every call, and for the result.
"""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusedlm._blocks.spec import Clip, HalfSpec, Opaque
from fusedlm._compat.torch import share_on_bound
from fusedlm._fallback import Unsupported, require

NOT_BRANCHES = "it is not a sequence of branches that are each added to the residual stream"
_ODD_CLIPS = "it clamps to tensors, but not just before and after each projection of a half"


class Call(NamedTuple):
    role: str  # "projection", "norm", "dropout", "opaque", or one that a core knows
    subject: Any  # what goes into a spec for it, such as a Ref
    given: tuple[Tensor, ...]
    results: tuple[Tensor, ...]


class Section(NamedTuple):
    """A core's calls: the projections of its input, the next other projection, and the roles of those between.

    Those between include any projection that expands a normed latent for attention.
    """

    inputs: list[Call]
    roles: set[str]
    output: Call


class Trace:
    """`same(actual, expected)` compares two values within rounding."""

    def __init__(self, calls: list[Call], same: Callable[[Any, Tensor], bool]) -> None:
        self.calls, self.same = calls, same
        self.inputs: dict[str, Tensor] = {}  # the layer's other tensors, by the names of its arguments
        self.weights: dict[Any, Tensor] = {}  # a router's own vectors, by their Refs

    def take(self, role: str, matches: Callable[[Call], bool] = lambda call: True) -> Call | None:
        """Removes and returns the first such call."""
        index = next((index for index, call in enumerate(self.calls) if call.role == role and matches(call)), None)
        return None if index is None else self.calls.pop(index)

    def reader(self, role: str, x: Tensor) -> tuple[Any, Tensor]:
        """Takes the call that was given x, and returns its subject and its result. None and x if there is none."""
        call = self.take(role, lambda call: self.same(call.given[0], x))
        return (call.subject, call.results[0].view((*x.shape[:-1], -1))) if call else (None, x)

    def source(self, role: str, y: Tensor) -> tuple[Any, Tensor]:
        """Likewise, the call that gave y, and its input."""
        call = self.take(role, lambda call: self.same(y, call.results[0]))
        return (call.subject, call.given[0].view(y.shape)) if call else (None, y)

    def take_clips(self) -> dict[Any, Clip]:
        """By projection. Its call takes in those that clamp its input and its result to tensors."""
        clips: dict[Any, Clip] = {}
        while (at := next((at for at, call in enumerate(self.calls) if call.role == "clip"), None)) is not None:
            require([call.role for call in self.calls[at : at + 3]] == ["clip", "projection", "clip"], _ODD_CLIPS)
            before, call, after = self.calls[at : at + 3]
            is_chain = self.same(call.given[0], before.results[0]) and self.same(after.given[0], call.results[0])
            require(is_chain and sum(each.subject == call.subject for each in self.calls) == 1, _ODD_CLIPS)
            self.calls[at : at + 3] = [call._replace(given=before.given, results=after.results)]
            clips[call.subject] = Clip._make((*before.subject, *after.subject, share_on_bound(are_tensors=True)))
        return clips

    def section(self, x: Tensor) -> Section | None:
        """Takes the projections of the first core that starts from x."""
        inputs, between = list[Call](), list[Call]()
        for place, call in enumerate(self.calls):
            roles = {each.role for each in between}
            if call.role == "projection" and self.same(call.given[0], x):
                inputs.append(call)
            elif not inputs:
                break
            elif call.role != "projection" or ("norm" in roles and self._attends_after(place)):
                between.append(call)
            else:
                self.calls[: place + 1] = between
                return Section(inputs, roles, call)
        return None

    def _attends_after(self, place: int) -> bool:
        roles = [call.role for call in self.calls]
        return "attention" in roles[place:] and "attention" not in roles[:place]

    def factor(self, actual: Any, term: Tensor, base: Any = 0) -> float | None:
        """The number for which `actual` is `base + number * term`, if there is one."""
        if self.same(actual, base + term):
            return 1.0
        if not isinstance(actual, Tensor) or actual.numel() != term.numel():
            return None
        with torch.no_grad():
            a, b = (actual.reshape(term.shape).double() - base).flatten(), term.double().flatten()
            factor = float((a @ b / (b @ b)).float())
        return factor if self.same(actual, base + factor * term) else None


def read_core(trace: Trace, x: Tensor, cores: Iterable[Any]) -> tuple[Any, Tensor] | None:
    """The core that comes next, if that starts from x, and its result."""
    if trace.calls and trace.calls[0].role == "opaque":
        found = trace.reader("opaque", x)
        return found if found[0] else None
    if (section := trace.section(x)) is None:
        return None
    require(section.output.results[0].numel() == x.numel(), "one of its projections feeds another")
    calls, reasons = trace.calls, []
    for kind in cores:
        trace.calls = list(calls)  # a reading that fails may have taken some
        try:
            if core := kind.read(trace, section):
                return core, section.output.results[0].view(x.shape)
        except Unsupported as refusal:
            reasons.append(refusal.args[0])
    raise Unsupported(reasons[0] if reasons else "it holds a core of no known kind")


def read_halves(
    trace: Trace, x: Tensor, result: Any, cores: Iterable[Any], widen: Callable[..., tuple[HalfSpec, Tensor]]
) -> tuple[HalfSpec, ...]:
    """Halves that read the same value are in parallel, and have one scale.

    `widen(trace, x, half, branch)` may take more calls into a half, and returns it with its branch.
    """
    halves, clips = list[HalfSpec](), trace.take_clips()
    while trace.calls:
        group, total, pre_norm, normed = list[HalfSpec](), torch.zeros_like(x), None, x
        while trace.calls:
            if trace.calls[0].role == "norm" and trace.same(trace.calls[0].given[0], x):
                pre_norm, normed = trace.reader("norm", x)
            if (found := read_core(trace, normed, cores)) is None:
                break
            post_norm, branch = trace.reader("norm", found[1])
            half, branch = widen(trace, x, HalfSpec(pre_norm, found[0], post_norm), branch)
            dropout, branch = trace.reader("dropout", branch)
            group.append(half._replace(dropout=dropout or 0.0))
            total = total + branch
        following = trace.calls[0].given[0] if trace.calls and trace.calls[0].given else result
        if not (scale := group and trace.factor(following, total, x)):
            raise Unsupported(NOT_BRANCHES)
        x = x + scale * total
        gain, x = trace.reader("gain", x)
        require(not gain or (len(group) == 1 and not trace.calls and trace.same(result, x)), NOT_BRANCHES)
        group.sort(key=lambda half: type(half.core) is Opaque)  # so that those in C can be one call
        halves += [half._replace(scale=scale, parallel=place > 0, gain=gain) for place, half in enumerate(group)]
    halves = [_with_clips(half, clips) for half in halves]
    require(not clips, _ODD_CLIPS)
    return tuple(halves)


def _with_clips(half: HalfSpec, clips: dict[Any, Clip]) -> HalfSpec:
    """Takes those of its Linears, if all have one."""
    linears = (*half.core.inputs, half.core.output) if clips and hasattr(half.core, "output") else ()
    is_clipped = linears and all(linear in clips for linear in linears)
    return half._replace(clips=tuple(map(clips.pop, linears))) if is_clipped else half

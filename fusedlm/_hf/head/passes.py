"""Makes the head return logits that are not built yet, for the length of one forward pass, and scores those.

Eager code gets lazy logits from a detour on the head's `forward`. Under torch.compile the head is swapped for one that
returns traced logits.
"""

import functools
import threading
import weakref
from collections.abc import Callable
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fusedlm._blocks.spec import Linear, Weight
from fusedlm._blocks.weights import has_reader
from fusedlm._compat.peft import base_of, copy_in_use
from fusedlm._compat.reflection import Amended, Forward
from fusedlm._compat.torch import COMPILED_CHILD, FSDP_CHILD, is_fsdp_managed, saved_tensors_hooks
from fusedlm._fallback import Unsupported, refuse, require
from fusedlm._hf import context
from fusedlm._hf.head.inputs import Inputs, cross_entropy_of, read_head, scales_of, select_rows
from fusedlm._hf.head.logits import LazyLogits, Projection, bypassing, lazy_linear, loss_options
from fusedlm._hf.head.traced import TracedLogits, without_traced_logits
from fusedlm._hf.head.tying import TIED, Tie, require_plain
from fusedlm._hf.hooks import ALL_HOOKED, GLOBAL_HOOKS, has_active_hooks, has_hooks, is_watched
from fusedlm._hf.live_tokens import live_rows
from fusedlm._hf.partial import is_unread, readable
from fusedlm._hf.patch import RECORD, Detour, Fusion, patch_of, require_kernels
from fusedlm._hf.recognise.evidence import is_plain, mode_obstacle
from fusedlm._hf.switches import FUSED_LOSS
from fusedlm._ops.torch_library import TORCH


def _is_plain_linear(module: nn.Module) -> bool:
    return type(module).forward is nn.Linear.forward


def _own_forward(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """What it runs when it has no detour."""
    patch = patch_of(module) if RECORD in module.__dict__ else None
    return patch(*args, **kwargs) if patch else type(module).forward(module, *args, **kwargs)


def _gemm_dtype(owner: Fusion, hidden: Tensor, linear: Linear) -> torch.dtype | None:
    """None if the head has to run at once: the kernels cannot serve it, or torch has an error to raise."""
    weight, lora, autocast = linear.weight, linear.lora, TORCH.autocast_dtype(hidden)
    try:
        others = *scales_of(weight), *(lora[:2] if lora else ())
        require_kernels(hidden, weight.data, linear.bias, *others)
        is_other_half = weight.packing and autocast and hidden.dtype not in (autocast, torch.float32)
        require(not is_other_half, "a quantised head's input is in neither autocast's dtype nor float32")
        is_narrowed = lora and not autocast and hidden.dtype == torch.float16 != lora.b.dtype
        require(not is_narrowed, "float16 lacks the range of the head's adapter")
    except Unsupported as refusal:
        owner.count_fallback(FUSED_LOSS, refusal.args[0])
        return None
    return autocast or (hidden.dtype if weight.packing or hidden.dtype == weight.data.dtype else None)


class LazyPass:
    """One forward pass of a model, in one thread, during which its head returns lazy logits."""

    def __init__(self, owner: Fusion, head: Any, embeddings: list[nn.Embedding], serves_torch_loss: bool) -> None:
        """`embeddings` are tied to the head. `serves_torch_loss`: torch's cross_entropy, given the logits, is ours."""
        self.owner, self.head, self.serves_torch_loss = owner, head, serves_torch_loss
        self.embeddings = embeddings if embeddings and torch.is_grad_enabled() and head.weight.requires_grad else []
        try:
            for embedding in self.embeddings:
                require_plain(embedding)
        except Unsupported as refusal:
            owner.count_fallback(TIED, refusal.args[0])
            self.embeddings = []
        self.tie = Tie(head.weight) if self.embeddings else None
        self.head_called, self.saving = False, saved_tensors_hooks(False)
        self.projections: list[Projection] = []
        self.on_reading: Callable[[bool], None] | None = None  # for the projections

    def project(self, /, *args: Any, **kwargs: Any) -> Tensor:
        """In place of the head's forward."""
        self.head_called, head = True, self.head._modules.get(COMPILED_CHILD, self.head)
        given = [*args, *kwargs.values()]
        if len(given) != 1 or not kwargs.keys() <= {type(head).forward.__code__.co_varnames[1]}:
            self.owner.count_fallback(FUSED_LOSS, "the head was given more than its input")
            return _own_forward(head, *args, **kwargs)
        hidden = given[0] if is_unread(given[0]) else readable(given[0])
        # Once: a parametrisation runs each time, and may keep state.
        linear = Linear(Weight(head.weight), head.bias) if _is_plain_linear(head) else read_head(head)
        weight, bias = linear.weight.data, linear.bias
        like = torch.empty(0, dtype=hidden.dtype, device=hidden.device) if is_unread(hidden) else hidden
        dtype = _gemm_dtype(self.owner, like, linear)
        # A checkpoint inside the forward would run the head again after this pass, and must save the same tensors.
        if dtype is None or saved_tensors_hooks(False) != self.saving:
            return F.linear(hidden, weight, bias) if _is_plain_linear(head) else _own_forward(head, readable(hidden))
        if self.tie is not None and weight is self.tie.weight:
            if self.tie.alias is not weight:  # a lookup has gone through the tie
                self.owner.count_served(TIED)
            weight = self.tie.alias
        if is_fsdp_managed(self.head) and not torch.is_grad_enabled():
            # FSDP may free them as the forward pass ends, and an evaluation reads its logits after that.
            weight, bias = weight.clone(), None if bias is None else bias.clone()
        logits = lazy_linear(hidden, weight, bias, dtype, linear.weight if linear.weight.packing else None, linear.lora)
        projection = logits.recipe.projection
        projection.cross_entropy = functools.partial(_cross_entropy, self.owner) if self.serves_torch_loss else None
        projection.on_reading = self.on_reading
        self.projections.append(projection)
        return logits

    def run(self, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
        """Afterwards, notes for the report if the logits had to be built after all."""
        detours = [_PassDetour.join(module) for module in (self.head, *self.embeddings)]
        try:
            with context.scope(head_pass=self):
                output = forward(*args, **kwargs)
        finally:
            for detour in detours:
                detour.leave()
            for projection in self.projections:
                projection.inputs = None
        if not self.head_called:
            self.owner.count_fallback(FUSED_LOSS, "the forward pass does not call the head")
        elif any(projection.computed for projection in self.projections):
            self.owner.count_fallback(FUSED_LOSS, "the forward pass itself reads the logits")
        return output


def current_pass() -> LazyPass | None:
    return context.current().head_pass


class _PassDetour(Detour):
    """A head's or a tied embedding's `forward` for as long as any thread has a lazy pass. Others get the class's."""

    lock = threading.Lock()
    # A module keeps its detour, or a compiled caller would be compiled again for every pass.
    known: ClassVar[weakref.WeakKeyDictionary[nn.Module, "_PassDetour"]] = weakref.WeakKeyDictionary()

    def __init__(self, module: nn.Module) -> None:
        self.module: Any = weakref.ref(module)
        self.displaced, self.passes = None, 0

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        module: Any = self.module()
        # Reading the pass breaks a compiled graph, which is worth it only to keep the logits unbuilt.
        stays_in_graph = torch.compiler.is_compiling() and not isinstance(base_of(module), nn.Linear)
        current = None if stays_in_graph else context.current().head_pass
        if current is not None and current.head is module:
            return current.project(*args, **kwargs)
        if current is not None and current.tie is not None and module in current.embeddings:
            return current.tie.run(module, *args, **kwargs)
        return _own_forward(module._modules.get(COMPILED_CHILD, module), *args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        """Another thread may copy the module during a pass."""
        return _PassDetour, (self.module(),)

    @classmethod
    def join(cls, module: nn.Module) -> "_PassDetour":
        with cls.lock:
            detour = cls.known.get(module) or cls.known.setdefault(module, cls(module))
            if not detour.passes:
                found, vars(module)["forward"] = vars(module).get("forward"), detour
                detour.displaced = None if isinstance(found, _PassDetour) else found
            detour.passes += 1
            return detour

    def leave(self) -> None:
        with self.lock:
            self.passes -= 1
            if not self.passes:
                vars(self.module()).pop("forward", None)
                if self.displaced is not None:  # a hub kernel, or torch.compile's
                    vars(self.module())["forward"], self.displaced = self.displaced, None


class _TracedHead(Amended):
    """Sits in the head's place while torch.compile reads a forward pass. The compiler would not see a detour."""

    def __call__(self, input: Tensor) -> Tensor | TracedLogits:
        weight, bias = self.weight, self.bias
        dtype = _gemm_dtype(self._owner, input, Linear(Weight(weight), bias))
        return F.linear(input, weight, bias) if dtype is None else TracedLogits(Inputs(input, weight, bias), dtype)


def run_traced(owner: Fusion, modules: Any, name: str, forward: Forward, model: Any, args: Any, kwargs: Any) -> Any:
    """Calls `forward` with a _TracedHead in the head's slot."""
    head = modules[name]
    modules[name] = _TracedHead(head, _owner=owner)
    try:
        return without_traced_logits(forward(model, *args, **kwargs))
    finally:
        modules[name] = head


def find_head(module: Any, path: list[str], only_plain: bool) -> tuple[dict[str, Any], str]:
    """Its parent's `_modules`, and its name there, if reading its weights after it has run is as good as calling it.

    `only_plain` refuses one that is packed or has an adapter.
    """
    require(not (torch.compiler.is_compiling() and any(GLOBAL_HOOKS)), ALL_HOOKED)  # which a swapped head would not run
    while path:
        modules, name = module._modules, path[0]
        module = modules.get(name)
        require(module is not None and name != FSDP_CHILD, "the head has been moved, or is inside a wrapper")
        if COMPILED_CHILD in module._modules and not torch.compiler.is_compiling():  # as `compile_regions` leaves it
            require(not has_active_hooks(module, lambda hook: False), "the head has hooks")
            module = module._modules[COMPILED_CHILD]
        is_read = has_reader(module) and not _is_plain_linear(module)  # then `read_head` judges a patch of ours on it
        is_hooked = is_watched(module) if is_read else has_hooks(module)
        require(not is_hooked, "the head has hooks")  # which may free or offload the weights inside it
        path = path[1:] or copy_in_use(module)
    if _is_plain_linear(module):
        require(is_plain(type(module)), "other code has changed the head's class, or a function that it calls")
    elif only_plain or not has_reader(module):
        raise Unsupported(f"the head is a {type(module).__module__}.{type(module).__name__}, not a plain Linear")
    else:
        require(not any(GLOBAL_HOOKS), ALL_HOOKED)  # which would see the modules inside it
        require(not (read_head(module).weight.packing and is_fsdp_managed(module)), "FSDP manages the quantised head")
    refuse(mode_obstacle())
    return modules, name


def unbuilt_operands(logits: Tensor | TracedLogits) -> tuple[Inputs, dict[str, Any]] | None:
    """The head's operands and the options that lead from them to these logits, if the kernels can start there."""
    if isinstance(logits, TracedLogits):
        transform = loss_options(logits.steps)
        return None if logits.value is not None or transform is None else (logits.inputs, transform)
    if not isinstance(logits, LazyLogits) or not logits.is_attached or logits.recipe.value is not None:
        return None
    # Logits of an earlier pass have no inputs: the weights may have changed since, which only computing them checks.
    projection, transform = logits.recipe.projection, loss_options(logits.recipe.steps)
    if projection.inputs is None or projection.is_watched or transform is None:
        return None
    return projection.inputs, transform


def _cross_entropy(
    owner: Fusion,
    logits: LazyLogits,
    target: Tensor,
    ignore_index: int,
    reduction: str,
    label_smoothing: float,
    **others: Any,
) -> Tensor | None:
    """Torch's, of rows of logits. None for class weights, soft targets and whatever torch has an error for."""
    is_usual = logits.dim() == 2 and target.dtype == torch.int64 and reduction in ("none", "sum", "mean")
    is_usual = is_usual and all(option is None for option in others.values()) and is_plain(F.cross_entropy)
    if not is_usual or not (found := unbuilt_operands(logits)):
        return None
    inputs, transform = found
    options: dict[str, Any] = {"ignore_index": ignore_index, "reduction": reduction, "label_smoothing": label_smoothing}
    may_skip = reduction != "none" and target.dim() == 1 and target.device == inputs.hidden.device
    rows, live, index = live_rows(inputs.hidden, target, target if may_skip else None, True, ignore_index)
    try:
        loss = cross_entropy_of(select_rows(inputs, rows, index), live, **options, **transform)
    except Unsupported:
        return None
    owner.count_served(FUSED_LOSS)
    owner.count_tokens(FUSED_LOSS, target.numel(), target.numel() - live.numel())
    (loss,) = bypassing(logits, lambda built: (F.cross_entropy(built.float(), target, **options),), loss)
    return loss if torch.is_autocast_enabled(loss.device.type) else loss.to(logits.dtype)

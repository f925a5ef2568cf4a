"""Which hooks would notice what fusedlm leaves out. One that is not listed here is taken to notice everything."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from fusedlm._hf.patch import RECORD, has_hooks

RECORDERS = "transformers.utils.output_capturing"  # whose hooks are idle unless a call asks for more outputs
# The modules whose hooks do not look at tokens.
_INDIFFERENT = ("torch.distributed.fsdp", "deepspeed.runtime", "deepspeed.utils.nvtx", RECORDERS)


def looks(hook: Any) -> bool:
    """Whether the hook may depend on the values or the shapes of what it is given."""
    function = hook.func if isinstance(hook, functools.partial) else hook
    return not str(getattr(function, "__module__", "")).startswith(_INDIFFERENT)


def any_looks(hooks: Mapping[int, Any]) -> bool:
    return bool(hooks) and any(looks(hook) for hook in hooks.values())


def watched_by(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any] | None) -> list[Any]:
    """The tensors whose gradients a call would show to its caller. The arguments are `__torch_function__`'s."""
    if function is torch.autograd.grad or function is torch.autograd.backward:
        return tree_leaves((args[1:2], (kwargs or {}).get("inputs")))
    return [args[0]] if function is Tensor.retain_grad or (function is Tensor.register_hook and looks(args[1])) else []


def records_attentions(hook: Any) -> bool:
    """transformers leaves these behind for ever. They act only in a call with output_attentions."""
    if getattr(hook, "__module__", None) != RECORDERS:
        return False
    return hook.__closure__[hook.__code__.co_freevars.index("key")].cell_contents == "attentions"


def is_watched(module: nn.Module, is_idle: Callable[[Any], bool] = records_attentions) -> bool:
    """Whether other code would notice that the module was not called."""
    state = module.__dict__
    if "forward" in state and state["forward"] is not state.get(RECORD):
        return has_hooks(module)
    if state["_forward_hooks"] and not all(map(is_idle, state["_forward_hooks"].values())):
        return True
    return bool(state["_forward_pre_hooks"] or state["_backward_hooks"] or state["_backward_pre_hooks"])


def output_is_watched(module: Any) -> bool:
    """Whether other code is handed what this patched module returns."""
    state = getattr(module, "__dict__", {})
    if RECORD not in state:
        return False
    is_wrapped = state.get("_old_forward", state.get("forward")) is not state[RECORD]
    return is_wrapped or any_looks(state["_forward_hooks"]) or any_looks(nn.modules.module._global_forward_hooks)

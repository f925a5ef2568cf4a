"""A stand-in for a whole model: its own code, random weights, and projections that cost next to nothing."""

from __future__ import annotations

import functools
from collections.abc import Callable

import torch
from torch import Tensor, nn

from fusedlm._hf.documents.roster import is_tokenwise
from fusedlm._hf.patch import Plan, unpatched_state
from fusedlm._hf.recognise.probe import agree, linear_features, random, settings

# Where PEFT, FSDP, activation checkpointing and torch.compile keep the module that they wrap.
_WRAPPED = ("base_layer", "original_module", "_fsdp_wrapped_module", "_checkpoint_wrapped_module", "_orig_mod")


def _random_like(tensor: Tensor | None) -> Tensor | None:
    """Reads only the shape of a weight, which may be sharded. Its rows overlap, so a matrix takes no room."""
    if tensor is None:
        return None
    shape = torch.Size(getattr(tensor, "ds_shape", tensor.shape))  # under ZeRO-3 the tensor itself is empty
    if not tensor.is_floating_point():
        return torch.zeros(shape, dtype=tensor.dtype) if tensor.is_meta else tensor.to("cpu", copy=True)
    return _random(shape)


def _random(shape: tuple[int, ...]) -> Tensor:
    values = random(sum(shape) + 1)
    values = values * shape[-1] ** -0.5 if len(shape) > 1 else 0.8 + 0.2 * values
    return values.as_strided(shape, [1] * len(shape))


class _Projection(nn.Module):
    """For a Linear of any kind: each output is one of the inputs, scaled."""

    def __init__(self, outputs: int, inputs: int) -> None:
        super().__init__()
        self.sources, self.scales, self.bias = torch.randint(inputs, (outputs,)), random(outputs), None
        self.weight = _random((outputs, inputs))

    def forward(self, x: Tensor) -> Tensor:
        return (
            x.reshape(-1, x.size(-1)).index_select(1, self.sources).view(*x.shape[:-1], len(self.scales)) * self.scales
        )


class _Experts(nn.Module):
    """For transformers' experts, which are given a flat list of tokens and their routes."""

    def forward(self, hidden: Tensor, routes: Tensor, weights: Tensor) -> Tensor:
        return hidden * (weights * (1 + routes % 2)).sum(-1, keepdim=True)


def tokenwise_attention(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """For an attention function's output: each token's depends on its own q, k and v."""
    key, value = (x.repeat_interleave(query.size(1) // x.size(1), 1) for x in (key, value))
    q_and_k = (query + key).tanh()[..., torch.arange(value.size(3)) * query.size(3) // value.size(3)]
    return (value + q_and_k).transpose(1, 2).contiguous()


def without_wrappers(module: nn.Module) -> nn.Module:
    inner = next((module._modules[name] for name in _WRAPPED if module._modules.get(name) is not None), None)
    return module if inner is None else without_wrappers(inner)


def twin_of(
    module: nn.Module, plan_of: Callable[[nn.Module], Plan], equip: Callable[[nn.Module, nn.Module], None]
) -> nn.Module:
    """A copy in eval mode with no hooks. `equip(module, twin)` is called on each part that keeps its own code."""
    module = without_wrappers(module)
    if (features := linear_features(module)) and is_tokenwise(type(module)):
        return _Projection(*features)
    if hasattr(module, "_apply_gate"):
        return _Experts()

    twin = object.__new__(type(module))
    nn.Module.__init__(twin)
    plan, state, own = plan_of(module), vars(twin), unpatched_state(module)
    methods = plan.fusion.other_methods() if plan.fusion else {}
    state.update({name: functools.partial(method, twin) for name, method in methods.items()})
    state.update({name: value for name, value in settings(module).items() if name in own})
    state.update(training=False, _compiled_call_impl=None)
    state.update({name: _random_like(value) for name, value in vars(module).items() if isinstance(value, Tensor)})
    if "_kernel_funcs" in vars(module):  # new ones, which have no GPU kernel from the hub
        state["_kernel_funcs"] = {name: type(function)() for name, function in vars(module)["_kernel_funcs"].items()}
    for slots in ("_parameters", "_buffers"):
        state[slots].update({name: _random_like(value) for name, value in vars(module)[slots].items()})
    for name, child in module._modules.items():
        twin._modules[name] = None if child is None else twin_of(child, plan_of, equip)
    equip(module, twin)
    return twin


def mixes_in_training(twin: nn.Module, run: Callable[[Tensor], Tensor], tokens: Tensor) -> bool:
    """Whether, in training mode, a change to every second token shows in the others' results.

    `run` takes [rows, length] ids and gives [rows, length, channels]. Both runs draw the same dropout masks.
    """
    changed, results = tokens.clone(), []
    changed[:, 1::2] = tokens[:, 1::2].roll(1, 1)
    for part in twin.modules():
        part.training = True
        if "gradient_checkpointing" in vars(part):
            vars(part)["gradient_checkpointing"] = False
    try:
        for ids in (tokens, changed):
            torch.default_generator.manual_seed(0)
            results.append(run(ids)[:, ::2])
    finally:
        for part in twin.modules():
            part.training = False
    return not agree(results[0], results[1], 1e-3)

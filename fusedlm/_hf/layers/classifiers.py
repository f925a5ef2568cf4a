"""Recognises an encoder whose outputs come from each row's first token alone, so that its padding needs no work."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Collection, Iterator
from types import FunctionType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PretrainedConfig, PreTrainedModel

from fusedlm._compat.torch import tree_leaves
from fusedlm._fallback import Unsupported, require
from fusedlm._hf import context
from fusedlm._hf.hooks import is_watched
from fusedlm._hf.patch import Fusion, patch_of
from fusedlm._hf.recognise.code import SCALARS
from fusedlm._hf.recognise.probe import isolated, random, stand_in_tree, their_errors_refused

_KNOWN_CODE = ("transformers.", "torch.", "fusedlm.")
# Any other argument may ask for more outputs, unless it is None or False.
_HARMLESS_ARGUMENTS = {
    *("input_ids", "inputs_embeds", "attention_mask", "token_type_ids", "position_ids"),
    *("labels", "num_items_in_batch", "return_dict"),
}
_SETTING_TYPES = {*SCALARS, FunctionType}


class LayerFusion(Fusion):
    """The forward of a layer in which padding reaches no real token, for as long as its operands can be read."""

    def require_readable(self, layer: nn.Module) -> None:
        raise NotImplementedError


def _fusion_of(module: nn.Module) -> LayerFusion | None:
    patch = patch_of(module)
    return patch.plan.fusion if patch and isinstance(patch.plan.fusion, LayerFusion) else None


def _parts(module: nn.Module, is_layer: Callable[[nn.Module], object]) -> Iterator[nn.Module]:
    """The module and all that it holds, but not the insides of layers."""
    yield module
    if not is_layer(module):
        for child in module._modules.values():
            if child is not None:
                yield from _parts(child, is_layer)


def _outline(parts: list[nn.Module], layers: Collection[nn.Module]) -> list[Any]:
    """The classes, methods and settings on which `is_classifier` depends."""
    outline: list[Any] = []
    configs = {}
    for part in parts:
        kind, state = type(part), vars(part)
        outline += kind, kind.forward, part in layers, *part._modules
        if part not in layers and not hasattr(part, "out_features"):
            outline += (value for value in vars(kind).values() if type(value) is FunctionType)
            outline += (item for item in state.items() if type(item[1]) in _SETTING_TYPES and item[0] != "training")
            if isinstance(config := state.get("config"), PretrainedConfig):
                configs[id(config)] = vars(config)
    return outline + [item for state in configs.values() for item in state.items() if type(item[1]) in _SETTING_TYPES]


class _Pass:
    """A forward pass of a model that was a classifier when it was patched."""

    def __init__(self, model: PreTrainedModel, forward: "ClassifierForward") -> None:
        self.model, self.forward = model, forward

    @functools.cached_property
    def layers(self) -> set[nn.Module]:
        """All of them, or none if padding could show.

        Asked as the first layer runs, because transformers adds its hooks for hidden states on the way there.
        """
        parts = list(_parts(self.model, _fusion_of))
        fusions = {part: fusion for part in parts[1:] if (fusion := _fusion_of(part))}
        if any(map(is_watched, parts[1:])) or not self.forward.still_classifies(self.model, parts, fusions):
            return set()
        # A layer that must call its modules may mix in the padding that the layers before it left out.
        try:
            for layer, fusion in fusions.items():
                require(not fusion.change(layer), "")
                fusion.require_readable(layer)
        except Unsupported:
            return set()
        return set(fusions)


def is_classifying() -> bool:
    return context.current().classifier is not None


def is_padding_hidden(layer: nn.Module) -> bool:
    """Whether the layer has no obstacle, is in a running classifier, and no one else can see its hidden states."""
    current = context.current().classifier
    return current is not None and layer in current.layers


class ClassifierForward(Fusion):
    """The model's own forward, during which its layers know that only first tokens matter."""

    def __init__(self, model: PreTrainedModel, layers: Collection[nn.Module]) -> None:
        """For a model that `is_classifier` has just accepted."""
        super().__init__()
        self.verdict = _outline(list(_parts(model, layers.__contains__)), layers), True
        self.positional = list(inspect.signature(type(model).forward).parameters)[1:]

    def witness(self, module: nn.Module) -> None:
        """It calls whatever forward the class has."""

    def __getstate__(self) -> dict[str, Any]:
        """A pickle names functions, which may have other code where it is loaded."""
        return {**vars(self), "verdict": ([], False)}

    def __call__(self, model: Any, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return type(model).forward(model, *args, **kwargs)
        given = (*zip(self.positional, args, strict=False), *kwargs.items())
        asks_for_more = any(
            name not in _HARMLESS_ARGUMENTS and value is not None and value is not False for name, value in given
        )
        asks_for_more = asks_for_more or model.config.output_hidden_states or model.config.output_attentions
        current = None if asks_for_more else _Pass(model, self)
        with context.scope(classifier=current):
            return type(model).forward(model, *args, **kwargs)

    def still_classifies(self, model: PreTrainedModel, parts: list[nn.Module], layers: Collection[nn.Module]) -> bool:
        """Probes again whenever the model's code or settings have changed."""
        outline, verdict = _outline(parts, layers), self.verdict
        if outline != verdict[0]:
            self.verdict = verdict = outline, is_classifier(model, layers)
        return verdict[1]


def _is_known(function: Any) -> bool:
    """Goes by the globals, since a wrapper takes the `__module__` of what it wraps."""
    home = function.__globals__["__name__"]
    return home.startswith(_KNOWN_CODE) and (not hasattr(function, "__wrapped__") or _is_known(function.__wrapped__))


def _blind(result: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Stands for a module whose code is not looked at, and which therefore must not be shown padding."""

    def forward(*args: Any, **kwargs: Any) -> Tensor:
        has_padding = any(isinstance(x, Tensor) and x.isnan().any() for x in tree_leaves((args, kwargs)))
        require(not has_padding, "it may keep the padding, or mix it into the first token")
        return result(*args)

    return forward


def _replacement(layers: Collection[nn.Module], width: int, module: Any) -> Any:
    """Layers make NaN of every token but the first."""
    if module in layers:
        return lambda x, *args, **kwargs: F.pad(x[:, :1], (0, 0, 0, x.size(1) - 1), value=torch.nan)
    if hasattr(module, "out_features"):
        return _blind(lambda x: x.sum(-1, keepdim=True).expand(*x.shape[:-1], module.out_features))
    if any(isinstance(child, nn.Embedding) for child in module.children()):
        return _blind(lambda *args: random(2, 4, width))
    is_known = _is_known(type(module).forward) and _is_known(type(module).__call__)
    require(is_known, "one call cannot show what other code keeps, or does with other arguments")
    return None


def is_classifier(model: PreTrainedModel, layers: Collection[nn.Module]) -> bool:
    """Whether its outputs depend on these layers, if at all, through each row's first token alone."""
    with isolated(), contextlib.suppress(Unsupported), their_errors_refused("", model):
        ids, replace = torch.arange(5, 13).view(2, 4), functools.partial(_replacement, layers, model.config.hidden_size)
        twin = stand_in_tree(model, replace, training=False)
        require(isinstance(twin, nn.Module), "it is an embedding itself")
        outputs = tree_leaves(twin.forward(input_ids=ids, attention_mask=(ids < 11).long()))
        return bool(outputs) and all(isinstance(x, Tensor) and x.isfinite().all() for x in outputs)
    return False

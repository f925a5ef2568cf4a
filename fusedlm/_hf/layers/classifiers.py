"""Recognises the calls of an encoder in which padding needs no work: a classifier's, and those that are pooled."""

import contextlib
import functools
import inspect
import itertools
import weakref
from collections.abc import Callable, Collection, Iterator, Mapping
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PretrainedConfig, PreTrainedModel

from fusedlm._compat.peft import copy_in_use
from fusedlm._compat.sentence_transformers import only_pools
from fusedlm._compat.torch import tree_leaves
from fusedlm._fallback import Unsupported, refuse, require
from fusedlm._hf import context
from fusedlm._hf.hooks import is_idle_in_encoders, is_watched
from fusedlm._hf.patch import Fusion, patch_of
from fusedlm._hf.recognise.code import SCALARS, is_stock
from fusedlm._hf.recognise.probe import isolated, random, stand_in, stand_in_tree, their_errors_refused

PADDING = "skip_padding"  # in a report
SHOWS_PADDING = "the code round its layers may read the padding"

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
        outline += kind, kind.forward, part in layers, *part._modules, *copy_in_use(part)
        if part not in layers and not hasattr(part, "out_features"):
            outline += (value for value in vars(kind).values() if type(value) is FunctionType)
            outline += (item for item in state.items() if type(item[1]) in _SETTING_TYPES and item[0] != "training")
            if isinstance(config := state.get("config"), PretrainedConfig):
                configs[id(config)] = vars(config)
    return outline + [item for state in configs.values() for item in state.items() if type(item[1]) in _SETTING_TYPES]


class _Verdict:
    """A probe's, which is made again whenever the model's code or settings have changed."""

    def __init__(self, probe: Callable[[Any, Collection[nn.Module]], bool], accepted: list[Any]) -> None:
        self.probe, self.latest = probe, (accepted, True)

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickle names functions, which may have other code where it is loaded."""
        return _Verdict, (self.probe, [])

    def holds(self, model: PreTrainedModel, parts: list[nn.Module], layers: Collection[nn.Module]) -> bool:
        outline, latest = _outline(parts, layers), self.latest
        if outline != latest[0]:
            self.latest = latest = outline, self.probe(model, layers)
        return latest[1]


def _is_checkpointed(layer: nn.Module) -> bool:
    return layer.training and getattr(layer, "gradient_checkpointing", False)


class _Pass:
    """A forward pass whose caller sees no padding, if the verdict holds."""

    def __init__(self, model: PreTrainedModel, verdict: _Verdict) -> None:
        self.model, self.verdict = model, verdict
        self._layers: dict[nn.Module, bool] | None = None

    def layers(self) -> dict[nn.Module, bool]:
        """Each tells whether the next can take its result packed. If padding could show, the first caller is refused.

        Asked as the first layer runs, because transformers adds its hooks for hidden states on the way there.
        """
        if self._layers is None:
            self._layers = {}  # for the others
            self._layers = self._find_layers()
        return self._layers

    def _find_layers(self) -> dict[nn.Module, bool]:
        parts = list(_parts(self.model, _fusion_of))
        fusions = {part: fusion for part in parts[1:] if (fusion := _fusion_of(part))}
        require(not any(is_watched(part, is_idle_in_encoders) for part in parts[1:]), "a hook may read the padding")
        require(self.verdict.holds(self.model, parts, fusions), SHOWS_PADDING)
        # A layer that must call its modules may mix in the padding that the layers before it left out.
        for layer, fusion in fusions.items():
            refuse(fusion.change(layer))
            fusion.require_readable(layer)
        pairs = (pair for part in parts if type(part) is nn.ModuleList for pair in itertools.pairwise(part))
        leading = {pair[0] for pair in pairs if all(layer in fusions and not _is_checkpointed(layer) for layer in pair)}
        return {layer: layer in leading for layer in fusions}


_embedders: weakref.WeakKeyDictionary[nn.Module, _Verdict] = weakref.WeakKeyDictionary()
_pooled: weakref.WeakKeyDictionary[Any, Mapping[nn.Module, bool]] = weakref.WeakKeyDictionary()  # by the mask's pattern


def is_padding_hidden(layer: nn.Module, pattern: Any) -> bool:
    """Whether the layer has no obstacle, and no one can see its hidden states where this mask hides them."""
    return layer in _unseen_layers(pattern)


def hands_on(layer: nn.Module, pattern: Any) -> bool:
    """Whether its result should go straight to another such layer."""
    return _unseen_layers(pattern).get(layer, False)


def _unseen_layers(pattern: Any) -> Mapping[nn.Module, bool]:
    now = context.current()
    if now.classifier is not None:
        return now.classifier.layers()
    if pattern not in _pooled:
        _pooled[pattern] = {}
        if isinstance(now.stack, PreTrainedModel) and only_pools(now.stack, is_watched, keeps_first=True):
            verdict = _embedders.setdefault(now.stack, _Verdict(_keeps_padding_apart, []))
            _pooled[pattern] = weakref.WeakKeyDictionary(_Pass(now.stack, verdict).layers())
    return {} if now.stack is None else _pooled[pattern]


class ClassifierForward(Fusion):
    """The model's own forward, during which its layers know that only first tokens matter."""

    def __init__(self, model: PreTrainedModel, layers: Collection[nn.Module]) -> None:
        """For a model that `is_classifier` has just accepted."""
        super().__init__()
        self.verdict = _Verdict(is_classifier, _outline(list(_parts(model, layers.__contains__)), layers))
        self.positional = list(inspect.signature(type(model).forward).parameters)[1:]

    def witness(self, module: nn.Module) -> None:
        """It calls whatever forward the class has."""

    def __call__(self, model: Any, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return type(model).forward(model, *args, **kwargs)
        given = (*zip(self.positional, args, strict=False), *kwargs.items())
        asks_for_more = any(
            name not in _HARMLESS_ARGUMENTS and value is not None and value is not False for name, value in given
        )
        asks_for_more = asks_for_more or model.config.output_hidden_states or model.config.output_attentions
        if asks_for_more and any(name == "attention_mask" and value is not None for name, value in given):
            self.count_fallback(PADDING, "it was asked for more than the logits and the loss")
        current = None if asks_for_more else _Pass(model, self.verdict)
        with context.scope(classifier=current):
            return type(model).forward(model, *args, **kwargs)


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


def _replacement(layers: Collection[nn.Module], width: int, kept: Tensor, module: Any) -> Any:
    """Layers make NaN of every token that is not `kept`."""
    if module in layers:
        return stand_in(module, forward=lambda x, *args, **kwargs: x.where(kept[..., None], torch.nan))
    if hasattr(module, "out_features"):
        return _blind(lambda x: x.sum(-1, keepdim=True).expand(*x.shape[:-1], module.out_features))
    if (path := copy_in_use(module)) and is_stock(type(module)):  # as PEFT wraps a head of several modules
        replace = functools.partial(_replacement, layers, width, kept)
        return stand_in_tree(module.get_submodule(".".join(path)), replace, training=False)
    if any(isinstance(child, nn.Embedding) for child in module.children()):
        return _blind(lambda *args: random(2, 4, width))
    if any(name.endswith("inv_freq") for name in module._buffers):  # RoPE's tables, which only layers read
        return _blind(lambda *args: Tensor())
    is_known = _is_known(type(module).forward) and _is_known(type(module).__call__)
    require(is_known, "one call cannot show what other code keeps, or does with other arguments")
    return torch.clone if type(module) is nn.LayerNorm and len(module.normalized_shape) == 1 else None


def _outputs(model: PreTrainedModel, layers: Collection[nn.Module], kept: list[int]) -> Any:
    """For two rows of four tokens, of which the second has two real ones. None if the stand-in cannot run."""
    with isolated(), contextlib.suppress(Unsupported), their_errors_refused("", model):
        ids, is_kept = torch.arange(5, 13).view(2, 4), torch.arange(4) < torch.tensor(kept)[:, None]
        replace = functools.partial(_replacement, layers, model.config.hidden_size, is_kept)
        twin = stand_in_tree(model, replace, training=False)
        require(isinstance(twin, nn.Module), "it is an embedding itself")
        return twin.forward(input_ids=ids, attention_mask=(ids < 11).long())
    return None


def is_classifier(model: PreTrainedModel, layers: Collection[nn.Module]) -> bool:
    """Whether its outputs depend on these layers, if at all, through each row's first token alone."""
    outputs = tree_leaves(_outputs(model, layers, [1, 1]))
    return bool(outputs) and all(isinstance(x, Tensor) and x.isfinite().all() for x in outputs)


def _keeps_padding_apart(model: PreTrainedModel, layers: Collection[nn.Module]) -> bool:
    """Whether its real tokens' last hidden states depend on nothing that these layers leave at the padding."""
    states = getattr(_outputs(model, layers, [4, 2]), "last_hidden_state", None)
    return states is not None and states.isfinite().all(-1).flatten().tolist() == [True] * 6 + [False] * 2

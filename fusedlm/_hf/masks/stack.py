"""Has a stack of layers, and `generate`, call our mask creators in place of transformers'."""

import functools
import inspect
import itertools
from typing import Any

import torch
from torch import nn

from fusedlm._compat import transformers as compat
from fusedlm._compat.reflection import Forward, names_used
from fusedlm._compat.torch import is_one_graph, tree_map_only
from fusedlm._compat.transformers4.masks import MaskMethod, has_mask_method, probe_mask_method
from fusedlm._hf import context, per_layer
from fusedlm._hf.masks.creators import compact_version, compact_versions, create_causal_mask, mask_globals
from fusedlm._hf.masks.patterns import CompactMask
from fusedlm._hf.offload import offloading
from fusedlm._hf.patch import unpatched_state
from fusedlm._hf.rebind import Argument, Rebinding, can_rebind, rebind
from fusedlm._hf.recognise.probe import Disguised, WithMethods, probe, stand_in

_FOR_GENERATE = "create_masks_for_generate"
_TOKEN_TYPES = "token_type_ids", "mm_token_type_ids"  # by which a processor marks the tokens of images


def _compact_methods(module_class: type[nn.Module], packed: bool, weights_wanted: bool) -> dict[str, Forward]:
    """The forward if it makes masks, and the methods that it leaves them to, as BERT's does."""
    names = {"forward", *(name for name in names_used(module_class.forward) if "mask" in name)}
    methods = {name: inspect.getattr_static(module_class, name, None) for name in names}
    return compact_versions({name: x for name, x in methods.items() if callable(x)}, packed, weights_wanted)


def _with_eager_masks(forward: Forward, packed: bool, weights_wanted: bool) -> Forward:
    """Gemma's forward makes the masks for its language model. torch.compile is to leave that out of its graphs.

    The host must check an image's ranges, and a mask from outside a graph keeps its pattern through any graph break.
    """
    creators = compact_versions(mask_globals(forward), packed, weights_wanted)
    return rebind(forward, {name: torch.compiler.disable(x) if callable(x) else x for name, x in creators.items()})


class _Undecorated:
    """A forward's body, given `WithMethods`. Its decorators, which go by the module's class, are given the module."""

    def __init__(self, methods: dict[str, Forward], body: Forward) -> None:
        self.methods, self.body = methods, body
        self.__code__, self.__name__ = body.__code__, body.__name__

    def __call__(self, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        return self.body(WithMethods(module, self.methods), *args, **kwargs)


class CompactMasking(Rebinding):
    """The forward of a stack of layers, making compact masks, and perhaps offloading its checkpoints."""

    def bind(self, module_class: type[nn.Module], own_method: MaskMethod | None, offloads: bool | None) -> None:
        compat.register_collector()
        forward, self.own_method, self.offloads = module_class.forward, own_method, offloads
        self.position_ids = Argument(forward, "position_ids")
        self.output_attentions = Argument(forward, "output_attentions")
        # Each table has an entry for every (packed, weights_wanted), which the creators must be told.
        self.methods = {
            options: _compact_methods(module_class, *options) for options in itertools.product((False, True), repeat=2)
        }
        self.forwards = {options: methods.pop("forward", forward) for options, methods in self.methods.items()}
        self.traceable = {  # torch.compile cannot trace a Disguised module
            options: rebind(forward, {}, functools.partial(_Undecorated, methods))
            for options, methods in self.methods.items()
            if methods and self.forwards[options] is forward and can_rebind(forward)
            if "super" not in names_used(forward)
        }
        if (own := per_layer.replaced_methods(module_class)) and can_rebind(forward):
            for options, methods in self.methods.items():
                methods |= own
                creators = compact_versions(mask_globals(forward), *options)
                self.traceable[options] = rebind(forward, creators, functools.partial(_Undecorated, methods))
        is_outer = can_rebind(forward) and "language_model" in names_used(forward)
        self.for_images = {options: _with_eager_masks(forward, *options) for options in self.methods if is_outer}

    def __call__(self, module: Any, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return self._run(module, args, kwargs)
        with context.scope(stack=module), offloading(self, module, self.offloads):
            return self._run(module, args, kwargs)

    def _run(self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        positions = self.position_ids.find(args, kwargs)
        packed = positions is not None  # positions that the model makes never restart
        weights_wanted = self.output_attentions.find(args, kwargs)
        if weights_wanted is None:
            weights_wanted = getattr(getattr(module, "config", None), "output_attentions", False)
        options = packed, bool(weights_wanted)
        if weights_wanted and "attention_mask" in kwargs:  # generate made these without knowing
            kwargs["attention_mask"] = tree_map_only(CompactMask, CompactMask.compute, kwargs["attention_mask"])
        if self.own_method:
            create = functools.partial(create_causal_mask, self.own_method.slides, *options)
            view = WithMethods if torch.compiler.is_compiling() else Disguised
            module = view(module, self.own_method.replacement(create, positions))
        elif torch.compiler.is_compiling():
            if self.for_images and any(kwargs.get(name) is not None for name in _TOKEN_TYPES) and not is_one_graph():
                return self.for_images[options](module, *args, **kwargs)
            return self.traceable.get(options, self.forwards[options])(module, *args, **kwargs)
        elif self.methods[options]:
            module = Disguised(module, self.methods[options])
        return self.forwards[options](module, *args, **kwargs)


@probe
def _probe_mask_method(module: nn.Module) -> Any:
    return probe_mask_method(module, stand_in)


def masking_of(module: nn.Module, offloads: bool | None = False) -> CompactMasking | None:
    """None unless the module's forward makes a mask in a way that is known."""
    found = _probe_mask_method(module) if compat.IS_4X and has_mask_method(module) else None
    own_method = found and MaskMethod(*found)
    if own_method or _compact_methods(type(module), packed=False, weights_wanted=False):
        return CompactMasking(module_class=type(module), own_method=own_method, offloads=offloads)
    return None


class _GenerationMasks(Rebinding):
    """A model's `create_masks_for_generate`, making compact masks."""

    def bind(self, model_class: type[nn.Module]) -> None:
        creator = inspect.getattr_static(model_class, _FOR_GENERATE, staticmethod(compat.masking_member(_FOR_GENERATE)))
        self.creator: Any = isinstance(creator, staticmethod) and compact_version(creator.__func__, False, False)

    def create(self, /, *args: Any, **given: Any) -> Any:
        return self.creator(*args, **given)


def generation_attributes(model: nn.Module) -> dict[str, Any]:
    """With a static cache `generate` makes the masks, outside any compiled step. These have it make compact ones."""
    if not hasattr(model, "generate") or _FOR_GENERATE in unpatched_state(model):
        return {}
    masks = _GenerationMasks(model_class=type(model))
    return {_FOR_GENERATE: masks.create} if masks.creator else {}

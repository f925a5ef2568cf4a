"""Cuts a model to its first layers, so that it fits in memory beside a float32 copy.

Everything here works on the config and on models on the meta device. No weight is read.
"""

import bisect
import copy
import math
import re
import resource
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn

from fusedlm._check.errors import CheckError

_DEPTH = re.compile(r"n_layers?|num_(hidden_|encoder_|decoder_)?layers|(en|de)coder_layers|depth")
_PER_LAYER = re.compile(r"layer|block|pattern|intermediate_size|heads")  # in the name of a list that may be
_USABLE = 0.8  # of the free memory: the estimate leaves out the allocator's waste
_ACTIVATIONS = 32  # times its width: about as many floats as a stock layer saves for a token, besides attention's
_LOGIT_COPIES = 4  # the logits, their log-softmax, and a gradient of each
_CGROUP_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def _configs(config: Any) -> Iterator[Any]:
    """It, and those of its towers."""
    yield config
    for value in vars(config).values():
        if isinstance(value, transformers.PretrainedConfig):
            yield from _configs(value)


def _depths(config: Any) -> dict[str, int]:
    """Of its own stacks, by setting. Some configs have only a list of layer types."""
    named = {name: value for name, value in vars(config).items() if _DEPTH.fullmatch(name) and type(value) is int}
    return named or {name: len(x) for name, x in vars(config).items() if "layer" in name and "type" in name and x}


def _per_layer(config: Any) -> dict[str, Any]:
    lists = {name: x for name, x in vars(config).items() if isinstance(x, (list, tuple)) and _PER_LAYER.search(name)}
    return {name: values for name, values in lists.items() if len(values) in _depths(config).values()}


def depth_of(config: Any) -> int:
    """Of its deepest stack, or 0 if it has none that can be cut."""
    return max((depth for part in _configs(config) for depth in _depths(part).values()), default=0)


def cut(config: Any, layers: int) -> Any:
    """A copy in which no stack is deeper than that."""
    config = copy.deepcopy(config)
    for part in _configs(config):
        lists = {name: values[:layers] for name, values in _per_layer(part).items()}
        vars(part).update({name: min(depth, layers) for name, depth in _depths(part).items()} | lists)
    return config


def _form(module: nn.Module) -> tuple[Any, ...]:
    """What tells kinds of layer apart. Most numbers do not: they are its place in the stack, or follow from that."""
    flags = ((name, x) for name, x in vars(module).items() if isinstance(x, (bool, str)) or name.endswith("window"))
    shapes = (weight.shape for weight in module.parameters(recurse=False))
    return type(module), repr([*flags]), *shapes


def _kinds(model: Any) -> set[Any]:
    """Of layer, by what each holds and by what the config calls it."""
    layers = (layer for stack in model.modules() if isinstance(stack, nn.ModuleList) for layer in stack.children())
    lists = (item for part in _configs(model.config) for item in _per_layer(part).items())
    named = {(name, value) for name, values in lists for value in values if isinstance(value, str) or value in (0, 1)}
    return named | {tuple(map(_form, layer.modules())) for layer in layers}


def _read_bytes(path: str, field: str = "") -> float:
    """A number that Linux keeps there, or infinity."""
    found = re.search(rf"^{field}\s*(\d+)( kB)?$", Path(path).read_text(), re.M) if Path(path).exists() else None
    return int(found[1]) * (1024 if found[2] else 1) if found else math.inf


def free_bytes(device: torch.device) -> float:
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0]
    limits = [(_read_bytes(path), "VmRSS:") for path in _CGROUP_LIMITS]
    limits.append((resource.getrlimit(resource.RLIMIT_AS)[0], "VmSize:"))
    left = [limit - _read_bytes("/proc/self/status", used) for limit, used in limits if 0 < limit < math.inf]
    return min([_read_bytes("/proc/meminfo", "MemAvailable:"), *left])


def _needed_bytes(model: Any, device: torch.device, dtype: torch.dtype, batch: int, length: int) -> dict[Any, int]:
    """An estimate of the peak, by device. The float32 step sets it, or else the gradients that are compared."""
    floats = _LOGIT_COPIES * getattr(model.get_output_embeddings(), "out_features", 0)
    for part in _configs(model.config):
        width, heads = (getattr(part, name, 0) for name in ("hidden_size", "num_attention_heads"))
        if type(width) is int and type(heads) is int:
            floats += sum(_depths(part).values()) * (_ACTIVATIONS * width + heads * length)
    weights, activations, size = model.num_parameters(), 4 * batch * length * floats, dtype.itemsize
    if device.type == "cpu":
        return {device: weights * max(size + 8, 3 * size + 4) + activations}
    return {device: weights * (size + 8) + activations, torch.device("cpu"): weights * (size + 4)}


class Depths:
    """The depths at which one model can be built. `build` makes it from a config, on the meta device."""

    def __init__(self, build: Callable[[Any], Any], config: Any) -> None:
        self.build, self.config, self.full = build, config, depth_of(config)
        self.whole = self.at(self.full)
        self.kinds = _kinds(self.whole)

    def at(self, layers: int) -> Any:
        return self.build(cut(self.config, layers))

    def at_least(self, layers: int) -> int:
        """The least depth from this one on that has a layer of each kind."""
        return next(filter(self._has_each_kind, range(layers, self.full)), self.full)

    def _has_each_kind(self, layers: int) -> bool:
        try:
            return _kinds(self.at(layers)) >= self.kinds
        except (ValueError, IndexError, AssertionError):  # other settings name a layer that is gone
            return False

    def most_that_fit(self, device: torch.device, dtype: torch.dtype, batch: int, length: int) -> int:
        def shortage(layers: int) -> str | None:
            for where, needed in _needed_bytes(self.at(layers), device, dtype, batch, length).items():
                if needed > _USABLE * (free := free_bytes(where)):
                    return f"needs about {needed / 2**30:.1f} GiB on {where}, where {free / 2**30:.1f} GiB are free"
            return None

        if not shortage(self.full):
            return self.full
        least = self.at_least(1)
        if reason := shortage(least):
            raise CheckError(
                f"with one layer of each kind, the model {reason}; try a smaller --batch or --length, "
                f"or --layers {max(least, 1)} to run it anyway"
            )
        spare = bisect.bisect_left(range(least + 1, self.full), True, key=lambda layers: bool(shortage(layers)))
        return next(filter(self._has_each_kind, range(least + spare, least, -1)), least)

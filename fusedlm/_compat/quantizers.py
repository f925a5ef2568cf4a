"""The inner steps by which transformers loads a quantised model. They are those of release 5.17 and later."""

import contextlib
import re
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from safetensors import safe_open
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter
from transformers.core_model_loading import WeightRenaming as WeightRenaming
from transformers.quantizers import auto
from transformers.quantizers import quantizer_finegrained_fp8 as home
from transformers.quantizers.quantizers_utils import should_convert_module as should_convert_module

Fp8Quantizer: Any = home.FineGrainedFP8HfQuantizer
Mxfp4Quantizer: Any = auto.Mxfp4HfQuantizer
Bnb4BitQuantizer: Any = auto.Bnb4BitHfQuantizer

_lock, _users = threading.Lock(), list[None]()


@contextlib.contextmanager
def using_quantizers(kinds: Mapping[str, type]) -> Iterator[None]:
    """Subclasses of stock's, by method. For every thread, until the last has left. Those of other code stay."""
    registry: Any = auto.AUTO_QUANTIZER_MAPPING
    with _lock:
        _users.append(None)
        registry |= {method: kind for method, kind in kinds.items() if registry[method] is kind.__base__}
    try:
        yield
    finally:
        with _lock:
            _users.pop()
            if not _users:
                registry |= {method: kind.__base__ for method, kind in kinds.items() if registry[method] is kind}


def lacks_fp8_arithmetic() -> bool:
    """By the rule under which the quantizer turns `dequantize` on."""
    if torch.cuda.is_available():
        return torch.cuda.get_device_capability() < (8, 9)
    return not home.is_torch_xpu_available()


def are_safetensors(files: Any) -> bool:
    return bool(files) and all(str(file).endswith(".safetensors") for file in files)


def stored_tensors(model: Any, files: Sequence[str], converts: bool = True) -> dict[str, tuple[str, list[int]]]:
    """The dtype and shape of each tensor in these safetensors files, by its name in the base model.

    One that the loader would split, join or reorder has no dtype. Without `converts`, it is only renamed.
    """
    transforms, found = get_model_conversion_mapping(model), {}
    transforms = [each for each in transforms if converts or not isinstance(each, WeightConverter)]
    for file in files:
        with safe_open(file, "pt") as tensors:
            for key in tensors.keys():  # noqa: SIM118 (it is no dict)
                dtype, shape = (view := tensors.get_slice(key)).get_dtype(), view.get_shape()
                for transform in transforms:
                    key, pattern = transform.rename_source_key(key)
                    dtype = "" if pattern and isinstance(transform, WeightConverter) else dtype
                found[key.removeprefix(f"{model.base_model_prefix}.")] = dtype, shape
    return found


def converts_to(transform: Any, pattern: str) -> bool:
    """Whether it does more than rename, to a parameter that matches."""
    return isinstance(transform, WeightConverter) and any(re.search(pattern, p) for p in transform.target_patterns)


def filter_conversions(model: Any, keep: Callable[[list[Any]], list[Any]]) -> None:
    """Of those that loading has used, and that saving reverses."""
    model._weight_conversions = keep(model._weight_conversions)


def forget_quantization(model: Any) -> None:
    """Leaves the model as if it had been loaded with `dequantize`."""
    model.hf_quantizer.remove_quantization_config(model)
    for module in model.modules():
        vars(getattr(module, "config", module)).pop("_is_quantized", None)

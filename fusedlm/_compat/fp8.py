"""The inner steps by which transformers loads a fine-grained FP8 checkpoint."""

import contextlib
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from transformers.quantizers import auto
from transformers.quantizers import quantizer_finegrained_fp8 as home

Quantizer: Any = home.FineGrainedFP8HfQuantizer

_lock, _users = threading.Lock(), list[None]()


@contextlib.contextmanager
def using_quantizer(kind: type) -> Iterator[None]:
    """For every thread, until the last has left. One that other code has registered stays."""
    with _lock:
        _users.append(None)
        if auto.AUTO_QUANTIZER_MAPPING["fp8"] is Quantizer:
            auto.AUTO_QUANTIZER_MAPPING["fp8"] = kind
    try:
        yield
    finally:
        with _lock:
            _users.pop()
            if not _users and auto.AUTO_QUANTIZER_MAPPING["fp8"] is kind:
                auto.AUTO_QUANTIZER_MAPPING["fp8"] = Quantizer


def lacks_fp8_arithmetic() -> bool:
    """By the rule under which the quantizer turns `dequantize` on."""
    if torch.cuda.is_available():
        return torch.cuda.get_device_capability() < (8, 9)
    return not home.is_torch_xpu_available()


def stored_tensors(model: Any, files: Sequence[str]) -> dict[str, tuple[str, list[int]]]:
    """The dtype and shape of each tensor in these safetensors files, by its name in the base model.

    One that the loader would split, join or reorder has no dtype.
    """
    from safetensors import safe_open
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightConverter

    transforms, found = get_model_conversion_mapping(model), {}
    for file in files:
        with safe_open(file, "pt") as tensors:
            for key in tensors.keys():  # noqa: SIM118 (it is no dict)
                dtype, shape = (view := tensors.get_slice(key)).get_dtype(), view.get_shape()
                for transform in transforms:
                    key, pattern = transform.rename_source_key(key)
                    dtype = "" if pattern and isinstance(transform, WeightConverter) else dtype
                found[key.removeprefix(f"{model.base_model_prefix}.")] = dtype, shape
    return found


def forget_quantization(model: Any) -> None:
    """Leaves the model as if it had been loaded with `dequantize`."""
    model.hf_quantizer.remove_quantization_config(model)
    for module in model.modules():
        vars(getattr(module, "config", module)).pop("_is_quantized", None)

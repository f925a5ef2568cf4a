"""Images and videos in a call of `generate`. Only the prefill reads them, and that is transformers'.

Later tokens see them through the KV cache, and through positions that go on from the prompt's last.
"""

from typing import Any

from torch import Tensor

from fusedlm._hf.recognise.code import is_stock
from fusedlm._hf.recognise.evidence import is_plain
from fusedlm._hf.vision import GEMMA3, vision_kind

_PREPARE = "prepare_inputs_for_generation"
_IMAGES = "pixel_values", "mm_encoder_outputs"
_OF_GEMMA3 = *_IMAGES, "token_type_ids"
_OF_QWEN = *_IMAGES, "pixel_values_videos", "image_grid_thw", "video_grid_thw", "second_per_grid_ts"


def image_arguments(model: Any, given: dict[str, Any]) -> set[str]:
    """Those that were given. None without positions, which the model would then make at each step."""
    kind = vision_kind(model.base_model)
    if kind is None or given.get("position_ids") is None:
        return set()
    values = {name: given.get(name) for name in (_OF_GEMMA3 if kind == GEMMA3 else _OF_QWEN)}
    return {name for name, value in values.items() if isinstance(value, Tensor) or value}


def prepares_as_usual(model: Any, name: str) -> bool:
    """Whether this is Gemma 3's own method, which only keeps `token_type_ids` from the steps."""
    method = getattr(getattr(model, name), "__func__", None)
    is_gemmas = getattr(method, "__qualname__", None) == f"Gemma3ForConditionalGeneration.{_PREPARE}"
    if not (name == _PREPARE and is_gemmas and is_stock(method) and is_plain(method)):
        return False
    inherited = [vars(kind)[name] for kind in type(model).__mro__ if name in vars(kind)]
    return len(inherited) == 2 and is_stock(inherited[1]) and is_plain(inherited[1])


def rope_axes(model: Any, positions: Tensor | None) -> Tensor | None:
    """Qwen puts a count of the tokens before M-RoPE's three axes. It falls out of step with them at an image."""
    has_count = positions is not None and positions.dim() == 3 and len(positions) == 4
    return positions[1:] if positions is not None and has_count and vision_kind(model.base_model) else positions

"""The vision-language models whose code round their language model is known.

Each embeds the tokens, puts its tower's features in the images' places, and calls its `language_model`. The tower is
given only pixels. No dry run can show that: it has neither images nor a cache.
"""

from typing import Any

from torch import nn

from fusedlm._hf.recognise.code import is_stock

GEMMA3 = "Gemma3Model"  # which also makes the masks, so that an image's tokens see each other
_QWENS = "Qwen2VLModel", "Qwen2_5_VLModel", "Qwen3VLModel", "Qwen3VLMoeModel", "Qwen3_5Model", "Qwen3_5MoeModel"


def vision_kind(base: nn.Module) -> str | None:
    """Its class's name, if a model's `base_model` is one of them."""
    kind = type(base)
    is_known = kind.__name__ in (*_QWENS, GEMMA3) and is_stock(kind) and "language_model" in base._modules
    return kind.__name__ if is_known else None


def language_model_of(base: Any) -> Any:
    """Any other model is its own."""
    return base.language_model if vision_kind(base) else base

"""A random batch for any kind of model, and a loss to take the gradient of."""

import contextlib
import inspect
import math
import re
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fusedlm._check.errors import CheckError
from fusedlm._compat.torch import tree_leaves

_SPECIAL = re.compile(r".*_token_(id|index)")
_LENGTHS = ("max_position_embeddings", "max_target_positions")
_IMAGE_SIZE = 224  # of a model that takes any
_PATCHES = 4  # a side, of a tower that takes any grid
_SAMPLES_PER_FRAME = 320  # of raw audio, as in wav2vec 2.0


class Batch(NamedTuple):
    inputs: dict[str, Any]
    description: str

    def as_float32(self) -> "Batch":
        floats = {name: x.float() for name, x in self.inputs.items() if isinstance(x, Tensor) and x.is_floating_point()}
        return self._replace(inputs=self.inputs | floats)

    def run(self, model: Any) -> tuple[Tensor, Tensor]:
        """The loss and the output. A model with no loss over a vocabulary is scored against random targets."""
        output = model(**self.inputs, return_dict=True)
        named = [output.get("logits"), output.get("last_hidden_state"), *tree_leaves(dict(output))]
        y = next(x for x in named if isinstance(x, Tensor) and x.is_floating_point() and x.dim())
        if "labels" in self.inputs and output.get("loss") is not None:
            return output.loss, y
        targets = torch.randn(y.shape, generator=torch.Generator(y.device).manual_seed(0), device=y.device)
        return F.mse_loss(y.float(), targets), y


def longest_input(model: Any) -> float:
    config = model.config.get_text_config()
    longest = min((x for name in _LENGTHS if (x := getattr(config, name, None) or 0) > 0), default=math.inf)
    for name, module in model.named_modules():
        if name.endswith("position_embeddings") and isinstance(module, nn.Embedding) and module.padding_idx:
            return longest - module.padding_idx - 1  # RoBERTa numbers its positions from there
    return longest


def _tokens(model: Any, batch: int, length: int) -> Tensor:
    """None of them stands for padding, an image or the end of a text, unless the model looks for that."""
    config = model.config.get_text_config()
    settings = (vars(model.config) | vars(config)).items()
    special = {token for name, value in settings if _SPECIAL.fullmatch(name) for token in tree_leaves(value)}
    ordinary = torch.tensor([token for token in range(config.vocab_size) if token not in special])
    tokens = ordinary[torch.randint(len(ordinary), (batch, length))]
    if model.config.is_encoder_decoder and type(end := getattr(config, "eos_token_id", None)) is int:
        tokens[:, -1] = end  # which BART's classifier reads
    return tokens.to(model.device)


def _noise(model: Any, *shape: int) -> Tensor:
    return torch.randn(shape).to(model.device, model.dtype)


def _images(model: Any, takes: Any, batch: int) -> dict[str, Tensor]:
    config = getattr(model.config, "vision_config", None) or getattr(model.config, "encoder", model.config)
    channels = getattr(config, "num_channels", 3)
    if "image_grid_thw" in takes:  # as rows of patches
        patch = channels * getattr(config, "temporal_patch_size", 1) * config.patch_size**2
        grid = torch.tensor([[1, _PATCHES, _PATCHES]] * batch, device=model.device)
        return {"pixel_values": _noise(model, batch * _PATCHES**2, patch), "image_grid_thw": grid}
    size = getattr(config, "image_size", None) or _IMAGE_SIZE
    return {"pixel_values": _noise(model, batch, channels, *((size, size) if isinstance(size, int) else size))}


@torch.no_grad()
def _with_images(model: Any, takes: Any, text: dict[str, Any]) -> dict[str, Any]:
    """An image in each row, after its first token. Raises if the model needs more, which only its processor knows."""
    tokens = text["input_ids"].clone()
    inputs = text | _images(model, takes, len(tokens))
    ids = (getattr(model.config, name, None) for name in ("image_token_id", "image_token_index"))
    if (placeholder := next((each for each in ids if each is not None), None)) is not None:
        features = model.get_image_features(**{name: inputs[name] for name in inputs.keys() - text.keys()})
        count = sum(x.shape[:-1].numel() for x in tree_leaves(getattr(features, "pooler_output", features)))
        tokens[:, 1 : 1 + count // len(tokens)] = placeholder
        is_image = tokens == placeholder
        inputs |= {"input_ids": tokens} | {name: is_image.long() for name in takes if name.endswith("token_type_ids")}
        if "labels" in inputs:
            inputs["labels"] = tokens.masked_fill(is_image, -100)
    model(**inputs)
    return inputs


def make_batch(model: Any, batch: int, length: int) -> Batch:
    """For a transformers model, by the arguments that its forward takes."""
    takes, config, main = inspect.signature(model.forward).parameters, model.config, model.main_input_name
    has_cache = "use_cache" in takes or ("kwargs" in takes and model.can_generate())
    inputs: dict[str, Any] = {"use_cache": False} if has_cache else {}
    has_text, has_decoder = "input_ids" in takes, "decoder_input_ids" in takes
    parts = [f"{batch} x {length} tokens"] if has_text or has_decoder else []
    if parts:
        tokens = _tokens(model, batch, length)
        inputs |= {name: tokens for name in ("input_ids", "decoder_input_ids") if name in takes}
        if "labels" in takes and model.get_output_embeddings() is not None:
            inputs["labels"] = tokens
        elif "Classification" in type(model).__name__ and getattr(config, "pad_token_id", 0) is None:
            config.pad_token_id = -1  # a decoder's classifier refuses a batch without one

    if has_text and "pixel_values" in takes:
        with contextlib.suppress(Exception):
            return Batch(_with_images(model, takes, inputs), f"{parts[0]} with an image in each row")
        parts[0] += " (text alone: no random image fits this model and length)"
    elif main == "pixel_values":
        inputs |= _images(model, takes, batch)
        parts.append(f"{batch} x 1 image")
    elif main == "input_values" and not has_text:
        inputs[main] = _noise(model, batch, length * _SAMPLES_PER_FRAME)
        parts.append(f"{batch} x {length * _SAMPLES_PER_FRAME} audio samples")
    elif main == "input_features" and hasattr(config, "num_mel_bins"):
        inputs[main] = _noise(model, batch, config.num_mel_bins, frames := 2 * config.max_source_positions)
        parts.append(f"{batch} x {frames} audio frames")
    elif not has_text:
        raise CheckError(f"cannot make a random `{main}` for a {type(model).__name__}")
    return Batch(inputs, " and ".join(parts))

"""Small vision-language models, and batches with images of several sizes."""

import pytest
import torch
import transformers
from tiny import IMAGE_TOKEN, SETTINGS, tiny
from zoo import VOCAB, randomise

QWENS = "qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "qwen3_5"
VIDEO_TOKEN, START_TOKEN, AUDIO_TOKEN = 4, 5, 6
_AUTO = getattr(transformers, "AutoModelForImageTextToText", None)
_GRIDS = [(1, 4, 6)], [(1, 2, 4), (1, 6, 4)], []  # of each row's images, in patches
_SIZES = SETTINGS | {"window_size": 32, "video_token_id": VIDEO_TOKEN, "vision_start_token_id": START_TOKEN}
GEMMA4_TOWER = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "head_dim": 16, "patch_size": 4}
GEMMA4_TOWER |= {
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "pooling_kernel_size": 2,
    "position_embedding_size": 8,
}


def _gemma4(text, blocks=True, **tower):
    """With `blocks`, an image's tokens see each other, as in the larger models."""
    text.use_bidirectional_attention = "vision" if blocks else None
    tokens = {"image_token_id": IMAGE_TOKEN, "video_token_id": VIDEO_TOKEN, "audio_token_id": AUDIO_TOKEN}
    config = transformers.Gemma4Config(text_config=text, vision_config=GEMMA4_TOWER | tower, **tokens)
    model = randomise(_AUTO.from_config(config))
    for name, bound in model.named_buffers():
        if name.endswith(("put_min", "put_max")):
            bound.fill_((1 + torch.randint(8, ()) / 8) * (1 if name.endswith("max") else -0.75))
    return model


def _gemma4_images(grid, patch_size):
    """Each image's patches and their (x, y), padded to the most that one has."""
    places = [torch.cartesian_prod(torch.arange(height), torch.arange(width)).flip(1) for _, height, width in grid]
    places = torch.nn.utils.rnn.pad_sequence(places, batch_first=True, padding_value=-1)
    return {"pixel_values": torch.rand(*places.shape[:2], 3 * patch_size**2), "image_position_ids": places}


def vision_model(model_type, **tower):
    if model_type not in transformers.CONFIG_MAPPING:
        pytest.skip(f"transformers has no {model_type}")
    config = tiny(model_type, _AUTO, _SIZES).config
    if model_type == "gemma4":
        return _gemma4(config.text_config, **tower)
    config.vision_config.update(({"deepstack_visual_indexes": [0]} if "qwen3_vl" in model_type else {}) | tower)
    return randomise(_AUTO.from_config(config))


def with_images(model, rows=3, left=False, length=40, scale=1):
    """The rows have one image, two and none. All but the first are padded. `scale` enlarges Qwen's images."""
    ids, vision = torch.randint(8, VOCAB, (rows, length)), model.config.vision_config
    mask, kind = torch.zeros_like(ids), model.config.model_type
    images = [[(frames, scale * height, scale * width) for frames, height, width in row] for row in _GRIDS[:rows]]
    for row, (grids, real) in enumerate(zip(images, (length, 17 * scale**2, 6), strict=False)):
        at = length - real if left else 0
        mask[row, at : at + real] = 1
        for _, height, width in grids:
            tokens = model.config.mm_tokens_per_image if kind == "gemma3" else height * width // 4
            ids[row, at + 1], ids[row, at + 2 : at + 2 + tokens] = START_TOKEN, IMAGE_TOKEN
            at += 2 + tokens
    grid, types = torch.tensor([grid for grids in images for grid in grids]), (ids == IMAGE_TOKEN).long()
    inputs = {"input_ids": ids, "attention_mask": mask}
    if kind == "gemma4":
        return inputs | _gemma4_images(grid.tolist(), vision.patch_size) | {"mm_token_type_ids": types}
    if kind == "gemma3":
        return inputs | {"pixel_values": torch.randn(len(grid), 3, 16, 16), "token_type_ids": types}
    pixels = torch.randn(int(grid.prod(1).sum()), 3 * vision.temporal_patch_size * vision.patch_size**2)
    return inputs | {"pixel_values": pixels, "image_grid_thw": grid, "mm_token_type_ids": types}


def labelled(model, **options):
    batch = with_images(model, **options)
    is_text = (batch["attention_mask"] == 1) & (batch["input_ids"] >= 8)
    is_text &= batch["attention_mask"].cumsum(1) > 1  # padding on the left would predict the first, and sees no key
    return batch | {"labels": batch["input_ids"].where(is_text, -100), "use_cache": False}

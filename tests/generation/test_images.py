"""`generate` with images in the prompt."""

import functools

import pytest
import torch
from calls import TOKENS, assert_like_stock, assert_same_output, cache_of, generate
from images import QWENS, VIDEO_TOKEN, vision_model, with_images
from parity import assert_as_accurate, eager_twin, stock_and_fused, to
from tiny import IMAGE_TOKEN
from zoo import VOCAB

import fusedlm
from fusedlm._compat.transformers import since

pytestmark = pytest.mark.skipif(not since("5.17"), reason="generate is not served")
TEXT = {"suppress_tokens": [IMAGE_TOKEN, VIDEO_TOKEN]}


@functools.cache
def models(model_type):
    model = vision_model(model_type).eval()
    model.generation_config.eos_token_id = None
    return stock_and_fused(model)


@pytest.mark.parametrize("model_type", [*QWENS, "gemma3"])
def test_one_row_and_a_batch(model_type):
    stock, fused = models(model_type)
    assert_like_stock(stock, fused, with_images(stock, rows=1))
    assert_like_stock(stock, fused, with_images(stock, left=True), do_sample=True)


@pytest.mark.parametrize("rows", [1, 3])
@pytest.mark.parametrize("model_type", [*QWENS, "gemma3"])
def test_bfloat16(device, model_type, rows):
    model = vision_model(model_type).eval().to(device, torch.bfloat16)
    model.generation_config.eos_token_id = None
    exact, (stock, fused) = eager_twin(model).float(), stock_and_fused(model)
    inputs = to(device, with_images(stock, rows=rows, left=True))
    one_token = {"suppress_tokens": list(range(VOCAB - 1))}  # so that no path can part
    outputs, steps, _ = zip(*(generate(each, inputs, **one_token) for each in (fused, stock, exact)), strict=True)
    assert_as_accurate(*({"logits": torch.stack(each.logits)} for each in outputs), torch.bfloat16)
    assert steps == (TOKENS - 1, 0, 0) and fusedlm.report(fused).fused_calls["generate"] == 1


@pytest.mark.parametrize("model_type", ["qwen3_vl", "gemma3"])
def test_only_text_runs_on_pages(model_type):
    stock, fused = models(model_type)
    inputs = with_images(stock, left=True)
    text = {"input_ids": inputs["input_ids"].clamp(min=8), "attention_mask": inputs["attention_mask"]}
    for given, pages in ((inputs, 0), (text, 1)):
        assert torch.equal(*(model.generate(**given, max_new_tokens=4) for model in (fused, stock)))
        assert fusedlm.report(fused).fused_calls.get("paged_cache", 0) == pages


def test_a_video():
    stock, fused = models("qwen2_5_vl")
    inputs = with_images(stock, rows=1)
    inputs["input_ids"][inputs["input_ids"] == IMAGE_TOKEN] = VIDEO_TOKEN
    inputs["pixel_values_videos"], inputs["mm_token_type_ids"] = (
        inputs.pop("pixel_values"),
        2 * inputs["mm_token_type_ids"],
    )
    del inputs["image_grid_thw"]
    inputs |= {"video_grid_thw": torch.tensor([[2, 2, 6]]), "second_per_grid_ts": torch.tensor([2.0])}
    assert_like_stock(stock, fused, inputs)


def test_a_conversation_goes_on_from_the_cache():
    inputs, results = with_images(models("qwen3_vl")[0], rows=1), []
    for model in models("qwen3_vl"):
        output = generate(model, inputs, **TEXT)[0]
        ids = torch.cat((output.sequences, inputs["input_ids"][:, -3:]), 1)
        results.append(generate(model, {"input_ids": ids}, past_key_values=cache_of(output))[:2])
    assert_same_output(results[1][0], results[0][0])
    assert [steps for _, steps in results] == [0, 6]


def test_a_prompt_that_ends_inside_an_image_is_declined():
    stock, fused = models("qwen3_vl")
    assert_like_stock(stock, fused, with_images(stock, rows=1, length=8), "its positions have several axes")

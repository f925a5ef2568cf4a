"""Causal masks in which an image's tokens, or a prefix's, also see each other."""

import pytest
import torch
import transformers
from parity import assert_same, step, stock_and_fused
from tiny import IMAGE_TOKEN, tiny
from zoo import plain

import fusedlm
from fusedlm._hf.masks.blocks import Blocks

pytestmark = pytest.mark.usefixtures("remembered_probes")


@pytest.mark.parametrize(("window", "outreach"), [(None, True), (3, True), (3, False)])
@pytest.mark.parametrize(("cached", "dropped", "unwritten"), [(0, 0, 0), (4, 2, 0), (2, 0, 3)])
def test_ranges_are_exact_or_refused(window, outreach, cached, dropped, unwritten, device):
    length, refused = 9 + unwritten, 0
    request = {"batch_size": 1, "q_length": 9 - cached, "q_offset": cached, "device": device}
    request |= {"kv_length": length - dropped, "kv_offset": dropped}
    queries, keys = torch.arange(cached, 9)[:, None], torch.arange(dropped, length)
    for _ in range(40):
        ids = torch.randint(-1, 3, (3,)).repeat_interleave(3).roll(int(torch.randint(3, ())))
        real = (torch.rand(len(keys)) < 0.7) & (keys < 9)
        near = keys > queries - (window or length)
        together = (ids[queries] == ids[keys.clamp(max=8)]) & (ids[queries] >= 0)
        expected = (((keys <= queries) & near) | (together & (near | outreach))) & real

        ranges = Blocks(ids[None].to(device), window, outreach).key_range(request, real[None].to(device))
        if ranges is None:
            refused += 1
            assert len(ids[ids >= 0].unique()) < (ids.unique_consecutive() >= 0).sum(), "every block was in one piece"
        else:
            first, end = (ranges[0].cpu() + dropped).split(1, -1)
            assert torch.equal((keys >= first) & (keys < end) & real, expected)
    assert refused < 40


def test_ids_that_end_before_the_cached_keys_begin_leave_the_mask_causal():
    """Gemma 4 gives a decoding step the ids of its own token alone."""
    request = {"batch_size": 1, "q_length": 1, "q_offset": 6, "kv_length": 4, "kv_offset": 3, "device": "cpu"}
    assert Blocks(torch.tensor([[0]]), 4, True).key_range(request, None).tolist() == [[[0, 4]]]


def with_images(model_type):
    """Two images in the first row; one, after padding, in the second. Each is as long as Gemma's window."""
    tokens, mask = plain()["input_ids"].clamp(min=8), torch.ones(2, 19, dtype=torch.long)
    tokens[0, 1:5] = tokens[0, 9:13] = tokens[1, 4:8] = IMAGE_TOKEN
    mask[1, :3] = 0
    types = tokens == IMAGE_TOKEN if model_type == "gemma3" else (torch.arange(19) > 14).expand(2, -1)
    inputs = {"input_ids": tokens, "attention_mask": mask, "token_type_ids": types.long()}
    return inputs | {"pixel_values": torch.randn(3, 3, 16, 16)}


def models(model_type):
    return stock_and_fused(tiny(model_type, transformers.AutoModelForImageTextToText).eval())


@pytest.mark.parametrize("cache", [None, "static"])
@pytest.mark.parametrize("model_type", ["gemma3", "paligemma"])
def test_generation(model_type, cache):
    (stock, fused), inputs = models(model_type), with_images(model_type)
    options = {"max_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}
    actual, expected = (model.generate(**inputs, **options, cache_implementation=cache) for model in (fused, stock))
    assert_same(torch.stack(actual.logits), torch.stack(expected.logits))
    assert "attention" not in fusedlm.report(fused).fallbacks


def test_what_ranges_cannot_describe_runs_the_stock_code():
    (stock, fused), batch = models("paligemma"), with_images("paligemma")
    batch["labels"] = batch["input_ids"].masked_fill(batch["token_type_ids"] == 0, -100)
    batch["token_type_ids"][:, 17:] = 0  # a prefix in two pieces
    assert_same(step(fused, batch), step(stock, batch), floor=1e-6)
    assert "4-D mask" in str(fusedlm.report(fused).fallbacks["attention"])


@torch.no_grad()
def test_stock_attention_is_given_the_blocks():
    stock, fused = models("gemma3")
    fused.set_attn_implementation("eager")
    actual, expected = (
        model(**inputs, output_attentions=True) for inputs in [with_images("gemma3")] for model in (fused, stock)
    )
    assert_same(torch.stack(actual.attentions), torch.stack(expected.attentions))

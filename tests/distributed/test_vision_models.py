"""A vision-language model that is given text alone."""

import pytest
import torch
from tiny import tiny
from training import assert_matches_one_process, assert_ran_the_kernels
from zoo import padded

from fusedlm import ulysses


def _gemma3():
    model = tiny("gemma3")
    model.model.vision_tower.requires_grad_(False)
    model.model.multi_modal_projector.requires_grad_(False)
    assert_ran_the_kernels(assert_matches_one_process(model, padded, 2))

    shard = ulysses.shard_batch(padded())
    with pytest.raises(ValueError, match="one rank's tokens only"):  # these ask for a mask of another kind
        model(**shard, token_type_ids=torch.ones_like(shard["input_ids"]))


def test_masks_made_by_a_helper_span_the_ranks(two):
    two.run(_gemma3)

"""One rule says which rows are packed, however a release makes its masks."""

import pytest
import torch
from parity import assert_same, stock_and_fused
from tiny import tiny

pytestmark = pytest.mark.slow
EXTRAS = ({"use_cache": False}, {}, {"attention_mask": torch.ones(1, 9, dtype=torch.long)})


@pytest.mark.parametrize("model_type", ["llama", "gpt2", "gptj", "mamba"])
@torch.no_grad()
def test_positions_that_restart_are_documents_and_those_that_repeat_are_not(model_type):
    stock, fused = stock_and_fused(tiny(model_type).eval())
    ids, steps = torch.randint(8, 200, (1, 9)), torch.arange(9)[None]
    alone = torch.cat([stock(document).logits for document in ids.split(5, 1)], 1)
    for extra in EXTRAS:
        assert_same(fused(ids, position_ids=steps % 5, **extra).logits, alone)
        assert_same(*(model(ids, position_ids=steps // 3, **extra).logits for model in (fused, stock)))

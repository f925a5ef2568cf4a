"""Attention in both directions: padded, packed and across two sequences."""

import copy
import pickle

import pytest
import torch
import transformers
from parity import assert_same, eager_twin, launches, step, stock_and_fused
from tiny import tiny
from zoo import packed, padded, plain

import fusedlm

pytestmark = pytest.mark.usefixtures("remembered_probes")


def bert(**settings):
    return tiny("bert", transformers.AutoModelForMaskedLM, **settings)


@pytest.mark.parametrize("data", [padded, packed])
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointed_layers_get_the_same_mask_again(data, reentrant):
    (stock, fused), batch = stock_and_fused(bert()), data()
    fused.gradient_checkpointing_enable({"use_reentrant": reentrant})
    with launches() as ran:
        assert_same(step(fused, batch), step(stock, batch))
    assert ran["attention_forward"] == 4


def test_cross_attention_over_a_padded_source_of_another_length():
    stock, fused = stock_and_fused(tiny("bert", add_cross_attention=True))
    source = {"encoder_hidden_states": torch.randn(4, 5, 64), "encoder_attention_mask": torch.ones(4, 5).tril(1)}
    batch = padded() | source
    with launches() as ran:
        assert_same(step(fused, batch), step(stock, batch))
    assert ran["attention_backward"] == 4


def test_attention_weights_and_hidden_states_on_every_call():
    stock, fused = stock_and_fused(eager_twin(bert()))
    batch = padded() | {"output_attentions": True, "output_hidden_states": True}
    expected = stock(**batch)
    for _ in range(2):  # transformers notes on the model that it has installed its hooks
        actual = fused(**batch)
        assert_same(torch.stack(actual.attentions), torch.stack(expected.attentions))
        assert_same(torch.stack(actual.hidden_states), torch.stack(expected.hidden_states))


@pytest.mark.parametrize("data", [plain, padded])
@pytest.mark.parametrize("window", [4, 36, 128])
def test_a_window_in_both_directions(data, window):
    model = tiny("modernbert", transformers.AutoModelForMaskedLM, local_attention=window)
    (stock, fused), batch = stock_and_fused(model), data()
    with launches() as ran:
        assert_same(step(fused, batch), step(stock, batch))
    assert ran["attention_half_backward"] == 2
    assert not fusedlm.report(fused).fallbacks


def test_a_mask_of_the_callers_own():
    stock, fused = stock_and_fused(bert())
    batch = plain() | {"attention_mask": torch.randn(2, 1, 19, 19)}
    assert_same(step(fused, batch), step(stock, batch))
    assert set(fusedlm.report(fused).fallbacks) == {"attention", "encoder_layer"}


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
@pytest.mark.parametrize("make", [bert, lambda: tiny("mixtral"), lambda: tiny("glm4")], ids=["bert", "experts", "rope"])
def test_a_copy_is_fused_too(make, duplicate):
    (stock, fused), batch = stock_and_fused(make()), padded()
    fused = duplicate(fused)
    assert_same(step(fused, batch), step(stock, batch))
    assert "attention" in fusedlm.report(fused).fused and not fusedlm.report(fused).fallbacks

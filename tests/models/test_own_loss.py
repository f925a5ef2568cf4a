"""The fused head under a forward that takes the cross-entropy itself: masked and encoder-decoder models."""

import copy

import pytest
import torch
import torch.nn.functional as F
import transformers
from parity import assert_as_accurate, assert_same, eager_twin, launches, step, stock_and_fused, to
from tiny import tiny
from transformers.modeling_outputs import MaskedLMOutput
from zoo import SMALL, VOCAB, padded, plain, randomise

import fusedlm

pytestmark = pytest.mark.usefixtures("remembered_probes")
HEAD = "fused_linear_cross_entropy"
MASKED, SEQ2SEQ = transformers.AutoModelForMaskedLM, transformers.AutoModelForSeq2SeqLM


@pytest.mark.parametrize(("model_type", "auto"), [("bert", MASKED), ("modernbert", MASKED), ("t5", SEQ2SEQ)])
def test_the_logits_are_built_only_when_read(model_type, auto, device):
    (stock, fused), batch = stock_and_fused(tiny(model_type, auto).to(device)), plain()
    with launches() as ran:
        assert_same(step(fused, batch), step(stock, batch))
    assert ran["head_backward"] == 1 and HEAD not in fusedlm.report(fused).fallbacks
    with torch.inference_mode():
        output = fused(**to(device, batch))
        assert output.logits.recipe.value is None
        assert_same(output.loss, stock(**to(device, batch)).loss)


@pytest.mark.parametrize("autocast", [None, torch.bfloat16], ids=["bfloat16", "autocast"])
def test_the_loss_has_the_stock_dtype(autocast, device):
    model, batch = tiny("bert", MASKED).to(device, torch.float32 if autocast else torch.bfloat16), padded()
    exact = step(eager_twin(model).float(), batch)
    stock, fused = stock_and_fused(model)
    with launches() as ran:
        actual, expected = (step(model, batch, autocast=autocast) for model in (fused, stock))
    assert_as_accurate(actual, expected, exact, torch.bfloat16, floor=1e-3)  # the keys' bias has only rounding
    assert ran["head_backward"] == 1


def test_a_hook_on_the_logits_sees_the_gradient_of_the_loss():
    def hooked(output):
        output.logits.register_hook(lambda gradient: gradient * (torch.arange(gradient.size(-1)) % 3))
        return output.loss

    (stock, fused), batch = stock_and_fused(tiny("bert", MASKED)), plain()
    with launches() as ran:
        assert_same(step(fused, batch, hooked), step(stock, batch, hooked), floor=1e-6)
    assert ran["head_forward"] == 1


def test_a_forward_that_adds_to_its_logits_is_reported():
    (stock, fused), batch = stock_and_fused(tiny("bart", SEQ2SEQ)), plain()
    assert_same(step(fused, batch), step(stock, batch), floor=1e-6)
    assert fusedlm.report(fused).fallbacks[HEAD] == {"the forward pass itself reads the logits": 1}


def test_the_keywords_of_a_patched_forward():
    (stock, fused), batch = stock_and_fused(tiny("bert", MASKED)), plain()
    assert fused(**batch, skip_logits=True).logits is None
    assert type(fused(**batch, skip_logits=False).logits) is torch.Tensor
    assert_same(fused(**batch, return_dict=False)[1], stock(**batch).logits)
    with pytest.raises(ValueError, match="needs transformers' causal loss"):
        fused(**batch, return_log_probs=True)


LOSSES = {
    "smoothed_sum": (lambda rows, labels: F.cross_entropy(rows, labels, reduction="sum", label_smoothing=0.2), 1),
    "by_row": (lambda rows, labels: F.cross_entropy(rows, labels, reduction="none", ignore_index=5).square().mean(), 1),
    "class_weights": (lambda rows, labels: F.cross_entropy(rows, labels, torch.linspace(1, 2, VOCAB)), 0),
    "soft_targets": (lambda rows, labels: F.cross_entropy(rows, F.one_hot(labels, VOCAB).float()), 0),
    "scaled_as_rows": (lambda rows, labels: F.cross_entropy(3 * rows.float(), labels), 1),
    "classes_on_axis_1": (lambda rows, labels: F.cross_entropy(rows.T[None], labels[None]), 0),
    "written_to": (lambda rows, labels: F.cross_entropy(rows.mul_(2), labels), 0),
    "read_as_well": (lambda rows, labels: F.cross_entropy(rows, labels) + rows.logsumexp(-1).square().mean(), 1),
}


@pytest.mark.parametrize("name", LOSSES)
def test_whatever_loss_the_forward_takes(name):
    loss, launched = LOSSES[name]

    class Custom(transformers.LlamaForCausalLM):
        def forward(self, input_ids, labels):
            logits = self.lm_head(self.model.embed_tokens(input_ids)) / 2
            return MaskedLMOutput(loss(logits.flatten(0, 1), labels.flatten()), logits)

    stock, batch = randomise(Custom(transformers.LlamaConfig(**SMALL))), plain()
    stock.loss_type, batch["labels"][0, :3] = "ForMaskedLM", 5
    fused = fusedlm.patch_model(copy.deepcopy(stock))
    with launches() as ran:
        assert_same(step(fused, batch), step(stock, batch))
    assert ran["head_backward"] == launched

"""Padding that is not finite turns its row to NaN, as in stock, though the kernels never read it."""

import pytest
import torch
import transformers
from parity import assert_same, stock_and_fused
from tiny import hybrid, tiny
from torch.profiler import profile
from zoo import VOCAB, build

import fusedlm

pytestmark = pytest.mark.usefixtures("remembered_probes")
PAD = 0
SWITCHES = [{}, {"skip_padding": False}, {"fuse_layers": False}, {"fuse_layers": False, "skip_padding": False}]


def batch_of(side, device="cpu", lengths=(24, 7, 24, 12)):
    real = torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]
    real = real.flip(1) if side == "left" else real
    tokens = torch.randint(5, VOCAB, real.shape).where(real, PAD)
    batch = {"input_ids": tokens, "attention_mask": real.long(), "labels": tokens.where(real, -100)}
    return {name: x.to(device) for name, x in batch.items()}


def spoilt(model, value=torch.nan):
    model.get_input_embeddings().weight.data[PAD, 3] = value
    return model


def assert_padded_rows_are_nan(actual, expected):
    assert expected[1::2].isnan().all() and actual[1::2].isnan().all()
    assert actual[::2].isfinite().all()
    if actual.dtype == torch.float32:
        assert_same(actual[::2], expected[::2])


@pytest.mark.parametrize("switches", SWITCHES, ids=lambda switches: "-".join(switches))
@pytest.mark.parametrize(("attention", "value"), [("eager", torch.nan), ("sdpa", -torch.inf)])
@pytest.mark.parametrize("side", ["left", "right"])
def test_the_loss_and_the_logits(device, side, attention, value, switches):
    model = spoilt(build("llama", attn_implementation=attention, tie_word_embeddings=False), value)
    model.to(device, torch.bfloat16 if device.type == "cuda" else torch.float32)
    (stock, fused), batch = stock_and_fused(model, **switches), batch_of(side, device)
    actual, expected = fused(**batch), stock(**batch)
    assert expected.loss.isnan() and actual.loss.isnan()
    assert bool(fusedlm.report(fused).fused_calls.get("skip_padding")) == switches.get("skip_padding", True)
    assert_padded_rows_are_nan(actual.logits, expected.logits)
    del batch["labels"]
    with torch.no_grad():
        assert_padded_rows_are_nan(fused(**batch).logits, expected.logits)


@pytest.mark.parametrize("checkpoints", [False, True])
def test_no_gradient_is_nan_that_is_finite_in_stock(checkpoints):
    batch, (stock, fused) = batch_of("right"), stock_and_fused(spoilt(build("llama", tie_word_embeddings=False)))
    for model in (stock, fused):
        if checkpoints:
            model.gradient_checkpointing_enable()
        model.train()(**batch).loss.backward()
    for ours, theirs in zip(fused.parameters(), stock.parameters(), strict=True):
        assert ours.grad.isnan().any() and (ours.grad.isfinite() | theirs.grad.isnan()).all()


@pytest.mark.parametrize("name", ["gpt2", "hybrid"])
def test_a_position_embedding_and_a_first_layer_without_attention(name):
    model = build(name) if name == "gpt2" else spoilt(hybrid(tie_word_embeddings=False))
    if name == "gpt2":
        model.transformer.wpe.weight.data[23] = torch.nan
    (stock, fused), batch = stock_and_fused(model), batch_of("right", lengths=(24, 4, 12))
    batch = {key: x[1:] for key, x in batch.items()}
    assert stock(**batch).loss.isnan() and fused(**batch).loss.isnan()
    assert fusedlm.report(fused).fused_calls["skip_padding"]


@pytest.mark.parametrize("auto", [transformers.AutoModel, transformers.AutoModelForSequenceClassification])
@torch.no_grad()
def test_encoder_layers(auto):
    (stock, fused), batch = stock_and_fused(spoilt(tiny("bert", auto).eval())), batch_of("right")
    del batch["labels"]
    assert_padded_rows_are_nan(fused(**batch)[0], stock(**batch)[0])
    assert fusedlm.report(fused).fused_calls["encoder_layer"] == 2


def test_generation():
    (stock, fused), batch = stock_and_fused(spoilt(build("llama", tie_word_embeddings=False)).eval()), batch_of("left")
    del batch["labels"]
    options = {"max_new_tokens": 3, "suppress_tokens": [PAD], "return_dict_in_generate": True, "output_logits": True}
    assert_padded_rows_are_nan(*(torch.stack(m.generate(**batch, **options).logits, 1) for m in (fused, stock)))


@pytest.mark.slow
def test_compiled():
    (stock, fused), batch = stock_and_fused(spoilt(build("llama", tie_word_embeddings=False)).eval()), batch_of("right")
    del batch["labels"]
    with torch.no_grad():
        compiled = torch.compile(fused, fullgraph=True)
        assert_padded_rows_are_nan(compiled(**batch, use_cache=False).logits, stock(**batch).logits)


def test_huge_padding_that_is_finite_does_no_harm():
    model, batch = build("llama", tie_word_embeddings=False), batch_of("right")
    model.get_input_embeddings().weight.data[PAD] = 3e38
    stock, fused = stock_and_fused(model)
    assert_same(fused(**batch).loss, stock(**batch).loss)


@pytest.mark.parametrize("fuse_layers", [True, False])
@pytest.mark.parametrize(("lengths", "looks"), [((24, 24), 0), ((24, 7), 1), ((24, 24, 23), 1)])
def test_a_step_looks_once_and_only_if_it_has_padding(lengths, looks, fuse_layers):
    model = fusedlm.patch_model(build("llama"), fuse_layers=fuse_layers)
    with profile() as ran:
        model(**batch_of("left", lengths=lengths)).loss.backward()
    assert sum(event.name == "aten::linalg_vector_norm" for event in ran.events()) == looks

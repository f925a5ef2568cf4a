"""`model(..., return_log_probs=True)`, against log_softmax of the stock model's logits."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from parity import assert_as_accurate, assert_same, eager_twin, launches, stock_and_fused, to
from templates import patched, stock_and_patched
from torch.utils._pytree import tree_map_only
from zoo import ZOO, build, plain

import fusedlm

pytestmark = pytest.mark.usefixtures("remembered_probes")


def next_tokens(tokens):
    return F.pad(tokens[:, 1:], (0, 1), value=-100)


def scores(logits, target, temperature=1.0):
    log_p, live = (logits.double() / temperature).log_softmax(-1), target != -100
    chosen = log_p.gather(-1, target.clamp(min=0)[..., None])[..., 0]
    return (chosen * live).float(), (-(log_p.exp() * log_p).sum(-1) * live).float()


def with_gradients(model, log_probs, entropy):
    """Each token gets a different upstream gradient."""
    model.zero_grad()
    ramp = torch.linspace(-1, 2, log_probs.numel(), device=log_probs.device).view_as(log_probs)
    (log_probs * ramp + entropy * ramp.cos()).mean().backward()
    gradients = {name: parameter.grad for name, parameter in model.named_parameters() if parameter.grad is not None}
    return {"log_probs": log_probs.detach().float(), "entropy": entropy.detach().float(), **gradients}


def stock_step(model, batch):
    inputs = {key: value for key, value in batch.items() if key != "labels"}
    return with_gradients(model, *scores(model(**inputs).logits, next_tokens(batch["labels"]), 0.7))


def fused_step(model, batch, **options):
    output = model(**batch, return_log_probs=True, temperature=0.7, **options)
    return with_gradients(model, output.log_probs, output.entropy)


@pytest.fixture
def models(device):
    return stock_and_patched("llama", device)


@pytest.mark.parametrize(
    "name",
    ["llama_padded", "llama_packed", "gpt2", "gemma2_softcapped", "granite_scaled", "phi_head_bias"],
)
def test_values_and_gradients(name, device):
    stock, fused = stock_and_fused(ZOO[name].model().to(device))
    batch = to(device, ZOO[name].data())
    with launches() as counts:
        actual = fused_step(fused, batch)
    assert (counts["head_forward"], counts["head_backward"], counts["cross_entropy_forward"]) == (1, 1, 0)
    assert not any("logits" in reason for entry in fusedlm.report(fused) for reason in entry.fallbacks)
    assert_same(actual, stock_step(stock, batch))


def test_autocast(device):
    stock, fused = stock_and_patched("phi", device)
    batch = to(device, plain())
    with torch.autocast(device.type, torch.bfloat16):
        output, logits = fused(**batch, return_log_probs=True, temperature=0.7), stock(batch["input_ids"]).logits
    assert output.log_probs.dtype == output.entropy.dtype == torch.float32
    lowered = with_gradients(stock, *scores(logits, next_tokens(batch["labels"]), 0.7))
    actual = with_gradients(fused, output.log_probs, output.entropy)
    assert_as_accurate(actual, lowered, stock_step(stock, batch), torch.bfloat16)


@torch.no_grad()
def test_which_tokens_are_scored(models, device):
    stock, fused = models
    ids, labels, shift_labels = (to(device, plain())["input_ids"] for _ in range(3))
    labels[:, :5] = -100
    logits = stock(ids).logits
    for arguments, target in [
        ({}, next_tokens(ids)),
        ({"labels": labels}, next_tokens(labels)),
        ({"labels": labels.where(labels != -100, -7), "ignore_index": -7}, next_tokens(labels)),
        ({"shift_labels": shift_labels}, shift_labels),
        ({"labels": labels, "shift_labels": shift_labels.flatten().cpu()}, shift_labels),
    ]:
        with launches() as counts:
            output = fused(ids, return_log_probs=True, **arguments)
        assert counts["head_forward"] == 1, "no loss should be computed beside the log-probs"
        assert output.loss is None
        torch.testing.assert_close((output.log_probs, output.entropy), scores(logits, target), rtol=1e-4, atol=1e-4)


@torch.no_grad()
def test_labels_by_position(models, device):
    _, fused = models
    ids, labels = (to(device, plain())["input_ids"] for _ in range(2))
    output = fused(ids, None, None, None, None, labels, return_log_probs=True)
    assert output.loss is None
    assert torch.equal(output.log_probs, fused(ids, labels=labels, return_log_probs=True).log_probs)


@torch.no_grad()
@pytest.mark.parametrize("kept", [4, [2, 18, 7], list(range(19))[::-1]], ids=["last", "chosen", "reordered"])
def test_logits_to_keep(models, device, kept):
    _, fused = models
    ids = to(device, plain())["input_ids"]
    index = slice(-kept, None) if isinstance(kept, int) else (kept := torch.tensor(kept, device=device))
    expected = fused(ids, return_log_probs=True).log_probs[:, index]
    assert_same(fused(ids, logits_to_keep=kept, return_log_probs=True).log_probs, expected)
    cut = next_tokens(ids)[:, index]
    assert_same(fused(ids, shift_labels=cut, logits_to_keep=kept, return_log_probs=True).log_probs, expected)


@pytest.mark.parametrize("cause", ["hook", "dora", "switch", "skip_logits", "negative_scale"])
def test_built_logits_go_through_the_row_kernels(cause, device):
    model = build("cohere", logit_scale=-0.5) if cause == "negative_scale" else build("llama")
    stock, fused = stock_and_fused(model.to(device), fused_linear_cross_entropy=cause != "switch")
    if cause == "hook":
        for each in (stock, fused):
            each.lm_head.register_forward_hook(lambda module, inputs, output: output.sin())
    if cause == "dora":
        peft = pytest.importorskip("peft")
        stock = peft.get_peft_model(
            stock, peft.LoraConfig(target_modules=["lm_head"], use_dora=True, init_lora_weights=False)
        )
        fused = fusedlm.patch_model(copy.deepcopy(stock))
    batch = to(device, plain())
    with launches() as counts:
        actual = fused_step(fused, batch, skip_logits=False if cause == "skip_logits" else None)
    assert (counts["cross_entropy_forward"], counts["cross_entropy_backward"], counts["head_forward"]) == (1, 1, 0)
    assert_same(actual, stock_step(stock, batch))


def test_float64_runs_stock_code():
    stock, fused = stock_and_fused(build("llama").double())
    batch = plain()
    with pytest.warns(fusedlm.FallbackWarning, match="float64"):
        assert_same(fused_step(fused, batch), stock_step(stock, batch))


def test_a_custom_loss_function_does_not_unfuse_them(models, device):
    _, fused = models
    fused.loss_function = lambda **_: pytest.fail("no loss was asked for")
    with launches() as counts:
        fused(**to(device, plain()), return_log_probs=True)
    assert counts["head_forward"] == 1


def test_the_rest_of_the_output_is_the_models_own():
    stock, fused = stock_and_fused(ZOO["mixtral_router_loss"].model())
    call = {"input_ids": plain()["input_ids"], "output_hidden_states": True, "use_cache": False}
    expected, output = stock(**call), fused(**call, return_log_probs=True)
    assert isinstance(output, type(expected))
    assert list(output) == [*expected, "log_probs", "entropy"]
    assert output.logits.recipe.value is None
    torch.testing.assert_close({key: output[key] for key in expected}, dict(expected), rtol=1e-4, atol=1e-4)
    assert fused(**call, return_log_probs=True, skip_logits=True).logits is None


@torch.no_grad()
def test_the_output_survives_being_rebuilt():
    output = patched("llama")(**plain(), return_log_probs=True, use_cache=False)
    as_accelerate_does = type(output)(dict(output))
    for twin in (
        pickle.loads(pickle.dumps(output)),
        tree_map_only(torch.Tensor, torch.clone, output),
        as_accelerate_does,
    ):
        assert type(twin) is type(output)
        assert torch.equal(twin.log_probs, output["log_probs"])
        assert torch.equal(twin.entropy, output["entropy"])


def test_compiled():
    fused, batch = patched("llama", num_hidden_layers=1, use_cache=False), plain()
    torch.compiler.reset()
    compiled = torch.compile(fused, fullgraph=True, backend="eager")
    output = compiled(**batch, return_log_probs=True, temperature=0.7)
    assert_same(with_gradients(fused, output.log_probs, output.entropy), stock_step(eager_twin(fused), batch))


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"temperature": 0.0}, ValueError, "temperature is 0, but must be positive"),
        ({"temperature": torch.ones(2, 19)}, TypeError, "temperature is of type Tensor, but must be a number"),
        ({"return_log_probs": "yes"}, TypeError, "return_log_probs must be True or False"),
        ({"return_dict": False}, ValueError, "needs return_dict=True"),
        ({"input_ids": None, "inputs_embeds": torch.ones(2, 19, 64)}, ValueError, "needs tokens to score"),
        ({"shift_labels": torch.ones(2, 18).long()}, ValueError, r"shape \[2, 18\], but the logits are for \[2, 19\]"),
    ],
    ids=["zero", "tensor", "string", "tuple", "embeddings", "short"],
)
def test_bad_requests(changes, error, message):
    with pytest.raises(error, match=message):
        patched("llama")(**{"input_ids": plain()["input_ids"], "return_log_probs": True} | changes)

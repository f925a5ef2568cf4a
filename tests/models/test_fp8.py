"""Fine-grained FP8 checkpoints that stay packed, against the same ones loaded with `dequantize=True`."""

import copy
import functools
import json
import re
import subprocess
import sys
from unittest import mock

import peft
import pytest
import torch
import transformers
from parity import assert_as_accurate, assert_same, fused_layers, launches, step, to
from safetensors.torch import load_file, save_file
from tiny import hybrid, tiny
from zoo import build, left_padded, packed, padded, plain

import fusedlm
from fusedlm._hf.leaves import fp8 as leaf

pytestmark = pytest.mark.usefixtures("remembered_probes")
BF16, E4M3, E8M0 = torch.bfloat16, torch.float8_e4m3fn, torch.float8_e8m0fnu
STOCK, FUSED = transformers.AutoModelForCausalLM, fusedlm.AutoFusedForCausalLM
kept = functools.partial(FUSED.from_pretrained, keep_fp8=True)
ADVICE = r"dequantize=True"


def quantised(weight, block, scale_dtype):
    """Codes, scales that differ enough to show a mix-up, and what they stand for."""
    rows, cols = (torch.arange(size) // side for size, side in zip(weight.shape, block or weight.shape, strict=True))
    scales = (2 ** (3 * torch.rand(rows[-1] + 1, cols[-1] + 1)) * weight.abs().max() / 200).to(scale_dtype)
    each = scales.float()[rows][:, cols]
    codes = (weight / each).to(E4M3)
    return codes, scales, codes.float() * each


def write(folder, model=None, block=(16, 32), scale_dtype=torch.float32, floats="lm_head", one_scale=(), **settings):
    """Saves the model in FP8, less the Linears that `floats` matches. Returns it with the weights that were saved."""
    model = model or build("llama", attention_bias=True)
    model.save_pretrained(folder)
    tensors, skipped = {name: x.clone() for name, x in model.state_dict().items()}, []
    for name, module in model.named_modules():
        if type(module) is torch.nn.Linear and re.search(floats, name):
            skipped.append(name)
        elif type(module) is torch.nn.Linear:
            tensors[f"{name}.weight"], scales, module.weight.data = quantised(module.weight.data, block, scale_dtype)
            tensors[f"{name}.weight_scale_inv"] = scales if block else scales.view(one_scale)
            if settings.get("activation_scheme") == "static":
                tensors[f"{name}.activation_scale"] = torch.tensor(0.1)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    settings = {"quant_method": "fp8", "weight_block_size": block, "modules_to_not_convert": skipped} | settings
    settings.setdefault("scale_fmt", "ue8m0" if scale_dtype == E8M0 else "float")
    config = json.loads((folder / "config.json").read_text()) | {"quantization_config": settings}
    (folder / "config.json").write_text(json.dumps(config))
    return model


@pytest.fixture(autouse=True)
def _no_fp8_arithmetic():
    """Any GPU passes for an A100."""
    with mock.patch.object(torch.cuda, "get_device_capability", lambda device=None: (8, 0)):
        yield


@pytest.fixture
def folder(tmp_path):
    write(tmp_path)
    return tmp_path


def expanded(folder, loader=STOCK, **options):
    config = transformers.FineGrainedFP8Config(dequantize=True)
    return loader.from_pretrained(folder, quantization_config=config, **options)


def adapted(model, **settings):
    torch.manual_seed(1)
    settings = {"r": 4, "target_modules": "all-linear", "init_lora_weights": False} | settings
    return peft.get_peft_model(model, peft.LoraConfig("CAUSAL_LM", **settings))


def with_frozen_linears(model):
    """The biases, the norms and the embedding still train."""
    for module in model.modules():
        if isinstance(module, torch.nn.Linear):
            module.weight.requires_grad_(False)
    return model


def packed_weights(model):
    return sum(weight.dtype == E4M3 for weight in model.parameters())


def with_leaves_alone(model):
    for layer in next(module for module in model.modules() if hasattr(module, "layers")).layers:
        layer.mlp.register_forward_hook(lambda *_: None)
    return model


FORMS = {
    "float32": {},
    "ue8m0": {"scale_dtype": E8M0},
    "bfloat16": {"scale_dtype": BF16},
    "one_scale": {"block": None},
    "static": {"activation_scheme": "static"},
    "ragged": {"block": (64, 128), "floats": "lm_head|k_proj"},
}


@pytest.mark.parametrize("prepare", [adapted, with_frozen_linears])
@pytest.mark.parametrize("form", FORMS)
def test_a_step_is_that_of_the_expanded_model(form, prepare, tmp_path):
    exact, batch = write(tmp_path, **FORMS[form]), padded()
    # transformers takes the blocks to be equal, so it expands ragged ones wrongly.
    expected = step(prepare(exact if form == "ragged" else expanded(tmp_path)), batch)
    model = prepare(kept(tmp_path))
    with launches() as ran:
        assert_same(step(model, batch), expected)
    report = fusedlm.report(model)
    assert (fused_layers(ran), ran["head_backward"], report.fused_calls["skip_padding"]) == (2, 1, 1)
    assert report.fused["fp8_linear"] == packed_weights(model) >= 12
    assert "fp8_linear" in report.fused_calls and not report.fallbacks

    with launches() as ran:
        assert_same(step(with_leaves_alone(model), batch), expected)
    assert not fused_layers(ran) and ran["expand_weight"] >= packed_weights(model) * 1.5


@pytest.mark.parametrize("prepare", [adapted, with_frozen_linears])
def test_packed_documents(prepare, folder):
    batch = packed()
    with launches() as ran:
        actual = step(prepare(kept(folder)), batch)
    assert_same(actual, step(prepare(expanded(folder)), batch))
    assert fused_layers(ran) == 2


@pytest.mark.parametrize("prepare", [adapted, lambda model: model], ids=["lora", "plain"])
@pytest.mark.parametrize("family", ["llama", "qwen3_5"])
def test_generation(family, prepare, tmp_path):
    write(tmp_path, *(() if family == "llama" else [hybrid()]), floats="lm_head|in_proj_[ab]")
    options = left_padded() | {"max_new_tokens": 5, "eos_token_id": None}
    options |= {"return_dict_in_generate": True, "output_logits": True}
    expected = prepare(expanded(tmp_path)).generate(**options)
    model = prepare(kept(tmp_path))
    with launches() as ran:
        actual = model.generate(**options)
    assert_same(torch.stack(actual.logits), torch.stack(expected.logits))
    assert packed_weights(model) and "fp8_linear" in fusedlm.report(model).fused_calls and ran["halves_forward"]
    assert ran["decoder_step"] == 4, fusedlm.report(model).fallbacks


def test_a_hybrid_with_some_float_projections(tmp_path):
    write(tmp_path, hybrid(), floats="lm_head|in_proj_[ab]")
    model, batch = adapted(kept(tmp_path)), plain() | {"use_cache": False}
    with launches() as ran:
        assert_same(step(model, batch), step(adapted(expanded(tmp_path)), batch), 1e-3)
    assert ran["deltanet_half_backward"] == ran["attention_half_backward"] == 1 and packed_weights(model) == 13


@pytest.mark.parametrize("depth", [lambda model: model, with_leaves_alone], ids=["layers", "leaves"])
@pytest.mark.parametrize(("dtype", "autocast"), [(BF16, None), (BF16, BF16), (torch.float32, BF16)], ids=str)
def test_in_16_bits_it_is_as_accurate_as_stock(dtype, autocast, depth, folder, device):
    stock, model = (adapted(load(folder, dtype=dtype)).to(device) for load in (expanded, kept))
    batch, exact = padded(), copy.deepcopy(stock).float()
    with launches() as ran:
        actual = step(depth(model), batch, autocast=autocast)
    assert_as_accurate(actual, step(stock, batch, autocast=autocast), step(exact, batch), BF16)
    assert packed_weights(model) == 14 and fused_layers(ran) == (0 if depth is with_leaves_alone else 2)


@pytest.mark.parametrize("backend", [None, "aot_eager"])
def test_the_leaf_saves_no_expanded_weight(backend, folder, device):
    stock, model = (with_frozen_linears(load(folder)).to(device) for load in (expanded, kept))
    ours, theirs = (each.model.layers[0].self_attn.k_proj for each in (model, stock))
    run, saved = torch.compile(lambda x: ours(x), backend=backend, fullgraph=True) if backend else ours, []
    x, dy = torch.randn(3, 5, 64, device=device, requires_grad=True), torch.randn(3, 5, 32, device=device)
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda tensor: tensor):
        y = run(x)
    assert [tensor.dtype for tensor in saved if tensor.numel() > ours.weight_scale_inv.numel()] == [E4M3]
    torch.testing.assert_close(
        (y, *torch.autograd.grad(y, (x, ours.bias), dy)),
        (y := theirs(x), *torch.autograd.grad(y, (x, theirs.bias), dy)),
    )


def test_the_operator_keeps_torchs_rules(device):
    codes, scales, _ = (part.to(device) for part in quantised(torch.randn(24, 64), (16, 32), torch.float32))
    x, bias = (torch.randn(*shape, device=device, requires_grad=True) for shape in ((2, 3, 64), (24,)))
    checks = "test_autograd_registration", "test_faketensor", "test_aot_dispatch_dynamic"  # the other compares codes
    torch.library.opcheck(leaf._linear, (x, codes, scales, bias, [16, 32], False), test_utils=checks)


def test_under_torch_compile(folder):
    model, batch = adapted(kept(folder)), padded()
    with launches() as ran:
        actual = step(torch.compile(model, backend="aot_eager"), batch | {"skip_logits": False})
    expected = step(adapted(expanded(folder)), batch)
    assert_same({name.removeprefix("_orig_mod."): value for name, value in actual.items()}, expected)
    assert fused_layers(ran) == 2


# ---- What stays packed ----


@pytest.mark.usefixtures("monkey_patches")
def test_under_a_monkey_patch_its_own_type_stays_packed(folder):
    fusedlm.apply_monkey_patch(transformers.Qwen2Config(num_hidden_layers=1), keep_fp8=True)
    assert packed_weights(STOCK.from_pretrained(folder)) == 0
    fusedlm.apply_monkey_patch(transformers.AutoConfig.from_pretrained(folder), keep_fp8=True)
    model, batch = STOCK.from_pretrained(folder), plain()
    assert packed_weights(model) == packed_weights(transformers.AutoModel.from_pretrained(folder)) == 14
    assert packed_weights(kept(folder, fuse_layers=False)) == 0
    assert_same(model(**batch).loss, expanded(folder)(**batch).loss)
    fusedlm.remove_monkey_patch()
    assert packed_weights(STOCK.from_pretrained(folder)) == 0


@pytest.mark.slow
def test_under_fusedlm_run(folder):
    load = f"transformers.AutoModelForCausalLM.from_pretrained({str(folder)!r})"
    code = f"import torch, transformers; torch.set_grad_enabled(False); {load}(torch.ones(1, 3).long())"
    command = [sys.executable, "-m", "fusedlm", "run", "--keep-fp8", sys.executable, "-c", code]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "fp8_linear 14" in done.stdout + done.stderr


def test_by_default_it_has_the_weights_that_stock_gives_it(folder):
    assert_same(FUSED.from_pretrained(folder).state_dict(), STOCK.from_pretrained(folder).state_dict())


def test_it_is_expanded_if_the_user_asks_or_there_are_other_ranks(folder, monkeypatch):
    assert packed_weights(expanded(folder, FUSED, keep_fp8=True)) == 0
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert packed_weights(kept(folder)) == 0


@pytest.mark.parametrize(
    "save",
    [
        lambda folder: write(folder, tiny("qwen3_moe")),
        lambda folder: write(folder, block=(16, 48), floats="lm_head|proj(?<!down_proj)$"),
        lambda folder: write(folder, floats="lm_head|k_proj", modules_to_not_convert=["lm_head"]),
        lambda folder: write(folder, modules_to_not_convert=["lm_head", "k_proj"]),
        lambda folder: write(folder, scale_fmt="ue8m0"),
        lambda folder: write(folder, block=None, one_scale=(1,)),
        lambda folder: write(folder, block=None, floats="none"),
        lambda folder: write(folder, tiny("mamba"), block=None),
    ],
    ids=["experts", "blocks_of_48", "undeclared_floats", "undeclared_codes", "not_ue8m0", "a_vector", "head", "mamba"],
)
def test_what_the_leaf_cannot_run_is_expanded(save, tmp_path):
    save(tmp_path)
    actual, expected = kept(tmp_path), STOCK.from_pretrained(tmp_path)
    assert packed_weights(actual) == 0 and not hasattr(actual.config, "quantization_config")
    torch.testing.assert_close(actual.state_dict(), expected.state_dict(), rtol=0, atol=0)


def test_the_text_model_of_a_checkpoint_with_vision_stays_packed(tmp_path):
    vision = tiny("qwen3_5", transformers.AutoModelForImageTextToText)
    exact, batch = write(tmp_path, vision, floats="lm_head|in_proj_[ab]|visual").eval(), plain()
    model = kept(tmp_path)
    assert packed_weights(model) == 13
    assert_same(model(**batch).loss, exact(**batch).loss)


@pytest.mark.parametrize("form", ["float32", "ue8m0", "one_scale", "static"])
def test_saving_leaves_the_checkpoint_as_it_was(form, tmp_path):
    write(tmp_path / "before", **FORMS[form])
    model = kept(tmp_path / "before")
    model(**plain())
    model.save_pretrained(tmp_path / "after")
    before, after = (load_file(tmp_path / name / "model.safetensors") for name in ("before", "after"))
    assert {name: x.dtype for name, x in before.items()} == {name: x.dtype for name, x in after.items()}
    assert all(torch.equal(before[name].float(), after[name].float()) for name in before)
    old, new = (json.loads((tmp_path / name / "config.json").read_text()) for name in ("before", "after"))
    assert old["quantization_config"].items() <= new["quantization_config"].items()
    assert not new["quantization_config"]["dequantize"]


def test_with_fp8_arithmetic_stock_keeps_it_packed_and_the_leaf_trains_it(folder, monkeypatch, device):
    stock, batch = adapted(expanded(folder)).to(device), padded()
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device=None: (9, 0))
    monkeypatch.setattr("transformers.quantizers.quantizer_finegrained_fp8.is_torch_xpu_available", lambda: True)
    model = FUSED.from_pretrained(folder, dtype=BF16).to(device)
    assert step(model, batch).keys() > {"lm_head.weight", "model.embed_tokens.weight"}  # as stock's, with no error
    model = adapted(FUSED.from_pretrained(folder)).to(device)
    assert model.is_quantized and model.hf_quantizer.is_trainable and packed_weights(model) == 14
    model.load_state_dict(stock.state_dict() | {k: x for k, x in model.state_dict().items() if "lora" not in k})
    exact, expected = step(stock, batch), step(stock, batch, autocast=BF16)
    assert_as_accurate(step(model, batch, autocast=BF16), expected, exact, BF16)
    assert_as_accurate(step(with_leaves_alone(model), batch, autocast=BF16), expected, exact, BF16)
    assert "forward" not in vars(fusedlm.unpatch_model(model).get_base_model().model.layers[0].mlp.up_proj.base_layer)


# ---- Programs that were written for float weights ----


def test_training_the_weights_is_an_error(folder, device):
    model, batch = kept(folder, dtype=BF16).to(device), to(device, plain())
    loss = model(**batch).loss
    assert_same(loss, expanded(folder, dtype=BF16).to(device)(**batch).loss, 1e-2)
    assert torch.autograd.grad(loss, model.model.embed_tokens.weight, retain_graph=True)[0].any()
    assert not any(weight.requires_grad for name, weight in model.named_parameters() if "scale" in name)
    with pytest.raises(RuntimeError, match=f"cannot be trained.*{ADVICE}"):
        loss.backward()


@pytest.mark.usefixtures("accelerate")
def test_trainer_takes_lora_and_names_the_way_to_train_everything(folder):
    def train(model):
        arguments = transformers.TrainingArguments(folder / "out", max_steps=2, use_cpu=True, save_strategy="no")
        rows = [{"input_ids": row, "labels": row} for row in torch.arange(1, 33).view(4, 8)]
        return transformers.Trainer(model, arguments, train_dataset=rows).train().training_loss

    assert train(adapted(kept(folder))) == pytest.approx(train(adapted(expanded(folder))), 1e-5)
    with pytest.raises(RuntimeError, match=ADVICE):
        train(kept(folder))


@pytest.mark.parametrize("safe", [False, True])
def test_merging_expands_the_weights_first(safe, folder, device):
    stock, model = (adapted(load(folder)).to(device) for load in (expanded, kept))
    with pytest.raises(ValueError, match=ADVICE):
        model.get_base_model().model.layers[0].mlp.up_proj.merge(safe)
    expected, merged = (each.merge_and_unload(safe_merge=safe) for each in (stock, model))
    with launches() as ran, torch.autocast(device.type, BF16):
        merged(**to(device, plain()))
    assert ran["halves_forward"] == 2
    merged.save_pretrained(folder / "merged")
    assert "quantization_config" not in (folder / "merged/config.json").read_text()
    torch.testing.assert_close(STOCK.from_pretrained(folder / "merged").to(device).state_dict(), expected.state_dict())


def test_an_adapter_loads_unrounded(folder):
    stock, batch = adapted(expanded(folder)), plain()
    stock.save_pretrained(folder / "adapter")
    model = kept(folder)
    model.load_adapter(str(folder / "adapter"))
    wrapped = peft.PeftModel.from_pretrained(kept(folder), folder / "adapter")
    for each in (model, wrapped):
        assert packed_weights(each) == 14
        assert_same(each(**batch).loss, stock(**batch).loss, 1e-6)


@pytest.mark.parametrize(
    "settings",
    [{"use_dora": True}, {"init_lora_weights": "pissa"}, {"target_modules": ["q_proj"], "modules_to_save": ["mlp"]}],
    ids=["dora", "pissa", "modules_to_save"],
)
def test_an_adapter_that_needs_the_weights_expands_them(settings, folder):
    model, batch = kept(folder), plain()
    with pytest.raises(ValueError, match=ADVICE):
        adapted(model.model, **settings)
    assert_same(step(adapted(model, **settings), batch), step(adapted(expanded(folder), **settings), batch))


def test_float_weights_are_not_loaded_as_codes(folder):
    model = kept(folder)
    model.load_state_dict(model.state_dict())
    with pytest.raises(ValueError, match=ADVICE):
        model.load_state_dict(expanded(folder).state_dict(), strict=False)


@pytest.mark.parametrize("form", ["ue8m0", "one_scale"])
def test_unpatched_it_is_still_the_expanded_model(form, tmp_path):
    write(tmp_path, **FORMS[form])
    model, batch = fusedlm.unpatch_model(kept(tmp_path)), plain()
    stock = expanded(tmp_path)
    torch.save(model, tmp_path / "pickle")
    twin = torch.load(tmp_path / "pickle", weights_only=False).double()
    assert_same(step(adapted(twin), batch), step(adapted(copy.deepcopy(stock).double()), batch))
    assert packed_weights(twin) == 14
    assert_same(step(model.dequantize(), batch), step(stock, batch))


def test_casting_the_model_leaves_the_codes_and_the_scales(folder):
    model, batch = kept(folder).to(BF16), plain()
    assert packed_weights(model) == 14 and model.model.layers[0].mlp.up_proj.weight_scale_inv.dtype == torch.float32
    assert_same(model(**batch).loss, expanded(folder).to(BF16)(**batch).loss, 1e-2)
    adapter = peft.get_peft_model(copy.deepcopy(model), peft.LoraConfig(), autocast_adapter_dtype=False)
    assert {weight.dtype for weight in adapter.parameters() if weight.requires_grad} == {BF16}
    assert {weight.dtype for weight in copy.deepcopy(model).float().parameters()} == {E4M3, torch.float32}


def test_codes_that_were_cast_are_an_error(folder):
    model = kept(folder)
    for weight in model.parameters():
        weight.data = weight.data.to(BF16)
    with pytest.raises(ValueError, match=f"without its scales.*{ADVICE}"):
        model(**plain())


def test_a_call_that_has_no_kernel_runs_in_torch(folder):
    model, batch = kept(folder).double(), plain()
    with pytest.warns(fusedlm.FallbackWarning):
        assert_same(model(**batch).loss, expanded(folder).double()(**batch).loss)

"""`quantize_experts`, against the stock 4-bit model whose float stacks bitsandbytes has quantised and expanded."""

import copy
import functools
import weakref
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import transformers
from four_bits import in_nf4
from packed_checkpoints import STACKS, adapted, expanded, lora, mixture, packed_stacks, rewrite, write_mxfp4
from parity import assert_same, step
from tiny import tiny
from zoo import left_padded, padded, plain, save_on_bytes

import fusedlm
from fusedlm._hf.packed_experts import four_bits

pytestmark = pytest.mark.slow
bnb, peft = (pytest.importorskip(name) for name in ("bitsandbytes", "peft"))
FUSED = fusedlm.AutoFusedForCausalLM
WITH_SWITCH = SimpleNamespace(from_pretrained=functools.partial(FUSED.from_pretrained, quantize_experts=True))
FP4 = {"bnb_4bit_quant_type": "fp4", "bnb_4bit_use_double_quant": False}


def quantised(folder, **settings):
    return in_nf4(folder, WITH_SWITCH, **settings)


def reference(folder, **settings):
    model = in_nf4(folder, **settings)
    model.set_experts_implementation("eager")
    config = model.config.quantization_config
    options = {"quant_type": config.bnb_4bit_quant_type, "compress_statistics": config.bnb_4bit_use_double_quant}
    for name, stack in model.named_parameters():
        if name.endswith("_proj"):
            rows = stack.data.mT if model.get_submodule(name.rpartition(".")[0]).is_transposed else stack.data
            codes, state = bnb.functional.quantize_4bit(rows.flatten(0, 1).contiguous(), blocksize=64, **options)
            # Its CPU kernel rounds the table of FP4, and wants rows of whole blocks.
            scales = bnb.functional.dequantize_blockwise(state.absmax, state.state2) if state.nested else state.absmax
            values = state.code[torch.cat((codes >> 4, codes & 15), 1).long()].view(-1, 64)
            rows.copy_((values * (scales + (state.offset or 0))[:, None]).view_as(rows))
    return model


@pytest.fixture
def folder(request, tmp_path):
    mixture(getattr(request, "param", "qwen3_moe")).save_pretrained(tmp_path / "floats")
    return tmp_path / "floats"


def families(*names):
    return pytest.mark.parametrize("folder", names, indirect=True)


# All but gpt-oss store each expert apart. Mixtral renames them, and Nemotron-H has no gate.
@families("qwen3_moe", "gpt_oss", "mixtral", "nemotron_h", "qwen3_5_moe_text")
@pytest.mark.parametrize("settings", [{}, FP4], ids=["nf4", "fp4"])
def test_a_step_before_and_after_saving(folder, settings, tmp_path):
    targets, batch = {"target_parameters": ["experts.up_proj", "experts.gate_up_proj", "experts.down_proj"]}, plain()
    model, stock = quantised(folder, **settings), reference(folder, **settings)
    model.save_pretrained(tmp_path / "saved")
    again = FUSED.from_pretrained(tmp_path / "saved")
    torch.testing.assert_close(again.state_dict(), model.state_dict(), rtol=0, atol=0)
    assert packed_stacks(model) == sum(name.endswith("_proj") for name, _ in stock.named_parameters()) > 0
    expected = step(adapted(stock, **targets).train(), batch)
    for each in (model, again, fusedlm.unpatch_model(copy.deepcopy(model))):
        assert_same(step(adapted(each, **targets).train(), batch), expected, 1e-3)
    for report in map(fusedlm.report, (model, again)):
        assert report.fused_calls["experts"] and not report.fallbacks.keys() & {"experts", "expert_lora"}


@pytest.mark.parametrize("settings", [{}, FP4], ids=["nf4", "fp4"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=["kernels", "torch"])
def test_dequantize_gives_bitsandbytes_own_values(folder, settings, dtype):
    actual, expected = (
        dict(load(folder, **settings).dequantize(dtype).named_parameters()) for load in (quantised, reference)
    )
    assert actual.keys() == expected.keys()
    assert all(torch.equal(actual[name].float(), expected[name].float()) for name in expected)


def test_generation_and_the_saved_adapter(folder, tmp_path):
    model = adapted(peft.prepare_model_for_kbit_training(quantised(folder)), target_modules="all-linear").eval()
    model.save_pretrained(tmp_path / "adapter")
    stock, batch = peft.PeftModel.from_pretrained(reference(folder), tmp_path / "adapter"), padded()
    options = left_padded() | {"max_new_tokens": 4, "eos_token_id": None}
    options |= {"return_dict_in_generate": True, "output_logits": True}
    assert_same(*(torch.stack(each.generate(**options).logits) for each in (model, stock)))
    with model.disable_adapter(), stock.disable_adapter():
        assert_same(model(**batch).loss, stock(**batch).loss)


def test_one_float_stack_is_alive_at_a_time(folder):
    seen, stock = [], four_bits._quantised

    def watching(stack, *args):
        assert all(earlier() is None for earlier in seen)
        seen.append(weakref.ref(stack))
        return stock(stack, *args)

    with mock.patch.object(four_bits, "_quantised", watching):
        quantised(folder)
    assert len(seen) == 4


def test_it_is_off_by_default_and_spares_skipped_modules(folder, tmp_path):
    assert packed_stacks(in_nf4(folder, FUSED)) == 0
    model = quantised(folder, llm_int8_skip_modules=["lm_head", "model.layers.0"])
    model.save_pretrained(tmp_path / "saved")
    torch.testing.assert_close(FUSED.from_pretrained(tmp_path / "saved").state_dict(), model.state_dict())
    assert packed_stacks(model) == 2
    with pytest.warns(fusedlm.FallbackWarning, match="quantize_experts has packed no experts"):
        WITH_SWITCH.from_pretrained(folder)


@families("qwen3_moe", "gpt_oss")
def test_stock_gives_no_result_from_what_was_saved(folder, tmp_path):
    quantised(folder).save_pretrained(tmp_path / "saved")
    with pytest.raises((RuntimeError, ValueError)):
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "saved").train()(**plain())


def test_what_would_not_load_again_is_not_saved(tmp_path):
    tiny("qwen4_exp_text").save_pretrained(tmp_path / "floats")
    with pytest.raises(ValueError, match="add it to llm_int8_skip_modules"):
        quantised(tmp_path / "floats").save_pretrained(tmp_path / "saved")
    assert not any((tmp_path / "saved").glob("*"))


def test_merging_is_refused_before_anything_changes(folder):
    model = adapted(quantised(folder))
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(ValueError, match="cannot be merged into packed experts"):
        model.merge_and_unload()
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_checkpoints_that_do_not_suit_are_errors(folder, tmp_path):
    in_nf4(folder, FUSED).save_pretrained(tmp_path / "linears", save_original_format=False)
    with pytest.raises(ValueError, match="needs a checkpoint in floats"):
        WITH_SWITCH.from_pretrained(tmp_path / "linears")

    quantised(folder).save_pretrained(tmp_path / "saved")
    rewrite(tmp_path / "saved", lambda tensors: tensors.pop(f"model.layers.1.{STACKS[1]}_nested_offset"))
    with pytest.raises(ValueError, match=r"has nothing for .*nested_offset"):
        FUSED.from_pretrained(tmp_path / "saved")

    rewrite(folder, lambda tensors: [tensors.pop(f"model.layers.1.mlp.experts.{i}.down_proj.weight") for i in range(4)])
    with pytest.raises(ValueError, match=f"lacks model.layers.1.{STACKS[1]}"):
        quantised(folder)

    mixture("qwen3_moe", moe_intermediate_size=33).save_pretrained(folder)
    with pytest.raises(ValueError, match="needs an even width"):
        quantised(folder)


@pytest.mark.usefixtures("accelerate")
@pytest.mark.parametrize("kind", ["nf4", "mxfp4"])
def test_sft_with_its_defaults_trains_the_experts_adapters_and_resumes(kind, tmp_path):
    trl, datasets = (pytest.importorskip(name) for name in ("trl", "datasets"))

    def train(model, resume=None):
        settings = {"max_steps": 4, "save_steps": 2, "learning_rate": 1e-2, "logging_steps": 1, "use_cpu": True}
        config = trl.SFTConfig(tmp_path / "out", report_to="none", **settings)
        torch.manual_seed(0)
        rows = datasets.Dataset.from_dict({"input_ids": torch.randint(4, 50, (4, 12)).tolist()})
        adapter = lora(init_lora_weights=True, target_modules=[])
        trainer = trl.SFTTrainer(model, config, train_dataset=rows, peft_config=adapter, processing_class=tokenizer)
        trainer.train(resume)
        return [entry["loss"] for entry in trainer.state.log_history[:-1]]

    save_on_bytes("llama", tmp_path / "bytes")
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "bytes", pad_token="!", eos_token="#")
    if kind == "nf4":
        mixture("qwen3_moe").save_pretrained(folder := tmp_path / "base")
        load, stock = quantised, reference(folder)
    else:
        write_mxfp4(folder := tmp_path / "base")
        load, stock = functools.partial(FUSED.from_pretrained, keep_mxfp4=True), expanded(folder)
    expected, losses = train(stock), train(model := load(folder))
    assert losses == pytest.approx(expected, rel=2e-2) and losses[-1] < losses[0] - 0.1 and packed_stacks(model) == 4
    assert train(load(folder), str(tmp_path / "out/checkpoint-2")) == pytest.approx(losses, rel=1e-2)

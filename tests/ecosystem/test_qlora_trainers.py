"""QLoRA under TRL's trainers, in its example, and in `fusedlm check`."""

import copy
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers
from four_bits import in_nf4, lora
from parity import assert_same, launches
from test_trl import PAIRS, PROMPTS, ROLLOUTS, TEXTS, reward
from trainers import SETTINGS
from zoo import SMOLLM, checkpoint, save_on_bytes

import fusedlm
from fusedlm.__main__ import main
from fusedlm._blocks.cores.mlp import Mlp
from fusedlm._ops.activation import GELU_TANH

pytestmark = pytest.mark.slow
EXAMPLE = Path(__file__).parents[2] / "examples" / "qlora.py"
LOADERS = transformers.AutoModelForCausalLM, fusedlm.AutoFusedForCausalLM
WITHOUT_FUSEDLM = """
import sys
sys.modules["fusedlm"] = None
import peft, torch
from four_bits import in_nf4
base, adapter, batch, device = sys.argv[1:]
model = peft.PeftModel.from_pretrained(in_nf4(base, device=device), adapter)
with torch.no_grad():
    print(model(**torch.load(batch)).loss.item())
"""


@pytest.fixture(autouse=True)
def trl(accelerate):
    pytest.importorskip("bitsandbytes")
    return pytest.importorskip("trl")


@pytest.fixture(scope="module")
def smollm():
    return checkpoint(SMOLLM)


@pytest.fixture
def small(tmp_path):
    save_on_bytes("llama", folder := tmp_path / "small")
    transformers.AutoTokenizer.from_pretrained(folder, pad_token="<pad>", eos_token="<end>").save_pretrained(folder)
    return folder


def trained(kind, config, model, rows, **parts):
    """The trainer after its run, its losses, and the kernels that ran."""
    from datasets import Dataset

    torch.manual_seed(0)
    trainer = kind(model, args=config, train_dataset=Dataset.from_list(rows), peft_config=lora(), **parts)
    with launches() as ran:
        trainer.train()
    return trainer, [entry["loss"] for entry in trainer.state.log_history[:-1]], ran


@pytest.mark.hub
def test_a_real_model_trains_with_sfts_defaults(smollm, trl, device, tmp_path):
    settings = {"max_steps": 3, "learning_rate": 1e-3, "logging_steps": 1, "use_cpu": device.type == "cpu"}
    config = trl.SFTConfig(tmp_path, save_strategy="no", report_to="none", **settings)
    rows, stock = [{"text": text} for text in TEXTS], in_nf4(smollm, device=device)
    models = stock, fusedlm.patch_model(copy.deepcopy(stock))
    (_, expected, _), (trainer, losses, ran) = (trained(trl.SFTTrainer, config, model, rows) for model in models)
    assert config.bf16 and config.gradient_checkpointing
    # bfloat16 drops part of a young adapter's small term, and the two round their sums at different points.
    assert losses[0] == pytest.approx(expected[0], rel=1e-2) and losses == pytest.approx(expected, rel=4e-2)
    assert losses[-1] < 0.9 * losses[0]
    report = fusedlm.report(trainer.model)
    assert (ran["attention_half_backward"], ran["mlp_half_backward"], ran["head_backward"]) == (90, 90, 3)
    assert report.fused_calls["skip_padding"] == 3 and report.skipped["skip_padding"] > 0.2 and not report.fallbacks

    trainer.save_model(tmp_path / "adapter")
    tokens = trainer.processing_class(TEXTS[3], return_tensors="pt").input_ids.to(device)
    torch.save(batch := {"input_ids": tokens, "labels": tokens}, tmp_path / "batch")
    model = trainer.accelerator.unwrap_model(trainer.model, keep_fp32_wrapper=False).eval()
    with torch.no_grad():
        ours = model(**batch).loss.item()
        with model.disable_adapter():
            untrained = model(**batch).loss.item()
    command = [sys.executable, "-c", WITHOUT_FUSEDLM, smollm, tmp_path / "adapter", tmp_path / "batch", device.type]
    done = subprocess.run(command, cwd=Path(__file__).parent, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert float(done.stdout.split()[-1]) == pytest.approx(ours, rel=2e-3) and ours < 0.95 * untrained


@pytest.mark.parametrize("name", ["DPO", "GRPO"])
def test_preferences_and_rollouts(name, small, trl):
    settings = SETTINGS | {"max_steps": 2, "learning_rate": 0.1, "logging_steps": 1, "use_cpu": True, "bf16": False}
    rows, parts, more = (PAIRS, {}, {}) if name == "DPO" else (PROMPTS, {"reward_funcs": reward}, ROLLOUTS)
    kind, config = getattr(trl, f"{name}Trainer"), getattr(trl, f"{name}Config")(small, beta=0.1, **settings | more)
    (stock, expected, _), (fused, losses, ran) = (
        trained(kind, config, in_nf4(small, loader), rows, **parts) for loader in LOADERS
    )
    assert losses == pytest.approx(expected, rel=1e-3, abs=1e-5)
    adapters = ({n: x for n, x in each.model.named_parameters() if "lora_B.default" in n} for each in (fused, stock))
    assert_same(*adapters, 2e-2)  # TRL makes them bfloat16
    assert (ran["mlp_half_backward"], ran["head_backward"], ran["decoder_step"]) == (4, 2, 10 * (name == "GRPO"))
    assert not fusedlm.report(fused.model).fallbacks


def test_the_example(small, device, tmp_path):
    options = f"--model {small} --text {EXAMPLE} --output {tmp_path} --device {device.type}".split()
    options += ["--steps", "10", "--length", "48", "--learning-rate", "1e-2"]
    with launches() as ran:
        stock, fused = runpy.run_path(str(EXAMPLE), run_name=__name__)["main"](options)
    assert fused.losses == pytest.approx(stock.losses, rel=2e-2) and fused.losses[-1] < 0.9 * fused.losses[0]
    assert ran["mlp_half_backward"] == ran["attention_half_backward"] == 20 and "stock" not in fused.report
    assert (tmp_path / "adapter_model.safetensors").exists()


@pytest.mark.parametrize("subject", ["nf4", "adapter"])
def test_fusedlm_check(subject, small, device, tmp_path, capsys, monkeypatch):
    import peft

    in_nf4(small).save_pretrained(tmp_path / "nf4")
    base = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "nf4")
    peft.get_peft_model(base, lora(init_lora_weights=False)).save_pretrained(tmp_path / "adapter")
    arguments = ["check", str(tmp_path / subject), "--device", device.type, "--length", "24"]
    with launches() as ran:
        assert main(arguments) == 0
    assert ran["mlp_half_backward"] and "stock in" not in capsys.readouterr().out
    monkeypatch.setattr(Mlp, "named", lambda core, call: core._replace(function=GELU_TANH)._asdict())
    assert main([*arguments, "--device", "cpu"]) == 1  # in float32, where such a slip stands out

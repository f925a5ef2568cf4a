"""The manual's commands under `fusedlm run`, on a tiny checkpoint: real launchers, and TRL's own command line."""

import json
import os
import re
import shlex
import subprocess
import sys

import pytest
import transformers
from manual import BLOCKS, ROOT
from trainers import SETTINGS
from zoo import save_on_bytes

pytestmark = pytest.mark.slow

LINES = sorted({line for block in BLOCKS if block.runs_another for line in block.code.splitlines()})
PROGRAMS = {
    r"^fusedlm": "python -m fusedlm",
    r"\btrl sft": "python -c 'from trl.cli import main; main()' sft",
    r"torchrun (.*) \d+": r"python -m torch.distributed.run --local-addr 127.0.0.1 \1 2",
}
TEXTS = ["One.", "Two, and then some more.", "Three is longer.", "Four, which is the longest of them all."]
SCRIPT = """
import torch, transformers

model, tokens = transformers.AutoModelForCausalLM.from_pretrained("model"), torch.randint(100, (2, 9))
model(tokens, labels=tokens).loss.backward()
"""


@pytest.fixture
def run(tmp_path):
    save_on_bytes("llama", tmp_path / "model")
    special = {"pad_token": "<pad>", "eos_token": "<end>"}
    transformers.AutoTokenizer.from_pretrained(tmp_path / "model", **special).save_pretrained(tmp_path / "model")
    (tmp_path / "data").mkdir()
    (tmp_path / "data/train.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in TEXTS))
    settings = SETTINGS | {"model_name_or_path": "model", "dataset_name": "data", "output_dir": "out", "use_cpu": True}
    settings |= {"bf16": False, "max_steps": 3, "learning_rate": 0.1, "logging_steps": 1, "save_strategy": "steps"}
    (tmp_path / "sft.yaml").write_text("".join(f"{name}: {json.dumps(value)}\n" for name, value in settings.items()))
    (tmp_path / "train.py").write_text(SCRIPT)
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path / "hub"), "CUDA_VISIBLE_DEVICES": ""}
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(ROOT)]))

    def run(line):
        for pattern, replacement in PROGRAMS.items():
            line = re.sub(pattern, replacement, line)
        words = [sys.executable if word == "python" else word for word in shlex.split(line, comments=True)]
        done = subprocess.run(words, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=600)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stderr

    return run


def fused_calls(output):
    _, report = output.split("fusedlm: ")
    (line,) = re.findall(r"Fused calls: (.*)", report)
    return {name: int(calls) for name, calls in map(str.split, line.split(", "))}


@pytest.mark.parametrize("line", [line for line in LINES if " trl " not in line])
def test_a_script(line, run):
    calls = fused_calls(run(line))
    assert (calls["layer"], calls["fused_linear_cross_entropy"]) == (2, 1)


def test_trls_command_line_logs_the_stock_metrics(run, tmp_path):
    pytest.importorskip("trl")
    (line,) = (line for line in LINES if " trl " in line)

    def metrics():
        log = json.loads((tmp_path / "out/checkpoint-3/trainer_state.json").read_text())["log_history"]
        return [step[name] for step in log for name in ("loss", "grad_norm", "entropy", "mean_token_accuracy")]

    assert "fusedlm: " not in run(line.removeprefix("fusedlm run "))
    expected, output = metrics(), run(line)
    assert len(expected) == 12 and metrics() == pytest.approx(expected, rel=1e-4)
    calls = fused_calls(output)
    assert (calls["layer"], calls["fused_linear_cross_entropy"], calls["skip_padding"]) == (6, 3, 3)
    assert "Stock calls" not in output

"""The Python blocks of the manual, run on tiny checkpoints among the names that their page takes for granted."""

import os
import re

import pytest
import torch
import torch.distributed as dist
import transformers
from manual import BLOCKS, ROOT
from parity import launches
from trainers import SETTINGS
from zoo import DISTILGPT2, SMOLLM, build, plain, save_on_bytes

import fusedlm
from fusedlm import quantization, ulysses
from fusedlm._hf.leaves import norms

CLASSIFIER = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
MASKED = {"google-bert/bert-base-uncased": "bert", "FacebookAI/roberta-base": "roberta"}
SENTENCES = [["One.", "Two, and then some more."], ["Three is longer.", "Four."]]


def run(block, names):
    exec(compile("\n" * block.line + block.code, ROOT / block.page, "exec"), names)
    return names


def kind_of(block):
    if "trl." in block.code:
        return "trl"
    return "ranks" if re.search(r"ulysses\.|_parallel_group", block.code) else "python"


def each_block(kind):
    chosen = [block for block in BLOCKS if block.language == "python" and kind_of(block) == kind]
    assert chosen
    return pytest.mark.parametrize("block", chosen, ids=str)


def test_every_block_is_python_or_shell_or_checked_output():
    shown = [block.shown_output for block in BLOCKS if block.language == "python" and kind_of(block) == "python"]
    for block in BLOCKS:
        assert block.language in ("python", "sh") or (block.language == "text" and block.code in shown), str(block)


@pytest.fixture(scope="module")
def checkpoints(tmp_path_factory):
    """A folder in which the names on the Hub that the pages use are paths."""
    folder = tmp_path_factory.mktemp("manual")
    save_on_bytes("gpt2", folder / DISTILGPT2)
    special = {"pad_token": "<pad>", "eos_token": "<end>", "mask_token": "<mask>"}
    for name in (SMOLLM, CLASSIFIER, *MASKED):
        save_on_bytes("llama", folder / name)
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder / name, **special)
        tokenizer.model_input_names = tokenizer.init_kwargs["model_input_names"] = ["input_ids", "attention_mask"]
        tokenizer.save_pretrained(folder / name)
    build("llama", vocab_size=1000).save_pretrained(folder / SMOLLM)
    sizes = {"vocab_size": 260, "dim": 32, "hidden_dim": 64, "n_layers": 1, "n_heads": 2}
    build("distilbert", transformers.AutoModelForSequenceClassification, sizes).save_pretrained(folder / CLASSIFIER)
    sizes = {"vocab_size": 260, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1}
    for name, model_type in MASKED.items():
        build(model_type, transformers.AutoModelForMaskedLM, sizes, num_attention_heads=2).save_pretrained(
            folder / name
        )
    return folder


def common_names():
    model, reference = (fusedlm.patch_model(build("llama")) for _ in range(2))
    weight, hidden, target = torch.randn(50, 16), torch.randn(6, 16), torch.randint(50, (6,))
    return {
        **{"torch": torch, "transformers": transformers, "fusedlm": fusedlm, "F": torch.nn.functional},
        **{"name": SMOLLM, "model": model, "policy": model, "reference": reference, "batch": plain(), "beta": 0.1},
        **{"hidden": hidden, "weight": weight, "lin_weight": weight, "bias": torch.randn(50), "target": target},
        "logits": hidden @ weight.T,
    }


def quantization_names():
    pytest.importorskip("onnx")
    tokenizer = transformers.AutoTokenizer.from_pretrained(CLASSIFIER)
    return {
        **{"QATCalibrate": quantization.QATCalibrate, "name": CLASSIFIER, "lists_of_sentences": SENTENCES},
        "AutoModelForSequenceClassification": transformers.AutoModelForSequenceClassification,
        "batches": [tokenizer(texts, padding=True, return_tensors="pt") for texts in SENTENCES],
    }


@each_block("python")
@pytest.mark.usefixtures("monkey_patches")
def test_python(block, checkpoints, monkeypatch, request, capsys):
    request.addfinalizer(quantization.remove_qdq)  # a block may have given quantisers to all models built later
    monkeypatch.setattr(norms, "FORMS", norms.FORMS)  # or have added a recipe
    monkeypatch.chdir(checkpoints)
    run(block, quantization_names() if block.page == "docs/quantization.md" else common_names())
    assert block.shown_output in (None, capsys.readouterr().out)


@pytest.mark.slow
@each_block("trl")
@pytest.mark.usefixtures("monkey_patches", "accelerate")
def test_trl(block, checkpoints, monkeypatch):
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
    monkeypatch.chdir(checkpoints)
    settings = SETTINGS | {"output_dir": "out", "use_cpu": True, "bf16": False}
    pairs = datasets.Dataset.from_list([{"prompt": a, "chosen": b, "rejected": a} for a, b in SENTENCES])
    names = run(block, common_names() | {"trl": trl, "config": trl.DPOConfig(**settings), "pairs": pairs})
    with launches() as ran:
        names["trainer"].train()
    assert ran["norm_backward"]


# From eight GPUs to two processes that are already in a group.
ON_TWO_CPUS = {
    r"torch\.distributed\.init_process_group.*|torch\.cuda\.set_device.*|\.cuda\(\)|\.to\(\"cuda\"\)": "",
    r"ulysses_sp_size=4": "ulysses_sp_size=2",
    r"(8|get_rank\(\)) // 4": r"\1 // 8",
}


def _on_a_rank(block, checkpoints):
    os.chdir(checkpoints)
    for pattern, replacement in ON_TWO_CPUS.items():
        block = block._replace(code=re.sub(pattern, replacement, block.code))
    model, batch = build("llama"), plain()
    if "shard_batch" in block.code and "ulysses_sp_size" not in block.code:
        fusedlm.patch_model(model, ulysses_sp_size=2)
    ids = batch["input_ids"][:1]
    names = {
        **{"torch": torch, "fusedlm": fusedlm, "ulysses": ulysses, "name": SMOLLM, "model": model, "batch": batch},
        **{"micro_batches": [batch, plain()], "length": ids.size(1), "dataset": list(batch["input_ids"])},
        **{"ids": ids, "positions": torch.arange(ids.size(1))[None], "live": ids > 0, "sp": 2, "dp": 1},
        **{"DataLoader": torch.utils.data.DataLoader, "DistributedSampler": torch.utils.data.DistributedSampler},
        "DistributedDataParallel": torch.nn.parallel.DistributedDataParallel,
        "collate": lambda rows: {"input_ids": torch.stack(rows), "labels": torch.stack(rows)},
        "live_tokens_of_all_groups": ids.numel(),
        "loss": fusedlm.nn.FusedRMSNorm(8)(torch.randn(2, 8)).sum(),
        "mesh": dist.device_mesh.init_device_mesh("cpu", (1, 2), mesh_dim_names=("dp", "sp")),
        "optimizer": torch.optim.SGD(model.parameters()),
        "tensor_parallel_group": dist.group.WORLD,
    }
    with launches() as ran:
        run(block, names)
    fusedlm.remove_monkey_patch()
    assert ran["norm_forward"] or ran["norm_backward"]


@pytest.mark.slow
@each_block("ranks")
def test_on_two_ranks(block, checkpoints, two):
    two.run(_on_a_rank, block, checkpoints)

"""The code blocks of the README and docs/, read from the pages themselves.

Python blocks run on tiny checkpoints, among the names that their page takes for granted. Signatures are compared with
the functions. Shell blocks install, or need a GPU, so their commands go only as far as parsing their arguments.
"""

import argparse
import inspect
import os
import re
import runpy
import shlex
import sys
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
import torch.distributed as dist
import transformers
from parity import launches
from trainers import SETTINGS
from zoo import SMOLLM, build, plain, save_on_bytes

import fusedlm
from fusedlm import functional, quantization, ulysses

ROOT = Path(__file__).parents[2]
CLASSIFIER = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
SENTENCES = [["One.", "Two, and then some more."], ["Three is longer.", "Four."]]


class Block(NamedTuple):
    page: str
    line: int
    language: str
    code: str

    def run(self, names):
        exec(compile("\n" * self.line + self.code, ROOT / self.page, "exec"), names)
        return names


def kind_of(block):
    if block.language != "python":
        return block.language
    if re.match(r"\w+\([^)]*\*,|swiglu\(", block.code):
        return "signatures"
    if "trl." in block.code:
        return "trl"
    return "ranks" if re.search(r"ulysses\.|_parallel_group", block.code) else "python"


def each_block(kind):
    blocks = []
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]:
        text = page.read_text()
        for match in re.finditer(r"^```(\w*)\n(.*?)^```", text, re.MULTILINE | re.DOTALL):
            line = text.count("\n", 0, match.start()) + 1
            language = match[1].replace("bash", "sh") or ("sh" if re.match(r"python [^\[]*$", match[2]) else "text")
            blocks.append(Block(str(page.relative_to(ROOT)), line, language, match[2]))
    assert {block.language for block in blocks} <= {"python", "sh", "text"}
    chosen = [block for block in blocks if kind_of(block) == kind]
    assert chosen
    return pytest.mark.parametrize("block", chosen, ids=lambda block: f"{block.page}:{block.line}")


@pytest.fixture(scope="module")
def checkpoints(tmp_path_factory):
    """A folder in which the names on the Hub that the pages use are paths."""
    folder = tmp_path_factory.mktemp("manual")
    for name in (SMOLLM, CLASSIFIER):
        save_on_bytes("llama", folder / name)
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder / name, pad_token="<pad>", eos_token="<end>")
        tokenizer.model_input_names = tokenizer.init_kwargs["model_input_names"] = ["input_ids", "attention_mask"]
        tokenizer.save_pretrained(folder / name)
    build("llama", vocab_size=1000).save_pretrained(folder / SMOLLM)
    sizes = {"vocab_size": 260, "dim": 32, "hidden_dim": 64, "n_layers": 1, "n_heads": 2}
    build("distilbert", transformers.AutoModelForSequenceClassification, sizes).save_pretrained(folder / CLASSIFIER)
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
def test_python(block, checkpoints, monkeypatch, request):
    request.addfinalizer(quantization.remove_qdq)  # a block may have given quantisers to all models built later
    monkeypatch.chdir(checkpoints)
    block.run(quantization_names() if block.page == "docs/quantization.md" else common_names())


@each_block("signatures")
def test_signatures(block):
    for name, parameters in re.findall(r"^(\w+)\(([^)]*)\)", block.code, re.MULTILINE):
        written = {}
        exec(f"def function({parameters}): ...", written)
        written = dict(inspect.signature(written["function"]).parameters)
        if written.pop("the_same_options", None):
            options = inspect.signature(functional.cross_entropy).parameters
            written |= {key: option for key, option in options.items() if option.kind is option.KEYWORD_ONLY}

        def described(parameters):
            ordered = [key for key, parameter in parameters.items() if parameter.kind is not parameter.KEYWORD_ONLY]
            return ordered, {key: parameter.default for key, parameter in parameters.items()}

        assert described(written) == described(inspect.signature(getattr(functional, name)).parameters), name


@pytest.mark.slow
@each_block("trl")
@pytest.mark.usefixtures("monkey_patches", "accelerate")
def test_trl(block, checkpoints, monkeypatch):
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
    monkeypatch.chdir(checkpoints)
    settings = SETTINGS | {"output_dir": "out", "use_cpu": True, "bf16": False}
    pairs = datasets.Dataset.from_list([{"prompt": a, "chosen": b, "rejected": a} for a, b in SENTENCES])
    names = block.run(common_names() | {"trl": trl, "config": trl.DPOConfig(**settings), "pairs": pairs})
    if "trainer" not in names:
        texts = datasets.Dataset.from_dict({"text": SENTENCES[0]})
        model = fusedlm.AutoFusedForCausalLM.from_pretrained(SMOLLM)
        names["trainer"] = names["FusedSFTTrainer"](model, trl.SFTConfig(**settings, loss_type="nll"), None, texts)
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
        block.run(names)
    fusedlm.remove_monkey_patch()
    assert ran["norm_forward"] or ran["norm_backward"]


@pytest.mark.slow
@each_block("ranks")
def test_on_two_ranks(block, checkpoints, two):
    two.run(_on_a_rank, block, checkpoints)


class Parsed(Exception):
    pass


@pytest.mark.slow
@each_block("sh")
def test_shell_commands_name_real_files_extras_and_options(block, monkeypatch):
    def parse_and_stop(parser, arguments=None):
        assert not parser.parse_known_args(arguments)[1]
        raise Parsed

    monkeypatch.chdir(ROOT)
    monkeypatch.setattr(argparse.ArgumentParser, "parse_args", parse_and_stop)
    for extra in re.findall(r"'\.\[(\w+)\]'", block.code):
        assert f"\n{extra} = [" in (ROOT / "pyproject.toml").read_text()
    for path in re.findall(r"(?:\.ci|benchmarks|examples|tests)/[\w/.*]+", block.code):
        assert list(ROOT.glob(path)), path
    for setting in re.findall(r"(FUSEDLM_\w+)=", block.code):
        assert any(setting in source.read_text() for source in [ROOT / "setup.py", *ROOT.glob("csrc/*/*.c")])
    programs = r"(-m fusedlm|(?:benchmarks|examples)/\w+\.py)(.*)"
    for program, arguments in re.findall(programs, block.code.replace("\\\n", "")):
        script = ROOT / program.replace("-m fusedlm", "fusedlm/__main__.py")
        monkeypatch.setattr(sys, "argv", [str(script), *shlex.split(arguments, comments=True)])
        if program.startswith("benchmarks"):
            monkeypatch.syspath_prepend(script.parent)
        with pytest.raises(Parsed):
            runpy.run_path(str(script), run_name="__main__")

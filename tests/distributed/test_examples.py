"""The two examples of sequence parallelism."""

import contextlib
import os
import runpy
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
import transformers
from parity import assert_same
from ranks import ENVIRONMENT, LOOPBACK
from zoo import DISTILGPT2, VOCAB, build, checkpoint, save_on_bytes

import fusedlm

EXAMPLES = Path(__file__).parents[2] / "examples"


@contextlib.contextmanager
def trainer_example():
    """accelerate keeps its state for the whole process."""
    state = pytest.importorskip("accelerate.state")
    try:
        with mock.patch.dict(os.environ):
            yield runpy.run_path(str(EXAMPLES / "ulysses_trainer.py"), run_name=__name__)
    finally:
        state.AcceleratorState._reset_state(reset_partial_state=True)


def collate(rows):
    assert all(row.keys() == {"input_ids"} for row in rows)  # Trainer drops the columns that the model does not take
    ids = torch.nn.utils.rnn.pad_sequence([row["input_ids"] for row in rows], batch_first=True)
    return {"input_ids": ids, "attention_mask": (ids != 0).long(), "labels": ids.masked_fill(ids == 0, -100)}


def _train(folder, size, batch, average_tokens):
    """Two epochs of 12 sequences. A step takes two micro-batches of 4, and so an epoch ends with half a step."""
    torch.manual_seed(0)
    model = build("qwen2")
    data = [{"input_ids": torch.randint(1, VOCAB, (length,)), "source": "a"} for length in range(3, 27, 2)]
    with trainer_example() as example:
        if size > 1:
            fusedlm.patch_model(model, ulysses_sp_size=size)
        arguments = transformers.TrainingArguments(
            folder,
            num_train_epochs=2,
            per_device_train_batch_size=batch,
            per_device_eval_batch_size=3 if size > 1 else 12,
            gradient_accumulation_steps=2,
            gradient_checkpointing=True,
            average_tokens_across_devices=average_tokens,
            optim="sgd",
            learning_rate=0.1,
            max_grad_norm=0,
            use_cpu=True,
            logging_steps=1,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
        )
        kind = example["UlyssesTrainer"] if size > 1 else transformers.Trainer
        trainer = kind(model, arguments, collate, train_dataset=data)
        trainer.train()
        losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
        if average_tokens:  # or it is a mean of the ranks' means
            losses.append(trainer.evaluate(data)["eval_loss"])
    return losses, {name: weight.numpy() for name, weight in model.state_dict().items()}


@pytest.mark.parametrize(("size", "batch", "average_tokens"), [(2, 2, True), (4, 4, False)])
def test_the_trainer_takes_the_stock_trainers_steps(four, size, batch, average_tokens, tmp_path):
    expected_losses, expected = _train(tmp_path, 1, 4, average_tokens)
    for losses, weights in four.run(_train, tmp_path, size, batch, average_tokens):
        assert losses == pytest.approx(expected_losses, rel=1e-4) and len(losses) >= 4
        assert_same(*({name: torch.tensor(value) for name, value in each.items()} for each in (weights, expected)))


def test_the_trainer_refuses_a_loss_that_is_not_the_models(tmp_path):
    with trainer_example() as example:
        for settings, keywords in [({"label_smoothing_factor": 0.1}, {}), ({}, {"compute_loss_func": print})]:
            arguments = transformers.TrainingArguments(tmp_path, use_cpu=True, report_to="none", **settings)
            with pytest.raises(ValueError, match="each block for a whole sequence"):
                example["UlyssesTrainer"](build("llama"), arguments, **keywords)


def _trainer_script(folder, size):
    with trainer_example() as example:
        options = ["--steps", "3", "--length", "33", "--accumulation", "2", "--learning-rate", "3e-3"]
        return example["main"](["--model", str(folder), "--sp-size", str(size), *options])


def test_the_trainer_script(two, tmp_path):
    save_on_bytes("llama", tmp_path)
    with mock.patch("torch.cuda.device_count", return_value=0):
        expected = _trainer_script(tmp_path, 1)
    assert two.run(_trainer_script, tmp_path, 2) == [pytest.approx(expected, rel=1e-4)] * 2


@pytest.mark.hub
def test_long_context_under_torchrun():
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    script = [EXAMPLES / "long_context.py", "--model", checkpoint(DISTILGPT2), "--length", "63"]
    settings = {"GLOO_SOCKET_IFNAME": LOOPBACK, **ENVIRONMENT}
    settings["PYTHONPATH"] = os.pathsep.join([str(Path(fusedlm.__file__).parents[1]), *sys.path])
    result = subprocess.run(
        [*torchrun, "--nproc-per-node=2", *script],
        env=os.environ | settings,
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert result.returncode == 0, result.stderr
    alone, shared = ([float(word) for word in line.split()] for line in result.stdout.splitlines()[-2:])
    assert (alone[0], shared[0]) == (1, 2) and shared[1:3] == pytest.approx(alone[1:3], rel=1e-4)
    assert shared[3:] == pytest.approx([size / 2 for size in alone[3:]], rel=0.1)

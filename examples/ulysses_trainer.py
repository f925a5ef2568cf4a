"""Fine-tunes with transformers.Trainer, each sequence being shared by --sp-size ranks.

    torchrun --standalone --nproc-per-node 4 examples/ulysses_trainer.py --sp-size 2

An optimizer step covers (ranks / sp-size) x batch x accumulation sequences, and has the loss that one process would
get from them. The text is Python's language reference. Trainer needs `pip install accelerate`.
"""

from __future__ import annotations

import argparse
import os
import tempfile
from collections.abc import Iterator
from pydoc_data.topics import topics
from typing import Any

import torch
from accelerate.data_loader import prepare_data_loader
from torch.utils.data import DataLoader
from transformers import AutoTokenizer, Trainer, TrainingArguments

from fusedlm import AutoFusedForCausalLM, ulysses


class UlyssesTrainer(Trainer):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if self.label_smoother is not None or self.compute_loss_func is not None:
            raise ValueError("label_smoothing_factor and compute_loss_func would take each block for a whole sequence")

    def get_train_dataloader(self) -> DataLoader:
        """Splits the data among the groups, so that the ranks of one group read the same batches."""
        size = ulysses.get_ulysses_sequence_parallel_world_size()
        loader = DataLoader(
            self.train_dataset,
            self.args.train_batch_size,
            sampler=self._get_train_sampler(),
            collate_fn=self._get_collator_with_removed_columns(self.data_collator, "training"),
            num_workers=self.args.dataloader_num_workers,
            drop_last=self.args.dataloader_drop_last,
        )
        groups, group = self.args.world_size // size, self.args.process_index // size
        return prepare_data_loader(
            loader, num_processes=groups, process_index=group, use_seedable_sampler=True, data_seed=self.args.data_seed
        )

    def get_batch_samples(self, epoch_iterator: Iterator[Any], num_batches: int, device: torch.device) -> Any:
        """Shards the micro-batches of one optimizer step together."""
        batches = [batch for _, batch in zip(range(num_batches), epoch_iterator, strict=False)]
        shards = ulysses.shard_batch(batches)
        # shard_batch has divided the count by the number of ranks, for which Trainer would multiply the loss too.
        scale = self.args.world_size if self.args.average_tokens_across_devices else 1
        return shards, shards[0]["num_items_in_batch"] * scale if shards else None

    def prediction_step(self, *args: Any, **kwargs: Any) -> Any:
        """Evaluation keeps no activations, so each rank takes whole sequences and metrics work as usual."""
        group = ulysses.get_ulysses_sequence_parallel_group()
        ulysses.set_ulysses_sequence_parallel_group(None)
        try:
            return super().prediction_step(*args, **kwargs)
        finally:
            ulysses.set_ulysses_sequence_parallel_group(group)


def main(argv: list[str] | None = None) -> list[float]:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a hub name or a folder")
    parser.add_argument("--sp-size", type=int, default=2)
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--accumulation", type=int, default=1)
    parser.add_argument("--length", type=int, default=1024)
    parser.add_argument("--learning-rate", type=float, default=1e-4)
    options = parser.parse_args(argv)

    tokens = AutoTokenizer.from_pretrained(options.model)("\n".join(topics.values()), verbose=False).input_ids
    blocks = torch.tensor(tokens).unfold(0, options.length, options.length)
    on_gpu = torch.cuda.device_count() >= int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    with tempfile.TemporaryDirectory() as output_dir:
        arguments = TrainingArguments(  # this initialises torch.distributed
            output_dir,
            max_steps=options.steps,
            per_device_train_batch_size=options.batch,
            gradient_accumulation_steps=options.accumulation,
            learning_rate=options.learning_rate,
            use_cpu=not on_gpu,
            bf16=on_gpu,
            ddp_find_unused_parameters=False,
            logging_steps=1,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
        )
        model = AutoFusedForCausalLM.from_pretrained(
            options.model, dtype=torch.float32, ulysses_sp_size=options.sp_size
        )
        dataset = [{"input_ids": block, "labels": block} for block in blocks]
        trainer = UlyssesTrainer(model, arguments, train_dataset=dataset)
        trainer.train()
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


if __name__ == "__main__":
    main()
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()

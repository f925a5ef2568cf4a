"""Takes a step on one sequence with each sequence-parallel size P, and prints every rank's activation memory.

    torchrun --standalone --nproc-per-node 4 examples/long_context.py
    torchrun --standalone --nproc-per-node 8 examples/long_context.py --model Qwen/Qwen3-0.6B --length 16384

P runs over the sizes that divide both the number of ranks and the number of heads. The loss and the gradient's norm
stay the same. It uses NCCL if each rank has a GPU, and gloo on the CPU if not. The text is Python's language reference.
"""

from __future__ import annotations

import argparse
import os
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel
from transformers import AutoTokenizer

import fusedlm
from fusedlm import ulysses


class Activations(torch.autograd.graph.saved_tensors_hooks):
    """Adds up what autograd keeps for the backward pass, other than the weights and their gradients."""

    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__(self.count, lambda tensor: tensor)
        self.weights = {weight.untyped_storage().data_ptr() for weight in model.parameters()}
        self.head_shape = model.get_output_embeddings().weight.shape  # the fused loss keeps the head's gradient
        self.storages: dict[int, int] = {}

    def count(self, tensor: Tensor) -> Tensor:
        storage = tensor.untyped_storage()
        if storage.data_ptr() not in self.weights and tensor.shape != self.head_shape:
            self.storages[storage.data_ptr()] = storage.nbytes()
        return tensor.detach()


def step(model: DistributedDataParallel, batch: dict[str, Tensor]) -> tuple[float, float, list[float]]:
    """The loss, the gradient's norm, and each rank's activations in MiB."""
    model.zero_grad()
    activations = Activations(model.module)
    with activations:
        loss = model(**ulysses.shard_batch(batch), use_cache=False).loss
    loss.backward()

    norm = torch.nn.utils.get_total_norm([weight.grad.float() for weight in model.parameters()])
    figures = torch.tensor([[loss.item(), sum(activations.storages.values()) / 2**20]], device=loss.device)
    losses, sizes = ulysses.all_gather_tensor(figures, dist.group.WORLD).unbind(1)
    return losses.mean().item(), norm.item(), sizes.tolist()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a hub name or a folder")
    parser.add_argument("--length", type=int, default=1024)
    options = parser.parse_args()
    if "LOCAL_RANK" not in os.environ:
        parser.error("start this script with torchrun")

    on_gpu = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if on_gpu else "cpu")
    if on_gpu:
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if on_gpu else "gloo")
    ranks, say = dist.get_world_size(), print if dist.get_rank() == 0 else lambda _: None

    # The model stays in eval mode, without dropout, so that the steps can be compared.
    dtype = torch.bfloat16 if on_gpu else torch.float32
    model = fusedlm.AutoFusedForCausalLM.from_pretrained(options.model, dtype=dtype).to(device)
    tokens = AutoTokenizer.from_pretrained(options.model)("\n".join(topics.values()), verbose=False).input_ids
    longest, heads = model.config.max_position_embeddings, model.config.num_attention_heads
    if not 2 <= options.length <= longest:
        parser.error(f"--length must be from 2 to {longest} for this model")
    ids = torch.tensor(tokens, device=device)[torch.arange(options.length) % len(tokens)][None]
    wrapped = DistributedDataParallel(model)

    say(f"{options.model}: {heads} heads, {options.length} tokens, {ranks} ranks on {device.type}")
    say(f"{'P':>2}{'loss':>10}{'gradient':>10}  activations of each rank, MiB")
    for size in range(1, ranks + 1):
        if ranks % size == 0 and heads % size == 0:
            fusedlm.patch_model(model, ulysses_sp_size=size)
            loss, norm, sizes = step(wrapped, {"input_ids": ids, "labels": ids})
            say(f"{size:2}{loss:10.5f}{norm:10.5f}  " + " ".join(f"{each:7.1f}" for each in sizes))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()

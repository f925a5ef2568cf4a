"""Direct preference optimisation on a patched model's log-probs: `python examples/dpo.py [--model NAME]`."""

from __future__ import annotations

import argparse
import copy

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AutoTokenizer, PreTrainedTokenizerBase

from fusedlm import AutoFusedForCausalLM

# A prompt, the chosen answer and the rejected one.
PAIRS = [
    ("Q: What is 2 + 3?\nA:", " 5.", " That is an interesting question."),
    ("Q: What colour is a clear sky?\nA:", " Blue.", " Well, let me think about it."),
]


def dpo_loss(policy: nn.Module, reference: nn.Module, batch: dict[str, Tensor], beta: float = 0.1) -> Tensor:
    """The batch has the chosen rows above the rejected ones, and labels of -100 outside the answers."""
    with torch.no_grad():
        baseline = reference(**batch, return_log_probs=True).log_probs
    log_probs = policy(**batch, return_log_probs=True).log_probs
    chosen, rejected = (log_probs - baseline).sum(-1).chunk(2)
    return -F.logsigmoid(beta * (chosen - rejected)).mean()


def make_batch(tokenizer: PreTrainedTokenizerBase, device: str) -> dict[str, Tensor]:
    """Padded on the right, where no answer can see it."""
    rows = []
    for side in (1, 2):
        for pair in PAIRS:
            prompt, answer = tokenizer.encode(pair[0]), tokenizer.encode(pair[side], add_special_tokens=False)
            rows.append(torch.tensor([prompt + answer, [-100] * len(prompt) + answer], device=device).T)
    tokens, labels = nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=-100).unbind(-1)
    return {"input_ids": tokens.clamp(min=0), "labels": labels}


def main(argv: list[str] | None = None) -> list[float]:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a hub name or a folder")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--steps", type=int, default=5)
    options = parser.parse_args(argv)

    policy = AutoFusedForCausalLM.from_pretrained(options.model, dtype=torch.float32).to(options.device)
    reference = copy.deepcopy(policy)
    batch = make_batch(AutoTokenizer.from_pretrained(options.model), options.device)
    optimizer, losses = torch.optim.AdamW(policy.parameters(), lr=1e-5), []
    for step in range(options.steps):
        loss = dpo_loss(policy, reference, batch)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
        print(f"step {step}: loss {losses[-1]:.4f}")
    return losses


if __name__ == "__main__":
    main()

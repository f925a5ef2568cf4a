"""Group relative policy optimisation on a patched model's log-probs: `python examples/grpo.py [--model NAME]`.

The reward is the share of digits in a completion, which a few steps can raise.
"""

from __future__ import annotations

import argparse
import copy

import torch
from torch import Tensor, nn
from transformers import AutoTokenizer, GenerationConfig

from fusedlm import AutoFusedForCausalLM

PROMPT = "The answer is"
GROUP, NEW_TOKENS, UPDATES = 8, 8, 2  # completions of the prompt, their length, and optimizer steps on them


def grpo_loss(
    policy: nn.Module,
    batch: dict[str, Tensor],
    rewards: Tensor,
    old: Tensor,
    reference: Tensor,
    *,
    temperature: float = 1.0,
    clip: float = 0.2,
    beta: float = 0.04,
    entropy_bonus: float = 0.0,
) -> Tensor:
    """`rewards` is [prompts, group], and the batch has a row for each, with labels of -100 outside the completion.

    `old` and `reference` are its log-probs under the policy that sampled it and under the reference model.
    """
    advantage = ((rewards - rewards.mean(1, keepdim=True)) / (rewards.std(1, keepdim=True) + 1e-4)).view(-1, 1)
    output = policy(**batch, return_log_probs=True, temperature=temperature)
    ratio, drift = (output.log_probs - old).exp(), reference - output.log_probs
    gain = torch.minimum(ratio * advantage, ratio.clamp(1 - clip, 1 + clip) * advantage)
    losses = -gain + beta * (drift.exp() - drift - 1) - entropy_bonus * output.entropy
    live = batch["labels"][:, 1:] != -100  # position t scores label t + 1
    return ((losses[:, :-1] * live).sum(1) / live.sum(1).clamp(min=1)).mean()


def main(argv: list[str] | None = None) -> list[float]:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a hub name or a folder")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--rounds", type=int, default=6)
    parser.add_argument("--temperature", type=float, default=0.9)
    parser.add_argument("--learning-rate", type=float, default=2e-5)
    options = parser.parse_args(argv)

    torch.manual_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    prompts = tokenizer([PROMPT] * GROUP, return_tensors="pt").input_ids.to(options.device)
    policy = AutoFusedForCausalLM.from_pretrained(options.model, dtype=torch.float32).to(options.device)
    # Sample from exactly the distribution that is scored: no top-k, no penalties and no early stop.
    policy.generation_config = GenerationConfig(do_sample=True, temperature=options.temperature, top_k=0)
    reference = copy.deepcopy(policy)
    optimizer, history = torch.optim.AdamW(policy.parameters(), lr=options.learning_rate), []

    for index in range(options.rounds):
        tokens = policy.generate(prompts, attention_mask=torch.ones_like(prompts), max_new_tokens=NEW_TOKENS)
        batch = {"input_ids": tokens, "labels": tokens.clone()}
        batch["labels"][:, :-NEW_TOKENS] = -100
        texts = tokenizer.batch_decode(tokens[:, -NEW_TOKENS:])
        rewards = torch.tensor([[sum(map(str.isdigit, text)) / max(len(text), 1) for text in texts]]).to(tokens.device)
        with torch.no_grad():
            fixed = [
                model(**batch, return_log_probs=True, temperature=options.temperature).log_probs
                for model in (policy, reference)
            ]
        for _ in range(UPDATES):
            grpo_loss(policy, batch, rewards, *fixed, temperature=options.temperature).backward()
            optimizer.step()
            optimizer.zero_grad()
        history.append(rewards.mean().item())
        print(f"round {index}: mean reward {history[-1]:.3f}, such as {texts[0]!r}")
    return history


if __name__ == "__main__":
    main()

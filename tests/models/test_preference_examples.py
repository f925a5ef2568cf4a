"""examples/dpo.py and examples/grpo.py, against their formulas on a stock model in float64."""

import math
import runpy
from pathlib import Path

import pytest
import torch
import transformers
from parity import assert_same, eager_twin, launches, to
from tokenizers import Tokenizer, models, pre_tokenizers
from zoo import build, plain

import fusedlm

pytestmark = pytest.mark.usefixtures("remembered_probes")
EXAMPLES = Path(__file__).parents[2] / "examples"
SPANS = [(3, 19), (5, 11), (8, 9), (1, 17), (4, 12), (6, 19)]  # of each row's answer


def example(name):
    return runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name=__name__)


def answers():
    batch = plain(len(SPANS))
    for labels, (start, end) in zip(batch["labels"], SPANS, strict=True):
        labels[:start] = labels[end:] = -100
    return batch


def fused_and_exact(device):
    model = build("llama")
    exact = eager_twin(model).double()
    return fusedlm.patch_model(model.to(device)), exact


def distributions(model, tokens, temperature=1.0):
    """For each row, the log-prob of each token of the answer, and the entropy of what it was drawn from."""
    for row, logits, (start, end) in zip(tokens, model(tokens).logits, SPANS, strict=True):
        policy = torch.distributions.Categorical(logits=logits[start - 1 : end - 1] / temperature)
        yield policy.log_prob(row[start:end]), policy.entropy()


def results(model, loss):
    loss.backward()
    gradients = {name: parameter.grad for name, parameter in model.named_parameters()}
    return {key: value.detach().float().cpu() for key, value in {"loss": loss, **gradients}.items()}


def test_dpo_loss(device):
    (policy, exact_policy), (reference, exact_reference) = (fused_and_exact(device) for _ in range(2))
    batch = answers()
    with launches() as ran:
        actual = results(policy, example("dpo")["dpo_loss"](policy, reference, to(device, batch), beta=0.3))
    assert (ran["head_forward"], ran["head_backward"]) == (2, 1)

    ours, theirs = (
        [log_probs.sum() for log_probs, _ in distributions(model, batch["input_ids"])]
        for model in (exact_policy, exact_reference)
    )
    margins = [(ours[i] - theirs[i]) - (ours[i + 3] - theirs[i + 3]) for i in range(3)]
    assert_same(actual, results(exact_policy, sum(torch.log(1 + torch.exp(-0.3 * m)) for m in margins) / 3))


def test_grpo_loss(device):
    (policy, exact), batch, rewards = fused_and_exact(device), answers(), torch.rand(2, 3)
    with torch.no_grad():
        current = policy(**to(device, batch), return_log_probs=True, temperature=0.8).log_probs.cpu()
    old, reference = (current + 0.3 * torch.randn_like(current) for _ in range(2))
    settings = {"temperature": 0.8, "clip": 0.2, "beta": 0.5, "entropy_bonus": 0.3}
    loss = example("grpo")["grpo_loss"](policy, *to(device, (batch, rewards, old, reference)), **settings)

    total, clipped = 0, 0
    for row, (log_probs, entropies) in enumerate(distributions(exact, batch["input_ids"], 0.8)):
        group = rewards[row // 3].double()
        advantage = (group[row % 3] - group.mean()) / (group.std() + 1e-4)
        for position, (log_prob, entropy) in enumerate(zip(log_probs, entropies, strict=True), SPANS[row][0] - 1):
            ratio, odds = torch.exp(log_prob - old[row, position]), torch.exp(reference[row, position] - log_prob)
            bounded = min(ratio, 1.2) if advantage > 0 else max(ratio, 0.8)
            clipped += bounded is not ratio
            total += (-bounded * advantage + 0.5 * (odds - odds.log() - 1) - 0.3 * entropy) / len(log_probs)
    assert 0 < clipped < batch["labels"].ne(-100).sum()
    assert_same(results(policy, loss), results(exact, total / len(SPANS)))


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    """A small random model whose tokens are the printable characters."""
    folder, characters = tmp_path_factory.mktemp("model"), ["\n", *map(chr, range(32, 127))]
    tokenizer = Tokenizer(models.WordLevel({character: index for index, character in enumerate(characters)}, "?"))
    tokenizer.pre_tokenizer = pre_tokenizers.Split("", "isolated")
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
    torch.manual_seed(0)
    build("llama", vocab_size=len(characters)).save_pretrained(folder)
    return str(folder)


def test_dpo_lowers_its_loss(checkpoint, device):
    losses = example("dpo")["main"](["--model", checkpoint, "--device", device.type])
    assert losses[0] == pytest.approx(math.log(2), rel=1e-4)
    assert losses == sorted(set(losses), reverse=True)


def test_grpo_raises_its_reward(checkpoint):
    rewards = example("grpo")["main"](["--model", checkpoint, "--device=cpu", "--rounds=12", "--learning-rate=3e-3"])
    assert sum(rewards[-3:]) > 2 * sum(rewards[:3]) > 0

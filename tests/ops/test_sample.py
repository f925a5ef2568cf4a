"""The kernel that samples tokens, against the same steps in float64."""

import math

import pytest
import torch

from fusedlm import _C
from fusedlm._ops.torch_library import TORCH

from .harness import guarded_memory, randn

SEEN, STOP = 1, 2
RUNNING, FINISHED, INVALID = range(3)
NEUTRAL = {"logit_scale": 1.0, "softcap": 0.0, "repetition_penalty": 1.0, "min_tokens": 0, "temperature": 1.0}
NEUTRAL |= {"top_k": 0, "top_p": 1.0, "min_p": 0.0, "pad_token": 0}


def sample(raw_logits, noise=None, marks=None, state=None, **options):
    """The state, logits and scores after one sample."""
    marks = torch.zeros_like(raw_logits, dtype=torch.uint8) if marks is None else marks
    state = raw_logits.new_zeros(3, len(raw_logits), dtype=torch.int64) if state is None else state
    with guarded_memory():
        logits, scores = (TORCH.empty_like(raw_logits, torch.float32) for _ in range(2))
        written = {"marks": marks, "state": state, "logits": logits, "scores": scores}
        TORCH.launch(_C.sample, raw_logits=raw_logits, noise=noise, **NEUTRAL | options, **written)
    return state, logits, scores


def kept_by_filters(scores, top_k, top_p, min_p, slack):
    """Equal scores all pass top-k, and the later ones pass top-p first."""
    scores = scores.double()
    if top_k:
        scores = scores.masked_fill(scores < scores.topk(min(top_k, scores.size(1))).values[:, -1:], -math.inf)
    probabilities = scores.softmax(1)
    ordered, order = probabilities.sort(stable=True)
    mass_above = torch.empty_like(ordered).scatter(1, order, 1 - ordered.cumsum(1)).clamp(min=0)
    is_best = torch.zeros_like(scores, dtype=torch.bool).scatter(1, order[:, -1:], True)
    in_nucleus = (mass_above < top_p + slack) | is_best | (top_p == 1)
    return in_nucleus & (probabilities >= (min_p - slack) * ordered[:, -1:]) & scores.isfinite()


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"logit_scale": 0.5, "softcap": 3.0, "repetition_penalty": 1.5, "temperature": 0.7},
        {"top_k": 1},
        {"top_k": 50, "min_tokens": 1},
        {"top_k": 1500},
        {"top_p": 0.0},
        {"top_p": 0.9},
        {"top_p": 0.999, "temperature": 0.2},
        {"min_p": 0.05},
        {"repetition_penalty": 1.2, "temperature": 2.0, "top_k": 40, "top_p": 0.8, "min_p": 0.3},
    ],
    ids=lambda options: "-".join(f"{name}={value}" for name, value in options.items()),
)
def test_scores_and_tokens(backend, options):
    shapes = [(3, 5, torch.float32), (2, 2051, torch.float16), (1, 9001, torch.bfloat16), (2, 9000, torch.bfloat16)]
    for batch, vocab, dtype in shapes + [(5, 151936, torch.bfloat16)] * (backend.type == "cuda"):
        raw_logits = randn(batch, vocab, on=backend, dtype=dtype, std=2.0)
        marks = (torch.rand(batch, vocab) < 0.1).to(backend, torch.uint8) * SEEN
        marks.scatter_(1, raw_logits.argmax(1, keepdim=True), STOP)
        noise = torch.empty(batch, vocab).exponential_().to(backend)
        o = NEUTRAL | options

        logits = raw_logits.double() * o["logit_scale"]
        logits = o["softcap"] * (logits / o["softcap"]).tanh() if o["softcap"] else logits
        penalised = logits * o["repetition_penalty"] ** -logits.sign()
        scores = (torch.where(marks == SEEN, penalised, logits) / o["temperature"]).float()
        scores.masked_fill_((marks == STOP) & (o["min_tokens"] > 0), -math.inf)
        surely, maybe = (kept_by_filters(scores, o["top_k"], o["top_p"], o["min_p"], slack) for slack in (-2e-5, 2e-5))

        for given in (None, noise):
            state, actual_logits, actual = sample(raw_logits, given, marks.clone(), **options)
            kept = actual.isfinite()
            torch.testing.assert_close(actual_logits, logits.float())
            torch.testing.assert_close(actual, scores.masked_fill(~kept, -math.inf))
            assert (kept | ~surely).all() and (maybe | ~kept).all()
            assert torch.equal(state[0], (actual if given is None else actual - given.log()).argmax(1))


def test_the_first_of_equal_scores_wins_however_far_apart(backend):
    raw_logits = torch.zeros(3, 70_001, device=backend)
    for row, tokens in enumerate([[5, 69_000], [30_000, 70_000], [70_000]]):
        raw_logits[row, tokens] = 1
    assert sample(raw_logits)[0][0].tolist() == [5, 30_000, 70_000]
    assert sample(raw_logits[1:2])[0][0].tolist() == [30_000]


def test_samples_follow_the_filtered_distribution(device):
    samples, logits = 20_000, torch.linspace(2, -2, 24)[None]
    noise = torch.empty(samples, 24, device=device).exponential_()
    options = {"temperature": 1.3, "top_k": 16, "top_p": 0.9}
    state, _, _ = sample(logits.repeat(samples, 1).to(device), noise, **options)

    kept = kept_by_filters(logits / 1.3, 16, 0.9, 0.0, 0.0)[0]
    counts, expected = state[0].bincount(minlength=24).cpu(), samples * (logits[0, kept] / 1.3).softmax(0)
    assert kept.sum() == 12 and not counts[~kept].any()
    assert ((counts[kept] - expected) ** 2 / expected).sum() < 37.4  # chi-squared, 11 degrees of freedom, p = 1e-4


def test_a_stop_token_finishes_its_row_and_padding_follows(backend):
    raw_logits = torch.tensor([[0.0, 3, 1, 2], [0, 1, 3, 2]], device=backend)
    marks = torch.tensor([[0, STOP, 0, 0]] * 2, dtype=torch.uint8, device=backend)
    state = torch.zeros(3, 2, dtype=torch.int64, device=backend)
    history = [sample(raw_logits, None, marks, state, min_tokens=1, pad_token=7)[0].tolist() for _ in range(3)]
    assert history == [
        [[3, 2], [RUNNING, RUNNING], [1, 1]],
        [[1, 2], [FINISHED, RUNNING], [2, 2]],
        [[7, 2], [FINISHED, RUNNING], [3, 3]],
    ]
    assert marks.tolist() == [[0, STOP | SEEN, 0, SEEN], [0, STOP, SEEN, 0]]


@pytest.mark.parametrize("options", [{}, {"top_k": 2}, {"top_p": 0.5, "min_p": 0.1}], ids=str)
def test_scores_that_are_not_numbers(backend, options):
    rows = [[0, math.nan, 1, -math.nan], [-math.inf] * 4, [0, 1, math.inf, 2], [-0.0, 0.0, -1, -math.inf]]
    raw_logits = torch.tensor(rows, device=backend)
    state, _, _ = sample(raw_logits, torch.ones_like(raw_logits), **options)
    assert state[1].tolist() == [INVALID, INVALID, INVALID, RUNNING] and state[0].min() >= 0 and state[0].max() < 4
    assert sample(raw_logits)[0][:2].tolist() == [raw_logits.argmax(1).tolist(), [RUNNING] * 4]


@pytest.mark.parametrize(
    ("name", "value"), [("temperature", 0.0), ("top_k", -1), ("top_p", 1.5), ("min_p", math.nan), ("softcap", -1.0)]
)
def test_bad_options_are_named(name, value):
    with pytest.raises(ValueError, match=f"{name} is {value:g}, but must be"):
        sample(torch.zeros(1, 4), **{name: value})


def test_the_state_must_fit_the_batch():
    with pytest.raises(ValueError, match=r"state has shape \[3, 1\], but must have shape \[3, 2\]"):
        sample(torch.zeros(2, 4), state=torch.zeros(3, 1, dtype=torch.int64))

"""A whole patched model on a side stream, and captured in a CUDA graph."""

from unittest import mock

import pytest
import torch
from parity import assert_same, launches, to
from zoo import build, packed, padded, plain

import fusedlm

# Two runs differ by the order of attention's atomic sums. Two batches differ by about their whole size.
TOLERANCE = 2e-2


class Step:
    """Both passes of a model, on a batch that stays in place."""

    def __init__(self, data, device, model_type="llama", **settings):
        self.model = fusedlm.patch_model(build(model_type, pad_token_id=None, **settings).to(device, torch.float16))
        self.data, self.device, self.shift = data, device, 0
        self.batch = self.new_batch()

    def new_batch(self):
        """With its rows in another order, so that the padding and the documents move too."""
        batch = to(self.device, self.data())
        self.shift += 1
        return {name: value.roll(self.shift, 0) if torch.is_tensor(value) else value for name, value in batch.items()}

    def load(self, batch):
        for name, value in batch.items():
            if torch.is_tensor(value):
                self.batch[name].copy_(value)

    def __call__(self):
        weights = dict(self.model.named_parameters())
        loss = self.model(**self.batch).loss
        gradients = torch.autograd.grad(loss * 64, list(weights.values()))  # scaled clear of float16's underflow
        return {"loss": loss.detach(), **dict(zip(weights, gradients, strict=True))}


def capture(function):
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        function()
    with torch.cuda.graph(graph, stream=stream):
        results = function()
    return graph, results


@pytest.mark.parametrize("data", [plain, padded, packed])
def test_a_side_stream_behind_a_slow_producer(data, gpu):
    step, stream = Step(data, gpu), torch.cuda.Stream()
    batch = step.new_batch()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        step()  # loading a kernel or growing the allocator would wait for the producer, and hide a wrong stream
        torch.cuda._sleep(500_000_000)
        step.load(batch)
        results = step()
    torch.cuda.synchronize()
    assert_same(results, step(), TOLERANCE)


@pytest.mark.parametrize("data", [plain, padded, packed])
@pytest.mark.parametrize("model_type", ["llama", "gpt2"])
@pytest.mark.caching
def test_a_training_step_replays_on_new_batches_and_weights(model_type, data, gpu):
    step = Step(data, gpu, model_type)
    with launches() as ran:
        graph, results = capture(step)
    assert (ran["attention_backward"], ran["head_backward"]) == (4, 2)
    for _ in range(2):
        step.load(step.new_batch())
        step.model.lm_head.weight.data.mul_(0.8)
        graph.replay()
        assert_same(results, step(), TOLERANCE)


@pytest.mark.caching
def test_a_mixtures_training_step_replays_with_new_routes(gpu):
    step = Step(plain, gpu, "qwen3_moe", num_experts=8, num_experts_per_tok=2, moe_intermediate_size=32)
    with launches() as ran:
        graph, results = capture(step)
    assert ran["experts_half_backward"] == 4
    for _ in range(2):
        step.load(step.new_batch())
        step.model.model.layers[0].mlp.gate.weight.data.neg_()
        graph.replay()
        assert_same(results, step(), TOLERANCE)


@pytest.mark.parametrize("skip_logits", [False, None], ids=["asked_for", "read_in_the_graph"])
@pytest.mark.caching
@torch.no_grad()
def test_logits_built_during_the_capture_follow_each_replay(skip_logits, gpu):
    step = Step(plain, gpu)
    graph, logits = capture(lambda: step.model(**step.batch, skip_logits=skip_logits).logits.log_softmax(-1))
    for _ in range(2):
        step.load(step.new_batch())
        graph.replay()
        assert_same(logits, step.model(**step.batch).logits.log_softmax(-1), TOLERANCE)


@pytest.mark.caching
@torch.no_grad()
def test_logits_left_out_of_the_graph_cannot_be_read(device):
    step = Step(plain, device)
    if device.type == "cuda":
        graph, output = capture(lambda: step.model(**step.batch))
        graph.replay()
    else:
        with mock.patch("fusedlm._hf.head.logits._is_capturing", return_value=True):
            output = step.model(**step.batch)
    assert output.loss.isfinite()
    with pytest.raises(RuntimeError, match=r"CUDA graph.*skip_logits=False"):
        output.logits.argmax()


@pytest.mark.slow
@pytest.mark.caching
def test_torch_compiles_own_graphs(gpu):
    step = Step(plain, gpu)
    step.batch["use_cache"] = False
    torch.compiler.reset()
    compiled = torch.compile(step.model, fullgraph=True, mode="reduce-overhead")
    for _ in range(4):  # a warm-up, the capture, then replays
        step.load(step.new_batch())
        expected = step()
        step.model.zero_grad()
        with launches() as ran:
            loss = compiled(**step.batch).loss
            (loss * 64).backward()
        actual = {"loss": loss.detach(), **{name: weight.grad for name, weight in step.model.named_parameters()}}
        assert_same(actual, expected, TOLERANCE)
    assert not ran  # a replay launches nothing from the host

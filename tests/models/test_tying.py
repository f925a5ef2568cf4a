"""A tied embedding adds its gradient to the fused head's, and the sum is stock's."""

import copy

import pytest
import torch
import transformers
from parity import assert_as_accurate, assert_same, eager_twin, launches, step, stock_and_fused, to
from tiny import tiny
from zoo import build, padded, plain

import fusedlm

pytestmark = pytest.mark.usefixtures("remembered_probes")
KERNEL, TIED = "embedding_backward", "tied_embedding"


def tied(name="llama", **settings):
    return build(name, tie_word_embeddings=True, **settings)


def compare(stock, fused, batch, calls, **options):
    with launches() as ran:
        assert_same(step(fused, batch, **options), step(stock, batch, **options), floor=1e-6)
    assert ran[KERNEL] == calls


@pytest.mark.parametrize("name", ["llama", "gemma2", "gpt2"])
def test_the_gradient_is_stocks(name):
    batch = padded()
    stock, fused = stock_and_fused(tied(name, pad_token_id=batch["input_ids"][0, 5].item()))
    compare(stock, fused, batch, calls=1)
    assert TIED in fusedlm.report(fused).fused and "forward" not in vars(fused.get_input_embeddings())


@pytest.mark.parametrize("autocast", [None, torch.bfloat16], ids=["weights", "autocast"])
def test_sixteen_bits(autocast, device):
    model, batch = tied().bfloat16().float().to(device), padded()
    exact = step(eager_twin(model), batch)
    stock, fused = stock_and_fused(model if autocast else model.bfloat16())
    with launches() as ran:
        actual = step(fused, batch, autocast=autocast)
    assert_as_accurate(actual, step(stock, batch, autocast=autocast), exact, torch.bfloat16)
    assert ran[KERNEL] == 1


@pytest.mark.parametrize(("name", "auto", "lookups"), [("bert", "MaskedLM", 1), ("t5", "Seq2SeqLM", 2)])
def test_other_kinds_of_model(name, auto, lookups):
    compare(*stock_and_fused(tiny(name, getattr(transformers, f"AutoModelFor{auto}"))), plain(), lookups)


def test_losses_from_the_logits_and_from_the_hidden_states():
    (stock, fused), batch = stock_and_fused(tied()), plain() | {"output_hidden_states": True}
    compare(stock, fused, batch, 1, loss=lambda output: output.loss + output.logits.square().mean())
    compare(stock, fused, batch, 1, loss=lambda output: output.hidden_states[1].square().mean())


def test_a_second_backward_pass_and_accumulation(device):
    model, batch = fusedlm.patch_model(tied().to(device, torch.bfloat16)), to(device, plain())
    loss, weight = model(**batch).loss, model.lm_head.weight
    loss.backward(retain_graph=True)
    once = weight.grad.clone()
    loss.backward()
    model(**batch).loss.backward()
    assert_same(weight.grad.float(), 3 * once.float(), tolerance=2e-2)


def test_hooks_on_the_embedding_and_the_weight_see_what_they_do_in_stock():
    stock, fused = stock_and_fused(tied())
    for model in (stock, fused):
        model.get_input_embeddings().register_forward_hook(lambda module, ids, embeddings: embeddings.mul_(2))
        model.lm_head.weight.register_hook(lambda gradient: gradient.clamp(-0.01, 0.01))
        model.gradient_checkpointing_enable()
    compare(stock, fused, plain(), calls=1)


def test_what_is_left_to_torch():
    (stock, fused), batch = stock_and_fused(tied()), plain()
    compare(stock, fused, {"inputs_embeds": torch.randn(*batch["labels"].shape, 64), "labels": batch["labels"]}, 0)
    for model in (stock, fused):
        model.get_input_embeddings().scale_grad_by_freq = True
    compare(stock, fused, batch, calls=0)
    assert "scale_grad_by_freq" in str(fusedlm.report(fused).fallbacks[TIED])
    for model in (stock, fused):
        model.get_input_embeddings().scale_grad_by_freq = False
        model.lm_head.weight = copy.deepcopy(model.lm_head.weight)
    compare(stock, fused, batch, calls=0)
    assert TIED not in fusedlm.report(fusedlm.patch_model(fused)).fused


@pytest.mark.slow
def test_a_stack_that_is_compiled_on_its_own_is_compiled_once():
    (stock, fused), batch, graphs = stock_and_fused(tied(num_hidden_layers=1)), plain(), []
    fused.model.compile(backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True)
    for _ in range(3):
        compare(stock, fused, batch, calls=0)
    assert len(graphs) == 1


@pytest.mark.caching
def test_a_step_waits_for_nothing_and_can_be_captured(gpu):
    model, batch = fusedlm.patch_model(tied(use_cache=False).to(gpu, torch.bfloat16)), to(gpu, plain())
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        model(**batch).loss.backward()
    expected = model.lm_head.weight.grad
    model.zero_grad()
    with launches() as ran, torch.cuda.graph(graph, stream=stream):
        model(**batch).loss.backward()
    graph.replay()
    assert_same(model.lm_head.weight.grad.float(), expected.float(), tolerance=2e-2)
    assert ran[KERNEL] == 1

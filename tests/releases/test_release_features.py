"""The entry points and subpackages, which either work or say why not."""

import os
import runpy

import pytest
import torch
import torch.distributed as dist
import transformers
from parity import assert_same, eager_twin, launches, step
from ranks import Ranks
from reference import assert_every_kernel_ran, family, token_losses, with_documents_apart
from training import across_ranks, ddp, gradients
from zoo import build, packed, padded, plain

import fusedlm
from fusedlm import __main__, quantization, ulysses
from fusedlm import is_transformers_version_in_range as in_range
from fusedlm._compat import torch as _torch

pytestmark = pytest.mark.slow


def test_the_monkey_patch_and_the_auto_class(tmp_path):
    stock, batch = family("qwen2"), padded()
    stock.save_pretrained(tmp_path)
    expected = step(eager_twin(stock), batch)
    models = [fusedlm.AutoFusedForCausalLM.from_pretrained(tmp_path)]
    try:
        assert fusedlm.apply_monkey_patch(stock.config, verbose=False)
        for model in (*models, stock, transformers.AutoModelForCausalLM.from_pretrained(tmp_path)):
            with launches() as ran:
                assert_same(step(model, batch), expected)
            assert_every_kernel_ran(ran)
    finally:
        fusedlm.remove_monkey_patch()


def test_the_check_command(tmp_path, capsys):
    family("llama").save_pretrained(tmp_path)
    assert __main__.main(["check", str(tmp_path), "--device", "cpu", "--length", "16"]) == 0
    assert "OK" in capsys.readouterr().out


def test_a_torch_without_the_exchange_table_is_refused(monkeypatch):
    monkeypatch.delattr(torch.Tensor, "__dlpack_c_exchange_api__")
    with pytest.raises(ImportError, match=r"needs torch>=2\.10"):
        runpy.run_path(_torch.__file__)


def test_quantisation():
    model = build("bert", transformers.AutoModel).eval()
    if not in_range("5"):
        with pytest.raises(NotImplementedError, match="needs transformers 5"):
            quantization.add_qdq(model)
        return
    tokens = plain()["input_ids"]
    exact = model(tokens).last_hidden_state
    quantization.QATCalibrate(progress=False).calibrate(model, [{"input_ids": tokens}])
    with launches() as ran:
        error = torch.dist(model(tokens).last_hidden_state, exact) / exact.norm()
    assert ran["fake_quantize_forward"] and 1e-4 < error < 0.1


@pytest.fixture(scope="module")
def two(tmp_path_factory):
    """Under `.ci/releases` this process has one thread, so its forks can spare the imports."""
    can_fork = "FUSEDLM_TEST_RELEASE" in os.environ and torch.get_num_threads() == 1 and not torch.cuda.is_available()
    ranks = Ranks(2, tmp_path_factory, "fork" if can_fork else "forkserver")
    yield ranks
    ranks.stop()


def _training(name, data, settings):
    model, batch = family(name, **settings), data()
    stock = eager_twin(model)
    loss = stock(**with_documents_apart(stock, batch)).loss
    loss.backward()

    fusedlm.patch_model(model, ulysses_sp_size=2)
    if data is packed:
        model.gradient_checkpointing_enable({"use_reentrant": True})
    with launches() as ran:
        assert_same(across_ranks(model, ddp, [batch]), {"loss": loss.detach(), **gradients(stock)})
    exchanged = ran["attention_backward"] - ran["attention_half_backward"]  # a half's two parts count too
    assert (exchanged, ran["head_backward"]) == (2, 1)


@pytest.mark.parametrize("data", [plain, padded, packed])
@pytest.mark.parametrize("name", ["llama", "qwen2", "mistral"])
def test_sequence_parallel_training(two, name, data):
    two.run(_training, name, data, {})


def test_sequence_parallel_rope_that_scales_with_the_longest_position(two):
    scaled = {"rope_scaling": {"rope_type": "dynamic", "factor": 4.0}, "max_position_embeddings": 17}
    two.run(_training, "llama", plain, scaled)


def _log_probs():
    model, tokens = family("qwen2"), plain(length=20)["input_ids"]
    expected = -token_losses(eager_twin(model)(tokens).logits, tokens)
    fusedlm.patch_model(model, ulysses_sp_size=2)
    block = model(tokens.chunk(2, 1)[dist.get_rank()], return_log_probs=True).log_probs
    assert_same(ulysses.gather_outputs_and_unpad(block, 1)[:, :-1], expected)
    with pytest.raises(ValueError, match="a sequence-parallel model cannot"):
        model.generate(tokens, max_new_tokens=1, use_cache=False)


def test_sequence_parallel_log_probs(two):
    two.run(_log_probs)


@pytest.mark.skipif(in_range("4.48"), reason="eager attention is fused")
def test_sequence_parallelism_says_how_to_load_the_model():
    model = build("llama", attn_implementation="eager")
    with pytest.raises(ValueError, match='attn_implementation="sdpa"'):
        fusedlm.patch_model(model, ulysses_sp_size=2)

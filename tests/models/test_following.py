"""A change that is made after patching takes effect, as it does in the stock model. So do copies of any kind."""

import copy
import functools
import pickle
import subprocess
import sys
import threading

import pytest
import torch
import torch.nn.functional as F
import transformers
import zoo
from parity import assert_same, fused_layers, launches, step
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from transformers.loss import loss_utils
from transformers.models.llama import modeling_llama as llama
from zoo import build

import fusedlm


@functools.cache
def plain(*shape):
    return zoo.plain(*shape)


def batch():
    data, mask = plain(3, 16), (torch.arange(16) < torch.tensor([[16], [5], [9]])).long()
    return data | {"attention_mask": mask, "labels": data["labels"].where(mask > 0, -100)}


def twins(name="llama", **settings):
    stock = build(name, **settings)
    return stock, fusedlm.patch_model(copy.deepcopy(stock))


def results(model):
    tokens = model.generate(
        plain(2, 5)["input_ids"], max_new_tokens=4, output_scores=True, return_dict_in_generate=True
    )
    return step(model, batch()) | {"scores": torch.stack(tokens.scores).clamp(min=-1e4)}


def scaled(function, factor=0.5):
    def replacement(*args, **kwargs):
        result = function(*args, **kwargs)
        return (factor * result[0], *result[1:]) if isinstance(result, tuple) else factor * result

    return replacement


@pytest.mark.parametrize("when", ["before", "after"])
@pytest.mark.parametrize(
    ("owner", "name"),
    [
        *((kind, "forward") for kind in (llama.LlamaAttention, llama.LlamaMLP, llama.LlamaRMSNorm)),
        *((kind, "forward") for kind in (llama.LlamaDecoderLayer, llama.LlamaRotaryEmbedding, nn.Linear, nn.Embedding)),
        *((llama, name) for name in ("apply_rotary_pos_emb", "rotate_half", "repeat_kv", "eager_attention_forward")),
        *((F, name) for name in ("silu", "linear", "softmax", "embedding", "cross_entropy")),
        (llama.LlamaMLP, "__call__"),
        (torch, "rsqrt"),
        (torch.Tensor, "pow"),
        (loss_utils, "fixed_cross_entropy"),
    ],
    ids=lambda value: getattr(value, "__name__", value).rpartition(".")[2],
)
def test_code_that_is_replaced(owner, name, when, monkeypatch):
    stock, fused = twins(attn_implementation="eager")
    original = results(fused)
    with monkeypatch.context() as patch:
        patch.setattr(owner, name, scaled(getattr(owner, name)))
        changed = results(fused if when == "after" else fusedlm.patch_model(copy.deepcopy(stock)))
        assert_same(changed, results(stock))
    assert not torch.allclose(changed["loss"], original["loss"], rtol=1e-6, atol=0)
    with launches() as ran:
        assert_same(step(fused, batch())["loss"], original["loss"])
    assert fused_layers(ran) == 2


def test_a_stack_whose_forward_is_replaced(monkeypatch):
    (stock, fused), forward = twins(), llama.LlamaModel.forward
    results(fused)

    def shifted(*args, **kwargs):
        output = forward(*args, **kwargs)
        output.last_hidden_state = output.last_hidden_state + output.last_hidden_state.mean(1, keepdim=True)
        return output

    monkeypatch.setattr(llama.LlamaModel, "forward", shifted)
    assert_same(results(fused), results(stock))
    assert fused(**batch(), skip_logits=True).logits is None


def test_code_that_a_hook_replaces_between_two_layers(monkeypatch):
    losses = []
    for model in twins():
        with monkeypatch.context() as patch:
            model.model.layers[0].mlp.register_forward_hook(lambda *_, p=patch: p.setattr(F, "silu", torch.tanh))
            losses.append(model(**plain()).loss)
    assert_same(*losses)


def test_a_forward_that_mixes_tokens_after_the_stack():
    class Pooling(transformers.LlamaForCausalLM):
        def forward(self, input_ids, attention_mask, labels):
            hidden = self.model(input_ids, attention_mask)[0]
            logits = self.lm_head(hidden + hidden.mean(1, keepdim=True))
            loss = self.loss_function(logits, labels, self.config.vocab_size)
            return transformers.modeling_outputs.CausalLMOutput(loss, logits)

    stock = Pooling(build("llama").config)
    fused = fusedlm.patch_model(copy.deepcopy(stock))
    for _ in range(2):
        assert_same(step(fused, batch()), step(stock, batch()))


@pytest.mark.parametrize(
    ("name", "path", "setting", "value"),
    [
        ("olmo", "", "config.clip_qkv", 0.3),
        ("llama", "model.layers.1.self_attn", "scaling", 1.0),
        ("llama", "model.layers.0.input_layernorm", "variance_epsilon", 0.5),
        ("llama", "model.norm", "variance_epsilon", 0.5),
        ("llama", "model.layers.0.mlp", "act_fn", nn.Tanh()),
        ("llama", "model.layers.0", "mlp", nn.Tanh()),
        ("llama", "model.rotary_emb", "attention_scaling", 0.5),
        ("llama", "", "loss_type", "ForMaskedLM"),
        ("gpt2", "transformer.h.1.mlp", "act", nn.ReLU()),
        ("gemma2", "", "config.final_logit_softcapping", 0.5),
    ],
)
def test_a_setting_or_a_child_that_is_changed(name, path, setting, value):
    stock, fused = twins(name, attn_implementation="eager")
    original = results(fused)
    for model in (stock, fused):
        owner = model.get_submodule(path)
        setattr(owner.config if "." in setting else owner, setting.rpartition(".")[2], value)
    assert_same(changed := results(fused), results(stock))
    assert not torch.allclose(changed["loss"], original["loss"], rtol=1e-6, atol=0)


class DetachedNorm(llama.LlamaRMSNorm):
    def forward(self, x):
        return self.weight * x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + self.variance_epsilon).detach()


class NormForTraining(llama.LlamaRMSNorm):
    def forward(self, x):
        return super().forward(x) * (1 if self.training else 0.5)


class CountingNorm(llama.LlamaRMSNorm):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return super().forward(x) * (1 if self.calls < 3 else 0.5)


class NormForLongRows(llama.LlamaRMSNorm):
    def forward(self, x):
        return super().forward(x) * (0.5 if x.size(1) > 16 else 1)


class DetachedGate(llama.LlamaMLP):
    def forward(self, x):
        return self.down_proj(self.act_fn(self.gate_proj(x)).detach() * self.up_proj(x))


class DetachedResidual(llama.LlamaDecoderLayer):
    def forward(self, hidden_states, attention_mask=None, position_embeddings=None, **kwargs):
        normed = self.input_layernorm(hidden_states)
        attended, _ = self.self_attn(normed, position_embeddings, attention_mask, **kwargs)
        x = hidden_states.detach() + attended
        return x + self.mlp(self.post_attention_layernorm(x))


@pytest.mark.parametrize(
    "kind", [DetachedNorm, NormForTraining, CountingNorm, NormForLongRows, DetachedGate, DetachedResidual]
)
def test_a_module_with_the_usual_first_value(kind):
    stock = build("llama")
    for module in stock.modules():
        if type(module) is kind.__base__:
            module.__class__ = kind
    fused = fusedlm.patch_model(copy.deepcopy(stock))
    for training in (True, False, True):
        assert_same(step(fused.train(training), plain()), step(stock.train(training), plain()))


def test_a_clamp_beyond_the_probes_inputs_is_not_taken_for_a_norm():
    class Clamping(llama.LlamaRMSNorm):
        def forward(self, x):
            return super().forward(x).clamp(max=1e6)

    with pytest.raises(NotImplementedError, match="uses `clamp`"):
        fusedlm.patch_model(Clamping(8))


def make_bidirectional(model):
    for layer in model.model.layers:
        layer.self_attn.is_causal = False


def mask_only_if_there_is_none(model):
    def hook(module, args, kwargs):
        if kwargs["attention_mask"] is None:
            kwargs["attention_mask"] = torch.eye(19, dtype=torch.bool)[None, None]

    model.model.layers[0].self_attn.register_forward_pre_hook(hook, with_kwargs=True)


@pytest.mark.parametrize("change", [make_bidirectional, mask_only_if_there_is_none])
@pytest.mark.parametrize("mask", [None, torch.ones(2, 19)], ids=["no_mask", "ones"])
def test_code_that_expects_no_mask_when_nothing_is_hidden(change, mask):
    (stock, fused), data = twins(attn_implementation="sdpa"), plain(2, 19) | {"attention_mask": mask}
    original = step(stock, data)["output"]
    change(stock), change(fused)
    expected = step(stock, data)
    assert not torch.allclose(expected["output"], original)
    for model in (fused, fusedlm.patch_model(stock)):
        assert_same(step(model, data), expected)


def test_a_dispatch_mode_that_changes_a_result():
    class Halving(TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
            result = operation(*args, **kwargs or {})
            return result / 2 if operation is torch.ops.aten.rsqrt.default else result

    pair = twins()
    with Halving():
        found = [model(**plain()).loss for model in pair]
    assert_same(*found)


def by_dict(module):
    twin = object.__new__(type(module))
    twin.__dict__.update(module.__dict__)
    return twin


@pytest.mark.parametrize("shallow", [copy.copy, by_dict])
def test_a_shallow_copy_runs_its_own_modules(shallow):
    found = []
    for model in twins():
        twin, stack = shallow(model), shallow(model.model)
        stack._modules = stack._modules | {"layers": model.model.layers[:1]}
        twin._modules = twin._modules | {"model": stack}
        found.append(step(twin, batch()) | {"original": model(**batch()).loss.detach()})
    assert_same(*found)


@pytest.mark.parametrize("method", ["forward", "generate"])
def test_a_method_outlives_the_name_of_its_model(method):
    ids = plain(2, 5)["input_ids"]
    calls = [getattr(copy.deepcopy(model), method) for model in twins()]
    assert_same(*(call(ids).logits if method == "forward" else call(ids, max_new_tokens=3) for call in calls))


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_made_during_another_threads_step(clone):
    (stock, fused), copies = twins(tie_word_embeddings=True), []

    def copy_now(*_):
        hook.remove()
        thread = threading.Thread(target=lambda: copies.append(clone(fused)))
        thread.start()
        thread.join()

    hook = fused.model.layers[0].register_forward_hook(copy_now)
    fused(**plain())
    fused.lm_head.weight.data.zero_()
    assert_same(copies[0](plain()["input_ids"]).logits, stock(plain()["input_ids"]).logits)
    assert_same(step(copies[0], batch()), step(stock, batch()))


@pytest.mark.parametrize(
    ("name", "adapter"),
    [
        ("gpt2", lambda peft: peft.LoraConfig(target_modules=[], target_parameters=["attn.c_proj.weight"])),
        ("llama", lambda peft: peft.LilyConfig(r=4, target_modules=["up_proj"])),
    ],
    ids=["on_a_parameter", "averaging"],
)
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_an_adapter_that_is_not_plain_lora(name, adapter):
    peft = pytest.importorskip("peft")
    if not hasattr(peft, "LilyConfig"):
        pytest.skip("this PEFT lacks them")
    stock = peft.get_peft_model(build(name), adapter(peft)).eval()
    for weight in stock.parameters():
        weight.data += weight.requires_grad * 0.1 * torch.randn_like(weight)
    assert_same(step(fusedlm.patch_model(copy.deepcopy(stock)), batch()), step(stock, batch()))


def test_a_hook_reads_eager_attentions_weights():
    found = []
    for model in twins(attn_implementation="eager"):
        model.model.layers[1].self_attn.register_forward_hook(lambda _, __, output: found.append(output[1].detach()))
        model(**plain())
    assert_same(*found)


def test_nothing_is_printed_at_exit():
    program = (
        "import fusedlm, transformers\n"
        "config = transformers.GPT2Config(n_layer=1, n_embd=16, n_head=2)\n"
        "transformers.utils.kept = model = fusedlm.AutoFusedForCausalLM.from_config(config)\n"
        "generate, forward = model.generate, model.forward\n"
    )
    assert not subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stderr

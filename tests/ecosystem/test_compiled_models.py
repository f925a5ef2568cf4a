"""A whole patched model under torch.compile."""

import copy

import pytest
import torch
import torch.nn.functional as F
import transformers
from functorch.compile import make_boxed_func
from images import labelled, vision_model
from parity import assert_as_accurate, assert_same, eager_twin, fused_layers, launches, step, stock_and_fused, to
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.testing import CompileCounter
from transformers.modeling_outputs import CausalLMOutput
from zoo import SMALL, SOFTCAPPED, VOCAB, build, packed, padded, plain, randomise

import fusedlm

slow = pytest.mark.slow


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def one_layer(model_type="llama", **settings):
    return build(model_type, **{"n_layer" if model_type == "gpt2" else "num_hidden_layers": 1}, **settings)


def train(model, batch, autocast=None):
    """The output, and the loss with every gradient."""
    model.zero_grad()
    device = next(model.parameters()).device
    with torch.autocast(device.type, autocast, enabled=autocast is not None):
        output = model(**to(device, batch))
    output[0].backward()
    gradients = {name: weight.grad for name, weight in model.named_parameters() if weight.grad is not None}
    return output, {"loss": output[0].detach(), **gradients}


def assert_trains_alike(fused, stock, batch, fused_head=True):
    with launches() as ran:
        output, actual = train(fused, batch)
    assert_same(actual, train(stock, batch)[1])
    assert ran["head_backward"] == fused_head
    return output


@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        ("gemma2", SOFTCAPPED),
        pytest.param("granite", {"logits_scaling": 3.0}, marks=slow),
        pytest.param("phi", {}, marks=slow),
        pytest.param("gpt2", {}, marks=slow),
    ],
    ids=["softcap", "scale", "bias", "tied"],
)
def test_training_uses_the_fused_head_and_returns_no_logits(model_type, settings):
    stock, fused = stock_and_fused(one_layer(model_type, use_cache=False, **settings))
    head = fused.lm_head
    fused.compile(fullgraph=True, backend="eager")
    output = assert_trains_alike(fused, stock, {**plain(), "num_items_in_batch": torch.tensor(7)})
    assert output.logits is None and "logits" not in output
    assert fused.lm_head is head


@slow
@pytest.mark.parametrize(
    ("training", "options", "has_logits"),
    [
        (True, {"skip_logits": False}, True),
        (True, {"return_dict": False}, False),
        (False, {}, True),
        (False, {"skip_logits": True}, False),
    ],
    ids=["asked_for", "tuple", "eval", "eval_skipped"],
)
def test_when_there_are_logits(training, options, has_logits):
    stock, fused = stock_and_fused(one_layer(use_cache=False).train(training))
    fused.compile(fullgraph=True, backend="eager")
    batch = plain()
    output = assert_trains_alike(fused, stock, batch | options, fused_head=not has_logits)
    logits = output[1] if isinstance(output, tuple) else output.logits
    if has_logits:
        assert_same(logits, stock(**batch).logits)
    else:
        assert logits is None


@slow
def test_log_probs_without_logits():
    fused, batch = fusedlm.patch_model(one_layer(use_cache=False)), plain()
    options = {"return_log_probs": True, "temperature": 0.7, "skip_logits": True}
    with launches() as ran:
        output = torch.compile(fused, fullgraph=True, backend="eager")(**batch, **options)
    assert ran["head_forward"] == 1 and output.logits is None
    assert_same(output.log_probs, fused(**batch, **options).log_probs)


def mask_a_token(logits):
    logits[..., 0] = -50.0
    return logits


TRANSFORMS = {
    "scale_and_cap": (lambda logits: 3 * (logits.float() * 0.2).tanh() / 2, True),
    "two_caps": (lambda logits: torch.tanh(logits.tanh()), False),
    "arithmetic": (lambda logits: 1 - logits * -1 + torch.ones(VOCAB) * logits + logits, False),
    "function": (lambda logits: F.log_softmax(torch.cat([logits, logits], -1)[..., :VOCAB], dim=-1), False),
    "in_place": (lambda logits: (logits.mul_(2), logits / 3)[1], False),
    "assigned": (mask_a_token, False),
}


def without_layers(before=lambda: None, after=lambda logits: logits):
    """A stock and a fused model that take little time to compile, with code of their own round the head."""

    class Custom(transformers.LlamaForCausalLM):
        def forward(self, input_ids, labels):
            hidden = self.model.embed_tokens(input_ids).to(self.lm_head.weight.dtype)
            before()
            logits = after(self.lm_head(hidden))
            return CausalLMOutput(self.loss_function(logits, labels, VOCAB), logits)

    stock = randomise(Custom(transformers.LlamaConfig(**SMALL)))
    return stock, fusedlm.patch_model(copy.deepcopy(stock))


@pytest.mark.parametrize("name", TRANSFORMS)
def test_whatever_a_forward_does_to_its_logits_reaches_the_loss(name):
    transform, fusable = TRANSFORMS[name]
    (stock, fused), batch = without_layers(after=transform), plain()
    fused.compile(fullgraph=True, backend="eager")
    output = assert_trains_alike(fused, stock, batch, fused_head=fusable)
    if not fusable:
        assert_same(output.logits, stock(**batch).logits)


@slow
def test_a_graph_break_keeps_the_fused_head():
    stock, fused = without_layers(before=torch._dynamo.graph_break, after=lambda logits: logits / 2)
    head = fused.lm_head
    fused.compile(backend="eager")
    for _ in range(2):
        assert_trains_alike(fused, stock, plain())
    assert fused.lm_head is head and "forward" not in vars(head)


@slow
def test_checkpointing_that_breaks_the_graph_warns_of_nothing_of_ours(recwarn):
    stock, fused = stock_and_fused(one_layer())
    fused.gradient_checkpointing_enable()
    fused.compile(backend="eager")
    assert_trains_alike(fused, stock, padded())
    assert not [warning for warning in recwarn if "_make_wrapper_subclass" in str(warning.message)]


@slow
def test_a_graph_break_inside_each_layers_attention():
    stock, fused = stock_and_fused(build("bert", transformers.AutoModel).eval(), fuse_layers=False)
    for layer in fused.encoder.layer:
        layer.attention.self.key.register_forward_hook(torch.compiler.disable(lambda *_: None))
    tokens = plain()["input_ids"]
    with torch.no_grad(), launches() as ran:
        assert_same(torch.compile(fused, backend="eager")(tokens)[0], stock(tokens)[0])
    assert ran["attention_forward"] == 2


@slow
def test_an_encoder_that_is_given_no_mask_keeps_fused_attention():
    stock, fused = stock_and_fused(build("bert", transformers.AutoModel).eval(), fuse_layers=False)
    tokens = plain()["input_ids"]
    with torch.no_grad(), launches() as ran:
        assert_same(torch.compile(fused, backend="eager", fullgraph=True)(tokens)[0], stock(tokens)[0])
    assert ran["attention_forward"] == 2


@slow
def test_a_hook_on_an_activation_runs():
    stock, fused = stock_and_fused(one_layer(use_cache=False))
    for model in (stock, fused):
        model.model.layers[0].mlp.act_fn.register_forward_hook(lambda module, args, output: output.sin())
    fused.compile(fullgraph=True, backend="eager")
    assert_trains_alike(fused, stock, plain())


def test_a_hook_on_all_modules_sees_the_head():
    stock, fused = stock_and_fused(one_layer(use_cache=False))
    fused.forward = torch.compile(fused.forward, fullgraph=True, backend="eager")

    def double(module, args, output):
        return 2 * output if getattr(module, "out_features", None) == VOCAB else None

    with torch.nn.modules.module.register_module_forward_hook(double):
        assert_trains_alike(fused, stock, plain(), fused_head=False)


def test_a_hook_on_the_head_runs():
    stock, fused = without_layers()
    for model in (stock, fused):
        model.lm_head.register_forward_hook(lambda module, args, logits: logits.sin())
    fused.compile(fullgraph=True, backend="eager")
    assert_trains_alike(fused, stock, plain(), fused_head=False)


@slow
@pytest.mark.parametrize(
    "adapter",
    [{"target_modules": ["lm_head"]}, {"target_modules": ["q_proj"], "modules_to_save": ["lm_head"]}],
    ids=["on_the_head", "saved_head"],
)
def test_lora(adapter):
    peft = pytest.importorskip("peft")
    stock, fused = stock_and_fused(peft.get_peft_model(one_layer(), peft.LoraConfig(r=4, **adapter)).train())
    for model in (stock, fused):
        torch.manual_seed(1)
        randomise(model)
    fused.compile(fullgraph=True, backend="eager")
    assert_trains_alike(fused, stock, plain(), fused_head="modules_to_save" in adapter)


def cut(batch, length):
    return {name: value[:, :length].clone() if torch.is_tensor(value) else value for name, value in batch.items()}


@slow
@pytest.mark.parametrize("data", [plain, padded, packed])
def test_new_lengths_do_not_recompile(data, device):
    """Through Inductor on a GPU. On a CPU it would spend minutes on C++."""
    autocast = torch.bfloat16 if device.type == "cuda" else None
    stock, fused = stock_and_fused(one_layer(use_cache=False).to(device))
    fused.compile(fullgraph=True, dynamic=True, backend="inductor" if device.type == "cuda" else "aot_eager")
    for length in (17, 19, 13):
        batch = cut(data(), length)
        with torch.compiler.set_stance("default" if length == 17 else "fail_on_recompile"), launches() as ran:
            _, actual = train(fused, batch, autocast)
        assert (ran["head_backward"], ran["norm_backward"], ran["attention_backward"]) == (1, 3, 1)
        exact = train(stock, batch)[1]
        if autocast:
            assert_as_accurate(actual, train(stock, batch, autocast)[1], exact, autocast)
        else:
            assert_same(actual, exact)


@pytest.mark.parametrize(
    ("model_type", "data", "checkpointing"),
    [
        ("llama", padded, False),
        pytest.param("gpt2", packed, True, marks=slow),
        pytest.param("bert", padded, False, marks=slow),
    ],
)
def test_attention_stays_fused_with_a_mask(model_type, data, checkpointing):
    auto = transformers.AutoModelForMaskedLM if model_type == "bert" else transformers.AutoModelForCausalLM
    (stock, fused), batch = stock_and_fused(one_layer(model_type, auto=auto, use_cache=False).eval()), data()
    if checkpointing:
        fused.train().gradient_checkpointing_enable()
    fused.compile(fullgraph=True, backend="eager")
    with launches() as ran:
        assert_same(train(fused, batch)[1], train(stock, batch)[1])
    assert ran["attention_backward"] == 1


@slow
def test_a_graph_break_between_the_layers_keeps_attention_fused():
    """The stack's forward then runs eagerly, as Qwen3-VL's does with images."""
    (stock, fused), batch = stock_and_fused(one_layer(use_cache=False)), padded()
    fused.model.layers[0].register_forward_hook(torch.compiler.disable(lambda *_: None))
    fused.compile(backend="eager")
    with launches() as ran:
        assert_same(train(fused, batch)[1], train(stock, batch)[1])
    assert ran["attention_half_backward"] == 1


@slow
@pytest.mark.parametrize("fullgraph", [False, True])
def test_an_images_mask_is_made_outside_the_graph_if_that_may_break(fullgraph):
    stock, fused = stock_and_fused(vision_model("gemma3"))
    fused.compile(backend="eager", fullgraph=fullgraph)
    for left in (False, True):
        batch = {name: x for name, x in labelled(stock, left=left).items() if name != "pixel_values"}
        with launches() as ran:
            assert_same(train(fused, batch)[1], train(stock, batch)[1], floor=1e-6)
        assert ran["attention_half_backward"] == (0 if fullgraph else 2)


@slow
def test_an_encoder_returns_its_hidden_states():
    stock, fused = stock_and_fused(one_layer("bert", auto=transformers.AutoModelForMaskedLM).eval())
    batch = {**padded(), "output_hidden_states": True}
    actual = torch.compile(fused, backend="eager")(**batch).hidden_states
    assert_same(torch.stack(actual), torch.stack(stock(**batch).hidden_states))


@slow
def test_the_compiler_drops_the_mask_that_attention_does_not_read():
    def backend(graph, inputs):
        shapes.extend(getattr(node.meta.get("val"), "shape", ())[-2:] for node in graph.graph.nodes)
        return make_boxed_func(graph)

    shapes, fused = [], fusedlm.patch_model(one_layer(use_cache=False))
    fused.compile(fullgraph=True, backend=aot_autograd(fw_compiler=backend))
    train(fused, padded())
    assert (19, 64) in shapes and (19, 19) not in shapes


@slow
@pytest.mark.parametrize("graphs", [1, 2])
def test_a_mask_edited_in_place_takes_effect(graphs):
    def hide_the_second_key(layer, args, kwargs):
        kwargs["attention_mask"][..., 1] = torch.finfo(torch.float32).min
        if graphs == 2:
            torch._dynamo.graph_break()

    (stock, fused), batch = stock_and_fused(eager_twin(one_layer(use_cache=False))), padded()
    for model in (stock, fused):
        model.model.layers[0].register_forward_pre_hook(hide_the_second_key, with_kwargs=True)
    fused.compile(fullgraph=graphs == 1, backend="eager")
    assert_trains_alike(fused, stock, batch)


def test_compiled_layers():
    stock, fused = stock_and_fused(one_layer())
    fused.model.layers[0].compile(backend="eager")
    for batch in (padded(), packed()):
        with launches() as ran:
            assert_same(step(fused, batch), step(stock, batch))
        assert (ran["norm_backward"], ran["head_backward"], ran["attention_backward"]) == (3, 1, 1)


@slow
def test_compiled_layers_share_a_graph():
    stock, fused = stock_and_fused(build("llama", num_hidden_layers=3, use_cache=False))
    counter, batch = CompileCounter(), plain()
    for layer in fused.model.layers:
        layer.compile(backend=counter, fullgraph=True)
    with launches() as ran:
        assert_same(step(fused, batch), step(stock, batch))
    assert (counter.frame_count, fused_layers(ran)) == (1, 3)


@slow
@pytest.mark.parametrize("make_batch", [plain, padded])
def test_compiled_autograd_after_an_eager_forward_pass(make_batch):
    (stock, fused), batch = stock_and_fused(one_layer("qwen3")), make_batch()
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager")), launches() as ran:
        actual = step(fused, batch)
    assert_same(actual, step(stock, batch))
    assert fused_layers(ran) == 1


def test_torch_export_keeps_the_logits():
    stock, fused = stock_and_fused(one_layer(use_cache=False))
    program, batch = torch.export.export(fused, (), plain()).module(), plain()
    with launches() as ran:
        actual, expected = program(**batch), stock(**batch)
    assert_same(dict(actual), dict(expected))
    assert ran["norm_forward"] == 3


@pytest.mark.filterwarnings("error:Dynamo does not know how to trace")
def test_a_compiled_function_can_read_the_logits():
    (stock, fused), batch = stock_and_fused(build("llama")), plain()
    read = torch.compile(lambda logits: logits.logsumexp(-1).mean(), backend="eager")
    assert_same(*(step(model, batch, lambda output: read(output.logits)) for model in (fused, stock)))

"""The fused head and loss, and the logits that are built only when they are read."""

import copy
import io
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers
from parity import assert_same, launches, step, stock_and_fused, to
from templates import patched, stock_and_patched
from transformers.modeling_outputs import CausalLMOutput
from zoo import SMALL, SOFTCAPPED, VOCAB, ZOO, build, padded, plain, randomise

import fusedlm

pytestmark = pytest.mark.usefixtures("remembered_probes")
HEAD = "fused_linear_cross_entropy"


@pytest.fixture
def models(device):
    return stock_and_patched("llama", device)


@pytest.mark.parametrize("training", [True, False], ids=["train", "eval"])
@pytest.mark.parametrize(("model_type", "settings"), [("llama", {}), ("gemma2", SOFTCAPPED)], ids=["llama", "gemma2"])
def test_logits_are_built_only_when_read(model_type, settings, training, device):
    model = patched(model_type, **settings).to(device, torch.bfloat16).train(training)
    with torch.set_grad_enabled(training):
        logits = model(**to(device, plain())).logits.float()  # as accelerate does
    assert (logits.shape, logits.dtype, logits.device.type) == ((2, 19, VOCAB), torch.float32, device.type)
    assert logits.recipe.value is None
    assert logits.isfinite().all()
    assert logits.recipe.value is not None


class Squared(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x

    @staticmethod
    def backward(ctx, gradient):
        return 2 * gradient * ctx.saved_tensors[0]


def divide_a_slice_in_place(output):
    output.logits[:, :-1].div_(0.7)
    return output.logits.logsumexp(-1).mean()


USES = {
    "beside_the_loss": lambda output: output.loss + output.logits.logsumexp(-1).square().mean(),
    "instead_of_the_loss": lambda output: F.log_softmax(output.logits / 2, -1)[..., 5].mean(),
    "in_a_custom_function": lambda output: Squared.apply(output.logits).mean(),
    "changed_in_place": divide_a_slice_in_place,
    "overwritten": lambda output: output.logits.index_fill_(-1, output.logits.argmax(-1)[0, :1], -3.0).square().mean(),
    "loss_scaled_in_place": lambda output: output.loss.mul_(3),
}


@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize(("model_type", "settings"), [("phi", {}), ("gemma2", SOFTCAPPED)], ids=["bias", "softcap"])
def test_logits_are_differentiable(model_type, settings, use, device):
    stock, fused = stock_and_patched(model_type, device, **settings)
    batch = plain()
    assert_same(step(fused, batch, USES[use]), step(stock, batch, USES[use]))


def saved_and_loaded(tensor):
    buffer = io.BytesIO()
    torch.save(tensor, buffer)
    buffer.seek(0)
    return torch.load(buffer)


@pytest.mark.parametrize(
    "export",
    [
        lambda logits: torch.from_numpy(logits.numpy()),
        lambda logits: torch.from_numpy(np.asarray(logits)),
        lambda logits: torch.tensor(logits.tolist()),
        lambda logits: torch.from_numpy(np.from_dlpack(logits)),
        lambda logits: torch.cat([logits, logits])[2:],
        copy.deepcopy,
        saved_and_loaded,
    ],
    ids=["numpy", "asarray", "tolist", "dlpack", "cat", "deepcopy", "save"],
)
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_logits_leave_as_ordinary_data(export, mode):
    stock, fused = (model.eval() for model in stock_and_patched("llama"))
    batch = plain()
    with mode():
        actual, expected = fused(**batch), stock(**batch)
        exported = export(actual.logits)
    assert type(exported) is torch.Tensor
    assert_same(exported, expected.logits)
    assert_same(actual.loss, expected.loss)
    assert repr(actual.logits).startswith("tensor([[[")


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model.lm_head.weight.detach().mul_(2),
        lambda model: model.lm_head.weight.data[7, 5:6].add_(1e-7),
        lambda model: model.lm_head.weight.data.copy_(model.lm_head.weight.roll(2, 1)),
        lambda model: model.lm_head.weight.data[5].neg_(),
        lambda model: model.lm_head.weight.untyped_storage().resize_(0),  # as FSDP does
    ],
    ids=["alias", "one_value", "permuted", "data", "freed"],
)
def test_reading_logits_after_the_head_has_changed_is_an_error(change, device):
    model, batch = patched("llama").to(device), to(device, plain())
    late, forced = model(**batch), model(**batch, skip_logits=False)
    late.loss.backward()
    change(model)
    with pytest.raises(RuntimeError, match="skip_logits=False"):
        late.logits.argmax(-1)
    with pytest.raises(RuntimeError, match="skip_logits=False"):
        model.loss_function(late.logits, batch["labels"], VOCAB)
    assert type(forced.logits) is torch.Tensor


@pytest.mark.parametrize(
    "read", [lambda x: x.argmax(), lambda x: x[0], lambda x: x.detach()], ids=["all", "row", "alias"]
)
def test_logits_first_read_in_inference_mode_still_train(read, models):
    def loss(output):
        with torch.inference_mode():
            read(output.logits).sum()
        return output.logits[:, :-1].square().mean()

    (stock, fused), batch = models, plain()
    assert_same(step(fused, batch, loss), step(stock, batch, loss))


def test_native_code_is_never_handed_logits_without_memory():
    logits = patched("llama")(**plain()).logits
    with pytest.raises(RuntimeError, match="skip_logits=False"):
        torch.utils.dlpack.to_dlpack(logits)


def test_threads_that_share_a_model_do_not_disturb_each_other():
    stock, fused = stock_and_patched("llama")
    batches = [plain(), plain(), {"input_ids": plain()["input_ids"]}]
    barrier = threading.Barrier(len(batches), timeout=60)

    def meet(*_):
        barrier.wait()

    fused.model.register_forward_hook(meet)
    with launches() as ran, ThreadPoolExecutor(len(batches)) as pool:
        outputs = list(pool.map(lambda batch: fused(**batch), batches))
    for output, batch in zip(outputs[:2], batches, strict=False):
        assert_same(output.loss, stock(**batch).loss)
    assert type(outputs[2].logits) is torch.Tensor
    assert ran["head_forward"] == 2 and not fusedlm.report(fused).fallbacks
    assert "forward" not in vars(fused.lm_head)


def test_a_forward_that_bypasses_its_head_is_reported():
    class Custom(transformers.LlamaForCausalLM):
        def forward(self, input_ids, labels):
            logits = F.linear(self.model(input_ids).last_hidden_state, self.lm_head.weight)
            return CausalLMOutput(self.loss_function(logits, labels, VOCAB), logits)

    model = fusedlm.patch_model(Custom(transformers.LlamaConfig(**SMALL)))
    model(**plain())
    assert fusedlm.report(model).fallbacks == {HEAD: {"the forward pass does not call the head": 1}}


@pytest.mark.parametrize("return_log_probs", [False, True])
def test_labels_must_be_a_tensor(return_log_probs):
    tokens = plain()["input_ids"]
    with pytest.raises(TypeError, match="labels must be a tensor, not list"):
        patched("llama")(tokens, labels=tokens.tolist(), return_log_probs=return_log_probs)


def test_skip_logits_must_be_a_bool():
    with pytest.raises(TypeError, match="skip_logits must be True, False or None, not 'no'"):
        patched("llama")(**plain(), skip_logits="no")


def test_detached_logits_let_the_graph_go():
    model, hidden = patched("llama"), []
    model.model.layers[0].register_forward_hook(lambda layer, args, output: hidden.append(weakref.ref(output)))
    output = model(**plain())
    assert hidden[0]() is not None
    logits = output.logits.detach()
    del output
    assert hidden[0]() is None
    assert logits.isfinite().all()


@pytest.mark.parametrize(
    ("transform", "fusable"),
    [
        (lambda logits: 3 * torch.tanh(logits.float() * 0.2) / 2, True),
        (lambda logits: logits.tanh().tanh(), False),
        (lambda logits: logits * -1, False),
        (lambda logits: logits.mul_(2), False),
        (lambda logits: logits - logits.detach().tanh(), False),
    ],
    ids=["scale_and_cap", "two_caps", "negated", "in_place", "detached"],
)
def test_whatever_a_forward_does_to_its_logits_reaches_the_loss(transform, fusable):
    class Custom(transformers.LlamaForCausalLM):
        def forward(self, input_ids, labels):
            logits = transform(self.lm_head(self.model(input_ids).last_hidden_state))
            return CausalLMOutput(self.loss_function(logits, labels, VOCAB), logits)

    stock = randomise(Custom(transformers.LlamaConfig(**SMALL)))
    fused, batch = fusedlm.patch_model(copy.deepcopy(stock)), plain()
    with launches() as ran:
        assert_same(step(fused, batch), step(stock, batch))
    assert (ran["head_backward"], HEAD not in fusedlm.report(fused).fallbacks) == (fusable, fusable)


def test_skip_logits(models, device):
    stock, fused = models
    batch = to(device, plain())
    skipped = fused(**batch, skip_logits=True)
    assert skipped.logits is None
    assert_same(skipped.loss, stock(**batch).loss)
    with launches() as ran:
        assert_same(step(fused, {**batch, "skip_logits": False}), step(stock, batch))
    assert (ran["head_forward"], ran["cross_entropy_forward"]) == (0, 1)
    with pytest.raises(ValueError, match="needs labels"):
        fused(batch["input_ids"], skip_logits=True)


def shifted(batch):
    return {"shift_labels": batch["labels"].flip(-1)}


KEYWORDS = {
    "count_as_int": lambda batch: {"num_items_in_batch": 7},
    "count_as_tensor": lambda batch: {"num_items_in_batch": torch.tensor(7)},
    "shift_labels": shifted,
    "ignore_index": lambda batch: {"ignore_index": int(batch["labels"][0, 4])},
    "last_two_logits": lambda batch: {"logits_to_keep": 2, "labels": batch["labels"][:, -2:]},
    "chosen_logits": lambda batch: {"logits_to_keep": torch.tensor([3, 0, 9]), "labels": batch["labels"][:, :3]},
    "packing": lambda batch: {"cu_seq_lens_q": torch.tensor([0, 19, 38]), "max_length_q": 19},  # for flash attention
    "cache_position": lambda batch: {"cache_position": torch.arange(19)},
    "unknown": lambda batch: {"not_a_keyword": torch.ones(3)},
}


@pytest.mark.parametrize("training", [True, False], ids=["train", "eval"])
@pytest.mark.parametrize("keywords", KEYWORDS)
def test_loss_keywords(keywords, training, models):
    stock, fused = (model.train(training) for model in models)
    batch = plain()
    batch.update(KEYWORDS[keywords](batch))
    with launches() as ran:
        assert_same(step(fused, batch), step(stock, batch))
    assert ran["head_backward"] == 1


@pytest.mark.parametrize("training", [True, False], ids=["train", "eval"])
@pytest.mark.parametrize("keywords", ["count_as_int", "shift_labels", "last_two_logits", "chosen_logits"])
def test_the_balancing_loss_is_added_under_any_keywords(keywords, training):
    stock, fused = stock_and_fused(ZOO["mixtral_router_loss"].model().train(training))
    batch = plain()
    batch.update(KEYWORDS[keywords](batch))
    with launches() as ran:
        assert_same(step(fused, batch), step(stock, batch))
    assert ran["head_backward"] == 1


def test_two_backward_passes_leave_logits_and_incoming_gradients_alone(device):
    """Gemma 2 has a norm between each branch and the residual that shares its gradient."""
    batch, incoming = to(device, plain()), torch.randn(2, 19, 64, device=device)

    def twice(model):
        output, gradient = model(**batch, output_hidden_states=True), incoming.clone()
        for retain in (True, False):
            roots = 2 * output.loss + output.logits.square().mean(), output.hidden_states[1]
            torch.autograd.backward(roots, (None, gradient), retain_graph=retain)
        assert torch.equal(gradient, incoming)
        return {"logits": output.logits} | {name: weight.grad for name, weight in model.named_parameters()}

    stock, fused = stock_and_patched("gemma2", device, **SOFTCAPPED)
    assert_same(twice(fused), twice(stock))


def test_shift_labels_alone_give_no_loss_as_in_stock():
    stock, fused = stock_and_patched("llama")
    batch = plain()
    actual, expected = (model(batch["input_ids"], **shifted(batch)) for model in (fused, stock))
    assert actual.loss is expected.loss is None
    assert_same(actual.logits, expected.logits)


def test_labels_by_position_and_a_tuple_back():
    stock, fused = stock_and_patched("llama")
    tokens = plain()["input_ids"]
    with launches() as ran:
        actual, expected = (
            model(tokens, None, None, None, None, tokens, return_dict=False) for model in (fused, stock)
        )
    assert ran["head_forward"] == 1
    assert type(actual) is tuple and len(actual) == len(expected)
    assert_same(actual[0], expected[0])
    assert_same(actual[1], expected[1])


def test_a_label_outside_the_vocabulary_is_named():
    model, batch = patched("llama"), plain()
    batch["labels"][1, 4] = 5000
    with pytest.raises(IndexError, match="5000"):
        model(**batch)
    assert "forward" not in vars(model.lm_head)


@pytest.mark.parametrize("frozen", ["model", "lm_head"])
def test_frozen_parts_get_no_gradient_and_the_rest_trains(frozen, models):
    stock, fused = models
    for model in models:
        model.get_submodule(frozen).requires_grad_(False)
    batch = padded()
    assert_same(step(fused, batch), step(stock, batch))


def hold_the_weight_elsewhere(head):
    """As ZeRO-3 does: the weight is empty outside the head's own forward and backward."""
    full = head.weight.data

    def swap_in(*_):
        head.weight.data = full

    def swap_out(*_):
        head.weight.data = full.new_empty(0)

    head.register_forward_pre_hook(swap_in)
    head.register_forward_hook(swap_out)
    head.register_full_backward_pre_hook(swap_in)
    swap_out()


class DoubledLinear(torch.nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


def replace_forward(head):
    head.forward = lambda x: F.linear(x, head.weight).sin()


@pytest.mark.parametrize(
    ("alter", "reason"),
    [
        (lambda head: head.register_forward_hook(lambda module, args, logits: logits.sin()), "hooks"),
        (hold_the_weight_elsewhere, "hooks"),
        (replace_forward, "hooks"),
        (lambda head: setattr(head, "__class__", DoubledLinear), "not a plain Linear"),
    ],
    ids=["hook", "sharded", "forward", "subclass"],
)
def test_an_altered_head_is_called_and_only_the_loss_is_fused(alter, reason, models):
    stock, fused = models
    for model in models:
        alter(model.lm_head)
    batch = plain()
    with launches() as ran:
        assert_same(step(fused, batch), step(stock, batch))
    assert (ran["head_forward"], ran["cross_entropy_backward"]) == (0, 1)
    (why,) = fusedlm.report(fused).fallbacks[HEAD]
    assert reason in why


@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_parametrised_head_is_computed_once_a_step(compiled):
    class Growing(torch.nn.Module):
        """Keeps state, as spectral_norm does."""

        def __init__(self):
            super().__init__()
            self.register_buffer("readings", torch.zeros(()))

        def forward(self, weight):
            return weight * self.readings.add_(1).clone()

    stock, fused = stock_and_fused(build("llama", num_hidden_layers=1, use_cache=False))
    for model in (stock, fused):
        torch.nn.utils.parametrize.register_parametrization(model.lm_head, "weight", Growing())
    if compiled:
        fused.compile(fullgraph=True, backend="eager")
    batch = plain()
    with launches() as ran:
        losses = [model(**batch).loss for model in (fused, stock)]
    assert_same(*losses)
    assert ran["head_forward"] == 1


def test_a_resized_head_is_still_fused():
    fused = patched("llama")
    fused.resize_token_embeddings(VOCAB + 5, mean_resizing=False)
    stock, batch = stock_and_fused(copy.deepcopy(fused))[0], plain()
    with launches() as ran:
        assert_same(step(fused, batch), step(stock, batch))
    assert ran["head_backward"] == 1


def mean_square(logits, labels, **_):
    return logits.square().mean()


@pytest.mark.parametrize("set_first", [True, False], ids=["before_patching", "after_patching"])
def test_a_custom_loss_function_is_kept(set_first):
    model, batch = build("llama"), plain()
    if not set_first:
        fusedlm.patch_model(model)
    model.loss_function = mean_square
    if set_first:
        fusedlm.patch_model(model)
    output = model(**batch)
    assert output.loss == output.logits.square().mean()
    assert "custom loss function" in str(fusedlm.report(model))
    assert fusedlm.unpatch_model(model).loss_function is mean_square

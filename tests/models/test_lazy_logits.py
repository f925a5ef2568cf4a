"""Lazy logits and the returned KV cache give what stock tensors give, whatever is done with them."""

import copy
import gc
import io
import weakref

import pytest
import torch
from parity import assert_same, launches, to
from templates import patched
from torch.utils.checkpoint import checkpoint
from zoo import SOFTCAPPED, build, plain

import fusedlm
from fusedlm._hf.head.logits import LazyLogits

pytestmark = pytest.mark.usefixtures("remembered_probes")


def right_padded():
    batch = plain(4, 24)
    mask = (torch.arange(24) < torch.tensor([[24], [7], [13], [2]])).long()
    return batch | {"attention_mask": mask, "labels": batch["labels"].where(mask > 0, -100)}


def gradients(model):
    return {name: weight.grad for name, weight in model.named_parameters() if weight.grad is not None}


def compare(program, batch, name="llama", device="cpu", **settings):
    """Returns the patched model."""
    stock, fused = fusedlm.unpatch_model(patched(name, **settings)).to(device), patched(name, **settings).to(device)
    actual, expected = (program(model, to(device, batch)) for model in (fused, stock))
    assert_same(actual, expected)
    assert not fusedlm.report(fused).fallbacks.get("fused_linear_cross_entropy")
    return fused


def hooked(model, batch):
    output = model(**batch)
    output.logits.register_hook(lambda gradient: gradient * (torch.arange(gradient.size(-1)) % 3).to(gradient))
    loss = output.loss
    del output
    loss.backward()
    return gradients(model)


def hooked_at_their_node(model, batch):
    output = model(**batch)
    output.logits.grad_fn.register_prehook(lambda given: (2 * given[0],))
    output.loss.backward()
    return gradients(model)


def read_in_a_checkpoint(model, batch):
    checkpoint(lambda logits: logits.square().mean(), model(**batch).logits, use_reentrant=False).backward()
    return gradients(model)


def read_before_the_model_is_run_again(model, batch):
    loss = checkpoint(lambda: model(**batch).loss, use_reentrant=False)
    model(**batch).logits.sum()
    loss.backward()
    return gradients(model)


def after_the_embeddings_are_edited(model, batch):
    embeddings = model.model.embed_tokens(batch.pop("input_ids")).detach()
    logits = model(**batch, inputs_embeds=embeddings).logits
    embeddings.zero_()
    return logits.detach()


def of_evaluations_and_read_after_a_step(model, batch):
    with torch.no_grad():
        kept = [model(**batch).logits for _ in range(2)]
    model(**batch).loss.backward()
    torch.optim.SGD(model.parameters(), 1.0).step()
    return torch.cat(kept)


def distilled_behind_reentrant_checkpoints(model, batch):
    model.gradient_checkpointing_enable({"use_reentrant": True})
    return distilled(model, batch)


def retained(model, batch):
    output = model(**batch)
    output.logits.retain_grad()
    (3 * output.loss + output.logits.square().mean()).backward()
    return gradients(model) | {"logits": output.logits.grad}


def asked_for_their_gradient(model, batch):
    output = model(**batch)
    return torch.autograd.grad(output.loss, output.logits, allow_unused=True)[0]


def edited_and_then_hooked(model, batch):
    output = model(**batch)
    output.logits.register_hook(lambda gradient: 2 * gradient)
    output.logits.data.mul_(3)
    output.loss.backward()
    return gradients(model)


def given_other_data(model, batch):
    logits = model(**batch).logits
    logits.data = logits.data.clamp(-0.5, 0.5)
    logits.square().mean().backward()
    return gradients(model) | {"logits": logits.detach()}


def reshaped_in_place(model, batch):
    logits = model(**batch).logits
    logits.transpose_(0, 1).unsqueeze_(0)
    logits[0, 3].square().mean().backward()
    return gradients(model) | {"logits": logits.detach()}


def detached_in_place(model, batch):
    logits = model(**batch).logits.detach_()
    assert not logits.requires_grad
    return logits + 0


def saved(model, batch):
    torch.save(model(**batch).logits, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue())).detach()


def copied_before_an_edit(model, batch):
    logits = model(**batch).logits
    copies = {"clone": logits.clone(), "scaled": logits / 2}
    model.lm_head.weight.data.zero_()
    return {name: value.detach() + 0 for name, value in copies.items()}


def after_the_heads_input_is_edited(model, batch):
    with torch.inference_mode():
        output = model(**batch, output_hidden_states=True)
        output.hidden_states[-1].zero_()
        return output.logits + 0


def after_every_step(model, batch):
    optimizer, found = torch.optim.SGD(model.parameters(), 0.05, fused=True), {}
    for step in range(11):
        output = model(**batch)
        output.loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        found[str(step)] = (output.logits + 0).detach()
    return found


def detached_and_read_after_a_step(model, batch):
    for _ in range(9):
        output = model(**batch)
    kept = output.logits.detach()
    output.loss.backward()
    torch.optim.SGD(model.parameters(), 1.0).step()
    return kept + 0


def collected_over_several_steps(model, batch):
    optimizer, kept = torch.optim.SGD(model.parameters(), 0.01), []
    for call in range(6):
        output = model(**batch)
        output.loss.backward()
        kept.append(output.logits)
        if call % 2:
            optimizer.step()
    return torch.cat(kept).detach()


def distilled(model, batch):
    output = model(**batch)
    (output.loss + output.logits.log_softmax(-1)[..., ::2].mean()).backward()
    return gradients(model)


@pytest.mark.parametrize("data", [plain, right_padded])
@pytest.mark.parametrize(
    "program",
    [
        *(hooked, retained, asked_for_their_gradient, edited_and_then_hooked, given_other_data, reshaped_in_place),
        *(detached_in_place, saved, copied_before_an_edit, after_the_heads_input_is_edited, after_every_step),
        *(detached_and_read_after_a_step, distilled, hooked_at_their_node, read_in_a_checkpoint),
        *(read_before_the_model_is_run_again, after_the_embeddings_are_edited, of_evaluations_and_read_after_a_step),
        *(distilled_behind_reentrant_checkpoints, collected_over_several_steps),
    ],
)
def test_logits(program, data, device):
    compare(program, data(), device=device)


@pytest.mark.parametrize("program", [hooked, retained, distilled])
def test_logits_under_a_softcap(program):
    compare(program, right_padded(), "gemma2", **SOFTCAPPED | {"sliding_window": 24}, attn_implementation="eager")


def test_a_few_rows_outlive_a_step_too():
    compare(after_every_step, plain(1, 8))


def test_a_first_reading_after_the_second_step_names_the_switch():
    model, batch = patched("llama"), right_padded()
    for _ in range(2):
        output = model(**batch)
        output.loss.backward()
        torch.optim.SGD(model.parameters(), 1.0).step()
    with pytest.raises(RuntimeError, match="skip_logits=False"):
        output.logits.argmax(-1)


def test_another_tensor_cannot_take_their_memory():
    logits = patched("llama")(**plain()).logits
    other = torch.zeros(3)
    other.data = logits
    for read in (other.sum, lambda: torch.utils.dlpack.to_dlpack(logits)):
        with pytest.raises(RuntimeError, match="skip_logits=False"):
            read()


def test_a_caller_that_reads_nothing_pays_for_nothing():
    model, batch = patched("llama"), right_padded()
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for _ in range(10):
        with launches() as ran:
            output = model(**batch)
            output.loss.backward()
            optimizer.step()
    assert ran["mlp_half_forward"] == 2 and not ran["cross_entropy_forward"]
    assert not fusedlm.report(model).fallbacks


def test_a_caller_that_reads_the_padding_has_it_computed_once():
    model, batch = patched("llama"), right_padded()
    model(**batch).logits.sum()
    with launches() as ran:
        model(**batch).logits.sum()
    assert ran["mlp_half_forward"] == 2
    assert fusedlm.report(model).fallbacks == {"skip_padding": {"its logits have been read lately": 1}}


def test_a_nan_stays_in_its_own_row():
    def program(model, batch):
        embeddings = model.model.embed_tokens(batch.pop("input_ids")).detach()
        embeddings[1, 0] = torch.nan
        return model(**batch, inputs_embeds=embeddings).logits[[0, 2, 3]].detach()

    compare(program, right_padded())


def test_a_nan_stays_in_its_own_rows_log_probs():
    model, batch = patched("llama"), right_padded()
    embeddings = model.model.embed_tokens(batch.pop("input_ids")).detach()
    embeddings[1, 0] = torch.nan
    log_probs = model(**batch, inputs_embeds=embeddings, return_log_probs=True).log_probs
    assert log_probs.isnan().any(1).tolist() == [False, True, False, False]


def test_a_weights_hook_runs_once_behind_a_reentrant_checkpoint():
    model, calls = patched("llama"), []
    model.gradient_checkpointing_enable({"use_reentrant": True})
    model.model.layers[0].mlp.up_proj.weight.register_post_accumulate_grad_hook(calls.append)
    model(**right_padded()).loss.backward()
    assert len(calls) == 1 and not fusedlm.report(model).fallbacks


def test_a_kept_loss_does_not_keep_the_hidden_states():
    output = patched("llama")(**right_padded())
    loss, hidden = output.loss, weakref.ref(output.logits.recipe.projection.hidden)
    del output
    loss.backward(retain_graph=True)
    assert hidden() is not None
    loss.backward()
    assert hidden() is None


def test_a_seed_gives_the_same_dropout_whatever_has_been_read():
    model, batch, losses = patched("gpt2", resid_pdrop=0.3), right_padded(), set()
    for grad in (False, True, False, True):
        torch.manual_seed(0)
        with torch.set_grad_enabled(grad):
            output = model(**batch)
        output.logits.sum()
        losses.add(round(output.loss.item(), 5))
    assert len(losses) == 1


def test_padding_is_computed_as_the_model_was_in_the_call():
    peft = pytest.importorskip("peft")
    stock = peft.get_peft_model(build("llama"), peft.LoraConfig(init_lora_weights=False))
    found, batch = [], right_padded()
    for model in (fusedlm.patch_model(copy.deepcopy(stock)), stock):
        with model.disable_adapter(), torch.no_grad():
            logits = model(**batch).logits
        found.append(logits + 0)
    assert_same(*found)


def test_reading_the_padding_leaves_no_cycle_round_the_weights(request):
    gc.disable()
    request.addfinalizer(gc.enable)
    model = fusedlm.patch_model(build("llama"))
    distilled(model, right_padded())
    weights = [weakref.ref(weight) for weight in model.parameters()]
    del model
    assert all(weight() is None for weight in weights)


def cache_of(output):
    (cache,) = (value for value in output.values() if hasattr(value, "layers"))
    return cache


@pytest.mark.parametrize(
    "use",
    [
        lambda entry: entry.values.detach_(),
        lambda entry: entry.keys.detach().mul_(2),
        lambda entry: entry.values.detach().view(-1),
        lambda entry: torch.tensor(entry.keys.untyped_storage().nbytes()),
    ],
    ids=["detach_", "edit", "view", "storage"],
)
def test_the_returned_cache(use):
    def program(model, batch):
        output = model(**batch)
        output.loss.backward()
        return use(cache_of(output).layers[1]).clone()

    compare(program, plain())


@pytest.mark.parametrize("name", ["olmo", "llama"])
@pytest.mark.parametrize(("weights", "autocast"), [(torch.bfloat16, False), (torch.float32, True), (torch.half, True)])
@pytest.mark.parametrize("fuse_layers", [True, False])
def test_the_cache_has_stocks_dtypes(name, weights, autocast, fuse_layers):
    stock, dtypes = build(name).to(weights), []
    for model in (stock, fusedlm.patch_model(copy.deepcopy(stock), fuse_layers=fuse_layers)):
        with torch.autocast("cpu", enabled=autocast):
            entry = cache_of(model(**plain())).layers[0]
        dtypes.append((entry.keys.dtype, entry.values.dtype))
    assert dtypes[0] == dtypes[1]


@pytest.mark.parametrize("data", [plain, right_padded])
@pytest.mark.parametrize(
    "ask",
    [
        lambda loss, values: torch.autograd.grad(loss, values, materialize_grads=True),
        lambda loss, values: torch.autograd.grad(loss + values.sum(), [values]),
        lambda loss, values: loss.backward(inputs=[values]),
        lambda loss, values: values.retain_grad(),
        lambda loss, values: values.register_hook(print),
    ],
    ids=["unused", "in_part", "inputs", "retained", "hooked"],
)
def test_the_caches_gradient_is_refused_until_it_is_detached(ask, data):
    output = patched("llama")(**data())
    values = cache_of(output).layers[0].values
    with pytest.raises(RuntimeError, match="skip_logits=False"):
        ask(output.loss, values)
    values.detach_().requires_grad_()
    assert torch.autograd.grad((2 * values).sum(), values)[0].eq(2).all()


def test_a_saved_cache_holds_plain_tensors():
    values = cache_of(patched("llama")(**plain())).layers[0].values
    torch.save(values, file := io.BytesIO())
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    assert type(loaded) is type(values + 0) is torch.Tensor and torch.equal(loaded, values)


@pytest.mark.parametrize("reads", [False, True], ids=["unread", "read later"])
def test_hooks_that_copy_saved_tensors_leave_softcapped_logits_unbuilt(reads):
    """As in offloading. The softcap's tanh saves its result."""

    def program(model, batch):
        with torch.autograd.graph.saved_tensors_hooks(
            lambda x: torch.empty(x.shape, dtype=x.dtype).copy_(x), torch.clone
        ):
            output = model(**batch)
        assert not isinstance(output.logits, LazyLogits) or not output.logits.recipe.projection.computed
        (output.loss + (output.logits.square().mean() if reads else 0)).backward()
        return gradients(model)

    fused = compare(program, plain(), "gemma2", **SOFTCAPPED)
    assert fusedlm.report(fused).fused_calls["fused_linear_cross_entropy"] == 1

"""Weights that stay cast to FP8 from call to call: when they do, and that no result shows it."""

import contextlib
import copy
import pickle
import threading
import weakref
from unittest import mock

import pytest
import torch
import transformers
from parity import to
from test_fp8_training import _at_any_size, gap, placed, with_lora  # noqa: F401
from tiny import hybrid, tiny
from zoo import build, plain

import fusedlm
from fusedlm._blocks.halves import Binding
from fusedlm._hf.layers import casts
from fusedlm._hf.patch import patch_of

pytestmark = pytest.mark.usefixtures("remembered_probes")
ASK = casts.spare_bytes


@pytest.fixture(autouse=True)
def spare():
    """Whatever else is on the GPU."""
    with mock.patch.object(casts, "spare_bytes", return_value=1 << 60) as asked:
        yield asked


@pytest.fixture(autouse=True)
def _ordered_sums():
    """Or a GPU would sum attention's gradient in any order, which can tip a rounding."""
    torch.use_deterministic_algorithms(True, warn_only=True)
    yield
    torch.use_deterministic_algorithms(False)


def patched(device, model_type="llama", lora=False):
    model = placed(build(model_type), device).train()
    return fusedlm.patch_model(with_lora(model, alpha=1) if lora else model, fp8=True)


def keepers(model):
    fusions = [patch.plan.fusion for module in model.modules() if (patch := patch_of(module))]
    return [fusion.keeper for fusion in fusions if hasattr(fusion, "keeper")]


def buffers(model):
    return [buffer for keeper in keepers(model) for buffer in keeper.casts.buffers.values()]


def made(model):
    """How often the layers have cast q, k and v into the buffers that they now have."""
    counts = {buffer[:8].view(torch.int64).item() for buffer in buffers(model)}
    assert len(counts) <= 1 and len(buffers(model)) in (0, 2)
    return max(counts, default=0)


def loss_of(model, batch):
    return model(**to(next(model.parameters()).device, batch), use_cache=False).loss


def results(model, loss):
    model.zero_grad()
    loss.backward()
    return {"loss": loss.detach()} | {name: x.grad for name, x in model.named_parameters() if x.grad is not None}


def afresh(model, batch):
    """A copy's first call keeps nothing."""
    twin = copy.deepcopy(model)
    found = results(twin, loss_of(twin, batch))
    assert not buffers(twin)
    return found


def assert_identical(actual, expected):
    assert torch.equal(actual["loss"], expected["loss"])
    assert gap(actual, expected) == 0


def keeping(model, batch):
    for _ in range(3):
        loss_of(model, batch).backward()
    assert made(model) == 1
    return model


# ---- When ----


@pytest.mark.parametrize("reentrant", [None, False, True])
def test_accumulation_casts_once_for_each_update(device, reentrant):
    model, batch, counts = patched(device), plain(), []
    if reentrant is not None:
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    for _ in range(3):
        for _ in range(3):
            loss_of(model, batch).backward()
            counts.append(made(model))
        optimizer.step(), optimizer.zero_grad()
    assert counts == [0, 0, 1, 2, 2, 2, 3, 3, 3]
    assert_identical(results(model, loss_of(model, batch)), afresh(model, batch))


@pytest.mark.parametrize("reentrant", [None, False, True])
def test_frozen_weights_are_cast_once(device, reentrant, spare):
    model, batch, counts = patched(device, lora=True), plain(), []
    if reentrant is not None:
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        model.enable_input_require_grads()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    for _ in range(4):
        with mock.patch.object(Binding, "_launch", autospec=True, side_effect=Binding._launch) as launch:
            loss_of(model, batch).backward()
        counts.append(made(model))
        optimizer.step(), optimizer.zero_grad()
    assert counts == [0, 1, 1, 1] and spare.call_count == 2
    given = [call.args[-1] for call in launch.call_args_list]
    assert (
        all("casts" in each for each in given)
        and [each["trusts_casts"] for each in given if "dy" in each] == [True] * 2
    )
    assert_identical(results(model, loss_of(model, batch)), afresh(model, batch))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_evaluation_keeps_them_until_training_goes_on(device, mode):
    model, batch, counts, losses = patched(device), plain(), [], set()
    expected = results(model, loss_of(model, batch))
    for _ in range(3):
        with mode():
            losses.add(loss_of(model, batch).item())
        counts.append(made(model))
    model.zero_grad()
    assert_identical(results(model, loss_of(model, batch)), expected)
    assert [*counts, made(model)] == [0, 1, 1, 0] and len(losses) == 1


def test_a_cast_from_inference_mode_serves_training(device):
    model, batch = patched(device, lora=True), plain()
    expected = results(model, loss_of(model, batch))
    with torch.inference_mode():
        loss_of(model, batch), loss_of(model, batch)
    (buffer, _) = buffers(model)
    assert_identical(results(model, loss_of(model, batch)), expected)
    assert buffers(model)[0] is buffer and made(model) == 1


@pytest.mark.parametrize("drops_late", [False, True])
@pytest.mark.parametrize("checkpoints", [False, True])
def test_plain_steps_keep_nothing(drops_late, checkpoints, spare):
    model, batch = patched(torch.device("cpu")), plain()
    if checkpoints:
        model.gradient_checkpointing_enable()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    for _ in range(4):
        results(model, loss_of(model, batch))
        optimizer.step()
        if not drops_late:
            optimizer.zero_grad()
    assert not buffers(model) and not spare.called


def test_there_must_be_room_for_every_layer_and_its_optimizer(spare):
    model, batch = keeping(patched(torch.device("cpu")), plain()), plain()
    weights = sum(x.numel() for x in model.model.layers.parameters() if x.dim() == 2)
    needed = sum(map(len, buffers(model))) + 8 * weights
    for room, count in ((needed - 1, 0), (needed, 1)):
        spare.reset_mock()
        twin = copy.deepcopy(model)
        spare.side_effect = lambda _, room=room, twin=twin: room - sum(map(len, buffers(twin)))
        with mock.patch.object(casts, "_keepers", weakref.WeakValueDictionary()):
            for _ in range(4):
                loss_of(twin, batch).backward()
        assert (made(twin), spare.call_count) == (count, 2)


def test_room_is_judged_after_a_whole_step_of_the_largest_batch():
    model, batch = patched(torch.device("cpu"), lora=True), plain()
    longer = {name: torch.cat((x, x), 1) for name, x in batch.items()}
    losses = [loss_of(model, batch) for _ in range(3)]
    assert not buffers(model)
    sum(losses).backward()
    counts = []
    for each in (batch, longer, longer, batch):
        loss_of(model, each).backward()
        counts.append(made(model))
    assert counts == [1, 0, 1, 1]


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("has_room", [False, True])
def test_room_is_judged_again_without_checkpoints(reentrant, has_room, spare):
    model, batch, counts = patched(torch.device("cpu"), lora=True), plain(), []
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    model.enable_input_require_grads()
    keeping(model, batch).gradient_checkpointing_disable()
    spare.return_value *= has_room
    for _ in range(2):
        loss_of(model, batch).backward()
        counts.append(made(model))
    assert counts == [0, has_room]


def test_a_fifth_of_the_card_stays_free(gpu):
    gpu = torch.empty(0, device=gpu).device  # with its index
    total = torch.cuda.mem_get_info(gpu)[1]
    assert -total / 5 <= ASK(gpu) <= 4 / 5 * total - torch.cuda.max_memory_reserved(gpu) + 1


@pytest.mark.parametrize("question", ["get_per_process_memory_fraction", "max_memory_reserved"])
def test_an_allocator_that_keeps_no_statistics_has_no_room(question):
    answers = {"mem_get_info": (100, 100), "get_per_process_memory_fraction": 1, "max_memory_reserved": 10}
    with mock.patch.multiple(torch.cuda, **{name: mock.Mock(return_value=x) for name, x in answers.items()}):
        assert ASK(torch.device("cuda", 0)) == 70
        getattr(torch.cuda, question).side_effect = RuntimeError("CUDAPluggableAllocator does not yet support it")
        assert ASK(torch.device("cuda", 0)) == 0


# ---- Never stale ----


def _optimizer_step(model, weight, **options):
    torch.optim.AdamW([weight], lr=0.05, **options).step()


def _one_element(model, weight):
    weight.data[-1, -1] += 0.5


def _two_rows(model, weight):
    weight.data[[2, 5]] = weight.data[[5, 2]]


def _other_data(model, weight):
    weight.data = weight.data * 1.3


def _state_dict(model, weight):
    model.load_state_dict({name: x * 1.3 for name, x in model.state_dict().items()})


CHANGES = {
    "optimizer": _optimizer_step,
    "fused optimizer": lambda model, weight: _optimizer_step(model, weight, fused=True),
    "one element": _one_element,
    "two rows": _two_rows,
    "other data": _other_data,
    "state dict": _state_dict,
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize(
    ("model_type", "name"),
    [
        ("llama", "model.layers.0.self_attn.v_proj"),
        ("llama", "model.layers.1.mlp.down_proj"),
        ("gpt2", "transformer.h.1.mlp.c_fc"),
    ],
)
def test_every_change_of_a_weight_is_seen(device, model_type, name, change):
    batch = plain()
    model = keeping(patched(device, model_type).eval(), batch)
    before = results(model, loss_of(model, batch))
    CHANGES[change](model, model.get_submodule(name).weight)
    with mock.patch.object(Binding, "_launch", autospec=True, side_effect=Binding._launch) as launch:
        loss = loss_of(model, batch)
    assert ["casts" in call.args[-1] for call in launch.call_args_list] == [True] * 2
    after = results(model, loss)
    assert_identical(after, afresh(model, batch))
    assert gap(after, before) > 0


MODELS = {
    "a delta net": lambda: hybrid("qwen3_5_text"),
    "a shared MLP": lambda: hybrid("qwen3_next"),
    "an encoder": lambda: tiny("bert", transformers.AutoModelForMaskedLM),
    "autocast": lambda: build("qwen2"),
}


@pytest.mark.parametrize("name", MODELS)
def test_other_kinds_of_layer(name):
    model, batch = fusedlm.patch_model(MODELS[name]().eval(), fp8=True), plain()
    with torch.autocast("cpu", torch.bfloat16, enabled=name == "autocast", cache_enabled=False):
        keeping(model, batch)
        for parameter in model.parameters():
            parameter.data.mul_(1.3)
        assert_identical(results(model, loss_of(model, batch)), afresh(model, batch))
    assert made(model) == 2


def test_merging_an_adapter_is_seen(device):
    batch = plain()
    model = keeping(patched(device, lora=True), batch)
    with torch.no_grad():
        loss_of(model, batch), loss_of(model, batch)
        for count, change in enumerate((model.merge_adapter, model.unmerge_adapter), 2):
            change()
            assert loss_of(model, batch) == loss_of(copy.deepcopy(model), batch) and made(model) == count


@pytest.mark.parametrize("reentrant", [None, False, True])
def test_a_backward_pass_does_not_get_a_later_forward_passs_cast(device, reentrant):
    """As when averaged weights are swapped in for a teacher's pass."""
    model, batch = patched(device), plain()
    if reentrant is not None:
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    expected, loss = afresh(model, batch), loss_of(keeping(model, batch), batch)
    weights = [x for x in model.model.layers.parameters() if x.dim() == 2]
    for weight in weights:
        weight.data.neg_()
    loss_of(model, batch)
    for weight in weights:
        weight.data.neg_()
    assert_identical(results(model, loss), expected)
    assert made(model) == 3


def test_a_checkpoints_runs_agree_though_the_layer_changes_its_mind_between_them(device):
    model, batch = patched(device), plain()
    model.gradient_checkpointing_enable({"use_reentrant": False})
    expected, loss = afresh(model, batch), loss_of(model, batch)
    (loss + loss_of(model, batch)).backward(retain_graph=True)
    for _ in range(3):
        loss_of(model, batch).backward()
    assert_identical(results(model, loss), expected)
    del loss
    loss = loss_of(model, batch)
    assert made(model) == 1
    loss_of(model, {name: torch.cat((x, x), 1) for name, x in batch.items()})
    assert not buffers(model)
    assert_identical(results(model, loss), expected)


def test_a_layer_that_is_used_twice(device):
    model, batch = placed(build("llama"), device), plain()
    model.model.layers[1] = model.model.layers[0]
    fusedlm.patch_model(model, fp8=True)
    for _ in range(3):
        loss_of(model, batch).backward()
    assert_identical(results(model, loss_of(model, batch)), afresh(model, batch))
    assert [buffer[:8].view(torch.int64).item() for buffer in buffers(model)] == [1]


def test_threads_take_turns_at_the_buffer(device):
    model, batch, losses = patched(device, lora=True), plain(), []
    expected = results(keeping(model, batch), loss_of(model, batch))
    for buffer in buffers(model):
        buffer[256:] = 0
    with contextlib.ExitStack() as held:
        for keeper in keepers(model):
            held.enter_context(keeper.casts._lock)
        thread = threading.Thread(target=lambda: losses.append(loss_of(model, batch)))
        thread.start(), thread.join()
    assert losses[0] == expected["loss"] != loss_of(model, batch)


def test_each_stream_has_its_own_buffer(gpu):
    batch = plain()
    model = keeping(patched(gpu, lora=True), batch)
    expected, old = loss_of(model, batch), buffers(model)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        assert loss_of(model, batch).item() == expected.item()
    assert made(model) == 1 and buffers(model)[0] is not old[0]


def test_a_captured_call_leaves_the_buffer_alone(device):
    batch = plain()
    model = keeping(patched(device, lora=True), batch)
    expected = results(model, loss_of(model, batch))
    for buffer in buffers(model):
        buffer[256:] = 0
    with mock.patch("fusedlm._blocks.casts.is_capturing", return_value=True):
        assert_identical(results(model, loss_of(model, batch)), expected)


def test_compiling_a_layer_that_keeps_them():
    torch.compiler.reset()
    batch = plain()
    model = keeping(patched(torch.device("cpu")), batch)
    expected = afresh(model, batch)
    model.model.layers[0].compile(backend="eager", fullgraph=True)
    assert_identical(results(model, loss_of(model, batch)), expected)


@pytest.mark.usefixtures("accelerate")
def test_trainer_with_accumulation(device, tmp_path, spare):
    def train(model):
        arguments = transformers.TrainingArguments(
            tmp_path,
            max_steps=3,
            learning_rate=1e-2,
            per_device_train_batch_size=2,
            gradient_accumulation_steps=3,
            use_cpu=device.type == "cpu",
            save_strategy="no",
        )
        rows = [{"input_ids": row, "labels": row} for row in (torch.arange(288) % 47 + 3).view(18, 16)]
        return transformers.Trainer(model, arguments, train_dataset=rows).train().training_loss

    twin = copy.deepcopy(model := patched(device))
    loss = train(model)
    spare.return_value = 0
    assert loss == pytest.approx(train(twin), rel=0.05 if device.type == "cuda" else 0, abs=0)
    assert (made(model), made(twin)) == (3, 0)
    assert device.type == "cuda" or all(map(torch.equal, model.parameters(), twin.parameters()))


# ---- The memory ----


@pytest.mark.parametrize(
    "end",
    [list.clear, lambda held: held[0].half(), lambda held: fusedlm.unpatch_model(held[0])],
    ids=["del", "to", "unpatch"],
)
def test_they_are_freed_at_once(device, end):
    held = [keeping(patched(device), plain())]
    kept = list(map(weakref.ref, buffers(held[0])))
    end(held)
    assert [ref() for ref in kept] == [None] * 2


def test_they_are_no_part_of_the_model():
    model = patched(torch.device("cpu"))
    keys = list(model.state_dict())
    twins = copy.deepcopy(keeping(model, plain())), pickle.loads(pickle.dumps(model))
    assert list(model.state_dict()) == keys and made(model) == 1
    assert [(len(keepers(twin)), buffers(twin)) for twin in twins] == [(2, [])] * 2

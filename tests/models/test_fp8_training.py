"""The switch `fp8`, in whole models. tests/ops/test_fp8_halves.py holds the kernels to the recipe."""

import copy
import math
import pickle
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import transformers
from ops import fp8_recipe
from ops.fp8_recipe import E4M3, E5M2, exponent_of, guided_exponent
from parity import assert_same, eager_twin, step, to
from tiny import hybrid, tiny
from zoo import SMOLLM, build, checkpoint, packed, padded, plain, randomise

import fusedlm
from fusedlm._blocks.halves import Binding
from fusedlm._blocks.spec import NF4, Linear, Packing, Weight
from fusedlm._hf.layers import fp8, program
from fusedlm._hf.layers.spec import spec_of

pytestmark = pytest.mark.usefixtures("remembered_probes")


@pytest.fixture(autouse=True)
def _at_any_size(needs_fp8):
    with mock.patch.dict("os.environ", FUSEDLM_ALWAYS_FP8="1"):
        yield


def placed(model, device):
    return model.to(device, torch.bfloat16 if device.type == "cuda" else torch.float32)


def verdicts(model):
    """How many halves have run in FP8, and why the others have not."""
    report = fusedlm.report(model)
    return report.fused_calls.get("fp8", 0), report.fallbacks.get("fp8", {})


def gap(actual, expected):
    """Over all the gradients."""
    names = expected.keys() - {"loss", "output"}
    assert actual.keys() == expected.keys() and all(actual[name].dtype == expected[name].dtype for name in names)
    a, b = (torch.cat([results[name].flatten().float() for name in names]) for results in (actual, expected))
    return ((a - b).norm() / b.norm()).item()


def check(model, batch, halves=4, reasons=None, autocast=None):
    """FP8 leaves the gradients of these random models about a fifth off. A wrong scale would leave them further."""
    expected = step(eager_twin(model), batch, autocast=autocast)
    fusedlm.patch_model(model, fp8=True)
    with mock.patch("parity.unpadded"):  # to read the logits is to run the layers again, on any padding
        actual = step(model, batch, autocast=autocast)
    assert actual["loss"].item() == pytest.approx(expected["loss"].item(), rel=0.01)
    assert 0.04 < gap(actual, expected) < 0.4
    assert verdicts(model) == (halves, reasons or {})


@pytest.mark.parametrize(
    ("model_type", "data"), [("llama", plain), ("llama", padded), ("qwen3", plain), ("gemma2", plain), ("gpt2", plain)]
)
def test_families(device, model_type, data):
    model = placed(build(model_type), device)
    check(model, data())
    assert ("skip_padding" in fusedlm.report(model).skipped) and "fp8 4" in fusedlm.report(model).summary


def test_packed_documents_stay_apart(device):
    """They share a scale, and a power of two changes only what underflows."""
    model, batch = fusedlm.patch_model(placed(build("llama"), device), fp8=True), packed()
    other = batch | {"input_ids": batch["input_ids"].clone()}
    other["input_ids"][1, :12] = 5
    first, second = (step(model, each)["output"][1].float() for each in (batch, other))
    assert torch.dist(first[12:], second[12:]) < 0.1 * torch.dist(first[:7], second[:7])
    assert verdicts(model) == (8, {})


def test_autocast(device):
    check(build("qwen2").to(device), plain(), autocast=torch.bfloat16)


def test_an_encoder(device):
    model = placed(tiny("bert", transformers.AutoModelForMaskedLM), device).train()
    check(model, padded())
    with torch.no_grad():
        model.eval()(**to(device, plain()))
    assert verdicts(model) == (4, {"an encoder's inference has no FP8 kernels": 4})


def with_lora(model, alpha):
    peft = pytest.importorskip("peft")
    return randomise(peft.get_peft_model(model, peft.LoraConfig(r=4, lora_alpha=alpha, target_modules="all-linear")))


def test_lora(device):
    check(with_lora(placed(build("llama"), device), alpha=1), plain())


def test_a_strong_lora_is_as_the_recipe_says():
    """It sharpens this random model's attention, so that any rounding moves the gradients five times as far."""
    model, batch = with_lora(build("llama"), alpha=8), plain()
    twin = eager_twin(model)
    floats = step(twin, batch)
    guides = {}
    for linear in (module.base_layer for module in twin.modules() if hasattr(module, "base_layer")):
        linear.forward = lambda x, own=linear: fp8_recipe.products(x, [Weight(own.weight)], guides.get(own))[0]
    for attention in (module for module in twin.modules() if hasattr(module, "v_proj")):
        attention.v_proj.register_forward_hook(lambda _, x, v, o=attention.o_proj: guides.update({o.base_layer: v}))
    recipe = step(twin, batch)
    assert gap(step(fusedlm.patch_model(model, fp8=True), batch), recipe) < 0.1 * gap(floats, recipe)
    assert verdicts(model) == (4, {})


def marked_in(model, batch):
    """The names of the Linears that a step runs in FP8."""
    names = set()

    def noting(*arguments):
        operands, reasons = fp8.with_fp8(*arguments)
        names.update(path[-1] for path, each in operands.items() if type(each) is Linear and each.fp8)
        return operands, reasons

    with mock.patch.object(program, "with_fp8", noting):
        step(fusedlm.patch_model(model, fp8=True), batch)
    return {name.replace("_proj", "") for name in names}


@pytest.mark.parametrize(
    ("model_type", "own"), [("qwen3_5_text", {"in_qkv", "in_z", "out"}), ("qwen3_next", {"in_qkvz", "out"})]
)
def test_gates_routers_and_experts_are_left_out(model_type, own):
    model = hybrid(model_type)
    batch = plain() | {"use_cache": False}
    assert marked_in(model, batch) == {"q", "k", "v", "o", "gate", "up", "down", *own}
    assert verdicts(model) == (4, {"experts have no FP8 kernels": 2} if model_type == "qwen3_next" else {})


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_changes_nothing(reentrant):
    model, batch = fusedlm.patch_model(build("llama").train(), fp8=True), padded() | {"use_cache": False}
    expected = step(copy.deepcopy(model), batch)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_same(step(model, batch), expected, tolerance=1e-6)


@pytest.mark.parametrize(
    ("tokens", "reentrant", "once"), [(248, None, False), (256, None, True), (32, False, True), (32, True, True)]
)
def test_a_weight_is_cast_once_if_that_takes_little_memory(device, tokens, reentrant, once):
    """The weights vanish just before the layer's backward pass, which only a second cast of them can notice."""
    model = fusedlm.patch_model(build("llama", num_hidden_layers=1).to(device, torch.bfloat16).train(), fp8=True)
    ids = torch.randint(3, 50, (8, tokens // 8))
    batch = {"input_ids": ids, "labels": ids, "use_cache": False}
    expected, backward = step(model, batch), Binding.backward
    if reentrant is not None:
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})

    def without_weights(*arguments, **options):
        for weight in model.model.layers.parameters():
            weight.data.mul_(weight.dim() == 1)
        return backward(*arguments, **options)

    with mock.patch.object(Binding, "backward", without_weights):
        error = gap(step(model, batch), expected)
    assert error <= (0.1 if device.type == "cuda" else 0) if once else error > 0.3


@pytest.mark.parametrize(("dtype", "saves"), [(torch.float32, True), (torch.bfloat16, False)], ids=str)
def test_under_autocast_a_wide_weight_saves_its_cast(dtype, saves):
    model = fusedlm.patch_model(build("llama", num_hidden_layers=1).to(dtype), fp8=True)
    with mock.patch.object(Binding, "backward", autospec=True, side_effect=Binding.backward) as backward:
        step(model, {"input_ids": (ids := torch.randint(3, 50, (1, 8))), "labels": ids}, autocast=torch.bfloat16)
    assert [call.args[0].saves_casts for call in backward.call_args_list] == [saves]


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_saves_only_in_its_second_run(reentrant):
    model = fusedlm.patch_model(build("llama", num_hidden_layers=1).train(), fp8=True)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    with mock.patch.object(Binding, "outputs", autospec=True, side_effect=Binding.outputs) as outputs:
        model(**plain(), use_cache=False).loss.backward()
    assert [call.args[2] for call in outputs.call_args_list] == [False, True]


@pytest.mark.parametrize("tokens", [math.inf, 8192], ids=["emulated", "as on a GPU"])
def test_compiled_layers_change_nothing(tokens, monkeypatch):
    torch.compiler.reset()
    monkeypatch.setattr(fp8, "tokens_of", lambda x: tokens)
    model, batch = fusedlm.patch_model(build("llama", num_hidden_layers=1), fp8=True), plain() | {"use_cache": False}
    expected = step(model, batch)
    model.model.layers[0].compile(backend="eager", fullgraph=True)
    assert_same(step(model, batch), expected, tolerance=1e-6)


def test_compiled_layers_on_a_gpu(gpu):
    torch.compiler.reset()
    model, batch = fusedlm.patch_model(placed(build("llama"), gpu), fp8=True), plain() | {"use_cache": False}
    expected = step(model, batch)
    for layer in model.model.layers:
        layer.compile(backend="aot_eager", fullgraph=True)
    actual = step(model, batch)
    assert torch.equal(actual["loss"], expected["loss"]) and gap(actual, expected) < 0.01


@pytest.mark.caching
def test_a_captured_step_follows_the_weights(gpu):
    model = fusedlm.patch_model(placed(build("llama", use_cache=False), gpu), fp8=True)
    batch, stream, graph = to(gpu, plain()), torch.cuda.Stream(), torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        model(**batch).loss.backward()
    model.zero_grad()
    with torch.cuda.graph(graph, stream=stream):
        (loss := model(**batch).loss).backward()
    for parameter in model.parameters():
        parameter.data.mul_(1.3)
    graph.replay()
    twin = copy.deepcopy(model)
    twin.zero_grad()
    (expected := twin(**batch).loss).backward()
    gradients = ({name: weight.grad for name, weight in each.named_parameters()} for each in (model, twin))
    assert torch.equal(loss, expected) and gap(*gradients) < 0.01


def test_no_step_depends_on_an_earlier_one(device):
    """Not even after writes that leave no trace in a version or an address. So gradients also accumulate."""
    model, batch = fusedlm.patch_model(placed(build("llama"), device), fp8=True), plain()
    keys, before = list(model.state_dict()), step(model, batch)
    for parameter in model.parameters():
        parameter.data.mul_(1.3)
    fresh = pickle.loads(pickle.dumps(model))
    after, expected = step(model, batch), step(fresh, batch)
    tolerance = 1e-6 if device.type == "cpu" else 0.1  # where attention's gradient is summed in no fixed order
    assert torch.equal(after["loss"], expected["loss"]) and gap(after, expected) < tolerance < gap(after, before)
    model(**to(device, batch)).loss.backward()
    assert gap({name: x / 2 for name, x in after.items()}, expected) < tolerance
    assert verdicts(fresh) == (4, {}) and list(model.state_dict()) == keys == list(eager_twin(model).state_dict())


@pytest.mark.parametrize("fault", [math.inf, math.nan])
@pytest.mark.parametrize(
    "place", ["model.embed_tokens", "model.layers.0.self_attn.v_proj", "model.layers.1.mlp.up_proj"]
)
def test_a_fault_shows_in_the_loss(device, place, fault):
    model, batch = fusedlm.patch_model(placed(build("llama"), device), fp8=True), plain()
    model.get_submodule(place).weight.data[batch["input_ids"][0, 3] if "embed" in place else 3, 5] = fault
    assert step(model, batch)["loss"].isnan()


def test_it_is_off_unless_asked_for():
    model = fusedlm.patch_model(build("llama"), fp8=True)
    assert_same(step(fusedlm.patch_model(model), batch := plain()), step(eager_twin(model), batch))
    assert "fp8" not in str(fusedlm.report(model))


def test_the_other_entry_points(tmp_path):
    build("llama").save_pretrained(tmp_path)
    loaded = fusedlm.AutoFusedForCausalLM.from_pretrained(tmp_path, fp8=True)
    try:
        fusedlm.apply_monkey_patch(loaded.config, fp8=True, verbose=False)
        built = build("llama")
        for model in (loaded, built):
            step(model, plain())
            assert verdicts(model) == (4, {})
    finally:
        fusedlm.remove_monkey_patch()


def test_the_report_says_what_stays_in_16_bits():
    model = build("llama", intermediate_size=72)
    check(model, plain(), 2, {"FP8 needs sizes that are multiples of 16": 2})
    model.model.layers[0].mlp.register_forward_hook(lambda *_: None)
    step(model, plain())
    assert verdicts(model) == (3, {"FP8 needs sizes that are multiples of 16": 3, fp8.NOT_WHOLE: 2})
    assert fusedlm.report(fusedlm.patch_model(model, fp8=True, fuse_layers=False)).declined["fp8"] == {fp8.NOT_WHOLE}


def test_the_report_counts_both_halves_of_a_layer_that_has_none_in_c():
    """With a hole in a row, the delta net needs the padded batch, and so both it and the experts are left to leaves."""
    model = fusedlm.patch_model(hybrid("qwen3_next"), fp8=True)
    model(**padded(), use_cache=False)
    assert verdicts(model) == (2, {"experts have no FP8 kernels": 1, fp8.NOT_WHOLE: 2})


@pytest.mark.parametrize("name", ["FP8", "use_fp8"])
def test_a_near_miss_is_pointed_to_this_switch(name):
    with pytest.raises(TypeError, match="Did you mean 'fp8'"):
        fusedlm.patch_model(build("llama"), **{name: True})


def test_a_gpu_leaves_a_small_model_in_16_bits(gpu):
    with mock.patch.dict("os.environ", FUSEDLM_ALWAYS_FP8="0"):
        model, batch = fusedlm.patch_model(placed(build("llama"), gpu), fp8=True), plain()
        loss = step(model, batch)["loss"]
    assert verdicts(model) == (0, {"it is too narrow to gain from FP8": 4})
    assert loss == step(fusedlm.patch_model(model), batch)["loss"]


@pytest.mark.parametrize(
    ("width", "inner", "tokens", "expected"),
    [
        (2048, 8192, 8192, [None, None]),
        (4096, 14336, 4096, [None, None]),
        (2048, 8192, 2048, ["it has too few tokens to gain from FP8"] * 2),
        (8192, 28672, 512, ["it has too few tokens to gain from FP8"] * 2),
        (256, 1024, 65536, ["it is too narrow to gain from FP8"] * 2),
    ],
)
def test_which_sizes_gain(width, inner, tokens, expected):
    spec = spec_of(fusedlm.patch_model(build("llama")).model.layers[0])
    sizes = {64: width, 32: width // 4, 96: inner}
    shapes = {part.path: [sizes[size] for size in part.features] for part in spec.parts if part.features}
    operands = {path: Linear(Weight(torch.empty(shape, device="meta"))) for path, shape in shapes.items()}
    assert list(fp8.with_fp8(spec.halves, operands, tokens)[1]) == expected
    operands["mlp", "up_proj"] = Linear(Weight(None, NF4, packing=Packing(inner, width, 1, 64)))
    assert fp8.with_fp8(spec.halves, operands, tokens)[1][1].startswith("its weights are packed")


def test_a_gpu_without_fp8_is_an_error():
    card, on_gpu = SimpleNamespace(major=8, minor=0, name="A100"), torch.device("cuda", 0)
    model, message = build("llama"), r"fp8=True needs a GPU of compute capability 8.9 or more, but cuda:0 \(A100\)"
    fused, require = fusedlm.patch_model(copy.deepcopy(model), fp8=True), fp8.require_fp8
    with mock.patch.object(torch.cuda, "get_device_properties", return_value=card):
        with (
            mock.patch("fusedlm._hf.model.require_fp8", lambda _: require(on_gpu)),
            pytest.raises(RuntimeError, match=message),
        ):
            fusedlm.patch_model(model, fp8=True)
        with (
            mock.patch.object(fp8, "require_fp8", lambda _: require(on_gpu)),
            pytest.raises(RuntimeError, match=message),
        ):
            step(fused, plain())
    assert not fusedlm.report(model).entries


@pytest.mark.hub
@pytest.mark.slow
def test_the_guesses_stand_in_a_real_model():
    folder, seen = checkpoint(SMOLLM), {}
    text = Path(__file__).parents[2].joinpath("LICENSE").read_text()
    tokens = transformers.AutoTokenizer.from_pretrained(folder)(text, return_tensors="pt").input_ids[:, :1024]
    model = transformers.AutoModelForCausalLM.from_pretrained(folder).float()

    def note(module, inputs, output):
        seen[module] = inputs[0], output
        inputs[0].retain_grad(), output.retain_grad()

    for module in model.model.layers.modules():
        if isinstance(module, torch.nn.Linear):
            module.register_forward_hook(note)
    model(tokens, labels=tokens).loss.backward()
    for layer in model.model.layers:
        q, k, v, (attended, branch) = (seen[getattr(layer.self_attn, f"{name}_proj")] for name in "qkvo")
        dprojected, dy = torch.cat([y.grad for _, y in (q, k, v)], 2), seen[layer.mlp.down_proj][1].grad
        for matrix, format, guide in (attended, E4M3, v[1]), (dprojected, E5M2, attended.grad), (branch.grad, E5M2, dy):
            assert exponent_of(matrix[0], format, guide[0]) == guided_exponent(guide[0], format)

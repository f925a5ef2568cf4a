"""torch.compile, and the other ways that torch records or inspects a call."""

import subprocess
import sys
from functools import partial
from unittest import mock

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

import fusedlm.functional as F
from fusedlm import FallbackWarning
from fusedlm._ops import autograd as _autograd
from fusedlm._ops.clamped_swiglu import ClampOptions, clamped_swiglu
from fusedlm._ops.operation import OPERATIONS
from fusedlm.nn import fused_layer_norm_affine
from fusedlm.quantization._kernels import fake_quantize

from . import halves
from .examples import check_example, example
from .harness import as_tuple, evaluate, kernel_calls, labels, randn, random_gradient


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def test_one_graph_with_the_same_results(device, name):
    compiled = torch.compile(getattr(F, name), fullgraph=True, backend="aot_eager")
    check_example(name, example(name, device, torch.bfloat16), through=compiled)


def assert_passes_opcheck(function, arguments):
    """Returns the names of the forward and the backward operator."""
    upstream = [random_gradient(output) for output in as_tuple(function(**arguments))]
    with (
        mock.patch.object(_autograd, "can_call_directly", return_value=False),
        mock.patch.object(_autograd, "dispatch", wraps=_autograd.dispatch) as dispatch,
    ):
        evaluate(function, arguments, upstream, frozen=("cos", "sin", "amax"))

    assert dispatch.call_count == 2
    for call in dispatch.call_args_list:
        operation, step, needs, given = call.args
        if step is operation.backward:
            given = {name: value.detach() if torch.is_tensor(value) else value for name, value in given.items()}
        arguments = {name: given.get(name) for name in (*step.tensors, *step.scalars)}
        flags = [name in needs for name in operation.forward.tensors]
        torch.library.opcheck(getattr(torch.ops.fusedlm, step.operator).default, (*arguments.values(), flags))
    return [call.args[1].operator for call in dispatch.call_args_list]


def opcheck_call(operator, device):
    """A function that reaches the operator, and its arguments."""
    x = randn(3, 8, on=device, dtype=torch.bfloat16)
    if operator == "fake_quantize":
        return fake_quantize, {"x": x, "amax": torch.ones(3, device=device)}
    if operator == "clamped_swiglu":
        return clamped_swiglu, {"x": x, "options": ClampOptions(1.0, 1.7, 1.0, True, True)}
    name = {"norm": "layer_norm", "activation": "swiglu", "head": "linear_cross_entropy"}.get(operator, operator)
    name = {"divergence": "linear_divergence", "gated_delta_rule": "chunk_gated_delta_rule"}.get(name, name)
    arguments = example(name, device, torch.bfloat16)
    if operator == "head":  # opcheck would compare the padding of the logits, which nothing writes or reads
        arguments |= {"weight": randn(64, 32, on=device, dtype=torch.bfloat16, std=0.2), "bias": None}
    return getattr(F, name), arguments


@pytest.mark.parametrize("operator", [operation.name for operation in OPERATIONS if operation.name != "int8_linear"])
def test_every_operator_passes_opcheck(device, operator):
    assert assert_passes_opcheck(*opcheck_call(operator, device)) == [operator, f"{operator}_backward"]


def test_a_norm_that_keeps_its_output_passes_opcheck(device):
    x = randn(3, 8, on=device, dtype=torch.bfloat16)
    arguments = {"input": x, "weight": x[0].abs() + 4, "bias": x[1].clone()}
    assert_passes_opcheck(partial(fused_layer_norm_affine, normalized_shape=8, memory_efficient=True), arguments)


def test_a_schema_has_the_inputs_of_its_kernel():
    F.gelu(torch.ones(1))  # which loads torch's side
    schema = "fusedlm::activation(Tensor? gate, Tensor? up, int? function, bool[] needs) -> Tensor"
    assert str(torch.ops.fusedlm.activation.default._schema) == schema


@pytest.mark.parametrize("part", [None, "before", "after"])
def test_the_operators_of_halves_pass_opcheck(device, part):
    arguments = halves.attention(device, torch.bfloat16, ranks={"in0": 4}, gated=True, part=part)
    if part is None:
        arguments = halves.both(arguments | {"returns_state": True}, halves.mlp(device, torch.bfloat16))
    key, tensors = halves.described(**arguments)
    x, tensors = arguments["x"], list(tensors)
    needs = [not any(tensor is arguments.get(name) for name in halves.TABLES) for tensor in (x, *tensors)]
    x, *tensors = (tensor.requires_grad_(need) for tensor, need in zip((x, *tensors), needs, strict=True))

    def zeroed(beside):  # opcheck would compare the gaps in what is saved
        return lambda shape, _, dtype: beside.new_zeros(shape, dtype=dtype)

    with mock.patch("fusedlm._blocks.halves.allocator", zeroed):
        torch.library.opcheck(torch.ops.fusedlm.halves.default, (key, x, tensors, True))
        x, *tensors = (tensor.detach() for tensor in (x, *tensors))
        y, state, saved = (each if each.numel() else None for each in torch.ops.fusedlm.halves(key, x, tensors, True))
        dy, dstate = (None if each is None else random_gradient(each) for each in (y, state))
        backward = key, dy, dstate, x, state, saved, tensors, needs
        torch.library.opcheck(torch.ops.fusedlm.halves_backward.default, backward)


def test_the_int8_linear_which_has_no_gradient_passes_opcheck(device):
    levels = torch.randint(-128, 128, (5, 1, 16), dtype=torch.int8, device=device)
    tensors = torch.randn(3, 16, device=device), None, levels, torch.ones(5, device=device)
    torch.library.opcheck(
        torch.ops.fusedlm.int8_linear.default, (*tensors, torch.tensor(0.1, device=device), [False] * 5)
    )


def test_losses_by_row_pass_opcheck(device):
    function, arguments = opcheck_call("head", device)
    assert_passes_opcheck(function, arguments | {"reduction": "none"})


@pytest.mark.slow
def test_each_head_plan_passes_opcheck(device, plan):
    assert_passes_opcheck(*opcheck_call("head", device))


@pytest.mark.slow
def test_attention_with_sinks_and_dropout_passes_opcheck(device):
    function, arguments = opcheck_call("attention", device)
    assert_passes_opcheck(function, arguments | {"sinks": randn(4, on=device, dtype=torch.float32), "dropout": 0.2})


@pytest.mark.slow
@pytest.mark.parametrize("name", ["rms_norm", "geglu", "gelu", "linear_logprobs"])
def test_the_other_functions_pass_opcheck(device, name):
    assert_passes_opcheck(getattr(F, name), example(name, device, torch.bfloat16))


def decoder_loss(x, norm, head, cos, sin, target, key_mask, cu_seqlens):
    y, x = F.rms_norm(x, norm, residual=x.sin())
    v = y.unflatten(-1, (2, 16))
    q, k = F.rope(v, v[:, :, :1], cos, sin)
    y = F.attention(q, k, v[:, :, 1:], causal=True, key_mask=key_mask, cu_seqlens=cu_seqlens).flatten(2)
    hidden = F.layer_norm(x + F.swiglu(y, x), norm, None)
    return F.linear_cross_entropy(hidden, head, target, num_items_in_batch=target.ne(-100).sum())


def decoder_arguments(device, length):
    shapes = {"x": (1, length, 32), "norm": (32,), "head": (50, 32), "cos": (length, 16), "sin": (length, 16)}
    return {key: randn(*shape, on=device, dtype=torch.float16, std=0.5) for key, shape in shapes.items()} | {
        "target": labels(1, length, vocab=50, on=device),
        "key_mask": torch.arange(length, device=device)[None] > 1,
        "cu_seqlens": torch.tensor([0, 5, length], device=device),
    }


@pytest.mark.parametrize(
    ("compiler", "frozen"), [("aot_eager", ("head",)), ("inductor", ())], ids=["aot_eager", "inductor"]
)
def test_new_lengths_do_not_recompile(device, compiler, frozen):
    if compiler == "inductor" and device.type == "cpu":
        pytest.skip("Inductor takes minutes to compile C++")
    compiled = torch.compile(decoder_loss, fullgraph=True, dynamic=True, backend=compiler)
    for length in (17, 19, 33):
        call = decoder_arguments(device, length), [torch.tensor(16.0, device=device)], (*frozen, "cos", "sin")
        with torch.compiler.set_stance("default" if length == 17 else "fail_on_recompile"):
            results = evaluate(compiled, *call)
        torch.testing.assert_close(results, evaluate(decoder_loss, *call), rtol=1e-2, atol=2e-2)


def test_autocast_is_traced(device):
    arguments = {key: x.float() if x.is_floating_point() else x for key, x in decoder_arguments(device, 17).items()}
    compiled = torch.compile(decoder_loss, fullgraph=True, backend="eager")
    with torch.autocast(device.type, torch.bfloat16):
        assert torch.equal(compiled(**arguments), decoder_loss(**arguments))


def test_stock_code_compiles_too(device):
    compiled = torch.compile(F.rope, fullgraph=True, backend="aot_eager")
    arguments = example("rope", device, torch.float32)
    arguments["cos"].requires_grad_()
    with pytest.warns(FallbackWarning, match="no gradient to cos"):
        q, _ = compiled(**arguments)
    torch.testing.assert_close(q, F.rope(**arguments)[0])


def test_first_call_of_a_process_may_be_compiled():
    """The operators are then registered in the middle of a trace."""
    script = """
import torch, fusedlm.functional as F
x = torch.randn(4, 8)
assert torch.equal(torch.compile(F.gelu, fullgraph=True, backend="eager")(x), F.gelu(x))
"""
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize("tracer", ["make_fx", "export"])
def test_traced_graphs_hold_the_kernels(tracer):
    class Norm(torch.nn.Module):
        def forward(self, x, weight):
            return F.rms_norm(x, weight)

    traced, other = ((torch.randn(4, 8), torch.randn(8)) for _ in range(2))
    with torch.no_grad():
        graph = make_fx(Norm())(*traced) if tracer == "make_fx" else torch.export.export(Norm(), traced).module()
        with kernel_calls() as calls:
            result = graph(*other)
    assert calls == {"norm_forward": 1}
    assert torch.equal(result, F.rms_norm(*other))

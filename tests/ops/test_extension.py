"""The raw extension: nothing that a caller passes can crash it."""

import re
import types
from unittest import mock

import numpy
import pytest
import torch

import fusedlm.functional as F
from fusedlm import _C
from fusedlm._ops.torch_library import TORCH

from .examples import example
from .harness import as_tuple, evaluate, keywords_of, transposed


def raw_calls(name, device):
    """(kernel, arguments) for the two passes of an example."""
    arguments = example(name, device, torch.bfloat16)
    upstream = [torch.ones_like(output) for output in as_tuple(getattr(F, name)(**arguments))]
    calls, launch = [], TORCH.launch

    def recording(kernel, given):
        calls.append((kernel, keywords_of(kernel, given)))
        launch(kernel, given)

    with mock.patch.object(TORCH, "launch", recording):
        evaluate(getattr(F, name), arguments, upstream, frozen=("cos", "sin"))
    assert len(calls) == 2
    return calls


def freed(tensor):
    tensor = tensor.detach().clone()
    tensor.untyped_storage().resize_(0)
    return tensor


def longer(tensor):
    return torch.cat((tensor, tensor[:1])) if tensor.ndim else tensor[None]


DAMAGE = {
    "string": (lambda tensor: "tensor", TypeError, "is of type <class 'str'>"),
    "float64": (torch.Tensor.double, TypeError, "has dtype float64"),
    "uint8": (lambda tensor: tensor.new_zeros(tensor.shape, dtype=torch.uint8), TypeError, "has dtype uint8"),
    "extra-dimension": (lambda tensor: torch.stack([tensor] * 7), ValueError, "has shape"),
    "longer": (longer, ValueError, ", but"),
    "freed": (freed, ValueError, "has no data"),
    "meta": (lambda tensor: tensor.to("meta"), ValueError, "cannot be exported through DLPack"),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_every_tensor_is_checked(device, name, damage):
    change, error, message = DAMAGE[damage]
    for kernel, arguments in raw_calls(name, device):
        for key, tensor in arguments.items():
            if torch.is_tensor(tensor):
                with pytest.raises(error, match=re.escape(message)):
                    kernel(**arguments | {key: change(tensor)}, matmul=TORCH.matmul)


def test_any_tensor_may_be_none(device, name):
    """An optional one is done without, and a required one is named."""
    for kernel, arguments in raw_calls(name, device):
        errors = []
        for key in (key for key, value in arguments.items() if torch.is_tensor(value)):
            try:
                TORCH.launch(kernel, **arguments | {key: None})
            except TypeError as error:
                errors.append(str(error))
            except ValueError as error:
                assert re.fullmatch(
                    r"(sum|dup|d\w*bias\w*|dA_log) was given without (residual|up|bias|A_log)", str(error)
                )
        assert len(errors) >= 2
        assert all(re.fullmatch(r"\w+ must be a tensor, but none was given", error) for error in errors)


def test_workspace_protocol(device):
    (kernel, arguments), _ = raw_calls("cross_entropy", device)
    loss = arguments["loss"].detach()
    expected = loss.clone()
    loss.fill_(7)
    needed = kernel(**arguments)
    assert needed > 0
    assert loss == 7

    workspace = torch.empty(needed + 1, dtype=torch.uint8, device=device)
    with pytest.raises(ValueError, match=f"workspace has {needed - 1} bytes, but {needed} are needed"):
        kernel(**arguments, workspace=workspace[2:])
    with pytest.raises(TypeError, match="workspace has dtype float32, but must be uint8"):
        kernel(**arguments, workspace=workspace.float())
    assert kernel(**arguments, workspace=workspace[1:]) == 0
    assert loss == expected


def test_combinations_that_the_kernels_do_not_serve(device):
    _, (norm_backward, arguments) = raw_calls("rms_norm", device)
    with pytest.raises(ValueError, match="x and y were both given"):
        norm_backward(**arguments | {"y": arguments["x"]})

    (forward, arguments), _ = raw_calls("cross_entropy", device)
    with pytest.raises(ValueError, match=r"reduction is 2, but the entropy needs 0 \(none\)"):
        forward(**arguments | {"entropy": torch.zeros((), device=device)})

    (forward, arguments), _ = raw_calls("linear_cross_entropy", device)
    with pytest.raises(ValueError, match="cannot be saved when class_weight is given"):
        forward(**arguments | {"class_weight": torch.ones(50, device=device)}, matmul=TORCH.matmul)


def test_an_input_in_another_layout_is_copied_if_the_caller_allows(device):
    x, y = torch.randn(4, 8, device=device), torch.empty(4, 8, device=device)
    with pytest.raises(ValueError, match=r"up has shape \[4, 8\], strides \[1, 4\]"):
        _C.activation_forward(gate=x, up=transposed(x), y=y)
    TORCH.launch(_C.activation_forward, gate=x, up=transposed(x), y=y)
    assert torch.equal(y, F.swiglu(x, x))


def test_an_output_is_never_replaced_by_a_copy(device, name):
    """Each output gets every second element of a buffer. A kernel that takes that must fill the buffer itself."""
    for kernel, arguments in raw_calls(name, device):
        written = [key for key, _, access, _ in _C.parameters(kernel.__name__) if access != "in"]
        outputs = [key for key in written if arguments.get(key) is not None and arguments[key].numel() > 1]
        assert outputs
        for key in outputs:
            spread, copy = torch.stack([arguments[key].detach()] * 2, -1)[..., 0], mock.Mock(wraps=TORCH.copy)
            with pytest.raises(ValueError, match=f"^{key} has shape .*, strides"):
                kernel(**arguments | {key: spread}, copy=copy, allocate=TORCH.workspace, matmul=TORCH.matmul)
            assert all(call.args[0] is not spread for call in copy.call_args_list)


def test_a_dict_may_hold_more_than_the_arguments_and_be_emptied_meanwhile():
    x, y = torch.randn(4, 8), torch.empty(4, 8)
    given = {"gate": x.clone(), "up": transposed(x), "y": y, "remark": object()}
    assert _C.activation_forward(given, copy=lambda tensor: given.clear() or tensor.contiguous()) == 0
    assert torch.equal(y, F.swiglu(x, x))
    with pytest.raises(TypeError, match="unexpected keyword argument 'y'"):
        _C.activation_forward({"gate": x}, y=y)


def test_the_tables_are_exported():
    accesses = [("dy", "Tensor", "in"), ("padding_id", "int", "in"), ("dweight", "Tensor", "in-out")]
    assert set(accesses) < {row[:3] for row in _C.parameters("embedding_backward")}
    with pytest.raises(ValueError, match="there is no operation named 'norm'"):
        _C.parameters("norm")


def test_read_only_output():
    x, y = numpy.ones(8, numpy.float32), numpy.frombuffer(bytes(32), numpy.float32)
    with pytest.raises(ValueError, match="y is read-only"):
        _C.activation_forward(gate=x, function=0, y=y)


def test_sizes_that_no_memory_could_hold():
    x = torch.ones(1).expand(1 << 24, 1 << 24)
    with pytest.raises(ValueError, match="x has sizes or strides that no memory could hold"):
        _C.activation_forward(gate=x, function=0, y=x)


def test_bad_calls():
    x = torch.ones(8)
    with pytest.raises(TypeError, match="takes its arguments by name"):
        _C.activation_forward(x, None, 0, x.clone())
    with pytest.raises(TypeError, match="y must be a tensor, but none was given"):
        _C.activation_forward(gate=x)
    with pytest.raises(TypeError, match="unexpected keyword argument 'thread'"):
        _C.activation_forward(gate=x, function=0, y=x.clone(), thread=2)
    with pytest.raises(ValueError, match="function is 99, but must be 0"):
        _C.activation_forward(gate=x, function=99, y=x.clone())
    with pytest.raises(TypeError, match=f"function is {1 << 70}, but must be a 64-bit integer"):
        _C.activation_forward(gate=x, function=1 << 70, y=x.clone())
    with pytest.raises(ValueError, match="the instruction set is 'mmx', but this CPU runs"):
        _C.set_cpu_isa("mmx")


@pytest.mark.parametrize("threads", [-1, 0, 7])
def test_any_thread_count(threads):
    x, y = torch.randn(300, 1000), torch.empty(300, 1000)
    _C.activation_forward(gate=x, function=2, y=y, threads=threads)
    assert torch.equal(y, F.gelu(x))


def test_matmul_callback_that_is_missing_or_fails():
    (kernel, arguments), _ = raw_calls("linear_cross_entropy", "cpu")
    workspace = torch.empty(1 << 16, dtype=torch.uint8)
    with pytest.raises(ValueError, match="needs a matmul callback"):
        kernel(**arguments, workspace=workspace)
    with pytest.raises(ZeroDivisionError):
        kernel(**arguments, workspace=workspace, matmul=lambda *_: 1 / 0)


def test_describe_turns_down_what_it_cannot_follow():
    kinds = torch.nn.Module, (torch.Tensor,), (), ()
    cycle = []
    cycle.append(cycle)
    for root in (cycle, [0] * 2**23, torch.empty(2, device="meta"), torch.ones(2).to_sparse()):
        assert _C.describe(root, *kinds) is None
    for arguments in ((), (0, 0, (), (), ()), (0, int, [], (), ()), (0, int, (), (), ("a",) * 9), (0, *kinds, ())):
        with pytest.raises(TypeError, match="takes an object"):
            _C.describe(*arguments)


def test_unchanged_compares_bindings_settings_and_configs():
    root = torch.nn.Sequential(torch.nn.Dropout(0.5))
    root[0].config = types.SimpleNamespace(sizes=[1, 2])
    part = ("0",), torch.nn.Dropout, (("p", 0.5), ("absent", None)), ("options",), {"sizes": [1, 2]}
    bindings = (torch, "cat", torch.cat), (torch.nn.Dropout, "forward", torch.nn.Dropout.forward), (types, "no", None)
    assert _C.unchanged(bindings) and _C.unchanged(bindings, root, (part,))
    for binding in ((torch, "cat", torch.stack), (types, "no", True), (torch, [], None), (torch,), None):
        assert not _C.unchanged((*bindings, binding))
    others = [("1",), ([],), None], [torch.nn.Module], [(("p", 0.25),), (("training", 1),), (("no", 0),), (0,), 0]
    for index, values in enumerate((*others, [None], [{"sizes": [1, 3]}, None])):
        for value in values:
            assert not _C.unchanged((), root, ((*part[:index], value, *part[index + 1 :]),))
    assert not _C.unchanged((), 0, (part,))
    for arguments in ((), ([],), ((), root), ((), root, [])):
        with pytest.raises(TypeError, match="takes a tuple"):
            _C.unchanged(*arguments)

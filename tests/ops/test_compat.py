"""Each private symbol of torch still means what fusedlm takes it to."""

import importlib.util
import weakref

import pytest
import torch
from torch.autograd import forward_ad
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from fusedlm._compat import torch as compat


@pytest.mark.parametrize(
    ("owner", "name", "message"),
    [
        (torch._C, "_is_cow_tensor", "does not support torch .*_is_cow_tensor"),
        (torch.Tensor, "__dlpack_c_exchange_api__", "needs torch>=2.10"),
    ],
)
def test_a_missing_symbol_is_a_version_error(monkeypatch, owner, name, message):
    monkeypatch.delattr(owner, name)
    with pytest.raises(ImportError, match=message):
        compat.__spec__.loader.exec_module(importlib.util.module_from_spec(compat.__spec__))


def test_modes_are_seen():
    assert (compat.dispatch_mode_count(), compat.function_mode_count()) == (0, 0)
    with TorchFunctionMode() as mode:
        assert (compat.function_mode_count(), compat.function_modes()) == (1, [mode])
    with FlopCounterMode(display=False):
        assert compat.dispatch_mode_count() == len(compat.dispatch_modes()) == 1
        with compat.without_dispatch_modes():
            assert compat.dispatch_mode_count() == 0


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_transforms_tracing_and_autocast_are_seen():
    seen = []

    def note(x):
        seen.append((compat.is_transformed(), bool(compat.jit_tracing_state()), compat.is_any_autocast_enabled()))
        return x + 1

    x = note(torch.ones(2))
    torch.vmap(note)(x)
    with forward_ad.dual_level():
        note(x)
    torch.autocast("cpu")(note)(x)
    assert seen == [(0, 0, 0), (1, 0, 0), (1, 0, 0), (0, 0, 1)]
    if hasattr(torch.jit, "trace"):
        torch.jit.trace(note, x, check_trace=False)
        assert seen[-1] == (0, 1, 0)


def test_the_backward_pass_is_seen():
    seen = []

    class Double(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            compat.mark_constant(ctx, constant := x + 1)
            return 2 * x, constant

        @staticmethod
        def backward(ctx, dy, dconstant):
            seen.append((compat.backward_pass_id() >= 0, compat.keeps_graph(), dconstant))
            return 2 * dy

    y, constant = compat.bare_apply(Double)(x := torch.ones((), requires_grad=True))
    y.backward(retain_graph=True)
    y.backward()
    assert seen == [(True, True, None), (True, False, None)]
    assert (x.grad, constant.requires_grad, compat.backward_pass_id()) == (4, False, -1)
    assert compat.saved_tensors_hooks(False) is None
    with torch.autograd.graph.saved_tensors_hooks(abs, id):
        assert compat.saved_tensors_hooks(False) == (abs, id)


@pytest.mark.parametrize(("reentrant", "runs"), [(False, ["FIRST_RUN", "SECOND_RUN"]), (True, ["NONE", "REENTRANT"])])
def test_the_runs_of_a_checkpoint_are_told_apart(reentrant, runs):
    seen = []

    def square(x):
        seen.append(compat.current_checkpoint().name)
        return x * x

    checkpoint(square, torch.ones((), requires_grad=True), use_reentrant=reentrant).backward()
    assert seen == runs and compat.current_checkpoint() is compat.Checkpoint.NONE


def test_a_checkpoints_hook_lasts_for_as_long_as_it_may_run_again():
    hooks = []

    def square(x):
        hooks.append(weakref.ref(compat.saved_tensors_hooks(False)[1]))
        return x * x

    y = checkpoint(square, torch.ones((), requires_grad=True), use_reentrant=False)
    y.backward(retain_graph=True)
    assert hooks[0]() is not None
    y.backward()
    assert hooks[0]() is None


def test_writes_are_seen():
    x = torch.ones(2)
    compat.lazy_clone(x)
    assert (compat.is_copy_on_write(x), compat.version_of(x)) == (True, 0)
    x.add_(1)
    assert (compat.is_copy_on_write(x), compat.version_of(x)) == (False, 1)
    with torch.inference_mode():
        assert compat.version_of(torch.ones(2)) is None


def test_a_wrapper_has_no_memory():
    class Shell(torch.Tensor):
        __torch_function__ = compat.no_torch_function
        __torch_dispatch__ = classmethod(lambda *_, **__: NotImplemented)

    compat.forbid_data_ptr(shell := compat.make_wrapper_subclass(Shell, (2, 3)), "nothing here")
    assert shell.shape == (2, 3)
    with pytest.raises(RuntimeError, match="nothing here"):
        shell.untyped_storage().data_ptr()


def test_trees_stand_ins_and_assertions():
    assert compat.stock_sdpa is torch.nn.functional.scaled_dot_product_attention
    assert compat.tree_leaves(compat.tree_map_only(int, str, {"a": [1, None]})) == ["1", None]
    assert "add" in vars(compat.TensorBase)
    with torch._subclasses.FakeTensorMode():
        fake = torch.ones(1)
    assert compat.is_fake(fake) and type(fake) in compat.STAND_IN_TYPES and not compat.is_fake(torch.ones(1))
    with pytest.raises(RuntimeError, match="why"):
        compat.assert_async(torch.tensor(False), "why")


def test_the_switch_for_split_k_is_seen():
    matmul = torch.backends.cuda.matmul
    matmul.allow_bf16_reduced_precision_reduction = False, False
    try:
        assert (compat.bfloat16_reduction()[1], compat.float16_reduction()[1]) == (False, True)
    finally:
        matmul.allow_bf16_reduced_precision_reduction = True


def test_only_a_functions_forward_is_inside_one():
    seen = []

    class Noting(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            seen.append(compat.is_inside_function())
            return x.clone()

    Noting.apply(torch.ones(1))
    for mode in (torch.enable_grad, torch.no_grad, torch.inference_mode):
        with mode():
            seen.append(compat.is_inside_function())
    assert seen == [True, False, False, False]

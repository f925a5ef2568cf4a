"""Torch's private symbols, under names of ours. Aliases cost nothing, and Dynamo knows them as it does the originals.

Each is here because torch has no public way to ask, or only one that is several times slower. If a release drops
one, importing this fails with the version in the message. tests/ops/test_compat.py notices a change of meaning.
"""

import enum
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.nn.modules import module

from fusedlm._fallback import run_while_tracing

if not hasattr(Tensor, "__dlpack_c_exchange_api__"):  # through which the kernels find the current stream
    raise ImportError(f"fusedlm needs torch>=2.10, but {torch.__version__} is installed")

try:
    from torch._subclasses import fake_tensor, functional_tensor
    from torch.utils import _python_dispatch, _pytree

    STAND_IN_TYPES = fake_tensor.FakeTensor, functional_tensor.FunctionalTensor  # for tensors, while tracing
    is_fake = fake_tensor.is_fake
    tree_leaves, tree_map_only = _pytree.tree_leaves, _pytree.tree_map_only
    TensorBase = torch._C.TensorBase
    stock_sdpa = torch._C._nn.scaled_dot_product_attention

    # What intercepts calls
    dispatch_mode_count, function_mode_count = torch._C._len_torch_dispatch_stack, torch._C._len_torch_function_stack
    dispatch_modes = _python_dispatch._get_current_dispatch_mode_stack
    function_modes = torch.overrides._get_current_function_mode_stack
    without_dispatch_modes = _python_dispatch._disable_current_modes
    without_subclass_overrides = torch._C.DisableTorchFunctionSubclass
    no_torch_function = torch._C._disabled_torch_function_impl
    jit_tracing_state = torch._C._get_tracing_state
    is_any_autocast_enabled = torch._C._is_any_autocast_enabled
    _is_forward_ad_enabled = torch._C._is_fwd_grad_enabled
    _is_functorch_active = torch._C._are_functorch_transforms_active
    GLOBAL_HOOKS = (  # those on all modules
        module._global_forward_hooks,
        module._global_forward_pre_hooks,
        module._global_backward_hooks,
        module._global_backward_pre_hooks,
    )

    # Autograd
    backward_pass_id = torch._C._current_graph_task_id  # -1 outside one
    keeps_graph = torch._C._autograd._get_current_graph_task_keep_graph
    saved_tensors_hooks = torch._C._autograd._top_saved_tensors_default_hooks
    keeping_versions = torch.autograd.grad_mode._unsafe_preserve_version_counter  # of a tuple of tensors

    # Storage
    is_copy_on_write, lazy_clone = torch._C._is_cow_tensor, torch._lazy_clone
    make_wrapper_subclass = Tensor._make_wrapper_subclass
    _set_data_ptr_error = torch._C._set_storage_data_ptr_access_error_msg
    assert_async = torch._assert_async

    _frames: Any = torch._C._dynamo.eval_frame
    _set_strategy, _SKIP = _frames.set_code_exec_strategy, _frames._FrameAction.SKIP
    _ALL_EAGER = _frames._FrameExecStrategy(_SKIP, _SKIP)  # for a frame, and for those that it calls
    _guards: Any = torch._C._dynamo.guards
    _allocators = _guards._empty_strided_cpu, _guards._empty_strided_cuda
    alias = _guards._reinterpret_tensor  # (tensor, sizes, strides, offset); no view to autograd

    # Whether cuBLAS may reduce in 16 bits, and whether it may split K
    bfloat16_reduction = torch._C._get_cublas_allow_bf16_reduced_precision_reduction
    float16_reduction = torch._C._get_cublas_allow_fp16_reduced_precision_reduction
except (ImportError, AttributeError) as error:
    raise ImportError(f"this fusedlm does not support torch {torch.__version__}: {error}. Upgrade fusedlm.") from error

FSDP_CHILD = "_fsdp_wrapped_module"  # the name under which FSDP's wrapper holds its module
COMPILED_CHILD = "_orig_mod"  # and torch.compile's
WRAPPED_CHILDREN = (FSDP_CHILD, COMPILED_CHILD, "_checkpoint_wrapped_module")
COMPILED_FUNCTION = "_torchdynamo_orig_callable"  # where torch.compile's wrapper of a function holds it


def is_transformed() -> bool:
    """Whether a torch.func transform or forward-mode differentiation is under way."""
    return _is_functorch_active() or forward_ad._current_level >= 0


class Checkpoint(enum.Enum):
    NONE = enum.auto()  # or the first run of a reentrant one, which saves nothing
    FIRST_RUN = enum.auto()  # of one that is not reentrant, which notes only the shapes and dtypes of what is saved
    SECOND_RUN = enum.auto()  # which stops once the last of those has been saved
    REENTRANT = enum.auto()  # its second run, or any other forward pass within a backward pass


def current_checkpoint() -> Checkpoint:
    """Which gets what is saved now. Under torch.compile there seems to be none."""
    if torch.compiler.is_compiling():
        return Checkpoint.NONE
    if (hooks := saved_tensors_hooks(False)) is None:
        return Checkpoint.NONE if backward_pass_id() == -1 else Checkpoint.REENTRANT
    if getattr(hooks[0], "__module__", "") != "torch.utils.checkpoint":
        return Checkpoint.NONE
    return Checkpoint.FIRST_RUN if hooks[0].__qualname__.startswith("_checkpoint_hook.") else Checkpoint.SECOND_RUN


def is_inside_function() -> bool:
    """Whether an autograd Function's forward is running, as in the first pass of a reentrant checkpoint."""
    return not (_is_forward_ad_enabled() or torch.is_inference_mode_enabled())


def is_fsdp_managed(module: torch.nn.Module) -> bool:
    return getattr(module, "_is_fsdp_managed_module", False)


@run_while_tracing
def is_one_graph() -> bool:
    """Whether torch.compile or torch.export, one of which is tracing, must do so without a graph break."""
    from torch._dynamo.symbolic_convert import InstructionTranslator

    try:
        return bool(InstructionTranslator.current_tx().one_graph)
    except AttributeError:  # Dynamo is not running: torch.export traces by itself
        return True


def version_of(tensor: Tensor) -> int | None:
    """A count of in-place writes, which an inference tensor does not keep."""
    return None if tensor.is_inference() else tensor._version


def allocator(beside: Tensor) -> Callable[[Any, Any, torch.dtype], Tensor]:
    """Takes sizes, strides and a dtype. Inductor's allocators pass the dispatcher by, but know only the current GPU."""
    if beside.is_cpu or beside.get_device() == torch._C._cuda_getDevice():
        return _allocators[beside.is_cuda]
    return lambda shape, strides, dtype: beside.new_empty(shape, dtype=dtype)


def stream_of(tensor: Tensor) -> tuple[int, int]:
    """The index of its device, and the address of the current stream there."""
    index = tensor.get_device()
    return index, torch._C._cuda_getCurrentRawStream(index) if tensor.is_cuda else 0


def forbid_data_ptr(tensor: Tensor, message: str) -> None:
    """Makes native code that asks for the tensor's memory raise this."""
    with without_subclass_overrides():
        _set_data_ptr_error(Tensor.untyped_storage(tensor)._cdata, message)


def bare_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """For a caller that `can_call_directly`. The Python half of `apply` serves torch.func, and takes the longer."""
    return super(torch.autograd.Function, function).apply  # type: ignore[misc]


def gradient_hooks(tensor: Tensor) -> Any:
    """Its own table of them, which outlives it for as long as its graph does."""
    return tensor._backward_hooks


def ends_backward_pass(tensor: Tensor) -> bool:
    """In one of its hooks: whether `autograd.grad` takes its gradient, and goes no further."""
    nodes = [node for node, _ in tensor.grad_fn.next_functions if node is not None]  # type: ignore[union-attr]
    will_run = torch._C._will_engine_execute_node  # it cannot be asked about a leaf
    return not any(hasattr(node, "variable") or will_run(node) for node in nodes)


@run_while_tracing
def _fails_to_add_none() -> bool:
    autograd: Any = sys.modules.get("torch._dynamo.compiled_autograd")
    return bool(autograd and autograd.in_compiled_autograd_region and not hasattr(autograd, "_accumulate_gradients"))


def no_gradients(ctx: Any, first: int = 0) -> tuple[Tensor | None, ...]:
    """None for each of a Function's inputs from `first` on, where other nodes give those their gradients.

    Torch 2.11's compiled autograd would add the None to the others and raise, so it gets zeros.
    """
    needs = ctx.needs_input_grad
    if not _fails_to_add_none():
        return (None,) * (len(needs) - first)
    inputs = [node._input_metadata[place] for node, place in ctx.next_functions if node is not None]
    zeros = (torch.zeros((), dtype=x.dtype, device=x.device).expand(x.shape) for x in inputs)
    return tuple(next(zeros) if need else None for need in needs)[first:]


def share_on_bound(are_tensors: bool) -> float:
    """Of its gradient, that `clamp` passes to a value exactly on a bound. It depends on the release, and the bounds."""
    with torch.inference_mode(False), torch.enable_grad():
        x = torch.ones((), device="cpu", requires_grad=True)
        y = x.clamp(-x.detach(), x.detach()) if are_tensors else x.clamp(-1, 1)
        return torch.autograd.grad(y, x)[0].item()


def mark_constant(ctx: Any, *outputs: Tensor) -> None:
    """`mark_non_differentiable`, after which the backward pass would otherwise begin by filling zeros for each."""
    ctx.mark_non_differentiable(*outputs)
    ctx._materialize_non_diff_grads = False


def compiled_only_inline(function: Callable[..., Any]) -> Callable[..., Any]:
    """torch.compile traces it as part of a caller's graph, but never starts a graph in it or in what it calls."""
    _set_strategy(function.__code__, _ALL_EAGER)
    return function

"""A tensor whose values are computed only if someone reads them.

Stock code passes masks and logits around as tensors. Handing it one of these saves the memory when only our kernels
look inside, and is still right when anything else does.
"""

from __future__ import annotations

from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

Self = TypeVar("Self", bound="Deferred")
aten = torch.ops.aten

UNTRACEABLE = "lazy logits have no memory for a graph to read: clone them, or call the model with skip_logits=False"
_NO_MEMORY = (
    "this tensor is computed when it is read, so it has no memory to hand to native code or to another tensor's "
    "`.data`. Clone it, or call the model with skip_logits=False."
)


def keeps_whole(tensor: Tensor, operation: Any, operands: tuple[Any, ...]) -> bool:
    """Whether the operation gives a view of all of the tensor, in its own shape."""
    if operation is aten.slice.Tensor:
        dim, start, stop, step = operands + (0, None, None, 1)[len(operands) :]
        return slice(start, stop, step).indices(tensor.size(dim)) == (0, tensor.size(dim), 1)
    if operation in (aten.view.default, aten.reshape.default):
        sizes = operands[0]
        return len(sizes) == tensor.dim() and all(
            new in (-1, old) for new, old in zip(sizes, tensor.shape, strict=True)
        )
    return operation in (aten.detach.default, aten.alias.default)


class Deferred(Tensor):
    """Has a shape, a dtype and a place in the autograd graph, but no storage. Operations on it see `compute()`."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    @torch.compiler.disable  # type: ignore[untyped-decorator]  # a compiled caller would warn that it cannot trace this
    def shell(cls: type[Self], shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Self:
        shell = Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=device)
        with torch._C.DisableTorchFunctionSubclass():  # or native code such as to_dlpack would be handed NULL
            torch._C._set_storage_data_ptr_access_error_msg(Tensor.untyped_storage(shell)._cdata, _NO_MEMORY)
        return shell

    def compute(self) -> Tensor:
        """The values, outside autograd: the same contiguous tensor on every call."""
        raise NotImplementedError

    def postpone(self, operation: Any, operands: tuple[Any, ...], options: dict[str, Any]) -> Tensor | None:
        """The result of `operation(self, *operands, **options)`, if that can be deferred too."""
        return None

    @classmethod
    @torch.compiler.disable  # type: ignore[untyped-decorator]  # a compiled caller must not trace the bookkeeping
    def __torch_dispatch__(
        cls, operation: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if args and isinstance(args[0], Deferred):
            result = args[0].postpone(operation, args[1:], kwargs)
            if result is not None:
                return result
        args, kwargs = tree_map_only(Deferred, lambda tensor: tensor.compute(), (args, kwargs))
        return operation(*args, **kwargs)

    # These reach for the storage without passing through the dispatcher.

    def _plain(self) -> Tensor:
        return self.compute().detach().requires_grad_(self.requires_grad)

    def data_ptr(self) -> int:
        return self.compute().data_ptr()

    def untyped_storage(self) -> Any:
        return self.compute().untyped_storage()

    def tolist(self) -> Any:
        return self.compute().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        return self._plain().numpy(force=force)

    def __dlpack__(self, **options: Any) -> Any:
        return self._plain().__dlpack__(**options)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._plain().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self._plain().__deepcopy__(memo)

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self._plain())

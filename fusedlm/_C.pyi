"""The raw extension. csrc/python/operations.c lists each operation's parameters, and fusedlm.h their meaning."""

from collections.abc import Callable
from typing import Any, Protocol

CUDA_ARCHITECTURES: str
LOGITS_ALIGNMENT: int
RANK_ALIGNMENT: int

class _Operation(Protocol):
    def __call__(
        self,
        *parameters: Any,
        workspace: Any = None,
        allocate: Callable[[Any, int], Any] | None = None,
        threads: int = 1,
        stream: int | None = None,
        matmul: Callable[..., object] | None = None,
        copy: Callable[[Any], Any] | None = None,
        no_split_k: int = 0,
        **named: Any,
    ) -> int:
        """Returns 0 once the operation has run, or the bytes of workspace to call it again with."""

norm_forward: _Operation
norm_backward: _Operation
rope: _Operation
rope_tables: _Operation
activation_forward: _Operation
activation_backward: _Operation
clamped_swiglu_forward: _Operation
clamped_swiglu_backward: _Operation
embedding_backward: _Operation
attention_forward: _Operation
attention_backward: _Operation
mlp_half_forward: _Operation
mlp_half_backward: _Operation
attention_half_forward: _Operation
attention_half_backward: _Operation
cross_entropy_forward: _Operation
cross_entropy_backward: _Operation
head_forward: _Operation
head_backward: _Operation
draw: _Operation
decoder_begin: _Operation
decoder_add_attention: _Operation
decoder_add_mlp: _Operation
decoder_step: _Operation
fake_quantize_forward: _Operation
fake_quantize_backward: _Operation
absolute_max: _Operation
histogram: _Operation
int8_linear: _Operation
encoder_layer: _Operation

def call_counts() -> dict[str, int]: ...
def new_decoder() -> object: ...
def cpu_isa() -> str: ...
def cpu_isas() -> list[str]: ...
def set_cpu_isa(name: str, /) -> None: ...
def cuda_obstacle(index: int, /) -> str | None: ...
def set_cuda_kernel_family(name: str, /) -> str: ...
def set_cuda_shared_memory_cap(limit_bytes: int, /) -> None: ...
def describe(
    root: object,
    module_type: type,
    tensor_types: tuple[type, ...],
    ignored: tuple[str, ...],
    kept: list[Any] | None = None,
    /,
) -> tuple[bytes, tuple[Any, ...]] | None: ...

"""The raw extension. fusedlm.h gives each parameter's meaning, and csrc/python/call.c that of the `context`."""

from collections.abc import Sequence
from typing import Any, TypeAlias

_In: TypeAlias = Any  # a tensor, a NumPy array, a DLPack capsule or None
_Out: TypeAlias = Any
_InOut: TypeAlias = Any
_Struct: TypeAlias = dict[str, Any]

CUDA_ARCHITECTURES: str
LOGITS_ALIGNMENT: int
RANK_ALIGNMENT: int

def parameters(operation: str, /) -> list[tuple[str, str, str, list[Any]]]: ...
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
def unchanged(bindings: tuple[Any, ...], module: object = None, parts: tuple[Any, ...] = (), /) -> bool: ...

# csrc/python/write_stub.py writes the rest.
# fmt: off
def absolute_max(*, x: _In = ..., mask: _In = ..., amax: _Out = ..., **context: Any) -> int: ...
def activation_backward(*, dy: _In = ..., gate: _In = ..., up: _In = ..., function: int | None = ..., dgate: _Out = ...,
    dup: _Out = ..., **context: Any) -> int: ...
def activation_forward(*, gate: _In = ..., up: _In = ..., function: int | None = ..., y: _Out = ...,
    **context: Any) -> int: ...
def attention_backward(*, dout: _In = ..., out: _In = ..., lse: _In = ..., q: _In = ..., k: _In = ..., v: _In = ...,
    sinks: _In = ..., key_mask: _In = ..., key_range: _In = ..., cu_seqlens: _In = ..., cu_seqlens_k: _In = ...,
    seed: _In = ..., causal: bool | None = ..., window: int | None = ..., scale: float | None = ...,
    softcap: float | None = ..., dropout: float | None = ..., deterministic: bool | None = ..., dq: _Out = ...,
    dk: _Out = ..., dv: _Out = ..., dsinks: _Out = ..., **context: Any) -> int: ...
def attention_forward(*, q: _In = ..., k: _In = ..., v: _In = ..., sinks: _In = ..., key_mask: _In = ...,
    key_range: _In = ..., cu_seqlens: _In = ..., cu_seqlens_k: _In = ..., seed: _In = ..., causal: bool | None = ...,
    window: int | None = ..., scale: float | None = ..., softcap: float | None = ..., dropout: float | None = ...,
    out: _Out = ..., lse: _Out = ..., **context: Any) -> int: ...
def attention_half_backward(*, dy: _In = ..., dkeys: _In = ..., dprojected: _In = ..., x: _In = ..., lora_a: _In = ...,
    lora_b: _In = ..., weight: _In = ..., bias: _In = ..., seed: _In = ..., q_weight: _In = ..., k_weight: _In = ...,
    sinks: _In = ..., cos: _In = ..., sin: _In = ..., key_mask: _In = ..., key_range: _In = ..., cu_seqlens: _In = ...,
    cu_seqlens_k: _In = ..., projected: _In = ..., stats: _In = ..., branch: _In = ..., lowered: _In = ...,
    weights: _In = ..., attended: _In = ..., lse: _In = ..., dtype: int | None = ..., allow_tf32: bool | None = ...,
    lora_scale: float | None = ..., lora_dropout: float | None = ..., residual_dropout: float | None = ...,
    transposed: bool | None = ..., heads: int | None = ..., kv_heads: int | None = ..., eps: float | None = ...,
    weight_offset: float | None = ..., cast_before_weight: bool | None = ..., interleaved: bool | None = ...,
    causal: bool | None = ..., window: int | None = ..., scale: float | None = ..., softcap: float | None = ...,
    dropout: float | None = ..., deterministic: bool | None = ..., dx: _In = ..., dnorm_weight: _In = ...,
    dnorm_bias: _In = ..., dpost_weight: _In = ..., dpost_bias: _In = ..., dinput_weights: _In = ...,
    doutput_weight: _In = ..., dinput_biases: _In = ..., doutput_bias: _In = ..., dq_weight: _In = ...,
    dk_weight: _In = ..., dsinks: _In = ..., **context: Any) -> int: ...
def attention_half_forward(*, x: _In = ..., lora_a: _In = ..., lora_b: _In = ..., weight: _In = ..., bias: _In = ...,
    seed: _In = ..., q_weight: _In = ..., k_weight: _In = ..., sinks: _In = ..., cos: _In = ..., sin: _In = ...,
    key_mask: _In = ..., key_range: _In = ..., cu_seqlens: _In = ..., cu_seqlens_k: _In = ..., dtype: int | None = ...,
    allow_tf32: bool | None = ..., lora_scale: float | None = ..., lora_dropout: float | None = ...,
    residual_dropout: float | None = ..., transposed: bool | None = ..., heads: int | None = ...,
    kv_heads: int | None = ..., eps: float | None = ..., weight_offset: float | None = ...,
    cast_before_weight: bool | None = ..., interleaved: bool | None = ..., causal: bool | None = ...,
    window: int | None = ..., scale: float | None = ..., softcap: float | None = ..., dropout: float | None = ...,
    y: _In = ..., keys: _In = ..., projected: _In = ..., stats: _In = ..., branch: _In = ..., lowered: _In = ...,
    weights: _In = ..., attended: _In = ..., lse: _In = ..., **context: Any) -> int: ...
def clamped_swiglu_backward(*, dy: _In = ..., x: _In = ..., limit: float | None = ..., sharpness: float | None = ...,
    up_offset: float | None = ..., interleaved: bool | None = ..., inclusive: bool | None = ..., dx: _Out = ...,
    **context: Any) -> int: ...
def clamped_swiglu_forward(*, x: _In = ..., limit: float | None = ..., sharpness: float | None = ...,
    up_offset: float | None = ..., interleaved: bool | None = ..., inclusive: bool | None = ..., y: _Out = ...,
    **context: Any) -> int: ...
def cross_entropy_backward(*, dloss: _In = ..., dentropy: _In = ..., stats: _In = ..., logits: _In = ...,
    target: _In = ..., class_weight: _In = ..., ignore_index: int | None = ..., reduction: int | None = ...,
    label_smoothing: float | None = ..., z_loss: float | None = ..., softcap: float | None = ...,
    logit_scale: float | None = ..., token_scaling: bool | None = ..., dlogits: _Out = ..., **context: Any) -> int: ...
def cross_entropy_forward(*, logits: _In = ..., target: _In = ..., class_weight: _In = ...,
    ignore_index: int | None = ..., reduction: int | None = ..., label_smoothing: float | None = ...,
    z_loss: float | None = ..., softcap: float | None = ..., logit_scale: float | None = ...,
    token_scaling: bool | None = ..., loss: _Out = ..., entropy: _Out = ..., argmax: _Out = ..., stats: _Out = ...,
    **context: Any) -> int: ...
def decoder_add_attention(*, x: _In = ..., lora_a: _In = ..., lora_b: _In = ..., weight: _In = ..., bias: _In = ...,
    seed: _In = ..., dtype: int | None = ..., allow_tf32: bool | None = ..., lora_scale: float | None = ...,
    lora_dropout: float | None = ..., residual_dropout: float | None = ..., transposed: bool | None = ...,
    q_weight: _In = ..., k_weight: _In = ..., eps: float | None = ..., weight_offset: float | None = ...,
    cos: _In = ..., sin: _In = ..., interleaved: bool | None = ..., k: _In = ..., v: _In = ..., key_mask: _In = ...,
    window: int | None = ..., scale: float | None = ..., softcap: float | None = ..., decoder: object = ...,
    **context: Any) -> int: ...
def decoder_add_mlp(*, x: _In = ..., lora_a: _In = ..., lora_b: _In = ..., weight: _In = ..., bias: _In = ...,
    seed: _In = ..., dtype: int | None = ..., allow_tf32: bool | None = ..., lora_scale: float | None = ...,
    lora_dropout: float | None = ..., residual_dropout: float | None = ..., transposed: bool | None = ...,
    function: int | None = ..., gated: bool | None = ..., decoder: object = ..., **context: Any) -> int: ...
def decoder_begin(*, x: _In = ..., steps: int | None = ..., embedding: _In = ..., embedding_scale: float | None = ...,
    positions: _In = ..., weight: _In = ..., bias: _In = ..., logit_scale: float | None = ...,
    softcap: float | None = ..., repetition_penalty: float | None = ..., min_tokens: int | None = ...,
    temperature: float | None = ..., top_k: int | None = ..., top_p: float | None = ..., min_p: float | None = ...,
    pad_token: int | None = ..., noise: _In = ..., marks: _InOut = ..., state: _InOut = ..., logits: _Out = ...,
    scores: _Out = ..., decoder: object = ..., **context: Any) -> int: ...
def decoder_step(*, decoder: object = ..., **context: Any) -> int: ...
def draw(*, products: _In = ..., logit_scale: float | None = ..., softcap: float | None = ...,
    repetition_penalty: float | None = ..., min_tokens: int | None = ..., temperature: float | None = ...,
    top_k: int | None = ..., top_p: float | None = ..., min_p: float | None = ..., pad_token: int | None = ...,
    noise: _In = ..., marks: _InOut = ..., state: _InOut = ..., logits: _Out = ..., scores: _Out = ...,
    **context: Any) -> int: ...
def embedding_backward(*, dy: _In = ..., ids: _In = ..., order: _In = ..., padding_id: int | None = ...,
    dweight: _InOut = ..., **context: Any) -> int: ...
def encoder_layer(*, x: _In = ..., heads: int | None = ..., scale: float | None = ..., function: int | None = ...,
    key_mask: _In = ..., key_range: _In = ..., slots: _In = ..., cu_seqlens: _In = ..., tokens: int | None = ...,
    y: _In = ..., **context: Any) -> int: ...
def fake_quantize_backward(*, dy: _In = ..., x: _In = ..., amax: _In = ..., dx: _Out = ..., **context: Any) -> int: ...
def fake_quantize_forward(*, x: _In = ..., amax: _In = ..., y: _Out = ..., **context: Any) -> int: ...
def head_backward(*, dloss: _In = ..., dentropy: _In = ..., stats: _In = ..., dlogits: _In = ...,
    dhidden_sum: _In = ..., dweight_sum: _In = ..., dbias_sum: _In = ..., hidden: _In = ..., weight: _In = ...,
    bias: _In = ..., target: _In = ..., class_weight: _In = ..., ignore_index: int | None = ...,
    reduction: int | None = ..., label_smoothing: float | None = ..., z_loss: float | None = ...,
    softcap: float | None = ..., logit_scale: float | None = ..., token_scaling: bool | None = ...,
    chunk_bytes: int | None = ..., allow_tf32: bool | None = ..., dhidden: _Out = ..., dweight: _Out = ...,
    dbias: _Out = ..., **context: Any) -> int: ...
def head_forward(*, hidden: _In = ..., weight: _In = ..., bias: _In = ..., target: _In = ..., class_weight: _In = ...,
    ignore_index: int | None = ..., reduction: int | None = ..., label_smoothing: float | None = ...,
    z_loss: float | None = ..., softcap: float | None = ..., logit_scale: float | None = ...,
    token_scaling: bool | None = ..., chunk_bytes: int | None = ..., allow_tf32: bool | None = ..., loss: _Out = ...,
    entropy: _Out = ..., argmax: _Out = ..., stats: _Out = ..., dlogits: _Out = ..., dhidden_sum: _Out = ...,
    dweight_sum: _Out = ..., dbias_sum: _Out = ..., **context: Any) -> int: ...
def histogram(*, x: _In = ..., mask: _In = ..., bin_width: float | None = ..., counts: _InOut = ...,
    **context: Any) -> int: ...
def int8_linear(*, x: _In = ..., y: _In = ..., **context: Any) -> int: ...
def mlp_half_backward(*, dy: _In = ..., x: _In = ..., lora_a: _In = ..., lora_b: _In = ..., weight: _In = ...,
    bias: _In = ..., seed: _In = ..., projected: _In = ..., stats: _In = ..., branch: _In = ..., lowered: _In = ...,
    weights: _In = ..., dtype: int | None = ..., allow_tf32: bool | None = ..., lora_scale: float | None = ...,
    lora_dropout: float | None = ..., residual_dropout: float | None = ..., transposed: bool | None = ...,
    function: int | None = ..., gated: bool | None = ..., dx: _In = ..., dnorm_weight: _In = ..., dnorm_bias: _In = ...,
    dpost_weight: _In = ..., dpost_bias: _In = ..., dinput_weights: _In = ..., doutput_weight: _In = ...,
    dinput_biases: _In = ..., doutput_bias: _In = ..., **context: Any) -> int: ...
def mlp_half_forward(*, x: _In = ..., lora_a: _In = ..., lora_b: _In = ..., weight: _In = ..., bias: _In = ...,
    seed: _In = ..., dtype: int | None = ..., allow_tf32: bool | None = ..., lora_scale: float | None = ...,
    lora_dropout: float | None = ..., residual_dropout: float | None = ..., transposed: bool | None = ...,
    function: int | None = ..., gated: bool | None = ..., y: _In = ..., projected: _In = ..., stats: _In = ...,
    branch: _In = ..., lowered: _In = ..., weights: _In = ..., **context: Any) -> int: ...
def norm_backward(*, dy: _In = ..., dsum: _In = ..., x: _In = ..., y: _In = ..., weight: _In = ..., bias: _In = ...,
    stats: _In = ..., weight_offset: float | None = ..., centered: bool | None = ..., dx: _Out = ...,
    dweight: _Out = ..., dbias: _Out = ..., **context: Any) -> int: ...
def norm_forward(*, x: _In = ..., residual: _In = ..., weight: _In = ..., bias: _In = ..., eps: float | None = ...,
    weight_offset: float | None = ..., centered: bool | None = ..., cast_before_weight: bool | None = ...,
    y: _Out = ..., sum: _Out = ..., stats: _Out = ..., **context: Any) -> int: ...
def rope(*, q: _In = ..., k: _In = ..., cos: _In = ..., sin: _In = ..., interleaved: bool | None = ...,
    adjoint: bool | None = ..., q_out: _Out = ..., k_out: _Out = ..., **context: Any) -> int: ...
def rope_tables(*, frequencies: _In = ..., positions: _In = ..., scale: float | None = ..., cos: _Out = ...,
    sin: _Out = ..., **context: Any) -> int: ...

"""The raw extension. fusedlm.h gives each parameter's meaning, and csrc/python/call.c that of the `context`."""

from collections.abc import Sequence
from typing import Any, TypeAlias

_In: TypeAlias = Any  # a tensor, a NumPy array, a DLPack capsule or None
_Out: TypeAlias = Any
_InOut: TypeAlias = Any
_Struct: TypeAlias = dict[str, Any] | None
_Structs: TypeAlias = Sequence[_Struct] | None

CUDA_ARCHITECTURES: str
LOGITS_ALIGNMENT: int

def parameters(operation: str, /) -> list[tuple[str, str, str, list[Any]]]: ...
def call_counts() -> dict[str, int]: ...
def bind_half(half: dict[str, Any], /) -> tuple[object, int, int, int, int]: ...
def core_counts() -> dict[str, tuple[int, int]]: ...
def new_decoder() -> object: ...
def cpu_isa() -> str: ...
def cpu_isas() -> list[str]: ...
def set_cpu_isa(name: str, /) -> None: ...
def cuda_obstacle(index: int, /) -> str | None: ...
def delta_rule_slowness(key_dim: int, value_dim: int, /) -> str | None: ...
def set_cuda_kernel_family(name: str, /) -> str: ...
def set_cuda_shared_memory_cap(limit_bytes: int, /) -> None: ...
def describe(
    root: object,
    module_type: type,
    tensor_types: tuple[type, ...],
    record_types: tuple[type, ...],
    ignored: tuple[str, ...],
    kept: list[Any] | None = None,
    /,
) -> tuple[bytes, tuple[Any, ...]] | None: ...
def unchanged(bindings: tuple[Any, ...], module: object = None, parts: tuple[Any, ...] = (), /) -> bool: ...

# csrc/python/write_stub.py writes the rest.
# fmt: off
def absolute_max(arguments: _Struct = ..., /, *, x: _In = ..., mask: _In = ..., amax: _Out = ...,
    **context: Any) -> int: ...
def activation_backward(arguments: _Struct = ..., /, *, dy: _In = ..., gate: _In = ..., up: _In = ...,
    function: int | None = ..., dgate: _Out = ..., dup: _Out = ..., **context: Any) -> int: ...
def activation_forward(arguments: _Struct = ..., /, *, gate: _In = ..., up: _In = ..., function: int | None = ...,
    y: _Out = ..., **context: Any) -> int: ...
def attention_backward(arguments: _Struct = ..., /, *, dout: _In = ..., out: _In = ..., lse: _In = ..., q: _In = ...,
    k: _In = ..., v: _In = ..., sinks: _In = ..., key_mask: _In = ..., key_range: _In = ..., cu_seqlens: _In = ...,
    cu_seqlens_k: _In = ..., seed: _In = ..., causal: bool | None = ..., window: int | None = ...,
    scale: float | None = ..., softcap: float | None = ..., dropout: float | None = ...,
    deterministic: bool | None = ..., dq: _Out = ..., dk: _Out = ..., dv: _Out = ..., dsinks: _Out = ...,
    **context: Any) -> int: ...
def attention_forward(arguments: _Struct = ..., /, *, q: _In = ..., k: _In = ..., v: _In = ..., sinks: _In = ...,
    key_mask: _In = ..., key_range: _In = ..., cu_seqlens: _In = ..., cu_seqlens_k: _In = ..., seed: _In = ...,
    causal: bool | None = ..., window: int | None = ..., scale: float | None = ..., softcap: float | None = ...,
    dropout: float | None = ..., out: _Out = ..., lse: _Out = ..., **context: Any) -> int: ...
def clamped_swiglu_backward(arguments: _Struct = ..., /, *, dy: _In = ..., x: _In = ..., limit: float | None = ...,
    sharpness: float | None = ..., up_offset: float | None = ..., interleaved: bool | None = ...,
    inclusive: bool | None = ..., dx: _Out = ..., **context: Any) -> int: ...
def clamped_swiglu_forward(arguments: _Struct = ..., /, *, x: _In = ..., limit: float | None = ...,
    sharpness: float | None = ..., up_offset: float | None = ..., interleaved: bool | None = ...,
    inclusive: bool | None = ..., y: _Out = ..., **context: Any) -> int: ...
def conv_backward(arguments: _Struct = ..., /, *, dy: _In = ..., dfinal_state: _In = ..., x: _In = ...,
    weight: _In = ..., bias: _In = ..., initial_state: _In = ..., cu_seqlens: _In = ..., restarts: _In = ...,
    activates: bool | None = ..., dx: _Out = ..., dweight: _Out = ..., dbias: _Out = ..., dinitial_state: _Out = ...,
    **context: Any) -> int: ...
def conv_forward(arguments: _Struct = ..., /, *, x: _In = ..., weight: _In = ..., bias: _In = ...,
    initial_state: _In = ..., cu_seqlens: _In = ..., restarts: _In = ..., activates: bool | None = ..., y: _Out = ...,
    final_state: _Out = ..., **context: Any) -> int: ...
def cross_entropy_backward(arguments: _Struct = ..., /, *, dloss: _In = ..., dentropy: _In = ..., stats: _In = ...,
    logits: _In = ..., target: _In = ..., class_weight: _In = ..., ignore_index: int | None = ...,
    reduction: int | None = ..., label_smoothing: float | None = ..., z_loss: float | None = ...,
    softcap: float | None = ..., logit_scale: float | None = ..., token_scaling: bool | None = ..., dlogits: _Out = ...,
    **context: Any) -> int: ...
def cross_entropy_forward(arguments: _Struct = ..., /, *, logits: _In = ..., target: _In = ..., class_weight: _In = ...,
    ignore_index: int | None = ..., reduction: int | None = ..., label_smoothing: float | None = ...,
    z_loss: float | None = ..., softcap: float | None = ..., logit_scale: float | None = ...,
    token_scaling: bool | None = ..., loss: _Out = ..., entropy: _Out = ..., argmax: _Out = ..., stats: _Out = ...,
    **context: Any) -> int: ...
def decoder_add(arguments: _Struct = ..., /, *, halves: object = ..., pool: int | None = ...,
    page_offset: int | None = ..., decoder: object = ..., **context: Any) -> int: ...
def decoder_begin(arguments: _Struct = ..., /, *, x: _Out = ..., steps: int | None = ..., embedding: _In = ...,
    embedding_scale: float | None = ..., tokens: _In = ..., positions: _In = ..., norm: _Struct = ...,
    head: _Struct = ..., logit_scale: float | None = ..., softcap: float | None = ...,
    repetition_penalty: float | None = ..., min_tokens: int | None = ..., temperature: float | None = ...,
    top_k: int | None = ..., top_p: float | None = ..., min_p: float | None = ..., pad_token: int | None = ...,
    noise: _In = ..., marks: _InOut = ..., state: _InOut = ..., logits: _Out = ..., scores: _Out = ...,
    cache: _Struct = ..., decoder: object = ..., **context: Any) -> int: ...
def decoder_step(arguments: _Struct = ..., /, *, decoder: object = ..., **context: Any) -> int: ...
def delta_rule_backward(arguments: _Struct = ..., /, *, dout: _In = ..., dfinal_state: _In = ..., q: _In = ...,
    k: _In = ..., v: _In = ..., g: _In = ..., beta: _In = ..., A_log: _In = ..., dt_bias: _In = ...,
    initial_state: _In = ..., cu_seqlens: _In = ..., restarts: _In = ..., scale: float | None = ...,
    beta_limit: float | None = ..., l2_norm: bool | None = ..., dq: _Out = ..., dk: _Out = ..., dv: _Out = ...,
    dg: _Out = ..., dbeta: _Out = ..., dA_log: _Out = ..., ddt_bias: _Out = ..., dinitial_state: _Out = ...,
    **context: Any) -> int: ...
def delta_rule_forward(arguments: _Struct = ..., /, *, q: _In = ..., k: _In = ..., v: _In = ..., g: _In = ...,
    beta: _In = ..., A_log: _In = ..., dt_bias: _In = ..., initial_state: _In = ..., cu_seqlens: _In = ...,
    restarts: _In = ..., scale: float | None = ..., beta_limit: float | None = ..., l2_norm: bool | None = ...,
    out: _Out = ..., final_state: _Out = ..., **context: Any) -> int: ...
def divergence_backward(arguments: _Struct = ..., /, *, dloss: _In = ..., stats: _In = ..., comparison: _In = ...,
    dhidden_sum: _In = ..., dweight_sum: _In = ..., dbias_sum: _In = ..., hidden: _In = ..., weight: _In = ...,
    bias: _In = ..., softcap: float | None = ..., logit_scale: float | None = ..., teacher_hidden: _In = ...,
    teacher_weight: _In = ..., teacher_bias: _In = ..., teacher_softcap: float | None = ...,
    teacher_logit_scale: float | None = ..., ignored: _In = ..., beta: float | None = ..., reduction: int | None = ...,
    float32_logits: bool | None = ..., chunk_bytes: int | None = ..., logits_bytes: int | None = ...,
    allow_tf32: bool | None = ..., dhidden: _Out = ..., dweight: _Out = ..., dbias: _Out = ...,
    **context: Any) -> int: ...
def divergence_forward(arguments: _Struct = ..., /, *, hidden: _In = ..., weight: _In = ..., bias: _In = ...,
    softcap: float | None = ..., logit_scale: float | None = ..., teacher_hidden: _In = ..., teacher_weight: _In = ...,
    teacher_bias: _In = ..., teacher_softcap: float | None = ..., teacher_logit_scale: float | None = ...,
    ignored: _In = ..., beta: float | None = ..., reduction: int | None = ..., float32_logits: bool | None = ...,
    chunk_bytes: int | None = ..., logits_bytes: int | None = ..., allow_tf32: bool | None = ..., loss: _Out = ...,
    entropy: _Out = ..., stats: _Out = ..., comparison: _Out = ..., dhidden_sum: _Out = ..., dweight_sum: _Out = ...,
    dbias_sum: _Out = ..., **context: Any) -> int: ...
def draw_noise(arguments: _Struct = ..., /, *, noise: _Out = ..., keys: _In = ..., offset: int | None = ...,
    **context: Any) -> int: ...
def embedding_backward(arguments: _Struct = ..., /, *, dy: _In = ..., ids: _In = ..., order: _In = ...,
    padding_id: int | None = ..., dweight: _InOut = ..., **context: Any) -> int: ...
def encoder_layer(arguments: _Struct = ..., /, *, x: _In = ..., query: _Struct = ..., key: _Struct = ...,
    value: _Struct = ..., output: _Struct = ..., up: _Struct = ..., down: _Struct = ..., attention_norm: _Struct = ...,
    mlp_norm: _Struct = ..., heads: int | None = ..., scale: float | None = ..., function: int | None = ...,
    key_mask: _In = ..., key_range: _In = ..., slots: _In = ..., cu_seqlens: _In = ..., tokens: int | None = ...,
    y: _Out = ..., **context: Any) -> int: ...
def expand_weight(arguments: _Struct = ..., /, *, out: _Out = ..., weight: _Struct = ..., **context: Any) -> int: ...
def experts_backward(arguments: _Struct = ..., /, *, dy: _In = ..., x: _In = ..., indices: _In = ...,
    weights: _In = ..., up: _In = ..., down: _In = ..., up_bias: _In = ..., down_bias: _In = ...,
    transposed: bool | None = ..., function: int | None = ..., gated: bool | None = ..., interleaved: bool | None = ...,
    inclusive: bool | None = ..., limit: float | None = ..., sharpness: float | None = ...,
    up_offset: float | None = ..., projected: _In = ..., dx: _Out = ..., dweights: _Out = ..., dup: _Out = ...,
    ddown: _Out = ..., dup_bias: _Out = ..., ddown_bias: _Out = ..., **context: Any) -> int: ...
def experts_forward(arguments: _Struct = ..., /, *, x: _In = ..., indices: _In = ..., weights: _In = ..., up: _In = ...,
    down: _In = ..., up_bias: _In = ..., down_bias: _In = ..., transposed: bool | None = ...,
    function: int | None = ..., gated: bool | None = ..., interleaved: bool | None = ..., inclusive: bool | None = ...,
    limit: float | None = ..., sharpness: float | None = ..., up_offset: float | None = ..., y: _Out = ...,
    projected: _Out = ..., **context: Any) -> int: ...
def fake_quantize_backward(arguments: _Struct = ..., /, *, dy: _In = ..., x: _In = ..., amax: _In = ..., dx: _Out = ...,
    **context: Any) -> int: ...
def fake_quantize_forward(arguments: _Struct = ..., /, *, x: _In = ..., amax: _In = ..., y: _Out = ...,
    **context: Any) -> int: ...
def halves_backward(arguments: _Struct = ..., /, *, x: _In = ..., halves: object = ..., allow_tf32: bool | None = ...,
    deterministic: bool | None = ..., state: _In = ..., saved: _In = ..., spent: _InOut = ..., dy: _In = ...,
    dstate: _In = ..., dx: _Out = ..., gradients: object = ..., casts: _InOut = ..., trusts_casts: bool | None = ...,
    **context: Any) -> int: ...
def halves_forward(arguments: _Struct = ..., /, *, x: _In = ..., halves: object = ..., allow_tf32: bool | None = ...,
    only_saves: bool | None = ..., y: _Out = ..., state: _Out = ..., saved: _Out = ..., casts: _InOut = ...,
    **context: Any) -> int: ...
def head_backward(arguments: _Struct = ..., /, *, dloss: _In = ..., dentropy: _In = ..., stats: _In = ...,
    dlogits: _In = ..., dhidden_sum: _In = ..., dweight_sum: _In = ..., dbias_sum: _In = ...,
    dlora_hidden_sum: _In = ..., dlora_weight_sum: _In = ..., hidden: _In = ..., weight: _In = ...,
    format: int | None = ..., scales: _In = ..., outputs: int | None = ..., inputs: int | None = ...,
    block_rows: int | None = ..., block_cols: int | None = ..., scale_table: _In = ..., group_scales: _In = ...,
    scale_offset: _In = ..., cast_weight: bool | None = ..., bias: _In = ..., lora_hidden: _In = ...,
    lora_weight: _In = ..., target: _In = ..., class_weight: _In = ..., ignore_index: int | None = ...,
    reduction: int | None = ..., label_smoothing: float | None = ..., z_loss: float | None = ...,
    softcap: float | None = ..., logit_scale: float | None = ..., token_scaling: bool | None = ...,
    chunk_bytes: int | None = ..., allow_tf32: bool | None = ..., dhidden: _Out = ..., dweight: _Out = ...,
    dbias: _Out = ..., dlora_hidden: _Out = ..., dlora_weight: _Out = ..., **context: Any) -> int: ...
def head_forward(arguments: _Struct = ..., /, *, hidden: _In = ..., weight: _In = ..., format: int | None = ...,
    scales: _In = ..., outputs: int | None = ..., inputs: int | None = ..., block_rows: int | None = ...,
    block_cols: int | None = ..., scale_table: _In = ..., group_scales: _In = ..., scale_offset: _In = ...,
    cast_weight: bool | None = ..., bias: _In = ..., lora_hidden: _In = ..., lora_weight: _In = ..., target: _In = ...,
    class_weight: _In = ..., ignore_index: int | None = ..., reduction: int | None = ...,
    label_smoothing: float | None = ..., z_loss: float | None = ..., softcap: float | None = ...,
    logit_scale: float | None = ..., token_scaling: bool | None = ..., chunk_bytes: int | None = ...,
    allow_tf32: bool | None = ..., loss: _Out = ..., entropy: _Out = ..., argmax: _Out = ..., stats: _Out = ...,
    dlogits: _Out = ..., dhidden_sum: _Out = ..., dweight_sum: _Out = ..., dbias_sum: _Out = ...,
    dlora_hidden_sum: _Out = ..., dlora_weight_sum: _Out = ..., **context: Any) -> int: ...
def histogram(arguments: _Struct = ..., /, *, x: _In = ..., mask: _In = ..., bin_width: float | None = ...,
    counts: _InOut = ..., **context: Any) -> int: ...
def int8_linear(arguments: _Struct = ..., /, *, x: _In = ..., linear: _Struct = ..., y: _Out = ...,
    **context: Any) -> int: ...
def norm_backward(arguments: _Struct = ..., /, *, dy: _In = ..., dsum: _In = ..., x: _In = ..., y: _In = ...,
    weight: _In = ..., bias: _In = ..., stats: _In = ..., weight_offset: float | None = ...,
    centered: bool | None = ..., dx: _Out = ..., dweight: _Out = ..., dbias: _Out = ..., **context: Any) -> int: ...
def norm_forward(arguments: _Struct = ..., /, *, x: _In = ..., residual: _In = ..., weight: _In = ..., bias: _In = ...,
    eps: float | None = ..., weight_offset: float | None = ..., centered: bool | None = ...,
    cast_before_weight: bool | None = ..., y: _Out = ..., sum: _Out = ..., stats: _Out = ...,
    **context: Any) -> int: ...
def rope(arguments: _Struct = ..., /, *, q: _In = ..., k: _In = ..., cos: _In = ..., sin: _In = ...,
    interleaved: bool | None = ..., axial: bool | None = ..., adjoint: bool | None = ..., q_out: _Out = ...,
    k_out: _Out = ..., **context: Any) -> int: ...
def rope_tables(arguments: _Struct = ..., /, *, frequencies: _In = ..., positions: _In = ..., scale: float | None = ...,
    cos: _Out = ..., sin: _Out = ..., **context: Any) -> int: ...
def sample(arguments: _Struct = ..., /, *, raw_logits: _In = ..., logit_scale: float | None = ...,
    softcap: float | None = ..., repetition_penalty: float | None = ..., min_tokens: int | None = ...,
    temperature: float | None = ..., top_k: int | None = ..., top_p: float | None = ..., min_p: float | None = ...,
    pad_token: int | None = ..., noise: _In = ..., marks: _InOut = ..., state: _InOut = ..., logits: _Out = ...,
    scores: _Out = ..., **context: Any) -> int: ...

"""Half a decoder layer in one call: `y = x + dropout(post_norm(output(core(inputs(norm(x))))))`, on torch tensors.

The core is attention or an activation. Products run in autocast's dtype, or else in the weights'. There is no stock
code to fall back to, so a caller asks `layer_obstacle` first. Tensors and options travel as flat tuples, in the order
of csrc/python/operations.c.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusedlm import _C
from fusedlm._ops.library import Library, library_of
from fusedlm._ops.operation import Array, Arrays, DType, Needs, Operation, reject_zero, spelled_out


class Norm(NamedTuple):
    weight: Tensor | None
    bias: Tensor | None
    eps: float
    offset: float = 0.0
    centered: bool = False
    cast_before_weight: bool = False


class Lora(NamedTuple):
    """Adds `scale * dropout(x) aᵀ bᵀ`, for a of [rank, in] and b of [out, rank]."""

    a: Tensor
    b: Tensor
    scale: float
    dropout: float = 0.0


class Linear(NamedTuple):
    weight: Tensor
    bias: Tensor | None = None
    lora: Lora | None = None


class Call(NamedTuple):
    """A half that is ready to run."""

    operation: Operation
    options: Any
    tensors: Arrays


# ---- What the halves share ----

_NO_NORM, _NO_LORA, _NO_LINEAR = Norm(None, None, 0.0), (None, None, 0.0, 0.0), (None, None, None)
DTYPE_CODES = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2}
_LINEARS = "first", "second", "third", "output"
_TENSORS = (
    *("x", "norm_weight", "norm_bias", "post_weight", "post_bias"),
    *(f"{linear}_{part}" for part in ("a", "b", "weight", "bias") for linear in _LINEARS),
    "seed",
)
_POST_WEIGHT, _LORA_A, _WEIGHTS, _BIASES, SEED, _CORE = 3, 5, 13, 17, 21, 22  # places among those
_SAVED = "projected", "stats", "branch", "lowered", "weights"
_GRADIENTS = _WEIGHTS + 4  # one for each tensor before the weights, and two each for the weights and the biases


def layer_obstacle(x: Tensor) -> str | None:
    """Why the halves cannot run on x just now, with weights of its dtype or float32; or None if they can."""
    import fusedlm._ops.torch_library as bridge

    dtype = bridge.TORCH.autocast_dtype(x) or x.dtype
    if dtype not in DTYPE_CODES or x.dtype not in (dtype, torch.float32):
        return f"there are no kernels for a layer of {x.dtype} with products in {dtype}"
    if dtype == torch.float32 and x.is_cuda:
        return "attention on CUDA needs bfloat16 or float16, but the layer is float32"
    return bridge.obstacle(x) if x.numel() else "the layer's input is empty"


def flatten_half(
    library: Library,
    x: Tensor,
    norm: Norm,
    inputs: Sequence[Linear],
    output: Linear,
    post_norm: Norm | None,
    transposed: bool,
    residual_dropout: float,
    core_dropout: float = 0.0,
) -> tuple[Arrays, DType, tuple[float, ...]]:
    """The tensors, the products' dtype, and the other options, of which the last is `transposed`."""
    if not 1 <= len(inputs) <= 3:
        raise ValueError(f"there are {len(inputs)} inputs, but there must be 1 to 3")
    if post_norm is None:
        post_norm = _NO_NORM
    elif post_norm.weight is None:
        raise ValueError("post_norm has no weight, but must have one")
    weights, biases, loras = zip(*inputs, *(_NO_LINEAR,) * (3 - len(inputs)), output, strict=True)
    a, b, scales, dropouts = zip(*[_NO_LORA if lora is None else lora for lora in loras], strict=True)
    dtype = library.autocast_dtype(x) or output.weight.dtype
    if dtype not in DTYPE_CODES:
        raise TypeError(f"output.weight has dtype {dtype}, but must be float32, bfloat16 or float16")
    seed = library.draw_seed(x) if residual_dropout or core_dropout or any(dropouts) else None
    tensors = x, *norm[:2], *post_norm[:2], *a, *b, *weights, *biases, seed
    return tensors, dtype, (*norm[2:], *post_norm[2:], *scales, *dropouts, residual_dropout, transposed)


def _scalars(library: Library, options: MlpOptions | AttentionHalfOptions, x: Array) -> tuple[float, ...]:
    return DTYPE_CODES[options.dtype], options.dtype == torch.float32 and library.allows_tf32(x), *options.shared


def _features(weights: Arrays, axis: int) -> int:
    return sum([weight.shape[axis] for weight in weights if weight is not None])


def _room_to_save(library: Library, options: MlpOptions | AttentionHalfOptions, tensors: Arrays) -> Arrays:
    x, dtype, weights = tensors[0], options.dtype, tensors[_WEIGHTS:_BIASES]
    rows, has_post_norm = math.prod(x.shape[:-1]), tensors[_POST_WEIGHT] is not None
    step = _C.RANK_ALIGNMENT
    ranks = sum([(a.shape[0] + step - 1) // step * step for a in tensors[_LORA_A : _LORA_A + 4] if a is not None])
    cast = sum([weight.numel() for weight in weights if weight is not None]) if weights[0].dtype != dtype else 0
    return (
        library.empty(x, (rows, _features(weights[:3], int(options.shared[-1]))), dtype),
        library.empty(x, (1 + has_post_norm, rows, 2), library.float32),
        library.empty(x, (rows, x.shape[-1]), dtype) if has_post_norm else None,
        library.empty(x, (rows, ranks), dtype) if ranks else None,
        library.empty(x, (cast,), dtype) if cast else None,
    )


def _room_like(library: Library, tensors: Arrays, needs: Needs) -> list[Array | None]:
    return [library.empty_like(tensor) if need else None for tensor, need in zip(tensors, needs, strict=True)]


def _room_for_four(library: Library, tensors: Arrays, needs: Needs, first: int, axis: int) -> Arrays:
    """For the gradients of the weights or of the biases: the inputs', joined along `axis`, and the output's."""
    joined = None
    if wanted := [tensors[i] for i in range(first, first + 3) if needs[i]]:
        shape = list(wanted[0].shape)
        shape[axis] = _features(tuple(wanted), axis)
        joined = library.empty(wanted[0], shape, wanted[0].dtype)
    return joined, library.empty_like(tensors[first + 3]) if needs[first + 3] else None


def _room_for_gradients(
    library: Library, options: MlpOptions | AttentionHalfOptions, needs: Needs, tensors: Arrays
) -> Arrays:
    return (
        *_room_like(library, tensors[:_WEIGHTS], needs[:_WEIGHTS]),
        *_room_for_four(library, tensors, needs, _WEIGHTS, int(options.shared[-1])),
        *_room_for_four(library, tensors, needs, _BIASES, 0),
    )


def _parted(joined: Array | None, tensors: Arrays, needs: Needs, first: int, axis: int) -> list[Array | None]:
    if joined is None:
        return [None] * 3
    sizes = [tensors[i].shape[axis] for i in range(first, first + 3) if needs[i]]
    parts = iter(joined.split_with_sizes(sizes, axis) if len(sizes) > 1 else (joined,))
    return [next(parts) if need else None for need in needs[first : first + 3]]


def _gradients(options: MlpOptions | AttentionHalfOptions, needs: Needs, kept: Arrays, outputs: Arrays) -> Arrays:
    """Autograd adopts a dense view as a parameter's gradient, so parting what was joined copies nothing."""
    input_weights, output_weight, input_biases, output_bias = outputs[_WEIGHTS:_GRADIENTS]
    return (
        *outputs[:_WEIGHTS],
        *_parted(input_weights, kept, needs, _WEIGHTS, int(options.shared[-1])),
        output_weight,
        *_parted(input_biases, kept, needs, _BIASES, 0),
        output_bias,
        None,  # the seed's
        *outputs[_GRADIENTS:],
    )


# ---- The MLP ----


class MlpOptions(NamedTuple):
    dtype: DType
    shared: Sequence[float]
    function: int
    gated: bool


@spelled_out(_TENSORS, outputs=1 + len(_SAVED))
def _mlp_forward(library: Library, options: MlpOptions, needs: Needs, *tensors: Array) -> Arrays:
    x = tensors[0]
    saved = _room_to_save(library, options, tensors) if True in needs else (None,) * len(_SAVED)
    outputs = library.empty_like(x), *saved
    library.launch(_C.mlp_half_forward, *tensors, *_scalars(library, options, x), *options[2:], *outputs)
    return outputs


@spelled_out(("dy", *_TENSORS, *_SAVED), outputs=_GRADIENTS)
def _mlp_backward(library: Library, options: MlpOptions, needs: Needs, dy: Array, *kept: Array) -> Arrays:
    outputs = _room_for_gradients(library, options, needs, kept)
    scalars = *_scalars(library, options, dy), *options[2:], *needs[_WEIGHTS:SEED]
    library.launch(_C.mlp_half_backward, dy, *kept, *scalars, *outputs)
    return outputs


_MLP = Operation(
    "mlp_half",
    MlpOptions,
    _mlp_forward,
    results=1,
    keep=lambda tensors, outputs: tensors + outputs[1:],
    backward=_mlp_backward,
    gradients=_gradients,
)


def mlp_call(
    x: Tensor,
    norm: Norm,
    inputs: Sequence[Linear],
    output: Linear,
    *,
    function: int,
    gated: bool = True,
    post_norm: Norm | None = None,
    transposed: bool = False,
    residual_dropout: float = 0.0,
) -> Call:
    """The half whose core is `function(gate) * up`, for x of [..., width].

    `inputs` are gate and up, or one Linear that makes both in that order; if not `gated`, there is no up. With
    `transposed`, every weight is [in, out], as in GPT-2.
    """
    library = library_of("x", x)
    tensors, dtype, shared = flatten_half(library, x, norm, inputs, output, post_norm, transposed, residual_dropout)
    return Call(_MLP, MlpOptions(dtype, shared, function, gated), tensors)


# ---- Attention ----

_CORE_TENSORS = "q_weight", "k_weight", "sinks", "cos", "sin", "key_mask", "key_range", "cu_seqlens", "cu_seqlens_k"


class AttentionHalfOptions(NamedTuple):
    dtype: DType
    shared: Sequence[float]
    return_kv: bool
    heads: int
    kv_heads: int
    eps: float
    offset: float
    cast_before_weight: bool
    interleaved: bool
    causal: bool
    window: int
    scale: float
    softcap: float
    dropout: float


@spelled_out(_TENSORS + _CORE_TENSORS, outputs=4 + len(_SAVED))
def _attention_forward(library: Library, options: AttentionHalfOptions, needs: Needs, *tensors: Array) -> Arrays:
    x, dtype, heads, kv_heads = tensors[0], options.dtype, options.heads, options.kv_heads
    batch, seq, _ = x.shape
    dim = tensors[_WEIGHTS + 3].shape[1 - int(options.shared[-1])] // heads
    keys, saved = None, (None,) * (2 + len(_SAVED))
    if True in needs:
        attended = library.empty(x, (batch * seq, heads * dim), dtype)
        lse = library.empty(x, (batch, heads, seq), library.float32)
        saved = *_room_to_save(library, options, tensors), attended, lse
    elif options.return_kv:
        saved = library.empty(x, (batch * seq, (heads + 2 * kv_heads) * dim), dtype), *saved[1:]
    if options.return_kv and tensors[_CORE] is not None:
        keys = library.empty(x, (batch * seq, kv_heads * dim), dtype)
    outputs = library.empty_like(x), keys, *saved
    library.launch(_C.attention_half_forward, *tensors, *_scalars(library, options, x), *options[3:], *outputs)
    return outputs


@spelled_out(("dy", "dkeys", "dprojected", *_TENSORS, *_CORE_TENSORS, *_SAVED, "attended", "lse"), _GRADIENTS + 3)
def _attention_backward(library: Library, options: AttentionHalfOptions, needs: Needs, *tensors: Array) -> Arrays:
    dy, kept, trained = tensors[0], tensors[3:], slice(_CORE, _CORE + 3)
    if dy is None:  # only k or v was used
        dy = torch.zeros_like(kept[0])
    outputs = *_room_for_gradients(library, options, needs, kept), *_room_like(library, kept[trained], needs[trained])
    scalars = *_scalars(library, options, dy), *options[3:], library.is_deterministic(), *needs[_WEIGHTS:SEED]
    library.launch(_C.attention_half_backward, dy, *tensors[1:], *scalars, *outputs)
    return outputs


def _obstacle(library: Library, options: AttentionHalfOptions, needs: Needs, *tensors: Array) -> str | None:
    return "the kernels give no gradient to cos or sin" if True in needs[_CORE + 3 :] else None


_ATTENTION = Operation(
    "attention_half",
    AttentionHalfOptions,
    _attention_forward,
    results=3,  # y, then `keys` and `projected`, of which k and v are views
    keep=lambda tensors, outputs: tensors + outputs[2:],
    backward=_attention_backward,
    gradients=_gradients,
    obstacle=_obstacle,
    zero_fills=False,
)


def attention_call(
    x: Tensor,
    norm: Norm,
    inputs: Sequence[Linear],
    output: Linear,
    *,
    heads: int,
    kv_heads: int,
    q_norm: Norm | None = None,
    k_norm: Norm | None = None,
    cos: Tensor | None = None,
    sin: Tensor | None = None,
    interleaved: bool = False,
    causal: bool = False,
    scale: float | None = None,
    window: int | None = None,
    softcap: float | None = None,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    key_mask: Tensor | None = None,
    key_range: Tensor | None = None,
    sinks: Tensor | None = None,
    dropout: float = 0.0,
    post_norm: Norm | None = None,
    transposed: bool = False,
    residual_dropout: float = 0.0,
    return_kv: bool = False,
) -> Call:
    """The half whose core is an optional RMSNorm of each head of q and k, `rope` if there are angles, and `attention`.

    x is [batch, seq, width], and `inputs` are q, k and v, or one Linear that makes them in that order.
    """
    library = library_of("x", x)
    if x.ndim != 3 or heads < 1:
        raise ValueError(f"x has shape {list(x.shape)} and {heads} heads, but must be [batch, seq, width] with some")
    if q_norm is None and k_norm is None:
        q_norm = k_norm = _NO_NORM
    elif not (q_norm and k_norm and q_norm[2:] == k_norm[2:] and _is_plain_rms(q_norm) and _is_plain_rms(k_norm)):
        raise ValueError("q_norm and k_norm must be RMSNorms with a weight each, no bias, and the same options")
    reject_zero("window", window)
    reject_zero("softcap", softcap)
    tensors, dtype, shared = flatten_half(
        library, x, norm, inputs, output, post_norm, transposed, residual_dropout, dropout
    )
    dim = output.weight.shape[0 if transposed else -1] // heads
    options = AttentionHalfOptions(
        *(dtype, shared, return_kv, heads, kv_heads, q_norm.eps, q_norm.offset, q_norm.cast_before_weight, interleaved),
        *(causal, window or 0, (dim or 1) ** -0.5 if scale is None else scale, softcap or 0.0, dropout),
    )
    core = q_norm.weight, k_norm.weight, sinks, cos, sin, key_mask, key_range, cu_seqlens, cu_seqlens_k
    return Call(_ATTENTION, options, tensors + core)


def keys_and_values(
    x: Tensor, keys: Tensor | None, projected: Tensor, heads: int, kv_heads: int
) -> tuple[Tensor, Tensor]:
    """k and v as attention read them, from the results of a call with `return_kv`: [batch, seq, kv_heads, dim]."""
    batch, seq, _ = x.shape
    qkv = projected.view(batch, seq, heads + 2 * kv_heads, -1)
    k = qkv.narrow(2, heads, kv_heads) if keys is None else keys.view(batch, seq, kv_heads, -1)
    return k, qkv.narrow(2, -kv_heads, kv_heads)


def _is_plain_rms(norm: Norm) -> bool:
    return norm.weight is not None and norm.bias is None and not norm.centered

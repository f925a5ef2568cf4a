"""What a half is made of: `y = x + scale * dropout(post_norm(core(pre_norm(x))))`.

The fields have the names of their counterparts in csrc/include/fusedlm/layer.h. A spec that has been recognised holds
no tensors, but a `Ref` wherever something is to be read from the layer.
"""

from typing import Any, NamedTuple

FLOAT, INT8, NF4, FP4, FP8, MXFP4 = range(6)  # a weight's format
RMS_NORM, LAYER_NORM = 1, 2  # a norm's kind

Path = tuple[str, ...]  # from a module to one inside it


class Packing(NamedTuple):
    """Of a weight in NF4, FP4, FP8 or MXFP4, which is frozen."""

    outputs: int
    inputs: int
    block_rows: int
    block_cols: int
    scale_table: Any = None  # these three, if the scales are quantised too
    group_scales: Any = None
    scale_offset: Any = None


class Weight(NamedTuple):
    data: Any
    format: int = FLOAT
    scales: Any = None
    transposed: bool = False  # it is [in, out]
    packing: Packing | None = None


class Lora(NamedTuple):
    """Adds `scale * dropout(x) aᵀ bᵀ`, for a of [rank, in] and b of [out, rank]."""

    a: Any
    b: Any
    scale: float
    dropout: float = 0.0


class Linear(NamedTuple):
    weight: Weight
    bias: Any = None
    lora: Lora | None = None
    input_step: float = 0.0  # in int8
    fp8: bool = False  # its GEMMs round their operands to FP8
    idle_rank: int = 0  # of an adapter that is switched off, as in a trainer's reference. It rounds as with that on.


class Clip(NamedTuple):
    """The bounds to which a Linear clamps its input, and its result with any LoRA: tensors with no dimensions."""

    input_min: Any
    input_max: Any
    output_min: Any
    output_max: Any
    share: float  # of its gradient, that a value passes if it lies exactly on a bound

    @property
    def bounds(self) -> tuple[Any, ...]:
        return self.input_min, self.input_max, self.output_min, self.output_max


class Norm(NamedTuple):
    kind: int
    weight: Any
    bias: Any
    eps: float
    offset: float = 0.0
    cast_before_weight: bool = False


class Ref(NamedTuple):
    """The module at `path` as a Linear or a Norm, an nn.Dropout's rate, or else that module's attribute `name`."""

    path: Path
    name: str | None = None
    is_frozen: bool = False  # the attribute is a tensor that is taken as it is stored, and gets no gradient


class Rate(NamedTuple):
    """A rate of dropout that applies while the module at `path` is in training mode."""

    path: Path
    p: float | Ref


class ScaledNorm(NamedTuple):
    """A norm that has no weight, and the vector by which its result is multiplied."""

    norm: Ref
    weight: Ref


class Opaque(NamedTuple):
    """A core that is left to the module at `path`. An argument is X, a `Given`, or a constant."""

    path: Path
    args: tuple[Any, ...]
    kwargs: tuple[tuple[str, Any], ...]
    passes_kwargs: bool  # it also gets whatever the layer's `**kwargs` hold


class Given(NamedTuple):
    """One of the layer's own arguments, which is passed on as it is."""

    name: str


X = Given("")  # the core's input


class HalfSpec(NamedTuple):
    pre_norm: Any
    core: Any  # of a class in cores/, or an Opaque
    post_norm: Any = None
    scale: float = 1.0
    dropout: Any = 0.0
    parallel: bool = False  # the core reads what the previous half's did, and not that half's result
    sum_norm: Any = None  # after the residual add, as in BERT
    gain: Any = None  # a tensor of one element, which multiplies the result
    clips: tuple[Clip, ...] | None = None  # one for each of the core's inputs, and then its output's

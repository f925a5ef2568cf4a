"""The short causal convolution that comes before a recurrence."""

from fusedlm._ops.library import library_of
from fusedlm._ops.operation import Array, Arrays, ArrayT, Library, Named, Needs, Operation, Pass, widened
from fusedlm._ops.sequences import each_sequence, require_ndim, sequence_count


def _state_shape(given: Named) -> tuple[int, ...]:
    return sequence_count(given["x"], given.get("cu_seqlens")), *given["weight"].shape


def _outputs(library: Library, needs: Needs, given: Named) -> Named:
    x = given["x"]
    final_state = library.empty(x, _state_shape(given), x.dtype) if given.get("output_final_state") else None
    return {"y": library.empty_like(x), "final_state": final_state}


def _gradients(library: Library, needs: Needs, given: Named) -> Named:
    return {f"d{name}": library.empty_like(given[name]) for name in {"x", *needs}}


def stock_conv(**given: Array) -> Arrays:
    import torch
    import torch.nn.functional as F

    x, bias, state, restarts = given["x"], given.get("bias"), given.get("initial_state"), given.get("restarts")
    weight, taps = widened(given["weight"]), given["weight"].shape[1]

    def run(x: Array, restarts: Array, state: Array) -> Arrays:
        length = x.shape[1]
        inputs = torch.cat((widened(state).mT, widened(x)), 1)
        document = F.pad(restarts.cumsum(1), (taps, 0)).unsqueeze(-1)
        y: Array = 0 if bias is None else widened(bias)
        for tap in range(taps):
            seen = slice(tap + 1, tap + 1 + length)
            y = y + weight[:, tap] * inputs[:, seen].where(document[:, seen] == document[:, taps:], 0)
        final = inputs[:, length:].where(document[:, length:] == document[:, -1:], 0)
        return (F.silu(y) if given.get("activates") else y).to(x.dtype), final.mT.to(x.dtype).contiguous()

    restarts = x.new_zeros(x.shape[:2], dtype=torch.bool) if restarts is None else restarts
    state = x.new_zeros(_state_shape(given)) if state is None else state
    y, final_state = each_sequence(run, (x, restarts), state, given.get("cu_seqlens"))
    return y, final_state if given.get("output_final_state") else None


_CONV = Operation(
    "causal_conv1d",
    Pass("conv_forward", _outputs, output_final_state="bool"),
    Pass("conv_backward", _gradients),
    results={"y": "dy", "final_state": "dfinal_state"},
    reference=stock_conv,
)


def causal_conv1d(
    x: ArrayT,
    weight: ArrayT,
    bias: ArrayT | None = None,
    *,
    activation: str | None = None,
    initial_state: ArrayT | None = None,
    output_final_state: bool = False,
    cu_seqlens: ArrayT | None = None,
    restarts: ArrayT | None = None,
) -> tuple[ArrayT, ArrayT | None]:
    """A causal convolution in each channel of x, which is [batch, seq, channels]. Returns y and the final state.

    Args:
        weight: [channels, taps], with at most 4 taps. The last meets the current token.
        bias: [channels].
        activation: "silu" or "swish" applies SiLU to the result.
        initial_state: [sequences, channels, taps], the inputs before each sequence, oldest first.
        output_final_state: without it, the final state is None.
        cu_seqlens: integer [sequences + 1], the boundaries of sequences packed into a batch of one.
        restarts: bool [batch, seq]; True marks a token that sees nothing before it.
    """
    library = library_of("x", x)
    library.require("weight", weight)
    require_ndim("x", x, "batch, seq, channels")
    require_ndim("weight", weight, "channels, taps")
    if activation not in (None, "silu", "swish"):
        raise ValueError(f"activation is {activation!r}, but must be 'silu', 'swish' or None")
    given: Named = {"x": library.autocast(x)[0], "weight": weight, "bias": bias, "initial_state": initial_state}
    given |= {"cu_seqlens": cu_seqlens, "restarts": restarts}
    given |= {"activates": activation is not None, "output_final_state": output_final_state}
    y, final_state = library.run(_CONV, given)
    return y, final_state

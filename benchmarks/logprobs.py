"""Times `linear_logprobs`, both directions, beside its four bare GEMMs and plain PyTorch."""

from __future__ import annotations

import argparse
from collections.abc import Callable

import torch
import torch.nn.functional as F
from contest import peak_mebibytes
from timing import TINY_HELP, describe_machine, interleaved, print_table
from torch import Tensor
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile

from fusedlm.functional import linear_logprobs

Step = Callable[[], tuple[Tensor, ...]]
TEMPERATURE = 0.8
GEMMS = "four bare GEMMs"


def stock_logprobs(hidden: Tensor, weight: Tensor, target: Tensor, *, temperature: float) -> tuple[Tensor, Tensor]:
    log_p = (F.linear(hidden, weight).float() / temperature).log_softmax(-1)
    return log_p.gather(-1, target[:, None])[:, 0], -(log_p.exp() * log_p).sum(-1)


def make_steps(options: argparse.Namespace) -> dict[str, Step]:
    """fusedlm and stock give the log-probs, the entropy and both gradients."""
    rows, width, vocab, device = *options.shape, options.device
    dtype = torch.bfloat16 if device == "cuda" else torch.float32
    hidden = torch.randn(rows, width, device=device, dtype=dtype).requires_grad_()
    weight = torch.randn(vocab, width, device=device, dtype=dtype).mul_(0.02).requires_grad_()
    target = torch.randint(vocab, (rows,), device=device)
    upstream = torch.randn(2, rows, device=device).unbind()

    def both_directions(function: Callable[..., tuple[Tensor, ...]], **settings: object) -> tuple[Tensor, ...]:
        outputs = function(hidden, weight, target, temperature=TEMPERATURE, **settings)[:2]
        return *outputs, *torch.autograd.grad(outputs, (hidden, weight), upstream)

    @torch.no_grad()
    def gemms() -> tuple[Tensor, ...]:
        """The logits for each direction, and a product for each gradient."""
        F.linear(hidden, weight)
        logits = F.linear(hidden, weight)
        return logits @ weight, logits.T @ hidden

    return {
        GEMMS: gemms,
        "fusedlm": lambda: both_directions(linear_logprobs),
        "fusedlm, with the argmax": lambda: both_directions(linear_logprobs, return_argmax=True),
        "fusedlm, 512 MiB budget": lambda: both_directions(linear_logprobs, memory_budget=512 << 20),
        "stock": lambda: both_directions(stock_logprobs),
    }


@torch.no_grad()
def require_agreement(ours: tuple[Tensor, ...], theirs: tuple[Tensor, ...]) -> None:
    names = "log-probs", "entropies", "gradients of hidden", "gradients of weight"
    for name, one, other in zip(names, ours, theirs, strict=True):
        if not torch.dist(one.float(), other.float()) < 0.02 * other.float().norm():
            raise SystemExit(f"fusedlm's and stock's {name} disagree")


def print_kernels(name: str, step: Step) -> None:
    """The kernels of one step, in the order that they ran."""
    with profile(activities=[ProfilerActivity.CPU, ProfilerActivity.CUDA]) as trace:
        step()
        torch.cuda.synchronize()
    kernels = [event for event in trace.events() if event.device_type == DeviceType.CUDA]
    kernels.sort(key=lambda event: event.time_range.start)
    print_table([name, "ms"], [[k.name[:90], f"{k.time_range.elapsed_us() / 1e3:.3f}"] for k in kernels])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", nargs=3, type=int, default=[8192, 2048, 128256], metavar=("ROWS", "WIDTH", "VOCAB"))
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda", help="in bfloat16, or in float32")
    parser.add_argument("--profile", action="store_true", help="also list the GPU's kernels")
    parser.add_argument("--tiny", action="store_true", help=TINY_HELP)
    options = parser.parse_args()
    if options.tiny:
        options.device, options.shape = "cpu", [64, 32, 1000]
    on_gpu = options.device == "cuda"
    if on_gpu and not torch.cuda.is_available():
        parser.error("there is no GPU; try --device cpu --shape 512 576 49152")
    if options.profile and not on_gpu:
        parser.error("--profile needs --device cuda")

    print(describe_machine(options.device), end="\n\n")
    steps = make_steps(options)
    require_agreement(steps["fusedlm"](), steps["stock"]())
    seconds = interleaved(steps, device=options.device, inner=3 if on_gpu else 1)
    print_table(
        [f"Log-probs, {' x '.join(map(str, options.shape))}", "ms", "over the GEMMs", "peak MiB"],
        [
            [name, f"{time * 1e3:.1f}", f"{time / seconds[GEMMS]:.2f}", peak_mebibytes(steps[name], options.device)]
            for name, time in seconds.items()
        ],
    )
    if options.profile:
        for name in ("fusedlm", GEMMS):
            print_kernels(name, steps[name])


if __name__ == "__main__":
    main()

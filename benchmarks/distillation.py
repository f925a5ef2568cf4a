"""Times `linear_divergence`, both directions, beside its four bare GEMMs, Liger and plain PyTorch."""

from __future__ import annotations

import argparse
import math
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec

import torch
import torch.nn.functional as F
from contest import peak_mebibytes
from logprobs import GEMMS, Step, print_kernels
from timing import TINY_HELP, describe_machine, interleaved, print_table
from torch import Tensor

from fusedlm.functional import linear_divergence

TEMPERATURE = 2.0


def stock_divergence(hidden: Tensor, weight: Tensor, *teacher: Tensor, beta: float) -> Tensor:
    log_q, log_p = ((F.linear(*head).float() / TEMPERATURE).log_softmax(-1) for head in ((hidden, weight), teacher))
    kl = partial(F.kl_div, reduction="batchmean", log_target=True)
    if beta in (0, 1):
        return kl(log_p, log_q) if beta else kl(log_q, log_p)
    log_m = torch.logaddexp(log_p + math.log(beta), log_q + math.log(1 - beta))
    return beta * kl(log_m, log_p) + (1 - beta) * kl(log_m, log_q)


def ligers_losses(beta: float, labels: Tensor) -> dict[str, Callable[..., Tensor]]:
    from liger_kernel.chunked_loss import LigerFusedLinearJSDLoss
    from liger_kernel.transformers import LigerFusedLinearJSD

    triton = LigerFusedLinearJSD(beta, temperature=TEMPERATURE)
    chunked = LigerFusedLinearJSDLoss(0.0, 1.0, beta, temperature=TEMPERATURE)
    return {"Liger": lambda *heads: triton(*heads, None), "Liger, chunked": lambda *heads: chunked(*heads, labels)}


def make_steps(options: argparse.Namespace, beta: float) -> dict[str, Step]:
    """All but the GEMMs give the loss and both gradients."""
    rows, width, vocab, teacher_width = options.shape
    random = partial(torch.randn, device=options.device, dtype=getattr(torch, options.dtype))
    student = random(rows, width).requires_grad_(), random(vocab, width).mul_(2 * width**-0.5).requires_grad_()
    teacher = random(rows, teacher_width), random(vocab, teacher_width).mul_(2 * teacher_width**-0.5)

    def both_directions(function: Callable[..., Tensor]) -> tuple[Tensor, ...]:
        loss = function(*student, *teacher)
        return loss.detach(), *torch.autograd.grad(loss, student)

    @torch.no_grad()
    def gemms() -> tuple[Tensor, ...]:
        """Each head's logits, and a product for each gradient."""
        F.linear(*teacher)
        logits = F.linear(*student)
        return logits @ student[1], logits.T @ student[0]

    ours = partial(linear_divergence, beta=beta, temperature=TEMPERATURE)
    losses: dict[str, Callable[..., Tensor]] = {"fusedlm": ours}
    if options.dtype != "float32":
        losses["fusedlm, float32 logits"] = partial(ours, float32_logits=True)
    losses["fusedlm, 512 MiB budget"] = partial(ours, memory_budget=512 << 20)
    if options.device == "cuda" and find_spec("liger_kernel"):
        losses |= ligers_losses(beta, torch.zeros(rows, dtype=torch.long, device="cuda"))
    losses["stock"] = partial(stock_divergence, beta=beta)
    return {GEMMS: gemms} | {name: partial(both_directions, loss) for name, loss in losses.items()}


def agreeing(steps: dict[str, Step]) -> dict[str, Step]:
    """The steps that can run. Each must give fusedlm's results."""
    ours, kept = steps["fusedlm"](), {GEMMS: steps[GEMMS]}
    for name in [*steps][1:]:
        try:
            theirs = steps[name]()
        except Exception as error:  # a peer may not fit in memory, or not suit this torch
            if name.startswith("fusedlm"):
                raise
            print(f"{name} did not run: {type(error).__name__}: {str(error)[:100]}")
            continue
        for what, one, other in zip(
            ("losses", "gradients of hidden", "gradients of weight"), ours, theirs, strict=True
        ):
            if not (error_share := torch.dist(one.float(), other.float()) / other.float().norm()) < 0.02:
                message = f"fusedlm's and {name}'s {what} differ by {error_share:.1%}"
                if not name.startswith("Liger"):  # which sums the weight's gradient in 16 bits
                    raise SystemExit(message)
                print(message)
        kept[name] = steps[name]
    return kept


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    sizes = "ROWS", "WIDTH", "VOCAB", "TEACHER_WIDTH"
    parser.add_argument("--shape", nargs=4, type=int, default=[8192, 2048, 151936, 4096], metavar=sizes)
    parser.add_argument("--beta", nargs="+", type=float, default=[0, 0.5, 1], help="0 is the forward KL, 1 the reverse")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--dtype", choices=["bfloat16", "float16", "float32"], help="bfloat16, or float32 on the CPU")
    parser.add_argument("--profile", action="store_true", help="also list the GPU's kernels")
    parser.add_argument("--tiny", action="store_true", help=TINY_HELP)
    options = parser.parse_args()
    if options.tiny:
        options.device, options.shape = "cpu", [64, 32, 1000, 48]
    on_gpu = options.device == "cuda"
    options.dtype = options.dtype or ("bfloat16" if on_gpu else "float32")
    if on_gpu and not torch.cuda.is_available():
        parser.error("there is no GPU; try --device cpu --shape 512 576 49152 960")
    if options.profile and not on_gpu:
        parser.error("--profile needs --device cuda")

    print(describe_machine(options.device), end="\n\n")
    for beta in options.beta:
        steps = agreeing(make_steps(options, beta))
        seconds = interleaved(steps, device=options.device, inner=2 if on_gpu else 1)
        print_table(
            [f"Distillation, beta {beta:g}, {' x '.join(map(str, options.shape))}", "ms", "over the GEMMs", "peak MiB"],
            [
                [name, f"{time * 1e3:.1f}", f"{time / seconds[GEMMS]:.2f}", peak_mebibytes(steps[name], options.device)]
                for name, time in seconds.items()
            ],
        )
        if options.profile:
            print_kernels("fusedlm", steps["fusedlm"])


if __name__ == "__main__":
    main()

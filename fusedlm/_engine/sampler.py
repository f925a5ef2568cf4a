"""The state of the kernel that samples tokens. csrc/include/fusedlm/generation.h has its contract."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusedlm import _C
from fusedlm._ops.torch_library import TORCH

SEEN, STOP, BANNED = 1, 2, 4  # a token's marks
RUNNING, FINISHED, INVALID = range(3)  # a row's status
CANNOT_SAMPLE = "cannot sample: the scores hold NaN or +inf, or are all -inf"


class Options(NamedTuple):
    logit_scale: float = 1.0
    softcap: float = 0.0
    repetition_penalty: float = 1.0
    min_tokens: int = 0
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    pad_token: int = 0


class Sampling(NamedTuple):
    """How a call chooses its tokens."""

    options: Options
    marks: Tensor  # before the first token: for each prompt, or one row for all
    is_random: bool
    top_p: Callable[[Tensor], Tensor] | None  # if an unstable sort defines it: gives the scores that pass

    def sampler(self, marks: Tensor, reports_logits: bool, reports_scores: bool) -> "Sampler":
        """For rows with these marks, which it writes to."""
        kind = SortingSampler if self.top_p else Sampler
        return kind(self, marks, self.is_random, reports_logits, reports_scores)


class Sampler:
    fill_noise: Callable[[Tensor], object] = staticmethod(Tensor.exponential_)  # so a seed gives stock's tokens

    def __init__(self, sampling: Sampling, marks: Tensor, *wanted: bool) -> None:
        """`wanted` says whether to sample at random, to report each step's logits, and to report its scores."""
        self.options, self.top_p, self.marks = sampling.options, sampling.top_p, marks
        self.state = marks.new_zeros(3, len(marks), dtype=torch.int64)
        self.tokens, self.statuses, self.counts = self.state
        self.noise, self.logits, self.scores = (
            torch.empty_like(self.marks, dtype=torch.float32) if wants else None for wants in wanted
        )
        is_random = self.noise is not None and marks.is_cuda
        self.generator = torch.cuda.default_generators[marks.get_device()] if is_random else None
        self.offsets = 0, 0  # of that generator, before and after the latest noise

    def restart(self, drawn: int, **transform: float) -> dict[str, Any]:
        """The kernel's arguments, for counts that start again from zero after `drawn` tokens."""
        self.counts.zero_()
        options = self.options._replace(min_tokens=self.options.min_tokens - drawn, **transform)  # type: ignore[arg-type]
        return options._asdict() | {name: vars(self)[name] for name in ("noise", "marks", "state", "logits", "scores")}

    def renew_noise(self) -> None:
        if self.noise is None:
            return
        before = self._offset()
        self.fill_noise(self.noise)
        self.offsets = before, self._offset()

    def take_back_noise(self) -> None:
        """For a step that a GPU ran ahead in vain: rewinds the generator, unless others have drawn from it since."""
        if self.generator is not None and self._offset() == self.offsets[1]:
            self.generator.set_offset(self.offsets[0])

    def _offset(self) -> int:
        return 0 if self.generator is None else self.generator.get_offset()

    def sample_first(self, logits: Tensor) -> None:
        self.renew_noise()
        TORCH.launch(_C.sample, raw_logits=logits, **self.restart(0))
        self.finish()

    def finish(self) -> None:
        """Due after each run of the kernel, which here has done all."""


class SortingSampler(Sampler):
    """For a top-p that an unstable sort defines. The kernel first only scores; `finish` undoes its draw, and cuts."""

    top_p: Any

    def restart(self, drawn: int, **transform: float) -> dict[str, Any]:
        self.uncut = torch.empty_like(self.marks, dtype=torch.float32)
        return super().restart(drawn, **transform) | {"top_p": 1.0, "min_p": 0.0, "noise": None, "scores": self.uncut}

    def renew_noise(self) -> None:
        super().renew_noise()
        self.before = self.state.clone(), self.marks.clone()

    def finish(self) -> None:
        """Sorts only if the cut parts equal scores."""
        kept = self._draw(self.uncut, self.options.top_p)
        least = kept.nan_to_num(neginf=torch.inf).amin(1, keepdim=True)
        if ((self.uncut == least) & (kept != least)).any():
            self._draw(self.top_p(self.uncut), 1.0)

    def _draw(self, scores: Tensor, top_p: float) -> Tensor:
        kept = torch.empty_like(scores) if self.scores is None else self.scores
        options = Options(top_p=top_p, min_p=self.options.min_p, pad_token=self.options.pad_token)._asdict()
        earlier = {"state": self.state.copy_(self.before[0]), "marks": self.marks.copy_(self.before[1])}
        TORCH.launch(_C.sample, raw_logits=scores, **options, **earlier, noise=self.noise, scores=kept)
        return kept

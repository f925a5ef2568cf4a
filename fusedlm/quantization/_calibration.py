"""Fixing a model's ranges from the batches that it is shown, and finding the sites that are best left in float."""

import contextlib
import heapq
import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from typing import Any

import torch
from torch import Tensor, nn
from transformers.utils.logging import tqdm

from fusedlm._hf.model import Model
from fusedlm._hf.rebind import Argument
from fusedlm.quantization._entry import add_missing_quantizers, add_qdq, remove_qdq
from fusedlm.quantization._kernels import METHODS, Observer
from fusedlm.quantization._model import encoders_in
from fusedlm.quantization._quantizer import (
    CalibrationError,
    Layout,
    Quantizer,
    calibrated_sites,
    quantizers,
    require_statistics,
    sites_in_use,
)

Batch = Mapping[str, Any]


def _run(model: nn.Module, batch: Batch) -> Any:
    """The model's output for a batch of keyword arguments, which may be on another device."""
    if not isinstance(batch, Mapping):
        raise TypeError(f"a batch must map the model's arguments to tensors, as a tokenizer's do, not be {batch!r:.60}")
    if isinstance(batch.get("input_ids"), list):
        raise TypeError('a batch must hold tensors, but its input_ids is a list: tokenize with return_tensors="pt"')
    device = next(model.parameters()).device
    return model(**{name: value.to(device) if isinstance(value, Tensor) else value for name, value in batch.items()})


@contextlib.contextmanager
def _evaluating(model: nn.Module) -> Iterator[None]:
    """Without dropout, and afterwards each module is in the mode that it had."""
    modes = {module: module.training for module in model.modules()}
    model.eval()
    try:
        yield
    finally:
        model.train(modes[model])
        for module, mode in modes.items():
            module.training = mode


class _Padding:
    """Which values of the current batch belong to real tokens."""

    real: Tensor | None = None  # [batch, tokens]
    positions: Tensor | None = None  # DeBERTa's table, whose shape may happen to be that of the tokens

    def note_batch(self, encoder: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        names = "attention_mask", "input_ids", "inputs_embeds"
        mask, ids, embeddings = (Argument(type(encoder).forward, name).find(args, kwargs) for name in names)
        if mask is not None and mask.ndim != 2:
            raise ValueError(f"calibration needs a [batch, tokens] attention_mask, not one of shape {list(mask.shape)}")
        self.real = None if mask is None else mask != 0
        if self.real is not None and not self.real.any():
            raise CalibrationError("a calibration batch is all padding: its attention_mask is all zeros")
        # No site would notice, since positions and biases are added first.
        if any(x is not None and not x.any() for x in (ids, embeddings)):
            raise CalibrationError("a calibration batch has no text: its input_ids or inputs_embeds are all zeros")

    def note_positions(self, module: nn.Module, args: tuple[Any, ...], positions: Tensor) -> None:
        self.positions = positions

    def mask_of(self, x: Tensor, layout: Layout) -> Tensor | None:
        real = self.real
        if real is None or layout in (Layout.WEIGHT, Layout.POSITIONS):
            return None
        if layout is Layout.FEATURES:
            if self.positions is not None and x.untyped_storage() is self.positions.untyped_storage():
                return None
            if x.shape[:-1] == (*real.shape, real.size(1)):  # DeBERTa's talking heads
                return (real[:, :, None] & real[:, None, :])[..., None]
            return real[..., None] if x.shape[:-1] == real.shape else None
        real = real.repeat_interleave(x.shape[:-2].numel() // len(real), 0).view(*x.shape[:-2], -1)
        if layout is Layout.ROWS:
            return real[..., None]
        columns = real[..., None, :].expand(x.shape)
        return columns if layout is Layout.COLUMNS else columns & real[..., None]


class QATCalibrate:
    """Sets a model's ranges, ready for inference or for quantisation-aware training.

    `method` chooses the ranges of activations: "histogram" or "percentile" for that percentile of the magnitudes, "max"
    for the largest, "mse" for the least squared error. Weights take their largest magnitude, by row if `per_channel`.

    Use `calibrate(model, batches)`, or use it as a context in which to load a model, call `setup_model_qat` and run it.
    """

    def __init__(
        self, method: str = "histogram", percentile: float = 99.999, per_channel: bool = True, *, progress: bool = True
    ) -> None:
        if method not in METHODS:
            raise ValueError(f"method is {method!r}, but must be {' or '.join(map(repr, METHODS))}")
        if not isinstance(percentile, int | float) or not 0 < percentile <= 100:
            raise ValueError(f"percentile is {percentile!r}, but must be a number above 0 and at most 100")
        if not isinstance(per_channel, bool):
            raise TypeError(f"per_channel must be True or False, not {per_channel!r}")
        self._for_activations, self._for_weights = (method, percentile, False), ("max", percentile, per_channel)
        self._progress = progress
        self._sites: list[Quantizer] = []
        self._undo = contextlib.ExitStack()

    def __enter__(self) -> "QATCalibrate":
        add_qdq()
        return self

    def __exit__(self, error_type: type[BaseException] | None, *details: object) -> None:
        with self._undo:
            if error_type is None and self._sites:
                self.finalize_calibration()

    @staticmethod
    def restore() -> None:
        """`remove_qdq()`: undoes what entering the context did."""
        remove_qdq()

    def calibrate(self, model: Model, batches: Iterable[Batch]) -> Model:
        """Calibrates this model, and affects no other. If it fails, the earlier ranges stay."""
        with self._undo:
            self._start(model, len(batches) if isinstance(batches, Sized) else None)
            with torch.no_grad():
                for batch in batches:
                    _run(model, batch)
            self.finalize_calibration()
        return model

    def setup_model_qat(self, model: nn.Module) -> None:
        """Until `finalize_calibration`, the model runs in float and in eval mode, and its quantisers watch."""
        self._start(model, None)

    def finalize_calibration(self) -> None:
        """Fixes the ranges and turns quantisation on. If some site has no range to take, it changes nothing."""
        if not self._sites:
            raise CalibrationError("there is no calibration to finalise: call setup_model_qat(model) first")
        sites = [site for site in self._sites if site._state.enabled]
        require_statistics(sites)
        for site in sites:
            site.load_calib_amax()
            site.enable_quant()
        self._undo.close()

    def _start(self, model: nn.Module, batches: int | None) -> None:
        if any(site._mask_of for site in quantizers(model).values()):
            raise CalibrationError("the model is already calibrating: call finalize_calibration() first")
        add_missing_quantizers(model)
        undo, padding = self._undo, _Padding()
        undo.callback(self._stop)
        for site in sites_in_use(model).values():
            site._observer = Observer(*self._for_weights if site._layout is Layout.WEIGHT else self._for_activations)
            site._mask_of = padding.mask_of
            site.enable_calib()
            self._sites.append(site)

        bar = undo.enter_context(tqdm(total=batches, desc="Calibrating", unit="batch", disable=not self._progress))

        def advance(*_: object) -> None:  # what a hook returns would replace the model's output
            bar.update()

        for encoder in {encoder.base_model for encoder in encoders_in(model)}:
            undo.enter_context(encoder.register_forward_pre_hook(padding.note_batch, with_kwargs=True))
            undo.enter_context(encoder.register_forward_hook(advance))
        for name, module in model.named_modules():
            if name.endswith(".pos_dropout"):
                undo.enter_context(module.register_forward_hook(padding.note_positions))
            if chunk_size := getattr(module, "chunk_size_feed_forward", 0):  # a chunk does not say which tokens it has
                undo.callback(setattr, module, "chunk_size_feed_forward", chunk_size)
                vars(module)["chunk_size_feed_forward"] = 0
        undo.enter_context(_evaluating(model))

    def _stop(self) -> None:
        for site in self._sites:
            site.disable_calib()
            site._observer = site._mask_of = None
        self._sites = []


def _prediction(output: Any, batch: Batch) -> Tensor:
    """The first output that is not a loss, at the real tokens. Logits are centred, since a shift means nothing."""
    if not isinstance(output, Mapping):
        output = dict(enumerate(output if isinstance(output, tuple) else [output]))
    name, x = next((name, x.float()) for name, x in output.items() if x.ndim and name != "loss")
    mask = batch.get("attention_mask")
    if mask is not None and x.shape[:-1] == mask.shape:
        x = x[mask.to(x.device) != 0]
    elif mask is not None and name == "start_logits":
        return x[mask.to(x.device) != 0]
    return x - x.mean(-1, keepdim=True) if name == "logits" and x.size(-1) > 1 else x


def _relative_error(expected: Any, actual: Any, batch: Batch) -> Tensor:
    """Not a divergence of probabilities, to which the confident majority of a few examples would add nothing."""
    target = _prediction(expected, batch)
    return (_prediction(actual, batch) - target).norm() / target.norm()


@contextlib.contextmanager
def _only(sites: Mapping[str, Quantizer], names: Iterable[str]) -> Iterator[None]:
    """Leaves the other sites in float for a while, and the buffers alone."""
    states = {sites[name]: sites[name]._state for name in sites.keys() - set(names)}
    for site, state in states.items():
        site._state = state._replace(enabled=False)
    try:
        yield
    finally:
        for site, state in states.items():
            site._state = state


def _worst_first(names: Iterable[str], measure: Callable[[Iterable[str]], float]) -> Iterator[str]:
    """Sites in falling order of the error that each causes alone.

    A group does at least about as much harm as its worst member, so halving the most harmful group until it is one site
    finds the worst without trying the rest. Like sites of different layers tend to be alike, and so are kept together.
    """
    groups = [(0.0, sorted(names, key=lambda name: re.sub(r"\.\d+\.", ".", name)))]
    while groups:
        _, group = heapq.heappop(groups)
        if len(group) == 1:
            yield group[0]
            continue
        for half in group[: len(group) // 2], group[len(group) // 2 :]:
            heapq.heappush(groups, (-measure(half), half))


def disable_sensitive_sites(
    model: nn.Module,
    batches: Iterable[Batch],
    max_sites: int | None = None,
    *,
    tolerance: float = 0.02,
    error: Callable[[Any, Any, Batch], Tensor | float] | None = None,
    progress: bool = True,
) -> dict[str, float]:
    """Leaves in float the sites that do most harm, until the error is within `tolerance` or `max_sites` are disabled.

    `max_sites` defaults to a fifth of the active sites. `error(float_output, quantised_output, batch)` is averaged over
    the batches, and defaults to the relative error of the first output. Returns the sites in the order in which they
    were chosen, each with the error that then remained.
    """
    sites, batches, judge = calibrated_sites(model), list(batches), error or _relative_error
    max_sites = len(sites) // 5 if max_sites is None else max_sites
    if not isinstance(max_sites, int) or max_sites < 0:
        raise ValueError(f"max_sites is {max_sites!r}, but must be an integer of 0 or more")
    if not tolerance >= 0:
        raise ValueError(f"tolerance is {tolerance!r}, but must be 0 or more")
    if not batches:
        raise ValueError("batches is empty")

    def measure(names: Iterable[str]) -> float:
        with _only(sites, names):
            total = sum(float(judge(y, _run(model, batch), batch)) for y, batch in zip(targets, batches, strict=True))
        bar.update()
        if not math.isfinite(total):
            raise CalibrationError(f"the error is {total} on some batch: check the batches and the weights")
        return total / len(batches)

    disabled: dict[str, float] = {}
    with _evaluating(model), torch.no_grad(), tqdm(desc="Searching", unit="trial", disable=not progress) as bar:
        with _only(sites, ()):
            targets = [_run(model, batch) for batch in batches]
        remaining, candidates = measure(sites), _worst_first(sites, measure)
        while len(disabled) < min(max_sites, len(sites)) and remaining > tolerance:
            name = next(candidates)
            disabled[name] = remaining = measure(sites.keys() - {*disabled, name})
    for name in disabled:
        sites[name].disable()
    return disabled

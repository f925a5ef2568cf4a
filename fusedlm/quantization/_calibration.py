"""Fixing a model's ranges from the batches that it is shown."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator, Mapping, Sized
from typing import Any

import torch
from torch import Tensor, nn
from transformers.utils.logging import tqdm

from fusedlm._hf.model import Model
from fusedlm._hf.rebind import Argument
from fusedlm._ops.torch_library import require_module
from fusedlm.quantization._entry import add_missing_quantizers, add_qdq, remove_qdq
from fusedlm.quantization._model import encoders_in
from fusedlm.quantization._observers import Recipe
from fusedlm.quantization._quantizer import CalibrationError, Layout, Quantizer, listing, quantizers, sites_in_use

Batch = Mapping[str, Any]


def run(model: nn.Module, batch: Batch) -> Any:
    """The model's output for a batch of keyword arguments, which may be on another device."""
    if not isinstance(batch, Mapping):
        raise TypeError(
            f"a batch must map the model's arguments to tensors, as a tokenizer's does, not be {batch!r:.60}"
        )
    if isinstance(batch.get("input_ids"), list):
        raise TypeError('a batch must hold tensors, but its input_ids is a list: tokenize with return_tensors="pt"')
    device = next(model.parameters()).device
    return model(**{name: value.to(device) if isinstance(value, Tensor) else value for name, value in batch.items()})


@contextlib.contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Without dropout, and afterwards each module is in the mode that it had."""
    modes = {module: module.training for module in model.modules()}
    model.eval()
    try:
        yield
    finally:
        model.train(modes[model])
        for module, mode in modes.items():
            module.training = mode


def _share_memory(a: Tensor, b: Tensor) -> bool:
    return a.untyped_storage().data_ptr() == b.untyped_storage().data_ptr()


class _Padding:
    """Which values of the current batch belong to real tokens."""

    def __init__(self) -> None:
        self.real: Tensor | None = None  # [batch, tokens]
        self.positions: Tensor | None = None  # DeBERTa's table, whose shape may happen to be that of the tokens

    def note_batch(self, encoder: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        mask, ids, embeddings = (
            Argument(type(encoder).forward, name).find(args, kwargs)
            for name in ("attention_mask", "input_ids", "inputs_embeds")
        )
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
            if self.positions is not None and _share_memory(x, self.positions):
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
        self._recipe, self._progress = Recipe(method, percentile, per_channel), progress
        self._sites: list[Quantizer] = []
        self._undo = contextlib.ExitStack()

    def __enter__(self) -> QATCalibrate:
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
                    run(model, batch)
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
        obstacles = {site._name: obstacle for site in sites if (obstacle := site._calibration_obstacle())}
        if obstacles:
            first = next(iter(obstacles.values()))
            raise CalibrationError(
                f"{listing(name for name, obstacle in obstacles.items() if obstacle == first)} {first} during "
                "calibration. Run batches that reach every site, or leave such a site in float with its disable()."
            )
        for site in sites:
            site.load_calib_amax()
            site.enable_quant()
        self._undo.close()

    def _start(self, model: nn.Module, batches: int | None) -> None:
        require_module(model)
        if any(site._mask_of for site in quantizers(model).values()):
            raise CalibrationError("the model is already calibrating: call finalize_calibration() first")
        add_missing_quantizers(model)
        undo, padding = self._undo, _Padding()
        undo.callback(self._stop)
        for site in sites_in_use(model).values():
            site._observer, site._mask_of = self._recipe.observer(site._layout is Layout.WEIGHT), padding.mask_of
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
        undo.enter_context(evaluating(model))

    def _stop(self) -> None:
        for site in self._sites:
            site.disable_calib()
            site._observer = site._mask_of = None
        self._sites = []

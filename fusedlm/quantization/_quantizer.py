"""One quantised site: its range, its switches, and their stored form."""

import math
from collections.abc import Callable, Iterable
from enum import Enum, auto
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fusedlm._ops.torch_library import require_module
from fusedlm.quantization._int8 import FixedDtypeBuffers, int8_linears
from fusedlm.quantization._kernels import Observer, fake_quantize

FORMAT_VERSION = 1  # docs/quantization.md defines each version. A release reads every version up to its own.
BUFFERS = ("_amax", "_settings")


class CalibrationError(RuntimeError):
    """A site has no range, or was shown data that cannot give it one."""


class Layout(Enum):
    """Where the tokens lie in what a site sees, and so where the padding does."""

    FEATURES = auto()  # [batch, tokens, channels], if it is about tokens at all
    ROWS = auto()  # [batch x heads, tokens, channels], with the first two apart or merged
    COLUMNS = auto()  # the same, transposed
    PAIRS = auto()  # [batch x heads, tokens, tokens]
    POSITIONS = auto()  # no tokens
    WEIGHT = auto()  # [outputs, inputs]


class _State(NamedTuple):
    """What the buffers say, kept on the host so that a forward pass never waits to read it."""

    enabled: bool = True
    quantizes: bool = True
    per_channel: bool = False
    calibrated: bool = False


class Quantizer(FixedDtypeBuffers):
    """Rounds a tensor to the int8 levels of a fixed range, and passes the gradient inside that range.

    While it calibrates, it gathers statistics instead and changes nothing.
    """

    _comes_and_goes = True  # a layer is recognised with it or without
    _amax: Tensor
    _settings: Tensor

    def __init__(self, name: str, layout: Layout, device: torch.device, rows: int | None = None) -> None:
        super().__init__()
        self._name, self._layout, self._state = name, layout, _State()
        self._observer: Observer | None = None
        self._calibrating = False
        self._mask_of: Callable[[Tensor, Layout], Tensor | None] | None = None
        self._pending: dict[str, Tensor] = {}  # one stored tensor, while the other is in a shard yet to be loaded
        # Left out of the state dict until they have something to say, so that float checkpoints load as ever.
        shape = () if rows is None else (rows,)
        self.register_buffer("_amax", torch.zeros(shape, dtype=torch.float32, device=device), persistent=False)
        self.register_buffer("_settings", torch.zeros(4, dtype=torch.int32, device=device), persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        state = self._state
        if self._calibrating and state.enabled:
            assert self._observer is not None
            peak = self._observer.observe(x, self._mask_of(x, self._layout) if self._mask_of else None)
            if not math.isfinite(peak):
                raise CalibrationError(f"{self._name} saw {peak} during calibration: check the batch and the weights")
        elif state.enabled and state.quantizes:
            if not state.calibrated:
                raise uncalibrated([self._name])
            if self._amax.ndim and len(x) != len(self._amax):
                raise CalibrationError(
                    f"{self._name} was calibrated for {len(self._amax)} rows, but the weight now has {len(x)}. "
                    "Calibrate the model again after resizing it."
                )
            return fake_quantize(x, self._range().to(x.device))
        return x

    def extra_repr(self) -> str:
        amax = self.amax
        extent = "uncalibrated" if amax is None else f"amax={float(amax.max()):.4g}"
        return extent + ", per channel" * self._state.per_channel + ", off" * (not self.is_active)

    @property
    def is_active(self) -> bool:
        """Whether it rounds, when it is not calibrating."""
        return self._state.enabled and self._state.quantizes

    def enable(self) -> None:
        self._switch(enabled=True)

    def disable(self) -> None:
        """Leaves the site in float. Calibration skips it, and does not switch it back on."""
        self._switch(enabled=False)

    def enable_quant(self) -> None:
        self._switch(quantizes=True)

    def disable_quant(self) -> None:
        """Stops rounding until `enable_quant`, or the end of the next calibration."""
        self._switch(quantizes=False)

    def enable_calib(self) -> None:
        """Gathers statistics for `load_calib_amax`, in place of rounding."""
        if self._observer is None:
            self._observer = Observer("max", per_row=True) if self._layout is Layout.WEIGHT else Observer()
        self._calibrating = True

    def disable_calib(self) -> None:
        self._calibrating = False

    @property
    def amax(self) -> Tensor | None:
        """The magnitude that level 127 stands for: a scalar, or one for each row of a weight. None if uncalibrated."""
        return self._range().clone() if self._state.calibrated else None

    @amax.setter
    def amax(self, value: Tensor | float) -> None:
        amax = torch.as_tensor(value, dtype=torch.float32, device="cpu").detach().squeeze()
        if amax.shape not in ((), self._amax.shape):
            rows = f" or {len(self._amax)}" if self._amax.ndim else ""
            raise ValueError(f"amax has shape {list(amax.shape)}, but {self._name} takes 1{rows} values")
        if not _is_range(amax):
            raise ValueError(f"amax of {self._name} must be finite and positive, but is {value}")
        self._write(self._state._replace(calibrated=True, per_channel=amax.ndim > 0), amax)

    def load_calib_amax(self) -> None:
        """Sets the range from the statistics gathered so far, and starts them afresh."""
        require_statistics([self])
        assert self._observer is not None
        self.amax, self._observer = self._observer.range(), None
        if self._calibrating:
            self.enable_calib()

    def _range(self) -> Tensor:
        return self._amax if self._state.per_channel or not self._amax.ndim else self._amax[0]

    def _switch(self, **switches: bool) -> None:
        self._write(self._state._replace(**switches), self._amax if self._state.calibrated else None)

    @torch.inference_mode(False)  # a range that is set under inference mode must still serve training
    def _write(self, state: _State, amax: Tensor | None) -> None:
        device = amax.device if self._amax.is_meta and amax is not None else self._amax.device
        stored = torch.zeros_like(self._amax, device=device)
        flags = state.enabled, state.quantizes, state.per_channel
        settings = torch.tensor([FORMAT_VERSION, *flags], dtype=torch.int32, device=device)
        self.register_buffer("_amax", stored if amax is None else stored.copy_(amax), persistent=state != _State())
        self.register_buffer("_settings", settings, persistent=state != _State())
        self._state = state

    def _expect_buffers(self) -> None:
        """Puts the buffers in the state dict, for a loader that fills only what it finds there."""
        self._non_persistent_buffers_set.clear()

    def _read(self, amax: Tensor | None, settings: Tensor | None) -> None:
        """Adopts a checkpoint's two tensors, if they make sense. With neither, the site is as new."""
        subject, shape = f"the checkpoint's range for {self._name}", self._amax.shape
        if amax is None and settings is None:
            return self._write(_State(), None)
        if settings is not None and settings.ndim == 1 and len(settings):
            require_known_version(settings[0].item())
        if amax is None or settings is None:
            raise ValueError(f"{subject} has no {'_amax' if amax is None else '_settings'} tensor")
        if settings.shape != (4,) or not set(flags := settings[1:].tolist()) <= {0, 1}:
            raise ValueError(f"{subject} has the settings {settings.tolist()}, but needs a version and three flags")
        if amax.dtype != torch.float32 or amax.shape != shape:
            raise ValueError(f"{subject} is {amax.dtype} {list(amax.shape)}, but must be {torch.float32} {list(shape)}")
        state = _State(*map(bool, [*flags, amax.any()]))
        if state.calibrated and not _is_range(amax):
            raise ValueError(f"{subject} is not finite and positive")
        if not state.per_channel and amax.min() != amax.max():
            raise ValueError(f"{subject} is marked as per tensor, but varies by channel")
        self._write(state, amax)

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, metadata: Any, strict: bool, missing: list[str], *lists: Any
    ) -> None:
        given = {name: state_dict[prefix + name] for name in BUFFERS if prefix + name in state_dict}
        if not given:
            return super()._load_from_state_dict(state_dict, prefix, metadata, strict, missing, *lists)
        missing.extend(prefix + name for name in BUFFERS if name not in given)
        stored, self._pending = self._pending | given, {}
        if len(stored) < len(BUFFERS):
            self._pending = {name: x.clone() for name, x in stored.items()}
        else:
            self._read(*(stored[name] for name in BUFFERS))


def _is_range(amax: Tensor) -> bool:
    return bool(((amax > 0) & amax.isfinite()).all())


def require_statistics(sites: Iterable[Quantizer]) -> None:
    """Each must have seen something other than zero."""
    seen = {site._name: site._observer.largest if site._observer else None for site in sites}
    unseen = [name for name, largest in seen.items() if largest is None]
    if idle := unseen or [name for name, largest in seen.items() if largest is not None and not largest.any()]:
        raise CalibrationError(
            f"{listing(idle)} saw {'no data' if unseen else 'only zeros'} during calibration. Run batches that reach "
            "every site, or leave such a site in float with its disable()."
        )


def require_known_version(version: object, newest: int = FORMAT_VERSION) -> None:
    if version not in range(1, newest + 1):
        raise ValueError(
            f"the checkpoint's quantisation format is version {version!r}, but this release of fusedlm reads up to "
            f"version {newest}. Upgrade fusedlm to open it."
        )


def listing(names: Iterable[str]) -> str:
    """The first few names, and how many more there are."""
    names = list(names)
    return ", ".join(names[:4]) + (f" and {len(names) - 4} more" if len(names) > 4 else "")


def uncalibrated(names: Iterable[str]) -> CalibrationError:
    return CalibrationError(
        f"there is no calibrated range for {listing(names)}. Calibrate the model with fusedlm's QATCalibrate, load a "
        "quantised checkpoint, or leave such a site in float with its disable()."
    )


def quantizers(model: nn.Module) -> dict[str, Quantizer]:
    """Every quantiser in the model, by its name there."""
    require_module(model)
    return {name: module for name, module in model.named_modules() if isinstance(module, Quantizer)}


def sites_in_use(model: nn.Module) -> dict[str, Quantizer]:
    """Without those of a head that PEFT has set aside for a copy, which no batch reaches."""
    return {name: site for name, site in quantizers(model).items() if "original_module" not in name.split(".")}


def calibrated_sites(model: nn.Module) -> dict[str, Quantizer]:
    """The sites that round. There must be some, and each must have a range."""
    sites = sites_in_use(model)
    if int8_linears(model):
        raise NotImplementedError(f"this {type(model).__name__} was converted to int8, and has no quantisers left")
    if any(site._calibrating for site in sites.values()):
        raise CalibrationError("the model is still calibrating: call finalize_calibration() first")
    active = {name: site for name, site in sites.items() if site.is_active}
    if not active:
        cause = "every quantiser is switched off" if sites else "it has no quantisers; calibrate it with QATCalibrate"
        raise CalibrationError(f"this {type(model).__name__} is not quantised: {cause}")
    if lacking := [name for name, site in active.items() if not site._state.calibrated]:
        raise uncalibrated(lacking)
    return active

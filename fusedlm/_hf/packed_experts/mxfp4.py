"""`keep_mxfp4`: loads gpt-oss's experts as the checkpoint has them, where transformers would expand or swizzle them."""

from typing import Any

import torch

from fusedlm._blocks.packed_stacks import mxfp4_layout
from fusedlm._compat import quantizers as compat
from fusedlm._hf.keeping import is_loading, switches_for
from fusedlm._hf.packed_experts.module import unpack
from fusedlm._hf.packed_experts.stored import pack_as_stored


class Quantizer(compat.Mxfp4Quantizer):
    """Puts off stock's choice of `dequantize` until the model has been built."""

    environment: dict[str, Any] | None = None  # what stock would have been asked to validate, if that was put off
    keeps = False

    def validate_environment(self, **environment: Any) -> None:
        if self.environment is None and is_loading() and self.pre_quantized and not self.quantization_config.dequantize:
            self.environment = environment
        elif not self.keeps:
            super().validate_environment(**environment)

    def preprocess_model(self, model: Any, **options: Any) -> None:
        if self.environment is not None:
            files = options.get("checkpoint_files")
            is_asked = (switches := switches_for(model)) is not None and switches.keep_mxfp4
            self.keeps = is_asked and compat.are_safetensors(files) and pack_as_stored(model, files, mxfp4_layout)
            if not self.keeps:
                super().validate_environment(**self.environment)
        super().preprocess_model(model, **options)

    def _process_model_before_weight_loading(self, model: Any, **options: Any) -> None:
        if not self.keeps:
            super()._process_model_before_weight_loading(model, **options)

    def update_weight_conversions(self, conversions: list[Any], *args: Any) -> Any:
        """Saving reverses them."""
        if not self.keeps:
            return super().update_weight_conversions(conversions, *args)
        names = "gate_up_proj", "down_proj"
        return conversions + [compat.WeightRenaming(f"{name}_blocks", f"{name}(?!_)") for name in names]

    def get_state_dict_and_metadata(self, model: Any) -> Any:
        return (None, {}) if self.keeps else super().get_state_dict_and_metadata(model)

    @property
    def is_trainable(self) -> bool:
        return self.keeps or super().is_trainable

    def dequantize(self, model: Any, dtype: torch.dtype | None = None) -> Any:
        """In place, to the model that `dequantize=True` loads."""
        if not self.keeps:
            return super().dequantize(model, dtype)
        unpack(model, dtype or model.dtype)
        compat.forget_quantization(model)
        return model

"""Int8 for BERT-family encoders: simulation (Q/DQ), calibration, training, ONNX export and real int8 inference."""

from fusedlm.quantization._calibration import QATCalibrate, disable_sensitive_sites
from fusedlm.quantization._entry import add_qdq, from_pretrained, remove_qdq
from fusedlm.quantization._model import convert_to_int8
from fusedlm.quantization._onnx import export_onnx
from fusedlm.quantization._quantizer import CalibrationError, Quantizer, quantizers
from fusedlm.quantization._sites import PatchModule, tested_models

__all__ = [
    "CalibrationError",
    "PatchModule",
    "QATCalibrate",
    "Quantizer",
    "add_qdq",
    "convert_to_int8",
    "disable_sensitive_sites",
    "export_onnx",
    "from_pretrained",
    "quantizers",
    "remove_qdq",
    "tested_models",
]

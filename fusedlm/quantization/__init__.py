"""Int8 for BERT-family encoders: simulation (Q/DQ), calibration, training, ONNX export and real int8 inference."""

# _entry                                  add_qdq, remove_qdq and from_pretrained
# _calibration, _sensitivity, _onnx       what is done with a quantised model
# _convert, _int8                         real int8: the conversion, and the Linear that it leaves
# _model, _checkpoint                     gives one model its quantisers, and saves and loads them
# _families, _sites                       where the quantisers sit, and the forwards that reach them
# _quantizer, _observers, _kernels        one site, the statistics behind its range, and the arithmetic

from fusedlm.quantization._calibration import QATCalibrate
from fusedlm.quantization._convert import convert_to_int8
from fusedlm.quantization._entry import add_qdq, from_pretrained, remove_qdq
from fusedlm.quantization._families import PatchModule, tested_models
from fusedlm.quantization._onnx import export_onnx
from fusedlm.quantization._quantizer import CalibrationError, Quantizer, quantizers
from fusedlm.quantization._sensitivity import disable_sensitive_sites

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

"""examples/quantize.py from end to end, on a tiny model and a text file."""

import itertools
import re
import runpy
import sys
from pathlib import Path

import pytest
import transformers

from fusedlm import quantization

from .encoders import CLASSIFIER, MASKED, build

pytest.importorskip("onnx")
pytest.importorskip("onnxruntime")

EXAMPLE = Path(__file__).parents[2] / "examples/quantize.py"
WORDS = ["red", "green", "blue", "black"]


@pytest.mark.parametrize("auto", [CLASSIFIER, MASKED], ids=["labels", "words"])
def test_the_example(auto, tmp_path, monkeypatch, capsys):
    vocab = {token: i for i, token in enumerate(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS])}
    transformers.BertTokenizer(vocab=vocab).save_pretrained(tmp_path)
    build("bert", auto, num_hidden_layers=1).save_pretrained(tmp_path)
    lines = [" ".join(words) for length in (2, 3) for words in itertools.product(WORDS, repeat=length)]
    (tmp_path / "text.txt").write_text("\n".join(2 * lines))

    def run(evaluation, *flags):
        options = {"model": tmp_path, "text": tmp_path / "text.txt", "output": tmp_path / "out", "device": "cpu"}
        options |= {"calibration": 40, "evaluation": evaluation, "search": 8}
        monkeypatch.setattr(
            sys, "argv", ["quantize.py", *flags, *(f"--{key}={value}" for key, value in options.items())]
        )
        runpy.run_path(str(EXAMPLE), run_name="__main__")

    with pytest.raises(SystemExit, match="has 80 different lines"):
        run(41)
    run(40, "--min-agreement=0.8")
    agreements = [int(count) for count in re.findall(r"agrees with float32 on (\d+) of 40", capsys.readouterr().out)]
    assert len(agreements) == 5 and min(agreements) >= 32
    assert agreements[1] == agreements[2]
    assert quantization.from_pretrained(auto, tmp_path / "out").bert.encoder.layer[0].output.dense._input_quantizer.amax
    assert not quantization.quantizers(quantization.from_pretrained(auto, tmp_path / "out/int8"))

    def convert_badly(model, convert=quantization.convert_to_int8):
        convert(model).register_forward_hook(lambda module, args, output: type(output)(logits=-output.logits))

    if auto is CLASSIFIER:
        monkeypatch.setattr(quantization, "convert_to_int8", convert_badly)
        with pytest.raises(SystemExit, match=r"the int8 model agrees on .*%, under --min-agreement 0\.98$"):
            run(40)

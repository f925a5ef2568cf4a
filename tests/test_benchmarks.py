"""The training benchmark, with tiny models on the CPU."""

import importlib
import json
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

import fusedlm

pytest.importorskip("transformers", "5.0")


@pytest.fixture
def script(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "benchmarks")
    monkeypatch.setitem(sys.modules, "training", None)  # the distributed tests have a module of this name
    del sys.modules["training"]
    return importlib.import_module


def test_runs_are_merged_and_a_failure_costs_only_its_cell(script, tmp_path, monkeypatch, capsys):
    main, path = script("training").main, tmp_path / "results.json"
    common = ["--tiny", "--repeats", "1", "--json", str(path), "--only"]
    assert main(["7", "8", *common, "stock", "fusedlm"]) == 0
    monkeypatch.setattr(fusedlm, "patch_model", lambda model: 1 / 0)
    assert main(["6", *common, "stock", "fusedlm"]) == 1
    assert "row 6: fusedlm failed: ZeroDivisionError" in capsys.readouterr().out
    timed = {
        row: [n for n, c in e["cells"].items() if "seconds" in c] for row, e in json.loads(path.read_text()).items()
    }
    assert timed == {"7": ["stock", "fusedlm"], "8": ["stock", "fusedlm"], "6": ["stock"]}


def test_ratios_are_to_the_best_peer_and_losses_are_shown(script):
    def cell(seconds, above, loss=10.0):
        return {"seconds": seconds, "bytes_above_weights": above, "weight_bytes": 9, "loss": loss, "run": "GPU, today"}

    cells = {"stock": cell(4, 8), "liger": cell(5, 4, loss=10.1), "compile": cell(3, 6), "fusedlm": cell(2, 5)}
    results = {"1": {"title": "Model, 1 x 2", "cells": cells | {"compile-graph": cell(1, 1)}}}
    *_, (_, [memory]), (_, [time]) = script("training_results").tables(results)
    assert (time[-1], memory[-1]) == ("1.50 (compile)", "1.25 (Liger)")
    assert list(script("training_results").faults(results)) == ["row 1: liger's loss is 10.1, but stock's is 10"]
    chart = ElementTree.fromstring(script("training_chart").draw(results))
    assert {"1.50x faster", "1.25x larger"} <= set(chart.itertext())


def test_the_curves_task_is_learnt(script):
    curves = script("training_curves").curves(seed=0, steps=40, tiny=True)
    assert curves["eager"][-5:].mean() < curves["eager"][0] - 0.3
    assert (curves["fusedlm"] - curves["eager"]).abs().max() < 0.02


@pytest.mark.slow
def test_every_row_runs(script):
    assert script("training").main(["--tiny", "--repeats", "1"]) == 0

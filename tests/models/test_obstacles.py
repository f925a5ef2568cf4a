"""A first run that cannot go ahead: a GPU without code, a missing model, no network."""

import copy
import http.server
import os
import socket
import subprocess
import sys
import threading
import warnings
from pathlib import Path

import pytest
import torch
from parity import launches
from zoo import build, padded

import fusedlm
from fusedlm import _C
from fusedlm.__main__ import main
from fusedlm._ops import torch_library as _torch


@pytest.mark.parametrize("model_type", ["llama", "gpt2"])
def test_a_device_without_code_gets_one_warning_and_the_stock_results(model_type, device, monkeypatch):
    stock = build(model_type).to(device).eval()
    fused = fusedlm.patch_model(copy.deepcopy(stock))
    batch = {name: tensor.to(device) for name, tensor in padded().items()}
    reason = "built for another device"
    if device.type == "cpu":
        monkeypatch.setattr(_torch, "_device_obstacle", lambda tensor: reason)
    else:
        monkeypatch.setattr(_torch, "_cuda_obstacles", {})
        monkeypatch.setattr(_C, "cuda_obstacle", lambda index: reason)

    def run(model):
        loss = model(**batch).loss
        loss.backward()
        tokens = model.generate(batch["input_ids"][:1, :4], max_new_tokens=3, do_sample=False)
        return loss, tokens, [parameter.grad for parameter in model.parameters()]

    with warnings.catch_warnings(record=True) as caught, launches() as ran:
        warnings.simplefilter("always")
        results = run(fused)
    messages = [str(warning.message) for warning in caught if warning.category is fusedlm.FallbackWarning]
    assert len(messages) == 1 and reason in messages[0], messages
    assert not +ran
    torch.testing.assert_close(results, run(stock))


def assert_one_line(printed, *words):
    assert printed.startswith("fusedlm check: ") and printed.count("\n") == 1, printed
    assert all(word in printed for word in words), printed


@pytest.mark.parametrize(
    ("file", "content"),
    [
        ("config.json", "{"),
        ("config.json", '{"model_type": "vit"}'),
        ("config.json", '{"model_type": "unheard_of"}'),
        ("model.safetensors", "cut short"),
    ],
)
def test_check_says_in_a_line_that_a_checkpoint_is_unusable(file, content, tmp_path, capsys):
    build("llama").save_pretrained(tmp_path)
    (tmp_path / file).write_text(content)
    capsys.readouterr()
    assert main(["check", str(tmp_path)]) == 2
    assert_one_line(capsys.readouterr().err, "cannot load", str(tmp_path))


def test_check_says_in_a_line_that_a_folder_is_missing(tmp_path, capsys):
    assert main(["check", str(tmp_path / "absent")]) == 2
    assert_one_line(capsys.readouterr().err, "no such folder")


class EmptyHub(http.server.BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.send_response(404)
        self.send_header("X-Error-Code", "RepoNotFound")
        self.end_headers()

    do_GET = do_HEAD


def check_against(port, cache):
    """What `check` says of a model on a hub at this port. The hub's client reads its settings once, on import."""
    hub = {"HF_ENDPOINT": f"http://127.0.0.1:{port}", "HF_HOME": str(cache), "HF_HUB_OFFLINE": "0", "no_proxy": "*"}
    result = subprocess.run(
        [sys.executable, "-m", "fusedlm", "check", "nobody/nothing"],
        cwd=Path(fusedlm.__file__).parents[1],
        env=os.environ | hub,
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert result.returncode == 2, result.stderr
    return result.stderr


@pytest.mark.slow
def test_check_says_in_a_line_that_the_hub_has_no_such_model(tmp_path):
    with http.server.HTTPServer(("127.0.0.1", 0), EmptyHub) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        printed = check_against(hub.server_port, tmp_path)
        hub.shutdown()
    assert_one_line(printed, "nobody/nothing", "not a valid model")


@pytest.mark.slow
def test_check_says_in_a_line_that_there_is_no_network(tmp_path):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        assert_one_line(check_against(deaf.getsockname()[1], tmp_path), "nobody/nothing", "connect")

"""What setup.py chooses and refuses. .ci/install runs whole builds."""

import contextlib
import os
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

setuptools = pytest.importorskip("setuptools", minversion="70.1")

ROOT = Path(__file__).parent.parent


@pytest.fixture
def run_setup(monkeypatch, tmp_path):
    """Runs setup.py on a machine that has only these programs. Returns its names, and the arguments of `setup`."""

    def run(driver=None, toolkit=False, **environment):
        for name, output in {"nvidia-smi": driver, "nvcc": toolkit}.items():
            if output:
                (tmp_path / name).write_text(f"#!/bin/sh\necho {output}\n")
                (tmp_path / name).chmod(0o755)
        which, arguments = shutil.which, {}
        monkeypatch.setattr(shutil, "which", lambda name: None if "/" in name else which(name))
        monkeypatch.setattr(setuptools, "setup", arguments.update)
        for name in ("FUSEDLM_WERROR", "FUSEDLM_CUDA_ARCHS", "FUSEDLM_NVCC"):
            monkeypatch.delenv(name, raising=False)
        for name, value in (environment | {"PATH": str(tmp_path)}).items():
            monkeypatch.setenv(name, value)
        return runpy.run_path(str(ROOT / "setup.py")) | arguments

    return run


@pytest.mark.parametrize(
    ("machine", "downloads"),
    [
        ({}, False),
        ({"driver": "580.65.06"}, True),
        ({"driver": "580.65.06", "toolkit": True}, False),
        ({"driver": "580.65.06", "FUSEDLM_CUDA_ARCHS": "none"}, False),
        ({"driver": "580.65.06", "FUSEDLM_NVCC": "system"}, False),
        ({"toolkit": True, "FUSEDLM_NVCC": "pypi"}, True),
    ],
    ids=["bare", "driver", "toolkit", "cpu_build", "refused", "asked"],
)
def test_nvcc_comes_from_pypi_for_a_driver_without_a_toolkit(machine, downloads, run_setup):
    setup = run_setup(**machine)
    assert setup["setup_requires"] == [setup["PYPI_TOOLKIT"]] * downloads


def test_a_driver_that_could_not_run_pypis_code_is_named(run_setup, capsys):
    assert run_setup(driver="575.57.08")["setup_requires"] == []
    assert "driver 575 is too old" in capsys.readouterr().err


def test_an_unknown_source_of_nvcc_is_named(run_setup):
    with pytest.raises(SystemExit, match="FUSEDLM_NVCC is 'conda'"):
        run_setup(FUSEDLM_NVCC="conda")


def test_a_build_without_isolation_says_what_to_install(run_setup, monkeypatch):
    pypi_nvcc = run_setup(FUSEDLM_NVCC="pypi")["pypi_nvcc"]
    monkeypatch.setattr("importlib.metadata.distributions", lambda name: [])
    with pytest.raises(SystemExit, match="pip install 'cuda-toolkit"):
        pypi_nvcc()


@pytest.mark.parametrize(
    ("statistics", "fault"),
    [
        ("Function properties for kernel\n    0 bytes stack frame, 0 bytes spill stores, 0 bytes spill loads", None),
        ("Function properties for kernel\n    8 bytes stack frame, 4 bytes spill stores", "kernel spills 4 bytes"),
        ("(C7512) Potential Performance Loss: wgmma.mma_async instructions are serialized", "are serialized"),
    ],
    ids=["clean", "spill", "serialised"],
)
def test_slow_kernels_fail_the_build(statistics, fault, run_setup):
    check_kernels = run_setup()["check_kernels"]
    with pytest.raises(SystemExit, match=fault) if fault else contextlib.nullcontext():
        check_kernels(f"ptxas info    : {statistics}", most_spilled_bytes=0)


@pytest.mark.parametrize("architectures", ["75", "hopper"])
def test_a_build_for_an_impossible_architecture_names_the_setting(architectures, tmp_path):
    result = subprocess.run(
        [sys.executable, "setup.py", "build_ext", f"--build-lib={tmp_path}"],
        cwd=ROOT,
        env=os.environ | {"FUSEDLM_CUDA_ARCHS": architectures, "FUSEDLM_BUILD_DIR": str(tmp_path)},
        capture_output=True,
        text=True,
    )
    assert result.returncode != 0
    assert f"FUSEDLM_CUDA_ARCHS is {architectures!r}" in result.stderr

"""What setup.py chooses and refuses. .ci/install runs whole builds."""

import contextlib
import ctypes
import math
import os
import platform
import re
import runpy
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from fusedlm import _C
from fusedlm.__main__ import main

setuptools = pytest.importorskip("setuptools", minversion="70.1")

ROOT = Path(__file__).parent.parent


@pytest.fixture
def run_setup(monkeypatch, tmp_path):
    """Runs setup.py on a machine that has only these programs. Returns its names, and the arguments of `setup`."""

    def run(driver=None, toolkit=None, gpu="9.0", **environment):
        programs = {
            "nvidia-smi": driver and f"case $1 in *=driver_version) echo {driver} ;; *) echo {gpu} ;; esac",
            "nvcc": toolkit and f"case $1 in --version) echo release {toolkit}, ;; *) echo sm_75 sm_80 sm_90 ;; esac",
        }
        for name, script in programs.items():
            if script:
                (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
                (tmp_path / name).chmod(0o755)
        monkeypatch.chdir(ROOT)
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
        ({"driver": "580.65.06", "toolkit": "12.4"}, False),
        ({"driver": "580.65.06", "FUSEDLM_CUDA_ARCHS": "none"}, False),
        ({"driver": "580.65.06", "FUSEDLM_NVCC": "system"}, False),
        ({"toolkit": "13.0", "FUSEDLM_NVCC": "pypi"}, True),
    ],
    ids=["bare", "driver", "toolkit", "cpu_build", "refused", "asked"],
)
def test_nvcc_comes_from_pypi_for_a_driver_without_a_toolkit(machine, downloads, run_setup):
    setup = run_setup(**machine)
    assert setup["setup_requires"] == [setup["PYPI_TOOLKIT"]] * downloads


@pytest.mark.parametrize(
    ("machine", "downloads"),
    [
        ({"toolkit": "12.2"}, True),
        ({"toolkit": "12.2", "gpu": "8.0"}, False),
        ({"toolkit": "12.2", "gpu": "8.0", "FUSEDLM_CUDA_ARCHS": "8.0;9.0"}, True),
        ({"toolkit": "12.2", "FUSEDLM_CUDA_ARCHS": "80"}, False),
        ({"toolkit": "12.2", "FUSEDLM_NVCC": "system"}, False),
        ({"toolkit": "12.2", "driver": "535.104.05"}, False),
        ({"toolkit": "12.2", "driver": None}, False),
        ({"toolkit": "12.10"}, False),
        ({"toolkit": "11.8", "gpu": "8.0"}, True),
    ],
    ids=lambda value: "-".join(map(str, value.values())) if isinstance(value, dict) else value,
)
def test_nvcc_comes_from_pypi_for_a_new_driver_with_too_old_a_toolkit(machine, downloads, run_setup):
    setup = run_setup(**{"driver": "580.65.06"} | machine)
    assert setup["setup_requires"] == [setup["PYPI_TOOLKIT"]] * downloads


@pytest.mark.parametrize(("toolkit", "hopper"), [("12.0", False), ("12.3", False), ("12.4", True)])
def test_hoppers_kernels_are_left_out_aloud_where_nvcc_would_make_them_slow(toolkit, hopper, run_setup, capsys):
    units, _ = run_setup(driver="550.54.14", toolkit=toolkit)["plan"]()
    commands = {unit.source.relative_to("csrc").as_posix(): unit.command for unit in units}
    assert "-gencode=arch=compute_90,code=sm_90" in commands["cuda/gemm/matmul.cu"]
    assert ("cuda/sm90/matmul.cu" in commands) == hopper
    assert {"-DFL_HOPPER" in commands[name] for name in ("cuda/gemm/matmul.cu", "python/module.c")} == {hopper}
    assert (
        bool(re.search(f"need CUDA 12.4 or newer, but .* is {toolkit}.* left out", capsys.readouterr().err)) != hopper
    )


@pytest.mark.parametrize(
    ("machine", "message"),
    [
        ({"toolkit": "11.8"}, "the CUDA kernels need CUDA 12.0 or newer, but .*nvcc is 11.8"),
        ({"toolkit": "12.2", "FUSEDLM_WERROR": "1"}, "Hopper's own kernels need CUDA 12.4"),
        ({"toolkit": "unknown"}, "nvcc --version` names no release"),
    ],
    ids=["old", "strict", "broken"],
)
def test_a_toolkit_that_cannot_serve_is_named(machine, message, run_setup):
    with pytest.raises(SystemExit, match=message):
        run_setup(**machine)["plan"]()
    units, _ = run_setup(**machine, FUSEDLM_CUDA_ARCHS="none")["plan"]()
    assert {unit.source.suffix for unit in units} == {".c"}


@pytest.mark.parametrize("command", [["info"], ["check", "--device", "meta"]], ids=lambda command: command[0])
@pytest.mark.parametrize(
    ("built", "capability", "noted"),
    [
        ("sm_90 compute_90", (8, 0), True),
        ("sm_80 compute_80", (9, 0), True),
        ("sm_80 compute_80", (8, 0), False),
        ("sm_90 compute_90 sm_90a", (9, 0), False),
    ],
)
def test_the_commands_say_that_hoppers_kernels_are_missing(command, built, capability, noted, monkeypatch, capsys):
    monkeypatch.setattr(_C, "CUDA_ARCHITECTURES", built)
    monkeypatch.setattr(_C, "cuda_obstacle", lambda index: None)
    monkeypatch.setattr("torch.cuda.device_count", lambda: 1)
    monkeypatch.setattr("torch.cuda.get_device_name", lambda index: "GPU")
    monkeypatch.setattr("torch.cuda.get_device_capability", lambda index=None: capability)
    main(command)
    assert ("lacks Hopper's own kernels" in capsys.readouterr().out) == noted


def test_a_free_threaded_python_is_refused(run_setup, monkeypatch):
    monkeypatch.setitem(sysconfig.get_config_vars(), "Py_GIL_DISABLED", 1)
    with pytest.raises(SystemExit, match="free-threaded"):
        run_setup()


def preprocessed(run_setup, source, *flags):
    """As the files of csrc/python are compiled."""
    environment = dict(os.environ)
    units, _ = run_setup(FUSEDLM_CUDA_ARCHS="none")["plan"]()
    (command,) = {tuple(unit.command) for unit in units if unit.source.parent.name == "python"}
    return subprocess.check_output([*command, *flags, "-E", "-P", "-xc", "-"], input=source, text=True, env=environment)


@pytest.mark.parametrize("name", ["None", "True", "False", "NotImplemented"])
def test_returning_a_constant_takes_a_reference_even_with_the_headers_of_python_3_12(name, run_setup, tmp_path):
    macro = f"Py_RETURN_{name.upper()}"
    (tmp_path / "Python.h").write_text(f"#pragma once\n#define {macro} return Py_{name}\n")
    code = preprocessed(run_setup, f"#include <Python.h>\n{macro}", f"-I{tmp_path}")
    assert code.strip() == f"return Py_NewRef(Py_{name})"


def test_the_extension_asks_for_the_oldest_python_and_numpy_that_the_package_allows(run_setup):
    macros = preprocessed(run_setup, '#include "python/numpy.c"', "-dM")
    project = (ROOT / "pyproject.toml").read_text()
    (numpy,) = re.findall(r'(?m)^dependencies = .*"numpy>=(\d+\.\d+)"', project)
    (python,) = re.findall(r'requires-python = ">=3\.(\d+)"', project)
    assert f"#define NPY_TARGET_VERSION NPY_{numpy.replace('.', '_')}_API_VERSION\n" in macros
    assert f"#define Py_LIMITED_API 0x03{int(python):02X}0000\n" in macros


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


def test_an_object_is_compiled_again_only_if_what_it_is_made_of_changes(run_setup, monkeypatch, tmp_path, capsys):
    path, names = os.environ["PATH"], run_setup()
    monkeypatch.setenv("PATH", path)

    def compiles(clone, header, *flags):
        (tmp_path / clone).mkdir(exist_ok=True)
        monkeypatch.chdir(tmp_path / clone)
        Path("a.c").write_text('#include "a.h"\n')
        Path("a.h").write_text(header)
        os.utime("a.h", (0, 0))
        names["digest_of"].cache_clear()
        assert names["Unit"](Path("a.c"), [*names["CC"], *flags]).build(tmp_path / "objects").exists()
        return "compiling" in capsys.readouterr().out

    assert compiles("first", "int a;") and not compiles("second", "int a;")
    assert compiles("second", "int b;") and compiles("second", "int b;", "-O1")
    (tmp_path / "objects/a.o").unlink()
    assert compiles("second", "int b;", "-O1") and not compiles("first", "int b;", "-O1")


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


@pytest.fixture
def link_for(run_setup, monkeypatch, tmp_path):
    """Links C source for a release of glibc. Returns the library."""
    if platform.libc_ver()[0] != "glibc" or platform.machine() != "x86_64":
        pytest.skip("the versions are those of glibc on x86-64")
    path, link = os.environ["PATH"], run_setup()["link"]
    monkeypatch.setenv("PATH", path)

    def link_for(release, source):
        (tmp_path / "a.c").write_text(source)
        link([str(tmp_path / "a.c")], ["-fPIC", "-lm", "-ldl", "-lpthread"], tmp_path / "a.so", release)
        return tmp_path / "a.so"

    return link_for


def test_a_link_for_an_old_glibc_takes_each_symbol_from_where_that_release_has_it(link_for):
    headers = "".join(f"#include <{name}.h>\n" for name in ("dlfcn", "math", "pthread", "stdio"))
    source = "double e(double x) { return exp(x); } void *used[] = {expf, dlopen, pthread_create, &stderr};"
    library = link_for("2.28", headers + source)
    listing = subprocess.check_output(["objdump", "--private-headers", library], text=True)
    needs = re.findall(r"required from (\w+)\S+\n((?: +0x.*\n)+)", listing)
    assert {name: set(re.findall(r"GLIBC_(\S+)", versions)) for name, versions in needs} == {
        "libc": {"2.2.5"},
        "libdl": {"2.2.5"},
        "libm": {"2.2.5", "2.27"},
        "libpthread": {"2.2.5"},
    }
    assert ctypes.CFUNCTYPE(ctypes.c_double, ctypes.c_double)(("e", ctypes.CDLL(library)))(1) == math.e


def test_a_function_that_an_old_glibc_lacks_is_named(link_for):
    with pytest.raises(SystemExit, match=r"FUSEDLM_GLIBC is 2\.17, but getrandom needs glibc 2\.25"):
        link_for("2.17", "#include <sys/random.h>\nvoid *used = getrandom;")


def test_an_impossible_glibc_is_named(run_setup):
    with pytest.raises(SystemExit, match="FUSEDLM_GLIBC is '2_28', but must be"):
        run_setup(FUSEDLM_GLIBC="2_28")["oldest_glibc"]()

"""The extension as a file and as a guest in a process: what it links, what it imports, and how it uses threads."""

import ast
import os
import re
import runpy
import shutil
import subprocess
import sys
import sysconfig
import textwrap
import zipfile
from pathlib import Path

import pytest
import torch

from fusedlm import _C, functional

ROOT = Path(__file__).parent.parent
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="reads ELF files or /proc")


def run_python(code, **environment):
    """Runs code in a new interpreter that finds this same fusedlm, and fails if it does."""
    result = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(code)],
        cwd=Path(_C.__file__).parent.parent,
        env=os.environ | environment,
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert result.returncode == 0, result.stderr
    return result


def inspect_extension(tool, *options):
    if not shutil.which(tool):
        pytest.skip(f"{tool} is not installed")
    return subprocess.run([tool, *options, _C.__file__], capture_output=True, text=True, check=True).stdout


# ---- The file ----


def test_the_extension_is_named_for_the_stable_abi():
    assert Path(_C.__file__).name == "_C.abi3.so"


@linux_only
def test_the_extension_needs_only_the_c_library():
    needed = set(re.findall(r"\(NEEDED\).*\[(.*?)\.so", inspect_extension("readelf", "--dynamic")))
    assert "libc" in needed
    assert {name for name in needed if not name.startswith("ld-")} <= {"libc", "libm", "libdl", "libpthread", "librt"}


@linux_only
def test_the_extension_leaves_no_symbol_for_torch_or_a_cpp_runtime_to_supply():
    wanted = re.findall(r" U (\S+)", inspect_extension("nm", "--dynamic"))
    assert any(name.startswith("Py") for name in wanted)
    assert [name for name in wanted if "@GLIBC" not in name and not re.match("_?Py", name)] == []


@linux_only
def test_the_extension_exports_its_c_api_and_nothing_else():
    declared = re.findall(
        r"^FL_API .*?(\w+)\(", "".join(map(Path.read_text, ROOT.glob("csrc/include/**/*.h"))), re.MULTILINE
    )
    exported = re.findall(r" [TW] (\S+)", inspect_extension("nm", "--dynamic", "--defined-only"))
    assert set(exported) - {"_init", "_fini"} == {"PyInit__C", *declared}


def test_the_stub_declares_what_the_extension_holds():
    def kind(value):
        return "function" if callable(value) else type(value).__name__

    declared = {}
    for node in ast.parse((ROOT / "fusedlm/_C.pyi").read_text()).body:
        if isinstance(node, ast.AnnAssign) and not node.target.id.startswith("_"):
            declared[node.target.id] = ast.unparse(node.annotation)
        elif isinstance(node, ast.FunctionDef):
            declared[node.name] = "function"
    assert declared == {name: kind(value) for name, value in vars(_C).items() if not name.startswith("_")}
    script = runpy.run_path(str(ROOT / "csrc/python/write_stub.py"))
    assert script["STUB"].read_text() == script["current_stub"](), "run csrc/python/write_stub.py"


# ---- The wheel ----

WHEEL = os.environ.get("FUSEDLM_TEST_WHEEL")
from_a_wheel = pytest.mark.skipif(not WHEEL, reason="FUSEDLM_TEST_WHEEL names no wheel; see .ci/run")


@from_a_wheel
def test_the_tests_and_their_processes_import_the_installed_wheel():
    installed = Path(sysconfig.get_path("platlib")).resolve()
    of_a_process = subprocess.check_output([sys.executable, "-c", "import fusedlm; print(fusedlm.__file__)"], cwd=ROOT)
    modules = [module for name, module in sys.modules.copy().items() if name.partition(".")[0] == "fusedlm"]
    assert _C in modules
    with zipfile.ZipFile(WHEEL) as wheel:
        for file in [of_a_process.decode().strip(), *filter(None, (module.__file__ for module in modules))]:
            path = Path(file).resolve()
            assert path.is_relative_to(installed)
            assert path.read_bytes() == wheel.read(path.relative_to(installed).as_posix()), path


@from_a_wheel
def test_the_wheel_serves_the_glibc_of_torchs_and_bundles_no_library():
    assert "-cp310-abi3-manylinux_2_28_" in Path(WHEEL).name
    assert max(map(int, re.findall(r"GLIBC_2\.(\d+)", inspect_extension("readelf", "--version-info")))) <= 28
    with zipfile.ZipFile(WHEEL) as wheel:
        assert [name for name in wheel.namelist() if ".so" in name] == ["fusedlm/_C.abi3.so"]


@from_a_wheel
def test_the_wheel_installs_the_command():
    command = [Path(sysconfig.get_path("scripts"), "fusedlm"), "run", sys.executable, "-c", "raise SystemExit(7)"]
    assert subprocess.run(command).returncode == 7


# ---- Importing ----


def test_numpy_users_never_import_torch_or_transformers():
    run_python("""
        import sys
        import numpy
        import fusedlm
        y = fusedlm.functional.rms_norm(numpy.full((2, 8), -3, "float32"), numpy.ones(8, "float32"), 0.0)
        assert (y == -1).all()
        assert not {"torch", "transformers"} & set(sys.modules)
    """)


def test_a_free_threaded_python_is_refused_before_it_loads_the_extension():
    with pytest.raises(AssertionError, match="ImportError: this Python is free-threaded"):
        run_python("import sys; sys.abiflags = 't'; import fusedlm._C")


SHOW_ISA = "from fusedlm import _C; print(_C.cpu_isa())"


@pytest.mark.parametrize("isa", _C.cpu_isas())
def test_the_environment_chooses_the_instruction_set(isa):
    assert run_python(SHOW_ISA, FUSEDLM_CPU_ISA=isa).stdout.strip() == isa


def test_an_unknown_instruction_set_is_reported_and_the_best_is_used():
    result = run_python(SHOW_ISA, FUSEDLM_CPU_ISA="mmx")
    assert result.stdout.strip() == _C.cpu_isas()[0]
    assert "FUSEDLM_CPU_ISA is 'mmx'" in result.stderr


def test_the_environment_chooses_the_attention_kernels():
    show = "from fusedlm import _C; print(_C.set_cuda_kernel_family('hopper'))"
    assert run_python(show, FUSEDLM_KERNELS="").stdout.strip() == "fastest"
    assert run_python(show, FUSEDLM_KERNELS="portable").stdout.strip() == "portable"
    with pytest.raises(AssertionError, match="FUSEDLM_KERNELS is 'cudnn', but must be"):
        run_python(show, FUSEDLM_KERNELS="cudnn")


@linux_only
def test_the_best_instruction_set_is_the_one_that_linux_reports():
    flags = set(Path("/proc/cpuinfo").read_text().split())
    avx2 = {"avx2", "fma", "f16c"} <= flags
    avx512 = {"avx512f", "avx512bw", "avx512dq", "avx512vl"} <= flags
    assert _C.cpu_isas() == ["avx512"] * avx512 + ["avx2"] * avx2 + ["portable"]


# ---- Threads ----


def results_with(threads):
    """Outputs and gradients of a chain of operations that are each big enough to be shared out."""
    torch.manual_seed(0)
    x, weight = torch.randn(1, 333, 256, requires_grad=True), torch.randn(256, requires_grad=True)
    cos, sin, target = torch.randn(333, 64), torch.randn(333, 64), torch.randint(256, (333,))
    previous = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        q = functional.swiglu(functional.rms_norm(x, weight), x).view(1, 333, 4, 64)
        q, k = functional.rope(q, q[:, :, :1], cos, sin)
        y = functional.attention(q, k, k, causal=True, scale=0.01)
        loss = functional.cross_entropy(y.view(333, 256), target, reduction="sum")
        return y, loss, *torch.autograd.grad(loss, (x, weight))
    finally:
        torch.set_num_threads(previous)


@pytest.mark.parametrize("threads", [2, 3, 7])
def test_threads_change_results_only_by_rounding_and_never_between_runs(threads):
    for shared, again, alone in zip(results_with(threads), results_with(threads), results_with(1), strict=True):
        assert torch.equal(shared, again)
        torch.testing.assert_close(shared, alone, rtol=0, atol=1e-5 * alone.abs().max().item())


ACTIVATION = """
    import os, signal, time
    import numpy
    from fusedlm import _C

    x = numpy.linspace(-5, 5, 1 << 22, dtype="float32")

    def activation(threads):
        y = numpy.zeros_like(x)
        _C.activation_forward(gate=x, function=0, y=y, threads=threads)
        return y

    expected = activation(1)
"""


def test_threads_share_the_work_without_torch():
    run_python(
        f"""{ACTIVATION}
    time_of_other_threads = lambda: time.process_time() - time.thread_time()
    before = time_of_other_threads()
    for _ in range(20):
        assert (activation(4) == expected).all()
    assert time_of_other_threads() - before > 1e-3
    """,
        OPENBLAS_NUM_THREADS="1",
    )


@linux_only
def test_kernels_run_on_torchs_threads_and_on_their_own_after_a_fork():
    run_python(f"""{ACTIVATION}
    import torch

    thread_count = lambda: len(os.listdir("/proc/self/task"))
    before = thread_count()
    assert (activation(3) == expected).all()
    assert thread_count() == before + 2, "OpenMP's pool should outlive the call"

    if os.fork() == 0:
        signal.alarm(60)
        os._exit(0 if (activation(3) == expected).all() else 1)
    assert os.wait()[1] == 0
    """)

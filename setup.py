"""Builds fusedlm._C, one stable-ABI extension, in parallel and incrementally. docs/install.md lists the settings."""

from __future__ import annotations

import functools
import hashlib
import importlib.metadata
import math
import os
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

CSRC = Path("csrc")
OLDEST_ARCHITECTURE = 80
HOPPER = 90
# Code for sm_80 also runs on sm_86 and sm_89.
USUAL_ARCHITECTURES = (80, 90, 100, 120)
OLDEST_TOOLKIT = (12, 0)
OLDEST_HOPPER_TOOLKIT = (12, 4)  # 12.2's ptxas serialises the wgmma instructions of the Hopper GEMM
# The oldest CUDA 13, whose code every driver of that series runs. Of cuBLAS, only the headers are used.
PYPI_TOOLKIT = "cuda-toolkit[cccl,crt,cublas,cudart,nvcc,nvvm]==13.0.*"
PYPI_OLDEST_DRIVER = 580
X86_INSTRUCTION_SETS = {
    "avx2": ["-mavx2", "-mfma", "-mf16c"],
    "avx512": ["-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl", "-mfma", "-mf16c"],
}
REQUESTED_ARCHITECTURES = os.environ.get("FUSEDLM_CUDA_ARCHS", "").strip().lower()
WERROR = os.environ.get("FUSEDLM_WERROR") == "1"
LENIENT = os.environ.get("FUSEDLM_WERROR") == "0"
# At 255 registers a thread, ptxas parks a few addresses in memory in the widest portable kernels. More than this
# means that part of a tile has followed them.
MOST_SPILLED_BYTES = 32
# glibc's libraries, and how the names begin that each held until 2.34 had moved them all into libc.
GLIBC_LIBRARIES = {
    "libpthread.so.0": ("pthread_", "sem_"),
    "libdl.so.2": ("dl",),
    "librt.so.1": ("shm_",),
    "libm.so.6": (),
    "libc.so.6": (),
}
CC = shlex.split(os.environ.get("CC", "cc"))
INCLUDES = [f"-I{CSRC}", f"-I{CSRC / 'include'}"]
HOST_FLAGS = ["-fPIC", "-fvisibility=hidden", "-Wall", "-Wextra", *(["-Werror"] if WERROR else [])]


@dataclass(frozen=True)
class Unit:
    """A source file and the command that compiles it, less the file names."""

    source: Path
    command: list[str]
    variant: str = ""
    most_spilled_bytes: int = MOST_SPILLED_BYTES

    def build(self, directory: Path) -> Path:
        target = directory / self.source.parent / f"{self.source.stem}{self.variant}.o"
        dependencies, stamp = target.with_suffix(".d"), target.with_suffix(".command")
        command = [*self.command, "-MD", "-MF", str(dependencies), "-c", str(self.source), "-o", str(target)]
        if target.exists() and stamp.exists() and stamp.read_text() == stamp_of(command, dependencies):
            return target
        print(f"compiling {self.source} {self.variant.lstrip('.')}", flush=True)
        target.parent.mkdir(parents=True, exist_ok=True)
        stamp.unlink(missing_ok=True)
        start = time.time()
        if check_kernels(run(command), self.most_spilled_bytes) and (text := stamp_of(command, dependencies, start)):
            stamp.write_text(text)
        return target


@functools.cache
def digest_of(path: str, modified: float) -> str:
    return hashlib.sha256(Path(path).read_bytes()).hexdigest()


def stamp_of(command: list[str], dependencies: Path, start: float = math.inf) -> str | None:
    """All that an object is made of, or None if that is unknown or has been edited since `start`.

    It has the files' contents and not their times, so that a new clone can use another's objects.
    """
    try:
        inputs = shlex.split(dependencies.read_text().replace("\\\n", " ").partition(":")[2])
        times = {path: os.path.getmtime(path) for path in [shutil.which(command[0]) or command[0], *inputs]}
        digests = [digest_of(*item) for item in times.items()]
    except (OSError, ValueError):
        return None
    is_edited = any(start < modified <= time.time() for modified in times.values())
    return "\n".join([shlex.join(command), *digests]) if inputs and not is_edited else None


def run(command: list[str]) -> str:
    """Returns what the command printed, and shows all of that but ptxas's statistics."""
    result = subprocess.run(command, check=False, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, errors="replace")
    print(re.sub(r"(?m)^(ptxas info| +\d+ bytes stack frame).*\n", "", result.stdout), end="", file=sys.stderr)
    if result.returncode:
        raise SystemExit(f"fusedlm: this command failed:\n{shlex.join(command)}")
    return result.stdout


def check_kernels(statistics: str, most_spilled_bytes: int) -> bool:
    """ptxas mentions, but does not warn of, the faults that make a kernel slow: spills, and wgmmas run in series."""
    spills = re.findall(r"properties for (\S+)\s+\d+ bytes stack frame, (\d+) bytes spill", statistics)
    faults = [
        f"{kernel} spills {count} bytes of registers" for kernel, count in spills if int(count) > most_spilled_bytes
    ]
    faults += re.findall(r"Potential Performance Loss: (.*)", statistics)
    if faults:
        message = "\n".join(["fusedlm: this nvcc makes slow kernels; FUSEDLM_WERROR=0 accepts them.", *faults])
        if not LENIENT:
            raise SystemExit(message)
        print(message, file=sys.stderr)
    return not faults


def output_of(*command: str) -> str:
    try:
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout
    except (OSError, subprocess.CalledProcessError):
        return ""


def ask_driver(field: str) -> str:
    """One line for each GPU, or nothing if there is no driver."""
    return output_of("nvidia-smi", f"--query-gpu={field}", "--format=csv,noheader")


def toolkit_nvcc() -> str | None:
    home = os.environ.get("CUDA_HOME")
    candidates = [f"{home}/bin/nvcc" if home else "nvcc", "nvcc", "/usr/local/cuda/bin/nvcc"]
    return next(filter(None, map(shutil.which, candidates)), None)


def release_of(nvcc: str) -> tuple[int, int]:
    release = re.search(r"release (\d+)\.(\d+)", output_of(nvcc, "--version"))
    if not release:
        raise SystemExit(f"fusedlm: `{nvcc} --version` names no release; set CUDA_HOME, or FUSEDLM_CUDA_ARCHS=none")
    return int(release[1]), int(release[2])


def shortfall(nvcc: str, kernels: str, oldest: tuple[int, int]) -> str | None:
    """Why this compiler cannot build those kernels, and what to do about it. None if it can."""
    release = release_of(nvcc)
    if release >= oldest:
        return None
    return (
        f"{kernels} need CUDA {oldest[0]}.{oldest[1]} or newer, but {nvcc} is {release[0]}.{release[1]}. "
        f"Set CUDA_HOME to a newer toolkit, or FUSEDLM_NVCC=pypi for a driver from {PYPI_OLDEST_DRIVER} on."
    )


def suffices(nvcc: str) -> bool:
    """Whether it builds every kernel that the chosen GPUs could use."""
    chosen = REQUESTED_ARCHITECTURES or ask_driver("compute_cap") or str(USUAL_ARCHITECTURES)
    hopper = str(HOPPER) in re.findall(r"\d+", chosen.replace(".", ""))
    return release_of(nvcc) >= (OLDEST_HOPPER_TOOLKIT if hopper else OLDEST_TOOLKIT)


def wants_pypi_toolkit() -> bool:
    """Whether to use NVIDIA's packages: if asked to, or if nvcc is missing or too old and the driver runs CUDA 13."""
    source = os.environ.get("FUSEDLM_NVCC", "")
    if source not in ("", "pypi", "system"):
        raise SystemExit(f"fusedlm: FUSEDLM_NVCC is {source!r}, but must be 'pypi' or 'system'")
    if REQUESTED_ARCHITECTURES == "none":
        return False
    nvcc = toolkit_nvcc()
    if source or (nvcc and suffices(nvcc)):
        return source == "pypi"
    driver = re.match(r"\d+", ask_driver("driver_version"))
    if driver and int(driver[0]) < PYPI_OLDEST_DRIVER:
        if not nvcc:
            print(f"fusedlm: driver {driver[0]} is too old for CUDA 13; install a CUDA 12 toolkit", file=sys.stderr)
        return False
    return bool(driver)


def pypi_nvcc() -> str:
    for package in importlib.metadata.distributions(name="nvidia-cuda-nvcc"):
        for file in package.files or []:
            if file.name == "nvcc":
                return str(file.locate())
    raise SystemExit(
        f"fusedlm: without build isolation, run `pip install '{PYPI_TOOLKIT}'` first, or set FUSEDLM_NVCC=system"
    )


def cuda_architectures(nvcc: str | None) -> list[int]:
    """The compute capabilities to build for: those asked for, else this machine's, else the usual ones."""
    requested = REQUESTED_ARCHITECTURES
    if requested == "none" or not (nvcc or requested):
        return []
    if not nvcc:
        raise SystemExit(
            f"fusedlm: FUSEDLM_CUDA_ARCHS is {requested!r}, but there is no nvcc; set CUDA_HOME or FUSEDLM_NVCC=pypi"
        )
    if problem := shortfall(nvcc, "the CUDA kernels", OLDEST_TOOLKIT):
        raise SystemExit(f"fusedlm: {problem} FUSEDLM_CUDA_ARCHS=none builds for the CPU only.")
    known = {int(n) for n in re.findall(r"sm_(\d+)", output_of(nvcc, "--list-gpu-code"))}
    known = {n for n in known if n >= OLDEST_ARCHITECTURE}
    if requested:
        names = re.split(r"[\s,;]+", requested.replace("sm_", "").replace(".", ""))
        if not all(name.isdigit() and int(name) in known for name in names):
            raise SystemExit(
                f"fusedlm: FUSEDLM_CUDA_ARCHS is {requested!r}, but must be 'none' or among {sorted(known)}"
            )
        return sorted(set(map(int, names)))
    present = {int(major + minor) for major, minor in re.findall(r"(\d+)\.(\d)", ask_driver("compute_cap"))}
    return sorted(present if present and present <= known else known.intersection(USUAL_ARCHITECTURES))


def builds_hopper_kernels(nvcc: str, architectures: list[int]) -> bool:
    if HOPPER not in architectures:
        return False
    if problem := shortfall(nvcc, "Hopper's own kernels", OLDEST_HOPPER_TOOLKIT):
        if WERROR:
            raise SystemExit(f"fusedlm: {problem}")
        print(f"fusedlm: {problem} They are left out, so an H100 will run the portable kernels.", file=sys.stderr)
    return not problem


def cuda_units(nvcc: str, architectures: list[int], with_hopper: bool) -> list[Unit]:
    targets = [(n, f"sm_{n}") for n in architectures] + [(architectures[0], f"compute_{architectures[0]}")]
    # Without these C++ features the objects need no libstdc++.
    host_flags = [*HOST_FLAGS, "-fno-exceptions", "-fno-rtti", "-fno-threadsafe-statics"]
    command = [
        nvcc,
        "-std=c++17",
        "-O3",
        "-Xfatbin=-compress-all",
        "-Xptxas=--register-usage-level=1",  # fewer spills, and faster attention at head dim 128
        *INCLUDES,
        *(["-DFL_HOPPER"] if with_hopper else []),
        f'-DFL_CUDA_ARCHITECTURES="{" ".join(code for _, code in targets)}"',
        f"-Xcompiler={','.join(host_flags)}",
        *(["-Werror=all-warnings", "--resource-usage"] if WERROR else []),
        *shlex.split(os.environ.get("NVCCFLAGS", "")),
    ]
    portable = [*command, *(f"-gencode=arch=compute_{n},code={code}" for n, code in targets)]
    hopper = [*command, "-gencode=arch=compute_90a,code=sm_90a", *([] if WERROR else ["--resource-usage"])]
    return [
        *(
            Unit(source, hopper, most_spilled_bytes=0 if WERROR else MOST_SPILLED_BYTES)
            for source in sorted(CSRC.glob("cuda/sm90/*.cu"))
            if with_hopper
        ),
        *(Unit(source, portable) for source in sorted(CSRC.glob("cuda/*/*.cu")) if source.parent.name != "sm90"),
    ]


def cuda_libraries(nvcc: str) -> list[str]:
    root = Path(nvcc).resolve().parent.parent
    directories = [root / "lib64", root / "lib", *root.glob("targets/*/lib")]
    return [*(f"-L{path}" for path in directories if path.is_dir()), "-lcudart_static", "-lrt"]


def c_units(with_cuda: bool, with_hopper: bool) -> list[Unit]:
    command = [*CC, "-std=c11", "-O3", *INCLUDES, *HOST_FLAGS, *shlex.split(os.environ.get("CFLAGS", ""))]
    python = [
        *("-include", str(CSRC / "python" / "stable_abi.h")),
        *(["-DFL_HOPPER"] if with_hopper else []),
        f"-isystem{sysconfig.get_path('include')}",
        f"-isystem{numpy.get_include()}",
    ]
    x86 = "__x86_64__" in output_of(*CC, "-dM", "-E", "-x", "c", os.devnull)  # CC may be a cross compiler
    instruction_sets = {"portable": [], **(X86_INSTRUCTION_SETS if x86 else {})}
    plain = [*CSRC.glob("ops/**/*.c"), *CSRC.glob("cpu/*.c")]
    host = [*command, "-fno-strict-aliasing"]  # a core keeps its own types in a half's untyped storage
    return [
        *(Unit(source, host) for source in sorted(plain) if not (with_cuda and source.name == "no_cuda.c")),
        *(Unit(source, [*host, *python]) for source in sorted(CSRC.glob("python/*.c"))),
        *(
            Unit(source, [*command, "-ffp-contract=fast", "-fno-math-errno", f"-DFL_ISA={isa}", *flags], f".{isa}")
            for source in sorted(CSRC.glob("cpu/kernels/*.c"))
            for isa, flags in instruction_sets.items()
        ),
    ]


def plan() -> tuple[list[Unit], list[str]]:
    """What to compile, and the libraries to link it with."""
    nvcc = pypi_nvcc() if wants_pypi_toolkit() else toolkit_nvcc()
    architectures, libraries = cuda_architectures(nvcc), ["-lm", "-ldl", "-lpthread"]
    if not (nvcc and architectures):
        print("fusedlm: building the CPU kernels only", flush=True)
        return c_units(with_cuda=False, with_hopper=False), libraries
    print(f"fusedlm: building CUDA architectures {architectures} with {nvcc}", flush=True)
    with_hopper = builds_hopper_kernels(nvcc, architectures)
    units = cuda_units(nvcc, architectures, with_hopper) + c_units(with_cuda=True, with_hopper=with_hopper)
    return units, cuda_libraries(nvcc) + libraries


def numbers_of(version: str) -> tuple[int, ...]:
    return tuple(map(int, version.split(".")))


def oldest_glibc() -> str:
    """The release to link for, or nothing for this machine's."""
    release = os.environ.get("FUSEDLM_GLIBC", "")
    if release and not re.fullmatch(r"2\.\d+", release):
        raise SystemExit(f"fusedlm: FUSEDLM_GLIBC is {release!r}, but must be a release such as 2.28")
    return release


def glibc_symbols(library: str | Path, which: str) -> list[tuple[str, str, str]]:
    """The kind, name and version of each."""
    listing = output_of("nm", "--dynamic", "--with-symbol-versions", which, str(library))
    return re.findall(r"(\w) (\w+)@+GLIBC_([\d.]+)", listing)


def glibc_stubs(extension: Path, release: str, directory: Path) -> list[str]:
    """Libraries that define what the extension takes from glibc, at the versions and in the files of that release.

    glibc keeps every old version of a symbol, but the linker takes the newest that it sees. Linked before glibc's own
    libraries, these hide them, as they have the same sonames.
    """
    offered = defaultdict(list)
    for library in GLIBC_LIBRARIES:
        path = output_of(*CC, f"-print-file-name={library}").strip()
        for kind, name, version in glibc_symbols(path, "--defined-only"):
            offered[name].append((version, kind, library))

    sources, versions = defaultdict(str), defaultdict(lambda: defaultdict(str))
    for _, name, linked in glibc_symbols(extension, "--undefined-only"):
        if name not in offered:  # it is the dynamic linker's
            continue
        old_enough = [symbol for symbol in offered[name] if numbers_of(symbol[0]) <= numbers_of(release)]
        if not old_enough:
            raise SystemExit(f"fusedlm: FUSEDLM_GLIBC is {release}, but {name} needs glibc {linked}")
        version, kind, library = max(old_enough, key=lambda symbol: numbers_of(symbol[0]))
        if version != linked:
            library = next((old for old, starts in GLIBC_LIBRARIES.items() if name.startswith(starts)), library)
        sources[library] += f"void {name}(void) {{}}\n" if kind in "TWi" else f"char {name} = 1;\n"
        versions[library][version] += f"{name}; "

    for library, source in sources.items():
        code, script = directory / "stub.c", directory / "stub.map"
        code.write_text(source)
        script.write_text("".join(f"GLIBC_{version} {{ {names}}};\n" for version, names in versions[library].items()))
        flags = ["-shared", "-fPIC", "-nostdlib", "-fno-builtin", f"-Wl,-soname={library},--version-script={script}"]
        run([*CC, *flags, str(code), "-o", str(directory / library)])
    return [str(directory / library) for library in sources]


def link(objects: list[str], libraries: list[str], target: Path, glibc: str) -> None:
    # Torch's own CUDA runtime and the static one must not see each other's symbols.
    linker = ["-undefined", "dynamic_lookup"] if sys.platform == "darwin" else ["-Wl,--exclude-libs,ALL"]
    flags = [*linker, *libraries, *shlex.split(os.environ.get("LDFLAGS", "")), "-o", str(target)]
    run([*CC, "-shared", *objects, *flags])
    if glibc:
        with tempfile.TemporaryDirectory() as directory:
            stubs = glibc_stubs(target, glibc, Path(directory))
            run([*CC, "-shared", *objects, "-Wl,--push-state,--no-as-needed", *stubs, "-Wl,--pop-state", *flags])


class BuildExtension(build_ext):
    def build_extension(self, extension: Extension) -> None:
        glibc = oldest_glibc()
        units, libraries = plan()
        # Not build_temp, which editable installs throw away.
        directory = Path(os.environ.get("FUSEDLM_BUILD_DIR", "build/objects"))
        with ThreadPoolExecutor(int(os.environ.get("MAX_JOBS") or min(os.cpu_count() or 1, 16))) as pool:
            objects = list(pool.map(lambda unit: str(unit.build(directory)), units))

        target = Path(self.get_ext_fullpath(extension.name))
        target.parent.mkdir(parents=True, exist_ok=True)
        link(objects, libraries, target, glibc)
        # Python run from the checkout imports the sources rather than the installed package, so they need it too.
        self.copy_file(target, Path("fusedlm", target.name))

    def copy_file(self, infile: Any, outfile: Any, *args: Any, **kwargs: Any) -> tuple[Any, bool]:
        """Replaces the in-place extension in one step, so that no process imports half of it."""
        partial = f"{outfile}.{os.getpid()}.so"
        shutil.copy(infile, partial)
        os.replace(partial, outfile)
        return outfile, True


if sysconfig.get_config_var("Py_GIL_DISABLED"):
    raise SystemExit("fusedlm: this Python is free-threaded, but the extension needs the usual build, with the GIL")

setup(
    ext_modules=[Extension("fusedlm._C", sources=[], py_limited_api=True)],
    setup_requires=[PYPI_TOOLKIT] if wants_pypi_toolkit() else [],  # pip and uv add these to the build's environment
    cmdclass={"build_ext": BuildExtension},
    options={"bdist_wheel": {"py_limited_api": "cp310"}},
)

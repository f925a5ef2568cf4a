"""The `fusedlm` command: runs another with its models patched, says what was built, or checks a model's results."""

import argparse
import importlib.metadata
import os
import platform
import sys
from collections.abc import Sequence
from typing import NoReturn

import fusedlm
from fusedlm import _C, _run
from fusedlm._hf.versions import UnsupportedVersionError


def _version(package: str) -> str:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return "not installed"


def _note_missing_kernels() -> None:
    """The build says so too, but pip hides what a successful build prints."""
    import torch

    built = _C.CUDA_ARCHITECTURES.split()
    has_hopper = any(torch.cuda.get_device_capability(i) == (9, 0) for i in range(torch.cuda.device_count()))
    if built and "sm_90a" not in built and (has_hopper or "sm_90" in built):
        print(
            "This build lacks Hopper's own kernels, so an H100 or H200 runs the portable ones, which are slower. "
            "To get them, build for compute capability 9.0 with CUDA 12.4 or newer."
        )


def info() -> int:
    import torch

    rows = [
        ("fusedlm", fusedlm.__version__),
        ("Python", platform.python_version()),
        *((package, _version(package)) for package in ("torch", "transformers", "numpy")),
        ("CPU kernels", f"{_C.cpu_isa()} (of {', '.join(_C.cpu_isas())}); threads: {torch.get_num_threads()}"),
        ("CUDA kernels", _C.CUDA_ARCHITECTURES or "not built"),
    ]
    for index in range(torch.cuda.device_count()):
        major, minor = torch.cuda.get_device_capability(index)
        verdict = _C.cuda_obstacle(index) or "ready"
        rows.append((f"cuda:{index}", f"{torch.cuda.get_device_name(index)} (sm_{major}{minor}): {verdict}"))
    for name, value in rows:
        print(f"{name:14}{value}")
    _note_missing_kernels()
    return 0


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive integer")
    return int(text)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        """One line, without the usage."""
        self.exit(2, f"{self.prog}: {message}\n")


def main(argv: Sequence[str] | None = None) -> int:
    parser = _Parser(prog="fusedlm", description="Fused kernels for HuggingFace models.")
    commands = parser.add_subparsers(dest="command", metavar="{run,info,check}", required=True)
    running = commands.add_parser("run", help="run a command with every transformers model in it patched")
    _run.add_arguments(running)
    commands.add_parser("info", help="print what was built, the devices and the versions")
    checking = commands.add_parser("check", help="compare a fused training step with the stock one")
    checking.add_argument(
        "model",
        nargs="?",
        metavar="MODEL",
        help="a model or an adapter, by hub name or folder (default: a small Llama)",
    )
    checking.add_argument("--device", help="default: cuda if there is a GPU, else cpu")
    checking.add_argument("--dtype", choices=["float32", "bfloat16", "float16"], help="default: bfloat16 on a GPU")
    checking.add_argument("--batch", type=_positive, help="sequences in the batch (default: 4 on a GPU, else 1)")
    checking.add_argument("--length", type=_positive, help="tokens in a sequence (default: 2048 on a GPU, else 512)")
    checking.add_argument("--layers", type=_positive, help="cut the model to this depth (default: as many as fit)")
    options, unknown = parser.parse_known_args(argv)
    if options.command == "run":
        return _run.run(running, options, unknown)
    if unknown:
        parser.error(f"unrecognized arguments: {' '.join(unknown)}")
    if options.command == "info":
        return info()

    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # silences torch's profiler, which measures memory on the CPU
    import torch

    from fusedlm._check import check
    from fusedlm._check.errors import CheckError

    _note_missing_kernels()
    try:
        sizes = options.batch, options.length, options.layers
        return 0 if check(options.model, options.device, options.dtype, *sizes) else 1
    except (CheckError, UnsupportedVersionError) as error:
        problem = str(error).partition("\n")[0]  # other libraries go on to list advice
    except torch.OutOfMemoryError:
        problem = "the GPU is out of memory; try a smaller --batch, --length or --layers"
    print(f"fusedlm check: {problem}", file=sys.stderr)
    return 2


if __name__ == "__main__":
    sys.exit(main())

"""The shell blocks of the manual.

.ci/install runs those that call pip, as they are written, and CI is `.ci/run`, which calls `.ci/wheel`. The others run
here on the CPU, in a scratch folder where the names on the Hub are tiny checkpoints, with the arguments of SHRINK
added. pytest runs only the first test that it selects, and torchrun starts two ranks. compute-sanitizer needs a GPU, so
it has a stand-in. test_command_lines.py runs those of `fusedlm run`.
"""

import itertools
import multiprocessing
import os
import re
import runpy
import shlex
import shutil
import subprocess
import sys
from unittest import mock

import pytest
from manual import BLOCKS, ROOT, run_python
from ranks import ENVIRONMENT, LOOPBACK, PRELOADED
from test_manual import checkpoints  # noqa: F401

SHRINK = {
    "fusedlm": "",
    "pytest": "-n 0",
    "benchmarks/attention.py": "--tiny",
    "benchmarks/cpu.py": "--tiny --threads 1",
    "benchmarks/delta_rule.py": "--tiny",
    "benchmarks/distillation.py": "--tiny",
    "benchmarks/encoder.py": "--tiny",
    "benchmarks/experts.py": "--tiny",
    "benchmarks/fp8_curves.py": "--tiny --steps 4 --seeds 1",
    "benchmarks/fp8_recipes.py": "--tiny",
    "benchmarks/fp8_thresholds.py": "--tiny --repeats 1",
    "benchmarks/generation.py": "--tiny --repeats 1",
    "benchmarks/leaves.py": "--tiny",
    "benchmarks/logprobs.py": "--tiny",
    "benchmarks/operations.py": "--tiny",
    "benchmarks/publish.py": "",
    "benchmarks/rollouts.py": "--tiny --repeats 1",
    "benchmarks/training.py": "--tiny --in-process --repeats 1",
    "benchmarks/training_chart.py": "",
    "benchmarks/training_curves.py": "--tiny --steps 20",
    "benchmarks/trl_steps.py": "--tiny sft --only fusedlm",
    "examples/long_context.py": "--length 16",
    "examples/quantize.py": "--text=text.txt --calibration=8 --evaluation=8 --float-sites=1 --min-agreement=0",
}
TORCHRUN = "python -m torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node 2"
NEEDS_A_GPU = {"Longest context", "A layer's 12 GEMMs", "Heads of 512"}  # tables, or their choice of columns
IN_CI = {".ci/run\n", ".ci/wheel\n"}
SHELL = [block for block in BLOCKS if block.language == "sh" and not block.installs and block.code not in IN_CI]
(SANITIZED,) = (block for block in SHELL if block.code.startswith(".ci/sanitize-cuda"))
HERE = [block for block in SHELL if block is not SANITIZED and not block.runs_another]
STAND_IN = """#!/bin/sh
while [ "$1" != --log-file ]; do shift; done
echo "========= $SUMMARY" >"$2"
shift 2
exec "$@"
"""


def commands(block):
    """The variables, Python's arguments and the file after any `>`, for each command."""
    for line in re.split(r"\n| && ", block.code.replace("\\\n", "").strip()):
        line, _, redirect = re.sub(r"torchrun --standalone --nproc-per-node \d+", TORCHRUN, line).partition(" > ")
        words = shlex.split(line, comments=True)
        settings = list(itertools.takewhile(re.compile(r"[A-Z_]+=").match, words))
        program, *words = words[len(settings) :]
        subject = next((word for word in words if word in SHRINK), None)
        assert program == "python" and subject, f"{block}: nothing runs `{line}`"
        words = [path for word in words for path in (sorted(map(str, ROOT.glob(word))) if "*" in word else [word])]
        yield dict(setting.split("=", 1) for setting in settings), words + SHRINK[subject].split(), redirect


def headers(text):
    """Less what follows a comma in the first cell, which gives sizes."""
    tables = runpy.run_path(str(ROOT / "benchmarks/publish.py"))["tables"]
    return {(title.partition(",")[0], *columns) for (title, *columns), _ in tables(text)}


def test_something_runs_every_command():
    sources = "".join(path.read_text() for path in [ROOT / "setup.py", *ROOT.glob("csrc/*/*.c")])
    for settings, _, _ in itertools.chain(*map(commands, HERE)):
        assert all(f'"{name}"' in sources for name in settings if name.startswith("FUSEDLM_"))
    assert re.search(r"^start \.ci/install$.*^check finish \.ci/install$", (ROOT / ".ci/run").read_text(), re.M | re.S)
    assert re.search(r"\|\| set -- .*\bmanual\b", (ROOT / ".ci/install").read_text())


@pytest.fixture
def folder(tmp_path, checkpoints):  # noqa: F811
    for target in [ROOT / "benchmarks", ROOT / "examples", *checkpoints.iterdir()]:
        (tmp_path / target.name).symlink_to(target)
    shutil.copytree(ROOT / "docs", tmp_path / "docs")
    (tmp_path / "text.txt").write_text("\n".join(f"This is line {number}." for number in range(16)))
    return tmp_path


@pytest.mark.slow
@pytest.mark.parametrize("block", HERE, ids=str)
def test_a_block_runs_and_prints_the_tables_under_it(block, folder):
    context, output = multiprocessing.get_context("forkserver"), folder / "stdout"
    context.set_forkserver_preload(PRELOADED)  # importing is most of the cost
    common = {"GLOO_SOCKET_IFNAME": LOOPBACK, "PYTHONPATH": os.pathsep.join([str(ROOT), *sys.path])}
    for settings, arguments, redirect in commands(block):
        job = arguments, common | settings, folder, folder / redirect if redirect else output
        process = context.Process(target=run_python, args=job)
        with mock.patch.dict(os.environ, ENVIRONMENT):
            process.start()
        process.join(600)
        process.kill()
        assert process.exitcode == 0, f"{shlex.join(arguments)}\n{job[-1].read_text()}"
    if "benchmarks/" in block.code:
        assert {header[0] for header in headers(block.after) - headers(output.read_text())} <= NEEDS_A_GPU


@pytest.mark.slow
def test_the_sanitizer_has_the_last_word(tmp_path):
    shutil.copytree(ROOT / ".ci", tmp_path / ".ci")  # the script clears its checkout's logs
    for name in ("fusedlm", "pyproject.toml", "tests"):
        (tmp_path / name).symlink_to(ROOT / name)
    (tmp_path / "compute-sanitizer").write_text(STAND_IN)
    (tmp_path / "compute-sanitizer").chmod(0o755)
    path = os.pathsep.join([str(tmp_path), os.path.dirname(sys.executable), os.environ["PATH"]])
    verdicts = [("ERROR SUMMARY: 10 errors", 1), ("RACECHECK SUMMARY: 0 hazards displayed (0 errors, 0 warnings)", 0)]
    for line, (summary, status) in zip(SANITIZED.code.splitlines(), verdicts, strict=True):
        command = ["bash", "-c", f"{line} tests/ops/test_sample.py -k cuda"]
        environment = os.environ | {"PATH": path, "WORKERS": "1", "CUDA_VISIBLE_DEVICES": "", "SUMMARY": summary}
        done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
        assert done.returncode == status and " skipped in " in done.stdout, done.stdout + done.stderr

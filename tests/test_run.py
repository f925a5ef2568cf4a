"""`fusedlm run`, as a user meets it: through processes."""

import dataclasses
import json
import os
import signal
import subprocess
import sys
import textwrap
import venv
from pathlib import Path

import pytest

import fusedlm
from fusedlm import _run
from fusedlm.__main__ import main
from fusedlm._hf import switches

ROOT = str(Path(fusedlm.__file__).parents[1])
RUN = [sys.executable, "-m", "fusedlm", "run"]

MODELS = """
import gc, json, os, sys, weakref
import torch, transformers

SIZES = dict(vocab_size=64, hidden_size=32, intermediate_size=32, num_hidden_layers=1, num_attention_heads=2)

def train(kind, steps=1):
    '''Prints the kernels that have run in this process.'''
    config = transformers.AutoConfig.for_model(kind, num_key_value_heads=2, **SIZES)
    model, tokens = transformers.AutoModelForCausalLM.from_config(config), torch.randint(64, (2, 9))
    for _ in range(steps):
        model(tokens, labels=tokens).loss.backward()
    counts = sys.modules["fusedlm._C"].call_counts()
    os.write(1, (json.dumps([name for name, count in counts.items() if count]) + "\\n").encode())
    return model
"""


@pytest.fixture
def environment(tmp_path):
    """Its first folder on PYTHONPATH is the test's, and it has an empty TMPDIR."""
    (tmp_path / "tmp").mkdir()
    path = os.pathsep.join(filter(None, [str(tmp_path), ROOT, os.environ.get("PYTHONPATH")]))
    return os.environ | {"PYTHONPATH": path, "TMPDIR": str(tmp_path / "tmp"), "CUDA_VISIBLE_DEVICES": ""}


@pytest.fixture
def run(tmp_path, environment):
    def run(*words, **options):
        options = {"cwd": tmp_path, "env": environment, "capture_output": True, "text": True, "timeout": 300} | options
        return subprocess.run([*RUN, *words], **options)

    return run


def write(path, *parts):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(map(textwrap.dedent, parts)))
    return str(path)


def kernels_of(done):
    assert done.returncode == 0, done.stderr
    return [set(json.loads(line)) for line in done.stdout.splitlines()]


def report_of(done):
    _, report = done.stderr.split("fusedlm: ")
    return report


# ---- The command ----


def test_it_has_the_commands_arguments_streams_and_status(run):
    done = run(
        "--no-rope", "--", "sh", "-c", 'cat; echo "$@" >&2; exit 7', "sh", "--rope", "--", "-h", "a b", input="in"
    )
    assert (done.returncode, done.stdout, done.stderr) == (7, "in", "--rope -- -h a b\n")


def test_the_command_does_not_inherit_what_python_ignores(run):
    assert run("sh", "-c", "kill -PIPE $$").returncode == -signal.SIGPIPE


@pytest.mark.parametrize("send", [os.kill, os.killpg])
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGUSR1])
def test_a_signal_arrives_once(number, send, environment):
    code = f"""
        import signal, sys
        signal.pthread_sigmask(signal.SIG_BLOCK, [{number:d}])
        print(flush=True)
        sys.exit(10 + sum(signal.sigtimedwait([{number:d}], seconds) is not None for seconds in (60, 0.1)))
    """
    command = [*RUN, sys.executable, "-c", textwrap.dedent(code)]
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, start_new_session=True) as process:
        process.stdout.readline()
        send(process.pid, number)
    assert process.returncode == 11


@pytest.mark.parametrize(
    ("words", "status", "message"),
    [
        ([], 2, "a command is needed"),
        (["--no-rope", "--"], 2, "a command is needed"),
        (["--no-rmsnorm", "touch", "started"], 2, "unknown flag --no-rmsnorm. Did you mean --no-rms-norm?"),
        (["--skip_padding=False", "touch", "started"], 2, "Did you mean --skip-padding?"),
        (["--atten", "touch", "started"], 2, "Did you mean --attention?"),
        (["-x", "touch", "started"], 2, "unknown flag -x. `fusedlm run --help` lists"),
        (["--rope=False", "touch", "started"], 2, "--rope"),
        (["--ulysses-sp-size", "touch", "started"], 2, "invalid int value: 'touch'"),
        (["--ulysses-sp-size=0", "touch", "started"], 2, "at least 1"),
        (["absent.py"], 127, "Did you mean `python absent.py`?"),
        (["./tmp"], 126, "cannot run './tmp': Permission denied"),
    ],
)
def test_bad_input_gets_one_line_before_anything_starts(words, status, message, run, tmp_path):
    done = run(*words)
    (line,) = done.stderr.splitlines()
    assert done.returncode == status and line.startswith("fusedlm run: ") and message in line
    assert not done.stdout and not (tmp_path / "started").exists()


@pytest.mark.parametrize("words", [[], ["walk"], ["info", "--bogus"], ["check", "--batch", "0"]])
def test_so_does_the_rest_of_the_command_line(words, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(words)
    assert len(capsys.readouterr().err.splitlines()) == 1


def test_a_new_switch_gets_its_flag(monkeypatch):
    fields = [("fp4", bool, False), ("chunk_rows", int, 8)]
    later = dataclasses.make_dataclass("Later", fields, bases=(switches.Switches,), frozen=True)
    monkeypatch.setattr(_run, "Switches", later)
    monkeypatch.setattr(later, "parse", dict)
    monkeypatch.setattr(os, "execvpe", lambda program, words, environment: sys.exit(environment["FUSEDLM_RUN"]))
    monkeypatch.setattr(signal, "signal", lambda number, handler: None)
    with pytest.raises(SystemExit) as caught:
        main(["run", "--fp4", "--chunk-rows", "4", "--no-skip-padding", "true"])
    assert json.loads(caught.value.code) == {"fp4": True, "chunk_rows": 4, "skip_padding": False}


# ---- Each Python under it ----


def test_fp8_reaches_the_model(run):
    done = run("--fp8", sys.executable, "-c", MODELS + "train('llama')")
    assert done.returncode == 0 and "fp8 2" in report_of(done)


def test_a_python_without_transformers_imports_nothing_more(run, environment):
    code = "import importlib.util, sys; importlib.util.find_spec('transformers'); print(*sys.modules); print(*sys.path)"
    plain = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True, text=True)
    done = run(sys.executable, "-c", code)
    (modules, path), (plain_modules, plain_path) = (each.stdout.splitlines() for each in (done, plain))
    assert set(modules.split()) - set(plain_modules.split()) <= {"atexit", "sitecustomize"}
    assert path == plain_path and not done.stderr


@pytest.mark.parametrize("nested", [[], RUN])
def test_the_users_sitecustomize_runs_once(nested, run, tmp_path):
    write(tmp_path / "sitecustomize.py", "import sys\nruns = sys.runs = getattr(sys, 'runs', 0) + 1")
    done = run(*nested, sys.executable, "-c", "import sitecustomize; print(sitecustomize.runs)")
    assert (done.stdout, done.stderr) == ("1\n", "")


def test_a_python_that_lacks_fusedlm_runs_and_says_so(run, tmp_path):
    venv.create(tmp_path / "other", symlinks=True)
    write(tmp_path / "transformers/__init__.py", "from . import utils, modeling_utils")
    write(tmp_path / "transformers/utils.py"), write(tmp_path / "transformers/modeling_utils.py")
    command = 'PYTHONPATH="${PYTHONPATH%%:*}" other/bin/python -c "import transformers; print(42)"'
    done = run("sh", "-c", command, env=os.environ | {"PYTHONPATH": ROOT, "PYTHONSAFEPATH": ""})
    (line,) = done.stderr.splitlines()
    assert (done.returncode, done.stdout) == (0, "42\n") and "models stay stock" in line


def test_models_are_patched_in_every_process_and_reported_once(run, tmp_path):
    worker = """
        import multiprocessing
        import fusedlm

        fusedlm.patch_model  # which imports transformers' models from inside fusedlm
        freed = weakref.ref(train("llama"))
        assert freed() is None
        cyclic = train("qwen2")
        cyclic.itself = [cyclic]
        del cyclic
        gc.collect()
        torch.set_num_threads(1)  # torch's OpenMP threads do not survive a fork
        for kind in ("llama", "mistral"):
            fork = multiprocessing.get_context("fork").Process(target=train, args=[kind])
            fork.start()
            fork.join()
    """
    launcher = """
        import subprocess, sys
        subprocess.run(["sh", "-c", sys.executable + " worker.py"], check=True)
        print("the launcher ends", file=sys.stderr)
    """
    write(tmp_path / "worker.py", MODELS, worker)
    done = run("--no-swiglu", sys.executable, write(tmp_path / "launcher.py", launcher))
    assert len(kernels := kernels_of(done)) == 4
    assert all({"halves_backward", "head_backward"} <= ran and "activation_forward" not in ran for ran in kernels)
    report = report_of(done)
    assert [report.count(f"{name}ForCausalLM") for name in ("Llama", "Qwen2", "Mistral")] == [1, 1, 1]
    assert "LlamaModel" not in report and "the launcher ends" not in report and "not patched" not in report
    assert not list((tmp_path / "tmp").glob("fusedlm*"))


@pytest.mark.slow
def test_only_rank_0_reports_under_torchrun(run, tmp_path):
    script = """
        from fusedlm import ulysses

        torch.distributed.init_process_group("gloo")
        config = transformers.AutoConfig.for_model(["llama", "qwen2"][torch.distributed.get_rank()], **SIZES)
        config.num_key_value_heads = 2
        model = transformers.AutoModelForCausalLM.from_config(config)
        os.write(1, b"[%d]\\n" % ulysses.get_ulysses_sequence_parallel_world_size())
        torch.distributed.destroy_process_group()
    """
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", "2"]
    done = run("--ulysses-sp-size", "2", sys.executable, *torchrun, write(tmp_path / "train.py", MODELS, script))
    assert kernels_of(done) == [{2}, {2}]
    assert "Llama" in report_of(done) and "Qwen2" not in report_of(done)


@pytest.mark.slow
def test_a_failing_script_that_never_names_fusedlm_is_reported_too(run, tmp_path):
    script = "train('llama').save_pretrained('saved')\ntransformers.AutoModel.from_pretrained('saved')\n1 / 0"
    done = run("sh", "-c", f"{sys.executable} {write(tmp_path / 'train.py', MODELS, script)}")
    assert done.returncode == 1 and "head_backward" in done.stdout
    assert "LlamaForCausalLM" in report_of(done) and "LlamaModel" in report_of(done)
    assert done.stderr.index("ZeroDivisionError") < done.stderr.index("fusedlm: ")

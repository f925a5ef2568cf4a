"""Every Python under `fusedlm run` imports this as it starts, even an old one that lacks fusedlm.

So it uses only the standard library, and little of that until transformers is imported. The outermost Python prints
the one report as it exits. Those under it leave their parts in a file that it names.
"""

import atexit
import os
import sys

_SWITCHES, _REPORTS = "FUSEDLM_RUN", "FUSEDLM_RUN_REPORTS"
_MOST_MODELS = 3  # in the report

_parts = []  # type: list[tuple[int, str, str]]  # of each model: its calls, its class and its summary


class _TransformersWatcher:
    """A finder that finds nothing. Asking whether transformers is installed does not look inside it."""

    def __init__(self, switches: str) -> None:
        self.switches, self.has_fired = switches, False

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        if not self.has_fired and name.startswith("transformers."):
            self.has_fired = True
            try:
                if sys.version_info < (3, 10):  # noqa: UP036
                    raise ImportError("it needs Python 3.10")
                from fusedlm._run.guest import start
            except ImportError as error:
                _say("fusedlm: models stay stock in " + sys.executable + ", which lacks fusedlm: " + str(error))
            else:
                start(self.switches, _deliver)


def _say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def _file_prefix(pid: object) -> str:
    return "-".join(("fusedlm", os.uname().nodename, str(pid), ""))


def _is_named_by(path: str, pid: object) -> bool:
    """Whether that process of this machine named the file."""
    return os.path.basename(path).startswith(_file_prefix(pid))


def _deliver(parts: "list[tuple[int, str, str]]") -> None:
    """Hands them to the outermost Python, or prints them if that has gone or is on another machine."""
    import json

    path = os.environ.get(_REPORTS, "")
    pid = path.rpartition("-")[0].rpartition("-")[2]
    if _is_named_by(path, os.getpid()):
        _parts.extend(parts)
        return
    try:
        if _is_named_by(path, pid) and "python" in os.readlink("/proc/" + pid + "/exe"):
            with open(os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT | os.O_NOFOLLOW, 0o600), "ab", 0) as file:
                file.write("".join(json.dumps(part) + "\n" for part in parts).encode())
            return
    except OSError:
        pass
    _print_report(parts)


def _print_report(parts: "list[tuple[int, str, str]]") -> None:
    """The busiest model of each class stands for its copies, such as a reference model or a worker's."""
    summaries = {}  # type: dict[str, str]
    for _, model_class, summary in sorted(parts, key=lambda part: -part[0]):
        summaries.setdefault(model_class, summary)
    shown, others = list(summaries.values())[:_MOST_MODELS], list(summaries)[_MOST_MODELS:]
    if shown:
        _say("fusedlm: " + "\n".join(shown) + ("\nAlso built: " + ", ".join(others) if others else ""))


def _finish(path: str) -> None:
    if not _is_named_by(path, os.getpid()):  # this is a fork
        return
    if os.path.exists(path):
        import json

        with open(path) as file:
            os.remove(path)
            _parts.extend(json.loads(line) for line in file if line.endswith("\n"))
    _print_report(_parts)


def _join_the_run(switches: str) -> None:
    sys.meta_path.insert(0, _TransformersWatcher(switches))
    folder = os.path.abspath(os.environ.get("TMPDIR") or "/tmp")
    path = os.environ.setdefault(_REPORTS, os.path.join(folder, _file_prefix(os.getpid()) + os.urandom(8).hex()))
    atexit.register(_finish, path)  # before any other, so that it runs last


def _import_the_hidden_one() -> None:
    """The user's or the system's own sitecustomize, which takes this one's place in `sys.modules`."""
    sys.path[:] = [folder for folder in sys.path if os.path.abspath(folder) != os.path.dirname(__file__)]
    this = sys.modules.pop(__name__)
    try:
        __import__(__name__)
    except ImportError as error:
        if error.name != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, this)


if __name__ == "sitecustomize":
    if _SWITCHES in os.environ:
        _join_the_run(os.environ[_SWITCHES])
    _import_the_hidden_one()

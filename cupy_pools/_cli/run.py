"""`cupy-pools run`: checks its flags, and then becomes Python with a start-up hook."""

import os
import sys

from cupy_pools._base.output import choose_destination, is_stream, own_path, worker_path
from cupy_pools._base.overwriting import is_among
from cupy_pools._base.variables import (
    NO_TRACE,
    PROGRAM_VARIABLE,
    PYTHON_VARIABLE,
    REPORT_OWNER_VARIABLE,
    REPORT_VARIABLE,
    TORCH_VARIABLE,
    TRACE_PATH_VARIABLE,
)
from cupy_pools._cli.flags import RUN_FLAGS, export_options
from cupy_pools._system import IS_LINUX
from cupy_pools._traces.file import open_requested_trace

_HOOK_FOLDER = os.path.abspath(f"{__file__}/../../_run/hook")
_PYTHONS_SWITCHES = "bBdEiIOPqRsStuvx"
_PYTHONS_FLAGS_WITH_VALUES = ("-c", "-m", "-W", "-X", "--check-hash-based-pycs")
_FLAGS_AGAINST_THE_HOOK = ("-E", "-I", "-S")


class HelpWanted(Exception):
    pass


class _CommandLine:
    """Our flags and Python's in any order, then the program and its arguments."""

    def __init__(self, words: list[str]) -> None:
        self.given: dict[str, str] = {}
        self.pythons: list[list[str]] = []
        self.kind = "--"  # or -c or -m
        self.program = list(words)
        while self.kind != "-c" and self.program and _is_flag(self.program[0]):
            word = self.program.pop(0)
            if word == "--":
                break
            if word in ("-h", "--help"):
                raise HelpWanted
            if word.startswith("--"):
                self._take_long_flag(word)
            else:
                self._take_short_flags(word)

    def _take_long_flag(self, word: str) -> None:
        name, equals, value = word.partition("=")
        flag = RUN_FLAGS.get(name)
        if word in _PYTHONS_FLAGS_WITH_VALUES:
            self.pythons.append([word, self._take_value(word)])
        elif flag is None:
            raise ValueError(f"unknown option {word}")
        elif flag.const and equals:
            raise ValueError(f"{name} takes no value")
        else:
            self.given[flag.option] = flag.const or (
                value if equals else self._take_value(name)
            )

    def _take_short_flags(self, word: str) -> None:
        for index, letter in enumerate(word[1:], start=2):
            name, rest = f"-{letter}", word[index:]
            if name in ("-c", "-m"):
                self.kind = name
                self.program[:0] = [rest] if rest else []
                return
            if name in _PYTHONS_FLAGS_WITH_VALUES:
                self.pythons.append([name, rest or self._take_value(name)])
                return
            if letter not in _PYTHONS_SWITCHES:
                raise ValueError(f"unknown option {word}")
            self.pythons.append([name])

    def _take_value(self, name: str) -> str:
        if not self.program or _is_flag(self.program[0]):
            raise ValueError(f"{name} needs a value")
        return self.program.pop(0)


def _is_flag(word: str) -> bool:
    return word.startswith("-") and word != "-"


def prepare(words: list[str]) -> list[str]:
    """Set up the environment, and return Python's command line. ValueError for bad usage."""
    line = _CommandLine(words)
    export_options(line.given)
    _check_program(line)
    if "torch" in line.given and not IS_LINUX:
        raise ValueError("--torch needs Linux: leave it out, and PyTorch keeps its own cache")
    report = choose_destination(True)
    is_file = isinstance(report, str) and not is_stream(report)
    if is_file and is_among(own_path(str(report)), line.program):
        raise ValueError(f"the report {report!r} is a program or its input")
    if is_file:
        _claim_report(str(report))
    trace = open_requested_trace(line.given.get("trace"), line.program)
    passed = "" if trace is None else trace.hand_over()

    flags = [word for flag in [*_inherited_flags(), *line.pythons] for word in flag]
    folders = filter(None, [os.environ.get("PYTHONPATH")])
    os.environ["PYTHONPATH"] = os.pathsep.join([_HOOK_FOLDER, *folders])
    os.environ[PYTHON_VARIABLE] = f"{sys.prefix} {sys.hexversion}"
    os.environ[TRACE_PATH_VARIABLE] = "" if trace is None else trace.path
    os.environ[PROGRAM_VARIABLE] = passed or NO_TRACE
    if "numba" in line.given:
        os.environ["NUMBA_CUDA_MEMORY_MANAGER"] = "cupy_pools.numba"
    if "torch" in line.given:
        os.environ[TORCH_VARIABLE] = "1"
    needs_kind = line.kind != "--" or _is_flag(line.program[0])
    return [sys.executable, *flags, *_outer_tool(), *[line.kind] * needs_kind, *line.program]


def _claim_report(path: str) -> None:
    """A `run` among another's workers inherits its report, which each would overwrite."""
    owner, _, claimed = os.environ.get(REPORT_OWNER_VARIABLE, "").partition(" ")
    if claimed == path and owner != str(os.getpid()):
        path = os.environ[REPORT_VARIABLE] = worker_path(path) or path
    os.environ[REPORT_OWNER_VARIABLE] = f"{os.getpid()} {path}"


def _check_program(line: _CommandLine) -> None:
    for name, *_ in line.pythons:
        if name in _FLAGS_AGAINST_THE_HOOK:
            raise ValueError(
                f"{name} would keep Python from loading the pool: leave it out, or use "
                "python itself and call cupy_pools.install() in the program"
            )
    if not line.program:
        raise ValueError("name a script, a module with -m, or code with -c")
    script = line.program[0]
    if line.kind == "--" and script != "-" and not os.path.exists(script):
        raise ValueError(
            f"cannot open {script!r}: expected a Python script, or -m and a module"
        )


def _inherited_flags() -> list[list[str]]:
    """Return those of `python -u -m cupy_pools`, or of the command's first line."""
    flags = _CommandLine(sys.orig_argv[1:]).pythons
    # Installers put -E or -I there. Their effect is had without them, as far as it can be.
    if sys.flags.ignore_environment:
        for name in [name for name in os.environ if name.startswith("PYTHON")]:
            del os.environ[name]
    if sys.flags.isolated:
        flags += [["-s"], ["-P"]] if sys.version_info >= (3, 11) else [["-s"]]
    return [flag for flag in flags if flag[0] not in _FLAGS_AGAINST_THE_HOOK]


def _outer_tool() -> list[str]:
    """Return `-m mpi4py` for `python -m mpi4py -m cupy_pools run`, which `exec` would drop."""
    outer = _CommandLine(sys.orig_argv[1:])
    *tool, command = outer.program[: 1 - len(sys.argv)] or [""]
    if tool[-1:] == ["-m"] and command == "cupy_pools":
        tool.pop()
    elif os.path.basename(command) != "cupy-pools":
        return []
    return ["-m", *tool] if tool and outer.kind == "-m" else []

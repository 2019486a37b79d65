"""The `cupy-pools` command."""

import argparse
import importlib.metadata
import os
import sys

from cupy_pools._demo import run_demo
from cupy_pools._exit_report import choose_destination
from cupy_pools._options import (
    POOL_OPTIONS,
    REPORT_VARIABLE,
    cupys_limit,
    options_from_environment,
    variable_for,
)
from cupy_pools._run import install_with_cupy, run_module, run_script

_SIZE_HELP = {
    "limit": "the most to reserve on each GPU, such as 20GiB or 90%%",
    "reserve": "one segment to take at the first allocation",
    "growth": "the size of further segments",
    "max-idle": "the most idle memory to keep; or auto (the default) or none",
}


def _add_options(parser: argparse.ArgumentParser) -> None:
    for option, text in _SIZE_HELP.items():
        parser.add_argument(f"--{option}", metavar="SIZE", help=text)
    parser.add_argument(
        "--no-protect-graphs",
        dest="protect_graphs",
        action="store_const",
        const="0",
        help="let CUDA graphs share memory, as on CuPy's pool",
    )
    parser.add_argument(
        "--report", metavar="FILE", help="write the report here (JSON for .json), not to stderr"
    )
    parser.add_argument(
        "--no-report", dest="report", action="store_const", const="0", help="write no report"
    )


def _build_parser() -> tuple[argparse.ArgumentParser, dict[str, argparse.ArgumentParser]]:
    parser = argparse.ArgumentParser(
        prog="cupy-pools", description="A faster, safer memory pool for CuPy."
    )
    parser.add_argument(
        "--version", action="version", version=importlib.metadata.version("cupy_pools")
    )
    commands = parser.add_subparsers(dest="command", required=True)
    epilog = "Each option is also a variable, such as CUPY_POOLS_LIMIT."
    # No abbreviations: a new option must not change what an old command line means.
    run = commands.add_parser(
        "run", help="run an unchanged program on the pool", epilog=epilog, allow_abbrev=False
    )
    _add_options(run)
    run.add_argument("-m", dest="is_module", action="store_true", help="PROGRAM is a module")
    run.add_argument(
        "program",
        nargs=argparse.REMAINDER,
        metavar="PROGRAM",
        help="a script and its arguments",
    )
    run.usage = run.format_usage().removeprefix("usage: ").replace("...", "PROGRAM [ARG ...]")
    demo = commands.add_parser(
        "demo", help="simulate an Ising model on the pool", epilog=epilog, allow_abbrev=False
    )
    _add_options(demo)
    return parser, {"run": run, "demo": demo}


def _export_options(arguments: argparse.Namespace) -> None:
    """Turn flags into variables, so that the program's own install() sees them too."""
    for option, parse in POOL_OPTIONS.items():
        text = getattr(arguments, option)
        if text is not None:
            parse(text, "--" + option.replace("_", "-"))
            os.environ[variable_for(option)] = text
    if arguments.report is not None:
        destination = choose_destination(arguments.report, "--report")
        os.environ[REPORT_VARIABLE] = str(destination)
    options_from_environment()
    cupys_limit()
    choose_destination(True)


def main() -> int:
    parser, commands = _build_parser()
    arguments, unknown = parser.parse_known_args()
    command = commands[arguments.command]
    if unknown:
        command.error(f"unknown option {unknown[0]}")
    try:
        _export_options(arguments)
    except ValueError as error:
        command.error(str(error))
    if arguments.command == "demo":
        try:
            return run_demo()
        except MemoryError as error:
            sys.exit(f"cupy-pools demo: {error}")
    words = arguments.program[1:] if arguments.program[:1] == ["--"] else arguments.program
    if not words:
        command.error("name a script, or a module with -m")
    program, *rest = words
    if not arguments.is_module and not os.path.exists(program):
        command.error(f"cannot open {program!r}: expected a Python script, or -m and a module")
    install_with_cupy()
    return (run_module if arguments.is_module else run_script)(program, rest)

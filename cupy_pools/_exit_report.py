"""Where the report goes when the program ends, and sending it there."""

import atexit
import contextlib
import os
import sys
from collections.abc import Callable
from pathlib import Path

from cupy_pools._files import PathLike, expand_home, own_path
from cupy_pools._launcher import is_later_rank
from cupy_pools._options import REPORT_VARIABLE, as_switch
from cupy_pools._report import Report

Destination = bool | Path
"""False for nowhere, True for standard error. A path is the same on every rank."""


def choose_destination(report: bool | PathLike, name: str = "report") -> Destination:
    """Check the destination now: a typo found at exit would cost a whole run's report."""
    if report is True:
        text = os.environ.get(REPORT_VARIABLE, "")
        return choose_destination(text, REPORT_VARIABLE) if text.strip() else True
    if report is False:
        return False
    if not isinstance(report, str | os.PathLike):
        raise TypeError(f"{name}={report!r} is not True, False or a path")
    switch = as_switch(report) if isinstance(report, str) else None
    if switch is not None:
        return switch
    path = expand_home(report).absolute()  # the program may change directory
    own = own_path(path)
    if own.is_dir() or not own.parent.is_dir():
        raise ValueError(
            f"{name}={os.fspath(report)!r} cannot be written: expected 0, 1, or the path "
            "of a file in a folder that exists"
        )
    return path


def deliver(report: Report, destination: Destination) -> None:
    """Send the report without ever raising, so that the exit status stays the program's."""
    # A stream may be closed, broken or None by now.
    with contextlib.suppress(AttributeError, OSError, ValueError):
        sys.stdout.flush()
    with contextlib.suppress(OSError, ValueError):
        if isinstance(destination, Path):
            try:
                report.write(destination)
                return
            except OSError as error:
                print(f"cupy_pools: cannot write the report: {error}", file=sys.stderr)
        elif is_later_rank():
            return
        if destination and sys.stderr is not None:
            report.write(None)


def at_exit(function: Callable[[], None]) -> Callable[[], None]:
    """Run `function` when this process ends, but not its forks. Return a canceller."""
    pid = os.getpid()

    def run() -> None:
        if os.getpid() == pid:
            function()

    atexit.register(run)
    return lambda: atexit.unregister(run)

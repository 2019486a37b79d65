"""Prepares a process to install the pools when it imports CuPy.

Note [Before the program]
This module, and all that it imports, runs before the program's first line. A module that it
loaded would hide the program's own of that name, NumPy would read its variables too early, and
each import adds to the start of every process. So these modules import only what Python has
loaded by then or has built in. The rest is imported late, or for typing alone.
"""

import atexit
import os
import sys

from cupy_pools._base.output import Destination, absolute_path, worker_path
from cupy_pools._base.variables import (
    NO_TRACE,
    PROGRAM_VARIABLE,
    REPORT_VARIABLE,
    TORCH_VARIABLE,
    TRACE_PATH_VARIABLE,
    as_switch,
)
from cupy_pools._reports.delivery import EmptyReport, deliver
from cupy_pools._run.after_import import after_import
from cupy_pools._system import register_at_fork
from cupy_pools._system.ending import at_end

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable


class _Process:
    """The program itself, or a worker: any process of the same Python that descends from it."""

    def __init__(self) -> None:
        passed = os.environ.pop(PROGRAM_VARIABLE, None)
        self._is_worker = passed is None
        self._trace_descriptor: int | None = None
        if passed and passed != NO_TRACE:
            from cupy_pools._system.files import take_passed

            self._trace_descriptor = take_passed(passed)
            self._trace_status = os.fstat(self._trace_descriptor)
        self._trace_path = os.environ.get(TRACE_PATH_VARIABLE, "")
        report = os.environ.get(REPORT_VARIABLE, "")
        switch = as_switch(report.strip() or "1")
        self._destination: Destination = absolute_path(report) if switch is None else switch
        self._has_package = self._is_installed = False
        self._cancel_report: Callable[[], None] = lambda: None

    def start(self) -> None:
        if not self._is_worker:
            self._owe_report()
        register_at_fork(after_in_child=self._become_worker)
        after_import("cupy_pools._install", self._note_package)
        after_import("cupy", self._install)  # the program may set CuPy's variables until then
        if TORCH_VARIABLE in os.environ:
            after_import("torch", _serve_torch)

    def _owe_report(self) -> None:
        """Until there is an installation, which reports for itself."""
        if self._destination:
            self._cancel_report = at_end(self._report)

    def _report(self) -> None:
        # Without a pool, the package may be unloaded or half loaded.
        if getattr(sys.modules.get("cupy_pools._pools.base"), "living_pools", list)():
            from cupy_pools._reports.final import deliver_final

            deliver_final(self._destination)
        elif not self._is_worker:
            deliver(EmptyReport(), self._destination)

    def _note_package(self) -> None:
        self._has_package = True
        if self._is_worker:
            self._report_as_worker()

    def _report_as_worker(self) -> None:
        from cupy_pools._install import owe_reports_in_fork
        from cupy_pools._reports.final import report_as_worker

        report_as_worker(self._destination)
        if self._is_installed:
            owe_reports_in_fork(self._destination)
        else:
            self._owe_report()

    def _install(self) -> None:
        from cupy_pools._install import install

        atexit.register(_load_names_for_finalizers)
        self._start_trace()
        install(report=self._destination)
        self._is_installed = True
        self._cancel_report()

    def _start_trace(self) -> None:
        from cupy_pools._pools.installed import installed_pool
        from cupy_pools._traces.file import TraceFile
        from cupy_pools._traces.trace import Trace

        if self._trace_descriptor is not None:
            Trace(TraceFile(self._trace_path, self._take_descriptor()), None)
        elif self._is_worker and self._trace_path:
            path, pool = worker_path(self._trace_path), installed_pool()
            # A fork cannot use the GPU once its parent has.
            if path is not None and (pool is None or not pool._used_pools()):
                Trace(TraceFile(path), None)

    def _take_descriptor(self) -> int | None:
        """Return None if the program has closed it: the number may be its own file's by now."""
        descriptor, self._trace_descriptor = self._trace_descriptor, None
        if descriptor is None:
            return None
        try:
            is_same = os.path.samestat(os.fstat(descriptor), self._trace_status)
        except OSError:
            return None
        return descriptor if is_same else None

    def _become_worker(self) -> None:
        self._is_worker = True
        if (descriptor := self._take_descriptor()) is not None:
            os.close(descriptor)
        if self._has_package:
            self._report_as_worker()
        if self._is_installed:
            self._start_trace()


def _load_names_for_finalizers() -> None:
    """They cannot import at shutdown. Only a program that has the package pays for this."""
    package = sys.modules["cupy_pools"]
    modules = [module for module in list(sys.modules.values()) if type(module) is type(sys)]
    if any(value is package for module in modules for value in list(vars(module).values())):
        from cupy_pools import install  # noqa: F401  (any name loads them all)


def _serve_torch() -> None:
    from cupy_pools.torch import install

    install()


def start() -> None:
    _Process().start()

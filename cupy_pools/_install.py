"""Puts a pool in the place of CuPy's, and takes it out again."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal, TextIO

from cupy_pools._device_pool import MemoryPool, import_cupy
from cupy_pools._exit_report import Destination, at_exit, choose_destination, deliver
from cupy_pools._options import explains_keywords, options_from_environment
from cupy_pools._report import PathLike, Report

_stack: "list[Installation]" = []


class Installation:
    """What `install` returns. As a context manager, it uninstalls at the end.

    Attributes:
        device: The installed `MemoryPool`, or None if CuPy's was left in place.
        pinned: None: CuPy's pinned pool stays in place.
    """

    def __init__(self, device: MemoryPool | None, destination: Destination) -> None:
        cupy = import_cupy()
        self.device = device
        self.pinned: None = None
        self._destination = destination
        self._old_allocator = cupy.cuda.get_allocator()
        self._old_pool = cupy.get_default_memory_pool()
        if device is not None:
            cupy.cuda.set_allocator(device.malloc)  # may refuse, so it comes first
            # There is no setter, and cuFFT's retry and many programs flush this pool.
            cupy._default_memory_pool = device  # type: ignore[attr-defined]
        _stack.append(self)
        _hand_over()
        self._cancel_report: Callable[[], None] = at_exit(self._report_at_exit)

    def uninstall(self) -> None:
        """Undo this and every later `install`. Arrays stay valid."""
        cupy = import_cupy()
        while self in _stack:
            last = _stack[-1]
            final_report = current_report()
            if last.device is not None:
                cupy.cuda.set_allocator(last._old_allocator)
                cupy._default_memory_pool = last._old_pool  # type: ignore[attr-defined]
                last.device._succeed([])
            last._cancel_report()
            _stack.pop()
            _hand_over()
            if isinstance(last._destination, Path):  # a file was asked for, so it is owed
                deliver(final_report, last._destination)
            if last.device is not None and last.device is not _installed_pool():
                last.device._release_everywhere()  # the next pool could not flush it

    def _report_at_exit(self) -> None:
        if _stack[-1] is self:
            deliver(current_report(), self._destination)

    def __enter__(self) -> "Installation":
        return self

    def __exit__(self, *exception: object) -> None:
        self.uninstall()


def _installed_pool() -> MemoryPool | None:
    return next((entry.device for entry in reversed(_stack) if entry.device is not None), None)


def _hand_over() -> None:
    pool = _installed_pool()
    if pool is not None:
        pool._succeed([entry._old_pool for entry in _stack])


@explains_keywords
def install(
    device: MemoryPool | Literal[False] | None = None,
    pinned: Literal[False] | None = None,
    *,
    report: bool | PathLike = True,
) -> Installation:
    """Make CuPy allocate from our pool. Makes no CUDA call.

    Args:
        device: The pool to install. None keeps the one that is installed, or makes one
            from the `CUPY_POOLS_*` variables. False leaves CuPy's allocator as it is.
        pinned: None or False. CuPy's pinned pool stays in place.
        report: Where the report goes at exit: False for nowhere, or a path (JSON if it
            ends in .json). True follows `CUPY_POOLS_REPORT`, by default standard error.
    """
    if not (device is None or device is False or isinstance(device, MemoryPool)):
        raise TypeError(f"device={device!r} is not a cupy_pools.MemoryPool, None or False")
    if not (pinned is None or pinned is False):
        raise TypeError(f"pinned={pinned!r} is not None or False")
    options = options_from_environment()
    destination = choose_destination(report)
    import_cupy()  # under `cupy-pools run` this installs a pool, which is then kept
    if report is True and _stack:
        destination = _stack[-1]._destination  # a library's install() undoes no choice
    if device is None:
        device = _installed_pool() or MemoryPool(**options)
    return Installation(device or None, destination)


def uninstall() -> None:
    """Give CuPy back its own allocator and default pool. Nothing is printed at exit."""
    if _stack:
        _stack[0].uninstall()


def report(file: TextIO | PathLike | None = None) -> None:
    """Write the report to standard error, an open file or a path (JSON for .json)."""
    current_report().write(file)


def current_report() -> Report:
    pool = _installed_pool()
    replaced_by = None
    if pool is not None:
        allocator = import_cupy().cuda.get_allocator()
        if getattr(allocator, "__self__", None) is not pool:
            replaced_by = _name_of(allocator)
    return Report.gather(pool, replaced_by)


def _name_of(allocator: Any) -> str:
    named = allocator if hasattr(allocator, "__qualname__") else type(allocator)
    module = getattr(named, "__module__", None)
    return f"{module}.{named.__qualname__}" if module else str(named.__qualname__)

"""Puts our pools in the place of CuPy's, and takes them out again."""

from collections.abc import Callable
from typing import Any, Literal, TextIO

from cupy_pools._base.optional_packages import import_cupy
from cupy_pools._base.options import (
    environment_allows_transfers,
    explains_keywords,
    options_from_environment,
    options_of_both_pools,
    require_switch,
)
from cupy_pools._base.output import Destination, PathLike, choose_destination
from cupy_pools._pools.device import MemoryPool
from cupy_pools._pools.installed import (
    InstalledPools,
    installed_pinned_pool,
    installed_pool,
    stack,
)
from cupy_pools._pools.pinned import PinnedMemoryPool
from cupy_pools._pools.pinned_allocator import use_pinned_allocator
from cupy_pools._reports.final import deliver_final
from cupy_pools._reports.report import current_report
from cupy_pools._system.ending import at_end
from cupy_pools._traces.trace import follow_installation, start_requested_trace
from cupy_pools._transfers.hooks import stage_through

_installations: "list[Installation]" = []
_followers: list[Callable[[MemoryPool], None]] = []


class Installation:
    """What `install` returns. As a context manager, it uninstalls at the end.

    Attributes:
        device: The installed `MemoryPool`, or None if CuPy's was left in place.
        pinned: The installed `PinnedMemoryPool`, likewise.
    """

    def __init__(
        self,
        device: MemoryPool | None,
        pinned: PinnedMemoryPool | None,
        destination: Destination,
        transfers: bool = False,
    ) -> None:
        cupy = import_cupy()
        self.device = device
        self.pinned = pinned
        self._destination = destination
        self._allows_transfers = transfers
        self._old_allocator = cupy.cuda.get_allocator()
        self._old_pool = cupy.get_default_memory_pool()
        self._old_pinned_pool = cupy.get_default_pinned_memory_pool()
        if device is not None:
            cupy.cuda.set_allocator(device.malloc)  # may refuse, so it comes first
            # There is no setter, and cuFFT's retry and many programs flush this pool.
            cupy._default_memory_pool = device  # type: ignore[attr-defined]
        if pinned is not None:
            _use_pinned_pool(pinned)
        _installations.append(self)
        stack.append(InstalledPools(device, pinned))
        _hand_over()
        self._cancel_report: Callable[[], None] = lambda: None
        self._owe_report()

    def _owe_report(self) -> None:
        if self._destination:
            self._cancel_report = at_end(self._report_at_end)

    def uninstall(self) -> None:
        """Undo this and every later `install`. Arrays stay valid."""
        cupy = import_cupy()
        while self in _installations:
            last = _installations[-1]
            final_report = current_report()
            if last.device is not None:
                cupy.cuda.set_allocator(last._old_allocator)
                cupy._default_memory_pool = last._old_pool  # type: ignore[attr-defined]
                last.device._succeed([])
            if last.pinned is not None:
                _use_pinned_pool(last._old_pinned_pool)  # CuPy cannot tell its allocator
                last.pinned._succeed([])
            last._cancel_report()
            _installations.pop()
            stack.pop()
            _hand_over()
            if isinstance(last._destination, str):  # a file was asked for, so it is owed
                deliver_final(last._destination, final_report)
            for pool in (last.device, last.pinned):
                if pool is not None and pool not in (
                    installed_pool(),
                    installed_pinned_pool(),
                ):
                    pool._release_everywhere()  # the next pool could not flush it

    def _report_at_end(self) -> None:
        if _installations[-1] is self:
            deliver_final(self._destination)

    def __enter__(self) -> "Installation":
        return self

    def __exit__(self, *exception: object) -> None:
        self.uninstall()


def _use_pinned_pool(pool: Any) -> None:
    cupy = import_cupy()
    use_pinned_allocator(pool.malloc)
    cupy._default_pinned_memory_pool = pool  # type: ignore[attr-defined]


def _hand_over() -> None:
    follow_installation()
    last = _installations[-1] if _installations else None
    stage_through(last.pinned if last is not None and last._allows_transfers else None)
    device, pinned = installed_pool(), installed_pinned_pool()
    if device is not None:
        device._succeed([entry._old_pool for entry in _installations])
        for use in _followers:
            use(device)
    if pinned is not None:
        pinned._succeed([entry._old_pinned_pool for entry in _installations])
        pinned._release_guard.companion = None if device is None else device._release_guard


@explains_keywords
def install(
    device: MemoryPool | Literal[False] | None = None,
    pinned: PinnedMemoryPool | Literal[False] | None = None,
    *,
    report: bool | PathLike = True,
    transfers: bool = True,
) -> Installation:
    """Make CuPy allocate from our pools. Makes no CUDA call.

    Args:
        device: The pool to install. None keeps the one that is installed, or makes one
            from the `CUPY_POOLS_*` variables. False leaves CuPy's allocator as it is.
        pinned: The same for pinned memory, to which only `sites` and `debug` apply.
        report: Where the report goes at exit: False for nowhere, "stdout", "stderr", or a
            path (JSON if it ends in .json). True follows `CUPY_POOLS_REPORT`, by default
            standard error.
        transfers: Whether large copies to and from NumPy are staged through the pinned pool
            by several threads. True follows `CUPY_POOLS_TRANSFERS` and an earlier `install`.
    """
    if not (device is None or device is False or isinstance(device, MemoryPool)):
        raise TypeError(f"device={device!r} is not a cupy_pools.MemoryPool, None or False")
    if not (pinned is None or pinned is False or isinstance(pinned, PinnedMemoryPool)):
        raise TypeError(
            f"pinned={pinned!r} is not a cupy_pools.PinnedMemoryPool, None or False"
        )
    require_switch(transfers, "transfers")
    options = options_from_environment()
    destination = choose_destination(report)
    start_requested_trace()
    import_cupy()  # under `cupy-pools run` this installs a pool, which is then kept
    if report is True and _installations:
        destination = _installations[-1]._destination  # a library's install() undoes no choice
    if _installations:
        transfers = transfers and _installations[-1]._allows_transfers
    transfers = transfers and environment_allows_transfers()
    if device is None:
        device = installed_pool() or MemoryPool(**options)
    if pinned is None:
        pinned = installed_pinned_pool() or PinnedMemoryPool(**options_of_both_pools(options))
    return Installation(device or None, pinned or None, destination, transfers)


def follow_device_pool(use: Callable[[MemoryPool], None]) -> None:
    """Call `use` with the installed pool, installing one if need be, and with each next."""
    import_cupy()  # under `cupy-pools run` this installs one
    pool = installed_pool() or install().device
    assert pool is not None
    use(pool)
    if use not in _followers:
        _followers.append(use)


def owe_reports_in_fork(destination: Destination) -> None:
    """Have this fork report as its parent would have, if that was to `destination`."""
    for installation in _installations:
        if installation._destination == destination:
            installation._owe_report()


def uninstall() -> None:
    """Give CuPy back its own allocators and default pools. Nothing is printed at exit."""
    if _installations:
        _installations[0].uninstall()


def report(file: TextIO | PathLike | None = None) -> None:
    """Write the report to standard error, an open file or a path (JSON for .json)."""
    current_report().write(file)

"""What every public pool has: CuPy's pool methods, statistics and self-checks."""

import functools
import itertools
import math
import numbers
import os
import sys
import warnings
import weakref
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Protocol, TypeVar, cast

from cupy_pools._backings.interface import (
    Backing,
    Settings,
    backing_of,
    release_memory,
    source_of,
)
from cupy_pools._backings.overflow_host import HostMemory, UnboundedHostMemory
from cupy_pools._backings.sharing_signs import find_sharing
from cupy_pools._base.launcher import launch
from cupy_pools._base.options import ProtectGraphs, parse_growth, parse_max_idle, require_switch
from cupy_pools._base.sizes import Size, SizeLike, parse_size
from cupy_pools._debug.backing import DebugBacking, OffTheHotPath
from cupy_pools._driver.contexts import on_used_device
from cupy_pools._driver.discovery import start_cuda
from cupy_pools._driver.interface import Driver
from cupy_pools._native.core import check
from cupy_pools._native.core.device import DeviceCore
from cupy_pools._native.core.release_guard import ReleaseGuard
from cupy_pools._native.core.snapshots import live_blocks, read_counters
from cupy_pools._native.driver.streams import Streams
from cupy_pools._native.usage.block_origins import BlockOrigins
from cupy_pools._native.usage.scope_counters import ScopeCounters
from cupy_pools._pools.driver_time import DriverTime
from cupy_pools._pools.holders import Holders
from cupy_pools._pools.kept_options import KeptOptions
from cupy_pools._pools.memory_by_site import warn_of_raw_pointers
from cupy_pools._pools.miss import Miss
from cupy_pools._pools.stats import Stats

_Callback = TypeVar("_Callback", bound=Callable[[], object])

_living: "weakref.WeakValueDictionary[int, Pool]" = weakref.WeakValueDictionary()
_serial_numbers = itertools.count()


class Observer(Protocol):
    """How traces learn of each allocation. A pool with no observer pays nothing.

    It is called from any thread and from finalizers, so also in the middle of itself.
    `size` is rounded to 512. `stream` numbers the stream that is current at the call; it
    is 0 for the legacy default stream and for host memory.
    """

    def allocated(
        self, device: int, address: int, size: int, stream: int, stack: int | None
    ) -> None:
        """`stack` is the number of the call stack, if the pool has `sites`."""

    def refused(self, device: int, size: int, stream: int) -> None:
        """Memory has run out."""

    def dropped(self, device: int, address: int, stream: int) -> None:
        """Comes before the address can be handed out again."""

    def trimmed(self, device: int, keep: int) -> None:
        """The program asks for idle memory to be released."""

    def entered(self, name: str) -> None:
        """A phase begins in the calling thread."""

    def left(self, name: str) -> None:
        """A phase of the calling thread ends. It may have begun before the observing did."""


def living_pools() -> "list[Pool]":
    """Return every pool of this process, oldest first."""
    # valuerefs() copies in one step, so other threads may create pools meanwhile.
    return [pool for ref in _living.valuerefs() if (pool := ref()) is not None]


class Pool(KeptOptions):
    """All methods but `deallocate` and `check` refer to the current device."""

    _engine: ClassVar[type[DeviceCore]] = DeviceCore
    _miss: ClassVar[type[Miss]] = Miss
    _make_error: ClassVar[Callable[[DeviceCore, int, str], Exception]]
    _driver: Driver | None = None  # the real one, unless a simulator puts itself here
    _protect_graphs: ProtectGraphs = False
    _overflow = Size()
    _reports_raw_pointers = True

    def __init__(
        self,
        limit: SizeLike | None,
        reserve: SizeLike,
        growth: SizeLike | None,
        max_idle: SizeLike | None,
        sites: bool,
        debug: bool = False,
    ) -> None:
        require_switch(sites, "sites")
        require_switch(debug, "debug")
        self._debug = debug
        self._scope_counters = ScopeCounters(sites)
        self._limit = None if limit is None else parse_size(limit, "limit")
        self._reserve = parse_size(reserve, "reserve")
        self._growth = Size() if growth is None else parse_growth(growth, "growth")
        self._max_idle = parse_max_idle(max_idle, "max_idle")
        self._driver_time = DriverTime(self._kind, self._max_idle)
        self._holders = Holders(is_on=self._kind == "device")
        self._under_mpi = launch() is not None
        self._find_sharing: Callable[[], str | None] = find_sharing
        self._host_memory, self._warns_of_overflow = HostMemory(), True
        self._release_guard = ReleaseGuard()
        self._callbacks: list[Callable[[], object]] = []
        self._flushes: list[Callable[[], object]] = []  # of the pools that this one replaces
        self._observers: list[Observer] = [OffTheHotPath()] if debug else []
        self._devices_with_own_limit: set[int] = set()
        self._serial_number = next(_serial_numbers)
        _living[self._serial_number] = self

    def _detach_from_process(self) -> None:
        """Stay out of this process's reports, and take no notice of what else it does."""
        del _living[self._serial_number]
        self._under_mpi = self._driver_time.is_on = self._holders.is_on = False
        self._find_sharing = lambda: None
        self._host_memory, self._warns_of_overflow = UnboundedHostMemory(), False

    def _connect(self) -> Streams:
        return (start_cuda() if self._driver is None else self._driver).streams

    def _make_backing(self, streams: Streams, device: int, settings: Settings) -> Backing:
        raise NotImplementedError

    def _empty(self, shape: Any, dtype: Any) -> Any:
        raise NotImplementedError

    def _default_limit(self) -> Size:
        return Size()

    def _open(self, streams: Streams, device: int) -> DeviceCore:
        if device not in self._pools:
            self._release_guard.is_crowded |= self._under_mpi
            settings = Settings(
                self._reserve,
                self._growth,
                self._max_idle,
                self._release_guard,
                self._under_mpi,
                self._find_sharing,
                self._overflow,
                self._host_memory,
                self._warns_of_overflow,
            )
            backing = self._make_backing(streams, device, settings)
            if self._debug:
                backing = cast(Backing, DebugBacking(backing))
            miss = self._miss(
                backing,
                settings,
                self._callbacks,
                type(self)._make_error,
                self._driver_time,
                self._holders,
            )
            warn = functools.partial(warn_of_raw_pointers, self._kind, os.getpid())
            origins = BlockOrigins(
                self._scope_counters, warn if self._reports_raw_pointers else None
            )
            pool = self._engine(
                streams,
                device,
                backing.source,
                miss,
                backing.review,
                self._release_guard,
                self._protect_graphs,
                self._observers,
                origins,
            )
            pool.backing = backing
            backing.open(pool)
            if backing.overflow is not None:
                backing.overflow.open(pool)
            limit = self._default_limit() if self._limit is None else self._limit
            pool.heap.limit = limit.resolve(backing.source.capacity)
            self._driver_time.open(pool, self._find_sharing)
            self._pools.setdefault(device, pool)
        return self._pools[device]

    def _succeed(self, earlier_pools: Sequence[Any]) -> None:
        """Stand in for the earlier default pools, from the next use of each device."""
        # `trim` does not flush in turn, so two of our pools cannot call each other forever.
        self._flushes[:] = [
            pool.trim if isinstance(pool, Pool) else pool.free_all_blocks
            for pool in earlier_pools
            if pool is not self
        ]
        self._reopen()

    def _release_everywhere(self) -> None:
        for pool in self._used_pools().values():
            pool.parked.reap_graphs()
            with on_used_device(pool.streams.driver):
                release_memory(pool, 0, None)

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        # An array that outlives the pool keeps its books, and must not keep its cache.
        if not is_finalizing():
            for pool in self._used_pools().values():
                if pool.guards is not None:  # its arrays may be gone before the check at exit
                    pool.guards.inspect(False)
            self._release_everywhere()

    def _observe(self, observer: Observer) -> None:
        self._observers.append(observer)

    def _ignore(self, observer: Observer) -> None:
        self._observers.remove(observer)

    def _live_blocks(self) -> list[tuple[int, int, int, int, int | None]]:
        """Return the device, address, size, stream and stack of each, oldest first."""
        found = []
        for device, pool in sorted(self._used_pools().items()):
            blocks, stacks = live_blocks(pool), pool.origins.stacks_by_address()
            found += [(device, *block, stacks.get(block[0])) for block in blocks]
        return found

    def _release(self, keep: Size, stream: Any = None) -> int:
        pool = self._in_use()
        if pool is None:
            return 0
        source_of(pool).return_finished_blocks()
        nbytes = keep.resolve(source_of(pool).capacity)
        for observer in list(self._observers):
            observer.trimmed(pool.device, nbytes)
        released = release_memory(pool, nbytes, stream)
        self._driver_time.note_flush(pool)
        return released

    def _parse_request(self, size: object) -> int:
        return parse_size(size, "size", percent=False).nbytes

    def _in_use(self, *, poll: bool = True) -> DeviceCore | None:
        """Return the current device's pool if it has one. Never starts CUDA."""
        pools = self._used_pools()
        pool = next(iter(pools.values()), None)
        if pool is not None and self._kind == "device":
            pool = pools.get(pool.streams.device())
        if pool is not None and poll:
            pool.poll()
        return pool

    def used_bytes(self) -> int:
        """Return the bytes of live allocations, each rounded up to 512."""
        pool = self._in_use(poll=False)
        return 0 if pool is None else pool.heap.live_bytes

    def free_bytes(self) -> int:
        """Return the cached bytes that can be reused now."""
        pool = self._in_use()
        return 0 if pool is None else pool.reusable_bytes()

    def total_bytes(self) -> int:
        """Return `used_bytes() + free_bytes()`."""
        pool = self._in_use()
        return 0 if pool is None else pool.total_bytes()

    def n_free_blocks(self) -> int:
        """Return the number of free blocks; a slab with room counts as one."""
        pool = self._in_use()
        return 0 if pool is None else pool.free_blocks()

    def free_all_blocks(self, stream: Any = None) -> None:
        """Release the segments in which nothing lives: all, or those of one stream."""
        self._release(Size(), stream)

    def free_all_free(self) -> None:
        """Deprecated, as in CuPy: use `free_all_blocks`."""
        warnings.warn(
            "free_all_free is deprecated: use free_all_blocks", DeprecationWarning, stacklevel=2
        )
        self.free_all_blocks()

    def trim(self, keep: SizeLike = 0) -> int:
        """Release idle segments until at most `keep` bytes are free. Return the bytes."""
        return self._release(parse_size(keep, "keep"))

    def on_out_of_memory(self, callback: _Callback) -> _Callback:
        """Have `callback()` called, as the last step before an error. Also a decorator."""
        if not callable(callback):
            raise TypeError(f"callback={callback!r} is not callable")
        if callback not in self._callbacks:
            self._callbacks.append(callback)
        return callback

    def set_limit(
        self, size: SizeLike | float | None = None, fraction: float | None = None
    ) -> None:
        """Cap the reserved bytes at a size or a fraction of the memory. 0 is no limit."""
        limit = parse_limit(size, fraction)
        pool = self._current()
        pool.heap.limit = limit.resolve(source_of(pool).capacity)
        self._devices_with_own_limit.add(pool.device)

    def get_limit(self) -> int:
        """Return the limit in bytes, or 0 if there is none."""
        return self._current().heap.limit

    def stats(self, device: int | None = None) -> Stats:
        """Return the counters of one device, by default the current one."""
        if device is not None and not (isinstance(device, numbers.Integral) and device >= 0):
            raise ValueError(f"device={device!r} is not a device number or None")
        pool = self._in_use() if device is None else self._used_pools().get(device)
        if pool is None:
            return Stats(device)
        pool.parked.reap_graphs()
        counters = {**read_counters(pool), **backing_of(pool).counters()}
        return Stats(pool.device if self._kind == "device" else None, **counters)

    def reset_peak(self) -> None:
        """Lower both peaks to the present live and reserved bytes."""
        pool = self._in_use(poll=False)
        if pool is not None:
            pool.reset_peak()

    def check(self) -> None:
        """Verify every list, table and counter on every device; RuntimeError if wrong.

        In debug mode, also wait for the device and check every guard and all poison.
        """
        for pool in self._used_pools().values():
            check.check(pool)
            if pool.guards is not None:
                pool.guards.inspect(False)
                pool.guards.raise_findings()


def parse_limit(size: object, fraction: object) -> Size:
    if fraction is not None:
        if size is not None:
            raise ValueError(f"size={size!r} and fraction={fraction!r}: give only one")
        if not isinstance(fraction, numbers.Real):
            raise TypeError(f"fraction={fraction!r} is not a number from 0 to 1")
        if not 0 <= float(fraction) <= 1:
            raise ValueError(f"fraction={fraction!r} is not from 0 to 1")
        return Size(share=float(fraction))
    # CuPy takes a float such as 0.9 * total. One as small as 0.9 meant a fraction.
    if isinstance(size, numbers.Real) and not isinstance(size, numbers.Integral):
        nbytes = float(size)
        if 0 < nbytes < 512:
            raise ValueError(f"size={size!r} is in bytes: for a share, use fraction= or '80%'")
        if math.isfinite(nbytes):
            size = math.floor(nbytes)
    return Size() if size is None else parse_size(size, "size")
